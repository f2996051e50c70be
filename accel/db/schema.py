"""Brings a database to the schema of this release, or checks that it is there."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from accel.db.database import Database
from accel.errors import BadConfiguration


def alembic_config() -> Config:
    config = Config()
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    return config


def version(database: Database) -> str | None:
    with database.reading() as connection:
        options = {"version_table": "accel_version"}
        return MigrationContext.configure(connection, opts=options).get_current_revision()


def upgrade(database: Database, target: str = "head") -> None:
    _require_known(version(database))
    config = alembic_config()

    def work(connection: object) -> None:
        config.attributes["connection"] = connection
        command.upgrade(config, target)

    database.write(work)


def require_current(database: Database) -> None:
    found = version(database)
    if found != _require_known(found):
        state = f"has the older schema {found}" if found else "has no accel tables"
        raise BadConfiguration(f"The database {state}; run `accel-manage db upgrade`.")


def _require_known(found: str | None) -> str:
    """Return the newest version."""
    known = [s.revision for s in ScriptDirectory.from_config(alembic_config()).walk_revisions()]
    if found and found not in known:
        raise BadConfiguration(
            f"The database has schema {found}, which is newer than this release's {known[0]}; "
            "upgrade accel."
        )
    return known[0]
