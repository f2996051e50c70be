"""`StorageDriver`: what the agent also needs from a driver whose units are whole drives."""

from abc import abstractmethod
from typing import NamedTuple

from accel.drivers.contract.driver import Driver


class DriveReading(NamedTuple):
    """A drive's serial and write counter, which show whether it was written since an erase."""

    serial: str
    writes: int
    """How many write commands the drive has completed in its life, on any machine."""


class StorageDriver(Driver):
    """A driver whose offers have one position for each drive, and whose release erases it."""

    @abstractmethod
    def read_if_live(self, drive: str) -> DriveReading | None:
        """Read a drive's serial and write counter, or return None if that needs a rebind."""

    @abstractmethod
    def read(self, drive: str) -> DriveReading:
        """Read a drive's serial and write counter, briefly rebinding it if need be.

        Raise InUse if a guest has it open.
        """

    @abstractmethod
    def erase_idle(self, drive: str, serial: str) -> DriveReading:
        """Erase a drive that nobody uses, if it has this serial, and return a new reading."""
