"""/v2/vans: read claimed units; program, clean or release one, or record its attachment."""

from typing import Annotated, Literal

from pydantic import Field

from accel.api import policy, replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import (
    Body,
    CommaSeparated,
    Name,
    PageQuery,
    Query,
    Text,
    Uuid,
    WaitQuery,
)
from accel.errors import BindFailed, NotFound
from accel.ledger.allocation import attachments, programming, quarantine, releases, vans
from accel.model.profiles import ImageQuery
from accel.model.records import Attachment
from accel.model.states import LIVE, VanState

ImageKey = Literal["bitstream_id", "bitstream_name", "function_id", "function_name"]
BitstreamChoice = Annotated[dict[ImageKey, Name], Field(min_length=1, max_length=1)]


class VanQuery(PageQuery):
    instance: Uuid | None = None
    hostname: Text | None = None
    guest: Name | None = Field(None, description="The guest to which they are attached.")
    state: Annotated[list[VanState], CommaSeparated] | None = None


class NewAttachment(Body):
    hypervisor: Name
    guest: Name
    address: Name | None = None
    location: Text = ""
    guest_uuid: Uuid | None = None


class DetachQuery(Query):
    hypervisor: Name | None = None
    guest: Name | None = None


class MarkClean(Body):
    reason: Name


class VansController:
    @route("GET", "/v2/vans", "accel:van:get_all")
    def get_all(self, ctx: RequestContext, query: VanQuery) -> replies.VanList:
        """List VANs.

        `Released` ones are listed only if `state` asks for them.
        """
        states = sorted(set(query.state or ())) or LIVE
        page = ctx.ledger.read(
            vans.list_page, query.paging(), states, query.instance, query.hostname, query.guest
        )
        return {"vans": [views.show_van(ctx, each) for each in page.items], **ctx.next_link(page)}

    @route("GET", "/v2/vans/{uuid}", "accel:van:get_one")
    def get_one(self, ctx: RequestContext, uuid: Uuid) -> replies.Van:
        return views.show_van(ctx, ctx.ledger.read(vans.get, uuid))

    @route("POST", "/v2/vans/{uuid}/program", "accel:van:program")
    def program(
        self, ctx: RequestContext, uuid: Uuid, query: WaitQuery, body: BitstreamChoice
    ) -> replies.Van:
        """Load another bitstream for a VAN that has its region to itself.

        The body has exactly one key. The reply is 200 if it is done, 202 if it is in progress, and
        409 if it was refused or has failed.
        """
        ctx.ledger.read(vans.get, uuid)  # Its 404 comes before the bitstream's.
        (named,) = body.items()
        ctx.ledger.write(programming.reprogram_van, uuid, ctx.find_image(ImageQuery(*named)))
        van = ctx.wait(
            query.wait,
            lambda: ctx.ledger.read(vans.get, uuid),
            lambda van: van.state is not VanState.PROGRAMMING,
        )
        if van.state is VanState.PROGRAMMING:
            ctx.status = 202
        elif van.state is not VanState.READY:
            why = van.fault or "another request released it meanwhile"
            raise BindFailed(f"VAN {uuid} is {van.state}: {why}.", [why])
        return views.show_van(ctx, van)

    @route("POST", "/v2/vans/{uuid}/clean", "accel:van:clean")
    def clean(self, ctx: RequestContext, uuid: Uuid, query: WaitQuery) -> replies.Van:
        """Have the agent try again now to clean a released VAN.

        The reply is 202 while the VAN is `retrying`, and otherwise 200 with the outcome in `state`.
        """
        ctx.ledger.write(quarantine.retry_cleaning, uuid)
        return _wait_for_cleaning(ctx, uuid, query.wait)

    @route("POST", "/v2/vans/{uuid}/mark_clean", "accel:van:mark_clean")
    def mark_clean(
        self, ctx: RequestContext, uuid: Uuid, query: WaitQuery, body: MarkClean
    ) -> replies.Van:
        """Declare a quarantined VAN clean, which frees its place.

        The reply is 202 while the VAN is `retrying`, and otherwise 200 with the outcome in `state`.
        """
        ctx.ledger.write(quarantine.mark_clean, uuid, body.reason)
        return _wait_for_cleaning(ctx, uuid, query.wait)

    @route("GET", "/v2/vans/{uuid}/attachment", "accel:van:get_one")
    def get_attachment(self, ctx: RequestContext, uuid: Uuid) -> replies.Attachment:
        """Show where a VAN is attached."""
        if attachment := ctx.ledger.read(vans.get, uuid).attachment:
            return views.show_attachment(attachment)
        raise NotFound(f"VAN {uuid} is not attached.")

    @route("PUT", "/v2/vans/{uuid}/attachment", "accel:van:attach", 204)
    def attach(self, ctx: RequestContext, uuid: Uuid, body: NewAttachment) -> None:
        """Record that a guest has, or is about to have, a VAN.

        This changes only the record, and not the guest.
        """
        ctx.ledger.write(attachments.record, uuid, Attachment(**body.model_dump()))

    @route("DELETE", "/v2/vans/{uuid}/attachment", "accel:van:attach", 204)
    def detach(self, ctx: RequestContext, uuid: Uuid, query: DetachQuery) -> None:
        """Record that no guest, or not the one named, has a VAN.

        With `hypervisor` or `guest`, the record of any other is left in place.
        """
        ctx.ledger.write(attachments.clear, uuid, query.hypervisor, query.guest)

    @route("DELETE", "/v2/vans/{uuid}", policy.FORCE, 204)
    def delete(self, ctx: RequestContext, uuid: Uuid) -> None:
        """Release a VAN by force, and delete its accelerator request."""
        ctx.ledger.write(releases.force_release_van, uuid)


def _wait_for_cleaning(ctx: RequestContext, uuid: str, wait: float) -> replies.Van:
    """Show a VAN once its agent has tried to clean it, or with 202 if `wait` runs out."""
    van = ctx.wait(wait, lambda: ctx.ledger.read(vans.get, uuid), lambda van: not van.retrying)
    if van.retrying:
        ctx.status = 202
    return views.show_van(ctx, van)
