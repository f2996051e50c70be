"""The database server's clock. All APIs and conductors go by it, so their own do not matter."""

import time
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

REFRESH = 1.0
"""Seconds for which a reading is extended with this process's uptime."""
POSTGRESQL_NOW = "SELECT clock_timestamp() AT TIME ZONE 'UTC'"
MYSQL_NOW = "SELECT UTC_TIMESTAMP(6)"


def utc_now() -> datetime:
    """Return this machine's time as naive UTC. It is also that of an SQLite database."""
    return datetime.now(UTC).replace(tzinfo=None)


class ServerClock:
    """Returns the database server's time when it is called.

    It asks the server as a connection leaves the pool, so each transaction has a fresh reading.
    """

    def __init__(self, engine: sa.Engine) -> None:
        self._query = POSTGRESQL_NOW if engine.dialect.name == "postgresql" else MYSQL_NOW
        self._failure = engine.dialect.loaded_dbapi.Error
        self._reading = utc_now(), time.monotonic()
        self._refresh_at = 0.0
        sa.event.listen(engine, "checkout", self._refresh)
        engine.connect().close()

    def __call__(self) -> datetime:
        shown, uptime = self._reading
        return shown + timedelta(seconds=time.monotonic() - uptime)

    def _refresh(self, connection: Any, _record: object, _proxy: object) -> None:
        """Read the server's clock on this connection, unless the last reading is still fresh."""
        asked = time.monotonic()
        if asked < self._refresh_at:
            return
        try:
            with connection.cursor() as cursor:
                cursor.execute(self._query)
                (shown,) = cursor.fetchone()
            answered = time.monotonic()
            connection.rollback()
        except self._failure as error:
            raise sa.exc.InvalidatePoolError from error
        # A slow answer was true at an unknown moment, and would look like a jump.
        if answered - asked < REFRESH or not self._refresh_at:
            self._reading, self._refresh_at = (shown, answered), answered + REFRESH
