"""Chooses at most one option at each leaf of a tree, at the least cost, by dynamic programming.

Beside each option's own cost there are terms, which depend on sums over a set of leaves. The
search joins subtrees from the bottom up, and keeps only the cheapest choice for each combination
of the sums that are still open. A term is settled once all its leaves have been joined, so the
tables stay small where terms follow the tree. It knows nothing of devices.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from accel.model.scheduling.search_budget import StepBudget

Tallies = Mapping[Hashable, int]
Picks = tuple[tuple[str, int], ...]
"""The leaves that are used, each with the index of its option."""

BITS = 12
"""For each sum, in an integer that packs several. The highest bit is kept free for comparisons."""
TOP_BIT = 1 << BITS - 1


class Option(NamedTuple):
    cost: int
    tallies: Tallies
    """What it adds to each sum."""


@dataclass(frozen=True)
class Term:
    """A cost that depends on the sums of some tallies over some leaves."""

    leaves: frozenset[str]
    keys: Sequence[Hashable]
    cost: Callable[[Tallies], int | None]
    """It gives None for sums that are not allowed."""
    _known: dict[int, int | None] = field(default_factory=dict)

    def cost_of(self, sums: int, budget: StepBudget) -> int | None:
        """Return the cost of these packed sums, which is remembered for later searches."""
        if sums not in self._known:
            budget.spend(40 + 5 * len(self.keys) ** 2)
            tallies = {key: sums >> BITS * n & TOP_BIT - 1 for n, key in enumerate(self.keys)}
            self._known[sums] = self.cost(tallies)
        return self._known[sums]


class _Table(NamedTuple):
    """The cheapest choices among some of the leaves."""

    leaves: int
    """A bit for each."""
    capacity: Sequence[int]
    """The most that they can add to each wanted sum."""
    rows: dict[int, dict[int, tuple[int, Picks]]]
    """By the packed wanted sums, and then by the packed sums of the open terms."""


class _OpenTerm(NamedTuple):
    term: Term
    leaves: int
    shift: int
    mask: int


def cheapest(
    options: Mapping[str, Sequence[Option]],
    paths: Mapping[str, Sequence[Hashable]],
    wanted: Tallies,
    terms: Sequence[Term],
    budget: StepBudget,
) -> tuple[int, Picks] | None:
    """Return the cost and picks of the cheapest choice whose sums are `wanted`, if there is one.

    `paths` leads from the root to each leaf. Raise OutOfSteps if the budget is spent.
    """
    search = _Search({name: each for name, each in options.items() if each}, wanted, budget)
    if any(has < needs for has, needs in zip(search.capacity, wanted.values(), strict=True)):
        return None
    fixed = [each.cost_of(0, budget) for each in terms if each.leaves.isdisjoint(search.options)]
    if None in fixed:
        return None
    search.open_terms([each for each in terms if not each.leaves.isdisjoint(search.options)])
    rows = search.subtree(list(search.options), paths, 0).rows
    found = rows.get(_pack(list(wanted.values())), {}).get(0)
    return found and (found[0] + sum(filter(None, fixed)), found[1])


class _Search:
    def __init__(
        self, options: Mapping[str, Sequence[Option]], wanted: Tallies, budget: StepBudget
    ) -> None:
        self.options, self._wanted, self._budget = options, wanted, budget
        self._capacities = {
            name: [max(each.tallies.get(key, 0) for each in own) for key in wanted]
            for name, own in options.items()
        }
        self.capacity = [
            sum(each[n] for each in self._capacities.values()) for n in range(len(wanted))
        ]
        self._bits = {name: 1 << number for number, name in enumerate(options)}
        self._top_bits = _pack([TOP_BIT] * len(wanted))
        self._headroom = _pack([TOP_BIT - 1 - each for each in wanted.values()])
        self._open: list[_OpenTerm] = []
        self._units: dict[str, dict[Hashable, int]] = {name: defaultdict(int) for name in options}
        """For each leaf, what one of a tally adds to the packed sums of its terms."""

    def open_terms(self, terms: Sequence[Term]) -> None:
        """Give each term its bits in the packed sums."""
        shift = 0
        for term in terms:
            leaves = term.leaves & self._bits.keys()
            for name in leaves:
                for number, key in enumerate(term.keys):
                    self._units[name][key] += 1 << shift + BITS * number
            width = BITS * len(term.keys)
            mask = (1 << width) - 1 << shift
            self._open.append(_OpenTerm(term, sum(self._bits[n] for n in leaves), shift, mask))
            self._budget.spend(10 + 3 * len(leaves) * len(term.keys))
            shift += width

    def subtree(
        self, names: Sequence[str], paths: Mapping[str, Sequence[Hashable]], depth: int
    ) -> _Table:
        """Return the table for these leaves, whose paths are the same down to `depth`."""
        if len(names) == 1:
            return self._settle(self._leaf(names[0]))
        branches: dict[Hashable, list[str]] = defaultdict(list)
        for name in names:
            branches[paths[name][depth] if depth < len(paths[name]) else (name,)].append(name)
        tables = (self.subtree(each, paths, depth + 1) for each in branches.values())
        return functools.reduce(lambda one, other: self._settle(self._join(one, other)), tables)

    def _leaf(self, name: str) -> _Table:
        rows: dict[int, dict[int, tuple[int, Picks]]] = {0: {0: (0, ())}}
        units = self._units[name]
        for index, (cost, tallies) in enumerate(self.options[name]):
            counts = _pack([tallies.get(key, 0) for key in self._wanted])
            sums = sum(amount * units[key] for key, amount in tallies.items())
            _keep_cheaper(rows.setdefault(counts, {}), sums, cost, ((name, index),))
        return _Table(self._bits[name], self._capacities[name], rows)

    def _join(self, one: _Table, other: _Table) -> _Table:
        """Combine two tables. Drop what has too much, or too little for the rest to make up."""
        capacity = [a + b for a, b in zip(one.capacity, other.capacity, strict=True)]
        amounts = zip(self._wanted.values(), self.capacity, capacity, strict=True)
        least = _pack([max(0, wanted - (total - here)) for wanted, total, here in amounts])
        top_bits, headroom, lift = self._top_bits, self._headroom, self._top_bits - least
        rows: dict[int, dict[int, tuple[int, Picks]]] = defaultdict(dict)
        for some, left in one.rows.items():
            operations = len(other.rows)
            for more, right in other.rows.items():
                counts = some + more
                if (counts + headroom) & top_bits or (counts + lift) & top_bits != top_bits:
                    continue
                operations += 5 * len(left) * len(right)
                row = rows[counts]
                for sums, (cost, picks) in left.items():
                    for added, (extra, further) in right.items():
                        _keep_cheaper(row, sums + added, cost + extra, picks + further)
            self._budget.spend(operations)
        return _Table(one.leaves | other.leaves, capacity, rows)

    def _settle(self, table: _Table) -> _Table:
        """Add the cost of the open terms whose leaves are all in the table, and drop their sums."""
        due = [each for each in self._open if not each.leaves & ~table.leaves]
        if not due:
            return table
        self._open = [each for each in self._open if each.leaves & ~table.leaves]
        mask = sum(each.mask for each in due)

        extras: dict[int, int | None] = {}
        rows: dict[int, dict[int, tuple[int, Picks]]] = defaultdict(dict)
        for counts, row in table.rows.items():
            self._budget.spend(len(row) * (8 + 2 * len(due)))
            for sums, (cost, picks) in row.items():
                if (settled := sums & mask) not in extras:
                    costs = [d.term.cost_of((sums & d.mask) >> d.shift, self._budget) for d in due]
                    extras[settled] = None if None in costs else sum(filter(None, costs))
                if (extra := extras[settled]) is not None:
                    _keep_cheaper(rows[counts], sums & ~mask, cost + extra, picks)
        return table._replace(rows=rows)


def _keep_cheaper(row: dict[int, tuple[int, Picks]], sums: int, cost: int, picks: Picks) -> None:
    if sums not in row or cost < row[sums][0]:
        row[sums] = cost, picks


def _pack(numbers: Sequence[int]) -> int:
    return sum(number << BITS * index for index, number in enumerate(numbers))
