"""The part of the host port that asks NVIDIA's own driver about one card."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
"""Every CUDA program needs them, and all cards share them."""


class VgpuType(NamedTuple):
    id: int
    name: str
    framebuffer_mb: int
    limit: int
    """How many fit on the physical card."""
    heads: int | None = None
    profile: int | None = None
    """The id of the MIG profile behind it, unless it is time-sliced."""


class GpuStatus(NamedTuple):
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
    """The next reset will change the MIG mode."""
    in_guest: bool = False
    """This host is a virtual machine, which cannot reset the card."""
    ecc_errors: int = 0
    """The uncorrectable ones since the last reset."""
    needs_reset: bool = False
    needs_reboot: bool = False
    remapping_failed: bool = False
    """Faulty memory could not be replaced with spare rows."""


class XidEntry(NamedTuple):
    """What the kernel's log says of a card."""

    sequence: int
    xid: int | None
    """The number of the driver's error report. None records a reset by accel."""


class MigProfile(NamedTuple):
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
    """A GPU instance. Until it has a compute instance, it has no UUID and no nodes."""

    id: int
    profile: int
    start: int
    size: int
    uuid: str = ""
    nodes: tuple[str, ...] = ()
    """What a container needs, beginning with the node that is this instance's alone."""


class MigLayout(NamedTuple):
    profiles: tuple[MigProfile, ...] = ()
    """Some cards show none while MIG mode is off."""
    instances: tuple[MigInstance, ...] = ()


class Nvml(ABC):
    """Failures are OSErrors: EBUSY for what is in use, and ENOSYS if NVML is not installed."""

    @abstractmethod
    def is_installed(self) -> bool:
        """The only call that also works for a card that is not on NVIDIA's driver."""

    @abstractmethod
    def status(self) -> GpuStatus: ...

    @abstractmethod
    def layout(self) -> MigLayout: ...

    @abstractmethod
    def set_mig(self, on: bool) -> None:
        """Ask for the mode. If the card needs a reset for that, the change may stay pending."""

    @abstractmethod
    def enable_persistence(self) -> None:
        """Turn on the kernel driver's own persistence mode, which needs no daemon."""

    @abstractmethod
    def make_nodes(self, paths: Sequence[str]) -> None:
        """Create those of NVIDIA's device nodes that are missing."""

    @abstractmethod
    def kernel_log(self, as_root: bool) -> tuple[XidEntry, ...]:
        """The card's entries that are still in the log, oldest first."""

    @abstractmethod
    def log_reset(self) -> None:
        """Record in the kernel's log that the card has been reset."""

    @abstractmethod
    def create(self, profile: int, start: int) -> None:
        """Make whichever is missing of a GPU instance and the compute instance that fills it."""

    @abstractmethod
    def destroy(self, instance: int) -> None:
        """Remove a GPU instance with its compute instances."""

    @abstractmethod
    def lock_for_unbind(self) -> bool:
        """False if the kernel driver has clients, for which an unbind would wait."""

    @abstractmethod
    def unlock(self) -> None:
        """Give the unbind lock back. While it is held, every open of the card fails."""
