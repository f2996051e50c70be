"""What it takes for Nova never to start a server without its devices, nor to strand one."""

from collections.abc import Callable
from datetime import timedelta

from oslo_log import log

from accel.api.context import RequestContext
from accel.errors import (
    BindFailed,
    Unavailable,
    Unresolved,
)
from accel.ledger.supply import nova_start_checks
from accel.model.hostnames import same_host
from accel.model.records import ArqRecord, Page
from accel.model.states import ArqState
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


def _novas(page: Page[ArqRecord]) -> list[ArqRecord]:
    return [arq for arq in page.items if not arq.binding_uuid]


def _is_resolved(page: Page[ArqRecord]) -> bool:
    return all(arq.state is not ArqState.BIND_STARTED for arq in _novas(page))
