"""/v2/adoptions: give VANs that have no owner to an instance."""

import uuid as uuids
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import Field

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.request_fields import Body, Name, ProjectId, Uuid
from accel.errors import Conflict, Invalid, NotFound
from accel.ledger.allocation import adoptions, vans
from accel.ledger.inventory import profiles
from accel.ledger.supply import kubernetes_supply
from accel.model.hardware import Image
from accel.model.profiles import MAX_UNITS, ImageQuery, Images, parse_groups
from accel.model.records import ProfileRecord
from accel.model.scheduling.assignments import KUBERNETES, NOVA


class NewAdoption(Body):
    van_uuids: Annotated[list[Uuid], Field(min_length=1, max_length=MAX_UNITS)]
    instance_uuid: Uuid
    project_id: ProjectId | None = None
    device_profile_name: Name | None = None
    scheduler: Literal["nova", "kubernetes"] | None = None
    binding_uuid: Uuid | None = None


class AdoptionsController:
    @route("POST", "/v2/adoptions", "accel:van:adopt")
    def create(self, ctx: RequestContext, body: NewAdoption) -> replies.VanList:
        """Give VANs that have no owner to an instance.

        The call is safe to repeat, but not with another profile. `project_id` may be left out for a
        server of Nova's, and `device_profile_name` if the `scheduler` is `kubernetes`.
        """
        if len(set(body.van_uuids)) < len(body.van_uuids):
            raise Invalid("van_uuids: a VAN is named twice.")
        profile, scheduler = _find_profile(ctx, body), _decide_scheduler(ctx, body)
        if scheduler == NOVA and body.binding_uuid:
            raise Invalid("binding_uuid: a server of Nova's has requests, and no binding.")
        adoption = adoptions.Adoption(
            van_uuids=body.van_uuids,
            instance_uuid=body.instance_uuid,
            project_id=_decide_project(ctx, body, scheduler),
            profile=profile,
            images=_find_images(ctx, profile),
            scheduler=scheduler,
            binding_uuid=None if scheduler == NOVA else body.binding_uuid or str(uuids.uuid4()),
        )
        ctx.ledger.write(adoptions.adopt, adoption)
        adopted = (ctx.ledger.read(vans.get, uuid) for uuid in body.van_uuids)
        return {"vans": [views.show_van(ctx, van) for van in adopted]}


def _find_profile(ctx: RequestContext, body: NewAdoption) -> ProfileRecord:
    """Return the named profile, or for Kubernetes the profile of the first VAN's offer."""
    if body.device_profile_name:
        return ctx.ledger.read(profiles.get, body.device_profile_name)
    if body.scheduler != KUBERNETES:
        raise Invalid("device_profile_name: it is required, unless the scheduler is kubernetes.")
    van = ctx.ledger.read(vans.get, body.van_uuids[0])
    return kubernetes_supply.ensure_offer_profile(ctx.ledger, van.deployable_uuid, van.place.offer)


def _decide_scheduler(ctx: RequestContext, body: NewAdoption) -> str | None:
    """Return the scheduler to record; raise Conflict if Placement contradicts the body.

    Placement counts a server's units by its allocations, and other units as reserved. So the
    allocations decide whether the instance is Nova's, or a unit would count twice or never.
    """
    placement = ctx.backend.cloud.placement
    if placement is None:
        return body.scheduler
    providers = ctx.ledger.read(adoptions.list_providers, body.van_uuids)
    granted = set()
    for provider in providers:
        with suppress(Conflict):  # It is not in Placement.
            if body.instance_uuid in placement.allocations(provider):
                granted.add(provider)
    if granted and body.scheduler == KUBERNETES:
        raise Conflict(f"scheduler: {body.instance_uuid} is a server of Nova's; leave it out.")
    if not granted and body.scheduler != NOVA:
        return body.scheduler
    if lacking := sorted(set(providers) - granted):
        raise Conflict(
            f"Server {body.instance_uuid} has no allocation on resource provider {lacking[0]}; "
            "`accel audit` names the servers that have."
        )
    return NOVA


def _decide_project(ctx: RequestContext, body: NewAdoption, scheduler: str | None) -> str:
    """Return the server's project if Nova knows the instance, or else the body's."""
    nova = ctx.backend.cloud.nova
    server = nova.server(body.instance_uuid) if nova and scheduler != KUBERNETES else None
    if server and scheduler != NOVA and ctx.backend.cloud.placement:
        raise Conflict(
            f"Server {body.instance_uuid} has no allocation where these VANs are; "
            "`accel audit` names the servers that have."
        )
    if server and body.project_id not in (None, server.project_id):
        raise Conflict(
            f"project_id: server {body.instance_uuid} belongs to project {server.project_id}."
        )
    project = server.project_id if server else body.project_id
    if project:
        return project
    raise Invalid("project_id: it is required, unless the instance is a server of Nova's.")


def _find_images(ctx: RequestContext, profile: ProfileRecord) -> Images:
    """Look up the profile's bitstreams. One that was deleted since the bind is no error."""
    found: dict[ImageQuery, tuple[Image, ...]] = {}
    for query in {group.image for group in parse_groups(profile.groups) if group.image}:
        found[query] = ()
        with suppress(NotFound):
            found[query] = ctx.find_image(query)
    return found
