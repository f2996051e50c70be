"""`accel audit`: has the service compare the ledger with this host's guests, and repairs drift."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from accel.client import ApiError, Audit, Client, ClientError, Finding, Unchecked, Van
from accel.client.reports import join_audits
from accel.hypervisor.attachments import Attacher
from accel.hypervisor.base import Guest, Hypervisor, HypervisorError
from accel.model.hostnames import same_host

# How often a repaired provider is checked, while the conductor writes it to Placement.
MAX_RECHECKS = 10


def audit(
    client: Client,
    hypervisor: Hypervisor,
    *,
    hostname: str | None = None,
    only: str | None = None,
    repair: bool = False,
    pause: float = 1,
) -> Audit:
    """Audit every host, or `only` that one. `hostname` is as for `Instance`.

    The sources cannot be read at one instant, so drift is what two checks, `pause` seconds
    apart, both find, or what one finds where the other could not compare. A repair releases
    nothing, and takes nothing from a guest.
    """
    auditor = _Auditor(client, hypervisor, hostname, only)
    report = auditor.run()
    if report.findings:
        time.sleep(pause)
        report = _without_transient(report, auditor.run())
    if not (repair and any(each.repairable for each in report.findings)):
        return report
    failures = auditor.repair([each for each in report.findings if each.repairable])
    providers = {_finding_key(each) for each in report.findings if each.kind == "provider"}
    for _ in range(MAX_RECHECKS):
        after = auditor.run()
        left = {_finding_key(each) for each in after.findings}
        if left.isdisjoint(providers):
            break
        time.sleep(pause)
    # A source that has stopped answering shows no drift, and no repair either.
    rechecked = _compared(after)
    findings = [
        replace(
            each,
            repaired=each.repairable
            and (each.source, each.hostname) in rechecked
            and _finding_key(each) not in left,
            remedy=failures.get(each, each.remedy),
        )
        for each in report.findings
    ]
    return replace(report, findings=findings)


def _without_transient(first: Audit, second: Audit) -> Audit:
    """Return the second audit with the findings of both, less those that one of them disproves."""
    before, after = set(first.findings), set(second.findings)
    compared_before, compared_after = _compared(first), _compared(second)
    kept = [
        each
        for each in second.findings
        if each in before or (each.source, each.hostname) not in compared_before
    ]
    not_rechecked = [
        each
        for each in first.findings
        if each not in after and (each.source, each.hostname) not in compared_after
    ]
    return replace(second, findings=kept + not_rechecked)


def _compared(audit: Audit) -> set[tuple[str, str]]:
    """Return each source and host for which the lack of a finding means that there is no drift."""
    return {(each.source, host) for each in audit.compared for host in each.hosts}


class _Auditor:
    def __init__(
        self, client: Client, hypervisor: Hypervisor, hostname: str | None, only: str | None
    ) -> None:
        self._client = client
        self._hypervisor = hypervisor
        self._hostname = hostname
        self._only = only
        self._hung: set[str] = set()

    def run(self) -> Audit:
        """Audit once: this host with its guests, and the other hosts without theirs."""
        try:
            local = self._audit_this_host()
        except HypervisorError as error:
            whole = self._ask(self._only)
            unseen = Unchecked(source="guests", cause="failed", reason=str(error))
            others = [each for each in whole.unchecked if each.source != "guests"]
            return replace(whole, unchecked=[*others, unseen])
        if local is None or self._only:
            return local or self._ask(self._only)
        return join_audits([local, self._ask(skip=local.hosts[0])])

    def _ask(self, hostname: str | None = None, **options: Any) -> Audit:
        """Have the service audit, without waiting again for a source that has timed out."""
        report = self._client.audit(hostname, hung=self._hung, **options)
        self._hung |= {each.source for each in report.unchecked if each.cause == "timed_out"}
        return report

    def repair(self, findings: Sequence[Finding]) -> dict[Finding, str]:
        """Repair the findings, and return the reason for each repair that failed."""
        failures = {}
        for host in {each.hostname for each in findings if each.kind == "provider"}:
            self._ask(host, repair=True)
        for each in findings:
            if each.guest and each.van_uuid:
                recorded = each.kind == "missing_from_guest"
                try:
                    self._repair_attachment(each.guest, each.van_uuid, recorded=recorded)
                except (HypervisorError, ClientError) as error:
                    failures[each] = str(error)
        return failures

    def _repair_attachment(self, name: str, van_uuid: str, *, recorded: bool) -> None:
        """Make the guest and the attachment record agree, unless the VAN was detached meanwhile.

        `recorded` says that the ledger had it as attached; otherwise only the guest had it.
        """
        guest, van = self._hypervisor.guest(name), self._client.van(van_uuid)
        in_guest = any(each.source == self._hypervisor.source(van) for each in guest.devices)
        still_attached = van.attachment is not None if recorded else in_guest
        if still_attached:
            Attacher(self._client, self._hypervisor).attach(guest, [van])

    def _audit_this_host(self) -> Audit | None:
        """Audit this host with its guests. Return None if only another host is asked for."""
        name = self._hostname or self._hypervisor.hostname()
        if self._only and not same_host(self._client.host(self._only).name, name):
            return None
        try:
            here = self._client.host(name).name
        except ApiError as error:
            if error.status != 404:
                raise
            raise HypervisorError(f"no agent has reported as {name}, which is this host") from None
        guests = self._hypervisor.guests()
        sources = self._van_uuids_by_source(self._client.vans(hostname=here))
        seen = {
            "hypervisor": self._hypervisor.name,
            "location": self._hypervisor.location(),
            "lists_stopped_guests": self._hypervisor.lists_stopped_guests,
            "guests": [_guest_for_api(guest, sources) for guest in guests],
        }
        return self._ask(here, seen=seen)

    def _van_uuids_by_source(self, vans: Sequence[Van]) -> dict[str, str]:
        """Return the UUID of the VAN that each host device belongs to, or last belonged to."""
        attacher = Attacher(self._client, self._hypervisor)
        ordered = sorted(vans, key=lambda van: van.slot is not None)
        return {source: van.uuid for van in ordered if (source := attacher.source_or_none(van))}


def _guest_for_api(guest: Guest, sources: Mapping[str, str]) -> dict[str, Any]:
    """Return the guest as the audit call takes it, with the VAN of each of its devices."""
    devices = [
        {"source": each.source, "van_uuid": sources.get(each.source) or _valid_uuid(each.van_uuid)}
        for each in guest.devices
    ]
    return {**vars(guest), "devices": devices}


def _valid_uuid(mark: str | None) -> str | None:
    """Return the mark if it is a UUID. A person's name for a device may look like accel's mark."""
    try:
        return str(uuid.UUID(mark or ""))
    except ValueError:
        return None


def _finding_key(finding: Finding) -> tuple[str | None, ...]:
    """Return what identifies a finding from one check to the next."""
    return finding.kind, finding.deployable_name, finding.van_uuid, finding.guest
