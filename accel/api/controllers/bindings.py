"""/v2/bindings: bind a profile to an instance, on devices that accel picks."""

import uuid as uuids
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from accel.api import replies, self_service, views
from accel.api.context import RequestContext
from accel.api.http.routing import route
from accel.api.nova import allocations, server_projects
from accel.api.request_fields import (
    Body,
    Duration,
    HandleTypes,
    Name,
    PageQuery,
    ProjectId,
    Query,
    Text,
    Uuid,
    Wait,
    WaitQuery,
)
from accel.errors import BindFailed, Invalid, NotFound
from accel.ledger.allocation import (
    bind_options,
    bind_profile,
    bindings,
    displacement,
    lease_terms,
    releases,
)
from accel.ledger.inventory import profiles
from accel.ledger.sharing import queue_admission, queue_listing
from accel.ledger.supply import kubernetes_supply
from accel.model.profiles import MAX_GROUPS, Group, Request, parse_groups
from accel.model.records import BindingOptions, BindingRecord, ProfileRecord
from accel.model.scheduling.planner import BindRequest
from accel.model.states import BindingState

PUBLIC_ONLY = (
    "A profile that a claim names gets only public bitstreams; "
    "for a private one, an admin names the profile in a DeviceClass."
)


class NewBinding(Body):
    instance_uuid: Uuid
    device_profile_name: Name | None = None
    uuid: Uuid | None = None
    hostname: Name | None = None
    numa_node: Annotated[int, Field(ge=0, le=65535)] | None = None
    numa_policy: Literal["required", "preferred"] | None = None
    deployable_uuid: Uuid | None = None
    more_deployable_uuids: Annotated[list[Uuid], Field(max_length=MAX_GROUPS - 1)] = Field([])
    replaces: Uuid | None = None
    offer: Name | None = None
    scheduler: Literal["kubernetes"] | None = None
    handle_types: HandleTypes | None = None
    private_bitstreams: bool = False
    project_id: ProjectId | None = None
    duration: Duration | None = None
    queue: bool = False
    queue_timeout: Duration | None = None
    allow_drained: bool = False


class BindingQuery(PageQuery):
    instance: Uuid | None = None
    hostname: Text | None = None
    wait: Wait = 0


class DeleteQuery(Query):
    instance: Uuid


class BindingsController:
    @route("POST", "/v2/bindings", "accel:binding:create", 201, or_if=self_service.may_bind)
    def create(self, ctx: RequestContext, query: WaitQuery, body: NewBinding) -> replies.Binding:
        """Bind a profile to an instance, on devices that accel picks, now or once there is room.

        The reply is 201 if it is bound, 202 if it is queued or in progress, and 409 if it was
        refused or has failed. A failed binding stays until it is deleted, or `unbound_expiry` has
        passed. An instance may have several bindings, all on one host.

        A call that got no answer may still take effect, so give a `uuid`, which makes it safe to
        repeat. Once that binding is released, a repeat gets 409 `released` for `retention_days`.

        - `hostname`, `numa_node`, `numa_policy`, `deployable_uuid` and `handle_types` narrow the
          choice.
        - `project_id` is the project that gets the units, if the caller may bind for others. A
          server of Nova's, or an instance that has units, keeps its project. Another project's
          instance gives 409, which names neither its owner nor its host.
        - `duration` makes it a lease. With `queue`, it waits for room for at most `queue_timeout`.
          Neither goes with `scheduler` or `replaces`.
        - `offer` names the offer to take on `deployable_uuid`, and makes the profile optional.
          Without one, one unit is bound, under a profile that accel makes: `accel-offer-CLASS`, or
          `accel-offer-container-CLASS` if the offer is for containers.
        - With `scheduler`, the deployable must be on offer to Kubernetes as that type. The bind
          loads only public bitstreams unless `private_bitstreams` is true, and a refusal says only
          what a tenant may know. `more_deployable_uuids` binds one unit on each further card of a
          partition. They must be distinct and on one host, and the offer must be a whole card.
        - `allow_drained` lets an admin test a drained host, which the bind must name.
        - `replaces`, the UUID of another binding, begins a move. The new binding may be on another
          host, and takes the other's project and slots. Until the move ends, the instance takes
          only further replacements, on that host. `POST /v2/moves` replaces them all at once.
        """
        self_service.check_binding(ctx, vars(body))
        ctx.reply_reaches_tenant = bool(body.scheduler)  # It ends up in a pod's events.
        _check_queue_fields(body)
        _check_allow_drained(ctx, body)
        profile = _find_profile(ctx, body)
        uuid = body.uuid or str(uuids.uuid4())
        new = bindings.NewBinding(
            uuid,
            body.instance_uuid,
            profile,
            _binding_options(body),
            body.replaces,
            project_id=body.project_id,
            queue=body.queue,
            queue_timeout=body.queue_timeout,
        )
        lease_terms.require_leasable(new.options, new.replaces)
        displacement.retry_displacing(ctx.ledger, lambda: _claim_once(ctx, new, body))
        ctx.created_uuid = new.uuid
        binding = _wait_for_binding(ctx, new.uuid, query.wait)
        if binding.state is BindingState.BIND_FAILED:
            raise BindFailed(f"Binding {new.uuid} failed: {binding.fault}.", [str(binding.fault)])
        if binding.state is not BindingState.BOUND:
            ctx.status = 202
        return views.show_binding(ctx, binding)

    @route("GET", "/v2/bindings", "accel:binding:get_all")
    def get_all(self, ctx: RequestContext, query: BindingQuery) -> replies.BindingList:
        page = ctx.wait(
            query.wait,
            lambda: ctx.ledger.read(
                bindings.list_page, query.paging(), query.instance, query.hostname
            ),
            lambda page: all(map(_is_resolved, page.items)),
        )
        shown = [views.show_binding(ctx, each) for each in _with_queue_entries(ctx, page.items)]
        return {"bindings": shown, **ctx.next_link(page)}

    @route("GET", "/v2/bindings/{uuid}", "accel:binding:get_one")
    def get_one(self, ctx: RequestContext, uuid: Uuid, query: WaitQuery) -> replies.Binding:
        return views.show_binding(ctx, _wait_for_binding(ctx, uuid, query.wait))

    @route("DELETE", "/v2/bindings", "accel:binding:delete", 204, or_if=self_service.may_release)
    def delete_many(self, ctx: RequestContext, query: DeleteQuery) -> None:
        """Release all the bindings of an instance, and cancel those that are queued."""
        ctx.ledger.write(releases.delete_instance_arqs, query.instance, bindings_only=True)

    @route(
        "DELETE", "/v2/bindings/{uuid}", "accel:binding:delete", 204, or_if=self_service.may_release
    )
    def delete(self, ctx: RequestContext, uuid: Uuid) -> None:
        """Release a binding, or cancel it if it is queued."""
        ctx.ledger.write(releases.delete_binding, uuid)


def _claim_once(ctx: RequestContext, new: bindings.NewBinding, body: NewBinding) -> None:
    """Store the binding, unless an earlier copy of the call has."""
    if not (body.uuid and ctx.ledger.read(bindings.is_repeat, new)):
        with ctx.measure_claim():
            ctx.claim_after_releases(partial(_claim_units, ctx, new, body))


def _claim_units(ctx: RequestContext, new: bindings.NewBinding, body: NewBinding) -> None:
    """Choose devices for a new binding and store it, or else queue it or raise Refused."""
    if not (body.scheduler or body.replaces):
        new = replace(
            new, servers_project=server_projects.project_from_nova(ctx, new.instance_uuid)
        )
    if body.more_deployable_uuids and body.deployable_uuid and body.offer:
        cards = [body.deployable_uuid, *body.more_deployable_uuids]
        ctx.ledger.read(kubernetes_supply.require_whole_cards, cards, body.offer)
    groups = parse_groups(new.profile.groups) * (1 + len(body.more_deployable_uuids))
    anywhere = BindRequest(
        new.profile.name,
        _unit_requests(ctx, groups, body),
        hostname=body.hostname,
        deployable_uuid=body.deployable_uuid,
        more_deployable_uuids=body.more_deployable_uuids,
        allow_drained=body.allow_drained,
        spread=ctx.backend.spread,
        group_numbers=[group.number for group in groups],
    )
    alternatives = bind_options.alternatives(anywhere, new.options)

    ledger = ctx.ledger
    if ctx.reply_reaches_tenant:  # An admin's refusals quote drivers and operators.
        ledger = ledger.on_behalf_of(replace(ledger.caller, sees_all=False))
    bind = partial(bind_profile.bind, ledger, new, alternatives)
    claim = partial(allocations.claim_around_allocations, ctx, bind)
    if new.queue:
        queue_admission.bind_or_queue(ledger, new, alternatives, claim, ctx.backend.queue)
    else:
        claim()


def _check_queue_fields(body: NewBinding) -> None:
    if body.queue_timeout and not body.queue:
        raise Invalid("queue_timeout: it needs queue=true.")
    if body.queue and body.scheduler:
        raise Invalid(f"queue: with scheduler={body.scheduler}, that scheduler does the waiting.")
    if body.queue and body.replaces:
        raise Invalid("queue: a move cannot wait in the queue; ask again when there is room.")


def _check_allow_drained(ctx: RequestContext, body: NewBinding) -> None:
    if not body.allow_drained:
        return
    ctx.authorize("accel:host:drain")
    if not (body.hostname or body.deployable_uuid):
        raise Invalid("allow_drained: it needs the host or the deployable to be named.")
    if body.queue:
        raise Invalid("allow_drained: such a bind cannot wait in the queue.")


def _binding_options(body: NewBinding) -> BindingOptions:
    return BindingOptions(
        hostname=body.hostname,
        numa_node=body.numa_node,
        numa_policy=body.numa_policy,
        deployable_uuid=body.deployable_uuid,
        offer=body.offer,
        scheduler=body.scheduler,
        handle_types=tuple(body.handle_types or ()),
        private_bitstreams=body.private_bitstreams,
        duration=body.duration,
    )


def _unit_requests(
    ctx: RequestContext, groups: Sequence[Group], body: NewBinding
) -> list[list[Request]]:
    """Return the requests for the profile's units, with their bitstreams looked up.

    A Kubernetes claim gets only public bitstreams by default: any tenant may name a profile in
    one, and must not get accel-kube's own rights.
    """
    types = body.handle_types or ()
    public_only = bool(body.scheduler) and not body.private_bitstreams
    try:
        return ctx.unit_requests(groups, body.instance_uuid, types, public_only=public_only)
    except NotFound as error:
        if not public_only:
            raise
        raise NotFound(f"{error} {PUBLIC_ONLY}") from error


def _find_profile(ctx: RequestContext, body: NewBinding) -> ProfileRecord:
    """Return the named profile, or else the one that accel keeps for the named offer."""
    if (body.offer or body.scheduler) and not body.deployable_uuid:
        raise Invalid("deployable_uuid: a binding that names an offer or a scheduler needs it.")
    if body.more_deployable_uuids and not (body.offer and body.scheduler):
        raise Invalid("more_deployable_uuids: it needs an offer and a scheduler.")
    if body.device_profile_name and body.replaces:
        return ctx.ledger.read(profiles.get_for_move, body.device_profile_name, body.replaces)
    if body.device_profile_name:
        return ctx.ledger.read(profiles.get, body.device_profile_name)
    if not (body.offer and body.deployable_uuid):
        raise Invalid("device_profile_name: it is required, unless the binding names an offer.")
    return kubernetes_supply.ensure_offer_profile(ctx.ledger, body.deployable_uuid, body.offer)


def _wait_for_binding(ctx: RequestContext, uuid: str, seconds: float) -> BindingRecord:
    """Read a binding, waiting up to `seconds` for its bind to end."""
    read = partial(ctx.ledger.read, bindings.get, uuid)
    binding = ctx.wait(seconds, read, _is_resolved, arqs=lambda each: each.arqs)
    (binding,) = _with_queue_entries(ctx, [binding])
    return binding


def _with_queue_entries(ctx: RequestContext, records: list[BindingRecord]) -> list[BindingRecord]:
    """Add the positions of those that are queued. That reads the whole queue, so no poll does."""
    if all(each.state is not BindingState.QUEUED for each in records):
        return records
    return ctx.ledger.read(queue_listing.with_entries, records)


def _is_resolved(binding: BindingRecord) -> bool:
    """Return whether the bind has ended, in success or failure."""
    return binding.state not in (BindingState.QUEUED, BindingState.BIND_STARTED)
