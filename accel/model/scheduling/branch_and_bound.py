"""Decides which deployable takes each group, or proves that they do not fit, by branch and bound.

Equal groups are only counted, and so are equal deployables, so their order plays no part.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from accel.model.scheduling import linear_relaxation
from accel.model.scheduling.linear_relaxation import ModeLimit, Pattern
from accel.model.scheduling.room_graph import Node, Room, RoomGraph, Units
from accel.model.scheduling.search_budget import StepBudget

Wanted = Counter[Units]
"""How many groups of each kind are to be placed."""
Loads = list[tuple[Units, ...]]
"""The groups that each deployable takes."""
Branch = dict[int, tuple[Room, tuple[Units, ...]]]
"""For some of the deployables, the groups that they take now, and the room that this leaves."""

TOLERANCE = 1e-3
"""An amount that is this near to a whole number counts as whole."""
ROUNDINGS = 2
"""How many fractional patterns are rounded up as guesses, before the exhaustive branches."""


class BranchAndBound:
    """Shares groups out among deployables, guided by the linear relaxation."""

    def __init__(self, graph: RoomGraph, budget: StepBudget) -> None:
        self._graph, self._budget = graph, budget
        self._solved: dict[object, Loads | None] = {}

    def distribute(
        self, rooms: Sequence[Room], wanted: Wanted, hints: Collection[Pattern] = ()
    ) -> Loads | None:
        """Return the groups that each room takes, or None if they do not all fit.

        `hints` are the patterns of the relaxation that led to this branch.
        """
        self._budget.spend(8 * len(wanted) * sum(map(len, set(rooms))) + 30 * len(rooms))
        loads: Loads = [()] * len(rooms)
        for indexes, kinds in self._independent_parts(rooms, wanted):
            useful = {n: self._useful_nodes(rooms[n], kinds) for n in indexes}
            order = sorted(indexes, key=lambda n: (len(useful[n]), useful[n]))
            part_rooms = tuple(useful[n] for n in order)
            counts = Counter({each: wanted[each] for each in kinds})
            key = part_rooms, tuple(counts.items())
            if key not in self._solved:
                greedy = self._greedy(part_rooms, counts)
                self._solved[key] = greedy or self._search(part_rooms, counts, hints)
            if (found := self._solved[key]) is None:
                return None
            for index, load in zip(order, found, strict=True):
                loads[index] = load
        return loads

    def _independent_parts(
        self, rooms: Sequence[Room], wanted: Wanted
    ) -> list[tuple[set[int], list[Units]]]:
        """Split the problem into parts that share no deployable, the smallest first.

        Each has the indexes of its rooms, and its kinds of group, the largest first.
        """
        parts: list[tuple[set[int], list[Units]]] = []
        for units in wanted:
            suited = {room for room in set(rooms) if self._graph.after(room, units)}
            takers, kinds = {n for n, room in enumerate(rooms) if room in suited}, [units]
            for joined in [each for each in parts if not each[0].isdisjoint(takers)]:
                parts.remove(joined)
                takers, kinds = takers | joined[0], kinds + joined[1]
            parts.append((takers, sorted(kinds, key=lambda each: (-len(each), each))))
        return sorted(parts, key=lambda part: len(part[0]))

    def _useful_nodes(self, room: Room, kinds: Sequence[Units]) -> Room:
        """Return the room, without the nodes that can take none of these kinds of group."""
        return tuple(n for n in room if any(self._graph.after((n,), units) for units in kinds))

    def _greedy(self, start: Sequence[Room], wanted: Wanted) -> Loads | None:
        """Give each group the first deployable that has room. For one deployable, that is exact."""
        rooms = list(start)
        loads: Loads = [()] * len(rooms)
        for units in wanted.elements():
            for index, room in enumerate(rooms):
                self._budget.spend(6 * len(room))
                if after := self._graph.after(room, units):
                    rooms[index], loads[index] = after, (*loads[index], units)
                    break
            else:
                return None
        return loads

    def _search(
        self, rooms: Sequence[Room], wanted: Wanted, hints: Collection[Pattern]
    ) -> Loads | None:
        """Solve the relaxation, and try each branch from it. Return None if none succeeds."""
        if len(rooms) < 2:
            return None
        relaxed = linear_relaxation.solve(self._graph, Counter(rooms), wanted, hints, self._budget)
        multi_mode = {room for room in rooms if len(room) > 1}
        if relaxed and not hints and len(multi_mode) > 1:
            # Branching on one of several unlike cards would only move a mode's share to the next.
            relaxed = self._with_whole_modes(Counter(rooms), wanted, relaxed, ())
        if relaxed is None:
            return None
        for branch in self._branches(rooms, wanted, relaxed):
            left = [branch[n][0] if n in branch else room for n, room in enumerate(rooms)]
            rest = wanted - Counter(each for _, groups in branch.values() for each in groups)
            if (loads := self.distribute(left, rest, relaxed)) is not None:
                return [
                    load + branch[n][1] if n in branch else load for n, load in enumerate(loads)
                ]
        return None

    def _with_whole_modes(
        self,
        rooms: Mapping[Room, int],
        wanted: Wanted,
        relaxed: dict[Pattern, float],
        limits: Sequence[ModeLimit],
    ) -> dict[Pattern, float] | None:
        """Return a relaxation that gives each mode a whole number of deployables, or None."""
        totals: dict[str, float] = defaultdict(float)
        for pattern, amount in relaxed.items():
            if (mode := self._graph.mode(pattern.room, pattern.node)) is not None:
                totals[mode] += amount
        split = {mode: total for mode, total in totals.items() if _is_fractional(total)}
        if not split:
            return relaxed
        mode = min(split, key=lambda each: split[each] % 1)
        count = int(split[mode])
        for limit in (ModeLimit(mode, count + 1, True), ModeLimit(mode, count, False)):
            more = (*limits, limit)
            found = linear_relaxation.solve(self._graph, rooms, wanted, relaxed, self._budget, more)
            if found and (found := self._with_whole_modes(rooms, wanted, found, more)):
                return found
        return None

    def _branches(
        self, rooms: Sequence[Room], wanted: Wanted, relaxed: Mapping[Pattern, float]
    ) -> Iterator[Branch]:
        """Yield the branches to try: guesses from the relaxation, then an exhaustive set."""
        indexes: dict[Room, list[int]] = defaultdict(list)
        for index, room in enumerate(rooms):
            indexes[room].append(index)
        modes: dict[tuple[Room, Node], float] = defaultdict(float)
        for pattern, amount in relaxed.items():
            if len(pattern.room) > 1:
                modes[pattern.room, pattern.node] += amount
        if split := [each for each, amount in modes.items() if _is_fractional(amount)]:
            yield from _round_modes_up(indexes, modes)
            room, node = max(split, key=lambda each: modes[each] % 1)
            # Either more than `count` of these deployables start from the node, or no more do.
            count = int(modes[room, node])
            yield dict.fromkeys(indexes[room][: count + 1], ((node,), ()))
            yield dict.fromkeys(indexes[room][count:], (tuple(n for n in room if n != node), ()))
            return
        yield from _round_modes_up(indexes, modes)

        ranked = sorted(relaxed, key=lambda pattern: -relaxed[pattern])
        whole = [each for each in ranked for _ in range(int(relaxed[each] + TOLERANCE))]
        partial = [[each] for each in ranked if relaxed[each] < 1 - TOLERANCE]
        for patterns in filter(None, (whole, *partial[:ROUNDINGS])):
            yield _fill_by_patterns(indexes, wanted, patterns)

        units = next(iter(wanted))
        for room, (index, *_) in indexes.items():
            if after := self._graph.after(room, units):
                yield {index: (after, (units,))}


def _is_fractional(amount: float) -> bool:
    return TOLERANCE < amount % 1 < 1 - TOLERANCE


def _round_modes_up(
    indexes: Mapping[Room, Sequence[int]], modes: Mapping[tuple[Room, Node], float]
) -> Iterator[Branch]:
    """Yield a branch that gives each mode the deployables that the relaxation uses, rounded up.

    Yield nothing if there are too few.
    """
    spare = {room: list(each) for room, each in indexes.items()}
    branch: Branch = {}
    for (room, node), amount in modes.items():
        for _ in range(math.ceil(amount - TOLERANCE)):
            if not spare[room]:
                return
            branch[spare[room].pop()] = (node,), ()
    if branch:
        yield branch


def _fill_by_patterns(
    indexes: Mapping[Room, Sequence[int]], wanted: Wanted, patterns: Sequence[Pattern]
) -> Branch:
    """Return a branch that fills one deployable for each pattern, with its groups still wanted."""
    spare = {room: list(each) for room, each in indexes.items()}
    branch: Branch = {}
    for pattern in patterns:
        taken = Counter(pattern.groups) & wanted
        if spare[pattern.room]:
            branch[spare[pattern.room].pop()] = (), tuple(taken.elements())
            wanted = wanted - taken
    return branch
