"""The migrations give the tables that the code expects, and no other schema is used."""

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from accel.db import schema, tables
from accel.errors import BadConfiguration


@pytest.mark.short
def test_the_migrations_give_the_tables_that_the_code_expects(rig):
    with rig.ledger.database.engine.begin() as connection:
        tables.metadata.drop_all(connection)
        schema.VERSION.drop(connection)
    schema.upgrade(rig.ledger.database, "head")

    assert schema.current_version(rig.ledger.database) == schema.KNOWN_VERSIONS[-1]
    with rig.ledger.database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "accel_version"})
        assert compare_metadata(context, tables.metadata) == []


def test_upgrading_again_changes_nothing(rig):
    before = rig.dump()
    schema.upgrade(rig.ledger.database)
    assert rig.dump() == before


@pytest.mark.parametrize("use", [schema.require_current, schema.upgrade])
def test_a_schema_from_a_later_release_is_refused(rig, use):
    with rig.ledger.database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE accel_version SET version_num = '999'")
    with pytest.raises(BadConfiguration, match="upgrade accel"):
        use(rig.ledger.database)
