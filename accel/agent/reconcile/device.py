"""One device in the agent's care: its record, its driver, and how it was last seen."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from oslo_log import log

from accel.agent import blank_bitstreams, discovery
from accel.agent.journal import DeployableJournal, DeviceJournal, Journal, UnitRecord
from accel.agent.reconcile.card_identity import Displaced, IdentityCheck
from accel.agent.reconcile.drive_tracker import DriveTracker
from accel.agent.reconcile.health import Health
from accel.agent.reconcile.moved_drives import MovedDrives
from accel.agent.reconcile.moved_fpgas import MovedFpgas
from accel.drivers import Driver, DriverError, Missing
from accel.model.hardware import Deployable, Device, Image, Unit
from accel.model.states import HOLDS_PLACE, Outcome

LOG = log.getLogger(__name__)


class JournalError(OSError):
    """A record could not be written, so the step that it announces must not be taken."""


class DeviceContext:
    """What the steps of a pass share. Each is in the journal before the hardware is touched."""

    def __init__(
        self,
        record: DeviceJournal,
        drivers: Mapping[str, Driver],
        journal: Journal,
        clock: Callable[[], float],
        blanks: blank_bitstreams.BlankSettings,
        whereabouts: MovedDrives,
        moved_fpgas: MovedFpgas,
    ) -> None:
        whereabouts.add(record)
        self.record = record
        self.address = record.address
        self.drivers = drivers
        self.clock = clock
        self.blanks = blanks
        self.whereabouts = whereabouts
        self.health = Health(record, clock())
        self.drives = DriveTracker(record)
        self.identity = IdentityCheck(record)
        self._journal = journal
        self._moved_fpgas = moved_fpgas
        self.fault: str | None = None
        self.missing = False
        self.displaced = False
        """It is missing, and other hardware has its address."""
        self.occupant: Device | None = None
        """What the last inspection showed at its address, even if that is another card."""
        self.blind = False
        """The last inspection failed."""
        self.stale = True
        """Something has happened since the last inspection."""
        self.claimed = True
        """Its driver still offers it."""
        self.doing: tuple[str, float] | None = None
        """The driver call in progress, and when it began."""
        self.allowance = 0.0
        """The extra seconds that the call has, if it is a slow cleaning."""

    @property
    def driver(self) -> Driver:
        name = str(self.record.driver)
        if name not in self.drivers:
            raise DriverError(f"{name} is not in [agent] enabled_drivers")
        return self.drivers[name]

    def shape(self, name: str) -> Deployable:
        assert self.record.device is not None
        return self.record.device.deployable(name) or Deployable(name=name, offers=())

    def entries(self) -> list[UnitRecord]:
        return [entry for book in self.record.books.values() for entry in book.entries.values()]

    def save(self) -> None:
        try:
            self._journal.save(self.record)
        except OSError as error:
            why = f"the agent cannot keep its journal: {discovery.describe_error(error)}"
            raise JournalError(error.errno, why) from error

    def look(self) -> None:
        """Inspect the device, unless nothing has happened since the last time."""
        if not self.stale:
            return
        record, self.stale = self.record, False
        try:
            device = self.inspect()
            self.whereabouts.note_device(device)
            with self.calling("inspecting it"):
                self.drives.observe(self.driver, device)
                self._moved_fpgas.inherit(record, device, self.driver)
            record.device = self.occupant = replace(
                device, deployables=tuple(map(self._vouched, device.deployables))
            )
            dropped = f"{record.driver} no longer offers it; see the agent's configuration"
            self.fault = self.health.fault(self.clock()) if self.claimed else dropped
            self.missing = self.displaced = self.blind = False
        except Exception as error:
            self.blind, self.displaced, self.occupant = True, isinstance(error, Displaced), None
            self.fault, self.missing = discovery.describe_error(error), isinstance(error, Missing)
            if self.missing:
                self.lose_everything(self.fault)
                self.whereabouts.note_missing(self.address)
            if self.displaced and self.claimed:
                self._look_at_occupant()
            if self.missing and not self.occupant:
                self.drives.forget()

    def drop_released_from_description(self, name: str, book: DeployableJournal) -> None:
        """An outdated description would have the ledger release these units again and again."""
        assert self.record.device is not None
        gone = {uuid for uuid, each in book.entries.items() if each.outcome is Outcome.RELEASED}
        shapes = (
            replace(each, foreign=tuple(held for held in each.foreign if held.name not in gone))
            if each.name == name
            else each
            for each in self.record.device.deployables
        )
        self.record.device = replace(self.record.device, deployables=tuple(shapes))

    def inspect(self, without: UnitRecord | None = None) -> Device:
        """What is left of a unit that the driver is not told of shows as foreign."""
        held = [e for e in self.entries() if e.outcome in HOLDS_PLACE and e.located]

        def ours() -> list[Unit]:
            return [e.unit for e in held if e is not without and self.owns_place(e)]

        with self.calling("inspecting it"):
            return self.identity.inspect(self.driver, ours)

    def recognize(self, unit: Unit) -> Unit:
        """Raise unless the unit's own card is at the address. No driver may act before this.

        The unit comes back with the card's identity.
        """
        self.identity.require(self.driver, unit)
        return self.identity.stamped(unit)

    def release(self, unit: Unit) -> None:
        """Have the driver remove a unit and clean its place, if its card is still the same."""
        self.recognize(unit)
        self.allowance = float(self.driver.cleaning_time())
        self.driver.release(self.address, unit)

    def owns_place(self, entry: UnitRecord) -> bool:
        return not entry.rebooted or self.driver.outlasts_reboot(self.address, entry.unit)

    def lose_everything(self, why: str) -> None:
        self.whereabouts.forget(self.address)
        self.drives.lose_sight(entry.unit.uuid for entry in self.entries())
        if not self.displaced:
            self.identity.note_away()
        for book in self.record.books.values():
            book.loaded = None
        for entry in self.entries():
            if entry.outcome in (Outcome.READY, Outcome.LOST):
                self.set(entry, Outcome.LOST, why)
                entry.wiped = True
            entry.reloading = False

    def load(
        self, name: str, book: DeployableJournal, image: Image, file: Path, owner: Unit | None
    ) -> None:
        # A function id is only the image's claim, so the digest must match as well.
        same = book.loaded is not None and book.loaded.digest == image.digest
        if owner or not (same and self.driver.runs(self.address, name, image)):
            blank_bitstreams.note_loading(book, image)
            self.record.reprogrammed = True
            self.save()
            if owner:
                self.driver.reload(self.address, owner, image, file)
            else:
                self.driver.load(self.address, name, image, file)
        blank_bitstreams.note_loaded(book, image)

    def wipe(
        self, name: str, book: DeployableJournal, blank: blank_bitstreams.BlankBitstream | None
    ) -> None:
        if blank is None:
            return
        if blank.wipes:
            book.loaded = None  # It wipes only when it is loaded, so a copy that runs is no use.
        self.load(name, book, blank.image, blank.file, None)
        book.loaded = None  # No source has it, so no unit may count on getting it back.
        if blank.wipes:
            self.allowance += self.blanks.wiping_time
            self.blanks.sleep(self.blanks.wiping_time)
            book.wiped, book.last_project = True, None

    @contextmanager
    def changing(self, entry: UnitRecord, verb: str, failure: Outcome) -> Iterator[None]:
        self.save()
        self.stale = True
        try:
            with self.calling(f"{verb} {entry.unit.uuid}"):
                yield
        except Exception as error:
            self.set(entry, failure, discovery.describe_error(error))

    @contextmanager
    def calling(self, what: str) -> Iterator[None]:
        self.doing = what, self.clock()
        try:
            yield
        finally:
            self.doing, self.allowance = None, 0

    def set(self, entry: UnitRecord, outcome: Outcome, fault: str | None = None) -> None:
        if (entry.outcome in HOLDS_PLACE) != (outcome in HOLDS_PLACE):
            self.stale = True  # What counts as foreign has changed.
        if (outcome, fault) != (entry.outcome, entry.fault):
            unit, why = entry.unit, f": {fault!r}" if fault else ""
            LOG.log(
                log.WARNING if fault else log.INFO,
                "VAN %s on %r is %s, after %s%s",
                *(unit.uuid, unit.deployable, outcome, entry.request_id or "no known request", why),
            )
        entry.outcome, entry.fault = outcome, fault

    def _look_at_occupant(self) -> None:
        """It may be another unit's drive, which has to be erased here."""
        with suppress(Exception), self.calling("inspecting it"):
            self.occupant = discovery.inspect(self.driver, self.address, (), None)
            self.whereabouts.note_device(self.occupant)
            self.drives.observe(self.driver, self.occupant)

    def _vouched(self, shape: Deployable) -> Deployable:
        # Without the serial, which comes and goes with the card's kernel driver.
        known = self.record.identity
        shape = replace(shape, identity=known and replace(known, serial=""))
        shape = self.whereabouts.marked(self.address, shape)
        return blank_bitstreams.vouched(shape, self.record.books.get(shape.name), self.blanks)
