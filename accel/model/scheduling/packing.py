"""Works out which combinations of units fit together on one deployable, and in which places."""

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
SharedTerms = tuple[str, str | None, str | None]
"""The mode, bitstream and sole owner, which all units of a deployable must have in common."""
Size = tuple[tuple[int, ...], frozenset[tuple[int, ...]]]
"""What a unit draws on each counter, and lists of its interchangeable positions as bit masks."""

COUNT_BITS = 16
"""The bits for each size, in an integer of `Layouts.counts`."""
MIN_LAYOUT_UNITS = 8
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
    """A free place, with the cells that it covers and its cost in the ranking."""

    place: Place
    cells: Cells
    cost: float


class PackingState(NamedTuple):
    """What the units that have been placed so far take."""

    shared: SharedTerms | None
    cells: Cells
    left: tuple[int, ...]
    """What is left of each counter."""


class Packer:
    """Packs units onto one deployable. Requests that the same offers serve share a type number."""

    def __init__(self, state: DeployableState, requests: Iterable[Request]) -> None:
        self._state = state
        taken, counters = state.occupants(), state.deployable.counters
        self._counters = list(counters)
        left = (n - sum(t.place.draws.get(name, 0) for t in taken) for name, n in counters.items())
        # A counter that other software has overdrawn stops only the units that draw on it.
        self._start = PackingState(None, frozenset(), tuple(max(0, each) for each in left))

        sources = {request: self._find_sources(request) for request in requests}
        free = {each: self._free_places(each) for each in set().union(*sources.values())}
        roles = _position_roles(free)
        choices = {
            each: _group_interchangeable(each, free, roles) for each in set(sources.values())
        }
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
        """Return the type number of each request."""
        return tuple(self._types[each] for each in requests)

    def layouts(self, limits: Mapping[int, int], budget: StepBudget) -> Iterator[Layouts]:
        """Yield, for each mode, all the combinations of units that fit.

        `limits` has the number of units of each type that are asked for.
        """
        modes: dict[SharedTerms, dict[Size, list[int]]] = defaultdict(lambda: defaultdict(list))
        bits: dict[str, int] = {}
        for kind in limits:
            offers: dict[tuple[SharedTerms, str], list[list[FreePlace]]] = defaultdict(list)
            for choice in self._choices[kind]:
                offers[_shared_terms(choice[0].place), choice[0].place.offer].append(choice)
            for (shared, _), choices in offers.items():
                draws = tuple(choices[0][0].place.draws.get(name, 0) for name in self._counters)
                masks = (tuple(_cell_mask(o.cells, bits) for o in choice) for choice in choices)
                modes[shared][draws, frozenset(masks)].append(kind)
        for (mode, _, _), sizes in modes.items():
            serving: dict[int, list[int]] = defaultdict(list)
            for number, kinds in enumerate(sizes.values()):
                for kind in kinds:
                    serving[kind].append(number)
            most = {
                size: max(MIN_LAYOUT_UNITS, sum(limits[k] for k in set(sizes[size])))
                for size in sizes
            }
            increments = [1 << COUNT_BITS * n for n in range(len(sizes))]
            counts = self._fitting_counts(most, increments, budget)
            yield Layouts(mode, counts, increments, dict(serving))

    def pack(self, types: Sequence[int]) -> list[Place]:
        """Return a place for one unit of each type, in their order. They must be known to fit."""
        order = sorted(range(len(types)), key=types.__getitem__)
        found = self._search(sorted(types))
        return [place for _, place in sorted(zip(order, found, strict=True))]

    def _fitting_counts(
        self, most: Mapping[Size, int], increments: Sequence[int], budget: StepBudget
    ) -> set[int]:
        """Return `Layouts.counts`, by adding units in every way, one size after the other.

        The rules are those of `fit.find_conflict`.
        """
        states = {(0, 0)}
        counters_left: dict[int, tuple[int, ...] | None] = {0: self._start.left}
        for ((draws, choices), limit), increment in zip(most.items(), increments, strict=True):
            frontier = set(states)
            for _ in range(limit):
                budget.spend(len(frontier) * (4 + 4 * len(choices)))
                fuller = set()
                for counts, used in frontier:
                    more = counts + increment
                    if more not in counters_left:
                        counters_left[more] = _subtract_draws(counters_left[counts] or (), draws)
                    for masks in () if counters_left[more] is None else choices:
                        for mask in masks:
                            if not mask & used:
                                fuller.add((more, used | mask))
                                break
                if not fuller:
                    break
                frontier = fuller
                states |= fuller
        return {counts for counts, _ in states}

    def _search(self, types: Sequence[int]) -> list[Place]:
        """Return a place for each unit, by a depth-first search that tries the best first."""
        options = (o for each in set(types) for choice in self._choices[each] for o in choice)
        usable = len(set().union(*(option.cells for option in options)))
        sizes = [self._sizes[each] for each in types]

        def moves(placed: int, usage: PackingState) -> Iterator[tuple[Place, PackingState]]:
            """Yield each place that the next unit could take, with the state that follows."""
            if len(usage.cells) + sum(sizes[placed:]) > usable:
                return
            for choice in self._choices[types[placed]]:
                option = next((o for o in choice if o.cells.isdisjoint(usage.cells)), None)
                if option and (after := self._take_place(usage, option)):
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

    def _take_place(self, usage: PackingState, option: FreePlace) -> PackingState | None:
        """Return the state after a unit takes a place, or None if it conflicts with another."""
        shared = _shared_terms(option.place)
        if usage.shared not in (None, shared):
            return None
        draws = [option.place.draws.get(name, 0) for name in self._counters]
        left = _subtract_draws(usage.left, draws)
        return None if left is None else PackingState(shared, usage.cells | option.cells, left)

    def _find_sources(self, request: Request) -> tuple[UnitSource, ...]:
        """Return the offers that could serve a request, each with its bitstream and sole owner."""
        matches = fit.matching_offers(self._state.deployable, request)
        if self._state.closed or isinstance(matches, fit.Refusal):
            return ()
        return tuple((o.name, image, o.at(owner=request.owner).owner) for o, image in matches)

    def _free_places(self, source: UnitSource) -> list[FreePlace]:
        """Return the free places of one source, best first."""
        state, (name, image, owner) = self._state, source
        offer = state.deployable.offer(name)
        assert offer is not None
        lasting = fit.without_cleaning(state.held)
        if fit.find_conflict(state.deployable, lasting, offer.at(None, image, owner)):
            return []
        used = fit.occupied_cells(each.place for each in state.occupants())
        places = fit.all_places(offer, image, owner)
        places = [place for place in places if used.isdisjoint(fit.occupied_cells([place]))]
        places = ranking.sort_by_blocking(state, places)
        # Places of one offer differ in cost only if some of them are being cleaned.
        to_rank = places if len(lasting) < len(state.held) else places[:1]
        ranked = ranking.rank({"": state}, (("", (place,)) for place in to_rank), None)
        costs = [(choice.places[0], choice.cost) for choice in ranked]
        costs += [(place, ranked[0].cost) for place in places[len(to_rank) :]]
        return [FreePlace(p, frozenset(fit.occupied_cells([p])), cost) for p, cost in costs]


def _shared_terms(place: Place) -> SharedTerms:
    """Return the mode, bitstream and sole owner that a place imposes on its deployable."""
    return place.mode, place.image.digest if place.image else None, place.owner


def _cell_mask(cells: Cells, bits: dict[str, int]) -> int:
    """Return the cells as a bit mask. A cell that is not in `bits` is given the next bit."""
    return sum(bits.setdefault(cell, 1 << len(bits)) for cell in sorted(cells))


def _subtract_draws(left: Sequence[int], draws: Sequence[int]) -> tuple[int, ...] | None:
    """Return what is left of the counters after the draws, or None if one is overdrawn."""
    after = tuple(map(operator.sub, left, draws))
    return after if min(after, default=0) >= 0 else None


def _position_roles(free: dict[UnitSource, list[FreePlace]]) -> dict[Cells, object]:
    """Return, for each position, the offers that have it and the positions that it overlaps.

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


def _group_interchangeable(
    sources: Sequence[UnitSource],
    free: dict[UnitSource, list[FreePlace]],
    roles: dict[Cells, object],
) -> list[list[FreePlace]]:
    """Return the free places in lists of interchangeable ones, best first.

    The search needs to try only one place of each list.
    """
    alike: dict[object, list[FreePlace]] = defaultdict(list)
    for source in sources:
        for option in free[source]:
            alike[source, roles[option.cells]].append(option)
    return sorted(alike.values(), key=lambda options: options[0].cost)
