"""`Ledger`, which runs a function of this package in a database transaction."""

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

from accel.db import galera, tables
from accel.db.database import Database
from accel.db.server_clock import utc_now
from accel.model.messages import MessageTransport, Wake
from accel.model.records import Caller
from accel.model.reporting.counters import Counters
from accel.model.states import WANTED

LOG = log.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
Condition = sa.ColumnElement[bool]

# Building a statement costs more than running it, so those that every bind needs are built once.
ALIVE = tables.hosts.c.seen_at > sa.bindparam("alive_since")
"""The host has sent a heartbeat recently. Only for a SELECT, to which `execute` gives the time."""
LOCK_HOSTS = (
    sa.select(tables.hosts.c.id)
    .where(tables.hosts.c.id.in_(sa.bindparam("ids")))
    .order_by(tables.hosts.c.id)
    .with_for_update()
)
MADE = tables.bindings.alias("made")
OWN_ARQ = (
    sa.bindparam("sees_all", type_=sa.Boolean)
    | tables.arqs.c.project_id.is_not_distinct_from(sa.bindparam("callers_project"))
    | sa.exists().where(
        MADE.c.uuid == tables.arqs.c.binding_uuid, MADE.c.bound_by == sa.bindparam("service")
    )
)
"""The caller may see the ARQ: `visible` for a SELECT that is built once. No index serves it."""
SCALAR_FORMS: dict[Any, Any] = {operators.in_op: operators.eq, operators.not_in_op: operators.ne}
INSERT_EVENTS = tables.history.insert()
BLANK_EVENT = dict.fromkeys(column.name for column in tables.history.c if column.name != "id")
UNLOGGED_FIELDS = ("created_at", "event")


@dataclass(frozen=True)
class ClockReading:
    """The time that the ledger's clock showed at some uptime of this process."""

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
def _with_scalar_parameters(statement: Any) -> tuple[sa.Executable, set[str]]:
    """Return the statement with `= :name` for each `IN :name`, and those names.

    SQLAlchemy renders an `IN` afresh at every use, which is slow, and most have a single value.
    """
    names = set()

    def simplify(element: Any, **kw: Any) -> Any:
        scalar = SCALAR_FORMS.get(getattr(element, "operator", None))
        if scalar and isinstance(element.right, sa.BindParameter) and element.right.required:
            names.add(element.right.key)
            return scalar(element.left, sa.bindparam(element.right.key))
        return None

    return visitors.replacement_traverse(statement, {}, simplify), names


@functools.lru_cache(32)
def _lock_first_host(query: sa.Select[Any]) -> sa.Select[Any]:
    """Return a statement that locks the host with the query's lowest id, and gives its highest.

    The rows that the subqueries read are not locked.
    """
    first, last = (
        query.with_only_columns(end(query.selected_columns[0])).order_by(None).scalar_subquery()
        for end in (sa.func.min, sa.func.max)
    )
    host = tables.hosts.alias()
    return sa.select(host.c.id, last.label("last")).where(host.c.id == first).with_for_update()


def _bound_by(table: sa.Table, project: str) -> Condition:
    """Return the condition for the rows of the bindings that a service of this project made."""
    if table is tables.bindings:
        return table.c.bound_by == project
    made = sa.exists().where(MADE.c.bound_by == project)
    if table is tables.arqs:
        return made.where(MADE.c.uuid == table.c.binding_uuid)
    if table is not tables.vans:
        return sa.false()
    arq = tables.arqs.alias()
    held = made.where(MADE.c.uuid == arq.c.binding_uuid, arq.c.van_uuid == table.c.uuid)
    # A released VAN has no ARQ to lead to its binding.
    same_owner = (MADE.c[name] == table.c[name] for name in ("instance_uuid", "project_id"))
    released = table.c.state.not_in(WANTED) & ~table.c.by_nova & made.where(*same_owner)
    return held | released


class CachedDeployable(Protocol):
    """What a transaction needs of a `deployable_store.StoredDeployable`."""

    def save(self) -> None: ...

    def has_waiting_caller(self) -> bool: ...


class Transaction:
    """One attempt at a transaction: its connection, caller and time, and its unsaved changes."""

    def __init__(self, ledger: "Ledger", connection: sa.Connection) -> None:
        self._connection = connection
        self.caller = ledger.caller
        self.now = ledger.clock()
        self.clock, self.timekeeping = ledger.clock, ledger.timekeeping
        self.host_timeout, self.takeover_wait = ledger.host_timeout, ledger.takeover_wait
        self._select_parameters = {
            "alive_since": self.now - ledger.host_timeout,
            "sees_all": self.caller.sees_all,
            "callers_project": self.caller.project_id,
            "service": self.caller.project_id if self.caller.is_service else None,
        }
        self.deployables: dict[int, CachedDeployable] = {}
        self.after_saving: dict[Callable[[Transaction, set[int]], None], set[int]] = {}
        """Functions that the next `flush` calls once it has saved those, each with its host ids."""
        self.orders_due: set[int] = set()
        """The ids of the deployables for which a conductor is woken after the commit."""
        self.nova_event_due = False
        """A bind has ended, of which Nova must be told."""
        self.counters = Counters()
        """They are added to the process's only if this attempt commits."""
        self.recorded_events: list[dict[str, object]] = []
        """The events that have been written to the history."""
        self._unwritten_events: list[dict[str, object]] = []
        self._notifies = ledger.notifies

    def execute(
        self,
        statement: sa.Executable,
        values: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    ) -> sa.CursorResult[Any]:
        """Run a statement. A SELECT is also given the parameters of `ALIVE` and `OWN_ARQ`."""
        if statement.is_select and not isinstance(values, Sequence):
            values = {**self._select_parameters, **(values or {})}
        if isinstance(values, dict):
            single = {
                name for name, each in values.items() if type(each) is list and len(each) == 1
            }
            if single:
                scalar_statement, names = _with_scalar_parameters(statement)
                if names <= single:
                    statement = scalar_statement
                    values = values | {name: values[name][0] for name in names}
        return self._connection.execute(statement, values)

    def lock_hosts(self, ids: Iterable[int]) -> None:
        """Lock the hosts' rows, in the order of their ids. Do so before any other lock."""
        if wanted := sorted(set(ids)):
            self.execute(LOCK_HOSTS, {"ids": wanted})

    def lock_hosts_in(self, query: sa.Select[Any], values: Mapping[str, Any]) -> set[int]:
        """Lock and return the host ids that the query selects. One host takes one statement."""
        found = self.execute(_lock_first_host(query), values).first()
        if found is None:
            return set()
        if found.id == found.last:
            return {found.id}
        ids = {found.id, *filter(None, self.execute(query, values).scalars())}
        self.lock_hosts(ids)
        return ids

    def visible(self, table: sa.Table) -> Condition:
        """Return the condition for the rows that the caller may see: its project's, or all.

        A service also sees what its project has bound for others.
        """
        if self.caller.sees_all:
            return sa.true()
        own = table.c.project_id == self.caller.project_id
        if self.caller.is_service and self.caller.project_id:
            return own | _bound_by(table, self.caller.project_id)
        return own

    def record_event(self, event: str, **fields: object) -> None:
        """Append an event to the history. It is written at the next `flush`."""
        known = {"created_at": self.now, "event": event, "request_id": self.caller.request_id}
        self._unwritten_events.append(BLANK_EVENT | known | fields)

    def flush(self) -> None:
        """Write the loaded deployables' changes, and the events with their notifications."""
        for _, deployable in sorted(self.deployables.items()):
            deployable.save()
        while self.after_saving:
            work, host_ids = self.after_saving.popitem()
            work(self, host_ids)
        if self._unwritten_events:
            self.execute(INSERT_EVENTS, self._unwritten_events)
            if self._notifies:
                rows = [self._notification_row(event) for event in self._unwritten_events]
                self.execute(tables.notifications.insert(), rows)
            self.recorded_events += self._unwritten_events
            self._unwritten_events = []

    def _notification_row(self, event: dict[str, object]) -> dict[str, object]:
        when = self.now.replace(tzinfo=UTC).isoformat()
        payload = {"version": "1.0", "id": str(uuid.uuid4()), **event, "created_at": when}
        return {"created_at": self.now, "due_at": self.now, "payload": payload}


@dataclass
class Ledger:
    """Runs functions in transactions, on behalf of one caller.

    Such a function, `work`, must touch nothing but the database: it may run more than once.
    """

    database: Database
    transport: MessageTransport | None
    host_timeout: timedelta
    notifies: bool = False
    clock: Callable[[], datetime] = utc_now
    caller: Caller = field(default_factory=Caller)
    counters: Counters = field(default_factory=Counters)
    timekeeping: Timekeeping = field(default_factory=Timekeeping)
    takeover_wait: timedelta = timedelta(0)
    """For how long only a new boot id must be heard before it counts as a reboot, not a clone."""

    def on_behalf_of(self, caller: Caller) -> "Ledger":
        """Return a copy whose transactions have this caller."""
        return replace(self, caller=caller)

    def read(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work(tx, ...)`, which writes nothing. Its statements may see different commits."""
        with self.database.reading() as connection:
            return work(Transaction(self, connection), *args, **kwargs)

    def write(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `work(tx, ...)` in a transaction, which starts over if it loses a race.

        After the commit, wake a conductor if an order is due, and log the events.
        """

        def attempt(connection: sa.Connection) -> tuple[T, Transaction]:
            with galera.excluding_other_nodes(connection):
                tx = Transaction(self, connection)
                result = work(tx, *args, **kwargs)
                tx.flush()
            return result, tx

        result, done = self.database.write(attempt)
        if done.orders_due and self.transport:
            urgent = any(done.deployables[each].has_waiting_caller() for each in done.orders_due)
            self.transport.to_conductor(Wake(tuple(sorted(done.orders_due)), urgent))
        done.deployables.clear()  # Ends a reference cycle, which would wait for the collector.
        self.counters.add(done.counters.take())
        for event in done.recorded_events:
            # As a repr, so that users' text stays on one line.
            shown = (f"{k}={v!r}" for k, v in event.items() if v and k not in UNLOGGED_FIELDS)
            LOG.info("%s %s", event["event"], " ".join(shown))
        return result

    def dry_run(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Like `write`, but roll the transaction back."""
        return self.database.write(
            lambda c: work(Transaction(self, c), *args, **kwargs), keep=False
        )


def ping(tx: Transaction) -> None:
    """Raise if the database does not answer."""
    tx.execute(sa.select(tables.hosts.c.id).limit(1))
