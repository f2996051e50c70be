"""The numbers behind /metrics: counts of the fleet as it is now, and the stored counters.

The database does the counting, mostly from indexes.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from accel.db.tables import (
    arqs,
    capacity_rows,
    deployables,
    devices,
    hosts,
    notifications,
    offer_classes,
    tallies,
    vans,
)
from accel.errors import Unconfirmed
from accel.ledger import availability
from accel.ledger.availability import Closure
from accel.ledger.host_index import OFFER_HASH_RANGE
from accel.ledger.inventory.hosts import BOOTS
from accel.ledger.transaction import ALIVE, Condition, Ledger, Transaction
from accel.model.states import LIVE, ArqState, VanState

MAX_NAMED = 100
"""The most hosts that a metric names. An outage of the broker silences every one."""

COUNT = sa.func.count().label("number")
# The first state that applies counts. A drained host may be switched off, so it is not "silent".
HOST_STATES = {
    "drained": availability.HOST_DRAINED,
    "silent": availability.HOST_SILENT,
    "up": sa.true(),
}
DEVICE_STATES = {
    "disabled": availability.DEVICE_DISABLED,
    "missing": devices.c.missing,
    "faulty": availability.DEVICE_FAULTY,
    "ok": sa.true(),
}
SILENT = (
    sa.select(hosts.c.name, hosts.c.seen_at)
    .where(availability.HOST_SILENT, ~availability.HOST_DRAINED)
    .order_by(hosts.c.seen_at.desc(), hosts.c.id)
    .limit(MAX_NAMED)
)
CAPACITY = sa.select(
    *capacity_rows.c["sort_key", "closed"], COUNT, sa.func.sum(capacity_rows.c.free).label("free")
).group_by(capacity_rows.c.sort_key, capacity_rows.c.closed)
# Only a conductor closes a silent host's rows in the index, and it may be the one that is down.
NEWLY_SILENT = CAPACITY.where(
    capacity_rows.c.host_id.in_(sa.select(hosts.c.id).where(~ALIVE, ~hosts.c.silent))
)
# A region in use has nothing on its first row. The next has what its bitstream can still serve.
NEXT_ROW = capacity_rows.alias()
FREE_IN_USED_REGIONS = (
    sa.select(capacity_rows.c.sort_key, sa.func.sum(NEXT_ROW.c.free).label("free"))
    .join_from(
        capacity_rows,
        NEXT_ROW,
        (NEXT_ROW.c.deployable_id == capacity_rows.c.deployable_id)
        & (NEXT_ROW.c.ordinal == capacity_rows.c.ordinal + 1),
    )
    .join(hosts, hosts.c.id == capacity_rows.c.host_id)
    .where(
        capacity_rows.c.sort_key.in_(sa.bindparam("hashes")),
        capacity_rows.c.closed == int(Closure.NO),
        ALIVE,
    )
    .group_by(capacity_rows.c.sort_key)
)
VANS = sa.select(vans.c.state, COUNT).where(vans.c.state.in_(LIVE)).group_by(vans.c.state)
# For each queue: the column with the time at which a row began to wait, and the rows that wait.
QUEUES: dict[str, tuple[sa.Column[Any], Condition]] = {
    "binds": (vans.c.created_at, vans.c.state == VanState.PREPARING),
    "cleanings": (vans.c.updated_at, vans.c.state == VanState.RELEASING),
    # A failure's event is repeated whether or not Nova has taken it.
    "nova": (
        arqs.c.updated_at,
        arqs.c.event_due_at.is_not(None) & (arqs.c.state == ArqState.BOUND),
    ),
    "notifications": (notifications.c.created_at, sa.true()),
}
ADD_TO_TOTAL = (
    tallies.update()
    .where(tallies.c.series == sa.bindparam("name"))
    .values(value=tallies.c.value + sa.bindparam("amount"))
)
UNPUBLISHED = sa.select(sa.func.count()).where(deployables.c.publish_at.is_not(None))


@dataclass
class Capacity:
    total: int = 0
    free: int = 0


@dataclass(frozen=True)
class Backlog:
    length: int
    oldest_seconds: float | None = None


def capacity_by_offer(tx: Transaction) -> dict[tuple[str, str], Capacity]:
    """Return the fleet's total and free units, by resource class and the offer's name."""
    rows = tx.execute(sa.select(offer_classes))
    classes = {row.offer_hash: row for row in rows if not row.absent}
    found: dict[tuple[str, str], Capacity] = defaultdict(Capacity)
    on_silent_hosts = {(row.sort_key, row.closed): row.free for row in tx.execute(NEWLY_SILENT)}
    for row in tx.execute(CAPACITY):
        # A region's further rows have no offer class, and would count its units again.
        if offer_class := classes.get(row.sort_key % OFFER_HASH_RANGE):
            each = found[offer_class.resource_class, offer_class.offer["name"]]
            each.total += row.number * offer_class.max_units
            if row.closed == Closure.NO:
                unreachable = on_silent_hosts.get((row.sort_key, row.closed), 0)
                each.free += max(0, int(row.free - unreachable))
    regions = [offer_hash for offer_hash, row in classes.items() if row.offer["interface"]]
    for row in tx.execute(FREE_IN_USED_REGIONS, {"hashes": regions}):
        offer_class = classes[row.sort_key]
        found[offer_class.resource_class, offer_class.offer["name"]].free += int(row.free)
    return found


def counter_totals(tx: Transaction) -> dict[str, float]:
    """Return the stored total of every counter, by the name of its series."""
    return {row.series: row.value for row in tx.execute(sa.select(tallies))}


def flush_counters(ledger: Ledger) -> None:
    """Add this process's counts to the totals in the database, so that all APIs show the same.

    What cannot be stored is kept for the next time.
    """
    if amounts := ledger.counters.take():
        try:
            ledger.write(_add_to_totals, amounts)
        except Unconfirmed:  # It may have been added, and a false alarm is worse than a gap.
            raise
        except Exception:
            ledger.counters.add(amounts)
            raise


def hosts_by_state(tx: Transaction) -> dict[str, int]:
    """Count the hosts that are drained, silent and up."""
    return _count_by_first_state(tx, HOST_STATES)


def devices_by_state(tx: Transaction) -> dict[str, int]:
    """Count the devices that are disabled, missing, faulty and ok."""
    return _count_by_first_state(tx, DEVICE_STATES)


def vans_by_state(tx: Transaction) -> dict[str, int]:
    """Count the VANs in each state but `Released`."""
    return _count_by_state(tx, VANS, LIVE)


def silent_hosts(tx: Transaction) -> dict[str, float]:
    """Return the seconds since each silent host was heard, for those that fell silent last."""
    return {row.name: _seconds_since(tx, row.seen_at) for row in tx.execute(SILENT)}


def clones_by_host(tx: Transaction) -> dict[str, int]:
    """Return how many other machines use a host's name, for the hosts that have any."""
    rows = tx.execute(sa.select(hosts.c.name, BOOTS).where(hosts.c.boots.is_not(None)))
    counts = [(row.name, len(row.boots.clones)) for row in rows if row.boots.clones]
    return dict(sorted(counts)[:MAX_NAMED])


def backlogs(tx: Transaction, *, placement: bool, nova: bool) -> dict[str, Backlog]:
    """Return how much work waits in each queue, and for how long the oldest has waited.

    Placement's and Nova's are left out unless they are configured: their work is marked all the
    same, and never done.
    """
    found = {}
    for name, (since, waiting) in QUEUES.items():
        if nova or name != "nova":
            found[name] = read_backlog(tx, since, waiting)
    if placement:
        found["placement"] = Backlog(tx.execute(UNPUBLISHED).scalar_one())
    return found


def read_backlog(tx: Transaction, since: sa.Column[Any], waiting: Condition) -> Backlog:
    """Count the rows that wait, and give the age of the oldest by the column `since`."""
    row = tx.execute(sa.select(COUNT, sa.func.min(since).label("oldest")).where(waiting)).one()
    return Backlog(row.number, _seconds_since(tx, row.oldest or tx.now))


def _add_to_totals(tx: Transaction, amounts: Mapping[str, float]) -> None:
    """Add amounts to the stored totals, by series, making the rows that are missing."""
    # In one order, so that two processes cannot deadlock.
    for name, amount in sorted(amounts.items()):
        if not tx.execute(ADD_TO_TOTAL, {"name": name, "amount": amount}).rowcount:
            tx.execute(tallies.insert(), {"series": name, "value": amount})


def _count_by_first_state(tx: Transaction, states: dict[str, Condition]) -> dict[str, int]:
    """Count rows by the first of these conditions that each one meets."""
    state = sa.case(*((holds, name) for name, holds in states.items())).label("state")
    named = sa.select(state).subquery().c.state
    return _count_by_state(tx, sa.select(named, COUNT).group_by(named), states)


def _count_by_state(tx: Transaction, query: sa.Executable, states: Iterable[str]) -> dict[str, int]:
    """Run a query for `state` and `number`, and return the numbers, with 0 for absent states."""
    return dict.fromkeys(states, 0) | {row.state: row.number for row in tx.execute(query)}


def _seconds_since(tx: Transaction, since: datetime) -> float:
    return max(0, (tx.now - since).total_seconds())
