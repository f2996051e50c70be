"""accel beside Cyborg, and at scale. See docs/internals/performance.md."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import cycles, host_search, startup, usage
from benchmarks.deployments import Accel, Cyborg
from benchmarks.fleet import Fleet
from benchmarks.infrastructure import Infrastructure

PARTS = ("start", "cycles", "lookup", "choosing", "fleet", "usage")


def say(what, figure):
    print(f"{what:58} {figure}", flush=True)


def median_and_range(values, unit=""):
    values = list(values)
    return f"{median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"


def run_start(options):
    for what, measure in {
        "accel --help": startup.help_seconds,
        "accel serve, until it answers": startup.serve_seconds,
    }.items():
        measure()  # For the bytecode.
        say(what, median_and_range((measure() for _ in range(options.rounds)), " s"))


def compare(title, both, clients, rounds, seconds, *options):
    results = cycles.run_interleaved(both, clients, rounds, seconds, *options)
    pairs = zip(results["accel"], results["cyborg"], strict=True)
    say(
        title,
        median_and_range(
            (ours.per_second / theirs.per_second for ours, theirs in pairs), " x Cyborg"
        ),
    )
    for name, made in results.items():
        cpu, servers, statements, events = (
            median(getattr(each, field) for each in made)
            for field in ("cpu_ms", "servers_cpu_ms", "statements", "events")
        )
        say(
            f"  {name}: {median_and_range((each.per_second for each in made), '/s')}",
            f"{cpu:.0f} ms of CPU, {servers:.0f} in MariaDB and RabbitMQ; "
            f"{statements:.0f} statements, {events:.2f} events",
        )


def run_cycles(infrastructure, options):
    with ExitStack() as stack:
        both = [
            kind(stack, infrastructure, config=infrastructure.clients_config()).start()
            for kind in (Accel, Cyborg)
        ]
        accel = both[0]
        for each in both:  # To compile the statements, and open the connections.
            cycles.one_round(each, 16, 3)
        compare("Cycles, 16 clients", both, 16, options.rounds, options.seconds)
        compare("Cycles, 1 client", both, 1, options.rounds, options.seconds)
        sink, rounds = f"--sink={infrastructure.nova_url.removesuffix('/v2.1')}", options.rounds
        for clients in (16, 1):
            title = f"Cycles that wait for Nova's event, {clients} at a time"
            compare(title, both, clients, rounds, options.seconds, sink)
        say("Memory of an agent", f"{accel.megabytes(accel.hosts[0]):.0f} MB")
        for each in both:
            cycles.store_requests(each, 1000)
        compare("Cycles, 1 client, 1,000 stored", both, 1, rounds, options.seconds)


def run_lookup(infrastructure, options):
    with ExitStack() as stack:
        accel = Accel(stack, infrastructure, config=infrastructure.clients_config()).start()
        times = cycles.lookups(accel, 100, 100_000, options.rounds)
    say(
        "Lookup, 100,000 stored against 100",
        median_and_range((many / few for few, many in times), " x"),
    )
    say("  100 stored", median_and_range((1000 * few for few, _ in times), " ms"))


def measure_cyborg_report(infrastructure, count=50):
    """Return the CPU seconds that an unchanged host's report costs Cyborg's conductor."""
    with ExitStack() as stack:
        cyborg = Cyborg(stack, infrastructure, config=infrastructure.clients_config()).start()

        def used():
            return cyborg.cpu("conductor"), cyborg.statements(), infrastructure.placement_calls()

        cyborg.report(3)
        before = used()
        cyborg.report(count)
        cpu, statements, calls = ((a - b) / count for a, b in zip(used(), before, strict=True))
    assert statements >= 1, "Cyborg's conductor has not taken the reports."
    costs = f"{1000 * cpu:.0f} ms of CPU, {statements:.0f} statements, {calls:.0f} Placement calls"
    say("Cyborg's report of an unchanged host with one device", costs)
    return cpu


def run_host_search(infrastructure, options):
    with ExitStack() as stack:
        small, large = (
            host_search.Fleet(
                stack, infrastructure.database("bench_accel", f"_{size}"), size, "half full"
            )
            for size in (10, options.hosts)
        )
        cases = list(host_search.fleet.PROFILES)
        times = {}
        for case in cases:
            pairs = [(small.bind(case), large.bind(case)) for _ in range(3 * options.rounds)]
            times[case] = [median(each) for each in zip(*pairs, strict=True)]
    ratios = (many / few for few, many in times.values())
    say(
        f"POST /v2/bindings, {8 * options.hosts:,} deployables against 80",
        median_and_range(ratios, " x"),
    )
    for case, (few, many) in times.items():
        say(f"  {case}", f"{1000 * many:.0f} ms against {1000 * few:.0f}")


def run_fleet(infrastructure, options):
    theirs = measure_cyborg_report(infrastructure)
    with ExitStack() as stack:
        fleet = Fleet(stack, infrastructure, options.hosts)
        minute = fleet.minute()
        say(f"{minute.hosts:,} hosts reporting each minute", f"{minute.cores:.2f} conductor cores")
        each = minute.cores * 60 / minute.hosts
        share = f", 1/{theirs / each:.0f} of Cyborg's"
        say("  for each report, with all periodic work", f"{1000 * each:.2f} ms of CPU{share}")
        say("", f"{minute.statements / minute.hosts:.2f} statements")
        say("  the sweep's calls to Placement in that minute", minute.placement_calls)
        fleet.work_the_api()

        def binds(result):
            slowest = result["latency"]["total"]["max_ms"]
            return f"{result['per_second']:.3g}/s, the slowest in {slowest:.0f} ms"

        say("  cycles, 1 client", binds(fleet.cycles(options.seconds)))
        during, recorded = fleet.storm(1000, 5 * options.seconds)
        say("  the same while 1,000 new agents start", binds(during))
        say("  new hosts recorded meanwhile", f"{recorded} in {during['elapsed_s']:.0f} s")
        for name in ("conductor", "api"):
            say(f"  memory of the {name} at its peak", f"{fleet.accel.megabytes(name):.0f} MB")


def run_usage(infrastructure, options):
    url = infrastructure.database("bench_accel", "_usage")
    print("A month of a million usage rows")
    for case, seconds, _ in usage.measure(url, rounds=options.rounds):
        say(f"  {case}", f"{seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("peer", type=Path, help="the environment of Cyborg and Placement")
    parser.add_argument("--part", action="append", choices=PARTS, help="by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=8, help="of each round")
    parser.add_argument("--hosts", type=int, default=10_000)
    options = parser.parse_args()
    parts = options.part or PARTS

    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}. Medians, with ranges.")
    if "start" in parts:
        run_start(options)
    if set(parts) == {"start"}:
        return
    with tempfile.TemporaryDirectory(prefix="bench") as directory, ExitStack() as stack:
        infrastructure = Infrastructure(stack, Path(directory), options.peer.absolute() / "bin")
        runs = run_cycles, run_lookup, run_host_search, run_fleet, run_usage
        for part, run in zip(PARTS[1:], runs, strict=True):
            if part in parts:
                run(infrastructure, options)


if __name__ == "__main__":
    main()
