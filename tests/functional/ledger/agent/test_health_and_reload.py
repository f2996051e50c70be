"""Health, drivers that meet on one device, and options that change while units are in use."""

import threading

from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine
from tests.support.api import eventually, function, vgpu
from tests.support.hardware import GPU, OFS

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")


def test_a_card_that_keeps_failing_is_withheld_across_restarts_until_it_heals(rig, api, hardware):
    """Known fault: a card fails for a while. It rests, across restarts too, and then
    serves again.
    """
    with hardware.fault("*/create", "fail"):
        for _ in range(5):
            rig.bind(SMALL, expect="BindFailed")
        assert "rests for 60 s" in api.try_bind(SMALL).fault
        rig.bind(function("gzip"))

        rig.advance(60, step=30)
        rig.bind(SMALL, expect="BindFailed")
        rig.stop_agent()
        rig.start_agent()
        assert "rests for 120 s" in api.try_bind(SMALL).fault

    rig.advance(120, step=30)
    rig.bind(SMALL)
    with hardware.fault("*/create", "fail"):
        rig.bind(SMALL, expect="BindFailed")
    rig.bind(SMALL)


def test_one_of_four_cards_hangs_on_every_read_and_three_still_bind(rig, api):
    """Known fault: one card hangs or fails on every read. The others bind."""
    cards = [Gpu(address=f"0000:0{number}:00.0") for number in range(1, 5)]
    rig.start_agent("two", Machine(cards))

    with rig.hardware["two"].fault("*/0000:01:00.0/*", "hang"):
        rig.seconds += 60
        rig.agents["two"].tick()
        rig.jobs.popleft()()
        passes = [threading.Thread(target=rig.jobs.popleft()) for _ in range(len(rig.jobs))]
        for each in passes:
            each.start()
        eventually(lambda: sum(each.is_alive() for each in passes) == 1)

        def withheld():
            rig.advance(30, step=30)
            return api.deployable("two_0000:01:00.0")["unavailable"]

        assert "inspecting it has not returned" in eventually(withheld)
        rig.bind(*[vgpu("simgpu-large", 2)] * 3, hostname="two")
    for each in passes:
        each.join()
    rig.advance(60, step=30)
    rig.bind(LARGE, hostname="two")


def test_a_removal_that_blocks_in_the_kernel_does_not_block_the_agent(
    rig, api, hardware, monkeypatch
):
    binding = rig.bind(SMALL)
    van = binding["vans"][0]["uuid"]

    with hardware.held(van):
        # The guest opens it just after the driver has looked.
        monkeypatch.setattr(SimulatedHost, "is_open", lambda *_: False)
        api.release(binding)
        rig.deliver()
        stuck = threading.Thread(target=rig.jobs.popleft())
        stuck.start()
        eventually(lambda: not hardware.host.exists(f"/sys/bus/mdev/devices/{van}"))
        rig.advance(120, step=30)

        assert f"releasing {van} has not returned" in api.try_bind(LARGE).fault
        rig.bind(function("gzip"))
    stuck.join()
    rig.settle()
    rig.bind(LARGE)


def test_units_in_use_keep_counting_after_a_restart_whether_or_not_their_guests_run(
    rig, api, hardware
):
    """Known fault: the agent restarts with units in use. Totals and bindings stay.

    Known fault: a stopped guest's unit is asked for. It is refused; the guest keeps its handle.
    """
    bindings = [rig.bind(LARGE) for _ in range(2)]

    with hardware.held(bindings[0]["vans"][0]["uuid"]):
        rig.stop_agent()
        rig.start_agent()

    offers = api.deployable(GPU)["offers"]
    assert [(offer["free"], offer["total"]) for offer in offers] == [(0, 4), (0, 2)]
    assert api.try_bind(LARGE).status == 409
    assert [api.binding(each) for each in bindings] == bindings


def reconfigure(rig, change):
    rig.config.write_text(change(rig.config.read_text()))
    rig.reload()
    rig.advance(1)


def test_new_options_apply_to_new_binds_and_disturb_no_unit_in_use(rig, api, hardware):
    gpu, fpga = rig.bind(SMALL), rig.bind(function("gzip"), on=OFS)
    before = hardware.mdevs(), hardware.fpga(OFS)

    reconfigure(rig, lambda text: text.replace("intel_fpga_driver,", "") + "[mdev]\ntypes = SIM-8Q")

    assert list(api.free(GPU)) == ["simgpu-large"]
    assert "no longer offers it" in api.try_bind(function("gzip")).fault
    assert [api.binding(each) for each in (gpu, fpga)] == [gpu, fpga]
    assert (hardware.mdevs(), hardware.fpga(OFS)) == before
    for binding in (gpu, fpga):
        rig.release(binding)
    assert (api.all("vans"), api.free(GPU)) == ([], {"simgpu-large": 2})


def test_a_bad_file_leaves_the_old_options_in_force(rig, caplog):
    reconfigure(rig, lambda text: text.replace("mdev_driver", "mdev_drivr"))

    assert "is mdev_driver meant?" in caplog.text
    rig.bind(SMALL)
