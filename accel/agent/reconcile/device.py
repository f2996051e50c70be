"""One device during a pass: its journal, its driver, and what its last inspection showed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from oslo_log import log

from accel.agent import discovery
from accel.agent.blank_bitstreams import BlankBitstream, BlankSettings
from accel.agent.journal import DeployableJournal, DeviceJournal, Journal, UnitRecord
from accel.agent.reconcile import private_bitstreams
from accel.agent.reconcile.card_identity import Displaced, IdentityCheck
from accel.agent.reconcile.drive_tracker import DriveTracker
from accel.agent.reconcile.health import Health
from accel.agent.reconcile.moved_drives import MovedDrives
from accel.agent.reconcile.moved_fpgas import MovedFpgas
from accel.agent.reconcile.partitions import PartitionTracker
from accel.agent.unit_states import Event, IllegalTransition
from accel.drivers import Driver, DriverError, Missing
from accel.model.hardware import Deployable, Device, Image, Unit
from accel.model.states import Outcome

LOG = log.getLogger(__name__)


class JournalError(OSError):
    """The journal could not be written, so the step that it announces must not be taken."""


class DriverCall(NamedTuple):
    """A driver call in progress."""

    activity: str
    """For a message, such as "inspecting it"."""
    started_at: float


class DeviceContext:
    """What the steps of a pass share. Each step is journaled before it touches the hardware."""

    def __init__(
        self,
        journal: DeviceJournal,
        drivers: Mapping[str, Driver],
        store: Journal,
        clock: Callable[[], float],
        blanks: BlankSettings,
        moved_drives: MovedDrives,
        moved_fpgas: MovedFpgas,
        partitions: PartitionTracker,
    ) -> None:
        partitions.add_device(journal)
        moved_drives.add_device(journal)
        self.journal = journal
        self.address = journal.address
        self.drivers = drivers
        self.clock = clock
        self.blanks = blanks
        self.moved_drives = moved_drives
        self.partitions = partitions
        self.health = Health(journal, clock())
        self.drives = DriveTracker(journal)
        self.identity = IdentityCheck(journal)
        self._store = store
        self._moved_fpgas = moved_fpgas
        self.fault: str | None = None
        self.missing = False
        self.displaced = False
        """The card is missing, and other hardware has its address."""
        self.occupant: Device | None = None
        """What the last inspection showed at the address, even if that is another card."""
        self.inspection_failed = False
        self.stale = True
        """The hardware or the records may have changed since the last inspection."""
        self.claimed = True
        """Its driver's scan still lists it."""
        self.current_call: DriverCall | None = None
        self.extra_timeout = 0.0
        """The seconds that the current call has beyond the usual timeout, for a slow cleaning."""

    @property
    def driver(self) -> Driver:
        """The driver that the journal names. Raise DriverError if it is not enabled."""
        name = str(self.journal.driver)
        if name not in self.drivers:
            raise DriverError(f"{name} is not in [agent] enabled_drivers")
        return self.drivers[name]

    def spec(self, name: str) -> Deployable:
        """Return a deployable's last description, which has no offers if it is gone."""
        assert self.journal.device is not None
        return self.journal.device.deployable(name) or Deployable(name=name, offers=())

    def save(self) -> None:
        """Write the journal. Raise JournalError if that fails."""
        try:
            self._store.save(self.journal)
        except OSError as error:
            why = f"the agent cannot keep its journal: {discovery.describe_error(error)}"
            raise JournalError(error.errno, why) from error

    def refresh(self) -> None:
        """Inspect the device if its description is stale. A failure becomes the device's fault."""
        if not self.stale:
            return
        self.stale = False
        try:
            self._record_inspection(self.inspect())
        except Exception as error:
            self._record_failed_inspection(error)

    def drop_released_from_description(self, name: str, deployable: DeployableJournal) -> None:
        """Remove released units from the foreign holdings in a deployable's last description.

        While inspections fail, the ledger would otherwise release these units again and again.
        """
        description = self.journal.device
        assert description is not None
        released = {
            uuid for uuid, each in deployable.records.items() if each.outcome is Outcome.RELEASED
        }
        specs = []
        for spec in description.deployables:
            foreign = tuple(held for held in spec.foreign if held.name not in released)
            specs.append(replace(spec, foreign=foreign) if spec.name == name else spec)
        self.journal.device = replace(description, deployables=tuple(specs))

    def inspect(self, without: UnitRecord | None = None) -> Device:
        """Return the driver's description of the device, after checking the card's identity.

        The driver is not told of the unit `without`, so whatever is left of it shows as foreign.
        """
        held = [each for each in self.journal.held_records() if each.located]

        def our_units() -> list[Unit]:
            return [each.unit for each in held if each is not without and self.owns_place(each)]

        with self.driver_call("inspecting it"):
            return self.identity.inspect(self.driver, our_units)

    def require_same_card(self, unit: Unit) -> Unit:
        """Return the unit with its card's identity, or raise if that card is not at the address.

        No driver may act on a unit before this check.
        """
        self.identity.require_same_card(self.driver, unit)
        return self.identity.with_identity(unit)

    def release(self, unit: Unit) -> None:
        """Have the driver remove a unit and clean its place, if its card is still the same."""
        self.require_same_card(unit)
        self.extra_timeout = float(self.driver.cleaning_time())
        self.driver.release(self.address, unit)

    def owns_place(self, record: UnitRecord) -> bool:
        """Return whether what is in the unit's place is ours. After a reboot it may not be."""
        return not record.vacated or self.driver.outlasts_reboot(self.address, record.unit)

    def mark_all_lost(self, why: str) -> None:
        """Record a reboot or a missing card: ready units are lost, and nothing counts as loaded."""
        self.moved_drives.forget_serials(self.address)
        self.drives.forget_owners(record.unit.uuid for record in self.journal.all_records())
        if not self.displaced:
            self.identity.forget_last_seen()
        for deployable in self.journal.deployables.values():
            deployable.loaded = None
        for record in self.journal.all_records():
            if record.outcome in (Outcome.READY, Outcome.LOST):
                self.transition(record, Event.LOSE, why)
                record.must_remake = True
            record.reloading = False

    def load_bitstream(
        self,
        name: str,
        deployable: DeployableJournal,
        image: Image,
        file: Path,
        open_unit: Unit | None = None,
    ) -> None:
        """Program a region, unless it runs this image already.

        With `open_unit`, whose owner asked for this and may have it open, it is always programmed.
        """
        # A function id is only the image's claim, so the digest must match as well.
        same = deployable.loaded is not None and deployable.loaded.digest == image.digest
        if open_unit or not (same and self.driver.runs(self.address, name, image)):
            private_bitstreams.record_load_started(deployable, image)
            self.journal.reprogrammed = True
            self.save()
            if open_unit:
                self.driver.reload(self.address, open_unit, image, file)
            else:
                self.driver.load(self.address, name, image, file)
        private_bitstreams.record_loaded(deployable, image)

    def load_blank(
        self, name: str, deployable: DeployableJournal, blank: BlankBitstream | None
    ) -> None:
        """Program a region with the blank bitstream, if any, and let a wiping one run."""
        if blank is None:
            return
        if blank.wipes:
            deployable.loaded = None  # It wipes only as it is loaded, so it must be loaded again.
        self.load_bitstream(name, deployable, blank.image, blank.file)
        deployable.loaded = None  # No source has it, so no unit may count on getting it back.
        if blank.wipes:
            self.extra_timeout += self.blanks.wiping_time
            self.blanks.sleep(self.blanks.wiping_time)
            deployable.wiped, deployable.last_project = True, None

    @contextmanager
    def hardware_change(self, record: UnitRecord, verb: str, on_error: Event) -> Iterator[None]:
        """Save the journal, then run a block that changes the hardware for a unit.

        An error in the block is not raised: it becomes the unit's fault, with the event `on_error`.
        """
        self.save()
        self.stale = True
        try:
            with self.driver_call(f"{verb} {record.unit.uuid}"):
                yield
        except IllegalTransition:
            raise
        except Exception as error:
            self.transition(record, on_error, discovery.describe_error(error))

    @contextmanager
    def driver_call(self, activity: str) -> Iterator[None]:
        """Mark the block as a driver call in progress, so that the agent notices if it hangs."""
        self.current_call = DriverCall(activity, self.clock())
        try:
            yield
        finally:
            self.current_call, self.extra_timeout = None, 0

    def transition(self, record: UnitRecord, event: Event, fault: str | None = None) -> None:
        """Apply an event to a unit's record, and log the new state or fault."""
        before, held_place = (record.outcome, record.fault), record.holds_place
        record.transition(event, fault)
        if record.holds_place != held_place:
            self.stale = True  # What counts as foreign has changed.
        if (record.outcome, fault) != before:
            level, why = (log.WARNING, f": {fault!r}") if fault else (log.INFO, "")
            unit, request = record.unit, record.request_id or "no known request"
            message = "VAN %s on %r is %s, after %s%s"
            LOG.log(level, message, unit.uuid, unit.deployable, record.outcome, request, why)

    def _record_inspection(self, found: Device) -> None:
        """Store a new description, and update the drives' state and the device's fault."""
        journal, found = self.journal, self.partitions.adjust(found)
        self.moved_drives.record_device(found)
        with self.driver_call("inspecting it"):
            self.drives.update_from_inspection(self.driver, found)
            self._moved_fpgas.inherit_if_moved(journal, found, self.driver)
        specs = tuple(map(self._spec_to_report, found.deployables))
        journal.device = self.occupant = replace(found, deployables=specs)
        if self.claimed:
            self.fault = self.health.fault(self.clock())
        else:
            self.fault = f"{journal.driver} no longer offers it; see the agent's configuration"
        self.missing = self.displaced = self.inspection_failed = False

    def _record_failed_inspection(self, error: Exception) -> None:
        """Set the device's fault. If the card is missing, mark its units as lost too."""
        self.inspection_failed, self.occupant = True, None
        self.fault = discovery.describe_error(error)
        self.missing, self.displaced = isinstance(error, Missing), isinstance(error, Displaced)
        if self.missing:
            self.mark_all_lost(self.fault)
            self.moved_drives.record_missing(self.address)
        if self.displaced and self.claimed:
            self._inspect_occupant()
        if self.missing and not self.occupant:
            self.drives.forget_all()

    def _inspect_occupant(self) -> None:
        """Describe the other hardware at the address. It may be a moved drive to erase here."""
        with suppress(Exception), self.driver_call("inspecting it"):
            self.occupant = discovery.inspect(self.driver, self.address, (), None)
            self.moved_drives.record_device(self.occupant)
            self.drives.update_from_inspection(self.driver, self.occupant)

    def _spec_to_report(self, spec: Deployable) -> Deployable:
        """Return a driver's description with the agent's own fields set, and secrets removed."""
        # Without the serial, which comes and goes with the card's kernel driver.
        known = self.journal.identity
        spec = replace(spec, identity=known and replace(known, serial=""))
        spec = self.moved_drives.close_if_moved_here(self.address, spec)
        deployable = self.journal.deployables.get(spec.name)
        return private_bitstreams.redact_spec(spec, deployable, self.blanks)
