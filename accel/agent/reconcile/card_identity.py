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

DISPLACED_ADVICE = (
    "put that card back, or release its units and have an admin run `accel device forget`"
)


class Displaced(Missing):
    """The recorded card counts as missing, because other hardware has its address."""


class IdentityCheck:
    """Compares the hardware at an address with the card that the journal records.

    The journal passes to another card only once it holds no unit of the former one.
    """

    def __init__(self, journal: DeviceJournal) -> None:
        self._journal, self._address = journal, journal.address
        self._last_seen = Identity()
        """What the last inspection showed."""

    def inspect(self, driver: Driver, our_units: Callable[[], Sequence[Unit]]) -> Device:
        """Return the driver's description of the device, and record the card's identity.

        Raise Displaced if other hardware is there and cannot take over the journal. `our_units`
        returns the units to tell the driver of.
        """
        journal, address = self._journal, self._address
        # The PCI ids come first, so that no driver is asked about another kind of hardware.
        why = self._why_other_card(driver, identity.read_pci_ids(driver.host, address))
        if not why:
            units = self._on_recorded_card(our_units())
            device = discovery.inspect(driver, address, units, journal.device)
            found = identity.identify_device(driver.host, device)
            why = self._why_other_card(driver, found, device)
        if why:
            journal.displaced_by = self._last_seen
            journal.was_away, journal.reprogrammed = True, False
            # A driver may describe whatever it is pointed at, so only its scan is a claim.
            if self._former_card_records() or address not in driver.scan():
                raise Displaced(f"{why}; {DISPLACED_ADVICE}")
            device = discovery.inspect(driver, address, self._on_recorded_card(our_units()), None)
            self.adopt_card(driver, device)
        journal.identity = identity.merge(journal.identity, self._last_seen)
        journal.displaced_by, journal.was_away, journal.reprogrammed = None, False, False
        for record in self._journal.held_records():
            if record.located and self.matches(record.unit):
                record.unit = self.with_identity(record.unit)
        return device

    def adopt_card(self, driver: Driver, device: Device) -> None:
        """Make the journal describe this card, dropping another card's failures and bitstreams."""
        journal = self._journal
        found = self._last_seen = identity.identify_device(driver.host, device)
        if journal.identity and identity.why_different(self._address, journal.identity, found):
            journal.failures = []
            for deployable in journal.deployables.values():
                deployable.loaded = None
        journal.device, journal.identity, journal.displaced_by = device, found, None

    def require_same_card(self, driver: Driver, unit: Unit) -> None:
        """Raise Replaced if the unit's card is not at the address, or DriverError if unknown."""
        journal = self._journal
        known = journal.identity
        if unit.identity is None and known:
            assumed = known if journal.displaced_by else Identity(known.products)
            unit = replace(unit, identity=assumed)
        expected = identity.expected_for_unit(self._address, unit)
        on_bus = identity.read_pci_ids(driver.host, self._address)
        found = replace(self._last_seen, products=on_bus.products or self._last_seen.products)
        if why := identity.why_different(self._address, expected, found):
            raise Replaced(why)
        needs_inspection = expected.serial or not PciAddress.parse(self._address)
        is_unseen = journal.was_away and not (expected.serial and found.serial)
        if journal.identity is None or (needs_inspection and is_unseen):
            raise DriverError(
                f"until {self._address} can be inspected, nothing shows that it is the same card"
            )

    def forget_last_seen(self) -> None:
        """Forget what was seen at the address, after a reboot or the card's removal."""
        self._journal.was_away, self._journal.reprogrammed = True, False
        self._last_seen = Identity()

    def matches(self, unit: Unit) -> bool:
        """Return whether the card seen at the last inspection may be the unit's card."""
        expected = identity.expected_for_unit(self._address, unit)
        return not identity.why_different(self._address, expected, self._last_seen)

    def with_identity(self, unit: Unit) -> Unit:
        """Return the unit with this card's identity added, unless it is another card's unit."""
        known = self._journal.identity
        if known is None or not self.matches(unit):
            return unit
        # While a serial is hidden, the recorded one may be that of an idle card's predecessor.
        seen = replace(known, serial=self._last_seen.serial)
        return replace(unit, identity=identity.merge(unit.identity, seen))

    def holds_units(self) -> bool:
        """Return whether the recorded card holds any unit. Units of earlier cards do not count."""
        return bool(self._on_recorded_card([each.unit for each in self._journal.held_records()]))

    def abandon_former_card(self) -> None:
        """Drop a displaced card's units, as the ledger has, and list their places as uncleaned."""
        for record in self._former_card_records():
            unit = record.unit
            for deployable in self._journal.deployables.values():
                if deployable.records.pop(unit.uuid, None) and unit.handle and unit.place.position:
                    deployable.uncleaned.append(unit)

    def _why_other_card(
        self, driver: Driver, found: Identity, device: Device | None = None
    ) -> str | None:
        """Return why `found` is not the recorded card, or None if it may be. Remember `found`.

        `device` is given once the driver has described it; before that, only the PCI ids are known.
        """
        journal, other = self._journal, self._journal.displaced_by
        if device and other and not found.serial and found.products == other.products:
            found = other  # It is still the other card, which now hides its serial on VFIO.
        if device or found.products not in ((), self._last_seen.products):
            self._last_seen = found
        if journal.identity is None:
            return self._why_not_as_described(driver, found, device)
        # Some bitstreams bring PCI ids of their own.
        changed = identity.is_other_product(journal.identity, found)
        if changed and journal.reprogrammed and self._address in driver.scan():
            added = Identity(found.products)
            for record in self._journal.held_records():
                known = record.unit.identity
                if known and not identity.is_other_product(known, journal.identity):
                    record.unit = replace(record.unit, identity=identity.merge(known, added))
            journal.identity = identity.merge(journal.identity, added)
        why = identity.why_different(self._address, journal.identity, found)
        if journal.identity.serial:
            return why
        # A unit's handle has the serial of a drive that has hidden it from every inspection.
        for record in self._journal.held_records():
            expected = identity.expected_for_unit(self._address, record.unit)
            if not identity.is_other_product(expected, found):
                why = why or identity.why_different(self._address, expected, found)
        return why

    def _why_not_as_described(
        self, driver: Driver, found: Identity, device: Device | None
    ) -> str | None:
        """Return why `found` does not fit the last description, in a journal with no identity."""
        journal, last = self._journal, self._journal.device
        assert last is not None
        described = f"{last.vendor.removeprefix('0x')}:{last.board_info.get('product_id')}"
        if found.products == (described,):
            journal.identity = Identity(found.products)
            return None
        if device:
            same = (device.vendor, device.model) == (last.vendor, last.model)
        else:
            same = not (found.products and journal.was_away) or self._address in driver.scan()
        former = Identity((f"{last.vendor} {last.model}",))
        return None if same else identity.why_different(self._address, former, found)

    def _on_recorded_card(self, units: Sequence[Unit]) -> list[Unit]:
        """Return the units without those of an earlier card, which a restored database may name."""
        known = self._journal.identity or Identity()
        return [
            unit
            for unit in units
            if not identity.why_different(self._address, unit.identity or Identity(), known)
        ]

    def _former_card_records(self) -> list[UnitRecord]:
        """Return the records of the held units not known to be on the card now at the address."""
        held = self._journal.held_records()
        return [each for each in held if not (each.unit.identity and self.matches(each.unit))]
