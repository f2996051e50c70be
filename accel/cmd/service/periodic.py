"""A service's periodic steps, each on a thread of its own."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from accel.rpc.send_queue import run_logging_errors

STOP_TIMEOUT = 3
REST = 9
"""A step that is asked to run sooner first rests this many times as long as it last took."""


def run_periodically(
    stack: ExitStack,
    name: str,
    seconds: float,
    step: Callable[[], object],
    sooner: threading.Event | None = None,
) -> None:
    """Run a step now and then again and again, until the stack is closed."""
    stop = threading.Event()

    def loop() -> None:
        while not stop.is_set():
            began = time.monotonic()
            run_logging_errors(step)
            rest = min(seconds, REST * (time.monotonic() - began)) if sooner else seconds
            if not stop.wait(rest) and sooner:
                sooner.wait(seconds - rest)
                sooner.clear()

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    stack.callback(thread.join, STOP_TIMEOUT)
    stack.callback(stop.set)
