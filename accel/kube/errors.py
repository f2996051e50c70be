"""accel-kube's errors, and its log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from accel.client import ClientError
from accel.errors import escape_unprintable
from accel.hypervisor import HypervisorError
from accel.model import process_names


def _escape_message(record: logging.LogRecord) -> bool:
    """Keep a log message on one line. It may quote claims and selectors, which tenants write."""
    record.msg, record.args = escape_unprintable(record.getMessage()), ()
    return True


LOG = logging.getLogger("accel.kube")
LOG.addFilter(_escape_message)


class KubeError(Exception):
    """A refusal, or a failure of Kubernetes. The message ends up in the pod's events."""


class OverQuota(KubeError):
    """The project of a claim or a pod has too little quota left."""


# Failures from outside this package. Any other exception is a bug, and is logged with a traceback.
EXPECTED_ERRORS = (KubeError, ClientError, HypervisorError, OSError)


def message_for_tenant(error: Exception) -> str:
    """Return the error's message for a pod's events, without the names of the host's processes.

    The API names those to an admin, and accel-kube may have an admin's token.
    """
    return process_names.redact(str(error))


class FailureLog:
    """Logs a repeated task's failure only when it begins, changes or ends."""

    def __init__(self) -> None:
        self._last_error: dict[str, str] = {}

    @contextmanager
    def catch(self, task: str) -> Iterator[None]:
        """Suppress any exception from the block, and log it as "Cannot TASK" unless it repeats."""
        try:
            yield
        except Exception as error:
            if self._last_error.get(task) != str(error):
                unexpected = not isinstance(error, EXPECTED_ERRORS)
                LOG.warning("Cannot %s: %s", task, error, exc_info=unexpected)
            self._last_error[task] = str(error)
        else:
            if self._last_error.pop(task, None) is not None:
                LOG.info("Can %s again", task)
