"""The device nodes that a container was given."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from accel.drivers.host_access.procfs.syscalls import DeviceNumber, cached_stat

KMSG = DeviceNumber(stat.S_IFCHR, os.makedev(1, 11))
MOST_ENTRIES, DEEPEST = 20_000, 4
"""A container can fill its /dev with whatever it likes."""


class Mount(NamedTuple):
    file_system: int
    source: str
    """The path inside its file system."""
    place: str
    kind: str


def given_nodes(task: str, *, has_own_users: bool) -> set[DeviceNumber] | None:
    """The nodes in the /dev of a task, named by its directory. None if that is the host's /dev."""
    mounts, hosts = _mounts(task), cached_stat("/dev").file_system
    on_top = {each.place: each for each in mounts}
    if "/dev" not in on_top or on_top["/dev"].file_system == hosts:
        return None
    # A runtime that may not make nodes mounts the host's, one by one.
    paths = [f"/dev{each.source}" for each in mounts if each.file_system == hosts]
    # FUSE in a user namespace lets in nobody from outside it, and such a runtime makes no nodes.
    is_closed = has_own_users and "/" in on_top and on_top["/"].kind.startswith("fuse")
    if on_top["/dev"].kind == "tmpfs" and not is_closed:
        entries = _entries(f"{task}/root/dev", on_top["/dev"].file_system, DEEPEST)
        paths += islice(entries, MOST_ENTRIES)
    found = set()
    for path in paths:
        with suppress(OSError):  # It has been removed, or another file system is mounted on it.
            found.add(cached_stat(path).device)
    return set(filter(None, found))


def _mounts(task: str) -> list[Mount]:
    with open(f"{task}/mountinfo", "rb") as file:
        rows = [os.fsdecode(line).split(" ") for line in file]
    return [
        Mount(os.makedev(*map(int, row[2].split(":"))), row[3], row[4], row[row.index("-", 6) + 1])
        for row in rows
    ]


def _entries(directory: str, file_system: int, depth: int) -> Iterator[str]:
    """It enters no other file system, such as /dev/shm, and follows no link."""
    with os.scandir(directory) as entries:
        for entry in entries:
            yield entry.path
            if depth and entry.is_dir(follow_symlinks=False):
                with suppress(OSError):
                    if cached_stat(entry.path).file_system == file_system:
                        yield from _entries(entry.path, file_system, depth - 1)
