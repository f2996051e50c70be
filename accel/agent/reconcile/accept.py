"""Takes a conductor's order into a deployable's book. The hardware is not touched here."""

from dataclasses import replace

from oslo_log import log

from accel.agent.journal import DeployableJournal, UnitRecord
from accel.model.handles import MDEV
from accel.model.hardware import Unit
from accel.model.messages import Apply
from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, UNTOUCHED, Outcome

LOG = log.getLogger(__name__)


def accept_order(book: DeployableJournal, order: Apply, *, rebuilt: bool = False) -> None:
    """A unit that the order does not mention stays: only a release destroys anything."""
    if order.generation < book.generation:
        return
    # Without a handle a unit may still have been made, if the report of that was lost as well.
    maybe_made = rebuilt and book.generation == 0
    named = {unit.uuid for unit in (*order.wanted, *order.released)}
    if order.generation > book.generation:
        # Every order that could name these again is now too old to be accepted.
        book.entries = {
            uuid: entry
            for uuid, entry in book.entries.items()
            if uuid in named or entry.outcome in HOLDS_PLACE
        }
    for uuid, since in order.marked_clean.items():
        # The word holds once, and a repeated order must not renew it.
        if since > book.generation and (entry := book.entries.get(uuid)):
            entry.marked_clean = entry.outcome is Outcome.QUARANTINED
    book.generation = order.generation
    for uuid, entry in list(book.entries.items()):
        entry.disowned = uuid not in named
        if entry.disowned and entry.outcome in UNTOUCHED:
            del book.entries[uuid]  # From an order that a restored database never sent.
        elif entry.disowned and entry.outcome in HOLDS_PLACE and not entry.unit.handle:
            entry.outcome = Outcome.RELEASING  # Half made, so nobody was ever given it.
    for unit in order.released:
        _release(book, unit, maybe_made=maybe_made)
    for unit in order.wanted:
        unconfirmed = unit.uuid in order.unconfirmed or (maybe_made and not unit.handle)
        _want(book, unit, unconfirmed=unconfirmed)
    _note_requests(book, order)


def _note_requests(book: DeployableJournal, order: Apply) -> None:
    for verb, units in (("release", order.released), ("prepare", order.wanted)):
        for unit in units:
            entry, request_id = book.entries[unit.uuid], order.requests.get(unit.uuid)
            if request_id and request_id != entry.request_id:
                entry.request_id = request_id
                LOG.info("%s asks to %s VAN %s on %r", request_id, verb, unit.uuid, unit.deployable)


def _release(book: DeployableJournal, unit: Unit, *, maybe_made: bool) -> None:
    entry = book.entries.get(unit.uuid)
    if entry is None:
        # With a handle it was made once, and the journal has since been lost or the database
        # restored. Cleaning is safe unless its place has a new owner.
        taken = any(each.outcome not in LEAVING_OUTCOMES for each in _rivals(book, unit))
        dirty = (unit.handle or maybe_made) and not taken
        book.entries[unit.uuid] = UnitRecord(unit, Outcome.RELEASING if dirty else Outcome.RELEASED)
    elif entry.outcome in UNTOUCHED:
        entry.outcome, entry.fault = Outcome.RELEASED, None
    elif entry.outcome not in (*LEAVING_OUTCOMES, Outcome.RELEASED):
        entry.outcome, entry.fault = Outcome.RELEASING, None


def _want(book: DeployableJournal, unit: Unit, *, unconfirmed: bool) -> None:
    entry = book.entries.get(unit.uuid)
    # It has been moved; or the ledger has it as handed out, so it must be tried until it works.
    anew = (
        entry
        and entry.outcome in UNTOUCHED
        and (entry.unit.place != unit.place or (unit.handle and not entry.unit.handle))
    )
    if entry is None or anew or entry.outcome is Outcome.RELEASED:
        outcome = Outcome.PREPARING if unconfirmed else Outcome.WANTED
        entry = UnitRecord(unit, outcome, wiped=unconfirmed)
        if unconfirmed and unit.handle and _rivals(book, unit):
            # It must never hold the place, or its release would clean the other's unit.
            entry.outcome, entry.fault = Outcome.REJECTED, "its place has another owner"
        book.entries[unit.uuid] = entry
    elif entry.outcome not in LEAVING_OUTCOMES and _is_reprogrammed(entry.unit, unit):
        entry.unit, entry.inherited = replace(unit, handle=entry.unit.handle), None
        entry.outcome, entry.fault = Outcome.PREPARING, None
        entry.reloading, entry.wiped = entry.reloading or not entry.wiped, True
    elif entry.outcome in LEAVING_OUTCOMES:  # The database was restored to before the release.
        entry.outcome = Outcome.LOST if entry.unit.handle else Outcome.PREPARING


def _rivals(book: DeployableJournal, unit: Unit) -> list[UnitRecord]:
    """The other units that hold its place. A whole card has no position, but only one handle."""
    handle = unit.handle if unit.handle and unit.handle.type != MDEV else None
    return [
        each
        for each in book.entries.values()
        if each.unit.uuid != unit.uuid and each.outcome in HOLDS_PLACE
        if unit.place.overlaps(each.unit.place)
        or (handle and each.unit.handle and each.unit.handle.info == handle.info)
    ]


def _is_reprogrammed(held: Unit, wanted: Unit) -> bool:
    """A restored database may come to the same count with another bitstream."""
    if wanted.programmings == held.programmings:
        return bool(wanted.programmings) and wanted.place.image != held.place.image
    return wanted.programmings > held.programmings
