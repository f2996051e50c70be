"""What the work costs, in counts: statements, messages and downloads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from accel.bitstreams.directory import Directory
from accel.drivers.intel_fpga.driver import IntelFpgaDriver
from accel.model.messages import Heartbeat, Report, Resync
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support import fleet
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.quotas import set_quota

FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
LISTS = """device_profiles accelerator_requests bindings vans
           devices deployables attributes hosts history"""


def count_each(rig):
    api, counts, instance = rig.api, {}, new_uuid()
    profile, target = api.profile(FAKE), api.deployable("one_FakeDevice")
    small, impossible = api.profile(vgpu("simgpu-small")), api.profile(vgpu("simgpu-small", 5))

    def counted(name, step):
        with rig.statements() as seen:
            result = step()
        counts[name] = len(seen)
        return result

    made = counted(
        "create", lambda: api.expect(201, "POST", ARQS, {"device_profile_name": profile})
    )
    patch = {made.json["arqs"][0]["uuid"]: bind_patch(target, instance)}
    counted("patch", lambda: api.expect(202, "PATCH", ARQS, patch))
    counted("conductor, bind", rig.settle)
    counted("lookup", lambda: api.get(f"{ARQS}?instance={instance}&bind_state=resolved"))
    binding = counted("bind", lambda: api.try_bind(device_profile_name=small)).json
    rig.settle()
    assert counted("refusal", lambda: api.try_bind(device_profile_name=impossible)).status == 409
    for name in LISTS.split():
        assert counted(f"list {name}", lambda name=name: api.all(name))
    counted("delete", lambda: api.expect(204, "DELETE", f"{ARQS}?instance={instance}"))
    counted("release", lambda: api.release(binding))
    counted("conductor, release", rig.settle)
    counted("tick", rig.conductor.tick)
    return counts


def add_hosts(rig, count):
    """Copies of the first host, through the conductor."""
    reports = [m for m in rig.sent if isinstance(m, Report) and m.host == "one"]
    devices = {each.device.address: each for report in reports for each in report.devices}
    for host in (f"copy{number}" for number in range(count)):
        copies = []
        for each in devices.values():
            parts = (replace(d, name=host + d.name) for d in each.device.deployables)
            copies.append(
                replace(each, device=replace(each.device, deployables=tuple(parts)), deployables=())
            )
        rig.conductor.receive(replace(reports[-1], host=host, node=host, devices=tuple(copies)))


def test_statements_do_not_grow_with_the_rows_stored(rig, api):
    few = count_each(rig)

    add_hosts(rig, 40)
    for _ in range(8):
        api.arqs({"resources:FPGA": "250"})
    for _ in range(12):
        rig.bind(FAKE, hostname="one")
    many = count_each(rig)

    assert len(api.all("deployables")) == 164
    assert {name: (few[name], count) for name, count in many.items() if count != few[name]} == {}
    assert few["lookup"] == 1


def test_a_quota_costs_few_statements_even_when_nearly_used_up(rig, api):
    def added_by(limits):
        set_quota(api, limits)
        counts = count_each(rig)
        return [counts[step] - without[step] for step in ("patch", "bind", "release")]

    without = count_each(rig)

    assert added_by({"cards": 100}) == [1, 2, 0]
    assert added_by({"cards": 0.9}) == [1, 4, 0]


def test_an_unchanged_host_costs_one_message_and_one_statement(rig):
    rig.advance(5)
    rig.sent.clear()

    rig.advance(120, step=10)

    assert [type(message) for message in rig.sent] == [Heartbeat] * 12
    with rig.statements() as seen:
        rig.conductor.receive(rig.sent[-1])
    assert len(seen) == 1


def test_heartbeats_that_come_together_share_two_statements(rig):
    rig.start_agent("two")
    rig.advance(15)
    beats = list({m.host: m for m in rig.sent if isinstance(m, Heartbeat)}.values())
    rig.seconds += 100
    rig.sent.clear()

    with rig.statements() as seen:
        assert rig.conductor.receive_heartbeats(beats, ()) == []

    assert len(seen) == 2
    assert not any(isinstance(message, Resync) for message in rig.sent)
    for host in ("one", "two"):
        rig.bind(FAKE, hostname=host)


@pytest.mark.short
def test_of_many_heartbeats_only_those_that_differ_get_a_report_asked_for(rig):
    rig.sent.clear()
    beats = [Heartbeat("one", "changed"), Heartbeat("new", ""), Heartbeat("backlogged", "")]

    assert rig.conductor.receive_heartbeats(beats, ["backlogged"]) == []

    assert [host for host, _ in rig.messages] == ["one", "new"]
    assert [message.serial > 0 for message in rig.sent] == [True, False]


@pytest.mark.short
def test_a_cycle_under_nova_costs_few_statements(rig):
    counts = count_each(rig)

    cycle = ("create", "patch", "conductor, bind", "lookup", "delete")
    assert [counts[step] for step in cycle] == [2, 12, 11, 1, 11]


@pytest.mark.parametrize(
    ("driver", "machine", "group", "expected"),
    [
        (
            "nvidia_gpu",
            lambda: Machine(nvidia=[NvidiaGpu(address=f"0000:c{n}:00.0") for n in (1, 2)]),
            {"resources:PGPU": "1"},
            [15, 11, 14, 10],
        ),
        ("mdev", lambda: fleet.machine("simgpu"), vgpu("simgpu-small"), [15, 11, 14, 10]),
        ("intel_fpga", lambda: fleet.machine(1), function("gzip"), [14, 22, 11, 10]),
    ],
    ids=["whole GPU", "vGPU", "FPGA region"],
)
def test_a_cycle_on_a_card_costs_few_statements(open_rig, driver, machine, group, expected):
    """The PATCH, the order and its report, the delete, and the order and report for that."""
    with open_rig(f"[agent]\nenabled_drivers = {driver}_driver\n", hosts=()) as rig:
        rig.start_agent(machine=machine())
        api, instance, counts = rig.api, new_uuid(), []
        (arq,) = api.arqs(group)
        patch = {arq: bind_patch(api.all("deployables")[0], instance)}
        for step in (
            lambda: api.expect(202, "PATCH", ARQS, patch),
            rig.settle,
            lambda: api.expect(204, "DELETE", f"{ARQS}?instance={instance}"),
            rig.settle,
        ):
            with rig.statements() as seen:
                step()
            counts.append(len(seen))

    assert counts == expected


def test_an_agent_that_starts_sends_one_report(rig):
    (report,) = (message for message in rig.sent if isinstance(message, Report))

    assert report.routine
    assert len(report.devices) == len(rig.api.all("devices")) == 4


@pytest.fixture
def eight_regions(open_rig):
    """A bind of one function on each, of which the agent has heard, and done nothing."""
    with open_rig(hosts=()) as rig:
        rig.start_agent(machine=fleet.machine(*[1] * 8))
        for _ in range(8):
            assert rig.api.try_bind(function("gzip")).status == 202
        rig.deliver()
        yield rig


def test_eight_binds_of_one_bitstream_download_it_once(eight_regions, monkeypatch):
    reads, read = [], Directory.read
    monkeypatch.setattr(Directory, "read", lambda *given: reads.append(given) or read(*given))

    eight_regions.settle()

    assert [van["state"] for van in eight_regions.api.all("vans")] == ["Ready"] * 8
    assert len(reads) == 1


def test_eight_devices_of_a_host_are_programmed_at_the_same_time(eight_regions, monkeypatch):
    rig, all_there, load = eight_regions, threading.Barrier(8, timeout=120), IntelFpgaDriver.load

    def load_together(*given):
        all_there.wait()
        load(*given)

    monkeypatch.setattr(IntelFpgaDriver, "load", load_together)
    while rig.jobs:  # The first passes, the download, and the passes that program.
        jobs = [rig.jobs.popleft() for _ in range(len(rig.jobs))]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda job: job(), jobs))
    rig.settle()

    assert [van["state"] for van in rig.api.all("vans")] == ["Ready"] * 8
