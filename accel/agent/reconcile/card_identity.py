"""Checks that the card at a device's address is the one that the journal has recorded.

An address passes to other hardware when cards are replaced or swapped, or buses renumbered.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from accel.agent import discovery
from accel.agent.journal import DeviceJournal, UnitRecord
from accel.drivers import Driver, DriverError, Missing, Replaced
from accel.drivers.host_access import identity
from accel.model.handles import PciAddress
from accel.model.hardware import Device, Identity, Unit
from accel.model.states import HOLDS_PLACE

REMEDY = "put that card back, or release its units and have an admin run `accel device forget`"


class Displaced(Missing):
    """The recorded card counts as missing, because other hardware has its address."""


class IdentityCheck:
    """A device's record passes to another card only once it holds no unit of the former one."""

    def __init__(self, record: DeviceJournal) -> None:
        self._record, self._address = record, record.address
        self._found = Identity()
        """What the last inspection showed."""

    def inspect(self, driver: Driver, ours: Callable[[], Sequence[Unit]]) -> Device:
        """Describe the device, or raise Displaced. `ours` gives the units to tell the driver of."""
        record = self._record
        # The PCI ids come first, so that no driver is asked about another kind of hardware.
        why = self._compare(driver, identity.read_pci_ids(driver.host, self._address))
        if not why:
            device = discovery.inspect(driver, self._address, self._own(ours()), record.device)
            why = self._compare(driver, identity.identify_device(driver.host, device), device)
        if why:
            record.displaced_by, record.was_away, record.reprogrammed = self._found, True, False
            # A driver may describe whatever it is pointed at, so only its scan is a claim.
            if self._former_entries() or self._address not in driver.scan():
                raise Displaced(f"{why}; {REMEDY}")
            device = discovery.inspect(driver, self._address, self._own(ours()), None)
            self.take(driver, device)
        record.identity = identity.merge(record.identity, self._found)
        record.displaced_by, record.was_away, record.reprogrammed = None, False, False
        for entry in self._held():
            if entry.located and self.matches(entry.unit):
                entry.unit = self.stamped(entry.unit)
        return device

    def take(self, driver: Driver, device: Device) -> None:
        """Make the record that of this card. What was known of another one's health goes."""
        record = self._record
        self._found = identity.identify_device(driver.host, device)
        if record.identity and identity.why_different(self._address, record.identity, self._found):
            record.failures = []
            for book in record.books.values():
                book.loaded = None
        record.device, record.identity, record.displaced_by = device, self._found, None

    def require(self, driver: Driver, unit: Unit) -> None:
        """Call it before a driver acts on a unit. It raises unless the unit's card is there."""
        record = self._record
        if unit.identity is None and (known := record.identity):
            unit = replace(
                unit, identity=known if record.displaced_by else Identity(known.products)
            )
        expected = identity.expected_for_unit(self._address, unit)
        on_bus = identity.read_pci_ids(driver.host, self._address)
        found = replace(self._found, products=on_bus.products or self._found.products)
        if why := identity.why_different(self._address, expected, found):
            raise Replaced(why)
        needs_inspection = expected.serial or not PciAddress.parse(self._address)
        is_unseen = record.was_away and not (expected.serial and found.serial)
        if record.identity is None or (needs_inspection and is_unseen):
            raise DriverError(
                f"until {self._address} can be inspected, nothing shows that it is the same card"
            )

    def note_away(self) -> None:
        """After a reboot or a removal, what was seen at the address no longer counts."""
        self._record.was_away, self._record.reprogrammed = True, False
        self._found = Identity()

    def matches(self, unit: Unit) -> bool:
        """Whether the last inspection showed nothing against this being the unit's card."""
        expected = identity.expected_for_unit(self._address, unit)
        return not identity.why_different(self._address, expected, self._found)

    def stamped(self, unit: Unit) -> Unit:
        """The unit with all that is known of its card, which must be this one."""
        known = self._record.identity
        if known is None or not self.matches(unit):
            return unit
        # While a serial is hidden, the recorded one may be that of an idle card's predecessor.
        seen = replace(known, serial=self._found.serial)
        return replace(unit, identity=identity.merge(unit.identity, seen))

    def holds_units(self) -> bool:
        """Whether the recorded card has any. After a lost journal, some may be another card's."""
        return bool(self._own([entry.unit for entry in self._held()]))

    def abandon_former_card(self) -> None:
        """Drop a displaced card's units, as the ledger has. Should it return, it is cleaned."""
        for entry in self._former_entries():
            for book in self._record.books.values():
                if book.entries.pop(entry.unit.uuid, None) and entry.unit.handle:
                    book.uncleaned += [entry.unit] if entry.unit.place.position else []

    def _compare(self, driver: Driver, found: Identity, device: Device | None = None) -> str | None:
        """Why this is not the recorded card."""
        record, other = self._record, self._record.displaced_by
        if device and other and not found.serial and found.products == other.products:
            found = other  # That it has gone to VFIO, and hides its serial, makes it no other card.
        if device or found.products not in ((), self._found.products):
            self._found = found
        if record.identity is None:
            return self._compare_with_description(driver, found, device)
        # Some bitstreams bring PCI ids of their own.
        changed = identity.is_other_product(record.identity, found)
        if changed and record.reprogrammed and self._address in driver.scan():
            added = Identity(found.products)
            for entry in self._held():
                known = entry.unit.identity
                if known and not identity.is_other_product(known, record.identity):
                    entry.unit = replace(entry.unit, identity=identity.merge(known, added))
            record.identity = identity.merge(record.identity, added)
        why = identity.why_different(self._address, record.identity, found)
        # A unit's handle has the serial of a drive that has hidden it from every inspection.
        for entry in () if record.identity.serial else self._held():
            expected = identity.expected_for_unit(self._address, entry.unit)
            if not identity.is_other_product(expected, found):
                why = why or identity.why_different(self._address, expected, found)
        return why

    def _compare_with_description(
        self, driver: Driver, found: Identity, device: Device | None
    ) -> str | None:
        """The first check of a record without an identity goes by its last description."""
        record, last = self._record, self._record.device
        assert last is not None
        described = f"{last.vendor.removeprefix('0x')}:{last.board_info.get('product_id')}"
        if found.products == (described,):
            record.identity = Identity(found.products)
            return None
        if device:
            same = (device.vendor, device.model) == (last.vendor, last.model)
        else:
            same = not (found.products and record.was_away) or self._address in driver.scan()
        former = Identity((f"{last.vendor} {last.model}",))
        return None if same else identity.why_different(self._address, former, found)

    def _own(self, units: Sequence[Unit]) -> list[Unit]:
        """Without those of an earlier card, which a restored database may name."""
        known = self._record.identity or Identity()
        return [
            unit
            for unit in units
            if not identity.why_different(self._address, unit.identity or Identity(), known)
        ]

    def _former_entries(self) -> list[UnitRecord]:
        """The units that the hardware now at the address cannot have been handed out as."""
        return [e for e in self._held() if not (e.unit.identity and self.matches(e.unit))]

    def _held(self) -> list[UnitRecord]:
        books = self._record.books.values()
        return [e for book in books for e in book.entries.values() if e.outcome in HOLDS_PLACE]
