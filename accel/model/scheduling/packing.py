"""What fits together on one deployable, and in which places."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from accel.model.hardware import Image, Place
from accel.model.profiles import Request
from accel.model.scheduling import fit, ranking
from accel.model.scheduling.search_budget import StepBudget
from accel.model.scheduling.state import DeployableState

Cells = frozenset[str]
UnitSource = tuple[str, Image | None, str | None]
"""An offer's name, with the bitstream and the sole owner that its units would have."""
Shared = tuple[str, str | None, str | None]
"""The mode, bitstream and sole owner, which all units of a deployable must have in common."""
Size = tuple[tuple[int, ...], frozenset[tuple[int, ...]]]
"""What a unit draws on each counter, and lists of its interchangeable positions as bit masks."""

COUNT_BITS = 16
FEW = 8
"""Layouts go up to this many units of a size even if fewer are asked for. Cards then look more
alike than if each layout ended where the request does."""


class Layouts(NamedTuple):
    """All that fits on a deployable in one mode. Offers that take just the same are one size."""

    mode: str
    counts: set[int]
    """Each packs a number of units of each size, which fit together, into one integer."""
    increments: list[int]
    """What one more unit of each size adds to such an integer."""
    serving: Mapping[int, list[int]]
    """The sizes that serve each type of unit."""


class FreePlace(NamedTuple):
    """A free place."""

    place: Place
    cells: Cells
    cost: float


class PackingState(NamedTuple):
    """What the units that have been placed so far take."""

    shared: Shared | None
    cells: Cells
    left: tuple[int, ...]
    """Of each counter."""


class Packer:
    """Requests that the same offers serve are one type of unit. Types are numbered."""

    def __init__(self, site: DeployableState, requests: Iterable[Request]) -> None:
        self._site = site
        taken, counters = site.occupants(), site.deployable.counters
        self._counters = list(counters)
        left = (n - sum(t.place.draws.get(name, 0) for t in taken) for name, n in counters.items())
        # A counter that other software has overdrawn stops only the units that draw on it.
        self._start = PackingState(None, frozenset(), tuple(max(0, each) for each in left))

        sources = {request: self._sources(request) for request in requests}
        free = {each: self._free(each) for each in set().union(*sources.values())}
        roles = _roles(free)
        choices = {each: _choices(each, free, roles) for each in set(sources.values())}
        sizes = {
            each: min((len(choice[0].cells) for choice in found), default=0)
            for each, found in choices.items()
        }
        # The hardest to place go first.
        types = sorted(choices, key=lambda each: (-sizes[each], len(choices[each]), repr(each)))
        self._types = {request: types.index(each) for request, each in sources.items()}
        self._choices = [choices[each] for each in types]
        self._sizes = [sizes[each] for each in types]

    def types(self, requests: Sequence[Request]) -> tuple[int, ...]:
        return tuple(self._types[each] for each in requests)

    def layouts(self, limits: Mapping[int, int], budget: StepBudget) -> Iterator[Layouts]:
        """For each mode. `limits` has the number of units of each type that are asked for."""
        modes: dict[Shared, dict[Size, list[int]]] = defaultdict(lambda: defaultdict(list))
        bits: dict[str, int] = {}
        for kind in limits:
            offers: dict[tuple[Shared, str], list[list[FreePlace]]] = defaultdict(list)
            for choice in self._choices[kind]:
                offers[_shared(choice[0].place), choice[0].place.offer].append(choice)
            for (shared, _), choices in offers.items():
                draws = tuple(choices[0][0].place.draws.get(name, 0) for name in self._counters)
                masks = (tuple(_mask(o.cells, bits) for o in choice) for choice in choices)
                modes[shared][draws, frozenset(masks)].append(kind)
        for (mode, _, _), sizes in modes.items():
            serving: dict[int, list[int]] = defaultdict(list)
            for number, kinds in enumerate(sizes.values()):
                for kind in kinds:
                    serving[kind].append(number)
            most = {size: max(FEW, sum(limits[k] for k in set(sizes[size]))) for size in sizes}
            increments = [1 << COUNT_BITS * n for n in range(len(sizes))]
            yield Layouts(mode, self._counts(most, increments, budget), increments, dict(serving))

    def pack(self, types: Sequence[int]) -> list[Place]:
        """A place for a unit of each type, in their order. They must be known to fit."""
        order = sorted(range(len(types)), key=types.__getitem__)
        found = self._search(sorted(types))
        return [place for _, place in sorted(zip(order, found, strict=True))]

    def _counts(
        self, most: Mapping[Size, int], increments: Sequence[int], budget: StepBudget
    ) -> set[int]:
        """Add units in every way, one size after the other, under the rules of `fit.obstacle`."""
        states = {(0, 0)}
        lefts: dict[int, tuple[int, ...] | None] = {0: self._start.left}
        for ((draws, choices), limit), increment in zip(most.items(), increments, strict=True):
            frontier = set(states)
            for _ in range(limit):
                budget.spend(len(frontier) * (4 + 4 * len(choices)))
                fuller = set()
                for counts, used in frontier:
                    more = counts + increment
                    if more not in lefts:
                        lefts[more] = _drawn(lefts[counts] or (), draws)
                    for masks in () if lefts[more] is None else choices:
                        for mask in masks:
                            if not mask & used:
                                fuller.add((more, used | mask))
                                break
                if not (frontier := fuller):
                    break
                states |= fuller
        return {counts for counts, _ in states}

    def _search(self, types: Sequence[int]) -> list[Place]:
        """Depth first, with each unit's best place first. No state is explored twice."""
        options = (o for each in set(types) for choice in self._choices[each] for o in choice)
        usable = len(set().union(*(option.cells for option in options)))
        sizes = [self._sizes[each] for each in types]

        def moves(placed: int, usage: PackingState) -> Iterator[tuple[Place, PackingState]]:
            if len(usage.cells) + sum(sizes[placed:]) > usable:
                return
            for choice in self._choices[types[placed]]:
                option = next((o for o in choice if o.cells.isdisjoint(usage.cells)), None)
                if option and (after := self._taking(usage, option)):
                    yield option.place, after

        path: list[Place] = []
        untried = [moves(0, self._start)]
        seen: set[tuple[int, PackingState]] = set()
        while len(path) < len(types):
            if (found := next(untried[-1], None)) is None:
                path.pop()
                untried.pop()
            elif (len(path), found[1]) not in seen:
                seen.add((len(path), found[1]))
                path.append(found[0])
                untried.append(moves(len(path), found[1]))
        return path

    def _taking(self, usage: PackingState, option: FreePlace) -> PackingState | None:
        """The rules of `fit.obstacle`, among the new units."""
        shared = _shared(option.place)
        if usage.shared not in (None, shared):
            return None
        left = _drawn(usage.left, [option.place.draws.get(name, 0) for name in self._counters])
        return None if left is None else PackingState(shared, usage.cells | option.cells, left)

    def _sources(self, request: Request) -> tuple[UnitSource, ...]:
        matches = fit.matching_offers(self._site.deployable, request)
        if self._site.closed or isinstance(matches, fit.Refusal):
            return ()
        return tuple((o.name, image, o.at(owner=request.owner).owner) for o, image in matches)

    def _free(self, source: UnitSource) -> list[FreePlace]:
        site, (name, image, owner) = self._site, source
        offer = site.deployable.offer(name)
        assert offer is not None
        if fit.find_conflict(
            site.deployable, fit.without_cleaning(site.held), offer.at(None, image, owner)
        ):
            return []
        used = fit.occupied_cells(each.place for each in site.occupants())
        places = [
            p
            for p in fit.all_places(offer, image, owner)
            if used.isdisjoint(fit.occupied_cells([p]))
        ]
        places = ranking.sort_by_blocking(site, places)
        # Places of one offer differ in cost only if some of them are being cleaned.
        unlike = places if len(fit.without_cleaning(site.held)) < len(site.held) else places[:1]
        ranked = ranking.rank({"": site}, (("", (place,)) for place in unlike), None)
        costs = [(choice.places[0], choice.cost) for choice in ranked]
        costs += [(place, ranked[0].cost) for place in places[len(unlike) :]]
        return [
            FreePlace(place, frozenset(fit.occupied_cells([place])), cost) for place, cost in costs
        ]


def _shared(place: Place) -> Shared:
    return place.mode, place.image.digest if place.image else None, place.owner


def _mask(cells: Cells, bits: dict[str, int]) -> int:
    return sum(bits.setdefault(cell, 1 << len(bits)) for cell in sorted(cells))


def _drawn(left: Sequence[int], draws: Sequence[int]) -> tuple[int, ...] | None:
    """What is left of the counters after the draws, or None if that is too little."""
    after = tuple(map(operator.sub, left, draws))
    return after if min(after, default=0) >= 0 else None


def _roles(free: dict[UnitSource, list[FreePlace]]) -> dict[Cells, object]:
    """For each position, the offers that have it and the positions that it overlaps.

    Positions with the same role, such as the VFs of a card, are interchangeable.
    """
    offers: dict[Cells, set[UnitSource]] = defaultdict(set)
    users: dict[str, set[Cells]] = defaultdict(set)
    for source, options in free.items():
        for option in options:
            offers[option.cells].add(source)
            for cell in option.cells:
                users[cell].add(option.cells)
    return {
        cells: (frozenset(sources), frozenset(o for c in cells for o in users[c]) - {cells})
        for cells, sources in offers.items()
    }


def _choices(
    sources: Sequence[UnitSource],
    free: dict[UnitSource, list[FreePlace]],
    roles: dict[Cells, object],
) -> list[list[FreePlace]]:
    """Lists of interchangeable places, best first. Only one of each list need be tried."""
    alike: dict[object, list[FreePlace]] = defaultdict(list)
    for source in sources:
        for option in free[source]:
            alike[source, roles[option.cells]].append(option)
    return sorted(alike.values(), key=lambda options: options[0].cost)
