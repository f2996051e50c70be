"""Takes a device out of service for a while if its inspections work but its binds keep failing."""

from accel.agent.journal import DeviceJournal
from accel.backoff import Backoff

MAX_FAILURES = 5
COOLDOWN = Backoff(first=60, longest=3600)


class Health:
    """Counts a device's consecutive failed binds, and gives it a fault during each cooldown.

    After a cooldown the device gets one more bind. A success resets the count, and a failure
    doubles the cooldown. The count is in the journal, so a restart begins a new cooldown instead of
    clearing the fault.
    """

    def __init__(self, journal: DeviceJournal, now: float) -> None:
        self._journal = journal
        self._failed_at = now

    def record_success(self) -> None:
        """Reset the count of failed binds."""
        self._journal.failures = []

    def record_failure(self, reason: str, now: float) -> None:
        """Count a failed bind. Only the latest reasons are kept."""
        self._journal.failures = [*self._journal.failures[-2 * MAX_FAILURES :], reason]
        self._failed_at = now

    def fault(self, now: float) -> str | None:
        """Return the device's fault while a cooldown lasts, and otherwise None."""
        failures = self._journal.failures
        cooldown = COOLDOWN.delay(len(failures) - MAX_FAILURES)
        if len(failures) < MAX_FAILURES or now >= self._failed_at + cooldown:
            return None
        return f"it rests for {cooldown} s, as bind after bind has failed; the last: {failures[-1]}"
