"""Times the page with 1,000 hosts of eight cards: python -m tests.browser.measure

A load takes 10 requests, 3,717 elements, 2.0 s of the API's CPU and 1.1 s of the page's (SQLite,
two busy cores, the median of five).

With --sharing it has one host, 5,000 projects and 10,000 queued requests.
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from accel.api.http.server import Server
from accel.db import tables
from tests.browser.viewing import chromium
from tests.support import fleet, sample_fleet, shared_fleet
from tests.support.api import new_uuid
from tests.support.rig import Rig

RUNS = 5
# Each step ends once the browser has laid the page out.
STEPS = """async () => {
  const now = () => (document.body.offsetHeight, performance.now());
  const until = async (done) => {
    while (!done()) await new Promise(requestAnimationFrame);
    return now();
  };
  const timed = (act) => {
    const start = now();
    act();
    return now() - start;
  };
  const find = document.querySelector("[name=find]");
  const replies = () => performance.getEntriesByType("resource");
  return {
    "first hosts, ms": await until(() => document.querySelector(".host")),
    "all hosts, ms": await until(() => $("status").textContent.startsWith("Updated")),
    "next page, ms": timed(() => $("next").click()),
    "a filter, ms": timed(() => {
      find.value = "mixed";
      find.dispatchEvent(new Event("input", { bubbles: true }));
    }),
    elements: document.querySelectorAll("*").length,
    requests: replies().length,
    kB: replies().reduce((sum, each) => sum + each.encodedBodySize, 0) / 1000,
  };
}"""


def visit(browser, url):
    """With CPU times too, as those hold on a busy machine."""
    with browser.new_page(viewport={"width": 1360, "height": 900}) as page:
        tools = page.context.new_cdp_session(page)
        tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        start = time.process_time()
        page.goto(url)
        figures = page.evaluate(STEPS)
        spent = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
        return figures | {
            "the API's CPU, ms": 1000 * (time.process_time() - start),
            "the page's CPU, ms": 1000 * spent["TaskDuration"],
        }


def build_sharing(rig):
    """Copy the rows of one project's quota, usage, lease and queued request for 5,000 others."""
    made, rows = shared_fleet.build(rig), rig.dump()
    projects = [{"project_id": f"project-{n}"} for n in range(5000)]
    queued = [each | {"uuid": new_uuid()} for each in projects * 2]

    def copy(table, changes, **match):
        row = next(row for row in rows[table] if match.items() <= dict(row).items())
        fields = {name: value for name, value in row.items() if name != "id"}
        with rig.ledger.database.engine.begin() as connection:
            connection.execute(table.insert(), [fields | each for each in changes])

    copy(tables.quotas, projects)
    copy(tables.usage, projects)
    copy(tables.bindings, [p | {"uuid": new_uuid()} for p in projects], uuid=made.our_lease["uuid"])
    copy(tables.bindings, queued, uuid=made.our_request["uuid"])
    copy(tables.queue, [{"project_id": q["project_id"], "binding_uuid": q["uuid"]} for q in queued])


def main():
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Rig(Path(directory), config=sample_fleet.CONFIG)) as rig,
    ):
        if "--sharing" in sys.argv:
            build_sharing(rig)
        else:
            fleet.build(rig, 1000)
        conf = rig.conf("controller")
        conf.set_override("port", 0, "api")
        with closing(Server(conf, rig.api.target)) as server, chromium() as browser:
            runs = [visit(browser, f"{server.url}/ui") for _ in range(RUNS)]
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"{name}: {statistics.median(values):.0f} ({min(values):.0f} to {max(values):.0f})")


if __name__ == "__main__":
    main()
