"""An operator's calls to end a quarantine. Only the agent's report frees the place."""

from collections.abc import Sequence
from dataclasses import replace

from accel.errors import Conflict
from accel.ledger.allocation import vans
from accel.ledger.deployable_store import Recovery, StoredDeployable, Van
from accel.ledger.transaction import Transaction
from accel.model.states import LEAVING, Step, VanState

EVENT_IF_UNCHANGED = {VanState.QUARANTINED: Step.QUARANTINE, VanState.WITHHELD: Step.WITHHOLD}


def retry_cleaning(tx: Transaction, uuid: str) -> None:
    """Have the agent try again to clean a released VAN. One that is clean is left alone."""
    deployable, van = vans.lock(tx, uuid)
    if van is None:
        return
    if van.state not in LEAVING:
        raise Conflict(f"VAN {uuid} is {van.state}; it is cleaned once it has been released.")
    _request_recovery(tx, deployable, van, "retried", van.fault, marked_clean=False)


def mark_clean(tx: Transaction, uuid: str, reason: str) -> None:
    """Tell the agent that an operator has cleaned a quarantined VAN by hand."""
    deployable, van = vans.lock(tx, uuid)
    if van is None:
        return
    if van.state is not VanState.QUARANTINED:
        why = f" ({van.fault})" if van.fault else ""
        raise Conflict(
            f"VAN {uuid} is {van.state}{why}; only one that is Quarantined can be marked clean."
        )
    _request_recovery(tx, deployable, van, "marked_clean", reason, marked_clean=True)


def finish_recoveries(deployable: StoredDeployable, asked: Sequence[Van], generation: int) -> None:
    """Clear the operators' calls that the agent's report of `generation` has answered.

    `asked` has the VANs as they were before that report was recorded.
    """
    for before in asked:
        van = deployable.vans[before.unit.uuid]
        if not van.recovery:
            continue
        # A guest that has opened it since may have undone what the admin vouched for.
        valid_states = (VanState.QUARANTINED,) if van.recovery.marked_clean else LEAVING
        if van.recovery.generation <= generation or van.state not in valid_states:
            # A change of state is in the history already.
            event = EVENT_IF_UNCHANGED.get(van.state) if van.state is before.state else None
            deployable.update_van(replace(van, recovery=None), event)


def _request_recovery(
    tx: Transaction,
    deployable: StoredDeployable,
    van: Van,
    event: str,
    detail: str | None,
    *,
    marked_clean: bool,
) -> None:
    """Put an operator's call on the VAN, for its agent. Raise Conflict if that cannot answer.

    The VAN's state stays, so that no claim takes the place meanwhile.
    """
    if not deployable.row.alive:
        raise Conflict(
            f"Host {deployable.row.hostname} is silent, and only its agent can look at the unit; "
            "start the agent, or forget the host if it is gone for good."
        )
    if not deployable.row.digest:
        raise Conflict(
            f"The agent of {deployable.row.hostname} does not report {deployable.row.address}; "
            "bring the device back, or forget it if it is gone for good."
        )
    deployable.increment_generation()
    recovery = Recovery(deployable.generation, marked_clean)
    deployable.update_van(replace(van, recovery=recovery, request_id=tx.caller.request_id), None)
    deployable.record_event(
        f"van.{event}", van_uuid=van.unit.uuid, detail=detail, **vars(van.owner)
    )
