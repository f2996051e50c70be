"""Handles Nova's fetch of a device profile, which comes just before it schedules a server."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from accel.api.context import RequestContext
from accel.errors import AccelError, Overloaded, TooManyWaiting
from accel.ledger.supply import nova_functions, nova_offer_index, nova_pending_requests
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery, Request, parse_groups
from accel.model.records import ProfileRecord
from accel.model.supply import nova_requests, placement_inventory
from accel.model.supply.nova_requests import NovaRequest, OfferSet


def prepare_profile_for_nova(ctx: RequestContext, profile: ProfileRecord) -> ProfileRecord:
    """Return the profile as Nova must see it, once Placement offers a unit for each group.

    Nova reads a profile just before it schedules, and builds its query from the answer. So the
    groups are rewritten to name the resource classes that providers show. Any other caller gets
    the profile unchanged.
    """
    cloud = ctx.backend.cloud
    if not (cloud.placement and ctx.identity.has_service_token):
        return profile
    fleet = ctx.ledger.read(nova_offer_index.list_offer_sets)
    groups = list(profile.groups)
    requests: list[NovaRequest] = []
    functions: dict[str, Request] = {}
    for index, group in enumerate(parse_groups(profile.groups)):
        wanted = NovaRequest.from_group(group)
        if not wanted:
            continue
        if not group.image:
            groups[index] = nova_requests.rewrite_plain_group(groups[index], wanted, fleet)
            requests.append(wanted)
        elif any(offer_set.is_region for offer_set in fleet.values()):
            images, function_id = _try_find_image(ctx, group.image), group.image.function_id()
            request = nova_requests.build_function_request(wanted, images, function_id, fleet)
            name = placement_inventory.function_class(request)
            groups[index] = nova_requests.rewrite_function_group(groups[index], wanted, name, fleet)
            if any(offer_set.offers_serving(request) for offer_set in fleet.values()):
                functions[name] = request
            requests.append(replace(wanted, request=request))

    if cloud.limits:
        names = {key.removeprefix("resources:") for group in groups for key in group}
        prefix = placement_inventory.CLASS_PREFIX
        cloud.limits.register_unlimited({name for name in names if name.startswith(prefix)})
    _request_supply(ctx, profile.name, requests, functions, fleet)
    return replace(profile, groups=groups)


def _request_supply(
    ctx: RequestContext,
    profile_name: str,
    requests: Sequence[NovaRequest],
    functions: Mapping[str, Request],
    fleet: Mapping[str, OfferSet],
) -> None:
    """Have the conductor retype cards and publish new functions, and wait a while for that."""
    ledger, timeout = ctx.ledger, timedelta(seconds=ctx.backend.cloud.supply.supply_wait)
    retyping = [
        each for each in requests if not each.request.images and each.may_need_retype(fleet)
    ]
    pending = []
    if retyping:
        if len(requests) > 1:
            host = ledger.read(nova_pending_requests.choose_common_host, profile_name, requests)
            retyping = [replace(each, host=host) for each in retyping]
        pending = ledger.write(nova_pending_requests.add_pending_requests, retyping, fleet, timeout)
    added = bool(functions) and ledger.write(nova_functions.add_functions, functions, timeout)

    def is_on_offer() -> bool:
        if pending and not ledger.read(nova_pending_requests.are_answered, pending):
            return False
        return not added or ledger.read(nova_functions.regions_are_published, fleet)

    with suppress(TooManyWaiting, Overloaded):  # Nova may find a host even without the wait.
        ctx.wait(timeout.total_seconds(), is_on_offer, bool)


def _try_find_image(ctx: RequestContext, query: ImageQuery) -> tuple[Image, ...] | None:
    """Return the matching bitstreams, or None on any error.

    Nova would not pass an error on, so the bind is left to report it.
    """
    with suppress(AccelError):
        return ctx.find_image(query)
    return None
