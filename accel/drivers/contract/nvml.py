"""`Nvml`: the interface to NVIDIA's management library for one card, and its records.

Captures store calls by method name, and records by field name, so those must not be renamed.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
"""The device nodes that every CUDA program needs, and that all cards share."""


class VgpuType(NamedTuple):
    """A vGPU type that a card supports."""

    id: int
    name: str
    framebuffer_mb: int
    limit: int
    """How many fit on the physical card."""
    heads: int | None = None
    profile: int | None = None
    """The id of the MIG profile behind it, or None if it is time-sliced."""


class GpuStatus(NamedTuple):
    """What NVML reports of a whole card."""

    types: tuple[VgpuType, ...] = ()
    mig: bool | None = None
    """Whether MIG mode is on; None if the card has none."""
    processes: int = 0
    display: bool = False
    persistent: bool = False
    name: str = ""
    memory_mb: int | None = None
    uuid: str = ""
    minor: int | None = None
    """The number in /dev/nvidiaN."""
    mig_pending: bool = False
    """True if the next reset will change the MIG mode."""
    in_guest: bool = False
    """True if this host is a virtual machine, which cannot reset the card."""
    ecc_errors: int = 0
    """The number of uncorrectable errors since the last reset."""
    needs_reset: bool = False
    needs_reboot: bool = False
    remapping_failed: bool = False
    """True if faulty memory could not be replaced with spare rows."""
    module_id: int | None = None
    """Its socket on the baseboard, by which Fabric Manager names it. These are not in PCI order."""


class NvLink(NamedTuple):
    """One active NVLink of a card."""

    to_switch: bool
    remote: str = ""
    """The PCI address at its other end, which may be a CPU's. Empty for a switch, or if unknown."""


class XidEntry(NamedTuple):
    """A record of the kernel's log about a card: an Xid error, or a reset by accel."""

    sequence: int
    xid: int | None
    """The Xid error's number, or None for a reset."""


class MigProfile(NamedTuple):
    """A size of MIG instance. `limit` of them fit on the card, at the slices in `starts`."""

    id: int
    name: str
    limit: int
    size: int
    """In memory slices."""
    starts: tuple[int, ...]
    memory_mb: int | None = None
    decoders: int = 0
    encoders: int = 0
    jpeg_engines: int = 0
    ofa_engines: int = 0


class MigInstance(NamedTuple):
    """A MIG GPU instance. Until it has a compute instance, it has no UUID and no nodes."""

    id: int
    profile: int
    start: int
    size: int
    uuid: str = ""
    nodes: tuple[str, ...] = ()
    """The device nodes that a container needs, beginning with this instance's own."""


class MigLayout(NamedTuple):
    """A card's MIG profiles, and the instances that exist."""

    profiles: tuple[MigProfile, ...] = ()
    """Some cards show none while MIG mode is off."""
    instances: tuple[MigInstance, ...] = ()


class Nvml(ABC):
    """NVML for one card. It raises OSError: EBUSY if in use, ENOSYS if NVML is not installed."""

    @abstractmethod
    def is_installed(self) -> bool:
        """Return whether NVML is installed. Only this works for a card off NVIDIA's driver."""

    @abstractmethod
    def status(self) -> GpuStatus: ...

    @abstractmethod
    def layout(self) -> MigLayout:
        """Return the card's MIG profiles and instances."""

    @abstractmethod
    def nvlinks(self) -> tuple[NvLink, ...]:
        """Return the card's active NVLinks."""

    @abstractmethod
    def set_mig(self, on: bool) -> None:
        """Request a MIG mode. If the card needs a reset for that, the change may stay pending."""

    @abstractmethod
    def enable_persistence(self) -> None:
        """Turn on the kernel driver's own persistence mode, which needs no daemon."""

    @abstractmethod
    def make_nodes(self, paths: Sequence[str]) -> None:
        """Create those of NVIDIA's device nodes that are missing."""

    @abstractmethod
    def kernel_log(self, as_root: bool) -> tuple[XidEntry, ...]:
        """Return the card's Xids and resets that are still in the kernel's log, oldest first."""

    @abstractmethod
    def log_reset(self) -> None:
        """Record in the kernel's log that the card has been reset."""

    @abstractmethod
    def create(self, profile: int, start: int) -> None:
        """Create a MIG GPU instance at slice `start` and its compute instance, where missing."""

    @abstractmethod
    def destroy(self, instance: int) -> None:
        """Remove a MIG GPU instance with its compute instances."""

    @abstractmethod
    def lock_for_unbind(self) -> bool:
        """Take the unbind lock. Return False if the card has clients, which block an unbind."""

    @abstractmethod
    def unlock(self) -> None:
        """Release the unbind lock. While it is held, every open of the card fails."""
