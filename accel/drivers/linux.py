"""`LinuxHost`: the host that drivers get on a real kernel, or on a copy of its sysfs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from accel.drivers import privileged
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.host import Holder
from accel.drivers.contract.nvml import Nvml
from accel.drivers.host_access import kubelet, pci_ids
from accel.drivers.host_access.procfs import affinity
from accel.drivers.nvidia.nvml import LibraryNvml


class LinuxHost(privileged.PrivilegedHost, FullHost):
    """The real machine. It reads directly, and leaves the rest to the privileged helper."""

    def boot_id(self) -> str:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def vfio_aliases(self) -> list[tuple[str, str]]:
        try:
            text = Path("/lib/modules", os.uname().release, "modules.alias").read_text("latin-1")
        except FileNotFoundError:  # The kernel was built without modules.
            return []
        return re.findall(r"^alias (vfio_pci:\S+) (\S+)$", text, re.MULTILINE)

    def ioctl(self, node: str, request: int, argument: int | None = None) -> None:
        privileged.ioctl(node, request, argument)

    def reconfigure(self, node: str, port: int, file: Path, offset: int) -> None:
        privileged.reconfigure(node, port, str(file), offset)

    def nvml(self, address: str) -> Nvml | None:
        return LibraryNvml(address) if self._is_live else None

    def pinned_processes(self, cpus: Sequence[int], within: Sequence[int]) -> list[Holder]:
        return affinity.find_pinned(cpus, within) if self._is_live else []

    def pci_name(self, vendor: str, product: str) -> str | None:
        return pci_ids.product_name(vendor, product)

    def character_device(self, path: str) -> str | None:
        if not self._is_live:
            return super().character_device(path)
        # sysfs lacks links, and the nodes whose module is loaded when they are first opened.
        real = os.path.realpath(path)
        return real if Path(real).is_char_device() else None

    def kubelet_cpus(self, directory: str) -> frozenset[int]:
        if not self._is_live:
            return frozenset()
        try:
            try:
                return kubelet.managed_cpus(Path(directory, kubelet.STATE).read_bytes())
            except PermissionError:  # The kubelet lets only root read it.
                if not self.can_probe():
                    raise
                return frozenset(privileged.kubelet_cpus(directory))
        except FileNotFoundError:
            return frozenset()
