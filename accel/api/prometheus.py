"""Renders the metrics in Prometheus's text format. Their names and labels are public."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from accel.ledger.projects import quotas
from accel.ledger.reporting import metrics, sharing_metrics
from accel.ledger.transaction import Transaction
from accel.model.reporting import counters
from accel.openstack.cloud import Cloud

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@dataclass
class _Collector:
    """Offers ready-made metrics in the form that `generate_latest` takes."""

    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


def render(tx: Transaction, cloud: Cloud) -> bytes:
    """Read the fleet's metrics from the ledger, and return them as the body of /metrics.

    Those that name a project are limited to the projects that the caller may see.
    """
    totals = metrics.counter_totals(tx)
    families = [*_capacity_gauges(tx), *_health_gauges(tx), *_backlog_gauges(tx, cloud)]
    families += [*_sharing_gauges(tx), *_project_gauges(tx)]
    return generate_latest(
        _Collector([*families, *_bind_time_histograms(totals), *_failure_counters(totals)])
    )


def render_vans(tx: Transaction) -> bytes:
    """Return the body of /metrics/vans: a series for each held VAN that the caller may see."""
    family = GaugeMetricFamily("accel_van_info", "Who holds each unit.")
    for van in sharing_metrics.held_vans(tx):
        labels = {
            "van": van.uuid,
            "instance_uuid": van.instance_uuid,
            "project": van.project_id,
            "host": van.hostname,
            "resource_class": van.resource_class,
            "model": van.model,
            "mig_uuid": van.slice_uuid,
            # These two have dcgm-exporter's names, so that a join needs no relabelling.
            "UUID": van.gpu_uuid,
            "GPU_I_ID": van.gpu_instance,
        }
        family.add_sample(family.name, {k: _escape_label(v) for k, v in labels.items() if v}, 1)
    return generate_latest(_Collector([family]))


def _capacity_gauges(tx: Transaction) -> Iterator[Metric]:
    labels = ["resource_class", "type"]
    total = GaugeMetricFamily(
        "accel_capacity_units", "Units of the type that idle devices would hold.", labels=labels
    )
    free = GaugeMetricFamily(
        "accel_free_units", "Units of the type that can be bound now.", labels=labels
    )
    for names, capacity in sorted(metrics.capacity_by_offer(tx).items()):
        total.add_metric([*map(_escape_label, names)], capacity.total)
        free.add_metric([*map(_escape_label, names)], capacity.free)
    yield from (total, free)


def _health_gauges(tx: Transaction) -> Iterator[Metric]:
    yield _gauge("accel_hosts", "Hosts.", "state", metrics.hosts_by_state(tx))
    meaning = "Time since a silent host was heard from."
    yield _gauge("accel_host_silent_seconds", meaning, "host", metrics.silent_hosts(tx))
    meaning = "Other machines that use a host's name."
    yield _gauge("accel_host_clones", meaning, "host", metrics.clones_by_host(tx))
    yield _gauge("accel_devices", "Devices.", "state", metrics.devices_by_state(tx))
    yield _gauge("accel_vans", "Units that take a place.", "state", metrics.vans_by_state(tx))


def _backlog_gauges(tx: Transaction, cloud: Cloud) -> Iterator[Metric]:
    found = metrics.backlogs(tx, placement=bool(cloud.placement), nova=bool(cloud.nova))
    lengths = {name: each.length for name, each in found.items()}
    yield _gauge("accel_backlog", "Work that is yet to be done.", "queue", lengths)
    ages = {n: each.oldest_seconds for n, each in found.items() if each.oldest_seconds is not None}
    yield _gauge("accel_backlog_oldest_seconds", "How long the oldest has waited.", "queue", ages)


def _sharing_gauges(tx: Transaction) -> Iterator[Metric]:
    queue = sharing_metrics.queue_backlog(tx)
    yield GaugeMetricFamily("accel_queued_bindings", "Bindings that wait for room.", queue.length)
    meaning = "How long the oldest queued binding has waited."
    yield GaugeMetricFamily("accel_queue_oldest_seconds", meaning, queue.oldest_seconds)
    held_back = sharing_metrics.count_held_back_cards(tx)
    yield GaugeMetricFamily("accel_held_back_cards", "Cards kept for the queue.", held_back)
    overdue = sharing_metrics.count_overdue_leases(tx)
    yield GaugeMetricFamily("accel_overdue_leases", "Bindings kept beyond their lease.", overdue)


def _project_gauges(tx: Transaction) -> Iterator[Metric]:
    labels = ["project", "key"]
    held = GaugeMetricFamily("accel_project_held", "What a project holds.", labels=labels)
    limits = GaugeMetricFamily("accel_project_limit", "What its quota allows.", labels=labels)
    for each in quotas.list_projects(tx):
        allowed = each.quota.limits if each.quota else {}
        for family, amounts in ((held, each.held.summary(each.quota)), (limits, allowed)):
            for key, amount in amounts.items():
                family.add_metric([_escape_label(each.project_id), _escape_label(key)], amount)
    yield from (held, limits)


def _bind_time_histograms(totals: Mapping[str, float]) -> Iterator[Metric]:
    whole = HistogramMetricFamily(
        "accel_bind_seconds", "Time from a unit's claim until it is bound.", labels=[]
    )
    stages = HistogramMetricFamily(
        "accel_bind_stage_seconds", "Time that binds take, by stage.", labels=["stage"]
    )
    for what in (counters.TIME_TO_READY, *counters.BindStage):
        counts, seconds = counters.histogram(totals, what)
        buckets = list(zip(map(floatToGoString, counters.BUCKETS), counts, strict=True))
        family, labels = (whole, []) if what == counters.TIME_TO_READY else (stages, [what])
        family.add_metric(labels, buckets, seconds)
    yield from (whole, stages)


def _failure_counters(totals: Mapping[str, float]) -> Iterator[Metric]:
    for name, meaning, reasons in (
        ("accel_bind_refusals", "Requests to bind that got no claim.", counters.RefusalReason),
        ("accel_bind_failures", "Binds that failed after their claim.", counters.FailureReason),
    ):
        family = CounterMetricFamily(name, meaning, labels=["reason"])
        for reason in reasons:
            family.add_metric([reason], totals.get(counters.series_name(reason), 0))
        yield family


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    """Build a gauge with one label, and a sample for each item of `values`."""
    family = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([_escape_label(key)], value)
    return family


def _escape_label(name: str) -> str:
    """Escape control characters, which the format lets through to terminals and alerts."""
    return repr(str(name))[1:-1]
