"""Removes released units, and cleans their places for the next owner."""

from contextlib import suppress
from dataclasses import replace

from oslo_log import log

from accel.agent import blank_bitstreams, discovery
from accel.agent.journal import DeployableJournal, UnitRecord
from accel.agent.reconcile.device import DeviceContext
from accel.drivers import InUse, Missing, Replaced, Unsuitable
from accel.model.hardware import Unit
from accel.model.states import LEAVING_OUTCOMES, Outcome

LOG = log.getLogger(__name__)
UNCONFIRMED = "its drive is erased once the conductor confirms that it has no new owner"


def release_all(card: DeviceContext, name: str, book: DeployableJournal) -> None:
    if card.blind:
        card.drop_released_from_description(name, book)
    for holding in () if card.blind else card.shape(name).foreign:
        entry = book.entries.get(holding.name)
        if entry and entry.outcome is Outcome.RELEASED:
            card.set(entry, Outcome.RELEASING)  # Something made it again.
        if entry and entry.outcome in LEAVING_OUTCOMES:
            # It bears our UUID, so it is ours to remove from whichever card has it.
            entry.unit = replace(entry.unit, identity=card.record.identity)
    for entry in book.entries.values():
        if entry.outcome not in LEAVING_OUTCOMES or not entry.located:
            continue
        if entry.unit.uuid in card.whereabouts.cleaned:
            card.set(entry, Outcome.RELEASED)
            card.whereabouts.cleaned.remove(entry.unit.uuid)
            continue
        if card.missing:
            card.set(entry, Outcome.QUARANTINED, f"it cannot be cleaned: {card.fault}")
            continue
        if card.drives.must_wait(card.drivers.get(str(card.record.driver)), entry.unit):
            card.set(entry, entry.outcome, UNCONFIRMED)
            continue
        owner = card.drives.new_owners.get(entry.unit.uuid)
        # Without a handle, a release erases nothing. The drive is then withheld.
        unit = replace(entry.unit, handle=None) if owner else entry.unit
        spared = owner and f"its drive was not erased, as it is now bound as VAN {owner}"
        blank_bitstreams.note_used(card.shape(name), book, entry)
        with card.changing(entry, "releasing", Outcome.QUARANTINED):
            try:
                card.recognize(entry.unit)
                if card.owns_place(entry):
                    card.release(unit)
                    card.drives.released(card.driver, unit)
                blank = blank_bitstreams.blank_after(card.shape(name), book, entry, card.blanks)
                card.wipe(name, book, blank)
                card.set(entry, Outcome.RELEASED, spared)
            except InUse as error:
                card.set(entry, Outcome.WITHHELD, discovery.describe_error(error))


def free_marked(card: DeviceContext, name: str, book: DeployableJournal) -> None:
    """Take an admin's word for those whose cleaning has just failed once more."""
    for entry in book.entries.values():
        if entry.unit.uuid in card.drives.pending:
            continue  # Its cleaning has yet to be tried.
        if entry.marked_clean and entry.outcome is Outcome.QUARANTINED:
            if objection := _objection(card, name, entry):
                card.set(entry, Outcome.QUARANTINED, f"it cannot be marked clean: {objection}")
            else:
                why = f"an admin marked it clean; its last cleaning failed: {entry.fault}"
                card.set(entry, Outcome.RELEASED, why)
                card.drives.marked_clean(entry.unit)
        entry.marked_clean = False


def _objection(card: DeviceContext, name: str, entry: UnitRecord) -> str | None:
    """The cleaning may have failed before it looked for a guest. What one has open is foreign."""
    try:
        told, untold = (card.inspect(without).deployable(name) for without in (None, entry))
    except (Missing, Unsuitable):
        return None  # Nobody is given the place before an inspection has found it free.
    except Exception as error:
        return f"nothing shows whether a guest has it open: {discovery.describe_error(error)}"
    others = [each for each in told.foreign if each.name != entry.unit.uuid] if told else []
    for holding in untold.foreign if untold else ():
        if holding not in others:
            return f"{holding.name} is still there; stop whatever has it open, and remove it"
    return None


def clean_strays(card: DeviceContext) -> None:
    """Clean here what was handed out elsewhere. A failure leaves the deployable closed."""
    for shape in card.occupant.deployables if card.occupant else ():
        for stray in card.whereabouts.strays(card.address, shape):
            if not stray.abandoned or card.drives.must_wait(card.driver, stray.unit):
                continue
            card.stale = True
            card.save()
            try:
                if not card.drives.new_owners.get(stray.unit.uuid):
                    with card.calling(f"releasing {stray.unit.uuid}"):
                        card.release(stray.unit)
                        card.drives.released(card.driver, stray.unit)
                card.whereabouts.cleaned.add(stray.unit.uuid)
            except Exception as error:
                LOG.warning("%r cannot be cleaned: %r", shape.name, discovery.describe_error(error))


def clean_for(card: DeviceContext, book: DeployableJournal, new: Unit) -> None:
    """Remove what disowned units have left in the place of a new one."""
    for old in [each for each in book.uncleaned if each.place.overlaps(new.place)]:
        if not card.identity.matches(old):
            continue  # It is kept in case its own card comes back.
        if old.uuid != new.uuid:
            with suppress(Replaced):  # Its data left with it.
                card.release(old)
        book.uncleaned.remove(old)
        # Or a crash would have it cleaned again, under its new owner.
        card.save()
