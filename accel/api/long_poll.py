"""Requests that wait for a bind: how many may wait, and how they learn that it has ended."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from accel.backoff import Backoff, BatchPacer

PAUSE = Backoff(first=0.004, longest=0.25)
"""Seconds between two polls of the database."""
POLLS_PER_WAIT = 4
"""With several waiters, about so many polls are made in the time that a wait has lately taken."""


class WaitSlots:
    """Limits how many requests wait at once, as each holds one of the server's threads.

    An unshelve fails if Nova's lookup cannot wait, so some slots are kept for Nova.
    """

    def __init__(self, threads: int) -> None:
        self._shared = threading.Semaphore(threads * 3 // 4)
        self._for_nova = threading.Semaphore(threads // 8)

    @contextmanager
    def acquire(self, *, nova: bool) -> Iterator[bool]:
        """Hold a slot during the block, and yield whether one was free. It never blocks."""
        allowed = (self._for_nova, self._shared) if nova else (self._shared,)
        taken = next((slots for slots in allowed if slots.acquire(blocking=False)), None)
        try:
            yield taken is not None
        finally:
            if taken:
                taken.release()


@dataclass(eq=False)
class _Waiter:
    arqs: Set[str]
    since: float = field(default_factory=time.monotonic)
    ended: threading.Event = field(default_factory=threading.Event)


class BindPoller:
    """Polls the database for all waiting requests with one query, and wakes those that can go on.

    `still_binding` returns those of the given ARQs whose binds are in progress.
    """

    def __init__(self, still_binding: Callable[[Collection[str]], Set[str]]) -> None:
        self._still_binding = still_binding
        self._changed = threading.Condition()
        self._waiters: set[_Waiter] = set()
        self._running = False

    def wait_for_any(
        self, arqs: Set[str], deadline: float, should_abort: Callable[[], bool]
    ) -> None:
        """Block until one of these ARQs' binds ends, the deadline passes, or `should_abort()`."""
        waiter = _Waiter(arqs)
        with self._changed:
            if not self._running:
                threading.Thread(target=self._poll, name="bind poller", daemon=True).start()
                self._running = True
            self._waiters.add(waiter)
            self._changed.notify()
        while (left := deadline - time.monotonic()) > 0 and not should_abort():
            if waiter.ended.wait(min(left, PAUSE.longest)):
                break
        with self._changed:
            self._waiters.discard(waiter)

    def _poll(self) -> None:
        """Poll for as long as any request waits. A busy service is polled less often."""
        pacer = BatchPacer(factor=4, longest=PAUSE.longest)
        polled_at, least_pause, average_wait = 0.0, 0.0, 0.0
        while waiters := self._wait_for_next_poll(polled_at, least_pause):
            with pacer.measure():
                ended = self._wake_ended(waiters)
            polled_at = time.monotonic()
            for each in ended:
                # A moving average, in which no wait counts for more than a second.
                average_wait += (min(polled_at - each.since, 1) - average_wait) / 4
            least_pause = pacer.pause
            if len(waiters) > 2:
                least_pause = max(least_pause, average_wait / POLLS_PER_WAIT)

    def _wake_ended(self, waiters: list[_Waiter]) -> list[_Waiter]:
        """Query once, then wake and return the waiters that have a bind that has ended."""
        binding: Set[str] = set()
        # After a failure all are woken. Each then reads for itself, and gets the error.
        with suppress(Exception):
            binding = self._still_binding({uuid for each in waiters for uuid in each.arqs})
        ended = [each for each in waiters if not each.arqs <= binding]
        with self._changed:
            self._waiters.difference_update(ended)
        for each in ended:
            each.ended.set()
        return ended

    def _wait_for_next_poll(self, polled_at: float, least_pause: float) -> list[_Waiter]:
        """Sleep until a poll is due and return the waiters, or nothing after a second with none.

        The longer the newest waiter has waited, the longer the pause.
        """
        with self._changed:
            while self._changed.wait_for(lambda: self._waiters, 1):
                newest = max(each.since for each in self._waiters)
                pause = PAUSE.clamp(max(least_pause, (polled_at - newest) / 3))
                oldest = min(each.since for each in self._waiters)
                left = max(polled_at + pause, oldest + PAUSE.first) - time.monotonic()
                if left <= 0:
                    return list(self._waiters)
                self._changed.wait(left)
            self._running = False
            return []
