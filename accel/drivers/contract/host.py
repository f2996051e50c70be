"""The host port: the only way in which a driver reaches the machine."""

import fnmatch
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from accel.errors import escape_unprintable
from accel.model import process_names

MOST_NAMED = 4


@dataclass(frozen=True)
class Output:
    """How a program ended."""

    status: int
    stdout: str = ""
    stderr: str = ""

    def complaint(self) -> str:
        """The end of what it said, on one line, for an error's message."""
        said = " ".join((self.stderr or self.stdout).split())[-300:]
        return escape_unprintable(said) or f"exit status {self.status}"


@dataclass(frozen=True)
class Holder:
    """A process that has a device node open, or that runs in a container which was given it."""

    pid: int
    command: str
    """The kernel's name for it, which is cut to 15 characters."""
    node: str
    opened: bool = True
    """False if its container has the node, but it has not opened it."""
    ours: bool = False
    """It is the agent, its privileged helper, or a program that the helper runs."""
    in_container: bool = False
    confined: bool = False
    """It runs in a container, and cannot have the host's CAP_SYS_ADMIN."""


def describe_holders(holders: Sequence[Holder]) -> str:
    """Name the first few processes for a message: "'dcgm-exporter' (pid 812) and 2 more"."""
    names: dict[int, str] = {}
    for each in sorted(holders, key=lambda each: (not each.opened, each.pid)):
        name = process_names.describe(each.command, each.pid, by_container=not each.opened)
        names.setdefault(each.pid, name)
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return ", ".join(list(names.values())[:MOST_NAMED]) + more


class Host(ABC):
    """Paths are the kernel's own (`/sys/...`, `/proc/driver/...`, `/dev/...`).

    Failures are its OSErrors.
    """

    @abstractmethod
    def read(self, path: str) -> str:
        """An attribute's text, without the space around it."""

    @abstractmethod
    def names(self, path: str) -> list[str]:
        """A directory's entries, sorted; none if it is absent."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def link(self, path: str) -> str | None:
        """The last part of a link's target, such as a driver's name."""

    @abstractmethod
    def resolve(self, path: str) -> str:
        """The path with every link in it followed."""

    def can_probe(self) -> bool:
        """Whether `is_open` may be asked. `accel discover` opens no nodes."""
        return True

    @abstractmethod
    def write(self, path: str, value: str) -> None:
        """Some writes block for as long as a guest holds the device."""

    @abstractmethod
    def is_open(self, node: str) -> bool:
        """Whether a process holds a node that can be opened exclusively."""

    def holders(self, nodes: Sequence[str]) -> list[Holder]:
        """Who has these nodes. It raises if some process cannot be examined."""
        return []

    def vfio_aliases(self) -> list[tuple[str, str]]:
        """The `vfio_pci:` lines of modules.alias, each as its pattern and its module."""
        return []

    @abstractmethod
    def has_tool(self, name: str) -> bool:
        """Whether `run` would find the program."""

    @abstractmethod
    def run(self, name: str, arguments: Sequence[str], *, timeout: float = 60) -> Output:
        """Run one of the programs that the privileged helper allows, as root and with no shell."""

    def read_optional(self, path: str) -> str | None:
        """An attribute that need not exist."""
        try:
            return self.read(path)
        except FileNotFoundError:
            return None

    def glob(self, base: str, pattern: str) -> list[str]:
        """The paths under `base` that match a shell pattern, such as `*/devices/*`."""
        found = [base]
        for part in pattern.split("/"):
            found = [f"{p}/{name}" for p in found for name in fnmatch.filter(self.names(p), part)]
        return found
