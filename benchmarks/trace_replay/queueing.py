"""Replays the trace at full load with accel's queue, with a strict one, and with none.

    ACCEL_SAMPLES=DIR python -m benchmarks.trace_replay.queueing [--seeds 5]

The order, the holds and the placement are decided by accel's own functions, with the default
options. The database, the conductor and the clock are simulated: a task starts the moment that it
fits, and holds are reviewed every `REVIEW_INTERVAL` and when a large request is served. The trace
has no projects, so tasks are dealt to `PROJECTS` at random. None has a quota.

A task that still waits when arrivals end is not served. At this load the fleet cannot keep up, so
small tasks wait longer each day.
"""

import argparse
import heapq
import logging
import random
import sys
import tempfile
from collections import Counter, defaultdict, deque
from contextlib import closing
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import mean, median, quantiles
from typing import NamedTuple

from accel.model.sharing import holding_back, queue_order
from accel.model.sharing.holding_back import Hold, HostLoad, QueueOptions
from accel.model.sharing.holdings import Holdings
from accel.model.sharing.queue_order import Waiting
from accel.model.sharing.quota import Units
from benchmarks.trace_replay import placement, streams
from benchmarks.trace_replay.__main__ import HOSTS
from benchmarks.trace_replay.streams import DAY, PROFILES, SLICES, Fleet, slices_of
from tests.support.rig import Rig

FIRST_SEED = 1001
"""The policy was tuned on other streams. Tune on these, and their figures mean little."""
DAYS = 3
PROJECTS = 1, 8
REVIEW_INTERVAL = 300
LEAST_EIGHTS = 90
MOST_POINTS_LOST = 5
SIZES = "slice", 1, 2, 4, 8
EPOCH = datetime(2030, 1, 1)


class Outcome(NamedTuple):
    """After the first day, and until the arrivals end."""

    bound: float
    """The mean part of the fleet that tasks have, in per cent."""
    waits: dict[object, list[float | None]]
    """By size, the seconds that each task waited. None for one that was not served."""

    def served(self, size):
        return 100 * mean(wait is not None for wait in self.waits[size])


class NoQueue:
    """Plays a stream. A task that does not fit when it arrives is lost."""

    def __init__(self, stream, planner, options):
        self.stream, self.planner, self.options = stream, planner, options
        self.fleet = Fleet(stream, planner)
        self.now, self.starts, self._running = 0.0, {}, []

    def run(self):
        for number, (arrival, _, _) in enumerate(self.stream.arrivals):
            while self._running and self._running[0][0] <= arrival:
                self.now, ended, placed = heapq.heappop(self._running)
                self.end(ended, placed)
                self.serve()
            self.now = arrival
            self.arrive(number)
            self.serve()
        return self._outcome()

    def task(self, number):
        return self.stream.arrivals[number][2]

    def has_expired(self, number):
        return self.now >= self.stream.arrivals[number][0] + self.options.timeout

    def start(self, number, placed):
        arrival, end, _ = self.stream.arrivals[number]
        self.starts[number] = self.now
        heapq.heappush(self._running, (self.now + end - arrival, number, placed))

    def end(self, _number, placed):
        self.fleet.release(placed)

    def arrive(self, number):
        if placed := self.fleet.place(self.task(number)):
            self.start(number, placed)

    def serve(self):
        pass

    def _outcome(self):
        used, waits = 0, defaultdict(list)
        for number, (arrival, end, task) in enumerate(self.stream.arrivals):
            start = self.starts.get(number)
            if start is not None:
                seconds = min(start + end - arrival, DAYS * DAY) - max(start, DAY)
                used += slices_of(task) * max(0, seconds)
            if arrival >= DAY:
                waits["slice" if task in PROFILES else task].append(start and start - arrival)
        return Outcome(100 * used / (SLICES * sum(self.stream.cards) * (DAYS - 1) * DAY), waits)


class FirstComeFirstServed(NoQueue):
    """No task starts before an older one."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._queue = deque()
        self.arrive = self._queue.append

    def serve(self):
        while self._queue:
            if not self.has_expired(self._queue[0]):
                if not (placed := self.fleet.place(self.task(self._queue[0]))):
                    return
                self.start(self._queue[0], placed)
            self._queue.popleft()


class AccelQueue(NoQueue):
    """What `QueueServer` and `HoldKeeper` do. A card is known by its host's number and its own."""

    def __init__(self, projects, *arguments):
        super().__init__(*arguments)
        chance = random.Random(self.stream.seed)
        self._projects = [str(chance.randrange(projects)) for _ in self.stream.arrivals]
        self._lines, self._holds, self._open_until = defaultdict(deque), {}, defaultdict(dict)
        self._shares, self._held = {}, Counter()
        self._began, self._cards = defaultdict(dict), sum(self.stream.cards)
        self._reviewed_at, self._freed, self._new_lines = 0, set(), []
        self._tasks = {task for _, _, task in self.stream.arrivals}

    def arrive(self, number):
        task, project = self.task(number), self._projects[number]
        queued = sum(len(self._lines.get((project, each), ())) for each in self._tasks)
        if queued < self.options.max_per_project:
            waiting = Waiting(number, "", project, task, self.planner.size(task))
            if not (line := self._lines[waiting.line]):
                self._new_lines.append(line)
            line.append(waiting)

    def start(self, number, placed):
        super().start(number, placed)
        self._began[placed[0]][number] = [self.now] * len(placed[1])
        self._count(number, 1)

    def end(self, number, placed):
        super().end(number, placed)
        del self._began[placed[0]][number]
        self._count(number, -1)
        self._freed.add(placed[0])

    def _count(self, number, sign):
        project = self._projects[number]
        self._held[project] += sign * slices_of(self.task(number))
        held = Holdings([Units("PGPU", "", self._held[project] / SLICES)])
        self._shares[project] = queue_order.quota_share(held, None, self._cards)

    def serve(self):
        while self._serve_lines() or self.now >= self._reviewed_at + REVIEW_INTERVAL:
            self._review()

    def _serve_lines(self):
        """Start all that fits, in order. Return whether a large request with a hold has left."""
        hosts, due = [self.fleet.hosts[n] for n in self._freed], self._new_lines
        self._freed, self._new_lines, holder_left = set(), [], False
        if hosts:
            fitting = {t for t in self._tasks if any(self.planner.key(h, t) for h in hosts)}
            due += [line for key, line in self._lines.items() if line and key[1] in fitting]
        without_room = set()
        while due := [each for each in due if each]:
            key = partial(queue_order.serving_key, self._shares, self._holders())
            due.sort(key=lambda line, key=key: key(line[0]), reverse=True)
            while due and not (
                self.has_expired(due[-1][0].id) or self._try(due[-1][0], without_room)
            ):
                due.pop()
            if due and (left := due[-1].popleft()).id in self._holds:
                holder_left |= left.size > 1
                if left.size <= 1:
                    self._close(self.fleet.closed - self._holds.pop(left.id).cards)
        return holder_left

    def _try(self, waiting, without_room):
        task = waiting.shape
        if task in without_room:
            return False
        if not (placed := self.fleet.place(task)):
            holds = self._holds.values()
            holders = [h.holder for h in holds if self.planner.key(self.fleet.hosts[h.host], task)]
            usable = queue_order.usable_holds(self._shares, waiting, holders)
            placed = self.fleet.place_on(task, [c for e in usable for c in self._holds[e.id].cards])
            if not holders:
                without_room.add(task)
        if placed:
            self.start(waiting.id, placed)
        return bool(placed)

    def _holders(self):
        return [each.holder for each in self._holds.values()]

    def _load(self, number):
        host, most = self.fleet.hosts[number], holding_back.LONGEST_COUNTED_AGE
        ages = [min(self.now - t, most) for task in self._began[number].values() for t in task]
        busy, instances = len(host) - host.count(()), len(self._began[number])
        ran_out = sum(self.now < end for end in self._open_until[number].values())
        return HostLoad(number, len(host), busy, instances, len(ages), sum(ages), ran_out)

    def _close(self, cards):
        self._freed.update(host for host, _ in cards ^ self.fleet.closed)
        self.fleet.close(cards)

    def _review(self):
        self._reviewed_at, now = self.now, EPOCH + timedelta(seconds=self.now)
        old, new = {}, {}
        for number, hold in self._holds.items():
            if number in self.starts:
                continue
            if hold.until > now:
                old[number] = hold
            else:
                end = self.now + self.options.hold_time
                self._open_until[hold.host] |= dict.fromkeys(hold.cards, end)
        loads = list(map(self._load, range(len(self.fleet.hosts))))
        heap = sorted((line[0], 0) for line in self._lines.values() if line)
        while heap:
            waiting, place = heapq.heappop(heap)
            if hold := self._choose(waiting, loads, old, new.values(), now):
                new = {n: each for n, each in new.items() if each.cards.isdisjoint(hold.cards)}
                new[waiting.id] = hold
                if place + 1 < len(line := self._lines[waiting.line]):
                    heapq.heappush(heap, (line[place + 1], place + 1))
        self._holds = new
        self._close({card for hold in new.values() for card in hold.cards})

    def _choose(self, waiting, loads, old, older, now):
        hosts = holding_back.large_enough(loads, waiting.size)
        stronger = partial(holding_back.stronger_holds, self._shares, waiting)
        if not holding_back.may_hold(self.options, waiting, hosts, older := stronger(older)):
            return None
        current = old.get(waiting.id)
        others = older + stronger(each for each in old.values() if each.holder.id > waiting.id)
        taken = {card for hold in others for card in hold.cards}
        for host in holding_back.rank_hosts(waiting, hosts, others, current):
            free = {n: c for n, c in enumerate(self.fleet.hosts[host]) if (host, n) not in taken}
            closed = tuple((host, n) in self.fleet.closed for n in free)
            if chosen := self.planner.cards_to_hold(tuple(free.values()), closed, waiting.shape):
                cards = frozenset((host, list(free)[n]) for n in chosen)
                until = (
                    current.until if current else now + timedelta(seconds=self.options.hold_time)
                )
                ends = {card: each.until for each in old.values() for card in each.cards & cards}
                if len(ends) == len(cards):
                    until = min(until, max(ends.values()))
                return Hold(waiting, host, cards, until)
        return None


def show(name, outcomes):
    def waits(size):
        hours = [w / 3600 for each in outcomes for w in each.waits[size] if w is not None]
        return f"{median(hours):.1f} /{quantiles(hours, n=20)[-1]:5.1f}" if hours[1:] else "-"

    served = " ".join(f"{each.served(8):.0f}" for each in outcomes)
    print(
        f"{name:26}{mean(each.bound for each in outcomes):7.1f}"
        f"{mean(each.served(1) for each in outcomes):8.1f}"
        f"{mean(each.served(8) for each in outcomes):8.1f}"
        f"{''.join(f'{waits(size):>12}' for size in SIZES)}   {served}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().seeds)
    logging.disable(logging.WARNING)
    tasks = streams.read_tasks("default")
    runs = [streams.make_stream(tasks, HOSTS["default"], seed, 1, DAYS) for seed in seeds]
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Rig(Path(directory), config=placement.CONFIG)) as rig,
    ):
        placement.Service(rig, runs[0]._replace(cards=[1]))
        planner = placement.Planner(rig.ledger, tasks)
        options = QueueOptions(**rig.conf("controller").queue)

    print(f"default, {HOSTS['default']} hosts at 100% load")
    print(f"{'':26}{'% bound':>7}{'% served':>16}   hours waited: median / 95th percentile")
    print(f"{'':33}{'1 GPU':>8}{'8 GPUs':>8}{''.join(f'{s:>12}' for s in SIZES)}   8 GPUs by seed")
    policies = {"no queue": NoQueue, "first come, first served": FirstComeFirstServed}
    ours = {f"accel, projects: {n}": partial(AccelQueue, n) for n in PROJECTS}
    results = {}
    for name, policy in (policies | ours).items():
        results[name] = [policy(each, planner, options).run() for each in runs]
        show(name, results[name])
    least = mean(each.bound for each in results["no queue"]) - MOST_POINTS_LOST
    for name in ours:
        if mean(each.served(8) for each in results[name]) < LEAST_EIGHTS:
            sys.exit(f"{name}: under {LEAST_EIGHTS}% of the 8-GPU tasks are served.")
        if mean(each.bound for each in results[name]) < least:
            sys.exit(f"{name}: under {least:.1f}% of the fleet is bound.")


if __name__ == "__main__":
    main()
