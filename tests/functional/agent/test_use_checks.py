"""What the drivers' word on each kind of unit does to an expired lease."""

import pytest

from accel.drivers import Driver
from accel.drivers.generic.mdev import MdevDriver
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvme import Drive
from accel.sim.machine import Machine, Process
from tests.functional.agent.test_drives import ANY, DRIVE, A, listing
from tests.functional.api.test_process_name_privacy import MANAGER
from tests.functional.ledger.sharing.test_leases import SMALL, is_released, overdue, wait
from tests.support import nvidia, pools
from tests.support.drives import clean_drives


def run_processes(rig, *processes):
    with rig.hardware["one"].machine() as machine:
        machine.processes = list(processes)


def test_a_container_that_was_given_a_gpu_keeps_it_and_is_not_named_to_a_project(tmp_path):
    with nvidia.running(tmp_path, NvidiaGpu(address=nvidia.CARD, model="l40s")) as rig:
        binding = rig.bind(nvidia.CONTAINER, duration=1)
        run_processes(rig, Process(812, "secret", given=["/dev/nvidia0"]))
        wait(rig, 1)
        assert "given to the container of 'secret'" in overdue(rig, binding)
        shown = rig.api.with_headers(MANAGER).binding(binding)
        assert shown["overdue"].endswith("given to a container")

        run_processes(rig, Process(813, "dcgm-exporter", opened=["/dev/nvidia0"]))
        wait(rig, 2)
        assert is_released(rig, binding)


def test_only_units_with_one_owner_can_be_held(open_rig):
    with open_rig(pools.DRIVERS + pools.POOLS + pools.NODES) as rig:
        core, node = rig.bind(pools.cores(), duration=1), rig.bind(pools.HWRNG, duration=1)
        shared = rig.bind(pools.SHARE, pools.KVM, duration=1)
        cpus = [int(cpu) for cpu in core["vans"][0]["info"]["cpus"].split(",")]
        run_processes(rig, Process(812, "app", given=["/dev/kvm", "/dev/hwrng"], cpus=cpus))
        wait(rig, 1)
        assert "still pinned" in overdue(rig, core)
        assert "/dev/hwrng is still given" in overdue(rig, node)
        assert is_released(rig, shared)


@pytest.mark.parametrize(
    ("config", "group"), [(listing(), DRIVE), (listing("pci", keep_data="yes"), ANY)]
)
def test_a_drive_stays_overdue_until_someone_releases_it(open_rig, config, group):
    with open_rig(config, hosts=()) as rig:
        rig.start_agent(machine=Machine(drives=[Drive(address=A)], vfio_loaded=True))
        clean_drives(rig)
        binding = rig.bind(group, duration=1)
        wait(rig, 5)
        assert "is a drive; release the binding" in overdue(rig, binding)
        rig.release(binding)
        assert rig.van(binding)["state"] == "Released"


def test_a_driver_that_cannot_tell_keeps_its_units(rig, monkeypatch):
    monkeypatch.setattr(MdevDriver, "require_unused", Driver.require_unused)
    binding = rig.bind(SMALL, duration=1)
    wait(rig, 1)
    assert overdue(rig, binding).endswith("is open: its driver cannot tell")


def test_a_check_that_hangs_gives_the_device_a_fault_until_it_returns(rig, monkeypatch):
    def hang(*_arguments):
        rig.seconds += rig.conf("one").agent.operation_timeout
        rig.agents["one"].tick()
        rig.deliver()
        faults.extend(each["fault"] for each in rig.api.all("devices") if each["fault"])

    faults = []
    monkeypatch.setattr(MdevDriver, "require_unused", hang)
    binding = rig.bind(SMALL, duration=1)
    wait(rig, 1)
    assert [each.startswith("checking the use of") for each in faults] == [True]
    assert not any(each["fault"] for each in rig.api.all("devices"))
    assert not is_released(rig, binding)
