"""A deployment of each schema version, with its agent's journal, goes on working when upgraded."""

import json
import sqlite3
from contextlib import ExitStack, closing
from datetime import datetime

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory
from oslo_config import cfg

from accel.cmd import all_in_one
from accel.db import database, schema, tables
from accel.db.tables import capacity_rows, host_rows, offer_classes
from accel.errors import BadConfiguration
from accel.ledger.admin import index_rebuild, usage_backfill
from accel.model.messages import Apply
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.golden import GOLDEN, HINT, REGENERATE, is_superset
from tests.support.hardware import GPU, PAC
from tests.support.rig import Rig
from tests.support.servers import scratch_database
from tests.support.usage import usage_of_next_hour

pytestmark = pytest.mark.short
SMALL = vgpu("simgpu-small")
VERSIONS = [
    s.revision for s in ScriptDirectory.from_config(schema.alembic_config()).walk_revisions()
]
JOURNAL = "agents/one/journal"


def record(directory, file):
    """Use this release, and keep all that it has stored."""
    directory.mkdir()
    with closing(Rig(directory)) as rig:
        rig.start_agent()
        api = rig.api
        released = rig.bind(SMALL)
        rig.release(released)
        rig.hardware["one"].fail_next_load()
        failed = rig.bind(function("gzip"), on=PAC, expect="BindFailed")
        bound = rig.bind(SMALL, function("gzip"))
        by_nova, initial = api.arqs(vgpu("simgpu-small", 2))
        api.expect(202, "PATCH", ARQS, {by_nova: bind_patch(api.deployable(GPU), new_uuid())})
        rig.settle()
        with rig.losing(Apply):
            started = rig.bind(SMALL, expect="BindStarted")
        attachment = {"hypervisor": "libvirt", "guest": "guest", "address": "0000:01:00.0"}
        api.expect(204, "PUT", f"/v2/vans/{bound['vans'][0]['uuid']}/attachment", attachment)
        bound = api.binding(bound)
        known = {"bound": bound, "failed": failed, "released": released, "started": started}
        known |= {"by_nova": api.get(f"{ARQS}/{by_nova}"), "initial": api.get(f"{ARQS}/{initial}")}
        device = f"/v2/devices/{api.deployable('FakeDevice')['device_uuid']}"
        api.expect(204, "POST", f"{device}/disable", {"reason": "new fan"})
        known["disabled"] = api.get(device)
        known["history"] = api.all("history")
    with closing(sqlite3.connect(directory / "accel.db")) as stored:
        stored.row_factory = sqlite3.Row
        names = stored.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = {n: [dict(r) for r in stored.execute(f"SELECT * FROM {n}")] for (n,) in names}
    del rows["accel_version"]
    journal = {path.name: path.read_text() for path in sorted((directory / JOURNAL).iterdir())}
    file.write_text(
        json.dumps({"answers": known, "rows": rows, "journal": journal}, indent=1) + "\n"
    )


def insert(connection, rows):
    """By the tables as they are in the database, which the code no longer describes."""
    readers = {sa.JSON: json.loads, sa.DateTime: datetime.fromisoformat, sa.Boolean: bool}

    def typed(column, value):
        return next(
            (f(value) for kind, f in readers.items() if isinstance(column.type, kind)), value
        )

    found = sa.MetaData()
    found.reflect(connection)
    for table in found.sorted_tables:
        for row in rows.get(table.name, ()):
            values = {n: typed(table.c[n], v) for n, v in row.items() if v is not None}
            connection.execute(table.insert(), values)
        if rows.get(table.name) and connection.dialect.name == "postgresql":
            sequence = sa.func.pg_get_serial_sequence(table.name, "id")
            connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.id))))


@pytest.fixture(params=VERSIONS)
def upgraded(request, tmp_path):
    version, server = request.param, request.config.getoption("database")
    file = GOLDEN / f"schema-{version}.json"
    if REGENERATE and version == VERSIONS[0]:
        record(tmp_path / "recorded", file)
    assert file.exists(), f"schema {version} has no data to upgrade from; {HINT}"
    old = json.loads(file.read_text())
    (tmp_path / JOURNAL).mkdir(parents=True)
    for name, text in old["journal"].items():
        (tmp_path / JOURNAL / name).write_text(text)

    with ExitStack() as stack:
        conf, url = cfg.ConfigOpts(), None
        all_in_one.configure(conf, tmp_path)
        if server != "sqlite":
            url = stack.enter_context(scratch_database(server))
            conf.set_override("connection", url, "database")
        opened = database.connect(conf)
        stack.callback(opened.engine.dispose)
        schema.upgrade(opened, version)
        opened.write(lambda connection: insert(connection, old["rows"]))
        yield stack.enter_context(closing(Rig(tmp_path, url))), old["answers"]


def test_each_binding_gets_its_state_and_request_and_a_released_one_stays_released(upgraded):
    rig, old = upgraded
    with rig.ledger.database.reading() as connection:
        rows = {row.instance_uuid: row for row in connection.execute(tables.bindings.select())}
    names = ("bound", "failed", "started", "released")
    bound, failed, started, released = (rows.pop(old[name]["instance_uuid"]) for name in names)

    assert rows == {}
    assert [(row.state, bool(row.released_at)) for row in (bound, failed, started, released)] == [
        ("Bound", False),
        ("BindFailed", False),
        ("BindStarted", False),
        ("Released", True),
    ]
    assert (bound.units, bound.request["groups"]) == (2, [SMALL, function("gzip")])
    assert (bound.bound_at >= bound.created_at, started.bound_at) == (True, None)
    assert len(rig.api.all("bindings")) == 3
    repeat = {k: old["released"][k] for k in ("uuid", "instance_uuid", "device_profile_name")}
    assert rig.api.try_bind(**repeat).json["code"] == "released"


@pytest.mark.parametrize(
    ("version", "first_step"),
    [
        ("003", "DROP TABLE accel_stock"),
        ("004", "ALTER TABLE accel_devices ADD location JSON"),
        ("006", "CREATE TABLE accel_last_commit (id INT)"),
    ],
)
def test_an_upgrade_that_was_interrupted_says_what_to_do(tmp_path, version, first_step):
    conf = cfg.ConfigOpts()
    all_in_one.configure(conf, tmp_path)
    opened = database.connect(conf)
    schema.upgrade(opened, version)
    opened.write(lambda connection: connection.exec_driver_sql(first_step))

    with pytest.raises(BadConfiguration, match="interrupted; restore the backup"):
        schema.upgrade(opened)

    assert schema.current_version(opened) == version
    opened.engine.dispose()


def test_every_request_is_as_it_was_and_can_be_carried_on(upgraded):
    rig, old = upgraded
    api = rig.api
    for name in ("bound", "failed", "started"):
        assert is_superset(api.binding(old[name]), old[name]), name
    for name in ("by_nova", "initial"):
        assert is_superset(api.get(f"{ARQS}/{old[name]['uuid']}"), old[name]), name
    assert is_superset(api.all("history"), old["history"])
    if disabled := old.get("disabled"):
        device = f"/v2/devices/{disabled['uuid']}"
        assert is_superset(api.get(device), disabled)
        api.expect(204, "POST", f"{device}/enable")

    # The cards are fresh, as after a reboot, and only the old journal says what they held.
    with rig.losing(Apply):
        rig.start_agent()
    hardware, gone = rig.hardware["one"], old["released"]["vans"][0]["uuid"]
    mdevs = {old["bound"]["vans"][0]["uuid"], old["by_nova"]["attach_handle_uuid"]}
    assert (set(hardware.mdevs()), hardware.loads() + hardware.fpga("0000:07:00.0").loads) == (
        mdevs,
        1,
    )
    hardware.create_mdev(hardware.small, gone)
    rig.advance(70, step=5)

    assert set(hardware.mdevs()) == {*mdevs, old["started"]["vans"][0]["uuid"]}
    patch = {old["initial"]["uuid"]: bind_patch(api.deployable(GPU), new_uuid())}
    api.expect(202, "PATCH", ARQS, patch)
    rig.settle()
    assert [van["state"] for van in api.all("vans")] == ["Ready"] * 5
    assert api.try_bind(SMALL).status == 409
    for van in api.all("vans"):
        api.expect(204, "DELETE", f"/v2/vans/{van['uuid']}/attachment")
    for arq in api.all("accelerator_requests"):
        api.expect(204, "DELETE", f"{ARQS}?instance={arq['instance_uuid']}")
    rig.settle()
    assert (api.all("vans"), api.all("accelerator_requests"), hardware.mdevs()) == ([], [], {})
    rig.bind(vgpu("simgpu-large", 2), function("crypto"))


def test_a_binding_from_before_the_upgrade_can_be_moved(upgraded):
    rig, old = upgraded
    rig.start_agent("two")
    rig.api.expect(202, "POST", "/v2/moves", {"instance_uuid": old["bound"]["instance_uuid"]})
    rig.settle()
    (new,) = rig.api.all("bindings", "hostname=two")
    assert (new["state"], new["vans"][1]["bitstream"]["function_name"]) == ("Bound", "gzip")


def test_the_upgrade_starts_the_usage_of_what_is_bound_and_only_once(upgraded):
    rig, old = upgraded
    usage_backfill.start_missing_usage(rig.ledger)

    instances = (old[name]["instance_uuid"] for name in ("bound", "started", "by_nova"))
    bound, started, by_nova = (f"admin-project {each}" for each in instances)
    assert usage_of_next_hour(rig, "project,instance") == {
        bound: (1.25, 2),  # A quarter of the GPU, and an FPGA with one function.
        started: (0.25, 1),
        by_nova: (0.25, 1),
    }


def test_the_upgrade_leaves_the_capacity_index_as_a_rebuild_would(upgraded):
    rig, _ = upgraded

    def index():
        rows = rig.dump()
        of_deployables = sorted((*row.values(),)[1:] for row in rows[capacity_rows])
        of_hosts = sorted(str((*row.values(),)[1:]) for row in rows[host_rows])
        return of_deployables, of_hosts, rows[offer_classes]

    upgraded_index = index()
    index_rebuild.rebuild_indexes(rig.ledger)
    assert all(upgraded_index)
    assert index() == upgraded_index
    offers = [(row["offer"], row["max_units"], row["absent"]) for row in rig.dump()[offer_classes]]
    assert all(offers.count(each) == 1 for each in offers)
