"""Real servers. `make test-deps` makes the accounts that these defaults name."""

import os
import uuid
from contextlib import ExitStack, contextmanager

import sqlalchemy as sa

from accel.db import schema, tables

ACCOUNT = "accel_test:accel_test@127.0.0.1"
SERVERS = {
    "mariadb": os.environ.get("ACCEL_TEST_MYSQL_URL", f"mysql+pymysql://{ACCOUNT}/"),
    "postgresql": os.environ.get(
        "ACCEL_TEST_POSTGRESQL_URL", f"postgresql+psycopg://{ACCOUNT}/postgres"
    ),
}
TRANSPORT_URL = os.environ.get("ACCEL_TEST_TRANSPORT_URL", f"rabbit://{ACCOUNT}:5672/accel_test")


@contextmanager
def scratch_database(server):
    name, url = f"accel_test_{uuid.uuid4().hex[:12]}", sa.make_url(SERVERS[server])
    engine = sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        try:
            yield url.set(database=name).render_as_string(hide_password=False)
        finally:
            force = " WITH (FORCE)" if server == "postgresql" else ""
            connection.exec_driver_sql(f"DROP DATABASE {name}{force}")


class ReusedDatabases(ExitStack):
    """Scratch databases that are emptied and used again, as migrating outlasts most tests."""

    def __init__(self, server):
        super().__init__()
        self._server, self._idle = server, []

    @contextmanager
    def borrow(self):
        """Yield the URL of a database that is new, or has the newest schema and no rows."""
        url = self._idle.pop() if self._idle else self.enter_context(scratch_database(self._server))
        yield url
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
            if _has_newest_schema(connection):
                for table in reversed(tables.metadata.sorted_tables):
                    connection.execute(table.delete())
                _restart_ids(connection)
                self._idle.append(url)


def _restart_ids(connection):
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SELECT setval(oid, 1, false) FROM pg_class WHERE relkind = 'S'")
        return
    used = connection.exec_driver_sql(
        "SELECT table_name FROM information_schema.tables "
        "WHERE table_schema = database() AND auto_increment > 1"
    )
    for name in used.scalars().all():
        connection.exec_driver_sql(f"ALTER TABLE {name} AUTO_INCREMENT = 1")


def _has_newest_schema(connection):
    """Some tests add tables, drop columns or change the version."""
    here = "current_schema()" if connection.dialect.name == "postgresql" else "database()"
    columns = connection.exec_driver_sql(
        f"SELECT count(*) FROM information_schema.columns WHERE table_schema = {here}"
    ).scalar()
    expected = sum(len(table.c) for table in (schema.VERSION, *tables.metadata.sorted_tables))
    newest = schema.KNOWN_VERSIONS[-1]
    return columns == expected and connection.scalar(schema.VERSION.select()) == newest
