"""Finds a device's nodes under /dev, and the processes that hold them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from accel.drivers.contract.driver import DriverError, InUse
from accel.drivers.contract.host import Holder, Host, describe_holders

UDEV = ("systemd-udevd", "(udev-worker)")
NVIDIA_MODESET = "/sys/module/nvidia_drm/parameters/modeset"
"""Only root may read it."""
NVSWITCH_DRIVER = "nvidia-nvswitch"
NVSWITCH_NODES = tuple(f"/dev/nvidia-nvswitch{minor}" for minor in range(64))
"""Nothing shows which is whose, so a holder of any counts for every switch."""


def vfio_nodes(host: Host, path: str) -> list[str]:
    """Return the VFIO nodes of the device at a sysfs path: the group's, then iommufd's."""
    group = host.link(f"{path}/iommu_group")
    own = [f"/dev/vfio/devices/{name}" for name in host.names(f"{path}/vfio-dev")]
    return [f"/dev/vfio/{group}", *own] if group else []


def nvidia_nodes(host: Host, address: str) -> list[str]:
    """Return an NVIDIA card's /dev/nvidiaN. Its driver shows that in /proc, not in sysfs."""
    information = host.read_optional(f"/proc/driver/nvidia/gpus/{address}/information") or ""
    minors = re.findall(r"^Device Minor:\s*([0-9]+)", information, re.MULTILINE)
    return [f"/dev/nvidia{minor}" for minor in minors]


def why_kernel_holds(host: Host, path: str) -> str | None:
    """Return why the kernel itself keeps the device at a sysfs path open, or None.

    With modesetting, nvidia-drm keeps a card open, which no process in /proc shows.
    """
    if host.link(f"{path}/driver") != "nvidia" or not host.glob(path, "drm/card*"):
        return None
    version = host.read_optional("/sys/module/nvidia/version") or ""
    # From this version on, the card's removal makes nvidia-drm close it.
    if [int(number) for number in re.findall("[0-9]+", version)] >= [580, 105]:
        return None
    try:
        if host.read_optional(NVIDIA_MODESET) != "Y":
            return None
    except PermissionError:
        if host.can_probe():
            raise
        return None
    return "nvidia-drm keeps it open; load that with modeset=0, or use driver 580.105 or later"


def child_nodes(host: Host, path: str) -> list[str]:
    """Return the /dev nodes of all the devices below a sysfs directory."""
    nodes: list[str] = []
    for device in _descendants(host, path):
        # With NVMe multipath, the path nvme1c0n2 is opened as the subsystem's disk nvme1n2.
        if found := re.search(r"/nvme([0-9]+)c[0-9]+(n[0-9]+)$", device):
            disk = f"nvme{found[1]}{found[2]}"
            nodes += [f"/dev/{disk}", f"/dev/ng{found[1]}{found[2]}"]
            nodes += child_nodes(host, f"/sys/class/block/{disk}")
        elif host.exists(f"{device}/dev"):
            event = host.read_optional(f"{device}/uevent") or ""
            nodes += [f"/dev/{name}" for name in re.findall(r"^DEVNAME=(.+)", event, re.MULTILINE)]
    return nodes


def _descendants(host: Host, path: str, *, is_device: bool = True) -> Iterator[str]:
    """Yield the sysfs directory of each device below `path`, recursively.

    A device has a uevent file. It lies in its parent, or in a directory named for its class.
    """
    for child in (f"{path}/{name}" for name in host.names(path)):
        entries = host.names(child)
        if not entries or host.link(child):
            continue
        if "uevent" in entries:
            yield child
            yield from _descendants(host, child)
        elif is_device:
            yield from _descendants(host, child, is_device=False)


def find_holders(host: Host, nodes: Sequence[str], what: str) -> list[Holder]:
    """Return the processes that have the nodes, or raise DriverError if that is unknown.

    `what` names the device in the error's message.
    """
    try:
        found = host.holders(nodes) if nodes else []
    except OSError as error:
        raise DriverError(f"cannot tell who is using {what}: {error}") from error
    # udev reads each disk as it appears, and the disk's removal does not wait for that.
    return [h for h in found if not (h.command in UDEV and h.node.startswith("/dev/nvme"))]


def require_unused(
    host: Host, nodes: Sequence[str], what: str, counts: Callable[[Holder], bool] | None = None
) -> None:
    """Raise InUse, naming the nodes' holders, unless it is certain that there are none.

    `what` names the device in the message. With `counts`, only the holders that it accepts matter.
    """
    try:
        found = list(filter(counts, find_holders(host, nodes, what)))
    except DriverError as error:
        raise InUse(str(error)) from error
    if found:
        raise InUse(_held_message(what, found))


def why_held(host: Host, nodes: Mapping[str, str]) -> str | None:
    """Return a message that names who else holds one of the nodes, or None if nobody does.

    `nodes` maps each node to its device's name.
    """
    try:
        found = find_holders(host, list(nodes), next(iter(nodes.values()), ""))
    except DriverError as error:
        return str(error)
    # accel's own processes hold a card only for a moment.
    others = [each for each in found if not each.ours]
    if not others:
        return None
    device = nodes[others[0].node]
    return _held_message(device, [each for each in others if nodes[each.node] == device])


def _held_message(what: str, found: Sequence[Holder]) -> str:
    """Return a message such as "0000:3b:00.0 is still open in 'qemu' (pid 812)"."""
    state = "still open in" if any(each.opened for each in found) else "still given to"
    return f"{what} is {state} {describe_holders(found)}"
