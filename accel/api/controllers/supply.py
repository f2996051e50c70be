"""/v2/supply and /v2/transfers: accel-kube learns what its host offers, and books pods' units."""

from datetime import timedelta
from typing import Annotated

from pydantic import Field

from accel.api import policy, replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import MAX_ID, MAX_PAGE, Body, Name, ProjectId, Text, Uuid
from accel.errors import Invalid
from accel.ledger.allocation import transfers
from accel.ledger.supply import kubernetes_supply
from accel.ledger.supply.kubernetes_supply import (
    DeployableSupply,
    KubernetesSupplyOptions,
    OfferUnits,
)
from accel.model.scheduling import matching
from accel.model.supply import kubernetes_policy

MAX_DEMANDS = 100

Names = Annotated[list[Name], Field(max_length=MAX_PAGE)]
Serials = Annotated[dict[Uuid, Annotated[int, Field(ge=0, le=MAX_ID)]], Field(max_length=MAX_PAGE)]


class SupplyDemand(Body):
    key: Name
    amount: Annotated[int, Field(ge=1, le=MAX_ID)] = 1
    offers: Names = Field([])
    resource_class: Name | None = None
    traits: Names = Field([])
    deployables: Annotated[list[Uuid], Field(max_length=MAX_PAGE)] = Field([])


class SupplyRequest(Body):
    demands: Annotated[list[SupplyDemand], Field(max_length=MAX_DEMANDS)] = Field([])
    withdrawn: Serials = Field({})
    kept: Serials = Field({})
    retire: bool = False


class Transfer(Body):
    bindings: Annotated[list[Uuid], Field(min_length=1, max_length=MAX_PAGE)]
    project_id: ProjectId


class SupplyController:
    @route("POST", "/v2/transfers", "accel:supply:update", 204)
    def transfer(self, ctx: RequestContext, body: Transfer) -> None:
        """Give Kubernetes' bindings to their pod's project, all or none, within its quota.

        A device plugin needs this because it learns of the pod only after the bind.
        """
        ctx.authorize(policy.FOR_PROJECT)
        ctx.reply_reaches_tenant = True
        ctx.ledger.write(transfers.transfer, body.bindings, body.project_id)

    @route("PUT", "/v2/supply/{name}", "accel:supply:update")
    def put(self, ctx: RequestContext, name: Text, body: SupplyRequest) -> replies.HostSupply:
        """State what Kubernetes asks of a host, and learn what the host offers it.

        A node repeats this every few seconds. Each part of the body is optional.

        - `demands` has all that pending pods ask of this host. `offers`, `resource_class`, `traits`
          and `deployables` narrow what will do. A demand gets an offer that is `for_container` only
          if `offers` names it. The host loses a `key` by leaving it out, or after 60 seconds of
          silence.
        - `withdrawn` agrees to a retype, or to the queue's recall of a card, by the deployable's
          UUID and its `serial`. It says that the free units are no longer advertised, and that none
          is allocated.
        - `kept` calls such a retype off. Until one of the two answers comes, the deployable stays
          with Kubernetes.
        - `retire`, with no demands, is for a node that has gone. Its idle deployables become blank
          at once.

        In the reply, a demand is `offered`, `coming` after a retype, served `elsewhere` by another
        host, or `refused` with a `reason`. `hostname` is the agent's name for the host. The
        `offers` of a deployable never compete with each other.
        """
        if len({each.key for each in body.demands}) < len(body.demands):
            raise Invalid("demands: a key occurs twice.")
        if body.retire and body.demands:
            raise Invalid("retire: a node that has gone has no demands.")
        demands = [kubernetes_policy.PodDemand(**vars(each)) for each in body.demands]
        request = kubernetes_policy.NodeRequest(demands, body.withdrawn, body.kept, body.retire)
        cloud = ctx.backend.cloud
        hold = timedelta(seconds=cloud.supply.hold_time)
        options = KubernetesSupplyOptions(
            cloud.placement is not None, cloud.publishes_unmanaged, hold
        )
        hostname, found, answers = kubernetes_supply.update_supply(
            ctx.ledger, name, request, options
        )
        return {
            "hostname": hostname,
            "deployables": [_show_deployable(each) for each in found],
            "demands": [
                {"key": each.key, "state": each.state, "reason": each.reason} for each in answers
            ],
        }


def _show_deployable(record: DeployableSupply) -> replies.SupplyDeployable:
    return {
        "uuid": record.uuid,
        "name": record.name,
        "address": record.address,
        "product_name": record.product_name,
        "numa_node": record.numa_node,
        "pci_path": list(record.location.pci_path),
        "islands": {each.kind: each.members[0] for each in record.islands},
        "partitions": {each.name: list(each.members) for each in record.location.partitions},
        "unavailable": record.unavailable,
        "held_back": record.held_back,
        "scheduler": record.assignment.scheduler,
        "state": record.assignment.state,
        "serial": record.assignment.serial,
        "offers": [_show_offer(each) for each in record.offers],
        "possible": [_show_offer(each) for each in record.possible],
    }


def _show_offer(units: OfferUnits) -> replies.SupplyOffer:
    return {
        **views.show_offer(units.offer, total=units.total, free=units.free),
        "sold_memory_mb": matching.sold_memory_mb(units.offer),
        "partitioning": units.offer.partitioning,
    }
