"""The rest of the host port: what only the agent and accel's own drivers ask of the machine."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from accel.drivers.contract.host import Holder, Host
from accel.drivers.contract.nvml import Nvml


class FullHost(Host):
    """Every driver is given one. It is not public, so that a vendor's needs can change it."""

    @abstractmethod
    def boot_id(self) -> str: ...

    @abstractmethod
    def ioctl(self, node: str, request: int, argument: int | None = None) -> None:
        """An argument is passed as a pointer to an int."""

    @abstractmethod
    def reconfigure(self, node: str, port: int, file: Path, offset: int) -> None:
        """Program a DFL port with the file's bytes from `offset` on."""

    @abstractmethod
    def nvml(self, address: str) -> Nvml | None:
        """NVIDIA's own view of a card that is on its driver. A copy of sysfs has none."""

    @abstractmethod
    def kubelet_cpus(self, directory: str) -> frozenset[int]:
        """Those that the CPU manager of a kubelet with this root directory gives to pods."""

    def pinned_processes(self, cpus: Sequence[int], within: Sequence[int]) -> list[Holder]:
        """Those with a thread that may run on one of `cpus`, and on no CPU beyond `within`."""
        return []

    def pci_name(self, vendor: str, product: str) -> str | None:
        """The product's name in `pci.ids`. The ids are lower-case hex without 0x."""
        return None

    def character_device(self, path: str) -> str | None:
        """The node that a path under /dev is or links to. Sysfs alone knows the kernel's names."""
        wanted = f"DEVNAME={path.removeprefix('/dev/')}"
        events = (each for each in self.glob("/sys/class", "*/*/uevent") if "/block/" not in each)
        return path if any(wanted in self.read(each).splitlines() for each in events) else None
