"""Connections and transactions."""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import sqlalchemy as sa
from oslo_config import cfg
from oslo_db import exception as db_errors
from oslo_db import options
from oslo_db.sqlalchemy import exc_filters
from oslo_log import log

from accel.conf.loading import bad_option, missing_library
from accel.db import server_engine
from accel.errors import AccelError, Unavailable, Unconfirmed

LOG = log.getLogger(__name__)
T = TypeVar("T")

MAX_ATTEMPTS = 30
MAX_VIOLATIONS = 10
"""An attempt reads the row that the last one collided with, so no race explains this many."""
SQLITE_TIMEOUT = 30
RETRY_JITTER = 0.002
"""Seconds by which the longest random pause grows with each attempt."""
# SQLAlchemy's own defaults are not in accel's extras, and differ between its versions.
DEFAULT_DRIVERS = {"mysql": "pymysql", "mariadb": "pymysql", "postgresql": "psycopg"}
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
    """An engine, with transactions that are repeated when they lose a race."""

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
        """Yield a connection on which each statement sees what was committed when it began.

        An outage or a full disk is raised as Unavailable.
        """
        try:
            with self.engine.connect() as connection:
                yield connection
        except (db_errors.DBError, sa.exc.SQLAlchemyError) as error:
            cause = _driver_error(error)
            complaint = _describe_full_disk(cause)
            if not complaint and isinstance(error, OUTAGES):
                complaint = "is not available"
            if not complaint:
                raise
            LOG.error("The database %s: %s", complaint, cause)
            raise Unavailable(f"The database {complaint}; try again later.") from error

    def write(self, work: Callable[[sa.Connection], T], *, keep: bool = True) -> T:
        """Run `work` in a transaction, from the start again whenever it loses a race.

        Without `keep`, the transaction is rolled back.
        """
        violations = 0
        for attempt in range(MAX_ATTEMPTS):
            try:
                with self._write_turn(), self.reading() as connection:
                    if self._sqlite:
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                    result = work(connection)
                    if keep:
                        _commit(connection)
                    return result
            except (Raced, db_errors.DBDeadlock, *VIOLATIONS) as error:
                violations += isinstance(error, VIOLATIONS)
                if violations == MAX_VIOLATIONS:
                    raise _constraint_error(error) from error
                LOG.debug("Starting a transaction again: %r", error)
                time.sleep(random.uniform(0, RETRY_JITTER * attempt))
        raise Unavailable("Too many requests are changing the same records; try again.")

    @contextmanager
    def _write_turn(self) -> Iterator[None]:
        """On SQLite, hold the lock by which this process's writers take turns."""
        if not self._sqlite:
            yield
            return
        if not self._writer.acquire(timeout=SQLITE_TIMEOUT):
            raise Unavailable("The database is busy with other writers; try again later.")
        try:
            yield
        finally:
            self._writer.release()


def _constraint_error(error: Exception) -> AccelError:
    """Log a violated constraint, and return the error for the caller.

    Only the log has the database's own words, which quote other projects' values.
    """
    LOG.error("A change violates a constraint of the database: %r", _driver_error(error))
    kind = "unique" if isinstance(error, db_errors.DBDuplicateEntry) else "foreign key"
    return AccelError(
        f"The change violates a {kind} constraint of the database, and was not stored. "
        "Trying again will not help: this is a fault in accel or in its data, "
        "and the service's log names the constraint."
    )


def _commit(connection: sa.Connection) -> None:
    """Commit. Raise Unconfirmed if the connection is lost, as the outcome is then unknown."""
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
    """Register oslo.db's `[database]` options, with a larger pool by default."""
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
        url = _with_default_driver(sa.make_url(conf.database.connection))
        sqlite = url.get_backend_name() == "sqlite"
        engine = _sqlite_engine(url) if sqlite else server_engine.create(url, conf.database)
        engine.connect().close()
    except ImportError as error:
        raise missing_library(conf, "database", "connection", error.name or str(error)) from error
    except (sa.exc.SQLAlchemyError, db_errors.DBError, ValueError, RuntimeError) as error:
        raise bad_option(
            conf, "database", "connection", str(_driver_error(error)).strip()
        ) from error
    return Database(engine)


def _driver_error(error: Exception) -> Exception:
    """Return the driver's own error, from inside oslo.db's and SQLAlchemy's."""
    inner = getattr(error, "inner_exception", None) or error
    return getattr(inner, "orig", None) or inner


def _describe_full_disk(error: Exception) -> str | None:
    """Return what to say of the database if this error means a full disk, and otherwise None."""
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


def _with_default_driver(url: sa.URL) -> sa.URL:
    """Return the URL with accel's choice of driver, if it names none."""
    driver = DEFAULT_DRIVERS.get(url.drivername)
    return url.set(drivername=f"{url.drivername}+{driver}") if driver else url


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    """Return an engine with a pool. oslo.db's would open the file for each transaction."""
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
