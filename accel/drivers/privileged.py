"""The privileged helper's calls, which run as root in the oslo.privsep daemon.

The daemon starts on first use and ends with the agent. Each call checks its own arguments, and
returns no more than the agent needs. The NVIDIA driver adds more calls to the same `context`, in
`nvidia/kernel_log.py`, `nvidia/nodes.py` and `nvidia/nvml.py`.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import shlex
import shutil
import stat
import struct
import subprocess
import sysconfig
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import IO, Any

from oslo_config import cfg
from oslo_privsep import capabilities, priv_context

from accel.drivers.contract.driver import InUse
from accel.drivers.contract.host import Holder, Output
from accel.drivers.host_access import device_nodes, dfl_abi, kubelet, pci, sysfs, tools, usage
from accel.drivers.host_access.procfs import holders

context = priv_context.PrivContext(
    "accel",
    cfg_section="accel_privileged",
    pypath=f"{__name__}.context",
    capabilities=[
        capabilities.CAP_CHOWN,  # With CAP_MKNOD, to create NVIDIA's nodes.
        capabilities.CAP_DAC_OVERRIDE,  # To open attributes, nodes and others' /proc entries.
        capabilities.CAP_MKNOD,
        capabilities.CAP_SYSLOG,  # To read Xids from the kernel's log.
        capabilities.CAP_SYS_ADMIN,  # To change MIG, and see which file a process has mapped.
        capabilities.CAP_SYS_MODULE,  # To load the modules that are listed.
        capabilities.CAP_SYS_PTRACE,  # To see others' open files. It attaches to no process.
    ],
)
# A call that the kernel blocks keeps its thread, and must not hold up the other devices.
cfg.CONF.set_default("thread_pool_size", 64, context.cfg_section)
STOP_TIMEOUT = 5

SYSFS = sysfs.SYSFS
PCI_FUNCTION = rf"devices/.+/(?P<function>{tools.ADDRESS})"
# A drive goes back to the driver that it was found on, which may be a user-space one.
DRIVERS = (
    r"[a-z0-9_-]*vfio[a-z0-9_-]*|pci-stub|uio_pci_generic|igb_uio|nvme|nvidia|dfl-pci|xocl|xclmgmt"
)
WRITABLE = {
    r"devices/.+/mdev_supported_types/[^/]+/create": tools.UUID,
    rf"devices/.+/{tools.UUID}/remove": "1",
    rf"{PCI_FUNCTION}/driver_override": rf"\n|{DRIVERS}",
    rf"{PCI_FUNCTION}/reset": "1",
    # Never 0, and the kernel refuses any other change: VFs that are there stay.
    rf"{PCI_FUNCTION}/sriov_numvfs": "[1-9][0-9]*",
    rf"{PCI_FUNCTION}/nvidia/current_vgpu_type": "[0-9]+",
    r"bus/pci/drivers_probe": tools.ADDRESS,
    r"bus/pci/drivers/[^/]+/unbind": rf"(?P<function>{tools.ADDRESS})",
}
"""The sysfs attributes that may be written, each with the values that it may be given."""
PROBED = re.compile(r"/dev/(vfio/[0-9]+|dfl-port\.[0-9]+)")
DISK = re.compile(r"/dev/[a-z][a-z0-9]*")
# udev probes a disk afresh whenever it has been open for writing.
DISK_ACCESS = os.O_RDONLY | os.O_NONBLOCK
NVME_CLASS = Path("/sys/class/nvme")
FME = re.compile(r"/dev/dfl-fme\.[0-9]+")
IOCTLS = {dfl_abi.PORT_RESET: re.compile(r"/dev/dfl-port\.[0-9]+"), dfl_abi.PORT_RELEASE: FME}


class PrivilegedHost(sysfs.SysfsHost):
    """A `Host` that makes the calls below for whatever needs root.

    In the agent those go to the helper. The helper uses one too, to check that a device is idle.
    Without `probing`, it opens no nodes, and reads only what its own user may.
    """

    def __init__(self, root: Path = sysfs.SYSFS, *, probing: bool = True) -> None:
        super().__init__(root)
        self._probing = probing and self._is_live

    def can_probe(self) -> bool:
        return self._probing

    def read(self, path: str) -> str:
        if path == device_nodes.NVIDIA_MODESET and self._probing:
            return str(nvidia_modeset())
        return super().read(path)

    def write(self, path: str, value: str) -> None:
        write(str(self._real_path(path)), value)

    def is_open(self, node: str) -> bool:
        return self.can_probe() and bool(is_open(node))

    def holders(self, nodes: Sequence[str]) -> list[Holder]:
        if self._probing:
            return [Holder(*fields) for fields in find_holders(list(nodes), os.getpid())]
        return holders.of_visible_processes(nodes) if self._is_live else []

    def has_tool(self, name: str) -> bool:
        return self._is_live and name in tools.TOOLS and bool(tools.find(name))

    def run(self, name: str, arguments: Sequence[str], *, timeout: float = 60) -> Output:
        return Output(*run(name, list(arguments), timeout))


def use_own_helper() -> None:
    """Make privsep start this installation's accel-privsep, which root's PATH may lack."""
    command = [os.path.join(sysconfig.get_path("scripts"), "accel-privsep")]
    # If root's agent was itself started through sudo, that SUDO_UID must not become the caller.
    prefix = ["sudo", "--non-interactive"] if os.geteuid() else ["env", "--unset=SUDO_UID"]
    cfg.CONF.set_default("helper_command", shlex.join(prefix + command), context.cfg_section)


def stop_helper() -> None:
    """End the helper, if it runs, and wait for that. systemd would kill one that is left."""
    # On a thread, since a call that hangs in the kernel keeps the helper alive.
    stopping = threading.Thread(target=context.stop, daemon=True)
    stopping.start()
    stopping.join(STOP_TIMEOUT)


def caller_uid() -> int:
    """Return the user id of the agent that started the helper."""
    return int(os.environ.get("SUDO_UID", os.getuid()))


def _require(allowed: object, what: str) -> None:
    """Raise PermissionError about `what` unless `allowed` is true."""
    if not allowed:
        raise tools.refusal(what)


@context.entrypoint
def write(path: str, value: str) -> None:
    """Write a value to a sysfs attribute, if WRITABLE allows it and the device is not in use."""
    real = Path(os.path.realpath(path))
    inside = os.path.relpath(real, SYSFS)
    for path_pattern, value_pattern in WRITABLE.items():
        attribute, given = re.fullmatch(path_pattern, inside), re.fullmatch(value_pattern, value)
        if attribute:
            break
    if not (attribute and given):
        raise tools.refusal(f"writing {value!r} to {real}")
    if real.name in ("reset", "unbind", "remove"):
        # The function's address is in the path for a reset, and in the value for an unbind.
        _require_idle(real, (attribute.groupdict() | given.groupdict()).get("function"))
    with open(os.open(real, os.O_WRONLY), "wb", buffering=0) as file:
        file.write(value.encode())


def _require_idle(attribute: Path, address: str | None) -> None:
    """Raise InUse if the host or a guest uses the device that `attribute` resets or removes.

    The kernel does not check. `address` is the PCI function's, or None for an mdev.
    """
    host, use = PrivilegedHost(SYSFS), None
    try:
        if address is None:
            pci.require_closed(host, f"/sys/{attribute.parent.relative_to(SYSFS)}", "it")
        else:
            function = pci.Function(host, address)
            for each in (function, *function.vfs().values()):
                each.require_unused()
            # A stuck FPGA is rebound with its idle VFs.
            use = function.why_unassignable() or usage.why_host_needs(function, vfs_count=False)
    except InUse as error:
        use = str(error)
    if use:
        raise InUse(tools.refusal(f"writing {attribute}: {use}").strerror)


@context.entrypoint
def nvidia_modeset() -> str:
    """Return nvidia-drm's `modeset` parameter, which only root may read."""
    return Path(device_nodes.NVIDIA_MODESET).read_text().strip()


@context.entrypoint
def find_holders(nodes: list[str], agent: int) -> list[tuple[Any, ...]]:
    """Return the fields of each Holder of the nodes. `agent` is the pid to report as ours."""
    return [astuple(holder) for holder in holders.of_every_process(nodes, agent)]


@context.entrypoint
def is_open(node: str) -> bool:
    """Return whether a process holds a VFIO group, an FPGA port or a disk."""
    disk = DISK.fullmatch(node) and Path(node).is_block_device()
    _require(disk or PROBED.fullmatch(node), f"opening {node}")
    return _is_held(node, DISK_ACCESS if disk else os.O_RDWR)


def _is_held(node: str, access: int) -> bool:
    """Return whether an exclusive open of the node fails with EBUSY."""
    try:
        os.close(os.open(node, access | os.O_EXCL))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return True
    return False


def _require_namespaces_unused(controller: str) -> None:
    """Raise PermissionError if a disk of the NVMe controller is mounted or otherwise held."""
    for entry in os.listdir(NVME_CLASS / os.path.basename(controller)):
        # With multipath, the path nvme1c0n2 is the disk nvme1n2.
        if found := re.fullmatch(r"(nvme[0-9]+)(?:c[0-9]+)?(n[0-9]+)", entry):
            disk = f"/dev/{found[1]}{found[2]}"
            _require(not _is_held(disk, DISK_ACCESS), f"erasing {controller}: {disk} is in use")


@context.entrypoint
def ioctl(node: str, request: int, argument: int | None) -> None:
    """Reset or release an Intel FPGA's port. Any other ioctl is refused."""
    _require(request in IOCTLS and IOCTLS[request].fullmatch(node), f"ioctl {request:#x} on {node}")
    with open(node, "r+b", buffering=0) as device:
        fcntl.ioctl(device, request, 0 if argument is None else ctypes.c_int(argument))


@context.entrypoint
def kubelet_cpus(directory: str) -> list[int]:
    """Return the CPUs in the state file of a kubelet's CPU manager, and nothing else of it."""
    file = os.path.join(directory, kubelet.STATE)
    with _open_regular_file(file, 0, f"reading {file}, which is not a file of root's") as state:
        return sorted(kubelet.managed_cpus(state.read(1 << 24)))


def _open_callers_image(file: str) -> AbstractContextManager[IO[bytes]]:
    """Open a cached bitstream that the agent's user owns, and so could read without root."""
    _require(re.fullmatch(tools.CACHED_IMAGE, file), f"programming from {file}")
    what = f"programming from {file}, which is not a file of the agent's user"
    return _open_regular_file(file, caller_uid() or None, what)


@contextmanager
def _open_regular_file(file: str, owner: int | None, what: str) -> Iterator[IO[bytes]]:
    """Open a regular file for reading, or refuse `what` if it is none or `owner` is not its uid."""
    # Merely opening a device or a pipe has effects, so it is first held without being opened.
    held = os.open(file, os.O_PATH | os.O_NOFOLLOW)
    try:
        found = os.fstat(held)
        _require(stat.S_ISREG(found.st_mode) and owner in (None, found.st_uid), what)
        with open(f"/proc/self/fd/{held}", "rb") as opened:
            yield opened
    finally:
        os.close(held)


def _private_copy(stack: ExitStack, file: str) -> str:
    """Copy a bitstream to a directory of root's until `stack` closes, and return the path.

    A tool opens its file by name, which the agent could point elsewhere after the check.
    """
    with _open_callers_image(file) as image:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="accel-"))
        with open(os.path.join(directory, os.path.basename(file)), "wb") as copy:
            shutil.copyfileobj(image, copy)
    return copy.name


@context.entrypoint
def reconfigure(node: str, port: int, file: str, offset: int) -> None:
    """Program an Intel FPGA's port with the file's bytes from `offset` on."""
    _require(FME.fullmatch(node), f"programming {node}")
    with (
        _open_callers_image(file) as image,
        # Mapped, so that no image is too large; privately, because ctypes wants it writable.
        mmap.mmap(image.fileno(), 0, access=mmap.ACCESS_COPY) as data,
        open(node, "r+b", buffering=0) as device,
    ):
        address = ctypes.addressof(ctypes.c_char.from_buffer(data, offset))
        size = struct.calcsize(dfl_abi.PORT_PR_ARGUMENT)
        argument = struct.pack(dfl_abi.PORT_PR_ARGUMENT, size, 0, port, len(data) - offset, address)
        fcntl.ioctl(device, dfl_abi.PORT_PR, bytearray(argument))


@context.entrypoint
def run(name: str, arguments: list[str], timeout: float) -> tuple[int, str, str]:
    """Run a program that `tools.TOOLS` allows, and return its exit status, stdout and stderr."""
    allowed = name in tools.TOOLS and tools.TOOLS[name].allows(arguments)
    _require(allowed, f"running {shlex.join([name, *arguments])}")
    if name == "nvme" and arguments[0] in ("sanitize", "format"):
        _require_namespaces_unused(arguments[1])
    if name == "nvme" and arguments[0] == "read":
        _require(not _is_held(arguments[1], DISK_ACCESS), f"reading {arguments[1]}: it is in use")
    if name == "blkdiscard":
        _require(not _is_held(arguments[1], DISK_ACCESS), f"erasing {arguments[1]}: it is in use")
    program = tools.find(name)
    if program is None:
        raise FileNotFoundError(errno.ENOENT, f"{name} is not installed")
    try:
        with ExitStack() as stack:
            images = (each for each in arguments if re.fullmatch(tools.CACHED_IMAGE, each))
            copies = {each: _private_copy(stack, each) for each in images}
            done = subprocess.run(
                [program, *(copies.get(each, each) for each in arguments)],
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
