"""The host port on a simulated machine."""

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


class View(NamedTuple):
    machine: Machine
    tree: Tree

    @classmethod
    def of(cls, text: bytes) -> "View":
        machine = codec.from_json(Machine, text)
        return cls(machine, machine.tree())


class SimulatedHost(FullHost):
    """The machine lives in a file, so it outlasts the agent and other processes can change it."""

    def __init__(self, file: Path, initial: Machine | None = None) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._text = b""
        self._cached = View(Machine(), Tree())
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not file.exists():
                self._store(initial or Machine())

    @contextmanager
    def machine(self) -> Iterator[Machine]:
        """Read or change the hardware, as a person at the machine would."""
        with self._changing() as view:
            yield view.machine

    def boot_id(self) -> str:
        return self._view().machine.boot_id

    def read(self, path: str) -> str:
        # The kernel answers for these from memory, however ill the card is.
        if not path.endswith(("/vendor", "/device", "/class")):
            self._suffer(path)
        text = self._view().tree.file(path).text
        if isinstance(text, int):
            raise os_error(text, path)
        return text

    def names(self, path: str) -> list[str]:
        tree = self._view().tree
        return sorted(tree.children.get(tree.resolve(path), ()))

    def exists(self, path: str) -> bool:
        return self._view().tree.exists(path)

    def link(self, path: str) -> str | None:
        tree = self._view().tree
        parent, _, name = path.rpartition("/")
        target = tree.links.get(f"{tree.resolve(parent)}/{name}")
        return target and target.rpartition("/")[2]

    def resolve(self, path: str) -> str:
        return self._view().tree.resolve(path)

    def write(self, path: str, value: str) -> None:
        def store(tree: Tree) -> None:
            write = tree.file(path).write
            if write is None:
                raise os_error(errno.EACCES, path)
            write(value)

        self._call(path, store)
        while path.endswith("/remove") and path.split("/")[-2] in self._view().tree.waiting:
            time.sleep(POLL)

    def is_open(self, node: str) -> bool:
        self._suffer(node)
        view = self._view()
        return not {*view.machine.all_opened()}.isdisjoint(view.tree.node(node).holders)

    def holders(self, nodes: Sequence[str]) -> list[Holder]:
        self._suffer("/proc")
        return [each for each in self._view().tree.holders if each.node in nodes]

    def vfio_aliases(self) -> list[tuple[str, str]]:
        return self._view().tree.vfio_aliases

    def ioctl(self, node: str, request: int, argument: int | None = None) -> None:
        def call(tree: Tree) -> None:
            if request not in tree.node(node).ioctls:
                raise os_error(errno.EINVAL, node)
            tree.node(node).ioctls[request](argument)

        self._call(node, call)

    def reconfigure(self, node: str, port: int, file: Path, offset: int) -> None:
        with file.open("rb") as image:
            image.seek(offset)
            head = image.read(32)

        def call(tree: Tree) -> None:
            program = tree.node(node).reconfigure
            if program is None:
                raise os_error(errno.EINVAL, node)
            program(port, head)

        self._call(node, call)

    def nvml(self, address: str) -> Nvml:
        def look(path: str) -> Tree:
            self._suffer(path)
            return self._view().tree

        return SimulatedNvml(address, look, self._call)

    def kubelet_cpus(self, directory: str) -> frozenset[int]:
        state = self._view().machine.system.kubelet_state
        return frozenset() if state is None else kubelet.managed_cpus(state.encode())

    def pinned_processes(self, cpus: Sequence[int], within: Sequence[int]) -> list[Holder]:
        return [
            Holder(each.pid, each.command, node="")
            for each in self._view().machine.processes
            if {*each.cpus} & {*cpus} and {*each.cpus} <= {*within}
        ]

    def pci_name(self, vendor: str, product: str) -> str | None:
        return self._view().tree.pci_names.get((vendor, product))

    def has_tool(self, name: str) -> bool:
        return name == "modprobe" or name in self._view().tree.tools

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

        return self._call(name, call) or Output(0)

    def _call(self, path: str, operation: Callable[[Tree], T]) -> T | None:
        while self._suffer(path) != "ignore":
            try:
                with self._changing() as view:
                    return operation(view.tree)
            except WouldBlock:
                time.sleep(POLL)
        return None

    def _suffer(self, path: str) -> str | None:
        """Act out the fault that has been planted for this path."""
        while True:
            faults = self._view().machine.faults
            fault = next((f for glob, f in faults.items() if fnmatch.fnmatch(path, glob)), None)
            if fault == "fail":
                raise os_error(errno.EIO, path)
            if fault != "hang":
                return fault
            time.sleep(POLL)

    def _view(self) -> View:
        with self._lock:
            text = self._file.read_bytes()
            if text != self._text:
                self._text, self._cached = text, View.of(text)
            return self._cached

    @contextmanager
    def _changing(self) -> Iterator[View]:
        with self._locked():
            view = View.of(self._file.read_bytes())
            try:
                yield view
            finally:  # A failed operation changes the hardware too.
                view.machine.settle()
                self._store(view.machine)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._file.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _store(self, machine: Machine) -> None:
        # Replaced whole, because readers take no lock.
        fresh = self._file.with_suffix(".new")
        fresh.write_bytes(codec.to_json(machine))
        fresh.replace(self._file)
