"""How close devices are, and what a given set of units costs in comparison with another host's.

Between hosts, only the steps that mean the same everywhere count: linked, one switch, one root
complex and one NUMA node. Packing decides only between hosts that are equally close, so an idle
host is opened rather than a set being split across NUMA nodes.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from accel.model.profiles import Request
from accel.model.scheduling import fit
from accel.model.scheduling.locality import partitions
from accel.model.scheduling.ranking import (
    COST_OTHER_NODE,
    COST_TIE_BREAK,
    COST_UNKNOWN_NODE,
)
from accel.model.scheduling.state import DeployableState, PlacedUnit
from accel.model.topology import Location, switches

COST_STEP = 5
"""For each step outwards: from a link to a switch, to a root complex, to anywhere on the host."""


def link_count(one: Location, other: Location) -> int:
    """Return the links between two devices: direct ones, and those through the host's switches."""
    if one.address == other.address or not (one.links or other.links):
        return 0

    def count(location: Location, kind: str, peer: str | None) -> int:
        return sum(n.count for n in location.links if n.kind == kind and n.peer == peer)

    return sum(
        max(count(one, kind, other.address), count(other, kind, one.address))
        + min(count(one, kind, None), count(other, kind, None))
        for kind in {link.kind for link in (*one.links, *other.links)}
    )


def are_linked(locations: Collection[Location]) -> bool:
    """Return whether the devices all reach each other by links, through none but themselves."""
    waiting = set(locations)
    reached = [waiting.pop()]
    for one in reached:  # It grows.
        near = {other for other in waiting if link_count(one, other)}
        waiting -= near
        reached += near
    return not waiting


def shared_depth(locations: Iterable[Location]) -> int:
    """Return how many parts of their paths the devices all share. The root complex is the first."""
    levels = zip(*(each.pci_path for each in locations), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels))


def share_switch(locations: Collection[Location]) -> bool:
    """Return whether the devices are all below one PCIe switch.

    A guest may show a switch as one bridge, right below the root complex. A root port is there
    too, but leads only to the functions of one slot.
    """
    depth = shared_depth(locations)
    shared = next(iter(locations)).pci_path[:depth]
    slots = {(*each.pci_path, each.address)[depth].rpartition(".")[0] for each in locations}
    # A domain of five digits is that of the root ports below a VMD controller.
    is_one_bridge = depth == 2 and len(slots) > 1 and all(each.find(":") < 5 for each in slots)
    return is_one_bridge or bool(switches(shared))


def divided_devices(host: Iterable[DeployableState]) -> set[str]:
    """Return the addresses of the devices that have several deployables, such as a NIC's VFs."""
    counts = Counter(state.location.address for state in host)
    return {address for address, count in counts.items() if address and count > 1}


def is_whole(unit: PlacedUnit, divided: Collection[str]) -> bool:
    """Return whether the unit takes all of its device, unlike a slice or a VF."""
    offer = unit.offer
    if offer is None or unit.state.location.address in divided:
        return False
    return fit.takes_whole_device(unit.state.deployable, offer)


def has_topology(state: DeployableState) -> bool:
    location = state.location
    return bool(location.pci_path or location.links or location.partitions)


def tree_path(state: DeployableState) -> tuple[Hashable, ...]:
    """Return the device's NUMA node, and then its root complex and bridges."""
    return state.numa_node, *state.location.pci_path


def product_of(state: DeployableState) -> str:
    return next((offer.product_name for offer in state.deployable.offers), "")


def find_kinds(
    requests: Iterable[Request], states: Mapping[str, DeployableState]
) -> tuple[dict[Request, int], dict[str, int]]:
    """Number the kinds, such as GPUs and NICs: requests that one deployable could serve are one.

    Return the kind of each request, and of each deployable that could serve any.
    """
    kinds = {request: number for number, request in enumerate(dict.fromkeys(requests))}
    examples = {}
    for name, state in states.items():
        served = [r for r in kinds if isinstance(fit.matching_offers(state.deployable, r), list)]
        if served:
            examples[name] = served[0]
        if len(merged := {kinds[request] for request in served}) > 1:
            kinds = {r: min(merged) if kind in merged else kind for r, kind in kinds.items()}
    return kinds, {name: kinds[request] for name, request in examples.items()}


def links_join(
    units: Sequence[PlacedUnit], new: Sequence[PlacedUnit], held: Sequence[PlacedUnit]
) -> bool:
    """Return whether `units` are linked, and their instance has the partition that this needs."""
    if any(map(partitions.is_partitioned, units)) and not partitions.find_partition(new, held):
        return False
    return are_linked({each.state.location for each in units})


def distance(
    host: Iterable[DeployableState],
    new: Sequence[PlacedUnit],
    held: Sequence[PlacedUnit],
    near: Collection[int],
) -> float:
    """Return the cost of the distance between an instance's units, in `ranking`'s terms.

    It counts only steps that mean the same on every host, so that packing decides between hosts
    that are equally close. Devices that are linked count as being on one NUMA node.
    `near` has NUMA nodes that the instance is on besides.
    """
    units = [*new, *held]
    if len(units) < 2 and not near:
        return 0
    by_kind, divided = _split_by_kind(units), divided_devices(host)
    nodes = {each.state.numa_node for each in units}.union(near) - {None}
    cost = COST_UNKNOWN_NODE * sum(each.state.numa_node is None for each in new) if nodes else 0
    extra_nodes = max(0, len(nodes) - 1)
    for kind in by_kind:
        whole = [each for each in kind if is_whole(each, divided)]
        if len(whole) < 2:
            continue
        if any(each.state.location.links for each in whole) and links_join(whole, new, held):
            others = nodes - {each.state.numa_node for each in whole}
            extra_nodes = min(extra_nodes, len(others))
        else:
            cost += COST_STEP * (1 + _steps({each.state.location for each in whole}))
    pairs = [pair for two in itertools.combinations(by_kind, 2) for pair in _pair_up(*two)]
    steps = [_steps({one.state.location, other.state.location}) for one, other in pairs]
    crossing = [_crosses_nodes(one.state, other.state) for one, other in pairs]
    extra_nodes = max(extra_nodes, any(crossing))
    return cost + COST_OTHER_NODE * extra_nodes + COST_STEP * fmean(steps or [0])


def tie_break(units: Sequence[PlacedUnit]) -> float:
    """Return a cost under COST_TIE_BREAK that orders sets of one host that have one `distance`."""
    pairs = [(one.state, other.state) for one, other in itertools.combinations(units, 2)]
    links = sum(link_count(one.location, other.location) for one, other in pairs)
    depth = sum(
        0 if _crosses_nodes(one, other) else 1 + shared_depth([one.location, other.location])
        for one, other in pairs
    )
    return COST_TIE_BREAK / (2 + links + depth / (depth + 1))


def _split_by_kind(units: Sequence[PlacedUnit]) -> list[list[PlacedUnit]]:
    states = {str(id(each.state)): each.state for each in units}
    kinds, _ = find_kinds((each.request for each in units), states)
    by_kind = defaultdict(list)
    for each in units:
        by_kind[kinds[each.request]].append(each)
    return list(by_kind.values())


def _steps(locations: Collection[Location]) -> int:
    """Return 0 for devices below one switch, 1 for those of one root complex, and otherwise 2."""
    return 0 if share_switch(locations) else 1 if shared_depth(locations) else 2


def _crosses_nodes(one: DeployableState, other: DeployableState) -> bool:
    return len({one.numa_node, other.numa_node} - {None}) > 1


def _pair_up(
    some: Sequence[PlacedUnit], others: Sequence[PlacedUnit]
) -> Iterator[tuple[PlacedUnit, PlacedUnit]]:
    """Pair each unit of the larger kind with one of the smaller, which share them out evenly.

    In a tree it is best to take the nearest pairs first.
    """
    few, many = sorted((some, others), key=len)
    room, paired = [-(-len(many) // len(few))] * len(few), set()

    def separation(pair: tuple[int, int]) -> tuple[bool, int]:
        one, other = many[pair[0]].state, few[pair[1]].state
        return _crosses_nodes(one, other), -shared_depth([one.location, other.location])

    for one, other in sorted(itertools.product(range(len(many)), range(len(few))), key=separation):
        if one not in paired and room[other]:
            paired.add(one)
            room[other] -= 1
            yield many[one], few[other]
