"""How much 10,000 queued requests slow a direct bind, while the conductor serves the queue.

    python -m benchmarks.long_queue [--queued 10000] [--database sqlite]

Two equal fleets take turns, one with an empty queue. The queued requests ask for eight GPUs, and
each direct bind takes one of the same GPUs and releases it, so every pass has room to look at.
Requests go straight into the WSGI application, and the conductor's tasks are threads of the same
process, as in `accel serve`. It fails if the mean bind is over a fifth slower.

On two AMD EPYC cores, with 20 projects and 101 hosts, the mean bind took 5% longer on SQLite and
PostgreSQL, and 3% on MariaDB. A bind with its release cost the process 6 to 8% more CPU.
"""

import argparse
import logging
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from statistics import mean, median

from accel.cmd.service import periodic
from accel.db.tables import bindings, queue
from tests.support import fleet, gpu_fleet
from tests.support.api import new_uuid
from tests.support.gpu_fleet import gpus, nics
from tests.support.queue import CONFIG
from tests.support.rig import Rig
from tests.support.servers import SERVERS, scratch_database

MAX_SLOWDOWN = 1.2
HOSTS, PROJECTS = 101, 20
SHAPES = (
    [gpus(8)],
    [gpus(8), nics(8)],
    [gpus(8, affinity="nvlink")],
    [gpus(8, model="H100")],
    [gpus(8, min_memory="60G")],
)
TURN_SECONDS = 3


def open_fleet(stack, server):
    """Return a rig whose hosts are all half full."""
    url = None if server == "sqlite" else stack.enter_context(scratch_database(server))
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    rig = stack.enter_context(closing(Rig(directory, url, CONFIG)))
    gpu_fleet.build(rig, HOSTS)
    assert rig.api.try_bind(gpus(4), hostname=fleet.LAST).status == 202
    return rig


def start_clock(rig):
    """Let the first holds be placed and reviewed, and then have the rig's time pass by itself."""
    for _ in range(2):
        rig.seconds += 10
        rig.run("queue", "holds")
    start, began, seconds = rig.ledger.clock(), time.monotonic(), rig.seconds
    rig.ledger.clock = lambda: start + timedelta(seconds=time.monotonic() - began)
    rig.ledger.timekeeping.uptime = lambda: seconds + time.monotonic() - began


def fill_queue(rig, length):
    """Queue one request of each shape, and copy its rows for the other projects and requests."""
    for groups in SHAPES:
        assert rig.api.try_bind(*groups, queue=True).json["state"] == "Queued"
    with rig.ledger.database.engine.begin() as connection:
        originals = [
            [dict(row) for row in connection.execute(query).mappings()]
            for query in (
                bindings.select().where(bindings.c.state == "Queued").order_by(bindings.c.id),
                queue.select().order_by(queue.c.id),
            )
        ]
        copies = [], []
        for number in range(len(SHAPES), length):
            binding, entry = (each[number % len(SHAPES)] for each in originals)
            uuid, own = new_uuid(), {"project_id": str(number // len(SHAPES) % PROJECTS)}
            copies[0].append({**binding, **own, "uuid": uuid, "instance_uuid": new_uuid()})
            copies[1].append({**entry, **own, "binding_uuid": uuid})
        for table, rows in zip((bindings, queue), copies, strict=True):
            connection.execute(table.insert(), [{k: r[k] for k in r if k != "id"} for r in rows])
    assert rig.api.get("/v2/queue?limit=1")["total"] == length


def take_turn(rig, profile):
    """Bind and release for a while. Return each bind's seconds, and the process's CPU seconds."""
    times, end, cpu = [], time.monotonic() + TURN_SECONDS, time.process_time()
    with ExitStack() as stack:
        for name in ("queue", "holds"):
            periodic.run_periodically(stack, name, *rig.duties[name])
        while (began := time.monotonic()) < end:
            reply = fleet.try_bind(rig, profile)
            times.append(time.monotonic() - began)
            assert reply.status == 202, reply.body
            rig.api.release(reply.json)
            rig.messages.clear()
    return times, time.process_time() - cpu


def measure(server, length, turns):
    """Print the figures, and return by what factor the mean bind is slower."""
    with ExitStack() as stack:
        rigs = {0: open_fleet(stack, server), length: open_fleet(stack, server)}
        fill_queue(rigs[length], length)
        profiles = {queued: rig.api.profile(gpus()) for queued, rig in rigs.items()}
        for rig in rigs.values():
            start_clock(rig)
        results = {queued: [] for queued in rigs}
        for _ in range(turns):
            for queued, rig in rigs.items():
                results[queued].append(take_turn(rig, profiles[queued]))
        means = {}
        for queued, own in results.items():
            times = [each for turn, _ in own for each in turn]
            means[queued], cpu = mean(times), sum(cpu for _, cpu in own) / len(times)
            print(
                f"{server:12}{queued:6} queued: mean {1000 * means[queued]:.1f} ms, median "
                f"{1000 * median(times):.1f} ms; {1000 * cpu:.1f} ms of CPU with its release",
                flush=True,
            )
        return means[length] / means[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--queued", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=12, help=f"of {TURN_SECONDS} s for each fleet")
    parser.add_argument("--database", action="append", choices=["sqlite", *SERVERS])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    servers = options.database or ["sqlite", *SERVERS]
    slowdowns = {server: measure(server, options.queued, options.turns) for server in servers}
    if slow := [f"{s}: {n:.2f} times as slow" for s, n in slowdowns.items() if n > MAX_SLOWDOWN]:
        sys.exit("\n".join(slow))


if __name__ == "__main__":
    main()
