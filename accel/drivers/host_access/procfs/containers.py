"""Finds the device nodes that a container was given."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from accel.drivers.host_access.procfs.syscalls import DeviceNumber, cached_stat

KMSG = DeviceNumber(stat.S_IFCHR, os.makedev(1, 11))
MAX_ENTRIES, MAX_DEPTH = 20_000, 4
"""A container can fill its /dev with whatever it likes."""


class Mount(NamedTuple):
    """A line of /proc/PID/mountinfo."""

    file_system: int
    source: str
    """The path inside its file system."""
    mount_point: str
    kind: str


def given_nodes(task: str, *, has_own_users: bool) -> set[DeviceNumber] | None:
    """Return the devices in a task's /dev, or None if that is the host's /dev.

    `task` is its directory in /proc, and `has_own_users` says that it has its own user namespace.
    """
    mounts, host_dev = _read_mounts(task), cached_stat("/dev").file_system
    on_top = {each.mount_point: each for each in mounts}
    if "/dev" not in on_top or on_top["/dev"].file_system == host_dev:
        return None
    # A runtime that may not make nodes mounts the host's, one by one.
    paths = [f"/dev{each.source}" for each in mounts if each.file_system == host_dev]
    # A FUSE root in a user namespace cannot be read from outside, but its runtime makes no nodes.
    is_unreadable = has_own_users and "/" in on_top and on_top["/"].kind.startswith("fuse")
    if on_top["/dev"].kind == "tmpfs" and not is_unreadable:
        entries = _walk(f"{task}/root/dev", on_top["/dev"].file_system, MAX_DEPTH)
        paths += islice(entries, MAX_ENTRIES)
    found = set()
    for path in paths:
        with suppress(OSError):  # It has been removed, or another file system is mounted on it.
            found.add(cached_stat(path).device)
    return set(filter(None, found))


def _read_mounts(task: str) -> list[Mount]:
    mounts = []
    with open(f"{task}/mountinfo", "rb") as file:
        for line in file:
            _id, _parent, device, source, mount_point, *rest = os.fsdecode(line).split(" ")
            major, minor = map(int, device.split(":"))
            # The mount's options are followed by any number of tags, a hyphen, and the type.
            kind = rest[rest.index("-", 1) + 1]
            mounts.append(Mount(os.makedev(major, minor), source, mount_point, kind))
    return mounts


def _walk(directory: str, file_system: int, depth: int) -> Iterator[str]:
    """Yield the paths under a directory, following no link and entering no other file system."""
    with os.scandir(directory) as entries:
        for entry in entries:
            yield entry.path
            if depth and entry.is_dir(follow_symlinks=False):
                with suppress(OSError):
                    if cached_stat(entry.path).file_system == file_system:
                        yield from _walk(entry.path, file_system, depth - 1)
