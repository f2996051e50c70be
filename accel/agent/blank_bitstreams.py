"""What a programmable region keeps between owners, and who may know of it.

A private bitstream is replaced by a blank one when its last unit goes. Without a blank, the
region says nothing of what it runs, and serves only requests that bring a bitstream.

A wiping bitstream is a blank that also overwrites the card's memory. Without one, the region
serves only the project that last used it; see `accel.model.devices.fpga_wiping`.
"""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from oslo_config import cfg

from accel import files
from accel.agent.journal import DeployableJournal, UnitRecord
from accel.bitstreams import formats
from accel.conf import loading
from accel.errors import Invalid
from accel.model.devices import fpga_interfaces, fpga_wiping
from accel.model.hardware import Deployable, Image, Wiping, was_handed_out
from accel.model.messages import Apply
from accel.model.scheduling.fit import NEEDS_IMAGE
from accel.model.states import HOLDS_PLACE, Outcome


class BlankBitstream(NamedTuple):
    image: Image
    file: Path
    wipes: bool
    """Its design overwrites the card's memory."""


@dataclass(frozen=True)
class BlankSettings:
    """How the operator wants regions cleaned."""

    by_interface: Mapping[str, BlankBitstream] = field(default_factory=dict)
    wiping_time: float = 0
    waived: bool = False
    """Regions may pass between projects without being wiped."""
    sleep: Callable[[float], None] = time.sleep
    """Lets a wiping bitstream run. Like a driver's call, it holds up only its own device."""


def load_configured(conf: cfg.ConfigOpts, directory: Path) -> BlankSettings:
    """The options' bitstreams, copied to under `directory`. A wiping one replaces a blank one."""
    found: dict[str, BlankBitstream] = {}
    for option, name in (("blank_bitstreams", "blanks"), ("wiping_bitstreams", "wiping")):
        try:
            found |= copy_blanks(conf.agent[option], directory / name, wipes=name == "wiping")
        except Invalid as error:
            raise loading.bad_option(conf, "agent", option, str(error)) from error
    return BlankSettings(found, conf.agent.wiping_time, conf.agent.allow_unwiped_fpgas)


def copy_blanks(
    paths: Iterable[str], directory: Path, *, wipes: bool = False
) -> dict[str, BlankBitstream]:
    """Cleaning must not depend on Glance, nor on a file that someone may replace meanwhile."""
    blanks: dict[str, BlankBitstream] = {}
    for path in map(Path, filter(None, paths)):
        try:
            with path.open("rb") as source:
                digest = hashlib.file_digest(source, "sha256").hexdigest()
                size = source.tell()
                source.seek(0)
                image = formats.read_header(source, path.stem, size, digest)
                # An agent must be able to start with a full disk.
                if not _has_digest(directory / digest, digest):
                    source.seek(0)
                    with files.atomic_write(directory / digest) as copy:
                        shutil.copyfileobj(source, copy)
        except OSError as error:
            raise Invalid(f"{path} cannot be copied: {error.strerror}") from error
        if image.interface in blanks:
            raise Invalid(f"{path} is the second blank for interface {image.interface}")
        blanks[image.interface] = BlankBitstream(image, directory / digest, wipes)
    for stale in set(directory.glob("*")) - {blank.file for blank in blanks.values()}:
        stale.unlink()
    return blanks


def _has_digest(path: Path, digest: str) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == digest
    except OSError:
        return False


def recall(book: DeployableJournal, order: Apply, *, rebuilt: bool) -> None:
    """A journal that was lost learns from its first order what the region may hold."""
    if order.generation >= book.generation:
        known = {uuid: each for uuid, each in book.projects.items() if uuid in book.entries}
        book.projects = {**known, **order.projects}
        if not book.wiped and book.last_project is None:
            book.last_project = order.last_project
    if book.generation == 0:
        # One without a handle may have been loaded too, if the report of that was lost as well.
        made = (u.place.image for u in (*order.wanted, *order.released) if u.handle or rebuilt)
        book.tenant_loaded |= order.private
        for image in filter(None, made):
            _note_private(book, image)


def note_loading(book: DeployableJournal, image: Image) -> None:
    """A programming that fails may leave the old bitstream, or the new one."""
    book.loaded = None
    _note_private(book, image)


def vouched(shape: Deployable, book: DeployableJournal | None, blanks: BlankSettings) -> Deployable:
    """The shape that may be reported."""
    shape = with_wiping(shape, blanks)
    blank = _blank(shape, blanks)
    if blank and blank.wipes and not (book and (book.wiped or _held(book) or book.tenant_loaded)):
        # Its next unit finds the wiping bitstream, and not the function that it shows now.
        shape = replace(shape.concealed(needs_image=False), private=False)
    if book is None:
        return shape
    declared = {offer.function_id for offer in shape.offers} - {None}
    if declared and not _held(book):
        # The operator programs it now, so the journal no longer knows what it runs.
        book.loaded = None
        # After a lost journal, whatever it shows may be the tenant's.
        book.tenant_functions = book.tenant_functions or sorted(map(str, declared))
        book.tenant_loaded &= not declared.isdisjoint(book.tenant_functions)
    if not book.tenant_loaded:
        return shape
    return shape.concealed(needs_image=blank is None)


def with_wiping(shape: Deployable, blanks: BlankSettings) -> Deployable:
    """The shape, saying what the operator has chosen for its memory."""
    blank = _blank(shape, blanks)
    chosen = Wiping.IMAGE if blank and blank.wipes else Wiping.NONE
    chosen = Wiping.WAIVED if blanks.waived else chosen
    return replace(shape, wiping=chosen) if fpga_wiping.applies_to(shape) else shape


def objection(
    shape: Deployable, book: DeployableJournal, entry: UnitRecord, blanks: BlankSettings
) -> str | None:
    """Why the unit must not be made on the region as it is now."""
    place = entry.unit.place
    if shape.may_be_region and _would_inherit_private(book, entry) and not _blank(shape, blanks):
        return NEEDS_IMAGE
    if why := _project_objection(with_wiping(shape, blanks), book, entry):
        return why
    offer = shape.offer(place.offer)
    if offer is None or (entry.unit.handle and not entry.reloading):
        return None
    if place.image and offer.interface is None:
        return "it no longer loads bitstreams"
    if place.function_id != offer.function_id:
        return "its pre-programmed function has changed"
    return None


def blank_before(
    shape: Deployable, book: DeployableJournal, entry: UnitRecord, blanks: BlankSettings
) -> BlankBitstream | None:
    """For a private bitstream, or data in the card's memory, that no release has removed."""
    blank = _blank(shape, blanks)
    in_use = any(other is not entry and was_handed_out(other.unit) for other in _held(book))
    is_own = entry.unit.handle and book.last_project in (None, _project(book, entry))
    unwiped = blank and blank.wipes and not (book.wiped or in_use or is_own)
    return blank if unwiped or _would_inherit_private(book, entry) else None


def blank_after(
    shape: Deployable, book: DeployableJournal, entry: UnitRecord, blanks: BlankSettings
) -> BlankBitstream | None:
    """For the region's last unit, unless its whole purpose was to leave a bitstream there."""
    stays = entry.unit.preloads and entry.unit.handle
    others = any(other is not entry for other in _held(book))
    return None if stays or others or shape.foreign else _blank(shape, blanks)


def note_used(shape: Deployable, book: DeployableJournal, entry: UnitRecord) -> None:
    """A guest may write, or may have written, to the card's memory through this unit."""
    if fpga_wiping.applies_to(shape) and was_handed_out(entry.unit):
        book.wiped, book.last_project = False, _project(book, entry)


def note_loaded(book: DeployableJournal, image: Image) -> None:
    book.loaded, book.tenant_loaded, book.tenant_functions = image, False, []
    _note_private(book, image)


def _note_private(book: DeployableJournal, image: Image) -> None:
    if not image.public:
        # If this programming fails, an earlier tenant's stays.
        earlier = book.tenant_functions if book.tenant_loaded else []
        book.tenant_loaded, book.tenant_functions = True, sorted({*earlier, image.function_id})


def _project_objection(shape: Deployable, book: DeployableJournal, entry: UnitRecord) -> str | None:
    """The ledger has checked this too, but it may have been restored from a backup."""
    if entry.unit.preloads or entry.outcome is Outcome.LOST:
        return None
    others = [other for other in _held(book) if other is not entry and not other.unit.preloads]
    last = book.last_project
    if entry.unit.handle:
        # It stays beside whatever the ledger granted with it.
        others, last = [other for other in others if other.disowned], None
    reserved = fpga_wiping.reserved_for(shape, {_project(book, other) for other in others}, last)
    return fpga_wiping.why_project_refused(shape, reserved, _project(book, entry))


def _project(book: DeployableJournal, entry: UnitRecord) -> str:
    """A unit from before the upgrade has none, until an order names it."""
    return book.projects.get(entry.unit.uuid, fpga_wiping.UNKNOWN_PROJECT)


def _would_inherit_private(book: DeployableJournal, entry: UnitRecord) -> bool:
    return book.tenant_loaded and not (entry.unit.place.image or entry.inherited)


def _blank(shape: Deployable, blanks: BlankSettings) -> BlankBitstream | None:
    for interface, blank in sorted(blanks.by_interface.items(), key=lambda item: not item[1].wipes):
        if any(fpga_interfaces.is_compatible(offer.interface, interface) for offer in shape.offers):
            return blank
    return None


def _held(book: DeployableJournal) -> list[UnitRecord]:
    return [entry for entry in book.entries.values() if entry.outcome in HOLDS_PLACE]
