"""A request that waits holds a thread, so only some of the threads may wait."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class WaitSlots:
    """An unshelve fails if Nova's lookup cannot wait, so some places are kept for that."""

    def __init__(self, threads: int) -> None:
        self._anyones = threading.Semaphore(threads * 3 // 4)
        self._novas = threading.Semaphore(threads // 8)

    @contextmanager
    def acquire(self, *, nova: bool) -> Iterator[bool]:
        """Whether there was one."""
        allowed = (self._novas, self._anyones) if nova else (self._anyones,)
        taken = next((places for places in allowed if places.acquire(blocking=False)), None)
        try:
            yield taken is not None
        finally:
            if taken:
                taken.release()
