"""Makes one device match its journal. Binds, releases, reboots and drift all come here."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from accel import codec
from accel.agent import discovery
from accel.agent.journal import DeployableJournal
from accel.agent.reconcile import (
    accept,
    fpga_memory,
    idle_drive_erase,
    prepare,
    private_bitstreams,
    release,
)
from accel.agent.reconcile.device import DeviceContext, JournalError
from accel.agent.reconcile.prepare import GetImageFile
from accel.agent.unit_states import Event
from accel.drivers import DriverError
from accel.model.hardware import Place, Skipped
from accel.model.messages import Apply, DeployableReport, DeviceReport, UnitReport
from accel.model.states import LEAVING_OUTCOMES, Outcome


class Reconciler:
    """Runs the passes over one device, one at a time, and builds its reports."""

    def __init__(self, device: DeviceContext) -> None:
        self.device = device
        self.skipped: list[Skipped] = []
        """Why drivers that list the address do not offer the device."""

    def run(
        self,
        boot_id: str,
        claimants: Sequence[str],
        orders: Sequence[Apply],
        get_image_file: GetImageFile,
        *,
        forgotten: bool = False,
    ) -> None:
        """Run one pass: accept the orders, inspect, release, prepare, and save the journal.

        `claimants` are the drivers whose scans list the address. `forgotten` says that the ledger
        no longer has the device.
        """
        device, journal = self.device, self.device.journal
        device.partitions.begin_pass(device.address)
        if boot_id != journal.boot_id:
            self._record_reboot(boot_id)
        for order in filter(self._is_newer_than_journal, orders):
            deployable = journal.deployables.setdefault(order.deployable, DeployableJournal())
            fpga_memory.update_from_order(deployable, order)
            private_bitstreams.recover_from_order(deployable, order, rebuilt=journal.rebuilt)
            accept.accept_order(deployable, order, rebuilt=journal.rebuilt)
            device.drives.accept_order(order.storage)
        if forgotten and device.displaced:
            device.identity.abandon_former_card()
        self._choose_driver(claimants)
        if journal.device is None:
            return
        device.claimed, device.stale = journal.driver in claimants, True
        device.refresh()
        try:
            self._change_hardware(get_image_file)
        except JournalError:
            for name, deployable in journal.deployables.items():
                prepare.verify_ready_units(device, name, deployable)
            raise
        device.refresh()
        device.save()

    def build_report(self) -> DeviceReport | None:
        """Return the device's state for the conductor, or None if no driver has described it."""
        device, journal = self.device, self.device.journal
        if journal.device is None or journal.driver is None:
            return None
        report = DeviceReport(
            driver=journal.driver,
            device=journal.device,
            deployables=tuple(
                _deployable_report(name, each) for name, each in journal.deployables.items()
            ),
            storage=device.drives.build_report(device.drivers.get(journal.driver)),
            journal_id=journal.journal_id,
            missing=device.missing,
        )
        return with_digest(report, device.fault)

    def report_unfinished(self, last: DeviceReport, why: str) -> DeviceReport:
        """Return the last report, updated with the losses that a failed or hung pass has found.

        What that pass has done is left out, because the journal may lack it.
        """

        def with_loss(name: str, reported: UnitReport) -> UnitReport:
            if reported.outcome is not Outcome.READY:
                return reported
            record = self.device.journal.deployables[name].records.get(reported.unit.uuid)
            same_handle = record and record.unit.handle == reported.unit.handle
            if record and same_handle and record.outcome is Outcome.READY:
                return reported
            cause = f"{record.fault}, and " if record and record.fault else ""
            return replace(reported, outcome=Outcome.LOST, fault=cause + why)

        deployables = tuple(
            replace(each, units=tuple(with_loss(each.name, unit) for unit in each.units))
            for each in last.deployables
        )
        missing = last.missing or self.device.missing
        return with_digest(replace(last, deployables=deployables, missing=missing), why)

    def needs_retry(self) -> bool:
        """Return whether the device has a fault, or a unit that is lost or not cleaned yet."""
        unfinished = (Outcome.LOST, *LEAVING_OUTCOMES)
        records = self.device.journal.all_records()
        return self.device.fault is not None or any(each.outcome in unfinished for each in records)

    def needed_digests(self) -> set[str]:
        """Return the digests of the bitstreams that the device's units need."""
        return {each.image.digest for each in self.device.journal.all_records() if each.image}

    def _record_reboot(self, boot_id: str) -> None:
        """Store the new boot id, and mark every unit as gone from the hardware."""
        self.device.mark_all_lost("the host rebooted")
        self.device.drives.forget_withheld_serials()
        for record in self.device.journal.all_records():
            record.vacated = record.holds_place
        # Last, because the passes of a partition's other members then trust these records.
        self.device.journal.boot_id = boot_id

    def _is_newer_than_journal(self, order: Apply) -> bool:
        """Return False for an order from before the journal replaced a damaged one.

        Such a journal has no generation yet by which to refuse old orders.
        """
        journal = self.device.journal
        deployable = journal.deployables.get(order.deployable)
        has_generation = bool(deployable and deployable.generation)
        return has_generation or journal.journal_id in (None, order.journal_id)

    def _change_hardware(self, get_image_file: GetImageFile) -> None:
        """Clean up the released units of every deployable, and then prepare the wanted ones."""
        device = self.device
        # A copy, because an inspection can add a deployable.
        deployables = list(device.journal.deployables.items())
        for name, deployable in deployables:
            _locate_imported_units(device, name, deployable)
            release.release_units(device, name, deployable)
            release.free_marked_clean(device, name, deployable)
        release.erase_moved_drives(device)
        idle_drive_erase.erase_if_ordered(device)
        for name, deployable in deployables:
            prepare.prepare_units(device, name, deployable, get_image_file)

    def _choose_driver(self, claimants: Sequence[str]) -> None:
        """Pick the device's driver. It changes only while the device holds none of our units."""
        device, journal = self.device, self.device.journal
        uncontested = list(claimants) in ([], [journal.driver])
        if journal.device and (uncontested or device.identity.holds_units()):
            self.skipped = []
            return
        with device.driver_call("identifying it"):
            drivers = {name: device.drivers[name] for name in claimants}
            found, self.skipped = discovery.choose_driver(device.address, drivers)
            if found is None:
                return
            name, description = found
            if name != journal.driver:
                device.identity.adopt_card(drivers[name], description)
                journal.driver = name


def with_digest(report: DeviceReport, fault: str | None) -> DeviceReport:
    """Return the report with its fault set, and with the digest of all its contents."""
    report = replace(report, fault=fault, digest="")
    return replace(report, digest=hashlib.sha256(codec.to_json(report)).hexdigest()[:32])


def _deployable_report(name: str, deployable: DeployableJournal) -> DeployableReport:
    records = deployable.records.values()
    return DeployableReport(
        name=name,
        generation=deployable.generation,
        units=tuple(UnitReport(r.unit, r.outcome, r.fault, r.seconds) for r in records),
        loaded=deployable.loaded,
        wiped=deployable.wiped,
        last_project=deployable.last_project,
    )


def _locate_imported_units(device: DeviceContext, name: str, deployable: DeployableJournal) -> None:
    """Ask the driver for the place of each unit that is known only by its handle.

    Until it has a place, such a unit is neither verified nor cleaned.
    """
    records = deployable.records.values()
    for record in records:
        unit = record.unit
        if record.located or record.outcome is Outcome.RELEASED or not unit.handle:
            continue
        try:
            with device.driver_call(f"locating {unit.uuid}"):
                device.require_same_card(unit)
                answer = device.driver.locate(device.address, device.spec(name), unit.handle)
            place = discovery.require_type(Place, answer, "place")
            others = (each for each in records if each.outcome is not Outcome.RELEASED)
            if any(place.overlaps(other.unit.place) for other in others):
                raise DriverError("its place has another owner")
        except Exception as error:
            event = Event.QUARANTINE if record.outcome in LEAVING_OUTCOMES else Event.LOSE
            why = f"it cannot be taken over: {discovery.describe_error(error)}"
            device.transition(record, event, why)
            continue
        record.unit, device.stale = replace(unit, place=place), True
        if record.outcome is Outcome.WANTED:
            # It has an owner, so it is verified like our own, and never rejected.
            device.transition(record, Event.CONFIRM)
