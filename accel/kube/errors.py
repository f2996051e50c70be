"""What goes wrong outside this package, and how it is logged."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from accel.client import ClientError
from accel.errors import escape_unprintable
from accel.hypervisor import HypervisorError
from accel.model import process_names


def _on_one_line(record: logging.LogRecord) -> bool:
    """Messages quote claims, selectors and other services' answers, which tenants can shape."""
    record.msg, record.args = escape_unprintable(record.getMessage()), ()
    return True


LOG = logging.getLogger("accel.kube")
LOG.addFilter(_on_one_line)


class KubeError(Exception):
    """A refusal, or a failure of Kubernetes. The message ends up in the pod's events."""


EXPECTED_ERRORS = (KubeError, ClientError, HypervisorError, OSError)


def message_for_tenant(error: Exception) -> str:
    """For a pod's events. accel-kube may have an admin's token, to which processes are named."""
    return process_names.redact(str(error))


class FailureLog:
    """Logs the failure of repeated work when it begins, changes and ends."""

    def __init__(self) -> None:
        self._last: dict[str, str] = {}

    @contextmanager
    def about(self, work: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._last.get(work) != str(error):
                unexpected = not isinstance(error, EXPECTED_ERRORS)
                LOG.warning("Cannot %s: %s", work, error, exc_info=unexpected)
            self._last[work] = str(error)
        else:
            if self._last.pop(work, None) is not None:
                LOG.info("Can %s again", work)
