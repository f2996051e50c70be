"""Keeps a clock that was wrong for a while from leaving anything wrong.

A jump forward must end nothing early, so whatever ends with age asks `cutoff` and not the clock.
A jump back must leave nothing waiting, so `watch` pulls in the times that lie too far ahead.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import (
    arqs,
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
STORED = sa.select(clock.c.timeline)

# Each column that says when something is next due, with the most that it may rightly lie ahead.
# A provider's turn may be further off, but an early turn does no harm.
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
    """Whatever is dated at or before the result is really this old, however the clock has run."""
    return _timeline(tx).cutoff(age)


def jumped_forward_within(tx: Transaction, within: timedelta) -> bool:
    """Whether the clock has lately gained time that may not have passed."""
    timeline = _timeline(tx)
    latest = timeline.gaps[-1]
    return latest.seconds > 0 and timeline.elapsed - latest.at < within.total_seconds()


def check_clock(ledger: Ledger) -> None:
    """A conductor's step: record the passing of time, and make good what a jump has upset."""
    state, last = ledger.timekeeping, ledger.timekeeping.last_reading
    uptime, jump = state.uptime(), 0.0
    if last:
        jump = (ledger.clock() - last.shown).total_seconds() - (uptime - last.uptime)
        if uptime - last.uptime < INTERVAL and abs(jump) <= TOLERANCE:
            return
    if last and jump > TOLERANCE:
        # These were heard in time, and would now look silent until their next heartbeat.
        heard = hosts.c.seen_at.between(last.shown - ledger.host_timeout, ledger.clock() - MARGIN)
        _move(ledger, hosts.c.seen_at, heard & ~hosts.c.silent, ledger.clock())
    state.last_reading = ledger.write(_record, jump if abs(jump) > TOLERANCE else None)
    if jump < -TOLERANCE or uptime >= state.repair_at:
        for column, where, instead in _too_far_ahead(ledger):
            _move(ledger, column, where, instead)
        # Other processes notice a jump up to a second later.
        state.repair_at = uptime + (0 if jump < -TOLERANCE else REPAIR_INTERVAL)


def _timeline(tx: Transaction) -> Timeline:
    return _advance(tx, tx.execute(STORED).scalar())[0]


def _advance(tx: Transaction, stored: object) -> tuple[Timeline, ClockReading]:
    last = tx.timekeeping.last_reading
    # Not `tx.now`, which is from before any wait for a lock, and so would seem to have gone back.
    now = ClockReading(tx.clock(), tx.timekeeping.uptime())
    if stored is None:
        return Timeline(now.shown), now
    passed = max(now.uptime - last.uptime, 0) if last else INTERVAL
    return codec.load(Timeline, stored).advanced(now.shown, passed), now


def _record(tx: Transaction, jump: float | None) -> ClockReading:
    stored = tx.execute(STORED.with_for_update()).scalar()
    timeline, reading = _advance(tx, stored)
    # With a fixed id, only one of two conductors that start together can add the row.
    write = clock.insert().values(id=1) if stored is None else clock.update()
    tx.execute(write, {"timeline": codec.dump(timeline)})
    # Each conductor sees the jump, but only the first finds the timeline from before it.
    if jump and stored and codec.load(Timeline, stored).jump(reading.shown, INTERVAL):
        tx.record_event("clock.jumped", detail=f"{jump:+.0f} s")
    return reading


def _too_far_ahead(ledger: Ledger) -> Iterator[tuple[sa.Column[Any], Condition, datetime]]:
    """Each column with the rows in which it is impossible, and the time to put there."""
    for column, waiting in START_TIMES:
        now = ledger.clock()
        yield column, waiting & (column > now + MARGIN), now
    for column, longest in DUE_TIMES:
        now = ledger.clock()
        yield column, column > now + longest + MARGIN, now
    silent_since = ledger.clock() - ledger.host_timeout
    yield (
        hosts.c.seen_at,
        hosts.c.silent & (hosts.c.seen_at > ledger.clock() + MARGIN),
        silent_since,
    )


def _move(ledger: Ledger, column: sa.Column[Any], where: Condition, to: datetime) -> None:
    """Rows are found first, so that nothing is locked unless there is something to change."""
    table = column.table
    query = sa.select(table.c.id).where(where).order_by(table.c.id)
    ids = ledger.read(lambda tx: tx.execute(query).scalars().all())
    for start in range(0, len(ids), BATCH):
        change = table.update().where(table.c.id.in_(ids[start : start + BATCH]), where)
        ledger.write(Transaction.execute, change.values({column: to}))
