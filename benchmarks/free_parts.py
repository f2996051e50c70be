"""Fills an empty fleet with MIG-backed vGPUs through real Placement, with and without mixing.

The rig is that of `nova_replay`. Requests come one at a time, until they add up to the fleet.

They ask for 1, 2, 3 and 4 slices in the ratio 40:25:20:15, and each fetch may wait for a retype.
"""

import argparse
import random
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from accel.drivers.nvidia.offers import slice_position
from accel.model.hardware import Deployable
from benchmarks.nova_replay import CARDS, RETYPE_TIME, BootRequest, Replay, offer

HOSTS, SLICES = 4, 7
# An A100's profiles: compute slices, share of the requests, memory slices and first slices.
PROFILES = {
    "one": (1, 40, 1, range(7)),
    "two": (2, 25, 2, (0, 2, 4)),
    "three": (3, 20, 4, (0, 4)),
    "four": (4, 15, 4, (0,)),
}


def card(mixable):
    offers, counters = [], {}
    for kind, (*_, size, starts) in PROFILES.items():
        positions = tuple(slice_position(start, size) for start in reversed(starts))
        offers.append(replace(offer(kind), mode="" if mixable else kind, positions=positions))
        counters[kind] = len(starts)
    return Deployable(name="", offers=tuple(offers), counters=counters)


def fill(replay, seed):
    """The share of the compute slices that is bound, and the binds refused after a claim."""

    def pass_time(_seconds=None):
        replay.rig.seconds += RETYPE_TIME / 2
        replay.conduct()

    chance, capacity = random.Random(seed), HOSTS * CARDS * SLICES
    asked = served = refused = 0
    # A fetch waits for a retype, on the rig's clock.
    clock = SimpleNamespace(monotonic=lambda: replay.rig.seconds, sleep=pass_time)
    with mock.patch("accel.api.context.time", clock):
        while asked < capacity:
            pass_time()
            (kind,) = chance.choices(list(PROFILES), [each[1] for each in PROFILES.values()])
            _, provider, bound = replay.boot(BootRequest(asked, kind, ends=0))
            asked += PROFILES[kind][0]
            served += bound * PROFILES[kind][0]
            refused += bool(provider and not bound)
    return served / capacity, refused


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lab", type=Path, help="the OpenStack lab, installed; it need not be up")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("Types on a card  Filled  Refused after a claim")
    failed = False
    for name, mixable in (("several", True), ("one", False)):
        with ExitStack() as stack:
            fleet = {"hosts": HOSTS, "model": card(mixable), "wait": 2 * RETYPE_TIME}
            replay = Replay(stack, options.lab.absolute(), options.seed, **fleet)
            share, refused = fill(replay, options.seed)
        print(f"{name:15}  {share:6.1%}  {refused:21}", flush=True)
        failed |= bool(refused)
    sys.exit(failed)


if __name__ == "__main__":
    main()
