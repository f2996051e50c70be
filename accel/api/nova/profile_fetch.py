"""The API's part in what Placement offers: Nova's fetch of a profile, and claims under way."""

from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from accel.api.context import RequestContext
from accel.errors import AccelError, Overloaded, TooManyWaiting
from accel.ledger.supply import nova_functions, nova_offer_index, nova_pending_requests
from accel.model.hardware import Image
from accel.model.profiles import ImageQuery, parse_groups
from accel.model.records import ProfileRecord
from accel.model.supply import nova_requests, placement_inventory
from accel.model.supply.nova_requests import NovaRequest


def prepare_profile_for_nova(ctx: RequestContext, profile: ProfileRecord) -> ProfileRecord:
    """Nova reads a profile just before it schedules, and makes its query from the answer.

    So the answer names the classes that providers show, and waits until one has a unit.
    """
    cloud, ledger = ctx.backend.cloud, ctx.ledger
    if not (cloud.placement and ctx.identity.has_service_token):
        return profile
    fleet = ledger.read(nova_offer_index.list_offer_sets)
    groups, wants, functions = list(profile.groups), [], {}
    for number, group in enumerate(parse_groups(profile.groups)):
        if not (want := NovaRequest.from_group(group)):
            continue
        if not group.image:
            groups[number] = nova_requests.rewrite_plain_group(groups[number], want, fleet)
            wants.append(want)
        elif any(menu.is_region for menu in fleet.values()):
            images, function_id = _images(ctx, group.image), group.image.function_id()
            request = nova_requests.build_function_request(want, images, function_id, fleet)
            name = placement_inventory.function_class(request)
            groups[number] = nova_requests.rewrite_function_group(groups[number], want, name, fleet)
            if any(menu.offers_serving(request) for menu in fleet.values()):
                functions[name] = request
            wants.append(replace(want, request=request))

    if cloud.limits:
        keys = (key.removeprefix("resources:") for each in groups for key in each)
        cloud.limits.register_unlimited(
            {name for name in keys if name.startswith(placement_inventory.CLASS_PREFIX)}
        )

    wait = timedelta(seconds=cloud.supply.supply_wait)
    varying = [want for want in wants if not want.request.images and want.may_need_retype(fleet)]
    if varying and len(wants) > 1:
        host = ledger.read(nova_pending_requests.choose_common_host, profile.name, wants)
        varying = [replace(want, host=host) for want in varying]
    short = (
        ledger.write(nova_pending_requests.add_pending_requests, varying, fleet, wait)
        if varying
        else []
    )
    new = bool(functions) and ledger.write(nova_functions.add_functions, functions, wait)

    def is_on_offer() -> bool:
        answered = not short or ledger.read(nova_pending_requests.are_answered, short)
        return answered and (not new or ledger.read(nova_functions.regions_are_published, fleet))

    with suppress(TooManyWaiting, Overloaded):  # Nova may be lucky without it.
        ctx.wait(wait.total_seconds(), is_on_offer, bool)
    return replace(profile, groups=groups)


def _images(ctx: RequestContext, query: ImageQuery) -> tuple[Image, ...] | None:
    """Nova would not pass an error on, so the bind is left to report it."""
    with suppress(AccelError):
        return ctx.find_image(query)
    return None
