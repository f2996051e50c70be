"""A file system of computed attributes, which a simulated kernel fills."""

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
    """The kernel would wait here for a user of the device to let go."""


def os_error(number: int, path: str | None = None) -> OSError:
    return OSError(number, os.strerror(number), path)


@dataclass
class File:
    """An int in place of the text is the errno that reading it gives."""

    text: str | int = errno.EACCES
    write: Callable[[str], None] | None = None


@dataclass
class Node:
    holders: list[str]
    """It is open if Machine.opened lists any of these."""
    ioctls: dict[int, Callable[[int | None], None]] = field(default_factory=dict)
    reconfigure: Callable[[int, bytes], None] | None = None


Program = Callable[[Sequence[str]], Output | None]
"""One card's part in a tool. None means that the arguments are not about this card."""


class Tree:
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
        self.files[path] = File(text, write)
        self.enter(path)

    def attributes(self, directory: str, values: dict[str, object]) -> None:
        for name, value in values.items():
            self.add(f"{directory}/{name}", str(value))

    def link(self, path: str, target: str) -> None:
        self.links[path] = target
        self.enter(path)

    def device(self, path: str, node: str | None = None) -> None:
        """Show a device that a driver has made, with its node under /dev if it has one."""
        self.add(f"{path}/uevent", f"DEVNAME={node.removeprefix('/dev/')}" if node else "")
        if node and f"{path}/dev" not in self.files:
            self.add(f"{path}/dev", f"240:{len(self.files)}")

    def iommu_group(self, path: str, name: str, shared: str | None, *, vfio: bool) -> None:
        number = zlib.crc32((shared or name).encode())
        self.link(f"{path}/iommu_group", f"/sys/kernel/iommu_groups/{number}")
        self.link(f"/sys/kernel/iommu_groups/{number}/devices/{name}", path)
        if vfio:
            self.enter(f"{path}/vfio-dev/vfio{zlib.crc32(name.encode())}")
            node = f"/dev/vfio/{number}"
            self.nodes.setdefault(node, Node([node])).holders.append(name)

    def enter(self, path: str) -> None:
        parent, _, name = path.rpartition("/")
        if name and name not in self.children[parent]:
            self.children[parent].add(name)
            self.enter(parent)

    def resolve(self, path: str) -> str:
        real = ""
        for part in path.strip("/").split("/"):
            real = self.links.get(f"{real}/{part}", f"{real}/{part}")
        return real

    def exists(self, path: str) -> bool:
        parent, _, name = self.resolve(path).rpartition("/")
        return name in self.children.get(parent, ())

    def file(self, path: str) -> File:
        if file := self.files.get(self.resolve(path)):
            return file
        raise os_error(errno.ENOENT, path)

    def node(self, path: str) -> Node:
        if node := self.nodes.get(path):
            return node
        raise os_error(errno.ENOENT, path)
