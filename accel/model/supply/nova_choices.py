"""Resolves `GPU`, `accel:model` and `accel:min_memory` into the queries that Placement can take.

A group of Nova's has one class and no alternatives. So a profile becomes a list of *choices*,
the most preferred first, and Nova is given one of them. Providers show that they suit a choice
with traits, its *marks*, which `nova_marks` works out.
"""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from accel.model.profiles import ANY_GPU, Group
from accel.model.scheduling import matching
from accel.model.supply.nova_requests import NovaRequest, OfferSets
from accel.model.supply.placement_inventory import CLASS_PREFIX
from accel.model.topology import Partitioning

MARK_PREFIX = f"{CLASS_PREFIX}FOR_"
NO_MATCH = f"{MARK_PREFIX}NOTHING"
"""No provider has this trait. A group that nothing can serve requires it."""
MAX_CHOICES = 32
LANES = 4
"""A host shows this many sets for a choice, so that requests that come together do not collide."""


@dataclass(frozen=True)
class Choice:
    """One way to serve a profile: for each of its groups, one class, model and size."""

    requests: tuple[NovaRequest, ...]
    as_set: bool = False
    """Each host marks one provider for each group, instead of every provider that suits it."""

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12].upper()

    @property
    def lanes(self) -> int:
        return LANES if self.as_set else 1

    def marks(self, lane: int) -> list[str]:
        """Return the trait that stands for each group in a lane."""
        return [f"{MARK_PREFIX}{self.name}_{lane}_{n}" for n in range(len(self.requests))]


def is_mark(trait: str) -> bool:
    return trait.startswith(MARK_PREFIX)


def lane_of(mark: str) -> str:
    """Return what the marks of one choice and lane have in common."""
    return mark.rpartition("_")[0]


def has_alternatives(group: Group) -> bool:
    """Return whether a group may resolve to something else when its first choice has no room."""
    return ANY_GPU in group.amounts or len(group.models) > 1


def has_keys(group: Group) -> bool:
    """Return whether a group asks for something that Nova's own query cannot say."""
    return bool(ANY_GPU in group.amounts or group.models or group.min_memory_mb or group.affinity)


def list_choices(
    groups: Sequence[Group], requests: Sequence[NovaRequest], sets: OfferSets
) -> list[Choice] | None:
    """Return a profile's choices, best first, or None if Placement needs no marks to serve it.

    Equal groups, such as the copies of one, resolve alike. The list is empty if nothing matches.
    """
    offers = [o for each in set(requests) for s in sets.values() for o in each.offers_in(s)]
    # Placement tries every provider for every group. For two groups that is few enough, and
    # leaves the choice to Nova, unless it matters which they get. Even one card that is taken at
    # random can break up a partition.
    as_set = (
        len(groups) > 2
        or (len(groups) == 2 and any(map(matching.is_whole_card, offers)))
        or any(group.affinity for group in groups)
        or any(offer.partitioning is not Partitioning.NONE for offer in offers)
    )
    if not (as_set or any(map(has_keys, groups))):
        return None
    distinct = list(dict.fromkeys(requests))
    # The earlier groups keep their first choice longest.
    resolved = itertools.product(*(_resolve(each, sets) for each in distinct))
    return [
        Choice(tuple(each[distinct.index(request)] for request in requests), as_set)
        for each in itertools.islice(resolved, MAX_CHOICES)
    ]


def _resolve(asked: NovaRequest, sets: OfferSets) -> list[NovaRequest]:
    """Return a request for each model, size and class that the fleet has for this one, in order."""
    request = asked.request
    ranks = {
        (matching.rank(request, offer), offer.resource_class)
        for offer_set in sets.values()
        for offer in offer_set.offers_serving(request)
    }
    return [
        replace(
            asked,
            request=replace(request, resource_class=resource_class),
            model=rank.model,
            size_mb=rank.size_mb or None,
        )
        for rank, resource_class in sorted(ranks)
        if resource_class != ANY_GPU  # Placement has no such class.
    ]
