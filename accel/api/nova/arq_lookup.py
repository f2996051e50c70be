"""Handles Nova's lookup of a server's ARQs, so that it never starts one without its devices.

Nova is asked where the server is, except just after a new server's bind. If Nova is down, the
server's released VANs tell whether it has changed hosts, until they are pruned or their host is
forgotten.
"""

from collections.abc import Callable
from datetime import timedelta

from oslo_log import log

from accel.api.context import RequestContext
from accel.errors import BindFailed, Unavailable, Unresolved
from accel.ledger.supply import nova_start_checks
from accel.model.hostnames import same_host
from accel.model.records import ArqRecord, Page
from accel.model.states import ArqState
from accel.openstack.nova import Server

LOG = log.getLogger(__name__)
JUST_BOUND = timedelta(minutes=1)


def list_server_arqs(
    ctx: RequestContext, instance: str, read_page: Callable[[], Page[ArqRecord]]
) -> Page[ArqRecord]:
    """Return an instance's ARQs, or raise if Nova must not start the server with them.

    On a start, a reboot or a rebuild Nova attaches whatever it is given, and looks at no state.
    Only an error stops it. While it waits for a bind, an error does what a failed event does.
    """
    page, cloud = read_page(), ctx.backend.cloud
    caller_is_nova = (cloud.nova or cloud.placement) and ctx.identity.has_service_token
    if not (caller_is_nova and _nova_arqs(page)):
        return page
    risks = ctx.ledger.read(nova_start_checks.find_start_risks, instance)
    ready = all(arq.state is ArqState.BOUND and not arq.fault for arq in _nova_arqs(page))
    # A boot need not wait for Nova. Later, the record of a former host may have been deleted.
    if ready and not (risks.moved or risks.missing) and _is_just_bound(ctx, page):
        return page
    try:
        server = cloud.nova.server(instance) if cloud.nova else None
    except Unavailable:
        _require_no_fault(page)
        if risks.moved or risks.missing:
            raise
        return page if ready else _wait_until_bound(ctx, instance, read_page)
    if server and server.task.startswith("shelving"):
        return page  # It starts nothing, and the unshelve will bind new devices.
    _require_no_fault(page)
    if server is None or server.building:
        return page
    if _is_evacuating_to_arqs(ctx, instance, server, page, risks.node):
        return page
    if risks.missing:
        raise BindFailed(
            f"Server {instance} lacks {risks.missing} of its accelerator requests; "
            "shelve and unshelve it to bind new ones."
        )
    return page if ready else _wait_until_bound(ctx, instance, read_page)


def _is_just_bound(ctx: RequestContext, page: Page[ArqRecord]) -> bool:
    """Return whether one of Nova's ARQs changed in the last minute, as on a first boot."""
    bound_at = max(arq.updated_at or arq.created_at for arq in _nova_arqs(page))
    return abs(ctx.ledger.clock() - bound_at) < JUST_BOUND


def _is_evacuating_to_arqs(
    ctx: RequestContext, instance: str, server: Server, page: Page[ArqRecord], node: str | None
) -> bool:
    """Return whether the server is being evacuated to the host of its ARQs.

    Raise BindFailed if it is on another host, and is not. That is so after a failed evacuation,
    and the addresses in its handles are those of other devices there.
    """
    host, nova = _nova_arqs(page)[0].hostname, ctx.backend.cloud.nova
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


def _wait_until_bound(
    ctx: RequestContext, instance: str, read_page: Callable[[], Page[ArqRecord]]
) -> Page[ArqRecord]:
    """Return the ARQs once their binds have ended. Raise if one failed, or time runs out.

    Nova takes this answer as final: it drops every event while it unshelves.
    """
    LOG.info("Instance %s is being unshelved or started, so the answer waits for it", instance)
    page = ctx.wait(ctx.backend.bind_timeout, read_page, _is_resolved, nova=True)
    _require_no_fault(page)
    if not _is_resolved(page):
        raise Unresolved(f"Instance {instance} has requests that are still binding.")
    return page


def _require_no_fault(page: Page[ArqRecord]) -> None:
    """Raise BindFailed if one of Nova's ARQs has failed, or lost its unit."""
    for arq in _nova_arqs(page):
        if arq.fault:
            raise BindFailed(f"Accelerator request {arq.uuid} has no device: {arq.fault}.")


def _nova_arqs(page: Page[ArqRecord]) -> list[ArqRecord]:
    """Return the ARQs that Nova bound, which are those outside any binding."""
    return [arq for arq in page.items if not arq.binding_uuid]


def _is_resolved(page: Page[ArqRecord]) -> bool:
    """Return whether the binds of all Nova's ARQs have ended."""
    return all(arq.state is not ArqState.BIND_STARTED for arq in _nova_arqs(page))
