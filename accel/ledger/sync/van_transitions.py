"""Changes the states of VANs, and of their ARQs, by what an agent reports of their units."""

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
CONFIRMING_OUTCOMES = {
    VanState.PREPARING: Outcome.PREPARING,
    VanState.READY: Outcome.READY,
    VanState.LOST: Outcome.LOST,
    VanState.WITHHELD: Outcome.WITHHELD,
    VanState.QUARANTINED: Outcome.QUARANTINED,
    VanState.RELEASED: Outcome.RELEASED,
}
"""For each state, the outcome with which an agent confirms it."""
GENERATION_JUMP = 1_000_000
UPDATE_ARQ = arqs.update().where(arqs.c.van_uuid == sa.bindparam("van"))


def apply_report(tx: Transaction, deployable: StoredDeployable, report: DeployableReport) -> None:
    """Update a deployable's VANs from its agent's report, and note if an order is still due."""
    deployable.loaded = report.loaded
    if report.generation > deployable.row.generation:
        # The database was restored from a backup. Only a higher generation gets past the agent.
        _jump_generation(deployable, report)
        backup_recovery.repeat_releases(tx, deployable, report)
    _record_unknown_units(tx, deployable, report)

    # A blocked unit needs a new place, which depends on what became of the others.
    for each in sorted(report.units, key=lambda each: each.outcome is Outcome.BLOCKED):
        van = deployable.vans.get(each.unit.uuid)
        if van is None:
            continue
        _apply_unit_report(tx, deployable, van, each)
        unmade = each.outcome is Outcome.BLOCKED and van.unit.handle
        given_up = (each.outcome in GIVEN_UP or unmade) and van.state in WANTED
        if given_up and report.generation == deployable.generation:
            # The agent obeyed another order with this generation, from before a restore.
            _jump_generation(deployable, report)

    reported = {each.unit.uuid for each in report.units}
    unfinished = report.generation != deployable.generation or any(
        van.state in IN_PROGRESS or name not in reported
        for name, van in deployable.vans.items()
        if van.state in LIVE
    )
    if not unfinished:
        deployable.order_due = False
    elif not deployable.order_due:
        deployable.request_order()


def mark_all_lost(tx: Transaction, deployable: StoredDeployable, why: str) -> None:
    """Mark a deployable's bound VANs as lost, as no agent verifies their units any longer."""
    for van in list(deployable.vans.values()):
        if van.state in (VanState.READY, VanState.PROGRAMMING):
            _update_van_and_arq(
                tx, deployable, replace(van, state=VanState.LOST, fault=why), Step.LOSE
            )


def _jump_generation(deployable: StoredDeployable, report: DeployableReport) -> None:
    """Raise the generation far above that of any order from before a restore of the database.

    Such orders may still be on their way, with generations above any that has been reported.
    """
    deployable.increment_generation(
        beyond=max(report.generation, deployable.generation) + GENERATION_JUMP
    )


def _record_unknown_units(
    tx: Transaction, deployable: StoredDeployable, report: DeployableReport
) -> None:
    """Record the units that the host holds and that have no live VAN.

    A unit that was once released is released again, and one that the agent has made gets a VAN
    without an owner. The rest is foreign.
    """
    made = [each for each in report.units if each.outcome in HOLDS_PLACE]
    unknown = [each for each in made if each.unit.uuid not in deployable.vans]
    holdings = [each for each in deployable.spec.foreign if each.name not in deployable.vans]
    holdings += [Holding(each.unit.uuid, each.unit.place) for each in unknown]
    if holdings:
        named = vans.c.uuid.in_([each.name for each in holdings])
        query = sa.select(*VAN_COLUMNS).where(named, vans.c.deployable_id == deployable.row.id)
        for row in tx.execute(query).all():
            deployable.release_van(Van.from_row(row), "reappeared")
    never_stored = [each for each in unknown if each.unit.uuid not in deployable.vans]
    backup_recovery.add_unowned_vans(tx, deployable, never_stored)
    foreign = tuple(each for each in holdings if each.name not in deployable.vans)
    deployable.spec = replace(deployable.spec, foreign=foreign)
    already_foreign = {each.name for each in deployable.row.shape.foreign}
    if any(each.unit.uuid not in already_foreign for each in unknown):
        # Further orders from before a restore may follow the one that made this unit.
        _jump_generation(deployable, report)


def _apply_unit_report(
    tx: Transaction, deployable: StoredDeployable, van: Van, report: UnitReport
) -> None:
    """Take the step that `TRANSITIONS` gives for a VAN's state and its unit's outcome."""
    unit = report.unit
    # The agent knows better where an imported unit is, and what a restored database has missed.
    located = van.unit.place == UNLOCATED and unit.place != UNLOCATED
    is_gone = report.outcome is Outcome.RELEASED and van.state in WANTED
    if located or (unit.programmings > van.unit.programmings and not is_gone):
        van = replace(van, unit=unit)
        deployable.update_van(van, None)
        if not located and van.state in WANTED:
            # The report may be late, and the agent have remade the unit as the backup had it.
            deployable.increment_generation()
    agent_is_behind = (unit.place, unit.programmings) != (van.unit.place, van.unit.programmings)
    # A release is of the unit as the agent has it, so there that does not matter.
    if agent_is_behind and van.state not in LEAVING:
        return
    # The ledger keeps it, so that an agent that loses its journal still knows the card.
    identity = unit.identity or van.unit.identity
    if (van.state, report.outcome) not in TRANSITIONS:
        # The fault may have changed, or the handle when the unit was remade after a reboot.
        unit = replace(van.unit, handle=unit.handle, identity=identity)
        current = replace(van, unit=unit, fault=report.fault or van.fault)
        if CONFIRMING_OUTCOMES.get(van.state) is report.outcome and current != van:
            _update_van_and_arq(tx, deployable, current, None)
        return

    step, state = TRANSITIONS[van.state, report.outcome]
    if step is Step.FAIL:
        _fail_bind(tx, deployable, van, report)
    elif step is Step.MOVE:
        _move_to_free_place(tx, deployable, van, report)
    else:
        unit = replace(van.unit, handle=unit.handle or van.unit.handle, identity=identity)
        # A clean release keeps the reason why its bind failed.
        fault = van.fault if van.state is VanState.RELEASING and not report.fault else report.fault
        van = replace(van, state=state, unit=unit, fault=fault)
        _update_van_and_arq(tx, deployable, van, step)
        if step is Step.COMPLETE and van.owner.arq_uuid is None:
            deployable.release_van(van)  # It was claimed only to load a bitstream.
        elif step is Step.COMPLETE and van.claimed_at:
            seconds = (tx.now - van.claimed_at).total_seconds()
            tx.counters.observe(TIME_TO_READY, seconds)
            tx.counters.observe(BindStage.DRIVER, report.seconds)
            tx.counters.observe(BindStage.WAIT, seconds - report.seconds)


def _fail_bind(tx: Transaction, deployable: StoredDeployable, van: Van, report: UnitReport) -> None:
    """Fail the VAN's bind, with the fault that its agent reported."""
    releases.fail_bind(
        tx, deployable, van, FAILURES[report.outcome], f"{deployable.row.name}: {report.fault}"
    )


def _update_van_and_arq(
    tx: Transaction, deployable: StoredDeployable, van: Van, event: str | None
) -> None:
    """Store a changed VAN. If it is ready or lost, make its ARQ `Bound`, with the VAN's fault."""
    deployable.update_van(van, event)
    if van.state in (VanState.READY, VanState.LOST):
        values: dict[str, object] = {
            "state": ArqState.BOUND,
            "fault": van.fault,
            "updated_at": tx.now,
        }
        if van.by_nova and event is Step.COMPLETE:
            values["event_due_at"] = tx.now
            tx.nova_event_due = True
        tx.execute(UPDATE_ARQ, {"van": van.unit.uuid, **values})
        if event is Step.COMPLETE and van.owner.arq_uuid and not van.by_nova:
            bindings.record_unit_bound(tx, van.unit.uuid)


def _move_to_free_place(
    tx: Transaction, deployable: StoredDeployable, van: Van, report: UnitReport
) -> None:
    """Give a unit whose place was taken another place of its offer, or else fail its bind."""
    state = deployable.state(without=van.unit.uuid)
    same_offer = tuple(o for o in state.deployable.offers if o.name == van.unit.place.offer)
    place = fit.fit(replace(state.deployable, offers=same_offer), state.held, van.request)
    if not isinstance(place, fit.Refusal):
        place = ranking.least_blocking_place(state, state.held, place)
    if isinstance(place, fit.Refusal) or place == van.unit.place:
        _fail_bind(tx, deployable, van, report)
    else:
        deployable.update_van(replace(van, unit=replace(van.unit, place=place)), Step.MOVE)
        deployable.increment_generation()
