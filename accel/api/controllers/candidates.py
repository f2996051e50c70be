"""/v2/candidates: where a profile would fit and why not elsewhere."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Annotated, Literal

from pydantic import Field

from accel.api import policy, replies
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import CommaSeparated, HandleTypes, Name, ProjectId, Query
from accel.errors import Conflict, Invalid, NotFound
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory import profiles
from accel.ledger.projects import quotas
from accel.ledger.scheduling import candidates
from accel.ledger.scheduling.candidates import GroupExplanation, ProfileExplanation
from accel.ledger.scheduling.host_search import HostCandidate, describe_lacks
from accel.model.hardware import Place
from accel.model.profiles import parse_groups
from accel.model.scheduling import explanations, ranking
from accel.model.scheduling.planner import BindRequest

MAX_HOSTS = 100


class CandidateQuery(Query):
    device_profile_name: Name
    hostname: Name | None = None
    numa_node: Annotated[int, Field(ge=0, le=65535)] | None = None
    numa_policy: Literal["required"] | None = None
    handle_types: Annotated[HandleTypes, CommaSeparated] | None = None
    project_id: ProjectId | None = Field(
        None, description="Whose quota applies, if not the caller's."
    )
    limit: Annotated[int, Field(ge=1, le=MAX_HOSTS, description="How many hosts to list.")] = 10


class CandidatesController:
    @route("GET", "/v2/candidates", "accel:candidate:get_all", also=[404])
    def get_all(self, ctx: RequestContext, query: CandidateQuery) -> replies.Explanation:
        """Show where a profile fits, and why not elsewhere."""
        if query.project_id not in (None, ctx.identity.project_id):
            ctx.authorize(policy.FOR_PROJECT)
        ctx.is_self_service = _would_serve_itself(ctx)
        profile = ctx.ledger.read(profiles.get, query.device_profile_name)
        groups = parse_groups(profile.groups)
        numbers = [group.number for group in groups]
        try:
            requests = ctx.unit_requests(groups, handle_types=query.handle_types or ())
        except (NotFound, Invalid, Conflict) as error:  # Its bitstream is missing or unusable.
            found, summary = ProfileExplanation([], [], False), str(error).removesuffix(".")
        else:
            request = BindRequest(
                profile.name,
                requests,
                query.hostname,
                query.numa_node,
                same_numa_node=query.numa_policy is not None,
                spread=ctx.backend.spread,
                project=query.project_id,
                group_numbers=numbers,
            )
            found = ctx.ledger.read(candidates.explain_request, request, query.limit)
            summary = _summarize(found, request)
        return {
            "device_profile_name": profile.name,
            "summary": summary,
            "candidates": [
                _show_candidate(each, found.hosts[0].cost, numbers) for each in found.hosts
            ],
            "groups": [_show_group(each) for each in found.groups],
        }


def _would_serve_itself(ctx: RequestContext) -> bool:
    """Return whether the caller's bind would be a member's, which gets only what a quota lists."""
    if ctx.allows("accel:binding:create") or not ctx.allows(policy.SELF_SERVICE):
        return False
    quota = ctx.ledger.read(quotas.find, ctx.identity.project_id)
    return bool(quota and quota.self_service)


def _summarize(found: ProfileExplanation, request: BindRequest) -> str:
    """Join into one line the reasons why the profile does not fit, or does not fit everywhere."""
    without_room = [group for group in found.groups if not group.room]
    parts = [found.over_quota] if found.over_quota else []
    if not (found.hosts or without_room or found.over_quota):
        is_partial = found.gave_up or request.hostname
        hosts = "none of the hosts that were tried" if is_partial else "no host"
        lacks = found.host_reasons or [explanations.describe_shortage(request.groups)]
        parts += describe_lacks(request, hosts, lacks)
    for group in without_room or found.groups:
        prefix = f"group {group.group}: " if any(request.group_numbers) else ""
        parts += [prefix + reason.message for reason in group.reasons]
    return "; ".join(parts[: candidates.MAX_REASONS])


def _show_group(group: GroupExplanation) -> replies.GroupFit:
    return {
        "group": group.group,
        "room": group.room,
        "offered": group.offered,
        "reasons": [
            {
                "cause": reason.cause,
                "count": reason.count,
                "message": reason.message,
                "examples": reason.examples,
            }
            for reason in group.reasons
        ],
    }


def _show_candidate(
    candidate: HostCandidate, best_cost: float, numbers: Sequence[int]
) -> replies.Candidate:
    by_name = {deployable.row.name: deployable for deployable in candidate.deployables}
    return {
        "hostname": candidate.deployables[0].row.hostname,
        # Four significant digits: a host with a later choice of model scores next to nothing.
        "score": float(f"{ranking.score(candidate.cost, best_cost):.4g}"),
        "units": [
            _show_unit(group, by_name[plan.deployable], place)
            for group, plan in sorted(zip(numbers, candidate.plans, strict=True), key=itemgetter(0))
            for place in plan.places
        ],
    }


def _show_unit(group: int, deployable: StoredDeployable, place: Place) -> replies.CandidateUnit:
    row, offer = deployable.row, deployable.spec.offer(place.offer)
    programs = place.image and place.image.digest != deployable.state().effective_digest()
    return {
        "group": group,
        "deployable_uuid": row.uuid,
        "deployable_name": row.name,
        "numa_node": row.numa_node,
        "product_name": row.product_name,
        "offer": place.offer,
        "display_name": offer.display_name if offer and offer.display_name else place.offer,
        "driver_name": row.driver.removesuffix("_driver"),
        "handle_type": offer.handle_type if offer else None,
        "position": place.position.name if place.position else None,
        "programs": bool(programs),
    }
