"""What has yet to be told to Nova, and to whoever listens for notifications.

Both are written in the transaction that causes them, and are sent at least once.
An event for Nova is a due time on its ARQ, so it is deleted with the ARQ.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, notifications
from accel.ledger import clock_jumps, delays
from accel.ledger.transaction import Condition, Transaction
from accel.model.reporting.counters import BindStage
from accel.model.states import ArqState

BATCH = 100
NOTIFICATION_EXPIRY = timedelta(days=1)

DUE_EVENTS = (
    sa.select(
        *arqs.c["id", "uuid", "instance_uuid", "van_uuid", "state", "event_due_at", "updated_at"]
    )
    .where(arqs.c.event_due_at <= sa.bindparam("now"))
    .order_by(arqs.c.event_due_at)
    .limit(BATCH)
)
POSTPONE = arqs.update().where(
    arqs.c.id == sa.bindparam("arq"), arqs.c.event_due_at == sa.bindparam("was")
)
ACKNOWLEDGE = (
    arqs.update()
    .where(arqs.c.van_uuid.in_(sa.bindparam("vans")), arqs.c.event_due_at.is_not(None))
    .values(event_due_at=None)
)


@dataclass(frozen=True)
class BindEvent:
    """The end of an ARQ's bind, of which Nova is to be told."""

    arq_id: int
    arq_uuid: str
    instance_uuid: str
    van_uuid: str | None
    completed: bool
    """False if the bind failed."""
    due_at: datetime
    ended_at: datetime
    age: timedelta


def has_due_notifications(tx: Transaction) -> bool:
    """Whether any notification is waiting to be sent, and is not leased to another conductor."""
    query = sa.select(notifications.c.id).where(
        notifications.c.due_at <= tx.now, ~notification_expired(tx)
    )
    return tx.execute(query.limit(1)).first() is not None


def notification_expired(tx: Transaction) -> Condition:
    """Return the SQL condition for the notifications that are too old to be sent."""
    return notifications.c.created_at < clock_jumps.cutoff(tx, NOTIFICATION_EXPIRY)


def due_nova_events(tx: Transaction) -> list[BindEvent]:
    """Return a batch of the events that are due to be sent to Nova, the longest due first."""
    return [
        BindEvent(
            row.id,
            row.uuid,
            row.instance_uuid,
            row.van_uuid,
            row.state == ArqState.BOUND,
            row.event_due_at,
            row.updated_at,
            tx.now - row.updated_at,
        )
        for row in tx.execute(DUE_EVENTS, {"now": tx.now})
    ]


def record_nova_delivery(
    tx: Transaction, events: Sequence[BindEvent], expiry: timedelta, *, delivered: bool
) -> None:
    """Record an attempt to send these events: finish each one, or set when it is sent again.

    A success is finished once it is delivered. A failure is repeated even then, as Nova drops an
    event that comes before it waits. No event is repeated once it is older than `expiry`.
    """
    done = {each.van_uuid: each for each in events if delivered and each.completed}
    if done:
        # Another conductor may have sent some of them too, and has then counted those.
        ours = tx.execute(ACKNOWLEDGE, {"vans": list(done)}).rowcount
        for each in list(done.values())[len(done) - ours :]:
            tx.counters.observe(BindStage.NOVA, (tx.now - each.ended_at).total_seconds())
    too_old = clock_jumps.cutoff(tx, expiry)
    changes = [
        {
            "arq": each.arq_id,
            "was": each.due_at,
            "event_due_at": tx.now + _resend_delay(each) if each.ended_at > too_old else None,
        }
        for each in sorted(events, key=lambda each: each.arq_id)
        if each.van_uuid not in done
    ]
    if changes:
        tx.execute(POSTPONE, changes)


def _resend_delay(event: BindEvent) -> timedelta:
    """Return the wait before an event is sent again, which grows with its age."""
    return delays.NOVA_EVENT_RESEND.clamp(event.age / 4)


def lease_notifications(tx: Transaction) -> dict[int, dict[str, Any]]:
    """Reserve a batch of due notifications, and return their payloads by id, oldest first.

    Unless they are deleted, they are due again when the lease ends.
    """
    query = sa.select(notifications).where(
        notifications.c.due_at <= tx.now, ~notification_expired(tx)
    )
    query = query.order_by(notifications.c.id).limit(BATCH).with_for_update()
    taken = {row.id: row.payload for row in tx.execute(query)}
    lease = notifications.update().where(notifications.c.id.in_(taken))
    tx.execute(lease.values(due_at=tx.now + delays.NOTIFICATION_LEASE))
    return taken


def delete_notifications(tx: Transaction, ids: Sequence[int]) -> None:
    tx.execute(notifications.delete().where(notifications.c.id.in_(ids)))
