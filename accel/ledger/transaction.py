"""The ledger's entrance: runs a function of this package in a transaction."""

import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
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
        self._notifies = ledger.notifies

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
            if self._notifies:
                self.execute(tables.notifications.insert(), [self._notice(e) for e in self._events])
            self._events = []

    def _notice(self, event: dict[str, object]) -> dict[str, object]:
        when = self.now.replace(tzinfo=UTC).isoformat()
        payload = {"version": "1.0", "id": str(uuid.uuid4()), **event, "created_at": when}
        return {"created_at": self.now, "due_at": self.now, "payload": payload}


@dataclass
class Ledger:
    """`work` must touch nothing but the database: it may run more than once."""

    database: Database
    post: Post | None
    host_timeout: timedelta
    notifies: bool = False
    clock: Callable[[], datetime] = utc_now
    caller: Caller = field(default_factory=Caller)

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
        def attempt(connection: sa.Connection) -> tuple[T, set[int]]:
            tx = Transaction(self, connection)
            result = work(tx, *args, **kwargs)
            tx.flush()
            return result, tx.woken

        result, woken = self.database.write(attempt)
        if woken and self.post:
            self.post.to_conductor(Wake(tuple(sorted(woken))))
        return result

    def rehearse(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """As `write`, but nothing is kept."""
        return self.database.write(
            lambda c: work(Transaction(self, c), *args, **kwargs), keep=False
        )


def ping(tx: Transaction) -> None:
    tx.execute(sa.select(tables.hosts.c.id).limit(1))
