"""Wraps statx and kcmp, two system calls that Python lacks."""

import ctypes
import os
import stat
import struct
from functools import cache
from typing import NamedTuple

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_NO_AUTOMOUNT, AT_STATX_DONT_SYNC = -100, 0x100, 0x800, 0x4000
STATX_TYPE, STATX_SIZE = 1, 256
STATX = struct.Struct("=28xH98x4I")
"""Of struct statx: the mode, and the major and minor of the device and of the file system."""
KCMP = {"x86_64": 312, "aarch64": 272, "riscv64": 272, "ppc64le": 354, "s390x": 343}
KCMP_FILES = 2


class DeviceNumber(NamedTuple):
    """A device's type (block or character) and number, which identify it whatever its path."""

    kind: int
    number: int


class Inode(NamedTuple):
    """The parts of a `cached_stat` result that accel uses."""

    file_system: int
    device: DeviceNumber | None


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def cached_stat(path: str, *, follow: bool = False) -> Inode:
    """Stat a path from the kernel's cache, as a dead NFS or FUSE server would never answer."""
    flags = AT_STATX_DONT_SYNC | AT_NO_AUTOMOUNT | (0 if follow else AT_SYMLINK_NOFOLLOW)
    buffer = ctypes.create_string_buffer(STATX_SIZE)
    if _libc().statx(AT_FDCWD, os.fsencode(path), flags, STATX_TYPE, buffer):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    mode, *numbers = STATX.unpack_from(buffer)
    kind = stat.S_IFMT(mode)
    is_device = kind in (stat.S_IFCHR, stat.S_IFBLK)
    device = DeviceNumber(kind, os.makedev(*numbers[:2])) if is_device else None
    return Inode(os.makedev(*numbers[2:]), device)


def share_descriptors(one: int, other: int) -> bool:
    """Return whether two threads are known to share one table of open files."""
    call = KCMP.get(os.uname().machine)
    return call is not None and _libc().syscall(call, one, other, KCMP_FILES, 0, 0) == 0
