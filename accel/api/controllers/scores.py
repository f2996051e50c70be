"""POST /v2/candidates: scores for Nova's weigher."""

from typing import Annotated

from pydantic import Field

from accel.api import replies
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, Name, Uuid
from accel.errors import Invalid
from accel.ledger.inventory import profiles
from accel.ledger.scheduling import allocation_scores
from accel.model.profiles import MAX_GROUPS, parse_groups
from accel.model.supply.placement_inventory import NOVA_HANDLES

MAX_ALLOCATIONS = 1000
MAX_PROVIDERS = 8000


class Allocations(Body):
    device_profile_names: Annotated[list[Name], Field(min_length=1, max_length=MAX_GROUPS)]
    allocations: Annotated[
        list[Annotated[list[Uuid], Field(max_length=MAX_GROUPS)]],
        Field(max_length=MAX_ALLOCATIONS, description="Each has a provider for every group."),
    ]


class ScoresController:
    @route("POST", "/v2/candidates", "accel:candidate:score")
    def score(self, ctx: RequestContext, body: Allocations) -> replies.Scores:
        """Score the allocation candidates of Nova's scheduler, for the weigher."""
        # Scores tell what other tenants have loaded, and how full each card is.
        if not ctx.allows("accel:candidate:get_all"):
            ctx.require_service_token("Scoring candidates")
        names = body.device_profile_names
        found = {name: ctx.ledger.read(profiles.get, name) for name in dict.fromkeys(names)}
        groups = [group for name in names for group in parse_groups(found[name].groups)]
        for number, allocation in enumerate(body.allocations):
            if len(allocation) != len(groups):
                raise Invalid(
                    f"allocations[{number}]: the profiles have {len(groups)} groups, "
                    f"so it needs as many providers, not {len(allocation)}."
                )
        if len(groups) * len(body.allocations) > MAX_PROVIDERS:
            raise Invalid(f"allocations: they may name {MAX_PROVIDERS} providers in all.")
        requests = ctx.unit_requests(groups, handle_types=NOVA_HANDLES)
        spread = ctx.backend.spread
        scores = ctx.ledger.read(
            allocation_scores.score_allocations, requests, body.allocations, spread
        )
        return {"scores": scores}
