"""/v2/candidates"""

from typing import Annotated, Literal

from pydantic import Field

from accel.api.context import Json, RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, CommaSeparated, HandleTypes, Name, Query, Uuid
from accel.errors import Conflict, Invalid, NotFound
from accel.ledger.inventory import profiles
from accel.ledger.scheduling import candidates
from accel.ledger.scheduling.candidates import ProfileExplanation
from accel.ledger.scheduling.host_search import HostCandidate
from accel.model.profiles import MAX_GROUPS, parse_groups
from accel.model.scheduling import ranking
from accel.model.scheduling.planner import BindRequest
from accel.model.supply.placement_inventory import NOVA_HANDLES

MAX_HOSTS = 100
MAX_ALLOCATIONS = 1000
MAX_PROVIDERS = 8000


class CandidateQuery(Query):
    device_profile_name: Name
    hostname: Name | None = None
    numa_node: Annotated[int, Field(ge=0, le=65535)] | None = None
    numa_policy: Literal["required"] | None = None
    handle_types: Annotated[HandleTypes, CommaSeparated] | None = None
    limit: Annotated[int, Field(ge=1, le=MAX_HOSTS, description="How many hosts to list.")] = 10


class Allocations(Body):
    device_profile_names: Annotated[list[Name], Field(min_length=1, max_length=MAX_GROUPS)]
    allocations: Annotated[
        list[Annotated[list[Uuid], Field(max_length=MAX_GROUPS)]],
        Field(max_length=MAX_ALLOCATIONS, description="Each has a provider for every group."),
    ]


class CandidatesController:
    @route("GET", "/v2/candidates", "accel:candidate:get_all", also=[404])
    def get_all(self, ctx: RequestContext, query: CandidateQuery) -> Json:
        profile = ctx.ledger.read(profiles.get, query.device_profile_name)
        groups = parse_groups(profile.groups)
        try:
            requests = ctx.unit_requests(groups, handle_types=query.handle_types or ())
        except (NotFound, Invalid, Conflict) as error:  # Its bitstream is missing or unusable.
            found, summary = ProfileExplanation([], [], False), str(error).removesuffix(".")
        else:
            wish = BindRequest(
                profile.name,
                requests,
                query.hostname,
                query.numa_node,
                same_numa_node=query.numa_policy is not None,
                spread=ctx.backend.spread,
            )
            found = ctx.ledger.read(candidates.explain_request, wish, query.limit)
            summary = _summary(found, wish)
        return {
            "device_profile_name": profile.name,
            "summary": summary,
            "candidates": [_candidate(each, found.hosts[0].cost) for each in found.hosts],
            "groups": [
                {**vars(each), "reasons": [vars(reason) for reason in each.reasons]}
                for each in found.groups
            ],
        }

    @route("POST", "/v2/candidates", "accel:candidate:score")
    def score(self, ctx: RequestContext, body: Allocations) -> Json:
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
        return {
            "scores": ctx.ledger.read(
                candidates.score_allocations, requests, body.allocations, spread
            )
        }


def _summary(found: ProfileExplanation, wish: BindRequest) -> str:
    stuck = [each for each in found.groups if not each.room]
    parts = [
        f"group {each.group}: " * (len(wish.groups) > 1) + reason.message
        for each in stuck or found.groups
        for reason in each.reasons
    ]
    if not found.hosts and not stuck:
        hosts = "none of the hosts that were tried" if found.gave_up else "no host"
        parts.insert(
            0, f"{hosts} has room for all its groups{' on one NUMA node' * wish.same_numa_node}"
        )
    return "; ".join(parts[: candidates.MAX_REASONS])


def _candidate(prospect: HostCandidate, best: float) -> Json:
    named = {account.row.name: account for account in prospect.deployables}
    units = [
        {
            "group": group,
            "deployable_uuid": account.row.uuid,
            "deployable_name": account.row.name,
            "numa_node": account.row.numa_node,
            "product_name": account.row.product_name,
            "offer": place.offer,
            "display_name": (offer and offer.display_name) or place.offer,
            "driver_name": account.row.driver.removesuffix("_driver"),
            "handle_type": offer and offer.handle_type,
            "position": place.position.name if place.position else None,
            "programs": bool(
                place.image and place.image.digest != account.state().effective_digest()
            ),
        }
        for group, choice in enumerate(prospect.plans)
        for account in [named[choice.deployable]]
        for place in choice.places
        for offer in [account.spec.offer(place.offer)]
    ]
    score = round(ranking.score(prospect.cost, best), 4)
    return {"hostname": prospect.deployables[0].row.hostname, "score": score, "units": units}
