"""The stored state of a simulated NVIDIA GPU, which its driver and its tools both change."""

from dataclasses import dataclass, field, fields
from typing import Literal

from accel.drivers.contract.nvml import MigInstance, MigProfile, VgpuType
from accel.sim.cards.nvidia_models import MODELS, TYPES
from accel.sim.mdevs import MdevParent
from accel.sim.pci_bus import Bus, Card, Function

DRIVER = "nvidia"


@dataclass(kw_only=True)
class VgpuSlot(MdevParent):
    """The vGPUs on one PCI function: the PF, or one VF."""

    current: int = 0
    """The type that was set through the vendor's VFIO interface."""
    instance: int | None = None  # The MIG instance that backs its vGPU.

    def type_ids(self) -> list[int]:
        """Return the type id of each vGPU on this function."""
        numbers = [int(kind.removeprefix("nvidia-")) for kind in self.mdevs.values()]
        return [*numbers, self.current] if self.current else numbers


@dataclass(kw_only=True)
class NvidiaState(Card):
    """The fields of an NVIDIA card, which a machine file may set."""

    drivers = (DRIVER, "snd_hda_intel")

    driver: str | None = DRIVER
    model: str | None = None
    """A key of MODELS, which gives the values of the fields that are left at their defaults."""
    product: str = "25b6"
    name: str = ""
    memory_mb: int | None = None
    serial: str = ""
    """Its UUIDs are made from this, or else from its address."""
    minor: int | None = None
    """Of /dev/nvidiaN. By default, the card's place among the machine's NVIDIA cards."""
    module_id: int | None = None
    """Its socket on the baseboard."""
    nvlinks: dict[str, int] = field(default_factory=dict)
    """The number of NVLinks to each other GPU, by address. One end need state them."""
    nvswitch_links: int = 0
    """The number of NVLinks to the machine's NVSwitches."""
    drm: bool = False
    """nvidia-drm has given it nodes in /dev/dri."""
    modeset: bool = False
    """nvidia-drm has that parameter set, and so keeps the card open from within the kernel."""
    version: str = "580.105.08"
    """The kernel driver's version. From 580.105 on, an unbind makes nvidia-drm close the card."""
    interface: Literal["mdev-pf", "mdev-vf", "vfio"] | None = None
    """None is the driver for compute, which has no vGPUs."""
    types: tuple[VgpuType, ...] = TYPES
    total_vfs: int = 6
    audio: Function | None = None
    slots: dict[str, VgpuSlot] = field(default_factory=dict)
    profiles: tuple[MigProfile, ...] = ()
    mig: bool = False
    mig_pending: bool = False
    """The next reset changes the mode."""
    ampere: bool = False
    """Its MIG mode changes only with a reset, outlasts reboots, and hides profiles when off."""
    nvml_resets: bool = True
    """NVML itself resets an idle Ampere card to change its mode, as nvml.h says that it may."""
    in_guest: bool = False
    """The machine is a VM, where the card cannot be reset."""
    instances: list[MigInstance] = field(default_factory=list)
    processes: int = 0
    boot_vga: bool = False
    persistent: bool = False
    persistence_daemon: bool = True
    """nvidia-persistenced manages it. The daemon loses a card that has left the driver."""
    locked: bool = False
    """The unbind lock, which only the vGPU host driver has, is held."""
    lock_refusals: int = 0
    """How many more times a short-lived client keeps the unbind lock from being taken."""
    has_nvml: bool = True
    """NVML and nvidia-smi are installed."""
    has_module: bool = True
    """NVIDIA's kernel driver is installed."""
    has_admin_tools: bool = False
    in_vfio_ids: bool = False
    """`vfio-pci.ids` lists it, so a probe gives it to that driver, if it is loaded."""
    ecc_errors: int = 0
    needs_reset: bool = False
    xids: list[int | None] = field(default_factory=list)
    """Its Xid errors in the kernel's log. None is the record of a reset."""
    xids_overwritten: int = 0
    """How many of those the log no longer has."""

    def __post_init__(self) -> None:
        if self.model is not None and self.model not in MODELS:
            raise ValueError(f"there is no model {self.model!r}; use {', '.join(MODELS)}")
        values = MODELS[self.model] if self.model else {}
        for each in fields(self):
            if each.name in values and getattr(self, each.name) == each.default:
                setattr(self, each.name, values[each.name])
        if not self.has_module:
            vars(self)["drivers"] = ("nouveau", "snd_hda_intel")

    def minor_number(self, bus: Bus) -> int:
        """Return N of the card's /dev/nvidiaN."""
        others = [card.address for card in bus.cards if isinstance(card, NvidiaState)]
        return others.index(self.address) if self.minor is None else self.minor

    def finish_reset(self) -> None:
        """Apply a reset: change a pending MIG mode, and clear MIG instances and errors."""
        self.mig = self.ampere and self.mig != self.mig_pending
        self.mig_pending, self.instances, self.ecc_errors, self.needs_reset = False, [], 0, False
