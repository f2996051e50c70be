"""Records which guest a VAN is attached to, and at which address the guest sees it."""

from dataclasses import replace

import sqlalchemy as sa

from accel.db.tables import arqs, slots
from accel.errors import Attached, Conflict
from accel.ledger.allocation import lease_terms, ownership, vans
from accel.ledger.transaction import Transaction
from accel.model.records import Attachment
from accel.model.states import VanState


def record(tx: Transaction, van_uuid: str, new: Attachment) -> None:
    """Record that a guest has the VAN. Raise Attached if another guest has it.

    A hypervisor plugin calls this before it plugs the device, and again with its address.
    """
    deployable, van = vans.lock(tx, van_uuid)
    if van is None or van.state not in (VanState.READY, VanState.PROGRAMMING):
        state = van.state if van else VanState.RELEASED
        raise Conflict(f"VAN {van_uuid} is {state}; only one that is Ready can be attached.")
    if new.guest_uuid and new.guest_uuid != van.owner.instance_uuid:
        ownership.require_guest_of(tx, new.guest_uuid, van.owner.project_id)
    old = van.attachment
    if old and _guest_key(old) != _guest_key(new):
        raise Attached(f"VAN {van_uuid} is attached to {old}; detach it first.")
    if old and new.address is None:
        return
    if new != old:
        deployable.update_van(replace(van, attachment=new), None)
    if old is None:
        deployable.record_event(
            "van.attached", van_uuid=van_uuid, detail=str(new), **vars(van.owner)
        )
    save_guest_address(tx, van_uuid, new)


def clear(tx: Transaction, van_uuid: str, hypervisor: str | None, guest: str | None) -> None:
    """Record that the VAN is detached. It stays bound, and its slot keeps its guest address.

    If `hypervisor` or `guest` is given, only a matching attachment is cleared. So whoever loses a
    race to attach the VAN leaves the winner's record.
    """
    deployable, van = vans.lock(tx, van_uuid)
    if van is None or van.attachment is None:
        return
    old = van.attachment
    if hypervisor in (None, old.hypervisor) and guest in (None, old.guest):
        deployable.update_van(replace(van, attachment=None), None)
        deployable.record_event(
            "van.detached", van_uuid=van_uuid, detail=str(old), **vars(van.owner)
        )
        lease_terms.recheck_expired(tx, van.owner.instance_uuid)


def save_guest_address(tx: Transaction, van_uuid: str, attachment: Attachment) -> None:
    """Store the attachment's address for the VAN's slot, so that a later unit gets the same.

    Nothing is stored during a move: it may be reverted, and its source needs the old address.
    """
    owner = sa.select(arqs.c.instance_uuid, arqs.c.slot).where(arqs.c.van_uuid == van_uuid)
    row = tx.execute(owner.where(~arqs.c.incoming)).first()
    if row is None or attachment.address is None:
        return
    instance, hypervisor, address = row.instance_uuid, attachment.hypervisor, attachment.address
    this = slots.c.instance_uuid == instance
    # The two ends of a move hold different hosts' locks.
    known = tx.execute(sa.select(slots.c.addresses).where(this).with_for_update()).scalar()
    addresses = dict(known or {})
    # A vacant slot gives up an address that another has come to use.
    by_slot = {slot: at for slot, at in addresses.get(hypervisor, {}).items() if at != address}
    addresses[hypervisor] = {**by_slot, str(row.slot): address}
    write = slots.insert() if known is None else slots.update().where(this)
    tx.execute(write, {"instance_uuid": instance, "addresses": addresses, "updated_at": tx.now})


def _guest_key(attachment: Attachment) -> tuple[str, str, str]:
    return attachment.hypervisor, attachment.location, attachment.guest
