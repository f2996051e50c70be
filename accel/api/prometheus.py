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
HELP = {
    "accel_van_info": (
        "1 for each unit that a project holds. UUID is its NVIDIA GPU's. GPU_I_ID and mig_uuid "
        "are a MIG slice's; one from before they were recorded gets its id when it is next made."
    ),
    "accel_capacity_units": (
        "Units that the devices would hold if all were idle and of this type. A card counts under "
        "each of its types, so do not add types up."
    ),
    "accel_free_units": (
        "Units of the type that can be bound now. Those of an FPGA region in use serve only its "
        "bitstream, and a region that is reserved for one project has none."
    ),
    "accel_hosts": (
        "Hosts that are up, silent or drained. A drained host is never counted as silent."
    ),
    "accel_host_silent_seconds": (
        "Time since the last heartbeat, for the 100 hosts that fell silent last."
    ),
    "accel_host_clones": (
        "Other machines that use a host's name, for up to 100 hosts that have any."
    ),
    "accel_devices": (
        "Devices that are ok, faulty, missing or disabled. A disabled device is never counted as "
        "faulty or missing."
    ),
    "accel_vans": "Units in each state but Released.",
    "accel_backlog": (
        "Work to do. binds, cleanings: units to prepare or clean. notifications, nova: messages "
        "to send. placement: providers to update. The last two exist only if those services are "
        "configured."
    ),
    "accel_backlog_oldest_seconds": "Age of the oldest item in each queue but placement.",
    "accel_queued_bindings": "Bindings that wait for room.",
    "accel_queue_oldest_seconds": "How long the oldest queued binding has waited.",
    "accel_held_back_cards": "Cards that are kept for a queued binding.",
    "accel_overdue_leases": "Bindings that are kept beyond their lease.",
    "accel_project_held": "What a project holds. A key is cards, cards:MODEL or a resource class.",
    "accel_project_limit": "What a project's quota allows, by the same keys.",
    "accel_bind_seconds": "Time from a unit's claim until it is bound: the stages wait and driver.",
    "accel_bind_stage_seconds": (
        "Time that binds take. claim (for each request): the API finds bitstreams, chooses places "
        "and stores the claim. wait (this and the rest for each unit): messages, the conductor, "
        "earlier work on the card, and fetching the bitstream. driver: programming, making and "
        "reading back the unit. nova: telling Nova."
    ),
    "accel_bind_refusals": (
        "Requests to bind that got no claim, by the device that came nearest. class, model, "
        "memory, traits: it lacks that. bitstream: it cannot take it. form: the consumer can use "
        "none of its offers. closed: it is disabled or faulty, or its host is silent or drained. "
        "mode: it holds another type or bitstream. full: it has no room. Whatever the device: "
        "over_quota, unavailable (a 503), or other, as when the instance has units on another "
        "host."
    ),
    "accel_bind_failures": (
        "Binds that failed after their claim; a binding counts once. rejected: the agent touched "
        "nothing, as when a bitstream cannot be fetched or verified. driver: the driver failed. "
        "lost: the unit vanished before it was ready. place_taken: its place was held or could "
        "not be cleaned, and there was no other. timeout: it was not ready within bind_timeout."
    ),
}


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
    family = _family("accel_van_info")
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
    total = _family("accel_capacity_units", *labels)
    free = _family("accel_free_units", *labels)
    for names, capacity in sorted(metrics.capacity_by_offer(tx).items()):
        total.add_metric([*map(_escape_label, names)], capacity.total)
        free.add_metric([*map(_escape_label, names)], capacity.free)
    yield from (total, free)


def _health_gauges(tx: Transaction) -> Iterator[Metric]:
    yield _gauge("accel_hosts", "state", metrics.hosts_by_state(tx))
    yield _gauge("accel_host_silent_seconds", "host", metrics.silent_hosts(tx))
    yield _gauge("accel_host_clones", "host", metrics.clones_by_host(tx))
    yield _gauge("accel_devices", "state", metrics.devices_by_state(tx))
    yield _gauge("accel_vans", "state", metrics.vans_by_state(tx))


def _backlog_gauges(tx: Transaction, cloud: Cloud) -> Iterator[Metric]:
    found = metrics.backlogs(tx, placement=bool(cloud.placement), nova=bool(cloud.nova))
    lengths = {name: each.length for name, each in found.items()}
    yield _gauge("accel_backlog", "queue", lengths)
    ages = {n: each.oldest_seconds for n, each in found.items() if each.oldest_seconds is not None}
    yield _gauge("accel_backlog_oldest_seconds", "queue", ages)


def _sharing_gauges(tx: Transaction) -> Iterator[Metric]:
    queue = sharing_metrics.queue_backlog(tx)
    yield _plain_gauge("accel_queued_bindings", queue.length)
    yield _plain_gauge("accel_queue_oldest_seconds", queue.oldest_seconds)
    held_back = sharing_metrics.count_held_back_cards(tx)
    yield _plain_gauge("accel_held_back_cards", held_back)
    overdue = sharing_metrics.count_overdue_leases(tx)
    yield _plain_gauge("accel_overdue_leases", overdue)


def _project_gauges(tx: Transaction) -> Iterator[Metric]:
    labels = ["project", "key"]
    held = _family("accel_project_held", *labels)
    limits = _family("accel_project_limit", *labels)
    for each in quotas.list_projects(tx):
        allowed = each.quota.limits if each.quota else {}
        for family, amounts in ((held, each.held.summary(each.quota)), (limits, allowed)):
            for key, amount in amounts.items():
                family.add_metric([_escape_label(each.project_id), _escape_label(key)], amount)
    yield from (held, limits)


def _bind_time_histograms(totals: Mapping[str, float]) -> Iterator[Metric]:
    whole = HistogramMetricFamily("accel_bind_seconds", HELP["accel_bind_seconds"], labels=[])
    stages = HistogramMetricFamily(
        "accel_bind_stage_seconds", HELP["accel_bind_stage_seconds"], labels=["stage"]
    )
    for what in (counters.TIME_TO_READY, *counters.BindStage):
        counts, seconds = counters.histogram(totals, what)
        buckets = list(zip(map(floatToGoString, counters.BUCKETS), counts, strict=True))
        family, labels = (whole, []) if what == counters.TIME_TO_READY else (stages, [what])
        family.add_metric(labels, buckets, seconds)
    yield from (whole, stages)


def _failure_counters(totals: Mapping[str, float]) -> Iterator[Metric]:
    for name, reasons in (
        ("accel_bind_refusals", counters.RefusalReason),
        ("accel_bind_failures", counters.FailureReason),
    ):
        family = CounterMetricFamily(name, HELP[name], labels=["reason"])
        for reason in reasons:
            family.add_metric([reason], totals.get(counters.series_name(reason), 0))
        yield family


def _family(name: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(name, HELP[name], labels=labels)


def _plain_gauge(name: str, value: float | None) -> Metric:
    return GaugeMetricFamily(name, HELP[name], value)


def _gauge(name: str, label: str, values: Mapping[str, float]) -> Metric:
    """Build a gauge with one label, and a sample for each item of `values`."""
    family = _family(name, label)
    for key, value in values.items():
        family.add_metric([_escape_label(key)], value)
    return family


def _escape_label(name: str) -> str:
    """Escape control characters, which the format lets through to terminals and alerts."""
    return repr(str(name))[1:-1]
