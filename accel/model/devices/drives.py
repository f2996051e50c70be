"""What is known of drives, which keep their data through resets, reboots and moves."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

ERASING_DRIVERS = ("nvme_driver", "inspur_nvme_ssd_driver")
"""The drivers that erase drives."""
STORAGE_CLASSES = ("01", "0501", "0502", "0805")
"""The PCI classes of mass storage, flash, CXL memory and SD card controllers."""


@dataclass(frozen=True)
class Drive:
    """One drive, as its agent knows it."""

    address: str
    serial: str | None = None
    """None until it has been read. A drive on VFIO does not show it."""
    writes: int | None = None
    """The drive's own count of write commands, when it was last read."""
    erasure: str | None = None
    """The id of the erase since which it has been clean, or None if it is not known to be."""


@dataclass(frozen=True)
class PendingErase:
    """An erase that waits for the ledger, since the released drive may have a new owner by now."""

    id: str
    """New each time the drive turns up, so that no answer from before that counts."""
    van: str
    serial: str


@dataclass(frozen=True, kw_only=True)
class StorageReport:
    """The drives of one device. There are several only if they share an IOMMU group."""

    drives: tuple[Drive, ...]
    ticket: str
    """An order to erase must quote it. It is good once, and only while nothing has changed."""
    handed_out: tuple[str, ...] = ()
    """The addresses of the drives that a release will erase."""
    watched: tuple[str, ...] = ()
    """The addresses of the drives that the running agent has erased, and seen ever since."""
    answered: str | None = None
    """The ticket of the last order that the agent took up."""
    fault: str | None = None
    """Why that order failed."""
    pending: tuple[PendingErase, ...] = ()
    """The erases that wait for an order to say whose the drive is now."""


@dataclass(frozen=True, kw_only=True)
class StorageOrder:
    """The part of an order that concerns a device's drives."""

    lapsed: tuple[str, ...] = ()
    """The serials of the drives that have been elsewhere in the fleet since their erase."""
    ticket: str | None = None
    """If set, erase the drives that are not clean. If a serial is unknown, only read it."""
    owners: Mapping[str, str | None] = field(default_factory=dict)
    """By the id of each pending erase, the other VAN that its drive is bound as, if any."""


@dataclass(frozen=True)
class StorageRecord:
    """What the ledger keeps with a device that has drives."""

    report: StorageReport
    lapsed: tuple[str, ...] = ()
    """The addresses of the drives whose erase the ledger does not accept."""
    cleaning: bool = False
    """An admin has asked for an erase with the report's ticket, and waits for the answer."""
    fault: str | None = None
    """Why the last such erase failed."""

    def is_clean(self, drive: Drive) -> bool:
        """Return whether the agent has erased the drive, and the ledger accepts that erase."""
        return drive.erasure is not None and drive.address not in self.lapsed

    def withheld(self) -> list[Drive]:
        """Return the idle drives that are not clean, which only an admin's order will erase."""
        idle = (each for each in self.report.drives if each.address not in self.report.handed_out)
        return [each for each in idle if not self.is_clean(each)]


def clean_command(host: str, address: str) -> str:
    """Return the command that erases a device's drives, quoted for a message."""
    return f"`accel device clean {shlex.join([host, address])}`"
