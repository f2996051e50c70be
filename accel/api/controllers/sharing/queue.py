"""/v2/queue: the bindings that wait for room."""

from accel.api import replies
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import PageQuery
from accel.api.views import format_time, show_queue_reason
from accel.ledger.sharing import queue_listing
from accel.model.records import QueueEntry


class HeldBackCards(replies.Reply):
    """The cards that nobody else is given, so that they become free together."""

    hostname: str
    addresses: list[str]
    until: replies.Time


class QueuedBinding(replies.Reply):
    uuid: replies.Uuid
    """Of the binding."""
    instance_uuid: replies.Uuid
    device_profile_name: str
    project_id: str | None
    units: int
    position: int
    """Its place among all projects' requests, from 1."""
    reason: str
    """What it waits for."""
    created_at: replies.Time
    queue_expires_at: replies.Time
    held_back: HeldBackCards | None


class Queue(replies.Paged):
    queue: list[QueuedBinding]
    total: int
    """Of the queued bindings that the caller may see."""


class QueueController:
    @route("GET", "/v2/queue", "accel:queue:get_all")
    def get_all(self, ctx: RequestContext, query: PageQuery) -> Queue:
        """List the queued bindings, in the order in which they are served."""
        page, total = ctx.ledger.read(queue_listing.list_page, query.paging())
        shown = [show_entry(ctx, each) for each in page.items]
        return {"queue": shown, "total": total, **ctx.next_link(page)}


def show_entry(ctx: RequestContext, entry: QueueEntry) -> QueuedBinding:
    held_back: HeldBackCards | None = None
    if cards := entry.held_back:
        until = format_time(cards.until)
        held_back = {"hostname": cards.hostname, "addresses": [*cards.addresses], "until": until}
    return {
        "uuid": entry.uuid,
        "instance_uuid": entry.instance_uuid,
        "device_profile_name": entry.profile_name,
        "project_id": entry.project_id,
        "units": entry.units,
        "position": entry.position,
        "reason": show_queue_reason(ctx, entry),
        "created_at": format_time(entry.created_at),
        "queue_expires_at": format_time(entry.expires_at),
        "held_back": held_back,
    }
