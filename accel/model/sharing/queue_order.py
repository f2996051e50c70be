"""The order in which the queue is served.

Only what a project holds now counts. So on a single host, a project whose requests each take all of
it holds nothing between them, and all that it has queued goes before another's later request.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from accel.model.sharing.holdings import Holdings
from accel.model.sharing.quota import CARDS, Quota

Line = tuple[str | None, str]
"""A project and a shape. Such requests wait in line: only the oldest has to be tried."""
Shares = Mapping[str | None, float]
"""By project, its `quota_share`."""


class Waiting(NamedTuple):
    """A queued request, as far as its order goes."""

    id: int
    """It is lower for an older request."""
    uuid: str
    project: str | None
    shape: str
    """Requests of one shape fit in the same places."""
    size: float
    """How many cards it amounts to."""

    @property
    def line(self) -> Line:
        return self.project, self.shape


def quota_share(held: Holdings, quota: Quota | None, fleet_cards: int) -> float:
    """Return the largest part that a project holds of any of its limits.

    All the fleet's cards count as a limit too, which is the only one of a project without a quota.
    """
    fleet = Quota({CARDS: max(1, fleet_cards)})
    return max(held.fraction_of(each) for each in (quota, fleet) if each)


def order_key(shares: Shares, waiting: Waiting) -> tuple[float, int]:
    """Sort by this: the project that holds the least of its quota first, and then the oldest."""
    return shares.get(waiting.project, 0), waiting.id


def serving_key(
    shares: Shares, holders: Collection[Waiting], waiting: Waiting
) -> tuple[float, int]:
    """Like `order_key`, but a request for several cards that has a hold counts half the share.

    It then gets a host that becomes free at once, as when a request like it ends, before smaller
    ones break that up. A project that holds under half as much still comes first.
    """
    share, age = order_key(shares, waiting)
    is_favoured = waiting.size > 1 and usable_holds(shares, waiting, holders)
    return share / 2 if is_favoured else share, age


def usable_holds(shares: Shares, waiting: Waiting, holders: Iterable[Waiting]) -> list[Waiting]:
    """Return those of the holders whose held-back cards a request may take.

    These are itself, and those behind it that are no larger. So a hold protects a request from
    smaller ones, and does not change the order among equals.
    """
    key = order_key(shares, waiting)
    return [
        each for each in holders if order_key(shares, each) >= key and each.size <= waiting.size
    ]
