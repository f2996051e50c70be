"""Records a conductor's order in a deployable's journal. The hardware is not touched here."""

from dataclasses import replace

from oslo_log import log

from accel.agent.journal import DeployableJournal, UnitRecord
from accel.agent.unit_states import Event
from accel.model.handles import MDEV
from accel.model.hardware import Unit
from accel.model.messages import Apply
from accel.model.states import LEAVING_OUTCOMES, UNTOUCHED, Outcome

LOG = log.getLogger(__name__)


def accept_order(deployable: DeployableJournal, order: Apply, *, rebuilt: bool = False) -> None:
    """Update the unit records from an order, unless a newer generation has been accepted.

    A unit that was handed out stays even if the order omits it: only a release destroys anything.
    `rebuilt` says that the journal replaces a damaged one.
    """
    if order.generation < deployable.generation:
        return
    # Without a handle a unit may still have been made, if the report of that was lost as well.
    maybe_made = rebuilt and deployable.generation == 0
    named = {unit.uuid for unit in (*order.wanted, *order.released)}
    if order.generation > deployable.generation:
        # Every order that could name the dropped ones again is now too old to be accepted.
        deployable.records = {
            uuid: record
            for uuid, record in deployable.records.items()
            if uuid in named or record.holds_place
        }
    for uuid, generation in order.marked_clean.items():
        record = deployable.records.get(uuid)
        # A mark counts once, so a repeated order must not renew it.
        if record and generation > deployable.generation:
            record.marked_clean = record.outcome is Outcome.QUARANTINED
    deployable.generation = order.generation
    _disown_omitted(deployable, named)
    for unit in order.released:
        _accept_released(deployable, unit, maybe_made=maybe_made)
    for unit in order.wanted:
        unconfirmed = unit.uuid in order.unconfirmed or (maybe_made and not unit.handle)
        _accept_wanted(deployable, unit, unconfirmed=unconfirmed)
    _log_request_ids(deployable, order)


def _disown_omitted(deployable: DeployableJournal, named: set[str]) -> None:
    """Flag the units that an order does not name, and drop or release those never handed out."""
    for uuid, record in list(deployable.records.items()):
        record.disowned = uuid not in named
        if record.disowned and record.outcome in UNTOUCHED:
            del deployable.records[uuid]  # From an order that a restored database never sent.
        elif record.disowned and record.holds_place and not record.unit.handle:
            record.transition(Event.DISOWN, record.fault)


def _log_request_ids(deployable: DeployableJournal, order: Apply) -> None:
    """Store and log, for each unit, the id of the API request that waits for it, if it is new."""
    for verb, units in (("release", order.released), ("prepare", order.wanted)):
        for unit in units:
            record, request_id = deployable.records[unit.uuid], order.requests.get(unit.uuid)
            if request_id and request_id != record.request_id:
                record.request_id = request_id
                LOG.info("%s asks to %s VAN %s on %r", request_id, verb, unit.uuid, unit.deployable)


def _accept_released(deployable: DeployableJournal, unit: Unit, *, maybe_made: bool) -> None:
    """Mark a unit for cleaning, or as released at once if it has nothing to clean."""
    record = deployable.records.get(unit.uuid)
    if record is None:
        record = deployable.records[unit.uuid] = UnitRecord(unit, Outcome.WANTED)
        # With a handle it was made once, and the journal has since been lost or the database
        # restored. Cleaning is safe unless its place has a new owner.
        others = _others_in_place(deployable, unit)
        has_new_owner = any(other.outcome not in LEAVING_OUTCOMES for other in others)
        if (unit.handle or maybe_made) and not has_new_owner:
            record.transition(Event.START)
    if record.outcome in UNTOUCHED:
        record.transition(Event.CANCEL)
    elif record.outcome not in (*LEAVING_OUTCOMES, Outcome.RELEASED):
        record.transition(Event.RELEASE)


def _accept_wanted(deployable: DeployableJournal, unit: Unit, *, unconfirmed: bool) -> None:
    """Add a wanted unit's record, or update it for a new bitstream or an undone release.

    An `unconfirmed` unit may be half made, so it is made again instead of being verified.
    """
    record = deployable.records.get(unit.uuid)
    if record is None or _needs_new_record(record, unit):
        record = UnitRecord(unit, Outcome.WANTED, must_remake=unconfirmed)
        if unconfirmed and unit.handle and _others_in_place(deployable, unit):
            # It must never hold the place, or its release would clean the other's unit.
            record.transition(Event.REJECT, "its place has another owner")
        elif unconfirmed:
            record.transition(Event.START)
        deployable.records[unit.uuid] = record
    elif record.outcome in LEAVING_OUTCOMES:  # The database was restored to before the release.
        record.transition(Event.REINSTATE if record.unit.handle else Event.RESUME, record.fault)
    elif _asks_for_new_bitstream(record.unit, unit):
        record.unit, record.inherited = replace(unit, handle=record.unit.handle), None
        record.transition(Event.REPROGRAM)
        record.reloading = record.reloading or not record.must_remake
        record.must_remake = True


def _needs_new_record(record: UnitRecord, wanted: Unit) -> bool:
    """Return whether a wanted unit starts over, because its record is of an earlier attempt."""
    if record.outcome not in UNTOUCHED:
        return record.outcome is Outcome.RELEASED
    moved = record.unit.place != wanted.place
    # If the ledger has it as handed out, it must be tried until it works.
    gained_handle = wanted.handle is not None and record.unit.handle is None
    return moved or gained_handle


def _others_in_place(deployable: DeployableJournal, unit: Unit) -> list[UnitRecord]:
    """Return the records of the other units that hold this unit's place."""
    # A whole card has no position, so it is known by its handle. The mdevs of a type share theirs.
    handle = unit.handle if unit.handle and unit.handle.type != MDEV else None

    def collides(other: Unit) -> bool:
        same_handle = bool(handle and other.handle and other.handle.info == handle.info)
        return other.uuid != unit.uuid and (same_handle or unit.place.overlaps(other.place))

    return [record for record in deployable.held_records() if collides(record.unit)]


def _asks_for_new_bitstream(recorded: Unit, wanted: Unit) -> bool:
    """Return whether the owner has had the unit reprogrammed since it was recorded."""
    if wanted.programmings == recorded.programmings:
        # A restored database may come to the same count with another bitstream.
        return bool(wanted.programmings) and wanted.place.image != recorded.place.image
    return wanted.programmings > recorded.programmings
