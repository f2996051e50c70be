"""Which guest a VAN is attached to, and where each of an instance's slots appears in its guest."""

from dataclasses import replace

import sqlalchemy as sa

from accel.db.tables import arqs, slots
from accel.errors import Attached, Conflict
from accel.ledger.allocation import ownership, vans
from accel.ledger.transaction import Transaction
from accel.model.records import Attachment
from accel.model.states import VanState


def record(tx: Transaction, van_uuid: str, new: Attachment) -> None:
    """Written before the device is plugged, and again with its address afterwards."""
    account, van = vans.lock(tx, van_uuid)
    if van is None or van.state not in (VanState.READY, VanState.PROGRAMMING):
        state = van.state if van else VanState.RELEASED
        raise Conflict(f"VAN {van_uuid} is {state}; only one that is Ready can be attached.")
    if new.guest_uuid not in (None, van.owner.instance_uuid):
        ownership.require_same_project(tx, [replace(van.owner, instance_uuid=new.guest_uuid)])
    old = van.attachment
    if old and _guest(old) != _guest(new):
        raise Attached(f"VAN {van_uuid} is attached to {old}; detach it first.")
    if old and new.address is None:
        return
    if new != old:
        account.update_van(replace(van, attachment=new), None)
    if old is None:
        account.record_event("van.attached", van_uuid=van_uuid, detail=str(new), **vars(van.owner))
    save_guest_address(tx, van_uuid, new)


def clear(tx: Transaction, van_uuid: str, hypervisor: str | None, guest: str | None) -> None:
    """The VAN stays bound, and its slot keeps its address.

    Whoever loses a race to attach it names its own guest, and so leaves the winner's record.
    """
    account, van = vans.lock(tx, van_uuid)
    old = van.attachment if van else None
    if van and old and hypervisor in (None, old.hypervisor) and guest in (None, old.guest):
        account.update_van(replace(van, attachment=None), None)
        account.record_event("van.detached", van_uuid=van_uuid, detail=str(old), **vars(van.owner))


def save_guest_address(tx: Transaction, van_uuid: str, attachment: Attachment) -> None:
    """Not for a move that may yet be reverted: its source needs the old address."""
    owner = sa.select(arqs.c.instance_uuid, arqs.c.slot).where(arqs.c.van_uuid == van_uuid)
    row = tx.execute(owner.where(~arqs.c.incoming)).first()
    if row is None or attachment.address is None:
        return
    instance, hypervisor, address = row.instance_uuid, attachment.hypervisor, attachment.address
    this = slots.c.instance_uuid == instance
    # The two ends of a move hold different hosts' locks.
    known = tx.execute(sa.select(slots.c.addresses).where(this).with_for_update()).scalar()
    # A vacant slot gives up an address that another has come to use.
    kept = {n: at for n, at in (known or {}).get(hypervisor, {}).items() if at != address}
    addresses = {**(known or {}), hypervisor: {**kept, str(row.slot): address}}
    write = slots.insert() if known is None else slots.update().where(this)
    tx.execute(write, {"instance_uuid": instance, "addresses": addresses, "updated_at": tx.now})


def _guest(attachment: Attachment) -> tuple[str, str, str]:
    return attachment.hypervisor, attachment.location, attachment.guest
