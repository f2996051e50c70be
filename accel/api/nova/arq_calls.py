"""What it takes for Nova never to start a server without its devices, nor to strand one."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

from oslo_log import log

from accel.api.context import RequestContext
from accel.errors import (
    AlreadyBound,
    BindFailed,
    Conflict,
    LacksTraits,
    Refused,
    Unavailable,
    Unresolved,
)
from accel.ledger.allocation import claims, releases
from accel.ledger.supply import nova_start_checks, nova_version, placement_jobs
from accel.model.handles import MDEV
from accel.model.hostnames import same_host
from accel.model.profiles import Images
from accel.model.records import ArqRecord, Page
from accel.model.scheduling.fit import Cause
from accel.model.states import ArqState
from accel.model.supply.nova_mdev_support import mdev_refusal
from accel.model.supply.placement_inventory import NOVA_HANDLES
from accel.openstack.nova import Server

LOG = log.getLogger(__name__)
JUST_BOUND = timedelta(minutes=1)


def list_server_arqs(
    ctx: RequestContext, instance: str, look: Callable[[], Page[ArqRecord]]
) -> Page[ArqRecord]:
    """Answer Nova's question for an instance's requests.

    On a start, a reboot or a rebuild Nova attaches whatever it is given, and looks at no state.
    Only an error stops it. While it waits for a bind, an error does what a failed event does.
    """
    page, cloud = look(), ctx.backend.cloud
    if not ((cloud.nova or cloud.placement) and ctx.identity.has_service_token and _novas(page)):
        return page
    doubts = ctx.ledger.read(nova_start_checks.find_start_risks, instance)
    ready = all(arq.state is ArqState.BOUND and not arq.fault for arq in _novas(page))
    # A boot need not wait for Nova. Later, the record of a former host may have been deleted.
    if ready and not (doubts.moved or doubts.missing) and _is_just_bound(ctx, page):
        return page
    try:
        server = cloud.nova.server(instance) if cloud.nova else None
    except Unavailable:
        _require_no_fault(page)
        if doubts.moved or doubts.missing:
            raise
        return page if ready else _when_bound(ctx, instance, look)
    if server and server.task.startswith("shelving"):
        return page  # It starts nothing, and the unshelve will bind new devices.
    _require_no_fault(page)
    if server is None or server.building or _is_arriving(ctx, instance, server, page, doubts.node):
        return page
    if doubts.missing:
        raise BindFailed(
            f"Server {instance} lacks {doubts.missing} of its accelerator requests; "
            "shelve and unshelve it to bind new ones."
        )
    return page if ready else _when_bound(ctx, instance, look)


def _is_just_bound(ctx: RequestContext, page: Page[ArqRecord]) -> bool:
    bound_at = max(arq.updated_at or arq.created_at for arq in _novas(page))
    return abs(ctx.ledger.clock() - bound_at) < JUST_BOUND


def _is_arriving(
    ctx: RequestContext, instance: str, server: Server, page: Page[ArqRecord], node: str | None
) -> bool:
    """Whether the server is being evacuated to the host of its requests.

    After a failed evacuation it is still on its old host, where the addresses in its handles
    are those of other devices. That raises.
    """
    host, nova = _novas(page)[0].hostname, ctx.backend.cloud.nova
    if server.offloaded or not (host and server.node):
        return False
    if same_host(host, server.node) or same_host(node or host, server.node):
        return False
    if nova and server.task.startswith("rebuild") and nova.is_evacuating(instance):
        return True
    raise BindFailed(
        f"Server {instance} is on {server.node}, but its devices are on {host}, as after a "
        "failed evacuation; evacuate it again."
    )


def _when_bound(
    ctx: RequestContext, instance: str, look: Callable[[], Page[ArqRecord]]
) -> Page[ArqRecord]:
    """For a Nova that takes this answer as final: it drops every event while it unshelves."""
    LOG.info("Instance %s is being unshelved or started, so the answer waits for it", instance)
    page = ctx.wait(ctx.backend.bind_timeout, look, _is_resolved, nova=True)
    _require_no_fault(page)
    if not _is_resolved(page):
        raise Unresolved(f"Instance {instance} has requests that are still binding.")
    return page


def _require_no_fault(page: Page[ArqRecord]) -> None:
    for arq in _novas(page):
        if arq.fault:
            raise BindFailed(f"Accelerator request {arq.uuid} has no device: {arq.fault}.")


def bind_arqs(ctx: RequestContext, targets: Mapping[str, claims.BindTarget]) -> None:
    """Nova does not try again after a refusal, so two kinds are looked into first."""
    images: Images = {}
    mends = {LacksTraits: _learn_traits, AlreadyBound: _drop_leftovers}
    # Without Placement there is no Nova, and the caller may be able to use any handle.
    handle_types: Sequence[str] = NOVA_HANDLES if ctx.backend.cloud.placement else ()
    no_mdevs = _mdev_refusal(ctx) if handle_types else ""
    if no_mdevs:
        handle_types = tuple(each for each in handle_types if each != MDEV)
    while True:
        try:
            ctx.ledger.write(claims.bind, targets, images, handle_types)
            return
        except claims.NeedsImages as need:
            images = ctx.find_group_images(
                need.groups, {each.instance_uuid for each in targets.values()}
            )
        except (AlreadyBound, LacksTraits) as refusal:
            mend = mends.pop(type(refusal), None)
            try:
                mended = mend is not None and mend(ctx, targets)
            except (Conflict, Unavailable) as error:
                raise type(refusal)(f"{refusal} {error}", refusal.reasons) from error
            if not mended:
                raise
        except Refused as refusal:
            if no_mdevs and refusal.cause == Cause.FORM and f" {MDEV} " in str(refusal):
                raise Refused(f"{refusal} {no_mdevs}.", [no_mdevs], Cause.FORM) from refusal
            raise


def _mdev_refusal(ctx: RequestContext) -> str:
    cloud = ctx.backend.cloud
    attaches = ctx.ledger.read(nova_version.api_attaches_mdev)
    if attaches is None:  # No conductor has had an answer yet.
        attaches = cloud.nova_attaches_mdev()
    return mdev_refusal(attaches, cloud.oldest_compute_release)


def _learn_traits(ctx: RequestContext, targets: Mapping[str, claims.BindTarget]) -> bool:
    """The scheduler may have gone by a trait that was set since the last sweep."""
    placement = ctx.backend.cloud.placement
    if placement:
        for provider in {target.rp_uuid for target in targets.values()}:
            ctx.ledger.write(
                placement_jobs.record_outside_traits, provider, placement.traits(provider)[0]
            )
    return placement is not None


def _drop_leftovers(ctx: RequestContext, targets: Mapping[str, claims.BindTarget]) -> bool:
    """An unshelve that fails leaves its requests bound."""
    instances = {target.instance_uuid for target in targets.values()}
    offloaded = [instance for instance in instances if _is_offloaded(ctx, instance)]
    for instance in offloaded:
        ctx.instance_ledger.write(releases.delete_superseded, instance, list(targets))
    return bool(offloaded)


def _is_offloaded(ctx: RequestContext, instance: str) -> bool:
    nova = ctx.backend.cloud.nova
    server = nova.server(instance) if nova else None
    return server is not None and server.offloaded


def _novas(page: Page[ArqRecord]) -> list[ArqRecord]:
    return [arq for arq in page.items if not arq.binding_uuid]


def _is_resolved(page: Page[ArqRecord]) -> bool:
    return all(arq.state is not ArqState.BIND_STARTED for arq in _novas(page))
