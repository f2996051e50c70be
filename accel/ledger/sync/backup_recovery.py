"""Brings a database that was restored from a backup up to date with what an agent reports.

By what happened to a unit after the backup:

- It was bound: it gets a VAN without an owner, counts against capacity, and is made again after a
  reboot. If it was then withheld or quarantined, the VAN has that state. Its usage counts from
  its adoption.
- It was released: its binding or ARQ fails, and its usage counts until then. If the restored
  ledger's order reaches the agent before the agent has reported, the unit is made again instead,
  unless its place has a new owner.
- It was cleaned: it is Released, and is not cleaned again.
- Its bind ended: it is Bound. If its host stays silent for `bind_timeout`, the bind fails, and the
  unit gets a VAN without an owner when the host returns.
"""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from accel.db.tables import arqs, vans
from accel.ledger import deployable_store
from accel.ledger.allocation import releases
from accel.ledger.deployable_store import Owner, StoredDeployable, Van
from accel.ledger.transaction import Transaction
from accel.model.hardware import UNLOCATED
from accel.model.messages import DeployableReport, UnitReport
from accel.model.profiles import Request
from accel.model.reporting.counters import FailureReason
from accel.model.states import LEAVING, LEAVING_OUTCOMES, WANTED, Outcome, VanState

RELEASED_SINCE = "it was released after the backup from which the database was restored"
VAN_STATES = {
    Outcome.READY: VanState.READY,
    Outcome.LOST: VanState.LOST,
    Outcome.PREPARING: VanState.PROGRAMMING,
    Outcome.RELEASING: VanState.RELEASING,
    Outcome.WITHHELD: VanState.WITHHELD,
    Outcome.QUARANTINED: VanState.QUARANTINED,
}


def add_unowned_vans(
    tx: Transaction, deployable: StoredDeployable, unknown: Sequence[UnitReport]
) -> None:
    """Write a VAN without an owner for each unit that the agent has made and the ledger lacks.

    Orders then name it again, and an admin can release or adopt it. A unit that is still being
    made is left for a later report: this one may be old, and a guest may have the unit by now.
    """
    made = [
        each
        for each in unknown
        if each.outcome in LEAVING_OUTCOMES or (each.unit.handle and each.outcome in VAN_STATES)
    ]
    if not made:
        return
    named = vans.c.uuid.in_([each.unit.uuid for each in made])
    on_other_deployables = set(tx.execute(sa.select(vans.c.uuid).where(named)).scalars())
    for each in made:
        if each.unit.uuid not in on_other_deployables:
            offer = deployable.spec.offer(each.unit.place.offer)
            request = Request(offer.resource_class if offer else "")
            van = Van(VAN_STATES[each.outcome], request, each.unit, Owner(), None, each.fault)
            deployable.add_van(van, "recovered")
            if van.unit.preloads and van.state in WANTED:
                deployable.release_van(van)  # It was claimed only to load a bitstream.


def repeat_releases(
    tx: Transaction, deployable: StoredDeployable, report: DeployableReport
) -> None:
    """End the VANs that were released after the backup, by a report that is ahead of the ledger.

    An agent drops a unit from its journal only once it has released it. If something is still in
    the unit's place, the journal may have been lost instead, and the next order decides.
    """
    outcomes = {each.unit.uuid: each.outcome for each in report.units}
    present = {*outcomes, *(each.name for each in deployable.spec.foreign)}
    for uuid, van in list(deployable.vans.items()):
        if van.unit.place == UNLOCATED:  # It is imported, so the agent may never have had it.
            continue
        if van.state in LEAVING and uuid not in present:
            # To clean its place again would erase what a drive has been used for since.
            deployable.update_van(replace(van, state=VanState.RELEASED, fault=None), "cleaned")
        if van.state not in WANTED or not van.unit.handle:
            continue
        if uuid in outcomes:
            released = outcomes[uuid] in (*LEAVING_OUTCOMES, Outcome.RELEASED)
        else:
            released = not any(
                each.name == uuid or each.place.overlaps(van.unit.place)
                for each in deployable.spec.foreign
            )
        if released:
            releases.fail_bind(
                tx, deployable, van, FailureReason.LOST, f"{deployable.row.name}: {RELEASED_SINCE}"
            )
            if uuid not in outcomes:  # Its place was cleaned then, and may have other uses now.
                deployable.update_van(
                    replace(deployable.vans[uuid], state=VanState.RELEASED), "cleaned"
                )


def abandon_bind(tx: Transaction, deployable: StoredDeployable, van: Van, fault: str) -> None:
    """Fail a bind that may have been in progress when a backup was taken, and clean nothing.

    It may have ended long ago, and a guest may have its units. So their VANs are deleted: the agent
    cleans what is half made, and what it has finished is recovered without an owner.
    """
    named = arqs.c.van_uuid == van.unit.uuid
    binding = tx.execute(sa.select(arqs.c.binding_uuid).where(named)).scalar()
    query = sa.select(arqs.c.van_uuid).where(arqs.c.binding_uuid == binding if binding else named)
    uuids = {van.unit.uuid, *filter(None, tx.execute(query).scalars())}
    releases.fail_bind(tx, deployable, van, FailureReason.TIMEOUT, fault)
    tx.flush()
    tx.execute(vans.delete().where(vans.c.uuid.in_(uuids)))
    for each in deployable_store.cached(tx).values():
        each.vans = {uuid: kept for uuid, kept in each.vans.items() if uuid not in uuids}
