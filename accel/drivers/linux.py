"""The host port on a real kernel, or on a copy of its sysfs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from accel.drivers import privileged
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.host import Holder, Output
from accel.drivers.contract.nvml import Nvml
from accel.drivers.host_access import device_nodes, kubelet, pci_ids, tools
from accel.drivers.host_access.procfs import affinity, holders
from accel.drivers.nvidia.nvml import LibraryNvml


class LinuxHost(FullHost):
    """Reads are made directly, and everything else by the privsep daemon."""

    def __init__(self, sysfs: Path = Path("/sys"), *, probing: bool = True) -> None:
        self._sysfs = sysfs
        self._probing = probing and sysfs == Path("/sys")

    def _real(self, path: str) -> Path:
        if path.startswith("/proc/driver/"):
            # Inside a copy of sysfs no such file exists, so this machine's are not mixed in.
            return Path(path) if self._sysfs == Path("/sys") else self._sysfs / path[1:]
        return self._sysfs / Path(path).relative_to("/sys")

    def boot_id(self) -> str:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def read(self, path: str) -> str:
        if path == device_nodes.NVIDIA_MODESET and self._probing:
            return str(privileged.nvidia_modeset())
        # Copies of sysfs pad values with NULs, to the page that the kernel gives as their size.
        return self._real(path).read_text("utf-8", "replace").strip("\0 \t\r\n")

    def names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(self._real(path)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def exists(self, path: str) -> bool:
        return self._real(path).exists()

    def link(self, path: str) -> str | None:
        real = self._real(path)
        return real.readlink().name if real.is_symlink() else None

    def resolve(self, path: str) -> str:
        inside = os.path.relpath(os.path.realpath(self._real(path)), os.path.realpath(self._sysfs))
        return f"/sys/{inside}"

    def can_probe(self) -> bool:
        return self._probing

    def write(self, path: str, value: str) -> None:
        privileged.write(str(self._real(path)), value)

    def is_open(self, node: str) -> bool:
        return self.can_probe() and bool(privileged.is_open(node))

    def holders(self, nodes: Sequence[str]) -> list[Holder]:
        if self._probing:
            return [Holder(*each) for each in holders.of_every_process(list(nodes), os.getpid())]
        return holders.of_visible_processes(nodes) if self._sysfs == Path("/sys") else []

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
        return LibraryNvml(address) if self._sysfs == Path("/sys") else None

    def pinned_processes(self, cpus: Sequence[int], within: Sequence[int]) -> list[Holder]:
        return affinity.find_pinned(cpus, within) if self._sysfs == Path("/sys") else []

    def pci_name(self, vendor: str, product: str) -> str | None:
        return pci_ids.product_name(vendor, product)

    def character_device(self, path: str) -> str | None:
        if self._sysfs != Path("/sys"):
            return super().character_device(path)
        # Sysfs lacks links, and the nodes whose module is loaded when they are first opened.
        real = os.path.realpath(path)
        return real if Path(real).is_char_device() else None

    def kubelet_cpus(self, directory: str) -> frozenset[int]:
        if self._sysfs != Path("/sys"):
            return frozenset()
        try:
            try:
                return kubelet.managed_cpus(Path(directory, kubelet.STATE).read_bytes())
            except PermissionError:  # The kubelet keeps it for root alone.
                if not self._probing:
                    raise
                return frozenset(privileged.kubelet_cpus(directory))
        except FileNotFoundError:
            return frozenset()

    def has_tool(self, name: str) -> bool:
        """A copy of sysfs says nothing of this machine's programs."""
        return self._sysfs == Path("/sys") and name in tools.TOOLS and bool(tools.find(name))

    def run(self, name: str, arguments: Sequence[str], *, timeout: float = 60) -> Output:
        return Output(*privileged.run(name, list(arguments), timeout))
