"""Removes released units, and cleans their places for the next owner."""

from contextlib import suppress
from dataclasses import replace

from oslo_log import log

from accel.agent import discovery
from accel.agent.journal import DeployableJournal, UnitRecord
from accel.agent.reconcile import fpga_memory
from accel.agent.reconcile.device import DeviceContext
from accel.agent.unit_states import Event
from accel.drivers import InUse, Missing, Replaced, Unsuitable
from accel.model.hardware import Unit
from accel.model.states import LEAVING_OUTCOMES, Outcome

LOG = log.getLogger(__name__)
ERASE_DEFERRED = "its drive is erased once the conductor confirms that it has no new owner"


def release_units(device: DeviceContext, name: str, deployable: DeployableJournal) -> None:
    """Try to clean each unit of a deployable that is releasing, withheld or quarantined."""
    if device.inspection_failed:
        device.drop_released_from_description(name, deployable)
    else:
        _reclaim_reappeared(device, name, deployable)
    driver = device.drivers.get(str(device.journal.driver))
    for record in deployable.records.values():
        if record.outcome not in LEAVING_OUTCOMES or not record.located:
            continue
        if record.unit.uuid in device.moved_drives.erased:
            device.transition(record, Event.FINISH)
            device.moved_drives.erased.remove(record.unit.uuid)
        elif device.missing:
            device.transition(record, Event.QUARANTINE, f"it cannot be cleaned: {device.fault}")
        elif device.drives.defer_erase(driver, record.unit):
            device.transition(record, Event.DEFER, ERASE_DEFERRED)
        else:
            _release_unit(device, name, deployable, record)


def _reclaim_reappeared(device: DeviceContext, name: str, deployable: DeployableJournal) -> None:
    """Mark for removal each foreign holding that has the UUID of one of our released units."""
    for holding in device.spec(name).foreign:
        record = deployable.records.get(holding.name)
        if record and record.outcome is Outcome.RELEASED:
            device.transition(record, Event.REAPPEAR)  # Something has made it again.
        if record and record.outcome in LEAVING_OUTCOMES:
            # It bears our UUID, so it is ours to remove from whichever card has it.
            record.unit = replace(record.unit, identity=device.journal.identity)


def _release_unit(
    device: DeviceContext, name: str, deployable: DeployableJournal, record: UnitRecord
) -> None:
    """Have the driver remove a unit, and blank the region after its last one.

    The unit ends as released, as withheld if it is still open, or as quarantined on a failure.
    """
    spec, unit, note = device.spec(name), record.unit, None
    if new_owner := device.drives.new_owners.get(unit.uuid):
        # Without a handle, a release erases nothing. The drive is then withheld.
        unit = replace(unit, handle=None)
        note = f"its drive was not erased, as it is now bound as VAN {new_owner}"
    fpga_memory.record_use(spec, deployable, record)
    with device.hardware_change(record, "releasing", Event.QUARANTINE):
        try:
            device.require_same_card(record.unit)
            if not device.partitions.deactivate(device.driver, device.address, unit):
                return  # The end of its wait starts another pass.
            if device.owns_place(record):
                device.release(unit)
                device.drives.record_release(device.driver, unit)
            is_preload = record.unit.preloads and record.unit.handle  # Its bitstream is to stay.
            others = any(other is not record for other in deployable.held_records())
            if not (is_preload or others or spec.foreign):
                device.load_blank(name, deployable, device.blanks.find(spec))
            device.transition(record, Event.FINISH, note)
        except InUse as error:
            device.transition(record, Event.WITHHOLD, discovery.describe_error(error))


def free_marked_clean(device: DeviceContext, name: str, deployable: DeployableJournal) -> None:
    """End the quarantine of the units that an admin marked clean, unless they are still present.

    Call it after `release_units`, so that their cleaning has been tried once more.
    """
    for record in deployable.records.values():
        if record.unit.uuid in device.drives.pending:
            continue  # Its cleaning has yet to be tried.
        if record.marked_clean and record.outcome is Outcome.QUARANTINED:
            if why := _why_maybe_open(device, name, record):
                device.transition(record, Event.QUARANTINE, f"it cannot be marked clean: {why}")
            else:
                note = f"an admin marked it clean; its last cleaning failed: {record.fault}"
                device.transition(record, Event.FINISH, note)
                device.drives.mark_clean(record.unit)
        record.marked_clean = False


def _why_maybe_open(device: DeviceContext, name: str, record: UnitRecord) -> str | None:
    """Return why a guest may still have a quarantined unit open, or None if none can.

    Its cleaning may have failed before it looked for a guest. What a guest has open shows as
    foreign when the driver is not told of the unit.
    """
    try:
        with_unit = device.inspect().deployable(name)
        without_unit = device.inspect(without=record).deployable(name)
    except (Missing, Unsuitable):
        return None  # Nobody is given the place before an inspection has found it free.
    except Exception as error:
        return f"nothing shows whether a guest has it open: {discovery.describe_error(error)}"
    foreign = with_unit.foreign if with_unit else ()
    unrelated = [each for each in foreign if each.name != record.unit.uuid]
    for holding in without_unit.foreign if without_unit else ():
        if holding not in unrelated:
            return f"{holding.name} is still there; stop whatever has it open, and remove it"
    return None


def erase_moved_drives(device: DeviceContext) -> None:
    """Erase the released drives that were handed out at another address, and are here now.

    After a failure the deployable stays closed.
    """
    if device.occupant is None:
        return
    for spec in device.occupant.deployables:
        for moved in device.moved_drives.find_moved_here(device.address, spec):
            if not moved.erasable or device.drives.defer_erase(device.driver, moved.unit):
                continue
            device.stale = True
            device.save()
            try:
                if not device.drives.new_owners.get(moved.unit.uuid):
                    with device.driver_call(f"releasing {moved.unit.uuid}"):
                        device.release(moved.unit)
                        device.drives.record_release(device.driver, moved.unit)
                device.moved_drives.erased.add(moved.unit.uuid)
            except Exception as error:
                LOG.warning("%r cannot be cleaned: %r", spec.name, discovery.describe_error(error))


def clean_leftovers(device: DeviceContext, deployable: DeployableJournal, new: Unit) -> None:
    """Clean what units that were dropped without cleaning have left in a new unit's place."""
    for old in [each for each in deployable.uncleaned if each.place.overlaps(new.place)]:
        if not device.identity.matches(old):
            continue  # It is kept in case its own card comes back.
        if old.uuid != new.uuid:
            with suppress(Replaced):  # Its data left with it.
                device.release(old)
        deployable.uncleaned.remove(old)
        # Or a crash would have it cleaned again, under its new owner.
        device.save()
