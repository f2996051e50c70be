"""A GPU of no vendor, which holds one type of mdev at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from accel.sim.mdevs import MdevParent
from accel.sim.pci_bus import Bus, Card, Function


@dataclass
class GpuType:
    name: str
    limit: int
    heads: int
    framebuffer_mb: int

    def description(self) -> str:
        """Return the text of the type's `description` file, in NVIDIA's format."""
        return (
            f"num_heads={self.heads}, frl_config=60, framebuffer={self.framebuffer_mb}M, "
            f"max_resolution=5120x2880, max_instance={self.limit}"
        )


def _default_types() -> dict[str, GpuType]:
    """Return the two mdev types of a card whose description names none."""
    return {
        "simgpu-small": GpuType("SIM-4Q", 4, 2, 4096),
        "simgpu-large": GpuType("SIM-8Q", 2, 4, 8192),
    }


@dataclass(kw_only=True)
class Gpu(Card, MdevParent):
    drivers = ("simgpu",)

    driver: str | None = "simgpu"
    types: dict[str, GpuType] = field(default_factory=_default_types)

    def populate(self, bus: Bus) -> None:
        path = bus.add(self, self, "1234", "acce", "030200")
        if self.driver == "simgpu":
            self.add_mdevs(bus, path, {name: self._type_attributes(name) for name in self.types})

    def before_unbind(self, bus: Bus, function: Function) -> None:
        bus.block_if_open(self.mdevs)
        self.mdevs = {}

    def settle(self, opened: Sequence[str]) -> None:
        self.finish_removals(opened)

    def reboot(self) -> None:
        """Drop the mdevs, as a reboot does."""
        super().reboot()
        self.mdevs, self.removing = {}, []

    def _type_attributes(self, name: str) -> dict[str, object]:
        kind, mixed = self.types[name], any(other != name for other in self.mdevs.values())
        available = 0 if mixed else kind.limit - len(self.mdevs)
        return {
            "name": kind.name,
            "description": kind.description(),
            "available_instances": available,
        }
