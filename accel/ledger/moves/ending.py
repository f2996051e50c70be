"""Confirms or reverts an instance's move to another host.

A move starts with a binding that `replaces` another. Until it ends, the instance holds both.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import Conflict
from accel.ledger.allocation import arqs, attachments, bindings, lease_terms, releases, vans
from accel.ledger.transaction import OWN_ARQ, Condition, Transaction
from accel.model.states import ArqState

ARQ, BINDING = tables.arqs.c, tables.bindings.c


def confirm(tx: Transaction, instance: str) -> None:
    """End the instance's move by releasing the bindings that have been replaced."""
    rows, incoming = _lock_arqs(tx, instance)
    if not incoming:
        return
    is_new_binding = BINDING.uuid.in_({row.binding_uuid for row in incoming})
    _require_ready(tx, incoming, is_new_binding)
    replaced = set(tx.execute(sa.select(BINDING.replaces).where(is_new_binding)).scalars())
    staying = [row for row in rows if row.binding_uuid not in replaced]
    _require_on_host(tx, staying, incoming[0].host_id)

    bindings.record_move(tx, "confirmed", incoming[0].binding_uuid)
    releases.delete_detached(tx, [row for row in rows if row.binding_uuid in replaced])
    is_incoming = ARQ.id.in_([row.id for row in incoming])
    tx.execute(tables.arqs.update().where(is_incoming), {"incoming": False, "updated_at": tx.now})
    tx.execute(
        tables.bindings.update().where(is_new_binding), {"replaces": None, "updated_at": tx.now}
    )
    for van in vans.find(tx, is_incoming):
        if van.attachment:
            attachments.save_guest_address(tx, van.uuid, van.attachment)
    lease_terms.recheck_expired(tx, instance)


def revert(tx: Transaction, instance: str) -> None:
    """End the instance's move by releasing the bindings at its destination."""
    _, incoming = _lock_arqs(tx, instance)
    if incoming:
        bindings.record_move(tx, "reverted", incoming[0].binding_uuid)
        releases.delete_detached(tx, incoming)
        lease_terms.recheck_expired(tx, instance)


def _lock_arqs(tx: Transaction, instance: str) -> tuple[Sequence[sa.Row[Any]], list[sa.Row[Any]]]:
    """Lock and return all the instance's ARQs, and those at the destination of its move.

    Another project's move is not seen.
    """
    rows = arqs.lock(tx, ARQ.instance_uuid == instance)
    incoming = [row for row in rows if row.incoming]
    named = sa.select(ARQ.id).where(ARQ.id.in_([row.id for row in incoming]))
    hidden = incoming and len(tx.execute(named.where(OWN_ARQ)).all()) < len(incoming)
    return rows, [] if hidden else incoming


def _require_ready(
    tx: Transaction, incoming: Sequence[sa.Row[Any]], is_new_binding: Condition
) -> None:
    """Raise Conflict unless the destination's bindings have all their units, and all work."""
    for row in incoming:
        if row.state != ArqState.BOUND or row.fault:
            why = row.fault or "wait until it is Bound"
            raise Conflict(f"Binding {row.binding_uuid} is not ready: {why}; or revert the move.")
    if incomplete := bindings.list_incomplete(tx, is_new_binding):
        binding = incomplete[0]
        raise Conflict(f"Binding {binding.uuid} is not ready: {binding.fault}; revert the move.")


def _require_on_host(tx: Transaction, rows: Sequence[sa.Row[Any]], host_id: int) -> None:
    """Raise Conflict if any of the ARQs holds a unit on another host, as it would be left there."""
    for row in rows:
        if not row.van_uuid or row.host_id == host_id:
            continue
        if not (tx.caller.sees_all or row.project_id == tx.caller.project_id):
            raise Conflict(
                f"Another project's units of instance {row.instance_uuid} would be left behind; "
                "have an admin release them."
            )
        raise Conflict(
            f"{row.binding_uuid or row.uuid} would be left behind on {row.hostname}; "
            "bind its replacement, or release it."
        )
