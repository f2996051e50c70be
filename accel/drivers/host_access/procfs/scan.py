"""Scans every process in /proc for those that hold certain devices."""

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
"""The errors that the files of an exiting process give."""
MAPPING = re.compile(rb"^0*(\w+)-0*(\w+) ...(.) \w+ (\S+ [0-9]+) +(/.*)", re.MULTILINE)


class HolderScan:
    """One scan of /proc. Devices are matched by number: a container may name its nodes freely."""

    def __init__(self, wanted: Mapping[DeviceNumber, str], agent: int, *, strict: bool) -> None:
        """`wanted` maps device numbers to nodes, and `agent` is the pid to report as ours.

        Unless the scan is `strict`, it skips the processes that it may not examine.
        """
        self._wanted, self._agent, self._strict = wanted, agent, strict
        self._given: dict[str, set[DeviceNumber] | None] = {}
        self.pid = 0
        """The process that is being examined."""

    def run(self) -> list[Holder]:
        """Return a Holder for each process and each wanted device that it has."""
        if self._strict:
            _require_full_view()
        found: list[Holder] = []
        for self.pid in sorted(int(name) for name in os.listdir("/proc") if name.isdecimal()):
            for task in _task_directories(self.pid):
                try:
                    found += self._examine(task)
                except OSError as error:
                    # The links of a process that has just ended give EACCES.
                    if self._strict and error.errno not in ENDED and os.path.exists(task):
                        raise
        return list(dict.fromkeys(found))

    def _examine(self, task: str) -> list[Holder]:
        """Return a Holder for each wanted device that a task has open or was given."""
        opened = {*self._open_devices(task), *_mapped_devices(task)} & self._wanted.keys()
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
        # Nodes that a container was given but has not opened are reported for its first process.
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

    def _open_devices(self, task: str) -> Iterator[DeviceNumber]:
        """Yield the wanted devices for which the task has an open file descriptor."""
        for number in os.listdir(f"{task}/fd"):
            with suppress(FileNotFoundError):  # It has been closed.
                device = _device_behind(f"{task}/fd/{number}")
                if device and device in self._wanted:
                    info = Path(task, "fdinfo", number).read_text("latin-1")
                    # O_PATH opens nothing, and needs no permission.
                    if not int(info.split("flags:")[1].split()[0], 8) & os.O_PATH:
                        yield device


def _require_full_view() -> None:
    """Raise PermissionError if /proc hides processes: their devices would look unused."""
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
    """Return the id of a task's namespace, or None if the kernel has none of that kind."""
    try:
        return os.readlink(f"{task}/ns/{kind}")
    except FileNotFoundError:
        return None


def _task_directories(pid: int) -> list[str]:
    """Return the /proc directory of one thread for each of the process's tables of open files."""
    try:
        threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        threads = [pid]  # Examining it tells whether it has ended, or we lack access.
    distinct: list[int] = []
    for thread in threads:
        if not any(share_descriptors(thread, other) for other in distinct[:2]):
            distinct.append(thread)
    # Unlike /proc/PID/task/TID, this unlisted directory has map_files.
    return [f"/proc/{thread}" for thread in distinct]


def _mapped_devices(task: str) -> Iterator[DeviceNumber]:
    """Yield the devices that a task has mapped, which keeps them open with no descriptor."""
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
    """Return the device that a link in /proc leads to, or None if it is anything else.

    The link is read first: that raises if we may not examine the process, and touches no file
    system.
    """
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
