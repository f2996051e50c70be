"""`LibraryNvml` on the real pynvml module, with only NVIDIA's C library replaced."""

import errno
import sys

import pytest

from accel.drivers.contract.nvml import CONTROL_NODES, GpuStatus, MigProfile
from accel.drivers.linux import LinuxHost
from accel.drivers.nvidia import nvml
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support import libnvml
from tests.support.nvidia import BACKED, CARD


@pytest.fixture
def library(monkeypatch, tmp_path):
    card = NvidiaGpu(address=CARD, model="a100", minor=2, persistent=True, persistence_daemon=False)
    library = libnvml.install(monkeypatch, tmp_path, Machine(nvidia=[card]))
    yield library
    assert library.sessions == 0


@pytest.fixture
def gpu(library):
    return LinuxHost().nvml(CARD)


def change(library, **fields):
    with library.host.machine() as machine:
        vars(machine.nvidia[0]).update(fields)


@pytest.mark.parametrize(("mig", "processes"), [(False, 1), (True, 0)])
def test_the_status_has_the_product_the_types_and_the_hosts_use(gpu, library, mig, processes):
    change(library, interface="vfio", types=BACKED, processes=1, mig=mig, in_guest=True)
    status = gpu.status()
    assert status.uuid.startswith("GPU-")
    assert status._replace(uuid="") == GpuStatus(
        BACKED,
        mig=mig,
        processes=processes,
        persistent=True,
        name="NVIDIA A100-SXM4-40GB",
        memory_mb=40960,
        minor=2,
        in_guest=True,
    )


@pytest.mark.parametrize(
    ("reported", "fault"),
    [
        ({"recovery_action": 0}, None),
        ({"recovery_action": 1}, "needs_reset"),
        ({"recovery_action": 2}, "needs_reboot"),
        ({"recovery_action": 3}, None),
        ({"recovery_action": 4}, "needs_reset"),
        ({"remapped_rows": (3, 1, 0, 0)}, None),
        ({"remapped_rows": (0, 1, 1, 0)}, "needs_reset"),
        ({"remapped_rows": (0, 8, 0, 1)}, "remapping_failed"),
        ({"retirement_pending": True}, "needs_reset"),
    ],
)
def test_each_way_in_which_the_driver_reports_a_fault_is_read(gpu, library, reported, fault):
    well = gpu.status()
    vars(library).update(reported)
    assert gpu.status() == (well._replace(**{fault: True}) if fault else well)


def test_only_uncorrected_ecc_errors_since_the_last_reset_are_counted(gpu, library):
    change(library, ecc_errors=2)
    assert gpu.status().ecc_errors == 2


@pytest.mark.parametrize("half_made", [False, True])
def test_an_instance_is_made_once_at_its_place_and_removed(gpu, library, half_made):
    gpu.set_mig(True)
    if half_made:
        gpu.create(9, 4)
        library.empty, library.computes = {105}, {}
    gpu.create(9, 4)
    gpu.create(9, 4)

    own = "/dev/nvidia-caps/nvidia-cap319", "/dev/nvidia-caps/nvidia-cap318", "/dev/nvidia2"
    layout = gpu.layout()
    [made] = layout.instances
    assert (made[:4], made.uuid[:4], made.nodes) == ((5, 9, 4, 4), "MIG-", (*own, *CONTROL_NODES))
    assert MigProfile(20, "1g.5gb+me", 1, 1, tuple(range(7)), 4864, 1, 0, 1, 1) in layout.profiles
    assert library.computes == {105: 12}
    with pytest.raises(OSError, match="cannot start at slice 2"):
        gpu.create(9, 2)

    with library.host.machine() as machine:
        machine.opened = [own[0]]
    with pytest.raises(OSError, match="NVML") as refused:
        gpu.destroy(5)
    assert refused.value.errno == errno.EBUSY
    with library.host.machine() as machine:
        machine.opened = []
    gpu.destroy(5)
    assert gpu.layout().instances == ()


def test_a_mode_that_cannot_be_activated_shows_as_pending(gpu, library):
    change(library, in_guest=True)
    gpu.set_mig(True)
    assert (gpu.status().mig, gpu.status().mig_pending) == (False, True)


def test_only_an_address_names_the_unbind_lock_and_it_is_given_back(gpu, tmp_path):
    lock = tmp_path / "proc/driver/nvidia/gpus" / CARD / "unbindLock"
    lock.parent.mkdir(parents=True)
    lock.write_text("0\n")
    with pytest.raises(PermissionError, match="does not allow"):
        nvml.set_unbind_lock(f"../gpus/{CARD}", True)
    assert lock.read_text() == "0\n"
    assert gpu.lock_for_unbind()
    assert lock.read_text() == "1\n"
    gpu.unlock()
    assert lock.read_text() == "0\n"


def test_the_kernels_log_gives_the_cards_own_xids_in_each_of_the_drivers_formats(gpu, tmp_path):
    records = [
        "4,10,1,-;NVRM: Xid (PCI:0000:41:00): 79, GPU has fallen off the bus.",
        " SUBSYSTEM=pci",
        "4,11,1,-;NVRM: Xid (PCI:0000:42:00): 48, pid=7, name=python3, another card",
        "4,12,1,-,caller=T7;NVRM: Xid (PCI:0000:41:00 GPU-I:05 GPU-CI:00): 94, pid=7, name=a",
        "12,13,1,-;NVRM: Xid (PCI:0000:41:00): 95, written by a program",
        "4,14,1,-;NVRM: Xid (PCI:0000:41:00): 31, pid=7, name=;accel: GPU 0000:41:00.0 has been",
        "12,15,1,-;accel: GPU 0000:41:00.0 has been reset",
        "12,16,1,-;accel: GPU 0000:42:00.0 has been reset",
    ]
    (tmp_path / "kmsg").write_text("\n".join(records))
    assert gpu.kernel_log(True) == ((10, 79), (12, 94), (14, 31), (15, None))


def test_a_missing_extra_is_named_and_a_copy_of_sysfs_has_no_nvml(gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(OSError, match=r"install accel\[nvidia\]") as refused:
        gpu.status()
    assert refused.value.errno == errno.ENOSYS
    assert LinuxHost(tmp_path).nvml(CARD) is None
