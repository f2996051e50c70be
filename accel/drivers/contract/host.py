"""`Host`: the interface through which a driver reaches the machine."""

import fnmatch
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from accel.errors import escape_unprintable
from accel.model import process_names

MAX_NAMED_HOLDERS = 4


@dataclass(frozen=True)
class Output:
    """The exit status and the output of a program that `Host.run` ran."""

    status: int
    stdout: str = ""
    stderr: str = ""

    def complaint(self) -> str:
        """Return the end of the program's error output as one line, for an error message."""
        said = " ".join((self.stderr or self.stdout).split())[-300:]
        return escape_unprintable(said) or f"exit status {self.status}"


@dataclass(frozen=True)
class Holder:
    """A process that has a device node open, or that runs in a container which was given it."""

    pid: int
    command: str
    """The process's name, which the kernel cuts to 15 characters."""
    node: str
    opened: bool = True
    """False if its container was given the node, but the process has not opened it."""
    ours: bool = False
    """True for the agent, its privileged helper, and the programs that the helper runs."""
    in_container: bool = False
    confined: bool = False
    """True if it runs in a container and cannot have the host's CAP_SYS_ADMIN."""


def describe_holders(holders: Sequence[Holder]) -> str:
    """Name the first few processes for a message: "'dcgm-exporter' (pid 812) and 2 more"."""
    names: dict[int, str] = {}
    for each in sorted(holders, key=lambda each: (not each.opened, each.pid)):
        name = process_names.describe(each.command, each.pid, by_container=not each.opened)
        names.setdefault(each.pid, name)
    more = f" and {len(names) - MAX_NAMED_HOLDERS} more" if len(names) > MAX_NAMED_HOLDERS else ""
    return ", ".join(list(names.values())[:MAX_NAMED_HOLDERS]) + more


class Host(ABC):
    """A machine's sysfs, device nodes and programs: real, simulated or replayed from a capture.

    Paths are the kernel's own (`/sys/...`, `/proc/driver/...`, `/dev/...`). Methods raise OSError.
    """

    @abstractmethod
    def read(self, path: str) -> str:
        """Return a file's text, without surrounding whitespace."""

    @abstractmethod
    def names(self, path: str) -> list[str]:
        """Return a directory's entries, sorted, or an empty list if it is absent."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def link(self, path: str) -> str | None:
        """Return the last part of a symlink's target, such as a driver's name, or None."""

    @abstractmethod
    def resolve(self, path: str) -> str:
        """Return the path with every symlink in it followed."""

    def can_probe(self) -> bool:
        """Return whether nodes may be opened, as `is_open` does. `accel discover` may not."""
        return True

    @abstractmethod
    def write(self, path: str, value: str) -> None:
        """Write to a sysfs attribute. Some writes block for as long as a guest holds the device."""

    @abstractmethod
    def is_open(self, node: str) -> bool:
        """Return whether a process holds the node, by trying to open it exclusively."""

    def holders(self, nodes: Sequence[str]) -> list[Holder]:
        """Return the processes that have these nodes. Raise if one cannot be examined."""
        return []

    def vfio_aliases(self) -> list[tuple[str, str]]:
        """Return the pattern and the module of each `vfio_pci:` line of modules.alias."""
        return []

    @abstractmethod
    def has_tool(self, name: str) -> bool:
        """Return whether `run` would find the program."""

    @abstractmethod
    def run(self, name: str, arguments: Sequence[str], *, timeout: float = 60) -> Output:
        """Run one of the programs that the privileged helper allows, as root and with no shell."""

    def read_optional(self, path: str) -> str | None:
        """Return a file's text as `read` does, or None if the file does not exist."""
        try:
            return self.read(path)
        except FileNotFoundError:
            return None

    def glob(self, base: str, pattern: str) -> list[str]:
        """Return the paths under `base` that match a shell pattern, such as `*/devices/*`."""
        found = [base]
        for part in pattern.split("/"):
            found = [f"{p}/{name}" for p in found for name in fnmatch.filter(self.names(p), part)]
        return found
