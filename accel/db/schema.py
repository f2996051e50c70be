"""Brings a database to the schema of this release, or checks that it is there."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

import sqlalchemy as sa

from accel.db import tables
from accel.db.database import Database
from accel.db.migrations import versions
from accel.errors import BadConfiguration

if TYPE_CHECKING:
    from alembic.config import Config

# Alembic's own table. Alembic is slow to load, so only a migration does that.
VERSION = sa.Table(
    "accel_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)
KNOWN_VERSIONS = sorted(module.name[1:4] for module in pkgutil.iter_modules(versions.__path__))


def alembic_config() -> "Config":
    """Return an Alembic configuration that finds accel's migrations."""
    from alembic.config import Config

    config = Config()
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    return config


def current_version(database: Database) -> str | None:
    """Return the database's schema version, or None if it has no accel tables."""
    with database.reading() as connection:
        if not sa.inspect(connection).has_table(VERSION.name):
            return None
        return connection.scalar(VERSION.select())


def upgrade(database: Database, target: str | None = None) -> None:
    """Migrate the database to the `target` schema, by default the newest."""
    found = current_version(database)
    _require_known(found)
    if found == KNOWN_VERSIONS[-1]:
        return
    # In SQLite the tables are made all or not at all, and a migration would copy them.
    if found is None and target is None and database.engine.dialect.name == "sqlite":
        database.write(_create)
    else:
        database.write(lambda connection: _migrate(connection, target or "head"))


def _create(connection: sa.Connection) -> None:
    """Make the newest schema in an empty database, without running the migrations."""
    if not sa.inspect(connection).has_table(VERSION.name):  # Another may have been quicker.
        tables.metadata.create_all(connection, checkfirst=False)
        VERSION.create(connection)
        connection.execute(VERSION.insert().values(version_num=KNOWN_VERSIONS[-1]))


def _migrate(connection: sa.Connection, target: str) -> None:
    from alembic import command

    config = alembic_config()
    config.attributes["connection"] = connection
    command.upgrade(config, target)


def require_current(database: Database) -> None:
    """Raise BadConfiguration unless the database has this release's schema."""
    found = current_version(database)
    _require_known(found)
    if found != KNOWN_VERSIONS[-1]:
        state = f"has the older schema {found}" if found else "has no accel tables"
        raise BadConfiguration(f"The database {state}; run `accel-manage db upgrade`.")


def _require_known(found: str | None) -> None:
    """Raise BadConfiguration if the schema is newer than this release's."""
    if found and found not in KNOWN_VERSIONS:
        raise BadConfiguration(
            f"The database has schema {found}, which is newer than this release's "
            f"{KNOWN_VERSIONS[-1]}; upgrade accel."
        )
