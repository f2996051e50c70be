"""Messages that are lost, late or repeated; silent hosts; a database restored from a backup."""

import shutil
from dataclasses import replace

import pytest

from accel.model.messages import Acknowledge, Apply, Heartbeat, Report, Resync, Wake
from tests.support.api import function, vgpu
from tests.support.hardware import PAC

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")


def test_a_hosts_devices_show_within_seconds_though_its_first_messages_were_lost(rig, api):
    with rig.losing(Report, Heartbeat):
        rig.start_agent("two")
        rig.advance(30)
    assert api.all("devices", "hostname=two") == []

    rig.advance(3)

    assert len(api.all("devices", "hostname=two")) == 4


@pytest.mark.parametrize("kind", [Wake, Apply, Report])
def test_a_bind_and_a_release_outlast_lost_messages(rig, api, hardware, kind):
    """Known fault: the conductor dies in a bind. Any conductor finishes it."""
    with rig.losing(kind, Resync, Acknowledge):
        binding = rig.bind(SMALL, expect="BindStarted")
    rig.advance(3)
    assert api.binding(binding)["state"] == "Bound"

    with rig.losing(kind):
        rig.release(binding)
    rig.advance(3)
    assert (api.all("vans"), hardware.mdevs()) == ([], {})


def test_orders_are_sent_again_with_back_off_and_stop_when_done(rig):
    with rig.losing(Apply):
        rig.bind(SMALL, expect="BindStarted")
        rig.advance(50)
    rig.advance(100)
    assert sum(isinstance(message, Apply) for message in rig.sent) == 8


def test_replaying_every_message_backwards_harms_no_new_owner(rig, api, hardware):
    """Known fault: an old release is replayed after a new bind. The new owner is untouched."""
    rig.release(rig.bind(SMALL))
    rig.release(rig.bind(function("gzip"), on=PAC))
    rig.bind(LARGE)
    rig.bind(function("crypto"), on=PAC)
    before = api.all("vans"), api.all("deployables"), hardware.mdevs(), hardware.fpga()

    for message in reversed(rig.sent[:]):
        rig.to_agent("one" if isinstance(message, Apply | Resync) else None, message)
        rig.settle()

    assert (api.all("vans"), api.all("deployables"), hardware.mdevs(), hardware.fpga()) == before


def test_an_agent_whose_clock_went_back_is_heard_again(rig, api, hardware):
    last = next(message for message in reversed(rig.sent) if isinstance(message, Report))
    rig.conductor.receive(replace(last, serial=2**62, addresses=(), devices=()))
    assert all(device["missing"] for device in api.all("devices"))

    rig.advance(10)

    assert not any(device["missing"] for device in api.all("devices"))


def test_a_silent_host_takes_no_binds_and_is_cleaned_when_it_returns(rig, api, hardware):
    """Known fault: a delete while the agent is down. The host takes no binds, and is cleaned on its
    return.
    """
    binding = rig.bind(SMALL)
    rig.stop_agent()
    rig.advance(60, step=10)

    assert [host["name"] for host in api.all("hosts", "alive=false")] == ["one"]
    assert "host one is silent" in api.try_bind(SMALL).fault
    rig.release(binding)
    assert rig.van(binding)["state"] == "Releasing"

    rig.start_agent()
    rig.advance(3)
    assert (api.get("/v2/hosts/one")["alive"], api.all("vans"), hardware.mdevs()) == (True, [], {})


def test_a_bind_that_its_host_never_answers_fails_and_holds_nothing(rig, api, hardware):
    """Known fault: the agent stays down during a bind. The bind fails after `bind_timeout`, and
    holds nothing.
    """
    rig.stop_agent()
    binding = rig.bind(SMALL, expect="BindStarted")

    rig.advance(240, step=20)
    assert "not ready within 240 s; host one is silent" in api.binding(binding)["fault"]

    rig.start_agent()
    rig.advance(3)
    assert (api.all("vans"), hardware.mdevs()) == ([], {})


def test_a_restored_database_never_takes_a_region_from_its_new_owner(rig, api, hardware):
    old = rig.bind(function("gzip"), on=PAC)
    backup = rig.dump()
    rig.release(old)
    rig.bind(function("crypto"), on=PAC)
    card = hardware.fpga()

    rig.restore(backup)
    rig.advance(10)

    assert "released after the backup" in api.binding(old)["fault"]
    assert (api.binding(old)["state"], hardware.fpga()) == ("BindFailed", card)


@pytest.mark.parametrize("damage", ["removed", "garbled"])
def test_units_are_adopted_untouched_when_the_journal_is_lost(rig, api, hardware, damage):
    bindings = [rig.bind(SMALL), rig.bind(function("gzip"), on=PAC)]
    before = hardware.mdevs(), hardware.fpga()
    rig.stop_agent()
    journal = rig.directory / "agents/one/journal"
    for file in journal.iterdir():
        file.write_text('{"version": 1, "addr')
    if damage == "removed":
        shutil.rmtree(journal)

    rig.start_agent()

    assert (hardware.mdevs(), hardware.fpga()) == before
    assert [api.binding(each) for each in bindings] == bindings
    assert [each["foreign"] for each in api.all("deployables")] == [[]] * 4
    for binding in bindings:
        rig.release(binding)
    assert (hardware.mdevs(), hardware.fpga().vfs[0].driver) == ({}, "dfl-pci")
