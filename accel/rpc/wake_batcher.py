"""Sends the wakes that come close together as one message."""

import threading
import time
from collections.abc import Callable
from functools import partial

from accel.backoff import BatchPacer
from accel.model.messages import Wake
from accel.rpc.send_queue import run_logging_errors

MAX_DELAY = 0.25
"""Seconds for which a wake that is not urgent waits for one that is."""


class WakeBatcher:
    """Merges `Wake` messages on a thread of its own. The slower the broker, the more are merged."""

    def __init__(self, send: Callable[[Wake], None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._waiting: set[int] = set()
        self._urgent = False
        self._closed = False
        self._thread = threading.Thread(target=self._send_batches, name="wakes", daemon=True)
        self._thread.start()

    def put(self, wake: Wake) -> None:
        """Add the deployables of a wake to the next message."""
        with self._changed:
            if not self._waiting or (wake.urgent and not self._urgent):
                self._changed.notify()
            self._waiting.update(wake.deployables)
            self._urgent |= wake.urgent

    def close(self, timeout: float = 2) -> None:
        """Send what is waiting, and stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(timeout)

    def _send_batches(self) -> None:
        """Send one merged wake after another, until the batcher is closed and empty."""
        pacer = BatchPacer(factor=8, longest=MAX_DELAY)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                self._changed.wait_for(lambda: self._urgent or self._closed, MAX_DELAY)
                wake = Wake(tuple(sorted(self._waiting)))
                self._waiting, self._urgent = set(), False
            if not wake.deployables:
                return
            with pacer.measure():
                run_logging_errors(partial(self._send, wake))
            time.sleep(pacer.pause)
