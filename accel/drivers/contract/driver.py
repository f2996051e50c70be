"""The driver contract."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from oslo_config import cfg

from accel.drivers.contract.host import Host
from accel.model.handles import Handle
from accel.model.hardware import Deployable, Device, Image, Place, Unit


class DriverError(Exception):
    """The message reaches whoever asked for the unit."""


class InUse(DriverError):
    """Somebody has the hardware open, so it was left alone."""


class Missing(DriverError):
    """The device is not there."""


class Replaced(DriverError):
    """Other hardware has the address of that which was handed out."""


class Unsuitable(DriverError):
    """Nothing is broken, but this driver will not offer the device, or load the bitstream."""


class Declined(Unsuitable):
    """The device is not this driver's after all, so the next driver may have it."""


class Driver(ABC):
    """Does the device end of a bind, through `self.host` alone.

    Each method returns or raises, and may be repeated, also after a crash half-way.
    Calls for one address never overlap; calls for different addresses do.
    The agent asks for no change, and no `verify`, unless the unit's own card is at the address.
    """

    options: ClassVar[Mapping[str, Sequence[cfg.Opt]]] = {}
    """The driver's options, by section. They are registered before it is made."""

    def __init__(self, host: Host, conf: cfg.ConfigOpts) -> None:
        self.host = host
        self.conf = conf

    @abstractmethod
    def scan(self) -> Sequence[str]:
        """The addresses of devices that may be this driver's. It must not wait on any of them."""

    def parts(self, address: str) -> Sequence[str]:
        """The device's other addresses, such as its VFs'. No other driver gets them."""
        return ()

    @abstractmethod
    def inspect(self, address: str, ours: Sequence[Unit], last: Device | None) -> Device:
        """Describe a device without changing it.

        Whatever it holds beyond `ours` is foreign. `last` is the previous description,
        for what the device does not show while it is in use. Where the device shows what tells
        it from others of its model, put that in `board_info` as `hardware_id`.
        """

    @abstractmethod
    def prepare(self, address: str, unit: Unit) -> Handle:
        """Make the unit, and return its handle only after reading the result back."""

    @abstractmethod
    def verify(self, address: str, unit: Unit) -> bool:
        """Whether a prepared unit is still as its handle says. It changes nothing."""

    @abstractmethod
    def release(self, address: str, unit: Unit) -> None:
        """Remove the unit, whole or half made, and clean its place; or raise InUse."""

    def outlasts_reboot(self, address: str, unit: Unit) -> bool:
        """Whether what a reboot has left in the unit's place is still the unit's own.

        If not, that counts as foreign, and is not released. It changes nothing.
        """
        return True

    def cleaning_time(self) -> float:
        """Seconds that `release` may take, beyond `operation_timeout`, before it counts as hung."""
        return 0

    def locate(self, address: str, deployable: Deployable, handle: Handle) -> Place:
        """The place of a unit that was imported with its handle. It changes nothing."""
        raise DriverError("its driver cannot take over units that it did not make")

    def runs(self, address: str, deployable: str, image: Image) -> bool:
        """Whether the deployable shows the image's function."""
        return False

    def load(self, address: str, deployable: str, image: Image, file: Path) -> None:
        """Program a bitstream whose digest has been checked, and read it back; or raise InUse."""
        raise DriverError("its driver loads no bitstreams")

    def reload(self, address: str, unit: Unit, image: Image, file: Path) -> None:
        """As `load`, at the wish of the region's only owner, who may have `unit` open.

        The unit must stay as its handle says. By default that works only while it is closed.
        """
        self.load(address, unit.deployable, image, file)
        self.prepare(address, unit)


def trait(*words: object) -> str:
    """A custom trait: `trait("mdev", "mtty-1")` is CUSTOM_MDEV_MTTY_1."""
    name = "_".join(map(str, ("custom", *words))).upper()
    return re.sub(r"[^A-Z0-9]+", "_", name)[:255]
