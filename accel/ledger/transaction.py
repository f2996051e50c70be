"""The ledger's entrance: runs a function of this package in a transaction."""

import functools
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import sqlalchemy as sa
from oslo_log import log
from sqlalchemy.sql import operators, visitors

from accel.db import tables
from accel.db.database import Database
from accel.db.server_clock import utc_now
from accel.model.messages import MessageTransport, Wake
from accel.model.records import Caller
from accel.model.reporting.counters import Counters

LOG = log.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
Condition = sa.ColumnElement[bool]

# Building a statement costs more than running it, so those that every bind needs are built once.
ALIVE = tables.hosts.c.seen_at > sa.bindparam("alive_since")
"""For a SELECT, to which `execute` gives the time."""
LOCK_HOSTS = (
    sa.select(tables.hosts.c.id)
    .where(tables.hosts.c.id.in_(sa.bindparam("ids")))
    .order_by(tables.hosts.c.id)
    .with_for_update()
)
OWN_ARQ = sa.bindparam(
    "sees_all", type_=sa.Boolean
) | tables.arqs.c.project_id.is_not_distinct_from(sa.bindparam("callers_project"))
"""`visible` for a SELECT that is built once. No index serves it."""
SCALAR_FORMS: dict[Any, Any] = {operators.in_op: operators.eq, operators.not_in_op: operators.ne}
ADD_EVENTS = tables.history.insert()
BLANK_EVENT = dict.fromkeys(column.name for column in tables.history.c if column.name != "id")
UNLOGGED = ("created_at", "event")


@dataclass(frozen=True)
class ClockReading:
    shown: datetime
    uptime: float


@dataclass
class Timekeeping:
    """What one process remembers for `accel.ledger.clock_jumps`."""

    uptime: Callable[[], float] = time.monotonic
    """Seconds, by a clock that cannot be set."""
    last_reading: ClockReading | None = None
    repair_at: float = 0


@functools.lru_cache(128)
def _for_one(statement: Any) -> tuple[sa.Executable, set[str]]:
    """With `= :name` for each `IN :name`, whose SQL would be written afresh at every use."""
    names = set()

    def simplify(element: Any, **kw: Any) -> Any:
        scalar = SCALAR_FORMS.get(getattr(element, "operator", None))
        if scalar and isinstance(element.right, sa.BindParameter) and element.right.required:
            names.add(element.right.key)
            return scalar(element.left, sa.bindparam(element.right.key))
        return None

    return visitors.replacement_traverse(statement, {}, simplify), names


@functools.lru_cache(32)
def _lock_first(query: sa.Select[Any]) -> sa.Select[Any]:
    """The rows that the subqueries read are not locked."""
    first, last = (
        query.with_only_columns(end(query.selected_columns[0])).order_by(None).scalar_subquery()
        for end in (sa.func.min, sa.func.max)
    )
    host = tables.hosts.alias()
    return sa.select(host.c.id, last.label("last")).where(host.c.id == first).with_for_update()


class CachedDeployable(Protocol):
    """What a transaction needs of a `deployable_store.StoredDeployable`."""

    def save(self) -> None: ...

    def has_waiting_caller(self) -> bool: ...


class Transaction:
    def __init__(self, ledger: "Ledger", connection: sa.Connection) -> None:
        self._connection = connection
        self.caller = ledger.caller
        self.now = ledger.clock()
        self.clock, self.timekeeping = ledger.clock, ledger.timekeeping
        self.host_timeout, self.takeover_wait = ledger.host_timeout, ledger.takeover_wait
        self._given = {
            "alive_since": self.now - ledger.host_timeout,
            "sees_all": self.caller.sees_all,
            "callers_project": self.caller.project_id,
        }
        self.deployables: dict[int, CachedDeployable] = {}
        self.orders_due: set[int] = set()
        self.nova_event_due = False
        self.counters = Counters()
        """It counts only if this attempt commits."""
        self.recorded_events: list[dict[str, object]] = []
        """The events that have been written to the history."""
        self._events: list[dict[str, object]] = []
        self._notifies = ledger.notifies

    def execute(
        self,
        statement: sa.Executable,
        values: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> sa.CursorResult[Any]:
        if statement.is_select and not isinstance(values, Sequence):
            values = {**self._given, **(values or {})}
        if isinstance(values, dict):
            single = {
                name for name, each in values.items() if type(each) is list and len(each) == 1
            }
            if single and (simpler := _for_one(statement))[1] <= single:
                statement = simpler[0]
                values = values | {name: values[name][0] for name in simpler[1]}
        return self._connection.execute(statement, values)

    def lock_hosts(self, ids: Iterable[int]) -> None:
        """Hosts are locked before anything else, in the order of their ids."""
        if wanted := sorted(set(ids)):
            self.execute(LOCK_HOSTS, {"ids": wanted})

    def lock_hosts_in(self, query: sa.Select[Any], values: Mapping[str, Any]) -> set[int]:
        """Lock the hosts whose ids the query gives. One host takes one statement."""
        found = self.execute(_lock_first(query), values).first()
        if found is None or found.id == found.last:
            return {found.id} if found else set()
        ids = {found.id, *filter(None, self.execute(query, values).scalars())}
        self.lock_hosts(ids)
        return ids

    def visible(self, table: sa.Table) -> Condition:
        return sa.true() if self.caller.sees_all else table.c.project_id == self.caller.project_id

    def record_event(self, event: str, **fields: object) -> None:
        """Append to the history."""
        known = {"created_at": self.now, "event": event, "request_id": self.caller.request_id}
        self._events.append(BLANK_EVENT | known | fields)

    def flush(self) -> None:
        for _, account in sorted(self.deployables.items()):
            account.save()
        if self._events:
            self.execute(ADD_EVENTS, self._events)
            if self._notifies:
                self.execute(tables.notifications.insert(), [self._notice(e) for e in self._events])
            self.recorded_events += self._events
            self._events = []

    def _notice(self, event: dict[str, object]) -> dict[str, object]:
        when = self.now.replace(tzinfo=UTC).isoformat()
        payload = {"version": "1.0", "id": str(uuid.uuid4()), **event, "created_at": when}
        return {"created_at": self.now, "due_at": self.now, "payload": payload}


@dataclass
class Ledger:
    """`work` must touch nothing but the database: it may run more than once."""

    database: Database
    transport: MessageTransport | None
    host_timeout: timedelta
    notifies: bool = False
    clock: Callable[[], datetime] = utc_now
    caller: Caller = field(default_factory=Caller)
    counters: Counters = field(default_factory=Counters)
    timekeeping: Timekeeping = field(default_factory=Timekeeping)
    takeover_wait: timedelta = timedelta(0)
    """For how long a new boot id must be heard alone before it counts as the host, rebooted."""

    def on_behalf_of(self, caller: Caller) -> "Ledger":
        return replace(self, caller=caller)

    def read(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self.database.reading() as connection:
            return work(Transaction(self, connection), *args, **kwargs)

    def write(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def attempt(connection: sa.Connection) -> tuple[T, Transaction]:
            tx = Transaction(self, connection)
            result = work(tx, *args, **kwargs)
            tx.flush()
            return result, tx

        result, done = self.database.write(attempt)
        if done.orders_due and self.transport:
            urgent = any(done.deployables[each].has_waiting_caller() for each in done.orders_due)
            self.transport.to_conductor(Wake(tuple(sorted(done.orders_due)), urgent))
        done.deployables.clear()  # They refer back to it, and would wait for the collector.
        self.counters.add(done.counters.take())
        for event in done.recorded_events:
            # As a repr, so that users' text stays on one line.
            shown = (f"{k}={v!r}" for k, v in event.items() if v and k not in UNLOGGED)
            LOG.info("%s %s", event["event"], " ".join(shown))
        return result

    def dry_run(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `write`, but nothing is kept."""
        return self.database.write(
            lambda c: work(Transaction(self, c), *args, **kwargs), keep=False
        )


def ping(tx: Transaction) -> None:
    tx.execute(sa.select(tables.hosts.c.id).limit(1))
