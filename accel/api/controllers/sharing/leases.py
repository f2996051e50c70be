"""/v2/bindings/{uuid}/extend: lengthen a binding's lease."""

from accel.api import replies, self_service, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, Duration, Uuid
from accel.ledger.sharing import leases


class LeaseExtension(Body):
    duration: Duration


class LeasesController:
    @route(
        "POST", "/v2/bindings/{uuid}/extend", "accel:binding:extend", or_if=self_service.may_bind
    )
    def extend(self, ctx: RequestContext, uuid: Uuid, body: LeaseExtension) -> replies.Binding:
        """Add to a binding's lease, from its end or, if that has passed, from now.

        A repeated call adds `duration` again. A binding without a lease gives 409.
        """
        return views.show_binding(ctx, ctx.ledger.write(leases.extend, uuid, body.duration))
