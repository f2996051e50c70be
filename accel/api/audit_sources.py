"""Asks Placement and Nova what they have of a host, within a time limit, for the audit."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent import futures
from functools import partial

from accel.errors import Conflict, Unavailable
from accel.ledger.reporting.audit_snapshot import AuditSnapshot
from accel.model.records import DeployableRecord, VanRecord
from accel.model.reporting import audit
from accel.model.reporting.audit import Cause, Finding, Report, Source, UncheckedSource
from accel.model.states import WANTED
from accel.openstack import service
from accel.openstack.cloud import Cloud
from accel.openstack.nova import Nova
from accel.openstack.placement import Placement

HOST_SECONDS = 20
"""How long a service has for one host. A call's own timeout does not bound a slow service."""

Check = Callable[[], Iterable[Finding]]
"""Compares one resource provider or one server with the ledger."""


class CloudSources:
    """Adds to a report host by host. A service that has failed or hung is not asked again."""

    def __init__(
        self, cloud: Cloud, snapshot: AuditSnapshot, report: Report, hung: Collection[Source]
    ) -> None:
        self._cloud, self._snapshot, self._report = cloud, snapshot, report
        if cloud.placement is None:
            report.unchecked.append(_not_configured(Source.PLACEMENT))
        if cloud.nova is None and (cloud.placement or any(van.by_nova for van in snapshot.vans)):
            report.unchecked.append(_not_configured(Source.NOVA))
        report.unchecked += map(_timed_out, hung)

    def compare(self, host: str) -> None:
        """Compare a host with both services at once, so that neither waits for the other."""
        checks = self._list_checks(host)
        deadline = time.monotonic() + HOST_SECONDS
        found: dict[Source, list[Finding]] = {source: [] for source in checks}
        pool = futures.ThreadPoolExecutor(2, "audit")
        jobs = {each: pool.submit(_run, checks[each], found[each], deadline) for each in checks}
        pool.shutdown(wait=False)
        for source, job in jobs.items():
            try:
                job.result(max(0, deadline - time.monotonic()))
                self._report.add_compared(source, host, len(checks[source]))
            except TimeoutError:
                self._report.unchecked.append(_timed_out(source))
            except (Conflict, Unavailable) as error:
                gap = _timed_out(source) if service.is_timeout(error) else _failed(source, error)
                self._report.unchecked.append(gap)
            self._report.findings += found[source]

    def _list_checks(self, host: str) -> Mapping[Source, Sequence[Check]]:
        """Return what to ask of each service that is still to be asked."""
        vans = [van for van in self._snapshot.vans if van.hostname == host]
        checks: dict[Source, Sequence[Check]] = {}
        if placement := self._cloud.placement:
            records = (each for each in self._snapshot.deployables if each.hostname == host)
            checks[Source.PLACEMENT] = [
                partial(self._check_provider, placement, record, vans) for record in records
            ]
        if nova := self._cloud.nova:
            held = [van for van in vans if van.by_nova and van.state in WANTED]
            servers = dict.fromkeys(van.instance_uuid for van in held if van.instance_uuid)
            checks[Source.NOVA] = [partial(_check_server, nova, each, held) for each in servers]
        given_up = {each.source for each in self._report.unchecked}
        return {source: each for source, each in checks.items() if source not in given_up}

    def _check_provider(
        self, placement: Placement, record: DeployableRecord, vans: Sequence[VanRecord]
    ) -> Iterable[Finding]:
        own = [van for van in vans if van.deployable_uuid == record.uuid]
        seen = placement.observe_provider(record.rp_uuid)
        return audit.check_placement(record, self._snapshot.providers[record.id], seen, own)


def _check_server(nova: Nova, instance: str, vans: Sequence[VanRecord]) -> list[Finding]:
    """Return a finding for each VAN of a server, if Nova no longer has that server."""
    if nova.server(instance):
        return []
    own = (van for van in vans if van.instance_uuid == instance)
    return [audit.instance_gone_finding(van, f"Nova has no server {instance}") for van in own]


def _run(checks: Iterable[Check], found: list[Finding], deadline: float) -> None:
    """Add each check's findings to `found`, which so keeps those from before an outage."""
    for check in checks:
        if time.monotonic() > deadline:  # Nobody waits for the rest.
            raise TimeoutError
        found += check()


def _not_configured(source: Source) -> UncheckedSource:
    reason = f"accel is not configured to use {source.title()}"
    remedy = f"If you run OpenStack, give the API credentials in [{source}]."
    return UncheckedSource(source, Cause.NOT_CONFIGURED, reason, remedy)


def _failed(source: Source, error: Exception) -> UncheckedSource:
    remedy = f"Check {source.title()} and the API's [{source}] section, and audit again."
    return UncheckedSource(source, Cause.FAILED, str(error), remedy)


def _timed_out(source: Source) -> UncheckedSource:
    reason = f"{source.title()} did not answer in time, so the audit stopped asking it"
    remedy = (
        f"Check that {source.title()} and Keystone are not hung or overloaded, and audit again. "
        f"The limits are [{source}] timeout for a call, and {HOST_SECONDS} s for a host."
    )
    return UncheckedSource(source, Cause.TIMED_OUT, reason, remedy)
