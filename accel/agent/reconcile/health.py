"""Withholds a device that inspects well and yet fails bind after bind."""

from accel.agent.journal import DeviceJournal
from accel.backoff import Backoff

LIMIT = 5
REST = Backoff(first=60, longest=3600)


class Health:
    """After a rest it gets one more bind: a success heals it, and a failure doubles the rest.

    The count is in the journal, so a restart begins a new rest rather than clearing the fault.
    """

    def __init__(self, record: DeviceJournal, now: float) -> None:
        self._record = record
        self._failed_at = now

    def succeeded(self) -> None:
        self._record.failures = []

    def failed(self, reason: str, now: float) -> None:
        self._record.failures = [*self._record.failures[-2 * LIMIT :], reason]
        self._failed_at = now

    def fault(self, now: float) -> str | None:
        failures = self._record.failures
        rest = REST.delay(len(failures) - LIMIT)
        if len(failures) < LIMIT or now >= self._failed_at + rest:
            return None
        return f"it rests for {rest} s, as bind after bind has failed; the last: {failures[-1]}"
