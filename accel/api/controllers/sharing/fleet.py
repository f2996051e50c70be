"""The part of /v2/fleet that shows the projects, the queue and the leases."""

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.controllers.sharing.queue import QueuedBinding, show_entry
from accel.api.controllers.sharing.quotas import Quota, show_quota
from accel.ledger.reporting import fleet_sharing
from accel.ledger.sharing import queue_listing
from accel.model.records import Paging

MAX_ROWS = 200


class FleetLease(replies.Reply):
    """A binding that has a lease."""

    uuid: replies.Uuid
    project_id: str | None
    instance_uuid: replies.Uuid
    device_profile_name: str
    hostname: str
    expires_at: replies.Time
    overdue: str | None
    """Once its lease has ended: why it has not been released."""


class SharingTotals(replies.Reply):
    """How many of each the caller may see. The lists hold only the first 200."""

    projects: int
    queue: int
    leases: int
    overdue: int


class FleetSharing(replies.Reply):
    projects: list[Quota]
    """Those with a quota or any unit, the nearest to a limit first."""
    queue: list[QueuedBinding]
    leases: list[FleetLease]
    """In the order of their ends."""
    totals: SharingTotals


def show_sharing(ctx: RequestContext) -> FleetSharing:
    """Build the three lists. Each is empty unless the caller passes the rule of its own route."""
    totals: SharingTotals = {"projects": 0, "queue": 0, "leases": 0, "overdue": 0}
    reply: FleetSharing = {"projects": [], "queue": [], "leases": [], "totals": totals}
    if ctx.allows("accel:quota:get_all"):
        projects = ctx.ledger.read(fleet_sharing.list_projects)
        totals["projects"] = len(projects)
        reply["projects"] = [show_quota(each) for each in projects[:MAX_ROWS]]
    if ctx.allows("accel:queue:get_all"):
        queue, totals["queue"] = ctx.ledger.read(queue_listing.list_page, Paging(MAX_ROWS))
        reply["queue"] = [show_entry(ctx, each) for each in queue.items]
    if ctx.allows("accel:binding:get_all"):
        leases, totals["leases"], totals["overdue"] = ctx.ledger.read(
            fleet_sharing.list_leases, MAX_ROWS
        )
        reply["leases"] = [_show_lease(each) for each in leases]
    return reply


def _show_lease(lease: fleet_sharing.Lease) -> FleetLease:
    return {
        "uuid": lease.uuid,
        "project_id": lease.project_id,
        "instance_uuid": lease.instance_uuid,
        "device_profile_name": lease.profile_name,
        "hostname": lease.hostname,
        "expires_at": views.format_time(lease.expires_at),
        "overdue": lease.overdue,
    }
