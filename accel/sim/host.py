"""The drivers' `Host` interface, implemented on a simulated machine."""

import errno
import fcntl
import fnmatch
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from accel import codec
from accel.drivers import Output
from accel.drivers.contract.full_host import FullHost
from accel.drivers.contract.host import Holder
from accel.drivers.contract.nvml import Nvml
from accel.drivers.host_access import kubelet
from accel.drivers.host_access.tools import TOOLS
from accel.sim.machine import Machine
from accel.sim.nvml import SimulatedNvml
from accel.sim.pci_bus import VFIO
from accel.sim.sysfs_tree import Tree, WouldBlock, os_error

POLL = 0.02
T = TypeVar("T")


class Snapshot(NamedTuple):
    """The machine's state at one moment, and the sysfs tree built from it."""

    machine: Machine
    tree: Tree

    @classmethod
    def parse(cls, text: bytes) -> "Snapshot":
        machine = codec.from_json(Machine, text)
        return cls(machine, machine.tree())


class SimulatedHost(FullHost):
    """A host whose state is a file, so it outlasts the agent and others can change it."""

    def __init__(self, file: Path, initial: Machine | None = None) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._text = b""
        self._cached = Snapshot(Machine(), Tree())
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not file.exists():
                self._store(initial or Machine())

    @contextmanager
    def machine(self) -> Iterator[Machine]:
        """Yield the machine's state under its lock, and store any changes to it."""
        with self._editing() as snapshot:
            yield snapshot.machine

    def boot_id(self) -> str:
        return self._snapshot().machine.boot_id

    def read(self, path: str) -> str:
        # The kernel answers for these from memory, even if the card has failed.
        if not path.endswith(("/vendor", "/device", "/class")):
            self._apply_fault(path)
        text = self._snapshot().tree.file(path).text
        if isinstance(text, int):
            raise os_error(text, path)
        return text

    def names(self, path: str) -> list[str]:
        tree = self._snapshot().tree
        return sorted(tree.children.get(tree.resolve(path), ()))

    def exists(self, path: str) -> bool:
        return self._snapshot().tree.exists(path)

    def link(self, path: str) -> str | None:
        tree = self._snapshot().tree
        parent, _, name = path.rpartition("/")
        target = tree.links.get(f"{tree.resolve(parent)}/{name}")
        return target and target.rpartition("/")[2]

    def resolve(self, path: str) -> str:
        return self._snapshot().tree.resolve(path)

    def write(self, path: str, value: str) -> None:
        def store(tree: Tree) -> None:
            write = tree.file(path).write
            if write is None:
                raise os_error(errno.EACCES, path)
            write(value)

        self._run_operation(path, store)
        # As in the kernel, removing an mdev blocks until it is closed.
        while path.endswith("/remove") and path.split("/")[-2] in self._snapshot().tree.waiting:
            time.sleep(POLL)

    def is_open(self, node: str) -> bool:
        self._apply_fault(node)
        snapshot = self._snapshot()
        return not {*snapshot.machine.all_opened()}.isdisjoint(snapshot.tree.node(node).holders)

    def holders(self, nodes: Sequence[str]) -> list[Holder]:
        self._apply_fault("/proc")
        return [each for each in self._snapshot().tree.holders if each.node in nodes]

    def vfio_aliases(self) -> list[tuple[str, str]]:
        return self._snapshot().tree.vfio_aliases

    def ioctl(self, node: str, request: int, argument: int | None = None) -> None:
        def call(tree: Tree) -> None:
            if request not in tree.node(node).ioctls:
                raise os_error(errno.EINVAL, node)
            tree.node(node).ioctls[request](argument)

        self._run_operation(node, call)

    def reconfigure(self, node: str, port: int, file: Path, offset: int) -> None:
        with file.open("rb") as image:
            image.seek(offset)
            head = image.read(32)

        def call(tree: Tree) -> None:
            program = tree.node(node).reconfigure
            if program is None:
                raise os_error(errno.EINVAL, node)
            program(port, head)

        self._run_operation(node, call)

    def nvml(self, address: str) -> Nvml:
        def look(path: str) -> Tree:
            self._apply_fault(path)
            return self._snapshot().tree

        return SimulatedNvml(address, look, self._run_operation)

    def kubelet_cpus(self, directory: str) -> frozenset[int]:
        state = self._snapshot().machine.system.kubelet_state
        return frozenset() if state is None else kubelet.managed_cpus(state.encode())

    def pinned_processes(self, cpus: Sequence[int], within: Sequence[int]) -> list[Holder]:
        return [
            Holder(each.pid, each.command, node="")
            for each in self._snapshot().machine.processes
            if {*each.cpus} & {*cpus} and {*each.cpus} <= {*within}
        ]

    def pci_name(self, vendor: str, product: str) -> str | None:
        return self._snapshot().tree.pci_names.get((vendor, product))

    def has_tool(self, name: str) -> bool:
        return name == "modprobe" or name in self._snapshot().tree.tools

    def run(self, name: str, arguments: Sequence[str], timeout: float = 60) -> Output:
        # The real helper's limits hold here too.
        if name not in TOOLS or not TOOLS[name].allows(arguments):
            raise os_error(errno.EPERM, name)
        if not self.has_tool(name):
            raise os_error(errno.ENOENT, name)
        if name == "modprobe":
            with self.machine() as machine:
                machine.vfio_loaded |= "vfio" in arguments[0]
                machine.modules = sorted({*machine.modules, *arguments} - {VFIO})
            return Output(0)

        def call(tree: Tree) -> Output:
            answers = (program(arguments) for program in tree.tools[name])
            return next(filter(None, answers), Output(1, "", "no such device"))

        return self._run_operation(name, call) or Output(0)

    def _run_operation(self, path: str, operation: Callable[[Tree], T]) -> T | None:
        """Run an operation that changes the machine, retrying while it would block.

        Return None if an "ignore" fault is set for the path.
        """
        while self._apply_fault(path) != "ignore":
            try:
                with self._editing() as snapshot:
                    return operation(snapshot.tree)
            except WouldBlock:
                time.sleep(POLL)
        return None

    def _apply_fault(self, path: str) -> str | None:
        """Fail or hang if such a fault is set for this path. Return any other fault."""
        while True:
            faults = self._snapshot().machine.faults
            fault = next((f for glob, f in faults.items() if fnmatch.fnmatch(path, glob)), None)
            if fault == "fail":
                raise os_error(errno.EIO, path)
            if fault != "hang":
                return fault
            time.sleep(POLL)

    def _snapshot(self) -> Snapshot:
        """Return the current state, parsing the file again only if it has changed."""
        with self._lock:
            text = self._file.read_bytes()
            if text != self._text:
                self._text, self._cached = text, Snapshot.parse(text)
            return self._cached

    @contextmanager
    def _editing(self) -> Iterator[Snapshot]:
        """Yield a fresh snapshot under the lock, and store it afterwards."""
        with self._locked():
            snapshot = Snapshot.parse(self._file.read_bytes())
            try:
                yield snapshot
            finally:  # A failed operation changes the hardware too.
                snapshot.machine.settle()
                self._store(snapshot.machine)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock that keeps other processes from changing the machine's file."""
        with self._file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _store(self, machine: Machine) -> None:
        # Replaced whole, because readers take no lock.
        fresh = self._file.with_suffix(".new")
        fresh.write_bytes(codec.to_json(machine))
        fresh.replace(self._file)
