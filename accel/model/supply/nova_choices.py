"""Resolves `GPU`, `accel:model` and `accel:min_memory` into the queries that Placement can take.

A group of Nova's has one class and no alternatives. So a profile becomes a list of *choices*,
the most preferred first, and Nova is given one of them. Providers show that they suit a choice
with traits, its *marks*, which `nova_marks` works out.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from accel.model.hardware import Offer
from accel.model.profiles import ANY_GPU, Group
from accel.model.scheduling import matching
from accel.model.supply.nova_requests import NovaRequest, OfferSets
from accel.model.supply.placement_inventory import CLASS_PREFIX
from accel.model.topology import Partitioning

MARK_PREFIX = f"{CLASS_PREFIX}FOR_"
NO_MATCH = f"{MARK_PREFIX}NOTHING"
"""No provider has this trait. A group that nothing can serve requires it."""
MAX_CHOICES = 32
TURNS = 8
"""Fetches of a profile take turns, and a host marks a set for each turn. So servers that are
scheduled together get different cards."""


@dataclass(frozen=True)
class Choice:
    """One way to serve a profile: for each of its groups, one class, model and size."""

    name: str
    """A hash of the rest. It is stored, so that services of different releases agree on it."""
    requests: tuple[NovaRequest, ...]
    turns: int
    """1 if no host has to mark sets."""

    @classmethod
    def build(cls, requests: tuple[NovaRequest, ...], turns: int) -> "Choice":
        permitted = (each.request.permitted for each in requests if each.request.permitted)
        digest = hashlib.sha256(repr((requests, turns, *permitted)).encode()).hexdigest()
        return cls(digest[:12].upper(), requests, turns)

    def marks(self, turn: int) -> list[str]:
        """Return the trait that stands for each group in a turn."""
        prefix = f"{MARK_PREFIX}{self.name}_{turn % self.turns}"
        return [f"{prefix}_{group}" for group in range(len(self.requests))]

    def all_marks(self) -> set[str]:
        return {mark for turn in range(self.turns) for mark in self.marks(turn)}


def is_mark(trait: str) -> bool:
    return trait.startswith(MARK_PREFIX)


def set_of(mark: str) -> str:
    """Return what the marks of one choice and turn have in common."""
    return mark.rpartition("_")[0]


def needs_set(requests: Sequence[NovaRequest], offers: Iterable[Offer]) -> bool:
    """Return whether accel must pick each group's provider among these offers, and not Nova.

    Placement tries every provider for every group. For two groups that is few enough, unless it
    matters which they get. Even one card that is taken at random can break up a partition.
    """
    return (
        len(requests) > 2
        or any(each.request.affinity for each in requests)
        or any(
            offer.partitioning is Partitioning.REQUIRED
            or (len(requests) == 2 and matching.is_whole_card(offer))
            for offer in offers
        )
    )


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
    if needs_set(requests, offers):
        # Few hosts have more than four sets of three or more.
        turns = TURNS if len(requests) <= 2 else TURNS // 2
    elif any(map(has_keys, groups)) or any(each.request.permitted for each in requests):
        turns = 1
    else:
        return None
    distinct = list(dict.fromkeys(requests))
    # The earlier groups keep their first choice longest.
    resolved = itertools.product(*(_resolve(each, sets) for each in distinct))
    return [
        Choice.build(tuple(each[distinct.index(request)] for request in requests), turns)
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
