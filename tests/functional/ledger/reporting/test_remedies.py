"""The commands that the map gives with each problem are run, and end it where a command can."""

import json
import shlex
from contextlib import ExitStack

import pytest

from accel.db import tables
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvme import Drive
from accel.sim.machine import Machine
from tests.support import sample_fleet, shared_fleet
from tests.support.api import new_uuid
from tests.support.commands import invoke
from tests.support.guests import Served
from tests.support.hardware import GPU
from tests.support.remedies import lines, parse, run
from tests.support.sample_fleet import FIRST, SECOND, SMALL, as_role

ASK = "Ask an admin"


def listed(api):
    return [each for host in api.get("/v2/fleet")["hosts"] for each in host["problems"]]


def problems(api):
    return {each["kind"]: each for each in listed(api)}


def moves(api):
    return {
        host["name"]: [
            (unit["move"]["role"], unit["move"]["hostname"])
            for card in host["cards"]
            for part in card["deployables"]
            for unit in part["units"]
            if "move" in unit
        ]
        for host in api.get("/v2/fleet")["hosts"]
    }


@pytest.fixture
def serve(open_rig):
    with ExitStack() as stack:
        yield lambda *config, **hosts: Served(
            stack.enter_context(open_rig(*config, **hosts)), stack
        )


def test_the_problems_of_hosts_cards_and_units_end_one_by_one(serve):
    served = serve(sample_fleet.CONFIG, hosts=())
    rig, api = served.rig, served.api
    sample_fleet.build(rig)
    found = problems(api)
    assert all(each["remedy"] and each["commands"] for each in found.values())
    assert not any(ASK in each["remedy"] for each in found.values())
    for line in (line for each in found.values() for line in lines(each)):
        assert parse(line) if line.startswith("accel ") else line.startswith("systemctl ")

    for kind, looks in {"silent": "van list", "foreign": "show", "failed": "history"}.items():
        assert run(served, found[kind], looks)
    assert "is drained" in run(served, found["drained"], "host drain")
    assert problems(api)["drained"]["detail"] == found["drained"]["detail"]
    run(served, found["failed"], "release")
    assert not any("release" in line for line in lines(problems(api)["failed"]))
    with rig.hardware["gpu-02"].machine() as cards:
        cards.opened.clear()
    with rig.hardware["fpga-01"].machine() as cards:
        cards.faults.clear()
    for binding in served.client.bindings():
        if binding.hostname == "gpu-03":
            served.client.release(binding.uuid)
    for kind, ends in {
        "withheld": "van clean",
        "drained": "resume",
        "disabled": "enable",
        "quarantined": "van clean",
        "lost": "release",
        "missing": "forget",
        "silent": "forget",
    }.items():
        assert kind in problems(api)
        run(served, found[kind], ends)
        assert kind not in problems(api)
    assert problems(api).keys() == {"foreign", "failed"}


def test_a_manager_is_given_only_commands_that_it_may_run(serve):
    served = serve(sample_fleet.CONFIG, hosts=())
    sample_fleet.build(served.rig)
    found = listed(as_role(served.api, "manager"))

    def as_manager(request):
        request.headers.update({"X-Roles": "manager", "X-Project-Id": "vision"})
        return request.get_response(served.api.target)

    served.intercept = as_manager
    offered = {line for each in found for line in lines(each)}
    assert {" ".join(line.split()[1:3]) for line in offered} == {"van list", "device show"}
    for line in offered:
        invoke(shlex.split(line)[1:], env={"ACCEL_URL": served.url})
    assert {each["kind"] for each in found if ASK not in each["remedy"]} == {"foreign"}
    assert "new firmware" not in json.dumps(found)


def test_a_role_that_may_clean_is_not_told_the_unit_of_another_project(serve, tmp_path):
    (tmp_path / "rules.yaml").write_text('"accel:van:clean": "@"\n')
    rig = serve(f"[oslo_policy]\npolicy_file = {tmp_path}/rules.yaml\n").rig
    binding = rig.bind(SMALL, project_id="payments")
    van = binding["vans"][0]["uuid"]
    with rig.hardware["one"].held(van):
        rig.release(binding)
        own, other = (problems(as_role(rig.api, "manager", p)) for p in ("payments", "vision"))

    assert lines(own["withheld"]) == [f"accel van clean {van}"]
    assert van not in json.dumps(other["withheld"])


@pytest.mark.parametrize("name", ["a b; $(c) 'd'", "--help"])
def test_an_odd_host_name_stays_one_argument(rig, api, name):
    sample_fleet.rename_silent(rig, name)
    _, listing, forget = lines(problems(api)["silent"])
    assert name in parse(listing).values()
    assert parse(forget) == {"name": name}


def test_a_disabled_card_shows_its_reason_to_admins(rig, api):
    card = api.deployable(GPU)["device_uuid"]
    api.expect(204, "POST", f"/v2/devices/{card}/disable", {"reason": "fan noise"})
    assert problems(api)["disabled"]["detail"] == "fan noise"
    assert "fan noise" not in json.dumps(as_role(api, "manager").get("/v2/fleet"))


def test_an_overdue_lease_is_extended_and_a_held_card_is_freed(serve):
    served = serve(hosts=())
    made = shared_fleet.build(served.rig)
    ours, theirs = (each for each in listed(served.api) if each["kind"] == "overdue")
    assert parse(lines(theirs)[1])["vans"] == (made.their_overdue["vans"][0]["uuid"],)

    run(served, ours, "extend")
    assert [each for each in listed(served.api) if each["kind"] == "overdue"] == [theirs]
    hold = problems(served.api)["held_back"]
    assert "Queued" in run(served, hold, "show")
    run(served, hold, "release")
    assert hold not in listed(served.api)


def test_an_overdue_lease_ends_once_only_its_own_units_are_detached(site):
    instance = site.define("vm")
    kept = site.client.bind(instance.uuid, "one", hostname="one")
    site.client.bind(instance.uuid, "two", hostname="one", duration=1)
    instance.attach("vm")
    site.rig.advance(3)
    site.rig.run("leases")

    run(site, problems(site.api)["overdue"], "detach")

    site.rig.advance(30, step=10)
    site.rig.run("leases")
    site.rig.settle()
    # This driver cannot tell whether a unit is open, so the lease does not end by itself.
    run(site, problems(site.api)["overdue"], "release")
    assert problems(site.api) == {}
    assert list(site.plugged("vm").values()) == [kept.vans[0].uuid]


def test_an_unowned_unit_is_adopted(serve):
    served = serve()
    rig, profile = served.rig, served.api.profile(SMALL)
    backup = rig.dump()
    instance = rig.bind(device_profile_name=profile)["instance_uuid"]
    rig.restore(backup)
    rig.advance(10)

    problem = problems(rig.api)["unowned"]
    run(served, problem, "adopt", INSTANCE=instance, PROFILE=profile, PROJECT="vision")

    assert problems(rig.api) == {}


def test_an_instance_of_two_projects_gives_up_the_units_of_one(serve):
    served, instance = serve(), new_uuid()
    kept, wrong = (served.rig.bind(SMALL, instance_uuid=instance, project_id="red") for _ in "ab")
    with served.rig.ledger.database.engine.begin() as connection:
        van = tables.vans.update().where(tables.vans.c.uuid == wrong["vans"][0]["uuid"])
        connection.execute(van.values(project_id="blue"))
    problem = problems(served.api)["shared"]
    purposes = {each["command"]: each["purpose"] for each in problem["commands"]}
    assert purposes[f"accel release {wrong['uuid']}"].endswith("not an instance of project blue")

    run(served, problem, wrong["uuid"])

    assert problems(served.api) == {}
    assert served.api.binding(kept)["state"] == "Bound"


def test_a_closed_card_gets_the_command_for_its_own_cause(serve):
    drivers = "enabled_drivers = nvme_driver, nvidia_gpu_driver\n"
    served = serve(drivers + '[nvme]\ndevice_spec = {"vendor_id": "1b36"}\n', hosts=())
    gpu = NvidiaGpu(address=SECOND, model="a100", xids=[79])
    cards = Machine(drives=[Drive(address=FIRST)], nvidia=[gpu], vfio_loaded=True)
    served.rig.start_agent(machine=cards)
    found = {each["address"]: each for each in listed(served.api)}

    assert lines(found[SECOND]) == [f"accel reset-gpu {SECOND}", f"accel device show one {SECOND}"]
    run(served, found[FIRST], "device clean")
    assert [each["address"] for each in listed(served.api)] == [SECOND]


@pytest.mark.parametrize(("ends", "host"), [("--confirm", "two"), ("--revert", "one")])
def test_a_move_is_on_the_map_and_becomes_a_problem_after_an_hour(serve, ends, host):
    served = serve(hosts=("one", "two"))
    rig, api = served.rig, served.api
    old = rig.bind(SMALL, hostname="one", project_id="vision")
    instance = old["instance_uuid"]
    rig.bind(SMALL, hostname="two", instance_uuid=instance, replaces=old["uuid"])

    assert moves(api) == {"one": [("source", "two")], "two": [("destination", "one")]}
    assert problems(api) == {}
    assert "moving to two" in invoke("fleet one", env={"ACCEL_URL": served.url})
    rig.advance(3660, step=1830)
    (problem,) = listed(api)
    assert (problem["kind"], problem["instance_uuid"]) == ("stale_move", instance)
    assert lines(problems(as_role(api, "manager"))["stale_move"]) == []
    assert instance not in json.dumps(as_role(api, "manager", "payments").get("/v2/fleet"))

    run(served, problem, ends)

    assert (problems(api), moves(api)) == ({}, {"one": [], "two": []})
    assert [each.hostname for each in served.client.bindings(instance)] == [host]


def test_a_failed_move_is_a_problem_at_once_and_can_only_be_reverted(serve):
    served = serve(hosts=("one", "two"))
    old = served.rig.bind(SMALL, hostname="one")
    replacing = {"instance_uuid": old["instance_uuid"], "replaces": old["uuid"]}
    with served.rig.hardware["two"].fault("*/create", "fail"):
        served.rig.bind(SMALL, hostname="two", expect="BindFailed", **replacing)

    run(served, problems(served.api)["stale_move"], "accel move")

    assert problems(served.api).keys() == {"failed"}
    assert served.api.binding(old)["state"] == "Bound"
