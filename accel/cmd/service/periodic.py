"""Runs a service's periodic tasks, each on a thread of its own."""

import threading
from collections.abc import Callable
from contextlib import ExitStack

from accel.backoff import BatchPacer
from accel.rpc.send_queue import run_logging_errors

STOP_TIMEOUT = 3


def run_periodically(
    stack: ExitStack,
    name: str,
    seconds: float,
    step: Callable[[], object],
    sooner: threading.Event | None = None,
) -> None:
    """Run `step` now and then every so many seconds, until the stack is closed.

    Setting `sooner` brings the next run forward. A pause still comes first, so that the step takes
    at most a tenth of the time.
    """
    stop = threading.Event()
    pacer = BatchPacer(factor=9, longest=seconds)

    def loop() -> None:
        while not stop.is_set():
            with pacer.measure():
                run_logging_errors(step)
            if sooner is None:
                stop.wait(seconds)
            elif not stop.wait(pacer.pause):
                sooner.wait(seconds - pacer.pause)
                sooner.clear()

    thread = threading.Thread(target=loop, name=name, daemon=True)
    thread.start()
    stack.callback(thread.join, STOP_TIMEOUT)
    stack.callback(stop.set)
