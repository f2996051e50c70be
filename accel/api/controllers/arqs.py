"""/v2/accelerator_requests: Cyborg's ARQs, which Nova creates, binds with PATCH and deletes."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Annotated, Literal

from pydantic import Field

from accel.api import microversions, policy, replies, views
from accel.api.context import SHOULD_ABORT, RequestContext
from accel.api.http.routing import route
from accel.api.nova import arq_lookup, arq_patch, server_projects
from accel.api.request_fields import (
    MAX_PAGE,
    Body,
    CommaSeparated,
    Name,
    PageQuery,
    Query,
    Text,
    Uuid,
    WaitQuery,
    canonical_uuid,
)
from accel.errors import (
    BindFailed,
    Forbidden,
    Invalid,
    NoRoom,
    NotAcceptable,
    NotFound,
    Overloaded,
    TooManyWaiting,
    Unavailable,
    Unresolved,
)
from accel.ledger.allocation import arqs, bind_arqs, releases
from accel.ledger.supply import marked_profiles, mixed_types
from accel.model.profiles import MAX_UNITS
from accel.model.records import ArqRecord, Page
from accel.model.states import ArqState

TARGET_FIELDS = ("hostname", "device_rp_uuid", "instance_uuid")
PUBLISH_WAIT = timedelta(seconds=10)
QUICK_BIND = timedelta(seconds=1)


class NewArqs(Body):
    device_profile_name: Text


class ArqOperation(Body):
    op: Literal["add", "remove"]
    path: Literal["/hostname", "/device_rp_uuid", "/instance_uuid", "/project_id"]
    value: Name | None = None


Operations = Annotated[list[ArqOperation], Field(min_length=1, max_length=4)]
Patch = Annotated[dict[Uuid, Operations], Field(min_length=1, max_length=MAX_UNITS)]


class ArqQuery(PageQuery):
    instance: Uuid | None = None
    bind_state: Literal["resolved"] | None = None


class DeleteQuery(Query):
    arqs: Annotated[list[Uuid], Field(max_length=MAX_PAGE), CommaSeparated] | None = None
    instance: Uuid | None = None
    force: bool = False


class ArqsController:
    @route("GET", "/v2/accelerator_requests", "cyborg:arq:get_all", also=[409, 423, 429])
    def get_all(self, ctx: RequestContext, query: ArqQuery) -> replies.ArqList:
        """List accelerator requests. With `instance`, this is also Nova's lookup.

        With `instance` and `bind_state=resolved`, the reply is 423 until all are shown as `Bound`
        or `BindFailed`. The built-in server first waits for a bind that is under a second old.

        With `instance` and a service token, it reaches every project. If `[nova]` has credentials,
        it then also keeps a server from starting without its devices. The reply is 409 after a
        failed bind, if a unit is `Lost` or on another host than the server, or if the server has
        fewer requests than its profile. It is 503 if such a server cannot be checked because Nova
        is down. During an unshelve it waits for the bind, for up to `bind_timeout`. A shelve is
        never refused.
        """
        resolved = [ArqState.BOUND]
        if not ctx.backend.cloud.nova:  # With Nova, BindFailed is shown as BindStarted.
            resolved.append(ArqState.BIND_FAILED)
        if query.instance is None:
            page = ctx.ledger.read(
                arqs.list_page, query.paging(), states=resolved if query.bind_state else None
            )
        else:

            def read_page() -> Page[ArqRecord]:
                return ctx.instance_ledger.read(arqs.list_page, query.paging(), query.instance)

            if query.bind_state:
                page = _read_after_quick_binds(ctx, read_page)
            else:
                page = arq_lookup.list_server_arqs(ctx, query.instance, read_page)
            if query.bind_state and any(arq.state not in resolved for arq in page.items):
                raise Unresolved(f"Instance {query.instance} has requests that are still binding.")
        return {"arqs": [views.show_arq(ctx, each) for each in page.items], **ctx.next_link(page)}

    @route("GET", "/v2/accelerator_requests/{uuid}", "cyborg:arq:get_one")
    def get_one(self, ctx: RequestContext, uuid: Uuid) -> replies.Arq:
        return views.show_arq(ctx, ctx.ledger.read(arqs.get, [uuid])[0])

    @route("POST", "/v2/accelerator_requests", "cyborg:arq:create", 201)
    def create(self, ctx: RequestContext, body: NewArqs) -> replies.ArqList:
        """Create an unbound accelerator request for each unit of a profile.

        The requests come group by group, and within a group in the alphabetical order of their
        classes. Where a group is repeated, by `accel:count` or for several cards, its first copy
        keeps its index as `device_profile_group_id`. The other copies are numbered on from the last
        stored group.
        """
        made = ctx.ledger.write(arqs.create, body.device_profile_name)
        return {"arqs": [views.show_arq(ctx, arq) for arq in made]}

    @route("PATCH", "/v2/accelerator_requests", "cyborg:arq:update", 202)
    def patch(self, ctx: RequestContext, query: WaitQuery, body: Patch) -> None:
        """Bind or unbind accelerator requests, with a service token.

        The body has a list of operations for each request's UUID. To bind, `add` values for
        `/hostname`, `/device_rp_uuid` and `/instance_uuid`. To unbind, `remove` all three, without
        values. From microversion 2.1, an admin may also add `/project_id`.

        One call must bind all of an instance's requests, and claims all or none. They are bound
        after the 202. With `wait`, a bind that fails in that time gives 409. A group with
        `accel:attach_target=container` is refused. With Placement, only handles that Nova can
        attach are bound.
        """
        _bind_or_unbind(ctx, body, query.wait)

    @route("PATCH", "/v2/accelerator_requests/{uuid}", "cyborg:arq:update", 202)
    def patch_one(self, ctx: RequestContext, uuid: Uuid, query: WaitQuery, body: Patch) -> None:
        """Bind or unbind requests, of which the path names one."""
        if uuid not in body:
            raise Invalid(f"body: it has no operations for {uuid}, which the path names.")
        _bind_or_unbind(ctx, body, query.wait)

    @route("DELETE", "/v2/accelerator_requests", "cyborg:arq:delete", 204)
    def delete_many(self, ctx: RequestContext, query: DeleteQuery) -> None:
        """Delete accelerator requests, by their UUIDs or by their instance.

        Their units are released. If one of `arqs` is unknown, the others are deleted and the reply
        is 404. Deleting by `instance`, or deleting a request that has one, needs a service token
        even from an admin, who may give `force=true` instead.
        """
        if bool(query.arqs) == bool(query.instance):
            raise Invalid("query: give either arqs or instance.")
        if query.force:
            ctx.authorize(policy.FORCE)
            ctx.ledger.write(releases.force_release, query.arqs, query.instance)
        elif query.instance:
            ctx.require_service_token("Deleting an instance's accelerator requests")
            with _publishing_release(ctx, instance=query.instance):
                server_projects.delete_server_arqs(ctx, query.instance)
        else:
            _delete_arqs(ctx, query.arqs or ())

    @route("DELETE", "/v2/accelerator_requests/{uuid}", "cyborg:arq:delete", 204)
    def delete(self, ctx: RequestContext, uuid: Uuid) -> None:
        """Delete an accelerator request."""
        _delete_arqs(ctx, [uuid])


def _read_after_quick_binds(
    ctx: RequestContext, read_page: Callable[[], Page[ArqRecord]]
) -> Page[ArqRecord]:
    """Read a page of ARQs, first waiting briefly for binds that have only just begun.

    A client that gets 423 asks again, which costs more than holding the answer a moment.
    """

    def has_no_recent_bind(page: Page[ArqRecord]) -> bool:
        binding = (arq for arq in page.items if arq.state is ArqState.BIND_STARTED)
        recently = ctx.backend.ledger.clock() - QUICK_BIND
        return all((arq.updated_at or arq.created_at) < recently for arq in binding)

    # Only the built-in server is known to have threads to spare.
    seconds = QUICK_BIND.total_seconds() if SHOULD_ABORT in ctx.request.environ else 0
    with suppress(Overloaded, TooManyWaiting):
        return ctx.wait(seconds, read_page, has_no_recent_bind, arqs=lambda page: page.items)
    return read_page()


def _bind_or_unbind(ctx: RequestContext, patch: Patch, wait: float) -> None:
    """Apply a PATCH: `add` operations bind all its ARQs, and `remove` operations unbind them."""
    ctx.require_service_token("Binding or unbinding")
    verbs = {operation.op for operations in patch.values() for operation in operations}
    if verbs == {"remove"}:
        for uuid, operations in patch.items():
            if not {operation.path[1:] for operation in operations} >= set(TARGET_FIELDS):
                raise Invalid(f"{uuid}: unbinding removes /{', /'.join(TARGET_FIELDS)} together.")
        ctx.ledger.write(releases.unbind, list(patch))
        return
    if verbs != {"add"}:
        raise Invalid("op: one PATCH either binds (add) or unbinds (remove), not both.")

    targets = {uuid: _parse_target(ctx, uuid, operations) for uuid, operations in patch.items()}
    try:
        with ctx.measure_claim():
            arq_patch.bind(ctx, server_projects.add_server_projects(ctx, targets))
    except NoRoom as error:  # Cyborg's status for "no free handle".
        error.status = NotFound.status
        raise
    if wait:
        bound = ctx.wait(
            wait,
            lambda: ctx.instance_ledger.read(arqs.get, list(targets)),
            lambda found: all(arq.state is not ArqState.BIND_STARTED for arq in found),
            arqs=list,
        )
        if faults := [arq.fault for arq in bound if arq.fault]:
            raise BindFailed(f"The bind failed: {'; '.join(faults)}.", faults)


def _parse_target(
    ctx: RequestContext, uuid: str, operations: Sequence[ArqOperation]
) -> bind_arqs.BindTarget:
    """Read from one ARQ's `add` operations the host, provider and instance to bind it to."""
    values = {operation.path.removeprefix("/"): operation.value for operation in operations}
    if len(values) < len(operations):
        raise Invalid(f"{uuid}: a path occurs twice.")
    if "project_id" in values:
        if ctx.version < microversions.PROJECT_IN_PATCH:
            raise NotAcceptable(f"/project_id needs microversion {microversions.PROJECT_IN_PATCH}.")
        if not ctx.allows(policy.ALL_PROJECTS):
            raise Forbidden("/project_id may be set only by an admin.")

    def required(name: str) -> str:
        """Return the value given for a path, or raise Invalid if it is missing or malformed."""
        value = values.get(name)
        if not value:
            raise Invalid(f"{uuid}: binding needs a value for /{name}.")
        try:
            return canonical_uuid(value) if name.endswith("_uuid") else value
        except ValueError as error:
            raise Invalid(f"/{name}: {error}.") from None

    hostname, provider, instance = map(required, TARGET_FIELDS)
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", hostname):
        raise Invalid(f"/hostname: {hostname!r} is not a host name.")
    return bind_arqs.BindTarget(hostname, provider, instance, values.get("project_id"))


@contextmanager
def _publishing_release(
    ctx: RequestContext, uuids: Sequence[str] = (), instance: str | None = None
) -> Iterator[None]:
    """After the block deletes Nova's ARQs, wait until Placement shows it if their cards mix types.

    Nova drops the allocations next, which must not show as room for a larger unit.
    """
    ledger, hosts = ctx.ledger, set[int]()
    if ctx.backend.cloud.placement and ctx.identity.has_service_token:
        hosts = ledger.read(mixed_types.hosts_with_former_types, uuids, instance)
    yield
    if hosts:
        with suppress(Unavailable):  # The release is stored, so it must not be refused.
            ctx.wait(
                PUBLISH_WAIT.total_seconds(),
                lambda: all(ledger.read(marked_profiles.are_published, host) for host in hosts),
                bool,
                nova=True,
            )


def _delete_arqs(ctx: RequestContext, uuids: Sequence[str]) -> None:
    """Delete the ARQs that exist, then raise NotFound for any others, as Nova expects."""
    has_service_token = ctx.identity.has_service_token
    with _publishing_release(ctx, uuids):
        deleted = ctx.ledger.write(releases.delete_arqs, uuids, placed_too=has_service_token)
    if deleted is None:
        ctx.require_service_token("Deleting an accelerator request that has an instance")
    arqs.require_found(uuids, deleted or ())
