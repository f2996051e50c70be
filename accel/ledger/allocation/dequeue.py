"""Ends the bindings that never leave the queue for a host, and the holds on their cards.

One that is cancelled is `Released`. One that expires, or can no longer be served, is `BindFailed`
until its caller deletes it or `unbound_expiry` has passed.
"""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from accel.db.tables import bindings, deployables, queue
from accel.ledger import clock_jumps, deployable_store
from accel.ledger.allocation import self_service
from accel.ledger.transaction import Condition, Transaction
from accel.model.states import BindingState

BINDING = bindings.c
BATCH = 500
IS_QUEUED = BINDING.state == BindingState.QUEUED
HAS_FAILED = BINDING.failed_at.is_not(None) & (BINDING.state == BindingState.BIND_FAILED)
ROWS = sa.select(*BINDING["id", "uuid", "state", "instance_uuid", "project_id"])


def cancel(tx: Transaction, where: Condition) -> bool:
    """Release the caller's matching bindings that are queued, or have failed in the queue.

    Return whether there were any.
    """
    chosen = ROWS.where(where, IS_QUEUED | HAS_FAILED, tx.visible(bindings))
    if not (uuids := [row.uuid for row in tx.execute(chosen)]):
        return False
    self_service.require_own(tx, uuids)
    end_holds(tx, uuids)
    rows = tx.execute(chosen.with_for_update()).all()
    _leave(tx, rows, "cancelled", None, state=BindingState.RELEASED, released_at=tx.now)
    return bool(rows)


def fail(tx: Transaction, uuids: Collection[str], fault: str) -> None:
    """Make those of these bindings that are still queued `BindFailed`.

    Their holds are left for the conductor, which may pass them on to other requests.
    """
    rows = tx.execute(ROWS.where(BINDING.uuid.in_(uuids), IS_QUEUED).with_for_update()).all()
    failed = {"state": BindingState.BIND_FAILED, "failed_at": tx.now, "fault": fault}
    _leave(tx, rows, "queue_failed", fault, **failed)


def release_failed(tx: Transaction, age: timedelta) -> bool:
    """Release a batch of the bindings that failed in the queue `age` ago. Return if it was full."""
    old = HAS_FAILED & (BINDING.failed_at <= clock_jumps.cutoff(tx, age))
    ids = tx.execute(sa.select(BINDING.id).where(old).limit(BATCH)).scalars().all()
    if ids:
        released = {"state": BindingState.RELEASED, "released_at": tx.now, "failed_at": None}
        tx.execute(bindings.update().where(BINDING.id.in_(ids)), released)
    return len(ids) == BATCH


def end_holds(tx: Transaction, uuids: Collection[str], *, ran_out: bool = False) -> None:
    """Open the cards that are held back for these bindings. It locks their hosts."""
    held = deployables.c.held_for.in_(uuids)
    locked = deployable_store.lock_hosts_of(tx, held)
    rows = tx.execute(deployable_store.BRIEF_ROWS.where(held)).all() if locked else ()
    if rows := [row for row in rows if row.host_id in locked]:
        cards = deployables.c.id.in_([row.id for row in rows])
        ended = {"held_for": None, "held_until": tx.now if ran_out else None}
        tx.execute(deployables.update().where(cards), ended)
        deployable_store.mark_for_publish(tx, cards)
    for hostname, uuid in sorted({(row.hostname, row.held_for) for row in rows}):
        detail = "its time ran out" if ran_out else None
        tx.record_event("host.hold_ended", hostname=hostname, subject=uuid, detail=detail)


def _leave(
    tx: Transaction, rows: Sequence[sa.Row[Any]], event: str, detail: str | None, **values: object
) -> None:
    """Take locked bindings out of the queue, with these columns, and record `binding.EVENT`."""
    if not rows:
        return
    changed = bindings.update().where(BINDING.id.in_([row.id for row in rows]))
    tx.execute(changed, {"updated_at": tx.now, "failed_at": None, **values})
    tx.execute(queue.delete().where(queue.c.binding_uuid.in_([row.uuid for row in rows])))
    for row in rows:
        if row.state == BindingState.QUEUED:
            owner = {"instance_uuid": row.instance_uuid, "project_id": row.project_id}
            tx.record_event(f"binding.{event}", subject=row.uuid, detail=detail, **owner)
