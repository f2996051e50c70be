"""/v2/audit"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Annotated

from pydantic import Field

from accel import codec
from accel.api.context import Json, RequestContext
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


class Device(Body):
    source: Text
    van_uuid: Uuid | None = None


class Guest(Body):
    name: Name
    instance_uuid: Uuid | None
    running: bool
    devices: Annotated[list[Device], Field(max_length=MAX_PAGE)]


class Guests(Body):
    hypervisor: Name
    location: Text = ""
    lists_stopped_guests: bool
    guests: Annotated[list[Guest], Field(max_length=10 * MAX_PAGE)]


class Options(Body):
    seen: Guests | None = None
    repair: bool = False


class AuditController:
    @route("GET", "/v2/audit", "accel:audit:get", also=[404])
    def get(self, ctx: RequestContext, query: AuditQuery) -> Json:
        """Compare the ledger with the hardware, Placement and Nova, for a page of hosts."""
        return _audit(ctx, query, Options())

    @route("POST", "/v2/audit", "accel:audit:run")
    def run(self, ctx: RequestContext, query: AuditQuery, body: Options) -> Json:
        """Compare it also with one host's guests, or have wrong providers written again."""
        if body.seen and not query.hostname:
            raise Invalid("hostname: guests are those of one host, so name it.")
        return _audit(ctx, query, body)


def _audit(ctx: RequestContext, query: AuditQuery, options: Options) -> Json:
    ledger, cloud = ctx.ledger, ctx.backend.cloud
    if query.hostname:
        page = Page([ledger.read(hosts.get_host, query.hostname)])
    else:
        page = ledger.read(hosts.list_hosts, query.paging(), None)
        page = Page([host for host in page.items if host.name != query.skip], page.next)
    books = ledger.read(
        audit_snapshot.read_snapshot, page.items, unmanaged_too=cloud.publishes_unmanaged
    )
    findings = list(audit.check_hardware(books.vans))
    unchecked = [
        UncheckedSource("hardware", f"the agent of {host.name} is silent")
        for host in page.items
        if not host.alive
    ]
    for source, check in {"placement": _placement, "nova": _nova}.items():
        try:
            for finding in check(ctx, books):
                findings.append(finding)  # Those before an outage still hold.
        except (Conflict, Unavailable) as error:
            unchecked.append(UncheckedSource(source, str(error)))
    if options.seen:
        findings += _guests(ctx, page.items[0], books, options.seen)
    elif page.items:
        unchecked.append(UncheckedSource("guests", "only `accel audit` on a host sees its guests"))
    if options.repair:
        _republish(ctx, books, findings)
    reply = ctx.listing("findings", Page(findings, page.next), lambda _, each: vars(each))
    return reply | {"hosts": [h.name for h in page.items], "unchecked": list(map(vars, unchecked))}


def _placement(ctx: RequestContext, books: AuditSnapshot) -> Iterator[Finding]:
    placement = ctx.backend.cloud.placement
    if placement is None:
        raise Unavailable("accel is not configured to use it")
    for record in books.deployables:
        vans = [van for van in books.vans if van.deployable_uuid == record.uuid]
        seen = placement.observe_provider(record.rp_uuid)
        yield from audit.check_placement(record, books.providers[record.id], seen, vans)


def _nova(ctx: RequestContext, books: AuditSnapshot) -> Iterator[Finding]:
    nova = ctx.backend.cloud.nova
    held = [van for van in books.vans if van.by_nova and van.state in WANTED]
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


def _guests(
    ctx: RequestContext, host: HostRecord, books: AuditSnapshot, given: Guests
) -> list[Finding]:
    seen = codec.load(ObservedHypervisor, given.model_dump())
    young = ctx.ledger.read(clock_jumps.cutoff, timedelta(seconds=ctx.backend.bind_timeout))
    # Nova knows better whether its servers exist: it undefines a domain to reboot it.
    own = [van for van in books.vans if not (van.by_nova and ctx.backend.cloud.nova)]
    own = [van for van in own if van.instance_uuid not in books.moving]
    return [
        *audit.check_guests(host.name, seen, books.vans, books.deployables, books.moving),
        *audit.check_guests_exist(seen, own, young),
    ]


def _republish(ctx: RequestContext, books: AuditSnapshot, findings: Sequence[Finding]) -> None:
    wrong = {each.deployable_name for each in findings if each.kind is FindingKind.PROVIDER}
    if wrong:
        ctx.ledger.write(
            placement_jobs.force_resync, [d.id for d in books.deployables if d.name in wrong]
        )
