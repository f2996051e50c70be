"""Two machines with one host name, and the reboots that must not be taken for that."""

from contextlib import ExitStack, closing

import pytest

from accel.conductor.inbox import Inbox
from accel.model.messages import Apply, Heartbeat, Report
from tests.support.api import vgpu
from tests.support.clones import Namesakes
from tests.support.commands import invoke
from tests.support.guests import Served
from tests.support.hardware import GPU
from tests.support.metrics import scrape

SMALL = vgpu("simgpu-small")
TAKEOVER = 17
"""Seconds within which a machine that crashed and rebooted is the host again."""


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=()) as rig:
        yield rig


@pytest.fixture
def machines(rig):
    with closing(Namesakes(rig)) as machines:
        yield machines


@pytest.fixture
def first(rig, machines):
    first = machines.boot()
    rig.advance(2)
    return first


@pytest.fixture
def clone(rig, machines, first):
    clone = machines.boot(copy_of=first)
    rig.advance(2)
    return clone


def host_is(api):
    return api.get("/v2/hosts/one")["boot_id"]


def problems(api):
    (host,) = api.get("/v2/fleet")["hosts"]
    return [each["kind"] for each in host["problems"]]


def events(api):
    return [each["event"] for each in api.all("history") if each["event"].startswith("host.")]


def makers(rig, *machines):
    """Bind a unit, and return those of the machines that have made it."""
    van = rig.bind(SMALL)["vans"][0]["uuid"]
    return [each for each in machines if van in each.hardware.mdevs()]


def choose(api, boot_id, status=204):
    return api.expect(status, "POST", "/v2/hosts/one/choose", {"boot_id": boot_id})


@pytest.mark.short
@pytest.mark.parametrize("copied", [False, True])
def test_a_clone_gets_no_orders_from_its_first_moment(rig, api, machines, first, copied):
    """Known fault: two machines use one host name. Only the first obeys orders; the
    other is shown.
    """
    clone = machines.boot(copy_of=first if copied else None)

    assert makers(rig, first, clone) == [first]
    rig.advance(100, step=2)
    assert makers(rig, first, clone) == [first]
    assert (host_is(api), events(api)) == (first.boot_id, ["host.found", "host.cloned"])


def test_what_a_clone_reports_changes_nothing(rig, api, machines, first):
    binding = rig.bind(SMALL)
    before = api.binding(binding), api.all("devices"), api.all("deployables")
    clone = machines.boot(copy_of=first)

    with clone.hardware.machine() as machine:
        machine.gpus[0].present = False
    rig.advance(70, step=2)

    assert any(each.missing for sent in clone.sent for each in getattr(sent, "devices", ()))
    assert (api.binding(binding), api.all("devices"), api.all("deployables")) == before


def test_a_clone_ignores_the_release_of_a_forgotten_cards_units(rig, api, machines, first):
    binding = rig.bind(SMALL)
    clone = machines.boot(copy_of=first)
    with first.hardware.machine() as machine:
        machine.gpus[0].present = False
    rig.advance(70, step=2)
    (device,) = (each for each in api.all("devices") if each["missing"])
    with rig.losing(Apply):
        api.expect(204, "DELETE", f"/v2/bindings/{binding['uuid']}")
        rig.settle()
    api.expect(204, "DELETE", f"/v2/devices/{device['uuid']}")

    rig.advance(70, step=2)

    assert list(clone.hardware.mdevs()) == [binding["vans"][0]["uuid"]]


def test_a_clone_is_shown_until_it_stops(rig, api, first, clone):
    assert problems(api) == ["cloned"]
    assert [each["boot_id"] for each in api.get("/v2/hosts/one")["clones"]] == [clone.boot_id]
    assert scrape(api)["accel_host_clones"] == {"one": 1}

    clone.crash()
    rig.advance(70, step=2)

    assert (problems(api), api.get("/v2/hosts/one")["clones"]) == ([], [])
    assert "accel_host_clones" not in scrape(api)


def test_the_commands_show_a_clone_and_choose_it(rig, api, first, clone):
    with ExitStack() as stack:
        env = {"ACCEL_URL": Served(rig, stack).url, "ACCEL_TOKEN": "any"}
        assert f"accel host choose one {clone.boot_id}" in " ".join(
            invoke("fleet --problems", env=env).split()
        )
        assert "alive, cloned" in invoke("host list", env=env)
        shown = invoke("host show one", env=env)
        assert first.boot_id in shown
        assert clone.boot_id in shown

        invoke(f"host choose one {clone.boot_id}", env=env)

    assert host_is(api) == clone.boot_id


@pytest.mark.short
def test_the_chosen_machine_gets_the_hosts_units_and_the_other_keeps_its(rig, api, first, clone):
    earlier = rig.bind(SMALL)["vans"][0]["uuid"]

    choose(api, clone.boot_id)
    rig.advance(5)

    assert list(clone.hardware.mdevs()) == list(first.hardware.mdevs()) == [earlier]
    assert makers(rig, first, clone) == [clone]
    assert [each["boot_id"] for each in api.get("/v2/hosts/one")["clones"]] == [first.boot_id]

    choose(api, first.boot_id)
    rig.advance(12)
    assert first.hardware.mdevs() == clone.hardware.mdevs()
    assert makers(rig, first, clone) == [first]


def test_a_choice_of_no_running_machine_is_refused_with_the_choices(api, first, clone):
    fault = choose(api, "mistyped", 409).fault

    assert f"choose one of {first.boot_id}, {clone.boot_id}" in fault
    assert host_is(api) == first.boot_id


def test_a_clean_reboot_is_the_host_at_once(rig, api, first):
    first.shut_down()
    first.start()

    assert makers(rig, first) == [first]
    assert (problems(api), events(api)) == ([], ["host.found", "host.rebooted"])


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("reinstalled", [False, True])
def test_a_quick_reboot_is_the_host_despite_late_messages(rig, api, machines, legacy, reinstalled):
    """Known fault: messages from before a quick reboot arrive after it. It is the same host."""
    old = new = machines.boot(legacy=legacy)
    rig.advance(12)
    late = old.sent[:]
    old.crash()
    if reinstalled:
        new = machines.boot(legacy=legacy)
    else:
        new.start()
    binding = api.try_bind(SMALL).json

    for seconds in (2, 3, 2 * TAKEOVER, 1, 20):
        rig.advance(seconds)
        assert problems(api) == []
        for message in late:
            rig.to_conductor(message)
    rig.advance(30)

    assert (api.binding(binding)["state"], host_is(api)) == ("Bound", new.boot_id)
    assert makers(rig, new) == [new]
    assert (problems(api), events(api)) == ([], ["host.found", "host.rebooted"])


def test_a_bind_during_a_crash_is_done_within_seconds(rig, api, first):
    first.crash()
    binding = api.try_bind(SMALL).json
    first.start()

    rig.advance(TAKEOVER)

    assert api.binding(binding)["state"] == "Bound"


@pytest.mark.parametrize("how", ["crash", "shut_down"])
def test_a_clone_does_not_step_in_while_the_host_reboots(rig, api, first, clone, how):
    getattr(first, how)()
    rig.advance(120, step=3)
    assert sorted(problems(api)) == ["cloned", "silent"]

    first.start()
    rig.advance(TAKEOVER)

    assert makers(rig, first, clone) == [first]
    assert problems(api) == ["cloned"]


def test_a_clone_is_still_a_clone_after_a_power_cut_in_which_it_boots_first(rig, api, first, clone):
    for machine in (first, clone):
        machine.crash()
    rig.advance(600, step=100)

    for machine in (clone, first):
        machine.start()
        rig.advance(40, step=2)

    assert makers(rig, first, clone) == [first]
    assert [each["boot_id"] for each in api.get("/v2/hosts/one")["clones"]] == [clone.boot_id]


def test_a_clone_that_is_heard_first_after_an_outage_is_not_the_host(rig, api, machines, first):
    with rig.losing(Heartbeat, Report):
        clone = machines.boot(copy_of=first)
        rig.advance(300, step=10)
    first.connected = False
    for message in clone.sent:  # What it had waiting comes all at once.
        rig.to_conductor(message)
    rig.advance(6)
    first.connected = True
    rig.advance(6)

    assert makers(rig, first, clone) == [first]
    assert problems(api) == ["cloned"]


def test_an_admins_choice_outlasts_reboots_of_both_machines(rig, api, first, clone):
    choose(api, clone.boot_id)
    clone.crash()
    first.shut_down()
    first.start()
    rig.advance(40, step=2)
    clone.start()
    rig.advance(TAKEOVER)

    assert makers(rig, first, clone) == [clone]


@pytest.mark.parametrize("legacy", ["host", "clone"])
def test_an_older_agent_on_either_machine_leaves_the_orders_to_the_host(rig, api, machines, legacy):
    first = machines.boot(legacy=legacy == "host")
    clone = machines.boot(copy_of=first, legacy=legacy == "clone")
    rig.advance(90)

    assert makers(rig, first, clone) == [first]
    assert (host_is(api), problems(api)) == (first.boot_id, ["cloned"])


def test_two_older_agents_get_no_orders_and_the_host_no_binds_until_one_stops(rig, api, machines):
    first = machines.boot(legacy=True)
    clone = machines.boot(copy_of=first, legacy=True)
    binding = rig.bind(SMALL, expect="BindStarted")
    rig.advance(30)

    assert first.hardware.mdevs() == clone.hardware.mdevs() == {}
    assert problems(api) == ["cloned", "drained"]
    assert "stop the clone's agent" in api.try_bind(SMALL).fault

    clone.stop()
    rig.advance(40)
    assert (api.binding(binding)["state"], problems(api)) == ("Bound", [])
    assert (len(first.hardware.mdevs()), clone.hardware.mdevs()) == (1, {})


@pytest.mark.short
def test_heartbeats_that_are_taken_together_are_told_apart(rig, api, machines, first):
    direct = rig.conductor

    with closing(Inbox(direct, threads=2)) as inbox:
        rig.conductor = type("Queued", (), {"receive": inbox.put, "tick": direct.tick})
        clone = machines.boot(copy_of=first)
        for _ in range(6):
            rig.advance(3, step=3)
            inbox.wait_until_idle()
    rig.conductor = direct

    assert makers(rig, first, clone) == [first]
    assert (problems(api), api.deployable(GPU)["unavailable"]) == (["cloned"], None)
