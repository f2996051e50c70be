"""An in-memory /sys, /proc and /dev, which the simulated cards fill."""

import errno
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from accel.drivers import Output
from accel.drivers.contract.host import Holder
from accel.drivers.contract.nvml import Nvml


class WouldBlock(Exception):
    """The kernel would wait here until the device is closed."""


def os_error(number: int, path: str | None = None) -> OSError:
    return OSError(number, os.strerror(number), path)


@dataclass
class File:
    """A sysfs attribute. An int in place of the text is the errno that reading it gives."""

    text: str | int = errno.EACCES
    write: Callable[[str], None] | None = None


@dataclass
class Node:
    """A device node, with its ioctl handlers."""

    holders: list[str]
    """It is open if Machine.opened lists any of these."""
    ioctls: dict[int, Callable[[int | None], None]] = field(default_factory=dict)
    reconfigure: Callable[[int, bytes], None] | None = None


Program = Callable[[Sequence[str]], Output | None]
"""One card's handler for a command-line tool. It returns None if another card is meant."""


class Tree:
    """The files, links, device nodes and tools that one state of a machine presents."""

    def __init__(self) -> None:
        self.files: dict[str, File] = {}
        self.links: dict[str, str] = {}
        self.children: dict[str, set[str]] = defaultdict(set)
        self.nodes: dict[str, Node] = {}
        self.tools: dict[str, list[Program]] = defaultdict(list)
        self.nvml: dict[str, Nvml] = {}
        self.holders: list[Holder] = []
        self.pci_names: dict[tuple[str, str], str] = {}
        """What `pci.ids` calls each vendor and product."""
        self.vfio_aliases = [("vfio_pci:v*d*sv*sd*bc*sc*i*", "vfio_pci")]
        self.waiting: set[str] = set()
        """The mdevs whose removal has begun and not ended."""

    def add(
        self, path: str, text: str | int = errno.EACCES, write: Callable[[str], None] | None = None
    ) -> None:
        """Add a file with this text (or errno), and a handler for writes if it is writable."""
        self.files[path] = File(text, write)
        self.add_entry(path)

    def add_attributes(self, directory: str, values: dict[str, object]) -> None:
        """Add a read-only file to the directory for each name and value."""
        for name, value in values.items():
            self.add(f"{directory}/{name}", str(value))

    def add_link(self, path: str, target: str) -> None:
        self.links[path] = target
        self.add_entry(path)

    def add_device(self, path: str, node: str | None = None) -> None:
        """Add a device that a driver has made, with its node under /dev if it has one."""
        self.add(f"{path}/uevent", f"DEVNAME={node.removeprefix('/dev/')}" if node else "")
        if node and f"{path}/dev" not in self.files:
            self.add(f"{path}/dev", f"240:{len(self.files)}")

    def add_iommu_group(self, path: str, name: str, shared: str | None, *, vfio: bool) -> None:
        """Put the device at `path` in an IOMMU group: its own, or the one named `shared`."""
        number = zlib.crc32((shared or name).encode())
        self.add_link(f"{path}/iommu_group", f"/sys/kernel/iommu_groups/{number}")
        self.add_link(f"/sys/kernel/iommu_groups/{number}/devices/{name}", path)
        if vfio:
            self.add_entry(f"{path}/vfio-dev/vfio{zlib.crc32(name.encode())}")
            node = f"/dev/vfio/{number}"
            self.nodes.setdefault(node, Node([node])).holders.append(name)

    def add_entry(self, path: str) -> None:
        """List the path in its parent directory, creating the directories above it."""
        parent, _, name = path.rpartition("/")
        if name and name not in self.children[parent]:
            self.children[parent].add(name)
            self.add_entry(parent)

    def resolve(self, path: str) -> str:
        """Return the path with its symbolic links followed."""
        real = ""
        for part in path.strip("/").split("/"):
            real = self.links.get(f"{real}/{part}", f"{real}/{part}")
        return real

    def exists(self, path: str) -> bool:
        parent, _, name = self.resolve(path).rpartition("/")
        return name in self.children.get(parent, ())

    def file(self, path: str) -> File:
        """Return the file at the path, or raise ENOENT."""
        if file := self.files.get(self.resolve(path)):
            return file
        raise os_error(errno.ENOENT, path)

    def node(self, path: str) -> Node:
        """Return the device node at the path, or raise ENOENT."""
        if node := self.nodes.get(path):
            return node
        raise os_error(errno.ENOENT, path)
