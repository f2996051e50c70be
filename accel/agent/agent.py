"""The agent's steps: schedules passes over devices, and keeps the conductor informed."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from oslo_log import log

from accel.agent import discovery
from accel.agent.blank_bitstreams import BlankSettings
from accel.agent.device_queue import DeviceQueue
from accel.agent.journal import DeviceJournal, Journal
from accel.agent.reconcile.device import DeviceContext, JournalError
from accel.agent.reconcile.moved_drives import MovedDrives
from accel.agent.reconcile.moved_fpgas import MovedFpgas
from accel.agent.reconcile.reconciler import Reconciler
from accel.agent.reporter import Reporter
from accel.backoff import Backoff
from accel.bitstreams.cache import Cache
from accel.drivers import Driver, DriverError
from accel.errors import AccelError
from accel.model import device_validation
from accel.model.hardware import Image, Skipped
from accel.model.messages import Acknowledge, Apply, DeviceReport, Probe, Resync, ToAgent, Unknown

LOG = log.getLogger(__name__)
PASS_RETRY = Backoff(first=1, longest=2**15)
"""Seconds until a pass that left work unfinished is repeated."""


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    inspection_interval: float
    operation_timeout: float


class Agent:
    """It has no thread or clock of its own. Whatever can block goes to `spawn`."""

    def __init__(
        self,
        drivers: Mapping[str, Driver],
        journal: Journal,
        cache: Cache,
        reporter: Reporter,
        timing: Timing,
        clock: Callable[[], float],
        spawn: Callable[[Callable[[], None]], None],
        blanks: BlankSettings,
    ) -> None:
        self._blanks = blanks
        self._whereabouts = MovedDrives()
        self._enabled = drivers
        self._drivers = dict(drivers)
        self._journal = journal
        self._cache = cache
        self._reporter = reporter
        self._timing = timing
        self._clock = clock
        self._spawn = spawn
        self._lock = threading.RLock()
        self._lanes: dict[str, DeviceQueue] = {}
        self._fetching: dict[str, dict[str, DeviceQueue]] = {}
        self._scan_at: float | None = clock()
        self._newcomers: list[DeviceQueue] = []
        self._scanned = False
        self._scan_faults: list[Skipped] = []
        records = journal.load()
        self._moved_fpgas = MovedFpgas(records)
        for record in records:
            self._add_lane(record)

    def receive(self, message: ToAgent) -> None:
        with self._lock:
            match message:
                case Probe():
                    self._reporter.answer_probe(message.token)
                case Apply() if self._reporter.is_for_this_boot(message):
                    lane = self._lane(message.address)
                    lane.queue(message)
                    self._start(lane)
                case Resync() if self._scanned:
                    self._reporter.skip_past(message.serial)
                    self._report(self._published(), routine=True)
                case Acknowledge():
                    self._reporter.acknowledge(message.digest)
                case Unknown() if message.address in self._lanes:
                    lane = self._lanes[message.address]
                    lane.forgotten = bool(lane.published and lane.published.missing)
                    if lane.forgotten and lane.reconciler.card.displaced:
                        lane.just_forgotten = True
                        self._start(lane)

    def tick(self) -> None:
        with self._lock:
            now = self._clock()
            if self._scan_at is not None and now >= self._scan_at:
                self._scan_at = None
                self._spawn(self._scan)
            for lane in self._lanes.values():
                if lane.running:
                    self._check_deadline(lane, now)
                elif lane.retry_at is not None and now >= lane.retry_at:
                    self._start(lane)
            self._report_newcomers()
            if self._scanned:
                self._reporter.beat(self._skipped(), self._published())

    def set_drivers(self, drivers: Mapping[str, Driver]) -> None:
        """Change drivers. One that is no longer enabled still looks after its units."""
        with self._lock:
            self._enabled = drivers
            self._drivers.update(drivers)
            if self._scan_at is not None:
                self._scan_at = self._clock()

    def is_restored(self) -> bool:
        """Whether each device has been made what the journal says, as far as it can be."""
        with self._lock:
            # A slow cleaning restores nothing, so guests need not wait for it.
            return (
                self._scanned
                and not self._newcomers
                and all(
                    lane.passes or lane.hung or lane.reconciler.card.allowance
                    for lane in self._lanes.values()
                )
            )

    def is_idle(self) -> bool:
        with self._lock:
            return all(lane.hung or not lane.running for lane in self._lanes.values())

    def _lane(self, address: str) -> DeviceQueue:
        return self._lanes.get(address) or self._add_lane(DeviceJournal(address))

    def _add_lane(self, record: DeviceJournal) -> DeviceQueue:
        reconciler = Reconciler(
            DeviceContext(
                record,
                self._drivers,
                self._journal,
                self._clock,
                self._blanks,
                self._whereabouts,
                self._moved_fpgas,
            )
        )
        lane = DeviceQueue(record.address, reconciler, reconciler.report(), reconciler.images())
        self._lanes[record.address] = lane
        return lane

    def _scan(self) -> None:
        drivers = self._enabled
        with self._lock:
            owners = {address: e.last.driver for address, e in self._lanes.items() if e.last}
        claims, faults = discovery.scan(drivers, owners)
        with self._lock:
            self._scanned, self._scan_faults = True, faults
            pause = self._timing.inspection_interval if drivers is self._enabled else 0
            self._scan_at = self._clock() + pause
            # All the lanes exist before any reports, or the others would be taken for missing.
            for address in claims:
                self._lane(address)
            # A driver whose scan fails keeps its devices.
            blind = {fault.driver for fault in faults if not fault.address}
            for lane in self._lanes.values():
                kept = blind & {*lane.claimants, owners.get(lane.address)}
                names = {*claims.get(lane.address, ()), *kept}
                lane.claimants = [name for name in drivers if name in names]
                self._start(lane)

    def _start(self, lane: DeviceQueue) -> None:
        lane.again = True
        if self._scanned and not lane.running:
            lane.running = True
            self._spawn(partial(self._pass, lane))

    def _pass(self, lane: DeviceQueue) -> None:
        with self._lock:
            orders, lane.orders, lane.again = list(lane.orders.values()), {}, False
            errors, lane.fetch_errors = lane.fetch_errors, {}
            claimants = lane.claimants
            forgotten, lane.just_forgotten = lane.just_forgotten, False
        reconciler = lane.reconciler
        try:
            files = partial(self._image_file, lane, errors)
            reconciler.run(self._reporter.boot_id, claimants, orders, files, forgotten=forgotten)
            report, retry = reconciler.report(), reconciler.wants_retry()
        except Exception as error:
            LOG.exception("The pass over %s failed", lane.address)
            why = _explain_failed_pass(error)
            report, retry = lane.last and reconciler.report_unfinished(lane.last, why), True
            if report is None:
                reconciler.skipped = [Skipped(name, lane.address, why) for name in claimants]

        with self._lock:
            lane.last, lane.images = report, reconciler.images()
            lane.running = lane.hung = False
            lane.passes += 1
            lane.retries = lane.retries + 1 if retry else 0
            lane.retry_at = self._clock() + PASS_RETRY.delay(lane.retries - 1) if retry else None
            if orders or (report, reconciler.skipped) != (lane.published, lane.skipped):
                lane.published, lane.skipped, lane.forgotten = report, reconciler.skipped, False
                if lane.passes == 1 and not orders:
                    self._newcomers.append(lane)
                else:
                    self._report([report])
            if all(each.passes for each in self._lanes.values()):
                self._report_newcomers()
            if lane.again:
                self._start(lane)

    def _check_deadline(self, lane: DeviceQueue, now: float) -> None:
        """A call in the kernel cannot be cancelled, so the lane stays shut until it returns."""
        timeout = self._timing.operation_timeout + lane.reconciler.card.allowance
        doing = lane.reconciler.card.doing
        if doing and not lane.hung and now - doing[1] >= timeout:
            lane.hung = True
            why = f"{doing[0]} has not returned after {timeout:g} s"
            LOG.error("%s: %s", lane.address, why)
            if lane.last:
                lane.published = lane.reconciler.report_unfinished(lane.last, why)
                lane.forgotten = False
            else:
                lane.skipped = [Skipped(name, lane.address, why) for name in lane.claimants]
            self._report([lane.published])

    def _image_file(
        self, lane: DeviceQueue, errors: Mapping[str, Exception], image: Image
    ) -> Path | None:
        with self._lock:
            lane.images.add(image.digest)
        # Outside the lock, because it reads the whole file.
        if file := self._cache.get(image):
            return file
        with self._lock:
            if image.digest in errors:
                raise errors[image.digest]
            first = image.digest not in self._fetching
            self._fetching.setdefault(image.digest, {})[lane.address] = lane
            if first:
                self._spawn(partial(self._fetch, image))
            return None

    def _fetch(self, image: Image) -> None:
        failure = None
        try:
            self._cache.fetch(image)
            with self._lock:
                needed = (lane.images for lane in self._lanes.values())
                self._cache.trim(set(self._fetching).union(*needed))
        except Exception as error:
            why = str(error) if isinstance(error, AccelError) else discovery.describe_error(error)
            failure = DriverError(f"fetching bitstream {image.id} failed: {why}")
        with self._lock:
            for lane in self._fetching.pop(image.digest).values():
                if failure:
                    lane.fetch_errors[image.digest] = failure
                self._start(lane)

    def _reported(self) -> list[DeviceQueue]:
        return [lane for lane in self._lanes.values() if not lane.forgotten]

    def _published(self) -> list[DeviceReport]:
        return [lane.published for lane in self._reported() if lane.published]

    def _skipped(self) -> list[Skipped]:
        lanes = (lane for _, lane in sorted(self._lanes.items()))
        return [*self._scan_faults, *(each for lane in lanes for each in lane.skipped)]

    def _report_newcomers(self) -> None:
        """A start costs the conductor one report, unless some device is slow to inspect."""
        if self._newcomers:
            self._report([lane.published for lane in self._newcomers], routine=True)
            self._newcomers = []

    def _report(self, devices: Sequence[DeviceReport | None], *, routine: bool = False) -> None:
        known = [lane.address for lane in self._reported() if lane.last or not lane.passes]
        self._reporter.report(
            known, self._skipped(), [each for each in devices if each], routine=routine
        )


def _explain_failed_pass(error: Exception) -> str:
    if isinstance(error, JournalError):
        return discovery.describe_error(error)
    what = device_validation.to_storable_text(f"{type(error).__name__}: {error}")
    return f"the agent met an unexpected error ({what}); its log has the traceback"
