"""Distributes groups among deployables, or proves that they do not fit: a branch-and-bound search.

Like groups are only counted, and so are like deployables, so their order plays no part.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from accel.model.scheduling import linear_relaxation
from accel.model.scheduling.linear_relaxation import ModeLimit, Pattern
from accel.model.scheduling.room_graph import Node, Room, RoomGraph, Units
from accel.model.scheduling.search_budget import StepBudget

Wanted = Counter[Units]
Loads = list[tuple[Units, ...]]
"""The groups that each deployable takes."""
Branch = dict[int, tuple[Room, tuple[Units, ...]]]
"""For some of the deployables, the groups that they take now, and the room that this leaves."""

WHOLE = 1e-3
"""An amount that is this near to a whole number is one."""
ROUNDINGS = 2
"""How many partly used patterns are each tried in full, before every possibility is."""


class BranchAndBound:
    def __init__(self, graph: RoomGraph, budget: StepBudget) -> None:
        self._graph, self._budget = graph, budget
        self._known: dict[object, Loads | None] = {}

    def distribute(
        self, rooms: Sequence[Room], wanted: Wanted, hints: Collection[Pattern] = ()
    ) -> Loads | None:
        """None if the groups do not fit. Parts that share no deployable are solved apart."""
        self._budget.spend(8 * len(wanted) * sum(map(len, set(rooms))) + 30 * len(rooms))
        loads: Loads = [()] * len(rooms)
        for numbers, kinds in self._parts(rooms, wanted):
            useful = {n: self._useful(rooms[n], kinds) for n in numbers}
            order = sorted(numbers, key=lambda n: (len(useful[n]), useful[n]))
            own = tuple(useful[n] for n in order)
            counts = Counter({each: wanted[each] for each in kinds})
            key = own, tuple(counts.items())
            if key not in self._known:
                self._known[key] = self._greedy(own, counts) or self._search(own, counts, hints)
            if (found := self._known[key]) is None:
                return None
            for number, load in zip(order, found, strict=True):
                loads[number] = load
        return loads

    def _parts(self, rooms: Sequence[Room], wanted: Wanted) -> list[tuple[set[int], list[Units]]]:
        """Deployables with the kinds of group that they can take, the largest kinds first."""
        parts: list[tuple[set[int], list[Units]]] = []
        for units in wanted:
            suited = {room for room in set(rooms) if self._graph.after(room, units)}
            homes, kinds = {n for n, room in enumerate(rooms) if room in suited}, [units]
            for joined in [each for each in parts if not each[0].isdisjoint(homes)]:
                parts.remove(joined)
                homes, kinds = homes | joined[0], kinds + joined[1]
            parts.append((homes, sorted(kinds, key=lambda each: (-len(each), each))))
        return sorted(parts, key=lambda part: len(part[0]))

    def _useful(self, room: Room, kinds: Sequence[Units]) -> Room:
        return tuple(n for n in room if any(self._graph.after((n,), units) for units in kinds))

    def _greedy(self, start: Sequence[Room], wanted: Wanted) -> Loads | None:
        """Each group takes the first deployable that has room. With only one, that is exact."""
        rooms = list(start)
        loads: Loads = [()] * len(rooms)
        for units in wanted.elements():
            for number, room in enumerate(rooms):
                self._budget.spend(6 * len(room))
                if after := self._graph.after(room, units):
                    rooms[number], loads[number] = after, (*loads[number], units)
                    break
            else:
                return None
        return loads

    def _search(
        self, rooms: Sequence[Room], wanted: Wanted, hints: Collection[Pattern]
    ) -> Loads | None:
        if len(rooms) < 2:
            return None
        relaxed = linear_relaxation.solve(self._graph, Counter(rooms), wanted, hints, self._budget)
        unlike = {room for room in rooms if len(room) > 1}
        if relaxed and not hints and len(unlike) > 1:
            # Branching on one of several unlike cards would only move a mode's share to the next.
            relaxed = self._with_whole_modes(Counter(rooms), wanted, relaxed, ())
        for branch in () if relaxed is None else self._branches(rooms, wanted, relaxed):
            left = [branch[n][0] if n in branch else room for n, room in enumerate(rooms)]
            rest = wanted - Counter(each for _, groups in branch.values() for each in groups)
            if (loads := self.distribute(left, rest, relaxed or ())) is not None:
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
        """A relaxation in which each mode has a whole number of deployables, if there is one."""
        totals: dict[str, float] = defaultdict(float)
        for pattern, amount in relaxed.items():
            if (mode := self._graph.mode(pattern.room, pattern.node)) is not None:
                totals[mode] += amount
        split = {mode: total for mode, total in totals.items() if WHOLE < total % 1 < 1 - WHOLE}
        if not split:
            return relaxed
        mode = min(split, key=lambda each: split[each] % 1)
        for limit in (
            ModeLimit(mode, int(split[mode]) + 1, True),
            ModeLimit(mode, int(split[mode]), False),
        ):
            more = (*limits, limit)
            found = linear_relaxation.solve(self._graph, rooms, wanted, relaxed, self._budget, more)
            if found and (found := self._with_whole_modes(rooms, wanted, found, more)):
                return found
        return None

    def _branches(
        self, rooms: Sequence[Room], wanted: Wanted, relaxed: Mapping[Pattern, float]
    ) -> Iterator[Branch]:
        """Guesses from the relaxation first, and then branches that leave out no possibility."""
        numbers: dict[Room, list[int]] = defaultdict(list)
        for number, room in enumerate(rooms):
            numbers[room].append(number)
        modes: dict[tuple[Room, Node], float] = defaultdict(float)
        for pattern, amount in relaxed.items():
            if len(pattern.room) > 1:
                modes[pattern.room, pattern.node] += amount
        if split := [each for each, amount in modes.items() if WHOLE < amount % 1 < 1 - WHOLE]:
            yield from _all_modes_rounded_up(numbers, modes)
            room, node = max(split, key=lambda each: modes[each] % 1)
            # Either more than `few` of these deployables start from the node, or at most `few` do.
            few = int(modes[room, node])
            yield dict.fromkeys(numbers[room][: few + 1], ((node,), ()))
            yield dict.fromkeys(numbers[room][few:], (tuple(n for n in room if n != node), ()))
            return
        yield from _all_modes_rounded_up(numbers, modes)

        ranked = sorted(relaxed, key=lambda pattern: -relaxed[pattern])
        whole = [each for each in ranked for _ in range(int(relaxed[each] + WHOLE))]
        partial = [[each] for each in ranked if relaxed[each] < 1 - WHOLE]
        for patterns in filter(None, (whole, *partial[:ROUNDINGS])):
            yield _filled(numbers, wanted, patterns)

        units = next(iter(wanted))
        for room, (number, *_) in numbers.items():
            if after := self._graph.after(room, units):
                yield {number: (after, (units,))}


def _all_modes_rounded_up(
    numbers: Mapping[Room, Sequence[int]], modes: Mapping[tuple[Room, Node], float]
) -> Iterator[Branch]:
    """Give each mode the deployables that the relaxation uses for it, if there are enough."""
    spare = {room: list(each) for room, each in numbers.items()}
    branch: Branch = {}
    for (room, node), amount in modes.items():
        for _ in range(math.ceil(amount - WHOLE)):
            if not spare[room]:
                return
            branch[spare[room].pop()] = (node,), ()
    if branch:
        yield branch


def _filled(
    numbers: Mapping[Room, Sequence[int]], wanted: Wanted, patterns: Sequence[Pattern]
) -> Branch:
    """Close one deployable for each pattern, with those of its groups that are still wanted."""
    spare = {room: list(each) for room, each in numbers.items()}
    branch: Branch = {}
    for pattern in patterns:
        taken = Counter(pattern.groups) & wanted
        if spare[pattern.room]:
            branch[spare[pattern.room].pop()] = (), tuple(taken.elements())
            wanted = wanted - taken
    return branch
