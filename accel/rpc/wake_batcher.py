"""Sends the wakes that come close together as one message."""

import threading
import time
from collections.abc import Callable
from functools import partial

from accel.model.messages import Wake
from accel.rpc.send_queue import run_logging_errors

HOLD = 0.25
"""Seconds for which a wake that is not urgent waits for one that is."""
REST = 8
"""After a message it rests this many times as long as the sending took, up to HOLD."""


class WakeBatcher:
    def __init__(self, send: Callable[[Wake], None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._waiting: set[int] = set()
        self._urgent = False
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="wakes", daemon=True)
        self._thread.start()

    def put(self, wake: Wake) -> None:
        with self._changed:
            if not self._waiting or wake.urgent > self._urgent:
                self._changed.notify()
            self._waiting.update(wake.deployables)
            self._urgent |= wake.urgent

    def close(self, patience: float = 2) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(patience)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed)
                self._changed.wait_for(lambda: self._urgent or self._closed, HOLD)
                wake = Wake(tuple(sorted(self._waiting)))
                self._waiting, self._urgent = set(), False
            if not wake.deployables:
                return
            began = time.monotonic()
            run_logging_errors(partial(self._send, wake))
            time.sleep(min(HOLD, REST * (time.monotonic() - began)))
