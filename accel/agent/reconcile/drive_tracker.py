"""Keeps track of whether a device's drives are clean, and hands out none that is not."""

import uuid
from collections.abc import Iterable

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
from accel.model.states import Outcome


class DriveTracker:
    """A device's drives: which are clean, and which erases wait or have been ordered.

    A drive is clean from its erase until it is handed out, written to, or seen to be gone.

    The ticket is not journaled, so an order to erase does not outlive the agent that it was for.
    Nor are the new owners: a drive may have been anywhere while no agent was running.
    """

    def __init__(self, journal: DeviceJournal) -> None:
        self._journal = journal
        self._ticket: str | None = None
        """What an order to erase must quote; see `StorageReport` for this and the next two."""
        self._watched: set[str] = set()
        self._answered: str | None = None
        self.pending: dict[str, PendingErase] = {}
        """By VAN, the erases that wait for the ledger's answer."""
        self.new_owners: dict[str, str | None] = {}
        """By VAN, the other VAN that now has its drive, or None. Kept while the drive stays put."""
        self.ordered: list[Drive] | None = None
        """While an order to erase is due, the drives as they were reported for it."""
        self.fault: str | None = None
        """Why the last order to erase failed."""

    def get(self, address: str) -> Drive:
        """Return what is known of the drive at an address, which may be nothing."""
        return self._journal.drives.get(address) or Drive(address)

    def accept_order(self, order: StorageOrder | None) -> None:
        """Record an order's new drive owners, its request to erase, and its lapsed erases."""
        if order is None:
            return
        for van, erase in list(self.pending.items()):
            if erase.id in order.owners:
                self.new_owners[van] = order.owners[erase.id]
                del self.pending[van]
        if order.ticket and order.ticket == self._ticket:
            self._answered, self._ticket = order.ticket, None
            self.ordered, self.fault = list(self._journal.drives.values()), "it was interrupted"
        for drive in list(self._journal.drives.values()):
            lapsed = drive.serial in order.lapsed and drive.address not in self._watched
            if drive.erasure and lapsed:
                self._update(Drive(drive.address))  # It may not have come back, so it is read anew.

    def update_from_inspection(self, driver: Driver, device: Device) -> None:
        """Update the list of drives from a description. One that is in use stops being clean."""
        if not isinstance(driver, StorageDriver):
            self.forget_all()
            return
        offers = [offer for spec in device.deployables for offer in spec.offers]
        offered = {position.name for offer in offers for position in offer.positions}
        foreign = {_address(each) for spec in device.deployables for each in spec.foreign}
        owned = {_address(record.unit): record for record in self._handed_out_records()}
        for address in self._journal.drives.keys() - offered - owned.keys():
            self._remove(address)
        for address in sorted({*offered, *owned}):
            drive, record = self.get(address), owned.get(address)
            serial = _serial(record.unit) if record else None
            reading = driver.read_if_live(address)
            if reading:
                drive = _with_reading(drive, reading)
            elif serial and record and record.outcome is Outcome.READY:
                drive = Drive(address, serial)
            # The drive of a lost unit may have made way for another.
            if (record and serial in (None, drive.serial)) or address in foreign:
                drive = Drive(address, drive.serial, reading and reading.writes)
            self._update(drive)

    def forget_withheld_serials(self) -> None:
        """Forget withheld drives' serials after a reboot, as VFIO would hide a replacement."""
        handed_out = {_address(record.unit) for record in self._handed_out_records()}
        for drive in list(self._journal.drives.values()):
            if not drive.erasure and drive.address not in handed_out:
                self._update(Drive(drive.address))

    def forget_owners(self, vans: Iterable[str]) -> None:
        """Forget who has these VANs' drives, which may change owners while they are not seen."""
        for van in vans:
            self.pending.pop(van, None)
            self.new_owners.pop(van, None)

    def defer_erase(self, driver: Driver | None, unit: Unit) -> bool:
        """Return whether a release must wait until the ledger says who has the drive now.

        If so, the erase becomes pending, and the next report asks.
        """
        serial = _serial(unit) or self.get(_address(unit)).serial
        if not (isinstance(driver, StorageDriver) and unit.handle and serial):
            return False
        if unit.uuid not in (*self.new_owners, *self.pending):
            self.pending[unit.uuid] = PendingErase(str(uuid.uuid4()), unit.uuid, serial)
        return unit.uuid in self.pending

    def forget_all(self) -> None:
        for address in list(self._journal.drives):
            self._remove(address)

    def read(self, driver: StorageDriver, address: str) -> Drive:
        """Read a drive's serial and write count, even on VFIO, and return its new state."""
        self._update(_with_reading(self.get(address), driver.read(address)))
        return self.get(address)

    def require_clean(self, driver: Driver, unit: Unit) -> None:
        """Raise Unsuitable unless a new unit's drive is clean, as checked by reading it.

        A unit that has been handed out gets its own data back, so it is not checked.
        """
        if not isinstance(driver, StorageDriver) or unit.handle:
            return
        address = _address(unit)
        if not (self.get(address).erasure and self.read(driver, address).erasure):
            command = clean_command(driver.conf.host, self._journal.address)
            raise Unsuitable(f"{address} is not known to be clean; {command} erases it")
        self.new_owners[unit.uuid] = None

    def record_release(self, driver: Driver, unit: Unit) -> None:
        """Record the erase that a driver's release did. Without a handle, it erased nothing."""
        if isinstance(driver, StorageDriver) and unit.handle:
            self.record_erase(_address(unit), driver.read(_address(unit)))
        self.forget_owners([unit.uuid])

    def record_erase(self, address: str, reading: DriveReading) -> None:
        """Record a drive as clean, with a new erase id."""
        self._update(Drive(address, reading.serial, reading.writes, str(uuid.uuid4())))
        self._watched.add(address)

    def mark_clean(self, unit: Unit) -> None:
        """Record a unit's drive as clean because an admin says so, unless it has been replaced."""
        if self.new_owners.get(unit.uuid):
            return  # The mark does not cover what a later owner has written.
        drive = self._journal.drives.get(_address(unit))
        if drive and drive.serial and drive.serial == _serial(unit):
            self._update(Drive(drive.address, drive.serial, erasure=str(uuid.uuid4())))

    def build_report(self, driver: Driver | None) -> StorageReport | None:
        """Return the drives' state with a current ticket, or None if the driver has no drives."""
        if not isinstance(driver, StorageDriver):
            return None
        self._ticket = self._ticket or str(uuid.uuid4())
        handed_out = {_address(record.unit) for record in self._handed_out_records()}
        return StorageReport(
            drives=tuple(drive for _, drive in sorted(self._journal.drives.items())),
            ticket=self._ticket,
            handed_out=tuple(sorted(handed_out)),
            watched=tuple(sorted(self._watched)),
            answered=self._answered,
            fault=self.fault,
            pending=tuple(self.pending.values()),
        )

    def _handed_out_records(self) -> list[UnitRecord]:
        """Return the records of the units that have a drive which their release must erase."""
        held = self._journal.held_records()
        return [record for record in held if record.unit.handle and record.located]

    def _update(self, drive: Drive) -> None:
        """Store a drive's state. Any change voids the ticket, and a new serial the known owners."""
        if self.get(drive.address).serial not in (None, drive.serial):
            self.forget_owners([*self.pending, *self.new_owners])
        if drive != self._journal.drives.get(drive.address):
            self._journal.drives[drive.address], self._ticket = drive, None
        if not drive.erasure:
            self._watched.discard(drive.address)

    def _remove(self, address: str) -> None:
        """Drop a drive from the journal, which voids the ticket."""
        self._update(Drive(address))
        del self._journal.drives[address]
        self._ticket = None


def _with_reading(drive: Drive, reading: DriveReading) -> Drive:
    """Return the drive with a new reading. It stays clean only if the reading is unchanged."""
    same = drive.serial == reading.serial and drive.writes in (None, reading.writes)
    return Drive(drive.address, reading.serial, reading.writes, drive.erasure if same else None)


def _address(holder: Unit | Holding) -> str:
    """Return the address of a unit's or a holding's drive, which is its position's name."""
    return holder.place.position.name if holder.place.position else ""


def _serial(unit: Unit) -> str | None:
    """Return the serial of the drive that was handed out as this unit, if any."""
    return unit.handle.details.get("serial") if unit.handle else None
