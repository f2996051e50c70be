"""Replays Alibaba's 2023 GPU trace, and fails if accel serves less of it than it should.

    ACCEL_SAMPLES=DIR python -m benchmarks.trace_replay [--seeds 5] [--requests 400]

A short stream goes through the whole service. The long ones use its index and planner in memory,
once those have given each of the short stream's tasks the same cards and slices.
"""

import argparse
import logging
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import mean

from benchmarks.trace_replay import baselines, placement, streams
from benchmarks.trace_replay.streams import Fleet, Served
from tests.support.rig import Rig

HOSTS = {"default": 120, "multigpu50": 150}
FIRST_SEED = 42
SERVICE_HOSTS = 8
SERVICE_LOAD = 3
"""A short stream ends before its long tasks have piled up, so it takes this to fill the hosts."""
TOLERANCES = {"default": 0.3, "multigpu50": 0}
"""By how many points of demand accel may trail the best other policy."""
LEAST_EIGHTS = {"default": 0, "multigpu50": 90}


def checked_planner(tasks, requests, needs_eights):
    """Return the policy in memory. Exit unless it places a short stream as the service does."""
    stream = streams.make_stream(tasks, SERVICE_HOSTS, FIRST_SEED, SERVICE_LOAD)
    stream = stream._replace(arrivals=stream.arrivals[:requests])
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Rig(Path(directory), config=placement.CONFIG)) as rig,
    ):
        service = placement.Service(rig, stream)
        policy = placement.Planner(rig.ledger, tasks)
        both = streams.play(stream, service), streams.play(stream, Fleet(stream, policy))
        placed, refused = Counter(), Counter()
        for number, (real, planned) in enumerate(zip(*both, strict=True)):
            if real != planned:
                sys.exit(
                    f"Task {number} went to {real} in the service, but in memory to {planned}."
                )
            (placed if real else refused)[stream.arrivals[number][2]] += 1
    print(
        f"  The service and the planner agree: they place {placed.total()} tasks and refuse "
        f"{refused.total()}, of which {placed[8]} and {refused[8]} are for 8 GPUs."
    )
    if not refused or (needs_eights and not (placed[8] and refused[8])):
        sys.exit("That stream is too short to show that they agree; raise --requests.")
    return policy


def compare(trace, options):
    """Print each policy's means over the same streams, and return the bounds that accel misses."""
    print(f"{trace}, {HOSTS[trace]} hosts at 90% load", flush=True)
    tasks = streams.read_tasks(trace)
    policies = {
        "random": None,
        "first fit": baselines.FirstFit(),
        "best fit": baselines.BestFit(),
        "FGD-like": baselines.FgdLike(tasks),
        "accel": checked_planner(tasks, options.requests, needs_eights=bool(LEAST_EIGHTS[trace])),
    }
    seeds = range(FIRST_SEED, FIRST_SEED + options.seeds)
    runs = [streams.make_stream(tasks, HOSTS[trace], seed) for seed in seeds]
    print(f"  {'% served':12}{'demand':>8}{'8-GPU tasks':>13}   demand by seed")
    means = {}
    for name, policy in policies.items():
        fleets = (Fleet(each, policy) if policy else baselines.RandomFleet(each) for each in runs)
        results = list(map(streams.measure, runs, fleets))
        means[name] = Served(*map(mean, zip(*results, strict=True)))
        by_seed = " ".join(f"{each.demand:.1f}" for each in results)
        print("  {:12}{:8.2f}{:13.2f}   {}".format(name, *means[name], by_seed), flush=True)

    accel = means.pop("accel")
    least = max(each.demand for each in means.values()) - TOLERANCES[trace]
    bounds = ("demand", accel.demand, least), ("8-GPU tasks", accel.eights, LEAST_EIGHTS[trace])
    return [
        f"On {trace}, accel serves {got:.2f}% of {what}, and should serve {bound:.2f}%."
        for what, got, bound in bounds
        if got < bound
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=400, help="through the whole service")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    if missed := [text for trace in HOSTS for text in compare(trace, options)]:
        sys.exit("\n".join(missed))


if __name__ == "__main__":
    main()
