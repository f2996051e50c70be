"""How the time of `POST /v2/bindings` depends on the size of the fleet.

    python -m benchmarks.host_search [--hosts 10000] [--database mariadb] [--fill idle]

Requests go straight into the WSGI application, and nothing waits for an agent.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from statistics import median

from tests.support import fleet
from tests.support.rig import Rig
from tests.support.servers import scratch_database

CONFIG = "[agent]\nenabled_drivers = mdev_driver, intel_fpga_driver\n"
SMALL_FLEET = 10


class Fleet:
    def __init__(self, stack, database_url, hosts, fill):
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.rig = stack.enter_context(closing(Rig(directory, database_url, CONFIG)))
        fleet.build(self.rig, hosts, fill)
        self.names = {k: self.rig.api.profile(*groups) for k, (groups, _) in fleet.PROFILES.items()}
        for case in fleet.PROFILES:  # The first time, its statements are compiled.
            self.bind(case)

    def bind(self, case):
        start = time.perf_counter()
        reply = fleet.try_bind(self.rig, self.names[case])
        seconds = time.perf_counter() - start
        assert reply.status == fleet.PROFILES[case][1], (case, reply.body)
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


def compare(server, hosts, fill, rounds):
    with ExitStack() as stack:
        sizes = SMALL_FLEET, hosts
        scratch = (nullcontext() if server == "sqlite" else scratch_database(server) for _ in sizes)
        urls = [stack.enter_context(each) for each in scratch]
        small, large = (Fleet(stack, url, n, fill) for url, n in zip(urls, sizes, strict=True))
        print(f"\n{fill:28}{SMALL_FLEET:>6} hosts{hosts:>6} hosts   ratio")
        for case in fleet.PROFILES:
            pairs = [(small.bind(case), large.bind(case)) for _ in range(rounds)]
            few, many = (1000 * median(times) for times in zip(*pairs, strict=True))
            print(f"{case:28}{few:9.1f} ms{many:9.1f} ms{many / few:8.2f}", flush=True)
        few, many = (median(f.explain("a trait") for _ in range(3)) for f in (small, large))
        print(f"{'explain':28}{1000 * few:9.1f} ms{1000 * many:9.1f} ms")
        providers = [each["rp_uuid"] for each in large.rig.api.all("deployables")]
        seconds = median(large.score("a trait", providers) for _ in range(3))
        print(f"{f'score {len(providers)} candidates':40}{1000 * seconds:9.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--database", default="mariadb", choices=["mariadb", "postgresql", "sqlite"]
    )
    parser.add_argument("--fill", action="append", choices=fleet.FILLS)
    options = parser.parse_args()
    for fill in options.fill or fleet.FILLS:
        compare(options.database, options.hosts, fill, options.rounds)


if __name__ == "__main__":
    main()
