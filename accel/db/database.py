"""Connections and transactions."""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import sqlalchemy as sa
from oslo_config import cfg
from oslo_db import exception as db_errors
from oslo_db import options
from oslo_db.sqlalchemy import exc_filters
from oslo_log import log

from accel.conf.loading import bad_option, missing_library
from accel.db import tls
from accel.errors import AccelError, Unavailable, Unconfirmed

LOG = log.getLogger(__name__)
T = TypeVar("T")

MAX_ATTEMPTS = 30
MAX_VIOLATIONS = 10
"""An attempt reads the row that the last one collided with, so no race explains this many."""
SQLITE_TIMEOUT = 30
PING_AFTER_IDLE = 0.1
OUTAGES = (db_errors.DBConnectionError, sa.exc.OperationalError, sa.exc.TimeoutError)
VIOLATIONS = (db_errors.DBDuplicateEntry, db_errors.DBReferenceError)
"""A transaction that loses a race may get one of these, and so may one that is wrong."""
MARIADB_FULL = (1021, 1114)
MARIADB_WRITE_FAILURES = (3, 1005, 1026, 1030, 1180)
"""These quote the system's error number."""
POSTGRESQL_FULL = "53100"


class Raced(Exception):
    """Another transaction changed what this one had read, so it must start again."""


class Database:
    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine
        self._sqlite = engine.dialect.name == "sqlite"
        # SQLite's writers wait by sleeping and polling; a lock hands over at once.
        self._writer = threading.Lock()

    @property
    def supports_skip_locked(self) -> bool:
        """Whether the server knows SKIP LOCKED."""
        dialect = self.engine.dialect
        since = (10, 6) if getattr(dialect, "is_mariadb", False) else (8,)
        return not self._sqlite and (dialect.server_version_info or ()) >= since

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """Each statement sees what was committed when it began."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except (db_errors.DBError, sa.exc.SQLAlchemyError) as error:
            cause = _cause(error)
            complaint = _lack_of_room(cause) or (isinstance(error, OUTAGES) and "is not available")
            if not complaint:
                raise
            LOG.error("The database %s: %s", complaint, cause)
            raise Unavailable(f"The database {complaint}; try again later.") from error

    def write(self, work: Callable[[sa.Connection], T], *, keep: bool = True) -> T:
        """Run `work` in a transaction, from the start again whenever it loses a race."""
        violations = 0
        for attempt in range(MAX_ATTEMPTS):
            try:
                with self._turn() if self._sqlite else nullcontext(), self.reading() as connection:
                    if self._sqlite:
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                    result = work(connection)
                    if keep:
                        _commit(connection)
                    return result
            except (Raced, db_errors.DBDeadlock, *VIOLATIONS) as error:
                violations += isinstance(error, VIOLATIONS)
                if violations == MAX_VIOLATIONS:
                    raise _violated(error) from error
                LOG.debug("Starting a transaction again: %r", error)
                time.sleep(random.uniform(0, 0.002 * attempt))
        raise Unavailable("Too many requests are changing the same records; try again.")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._writer.acquire(timeout=SQLITE_TIMEOUT):
            raise Unavailable("The database is busy with other writers; try again later.")
        try:
            yield
        finally:
            self._writer.release()


def _violated(error: Exception) -> AccelError:
    """Only the log has the database's own words, which quote other projects' values."""
    LOG.error("A change violates a constraint of the database: %r", _cause(error))
    kind = "unique" if isinstance(error, db_errors.DBDuplicateEntry) else "foreign key"
    return AccelError(
        f"The change violates a {kind} constraint of the database, and was not stored. "
        "Trying again will not help: this is a fault in accel or in its data, "
        "and the service's log names the constraint."
    )


def _commit(connection: sa.Connection) -> None:
    try:
        connection.commit()
    except Exception as error:
        if not (connection.invalidated or isinstance(error, db_errors.DBConnectionError)):
            raise
        LOG.error("The database was lost during a commit: %s", error)
        raise Unconfirmed(
            "The database was lost as the change was being stored, so it may have been; "
            "look before you repeat it."
        ) from error


def register_options(conf: cfg.ConfigOpts) -> None:
    conf.register_opts(options.database_opts, "database")
    # A connection beyond the pool is opened for each transaction, and costs more than it does.
    conf.set_default("max_pool_size", 20, "database")
    conf.set_default("max_overflow", 35, "database")


def connect(conf: cfg.ConfigOpts) -> Database:
    """Open `[database] connection`, waiting for the server as `max_retries` allows."""
    if not conf.database.connection:
        raise bad_option(conf, "database", "connection", "it is not set")
    # The rest of the password would be taken for the host, and quoted in the error.
    if re.match(r"[^/]*//[^:/]*:[^@]*@[^?]*@", conf.database.connection):
        raise bad_option(conf, "database", "connection", "write an @ in the password as %40")
    try:
        url = tls.with_default_driver(sa.make_url(conf.database.connection))
        sqlite = url.get_backend_name() == "sqlite"
        engine = _sqlite_engine(url) if sqlite else _server_engine(url, conf.database)
        engine.connect().close()
    except ImportError as error:
        raise missing_library(conf, "database", "connection", error.name or str(error)) from error
    except (sa.exc.SQLAlchemyError, db_errors.DBError, ValueError, RuntimeError) as error:
        raise bad_option(conf, "database", "connection", str(_cause(error)).strip()) from error
    return Database(engine)


def _cause(error: Exception) -> Exception:
    """The driver's own error, from inside oslo.db's and SQLAlchemy's."""
    inner = getattr(error, "inner_exception", None) or error
    return getattr(inner, "orig", None) or inner


def _lack_of_room(error: Exception) -> str | None:
    code, *words = error.args or [None]
    sqlite = getattr(error, "sqlite_errorname", None)
    if (
        sqlite == "SQLITE_FULL"
        or getattr(error, "sqlstate", None) == POSTGRESQL_FULL
        or code in MARIADB_FULL
        or (
            code in MARIADB_WRITE_FAILURES
            and re.search(r"(error|errno:|Errcode:) 28\b", str(words))
        )
    ):
        return "cannot store anything because its disk is full"
    # SQLite does not tell a quota or a limit on file size from a failing disk.
    if sqlite in ("SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE"):
        return "cannot store anything because its disk is full, over quota or failing"
    return None


def _server_engine(url: sa.URL, settings: Any) -> sa.Engine:
    from oslo_db.sqlalchemy import engines  # It loads the ORM, which `accel serve` can do without.

    if url.get_backend_name() in ("mysql", "mariadb"):
        # MySQL's "utf8", which OpenStack's guides put in the URL, cannot hold all of Unicode.
        url = url.update_query_dict({"charset": "utf8mb4"})

    def create(url: sa.URL, **arguments: Any) -> tuple[sa.Engine, sa.Engine]:
        # Whoever has waited for a lock must see what its last holder wrote.
        arguments["isolation_level"] = "READ COMMITTED"
        # Closing a connection ends its transaction. The pool's own rollback would cost a round
        # trip after each commit, and log a traceback if the server went away just then.
        arguments |= {"pool_reset_on_return": None, "pool_pre_ping": False, "pool_use_lifo": True}
        engine = tls.create_engine(url, **arguments)
        _ping_after_idling(engine)
        if url.get_backend_name() in ("mysql", "mariadb"):
            sa.event.listen(engine, "connect", _lock_newest_rows)
        # oslo.db's listeners for savepoints, which accel has none of, would slow each statement.
        # Those for the pool and for errors reach the engine through this copy.
        return engine, engine.execution_options()

    passed = (
        "connection_debug",
        "connection_parameters",
        "connection_recycle_time",
        "max_overflow",
        "max_pool_size",
        "max_retries",
        "mysql_sql_mode",
        "mysql_wsrep_sync_wait",
        "pool_timeout",
        "retry_interval",
    )
    engine: sa.Engine = engines.create_engine(
        url, thread_checkin=False, _engine_target=create, **{n: settings[n] for n in passed}
    )
    return engine


def _lock_newest_rows(connection: Any, _record: object) -> None:
    """From 11.6 on, MariaDB may refuse to lock a row that changed while a statement waited."""
    with connection.cursor() as cursor:
        if cursor.execute("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'"):
            cursor.execute("SET SESSION innodb_snapshot_isolation = OFF")


def _ping_after_idling(engine: sa.Engine) -> None:
    """The pool's own check would cost every transaction a round trip."""

    @sa.event.listens_for(engine, "checkin")
    def note(_connection: object, record: Any) -> None:
        record.info["idle_since"] = time.monotonic()

    @sa.event.listens_for(engine, "checkout")
    def check(connection: Any, record: Any, _proxy: object) -> None:
        now = time.monotonic()
        if now - record.info.pop("idle_since", now) > PING_AFTER_IDLE:
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error as error:
                raise sa.exc.InvalidatePoolError from error


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    """oslo.db would open the file afresh for each transaction, so this makes its own pool."""
    if url.database in (None, "", ":memory:"):
        raise ValueError("SQLite needs a file, because several connections share it")
    engine = sa.create_engine(
        url, pool_size=8, max_overflow=-1, connect_args={"timeout": SQLITE_TIMEOUT}
    )

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _record: object) -> None:
        connection.isolation_level = None  # Database.write begins transactions itself.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    exc_filters.register_engine(engine)
    return engine
