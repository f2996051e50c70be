"""The counters and histograms behind /metrics. Each series is a name with a number that grows."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import StrEnum
from itertools import accumulate
from math import inf

from accel.model.scheduling.fit import Cause

BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, inf)


class BindStage(StrEnum):
    """The parts of a bind that are timed."""

    CLAIM = "claim"
    """The API finds the bitstreams, chooses the places and stores the claim."""
    WAIT = "wait"
    """From the claim until the ledger has the unit as ready, less its driver's work."""
    DRIVER = "driver"
    NOVA = "nova"
    """From then until Nova has taken the event."""


class FailureReason(StrEnum):
    """Why a bind failed after its units were claimed."""

    REJECTED = "rejected"
    DRIVER = "driver"
    LOST = "lost"
    PLACE_TAKEN = "place_taken"
    TIMEOUT = "timeout"


class RefusalReason(StrEnum):
    """Why a bind was refused before any unit was claimed."""

    CLASS = "class"
    MODEL = "model"
    MEMORY = "memory"
    TRAITS = "traits"
    FORM = "form"
    IMAGE = "bitstream"
    CLOSED = "closed"
    MODE = "mode"
    FULL = "full"
    QUOTA = "over_quota"
    UNAVAILABLE = "unavailable"
    OTHER = "other"

    @classmethod
    def of(cls, cause: int) -> "RefusalReason":
        """Return the reason for a `fit.Cause`, or `OTHER` for 0."""
        return cls[Cause(cause).name] if cause else cls.OTHER


TIME_TO_READY = "ready"
"""The time from a unit's claim until it is ready, which is two of the stages."""


class Counters:
    """Amounts that have yet to be added to the database's totals."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._amounts: dict[str, float] = defaultdict(float)

    def count(self, reason: FailureReason | RefusalReason) -> None:
        """Count one failed or refused bind."""
        self.add({series_name(reason): 1})

    def observe(self, what: str, seconds: float) -> None:
        """Add a duration to the histogram named `what`."""
        seconds = max(0, seconds)  # Two machines' clocks may have measured it.
        bucket = next(bound for bound in BUCKETS if seconds <= bound)
        self.add({f"{what} {bucket}": 1, f"{what} seconds": seconds})

    def add(self, amounts: Mapping[str, float]) -> None:
        """Add amounts, given by the name of their series."""
        with self._lock:
            for name, amount in amounts.items():
                self._amounts[name] += amount

    def take(self) -> Mapping[str, float]:
        """Return the amounts so far, and start again from none."""
        with self._lock:
            taken, self._amounts = self._amounts, defaultdict(float)
        return taken


def series_name(reason: FailureReason | RefusalReason) -> str:
    """Return the name under which the count of a reason is stored."""
    return f"{'failed' if isinstance(reason, FailureReason) else 'refused'} {reason}"


def histogram(totals: Mapping[str, float], what: str) -> tuple[Iterator[float], float]:
    """Return how many durations were at most each of `BUCKETS`, and the sum of their seconds."""
    counts = (totals.get(f"{what} {bound}", 0) for bound in BUCKETS)
    return accumulate(counts), totals.get(f"{what} seconds", 0)
