"""Runs a range of seeds in several processes, and says how to replay those that fail."""

import argparse
import gc
import multiprocessing
import os
import time
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from tests.simulation import boards, sabotage
from tests.simulation.scheduler import Violation
from tests.simulation.shared_services import SharedServices
from tests.simulation.world import STEPS, World

BATCH = 5


@dataclass
class Result:
    seed: int
    steps: int
    counts: Counter
    failure: str | None = None
    promise: int | None = None

    def __str__(self):
        replay = f"make simulate FIRST={self.seed} SEEDS=1 TRACE=1"
        return f"Seed {self.seed} fails at step {self.steps}: {self.failure}\n  Replay: {replay}"


def run_seed(services, seed, steps=STEPS, say=None, focus=None):
    on_boards = boards.Module in focus.kinds if focus else seed % boards.EVERY == boards.EVERY - 1
    world = (boards.BoardWorld if on_boards else World)(services, seed, say, focus)
    failure = promise = None
    try:
        world.run(steps)
    except (Violation, Exception) as error:
        promise = getattr(error, "promise", None)
        failure = str(error) if promise else f"an unexpected error: {error!r}"
        if say and (error.__cause__ or not promise):
            say(traceback.format_exc())
    return Result(seed, world.scheduler.steps, world.scheduler.counts, failure, promise)


def _run_batches(options, batches, results):
    with SharedServices() as services, ExitStack() as stack:
        focus = sabotage.FOCUS.get(options.without)
        if options.without:
            stack.enter_context(sabotage.without(options.without))
        gc.freeze()
        gc.set_threshold(50_000)
        say = partial(print, flush=True) if options.trace else None
        for batch in iter(batches.get, None):
            results.put([run_seed(services, seed, options.steps, say, focus) for seed in batch])


def _results(options):
    seeds = range(options.first, options.first + options.seeds)
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    waiting, done = multiprocessing.Queue(), multiprocessing.Queue()
    workers = [
        multiprocessing.Process(target=_run_batches, args=(options, waiting, done), daemon=True)
        for _ in range(min(options.jobs, len(batches)))
    ]
    for worker in workers:
        worker.start()
    for batch in (*batches, *[None] * len(workers)):
        waiting.put(batch)
    for _ in batches:
        while done.empty():
            if any(worker.exitcode for worker in workers):
                waiting.cancel_join_thread()
                raise SystemExit("A worker has died.")
            time.sleep(0.1)
        yield from done.get()
    for worker in workers:
        worker.join()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=STEPS, help="before the faults stop")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--trace", action="store_true", help="print each step")
    parser.add_argument("--without", choices=sabotage.SAFEGUARDS, help="remove a safeguard")
    options = parser.parse_args()

    began, steps, counts, failed = time.monotonic(), [], Counter(), []
    for result in _results(options):
        steps.append(result.steps)
        counts += result.counts
        if result.failure:
            failed.append(result.seed)
            extras = f" WITHOUT={options.without}" * bool(options.without)
            print(
                f"{result}{extras}{f' STEPS={options.steps}' * (options.steps != STEPS)}",
                flush=True,
            )
        if len(steps) % 250 == 0:
            seconds = time.monotonic() - began
            print(f"{len(steps)} seeds, {len(failed)} failed, {seconds:.0f} s", flush=True)
    for fault, count in sorted(counts.items()):
        print(f"{count:9} {fault}")
    print(
        f"{len(steps)} seeds, {sum(steps)} steps (fewest {min(steps, default=0)}), "
        f"{time.monotonic() - began:.0f} s, {sum(os.times()[:4]):.0f} CPU-seconds"
    )
    print(f"Failed: {' '.join(map(str, sorted(failed)))}" if failed else "All passed.")
    return bool(failed)
