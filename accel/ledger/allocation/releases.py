"""Releases units: by unbinding or deleting their ARQs, by force, or when a bind fails.

A release is recorded at once, and the agent cleans afterwards.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import Attached, NotFound
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, bindings, dequeue, self_service, vans
from accel.ledger.deployable_store import StoredDeployable, Van
from accel.ledger.transaction import OWN_ARQ, Condition, Transaction
from accel.model.reporting.counters import FailureReason
from accel.model.states import WANTED, ArqState

ARQ = tables.arqs.c
IN_BINDINGS = arqs.BY_INSTANCE & ARQ.binding_uuid.is_not(None)
BY_BINDING = (ARQ.binding_uuid == sa.bindparam("binding")) & OWN_ARQ
WITHOUT_UNIT = {"slot": None, "van_uuid": None}


def unbind(tx: Transaction, uuids: Sequence[str]) -> None:
    """Make the ARQs `Unbound`, and release their units. Raise Attached if a guest has one."""
    rows = arqs.lock(tx, arqs.BY_UUID, uuids=list(uuids))
    arqs.require_found(uuids, [row.uuid for row in rows])
    _require_detached(tx, rows)
    _release_vans(tx, rows)
    placing = ("instance_uuid", "host_id", "hostname", "rp_uuid", "binding_uuid", "fault")
    cleared = dict.fromkeys((*placing, "event_due_at", "orphaned_at"))
    _clear_units(tx, rows, ArqState.UNBOUND, incoming=False, **cleared)


def delete_arqs(tx: Transaction, uuids: Sequence[str], *, placed_too: bool) -> list[str] | None:
    """Delete those of the ARQs that exist, release their units, and return their UUIDs.

    Without `placed_too`, if any has an instance, delete nothing and return None.
    """
    rows = arqs.lock(tx, arqs.BY_UUID, uuids=list(uuids))
    if not placed_too and any(row.instance_uuid for row in rows):
        return None
    delete_detached(tx, rows)
    return [row.uuid for row in rows]


def delete_instance_arqs(tx: Transaction, instance: str, *, bindings_only: bool = False) -> None:
    """Delete an instance's ARQs, and release their units. Raise Attached if a guest has one.

    Its queued bindings are cancelled first, so that one which is being served is released too.
    """
    dequeue.cancel(tx, bindings.BINDING.instance_uuid == instance)
    where = IN_BINDINGS if bindings_only else arqs.BY_INSTANCE
    delete_detached(tx, arqs.lock(tx, where, instance=instance))


def delete_binding(tx: Transaction, uuid: str) -> None:
    """Release a binding, or cancel it if it is queued. Raise Attached if a guest has a unit."""
    rows = arqs.lock(tx, BY_BINDING, binding=uuid)
    if not rows and dequeue.cancel(tx, bindings.BINDING.uuid == uuid):
        return
    rows = rows or arqs.lock(tx, BY_BINDING, binding=uuid)  # It may just have been served.
    if not rows:
        raise NotFound(f"Binding not found with uuid={uuid}.")
    delete_detached(tx, rows)


def delete_detached(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    """Delete locked ARQs, and release their units. Raise Attached if a guest has one."""
    self_service.require_own(tx, (row.binding_uuid for row in rows))
    _require_detached(tx, rows)
    _release_and_delete(tx, rows)


def force_delete(tx: Transaction, where: Condition, event: str) -> None:
    """Delete the matching ARQs that the caller may see, and release their units, attached or not.

    Their owner did not ask for that, so `event` is recorded for each.
    """
    force_delete_locked(tx, arqs.lock(tx, where & tx.visible(tables.arqs)), event)


def force_delete_locked(tx: Transaction, rows: Sequence[sa.Row[Any]], event: str) -> None:
    """Like `force_delete`, for ARQs of any project that are already locked."""
    for row in rows:
        named = {name: getattr(row, name) for name in ("hostname", "instance_uuid", "project_id")}
        tx.record_event(event, arq_uuid=row.uuid, van_uuid=row.van_uuid, **named)
    _release_and_delete(tx, rows)


def delete_superseded(tx: Transaction, instance: str, kept: Sequence[str]) -> None:
    """Force-delete the ARQs that Nova bound for an instance, except those in `kept`."""
    others = (ARQ.instance_uuid == instance) & ARQ.binding_uuid.is_(None) & ARQ.uuid.not_in(kept)
    force_delete(tx, others, "arq.orphaned")


def force_release(tx: Transaction, uuids: Sequence[str] | None, instance: str | None) -> None:
    """Force-delete the ARQs with these UUIDs, or else the instance's, at an admin's request."""
    if uuids:
        arqs.get(tx, uuids)  # Raises NotFound.
        force_delete(tx, ARQ.uuid.in_(uuids), "arq.forced")
    else:
        dequeue.cancel(tx, bindings.BINDING.instance_uuid == instance)
        force_delete(tx, ARQ.instance_uuid == instance, "arq.forced")


def force_release_van(tx: Transaction, uuid: str) -> None:
    """Release a VAN, attached or not, and delete its ARQ if it has one."""
    deployable, _ = vans.lock(tx, uuid)
    force_delete(tx, ARQ.van_uuid == uuid, "arq.forced")
    van = deployable.vans.get(uuid)
    if van and van.state in WANTED:
        deployable.release_van(van)


def fail_bind(
    tx: Transaction, deployable: StoredDeployable, van: Van, reason: FailureReason, fault: str
) -> None:
    """Release a VAN that cannot be made or kept, and make its ARQ `BindFailed`.

    If it was never ready, the rest of its binding fails and is released too, with the same fault.
    """
    deployable.release_van(van, "failed", fault)
    rows = arqs.lock_rows(tx, ARQ.van_uuid == van.unit.uuid)
    # Once a unit has been ready, a guest may be running on the binding's other units.
    if rows and rows[0].binding_uuid and van.unit.handle is None:
        binding = ARQ.binding_uuid == rows[0].binding_uuid
        others = arqs.lock_rows(tx, binding & (ARQ.id != rows[0].id))
        for its_deployable, other in _vans_of(tx, others):
            its_deployable.release_van(other, fault=fault)
        rows = [*rows, *others]
    if rows:
        tx.counters.count(reason)
    nova_is_waiting = van.by_nova and van.unit.handle is None
    tx.nova_event_due |= nova_is_waiting
    event_due_at = tx.now if nova_is_waiting else None
    _clear_units(tx, rows, ArqState.BIND_FAILED, fault=fault, event_due_at=event_due_at)


def _require_detached(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    """Raise Attached if a guest has the VAN of any of these ARQs."""
    for deployable, van in _vans_of(tx, rows):
        if van.attachment:
            hostname = deployable.row.hostname
            raise Attached(
                f"VAN {van.unit.uuid} is attached to {van.attachment} on {hostname}; "
                "detach it first, or have an admin release it by force."
            )


def _release_vans(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    for deployable, van in _vans_of(tx, rows):
        deployable.release_van(van)


def _vans_of(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[tuple[StoredDeployable, Van]]:
    """Return the VANs that these ARQs hold, each with its deployable."""
    holding = [row for row in rows if row.van_uuid]
    found = {
        deployable.row.rp_uuid: deployable for deployable in deployable_store.cached(tx).values()
    }
    if not_loaded := {row.rp_uuid for row in holding} - found.keys():
        more = deployable_store.load(tx, deployable_store.BY_PROVIDER, providers=list(not_loaded))
        found |= {deployable.row.rp_uuid: deployable for deployable in more}
    return [(found[row.rp_uuid], found[row.rp_uuid].vans[row.van_uuid]) for row in holding]


def _clear_units(
    tx: Transaction, rows: Sequence[sa.Row[Any]], state: ArqState, **values: object
) -> None:
    """Give the ARQs a state in which they hold no unit, and update their bindings."""
    chosen = tables.arqs.update().where(ARQ.id.in_([row.id for row in rows]))
    tx.execute(chosen, {"state": state, "updated_at": tx.now, **WITHOUT_UNIT, **values})
    bindings.record_units_lost(tx, rows)


def _release_and_delete(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> None:
    if rows:
        _release_vans(tx, rows)
        tx.execute(arqs.DELETE, {"ids": [row.id for row in rows]})
        bindings.record_units_lost(tx, rows)
