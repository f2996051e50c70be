"""Chooses the cards to hold back for a queued request, so that smaller ones do not starve it.

The oldest requests get holds, whatever their projects' shares. One that would not fit on any idle
host gets none, nor does one that is over its quota together with its project's older holds. A hold
keeps its end when it moves, and so do cards that pass on from a request that was not served.
"""

import bisect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from accel.model.hardware import Holding, Tenure
from accel.model.scheduling.group_planner import NoFit
from accel.model.scheduling.ranking import GroupPlan
from accel.model.scheduling.state import DeployableState
from accel.model.sharing.queue_order import Shares, Waiting, order_key

MAX_HOLDS = 32
"""The requests of one project that may have cards held back at once."""
ALL_PROJECTS = 2
"""All projects together may have this many times what one may."""
LEAST_WAIT = 300
"""A unit is expected to stay for so many seconds, and for as long again as it has been bound."""
LONGEST_COUNTED_AGE = 4 * 3600
REVIEW_INTERVAL = 10
"""Seconds after which a hold is moved to a host that has become better."""


@dataclass(frozen=True)
class QueueOptions:
    """The options of `[queue]`, whose times are in seconds."""

    max_per_project: int
    timeout: int
    hold_time: int
    max_held_percent: int


class Hold(NamedTuple):
    """The cards of one host that are held back for a request."""

    holder: Waiting
    host: int
    cards: frozenset[int]
    until: datetime


class HostLoad(NamedTuple):
    """What a host has on those of its cards that could serve a request."""

    host: int
    cards: int
    busy_cards: int
    instances: int
    units: int
    total_age: float
    """The sum of the seconds for which its units have been bound, each up to a limit."""
    ran_out_cards: int
    """Those whose hold has run out within the last `hold_time`."""


def large_enough(loads: Iterable[HostLoad], size: float) -> list[HostLoad]:
    """Return the hosts that have the cards for a request of this size."""
    return [each for each in loads if each.cards >= size]


def may_hold(
    options: QueueOptions, waiting: Waiting, loads: Sequence[HostLoad], holds: Collection[Hold]
) -> bool:
    """Return whether one more hold is allowed on these hosts, which could serve the request.

    The limit is a part of these hosts' cards, and not of the fleet's, so that a rare model is not
    held back whole. The last hold may pass it, or a small fleet could have none. Of a project's
    requests for a card or less, one has a hold at a time: the rest would only crowd out large ones.
    """
    own = [each for each in holds if each.holder.project == waiting.project]
    if waiting.size <= 1 and any(each.holder.size <= 1 for each in own):
        return False
    hosts = {each.host for each in loads}
    limit = sum(each.cards for each in loads) * options.max_held_percent / 100
    return bool(options.hold_time) and all(
        len(counted) < times * MAX_HOLDS
        and sum(len(each.cards) for each in counted if each.host in hosts) < times * limit
        for counted, times in ((own, 1), (holds, ALL_PROJECTS))
    )


def stronger_holds(shares: Shares, waiting: Waiting, holds: Iterable[Hold]) -> list[Hold]:
    """Return the holds whose cards a request's own may not take: those of older or larger ones.

    A smaller one must also be ahead in the order. Otherwise, on a single host, a large request
    would get no hold until a project that holds more had had all its older requests served.
    """

    def is_stronger(other: Waiting) -> bool:
        if other.size < waiting.size and order_key(shares, other) > order_key(shares, waiting):
            return False
        return other.id < waiting.id or other.size > waiting.size

    return [each for each in holds if is_stronger(each.holder)]


def rank_hosts(
    waiting: Waiting, loads: Iterable[HostLoad], others: Iterable[Hold], current: Hold | None
) -> list[int]:
    """Return the hosts on which to hold cards back, best first.

    Most units are released soon, and one that has stayed long tends to stay longer. So the best
    host has few and young units in the way. A large instance's units count for more: they leave
    together, and the request then gets them without a hold (see `queue_order.serving_key`). Of
    equal hosts, the `current` hold's comes first.

    A host on which a hold of this size or more has run out is passed over, so that others get to
    use its cards. So is one with too few cards beside those of the `others`.
    """
    needed, taken = math.ceil(waiting.size), dict[int, int]()
    for hold in others:
        cards = min(len(hold.cards), math.ceil(hold.holder.size))
        taken[hold.host] = taken.get(hold.host, 0) + cards
    own, ranked = current and current.host, []
    for host, cards, busy, instances, units, age, ran_out_cards in loads:
        available = cards - taken.get(host, 0)
        if ran_out_cards < needed <= available:
            to_empty = min(needed, busy + needed - available)
            cost = (units * LEAST_WAIT + age) * units / max(1, instances)
            wait = cost * to_empty / busy if to_empty > 0 else 0
            ranked.append((wait, host != own, cards, host))
    return [each[-1] for each in sorted(ranked)]


def choose_cards(
    states: Mapping[str, DeployableState],
    plan: Callable[[Mapping[str, DeployableState]], Sequence[GroupPlan] | NoFit],
    kept: Collection[str] = (),
) -> set[str] | None:
    """Return the names of the deployables that a request would get once the fewest are emptied.

    Return None if no release could make room for it on this host. Units that are foreign,
    withheld or quarantined never leave, nor do the instance's own, whose VANs are in `kept`.
    """

    def leaves(unit: Holding) -> bool:
        return unit.tenure is Tenure.OWNED and unit.name not in kept

    def plan_with_emptied(count: int) -> Sequence[GroupPlan] | NoFit:
        emptied = {
            name: replace(states[name], held=tuple(u for u in states[name].held if not leaves(u)))
            for name in in_use[:count]
        }
        return plan({**states, **emptied})

    units = {name: sum(map(leaves, s.held)) for name, s in states.items() if not s.closed}
    in_use = sorted(filter(units.get, units), key=lambda n: (units[n], not states[n].held_back))
    least = bisect.bisect(
        range(len(in_use)), False, key=lambda n: not isinstance(plan_with_emptied(n), NoFit)
    )
    plans = plan_with_emptied(least)
    return None if isinstance(plans, NoFit) else {each.deployable for each in plans}
