"""Ending a move. Until then an instance holds its bindings and those that are to replace them."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import Conflict
from accel.ledger.allocation import arqs, attachments, bindings, releases, vans
from accel.ledger.transaction import Transaction
from accel.model.states import ArqState

ARQ, BINDING = tables.arqs.c, tables.bindings.c


def confirm(tx: Transaction, instance: str) -> None:
    """Release what has been replaced."""
    rows, incoming = _lock(tx, instance)
    if not incoming:
        return
    for row in incoming:
        if row.state != ArqState.BOUND or row.fault:
            why = row.fault or "wait until it is Bound"
            raise Conflict(f"Binding {row.binding_uuid} is not ready: {why}; or revert the move.")
    new = BINDING.uuid.in_({row.binding_uuid for row in incoming})
    for binding in bindings.list_incomplete(tx, new):
        raise Conflict(f"Binding {binding.uuid} is not ready: {binding.fault}; revert the move.")
    replaced = set(tx.execute(sa.select(BINDING.replaces).where(new)).scalars())
    leaving = [row for row in rows if row.binding_uuid in replaced]
    for row in rows:
        if row.van_uuid and row.host_id != incoming[0].host_id and row not in leaving:
            if not (tx.caller.sees_all or row.project_id == tx.caller.project_id):
                raise Conflict(
                    f"Another project's units of instance {instance} would be left behind; "
                    "have an admin release them."
                )
            raise Conflict(
                f"{row.binding_uuid or row.uuid} would be left behind on {row.hostname}; "
                "bind its replacement, or release it."
            )
    releases.delete_detached(tx, leaving)
    arrived = tables.arqs.update().where(ARQ.id.in_([row.id for row in incoming]))
    tx.execute(arrived, {"incoming": False, "updated_at": tx.now})
    tx.execute(tables.bindings.update().where(new), {"replaces": None, "updated_at": tx.now})
    for van in vans.find(tx, ARQ.id.in_([row.id for row in incoming])):
        if van.attachment:
            attachments.save_guest_address(tx, van.uuid, van.attachment)


def revert(tx: Transaction, instance: str) -> None:
    releases.delete_detached(tx, _lock(tx, instance)[1])


def _lock(tx: Transaction, instance: str) -> tuple[Sequence[sa.Row[Any]], list[sa.Row[Any]]]:
    """All the instance's requests, and the incoming ones. Another project's move is not seen."""
    rows = arqs.lock(tx, ARQ.instance_uuid == instance)
    incoming = [row for row in rows if row.incoming]
    mine = tx.caller.sees_all or all(row.project_id == tx.caller.project_id for row in incoming)
    return rows, incoming if mine else []
