"""Handles Nova's PATCH that binds a server's ARQs."""

from collections.abc import Mapping
from functools import partial

from oslo_log import log

from accel.api.context import RequestContext
from accel.api.nova import server_quotas
from accel.errors import (
    AccelError,
    AlreadyBound,
    Conflict,
    LacksTraits,
    OverQuota,
    StillReleasing,
    Unavailable,
)
from accel.ledger.allocation import bind_arqs, releases
from accel.ledger.allocation.bind_arqs import BindTarget, NeedsImages, UsableHandles
from accel.ledger.supply import nova_version, placement_jobs
from accel.model.handles import MDEV
from accel.model.profiles import Images
from accel.model.supply.nova_mdev_support import mdev_refusal
from accel.model.supply.placement_inventory import NOVA_HANDLES

LOG = log.getLogger(__name__)


def bind(ctx: RequestContext, targets: Mapping[str, BindTarget]) -> None:
    """Bind each ARQ, named by its UUID, to its target."""
    try:
        ctx.claim_after_releases(partial(_bind_with_repairs, ctx, targets), nova=True)
    except AccelError as error:
        # After any other error the bind may have been stored, or be sent again.
        if error.status < 500 or isinstance(error, StillReleasing):
            for instance in {target.instance_uuid for target in targets.values()}:
                _undo_unshelve_allocation(ctx, instance)
        raise


def _undo_unshelve_allocation(ctx: RequestContext, instance: str) -> None:
    """Delete the allocation of a server whose unshelve is being refused, as Nova never would.

    Nova is waiting for the answer, so the server cannot be scheduled again meanwhile.
    """
    nova, placement = ctx.backend.cloud.nova, ctx.backend.cloud.placement
    if not (nova and placement):
        return
    try:
        server = nova.server(instance)
        if server and server.offloaded and server.task == "unshelving":
            placement.delete_allocations(instance)
    except (Conflict, Unavailable) as error:
        LOG.warning("Server %s may keep its allocation in Placement: %s", instance, error)


def _bind_with_repairs(ctx: RequestContext, targets: Mapping[str, BindTarget]) -> None:
    """Bind, with no regard to quotas in an evacuation.

    Nova does not try again after a refusal. So where its cause may be that the ledger is out of
    date, that is repaired once, and the bind is tried again.
    """
    instances = {target.instance_uuid for target in targets.values()}
    handles = _usable_handles(ctx)
    images: Images = {}
    evacuating: set[str] = set()
    repairs = {LacksTraits: _refresh_traits, AlreadyBound: _delete_leftover_arqs}
    while True:
        try:
            ctx.ledger.write(bind_arqs.bind, targets, images, handles, evacuating)
            return
        except NeedsImages as need:
            images = ctx.find_group_images(need.groups, instances)
        except (OverQuota, StillReleasing) as refusal:
            if evacuating or not (evacuating := server_quotas.find_evacuating(ctx, targets)):
                if isinstance(refusal, OverQuota):
                    server_quotas.record_refusal(ctx, refusal, instance_uuid=min(instances))
                raise
        except (AlreadyBound, LacksTraits) as refusal:
            repair = repairs.pop(type(refusal), None)
            try:
                repaired = repair is not None and repair(ctx, targets)
            except (Conflict, Unavailable) as error:
                raise type(refusal)(f"{refusal} {error}", refusal.reasons) from error
            if not repaired:
                raise


def _usable_handles(ctx: RequestContext) -> UsableHandles:
    """Return the types of attach handle that this cloud's Nova can give to a guest."""
    cloud = ctx.backend.cloud
    if not cloud.placement:
        return UsableHandles()  # Then there is no Nova, and the caller may be able to use any.
    attaches_mdevs = ctx.ledger.read(nova_version.api_attaches_mdev)
    if attaches_mdevs is None:  # No conductor has had an answer yet.
        attaches_mdevs = cloud.nova_attaches_mdev()
    if why := mdev_refusal(attaches_mdevs, cloud.oldest_compute_release):
        return UsableHandles(tuple(each for each in NOVA_HANDLES if each != MDEV), why)
    return UsableHandles(NOVA_HANDLES)


def _refresh_traits(ctx: RequestContext, targets: Mapping[str, BindTarget]) -> bool:
    """Copy the providers' traits from Placement, and return whether there is one to ask.

    Nova's scheduler may have gone by a trait that was set since the conductor last looked.
    """
    placement = ctx.backend.cloud.placement
    if placement is None:
        return False
    for provider in {target.rp_uuid for target in targets.values()}:
        traits, _ = placement.traits(provider)
        ctx.ledger.write(placement_jobs.record_outside_traits, provider, traits)
    return True


def _delete_leftover_arqs(ctx: RequestContext, targets: Mapping[str, BindTarget]) -> bool:
    """Delete the ARQs that an earlier attempt left bound. Return whether a server is on no host.

    Nova deletes none after a failed unshelve, nor before it tries a new server's next host because
    the first could not claim its CPUs or memory.
    """
    instances = {target.instance_uuid for target in targets.values()}
    without_host = [instance for instance in instances if _is_on_no_host(ctx, instance)]
    for instance in without_host:
        ctx.instance_ledger.write(releases.delete_superseded, instance, list(targets))
    return bool(without_host)


def _is_on_no_host(ctx: RequestContext, instance: str) -> bool:
    """Return whether Nova has taken the server off its host, or has yet to put it on one."""
    nova = ctx.backend.cloud.nova
    server = nova.server(instance) if nova else None
    return server is not None and (server.offloaded or (server.building and not server.node))
