"""Real servers. `make test-deps` makes the accounts that these defaults name."""

import os
import uuid
from contextlib import contextmanager

import sqlalchemy as sa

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
