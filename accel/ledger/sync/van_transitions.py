"""Moves a deployable's VANs on, by what its agent has done with them."""

from dataclasses import replace

import sqlalchemy as sa

from accel.db.tables import arqs, vans
from accel.ledger.allocation import bindings, releases
from accel.ledger.deployable_store import VAN_COLUMNS, StoredDeployable, Van
from accel.ledger.sync import backup_recovery
from accel.ledger.transaction import Transaction
from accel.model.hardware import UNLOCATED, Holding
from accel.model.messages import DeployableReport, UnitReport
from accel.model.reporting.counters import TIME_TO_READY, BindStage, FailureReason
from accel.model.scheduling import fit, ranking
from accel.model.states import (
    HOLDS_PLACE,
    IN_PROGRESS,
    LEAVING,
    LIVE,
    TRANSITIONS,
    WANTED,
    ArqState,
    Outcome,
    Step,
    VanState,
)

GIVEN_UP = (Outcome.RELEASING, Outcome.WITHHELD, Outcome.QUARANTINED, Outcome.RELEASED)
FAILURES = {
    Outcome.REJECTED: FailureReason.REJECTED,
    Outcome.FAILED: FailureReason.DRIVER,
    Outcome.LOST: FailureReason.LOST,
    Outcome.BLOCKED: FailureReason.PLACE_TAKEN,
}
GENERATION_JUMP = 1_000_000
CHANGE_ARQ = arqs.update().where(arqs.c.van_uuid == sa.bindparam("van"))


def apply_report(tx: Transaction, account: StoredDeployable, report: DeployableReport) -> None:
    account.loaded = report.loaded
    if report.generation > account.row.generation:
        # The database was restored from a backup. Only a higher generation gets past the agent.
        _outdate_lost_orders(account, report)
        backup_recovery.repeat_releases(tx, account, report)
    _account_for_strangers(tx, account, report)

    # A blocked unit needs a new place, which depends on what became of the others.
    for news in sorted(report.units, key=lambda news: news.outcome is Outcome.BLOCKED):
        if van := account.vans.get(news.unit.uuid):
            _move_on(tx, account, van, news)
            unmade = news.outcome is Outcome.BLOCKED and van.unit.handle
            given_up = (news.outcome in GIVEN_UP or unmade) and van.state in WANTED
            if given_up and report.generation == account.generation:
                _outdate_lost_orders(account, report)  # One of them had this generation.

    reported = {news.unit.uuid for news in report.units}
    unfinished = report.generation != account.generation or any(
        van.state in IN_PROGRESS or name not in reported
        for name, van in account.vans.items()
        if van.state in LIVE
    )
    if not unfinished:
        account.order_due = False
    elif not account.order_due:
        account.request_order()


def mark_all_lost(tx: Transaction, account: StoredDeployable, why: str) -> None:
    """Nothing verifies the units of a device that its agent knows nothing of."""
    for van in list(account.vans.values()):
        if van.state is VanState.READY:
            _put(tx, account, replace(van, state=VanState.LOST, fault=why), Step.LOSE)


def _outdate_lost_orders(account: StoredDeployable, report: DeployableReport) -> None:
    """Orders from before a restore may be on their way, with generations above any yet reported."""
    account.increment_generation(
        beyond=max(report.generation, account.generation) + GENERATION_JUMP
    )


def _account_for_strangers(
    tx: Transaction, account: StoredDeployable, report: DeployableReport
) -> None:
    """Deal with what the host holds and the ledger does not.

    A unit that was once released is released again, and one that the agent has made gets a VAN
    without an owner. The rest is foreign.
    """
    made = [news for news in report.units if news.outcome in HOLDS_PLACE]
    held = [Holding(news.unit.uuid, news.unit.place) for news in made]
    unknown = [each.name for each in held if each.name not in account.vans]
    strangers = [each for each in (*account.spec.foreign, *held) if each.name not in account.vans]
    if strangers:
        named = vans.c.uuid.in_([each.name for each in strangers])
        query = sa.select(*VAN_COLUMNS).where(named, vans.c.deployable_id == account.row.id)
        for row in tx.execute(query).all():
            account.release_van(Van.from_row(row), "reappeared")
    backup_recovery.add_unowned_vans(
        tx, account, [n for n in made if n.unit.uuid not in account.vans]
    )
    foreign = tuple(each for each in strangers if each.name not in account.vans)
    account.spec = replace(account.spec, foreign=foreign)
    if set(unknown) - {each.name for each in account.row.shape.foreign}:
        # Further orders from before a restore may follow the one that made this unit.
        _outdate_lost_orders(account, report)


def _move_on(tx: Transaction, account: StoredDeployable, van: Van, news: UnitReport) -> None:
    # The agent knows better where an imported unit is, and what a restored database has missed.
    located = van.unit.place == UNLOCATED != news.unit.place
    if located or news.unit.programmings > van.unit.programmings:
        van = replace(van, unit=news.unit)
        account.update_van(van, None)
    changed = (news.unit.place, news.unit.programmings) != (van.unit.place, van.unit.programmings)
    # A release is of the unit as the agent has it, which may not have heard of the change.
    if changed and van.state not in LEAVING:
        return
    # The ledger keeps it, so that an agent that loses its journal still knows the card.
    identity = news.unit.identity or van.unit.identity
    if (van.state, news.outcome) not in TRANSITIONS:
        same_state = van.state.lower() == news.outcome and van.state is not VanState.RELEASING
        # The reason may have changed, or the handle when a reboot was made good.
        unit = replace(van.unit, handle=news.unit.handle, identity=identity)
        current = replace(van, unit=unit, fault=news.fault or van.fault)
        if same_state and current != van:
            _put(tx, account, current, None)
        return
    step, state = TRANSITIONS[van.state, news.outcome]
    if step is Step.FAIL:
        _fail(tx, account, van, news)
    elif step is Step.MOVE:
        _place_again(tx, account, van, news)
    else:
        unit = replace(van.unit, handle=news.unit.handle or van.unit.handle, identity=identity)
        # A clean release keeps the reason why its bind failed.
        fault = van.fault if van.state is VanState.RELEASING and not news.fault else news.fault
        van = replace(van, state=state, unit=unit, fault=fault)
        _put(tx, account, van, step)
        if step is Step.COMPLETE and van.owner.arq_uuid is None:
            account.release_van(van)
        elif step is Step.COMPLETE and van.claimed_at:
            seconds = (tx.now - van.claimed_at).total_seconds()
            tx.counters.observe(TIME_TO_READY, seconds)
            tx.counters.observe(BindStage.DRIVER, news.seconds)
            tx.counters.observe(BindStage.WAIT, seconds - news.seconds)


def _fail(tx: Transaction, account: StoredDeployable, van: Van, news: UnitReport) -> None:
    releases.fail_bind(
        tx, account, van, FAILURES[news.outcome], f"{account.row.name}: {news.fault}"
    )


def _put(tx: Transaction, account: StoredDeployable, van: Van, event: str | None) -> None:
    account.update_van(van, event)
    if van.state in (VanState.READY, VanState.LOST):
        values: dict[str, object] = {
            "state": ArqState.BOUND,
            "fault": van.fault,
            "updated_at": tx.now,
        }
        if van.by_nova and event is Step.COMPLETE:
            values["event_due_at"] = tx.now
            tx.nova_event_due = True
        tx.execute(CHANGE_ARQ, {"van": van.unit.uuid, **values})
        if event is Step.COMPLETE and van.owner.arq_uuid and not van.by_nova:
            bindings.record_unit_bound(tx, van.unit.uuid)


def _place_again(tx: Transaction, account: StoredDeployable, van: Van, news: UnitReport) -> None:
    site = account.state(without=van.unit.uuid)
    same_offer = tuple(o for o in site.deployable.offers if o.name == van.unit.place.offer)
    place = fit.fit(replace(site.deployable, offers=same_offer), site.held, van.request)
    if not isinstance(place, fit.Refusal):
        place = ranking.least_blocking_place(site, site.held, place)
    if isinstance(place, fit.Refusal) or place == van.unit.place:
        _fail(tx, account, van, news)
    else:
        account.update_van(replace(van, unit=replace(van.unit, place=place)), Step.MOVE)
        account.increment_generation()
