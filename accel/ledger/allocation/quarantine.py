"""An operator's calls to end a quarantine. Only the agent's answer frees the place."""

from collections.abc import Sequence
from dataclasses import replace

from accel.errors import Conflict
from accel.ledger.allocation import vans
from accel.ledger.deployable_store import Recovery, StoredDeployable, Van
from accel.ledger.transaction import Transaction
from accel.model.states import LEAVING, Step, VanState

SETBACKS = {VanState.QUARANTINED: Step.QUARANTINE, VanState.WITHHELD: Step.WITHHOLD}


def retry_cleaning(tx: Transaction, uuid: str) -> None:
    account, van = vans.lock(tx, uuid)
    if van is None:
        return
    if van.state not in LEAVING:
        raise Conflict(f"VAN {uuid} is {van.state}; it is cleaned once it has been released.")
    _ask(tx, account, van, "retried", van.fault, marked_clean=False)


def mark_clean(tx: Transaction, uuid: str, reason: str) -> None:
    account, van = vans.lock(tx, uuid)
    if van is None:
        return
    if van.state is not VanState.QUARANTINED:
        why = f" ({van.fault})" if van.fault else ""
        raise Conflict(
            f"VAN {uuid} is {van.state}{why}; only one that is Quarantined can be marked clean."
        )
    _ask(tx, account, van, "marked_clean", reason, marked_clean=True)


def finish_recoveries(account: StoredDeployable, asked: Sequence[Van], generation: int) -> None:
    """`asked` has the VANs as they were before the report of this generation was recorded."""
    for before in asked:
        van = account.vans[before.unit.uuid]
        if not van.recovery:
            continue
        # A guest that has opened it since may have undone what the admin vouched for.
        holds = (VanState.QUARANTINED,) if van.recovery.marked_clean else LEAVING
        if van.recovery.generation <= generation or van.state not in holds:
            # A change of state is in the history already.
            event = SETBACKS.get(van.state) if van.state is before.state else None
            account.update_van(replace(van, recovery=None), event)


def _ask(
    tx: Transaction,
    account: StoredDeployable,
    van: Van,
    event: str,
    detail: str | None,
    *,
    marked_clean: bool,
) -> None:
    """Its state stays, so that no claim takes the place meanwhile."""
    if not account.row.alive:
        raise Conflict(
            f"Host {account.row.hostname} is silent, and only its agent can look at the unit; "
            "start the agent, or forget the host if it is gone for good."
        )
    if not account.row.digest:
        raise Conflict(
            f"The agent of {account.row.hostname} does not report {account.row.address}; "
            "bring the device back, or forget it if it is gone for good."
        )
    account.increment_generation()
    recovery = Recovery(account.generation, marked_clean)
    account.update_van(replace(van, recovery=recovery, request_id=tx.caller.request_id), None)
    account.record_event(f"van.{event}", van_uuid=van.unit.uuid, detail=detail, **vars(van.owner))
