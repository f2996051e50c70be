"""A change that the database will never take is not blamed on other requests."""

import pytest
import sqlalchemy as sa

from accel.db import tables
from accel.db.database import Raced
from accel.errors import Unavailable
from tests.support.api import vgpu


@pytest.fixture
def one_binding_per_host(rig):
    table = sa.Table(tables.bindings.name, sa.MetaData(), sa.Column("hostname"))
    index = sa.Index("one_each", table.c.hostname, unique=True)
    index.create(rig.ledger.database.engine)
    yield
    index.drop(rig.ledger.database.engine)


@pytest.mark.short
@pytest.mark.usefixtures("one_binding_per_host")
def test_a_lasting_violation_is_a_fault_and_the_log_names_the_constraint(rig, api, caplog):
    rig.bind(vgpu("simgpu-small"))

    reply = api.try_bind(vgpu("simgpu-small"))

    assert (reply.status, reply.json["code"]) == (500, "internal")
    assert "violates a unique constraint" in reply.fault
    assert "Retry-After" not in reply.headers
    (logged,) = (each.getMessage() for each in caplog.records if each.levelname == "ERROR")
    assert "one_each" in logged or "accel_bindings.hostname" in logged
    assert len(api.all("vans")) == 1


def test_a_transaction_that_keeps_losing_races_is_still_told_to_try_again(rig):
    def outrun(_connection):
        raise Raced

    with pytest.raises(Unavailable, match="try again"):
        rig.ledger.database.write(outrun)
