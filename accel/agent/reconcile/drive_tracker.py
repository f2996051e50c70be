"""Keeps track of whether a device's drives are clean, and hands out none that is not."""

import uuid
from collections.abc import Iterable, Iterator

from accel.agent.journal import DeviceJournal, UnitRecord
from accel.drivers import Driver, Unsuitable
from accel.drivers.contract.storage import DriveReading, StorageDriver
from accel.model.devices.drives import (
    Drive,
    PendingErase,
    StorageOrder,
    StorageReport,
    clean_command,
)
from accel.model.hardware import Device, Holding, Unit
from accel.model.states import HOLDS_PLACE, Outcome


class DriveTracker:
    """A drive is clean from its erase until it is handed out, written to, or seen to be gone.

    The ticket is not journaled, so an order to erase does not outlive the agent that it was for.
    Nor are the owners: a drive may have been anywhere while no agent was running.
    """

    def __init__(self, record: DeviceJournal) -> None:
        self._record = record
        self._ticket: str | None = None
        self._watched: set[str] = set()
        self._answered: str | None = None
        self.pending: dict[str, PendingErase] = {}
        """By VAN, the erases that wait for the ledger's answer."""
        self.new_owners: dict[str, str | None] = {}
        """For each VAN whose drive has stayed in sight since that was known, who else has it."""
        self.ordered: list[Drive] | None = None
        """While an order to erase is due, the drives as they were reported for it."""
        self.fault: str | None = None
        """Why the last order to erase failed."""

    def get(self, address: str) -> Drive:
        return self._record.drives.get(address) or Drive(address)

    def accept(self, order: StorageOrder | None) -> None:
        if order is None:
            return
        for van, erase in list(self.pending.items()):
            if erase.id in order.owners:
                self.new_owners[van] = order.owners[erase.id]
                del self.pending[van]
        if order.ticket and order.ticket == self._ticket:
            self._answered, self._ticket = order.ticket, None
            self.ordered, self.fault = list(self._record.drives.values()), "it was interrupted"
        for drive in list(self._record.drives.values()):
            if (
                drive.erasure
                and drive.serial in order.lapsed
                and drive.address not in self._watched
            ):
                self._put(Drive(drive.address))  # It may not have come back, so it is read anew.

    def observe(self, driver: Driver, device: Device) -> None:
        """Follow an inspection."""
        if not isinstance(driver, StorageDriver):
            self.forget()
            return
        parts = device.deployables
        offered = {p.name for part in parts for offer in part.offers for p in offer.positions}
        foreign = {_address(each) for part in parts for each in part.foreign}
        owned = {_address(entry.unit): entry for entry in self._owners()}
        for address in self._record.drives.keys() - offered - owned.keys():
            self._remove(address)
        for address in sorted({*offered, *owned}):
            drive, entry = self.get(address), owned.get(address)
            serial = _serial(entry.unit) if entry else None
            reading = driver.read_if_live(address)
            if reading:
                drive = _compared(drive, reading)
            elif serial and entry and entry.outcome is Outcome.READY:
                drive = Drive(address, serial)
            # The drive of a lost unit may have made way for another.
            if (entry and serial in (None, drive.serial)) or address in foreign:
                drive = Drive(address, drive.serial, reading and reading.writes)
            self._put(drive)

    def note_reboot(self) -> None:
        """Forget the serials of withheld drives, as VFIO would hide that one has been replaced."""
        handed_out = {_address(entry.unit) for entry in self._owners()}
        for drive in list(self._record.drives.values()):
            if not drive.erasure and drive.address not in handed_out:
                self._put(Drive(drive.address))

    def lose_sight(self, vans: Iterable[str]) -> None:
        """Their drives may get other owners before they are seen again."""
        for van in vans:
            self.pending.pop(van, None)
            self.new_owners.pop(van, None)

    def must_wait(self, driver: Driver | None, unit: Unit) -> bool:
        """Before a release. If it is not known whose the drive is now, the next report asks."""
        serial = _serial(unit) or self.get(_address(unit)).serial
        if not (isinstance(driver, StorageDriver) and unit.handle and serial):
            return False
        if unit.uuid not in (*self.new_owners, *self.pending):
            self.pending[unit.uuid] = PendingErase(str(uuid.uuid4()), unit.uuid, serial)
        return unit.uuid in self.pending

    def forget(self) -> None:
        for address in list(self._record.drives):
            self._remove(address)

    def read(self, driver: StorageDriver, address: str) -> Drive:
        """Ask the drive itself, even if it is on VFIO."""
        self._put(_compared(self.get(address), driver.read(address)))
        return self.get(address)

    def require_clean(self, driver: Driver, unit: Unit) -> None:
        """Before a unit is made. One that has been handed out gets its own data back."""
        if not isinstance(driver, StorageDriver) or unit.handle:
            return
        address = _address(unit)
        if not (self.get(address).erasure and self.read(driver, address).erasure):
            command = clean_command(driver.conf.host, self._record.address)
            raise Unsuitable(f"{address} is not known to be clean; {command} erases it")
        self.new_owners[unit.uuid] = None

    def released(self, driver: Driver, unit: Unit) -> None:
        """After its driver has released a unit. Without a handle, that erased nothing."""
        if isinstance(driver, StorageDriver) and unit.handle:
            self.erased(_address(unit), driver.read(_address(unit)))
        self.lose_sight([unit.uuid])

    def erased(self, address: str, reading: DriveReading) -> None:
        self._put(Drive(address, reading.serial, reading.writes, str(uuid.uuid4())))
        self._watched.add(address)

    def marked_clean(self, unit: Unit) -> None:
        """An admin's word covers the drive that was handed out, and not its replacement."""
        if self.new_owners.get(unit.uuid):
            return  # Nor does it cover what a later owner has written.
        drive = self._record.drives.get(_address(unit))
        if drive and drive.serial and drive.serial == _serial(unit):
            self._put(Drive(drive.address, drive.serial, erasure=str(uuid.uuid4())))

    def report(self, driver: Driver | None) -> StorageReport | None:
        if not isinstance(driver, StorageDriver):
            return None
        self._ticket = self._ticket or str(uuid.uuid4())
        return StorageReport(
            drives=tuple(drive for _, drive in sorted(self._record.drives.items())),
            ticket=self._ticket,
            handed_out=tuple(sorted({_address(entry.unit) for entry in self._owners()})),
            watched=tuple(sorted(self._watched)),
            answered=self._answered,
            fault=self.fault,
            pending=tuple(self.pending.values()),
        )

    def _owners(self) -> Iterator[UnitRecord]:
        for book in self._record.books.values():
            for entry in book.entries.values():
                if entry.outcome in HOLDS_PLACE and entry.unit.handle and entry.located:
                    yield entry

    def _put(self, drive: Drive) -> None:
        if self.get(drive.address).serial not in (None, drive.serial):
            self.lose_sight([*self.pending, *self.new_owners])
        if drive != self._record.drives.get(drive.address):
            self._record.drives[drive.address], self._ticket = drive, None
        if not drive.erasure:
            self._watched.discard(drive.address)

    def _remove(self, address: str) -> None:
        self._put(Drive(address))
        del self._record.drives[address]
        self._ticket = None


def _compared(drive: Drive, reading: DriveReading) -> Drive:
    same = drive.serial == reading.serial and drive.writes in (None, reading.writes)
    return Drive(drive.address, reading.serial, reading.writes, drive.erasure if same else None)


def _address(holder: Unit | Holding) -> str:
    return holder.place.position.name if holder.place.position else ""


def _serial(unit: Unit) -> str | None:
    return unit.handle.details.get("serial") if unit.handle else None
