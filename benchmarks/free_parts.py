"""Replays small tasks against real Placement, on cards whose types can mix and on ones that cannot.

The rig is that of `nova_replay`.
"""

import argparse
import random
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.nova_replay import CARDS, SLICES, UNITS, BootRequest, Replay

HOSTS, LOAD = 2, 0.9
SHARES = {"eighth": 60, "quarter": 25, "half": 15}
PACE = 4
"""The seconds between two requests."""


def workload(seed, count):
    chance = random.Random(seed)
    mean_size = sum(share / UNITS[kind] for kind, share in SHARES.items()) / sum(SHARES.values())
    lifetime = LOAD * HOSTS * CARDS / mean_size
    kinds = chance.choices(list(SHARES), list(SHARES.values()), k=count)
    return [
        BootRequest(PACE * n, kind, PACE * (n + max(1, round(chance.expovariate(1 / lifetime)))))
        for n, kind in enumerate(kinds)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lab", type=Path, help="the OpenStack lab, installed; it need not be up")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--requests", type=int, default=400)
    options = parser.parse_args()
    boots, failed = workload(options.seed, options.requests), False
    asked = sum(SLICES // UNITS[boot.type] for boot in boots)
    print("Types on a card  Served  Of the slices  Over-allocated  Refused after a claim")
    for name, mixable in (("several", True), ("one", False)):
        with ExitStack() as stack:
            lab = options.lab.absolute()
            count = Replay(stack, lab, options.seed, hosts=HOSTS, mixable=mixable).run(boots)
        share, over, refused = count["slices"] / asked, count["over-allocated"], count["refused"]
        print(f"{name:15}  {count['served']:6}  {share:13.1%}  {over:14}  {refused:21}", flush=True)
        failed |= bool(over or refused)
    sys.exit(failed)


if __name__ == "__main__":
    main()
