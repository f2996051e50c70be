"""Health, drivers that meet on one device, and options that change while units are in use."""

import threading

from accel.sim.cards.gpu import Gpu
from accel.sim.machine import Machine
from tests.support.api import eventually, function, vgpu
from tests.support.hardware import GPU, OFS

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")


def test_a_card_that_keeps_failing_is_withheld_across_restarts_until_it_heals(rig, api, hardware):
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
