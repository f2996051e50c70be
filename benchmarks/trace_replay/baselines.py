"""The policies that accel is compared with. They follow Weng et al., "Beware of Fragmentation"."""

import random
from collections import Counter
from functools import cache

from benchmarks.trace_replay.streams import PROFILES, SLICES, WHOLE, Fleet, after


@cache
def covered(unit):
    profile, start = unit
    return frozenset(range(start, start + (SLICES if unit == WHOLE else PROFILES[profile][0])))


@cache
def free_slices(card):
    return SLICES - sum(len(covered(unit)) for unit in card)


@cache
def fitting_units(card, profile):
    units = ((profile, start) for start in PROFILES[profile][1])
    return [new for new in units if all(covered(new).isdisjoint(covered(u)) for u in card)]


def moves(host, task):
    """Return the ways to place a task. Idle cards are all alike, so only the first are taken."""
    if task in PROFILES:
        return [((n, unit),) for n, card in enumerate(host) for unit in fitting_units(card, task)]
    idle = [(n, WHOLE) for n, card in enumerate(host) if not card]
    return [tuple(idle[:task])] if task <= len(idle) else []


@cache
def choices_left(card):
    return sum(len(fitting_units(card, profile)) for profile in PROFILES)


def tightness(host, move):
    """Order moves by the fullest card, and then by the most MIG positions left on it."""
    number, _ = move[0]
    return free_slices(host[number]), -choices_left(after(host, move)[number])


class FirstFit:
    def __init__(self):
        self.key = cache(lambda host, task: self.order(host, task) if moves(host, task) else None)
        self.move = cache(self.best_move)

    def order(self, _host, _task):
        return 0

    def best_move(self, host, task):
        return moves(host, task)[0]


class BestFit(FirstFit):
    """The host with the fewest free slices."""

    def order(self, host, _task):
        return sum(map(free_slices, host))

    def best_move(self, host, task):
        return min(moves(host, task), key=lambda move: tightness(host, move))


class FgdLike(BestFit):
    """The move that adds least to the free slices that a typical task cannot use.

    It is told the mix of tasks in advance.
    """

    def __init__(self, tasks):
        super().__init__()
        self.shares = {task: count / len(tasks) for task, count in Counter(tasks).items()}
        self.expected_waste = cache(
            lambda host: sum(share * waste(host, task) for task, share in self.shares.items())
        )

    def growth(self, host, move):
        old, new = (self.expected_waste(tuple(sorted(h))) for h in (host, after(host, move)))
        return round(new - old, 9)

    def order(self, host, task):
        return self.growth(host, self.move(host, task)), super().order(host, task)

    def best_move(self, host, task):
        return min(moves(host, task), key=lambda m: (self.growth(host, m), tightness(host, m)))


def waste(host, task):
    """Return the host's free slices that this task could not use."""
    free = sum(map(free_slices, host))
    if task in PROFILES:
        return free - sum(usable_slices(card, task) for card in host)
    idle = host.count(())
    return free - SLICES * idle if task <= idle else free


@cache
def usable_slices(card, profile):
    return len(frozenset().union(*map(covered, fitting_units(card, profile))))


class RandomFleet(Fleet):
    """Any host with room, and any place on it."""

    def __init__(self, stream):
        super().__init__(stream, FirstFit())
        self._chance = random.Random(stream.seed)
        self.policy.move = lambda host, task: self._chance.choice(moves(host, task))

    def choose(self, keys):
        return self._chance.choice(sorted(keys))
