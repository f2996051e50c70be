"""Mediated devices, for any simulated parent."""

import errno
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from accel.sim.pci_bus import Bus
from accel.sim.sysfs_tree import os_error

UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\n?", re.IGNORECASE)


@dataclass(kw_only=True)
class MdevParent:
    """The mdevs of a PCI function, and their sysfs interface."""

    mdevs: dict[str, str] = field(default_factory=dict)
    """Each one's type, by UUID."""
    removing: list[str] = field(default_factory=list)

    def add_mdevs(self, bus: Bus, path: str, types: Mapping[str, Mapping[str, object]]) -> None:
        """Add the mdev types and the existing mdevs under `path`.

        `types` holds each type's attributes, `available_instances` among them.
        """
        tree, listed = bus.tree, f"{path}/mdev_supported_types"
        tree.add_link(f"/sys/class/mdev_bus/{path.rpartition('/')[2]}", path)
        for name, shown in types.items():
            tree.add_attributes(f"{listed}/{name}", {"device_api": "vfio-pci", **shown})
            create = partial(self._create, bus, name, bool(shown["available_instances"]))
            tree.add(f"{listed}/{name}/create", write=create)
            tree.add_entry(f"{listed}/{name}/devices")
        for mdev, name in self.mdevs.items():
            tree.add_entry(f"{path}/{mdev}")
            if mdev in self.removing:
                tree.waiting.add(mdev)
                continue
            tree.add_link(f"/sys/bus/mdev/devices/{mdev}", f"{path}/{mdev}")
            tree.add_link(f"{listed}/{name}/devices/{mdev}", f"{path}/{mdev}")
            tree.add_link(f"{path}/{mdev}/mdev_type", f"{listed}/{name}")
            tree.add(f"{path}/{mdev}/remove", write=partial(self._remove, mdev))
            tree.add_iommu_group(f"{path}/{mdev}", mdev, None, vfio=True)

    def finish_removals(self, opened: Sequence[str]) -> None:
        """Delete the mdevs that are being removed and are no longer open."""
        for mdev in [name for name in self.removing if name not in opened]:
            self.removing.remove(mdev)
            del self.mdevs[mdev]

    def _create(self, bus: Bus, kind: str, available: bool, value: str) -> None:
        """Handle a write of a UUID to a type's `create` file."""
        if not UUID.fullmatch(value):
            raise os_error(errno.EINVAL)
        name = value.strip().lower()
        if name in bus.tree.waiting or bus.tree.exists(f"/sys/bus/mdev/devices/{name}"):
            raise os_error(errno.EEXIST)
        if not available:
            raise os_error(errno.ENOSPC)
        self.mdevs[name] = kind

    def _remove(self, mdev: str, value: str) -> None:
        """Handle a write to an mdev's `remove` file. It goes once it is closed."""
        if value.strip() != "0":
            self.removing.append(mdev)
