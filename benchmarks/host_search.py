"""How the time of `POST /v2/bindings` depends on the size of the fleet.

    python -m benchmarks.host_search [--deployables 80000] [--fleet gpus] [--fill idle]

Requests go straight into the WSGI application, and nothing waits for an agent. It fails if
a bind or a refusal takes more than twice as long in the large fleet as in the small one.

The two fleets take turns on MariaDB, and the ratio is that of the medians. The large one is made of
copies of four hosts, and a bind plans on only one of several identical hosts, so a ratio can be
below 1.

The GPU servers have eight cards and eight NICs, with partitions, NVSwitches, NVLink pairs or no
links. Their profiles, eight of which are refused, use `GPU`, counts, models, memory and each
affinity. When the fill is scattered, every second card is taken on all hosts but one. `--fleet
vgpus` has hosts of vGPUs and FPGAs.

The ranges of the ratios over the GPU servers' profiles, on two shared AMD EPYC cores:

    Fill          Binds          Refusals
    Idle          0.58 to 1.22   0.60 to 1.25
    Half full     0.63 to 1.16   0.57 to 1.16
    Scattered     0.68 to 1.13   0.57 to 1.16
    Nearly full   0.54 to 1.10   0.60 to 1.13
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from statistics import median

from tests.support import fleet, gpu_fleet
from tests.support.rig import Rig
from tests.support.servers import scratch_database

CONFIG = "[agent]\nenabled_drivers = mdev_driver, intel_fpga_driver\n"
SMALL_FLEET = 80
"""In deployables."""
MAX_RATIO = 2
# How each fleet is built, the deployables of one host, and the profile to explain.
FLEETS = {"vgpus": (fleet, 8, "a trait"), "gpus": (gpu_fleet, 16, "a card")}


class Fleet:
    def __init__(self, stack, database_url, hosts, fill, kind=fleet):
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.rig = stack.enter_context(closing(Rig(directory, database_url, CONFIG)))
        kind.build(self.rig, hosts, fill)
        self.profiles = kind.PROFILES
        self.names = {k: self.rig.api.profile(*groups) for k, (groups, _) in kind.PROFILES.items()}
        for case in kind.PROFILES:  # The first time, its statements are compiled.
            self.bind(case)

    def bind(self, case):
        start = time.perf_counter()
        reply = fleet.try_bind(self.rig, self.names[case])
        seconds = time.perf_counter() - start
        assert reply.status == self.profiles[case][1], (case, reply.body)
        fleet.undo(self.rig, reply)
        return seconds

    def explain(self, case):
        start = time.perf_counter()
        self.rig.api.get(f"/v2/candidates?device_profile_name={self.names[case]}")
        return time.perf_counter() - start

    def score(self, case, providers):
        body = {"device_profile_names": [self.names[case]], "allocations": [[p] for p in providers]}
        start = time.perf_counter()
        self.rig.api.expect(200, "POST", "/v2/candidates", body)
        return time.perf_counter() - start


def measure(database_url: str, hosts: int) -> float:
    """The median seconds of the binds that succeed, in a half-full fleet. The database is empty."""
    granted = [case for case, (_, status) in fleet.PROFILES.items() if status == 202]
    with ExitStack() as stack:
        made = Fleet(stack, database_url, hosts, "half full")
        return median(made.bind(case) for _ in range(15) for case in granted)


def compare(server, name, deployables, fill, rounds):
    """Print the times in a small and a large fleet, and return the cases above MAX_RATIO."""
    kind, per_host, explained = FLEETS[name]
    too_slow = []
    with ExitStack() as stack:
        # Beside the copies of its templates, a fleet has one last host.
        sizes = SMALL_FLEET // per_host, deployables // per_host + 1
        scratch = (nullcontext() if server == "sqlite" else scratch_database(server) for _ in sizes)
        urls = [stack.enter_context(each) for each in scratch]
        small, large = (Fleet(stack, u, n, fill, kind) for u, n in zip(urls, sizes, strict=True))
        print(f"\n{f'{name}, {fill}':28}{sizes[0]:>6} hosts{sizes[1]:>6} hosts   ratio")
        for case in kind.PROFILES:
            pairs = [(small.bind(case), large.bind(case)) for _ in range(rounds)]
            few, many = (1000 * median(times) for times in zip(*pairs, strict=True))
            print(f"{case:28}{few:9.1f} ms{many:9.1f} ms{many / few:8.2f}", flush=True)
            if many > MAX_RATIO * few:
                too_slow.append(f"{name}, {fill}, {case}: {many / few:.2f} times as long.")
        few, many = (median(f.explain(explained) for _ in range(3)) for f in (small, large))
        print(f"{'explain':28}{1000 * few:9.1f} ms{1000 * many:9.1f} ms")
        providers = [each["rp_uuid"] for each in large.rig.api.all("deployables")]
        seconds = median(large.score(explained, providers) for _ in range(3))
        print(f"{f'score {len(providers)} candidates':40}{1000 * seconds:9.1f} ms")
    return too_slow


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--deployables", type=int, default=80_000)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument(
        "--database", default="mariadb", choices=["mariadb", "postgresql", "sqlite"]
    )
    parser.add_argument("--fleet", action="append", choices=FLEETS)
    parser.add_argument("--fill", action="append", choices=gpu_fleet.FILLS)
    options = parser.parse_args()
    too_slow = []
    for name in options.fleet or FLEETS:
        for fill in FLEETS[name][0].FILLS:
            if not options.fill or fill in options.fill:
                size, rounds = options.deployables, options.rounds
                too_slow += compare(options.database, name, size, fill, rounds)
    if too_slow:
        sys.exit("\n".join(too_slow))


if __name__ == "__main__":
    main()
