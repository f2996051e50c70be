"""Verifies the units that are wanted, and makes those that are absent."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from accel.agent import discovery
from accel.agent.blank_bitstreams import BlankSettings
from accel.agent.journal import DeployableJournal, UnitRecord
from accel.agent.reconcile import fpga_memory, partitions, private_bitstreams, release
from accel.agent.reconcile.device import DeviceContext
from accel.agent.unit_states import Event
from accel.drivers import InUse, Unsuitable
from accel.model.handles import Handle
from accel.model.hardware import Deployable, Holding, Image, Tenure, Unit
from accel.model.scheduling import fit
from accel.model.states import Outcome

TENURES = {Outcome.WITHHELD: Tenure.WITHHELD, Outcome.QUARANTINED: Tenure.QUARANTINED}
PREPARE_ORDER = (Outcome.LOST, Outcome.PREPARING, Outcome.WANTED)
"""The states in which a unit is made. Units that have had an owner come before new ones."""

GetImageFile = Callable[[Image], Path | None]
"""Returns a verified file, or None while it is being fetched. It raises if the fetch failed."""


def prepare_units(
    device: DeviceContext, name: str, deployable: DeployableJournal, get_image_file: GetImageFile
) -> None:
    """Verify each wanted unit of a deployable, and make those that are absent."""
    records = deployable.records.values()
    absent = [record for record in records if _check_absent(device, name, deployable, record)]
    for record in sorted(absent, key=lambda record: PREPARE_ORDER.index(record.outcome)):
        if record.outcome is Outcome.WANTED and device.drives.pending:
            continue  # The conductor's answer starts another pass, which erases the drive first.
        device.refresh()
        is_new = record.outcome is Outcome.WANTED
        if is_new and device.partitions.holds_up_new_units(device.address, device.spec(name)):
            continue
        was_vacated = record.vacated
        if _admit(device, name, deployable, record) and not _waits_for_partition(device, record):
            _prepare_unit(device, name, deployable, record, get_image_file)
        if record.outcome in (Outcome.LOST, Outcome.FAILED) and not record.vacated:
            record.vacated = _failure_left_nothing(device, name, record, if_unknown=was_vacated)


def verify_ready_units(device: DeviceContext, name: str, deployable: DeployableJournal) -> None:
    """Mark the ready units that are gone as lost. This works while the journal is unwritable."""
    for record in deployable.records.values():
        if record.outcome is Outcome.READY:
            _check_absent(device, name, deployable, record)


def _check_absent(
    device: DeviceContext, name: str, deployable: DeployableJournal, record: UnitRecord
) -> bool:
    """Return whether a unit is wanted and known to be absent, so that it must be made.

    A unit with a handle is verified first, which marks it as ready or lost.
    """
    if record.outcome not in (*PREPARE_ORDER, Outcome.READY) or not record.located:
        return False
    if record.unit.handle is None or record.must_remake or record.vacated:
        return True
    # A new record that has a handle: the journal was lost, or the database restored.
    adopting = record.outcome is Outcome.WANTED
    # What another card holds or offers says nothing of this unit's place.
    if adopting and device.identity.matches(record.unit):
        conflict = _find_conflict(device.spec(name), deployable, record, count_foreign=False)
        if conflict:
            device.transition(record, Event.REJECT, f"its place has another owner: {conflict}")
            return False
    try:
        with device.driver_call(f"verifying {record.unit.uuid}"):
            record.unit = device.require_same_card(record.unit)
            present = device.driver.verify(device.address, record.unit)
    except Exception as error:
        why = f"it cannot be verified: {discovery.describe_error(error)}"
        device.transition(record, Event.LOSE, why)
        return False
    if present:
        device.transition(record, Event.CONFIRM)
        if adopting:
            deployable.loaded = deployable.loaded or record.unit.place.image
    elif record.outcome is not Outcome.LOST:
        device.transition(record, Event.LOSE, "it is no longer there")
    return not present


def _admit(
    device: DeviceContext, name: str, deployable: DeployableJournal, record: UnitRecord
) -> bool:
    """Return whether the unit can be made in its place now. If not, record why.

    The ledger chose the place from an older report, so its choice is checked again.
    """
    spec, unit = device.spec(name), record.unit
    is_new = record.outcome is Outcome.WANTED
    failure = _failure_event(record)
    # Uninspected, its place may hold another's unit, which the driver would take for this one.
    unsafe = device.inspection_failed and record.vacated and _is_anonymous(device, record)
    if device.missing or unsafe or (device.fault and not unit.handle):
        device.transition(record, failure, device.fault)
        return False
    why = _why_not_offered(spec, record)
    if is_new and device.journal.device:
        why = why or partitions.why_not_stated(device.journal.device, spec, unit)
    why = why or _why_region_refuses(spec, deployable, record, device.blanks)
    if why:
        device.transition(record, failure, why)
        return False
    if conflict := _find_conflict(spec, deployable, record, count_foreign=True):
        device.transition(record, Event.BLOCK if is_new else failure, conflict)
        return False
    return True


def _waits_for_partition(device: DeviceContext, record: UnitRecord) -> bool:
    """Return whether a unit must wait for its partition's other members. A lost one says why."""
    why = device.partitions.why_waiting(device.address, record.unit)
    if why and record.outcome is Outcome.LOST:
        device.transition(record, Event.LOSE, why)
    return bool(why)


def _why_not_offered(spec: Deployable, record: UnitRecord) -> str | None:
    """Return why the deployable no longer has the bitstream, offer or traits that a unit needs."""
    unit, is_new = record.unit, record.outcome is Outcome.WANTED
    if record.must_remake and not unit.restorable and not unit.place.image:
        return "its bitstream is gone, and was not one that accel loaded"
    offer = spec.offer(unit.place.offer)
    if offer is None:
        return f"it no longer offers {unit.place.offer}" if is_new else None
    lacking = [trait for trait in unit.traits if trait not in offer.traits]
    # Loading an older unit's bitstream again may bring the traits back.
    if lacking and (is_new or not record.image):
        return f"it no longer has {', '.join(lacking)}"
    return None


def _why_region_refuses(
    spec: Deployable, deployable: DeployableJournal, record: UnitRecord, blanks: BlankSettings
) -> str | None:
    """Return why the unit must not be made on an FPGA region in its present state, if so."""
    would_leak = private_bitstreams.would_inherit(deployable, record) and not blanks.find(spec)
    if spec.may_be_region and would_leak:
        return fit.NEEDS_IMAGE
    if why := fpga_memory.why_project_refused(spec, deployable, record, blanks):
        return why
    place = record.unit.place
    offer = spec.offer(place.offer)
    if offer is None or (record.unit.handle and not record.reloading):
        return None
    if place.image and offer.interface is None:
        return "it no longer loads bitstreams"
    if place.function_id != offer.function_id:
        return "its pre-programmed function has changed"
    return None


def _prepare_unit(
    device: DeviceContext,
    name: str,
    deployable: DeployableJournal,
    record: UnitRecord,
    get_image_file: GetImageFile,
) -> None:
    """Journal that a unit is being made, make it, and record whether that worked."""
    image, is_new = record.image, record.outcome is Outcome.WANTED
    try:
        with device.driver_call("identifying it"):
            record.unit = device.require_same_card(record.unit)
        file = get_image_file(image) if image else None
    except Exception as error:
        device.transition(record, _failure_event(record), discovery.describe_error(error))
        return
    if image and file is None:
        return  # The end of the fetch starts another pass.
    ours = device.partitions.is_ours(record.unit)
    if is_new:
        device.transition(record, Event.START)
    device.moved_drives.erased.discard(record.unit.uuid)  # A restored database may want it again.
    # Once only: after a failure or a crash, the region is not fit to be programmed in use.
    reloading, record.reloading = record.reloading, False
    vacated, record.vacated = record.vacated, False
    try:
        device.save()
    except OSError:
        record.reloading, record.vacated = reloading, vacated
        raise
    started_at = device.clock()
    with device.hardware_change(record, "preparing", _failure_event(record)):
        try:
            with device.partitions.activated(device.driver, device.address, record.unit, ours=ours):
                handle = _make_unit(device, name, deployable, record, file, reloading=reloading)
        except (InUse, Unsuitable) as error:  # Neither counts against the card's health.
            # A new unit has then made nothing, and must not have another's hardware cleaned.
            untouched = is_new and isinstance(error, InUse)
            event = Event.REJECT if untouched else _failure_event(record)
            device.transition(record, event, discovery.describe_error(error))
            record.reloading, record.vacated = reloading, vacated
            return
        record.unit, record.must_remake = replace(record.unit, handle=handle), False
        fpga_memory.record_use(device.spec(name), deployable, record)
        record.seconds = round(device.clock() - started_at, 4)
        record.inherited = None if record.unit.place.image else deployable.loaded
        device.transition(record, Event.CONFIRM)
        device.health.record_success()
    # A tenant's bad bitstream says nothing of the card.
    if record.outcome is Outcome.FAILED and (image is None or image.public):
        device.health.record_failure(str(record.fault), device.clock())


def _make_unit(
    device: DeviceContext,
    name: str,
    deployable: DeployableJournal,
    record: UnitRecord,
    file: Path | None,
    *,
    reloading: bool,
) -> Handle:
    """Clean the place, load the bitstream in `file`, have the unit made, and return its handle.

    If `reloading`, the unit exists and may be open, so only its bitstream is replaced.
    """
    spec, unit, image = device.spec(name), record.unit, record.image
    device.drives.require_clean(device.driver, unit)
    release.clean_leftovers(device, deployable, unit)
    # A release normally loads the blank, but one may have failed, or the blank may be new.
    blank = device.blanks.find(spec)
    must_wipe = blank and blank.wipes and fpga_memory.needs_wipe(deployable, record)
    if must_wipe or private_bitstreams.would_inherit(deployable, record):
        device.load_blank(name, deployable, blank)
    if image and file:
        device.load_bitstream(name, deployable, image, file, unit if reloading else None)
    if reloading and image and unit.handle:
        details = {**unit.handle.details, "function_id": image.function_id}
        return replace(unit.handle, details=details)
    handle = discovery.require_valid_handle(device.driver.prepare(device.address, unit))
    device.moved_drives.require_not_moved(device.address, spec, unit, handle)
    return handle


def _failure_left_nothing(
    device: DeviceContext, name: str, record: UnitRecord, *, if_unknown: bool
) -> bool:
    """Return whether a failed attempt left nothing of an anonymous unit on the hardware.

    Only just after the failure can a half-made unit be told from another's: it shows as one more
    foreign holding when the driver is not told of it.
    """
    if not _is_anonymous(device, record):
        return False
    foreign = []
    for vacated in (False, True):  # The driver is not told of a vacated unit.
        record.vacated, device.stale = vacated, True
        device.refresh()
        if device.inspection_failed:
            return if_unknown
        foreign.append(device.spec(name).foreign)
    left_something = foreign[0] != foreign[1]
    device.stale = left_something  # The last inspection counted it as foreign.
    return not left_something


def _is_anonymous(device: DeviceContext, record: UnitRecord) -> bool:
    """Return whether the hardware could not tell the unit from another's in the same place."""
    try:
        with device.driver_call("inspecting it"):
            return not device.driver.outlasts_reboot(device.address, record.unit)
    except Exception:
        return True


def _find_conflict(
    spec: Deployable, deployable: DeployableJournal, record: UnitRecord, *, count_foreign: bool
) -> str | None:
    """Return why the unit's place does not fit beside our other units, and any foreign ones.

    Foreign ones are considered only with `count_foreign`.
    """
    place = record.unit.place

    def takes_room(other: Unit, *, vacated: bool) -> bool:
        if count_foreign:
            # A place that other software took at boot must not count twice.
            return not (vacated and any(other.place.overlaps(f.place) for f in spec.foreign))
        # A unit that was never handed out must not displace, from elsewhere, one that was.
        elsewhere = other.place.position and place.position and not other.place.overlaps(place)
        return other.handle is not None or not elsewhere

    held = [
        Holding(other.unit.uuid, other.unit.place, TENURES.get(other.outcome, Tenure.OWNED))
        for other in deployable.held_records()
        if other is not record and takes_room(other.unit, vacated=other.vacated)
    ]
    foreign = [each for each in spec.foreign if count_foreign and each.name != record.unit.uuid]
    refusal = fit.find_conflict(replace(spec, foreign=tuple(foreign)), held, place)
    return refusal.reason if refusal else None


def _failure_event(record: UnitRecord) -> Event:
    """Return the event for a unit that cannot be made: REJECT, FAIL, or LOSE if it has a handle.

    A lost unit is tried again for as long as it is wanted, because it has been handed out.
    """
    if record.outcome is Outcome.WANTED:
        return Event.REJECT
    return Event.LOSE if record.unit.handle else Event.FAIL
