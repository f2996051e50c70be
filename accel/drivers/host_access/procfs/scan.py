"""One pass over every process, for those that have certain devices."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from oslo_privsep.capabilities import CAP_SYS_ADMIN, CAP_SYS_MODULE

from accel.drivers.contract.host import Holder
from accel.drivers.host_access.procfs import containers
from accel.drivers.host_access.procfs.syscalls import DeviceNumber, cached_stat, share_descriptors

# The kernel gives its first namespaces fixed numbers.
HOST_PIDS, HOST_USERS = "pid:[4026531836]", "user:[4026531837]"
ENDED = (errno.ENOENT, errno.ESRCH, errno.EINVAL)
"""What the files of a process that is ending give."""
MAPPING = re.compile(rb"^0*(\w+)-0*(\w+) ...(.) \w+ (\S+ [0-9]+) +(/.*)", re.MULTILINE)


class HolderScan:
    """Devices are matched by number, because a container has its own nodes, under any name."""

    def __init__(self, wanted: Mapping[DeviceNumber, str], agent: int, *, strict: bool) -> None:
        """Unless it is `strict`, it passes over the processes that it may not examine."""
        self._wanted, self._agent, self._strict = wanted, agent, strict
        self._given: dict[str, set[DeviceNumber] | None] = {}
        self.pid = 0
        """The process that is being examined."""

    def run(self) -> list[Holder]:
        if self._strict:
            _require_full_view()
        found: list[Holder] = []
        for self.pid in sorted(int(name) for name in os.listdir("/proc") if name.isdecimal()):
            for task in _tasks(self.pid):
                try:
                    found += self._examine(task)
                except OSError as error:
                    # The links of a process that has just ended give EACCES.
                    if self._strict and error.errno not in ENDED and os.path.exists(task):
                        raise
        return list(dict.fromkeys(found))

    def _examine(self, task: str) -> list[Holder]:
        opened = {*self._descriptors(task), *_mappings(task)} & self._wanted.keys()
        namespace = os.readlink(f"{task}/ns/mnt")
        is_first = namespace not in self._given
        if not (opened or is_first):
            return []

        has_own_users = _namespace(task, "user") not in (HOST_USERS, None)
        status = Path(task, "status").read_text("utf-8", "replace")
        fields = dict(re.findall(r"^(PPid|CapBnd):\t(\w+)$", status, re.MULTILINE))
        command = Path(f"/proc/{self.pid}/comm").read_text("utf-8", "replace").removesuffix("\n")
        if is_first:
            self._given[namespace] = containers.given_nodes(task, has_own_users=has_own_users)
        given, bounds = self._given[namespace], int(fields["CapBnd"], 16)

        # A privileged container gets every capability and every node, the kernel's log included.
        is_privileged = bounds >> CAP_SYS_MODULE & 1 and containers.KMSG in (given or ())
        # A container's first process stands for it.
        unopened = given - opened if given and is_first and not is_privileged else set()
        in_container = given is not None or _namespace(task, "pid") not in (HOST_PIDS, None)
        is_admin = bounds >> CAP_SYS_ADMIN & 1 and not has_own_users
        return [
            Holder(
                self.pid,
                command,
                node,
                opened=device in opened,
                ours=self.pid == self._agent or os.getpid() in (self.pid, int(fields["PPid"])),
                in_container=in_container,
                confined=in_container and not is_admin,
            )
            for device, node in self._wanted.items()
            if device in opened or device in unopened
        ]

    def _descriptors(self, task: str) -> Iterator[DeviceNumber]:
        for number in os.listdir(f"{task}/fd"):
            with suppress(FileNotFoundError):  # It has been closed.
                device = _device_behind(f"{task}/fd/{number}")
                if device and device in self._wanted:
                    info = Path(task, "fdinfo", number).read_text("latin-1")
                    # O_PATH opens nothing, and needs no permission.
                    if not int(info.split("flags:")[1].split()[0], 8) & os.O_PATH:
                        yield device


def _require_full_view() -> None:
    """A /proc that hides processes looks like a host where nobody has the device."""
    if _namespace("/proc/self", "pid") not in (HOST_PIDS, None):
        raise PermissionError(
            errno.EACCES, "/proc lacks the host's processes; run the agent in their PID namespace"
        )
    try:
        os.readlink("/proc/1/ns/mnt")
    except OSError as error:
        raise PermissionError(
            errno.EACCES,
            "/proc hides other users' processes; the privileged helper needs CAP_SYS_PTRACE",
        ) from error


def _namespace(task: str, kind: str) -> str | None:
    """None if the kernel was built without namespaces of that kind."""
    try:
        return os.readlink(f"{task}/ns/{kind}")
    except FileNotFoundError:
        return None


def _tasks(pid: int) -> list[str]:
    """The directory of one thread for each table of open files that the process has."""
    try:
        threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        threads = [pid]  # Examining it tells whether it has ended, or is closed to us.
    distinct: list[int] = []
    for thread in threads:
        if not any(share_descriptors(thread, other) for other in distinct[:2]):
            distinct.append(thread)
    # Unlike /proc/PID/task/TID, this unlisted directory has map_files.
    return [f"/proc/{thread}" for thread in distinct]


def _mappings(task: str) -> Iterator[DeviceNumber]:
    """A mapping keeps a device open after its descriptor has been closed."""
    files = {
        inode: f"{task}/map_files/{start.decode()}-{end.decode()}"
        for start, end, sharing, inode, path in MAPPING.findall(Path(task, "maps").read_bytes())
        if sharing == b"s" or path.startswith(b"/dev/")  # That leaves out the many libraries.
    }
    for link in files.values():
        with suppress(FileNotFoundError):  # It has been unmapped.
            if device := _device_behind(link):
                yield device


def _device_behind(link: str) -> DeviceNumber | None:
    """Reading the link fails if the process is closed to us, and touches no file system."""
    try:
        if not os.readlink(link).startswith("/"):
            return None  # A socket, a pipe or the like.
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    try:
        return cached_stat(link, follow=True).device
    except OSError:
        return None  # It is on another user's FUSE mount, or on a stale NFS one.
