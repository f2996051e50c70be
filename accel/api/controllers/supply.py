"""/v2/supply"""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from accel.api import views
from accel.api.context import Json, RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import MAX_ID, MAX_PAGE, Body, Name, Text, Uuid
from accel.errors import Invalid
from accel.ledger.supply import kubernetes_supply
from accel.ledger.supply.kubernetes_supply import (
    DeployableSupply,
    KubernetesSupplyOptions,
    OfferUnits,
)
from accel.model.supply import kubernetes_policy

MAX_DEMANDS = 100

Names = Annotated[list[Name], Field(max_length=MAX_PAGE)]
Serials = Annotated[dict[Uuid, Annotated[int, Field(ge=0, le=MAX_ID)]], Field(max_length=MAX_PAGE)]


class Demand(Body):
    key: Name
    amount: Annotated[int, Field(ge=1, le=MAX_ID)] = 1
    offers: Names = Field([])
    resource_class: Name | None = None
    traits: Names = Field([])
    deployables: Annotated[list[Uuid], Field(max_length=MAX_PAGE)] = Field([])


class Statement(Body):
    demands: Annotated[list[Demand], Field(max_length=MAX_DEMANDS)] = Field([])
    withdrawn: Serials = Field({})
    kept: Serials = Field({})
    retire: bool = False


class SupplyController:
    @route("PUT", "/v2/supply/{name}", "accel:supply:update")
    def put(self, ctx: RequestContext, name: Text, body: Statement) -> Json:
        """State what Kubernetes asks of a host, and learn what the host offers it."""
        if len({each.key for each in body.demands}) < len(body.demands):
            raise Invalid("demands: a key occurs twice.")
        if body.retire and body.demands:
            raise Invalid("retire: a node that has gone has no demands.")
        demands = [kubernetes_policy.PodDemand(**vars(each)) for each in body.demands]
        said = kubernetes_policy.NodeRequest(demands, body.withdrawn, body.kept, body.retire)
        cloud = ctx.backend.cloud
        hold = timedelta(seconds=cloud.supply.hold_time)
        terms = KubernetesSupplyOptions(
            cloud.placement is not None, cloud.publishes_unmanaged, hold
        )
        hostname, found, answers = kubernetes_supply.update_supply(ctx.ledger, name, said, terms)
        return {
            "hostname": hostname,
            "deployables": list(map(_deployable, found)),
            "demands": list(map(vars, answers)),
        }


def _deployable(record: DeployableSupply) -> Json:
    plain = ("uuid", "name", "address", "product_name", "numa_node", "unavailable")
    return {
        **{name: getattr(record, name) for name in plain},
        **{name: getattr(record.assignment, name) for name in ("scheduler", "state", "serial")},
        "offers": list(map(_offer, record.offers)),
        "possible": list(map(_offer, record.possible)),
    }


def _offer(stock: OfferUnits) -> Json:
    shown = {name: getattr(stock.offer, name) for name in ("traits", "handle_type", "mode")}
    return {
        **views.show_offer_summary(stock.offer),
        **shown,
        "total": stock.total,
        "free": stock.free,
    }
