"""A binding's row records its request, its state and its times, and outlasts its release."""

import importlib
from datetime import timedelta

import pytest
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext

from accel.conductor import periodic_tasks
from accel.db import tables
from accel.model.messages import Apply
from tests.support.api import function, new_uuid, vgpu

SMALL = vgpu("simgpu-small")


def stored(rig, binding):
    query = tables.bindings.select().where(tables.bindings.c.uuid == binding["uuid"])
    with rig.ledger.database.reading() as connection:
        return connection.execute(query).one_or_none()


def repeat(rig, binding, **changes):
    body = {key: binding[key] for key in ("uuid", "instance_uuid", "device_profile_name")}
    return rig.api.try_bind(**body | changes)


@pytest.mark.short
def test_a_binding_is_stored_from_its_claim_to_its_release(rig, api):
    with rig.losing(Apply):
        binding = rig.bind(SMALL, function("gzip"), hostname="one", expect="BindStarted")
    row = stored(rig, binding)
    assert (row.state, row.units, row.bound_at, row.released_at) == ("BindStarted", 2, None, None)
    assert (row.request["groups"], row.request["hostname"]) == ([SMALL, function("gzip")], "one")

    rig.advance(10)
    row = stored(rig, binding)
    assert (row.state, row.released_at) == ("Bound", None)
    assert row.bound_at > row.created_at

    rig.advance(10)
    rig.release(binding)
    row = stored(rig, binding)
    assert row.state == "Released"
    assert row.released_at > row.bound_at
    assert api.all("bindings") == api.all("bindings", f"instance={row.instance_uuid}") == []
    api.expect(404, "GET", f"/v2/bindings/{row.uuid}")


@pytest.mark.short
def test_a_released_uuid_is_refused_until_the_binding_is_pruned(rig):
    kept, binding = rig.bind(SMALL), rig.bind(SMALL)
    rig.release(binding)
    rig.advance(60, step=10)

    periodic_tasks.delete_old_records(rig.ledger, timedelta(hours=1))
    assert repeat(rig, binding).json["code"] == "released"

    periodic_tasks.delete_old_records(rig.ledger, timedelta(seconds=30))
    assert (stored(rig, binding), stored(rig, kept).state) == (None, "Bound")
    assert repeat(rig, binding).status == 202


@pytest.mark.short
def test_another_instance_may_use_a_released_uuid(rig):
    binding, other = rig.bind(SMALL), new_uuid()
    rig.release(binding)

    assert repeat(rig, binding, instance_uuid=other).status == 202

    rig.settle()
    row = stored(rig, binding)
    assert (row.instance_uuid, row.state, row.released_at) == (other, "Bound", None)

    # Each instance's late copy is still refused.
    assert repeat(rig, binding).status == 409
    rig.release(rig.api.binding(binding))
    for instance in (binding["instance_uuid"], other):
        assert repeat(rig, binding, instance_uuid=instance).json["code"] == "released"


@pytest.mark.short
def test_the_upgrade_gives_each_binding_the_state_of_its_arqs(rig):
    whole, reduced, emptied = (
        rig.bind(SMALL, SMALL),
        rig.bind(SMALL, SMALL),
        rig.bind(function("gzip")),
    )
    lost = [each["vans"][0]["uuid"] for each in (reduced, emptied)]
    migration = importlib.import_module("accel.db.migrations.versions.v004_stored_state")
    with rig.ledger.database.engine.begin() as connection:
        connection.execute(tables.arqs.delete().where(tables.arqs.c.van_uuid.in_(lost)))
        connection.execute(tables.bindings.update().values(state="BindStarted"))
        with Operations.context(MigrationContext.configure(connection)):
            migration._fill_bindings()

    rows = [stored(rig, each) for each in (whole, reduced, emptied)]
    assert [row.state for row in rows] == ["Bound", "BindFailed", "Released"]
    assert [bool(row.released_at) for row in rows] == [False, False, True]
