"""/v2/audit: compare the ledger with the hardware, Placement, Nova and the guests."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Annotated

from pydantic import Field

from accel import codec
from accel.api import replies
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import MAX_PAGE, Body, Name, PageQuery, Text, Uuid
from accel.errors import Conflict, Invalid, Unavailable
from accel.ledger import clock_jumps
from accel.ledger.inventory import hosts
from accel.ledger.reporting import audit_snapshot
from accel.ledger.reporting.audit_snapshot import AuditSnapshot
from accel.ledger.supply import placement_jobs
from accel.model.records import HostRecord, Page
from accel.model.reporting import audit
from accel.model.reporting.audit import Finding, FindingKind, ObservedHypervisor, UncheckedSource
from accel.model.states import WANTED

# Each deployable costs four calls to Placement.
MAX_HOSTS = 20


class AuditQuery(PageQuery):
    limit: Annotated[int, Field(ge=1, le=MAX_HOSTS)] = MAX_HOSTS
    hostname: Name | None = None
    skip: Name | None = None


class GuestDevice(Body):
    source: Text
    van_uuid: Uuid | None = None


class Guest(Body):
    name: Name
    instance_uuid: Uuid | None
    running: bool
    devices: Annotated[list[GuestDevice], Field(max_length=MAX_PAGE)]


class HypervisorGuests(Body):
    hypervisor: Name
    location: Text = ""
    lists_stopped_guests: bool
    guests: Annotated[list[Guest], Field(max_length=10 * MAX_PAGE)]


class AuditOptions(Body):
    seen: HypervisorGuests | None = None
    repair: bool = False


class AuditController:
    @route("GET", "/v2/audit", "accel:audit:get", also=[404])
    def get(self, ctx: RequestContext, query: AuditQuery) -> replies.Audit:
        """Compare the ledger with the hardware, Placement and Nova, for a page of hosts."""
        return _run_audit(ctx, query, AuditOptions())

    @route("POST", "/v2/audit", "accel:audit:run")
    def run(self, ctx: RequestContext, query: AuditQuery, body: AuditOptions) -> replies.Audit:
        """Audit as GET does, with one host's guests too, or have wrong providers rewritten."""
        if body.seen and not query.hostname:
            raise Invalid("hostname: guests are those of one host, so name it.")
        return _run_audit(ctx, query, body)


def _run_audit(ctx: RequestContext, query: AuditQuery, options: AuditOptions) -> replies.Audit:
    """Audit a page of hosts. A source that cannot be reached is listed as unchecked."""
    ledger, cloud = ctx.ledger, ctx.backend.cloud
    if query.hostname:
        page = Page([ledger.read(hosts.get_host, query.hostname)])
    else:
        page = ledger.read(hosts.list_hosts, query.paging(), None)
        page = Page([host for host in page.items if host.name != query.skip], page.next)
    snapshot = ledger.read(
        audit_snapshot.read_snapshot, page.items, include_unmanaged=cloud.publishes_unmanaged
    )
    findings = list(audit.check_hardware(snapshot.vans))
    unchecked = [
        UncheckedSource("hardware", f"the agent of {host.name} is silent")
        for host in page.items
        if not host.alive
    ]
    for source, check in {"placement": _check_placement, "nova": _check_nova}.items():
        try:
            for finding in check(ctx, snapshot):
                findings.append(finding)  # One by one, to keep those found before an outage.
        except (Conflict, Unavailable) as error:
            unchecked.append(UncheckedSource(source, str(error)))
    if options.seen:
        findings += _check_guests(ctx, page.items[0], snapshot, options.seen)
    elif page.items:
        unchecked.append(UncheckedSource("guests", "only `accel audit` on a host sees its guests"))
    if options.repair:
        _republish_wrong_providers(ctx, snapshot, findings)
    return {
        "findings": [_show_finding(each) for each in findings],
        **ctx.next_link(page),
        "hosts": [host.name for host in page.items],
        "unchecked": [{"source": each.source, "reason": each.reason} for each in unchecked],
    }


def _show_finding(finding: Finding) -> replies.Finding:
    return {
        "kind": finding.kind,
        "hostname": finding.hostname,
        "detail": finding.detail,
        "remedy": finding.remedy,
        "repairable": finding.repairable,
        "deployable_name": finding.deployable_name,
        "instance_uuid": finding.instance_uuid,
        "van_uuid": finding.van_uuid,
        "guest": finding.guest,
    }


def _check_placement(ctx: RequestContext, snapshot: AuditSnapshot) -> Iterator[Finding]:
    """Yield the differences between each deployable and its resource provider."""
    placement = ctx.backend.cloud.placement
    if placement is None:
        raise Unavailable("accel is not configured to use it")
    for record in snapshot.deployables:
        vans = [van for van in snapshot.vans if van.deployable_uuid == record.uuid]
        seen = placement.observe_provider(record.rp_uuid)
        yield from audit.check_placement(record, snapshot.providers[record.id], seen, vans)


def _check_nova(ctx: RequestContext, snapshot: AuditSnapshot) -> Iterator[Finding]:
    """Yield a finding for each VAN that is bound to a server which Nova no longer has."""
    nova = ctx.backend.cloud.nova
    held = [van for van in snapshot.vans if van.by_nova and van.state in WANTED]
    for instance in dict.fromkeys(van.instance_uuid for van in held):
        if nova is None:
            raise Unavailable("accel is not configured to use it")
        if instance and nova.server(instance) is None:
            why = f"Nova has no server {instance}"
            yield from (
                audit.instance_gone_finding(van, why)
                for van in held
                if van.instance_uuid == instance
            )


def _check_guests(
    ctx: RequestContext, host: HostRecord, snapshot: AuditSnapshot, given: HypervisorGuests
) -> list[Finding]:
    """Compare a host's VANs with the guests that the caller saw on it."""
    seen = codec.load(ObservedHypervisor, given.model_dump())
    cutoff = ctx.ledger.read(clock_jumps.cutoff, timedelta(seconds=ctx.backend.bind_timeout))
    # Nova knows better whether its servers exist: it undefines a domain to reboot it.
    own = [van for van in snapshot.vans if not (van.by_nova and ctx.backend.cloud.nova)]
    own = [van for van in own if van.instance_uuid not in snapshot.moving]
    return [
        *audit.check_guests(host.name, seen, snapshot.vans, snapshot.deployables, snapshot.moving),
        *audit.check_guests_exist(seen, own, cutoff),
    ]


def _republish_wrong_providers(
    ctx: RequestContext, snapshot: AuditSnapshot, findings: Sequence[Finding]
) -> None:
    """Have the conductor rewrite in Placement each provider that the findings call wrong."""
    wrong = {each.deployable_name for each in findings if each.kind is FindingKind.PROVIDER}
    if wrong:
        ctx.ledger.write(
            placement_jobs.force_resync, [d.id for d in snapshot.deployables if d.name in wrong]
        )
