"""What the agent needs, beyond the driver contract, of a driver whose units are whole drives."""

from abc import abstractmethod
from typing import NamedTuple

from accel.drivers.contract.driver import Driver


class DriveReading(NamedTuple):
    serial: str
    writes: int
    """How many write commands the drive has completed in its life, on any machine."""


class StorageDriver(Driver):
    """Each position of its offers is one drive, and a release erases it."""

    @abstractmethod
    def read_if_live(self, drive: str) -> DriveReading | None:
        """Read a drive without changing anything, or return None if that is not possible."""

    @abstractmethod
    def read(self, drive: str) -> DriveReading:
        """Read a drive, on the host's driver for a moment if need be; or raise InUse."""

    @abstractmethod
    def erase_idle(self, drive: str, serial: str) -> DriveReading:
        """Erase a drive that nobody uses, if it has this serial, and read it afterwards."""
