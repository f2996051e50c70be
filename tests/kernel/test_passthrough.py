"""The passthrough drivers, on the real host, under the kernel lab's Linux."""

import json
import mmap
import os
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from accel.agent import discovery
from accel.drivers import InUse, Replaced, Unsuitable, privileged
from accel.drivers.conformance import Bench, Conformance
from accel.drivers.linux import LinuxHost
from tests.kernel.hardware import PCI, KernelHardware
from tests.support.api import eventually
from tests.support.benches import holder, load_driver
from tests.support.passthrough import bound, unit_of

EDU, NIC, SIBLING = "0000:01:00.0", "0000:02:00.0", "0000:02:00.1"
SRIOV, DISK = "0000:03:00.0", "0000:04:00.0"
FUNCTIONS = (EDU, NIC, SIBLING, SRIOV, DISK)
BUSYBOX = "/lab/busybox"


def listing(*addresses, section="pci", **tags):
    entries = [{"address": address, **tags} for address in addresses]
    return f"[{section}]\ndevice_spec = {json.dumps(entries)}\n"


GROUP = listing("02:00.*") + f"allow_without_reset = {SIBLING}\n"
CASES = {
    "pci": ("pci_driver", EDU, listing(EDU) + f"allow_without_reset = {EDU}\n"),
    "sriov": ("pci_driver", SRIOV, listing(SRIOV, keep_data="yes") + f"num_vfs = {SRIOV}=2\n"),
    "nvme": ("nvme_driver", DISK, listing(DISK, section="nvme")),
}


def sh(*command):
    subprocess.run(command, check=True)


class Lab(KernelHardware):
    def __init__(self):
        assert Path("/lab/job/command").exists(), "run these through `make test-kernel`"
        # nvme would take the FPGA, were its model not there first.
        sh("modprobe", "-a", "lab-fpga", "nvme", "e1000e", "vfio_iommu_type1")
        eventually(self.disk)

    def disk(self):
        found = [path.name for path in (PCI / DISK).glob("nvme/*/nvme*n1")]
        return found and Path("/dev", found[0]).exists() and f"/dev/{found[0]}"

    def state(self):
        return {
            path.name: (self.driver_of(path.name), (path / "driver_override").read_text())
            for path in PCI.iterdir()
            if path.name[:7] in {address[:7] for address in FUNCTIONS}
        }

    def move(self, address, driver):
        """As libvirt does for a managed device, or driverctl for an operator."""
        (PCI / address / "driver_override").write_text(driver or "\n")
        if self.driver_of(address):
            (PCI / address / "driver/unbind").write_text(address)
        Path("/sys/bus/pci/drivers_probe").write_text(address)

    @contextmanager
    def first_megabyte(self):
        """The drive itself, past the page cache."""
        disk = os.open(eventually(self.disk), os.O_RDWR | os.O_DIRECT)
        try:
            with mmap.mmap(-1, 1 << 20) as buffer:
                yield disk, buffer
        finally:
            os.close(disk)

    def write(self, data):
        with self.first_megabyte() as (disk, buffer):
            buffer.write(data)
            os.pwrite(disk, buffer, 0)

    def read(self):
        with self.first_megabyte() as (disk, buffer):
            os.preadv(disk, [buffer], 0)
            return buffer.read().rstrip(b"\0")


@pytest.fixture(scope="module")
def guest():
    lab = Lab()
    # The tests are root already, and a daemon is slow to start here.
    privileged.context.set_client_mode(False)
    # QEMU's VFs are offline, and nvme would wait for each of them.
    (PCI / SRIOV / "sriov_drivers_autoprobe").write_text("0")
    yield lab
    (PCI / SRIOV / "sriov_drivers_autoprobe").write_text("1")
    privileged.context.set_client_mode(True)
    sh("modprobe", "-r", "nvme", "e1000e")


@pytest.fixture
def lab(guest):
    before = guest.state()
    yield guest
    (PCI / SRIOV / "sriov_numvfs").write_text("0")
    assert guest.state() == before


@pytest.fixture
def make(lab, tmp_path):
    return lambda name, config: load_driver(name, LinuxHost(), tmp_path, config)


@pytest.fixture
def daemon(lab):
    """The real privileged helper, with only the capabilities that it keeps."""
    privileged.use_own_helper()
    privileged.context.set_client_mode(True)
    yield
    privileged.context.stop()
    privileged.context.set_client_mode(False)


class TestPassthrough(Conformance):
    @pytest.fixture(params=CASES)
    def bench(self, request, lab, make):
        name, address, config = CASES[request.param]
        return Bench(
            make(name, config),
            address,
            hold=lambda unit: lab.held(holder(unit)),
            snapshot=lab.state,
        )


@pytest.mark.short
def test_what_one_owner_wrote_is_gone_for_the_next(lab, make, daemon):
    driver = make("nvme_driver", CASES["nvme"][2])
    unit = bound(driver, DISK)
    assert lab.driver_of(DISK) == "vfio-pci"
    # No guest can boot here, so the owner writes through the host's driver.
    lab.move(DISK, None)
    lab.write(b"secret" * 100_000)
    lab.move(DISK, "vfio-pci")
    lab.move(DISK, None)
    assert lab.read() == b"secret" * 100_000
    lab.move(DISK, "vfio-pci")

    driver.release(DISK, unit)

    assert lab.driver_of(DISK) == "nvme"
    assert lab.read() == b""


@pytest.mark.short
@pytest.mark.parametrize("action", ["auto", "zero"])
def test_an_idle_drive_counts_its_writes_and_is_erased_only_by_its_serial(
    lab, make, daemon, action
):
    entry = json.dumps({"address": DISK, "clear_action": action})
    driver = make("nvme_driver", f"[nvme]\ndevice_spec = {entry}\n")
    before = driver.read_if_live(DISK)
    lab.write(b"secret" * 100_000)
    assert driver.read(DISK).writes > before.writes
    with pytest.raises(Replaced):
        driver.erase_idle(DISK, "another")
    assert lab.read() == b"secret" * 100_000

    erased = driver.erase_idle(DISK, before.serial)

    assert lab.read() == b""
    # Neither reading it nor a stay on VFIO counts as a write.
    sh("modprobe", "vfio-pci")
    lab.move(DISK, "vfio-pci")
    try:
        assert (driver.read_if_live(DISK), driver.read(DISK)) == (None, erased)
        assert lab.driver_of(DISK) == "vfio-pci"
    finally:
        lab.move(DISK, None)


def test_a_disk_that_the_host_swaps_on_is_neither_offered_nor_taken_nor_erased(lab, make):
    driver = make("nvme_driver", CASES["nvme"][2])
    disk, unit = eventually(lab.disk), unit_of(driver, DISK)
    sh("/usr/sbin/mkswap", "-q", disk)
    sh("/usr/sbin/swapon", disk)
    try:
        with pytest.raises(Unsuitable, match="mounted or held open"):
            driver.inspect(DISK, (), None)
        with pytest.raises(InUse, match="mounted or held open"):
            driver.prepare(DISK, unit)
        with pytest.raises(InUse, match="mounted or held open"):
            driver.erase_idle(DISK, driver.read(DISK).serial)
    finally:
        sh("/usr/sbin/swapoff", disk)
        lab.write(b"")


def test_a_shared_group_goes_to_vfio_together_and_comes_back_with_its_last_unit(lab, make):
    driver = make("pci_driver", GROUP)
    assert driver.scan() == [NIC]
    (deployable,) = driver.inspect(NIC, (), None).deployables
    assert [offer.one_owner for offer in deployable.offers] == [True, True]
    first, second = unit_of(driver, NIC, SIBLING), unit_of(driver, NIC, NIC)

    first = replace(first, handle=driver.prepare(NIC, first))
    with lab.held(SIBLING):  # The kernel allows this only if the other is unbound from e1000e.
        second = replace(second, handle=driver.prepare(NIC, second))
        with pytest.raises(InUse):
            driver.release(NIC, second)
    driver.release(NIC, second)
    with lab.held(SIBLING):
        assert lab.driver_of(NIC) is None
    driver.release(NIC, first)

    assert lab.driver_of(NIC) == "e1000e"


def test_discovery_says_why_a_group_is_not_offered(lab, make):
    def reasons(config):
        devices, skipped = discovery.discover_devices({"pci_driver": make("pci_driver", config)})
        assert not devices
        return " ".join(each.reason for each in skipped)

    assert f"shares its IOMMU group with {NIC}" in reasons(listing(SIBLING))
    (interface,) = os.listdir(PCI / NIC / "net")
    sh(BUSYBOX, "ip", "link", "set", interface, "up")
    try:
        assert f"{interface} is up" in reasons(GROUP)
    finally:
        sh(BUSYBOX, "ip", "link", "set", interface, "down")


def test_a_drive_that_the_operator_put_on_vfio_stays_there(lab, make):
    driver = make("nvme_driver", CASES["nvme"][2])
    sh("modprobe", "vfio-pci")
    lab.move(DISK, "vfio-pci")
    try:
        driver.release(DISK, bound(driver, DISK))
        assert lab.driver_of(DISK) == "vfio-pci"
    finally:
        lab.move(DISK, None)
