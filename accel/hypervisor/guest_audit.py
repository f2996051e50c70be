"""Has the service compare the ledger with this host's guests, and mends what is safe."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from accel.client import ApiError, Audit, Client, ClientError, Finding, Unchecked, Van
from accel.hypervisor.attachments import Attacher
from accel.hypervisor.base import Guest, Hypervisor, HypervisorError
from accel.model.hostnames import same_host

# How many more looks a provider gets, while the conductor writes it.
PATIENCE = 10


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

    The sources cannot be read at one instant, so drift is what two looks, `pause` seconds
    apart, both find. A repair releases nothing, and takes nothing from a guest.
    """
    auditor = _Auditor(client, hypervisor, hostname, only)
    report = auditor.look()
    if report.findings:
        time.sleep(pause)
        before, report = report.findings, auditor.look()
        report = replace(report, findings=[each for each in report.findings if each in before])
    if not (repair and any(each.repairable for each in report.findings)):
        return report
    failures = auditor.mend([each for each in report.findings if each.repairable])
    for _ in range(PATIENCE):
        after = auditor.look()
        left = {_key(each) for each in after.findings}
        if not any(each.kind == "provider" and _key(each) in left for each in report.findings):
            break
        time.sleep(pause)
    # A source that has stopped answering shows no drift, and no repair either.
    sure = set(after.unchecked) <= set(report.unchecked)
    findings = [
        replace(
            each,
            repaired=sure and each.repairable and _key(each) not in left,
            remedy=failures.get(each, each.remedy),
        )
        for each in report.findings
    ]
    return replace(report, findings=findings)


class _Auditor:
    def __init__(
        self, client: Client, hypervisor: Hypervisor, hostname: str | None, only: str | None
    ) -> None:
        self._client = client
        self._hypervisor = hypervisor
        self._hostname = hostname
        self._only = only

    def look(self) -> Audit:
        try:
            local = self._look_here()
        except HypervisorError as error:
            whole = self._client.audit(self._only)
            unseen = Unchecked(source="guests", reason=str(error))
            others = [each for each in whole.unchecked if each.source != "guests"]
            return replace(whole, unchecked=[*others, unseen])
        if local is None or self._only:
            return local or self._client.audit(self._only)
        rest = self._client.audit(skip=local.hosts[0])
        return Audit(
            hosts=[*local.hosts, *rest.hosts],
            findings=[*local.findings, *rest.findings],
            unchecked=list(dict.fromkeys([*local.unchecked, *rest.unchecked])),
        )

    def mend(self, findings: Sequence[Finding]) -> dict[Finding, str]:
        """Return why each that failed did."""
        failures = {}
        for host in {each.hostname for each in findings if each.kind == "provider"}:
            self._client.audit(host, repair=True)
        for each in findings:
            if each.guest and each.van_uuid:
                try:
                    self._attach(
                        each.guest, each.van_uuid, recorded=each.kind == "missing_from_guest"
                    )
                except (HypervisorError, ClientError) as error:
                    failures[each] = str(error)
        return failures

    def _attach(self, name: str, van_uuid: str, *, recorded: bool) -> None:
        guest, van = self._hypervisor.guest(name), self._client.van(van_uuid)
        has = any(each.source == self._hypervisor.source(van) for each in guest.devices)
        if van.attachment if recorded else has:  # Or else it has been detached meanwhile.
            Attacher(self._client, self._hypervisor).attach(guest, [van])

    def _look_here(self) -> Audit | None:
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
        sources = self._sources(self._client.vans(hostname=here))
        seen = {
            "hypervisor": self._hypervisor.name,
            "location": self._hypervisor.location(),
            "lists_stopped_guests": self._hypervisor.lists_stopped_guests,
            "guests": [_shown(guest, sources) for guest in guests],
        }
        return self._client.audit(here, seen=seen)

    def _sources(self, vans: Sequence[Van]) -> dict[str, str]:
        """The VAN that each device is, or else that it last was."""
        plugger = Attacher(self._client, self._hypervisor)
        ordered = sorted(vans, key=lambda van: van.slot is not None)
        return {source: van.uuid for van in ordered if (source := plugger.source(van))}


def _shown(guest: Guest, sources: Mapping[str, str]) -> dict[str, Any]:
    devices = [
        {"source": each.source, "van_uuid": sources.get(each.source) or _uuid(each.van_uuid)}
        for each in guest.devices
    ]
    return {**vars(guest), "devices": devices}


def _uuid(mark: str | None) -> str | None:
    """A person may have given a device a name that looks like accel's mark."""
    try:
        return str(uuid.UUID(mark or ""))
    except ValueError:
        return None


def _key(finding: Finding) -> tuple[str | None, ...]:
    return finding.kind, finding.deployable_name, finding.van_uuid, finding.guest
