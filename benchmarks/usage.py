"""How long `GET /v2/usage` takes for a month with a million usage rows.

    python -m benchmarks.usage [--rows 1000000] [--months 1] [--database sqlite]

Requests go straight into the WSGI application. It fails if a report takes over two seconds.

The rows are of 200 projects, four models and 250,000 instances. The indexes are fresh, and the
servers have stock settings.

On two shared AMD EPYC cores:

    Seconds for a report             SQLite  MariaDB  PostgreSQL
    By project                       0.56    0.51     0.52
    By project and model, as CSV     0.46    0.59     0.54
    A page of 1,000 instances        0.02    0.08     0.09
    One project, at most             0.05    0.11     0.11
    Ten minutes by instance, as CSV  0.12    1.07     0.21
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from statistics import median

import sqlalchemy as sa

from accel.db.tables import usage
from accel.ledger.projects import usage_rows
from tests.support.rig import Rig
from tests.support.servers import SERVERS, scratch_database

MAX_SECONDS = 2
PROJECTS, UNITS_OF_INSTANCE, OPEN_EVERY = 200, 4, 17
MODELS = ("NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA L40S", "Xilinx Alveo U250")
MONTH = 31 * 86400
END = usage_rows.seconds(datetime(2030, 1, 1))
MONTHS_END, PROJECT = "to=2030-01-01", f"{7:032}"
EARLY_ON = "to=2029-12-01T00:10"
QUERIES = {
    "by project": f"{MONTHS_END}&by=project",
    "by model": f"{MONTHS_END}&by=model",
    "by project and model, as CSV": f"{MONTHS_END}&by=project,model&format=csv",
    "by instance, a page": f"{MONTHS_END}&by=project,model,instance",
    "by instance, ten minutes": f"{EARLY_ON}&by=instance",
    "by instance, ten minutes, as CSV": f"{EARLY_ON}&by=instance&format=csv",
    "one project, by model": f"{MONTHS_END}&by=model&project_id={PROJECT}",
    "one project, by instance, a page": f"{MONTHS_END}&by=instance&project_id={PROJECT}",
    "one project, by instance, as CSV": f"{MONTHS_END}&by=instance&project_id={PROJECT}&format=csv",
}
BATCH = 20_000


def _row(number, rows):
    """The row with this number, counted back from the end of the last month."""
    instance = number // UNITS_OF_INSTANCE
    started = END - (number + 1) * MONTH / rows
    is_open = number < rows and number % OPEN_EVERY == 0
    return {
        "van_uuid": _uuid(number),
        "instance_uuid": _uuid(instance),
        "project_id": f"{instance % PROJECTS:032}",
        "resource_class": "PGPU",
        "model": MODELS[instance // PROJECTS % len(MODELS)],
        "share": 1 / 7 if number % 2 else 1,
        "started": started,
        "ended": None if is_open else started + 600 + number * 7919 % 86400,
    }


def _uuid(number):
    """In no order, as real ones are."""
    return f"{number * 2654435761 % 2**32:08x}-0000-4000-8000-000000000000"


def fill(url, rows, months):
    """Give each month this many rows. The indexes are made afterwards, which is much quicker."""
    engine = sa.create_engine(url, poolclass=sa.NullPool)  # Without the services' timeouts.
    with engine.begin() as connection:
        for index in usage.indexes:
            index.drop(connection)
        numbers = range(rows * months)[::-1]
        for first in range(0, len(numbers), BATCH):
            batch = [_row(each, rows) for each in numbers[first : first + BATCH]]
            connection.execute(usage.insert(), batch)
        for index in usage.indexes:
            index.create(connection)
    if engine.name != "sqlite":  # What the servers do by themselves after many writes.
        upkeep = "VACUUM ANALYZE" if engine.name == "postgresql" else "ANALYZE TABLE"
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql(f"{upkeep} {usage.name}")


def measure(database_url, rows=1_000_000, months=1, rounds=3):
    """Yield each report's name, its median seconds, and this process's CPU seconds for it."""
    with tempfile.TemporaryDirectory() as name, closing(Rig(Path(name), database_url)) as rig:
        fill(rig.ledger.database.engine.url, rows, months)
        paths = {case: f"/v2/usage?from=2029-12-01&{query}" for case, query in QUERIES.items()}
        # A claim counts the same rows, and must not be led to the reports' index.
        paths["one project's holdings"] = f"/v2/quotas/{PROJECT}"
        rig.api.expect(200, "PUT", f"/v2/quotas/{PROJECT}", {"limits": {"cards": 1}})
        for case, path in paths.items():
            times = []
            for _ in range(rounds):
                wall, cpu = time.perf_counter(), time.process_time()
                reply = rig.api.expect(200, "GET", path)
                times.append((time.perf_counter() - wall, time.process_time() - cpu))
                assert len(reply.body) > 100, reply.body
            yield case, *map(median, zip(*times, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="of each month")
    parser.add_argument("--months", type=int, default=1, help="the report is of the last")
    parser.add_argument("--database", action="append", choices=["sqlite", *SERVERS])
    options = parser.parse_args()
    too_slow = []
    for server in options.database or ["sqlite", *SERVERS]:
        with ExitStack() as stack:
            url = None if server == "sqlite" else stack.enter_context(scratch_database(server))
            for case, seconds, cpu in measure(url, options.rows, options.months):
                line = f"{server:12}{case:36}{seconds:6.2f} s, {cpu:.2f} s of the API's CPU"
                print(line, flush=True)
                too_slow += [line] * (seconds > MAX_SECONDS)
    if too_slow:
        sys.exit("\n".join([f"Over {MAX_SECONDS} s:", *too_slow]))


if __name__ == "__main__":
    main()
