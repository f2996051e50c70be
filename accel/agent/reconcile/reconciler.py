"""Makes one device what its record says. Binds, releases, reboots and drift all come here."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from accel import codec
from accel.agent import blank_bitstreams, discovery
from accel.agent.journal import DeployableJournal
from accel.agent.reconcile import accept, idle_drive_erase, prepare, release
from accel.agent.reconcile.device import DeviceContext, JournalError
from accel.agent.reconcile.prepare import ImageFiles
from accel.drivers import DriverError
from accel.model.hardware import Place, Skipped
from accel.model.messages import Apply, DeployableReport, DeviceReport, UnitReport
from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, Outcome


class Reconciler:
    """One pass runs at a time."""

    def __init__(self, card: DeviceContext) -> None:
        self.card = card
        self.skipped: list[Skipped] = []

    def run(
        self,
        boot_id: str,
        claimants: Sequence[str],
        new: Sequence[Apply],
        files: ImageFiles,
        *,
        forgotten: bool = False,
    ) -> None:
        """`forgotten` says that the ledger no longer has the device."""
        card, record = self.card, self.card.record
        if boot_id != record.boot_id:
            record.boot_id = boot_id
            card.lose_everything("the host rebooted")
            card.drives.note_reboot()
            for entry in card.entries():
                entry.rebooted = entry.outcome in HOLDS_PLACE
        for order in filter(self._is_newer_than_journal, new):
            book = record.books.setdefault(order.deployable, DeployableJournal())
            blank_bitstreams.recall(book, order, rebuilt=record.rebuilt)
            accept.accept_order(book, order, rebuilt=record.rebuilt)
            card.drives.accept(order.storage)
        if forgotten and card.displaced:
            card.identity.abandon_former_card()
        self._choose_driver(claimants)
        if record.device is None:
            return
        card.claimed, card.stale = record.driver in claimants, True
        card.look()
        try:
            self._change_hardware(files)
        except JournalError:
            for name, book in record.books.items():
                prepare.verify_all(card, name, book)
            raise
        card.look()
        card.save()

    def report(self) -> DeviceReport | None:
        record = self.card.record
        if record.device is None or record.driver is None:
            return None
        books = tuple(
            DeployableReport(
                name=name,
                generation=book.generation,
                units=tuple(
                    UnitReport(e.unit, e.outcome, e.fault, e.seconds) for e in book.entries.values()
                ),
                loaded=book.loaded,
                wiped=book.wiped,
                last_project=book.last_project,
            )
            for name, book in record.books.items()
        )
        report = DeviceReport(driver=record.driver, device=record.device, deployables=books)
        storage = self.card.drives.report(self.card.drivers.get(record.driver))
        report = replace(report, storage=storage, journal_id=record.journal_id)
        return with_digest(replace(report, missing=self.card.missing), self.card.fault)

    def report_unfinished(self, last: DeviceReport, why: str) -> DeviceReport:
        """The last report, with the losses that a failed or hung pass has found since.

        What that pass has done is left out, because the journal may lack it.
        """

        def current(name: str, news: UnitReport) -> UnitReport:
            entry = self.card.record.books[name].entries.get(news.unit.uuid)
            same = entry and (entry.outcome, entry.unit.handle) == (news.outcome, news.unit.handle)
            if same or news.outcome is not Outcome.READY:
                return news
            cause = f"{entry.fault}, and " if entry and entry.fault else ""
            return replace(news, outcome=Outcome.LOST, fault=cause + why)

        books = tuple(
            replace(book, units=tuple(current(book.name, news) for news in book.units))
            for book in last.deployables
        )
        missing = last.missing or self.card.missing
        return with_digest(replace(last, deployables=books, missing=missing), why)

    def wants_retry(self) -> bool:
        stuck = any(
            entry.outcome in (Outcome.LOST, *LEAVING_OUTCOMES) for entry in self.card.entries()
        )
        return stuck or self.card.fault is not None

    def images(self) -> set[str]:
        """The digests of the bitstreams that its units need."""
        needed = (entry.unit.place.image or entry.inherited for entry in self.card.entries())
        return {image.digest for image in needed if image}

    def _is_newer_than_journal(self, order: Apply) -> bool:
        """A journal that replaces a damaged one has no generation to refuse old orders by."""
        record = self.card.record
        book = record.books.get(order.deployable)
        return bool(book and book.generation) or record.journal_id in (None, order.journal_id)

    def _change_hardware(self, files: ImageFiles) -> None:
        card = self.card
        # An inspection can add a book.
        books = list(card.record.books.items())
        for name, book in books:
            _locate_all(card, name, book)
            release.release_all(card, name, book)
            release.free_marked(card, name, book)
        release.clean_strays(card)
        idle_drive_erase.erase_if_ordered(card)
        for name, book in books:
            prepare.prepare_all(card, name, book, files)

    def _choose_driver(self, claimants: Sequence[str]) -> None:
        """A device changes drivers only while it holds nothing of ours."""
        card, record = self.card, self.card.record
        holds = card.identity.holds_units()
        if record.device and (holds or list(claimants) in ([], [record.driver])):
            self.skipped = []
            return
        with card.calling("identifying it"):
            drivers = {name: card.drivers[name] for name in claimants}
            found, self.skipped = discovery.choose_driver(card.address, drivers)
            if found and found[0] != record.driver:
                card.identity.take(drivers[found[0]], found[1])
                record.driver = found[0]


def with_digest(report: DeviceReport, fault: str | None) -> DeviceReport:
    """The report with this fault, and the digest of the whole."""
    report = replace(report, fault=fault, digest="")
    return replace(report, digest=hashlib.sha256(codec.to_json(report)).hexdigest()[:32])


def _locate_all(card: DeviceContext, name: str, book: DeployableJournal) -> None:
    """Until its driver has said where an imported unit is, nothing is done with it."""
    for entry in book.entries.values():
        if entry.located or entry.outcome is Outcome.RELEASED or not entry.unit.handle:
            continue
        try:
            with card.calling(f"locating {entry.unit.uuid}"):
                card.recognize(entry.unit)
                answer = card.driver.locate(card.address, card.shape(name), entry.unit.handle)
            place = discovery.require_type(Place, answer, "place")
            others = (e for e in book.entries.values() if e.outcome is not Outcome.RELEASED)
            if any(place.overlaps(other.unit.place) for other in others):
                raise DriverError("its place has another owner")
            entry.unit, card.stale = replace(entry.unit, place=place), True
            if entry.outcome is Outcome.WANTED:
                # It has an owner, so it is verified like our own, and never rejected.
                card.set(entry, Outcome.READY)
        except Exception as error:
            outcome = Outcome.QUARANTINED if entry.outcome in LEAVING_OUTCOMES else Outcome.LOST
            card.set(entry, outcome, f"it cannot be taken over: {discovery.describe_error(error)}")
