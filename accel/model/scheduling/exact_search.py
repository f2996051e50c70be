"""Finds a deployable and places for each of several groups, so that all of them fit together.

The planner falls back on this when placing the groups one by one fails. It turns the deployables
into a `room_graph`, has `branch_and_bound` share out the groups, and has `packing` find the places.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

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
    """The search for one request on one host. Creating it and each method may raise OutOfSteps."""

    def __init__(
        self,
        states: Mapping[str, DeployableState],
        requests: Sequence[GroupRequest],
        budget: StepBudget,
    ) -> None:
        self._requests = requests
        self._packers = _build_packers(states, {r for each in requests for r in each.requests})
        self._graph = RoomGraph(budget)
        self._solver = BranchAndBound(self._graph, budget)

        # Units that ask the same of every deployable get the same label.
        labels: dict[tuple[tuple[str, int], ...], int] = {}
        self._groups: list[Units] = []
        for wanted in requests:
            units: list[int] = []
            for request, count in Counter(wanted.requests).items():
                asked = tuple((n, self._packers[n].types([request])[0]) for n in wanted.deployables)
                units += [labels.setdefault(asked, len(labels))] * count
            self._groups.append(tuple(sorted(units)))
        types: dict[str, dict[int, int]] = {name: {} for name in states}
        for asked, label in labels.items():
            for name, each in asked:
                types[name][label] = each

        # Each deployable's room, as nodes of the graph. Those that are alike share theirs.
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
        """Return a deployable for each of the first `count` groups, or None if they do not fit.

        `given` fixes the deployables of the first few.
        """
        rooms = dict(self._rooms)
        for name, group in zip(given, self._groups, strict=False):
            rooms[name] = self._graph.after(rooms[name], group)
            if not rooms[name]:
                return None
        groups = self._groups[len(given) : count]
        loads = self._solver.distribute(list(rooms.values()), Counter(groups))
        if loads is None:
            return None
        takers: dict[Units, list[str]] = defaultdict(list)
        for name, load in zip(rooms, loads, strict=True):
            for group in load:
                takers[group].append(name)
        return [*given, *(takers[group].pop(0) for group in groups)]

    def fits(self, name: str, group_indexes: Sequence[int]) -> bool:
        """Return whether these groups fit together on the named deployable."""
        room = self._rooms[name]
        for index in group_indexes:
            room = self._graph.after(room, self._groups[index])
        return bool(room)

    def arrange(self, name: str, group_indexes: Sequence[int]) -> list[tuple[Place, ...]]:
        """Return the places of groups that are known to fit together on the named deployable."""
        groups, packer = [self._requests[n].requests for n in group_indexes], self._packers[name]
        places = iter(packer.pack(packer.types([r for group in groups for r in group])))
        return [tuple(itertools.islice(places, len(each))) for each in groups]

    def place(self, names: Sequence[str]) -> list[PlacedGroup]:
        """Return the places of each group, given the deployables that `assign` chose."""
        placed: dict[int, PlacedGroup] = {}
        for name in dict.fromkeys(names):
            indexes = [index for index, each in enumerate(names) if each == name]
            places = self.arrange(name, indexes)
            placed |= {index: (name, each) for index, each in zip(indexes, places, strict=True)}
        return [placed[index] for index in range(len(names))]


def _build_packers(
    states: Mapping[str, DeployableState], requests: set[Request]
) -> dict[str, Packer]:
    """Return a packer for each deployable. Those in the same state share one, and its results."""
    distinct: list[DeployableState] = []
    shared: list[Packer] = []
    packers = {}
    for name, state in states.items():
        anonymous = state.anonymous()
        if anonymous not in distinct:
            distinct.append(anonymous)
            shared.append(Packer(anonymous, requests))
        packers[name] = shared[distinct.index(anonymous)]
    return packers
