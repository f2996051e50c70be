"""What runs as root, in the oslo.privsep daemon. Each call checks its own arguments."""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import shlex
import struct
import subprocess
import sysconfig
from pathlib import Path

from oslo_config import cfg
from oslo_privsep import capabilities, priv_context

from accel.drivers import tools
from accel.drivers.intel_fpga import abi

context = priv_context.PrivContext(
    "accel",
    cfg_section="accel_privileged",
    pypath=f"{__name__}.context",
    capabilities=[
        capabilities.CAP_DAC_OVERRIDE,
        capabilities.CAP_SYS_ADMIN,
        capabilities.CAP_SYS_MODULE,
    ],
)
# A call that the kernel blocks keeps its thread, and must not hold up the other devices.
cfg.CONF.set_default("thread_pool_size", 64, context.cfg_section)

PCI_FUNCTION = rf"/sys/devices/.+/{tools.ADDRESS}"
WRITABLE = re.compile(
    r"/sys/devices/.+/mdev_supported_types/[^/]+/create"
    r"|/sys/devices/.+/[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}/remove"
    rf"|{PCI_FUNCTION}/(driver_override|reset|sriov_numvfs)"
    rf"|{PCI_FUNCTION}/nvidia/current_vgpu_type"
    r"|/sys/bus/pci/(drivers_probe|drivers/[^/]+/unbind)"
)
PROBED = re.compile(r"/dev/(vfio/[0-9]+|dfl-port\.[0-9]+)")
DISK = re.compile(r"/dev/[a-z][a-z0-9]*")
# udev probes a disk afresh whenever it has been open for writing.
DISK_ACCESS = os.O_RDONLY | os.O_NONBLOCK
NVME_CLASS = Path("/sys/class/nvme")
FME = re.compile(r"/dev/dfl-fme\.[0-9]+")
IOCTLS = {abi.PORT_RESET: re.compile(r"/dev/dfl-port\.[0-9]+"), abi.PORT_RELEASE: FME}


def use_own_helper() -> None:
    """Start the daemon from this installation, which root's PATH need not lead to."""
    command = [os.path.join(sysconfig.get_path("scripts"), "privsep-helper")]
    for file in getattr(cfg.CONF, "config_file", None) or ():
        command += ["--config-file", file]
    sudo = ["sudo", "--non-interactive"] if os.geteuid() else []
    cfg.CONF.set_default("helper_command", shlex.join(sudo + command), context.cfg_section)


def _require(allowed: object, what: str) -> None:
    if not allowed:
        raise PermissionError(errno.EPERM, f"accel's privileged helper does not allow {what}")


@context.entrypoint
def write(path: str, value: str) -> None:
    real = os.path.realpath(path)
    _require(WRITABLE.fullmatch(real), f"writing {real}")
    with open(os.open(real, os.O_WRONLY), "wb", buffering=0) as file:
        file.write(value.encode())


@context.entrypoint
def is_open(node: str) -> bool:
    disk = DISK.fullmatch(node) and Path(node).is_block_device()
    _require(disk or PROBED.fullmatch(node), f"opening {node}")
    return _is_held(node, DISK_ACCESS if disk else os.O_RDWR)


def _is_held(node: str, access: int) -> bool:
    try:
        os.close(os.open(node, access | os.O_EXCL))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return True
    return False


def _require_unused(controller: str) -> None:
    """Every namespace must open exclusively, which none does that has a mounted partition."""
    for entry in os.listdir(NVME_CLASS / os.path.basename(controller)):
        # With multipath, the path nvme1c0n2 is the disk nvme1n2.
        if found := re.fullmatch(r"(nvme[0-9]+)(?:c[0-9]+)?(n[0-9]+)", entry):
            disk = f"/dev/{found[1]}{found[2]}"
            _require(not _is_held(disk, DISK_ACCESS), f"erasing {controller}: {disk} is in use")


@context.entrypoint
def ioctl(node: str, request: int, argument: int | None) -> None:
    _require(request in IOCTLS and IOCTLS[request].fullmatch(node), f"ioctl {request:#x} on {node}")
    with open(node, "r+b", buffering=0) as device:
        fcntl.ioctl(device, request, 0 if argument is None else ctypes.c_int(argument))


@context.entrypoint
def reconfigure(node: str, port: int, file: str, offset: int) -> None:
    _require(FME.fullmatch(node), f"programming {node}")
    _require(re.fullmatch(tools.CACHED_IMAGE, file), f"programming from {file}")
    with (
        open(os.open(file, os.O_RDONLY | os.O_NOFOLLOW), "rb") as image,
        # Mapped, so that no image is too large; privately, because ctypes wants it writable.
        mmap.mmap(image.fileno(), 0, access=mmap.ACCESS_COPY) as data,
        open(node, "r+b", buffering=0) as device,
    ):
        address = ctypes.addressof(ctypes.c_char.from_buffer(data, offset))
        size = struct.calcsize(abi.PORT_PR_ARGUMENT)
        argument = struct.pack(abi.PORT_PR_ARGUMENT, size, 0, port, len(data) - offset, address)
        fcntl.ioctl(device, abi.PORT_PR, bytearray(argument))


@context.entrypoint
def run(name: str, arguments: list[str], timeout: float) -> tuple[int, str, str]:
    allowed = name in tools.TOOLS and tools.TOOLS[name].allows(arguments)
    _require(allowed, f"running {shlex.join([name, *arguments])}")
    if name == "nvme" and arguments[0] in ("sanitize", "format"):
        _require_unused(arguments[1])
    program = tools.find(name)
    if program is None:
        raise FileNotFoundError(errno.ENOENT, f"{name} is not installed")
    try:
        done = subprocess.run(
            [program, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env={"PATH": os.pathsep.join(tools.DIRECTORIES), "LC_ALL": "C"},
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError(errno.ETIMEDOUT, f"{name} took more than {timeout:g} s") from None
    return done.returncode, done.stdout, done.stderr
