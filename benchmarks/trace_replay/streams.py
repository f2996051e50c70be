"""Streams of tasks from the trace, and how much of one a policy serves.

The trace as timed never fills a fleet. So its tasks arrive in a Poisson stream, each with a
lifetime drawn from the trace. A task that is refused is lost.

The hosts have the trace's sizes, one NUMA node and no links: 120 for `default`, and 150 for
`multigpu50`. A share of a GPU is rounded up to a MIG profile of an A100, and a task for several
takes whole cards of one host. Every policy gets the same streams of three days, of which the first
is not counted.
"""

import csv
import heapq
import random
from statistics import mean
from typing import NamedTuple

from tests.support.samples import sample

DAY = 86_400
SLICES = 8
"""The memory slices of an A100."""
PROFILES = {
    "1g.5gb": (1, range(7)),
    "1g.10gb": (2, (0, 2, 4, 6)),
    "2g.10gb": (2, (0, 2, 4)),
    "3g.20gb": (4, (0, 4)),
    "4g.20gb": (4, (0,)),
}
"""The slices that each MIG profile takes, and where it may start."""
BY_SEVENTHS = "1g.5gb", "2g.10gb", "3g.20gb", "4g.20gb"
WHOLE = "whole", 0

# A task is a MIG profile, or a number of whole cards of one host. A unit is WHOLE, or a profile and
# its first slice. A card is a sorted tuple of units, and a host a tuple of cards. A move has the
# number of a card and a unit, for each of a task's units.


class Stream(NamedTuple):
    seed: int
    cards: list[int]
    """The number of cards of each host."""
    arrivals: list[tuple[float, float, int | str]]
    """Each task, after its start and its end."""


class Served(NamedTuple):
    """In per cent, after the first day."""

    demand: float
    eights: float


def read(name):
    with sample(f"traces/openb_{name}.csv").open() as file:
        return list(csv.DictReader(file))


def read_tasks(trace):
    """Return the trace's GPU tasks. A share of a GPU is rounded up to a MIG profile."""

    def task(cards, share):
        fitting = (name for n, name in enumerate(BY_SEVENTHS, 1) if share <= n / 7)
        return next(fitting, 1) if cards == 1 else cards

    asked = ((int(r["num_gpu"]), int(r["gpu_milli"]) / 1000) for r in read(f"pod_list_{trace}"))
    return [task(cards, share) for cards, share in asked if cards]


def slices_of(task):
    return PROFILES[task][0] if task in PROFILES else task * SLICES


def make_stream(tasks, hosts, seed, load=0.9, days=3):
    """Return a sample of the trace's hosts, and tasks that ask for `load` of their cards."""
    chance = random.Random(seed)
    cards = chance.sample([int(row["gpu"]) for row in read("node_list_gpu_node")], hosts)
    lifetimes = [
        min(int(row["deletion_time"]) - int(row["creation_time"]), DAY)
        for row in read("pod_list_default")
        if int(row["num_gpu"])
    ]
    rate = load * SLICES * sum(cards) / mean(map(slices_of, tasks)) / mean(lifetimes)
    arrivals, now = [], chance.expovariate(rate)
    while now < days * DAY:
        arrivals.append((now, now + chance.choice(lifetimes), chance.choice(tasks)))
        now += chance.expovariate(rate)
    return Stream(seed, cards, arrivals)


def play(stream, fleet):
    """Yield what `fleet.place` returns for each task, and release each task at its end."""
    running = []
    for number, (start, end, task) in enumerate(stream.arrivals):
        while running and running[0][0] <= start:
            fleet.release(heapq.heappop(running)[2])
        if placed := fleet.place(task):
            heapq.heappush(running, (end, number, placed))
        yield placed


def measure(stream, fleet):
    outcomes = zip(stream.arrivals, play(stream, fleet), strict=True)
    counted = [(task, bool(placed)) for (start, _, task), placed in outcomes if start >= DAY]
    served = sum(slices_of(task) for task, placed in counted if placed)
    return Served(
        100 * served / sum(slices_of(task) for task, _ in counted),
        100 * mean(placed for task, placed in counted if task == 8),
    )


def after(host, move):
    units = dict(move)
    return tuple(
        tuple(sorted((*card, units[n]))) if n in units else card for n, card in enumerate(host)
    )


class Fleet:
    """Hosts in memory. A task goes to the first of the hosts with the least `policy.key`.

    That is None for a host without room. `policy.move` then says where on the host it goes.
    """

    def __init__(self, stream, policy):
        self.hosts = [((),) * cards for cards in stream.cards]
        self.policy = policy
        self.closed = set()
        """The cards that are held back, each as its host's number and its own."""
        self._keys, self._changed = {}, {}

    def choose(self, keys):
        return min(keys.values())[1]

    def place(self, task):
        keys = self._keys.setdefault(task, {})
        for n in self._changed.get(task, range(len(self.hosts))):
            if (key := self.policy.key(self._open(n), task)) is None:
                keys.pop(n, None)
            else:
                keys[n] = key, n
        self._changed[task] = set()
        return self._place(self.choose(keys), task) if keys else None

    def place_on(self, task, usable):
        """Place a task on a host of these closed cards, which it may use."""
        keys = ((self.policy.key(self._open(n, usable), task), n) for n in {n for n, _ in usable})
        best = min((each for each in keys if each[0] is not None), default=None)
        return best and self._place(best[1], task, usable)

    def close(self, cards):
        changed, self.closed = self.closed ^ cards, cards
        for number, _ in changed:
            self._store(number, self.hosts[number])

    def _open(self, number, usable=()):
        """Return a host on which the closed cards look full."""
        host, closed = self.hosts[number], self.closed.difference(usable)
        if not closed:
            return host
        return tuple((WHOLE,) if (number, n) in closed else c for n, c in enumerate(host))

    def _place(self, number, task, usable=()):
        move = self.policy.move(self._open(number, usable), task)
        self._store(number, after(self.hosts[number], move))
        return number, move

    def release(self, placed):
        number, move = placed
        cards = enumerate(self.hosts[number])
        self._store(number, tuple(tuple(u for u in c if (n, u) not in move) for n, c in cards))

    def _store(self, number, host):
        self.hosts[number] = host
        for changed in self._changed.values():
            changed.add(number)
