"""The methods of `Host` that only read sysfs, on a real kernel or in a copy."""

import os
from pathlib import Path

from accel.drivers.contract.host import Host

SYSFS = Path("/sys")
FABRIC_MANAGER_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"


class SysfsHost(Host):
    """A partial `Host` that reads the sysfs at `root`, which may be a copy of another machine's."""

    def __init__(self, root: Path = SYSFS) -> None:
        self._root = root
        self._is_live = root == SYSFS
        """False for a copy, which must not be mixed with this machine's /proc and /dev."""

    def _real_path(self, path: str) -> Path:
        """Return where one of the kernel's paths is on this machine."""
        if path.startswith("/proc/driver/") or path == FABRIC_MANAGER_CONFIG:
            return Path(path) if self._is_live else self._root / path.removeprefix("/")
        return self._root / Path(path).relative_to(SYSFS)

    def read(self, path: str) -> str:
        # Copies of sysfs pad values with NULs, to the page that the kernel gives as their size.
        return self._real_path(path).read_text("utf-8", "replace").strip("\0 \t\r\n")

    def names(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(self._real_path(path)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def exists(self, path: str) -> bool:
        return self._real_path(path).exists()

    def link(self, path: str) -> str | None:
        real = self._real_path(path)
        return real.readlink().name if real.is_symlink() else None

    def resolve(self, path: str) -> str:
        real = os.path.realpath(self._real_path(path))
        inside = os.path.relpath(real, os.path.realpath(self._root))
        return f"/sys/{inside}"
