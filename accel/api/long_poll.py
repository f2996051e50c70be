"""Tells waiting requests that a bind has ended. However many wait, it asks one question."""

import threading
import time
from collections.abc import Callable, Collection, Set
from contextlib import suppress
from dataclasses import dataclass, field

FIRST_PAUSE = 0.004
LAST_PAUSE = 0.25
REST = 4
"""After a question it rests this many times as long, so a busy service is asked less often."""
LOOKS = 4
"""About so many questions are asked in the time that a wait has lately taken."""


@dataclass(eq=False)
class _Waiter:
    arqs: Set[str]
    since: float = field(default_factory=time.monotonic)
    news: threading.Event = field(default_factory=threading.Event)


class BindPoller:
    def __init__(self, still_binding: Callable[[Collection[str]], Set[str]]) -> None:
        self._still_binding = still_binding
        self._changed = threading.Condition()
        self._waiters: set[_Waiter] = set()
        self._running = False

    def wait_for_any(self, arqs: Set[str], deadline: float, hurry: Callable[[], bool]) -> None:
        waiter = _Waiter(arqs)
        with self._changed:
            if not self._running:
                threading.Thread(target=self._run, name="watch", daemon=True).start()
                self._running = True
            self._waiters.add(waiter)
            self._changed.notify()
        while (left := deadline - time.monotonic()) > 0 and not hurry():
            if waiter.news.wait(min(left, LAST_PAUSE)):
                break
        with self._changed:
            self._waiters.discard(waiter)

    def _run(self) -> None:
        asked, rest, usual = 0.0, 0.0, 0.0
        while waiters := self._next_round(asked, rest):
            began = time.monotonic()
            binding: Set[str] = set()
            # On a failure each waiter looks for itself, and gets the error.
            with suppress(Exception):
                binding = self._still_binding({uuid for each in waiters for uuid in each.arqs})
            ended = [each for each in waiters if not each.arqs <= binding]
            with self._changed:
                self._waiters.difference_update(ended)
            for each in ended:
                each.news.set()
            asked = time.monotonic()
            for each in ended:
                usual += (min(asked - each.since, 1) - usual) / 4
            rest = max(REST * (asked - began), usual / LOOKS if len(waiters) > 2 else 0)

    def _next_round(self, asked: float, rest: float) -> list[_Waiter]:
        """The longer the newest has waited, the longer the pause. Empty once nobody comes."""
        with self._changed:
            while self._changed.wait_for(lambda: self._waiters, 1):
                newest = max(each.since for each in self._waiters)
                pause = min(max(rest, FIRST_PAUSE, (asked - newest) / 3), LAST_PAUSE)
                oldest = min(each.since for each in self._waiters)
                left = max(asked + pause, oldest + FIRST_PAUSE) - time.monotonic()
                if left <= 0:
                    return list(self._waiters)
                self._changed.wait(left)
            self._running = False
            return []
