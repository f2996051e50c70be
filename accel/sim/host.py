"""The host port on a simulated machine."""

import errno
import fcntl
import fnmatch
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from accel import codec
from accel.drivers import Host
from accel.sim.kernel import Kernel, finish_removals
from accel.sim.machine import Machine
from accel.sim.tree import Tree, WouldBlock, error

POLL = 0.02


class SimulatedHost(Host):
    """The machine lives in a file, so it outlasts the agent and other processes can change it."""

    def __init__(self, file: Path, initial: Machine | None = None) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._text = b""
        self._kernel = Kernel(Machine())
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if not file.exists():
                self._store(initial or Machine())

    @contextmanager
    def machine(self) -> Iterator[Machine]:
        """Read or change the hardware, as a person at the machine would."""
        with self._changing() as kernel:
            yield kernel.machine

    def boot_id(self) -> str:
        return self._view().machine.boot_id

    def read(self, path: str) -> str:
        self._suffer(path)
        text = self._view().tree.file(path).text
        if isinstance(text, int):
            raise error(text, path)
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

    def write(self, path: str, value: str) -> None:
        def store(tree: Tree) -> None:
            write = tree.file(path).write
            if write is None:
                raise error(errno.EACCES, path)
            write(value)

        self._call(path, store)
        while any(
            path.endswith(f"/{m}/remove") for g in self._view().machine.gpus for m in g.removing
        ):
            time.sleep(POLL)

    def is_open(self, node: str) -> bool:
        self._suffer(node)
        kernel = self._view()
        return kernel.tree.node(node).holder in kernel.machine.opened

    def ioctl(self, node: str, request: int, argument: int | None = None) -> None:
        def call(tree: Tree) -> None:
            if request not in tree.node(node).ioctls:
                raise error(errno.EINVAL, node)
            tree.node(node).ioctls[request](argument)

        self._call(node, call)

    def reconfigure(self, node: str, port: int, file: Path, offset: int) -> None:
        with file.open("rb") as image:
            image.seek(offset)
            head = image.read(32)

        def call(tree: Tree) -> None:
            program = tree.node(node).reconfigure
            if program is None:
                raise error(errno.EINVAL, node)
            program(port, head)

        self._call(node, call)

    def load_module(self, name: str) -> None:
        if name != "vfio-pci":
            raise error(errno.ENODEV, name)
        with self.machine() as machine:
            machine.vfio_loaded = True

    def _call(self, path: str, operation: Callable[[Tree], None]) -> None:
        while self._suffer(path) != "ignore":
            try:
                with self._changing() as kernel:
                    return operation(kernel.tree)
            except WouldBlock:
                time.sleep(POLL)
        return None

    def _suffer(self, path: str) -> str | None:
        """Act out the fault that has been planted for this path."""
        while True:
            faults = self._view().machine.faults
            fault = next((f for glob, f in faults.items() if fnmatch.fnmatch(path, glob)), None)
            if fault == "fail":
                raise error(errno.EIO, path)
            if fault != "hang":
                return fault
            time.sleep(POLL)

    def _view(self) -> Kernel:
        with self._lock:
            text = self._file.read_bytes()
            if text != self._text:
                self._text, self._kernel = text, Kernel(codec.from_json(Machine, text))
            return self._kernel

    @contextmanager
    def _changing(self) -> Iterator[Kernel]:
        with self._locked():
            kernel = Kernel(codec.from_json(Machine, self._file.read_bytes()))
            try:
                yield kernel
            finally:  # A failed operation changes the hardware too.
                finish_removals(kernel.machine)
                self._store(kernel.machine)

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
