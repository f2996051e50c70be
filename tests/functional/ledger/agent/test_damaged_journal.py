"""An agent that has lost a device's journal has lost the generations by which it refuses orders."""

from accel.model.messages import Apply
from tests.support.api import function, vgpu
from tests.support.hardware import GPU, PAC


def damage(rig, address, waiting):
    """The agent starts with these orders in its queue."""
    rig.stop_agent()
    (rig.directory / f"agents/one/journal/{address}.json").write_text("{")
    for order in waiting:
        rig.to_agent("one", order)
    rig.start_agent()


def orders(rig):
    return [each for each in rig.sent if isinstance(each, Apply)]


def test_an_old_release_does_not_clean_the_next_owners_unit(rig, hardware):
    """Known fault: an old release reaches an agent whose journal is damaged. It is refused."""
    rig.release(rig.bind(function("gzip"), on=PAC))
    release = orders(rig)[-1]
    binding = rig.bind(function("gzip"), on=PAC)
    before = hardware.fpga()

    damage(rig, PAC, [release])
    rig.advance(60, step=20)

    assert (hardware.fpga(), rig.van(binding)["state"]) == (before, "Ready")
    rig.release(binding)
    assert rig.van(binding)["state"] == "Released"


def test_an_old_bind_makes_nothing(rig, hardware):
    binding = rig.bind(vgpu("simgpu-small"))
    bind = orders(rig)[-1]
    rig.release(binding)

    with rig.losing(Apply):
        damage(rig, GPU, [])
    rig.agents["one"].receive(bind)
    with rig.losing(Apply):
        rig.settle()

    assert hardware.mdevs() == {}
    rig.bind(vgpu("simgpu-large"))


def test_the_units_of_a_card_that_is_gone_with_its_journal_are_lost_until_it_returns(rig, hardware):
    binding = rig.bind(vgpu("simgpu-small"))
    with hardware.machine() as machine:
        machine.reboot()
        machine.gpus[0].present = False

    damage(rig, GPU, [])
    assert rig.van(binding)["state"] == "Lost"
    with hardware.machine() as machine:
        machine.gpus[0].present = True
    rig.advance(120, step=20)

    assert rig.van(binding)["state"] == "Ready"
    assert list(hardware.mdevs()) == [rig.van(binding)["uuid"]]
