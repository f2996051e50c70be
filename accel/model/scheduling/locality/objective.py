"""What makes one plan better than another on the same host, as terms for `tree_search`.

A kind is a set of groups that compete for the same devices, such as GPUs or NICs. Units of
different kinds are paired. Whole devices of one kind are peers, which should all be close.

Each GPU should have a NIC of its own below a deep bridge, or else on its root complex, or else on
its NUMA node. If there are fewer NICs, the GPUs are shared out evenly among them. MIG slices, vGPUs
and VFs are paired too, but among themselves only the NUMA node counts, so they still pack or
spread. What the instance already holds on the host counts as part of the set.

Of plans that are otherwise equal, the best breaks the fewest idle partitions, and then leaves the
most links, the most idle switches, and the most GPUs beside a free NIC.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from enum import IntEnum, auto

from accel.model import topology
from accel.model.profiles import Affinity
from accel.model.scheduling.locality import closeness, partitions
from accel.model.scheduling.locality.loads import Copies, Load
from accel.model.scheduling.locality.tree_search import Option, Tallies, Term
from accel.model.scheduling.ranking import COST_PROGRAMMING, COST_UNKNOWN_NODE
from accel.model.scheduling.state import DeployableState, PlacedUnit

LEVEL_BITS = 48
COST_SCALE = 9000
"""Makes whole numbers of the costs of `ranking`, some of which are ninths."""

USED = "used"
OPENED = "opened"
"""Counts the idle deployables that a plan uses."""


class Level(IntEnum):
    """The aims of a plan. Each outweighs all those after it."""

    ONE_MODEL = auto()
    CHOICE = auto()
    """The model, the size and programming, from `ranking`."""
    LINKS = auto()
    PAIR_BRIDGES = auto()
    PAIR_NODE = auto()
    OWN_DEVICE = auto()
    PEER_BRIDGES = auto()
    FEW_NODES = auto()
    PEER_NODE = auto()
    RANKING = auto()
    """The rest of `ranking`: disruption, cleaning and fullness."""
    KEEP_PARTITIONS = auto()
    KEEP_LINKS = auto()
    KEEP_BRANCHES = auto()
    KEEP_PAIRS = auto()
    KEEP_PEERS = auto()
    NAME = auto()

    def of(self, amount: int) -> int:
        """Return the cost of missing this aim by so much."""
        return amount << LEVEL_BITS * (len(Level) - self)


class Objective:
    """The options and terms for one request on one host."""

    def __init__(
        self,
        states: Mapping[str, DeployableState],
        wanted: Sequence[Copies],
        example: Sequence[PlacedUnit],
        held: Sequence[PlacedUnit],
        nodes: Collection[int],
    ) -> None:
        """`example` is any plan that fits. It tells which groups take whole devices."""
        self._states, self._wanted, self._held, self._nodes = states, wanted, held, nodes
        requests = [*(each.requests[0] for each in wanted), *(each.request for each in held)]
        by_request, by_name = closeness.find_kinds(requests, states)
        self._kinds = [by_request[each.requests[0]] for each in wanted]
        self._held_kinds = [by_request[each.request] for each in held]
        self._device_kinds = {n: by_name.get(n, _first_class(s)) for n, s in states.items()}
        self._serving = by_name.keys()
        divided = closeness.divided_devices(states.values())
        self._whole = [
            all(closeness.is_whole(example[n], divided) for n in each.indexes) for each in wanted
        ]
        self._held_whole = [closeness.is_whole(each, divided) for each in held]
        self._totals, self._whole_totals = Counter[Hashable](), Counter[Hashable]()
        sizes = [*(len(each.indexes) for each in wanted), *[1] * len(held)]
        kinds, whole = self._kinds + self._held_kinds, self._whole + self._held_whole
        for kind, size, is_whole in zip(kinds, sizes, whole, strict=True):
            self._totals[kind] += size
            self._whole_totals[kind] += size * is_whole
        self._groups = len(example)
        self._known = {name for name, state in states.items() if closeness.has_topology(state)}
        self._idle = {n for n in self._known if not (states[n].closed or states[n].occupants())}
        self._order = {name: number for number, name in enumerate(sorted(states))}
        self._twins: dict[str, str] = {}
        self.terms = [*self._model_terms(), *self._link_terms(), *self._partition_terms()]
        self.terms += [*self._own_device_terms(), *self._tree_terms()]

    def can_serve(self, name: str) -> bool:
        """Return whether the deployable has an offer for any of the requests."""
        return name in self._serving

    def option(self, name: str, load: Load, links_work: bool) -> Option:
        """Return what the load on this deployable costs by itself, and adds to the terms."""
        state, twin, opens = self._states[name], self._twins.get(name), int(name in self._idle)
        tallies: dict[Hashable, int] = defaultdict(int)
        tallies[USED], tallies[OPENED] = 1, opens
        tallies[OPENED, self._device_kinds[name]] = tallies["opened twins", twin] = opens
        cost = Level.NAME.of(self._order[name] * len(load.plans))
        for number, plan in load.numbered():
            kind, whole = self._kinds[number], self._whole[number]
            tallies[number] += 1
            tallies["units", kind] += 1
            tallies["whole", kind] += whole
            tallies["linked", twin] += whole and links_work
            tallies["model", number, closeness.product_of(state)] += 1
            if self._wanted[number].requests[0].affinity is Affinity.NVLINK:
                tallies["must link", twin] = 1
            choice, rest = divmod(plan.cost, COST_PROGRAMMING)
            if state.numa_node is None and (self._nodes or self._groups > 1):
                rest += COST_UNKNOWN_NODE
            cost += Level.CHOICE.of(int(choice)) + Level.RANKING.of(round(rest * COST_SCALE))
        return Option(cost, {key: amount for key, amount in tallies.items() if amount})

    def _model_terms(self) -> Iterator[Term]:
        """Yield a cost for each further model among the copies of a group."""
        for number, copies in enumerate(self._wanted):
            names = [n for n, kind in self._device_kinds.items() if kind == self._kinds[number]]
            products = {closeness.product_of(self._states[name]) for name in names}
            if len(products) > 1 and copies.need_one_model:
                keys = [("model", number, product) for product in sorted(products)]
                yield Term(frozenset(names), keys, _further_models)

    def _own_device_terms(self) -> Iterator[Term]:
        """Yield a cost for sharing a device: two GPUs should not be given VFs of one NIC."""
        for kind, total in self._totals.items():
            partners = max((n for k, n in self._whole_totals.items() if k != kind), default=0)
            if self._whole_totals[kind] == total or partners < total:
                continue
            parts = defaultdict(list)
            for name in sorted(self._known):
                if self._device_kinds[name] == kind:
                    parts[self._states[name].location.address].append(name)
            for names in parts.values():
                yield Term(frozenset(names), [("units", kind)], _further_units)

    def _partition_terms(self) -> Iterator[Term]:
        """Yield a cost for breaking each partition that is idle."""
        states = self._states
        for partition in dict.fromkeys(p for s in states.values() for p in s.location.partitions):
            names = {
                n for n, state in states.items() if state.location.address in partition.members
            }
            if names <= self._idle:
                yield _breaking_term(names, Level.KEEP_PARTITIONS)

    def _link_terms(self) -> Iterator[Term]:
        locations = [state.location for state in self._states.values()]
        for members in dict.fromkeys(each.members for each in topology.islands(locations)):
            names = [n for n, state in self._states.items() if state.location.address in members]
            yield self._island_term(names)

    def _island_term(self, names: Sequence[str]) -> Term:
        """Return the term for the links that a plan has, and for those that it leaves.

        Twins, which have the same links to all others, are only counted. So there are few sums
        on a host whose devices are all linked alike.
        """
        at = {name: self._states[name].location for name in names}
        links = {(name, name): 0 for name in names}
        for one, other in itertools.combinations(names, 2):
            links[one, other] = links[other, one] = closeness.link_count(at[one], at[other])
        held = [
            each.state.location
            for each, whole in zip(self._held, self._held_whole, strict=True)
            if whole and not partitions.is_partitioned(each)
        ]
        to_held = {name: sum(closeness.link_count(at[name], h) for h in held) for name in names}

        def are_twins(one: str, other: str) -> bool:
            others = (each for each in names if each not in (one, other))
            alike = all(links[one, each] == links[other, each] for each in others)
            return alike and to_held[one] == to_held[other]

        twins: dict[str, list[str]] = defaultdict(list)
        for name in names:
            first = next((each for each in twins if are_twins(each, name)), name)
            twins[first].append(name)
            self._twins[name] = first
        idle = {first: len(self._idle.intersection(own)) for first, own in twins.items()}

        def some(counts: Mapping[str, int]) -> list[str]:
            return [name for first, own in twins.items() for name in own[: counts[first]]]

        def links_among(chosen: Sequence[str]) -> int:
            return sum(links[pair] for pair in itertools.combinations(chosen, 2))

        def cost(sums: Tallies) -> int | None:
            bound = some({first: sums["must link", first] for first in twins})
            if bound and not closeness.are_linked([at[name] for name in bound]):
                return None
            taken = some({first: sums["linked", first] for first in twins})
            left = some({first: idle[first] - sums["opened twins", first] for first in twins})
            gained = links_among(taken) + sum(to_held[name] for name in taken)
            return -Level.LINKS.of(gained) - Level.KEEP_LINKS.of(links_among(left))

        keys = list(itertools.product(("linked", "opened twins", "must link"), twins))
        return Term(frozenset(names), keys, cost)

    def _tree_terms(self) -> Iterator[Term]:
        """Yield the terms of each NUMA node, root complex and bridge."""
        below: dict[tuple[Hashable, ...], list[str | int]] = defaultdict(list)
        placed: list[tuple[str | int, DeployableState]] = list(self._states.items())
        placed += [(number, each.state) for number, each in enumerate(self._held)]
        for member, state in placed:
            path = closeness.tree_path(state)
            for depth in range(len(path)):
                below[path[: depth + 1]].append(member)
        # Bridges that have the same devices below them are one branch, which weighs more.
        branches = Counter(tuple(members) for path, members in below.items() if len(path) > 1)
        for members, weight in branches.items():
            if len(members) > 1:
                yield from self._branch_terms(
                    members, weight, Level.PAIR_BRIDGES, Level.PEER_BRIDGES
                )
        for (node, *rest), on_node in below.items():
            if not rest:
                yield self._node_term(node, on_node)
            if not rest and node is not None:
                yield from self._branch_terms(on_node, 1, Level.PAIR_NODE, Level.PEER_NODE)

    def _node_term(self, node: Hashable, members: Sequence[str | int]) -> Term:
        """Return the cost of using a NUMA node that the instance is not on yet."""

        def cost(sums: Tallies) -> int:
            groups = sum(sums.values())
            if node is None:  # A plan with no known node is no better than one with one.
                return Level.FEW_NODES.of(groups == self._groups and not self._nodes)
            return Level.FEW_NODES.of(groups > 0 and node not in self._nodes)

        return Term(_names(members), range(len(self._wanted)), cost)

    def _branch_terms(
        self, members: Sequence[str | int], weight: int, pairs: Level, peers: Level
    ) -> Iterator[Term]:
        """Yield the terms for the devices below one node of the tree. Numbers are held units."""
        names = _names(members)
        numbers = [each for each in members if isinstance(each, int)]
        held = Counter[Hashable](self._held_kinds[n] for n in numbers)
        held_whole = Counter[Hashable](self._held_kinds[n] for n in numbers if self._held_whole[n])
        here = {self._device_kinds[name] for name in names} | held.keys()
        kinds = [kind for kind, _ in self._totals.most_common() if kind in here]
        # The units of the larger kind are shared out evenly among those of the smaller.
        # FEW_NODES alone puts a single pair on one node.
        shares = [
            (many, few, math.ceil(self._totals[many] / self._totals[few]))
            for many, few in itertools.combinations(kinds, 2)
            if pairs is Level.PAIR_BRIDGES or self._totals[many] > 1
        ]

        def cost(sums: Tallies) -> int:
            units = {kind: held[kind] + sums["units", kind] for kind in kinds}
            paired = sum(min(units[many], share * units[few]) for many, few, share in shares)
            close = sum(math.comb(held_whole[kind] + sums["whole", kind], 2) for kind in kinds)
            return -pairs.of(weight * paired) - peers.of(weight * close)

        if shares or any(self._whole_totals[kind] > 1 for kind in kinds):
            yield Term(names, list(itertools.product(("units", "whole"), kinds)), cost)
        if len(idle := names & self._idle) > 1:
            yield self._leftover_term(idle, weight)
            if idle == names & self._known:
                yield _breaking_term(idle, Level.KEEP_BRANCHES)

    def _leftover_term(self, idle: frozenset[str], weight: int) -> Term:
        """Return the term for how well the devices that stay idle could be paired or be peers."""
        before = Counter(self._device_kinds[name] for name in idle)

        def cost(sums: Tallies) -> int:
            left = [count - sums[OPENED, kind] for kind, count in before.items()]
            pairs = sum(map(min, itertools.combinations(left, 2)))
            peers = sum(math.comb(count, 2) for count in left)
            return -Level.KEEP_PAIRS.of(weight * pairs) - Level.KEEP_PEERS.of(weight * peers)

        return Term(idle, [(OPENED, kind) for kind in before], cost)


def _breaking_term(names: Collection[str], level: Level) -> Term:
    """Return the cost of using any of these idle deployables."""
    return Term(frozenset(names), [OPENED], lambda sums: level.of(sums[OPENED] > 0))


def _further_models(sums: Tallies) -> int:
    return Level.ONE_MODEL.of(sum(map(bool, sums.values())) - 1)


def _further_units(sums: Tallies) -> int:
    return Level.OWN_DEVICE.of(max(0, sum(sums.values()) - 1))


def _first_class(state: DeployableState) -> Hashable:
    """Return the kind of a deployable that serves none of the requests."""
    return next((offer.resource_class for offer in state.deployable.offers), "")


def _names(members: Sequence[str | int]) -> frozenset[str]:
    return frozenset(each for each in members if isinstance(each, str))
