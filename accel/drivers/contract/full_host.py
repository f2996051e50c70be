"""`FullHost`: the internal extension of `Host`, for the agent and accel's own drivers.

Captures store calls by method name, so renaming a method breaks the replay of existing ones.
"""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from accel.drivers.contract.host import Holder, Host
from accel.drivers.contract.nvml import Nvml


class FullHost(Host):
    """The host that every driver is given. It is not public, so vendors' needs can change it."""

    @abstractmethod
    def boot_id(self) -> str:
        """Return the kernel's random id for this boot."""

    @abstractmethod
    def ioctl(self, node: str, request: int, argument: int | None = None) -> None:
        """Call an ioctl on a device node. `argument` is passed as a pointer to an int."""

    @abstractmethod
    def reconfigure(self, node: str, port: int, file: Path, offset: int) -> None:
        """Program an Intel FPGA's DFL port with the file's bytes from `offset` on."""

    @abstractmethod
    def nvml(self, address: str) -> Nvml | None:
        """Return the NVML interface for an NVIDIA card, or None on a copy of sysfs."""

    @abstractmethod
    def kubelet_cpus(self, directory: str) -> frozenset[int]:
        """Return the CPUs that the CPU manager of the kubelet rooted at `directory` uses."""

    def pinned_processes(self, cpus: Sequence[int], within: Sequence[int]) -> list[Holder]:
        """Return the processes with a thread that may run on `cpus`, and only within `within`."""
        return []

    def pci_name(self, vendor: str, product: str) -> str | None:
        """Return the product's name in `pci.ids`. The ids are lower-case hex without 0x."""
        return None

    def character_device(self, path: str) -> str | None:
        """Return the character device that a path under /dev is or links to, or None.

        This default reads only sysfs, which knows the kernel's names but no links.
        """
        wanted = f"DEVNAME={path.removeprefix('/dev/')}"
        events = (each for each in self.glob("/sys/class", "*/*/uevent") if "/block/" not in each)
        return path if any(wanted in self.read(each).splitlines() for each in events) else None
