"""What a project holds, counted by the keys of a quota."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from accel.model.sharing.quota import CARDS, Quota, Units, plain_number

SHOWN_DIGITS = 4


@dataclass(frozen=True)
class Move:
    """The units of a binding that is being replaced, and those of its replacement."""

    source: Sequence[Units] = ()
    destination: Sequence[Units] = ()

    def overlap(self, key: str) -> float:
        """Return the smaller half, which does not count."""
        return min(total(self.source, key), total(self.destination, key))


@dataclass(frozen=True)
class Holdings:
    """The units that count against one project."""

    units: Sequence[Units] = ()
    """All of them, with both halves of each move."""
    moves: Mapping[str, Move] = field(default_factory=dict)
    """By the UUID of the binding that is being replaced."""
    releasing: Sequence[Units] = ()
    """Just released, and not among `units`. They count again if they turn out to be open."""

    def amount(self, key: str) -> float:
        """Return how much counts against a limit with this key. A move is its larger half."""
        return total(self.units, key) - sum(move.overlap(key) for move in self.moves.values())

    def summary(self, quota: Quota | None) -> dict[str, int | float]:
        """Return the rounded amounts of `cards`, of each class held, and of each of the limits."""
        keys = {*(each.resource_class for each in self.units), *(quota.limits if quota else ())}
        return {key: plain_number(self.amount(key), SHOWN_DIGITS) for key in [CARDS, *sorted(keys)]}

    def fraction_of(self, quota: Quota) -> float:
        """Return the largest part that they take of any limit. It is above 1 if they exceed one."""
        amounts = ((self.amount(key), limit) for key, limit in quota.limits.items())
        parts = (held / limit if limit else math.inf for held, limit in amounts if held)
        # Rounded, so that sums of shares that should be equal are.
        return round(max(parts, default=0), 9)


def total(units: Iterable[Units], key: str) -> float:
    """Return how much the units count against a limit with this key."""
    return sum(each.amount(key) for each in units)
