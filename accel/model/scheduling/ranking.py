"""Decides which of the places that fit is best, for bindings, `accel explain` and Nova's weigher.

A cost is a sum. Each of the terms below outweighs all those after it together.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from accel.model.devices import fpga_wiping
from accel.model.hardware import Holding, Offer, Place, Position
from accel.model.profiles import ANY_GPU, GPU_CLASSES, Request
from accel.model.scheduling import fit, matching
from accel.model.scheduling.assignments import KUBERNETES
from accel.model.scheduling.state import DeployableState

COST_LATER_MODEL = 2**20
"""For each model that the request prefers to this one."""
COST_SIZE_STEP = 128
"""For each SIZE_STEP_MB of a unit's memory, if the request is for the smallest GPU that fits."""
COST_PROGRAMMING = 64
COST_OTHER_NODE = 32
COST_DISPLACING = 16
COST_UNKNOWN_NODE = 8
"""For a device that names no NUMA node, which goes with any."""
COST_CLEANING = 4
COST_IDLE = 2
"""When packing. When spreading, it is the card in use that costs this."""
COST_MINOR_DISRUPTION = 1
COST_BREAKING_UP = 1
"""`packing_cost` approaches this on a host with many idle cards."""
COST_TIE_BREAK = 0.1
"""Less than this only settles a tie."""
MAX_COUNTED_FREE = 8
"""Cards with this many free units, or more, count as equally empty."""
MAX_COUNTED_IDLE = 16
"""Hosts with this many idle cards, or more, count as equally empty."""
SIZE_STEP_MB = 256


class Disruption(IntEnum):
    """How much a claim on a deployable would disturb what it runs or offers now."""

    NONE = 0
    MINOR = 1
    """A blank region is programmed, or an idle card's units are taken from Nova."""
    DISPLACING = 2
    """A bitstream is overwritten, or a scheduler loses what it was offered."""


@dataclass(frozen=True)
class Preference:
    """How to choose between deployables: pack or spread, and on which NUMA nodes."""

    spread: bool = False
    numa_nodes: frozenset[int] = frozenset()
    """The NUMA nodes that the instance is on."""


@dataclass(frozen=True)
class GroupPlan:
    """The deployable and the places chosen for one group's units, and what that costs."""

    deployable: str
    places: tuple[Place, ...]
    cost: float


def rank(
    states: Mapping[str, DeployableState],
    options: Iterable[tuple[str, tuple[Place, ...]]],
    preference: Preference | None,
    request: Request | None = None,
) -> list[GroupPlan]:
    """Return a plan for each option, cheapest first.

    An option is a deployable's name, and the places there for one group's units. Without a
    preference the deployable is already decided, so its fullness and NUMA node do not count.
    `request` is that of the group's first unit. Without it, models and sizes do not count.
    """
    ranked = []
    fullness: dict[tuple[str, float], float] = {}
    for name, places in options:
        state, first = states[name], places[0]
        spec = state.deployable
        offer = spec.offer(first.offer)
        assert offer is not None
        disruption = disruption_of(state, offer, first.image.digest if first.image else None)
        choice = choice_cost(request, offer) if request else 0
        cost = choice + disruption_cost(disruption, loads_image=first.image is not None)
        if fit.find_conflict(spec, state.held, first):  # It fits, so only a cleaning is in the way.
            cost += COST_CLEANING
        if preference:
            # Once for a deployable's offers that suit equally, so that its driver's order stands.
            if (name, choice) not in fullness:
                fullness[name, choice] = _fullness(state, offer, first, preference.spread)
            cost += fullness[name, choice] + _numa_cost(state.numa_node, preference.numa_nodes)
        ranked.append(GroupPlan(name, places, cost))
    return sorted(ranked, key=lambda plan: plan.cost)


def score(cost: float, best: float) -> float:
    """Turn a cost into a score: 1 for the best, about 0.5 for one more programming, never 0."""
    return COST_PROGRAMMING / (COST_PROGRAMMING + cost - best)


def choice_cost(request: Request, offer: Offer) -> float:
    """Return the cost of a matching offer's model and, for `GPU`, of its size."""
    model, size_mb = matching.rank(request, offer)
    steps = math.ceil(min(size_mb, matching.UNKNOWN_SIZE_MB) / SIZE_STEP_MB)
    return model * COST_LATER_MODEL + steps * COST_SIZE_STEP


def card_kind(offer: Offer) -> str | None:
    """Return the kind of card that an offer's deployable counts as, when a host is packed.

    GPUs are one kind in all their forms. FPGAs have none, as their bitstreams place them.
    """
    if offer.resource_class in GPU_CLASSES:
        return ANY_GPU
    is_fpga = offer.resource_class == "FPGA" or offer.interface or fpga_wiping.keeps_data(offer)
    return None if is_fpga else offer.resource_class


def count_idle_cards(states: Iterable[DeployableState]) -> Counter[str]:
    """Count the deployables that hold nothing and could take a unit, by `card_kind`."""
    idle: Counter[str] = Counter()
    for state in states:
        spec = state.deployable
        if not state.closed and not state.occupants():
            kinds = {card_kind(each) for each in spec.offers}
            idle.update(filter(None, kinds))
    return idle


def packing_cost(kind: str | None, idle_cards: int) -> float:
    """Return the cost of opening one idle card, on a host that has so many of its kind.

    The host with the fewest is best, as that keeps others whole for requests of many cards.
    """
    if kind is None:
        return 0
    step = COST_BREAKING_UP / (MAX_COUNTED_IDLE + 1)
    if kind != ANY_GPU:
        step /= MAX_COUNTED_IDLE + 1  # A host is chosen for its GPUs before its NICs.
    return step * min(idle_cards, MAX_COUNTED_IDLE)


def host_packing_cost(
    states: Mapping[str, DeployableState],
    plans: Iterable[GroupPlan],
    idle_cards: Mapping[str, int] | None = None,
) -> float:
    """Return the `packing_cost` of all the idle cards that the plans open on one host.

    It is added to the plans' own costs when hosts are compared, unless binds are spread.
    `idle_cards` is the host's `count_idle_cards`, if `states` are only some of its deployables.
    """
    opened = {}
    for plan in plans:
        state = states[plan.deployable]
        if not state.occupants() and (offer := state.deployable.offer(plan.places[0].offer)):
            opened[plan.deployable] = card_kind(offer)
    if opened and idle_cards is None:
        idle_cards = count_idle_cards(states.values())
    return sum(
        packing_cost(kind, (idle_cards or {}).get(kind or "", 0)) for kind in opened.values()
    )


def disruption_of(state: DeployableState, offer: Offer, digest: str | None) -> Disruption:
    """Return how much a claim on this offer disturbs, if it loads the bitstream `digest`."""
    assignment, loaded = state.assignment, state.effective_digest()
    if offer.interface and loaded is not None:
        return Disruption.NONE if loaded == digest else Disruption.DISPLACING
    # Kubernetes may have granted a unit already, and accel cannot ask it.
    if assignment.scheduler == KUBERNETES:
        return Disruption.DISPLACING
    if offer.interface:
        return Disruption.MINOR
    if assignment.scheduler is None or state.occupants():
        return Disruption.NONE
    return Disruption.MINOR if is_on_offer(state, offer) else Disruption.DISPLACING


def is_on_offer(state: DeployableState, offer: Offer) -> bool:
    """Return whether the deployable is open to its scheduler in this offer's mode."""
    shown = state.deployable.offer(state.assignment.offer or "")
    return shown is not None and shown.mode == offer.mode and not state.assignment.retyping


def disruption_cost(disruption: Disruption, *, loads_image: bool) -> int:
    """Return the cost of a disruption, with that of programming if it loads a bitstream."""
    if disruption is Disruption.NONE:
        return 0
    cost = COST_MINOR_DISRUPTION if disruption is Disruption.MINOR else COST_DISPLACING
    return cost + COST_PROGRAMMING if loads_image else cost


def fullness_cost(free: int | None, spread: bool) -> float:
    """Return the cost of using a deployable with this many free units; None means that it is idle.

    Packing prefers the fullest, as an idle one can still become any type. Spreading is the reverse.
    """
    if free is None:
        return 0 if spread else COST_IDLE
    emptiness = min(free, MAX_COUNTED_FREE) / (MAX_COUNTED_FREE + 1)
    return COST_IDLE + 1 - emptiness if spread else emptiness


def least_blocking_place(state: DeployableState, held: Sequence[Holding], place: Place) -> Place:
    """Return the place, moved to the free position that blocks the fewest other positions."""
    spec = state.deployable
    offer = spec.offer(place.offer)
    if offer is None or not _position_matters(state, place):
        return place
    # A place that has to wait for a cleaning was given only because no other is free.
    waits = fit.find_conflict(spec, held, place) is not None
    taken = [*(fit.without_cleaning(held) if waits else held), *spec.foreign]
    blocking = _blocking_by_position(state, place, taken)
    best = min(blocking, key=lambda position: (blocking[position], position != place.position))
    return replace(place, position=best)


def sort_by_blocking(state: DeployableState, places: Sequence[Place]) -> list[Place]:
    """Sort the free places of one offer, so that the first blocks the fewest other positions."""
    if not places or not _position_matters(state, places[0]):
        return list(places)
    blocking = _blocking_by_position(state, places[0], state.occupants())
    return sorted(places, key=lambda place: blocking[place.position] if place.position else (0, 0))


def _position_matters(state: DeployableState, place: Place) -> bool:
    """Return whether the choice of position affects another offer's room, as it does with MIG."""
    offers = state.deployable.offers
    rivals = (o for o in offers if o.name != place.offer and o.mode == place.mode and o.positions)
    return bool(place.position and place.position.cells and not place.image and any(rivals))


def _blocking_by_position(
    state: DeployableState, place: Place, taken: Sequence[Holding]
) -> dict[Position, tuple[int, int]]:
    """Return, for each free position of the place's offer, how much taking it would block.

    That is the number of the offer's own positions, and then the cells of all blocked positions.
    The offer's own count first, because Placement has been promised their number.
    """
    used = {cell for each in taken if each.place.position for cell in _cells(each.place.position)}
    free = [
        (offer.name == place.offer, position)
        for offer in state.deployable.offers
        if offer.mode == place.mode
        for position in offer.positions
        if used.isdisjoint(_cells(position))
    ]
    positions_of_cell: dict[str, list[int]] = defaultdict(list)
    for number, (_, position) in enumerate(free):
        for cell in _cells(position):
            positions_of_cell[cell].append(number)

    def blocked_by(position: Position) -> tuple[int, int]:
        numbers = {n for cell in _cells(position) for n in positions_of_cell[cell]}
        blocked = [free[n] for n in numbers]
        return sum(own for own, _ in blocked), sum(len(_cells(each)) for _, each in blocked)

    return {position: blocked_by(position) for own, position in free if own}


def _cells(position: Position) -> Sequence[str]:
    return position.cells or [position.name]


def _fullness(state: DeployableState, offer: Offer, place: Place, spread: bool) -> float:
    """Return the deployable's `fullness_cost`, with a tie-break for what the place would block."""
    taken = state.occupants()
    if not taken:
        return fullness_cost(None, spread)
    cost = fullness_cost(fit.free_units(state.deployable, state.held, offer), spread)
    if place.position and not spread and _position_matters(state, place):
        _, cells = _blocking_by_position(state, place, taken)[place.position]
        cost += COST_TIE_BREAK * cells / (cells + MAX_COUNTED_FREE)
    return cost


def _numa_cost(node: int | None, preferred: frozenset[int]) -> int:
    """Return the cost of a device on this NUMA node, given the nodes that are preferred."""
    if not preferred or node in preferred:
        return 0
    return COST_UNKNOWN_NODE if node is None else COST_OTHER_NODE
