"""The metrics, in Prometheus's text format. Their names and labels are public."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from accel.ledger.reporting import counters, metrics
from accel.ledger.transaction import Transaction
from accel.model.reporting import counters as tally
from accel.openstack.cloud import Cloud

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _Scrape:
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render(tx: Transaction, cloud: Cloud) -> bytes:
    totals = counters.counter_totals(tx)
    families = [*_capacity(tx), *_health(tx), *_backlog(tx, cloud)]
    return generate_latest(_Scrape([*families, *_times(totals), *_reasons(totals)]))


def _capacity(tx: Transaction) -> Iterator[Metric]:
    labels = ["resource_class", "type"]
    total = GaugeMetricFamily(
        "accel_capacity_units", "Units of the type that idle devices would hold.", labels=labels
    )
    free = GaugeMetricFamily(
        "accel_free_units", "Units of the type that can be bound now.", labels=labels
    )
    for names, capacity in sorted(metrics.capacity_by_offer(tx).items()):
        total.add_metric([*map(_text, names)], capacity.total)
        free.add_metric([*map(_text, names)], capacity.free)
    yield from (total, free)


def _health(tx: Transaction) -> Iterator[Metric]:
    yield _gauge("accel_hosts", "Hosts.", "state", metrics.hosts_by_state(tx))
    meaning = "Time since a silent host was heard from."
    yield _gauge("accel_host_silent_seconds", meaning, "host", metrics.silent_hosts(tx))
    meaning = "Other machines that use a host's name."
    yield _gauge("accel_host_clones", meaning, "host", metrics.clones_by_host(tx))
    yield _gauge("accel_devices", "Devices.", "state", metrics.devices_by_state(tx))
    yield _gauge("accel_vans", "Units that take a place.", "state", metrics.vans_by_state(tx))


def _backlog(tx: Transaction, cloud: Cloud) -> Iterator[Metric]:
    found = metrics.backlogs(tx, placement=bool(cloud.placement), nova=bool(cloud.nova))
    lengths = {name: each.length for name, each in found.items()}
    yield _gauge("accel_backlog", "Work that is yet to be done.", "queue", lengths)
    ages = {n: each.oldest_seconds for n, each in found.items() if each.oldest_seconds is not None}
    yield _gauge("accel_backlog_oldest_seconds", "How long the oldest has waited.", "queue", ages)


def _times(totals: Mapping[str, float]) -> Iterator[Metric]:
    whole = HistogramMetricFamily(
        "accel_bind_seconds", "Time from a unit's claim until it is bound.", labels=[]
    )
    stages = HistogramMetricFamily(
        "accel_bind_stage_seconds", "Time that binds take, by stage.", labels=["stage"]
    )
    for what in (tally.TIME_TO_READY, *tally.BindStage):
        counts, seconds = tally.histogram(totals, what)
        buckets = list(zip(map(floatToGoString, tally.BUCKETS), counts, strict=True))
        family, labels = (whole, []) if what == tally.TIME_TO_READY else (stages, [what])
        family.add_metric(labels, buckets, seconds)
    yield from (whole, stages)


def _reasons(totals: Mapping[str, float]) -> Iterator[Metric]:
    for name, meaning, reasons in (
        ("accel_bind_refusals", "Requests to bind that got no claim.", tally.RefusalReason),
        ("accel_bind_failures", "Binds that failed after their claim.", tally.FailureReason),
    ):
        family = CounterMetricFamily(name, meaning, labels=["reason"])
        for reason in reasons:
            family.add_metric([reason], totals.get(tally.series_name(reason), 0))
        yield family


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([_text(key)], value)
    return family


def _text(name: str) -> str:
    """The format lets control characters through, to terminals and to the text of alerts."""
    return repr(str(name))[1:-1]
