"""Finds a deployable and places for each of several groups, so that all of them fit together.

It turns the deployables into a graph of their room, has `distributing` share the groups out, and
has each deployable's packer find the places.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from accel.model.hardware import Place
from accel.model.profiles import Request
from accel.model.scheduling.branch_and_bound import BranchAndBound
from accel.model.scheduling.packing import Packer
from accel.model.scheduling.room_graph import Room, RoomGraph, Units
from accel.model.scheduling.search_budget import StepBudget
from accel.model.scheduling.state import DeployableState, GroupRequest

PlacedGroup = tuple[str, tuple[Place, ...]]
"""A group's deployable, and the places of its units."""


class ExactSearch:
    """Making one, and each of its methods, may raise OutOfSteps."""

    def __init__(
        self,
        sites: Mapping[str, DeployableState],
        demands: Sequence[GroupRequest],
        budget: StepBudget,
    ) -> None:
        self._demands = demands
        self._packers = _packers(sites, {r for each in demands for r in each.requests})
        self._graph = RoomGraph(budget)
        self._distributor = BranchAndBound(self._graph, budget)

        # Units that ask the same of every deployable get the same label.
        labels: dict[tuple[tuple[str, int], ...], int] = {}
        self._groups: list[Units] = []
        for demand in demands:
            units: list[int] = []
            for request, count in Counter(demand.requests).items():
                asked = tuple((n, self._packers[n].types([request])[0]) for n in demand.deployables)
                units += [labels.setdefault(asked, len(labels))] * count
            self._groups.append(tuple(sorted(units)))
        types: dict[str, dict[int, int]] = {name: {} for name in sites}
        for asked, label in labels.items():
            for name, each in asked:
                types[name][label] = each

        totals = Counter(label for group in self._groups for label in group)
        known: dict[object, Room] = {}
        self._rooms: dict[str, Room] = {}
        for name, packer in self._packers.items():
            key = packer, tuple(types[name].items())
            if key not in known:
                limits = Counter[int]()
                for label, each in types[name].items():
                    limits[each] += totals[label]
                nodes = {self._graph.add(m, types[name]) for m in packer.layouts(limits, budget)}
                known[key] = tuple(sorted(nodes))
            self._rooms[name] = known[key]

    def assign(self, count: int, given: Sequence[str] = ()) -> list[str] | None:
        """Deployables for the first `count` groups, of which the first few are `given` theirs."""
        rooms = dict(self._rooms)
        for name, group in zip(given, self._groups, strict=False):
            rooms[name] = self._graph.after(rooms[name], group)
            if not rooms[name]:
                return None
        groups = self._groups[len(given) : count]
        loads = self._distributor.distribute(list(rooms.values()), Counter(groups))
        if loads is None:
            return None
        homes: dict[Units, list[str]] = defaultdict(list)
        for name, load in zip(rooms, loads, strict=True):
            for group in load:
                homes[group].append(name)
        return [*given, *(homes[group].pop(0) for group in groups)]

    def fits(self, name: str, numbers: Sequence[int]) -> bool:
        """Whether these groups fit together on the deployable."""
        room = self._rooms[name]
        for number in numbers:
            room = self._graph.after(room, self._groups[number])
        return bool(room)

    def arrange(self, name: str, numbers: Sequence[int]) -> list[tuple[Place, ...]]:
        """The places of groups that are known to fit together on the deployable."""
        groups, packer = [self._demands[n].requests for n in numbers], self._packers[name]
        places = iter(packer.pack(packer.types([r for group in groups for r in group])))
        return [tuple(itertools.islice(places, len(each))) for each in groups]

    def place(self, names: Sequence[str]) -> list[PlacedGroup]:
        """The places for what `assign` gave."""
        placed: dict[int, PlacedGroup] = {}
        for name in dict.fromkeys(names):
            numbers = [number for number, each in enumerate(names) if each == name]
            places = self.arrange(name, numbers)
            placed |= {number: (name, each) for number, each in zip(numbers, places, strict=True)}
        return [placed[number] for number in range(len(names))]


def _packers(sites: Mapping[str, DeployableState], requests: set[Request]) -> dict[str, Packer]:
    """Deployables in the same state share one, and so what it has worked out."""
    states: list[DeployableState] = []
    shared: list[Packer] = []
    packers = {}
    for name, site in sites.items():
        state = replace(site, deployable=replace(site.deployable, name=""), numa_node=None)
        if state not in states:
            states.append(state)
            shared.append(Packer(state, requests))
        packers[name] = shared[states.index(state)]
    return packers
