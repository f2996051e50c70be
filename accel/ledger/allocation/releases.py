"""Giving units up. A release is recorded at once; the agent cleans afterwards."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import Attached, NotFound
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, bindings, vans
from accel.ledger.deployable_store import StoredDeployable, Van
from accel.ledger.transaction import OWN_ARQ, Condition, Transaction
from accel.model.reporting.counters import FailureReason
from accel.model.states import WANTED, ArqState

ARQ = tables.arqs.c
IN_BINDINGS = arqs.BY_INSTANCE & ARQ.binding_uuid.is_not(None)
BY_BINDING = (ARQ.binding_uuid == sa.bindparam("binding")) & OWN_ARQ
UNHELD = {"slot": None, "van_uuid": None}


def unbind(tx: Transaction, uuids: Sequence[str]) -> None:
    rows = arqs.lock(tx, arqs.BY_UUID, uuids=list(uuids))
    arqs.require_found(uuids, [row.uuid for row in rows])
    _require_detached(tx, rows)
    _release(tx, rows)
    unplaced = ("instance_uuid", "host_id", "hostname", "rp_uuid", "binding_uuid", "fault")
    cleared = dict.fromkeys((*unplaced, "event_due_at", "orphaned_at"))
    _update(tx, rows, ArqState.UNBOUND, incoming=False, **cleared)


def delete_arqs(tx: Transaction, uuids: Sequence[str], *, placed_too: bool) -> list[str] | None:
    """Delete those that exist and return their UUIDs.

    Without `placed_too`, if any has an instance, delete nothing and return None.
    """
    rows = arqs.lock(tx, arqs.BY_UUID, uuids=list(uuids))
    if not placed_too and any(row.instance_uuid for row in rows):
        return None
    delete_detached(tx, rows)
    return [row.uuid for row in rows]


def delete_instance_arqs(tx: Transaction, instance: str, *, bindings_only: bool = False) -> None:
    delete_detached(
        tx, arqs.lock(tx, IN_BINDINGS if bindings_only else arqs.BY_INSTANCE, instance=instance)
    )


def delete_binding(tx: Transaction, uuid: str) -> None:
    rows = arqs.lock(tx, BY_BINDING, binding=uuid)
    if not rows:
        raise NotFound(f"Binding not found with uuid={uuid}.")
    delete_detached(tx, rows)


def delete_detached(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    """Delete locked requests at their owner's word."""
    _require_detached(tx, rows)
    _delete(tx, rows)


def force_delete(tx: Transaction, where: Condition, event: str) -> None:
    """Delete requests that their owner did not ask to delete, and say so in the history."""
    force_delete_locked(tx, arqs.lock(tx, where & tx.visible(tables.arqs)), event)


def force_delete_locked(tx: Transaction, rows: Sequence[sa.Row[Any]], event: str) -> None:
    """As `delete`, for locked requests of any project."""
    for row in rows:
        named = {name: getattr(row, name) for name in ("hostname", "instance_uuid", "project_id")}
        tx.record_event(event, arq_uuid=row.uuid, van_uuid=row.van_uuid, **named)
    _delete(tx, rows)


def delete_superseded(tx: Transaction, instance: str, kept: Sequence[str]) -> None:
    others = (ARQ.instance_uuid == instance) & ARQ.binding_uuid.is_(None) & ARQ.uuid.not_in(kept)
    force_delete(tx, others, "arq.orphaned")


def force_release(tx: Transaction, uuids: Sequence[str] | None, instance: str | None) -> None:
    if uuids:
        arqs.get(tx, uuids)
    force_delete(tx, ARQ.uuid.in_(uuids) if uuids else ARQ.instance_uuid == instance, "arq.forced")


def force_release_van(tx: Transaction, uuid: str) -> None:
    """Release a VAN, with its request if it has one."""
    account, _ = vans.lock(tx, uuid)
    force_delete(tx, ARQ.van_uuid == uuid, "arq.forced")
    if (van := account.vans.get(uuid)) and van.state in WANTED:
        account.release_van(van)


def fail_bind(
    tx: Transaction, account: StoredDeployable, van: Van, reason: FailureReason, fault: str
) -> None:
    """End a bind that cannot succeed, and with it the rest of its binding."""
    account.release_van(van, "failed", fault)
    rows = arqs.lock_rows(tx, ARQ.van_uuid == van.unit.uuid)
    # Once a unit has been ready, a guest may be running on the binding's other units.
    if rows and rows[0].binding_uuid and van.unit.handle is None:
        binding = ARQ.binding_uuid == rows[0].binding_uuid
        others = arqs.lock_rows(tx, binding & (ARQ.id != rows[0].id))
        _release(tx, others)
        rows = [*rows, *others]
    if rows:
        tx.counters.count(reason)
    awaited = van.by_nova and van.unit.handle is None
    tx.nova_event_due |= awaited
    _update(tx, rows, ArqState.BIND_FAILED, fault=fault, event_due_at=tx.now if awaited else None)


def _require_detached(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    for account, van in _held(tx, rows):
        if van.attachment:
            raise Attached(
                f"VAN {van.unit.uuid} is attached to {van.attachment} on {account.row.hostname}; "
                "detach it first, or have an admin release it by force."
            )


def _release(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    for account, van in _held(tx, rows):
        account.release_van(van)


def _held(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[tuple[StoredDeployable, Van]]:
    holding = [row for row in rows if row.van_uuid]
    found = {account.row.rp_uuid: account for account in deployable_store.cached(tx).values()}
    if unread := {row.rp_uuid for row in holding} - found.keys():
        more = deployable_store.load(tx, deployable_store.BY_PROVIDER, providers=list(unread))
        found |= {account.row.rp_uuid: account for account in more}
    return [(found[row.rp_uuid], found[row.rp_uuid].vans[row.van_uuid]) for row in holding]


def _update(
    tx: Transaction, rows: Sequence[sa.Row[Any]], state: ArqState, **values: object
) -> None:
    chosen = tables.arqs.update().where(ARQ.id.in_([row.id for row in rows]))
    tx.execute(chosen, {"state": state, "updated_at": tx.now, **UNHELD, **values})
    _update_bindings(tx, rows)


def _delete(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    if rows:
        _release(tx, rows)
        tx.execute(arqs.DELETE, {"ids": [row.id for row in rows]})
        _update_bindings(tx, rows)


def _update_bindings(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    bindings.record_units_lost(tx, {row.binding_uuid for row in rows if row.binding_uuid})
