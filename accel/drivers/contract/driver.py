"""The driver contract: the `Driver` base class, and the errors that a driver raises."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.host import Host
from accel.model.handles import Handle
from accel.model.hardware import Deployable, Device, Holding, Image, Place, Unit
from accel.model.topology import Partition


class DriverError(Exception):
    """A driver call failed. The message reaches whoever asked for the unit.

    Like an OSError, it fails a bind, and quarantines the place of a unit that is being released.
    """


class InUse(DriverError):
    """Somebody has the hardware open, so it was left alone. The agent tries again later."""


class Missing(DriverError):
    """The device is not there. The agent restores its units when it returns."""


class Replaced(DriverError):
    """The hardware that was handed out has been replaced by other hardware at its address.

    The agent treats it as any DriverError, unless it was only cleaning after a unit that the ledger
    has forgotten. Then it goes on.
    """


class Unsuitable(DriverError):
    """Nothing is broken, but this driver will not offer the device, or load the bitstream.

    The reason is shown, and no other driver gets the device.
    """


class Declined(Unsuitable):
    """The device is not this driver's after all, so the next driver may have it."""


class Driver(ABC):
    """Discovers one kind of device, and prepares, verifies and releases its units.

    A driver reaches the machine through `self.host` alone. Each method may be repeated, also after
    a crash half-way. Calls for one address never overlap; calls for different addresses do. The
    agent calls `verify`, and the methods that change hardware, only if the card that the unit was
    made on is still at the address.
    """

    options: ClassVar[Mapping[str, Sequence[cfg.Opt]]] = {}
    """The driver's options, by section. They are registered before the driver is constructed."""

    def __init__(self, host: Host, conf: cfg.ConfigOpts) -> None:
        self.host = host
        self.conf = conf

    @abstractmethod
    def scan(self) -> Sequence[str]:
        """Return the addresses of devices that may be this driver's, without waiting on any."""

    def parts(self, address: str) -> Sequence[str]:
        """Return the device's other addresses, such as its VFs'. No other driver gets them."""
        return ()

    @abstractmethod
    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        """Describe a device without changing it.

        `ours` are the units that accel has on it; report anything else that it holds as foreign.
        `last` is the previous description, for what the device does not show while it is in use. If
        the device has a serial number or a UUID, put that in `board_info` as `hardware_id`.
        """

    @abstractmethod
    def prepare(self, address: str, unit: Unit) -> Handle:
        """Create the unit on the hardware, read the result back, and return its attach handle."""

    @abstractmethod
    def verify(self, address: str, unit: Unit) -> bool:
        """Return whether a prepared unit still matches its handle, without changing anything."""

    @abstractmethod
    def release(self, address: str, unit: Unit) -> None:
        """Remove the unit, even if it is half made, and clean its place; or raise InUse."""

    def require_unused(self, address: str, unit: Unit) -> None:
        """Raise InUse if a guest, a container or a process has a prepared unit. Change nothing.

        An expired lease is released only once this returns, so with this default it never is.
        """
        raise DriverError("its driver cannot tell")

    def activate_partition(self, partition: Partition, *, ours: bool) -> None:  # noqa: B027
        """Activate a partition and read that back, before any of its units is prepared.

        Raise InUse, with nothing changed, if that is not safe, or if it is active and not `ours`,
        which says that an earlier call may have activated it. `verify` must check that it stays so.
        """

    def deactivate_partition(self, partition: Partition) -> None:  # noqa: B027
        """Deactivate a partition of ours, if it is active; or raise InUse while a member is open.

        This precedes the `release` of each of its units.
        """

    def outlasts_reboot(self, address: str, unit: Unit) -> bool:
        """Return whether what is in the unit's place after a reboot can still be the unit.

        If not, it counts as foreign, and is not released. This must change nothing.

        It is also asked after a `prepare` that failed to restore the unit, so that what was half
        made is not mistaken for other software's. If the agent dies during a restore, whatever is
        in the place at its next start counts as the unit's.
        """
        return True

    def cleaning_time(self) -> float:
        """Return how many seconds beyond `operation_timeout` a `release` may take."""
        return 0

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        """Return the place of a unit imported from Cyborg, given its handle. Change nothing."""
        raise DriverError("its driver cannot take over units that it did not make")

    def runs(self, address: str, deployable: str, image: Image) -> bool:
        """Return whether the deployable already has the bitstream's function loaded."""
        return False

    def load(self, address: str, deployable: str, image: Image, file: Path) -> None:
        """Program a bitstream whose digest has been checked, and read it back; or raise InUse."""
        raise DriverError("its driver loads no bitstreams")

    def reload(self, address: str, unit: Unit, image: Image, file: Path) -> None:
        """Program a bitstream for the region's only owner, who may have `unit` open.

        The unit must still match its handle afterwards. This default works only while the unit is
        closed.
        """
        self.load(address, unit.deployable, image, file)
        self.prepare(address, unit)


def partition_holding(name: str) -> Holding:
    """Return the foreign holding by which `inspect` shows that a device's partition is active."""
    return Holding(f"partition {name}", Place("active partition", "active partition"))


def trait(*words: object) -> str:
    """Join words into a custom trait: `trait("mdev", "mtty-1")` is CUSTOM_MDEV_MTTY_1."""
    name = "_".join(map(str, ("custom", *words))).upper()
    return re.sub(r"[^A-Z0-9]+", "_", name)[:255]
