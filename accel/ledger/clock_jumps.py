"""Keeps a jump of the clock from expiring anything early, or delaying anything for long.

A jump forward must end nothing early, so whatever ends with age asks `cutoff`, not the clock. A
jump back must leave nothing waiting, so `check_clock` corrects times that lie too far ahead.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import (
    arqs,
    bindings,
    clock,
    demands,
    deployables,
    hosts,
    notifications,
    pending_requests,
    retired,
    vans,
)
from accel.ledger import delays
from accel.ledger.transaction import ClockReading, Condition, Ledger, Transaction
from accel.model.states import ArqState, VanState
from accel.model.timeline import TOLERANCE, Timeline

INTERVAL = 5
"""Seconds between a conductor's readings of the clock."""
REPAIR_INTERVAL = 60
"""Seconds. An API may have stored a time during a jump that no conductor saw."""
BATCH = 500
MARGIN = timedelta(seconds=TOLERANCE)
READ_TIMELINE = sa.select(clock.c.timeline)
FUTURE_LEASES = sa.select(*bindings.c["id", "leased_at", "expires_at"]).where(
    bindings.c.lease_due_at > sa.bindparam("after"), bindings.c.leased_at > sa.bindparam("after")
)

# Each column that says when something is next due, with the most that it may rightly lie ahead.
# A provider may rightly be due later still, but publishing it early does no harm.
DUE_TIMES = (
    (deployables.c.due_at, delays.ORDER_RESEND.longest),
    (deployables.c.publish_at, max(delays.PLACEMENT_RETRY.longest, delays.PLACEMENT_LEASE)),
    (arqs.c.event_due_at, delays.NOVA_EVENT_RESEND.longest),
    (notifications.c.due_at, delays.NOTIFICATION_LEASE),
    (retired.c.due_at, delays.PROVIDER_REMOVAL_RETRY),
    (demands.c.expires_at, delays.DEMAND_LEASE),
    (pending_requests.c.expires_at, delays.MAX_SUPPLY_WAIT + delays.NOVA_SCHEDULING_TIME),
)
# Each column from which a wait is counted, with the rows that are waiting. The dates of finished
# work stay as they are: the clock may as well be wrong now as have been wrong then.
START_TIMES: tuple[tuple[sa.Column[Any], Condition], ...] = (
    (hosts.c.seen_at, ~hosts.c.silent),
    (vans.c.created_at, vans.c.state == VanState.PREPARING),
    (vans.c.updated_at, vans.c.state == VanState.RELEASING),
    (arqs.c.created_at, arqs.c.state == ArqState.INITIAL),
    (arqs.c.updated_at, arqs.c.state.in_([each for each in ArqState if each != ArqState.BOUND])),
    (arqs.c.updated_at, arqs.c.event_due_at.is_not(None)),
    (arqs.c.orphaned_at, sa.true()),
    (notifications.c.created_at, sa.true()),
    (pending_requests.c.created_at, sa.true()),
)


def cutoff(tx: Transaction, age: timedelta) -> datetime:
    """Return a time such that anything dated up to it is really `age` old, despite clock jumps."""
    return current_timeline(tx).cutoff(age)


def jumped_forward_within(tx: Transaction, within: timedelta) -> bool:
    """Whether the clock has lately gained time that may not have passed."""
    timeline = current_timeline(tx)
    latest = timeline.gaps[-1]
    return latest.seconds > 0 and timeline.elapsed - latest.at < within.total_seconds()


def check_clock(ledger: Ledger) -> None:
    """Record how much time has passed and, after a jump of the clock, correct the stored times.

    A conductor calls this often. Without a jump, it does its work only every `INTERVAL` seconds.
    """
    state, last = ledger.timekeeping, ledger.timekeeping.last_reading
    uptime, jump = state.uptime(), 0.0
    if last:
        jump = (ledger.clock() - last.shown).total_seconds() - (uptime - last.uptime)
        if uptime - last.uptime < INTERVAL and abs(jump) <= TOLERANCE:
            return
    if last and jump > TOLERANCE:
        # These hosts were heard in time, and would now look silent until their next heartbeat.
        heard = hosts.c.seen_at.between(last.shown - ledger.host_timeout, ledger.clock() - MARGIN)
        _set_times(ledger, hosts.c.seen_at, heard & ~hosts.c.silent, ledger.clock())
    state.last_reading = ledger.write(_record_reading, jump if abs(jump) > TOLERANCE else None)
    if jump < -TOLERANCE or uptime >= state.repair_at:
        for column, where, instead in _impossible_times(ledger):
            _set_times(ledger, column, where, instead)
        for lease in ledger.read(
            lambda tx: tx.execute(FUTURE_LEASES, {"after": tx.now + MARGIN}).all()
        ):
            ledger.write(_restart_lease, lease)
        # Other processes notice a jump up to a second later.
        state.repair_at = uptime + (0 if jump < -TOLERANCE else REPAIR_INTERVAL)


def current_timeline(tx: Transaction) -> Timeline:
    """Return the stored timeline, advanced to the present."""
    return _advance_timeline(tx, tx.execute(READ_TIMELINE).scalar())[0]


def _advance_timeline(tx: Transaction, stored: object) -> tuple[Timeline, ClockReading]:
    """Read the clock. Return the stored timeline advanced to that reading, and the reading."""
    last = tx.timekeeping.last_reading
    # Not `tx.now`, which is from before any wait for a lock, and so would seem to have gone back.
    now = ClockReading(tx.clock(), tx.timekeeping.uptime())
    if stored is None:
        return Timeline(now.shown), now
    passed = max(now.uptime - last.uptime, 0) if last else INTERVAL
    return codec.load(Timeline, stored).advanced(now.shown, passed, starting=not last), now


def _record_reading(tx: Transaction, jump: float | None) -> ClockReading:
    """Store the timeline as of now, and return the reading. Record a `jump`, in seconds, once."""
    stored = tx.execute(READ_TIMELINE.with_for_update()).scalar()
    timeline, reading = _advance_timeline(tx, stored)
    # With a fixed id, only one of two conductors that start together can add the row.
    write = clock.insert().values(id=1) if stored is None else clock.update()
    tx.execute(write, {"timeline": codec.dump(timeline)})
    # Each conductor sees the jump, but only the first finds the timeline from before it.
    if jump and stored and codec.load(Timeline, stored).jump(reading.shown, INTERVAL):
        tx.record_event("clock.jumped", detail=f"{jump:+.0f} s")
    return reading


def _impossible_times(ledger: Ledger) -> Iterator[tuple[sa.Column[Any], Condition, datetime]]:
    """Yield each time column, a condition for the rows that lie too far ahead, and a new time."""
    for column, waiting in START_TIMES:
        now = ledger.clock()
        yield column, waiting & (column > now + MARGIN), now
    for column, longest in DUE_TIMES:
        now = ledger.clock()
        yield column, column > now + longest + MARGIN, now
    now = ledger.clock()
    too_late = bindings.c.lease_due_at > now + delays.OVERDUE_RECHECK.longest + MARGIN
    yield bindings.c.lease_due_at, too_late & (bindings.c.lease_due_at > bindings.c.expires_at), now
    seen_in_future = hosts.c.silent & (hosts.c.seen_at > now + MARGIN)
    yield hosts.c.seen_at, seen_in_future, now - ledger.host_timeout


def _restart_lease(tx: Transaction, lease: sa.Row[Any]) -> None:
    """Let a lease that would start in the future start now, unless it has changed meanwhile."""
    end = tx.now + (lease.expires_at - lease.leased_at)
    unchanged = (bindings.c.id == lease.id) & (bindings.c.expires_at == lease.expires_at)
    values = {"leased_at": tx.now, "expires_at": end, "lease_due_at": tx.now}
    tx.execute(bindings.update().where(unchanged), values)


def _set_times(ledger: Ledger, column: sa.Column[Any], where: Condition, to: datetime) -> None:
    """Set a time column in the matching rows, in batches.

    The rows are found first, so that nothing is locked unless there is something to change.
    """
    table = column.table
    query = sa.select(table.c.id).where(where).order_by(table.c.id)
    ids = ledger.read(lambda tx: tx.execute(query).scalars().all())
    for start in range(0, len(ids), BATCH):
        change = table.update().where(table.c.id.in_(ids[start : start + BATCH]), where)
        ledger.write(Transaction.execute, change.values({column: to}))
