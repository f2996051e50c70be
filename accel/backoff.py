"""Delays that adapt: a back-off between retries, and the pause in which a batch collects."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, TypeVar

Delay = TypeVar("Delay", float, timedelta)
MAX_EXPONENT = 20
"""Every back-off has reached its limit by then, and a larger power could overflow."""


@dataclass(frozen=True)
class Backoff(Generic[Delay]):
    """A delay that starts at `first`, and grows by `factor` with each retry up to `longest`."""

    first: Delay
    longest: Delay
    factor: float = 2

    def delay(self, retries: int) -> Delay:
        """Return the delay that follows this many earlier retries."""
        return self.clamp(self.first * self.factor ** min(retries, MAX_EXPONENT))

    def delays(self) -> Iterator[Delay]:
        """Yield the delays in turn, without end."""
        return map(self.delay, itertools.count())

    def clamp(self, delay: Delay) -> Delay:
        """Return the nearest delay between `first` and `longest`."""
        return min(max(delay, self.first), self.longest)


class BatchPacer:
    """Sets the pause between batches of work at `factor` times what the last batch took.

    Work that arrives in the pause joins the next batch. So an idle service reacts at once, and a
    busy one works in larger batches. The pause is at most `longest` seconds.
    """

    def __init__(self, factor: float, longest: float) -> None:
        self._factor = factor
        self._longest = longest
        self.pause = 0.0

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Time one batch, and set `pause` from it."""
        began = time.monotonic()
        yield
        self.pause = min(self._longest, self._factor * (time.monotonic() - began))
