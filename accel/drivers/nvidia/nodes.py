"""Creates NVIDIA's device nodes, which its kernel modules leave to user space."""

import errno
import os
import re
import stat
from pathlib import Path

from accel.drivers import privileged
from accel.drivers.host_access import tools
from accel.drivers.host_access.procfs.holders import NVIDIA_MAJOR

PROC = Path("/proc")
DEV = Path("/dev")
CONTROL_MINOR = 255
UVM_MINORS = {"nvidia-uvm": 0, "nvidia-uvm-tools": 1}


def mig_minors() -> dict[str, int]:
    """Return the minor number of each MIG capability, by names such as `gpu0/gi3/ci0`."""
    table = (PROC / "driver/nvidia-caps/mig-minors").read_text()
    rows = re.findall(r"^(gpu\S+)/access ([0-9]+)$", table, re.MULTILINE)
    return {name: int(minor) for name, minor in rows}


@privileged.context.entrypoint
def make(paths: list[str]) -> None:
    """Create the nodes that are missing, with the owner and mode that the driver asks for."""
    for path in paths:
        name = path.removeprefix("/dev/")
        node, (device, settings) = DEV / name, _number_and_settings(name)
        if node.is_char_device() and node.stat().st_rdev == device:
            continue
        if 0 in (settings.get("ModifyDeviceFiles"), settings.get("DeviceFileModify")):
            why = f"{path} is missing, and the nvidia module is set to leave its creation to you"
            raise OSError(errno.ENOENT, why)
        node.parent.mkdir(exist_ok=True)
        # Cards share the control nodes, so another bind may be making this one too.
        fresh = node.with_name(f".{node.name}-{os.urandom(4).hex()}")
        os.mknod(fresh, stat.S_IFCHR, device)
        fresh.chmod(settings.get("DeviceFileMode", 0o666))
        os.chown(fresh, settings.get("DeviceFileUID", 0), settings.get("DeviceFileGID", 0))
        fresh.replace(node)


def _number_and_settings(name: str) -> tuple[int, dict[str, int]]:
    """Return a node's device number, and the owner and mode that the driver wants for it.

    `name` is relative to /dev. Raise PermissionError unless it is a node that accel hands out.
    """
    if name in UVM_MINORS:
        return os.makedev(_major_number("nvidia-uvm"), UVM_MINORS[name]), {}
    if found := re.fullmatch(r"nvidia(?:ctl|([0-9]{1,3}))", name):
        minor = int(found[1] or CONTROL_MINOR)
        return os.makedev(NVIDIA_MAJOR, minor), _read_settings("params")
    if name.startswith("nvidia-caps/"):
        # Only instances: the other capabilities would let their holder repartition every card.
        for capability, minor in mig_minors().items():
            if name == f"nvidia-caps/nvidia-cap{minor}":
                file = f"capabilities/{capability.replace('/', '/mig/', 1)}/access"
                return os.makedev(_major_number("nvidia-caps"), minor), _read_settings(file)
    raise tools.refusal(f"creating /dev/{name}")


def _major_number(module: str) -> int:
    """Return a module's major device number. It loads nvidia-uvm if need be."""

    def registered() -> re.Match[str] | None:
        return re.search(rf"^ *([0-9]+) {module}$", (PROC / "devices").read_text(), re.MULTILINE)

    if module == "nvidia-uvm" and not registered():
        privileged.run("modprobe", [module], 60)
    if found := registered():
        return int(found[1])
    raise OSError(errno.ENODEV, f"the kernel has no {module} devices; try `modprobe {module}`")


def _read_settings(file: str) -> dict[str, int]:
    """Return the `Key: number` lines of a file under /proc/driver/nvidia."""
    text = (PROC / "driver/nvidia" / file).read_text()
    return {key: int(value) for key, value in re.findall(r"^(\w+): ([0-9]+)$", text, re.MULTILINE)}
