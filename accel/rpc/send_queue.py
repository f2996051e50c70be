"""A queue with a thread behind it, so that a sender never waits."""

import queue
import threading
from collections.abc import Callable

from oslo_log import log

from accel.errors import AccelError, escape_unprintable

LOG = log.getLogger(__name__)
CAPACITY = 10_000


class SendQueue:
    """Runs jobs in order on its own thread.

    A job that does not fit, or fails, is dropped: every message is sent again if it matters.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue(CAPACITY)
        self._thread = threading.Thread(target=self._run_jobs, name=name, daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], object] | None) -> None:
        """Queue a job, or drop it if the queue is full. None stops the thread."""
        try:
            self._jobs.put_nowait(job)
        except queue.Full:
            LOG.warning("Dropping a message: %d are waiting in %s", CAPACITY, self._thread.name)

    def close(self, timeout: float = 2) -> None:
        """Stop after the queued jobs, waiting for them at most `timeout` seconds."""
        self.put(None)
        self._thread.join(timeout)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            run_logging_errors(job)


def run_logging_errors(step: Callable[[], object]) -> None:
    """Call `step`, and log any exception instead of raising it, so that the service carries on."""
    try:
        step()
    except AccelError as error:
        LOG.warning("%s", escape_unprintable(str(error)))
    except Exception:
        LOG.exception("A step failed")
