"""Nova may define an mdev in mdevctl, and never undefines it. tests/kernel has the real program."""

import pytest

from accel.drivers.contract.host import Output
from accel.drivers.host_access.tools import TOOLS
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine
from tests.support.api import new_uuid, vgpu
from tests.support.nvidia import vgpu_card

SMALL = vgpu("simgpu-small")


class Mdevctl:
    def __init__(self):
        self.defined, self.read_only = set(), False

    def __call__(self, arguments):
        assert TOOLS["mdevctl"].allows(arguments)
        verb, uuid = arguments[0], arguments[-1]
        if verb == "list":
            return Output(0, f"{uuid} 0000:3b:00.0 type auto\n" * (uuid in self.defined))
        if self.read_only:
            return Output(1, "", "Read-only file system")
        self.defined.remove(uuid)
        return Output(0)


@pytest.fixture
def mdevctl(monkeypatch):
    program, has_tool, run = Mdevctl(), SimulatedHost.has_tool, SimulatedHost.run

    def running(host, name, arguments, **options):
        return program(arguments) if name == "mdevctl" else run(host, name, arguments, **options)

    monkeypatch.setattr(SimulatedHost, "has_tool", lambda h, n: n == "mdevctl" or has_tool(h, n))
    monkeypatch.setattr(SimulatedHost, "run", running)
    return program


def test_a_release_removes_the_definition_of_its_own_mdev_alone(rig, mdevctl):
    released, kept = rig.bind(SMALL), rig.bind(SMALL)
    others = {rig.van(kept)["uuid"], new_uuid()}
    mdevctl.defined = {rig.van(released)["uuid"], *others}

    rig.release(released)

    assert mdevctl.defined == others


def test_the_definition_stays_while_a_guest_has_the_mdev(rig, hardware, mdevctl):
    binding = rig.bind(SMALL)
    mdevctl.defined = {uuid := rig.van(binding)["uuid"]}
    with hardware.machine() as machine:
        machine.opened.append(uuid)
    rig.release(binding)
    assert mdevctl.defined == {uuid}

    with hardware.machine() as machine:
        machine.opened.clear()
    rig.advance(120, step=30)

    assert (mdevctl.defined, hardware.mdevs()) == (set(), {})


def test_a_definition_that_cannot_be_removed_quarantines_the_unit_until_it_can(rig, mdevctl):
    binding = rig.bind(SMALL)
    mdevctl.defined, mdevctl.read_only = {rig.van(binding)["uuid"]}, True

    rig.release(binding)

    van = rig.van(binding)
    assert van["state"] == "Quarantined"
    assert "let the agent's service write /etc/mdevctl.d" in van["fault"]
    mdevctl.read_only = False
    rig.advance(120, step=30)
    assert (rig.van(binding)["state"], mdevctl.defined) == ("Released", set())


@pytest.mark.parametrize("reboot", [False, True])
def test_nvidias_driver_removes_a_vgpus_definition(open_rig, mdevctl, reboot):
    with open_rig("enabled_drivers = nvidia_gpu_driver\n", hosts=()) as rig:
        rig.start_agent("one", Machine(nvidia=[vgpu_card("mdev-vf")]))
        binding = rig.bind({"resources:VGPU": "1"})
        van = rig.van(binding)
        assert van["type"] == "MDEV"
        mdevctl.defined = {van["uuid"]}
        if reboot:
            rig.stop_agent()
            rig.api.release(binding)
            with rig.hardware["one"].machine() as machine:
                machine.reboot()
            rig.start_agent()
            rig.advance(30, step=10)
        else:
            rig.release(binding)

        assert mdevctl.defined == set()
