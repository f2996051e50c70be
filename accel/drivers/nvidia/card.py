"""Reads one NVIDIA GPU through sysfs and NVML, and enables and disables its VFs."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.host import Holder
from accel.drivers.contract.nvml import GpuStatus, MigLayout, Nvml
from accel.drivers.host_access import mdevs, pci
from accel.drivers.nvidia import vgpu

VENDOR = "10de"
DRIVER = "nvidia"
GA100 = ("208", "209", "20a", "20b", "20c", "20d", "20e", "20f")
"""The prefixes of the PCI device ids of the GA100 chip."""
ATTEMPTS, PAUSE = 20, 0.25


class NvidiaCard:
    """One physical NVIDIA GPU, with its other PCI functions and its VFs."""

    def __init__(self, host: FullHost, address: str) -> None:
        self.host = host
        self.address = address
        self.pf = pci.Function(host, address)
        self.lock_file = f"/proc/driver/nvidia/gpus/{address}/unbindLock"
        # A copy of sysfs may have the card only under /sys/class/mdev_bus.
        if not self.pf.exists() and host.exists(f"{mdevs.PARENTS}/{address}"):
            self.pf.path = f"{mdevs.PARENTS}/{address}"

    def is_gpu(self) -> bool:
        """Return whether the address holds an NVIDIA GPU, and not just one of its VFs."""
        pf = self.pf
        if pf.read_id("vendor") == VENDOR and pf.read_id("class").startswith(pci.DISPLAY_CLASS):
            return not pf.is_vf()
        # A vGPU VF whose PF is not visible, as in a partial copy of sysfs, stands for its card.
        return self.host.exists(f"{pf.path}/nvidia/current_vgpu_type") and not pf.is_vf()

    def functions(self) -> list[pci.Function]:
        """Return the GPU's function, then the audio and USB functions in its slot."""
        slot = self.address.rpartition(".")[0]
        others = (pci.Function(self.host, f"{slot}.{number}") for number in range(8))
        siblings = (
            f for f in others if f.address != self.address and f.read_id("vendor") == VENDOR
        )
        # VFs in the same slot have the GPU's own class.
        return [self.pf, *(f for f in siblings if f.read_id("class")[:2] != pci.DISPLAY_CLASS)]

    def vf_addresses(self) -> dict[int, str]:
        """Return the address of each VF by number, whether or not the VFs are enabled yet."""
        if vfs := self.pf.vfs():
            return {number: vf.address for number, vf in vfs.items()}
        return dict(enumerate(self.pf.planned_vf_addresses(self.pf.read_int("sriov_totalvfs"))))

    def vgpu_parents(self) -> dict[int | None, vgpu.VgpuParent]:
        """Return the functions that can hold vGPUs, by VF number. None stands for the PF."""
        functions: dict[int | None, pci.Function] = {None: self.pf}
        functions.update(self.pf.vfs().items())
        return {key: found for key, f in functions.items() if (found := vgpu.find_parent(f))}

    def vgpu_parent(self, vf: int | None) -> vgpu.VgpuParent | None:
        """Return the vGPU interface of a VF, or of the PF for None, if it has one."""
        function = self.pf if vf is None else self.pf.vf(vf)
        return vgpu.find_parent(function) if function else None

    def foreign_vfs(self) -> dict[int, str]:
        """Return the addresses of the VFs that other software has moved to another driver."""
        vfs = self.pf.vfs().items()
        return {number: vf.address for number, vf in vfs if vf.driver() not in (None, DRIVER)}

    def is_passed_through(self) -> bool:
        """Return whether a guest has the card open. Being on VFIO is not enough: it may be idle."""
        if not self.host.can_probe():
            return False
        try:
            for function in self.functions():
                function.require_closed()
        except InUse:
            return True
        return False

    def nvml(self) -> Nvml:
        """Return the card's NVML interface, or raise DriverError if it is off NVIDIA's driver."""
        nvml = self.host.nvml(self.address) if self.pf.driver() == DRIVER else None
        if nvml is None:
            raise DriverError(f"{self.address} is not on the {DRIVER} driver")
        return nvml

    def status(self) -> GpuStatus | None:
        """Return NVML's status of the card, or None if NVML is not installed.

        The status is empty if the card is off NVIDIA's driver, or the host is a copy of sysfs.
        """
        nvml = self.host.nvml(self.address) if self.pf.driver() == DRIVER else None
        try:
            return nvml.status() if nvml else GpuStatus()
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            return None

    def layout(self) -> MigLayout:
        """Return the card's MIG profiles and instances. It is empty unless MIG mode is on."""
        status = self.status()
        return self.nvml().layout() if status and status.mig else MigLayout()

    def holders(self) -> list[Holder]:
        """Return the processes that have the device nodes of any of its functions."""
        return [holder for function in self.functions() for holder in function.holders()]

    def is_on_variant(self) -> bool:
        """Return whether it is on a VFIO driver other than vfio-pci, which no probe restores."""
        return self.pf.on_vfio() and self.pf.driver() != pci.VFIO

    def is_locked(self) -> bool:
        """Return whether its unbind lock is held. NVML cannot open the card then."""
        return self.host.read_optional(self.lock_file) == "1"

    def drm_nodes(self) -> list[str]:
        """Return its graphics nodes under /dev/dri."""
        names = self.host.names(f"{self.pf.path}/drm")
        return [f"/dev/dri/{name}" for name in names if name.startswith(("card", "renderD"))]

    def is_ampere(self) -> bool:
        """Return whether it is an A100 or A30. Their MIG mode needs a reset, and persists."""
        return self.pf.read_id("device").startswith(GA100)

    def require_idle(self, purpose: str) -> None:
        """Raise InUse if it has a vGPU, a foreign VF, a MIG instance or a running process.

        `purpose` completes "cannot ..." in the message.
        """
        status = self.status()
        users = {
            "a vGPU": any(each.live() for each in self.vgpu_parents().values()),
            "a VF on another driver": self.foreign_vfs(),
            "a MIG instance": self.layout().instances,
            "a process of the host": status and status.processes,
        }
        if held := [name for name, present in users.items() if present]:
            raise InUse(f"{self.address} cannot {purpose} while it has {' and '.join(held)}")

    def nvidia_smi(self, *arguments: str) -> None:
        """Run nvidia-smi on the card, and raise DriverError if it fails."""
        done = self.host.run("nvidia-smi", ["-i", self.address, *arguments])
        if done.status:
            command = " ".join(arguments)
            raise DriverError(f"nvidia-smi -i {self.address} {command} failed: {done.complaint()}")

    def enable_vfs(self) -> None:
        """Enable the card's VFs unless they are enabled. Raise InUse if the card is busy."""
        if not self.pf.vfs():
            # The script rebinds the card, which would destroy its MIG instances.
            self.require_idle("enable its VFs")
            self._run_sriov_manage("-e")
            if not self.pf.vfs():
                raise DriverError(f"sriov-manage succeeded, but {self.address} has no VFs")

    def disable_vfs(self) -> None:
        if self.pf.vfs():
            self._run_sriov_manage("-d")
            if self.pf.vfs():
                raise DriverError(f"sriov-manage succeeded, but {self.address} still has VFs")

    def wait_for_vgpu_parent(self, vf: int | None) -> vgpu.VgpuParent:
        """Return the vGPU interface of a VF or the PF, waiting a few seconds for it.

        NVIDIA's daemon registers the types a moment after a function appears.
        """
        for _ in range(ATTEMPTS):
            if found := self.vgpu_parent(vf):
                return found
            time.sleep(PAUSE)
        raise DriverError(f"{self.address} shows no vGPU types; is NVIDIA's vGPU manager running?")

    def _run_sriov_manage(self, flag: str) -> None:
        """Run NVIDIA's sriov-manage with -e or -d, retrying while a client has the card open."""
        for _ in range(ATTEMPTS):
            done = self.host.run("sriov-manage", [flag, self.address], timeout=120)
            # Any NVML client, however brief, makes it fail in this way.
            if not (done.status and "unbindLock" in done.stdout + done.stderr):
                break
            time.sleep(PAUSE)
        if done.status:
            raise DriverError(f"sriov-manage {flag} {self.address} failed: {done.complaint()}")


@contextmanager
def busy_as_in_use(why: str) -> Iterator[None]:
    """Turn an OSError with EBUSY in the block into InUse, with the message `why`."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        raise InUse(why) from error
