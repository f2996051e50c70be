"""Brings a database that was restored from a backup up to date with what an agent reports."""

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
STATES = {
    Outcome.READY: VanState.READY,
    Outcome.LOST: VanState.LOST,
    Outcome.PREPARING: VanState.PROGRAMMING,
    Outcome.RELEASING: VanState.RELEASING,
    Outcome.WITHHELD: VanState.WITHHELD,
    Outcome.QUARANTINED: VanState.QUARANTINED,
}


def add_unowned_vans(
    tx: Transaction, account: StoredDeployable, unknown: Sequence[UnitReport]
) -> None:
    """Write a VAN without an owner for each unit that the agent has made and the ledger lacks.

    Orders then name it again, and an admin can release or adopt it. A unit that is still being
    made is left for a later report: this one may be old, and a guest may have the unit by now.
    """
    made = [
        news
        for news in unknown
        if news.outcome in LEAVING_OUTCOMES or (news.unit.handle and news.outcome in STATES)
    ]
    if not made:
        return
    named = vans.c.uuid.in_([news.unit.uuid for news in made])
    elsewhere = set(tx.execute(sa.select(vans.c.uuid).where(named)).scalars())
    for news in made:
        if news.unit.uuid not in elsewhere:
            offer = account.spec.offer(news.unit.place.offer)
            request = Request(offer.resource_class if offer else "")
            van = Van(STATES[news.outcome], request, news.unit, Owner(), None, news.fault)
            account.add_van(van, "recovered")
            if van.unit.preloads and van.state in WANTED:
                account.release_van(van)  # It has loaded its bitstream, which was all its purpose.


def repeat_releases(tx: Transaction, account: StoredDeployable, report: DeployableReport) -> None:
    """End the VANs that were released after the backup. The report is ahead of the ledger.

    An agent drops a unit from its journal only once it has released it. If something is still
    in the unit's place, the journal may have been lost instead, and the next order decides.
    """
    outcomes = {news.unit.uuid: news.outcome for news in report.units}
    remains = {*outcomes, *(each.name for each in account.spec.foreign)}
    for uuid, van in list(account.vans.items()):
        if van.unit.place == UNLOCATED:  # It is imported, so the agent may never have had it.
            continue
        if van.state in LEAVING and uuid not in remains:
            # To clean its place again would erase what a drive has been used for since.
            account.update_van(replace(van, state=VanState.RELEASED, fault=None), "cleaned")
        if van.state not in WANTED or not van.unit.handle:
            continue
        if uuid in outcomes:
            released = outcomes[uuid] in (*LEAVING_OUTCOMES, Outcome.RELEASED)
        else:
            released = not any(
                each.name == uuid or each.place.overlaps(van.unit.place)
                for each in account.spec.foreign
            )
        if released:
            releases.fail_bind(
                tx, account, van, FailureReason.LOST, f"{account.row.name}: {RELEASED_SINCE}"
            )
            if uuid not in outcomes:  # Its place was cleaned then, and may have other uses now.
                account.update_van(replace(account.vans[uuid], state=VanState.RELEASED), "cleaned")


def abandon_bind(tx: Transaction, account: StoredDeployable, van: Van, fault: str) -> None:
    """Fail a bind that a backup may have caught under way, and order nothing cleaned.

    It may have ended long ago, and a guest may have its units. So their VANs are deleted: the
    agent cleans what is half made, and what it has finished is recovered without an owner.
    """
    named = arqs.c.van_uuid == van.unit.uuid
    binding = tx.execute(sa.select(arqs.c.binding_uuid).where(named)).scalar()
    query = sa.select(arqs.c.van_uuid).where(arqs.c.binding_uuid == binding if binding else named)
    uuids = {van.unit.uuid, *filter(None, tx.execute(query).scalars())}
    releases.fail_bind(tx, account, van, FailureReason.TIMEOUT, fault)
    tx.flush()
    tx.execute(vans.delete().where(vans.c.uuid.in_(uuids)))
    for each in deployable_store.cached(tx).values():
        each.vans = {uuid: kept for uuid, kept in each.vans.items() if uuid not in uuids}
