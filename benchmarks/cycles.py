"""Cycles of create, bind, wait and delete; and Nova's lookup.

The two services take turns in rounds of 8 seconds, with default logging and durable commits.
accel's bind goes through the conductor to the agent's journal and back; Cyborg's does not reach its
agent.

A client either polls with `bind_state=resolved`, or does as Nova does: it looks, waits for the
event, and looks again. Polling favours accel, which holds its answer for a moment, and drops an
event whose ARQ has been deleted, so that it sends 0.6 to 0.9 events a cycle.

Most of accel's CPU goes into SQLAlchemy and PyMySQL. The statements of each step are pinned in
tests/functional/ledger/test_statement_counts.py.
"""

import json
import sys
import time
from dataclasses import dataclass
from statistics import median

from benchmarks import resource_usage
from benchmarks.infrastructure import must_run
from tests.support.api import ARQS, bind_patch, new_uuid
from tests.support.processes import ROOT
from tools.arqload import Client


@dataclass
class Round:
    """The rate and the cost per cycle of one round of load."""

    per_second: float
    cpu_ms: float
    """Of the API, the conductor and the agents, for each cycle; as are those below."""
    servers_cpu_ms: float
    statements: float
    events: float


def arqload(deployment, *arguments):
    headers = [f"-H{name}: {value}" for name, value in deployment.api.headers.items()]
    command = [sys.executable, ROOT / "tools/arqload.py", "--url", deployment.api.target]
    return json.loads(must_run(*command, *headers, *arguments))


def one_round(deployment, clients, seconds, *options):
    infra = deployment.infra

    def used():
        servers = resource_usage.cpu(infra.mariadb) + resource_usage.cpu(infra.rabbitmq)
        return deployment.cpu() * 1000, servers * 1000, deployment.statements(), infra.events()

    before = used()
    limits = ["--concurrency", clients, "--seconds", seconds, "--count", 100_000]
    result = arqload(deployment, "lifecycle", *limits, *options)
    time.sleep(0.5)  # The cleaning after the last release counts too.
    costs = ((now - then) / result["completed"] for now, then in zip(used(), before, strict=True))
    return Round(result["completed"] / result["elapsed_s"], *costs)


def run_interleaved(deployments, clients, rounds, seconds, *options):
    """Return each deployment's rounds. They take turns at going first."""
    results = {each.name: [] for each in deployments}
    for number in range(rounds):
        for each in deployments[:: -1 if number % 2 else 1]:
            results[each.name].append(one_round(each, clients, seconds, *options))
    return results


def store_requests(deployment, count, batch=50):
    """Add unbound requests."""
    body = {"device_profile_name": deployment.api.profile({"resources:FPGA": str(batch)})}
    for _ in range(count // batch):
        deployment.api.expect(201, "POST", ARQS, body)


def lookup_seconds(deployment, instance, count=300):
    """Return the median time of Nova's query for an instance's requests."""
    client = Client(deployment.api.target, deployment.api.headers, 120)
    times = []
    for _ in range(count):
        began = time.perf_counter()
        reply = client.expect(200, "GET", f"/accelerator_requests?instance={instance}")
        times.append(time.perf_counter() - began)
        assert len(reply.json()["arqs"]) == 1
    return median(times)


def lookups(deployment, few, many, rounds):
    """Return, for each round, the lookup's seconds with few and with many requests stored."""
    api, instance, infra = deployment.api, new_uuid(), deployment.infra
    (arq,) = api.arqs({"resources:FPGA": "1"})
    patch = {arq: bind_patch(api.deployable("FakeDevice"), instance)}
    api.expect(202, "PATCH", f"{ARQS}?wait=60", patch)
    store_requests(deployment, many, batch=250)
    # Two tables take turns. Deleting the rows instead would leave MariaDB busy purging them.
    table = f"{deployment.account}.accel_arqs"
    infra.sql(f"CREATE TABLE {table}_other LIKE {table}")
    infra.sql(f"INSERT INTO {table}_other SELECT * FROM {table} ORDER BY id LIMIT {few}")
    swap = (
        f"RENAME TABLE {table} TO {table}_x, {table}_other TO {table}, {table}_x TO {table}_other"
    )
    times = []
    for _ in range(2 * rounds):
        infra.sql(swap)
        times.append(lookup_seconds(deployment, instance))
    return list(zip(times[::2], times[1::2], strict=True))
