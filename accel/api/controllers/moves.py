"""/v2/moves: start, confirm or revert an instance's move, and plan those that empty a host."""

from functools import partial

from pydantic import Field

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.nova import allocations
from accel.api.request_fields import Body, Name, Text, Uuid, WaitQuery
from accel.errors import BindFailed
from accel.ledger.allocation import bindings
from accel.ledger.moves import destinations, ending, starting
from accel.model.records import BindingRecord
from accel.model.states import BindingState, worst_binding_state


class NewMove(Body):
    instance_uuid: Uuid
    hostname: Name | None = Field(None, description="Where to. By default, the best other host.")


class MovesController:
    @route("POST", "/v2/moves", "accel:binding:create", also=[202, 404])
    def start(self, ctx: RequestContext, query: WaitQuery, body: NewMove) -> replies.Move:
        """Bind a replacement for each of an instance's bindings, on one other host.

        It gets all of them or none. Each keeps the old one's project, lease, NUMA options, handle
        types and bitstreams, and its profile as that was at the bind. Until the move is confirmed
        or reverted, the instance holds both, and its quota counts the larger side.

        The reply is 200 if they are bound, 202 if they are in progress, and 409 if there is no
        room, one has failed, or the instance is Nova's or Kubernetes'. A repeat binds nothing
        more. If the instance is on `hostname` already, nothing changes and `bindings` is empty.
        """
        instance = ctx.created_uuid = body.instance_uuid
        start = partial(
            starting.start, ctx.ledger, instance, body.hostname, ctx.find_image, ctx.backend.spread
        )
        ctx.claim_after_releases(partial(allocations.claim_around_allocations, ctx, start))
        new = ctx.wait(
            query.wait,
            partial(ctx.ledger.read, bindings.list_replacements, instance),
            lambda found: _state(found) is not BindingState.BIND_STARTED,
            arqs=lambda found: [arq for each in found for arq in each.arqs],
        )
        for each in new:
            if each.state is BindingState.BIND_FAILED:
                message = f"The move to {each.hostname} failed: {each.fault}; revert it."
                raise BindFailed(message, [str(each.fault)])
        if _state(new) is not BindingState.BOUND:
            ctx.status = 202
        return {"bindings": [views.show_binding(ctx, each) for each in new]}

    @route("POST", "/v2/moves/{uuid}/confirm", "accel:binding:delete", 204)
    def confirm(self, ctx: RequestContext, uuid: Uuid) -> None:
        """End an instance's move by releasing the bindings that have been replaced.

        `uuid` is the instance's. The replacements must all be `Bound` with all their units, and
        nothing may be left behind on the old host. Without a move, it does nothing.
        """
        ctx.ledger.write(ending.confirm, uuid)

    @route("POST", "/v2/moves/{uuid}/revert", "accel:binding:delete", 204)
    def revert(self, ctx: RequestContext, uuid: Uuid) -> None:
        """End an instance's move by releasing the replacements.

        `uuid` is the instance's. Without a move, it does nothing.
        """
        ctx.ledger.write(ending.revert, uuid)

    @route("POST", "/v2/hosts/{name}/destinations", "accel:host:drain")
    def plan(self, ctx: RequestContext, name: Text) -> replies.DestinationList:
        """Find where each of a host's instances could move. Nothing changes or is reserved.

        The moves fit together if they are started in this order. The largest instances come first,
        and at most 64 are given a place.
        """
        found = destinations.plan(ctx.ledger, name, ctx.find_image, ctx.backend.spread)
        return {
            "destinations": [
                {
                    "instance_uuid": each.instance_uuid,
                    "units": each.units,
                    "hostname": each.hostname,
                    "moving": each.is_moving,
                    "reason": each.reason,
                }
                for each in found
            ]
        }


def _state(new: list[BindingRecord]) -> BindingState:
    return worst_binding_state([each.state for each in new])
