"""/v2/moves. A move begins with a binding that `replaces` another."""

from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Uuid
from accel.ledger.allocation import moves


class MovesController:
    @route("POST", "/v2/moves/{uuid}/confirm", "accel:binding:delete", 204)
    def confirm(self, ctx: RequestContext, uuid: Uuid) -> None:
        """End an instance's move by releasing the bindings that have been replaced."""
        ctx.ledger.write(moves.confirm, uuid)

    @route("POST", "/v2/moves/{uuid}/revert", "accel:binding:delete", 204)
    def revert(self, ctx: RequestContext, uuid: Uuid) -> None:
        """End an instance's move by releasing the replacements."""
        ctx.ledger.write(moves.revert, uuid)
