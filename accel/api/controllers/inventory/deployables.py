"""/v2/deployables and /v2/traits: the parts of devices that are allocated separately."""

from typing import Annotated, Literal

from pydantic import Field

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.nova import allocations
from accel.api.request_fields import Body, FilterQuery, Name, Text, Uuid
from accel.errors import BindFailed
from accel.ledger.allocation import programming, vans
from accel.ledger.inventory import deployables
from accel.model.profiles import ImageQuery
from accel.model.states import VanState


class DeployableQuery(FilterQuery):
    sortable = ("name",)

    rp_uuid: Uuid | None = None


class ImageReference(Body):
    image_uuid: Name


class ProgramOperation(Body):
    op: Literal["replace", "add"]
    path: Literal["/program", "/bitstream_id"]
    value: Annotated[list[ImageReference], Field(min_length=1, max_length=1)]


Patch = Annotated[list[ProgramOperation], Field(min_length=1, max_length=1)]


class DeployablesController:
    @route("GET", "/v2/deployables", "cyborg:deployable:get_all")
    def get_all(self, ctx: RequestContext, query: DeployableQuery) -> replies.DeployableList:
        page = ctx.ledger.read(deployables.list_deployables, query.paging(), query.filters())
        shown = [views.show_deployable(ctx, each) for each in page.items]
        return {"deployables": shown, **ctx.next_link(page)}

    @route("GET", "/v2/deployables/{uuid}", "cyborg:deployable:get_one")
    def get_one(self, ctx: RequestContext, uuid: Uuid) -> replies.Deployable:
        return views.show_deployable(ctx, ctx.ledger.read(deployables.get_deployable, uuid))

    @route("GET", "/v2/traits", "cyborg:deployable:get_all")
    def get_traits(self, ctx: RequestContext) -> replies.TraitList:
        """List the resource classes that devices have offered, with their traits and products."""
        return {
            "traits": ctx.ledger.read(deployables.traits_by_class),
            "products": ctx.ledger.read(deployables.list_products),
        }

    @route("PATCH", "/v2/deployables/{uuid}/program", "cyborg:deployable:program", also=[202])
    def program(self, ctx: RequestContext, uuid: Uuid, body: Patch) -> replies.Deployable:
        """Load a bitstream into an idle FPGA region.

        `image_uuid` is the bitstream's id. The call waits for up to `bind_timeout`, and answers 202
        if the programming has not ended by then.
        """
        return _program_region(ctx, uuid, body)

    # openstacksdk repeats the UUID.
    @route(
        "PATCH", "/v2/deployables/{uuid}/program/{again}", "cyborg:deployable:program", also=[202]
    )
    def program_as_sdk(
        self, ctx: RequestContext, uuid: Uuid, again: Text, body: Patch
    ) -> replies.Deployable:
        """Program an idle region, at the path that openstacksdk uses."""
        return _program_region(ctx, uuid, body)


def _program_region(ctx: RequestContext, uuid: str, patch: Patch) -> replies.Deployable:
    """Load a bitstream into an idle region, and wait up to `bind_timeout` for the result."""
    ctx.ledger.read(deployables.get_deployable, uuid)  # Its 404 comes before the bitstream's.
    images = ctx.find_image(ImageQuery("bitstream_id", patch[0].value[0].image_uuid))
    claimed = allocations.claim_around_allocations(
        ctx, lambda known: ctx.ledger.write(programming.program_idle_region, uuid, images, known)
    )
    van = ctx.wait(
        ctx.backend.bind_timeout,
        lambda: ctx.ledger.read(vans.get, claimed),
        lambda van: van.state is not VanState.PREPARING,
    )
    if van.state is VanState.PREPARING:
        ctx.status = 202
    elif van.handle is None:
        why = van.fault or "another request released its VAN meanwhile"
        raise BindFailed(f"Programming failed: {why}.")
    return views.show_deployable(ctx, ctx.ledger.read(deployables.get_deployable, uuid))
