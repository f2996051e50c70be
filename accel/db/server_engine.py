"""Makes the engine for MariaDB, MySQL or PostgreSQL, through oslo.db.

oslo.db passes only its own options on to SQLAlchemy. accel adds its settings with an engine
plugin, which SQLAlchemy loads because the URL names it.
"""

import time
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import plugins

from accel.db import tls

PLUGIN = "accel"
MYSQL_BACKENDS = ("mysql", "mariadb")
IS_GALERA = "is_galera"
"""The key in a connection's `info` that is true on a node of a Galera cluster."""
PING_AFTER_IDLE = 0.1
"""Seconds. A connection that has been in the pool for longer is tested before it is used."""
OSLO_OPTIONS = (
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


def create(url: sa.URL, settings: Any) -> sa.Engine:
    """Return an engine for a database server. `settings` is the `[database]` section."""
    from oslo_db.sqlalchemy import engines  # It loads the ORM, which `accel serve` can do without.

    if url.get_backend_name() in MYSQL_BACKENDS:
        # MySQL's "utf8", which OpenStack's guides put in the URL, cannot hold all of Unicode.
        url = url.update_query_dict({"charset": "utf8mb4"})
    plugins.register(PLUGIN, __name__, EnginePlugin.__name__)
    url = url.update_query_dict({"plugin": PLUGIN}, append=True)
    options = {name: settings[name] for name in OSLO_OPTIONS}
    engine: sa.Engine = engines.create_engine(url, thread_checkin=False, **options)
    return engine


class EnginePlugin(sa.CreateEnginePlugin):
    """Sets the isolation level, the pool's behaviour and TLS, before the first connection."""

    def __init__(self, url: sa.URL, kwargs: dict[str, Any]) -> None:
        super().__init__(url, kwargs)
        self._connect_args = kwargs.setdefault("connect_args", {})
        # Whoever has waited for a lock must see what its last holder wrote.
        kwargs["isolation_level"] = "READ COMMITTED"
        # Closing a connection ends its transaction. The pool's own rollback would cost a round
        # trip after each commit, and log a traceback if the server went away just then.
        kwargs.update(pool_reset_on_return=None, pool_pre_ping=False, pool_use_lifo=True)

    def update_url(self, url: sa.URL) -> sa.URL:
        """Return the URL to connect to, with the server's certificate checked."""
        return tls.check_certificates(url, self._connect_args)

    def engine_created(self, engine: sa.Engine) -> None:
        tls.refuse_plain_connections(engine, self._connect_args)
        _ping_after_idling(engine)
        if engine.url.get_backend_name() in MYSQL_BACKENDS:
            sa.event.listen(engine, "connect", _disable_snapshot_isolation)
            sa.event.listen(engine, "connect", _prepare_for_galera)


def _disable_snapshot_isolation(connection: Any, _record: object) -> None:
    """Let MariaDB lock a row that changed while a statement waited, which 11.6 would refuse."""
    with connection.cursor() as cursor:
        if cursor.execute("SHOW VARIABLES LIKE 'innodb_snapshot_isolation'"):
            cursor.execute("SET SESSION innodb_snapshot_isolation = OFF")


def _prepare_for_galera(connection: Any, record: Any) -> None:
    """On Galera, make each transaction see what any node had committed when it began."""
    with connection.cursor() as cursor:
        if cursor.execute("SHOW VARIABLES WHERE variable_name = 'wsrep_on' AND value = 'ON'"):
            cursor.execute("SET SESSION wsrep_sync_wait = @@wsrep_sync_wait | 1")
            record.info[IS_GALERA] = True


def _ping_after_idling(engine: sa.Engine) -> None:
    """Test only connections that have been idle. The pool's own test costs every transaction."""

    @sa.event.listens_for(engine, "checkin")
    def record_idle_start(_connection: object, record: Any) -> None:
        record.info["idle_since"] = time.monotonic()

    @sa.event.listens_for(engine, "checkout")
    def ping_if_idle(connection: Any, record: Any, _proxy: object) -> None:
        now = time.monotonic()
        if now - record.info.pop("idle_since", now) > PING_AFTER_IDLE:
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error as error:
                raise sa.exc.InvalidatePoolError from error
