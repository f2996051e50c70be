"""The ledger's database, with transactions that interleave as they do on a server."""

import json
import sqlite3
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import NamedTuple

from accel import codec
from accel.db import tables
from accel.db.database import Database
from accel.model.hardware import Unit
from accel.model.states import LIVE, WANTED

VANS = """
select v.uuid, v.state, v.unit, v.fault, h.name, d.address, v.instance_uuid,
    coalesce(a.binding_uuid, a.instance_uuid), a.state, v.attachment is not null, v.project_id
from accel_vans v join accel_deployables p on p.id = v.deployable_id
    join accel_devices d on d.id = p.device_id join accel_hosts h on h.id = d.host_id
    left join accel_arqs a on a.van_uuid = v.uuid order by v.id
"""


class Van(NamedTuple):
    """What accel says of a unit. The checks compare this with the hardware."""

    uuid: str
    state: str
    unit: Unit
    fault: str | None
    hostname: str
    address: str
    instance: str | None
    request: str | None
    """Its binding's UUID, or under Nova its instance's."""
    arq_state: str | None
    attached: bool
    project: str | None

    @property
    def wanted(self):
        return self.state in WANTED

    @property
    def live(self):
        return self.state in LIVE


class InterleavedDatabase(Database):
    """READ COMMITTED on SQLite: a transaction locks nothing until it writes or asks for a lock.

    So only the ledger's own locking keeps two claims apart. All row locks are one lock here.
    """

    def __init__(self, engine):
        super().__init__(engine)
        self._sqlite, self._turn = False, nullcontext()
        self._own = sqlite3.connect(engine.url.database, isolation_level=None)
        self._idle = []
        self._vans = None
        self.scheduler = self.locker = None
        self.on_commit = None
        """Called after each commit, with the time at which its transaction began."""

    def close(self):
        for connection in (*self._idle, self._own):
            connection.close()

    @contextmanager
    def reading(self):
        real = self._idle.pop() if self._idle else self.engine.connect()
        try:
            yield (connection := Connection(self, real))
        finally:
            real.rollback()
            self._idle.append(real)
            if self.locker is connection:
                self.locker = None

    def write(self, work, **options):
        began, result = super().write(lambda c: (self.scheduler.seconds, work(c)), **options)
        self._vans = None
        if self.on_commit:
            self.on_commit(began)
        self.scheduler.pause()  # Committed, and nobody has been told.
        return result

    def rows(self, query):
        return self._own.execute(query).fetchall()

    def vans(self):
        """The same object until something is committed."""
        if self._vans is None:
            self._vans = {r[0]: Van(*r[:2], _unit(r[2]), *r[3:]) for r in self.rows(VANS)}
        return self._vans

    def backup(self):
        return {name: self.rows(f"select * from {name}") for name in tables.metadata.tables}

    def restore(self, backup):
        self._own.execute("begin")
        for name, rows in backup.items():
            self._own.execute(f"delete from {name}")
            if rows:
                marks = ",".join("?" * len(rows[0]))
                self._own.executemany(f"insert into {name} values ({marks})", rows)
        self._own.execute("commit")
        self._vans = None


class Connection:
    def __init__(self, database, real):
        self._database, self._real = database, real

    def __getattr__(self, name):
        return getattr(self._real, name)

    def execute(self, statement, *arguments, **options):
        database = self._database
        locked = database.locker is self
        database.scheduler.pause(0.03 if locked else 0.15)
        if not locked and (statement.is_dml or statement._for_update_arg is not None):
            database.scheduler.wait(lambda: database.locker is None)
            database.locker = self
            self._real.connection.driver_connection.execute("BEGIN IMMEDIATE")
        return self._real.execute(statement, *arguments, **options)


@lru_cache(maxsize=256)
def _unit(text):
    return codec.load(Unit, json.loads(text))
