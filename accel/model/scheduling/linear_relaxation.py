"""Packs groups as if a deployable could be split between several ways to fill it.

This is the linear relaxation of a cutting-stock problem, solved by the simplex method with column
generation (Gilmore and Gomory). If even it has no solution, the groups do not fit. If it has one,
that is nearly always close to a real one.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from accel.model.scheduling.room_graph import Node, Room, RoomGraph, Units
from accel.model.scheduling.search_budget import StepBudget

UNPLACED_COST = 10_000.0
"""The cost of leaving a group out. It outweighs that of all the deployables."""
EPSILON = 1e-7
MIN_GAIN = 1e-4
"""A smaller gain may be a rounding error."""


class Pattern(NamedTuple):
    """Groups that fit together on a deployable with this room, starting from one of its nodes."""

    room: Room
    node: Node
    groups: tuple[Units, ...]


class ModeLimit(NamedTuple):
    """A lower or upper bound on how many of the deployables that have a choice take this mode."""

    mode: str
    number: int
    at_least: bool


class Column(NamedTuple):
    """A variable of the linear program: a pattern, or the slack of one row."""

    cost: float
    rows: tuple[int, ...]
    """A row is repeated as often as the column counts in it."""
    pattern: Pattern | None = None
    sign: int = 1


def solve(
    graph: RoomGraph,
    rooms: Mapping[Room, int],
    wanted: Mapping[Units, int],
    hints: Iterable[Pattern],
    budget: StepBudget,
    limits: Sequence[ModeLimit] = (),
) -> dict[Pattern, float] | None:
    """Return how many deployables to fill with each pattern, or None if the groups cannot fit.

    The numbers may be fractions. It uses as few as it can of the deployables that have several
    nodes, such as idle cards. `hints` are the patterns of a similar problem.
    """
    # First the rows that must be reached, and then those that must not be exceeded.
    lower_bounds: dict[object, int] = {("groups", each): count for each, count in wanted.items()}
    lower_bounds |= {each: each.number for each in limits if each.at_least}
    upper_bounds: dict[object, int] = {("room", each): count for each, count in rooms.items()}
    upper_bounds |= {each: each.number for each in limits if not each.at_least}
    rows = {key: number for number, key in enumerate((*lower_bounds, *upper_bounds))}

    def limit_rows(room: Room, node: Node) -> list[int]:
        """Return the rows of the limits that count a deployable which starts from this node."""
        return [rows[each] for each in limits if graph.mode(room, node) == each.mode]

    def column(pattern: Pattern) -> Column:
        room, node, groups = pattern
        used = (rows["room", room], *limit_rows(room, node), *(rows["groups", g] for g in groups))
        return Column(float(len(room) > 1), used, pattern)

    # Asking for a little less, by different amounts, keeps the simplex method from cycling.
    totals = [count - EPSILON * (n + 1) for n, count in enumerate(lower_bounds.values())]
    totals += [count + EPSILON * (n + 1) for n, count in enumerate(upper_bounds.values())]
    start = [Column(UNPLACED_COST * (n < len(lower_bounds)), (n,)) for n in range(len(totals))]
    simplex = _Simplex(start, totals, budget)
    simplex.columns += [Column(0, (n,), sign=-1) for n in range(len(lower_bounds))]
    simplex.columns += map(column, _adapt_hints(hints, rooms, wanted))
    knapsack = _Knapsack(graph, rooms, wanted, budget)
    while simplex.optimize() > MIN_GAIN:
        prices = [max(0.0, each) for each in simplex.prices[: len(lower_bounds)]]
        prices += [min(0.0, each) for each in simplex.prices[len(lower_bounds) :]]
        values, fillings = knapsack.best(prices[: len(wanted)])
        # At any prices, what is asked cannot be worth more than all that the deployables can hold.
        held = sum(
            count * max(0, *(values[n] + sum(prices[r] for r in limit_rows(room, n)) for n in room))
            for room, count in rooms.items()
        )
        asked = sum(price * count for price, count in zip(prices, wanted.values(), strict=False))
        asked += sum(prices[rows[each]] * each.number for each in limits)
        if asked > held * (1 + EPSILON) + MIN_GAIN:
            return None
        found = (column(Pattern(room, node, fillings[node])) for room in rooms for node in room)
        better = [each for each in found if simplex.gain(each) > MIN_GAIN]
        if not better:
            break
        simplex.columns += better
    used = zip(simplex.basis, simplex.amounts, strict=True)
    return {each.pattern: amount for each, amount in used if each.pattern and amount > MIN_GAIN}


def _adapt_hints(
    hints: Iterable[Pattern], rooms: Iterable[Room], wanted: Mapping[Units, int]
) -> list[Pattern]:
    """Return the patterns without the groups that are no longer wanted, for each room they suit."""
    found: dict[Pattern, None] = {}
    for hint in hints:
        counts = Counter(hint.groups).items()
        kept = tuple(each for each, n in counts for _ in range(min(n, wanted.get(each, 0))))
        found |= {Pattern(r, hint.node, kept): None for r in rooms if kept and hint.node in r}
    return list(found)


class _Knapsack:
    """Finds the most valuable groups that fit together, for all nodes at once."""

    def __init__(
        self,
        graph: RoomGraph,
        rooms: Iterable[Room],
        wanted: Mapping[Units, int],
        budget: StepBudget,
    ) -> None:
        self._wanted, self._budget = wanted, budget
        self._edges: list[list[tuple[Node, Node]]] = []
        reached = {node for room in rooms for node in room}
        self._size = max(reached) + 1
        # A filling takes its groups in this order, so a later kind starts from more nodes.
        for units, count in wanted.items():
            edges, frontier = [], set(reached)
            for _ in range(count):
                new = [(node, to) for node in frontier for to in graph.after((node,), units)]
                budget.spend(6 * len(frontier) + 5 * len(new))
                edges += new
                frontier = {to for _, to in new} - reached
                reached |= frontier
            self._edges.append(sorted(edges, reverse=True))

    def best(self, prices: Sequence[float]) -> tuple[list[float], list[tuple[Units, ...]]]:
        """Return, by node, the greatest value at these prices, and the groups that reach it."""
        values = [0.0] * self._size
        fillings: list[tuple[Units, ...]] = [()] * self._size
        kinds = zip(self._wanted.items(), self._edges, prices, strict=True)
        for (units, count), edges, price in reversed(list(kinds)):
            # Edges go from the highest node down, so that each pass adds at most one group.
            for _ in range(count if price > EPSILON else 0):
                self._budget.spend(2 * len(edges) + 10)
                improved = False
                for node, to in edges:
                    if values[to] + price > values[node]:
                        values[node], fillings[node] = values[to] + price, (units, *fillings[to])
                        improved = True
                if not improved:
                    break
        return values, fillings


class _Simplex:
    """The revised simplex method. It starts from one unit column for each row."""

    def __init__(
        self, start: Sequence[Column], totals: Sequence[float], budget: StepBudget
    ) -> None:
        self._budget = budget
        self.basis, self.columns, self.amounts = list(start), list(start), list(totals)
        self.prices = [each.cost for each in start]
        self._inverse = [[float(row == n) for n in range(len(start))] for row in range(len(start))]

    def gain(self, column: Column) -> float:
        """Return by how much one unit of a column would lower the cost: minus its reduced cost."""
        return column.sign * sum(map(self.prices.__getitem__, column.rows)) - column.cost

    def optimize(self) -> float:
        """Lower the cost as far as the columns allow, and return it."""
        while True:
            self._budget.spend(6 * len(self.columns))
            price = self.prices.__getitem__
            gains = [sign * sum(map(price, rows)) - cost for cost, rows, _, sign in self.columns]
            best = max(gains)
            if best <= MIN_GAIN or not self._pivot(self.columns[gains.index(best)], best):
                return sum(c.cost * n for c, n in zip(self.basis, self.amounts, strict=True))

    def _pivot(self, column: Column, gain: float) -> bool:
        """Bring a column into the basis. Return False if no column can leave it."""
        rates = [column.sign * sum(map(row.__getitem__, column.rows)) for row in self._inverse]
        limits = [(self.amounts[n] / rate, n) for n, rate in enumerate(rates) if rate > EPSILON]
        if not limits:
            return False
        amount, leaving = min(limits)
        lead = [each / rates[leaving] for each in self._inverse[leaving]]
        terms = [(n, each) for n, each in enumerate(lead) if abs(each) > EPSILON**2]
        changed = [(n, rate) for n, rate in enumerate(rates) if abs(rate) > EPSILON**2]
        self._budget.spend(len(changed) * (len(terms) + 3) + 12 * len(rates))
        for number, rate in changed:
            row = self._inverse[number]
            for n, each in terms:
                row[n] -= rate * each
            self.amounts[number] -= rate * amount
        for n, each in terms:
            self.prices[n] -= gain * each
        self._inverse[leaving], self.amounts[leaving], self.basis[leaving] = lead, amount, column
        return True
