"""The conductor's waiting messages. News replaces older news, and binds go first."""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import islice

from oslo_log import log

from accel.conductor.conductor import Conductor
from accel.model.messages import Heartbeat, Report, ToConductor, Wake
from accel.rpc.send_queue import run_logging_errors

LOG = log.getLogger(__name__)
STOP_TIMEOUT = 15
BATCH = 500
BATCH_WINDOW = 0.25
"""Seconds for which heartbeats gather, and wakes at most."""
MAX_ROUTINE = 1000
"""Further routine reports are dropped. Their hosts' heartbeats get them asked for again."""
ROUTINE_THREADS = 2
WAKE = ("wake",)


class Inbox:
    """Each report holds a device's whole state, so only the newest one is worth a transaction."""

    def __init__(self, conductor: Conductor, threads: int) -> None:
        self._conductor = conductor
        lock = threading.Lock()
        self._work_came, self._beat_came, self._done = (threading.Condition(lock) for _ in range(3))
        self._urgent: dict[tuple[str, ...], ToConductor] = {}
        self._routine: dict[tuple[str, ...], ToConductor] = {}
        self._beats: dict[tuple[str, ...], Heartbeat] = {}
        self._reports: Counter[str] = Counter()
        """How many of each host are waiting or in hand."""
        self._busy: set[Hashable] = set()
        self._routine_in_hand = 0
        self._report_seconds = 0.0
        self._closed = False
        for work in (self._gather_beats, *[self._work] * threads):
            threading.Thread(target=work, daemon=True).start()

    def put(self, message: ToConductor) -> None:
        with self._done:
            match message:
                case Wake():
                    earlier = self._urgent.get(WAKE)
                    waiting = earlier.deployables if isinstance(earlier, Wake) else ()
                    self._urgent[WAKE] = Wake(tuple(sorted({*waiting, *message.deployables})))
                    self._work_came.notify()
                case Report():
                    self._put_report(message)
                    self._work_came.notify()
                case Heartbeat():
                    self._beats[_beat_key(message)] = message
                    self._beat_came.notify()

    def wait_until_idle(self, patience: float | None = None) -> None:
        with self._done:
            self._done.wait_for(
                lambda: not (self._urgent or self._routine or self._beats or self._busy), patience
            )

    def close(self) -> None:
        """Finish the messages that have been taken. If that takes too long, they come again."""
        LOG.info("Finishing the messages in hand")
        self.wait_until_idle(STOP_TIMEOUT)
        with self._done:
            self._closed = True
            self._work_came.notify_all()
            self._beat_came.notify_all()

    def _put_report(self, report: Report) -> None:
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

    def _next(self) -> tuple[str, ...] | None:
        """One at a time for each host, as its lock would have it."""
        routine = self._routine if self._routine_in_hand < ROUTINE_THREADS else ()
        # Binds must not keep every thread for good.
        starved = not self._routine_in_hand and len(self._busy) > ROUTINE_THREADS
        queues = (routine, self._urgent) if starved else (self._urgent, routine)
        free = (key for queue in queues for key in queue if key[:2] not in self._busy)
        return next(free, None)

    def _work(self) -> None:
        while True:
            with self._done:
                while (key := self._next()) is None and not self._closed:
                    self._work_came.wait()
                if key is None or self._closed:
                    return
                routine = key in self._routine
                message = (self._routine if routine else self._urgent).pop(key)
                self._busy.add(key[:2])
                self._routine_in_hand += routine
                if self._next():
                    self._work_came.notify()
            began = time.monotonic()
            run_logging_errors(partial(self._conductor.receive, message))
            if isinstance(message, Report) and not routine:
                self._report_seconds = time.monotonic() - began
            elif key == WAKE:
                # Each order brings a report. The slower those get, the more one order should say.
                time.sleep(min(BATCH_WINDOW, 2 * self._report_seconds))
            with self._done:
                self._busy.remove(key[:2])
                self._routine_in_hand -= routine
                if isinstance(message, Report):
                    self._reports[message.host] -= 1
                    if not self._reports[message.host]:
                        del self._reports[message.host]
                self._done.notify_all()

    def _gather_beats(self) -> None:
        while True:
            with self._done:
                self._beat_came.wait_for(lambda: self._beats or self._closed)
                if self._closed:
                    return
                beats = [self._beats.pop(key) for key in list(islice(self._beats, BATCH))]
                self._busy.add("beats")
            run_logging_errors(partial(self._hear, beats))
            with self._done:
                self._busy.remove("beats")
                self._done.notify_all()
            if len(beats) < BATCH:
                time.sleep(BATCH_WINDOW)

    def _hear(self, beats: Sequence[Heartbeat]) -> None:
        with self._done:
            # No report is asked for while one waits here, or while it would only be dropped.
            swamped = len(self._routine) >= MAX_ROUTINE // 4
            unasked = {beat.host for beat in beats if swamped or beat.host in self._reports}
        if len(beats) > 1 or unasked:
            beats = [
                b
                for b in self._conductor.receive_heartbeats(beats, unasked)
                if b.host not in unasked
            ]
        with self._done:
            self._urgent |= {_beat_key(beat): beat for beat in beats}
            self._work_came.notify(len(beats))


def _beat_key(beat: Heartbeat) -> tuple[str, ...]:
    """A clone's heartbeat must not replace the host's, nor a routine one the answer to a probe."""
    # An older agent names no boot, but its digest covers it.
    return "host", beat.host, "beat", beat.boot_id or beat.digest, beat.probe or ""
