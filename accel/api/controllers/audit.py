"""/v2/audit: compare the ledger with the hardware, Placement, Nova and the guests."""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from accel import codec
from accel.api import replies
from accel.api.audit_sources import CloudSources
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.remedies import show_remedy
from accel.api.request_fields import MAX_PAGE, Body, Name, PageQuery, Text, Uuid
from accel.errors import Invalid
from accel.ledger import clock_jumps
from accel.ledger.inventory import hosts
from accel.ledger.reporting import audit_snapshot
from accel.ledger.reporting.audit_snapshot import AuditSnapshot
from accel.ledger.supply import placement_jobs
from accel.model.records import HostRecord, Page
from accel.model.reporting import audit
from accel.model.reporting.audit import (
    Cause,
    Finding,
    FindingKind,
    ObservedHypervisor,
    Report,
    Source,
    UncheckedSource,
)

# Each deployable costs four calls to Placement.
MAX_HOSTS = 20
PAGE_SECONDS = 5
"""After so long a page takes no further host. With `HOST_SECONDS`, it is under a client's 30 s."""
COUNTED = {
    Source.HARDWARE: "units",
    Source.PLACEMENT: "providers",
    Source.NOVA: "servers",
    Source.GUESTS: "guests",
}
GUESTS_UNSEEN = UncheckedSource(
    Source.GUESTS,
    Cause.NOT_ON_HOST,
    "only `accel audit` on a host sees its guests",
    "Run it on each host whose guests should be compared.",
)


class AuditQuery(PageQuery):
    limit: Annotated[int, Field(ge=1, le=MAX_HOSTS)] = MAX_HOSTS
    hostname: Name | None = None
    skip: Name | None = None
    hung: Literal["placement", "nova", "nova,placement"] | None = Field(
        None, description="The services not to ask, as `next` has them once they have timed out."
    )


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
        """Compare the ledger with the hardware, Placement and Nova, for a page of hosts.

        `compared` and `unchecked` say what was compared, and why anything was not. Placement and
        Nova each have 20 s for a host. A page takes no further host after 5 s, so follow `next`.
        """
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
    report = Report()
    hung = [Source(each) for each in query.hung.split(",")] if query.hung else []
    sources = CloudSources(cloud, snapshot, report, hung)
    ends_at = time.monotonic() + PAGE_SECONDS
    for done, host in enumerate(page.items, 1):
        _check_hardware(host, snapshot, report)
        sources.compare(host.name)
        if done < len(page.items) and time.monotonic() > ends_at:
            page = Page(page.items[:done], str(host.id))
            break
    if options.seen:
        report.findings += _check_guests(ctx, page.items[0], snapshot, options.seen)
        report.add_compared(Source.GUESTS, page.items[0].name, len(options.seen.guests))
    elif page.items:
        report.unchecked.append(GUESTS_UNSEEN)
    if options.repair:
        _republish_wrong_providers(ctx, snapshot, report.findings)
    return _show_report(ctx, page, report)


def _show_report(ctx: RequestContext, page: Page[HostRecord], report: Report) -> replies.Audit:
    """Build the reply. Its `next` names the hung services, so that no later page waits for them."""
    hung = sorted(each.source for each in report.unchecked if each.cause is Cause.TIMED_OUT)
    return {
        "findings": [_show_finding(ctx, each) for each in report.findings],
        **ctx.next_link(page, **({"hung": ",".join(hung)} if hung else {})),
        "hosts": [host.name for host in page.items],
        "compared": [
            {"source": source, "hosts": list(by_host), "count": sum(by_host.values()), "what": what}
            for source, what in COUNTED.items()
            if (by_host := report.compared.get(source))
        ],
        "unchecked": [
            {"source": gap.source, "cause": gap.cause, "reason": gap.reason, "remedy": gap.remedy}
            for gap in report.unchecked
        ],
    }


def _show_finding(ctx: RequestContext, finding: Finding) -> replies.Finding:
    return {
        "kind": finding.kind,
        "source": finding.source,
        "hostname": finding.hostname,
        "detail": finding.detail,
        **show_remedy(ctx, finding.remedy),
        "repairable": finding.repairable,
        "deployable_name": finding.deployable_name,
        "instance_uuid": finding.instance_uuid,
        "van_uuid": finding.van_uuid,
        "guest": finding.guest,
    }


def _check_hardware(host: HostRecord, snapshot: AuditSnapshot, report: Report) -> None:
    """Report what a host's agent last said of its VANs, and whether that is current."""
    vans = [van for van in snapshot.vans if van.hostname == host.name]
    report.findings += audit.check_hardware(vans)
    if host.alive:
        report.add_compared(Source.HARDWARE, host.name, len(vans))
    else:
        reason = f"the agent of {host.name} is silent"
        remedy = "Start the agent, or check that it reaches the broker."
        report.unchecked.append(UncheckedSource(Source.HARDWARE, Cause.SILENT, reason, remedy))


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
