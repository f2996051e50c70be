"""The state of a simulated host: plain data, so that it can be kept in a file."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Literal

from accel.drivers.contract.host import Holder
from accel.sim.cards.alveo import Alveo
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.fabric_manager import FabricManager
from accel.sim.pci_bus import VFIO, Bus, Card
from accel.sim.sysfs_tree import Tree
from accel.sim.system import System


@dataclass
class Process:
    """A process on the simulated host that may hold device nodes or CPUs."""

    pid: int
    command: str
    opened: list[str] = field(default_factory=list)
    """The device nodes that it has open."""
    given: list[str] = field(default_factory=list)
    """The device nodes of the container that it runs in."""
    privileged: bool = False
    """Whether its container is privileged."""
    cpus: list[int] = field(default_factory=list)
    """The CPUs that it is pinned to, if any."""

    def holders(self) -> list[Holder]:
        """Return a Holder for each node that it has open or that its container was given."""
        contained = self.privileged or bool(self.given)
        confined = contained and not self.privileged
        held = dict.fromkeys([*self.opened, *(self.given if confined else ())])
        first = Holder(self.pid, self.command, "", in_container=contained, confined=confined)
        return [replace(first, node=node, opened=node in self.opened) for node in held]


@dataclass
class Machine:
    """The cards, CPUs, processes and injected faults of one simulated host."""

    gpus: list[Gpu] = field(default_factory=list)
    fpgas: list[Fpga] = field(default_factory=list)
    alveos: list[Alveo] = field(default_factory=list)
    nvidia: list[NvidiaGpu] = field(default_factory=list)
    plain: list[PlainCard] = field(default_factory=list)
    drives: list[Drive] = field(default_factory=list)
    system: System = field(default_factory=System)
    fabric_manager: FabricManager | None = None
    boot_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    vfio_loaded: bool = False
    modules: list[str] = field(default_factory=list)
    """The other modules that modprobe has loaded since the boot."""
    opened: list[str] = field(default_factory=list)
    """What a guest or a process holds: mdev UUIDs, PCI addresses and device nodes."""
    processes: list[Process] = field(default_factory=list)
    faults: dict[str, Literal["fail", "hang", "ignore"]] = field(default_factory=dict)
    """What happens to operations on the paths, or with the tools, that match each pattern."""

    def cards(self) -> list[Card]:
        lists = (value for value in vars(self).values() if isinstance(value, list))
        return [card for each in lists for card in each if isinstance(card, Card)]

    def tree(self) -> Tree:
        """Build the sysfs tree that Linux would show for this state."""
        modules = [*self.modules, VFIO] if self.vfio_loaded else self.modules
        bus = Bus(self.cards(), self.all_opened(), modules)
        if self.fabric_manager:
            self.fabric_manager.populate(bus)
        tree = bus.tree
        self.system.populate(tree)
        nodes = [name for name in self.opened if name.startswith("/dev/")]
        for each in (Process(4242, "application", nodes), *self.processes):
            tree.holders += each.holders()
        return tree

    def all_opened(self) -> list[str]:
        """Return every mdev, PCI address and device node that a guest or process has open."""
        return [*self.opened, *(node for each in self.processes for node in each.opened)]

    def settle(self) -> None:
        """Finish the operations that were waiting for a device to be closed."""
        for card in self.cards():
            card.settle(self.all_opened())

    def reboot(self) -> None:
        self.boot_id, self.vfio_loaded, self.opened = str(uuid.uuid4()), False, []
        self.processes, self.modules = [], []
        if self.fabric_manager:
            self.fabric_manager.active = []
        for card in self.cards():
            card.reboot()


def default() -> Machine:
    """Return the machine named `default`: two mdev GPUs and an Intel FPGA."""
    return Machine(
        gpus=[Gpu(address="0000:3b:00.0"), Gpu(address="0000:af:00.0", numa_node=1)],
        fpgas=[Fpga(address="0000:5e:00.0")],
    )
