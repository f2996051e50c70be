"""Which of the places that fit is best. Bindings, candidates and Nova's weigher all go by `rank`.

A cost is a sum. Each of the terms below outweighs all those after it together.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from accel.model.hardware import Holding, Offer, Place, Position
from accel.model.scheduling import fit
from accel.model.scheduling.assignments import KUBERNETES
from accel.model.scheduling.state import DeployableState

COST_PROGRAMMING = 64
COST_OTHER_NODE = 32
COST_DISPLACING = 16
COST_UNKNOWN_NODE = 8
COST_CLEANING = 4
COST_IDLE = 2
"""When packing. When spreading, it is the card in use that costs this."""
COST_MINOR_DISRUPTION = 1
COST_TIE_BREAK = 0.1
"""Less than this only settles a tie."""
MAX_COUNTED_FREE = 8
"""Cards with this many free units, or more, count as equally empty."""


class Disruption(IntEnum):
    """What it disturbs to serve an offer from a deployable."""

    NONE = 0
    MINOR = 1
    """A blank region is programmed, or an idle card's units are taken from Nova."""
    DISPLACING = 2
    """A bitstream is overwritten, or a scheduler loses what it was offered."""


@dataclass(frozen=True)
class Preference:
    spread: bool = False
    numa_nodes: frozenset[int] = frozenset()
    """The NUMA nodes that the instance is on."""


@dataclass(frozen=True)
class GroupPlan:
    deployable: str
    places: tuple[Place, ...]
    cost: float


def rank(
    sites: Mapping[str, DeployableState],
    options: Iterable[tuple[str, tuple[Place, ...]]],
    preference: Preference | None,
) -> list[GroupPlan]:
    """Each option is a deployable, and the places there of one group's units. The best is first.

    With no preference the deployable is a given, and how full it is does not count.
    """
    ranked = []
    loads: dict[str, float] = {}
    for name, places in options:
        site, shape, first = sites[name], sites[name].deployable, places[0]
        offer = shape.offer(first.offer)
        assert offer is not None
        change = disruption_of(site, offer, first.image.digest if first.image else None)
        cost: float = disruption_cost(change, loads_image=first.image is not None)
        cost += COST_CLEANING * (fit.find_conflict(shape, site.held, first) is not None)
        if preference:
            # Once for each deployable, so that its driver's order of offers stands.
            if name not in loads:
                loads[name] = _load(site, offer, first, preference.spread)
            cost += loads[name] + _distance(site.numa_node, preference.numa_nodes)
        ranked.append(GroupPlan(name, places, cost))
    return sorted(ranked, key=lambda choice: choice.cost)


def score(cost: float, best: float) -> float:
    """1 for the best, about a half for one programming more, and never 0."""
    return COST_PROGRAMMING / (COST_PROGRAMMING + cost - best)


def disruption_of(site: DeployableState, offer: Offer, digest: str | None) -> Disruption:
    """`digest` is that of the bitstream to be loaded, if there is one."""
    listing, runs = site.assignment, site.effective_digest()
    if offer.interface and runs is not None:
        return Disruption.NONE if runs == digest else Disruption.DISPLACING
    # Kubernetes may have granted a unit already, and accel cannot ask it.
    if listing.scheduler == KUBERNETES:
        return Disruption.DISPLACING
    if offer.interface:
        return Disruption.MINOR
    if listing.scheduler is None or site.occupants():
        return Disruption.NONE
    return Disruption.MINOR if is_on_offer(site, offer) else Disruption.DISPLACING


def is_on_offer(site: DeployableState, offer: Offer) -> bool:
    """Whether the deployable's scheduler is shown the offer's mode."""
    shown = site.deployable.offer(site.assignment.offer or "")
    return shown is not None and shown.mode == offer.mode and not site.assignment.retyping


def disruption_cost(change: Disruption, *, loads_image: bool) -> int:
    return (0, COST_MINOR_DISRUPTION, COST_DISPLACING)[change] + COST_PROGRAMMING * bool(
        loads_image and change
    )


def fullness_cost(free: int | None, spread: bool) -> float:
    """`free` is None for an idle deployable, which can still become anything."""
    if free is None:
        return 0 if spread else COST_IDLE
    emptiness = min(free, MAX_COUNTED_FREE) / (MAX_COUNTED_FREE + 1)
    return COST_IDLE + 1 - emptiness if spread else emptiness


def least_blocking_place(site: DeployableState, held: Sequence[Holding], place: Place) -> Place:
    """The place moved to the position, of those as good, that leaves the most room."""
    shape = site.deployable
    offer = shape.offer(place.offer)
    if offer is None or not _competes(site, place):
        return place
    # A place that has to wait for a cleaning was given only because no other is free.
    waits = fit.find_conflict(shape, held, place) is not None
    taken = [*(fit.without_cleaning(held) if waits else held), *shape.foreign]
    losses = _losses(site, place, taken)
    best = min(losses, key=lambda position: (losses[position], position != place.position))
    return replace(place, position=best)


def sort_by_blocking(site: DeployableState, places: Sequence[Place]) -> list[Place]:
    """Sort the free places of one offer: first the one that leaves the most room."""
    if not places or not _competes(site, places[0]):
        return list(places)
    losses = _losses(site, places[0], site.occupants())
    return sorted(places, key=lambda place: losses[place.position] if place.position else (0, 0))


def _competes(site: DeployableState, place: Place) -> bool:
    """Whether it matters to another offer which position the place has."""
    offers = site.deployable.offers
    rivals = (o for o in offers if o.name != place.offer and o.mode == place.mode and o.positions)
    return bool(place.position and place.position.cells and not place.image and any(rivals))


def _losses(
    site: DeployableState, place: Place, taken: Sequence[Holding]
) -> dict[Position, tuple[int, int]]:
    """For each free position of its offer, the free positions that taking it would block.

    Those of its own offer count first, because Placement has been promised their number.
    """
    used = {cell for each in taken if each.place.position for cell in _cells(each.place.position)}
    free = [
        (offer.name == place.offer, position)
        for offer in site.deployable.offers
        if offer.mode == place.mode
        for position in offer.positions
        if used.isdisjoint(_cells(position))
    ]
    needing: dict[str, list[int]] = defaultdict(list)
    for number, (_, position) in enumerate(free):
        for cell in _cells(position):
            needing[cell].append(number)

    def loss(position: Position) -> tuple[int, int]:
        blocked = [free[n] for n in {n for cell in _cells(position) for n in needing[cell]}]
        return sum(own for own, _ in blocked), sum(len(_cells(each)) for _, each in blocked)

    return {position: loss(position) for own, position in free if own}


def _cells(position: Position) -> Sequence[str]:
    return position.cells or [position.name]


def _load(site: DeployableState, offer: Offer, place: Place, spread: bool) -> float:
    taken = site.occupants()
    if not taken:
        return fullness_cost(None, spread)
    cost = fullness_cost(fit.free_units(site.deployable, site.held, offer), spread)
    if place.position and not spread and _competes(site, place):
        _, cells = _losses(site, place, taken)[place.position]
        cost += COST_TIE_BREAK * cells / (cells + MAX_COUNTED_FREE)
    return cost


def _distance(node: int | None, near: frozenset[int]) -> int:
    if not near or node in near:
        return 0
    return COST_UNKNOWN_NODE if node is None else COST_OTHER_NODE
