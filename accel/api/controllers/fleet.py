"""/v2/fleet"""

from typing import Annotated

from pydantic import Field

from accel.api.context import Json, RequestContext
from accel.api.fleet_view import FleetView
from accel.api.http.routing import route
from accel.api.request_fields import PageQuery
from accel.ledger.reporting import fleet

MAX_HOSTS = 100


class FleetQuery(PageQuery):
    limit: Annotated[int, Field(ge=1, le=MAX_HOSTS)] = MAX_HOSTS


class FleetController:
    @route("GET", "/v2/fleet", "accel:fleet:get")
    def get(self, ctx: RequestContext, query: FleetQuery) -> Json:
        view = FleetView(ctx)
        page = ctx.ledger.read(fleet.list_hosts, query.paging())
        return ctx.listing("hosts", page, lambda _, host: view.host(host))
