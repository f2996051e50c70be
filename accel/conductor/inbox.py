"""The queue of messages that wait for a conductor, and the threads that work through it."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import islice

from oslo_log import log

from accel.backoff import BatchPacer
from accel.conductor.conductor import Conductor
from accel.model.messages import Heartbeat, Report, ToConductor, UseReport, Wake
from accel.rpc.send_queue import run_logging_errors

LOG = log.getLogger(__name__)
STOP_TIMEOUT = 15
BATCH = 500
BATCH_WINDOW = 0.25
"""Seconds for which heartbeats are collected, and the longest for which wakes are."""
MAX_ROUTINE = 1000
"""Further routine reports are dropped. Their hosts' heartbeats get them asked for again."""
ROUTINE_THREADS = 2
Key = tuple[str, ...]
"""A message replaces one with the same key. The first two parts name its host, if it has one."""
WAKE: Key = ("wake",)


class Inbox:
    """Passes messages to the conductor: those that binds wait for first, and heartbeats in batches.

    Each report holds its devices' whole state, so a newer one replaces one that is still waiting.
    """

    def __init__(self, conductor: Conductor, threads: int) -> None:
        self._conductor = conductor
        lock = threading.Lock()
        self._work_arrived = threading.Condition(lock)
        self._beat_arrived = threading.Condition(lock)
        self._done = threading.Condition(lock)
        self._urgent: dict[Key, ToConductor] = {}
        self._routine: dict[Key, ToConductor] = {}
        self._beats: dict[Key, Heartbeat] = {}
        self._reports: Counter[str] = Counter()
        """By host, how many reports are waiting or in progress."""
        self._busy: set[Hashable] = set()
        """What is in progress: the first two parts of a message's key, or "beats"."""
        self._routine_in_progress = 0
        self._wake_pacer = BatchPacer(factor=2, longest=BATCH_WINDOW)
        self._closed = False
        for work in (self._handle_heartbeats, *[self._handle_messages] * threads):
            threading.Thread(target=work, daemon=True).start()

    def put(self, message: ToConductor) -> None:
        """Queue a message, merging it with or replacing an earlier one like it. It never blocks."""
        with self._done:
            match message:
                case Wake():
                    earlier = self._urgent.get(WAKE)
                    waiting = earlier.deployables if isinstance(earlier, Wake) else ()
                    self._urgent[WAKE] = Wake(tuple(sorted({*waiting, *message.deployables})))
                    self._work_arrived.notify()
                case Report():
                    self._put_report(message)
                    self._work_arrived.notify()
                case UseReport():
                    self._routine["host", message.host, "use", message.binding] = message
                    self._work_arrived.notify()
                case Heartbeat():
                    self._beats[_beat_key(message)] = message
                    self._beat_arrived.notify()

    def wait_until_idle(self, timeout: float | None = None) -> None:
        """Block until no message is waiting or in progress, or until the timeout."""
        with self._done:
            self._done.wait_for(
                lambda: not (self._urgent or self._routine or self._beats or self._busy), timeout
            )

    def close(self) -> None:
        """Finish the messages that have been taken. If that takes too long, they come again."""
        LOG.info("Finishing the messages in progress")
        self.wait_until_idle(STOP_TIMEOUT)
        with self._done:
            self._closed = True
            self._work_arrived.notify_all()
            self._beat_arrived.notify_all()

    def _put_report(self, report: Report) -> None:
        """Queue a report in place of an older one of the same devices, as urgent if either is."""
        addresses = (each.device.address for each in report.devices)
        key = ("host", report.host, "report", report.boot_id, *addresses)
        urgent = key in self._urgent or not report.routine
        earlier = self._urgent.get(key) or self._routine.get(key)
        if earlier is None:
            if not urgent and len(self._routine) >= MAX_ROUTINE:
                return
            self._reports[report.host] += 1
        if isinstance(earlier, Report) and earlier.serial >= report.serial:
            report = earlier
        if urgent:
            self._routine.pop(key, None)
        (self._urgent if urgent else self._routine)[key] = report

    def _next_key(self) -> Key | None:
        """Return the key of the message to handle next, or None if none can be handled now.

        Only one message of a host is handled at a time, as a second would just wait for its lock.
        """
        routine = self._routine if self._routine_in_progress < ROUTINE_THREADS else ()
        # Urgent messages must not keep every thread for good.
        starved = not self._routine_in_progress and len(self._busy) > ROUTINE_THREADS
        queues = (routine, self._urgent) if starved else (self._urgent, routine)
        free = (key for queue in queues for key in queue if key[:2] not in self._busy)
        return next(free, None)

    def _handle_messages(self) -> None:
        """Pass one message after another to the conductor, until the inbox is closed."""
        while True:
            with self._done:
                while (key := self._next_key()) is None and not self._closed:
                    self._work_arrived.wait()
                if key is None or self._closed:
                    return
                routine = key in self._routine
                message = (self._routine if routine else self._urgent).pop(key)
                self._busy.add(key[:2])
                self._routine_in_progress += routine
                if self._next_key():
                    self._work_arrived.notify()
            is_urgent_report = isinstance(message, Report) and not routine
            with self._wake_pacer.measure() if is_urgent_report else nullcontext():
                run_logging_errors(partial(self._conductor.receive, message))
            if key == WAKE:
                # Each order brings a report. The slower those get, the more one order should say.
                time.sleep(self._wake_pacer.pause)
            with self._done:
                self._busy.remove(key[:2])
                self._routine_in_progress -= routine
                if isinstance(message, Report):
                    self._reports[message.host] -= 1
                    if not self._reports[message.host]:
                        del self._reports[message.host]
                self._done.notify_all()

    def _handle_heartbeats(self) -> None:
        """Record the waiting heartbeats in batches, until the inbox is closed."""
        while True:
            with self._done:
                self._beat_arrived.wait_for(lambda: self._beats or self._closed)
                if self._closed:
                    return
                beats = [self._beats.pop(key) for key in list(islice(self._beats, BATCH))]
                self._busy.add("beats")
            run_logging_errors(partial(self._record_heartbeats, beats))
            with self._done:
                self._busy.remove("beats")
                self._done.notify_all()
            if len(beats) < BATCH:
                time.sleep(BATCH_WINDOW)

    def _record_heartbeats(self, beats: Sequence[Heartbeat]) -> None:
        """Record a batch, and queue as urgent the heartbeats that need their own transaction."""
        with self._done:
            # No report is asked for while one waits here, or while it would only be dropped.
            overloaded = len(self._routine) >= MAX_ROUTINE // 4
            no_resync = {beat.host for beat in beats if overloaded or beat.host in self._reports}
        if len(beats) > 1 or no_resync:
            unrecorded = self._conductor.receive_heartbeats(beats, no_resync)
            beats = [beat for beat in unrecorded if beat.host not in no_resync]
        with self._done:
            self._urgent |= {_beat_key(beat): beat for beat in beats}
            self._work_arrived.notify(len(beats))


def _beat_key(beat: Heartbeat) -> Key:
    """Return the key by which a heartbeat replaces an earlier one.

    A clone's heartbeat must not replace the host's, nor a routine one the answer to a probe.
    """
    # An older agent names no boot, but its digest covers it.
    return "host", beat.host, "beat", beat.boot_id or beat.digest, beat.probe or ""
