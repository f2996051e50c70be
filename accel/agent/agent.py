"""The agent's core: takes the conductor's messages, schedules passes over devices, and reports."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from oslo_log import log

from accel.agent import discovery
from accel.agent.blank_bitstreams import BlankSettings
from accel.agent.device_queue import DeviceQueue, PendingCheck
from accel.agent.journal import DeviceJournal, Journal
from accel.agent.reconcile import use_check
from accel.agent.reconcile.device import DeviceContext, JournalError
from accel.agent.reconcile.moved_drives import MovedDrives
from accel.agent.reconcile.moved_fpgas import MovedFpgas
from accel.agent.reconcile.partitions import PartitionTracker
from accel.agent.reconcile.reconciler import Reconciler
from accel.agent.reporter import Reporter
from accel.backoff import Backoff
from accel.bitstreams.cache import Cache
from accel.drivers import Driver, DriverError
from accel.errors import AccelError
from accel.model import device_validation
from accel.model.hardware import Image, Skipped
from accel.model.messages import (
    Acknowledge,
    Apply,
    CheckUse,
    DeviceReport,
    Probe,
    Resync,
    ToAgent,
    Unknown,
)

LOG = log.getLogger(__name__)
PASS_RETRY = Backoff(first=1, longest=2**15)
"""Seconds until a pass that left work unfinished is repeated."""


@dataclass(frozen=True)
class Timing:
    """The agent's interval between inspections, and its timeout for a driver call, in seconds."""

    inspection_interval: float
    operation_timeout: float


class Agent:
    """Runs one host's devices. It starts no thread: whatever can block goes to `spawn`."""

    def __init__(
        self,
        drivers: Mapping[str, Driver],
        store: Journal,
        cache: Cache,
        reporter: Reporter,
        timing: Timing,
        clock: Callable[[], float],
        spawn: Callable[[Callable[[], None]], None],
        blanks: BlankSettings,
    ) -> None:
        self._blanks = blanks
        self._moved_drives = MovedDrives()
        self._partitions = PartitionTracker(reporter.boot_id, clock)
        self._enabled = drivers
        self._drivers = dict(drivers)
        self._store = store
        self._cache = cache
        self._reporter = reporter
        self._timing = timing
        self._clock = clock
        self._spawn = spawn
        self._lock = threading.RLock()
        self._queues: dict[str, DeviceQueue] = {}
        self._fetching: dict[str, dict[str, DeviceQueue]] = {}
        """By digest and address, the devices that wait for a download."""
        self._scan_at: float | None = clock()
        """When the next scan is due, or None while one is running."""
        self._first_reports_due: list[DeviceQueue] = []
        """Devices whose first pass has ended, and which wait to be reported together."""
        self._scanned = False
        self._scan_faults: list[Skipped] = []
        journals = store.load()
        self._moved_fpgas = MovedFpgas(journals)
        for journal in journals:
            self._add_queue(journal)

    def receive(self, message: ToAgent) -> None:
        """Handle a message from a conductor, without blocking."""
        with self._lock:
            match message:
                case Probe():
                    self._reporter.answer_probe(message.token)
                case Apply() if self._reporter.is_for_this_boot(message):
                    queue = self._queue_for(message.address)
                    queue.add_order(message)
                    self._request_pass(queue)
                case CheckUse() if message.boot_id == self._reporter.boot_id:
                    self._request_check(message)
                case Resync() if self._scanned:
                    self._reporter.advance_serial(message.serial)
                    self._send_report(self._sent_reports(), routine=True)
                case Acknowledge():
                    self._reporter.acknowledge(message.digest)
                case Unknown() if message.address in self._queues:
                    queue = self._queues[message.address]
                    queue.forgotten = bool(queue.sent_report and queue.sent_report.missing)
                    if queue.forgotten and queue.reconciler.device.displaced:
                        queue.just_forgotten = True
                        self._request_pass(queue)

    def tick(self) -> None:
        """Start the scans and retries that are due, notice hung calls, and send a due heartbeat."""
        with self._lock:
            now = self._clock()
            if self._scan_at is not None and now >= self._scan_at:
                self._scan_at = None
                self._spawn(self._scan)
            for queue in self._queues.values():
                if queue.running:
                    self._report_if_hung(queue, now)
                elif queue.retry_at is not None and now >= queue.retry_at:
                    self._request_pass(queue)
            self._resume_waiting()
            self._send_first_reports()
            if self._scanned:
                self._reporter.heartbeat_if_due(self._all_skipped(), self._sent_reports())

    def set_drivers(self, drivers: Mapping[str, Driver]) -> None:
        """Replace the enabled drivers, and scan again. A dropped one still serves its units."""
        with self._lock:
            self._enabled = drivers
            self._drivers.update(drivers)
            if self._scan_at is not None:
                self._scan_at = self._clock()

    def is_restored(self) -> bool:
        """Return whether every device has had its first pass, so that guests may start."""
        with self._lock:
            # A slow cleaning restores nothing, so guests need not wait for it.
            return (
                self._scanned
                and not self._first_reports_due
                and all(
                    (queue.passes and not queue.resumed)
                    or queue.hung
                    or queue.reconciler.device.extra_timeout
                    for queue in self._queues.values()
                )
            )

    def is_idle(self) -> bool:
        """Return whether no pass is running, other than hung ones."""
        with self._lock:
            return all(queue.hung or not queue.running for queue in self._queues.values())

    def _queue_for(self, address: str) -> DeviceQueue:
        """Return the queue of the device at an address, creating it if the address is new."""
        return self._queues.get(address) or self._add_queue(DeviceJournal(address))

    def _add_queue(self, journal: DeviceJournal) -> DeviceQueue:
        shared = self._clock, self._blanks, self._moved_drives, self._moved_fpgas, self._partitions
        reconciler = Reconciler(DeviceContext(journal, self._drivers, self._store, *shared))
        queue = DeviceQueue(
            journal.address, reconciler, reconciler.build_report(), reconciler.needed_digests()
        )
        self._queues[journal.address] = queue
        return queue

    def _scan(self) -> None:
        """Ask the drivers which addresses they claim, and start a pass over every device."""
        drivers = self._enabled
        with self._lock:
            queues = self._queues.values()
            owners = {each.address: each.last_report.driver for each in queues if each.last_report}
        claims, faults = discovery.scan(drivers, owners)
        with self._lock:
            self._scanned, self._scan_faults = True, faults
            self._partitions.scanned = set(claims)
            pause = self._timing.inspection_interval if drivers is self._enabled else 0
            self._scan_at = self._clock() + pause
            # All the queues exist before any reports, or the others would be taken for missing.
            for address in claims:
                self._queue_for(address)
            # A driver whose scan fails keeps its devices.
            failed_drivers = {fault.driver for fault in faults if not fault.address}
            for queue in self._queues.values():
                kept = failed_drivers & {*queue.claimants, owners.get(queue.address)}
                names = {*claims.get(queue.address, ()), *kept}
                queue.claimants = [name for name in drivers if name in names]
                self._request_pass(queue)

    def _request_pass(self, queue: DeviceQueue) -> None:
        """Start a pass over the device, or have another follow the one that is running."""
        queue.rerun = True
        self._start_next(queue)

    def _request_check(self, question: CheckUse) -> None:
        """Have each device that a question names look at its units, between its passes."""
        check = PendingCheck(question, set(question.units))
        if unknown := question.units.keys() - self._queues.keys():
            self._reporter.answer_check(question, f"the agent knows no device {min(unknown)}")
            return
        for queue in (self._queues[address] for address in question.units):
            queue.checks[question.binding] = check
            self._start_next(queue)

    def _start_next(self, queue: DeviceQueue) -> None:
        """Start the device's waiting checks, or else its next pass, unless either is running."""
        if self._scanned and not queue.running and (queue.checks or queue.rerun):
            queue.running = True
            # Only the first pass finds out what a reboot has left of the units.
            checks_first = queue.checks and queue.passes and not (queue.rerun and queue.checked)
            queue.checked = bool(checks_first)
            self._spawn(partial(self._run_checks if checks_first else self._run_pass, queue))

    def _run_checks(self, queue: DeviceQueue) -> None:
        """Look whether the units in question are open. The last device of a check answers it."""
        with self._lock:
            checks, queue.checks = queue.checks.values(), {}
        for check in checks:
            units = check.question.units[queue.address]
            in_use = use_check.why_in_use(queue.reconciler.device, units)
            with self._lock:
                check.waiting_for.remove(queue.address)
                check.in_use = check.in_use or in_use
                if not check.waiting_for:
                    self._reporter.answer_check(check.question, check.in_use)
        with self._lock:
            queue.rerun |= queue.hung  # Only a pass ends the fault that has been reported.
            queue.running = queue.hung = False
            self._start_next(queue)

    def _resume_waiting(self) -> None:
        """Start a pass over each device whose wait for a partition has ended."""
        for address in self._partitions.take_due():
            self._queues[address].resumed = True
            self._request_pass(self._queues[address])

    def _run_pass(self, queue: DeviceQueue) -> None:
        """Reconcile the device with its waiting orders. An error becomes the device's fault."""
        with self._lock:
            queue.rerun = False
            orders, queue.orders = list(queue.orders.values()), {}
            errors, queue.fetch_errors = queue.fetch_errors, {}
            claimants = queue.claimants
            forgotten, queue.just_forgotten = queue.just_forgotten, False
        reconciler = queue.reconciler
        try:
            get_image_file = partial(self._get_image_file, queue, errors)
            reconciler.run(
                self._reporter.boot_id, claimants, orders, get_image_file, forgotten=forgotten
            )
            report, retry = reconciler.build_report(), reconciler.needs_retry()
        except Exception as error:
            LOG.exception("The pass over %s failed", queue.address)
            why = _describe_failed_pass(error)
            report, retry = None, True
            if queue.last_report:
                report = reconciler.report_unfinished(queue.last_report, why)
            else:
                reconciler.skipped = [Skipped(name, queue.address, why) for name in claimants]
        self._finish_pass(queue, report, retry=retry, had_orders=bool(orders))

    def _finish_pass(
        self, queue: DeviceQueue, report: DeviceReport | None, *, retry: bool, had_orders: bool
    ) -> None:
        """Schedule the device's next pass, and report it if it had orders or has changed."""
        reconciler = queue.reconciler
        with self._lock:
            queue.last_report, queue.needed_digests = report, reconciler.needed_digests()
            queue.running = queue.hung = False
            queue.passes += 1
            queue.retries = queue.retries + 1 if retry else 0
            queue.retry_at = self._clock() + PASS_RETRY.delay(queue.retries - 1) if retry else None
            if had_orders or (report, reconciler.skipped) != (queue.sent_report, queue.skipped):
                queue.sent_report, queue.skipped = report, reconciler.skipped
                queue.forgotten = False
                if queue.passes == 1 and not had_orders:
                    self._first_reports_due.append(queue)
                else:
                    self._send_report([report])
            if all(each.passes for each in self._queues.values()):
                self._send_first_reports()
            queue.resumed &= queue.rerun
            self._start_next(queue)
            self._resume_waiting()

    def _report_if_hung(self, queue: DeviceQueue, now: float) -> None:
        """Give the device a fault if its driver call has outlasted the timeout.

        A call in the kernel cannot be cancelled, so the device gets no other pass until it returns.
        """
        timeout = self._timing.operation_timeout + queue.reconciler.device.extra_timeout
        call = queue.reconciler.device.current_call
        if call and not queue.hung and now - call.started_at >= timeout:
            queue.hung = True
            why = f"{call.activity} has not returned after {timeout:g} s"
            LOG.error("%s: %s", queue.address, why)
            if queue.last_report:
                queue.sent_report = queue.reconciler.report_unfinished(queue.last_report, why)
                queue.forgotten = False
            else:
                queue.skipped = [Skipped(name, queue.address, why) for name in queue.claimants]
            self._send_report([queue.sent_report])

    def _get_image_file(
        self, queue: DeviceQueue, errors: Mapping[str, Exception], image: Image
    ) -> Path | None:
        """Return a bitstream's cached file, or start its download and return None.

        Raise the error of the last download, if `errors` has one.
        """
        with self._lock:
            queue.needed_digests.add(image.digest)
        # Outside the lock, because it reads the whole file.
        if file := self._cache.get(image):
            return file
        with self._lock:
            if image.digest in errors:
                raise errors[image.digest]
            first = image.digest not in self._fetching
            self._fetching.setdefault(image.digest, {})[queue.address] = queue
            if first:
                self._spawn(partial(self._fetch, image))
            return None

    def _fetch(self, image: Image) -> None:
        """Download a bitstream into the cache, and start a pass for each device that waits."""
        failure = None
        try:
            self._cache.fetch(image)
            with self._lock:
                needed = (queue.needed_digests for queue in self._queues.values())
                self._cache.trim(set(self._fetching).union(*needed))
        except Exception as error:
            why = str(error) if isinstance(error, AccelError) else discovery.describe_error(error)
            failure = DriverError(f"fetching bitstream {image.id} failed: {why}")
        with self._lock:
            for queue in self._fetching.pop(image.digest).values():
                if failure:
                    queue.fetch_errors[image.digest] = failure
                self._request_pass(queue)

    def _reported_queues(self) -> list[DeviceQueue]:
        """Return the queues of all devices but the missing ones that the ledger has forgotten."""
        return [queue for queue in self._queues.values() if not queue.forgotten]

    def _sent_reports(self) -> list[DeviceReport]:
        """Return the report that was last sent of each device."""
        return [queue.sent_report for queue in self._reported_queues() if queue.sent_report]

    def _all_skipped(self) -> list[Skipped]:
        """Return everything that the scans and the passes could not offer."""
        queues = (queue for _, queue in sorted(self._queues.items()))
        return [*self._scan_faults, *(each for queue in queues for each in queue.skipped)]

    def _send_first_reports(self) -> None:
        """Report all the devices whose first pass has ended, in one message.

        So a start costs the conductor one report, unless some device is slow to inspect.
        """
        if self._first_reports_due:
            self._send_report([each.sent_report for each in self._first_reports_due], routine=True)
            self._first_reports_due = []

    def _send_report(
        self, devices: Sequence[DeviceReport | None], *, routine: bool = False
    ) -> None:
        """Send these devices' reports, with the addresses of all the host's devices."""
        queues = self._reported_queues()
        known = [queue.address for queue in queues if queue.last_report or not queue.passes]
        reports = [each for each in devices if each]
        self._reporter.send_report(known, self._all_skipped(), reports, routine=routine)


def _describe_failed_pass(error: Exception) -> str:
    """Return the device's fault for an error that ended its pass."""
    if isinstance(error, JournalError):
        return discovery.describe_error(error)
    what = device_validation.to_storable_text(f"{type(error).__name__}: {error}")
    return f"the agent met an unexpected error ({what}); its log has the traceback"
