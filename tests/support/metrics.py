"""/metrics, as Prometheus's own parser and programs read it."""

import os
from contextlib import contextmanager
from pathlib import Path

import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import ROOT, Process, free_port

EXAMPLES = ROOT / "etc/prometheus"
PROGRAMS = Path(os.environ.get("ACCEL_TEST_PROMETHEUS") or ROOT / ".labs/prometheus/usr/bin")


def scrape(api, path="/metrics"):
    """By sample name, the values under their labels' values."""
    found = {}
    for family in text_string_to_metric_families(api.expect(200, "GET", path).body.decode()):
        for sample in family.samples:
            values = found.setdefault(sample.name, {})
            key = " ".join(sample.labels.values())
            assert key not in values
            values[key] = sample.value
    return found


def above_zero(values):
    return {key: value for key, value in values.items() if value}


@contextmanager
def prometheus(directory, url, **credentials):
    """A server with the example's configuration. Gives a function that runs a query."""
    config = yaml.safe_load((EXAMPLES / "prometheus.yml").read_text())
    config["rule_files"] = [str(EXAMPLES / each) for each in config["rule_files"]]
    for job in config["scrape_configs"]:
        job["static_configs"][0]["targets"] = [url.split("/")[2]]
        job.update(scrape_interval="2s", scrape_timeout="2s")
        if credentials:
            job.update(authorization=None, **credentials)
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    server = Process(
        directory / "prometheus.log",
        PROGRAMS / "prometheus",
        f"--config.file={directory}/prometheus.yml",
        f"--storage.tsdb.path={directory}/tsdb",
        f"--web.listen-address={address}",
    )

    def query(expression):
        reply = requests.get(f"http://{address}/api/v1/query", {"query": expression}, timeout=60)
        return [float(each["value"][1]) for each in reply.json()["data"]["result"]]

    try:
        server.wait_for("Server is ready")
        yield query
    finally:
        server.kill()
