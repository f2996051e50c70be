"""The capacity index: its stored keys, that it follows every change, and its rebuild."""

import sys
from contextlib import ExitStack

import pytest

from accel.cmd import manage
from accel.cmd.service import launcher
from accel.cmd.service.ledger_setup import open_ledger
from accel.db import tables
from accel.ledger import capacity_index
from accel.ledger.admin import index_rebuild
from accel.model.scheduling.ranking import Disruption
from tests.support import fleet
from tests.support.api import function, vgpu
from tests.support.hardware import GPU, OFS

pytestmark = pytest.mark.short
SMALL = vgpu("simgpu-small")


def contents(rig, table):
    """A table's rows, without their ids."""
    rows = [{name: row[name] for name in row if name != "id"} for row in rig.dump()[table]]
    return sorted(rows, key=lambda row: [*row.values()][:2])


def execute(rig, statement):
    rig.ledger.write(lambda tx: tx.execute(statement))


def database_url(rig):
    return rig.ledger.database.engine.url.render_as_string(hide_password=False)


def test_the_keys_are_those_that_databases_already_hold(open_rig):
    """If this fails, add a migration that empties the index and rehashes the offer classes."""
    assert capacity_index.content_hash(1, "sha256:ab") == 181123521336934
    assert capacity_index.project_hash(1, "alice") == 139413980286694
    assert capacity_index.sort_key(Disruption.MINOR, 3, 1) == 13 * 2**48 + 1
    with open_rig(hosts=()) as rig:
        rig.start_agent("one", fleet.machine("other"))
        gpu = rig.api.deployable("0000:10:00.0")["name"]
        (stored,) = (row["id"] for row in rig.dump()[tables.deployables] if row["name"] == gpu)
        rows = [r for r in contents(rig, tables.capacity_rows) if r["deployable_id"] == stored]
    assert [(row["sort_key"], row["state_hash"]) for row in rows] == [
        (2745100153229215, 54864415992)
    ]


def test_the_index_is_always_what_it_would_be_if_made_afresh(rig, api, hardware):
    def check():
        kept = contents(rig, tables.capacity_rows)
        execute(rig, tables.capacity_rows.delete())
        index_rebuild.index_missing_deployables(rig.ledger)
        assert contents(rig, tables.capacity_rows) == kept

    started = api.try_bind(SMALL, function("gzip")).json
    check()
    rig.settle()
    check()
    with hardware.held(api.binding(started)["vans"][0]["uuid"]):
        rig.release(started)
        check()
    api.expect(204, "POST", f"/v2/devices/{api.deployable(OFS)['device_uuid']}/disable")
    added = {"deployable_id": api.deployable(GPU)["deployable_id"], "key": "mode"}
    api.expect(201, "POST", "/v2/attributes", added | {"value": "simgpu-large"})
    with hardware.machine() as machine:
        machine.gpus[0].numa_node = 1
        del machine.fpgas[0]
    rig.advance(70, step=10)
    check()
    rig.seconds += 100
    rig.run("hosts")
    check()


@pytest.mark.parametrize(
    "damage",
    [
        tables.capacity_rows.delete(),
        tables.capacity_rows.update().values(sort_key=7, free=0),
        tables.offer_classes.delete(),
        tables.offer_classes.update().values(resource_class="WRONG"),
    ],
)
def test_the_command_repairs_a_damaged_index(rig, api, damage, tmp_path, monkeypatch, capsys):
    rig.bind(SMALL, function("gzip"))
    before = [contents(rig, table) for table in (tables.capacity_rows, tables.offer_classes)]
    execute(rig, damage)
    assert api.try_bind(SMALL, function("gzip")).status == 409
    config = tmp_path / "manage.conf"
    config.write_text(f"[database]\nconnection = {database_url(rig)}\n")
    monkeypatch.setattr(launcher, "start_logging", lambda conf: None)
    monkeypatch.setattr(index_rebuild, "BATCH", 2)
    monkeypatch.setattr(sys, "argv", ["accel-manage", f"--config-file={config}", "db", "reindex"])

    manage.main()

    assert capsys.readouterr().out == f"Deployables reindexed: {len(api.all('deployables'))}.\n"
    assert [contents(rig, t) for t in (tables.capacity_rows, tables.offer_classes)] == before
    rig.bind(SMALL, function("gzip"))


def test_a_service_that_starts_finishes_an_interrupted_upgrade(rig):
    execute(rig, tables.capacity_rows.delete())
    conf = rig.conf("controller")
    conf.set_override("connection", database_url(rig), "database")

    with ExitStack() as stack:
        open_ledger(conf, stack, rig)

    rig.bind(SMALL)
