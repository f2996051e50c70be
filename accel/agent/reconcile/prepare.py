"""Verifies the units that are wanted, and makes those that are absent."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from accel.agent import blank_bitstreams, discovery
from accel.agent.journal import DeployableJournal, UnitRecord
from accel.agent.reconcile import release
from accel.agent.reconcile.device import DeviceContext
from accel.drivers import InUse, Unsuitable
from accel.model.hardware import Deployable, Holding, Image, Tenure
from accel.model.scheduling import fit
from accel.model.states import HOLDS_PLACE, Outcome

TENURES = {Outcome.WITHHELD: Tenure.WITHHELD, Outcome.QUARANTINED: Tenure.QUARANTINED}
TO_MAKE = (Outcome.LOST, Outcome.PREPARING, Outcome.WANTED)

ImageFiles = Callable[[Image], Path | None]
"""Gives a verified file, or None while it is being fetched; raises if that failed."""


def prepare_all(card: DeviceContext, name: str, book: DeployableJournal, files: ImageFiles) -> None:
    waiting = [entry for entry in book.entries.values() if _is_absent(card, name, book, entry)]
    # Units that had an owner come before new ones.
    for entry in sorted(waiting, key=lambda entry: TO_MAKE.index(entry.outcome)):
        if entry.outcome is Outcome.WANTED and card.drives.pending:
            continue  # The conductor's answer starts another pass, which erases the drive first.
        card.look()
        rebooted = entry.rebooted
        if _admit(card, name, book, entry):
            _prepare(card, name, book, entry, files)
        if entry.outcome in (Outcome.LOST, Outcome.FAILED) and not entry.rebooted:
            entry.rebooted = _left_nothing(card, name, entry, otherwise=rebooted)


def verify_all(card: DeviceContext, name: str, book: DeployableJournal) -> None:
    """Find the ready units that are lost. It needs no journal, as it changes no hardware."""
    for entry in book.entries.values():
        if entry.outcome is Outcome.READY:
            _is_absent(card, name, book, entry)


def _is_absent(card: DeviceContext, name: str, book: DeployableJournal, entry: UnitRecord) -> bool:
    """Whether it is wanted and known not to be there. One that is found there is ready."""
    if entry.outcome not in (*TO_MAKE, Outcome.READY) or not entry.located:
        return False
    if entry.unit.handle is None or entry.wiped or entry.rebooted:
        return True
    # A handle that the journal lacks: the journal was lost, or the database restored.
    adopting = entry.outcome is Outcome.WANTED
    # What another card holds or offers says nothing of this unit's place.
    on_its_card = adopting and card.identity.matches(entry.unit)
    if on_its_card and (refusal := _obstacle(card, name, book, entry, foreign=False)):
        card.set(entry, Outcome.REJECTED, f"its place has another owner: {refusal.reason}")
        return False
    try:
        with card.calling(f"verifying {entry.unit.uuid}"):
            entry.unit = card.recognize(entry.unit)
            present = card.driver.verify(card.address, entry.unit)
    except Exception as error:
        card.set(entry, Outcome.LOST, f"it cannot be verified: {discovery.describe_error(error)}")
        return False
    if present:
        card.set(entry, Outcome.READY)
        if adopting:
            book.loaded = book.loaded or entry.unit.place.image
    elif entry.outcome is not Outcome.LOST:
        card.set(entry, Outcome.LOST, "it is no longer there")
    return not present


def _admit(card: DeviceContext, name: str, book: DeployableJournal, entry: UnitRecord) -> bool:
    """The ledger chose the place from an older report, so the choice is checked again."""
    fresh = entry.outcome is Outcome.WANTED
    failure = Outcome.REJECTED if fresh else _failure(entry)
    offer = card.shape(name).offer(entry.unit.place.offer)
    lacks = [trait for trait in entry.unit.traits if offer and trait not in offer.traits]
    # Unseen, its place may hold another's unit, which the driver would take for this one.
    unseen = card.blind and entry.rebooted and _is_nameless(card, entry)
    if card.missing or unseen or (card.fault and not entry.unit.handle):
        card.set(entry, failure, card.fault)
    elif entry.wiped and not entry.unit.restorable and not entry.unit.place.image:
        card.set(entry, failure, "its bitstream is gone, and was not one that accel loaded")
    elif fresh and offer is None:
        card.set(entry, failure, f"it no longer offers {entry.unit.place.offer}")
    elif lacks and (fresh or not (entry.unit.place.image or entry.inherited)):
        card.set(entry, failure, f"it no longer has {', '.join(lacks)}")
    elif objection := blank_bitstreams.objection(card.shape(name), book, entry, card.blanks):
        card.set(entry, failure, objection)
    elif refusal := _obstacle(card, name, book, entry, foreign=True):
        card.set(entry, Outcome.BLOCKED if fresh else failure, refusal.reason)
    else:
        return True
    return False


def _prepare(
    card: DeviceContext, name: str, book: DeployableJournal, entry: UnitRecord, files: ImageFiles
) -> None:
    image = entry.unit.place.image or entry.inherited
    fresh = entry.outcome is Outcome.WANTED
    try:
        with card.calling("identifying it"):
            entry.unit = card.recognize(entry.unit)
        file = files(image) if image else None
    except Exception as error:
        card.set(
            entry, Outcome.REJECTED if fresh else _failure(entry), discovery.describe_error(error)
        )
        return
    if image and file is None:
        return  # The end of the fetch starts another pass.
    if fresh:
        card.set(entry, Outcome.PREPARING)
    card.whereabouts.cleaned.discard(entry.unit.uuid)  # A restore may want it again.
    # Once only: after a failure or a crash, the region is not fit to be programmed in use.
    reloading, entry.reloading = entry.reloading, False
    rebooted, entry.rebooted = entry.rebooted, False
    try:
        card.save()
    except OSError:
        entry.reloading, entry.rebooted = reloading, rebooted
        raise
    began = card.clock()
    with card.changing(entry, "preparing", _failure(entry)):
        try:
            card.drives.require_clean(card.driver, entry.unit)
            release.clean_for(card, book, entry.unit)
            card.wipe(
                name,
                book,
                blank_bitstreams.blank_before(card.shape(name), book, entry, card.blanks),
            )
            if image and file:
                card.load(name, book, image, file, entry.unit if reloading else None)
            if reloading and image and entry.unit.handle:
                details = {**entry.unit.handle.details, "function_id": image.function_id}
                handle = replace(entry.unit.handle, details=details)
            else:
                handle = discovery.require_valid_handle(
                    card.driver.prepare(card.address, entry.unit)
                )
                card.whereabouts.admit(card.address, card.shape(name), entry.unit, handle)
        except (InUse, Unsuitable) as error:  # Neither counts against the card's health.
            # A new unit has then made nothing, and must not have another's hardware cleaned.
            untouched, why = fresh and isinstance(error, InUse), discovery.describe_error(error)
            card.set(entry, Outcome.REJECTED if untouched else _failure(entry), why)
            entry.reloading, entry.rebooted = reloading, rebooted
            return
        entry.unit, entry.wiped = replace(entry.unit, handle=handle), False
        blank_bitstreams.note_used(card.shape(name), book, entry)
        entry.seconds = round(card.clock() - began, 4)
        entry.inherited = None if entry.unit.place.image else book.loaded
        card.set(entry, Outcome.READY)
        card.health.succeeded()
    # A tenant's bad bitstream says nothing of the card.
    if entry.outcome is Outcome.FAILED and (image is None or image.public):
        card.health.failed(str(entry.fault), card.clock())


def _left_nothing(card: DeviceContext, name: str, entry: UnitRecord, *, otherwise: bool) -> bool:
    """Only just after a failure can a half-made unit be told from another's.

    It shows as one more foreign holding when the driver is not told of it.
    """
    if not _is_nameless(card, entry):
        return False
    seen = []
    for untold in (False, True):
        entry.rebooted, card.stale = untold, True
        card.look()
        if card.blind:
            return otherwise
        seen.append(card.shape(name).foreign)
    card.stale = seen[0] != seen[1]
    return not card.stale


def _is_nameless(card: DeviceContext, entry: UnitRecord) -> bool:
    """Whether the hardware could not tell it from another's unit in the same place."""
    try:
        with card.calling("inspecting it"):
            return not card.driver.outlasts_reboot(card.address, entry.unit)
    except Exception:
        return True


def _obstacle(
    card: DeviceContext, name: str, book: DeployableJournal, entry: UnitRecord, *, foreign: bool
) -> fit.Refusal | None:
    shape = card.shape(name)
    held = [
        Holding(uuid, other.unit.place, TENURES.get(other.outcome, Tenure.OWNED))
        for uuid, other in book.entries.items()
        if other is not entry and other.outcome in HOLDS_PLACE
        # A place that other software took at boot must not count twice.
        if not (other.rebooted and foreign and _is_taken(other, shape))
        # A unit that was never handed out must not displace, from elsewhere, one that was.
        if foreign or other.unit.handle or not _lies_apart(other, entry)
    ]
    others = [each for each in shape.foreign if foreign and each.name != entry.unit.uuid]
    return fit.find_conflict(replace(shape, foreign=tuple(others)), held, entry.unit.place)


def _lies_apart(one: UnitRecord, other: UnitRecord) -> bool:
    first, second = one.unit.place, other.unit.place
    return bool(first.position and second.position) and not first.overlaps(second)


def _is_taken(entry: UnitRecord, shape: Deployable) -> bool:
    return any(entry.unit.place.overlaps(each.place) for each in shape.foreign)


def _failure(entry: UnitRecord) -> Outcome:
    """A unit that has been handed out is tried again for as long as it is wanted."""
    return Outcome.LOST if entry.unit.handle else Outcome.FAILED
