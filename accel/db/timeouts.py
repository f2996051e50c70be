"""Keeps a frozen database from stalling a service, and a frozen service from stalling the rest."""

from typing import Any

import sqlalchemy as sa


def set_timeouts(engine: sa.Engine, seconds: int) -> None:
    """Limit how long the engine's connects, statements and idle transactions may take.

    It is not for migrations and imports, whose statements may rightly take long.
    """
    if engine.dialect.name == "sqlite":
        return
    postgresql = engine.dialect.name == "postgresql"
    # Sooner than the others give up waiting for its locks.
    idle = seconds // 2

    @sa.event.listens_for(engine, "do_connect")
    def limit_calls(_dialect: object, _record: object, _arguments: object, options: Any) -> None:
        if postgresql:
            # libpq has no deadline for an answer, but can notice that the machine is gone.
            limits = {"keepalives_idle": idle, "keepalives_interval": 1}
            limits["tcp_user_timeout"] = seconds * 1000
        else:
            limits = {"read_timeout": seconds, "write_timeout": seconds}
        for name, value in {"connect_timeout": seconds, **limits}.items():
            options.setdefault(name, value)

    @sa.event.listens_for(engine, "connect")
    def limit_transactions(connection: Any, _record: object) -> None:
        with connection.cursor() as cursor:
            if postgresql:
                cursor.execute(f"SET statement_timeout = '{seconds}s'")
                cursor.execute(f"SET idle_in_transaction_session_timeout = '{idle}s'")
            elif "MariaDB" in connection.get_server_info():
                cursor.execute(f"SET SESSION idle_transaction_timeout = {idle}")
        connection.commit()

    engine.dispose()  # What is in the pool has no limits.
