"""Reboots, crashes, cleaning and quarantine, judged by the simulated hardware."""

import errno
import itertools
import threading

import pytest

from accel.agent.journal import Journal
from accel.drivers.intel_fpga.card import DflCard
from accel.model.messages import Heartbeat, Report
from accel.sim import bitstreams
from accel.sim.host import SimulatedHost
from tests.support.api import eventually, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")


def test_a_reboot_is_made_good_without_the_conductor_or_the_bitstream_directory(rig, api, hardware):
    """Known fault: after a reboot the journal still says "ready". The new boot id has the units
    made afresh.
    """
    (rig.bitstreams / "own.gbs").write_bytes(bitstreams.build("own", 4))
    rig.bind(vgpu("simgpu-small", 2), function("own", 2))
    vans, mdevs = api.all("vans"), hardware.mdevs()
    rig.stop_agent()
    (rig.bitstreams / "own.gbs").unlink()
    with hardware.machine() as machine:
        machine.reboot()

    with rig.losing(Report, Heartbeat):
        rig.start_agent()

    fpga = hardware.fpga(OFS)
    assert (hardware.mdevs(), fpga.function, fpga.loads) == (
        mdevs,
        bitstreams.function_id("own"),
        2,
    )
    assert [vf.driver == "vfio-pci" for vf in fpga.vfs] == [True, True, False, False]
    rig.advance(3)
    assert api.all("vans") == vans


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    ("group", "address", "fails"),
    [
        (SMALL, GPU, False),
        (function("gzip"), PAC, False),
        (function("gzip"), PAC, True),
        (function("gzip"), OFS, False),
    ],
    ids=["mdev", "region", "failing-region", "function"],
)
def test_a_crash_after_any_step_ends_bound_or_clean(
    rig, api, hardware, monkeypatch, group, address, fails
):
    """Known fault: the agent dies at any step. After its restart the unit is bound or clean."""
    countdown = 0

    def crashing(real):
        def step(*arguments):
            nonlocal countdown
            try:
                return real(*arguments)
            finally:
                countdown -= 1
                if countdown == 0:
                    raise Crash

        return step

    def survive():
        try:
            rig.settle()
        except Crash:
            rig.stop_agent()
            rig.start_agent()
            rig.advance(4, step=2)

    monkeypatch.setattr(SimulatedHost, "_run_operation", crashing(SimulatedHost._run_operation))
    monkeypatch.setattr(Journal, "save", crashing(Journal.save))
    wish = {
        "device_profile_name": api.profile(group),
        "deployable_uuid": api.deployable(address)["uuid"],
    }
    for steps in itertools.count(1):
        with hardware.machine() as machine:
            machine.reboot()
            machine.fpgas[0].fail_next = "reconfig CRC error" if fails else None
        countdown = steps
        started = api.try_bind(**wish).json
        survive()
        binding = api.binding(started)
        assert binding["state"] == "Bound" or (fails and binding["state"] == "BindFailed")
        for van in binding["vans"]:
            if address == GPU:
                assert list(hardware.mdevs()) == [van["uuid"]]
            else:
                card = hardware.fpga(address)
                assert (card.function, card.vfs[0].driver) == (
                    bitstreams.function_id("gzip"),
                    "vfio-pci",
                )

        api.release(binding)
        survive()
        assert (api.all("vans"), hardware.mdevs(), api.deployable(address)["unavailable"]) == (
            [],
            {},
            None,
        )
        for card in map(hardware.fpga, (PAC, OFS)):
            assert (card.driver, card.stuck) == ("dfl-pci", False)
            assert "vfio-pci" not in [vf.driver for vf in card.vfs]
        if countdown > 0:
            break
        if fails and steps % 3 == 0:  # Or the card would be withheld for failing so often.
            countdown = -1
            with hardware.machine() as machine:
                machine.fpgas[0].fail_next = None
            rig.release(rig.bind(function("crypto"), on=PAC))
    assert steps > 5


@pytest.mark.parametrize(
    ("pattern", "group", "says"),
    [
        ("*/create", SMALL, "made nothing"),
        ("/dev/dfl-fme.*", function("gzip"), "shows function 00000000"),
        ("*/sriov_numvfs", function("gzip"), "made none"),
        ("*/drivers_probe", function("gzip"), "did not take"),
    ],
)
def test_a_write_that_silently_does_nothing_does_not_bind(rig, api, hardware, pattern, group, says):
    """Known fault: a write or a programming succeeds and does nothing. The read-back fails the
    bind.
    """
    with hardware.fault(pattern, "ignore"):
        assert says in rig.bind(group, expect="BindFailed")["fault"]
    rig.advance(4)
    assert api.all("vans") == []
    rig.bind(group)


def test_a_new_owner_takes_a_released_place_at_once_and_gets_it_clean(rig, api, hardware):
    api.release(rig.bind(function("gzip"), on=PAC))

    rig.bind(function("gzip"), on=PAC)

    card = hardware.fpga()
    assert (card.vfs[0].resets, card.port_resets, card.loads) == (1, 1, 1)


def test_a_clean_place_is_preferred(rig, api):
    api.release(rig.bind(function("gzip"), on=OFS))
    assert rig.bind(function("gzip"), on=OFS)["vans"][0]["position"] == "vf1"


def test_a_failed_cleaning_quarantines_the_place_and_the_claim_takes_another(rig, api, hardware):
    """Known fault: a removal stays busy, or fails. The place is out of use until it is clean."""
    first, second, _, _ = (rig.bind(function("gzip"), on=OFS) for _ in range(4))

    with hardware.fault("*07:00.1/reset", "fail"):
        api.release(first)
        api.release(second)
        assert rig.bind(function("gzip"), on=OFS)["vans"][0]["position"] == "vf1"
        rig.stop_agent()
        rig.start_agent()
        rig.advance(20)
        assert (rig.van(first)["state"], api.free(OFS)["function"]) == ("Quarantined", 0)
        assert "Input/output error" in rig.van(first)["fault"]

    rig.advance(20)
    assert (rig.van(first)["state"], api.free(OFS)["function"]) == ("Released", 1)


def test_a_claim_on_a_place_whose_cleaning_fails_fails_if_there_is_no_other(rig, api, hardware):
    with hardware.fault("*/remove", "ignore"):
        api.release(rig.bind(SMALL))
        assert "1 x SIM-4Q (quarantined)" in rig.bind(LARGE, expect="BindFailed")["fault"]


def test_a_released_mdev_that_reappears_is_removed_again(rig, api, hardware):
    bindings = [rig.bind(SMALL) for _ in range(2)]
    for binding in bindings:
        rig.release(binding)
    for binding in bindings:  # The agent still remembers the second; only the ledger, the first.
        hardware.create_mdev(hardware.small, binding["vans"][0]["uuid"])

    rig.advance(60, step=30)

    assert (hardware.mdevs(), api.all("vans"), api.deployable(GPU)["foreign"]) == ({}, [], [])


def test_a_foreign_mdev_made_since_the_last_report_is_seen_in_time(rig, hardware):
    foreign = new_uuid()
    hardware.create_mdev(hardware.small, foreign)

    assert "held by other software" in rig.bind(LARGE, expect="BindFailed")["fault"]
    assert hardware.mdevs() == {foreign: hardware.small}


def test_a_region_that_others_use_is_not_programmed(rig, api, hardware):
    with hardware.held("/dev/dfl-port.0"):
        assert (
            "open in a process" in rig.bind(function("gzip"), on=PAC, expect="BindFailed")["fault"]
        )

    rig.advance(4)
    assert (api.all("vans"), hardware.fpga().port_resets) == ([], 0)

    hardware.host.run("modprobe", ["vfio-pci"])
    hardware.host.write(f"/sys/bus/pci/devices/{OFS}/sriov_numvfs", "4")
    with hardware.machine() as machine:
        machine.fpgas[1].vfs[3].driver = "vfio-pci"
    assert "other software" in rig.bind(function("gzip"), on=OFS, expect="BindFailed")["fault"]
    assert (hardware.fpga(PAC).loads, hardware.fpga(OFS).loads) == (0, 0)
    assert hardware.fpga(OFS).vfs[3].driver == "vfio-pci"


def test_a_device_that_vanishes_is_missing_and_returns_as_it_was(rig, api, hardware):
    """Known fault: a card vanishes while bound. It takes no binds, new cards are seen, and its
    units return with it.
    """
    kept, dropped = rig.bind(SMALL), rig.bind(SMALL)
    path = f"/v2/devices/{api.deployable(GPU)['device_uuid']}"
    with hardware.machine() as machine:
        machine.gpus[0].present, machine.gpus[0].mdevs = False, {}

    rig.advance(60, step=30)
    rig.release(dropped)
    assert (api.get(path)["missing"], rig.van(kept)["state"]) == (True, "Lost")
    assert "not a parent" in api.binding(kept)["fault"]
    assert "unusable" in api.try_bind(SMALL).fault

    with hardware.machine() as machine:
        machine.gpus[0].present = True
    rig.advance(10)
    assert (api.get(path)["missing"], api.binding(kept)["fault"]) == (False, None)
    assert (
        [van["uuid"] for van in api.all("vans")]
        == list(hardware.mdevs())
        == [rig.van(kept)["uuid"]]
    )


def test_an_unreadable_device_is_skipped_with_its_reason_and_the_rest_work(rig, api, hardware):
    """Known fault: one card hangs or fails on every read. The others bind."""
    rig.stop_agent()
    rig.start_agent("two")
    rig.stop_agent("two")
    for file in (rig.directory / "agents/two/journal").iterdir():
        file.unlink()

    with rig.hardware["two"].fault(f"*/{GPU}/*", "fail"):
        rig.start_agent("two")
        (skipped,) = api.get("/v2/hosts/two")["skipped"]
        assert (skipped["driver"], skipped["address"]) == ("mdev_driver", GPU)
        assert "Input/output error" in skipped["reason"]
        rig.bind(function("gzip"), hostname="two")

    rig.advance(60, step=30)
    rig.bind(SMALL, hostname="two")


def test_a_hung_call_stalls_only_its_device_until_it_really_returns(rig, api, hardware):
    """Known fault: a driver call hangs. The error is shown, other devices work, and this one
    returns with the call.
    """
    with hardware.fault("*/create", "hang"):
        started = api.try_bind(SMALL).json
        rig.deliver()
        stuck = threading.Thread(target=rig.jobs.popleft())
        stuck.start()
        eventually(
            lambda: "preparing" in (rig.directory / f"agents/one/journal/{GPU}.json").read_text()
        )
        rig.bind(function("gzip"))
        rig.advance(240, step=10)

        assert "has not returned after 120 s" in api.binding(started)["fault"]
        assert "has not returned" in api.try_bind(SMALL).fault
        rig.bind(function("gzip"))
    stuck.join()
    rig.settle()

    assert (hardware.mdevs(), api.free(GPU)["simgpu-large"]) == ({}, 2)


def test_nothing_is_made_while_the_journal_cannot_be_written(rig, api, hardware, monkeypatch):
    def full(*_arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        started = rig.bind(SMALL, expect="BindStarted")
        assert "No space left" in api.deployable(GPU)["unavailable"]
        assert hardware.mdevs() == {}

    rig.advance(3)
    assert api.binding(started)["state"] == "Bound"


def test_a_card_whose_vfs_other_software_enabled_is_not_touched(rig, api, hardware):
    hardware.host.write(f"/sys/bus/pci/devices/{OFS}/sriov_numvfs", "2")
    before = hardware.fpga(OFS)

    assert "other software" in rig.bind(function("gzip"), on=OFS, expect="BindFailed")["fault"]
    assert (hardware.fpga(OFS), api.free(OFS)["function"]) == (before, 0)


@pytest.mark.parametrize("relies_on_it", [True, False])
def test_a_function_that_others_loaded_is_not_vouched_for_after_a_reboot(
    rig, hardware, relies_on_it
):
    loaded = bitstreams.function_id("gzip")
    with hardware.machine() as machine:
        machine.fpgas[0].function = loaded
    rig.advance(60, step=30)
    trait = f"trait:CUSTOM_FPGA_FUNCTION_ID_INTEL_{loaded.replace('-', '').upper()}"
    binding = rig.bind(
        {"resources:FPGA": "1", **({trait: "required"} if relies_on_it else {})}, on=PAC
    )

    rig.stop_agent()
    with hardware.machine() as machine:
        machine.reboot()
    rig.start_agent()

    van = rig.van(binding)
    shown = van["state"], van["details"]["function_id"]
    assert shown == (("Lost", loaded) if relies_on_it else ("Ready", hardware.fpga().function))


@pytest.mark.parametrize("trouble", ["read error", "driver disabled"])
def test_a_passing_doubt_does_not_disturb_a_running_guest(rig, hardware, trouble):
    binding = rig.bind(function("gzip"), on=OFS)
    before, config = hardware.fpga(OFS), rig.config.read_text()

    with hardware.held("0000:07:00.1"):
        if trouble == "read error":
            with hardware.fault("*/afu_id", "fail"):
                rig.advance(60, step=30)
        else:
            rig.stop_agent()
            rig.config.write_text(config.replace("intel_fpga_driver,", ""))
            rig.start_agent()
            rig.config.write_text(config)
        assert "cannot be verified" in rig.van(binding)["fault"]
        rig.stop_agent()
        rig.start_agent()

        assert (rig.van(binding)["state"], hardware.fpga(OFS)) == ("Ready", before)
        rig.bind(function("gzip"), on=OFS)


@pytest.mark.parametrize("card", [PAC, OFS])
def test_a_card_that_loses_its_function_during_the_bind_is_not_bound(
    rig, hardware, monkeypatch, card
):
    def enable_after_power_loss(self, enable_vfs=DflCard.enable_vfs):
        with hardware.machine() as machine:
            next(each for each in machine.fpgas if each.address == card).reboot()
        enable_vfs(self)

    monkeypatch.setattr(DflCard, "enable_vfs", enable_after_power_loss)

    binding = rig.bind(function("gzip"), on=card, expect="BindFailed")

    assert "no longer shows function" in binding["fault"]
