"""The ledger's entrance: runs a function of this package in a transaction."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from accel.db import tables
from accel.db.database import Database
from accel.model.messages import Post, Wake
from accel.model.records import Caller

if TYPE_CHECKING:
    from accel.ledger.accounts import Account

P = ParamSpec("P")
T = TypeVar("T")
Condition = sa.ColumnElement[bool]


def utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


class Transaction:
    def __init__(self, ledger: "Ledger", connection: sa.Connection) -> None:
        self.execute = connection.execute
        self.caller = ledger.caller
        self.now = ledger.clock()
        self.alive: Condition = tables.hosts.c.seen_at > self.now - ledger.host_timeout
        self.accounts: dict[int, Account] = {}
        self.woken: set[int] = set()
        self._events: list[dict[str, object]] = []

    def lock_hosts(self, ids: Iterable[int]) -> None:
        """Hosts are locked before anything else, in the order of their ids."""
        if wanted := sorted(set(ids)):
            column = tables.hosts.c.id
            self.execute(
                sa.select(column).where(column.in_(wanted)).order_by(column).with_for_update()
            )

    def visible(self, table: sa.Table) -> Condition:
        return sa.true() if self.caller.sees_all else table.c.project_id == self.caller.project_id

    def note(self, event: str, **fields: object) -> None:
        """Append to the history."""
        blank = dict.fromkeys(column.name for column in tables.history.c if column.name != "id")
        known = {"created_at": self.now, "event": event, "request_id": self.caller.request_id}
        self._events.append(blank | known | fields)

    def flush(self) -> None:
        for _, account in sorted(self.accounts.items()):
            account.save()
        if self._events:
            self.execute(tables.history.insert(), self._events)
            self._events = []


class Ledger:
    """`work` must touch nothing but the database: it may run more than once."""

    def __init__(
        self,
        database: Database,
        post: Post | None = None,
        *,
        host_timeout: timedelta,
        clock: Callable[[], datetime] = utc_now,
        caller: Caller | None = None,
    ) -> None:
        self.database = database
        self.post = post
        self.host_timeout = host_timeout
        self.clock = clock
        self.caller = caller or Caller()

    def on_behalf_of(self, caller: Caller) -> "Ledger":
        return Ledger(
            self.database,
            self.post,
            host_timeout=self.host_timeout,
            clock=self.clock,
            caller=caller,
        )

    def read(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        with self.database.reading() as connection:
            return work(Transaction(self, connection), *args, **kwargs)

    def write(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def attempt(connection: sa.Connection) -> tuple[T, set[int]]:
            tx = Transaction(self, connection)
            result = work(tx, *args, **kwargs)
            tx.flush()
            return result, tx.woken

        result, woken = self.database.write(attempt)
        if woken and self.post:
            self.post.to_conductor(Wake(tuple(sorted(woken))))
        return result


def ping(tx: Transaction) -> None:
    tx.execute(sa.select(tables.hosts.c.id).limit(1))
