"""How much time has really passed, when the clock may have jumped.

Conductors read the clock every few seconds, and compare its progress with their own uptime. What
it gained beyond that is a gap: a jump forward, a restored backup, or a time in which no conductor
ran. The clock may have been set during such an outage, so that counts only towards a lease, whose
end its user was told. No other gap counts towards the age of anything.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

TOLERANCE = 3.0
"""Seconds by which readings of one clock may disagree."""
SETTLING_TIME = 3600.0
"""Seconds. After a gap, any shorter age is counted afresh."""
LEASE_SETTLING_TIME = 30.0
"""The same for leases: time for agents to report, and for a clock to be set after a boot."""
MAX_GAPS = 32
LONG_AGO = datetime(1000, 1, 1)
"""The earliest time that every database can compare."""


@dataclass(frozen=True)
class Gap:
    """Seconds that the clock gained, and that no conductor saw pass."""

    at: float
    """The timeline's `elapsed` when it was noticed."""
    seconds: float
    outage: float = 0
    """Those of the seconds in which no conductor ran."""


@dataclass(frozen=True)
class Timeline:
    """The time that conductors have seen pass, and the gaps in it."""

    read_at: datetime
    """What the clock showed when it was last read."""
    elapsed: float = 0
    """The seconds that conductors have seen pass."""
    gaps: tuple[Gap, ...] = (Gap(0, 0),)
    """Oldest first. Nothing is known of the time before the first reading."""

    def jump(self, now: datetime, at_most: float) -> float:
        """Return the seconds by which the clock has jumped, if `at_most` have really passed."""
        step = (now - self.read_at).total_seconds()
        if step > at_most + TOLERANCE:
            return step - at_most
        return step if step < -TOLERANCE else 0

    def advanced(self, now: datetime, at_most: float, *, starting: bool = False) -> "Timeline":
        """Return the timeline after a new reading, with a gap if the clock has jumped forward.

        A gap that a conductor finds as it is `starting` is an outage.
        """
        jump = self.jump(now, at_most)
        elapsed = self.elapsed + (now - self.read_at).total_seconds() - jump
        gaps = (*self.gaps, Gap(elapsed, jump, jump * starting)) if jump > 0 else self.gaps
        return Timeline(now, elapsed, _merge_closest(gaps) if len(gaps) > MAX_GAPS else gaps)

    def cutoff(self, age: timedelta, *, of_lease: bool = False) -> datetime:
        """Return a time such that anything dated before it is certain to be `age` old.

        After a gap, nothing is that old until the settling time, or else `age`, has passed.
        """
        seconds, settling = age.total_seconds(), LEASE_SETTLING_TIME if of_lease else SETTLING_TIME
        # An API may have dated things during a gap, by a clock that no conductor saw.
        if self.elapsed - self.gaps[-1].at < min(seconds, settling):
            return LONG_AGO
        recent = (gap for gap in self.gaps if self.elapsed - gap.at < seconds)
        skipped = sum(gap.seconds - gap.outage * of_lease for gap in recent)
        return self.read_at - min(age + timedelta(seconds=skipped), self.read_at - LONG_AGO)


def _merge_closest(gaps: tuple[Gap, ...]) -> tuple[Gap, ...]:
    """Shorten the list by merging the gap whose neighbours are closest into the next one.

    If it were always the oldest, frequent restarts would keep its seconds from ever expiring.
    """
    index = min(range(1, len(gaps) - 1), key=lambda i: gaps[i + 1].at - gaps[i - 1].at)
    earlier, later = gaps[index : index + 2]
    merged = Gap(later.at, earlier.seconds + later.seconds, earlier.outage + later.outage)
    return (*gaps[:index], merged, *gaps[index + 2 :])
