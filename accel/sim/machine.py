"""The state of a simulated host: plain data, so that it can be kept in a file."""

import uuid
from dataclasses import dataclass, field
from typing import Literal

INTERFACE = "11111111-2222-3333-4444-555555555555"
BLANK = str(uuid.UUID(int=0))


@dataclass
class GpuType:
    name: str
    limit: int
    heads: int
    framebuffer_mb: int


def _gpu_types() -> dict[str, GpuType]:
    return {
        "simgpu-small": GpuType("SIM-4Q", 4, 2, 4096),
        "simgpu-large": GpuType("SIM-8Q", 2, 4, 8192),
    }


@dataclass(kw_only=True)
class Function:
    """A PCI function."""

    address: str
    driver: str | None = None
    override: str | None = None
    resets: int = 0


@dataclass(kw_only=True)
class Card(Function):
    numa_node: int = 0
    present: bool = True


@dataclass(kw_only=True)
class Gpu(Card):
    """It holds one type at a time."""

    driver: str | None = "simgpu"
    types: dict[str, GpuType] = field(default_factory=_gpu_types)
    mdevs: dict[str, str] = field(default_factory=dict)
    """Each one's type, by UUID."""
    removing: list[str] = field(default_factory=list)

    def available(self, kind: str) -> int:
        mixed = any(other != kind for other in self.mdevs.values())
        return 0 if mixed else self.types[kind].limit - len(self.mdevs)


@dataclass(kw_only=True)
class Fpga(Card):
    """One region. With one VF it is a PAC; with more, an Open FPGA Stack card."""

    driver: str | None = "dfl-pci"
    total_vfs: int = 4
    interface: str = INTERFACE
    function: str = BLANK
    vfs: list[Function] = field(default_factory=list)
    released: bool = False
    stuck: bool = False
    status: str = ""
    fail_next: str | None = None
    """The status with which the next programming fails."""
    loads: int = 0
    port_resets: int = 0


@dataclass
class Machine:
    gpus: list[Gpu] = field(default_factory=list)
    fpgas: list[Fpga] = field(default_factory=list)
    boot_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    vfio_loaded: bool = False
    opened: list[str] = field(default_factory=list)
    """What a guest or a process holds: mdev UUIDs, PCI addresses and port nodes."""
    faults: dict[str, Literal["fail", "hang", "ignore"]] = field(default_factory=dict)
    """What happens to operations on the paths that match each pattern."""

    def reboot(self) -> None:
        self.boot_id, self.vfio_loaded, self.opened = str(uuid.uuid4()), False, []
        for gpu in self.gpus:
            gpu.mdevs, gpu.removing = {}, []
        for fpga in self.fpgas:
            fpga.driver, fpga.function, fpga.vfs = "dfl-pci", BLANK, []
            fpga.released = fpga.stuck = False


def default() -> Machine:
    return Machine(
        gpus=[Gpu(address="0000:3b:00.0"), Gpu(address="0000:af:00.0", numa_node=1)],
        fpgas=[Fpga(address="0000:5e:00.0")],
    )
