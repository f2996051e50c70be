"""Finds out whether the host or a guest is using a PCI function. It only reads."""

import re
from collections.abc import Iterable

from accel.drivers.contract.host import Host
from accel.drivers.host_access import device_nodes, pci

BLOCK, NET = "/sys/class/block", "/sys/class/net"
IFF_UP = 1


def is_open_in_guest(function: pci.Function) -> bool:
    """Return whether a guest has the function open, for discovery.

    VFIO enables a function only while it is open, so a disabled function's group is not probed:
    that could fail a guest that is just starting. An enabled one is probed, because a host driver
    may have left it enabled.
    """
    host = function.host
    if not function.is_vfio_device():
        return False
    enabled = host.read_optional(f"{function.path}/enable")
    if enabled == "0" or not host.can_probe():
        return enabled not in ("0", None)  # A copy of sysfs may lack the file.
    group = host.link(f"{function.path}/iommu_group")
    return host.is_open(f"/dev/vfio/{group}")


def why_held(host: Host, functions: Iterable[pci.Function]) -> str | None:
    """Return a message that names who holds those functions that are on a host driver, or None."""
    hosted = (each for each in functions if not each.is_vfio_device())
    return device_nodes.why_held(host, {n: each.address for each in hosted for n in each.nodes()})


def why_host_needs(function: pci.Function, *, vfs_count: bool = True) -> str | None:
    """Return why the function must stay on its host driver, such as a mounted disk, or None.

    Enabled VFs are a reason only with `vfs_count`.
    """
    host, path = function.host, function.path
    if function.on_vfio() or not function.exists():
        return None
    if host.read_optional(f"{path}/boot_vga") == "1":
        return f"{function.address} is the host's boot display"
    if vfs_count and (vfs := function.vfs()):
        return f"{function.address} has {len(vfs)} VFs enabled"
    if host.glob(path, "mdev_supported_types/*/devices/*"):
        return f"{function.address} has mediated devices"
    if function.driver() is None:
        return None
    if why := device_nodes.why_kernel_holds(host, path):
        return f"{function.address} cannot leave its driver: {why}"
    # sysfs shows the directory, but only the interfaces of the reader's own namespace.
    if host.exists(f"{path}/net") and not host.names(f"{path}/net"):
        return f"the interface of {function.address} is in another network namespace"
    uses = (
        *(_why_interface_used(host, name) for name in _class_members(function, NET)),
        *(_why_disk_used(host, name) for name in disks(function)),
    )
    return next((f"the host is using {function.address}: {use}" for use in uses if use), None)


def disks(function: pci.Function) -> list[str]:
    """Return the names of the whole disks behind the function.

    With NVMe multipath, the path nvme1c0n2 is the disk nvme1n2.
    """
    found = _class_members(function, BLOCK)
    whole = (name for name in found if not function.host.exists(f"{BLOCK}/{name}/partition"))
    return [re.sub(r"^(nvme[0-9]+)c[0-9]+", r"\1", name) for name in whole]


def _class_members(function: pci.Function, directory: str) -> list[str]:
    """Return the entries of a /sys/class directory whose devices lie below the function."""
    host = function.host
    top = f"{host.resolve(function.path)}/"
    return [n for n in host.names(directory) if host.resolve(f"{directory}/{n}").startswith(top)]


def _why_interface_used(host: Host, name: str) -> str | None:
    """Return how the host uses a network interface (it is up, or enslaved), or None."""
    if master := host.link(f"{NET}/{name}/master"):
        return f"{name} is enslaved to {master}"
    if int(host.read_optional(f"{NET}/{name}/flags") or "0", 16) & IFF_UP:
        return f"{name} is up"
    return None


def _why_disk_used(host: Host, disk: str) -> str | None:
    """Return how the host uses a disk or its partitions (mounted, in an array), or None."""
    path = f"{BLOCK}/{disk}"
    partitions = (name for name in host.names(path) if name.startswith(disk))
    for name in (disk, *partitions):
        if holders := host.names(f"{BLOCK}/{name}/holders"):
            return f"{name} is part of {holders[0]}"
        mounts = [f"/sys/fs/{kind}/{name}" for kind in ("ext4", "xfs", "f2fs")]
        if any(map(host.exists, mounts)) or host.glob("/sys/fs/btrfs", f"*/devices/{name}"):
            return f"{name} is mounted"
    # Swap, ZFS and most other file systems leave no trace in sysfs.
    if host.can_probe() and host.exists(path) and host.is_open(f"/dev/{disk}"):
        return f"{disk} is mounted or held open"
    return None
