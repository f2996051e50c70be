"""Cleans up after a host or a device that an operator had accel forget, when it comes back.

Its agent may never have heard that some units were released. Their VANs are deleted with the
device, so the table `forgotten_vans` keeps what is needed to release them again.
"""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import forgotten_vans, vans
from accel.ledger.deployable_store import Owner, StoredDeployable, Van
from accel.ledger.sync import host_clones
from accel.ledger.transaction import Transaction
from accel.model.clone_detection import BootTracker
from accel.model.hardware import Unit
from accel.model.messages import Apply, DeployableReport, DeviceReport, ToAgent, Unknown
from accel.model.profiles import Request
from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, Outcome, VanState

IN_SERVICE = (Outcome.READY, Outcome.LOST)


def remember_vans(tx: Transaction, uncleaned: Sequence[Van]) -> None:
    """Keep a tombstone for each released VAN that is about to be deleted before it is clean."""
    if not uncleaned:
        return
    stamp = {"created_at": tx.now, "request_id": tx.caller.request_id}
    rows = [{"uuid": van.unit.uuid, **vars(van.owner), **stamp} for van in uncleaned]
    earlier = forgotten_vans.c.uuid.in_([van.unit.uuid for van in uncleaned])
    tx.execute(forgotten_vans.delete().where(earlier))
    tx.execute(forgotten_vans.insert(), rows)


def release_reappeared_units(
    tx: Transaction, deployable: StoredDeployable, report: DeployableReport
) -> None:
    """Give a `Releasing` VAN to each unit on the deployable whose own VAN was forgotten.

    Any report may have one: an old order, or a bitstream, may arrive after the first.
    """
    # An mdev bears its VAN's UUID, so it is recognised even if the journal is gone.
    held = {
        each.name: Unit(uuid=each.name, deployable=deployable.row.name, place=each.place)
        for each in deployable.spec.foreign
    }
    held |= {each.unit.uuid: each.unit for each in report.units if each.outcome in HOLDS_PLACE}
    for uuid, row in _find_tombstones(tx, held.keys() - deployable.vans.keys()).items():
        offer = deployable.spec.offer(held[uuid].place.offer)
        request = Request(offer.resource_class if offer else "")
        owner = Owner(row.arq_uuid, row.instance_uuid, row.project_id)
        van = Van(VanState.RELEASING, request, held[uuid], owner, row.request_id)
        deployable.add_van(van, "reappeared")


def has_unreleased_units(tx: Transaction, report: DeviceReport) -> bool:
    """Return whether a device has handed out a unit that has neither a VAN nor a tombstone.

    Then no operator has forgotten that unit: the database was restored from before its bind.
    """
    handed_out = {
        each.unit.uuid
        for deployable in report.deployables
        for each in deployable.units
        if each.unit.handle and not each.unit.preloads and each.outcome in IN_SERVICE
    }
    for table in (vans, forgotten_vans) if handed_out else ():
        known = sa.select(table.c.uuid).where(table.c.uuid.in_(list(handed_out)))
        handed_out -= set(tx.execute(known).scalars())
    return bool(handed_out)


def answer_missing_device(
    tx: Transaction, report: DeviceReport, boot_id: str, boots: BootTracker | None
) -> list[ToAgent]:
    """Return what to tell an agent that reports as missing a device that the ledger has forgotten.

    It first gets an order for each release that it has missed, or a drive that turns up elsewhere
    would never be erased. After that it is told to stop reporting the device.
    """
    address, orders = report.device.address, []
    for deployable in report.deployables:
        held = [each for each in deployable.units if each.outcome in HOLDS_PLACE]
        tombstones = _find_tombstones(tx, [each.unit.uuid for each in held])
        released = [each for each in held if each.unit.uuid in tombstones]
        if any(each.outcome not in LEAVING_OUTCOMES for each in released):
            order = Apply(
                address=address,
                deployable=deployable.name,
                generation=deployable.generation + 1,
                released=tuple(each.unit for each in released),
            )
            orders.append(order)
    if not orders:
        return [Unknown(address)]
    return [each for order in orders for each in host_clones.address_order(order, boot_id, boots)]


def _find_tombstones(tx: Transaction, uuids: Collection[str]) -> dict[str, sa.Row[Any]]:
    """Return the tombstones of those of these VANs that have not been written again, by UUID."""
    if not uuids:
        return {}
    query = sa.select(forgotten_vans).where(
        forgotten_vans.c.uuid.in_(list(uuids)),
        ~sa.exists().where(vans.c.uuid == forgotten_vans.c.uuid),
    )
    return {row.uuid: row for row in tx.execute(query.order_by(forgotten_vans.c.id))}
