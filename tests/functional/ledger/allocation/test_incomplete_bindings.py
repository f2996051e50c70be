"""A binding that has lost a unit says so, and a good bind is never shown as failed."""

import importlib

import pytest
from alembic.migration import MigrationContext
from alembic.operations import Operations

from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.api import ARQS, vgpu
from tests.support.upgrade_check import upgrade_check

PAIR = vgpu("simgpu-small", 2)
CARD = "0000:08:00.0"
PASSTHROUGH = f'enabled_drivers = pci_driver\n[pci]\ndevice_spec = {{"address": "{CARD}"}}\n'
UNBIND = [
    {"op": "remove", "path": f"/{n}"} for n in ("hostname", "device_rp_uuid", "instance_uuid")
]
LOSSES = {
    "van forced": lambda arq, van: ("DELETE", f"/v2/vans/{van}"),
    "arq forced": lambda arq, van: ("DELETE", f"{ARQS}?arqs={arq}&force=true"),
    "arq deleted": lambda arq, van: ("DELETE", f"{ARQS}/{arq}"),
    "arq unbound": lambda arq, van: ("PATCH", ARQS, {arq: UNBIND}),
}


def lose_a_unit(rig, binding, how="van forced"):
    request = LOSSES[how](binding["arqs"][0]["uuid"], binding["vans"][0]["uuid"])
    assert rig.api.send(*request).status < 300
    rig.settle()


@pytest.mark.parametrize("how", LOSSES)
def test_a_binding_that_has_lost_a_unit_has_failed_and_keeps_the_rest(rig, api, hardware, how):
    binding = rig.bind(PAIR)

    lose_a_unit(rig, binding, how)

    for shown in (api.binding(binding), *api.all("bindings")):
        assert shown["state"] == "BindFailed"
        assert "only 1 of its 2 units" in shown["fault"]
    repeat = api.try_bind(
        **{k: binding[k] for k in ("uuid", "instance_uuid", "device_profile_name")}
    )
    assert (repeat.status, repeat.json["code"]) == (409, "bind_failed")
    rig.advance(7200, step=3600)
    rig.run("expiry")
    assert list(hardware.mdevs()) == [binding["vans"][1]["uuid"]]
    rig.release(binding)
    assert (api.all("bindings"), hardware.mdevs()) == ([], {})


@pytest.mark.short
def test_a_move_is_not_confirmed_onto_a_binding_that_has_lost_a_unit(rig, api):
    rig.start_agent("two")
    old = rig.bind(PAIR, hostname="one")
    instance = old["instance_uuid"]
    lose_a_unit(rig, rig.bind(PAIR, hostname="two", instance_uuid=instance, replaces=old["uuid"]))

    assert "only 1 of its 2" in api.expect(409, "POST", f"/v2/moves/{instance}/confirm").fault

    api.expect(204, "POST", f"/v2/moves/{instance}/revert")
    assert [(b["uuid"], b["state"]) for b in api.all("bindings")] == [(old["uuid"], "Bound")]


@pytest.mark.short
def test_the_upgrade_counts_the_units_of_stored_bindings(rig, api):
    whole, reduced = rig.bind(PAIR), rig.bind(vgpu("simgpu-small"), vgpu("simgpu-small"))
    lose_a_unit(rig, reduced)
    assert api.binding(reduced)["state"] == "BindFailed"
    migration = importlib.import_module("accel.db.migrations.versions.v003_safe_defaults")
    with rig.ledger.database.engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE accel_bindings DROP COLUMN units")
        with Operations.context(MigrationContext.configure(connection)):
            migration._count_units_of_bindings()

    assert [api.binding(each)["state"] for each in (whole, reduced)] == ["Bound", "BindFailed"]
    assert api.binding(whole)["fault"] is None
    assert upgrade_check(rig).startswith(f"binding {reduced['uuid']} has 1 of its 2 units")


def test_a_unit_that_was_marked_clean_is_not_shown_as_a_failed_bind(open_rig):
    with open_rig(PASSTHROUGH, hosts=()) as rig:
        rig.start_agent("one", Machine(plain=[PlainCard(address=CARD)]))
        binding = rig.bind({"resources:CUSTOM_PCI": "1"})
        with rig.hardware["one"].fault("*/reset", "fail"):
            rig.release(binding)
            path = f"/v2/vans/{binding['vans'][0]['uuid']}/mark_clean"
            rig.api.expect(202, "POST", path, {"reason": "power-cycled"})
            rig.settle()

        assert rig.van(binding)["state"] == "Released"
        assert rig.api.get("/v2/fleet")["hosts"][0]["problems"] == []
