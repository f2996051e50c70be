"""Holds Nova's servers to their projects' quotas, except in an evacuation.

Nova makes the same calls to create, to unshelve and to evacuate, so it has to be asked which it
is doing. That happens only once a quota is in the way.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from oslo_log import log

from accel.api import policy
from accel.api.context import RequestContext
from accel.errors import OverQuota, Unavailable
from accel.ledger.allocation import bind_arqs
from accel.ledger.allocation.bind_arqs import BindTarget
from accel.ledger.projects import quota_check
from accel.ledger.scheduling import quota_search
from accel.ledger.transaction import Transaction
from accel.model.reporting.counters import RefusalReason
from accel.model.scheduling.planner import BindRequest

LOG = log.getLogger(__name__)


def narrow_fetch(ctx: RequestContext, request: BindRequest) -> Sequence[BindRequest]:
    """Return the ways to serve a profile that Nova fetches within the quota, or raise OverQuota.

    A fetch names no server. So the caller's quota applies only if the server must be its own;
    for any other, the bind decides.
    """
    try:
        variants = ctx.ledger.read(_within_callers_quota, request)
    except OverQuota as error:
        if not _is_for_callers_server(ctx):
            return [request]
        ctx.backend.ledger.counters.count(RefusalReason.QUOTA)
        record_refusal(ctx, error, subject=request.profile_name)
        raise
    return variants if variants == [request] or _is_for_callers_server(ctx) else [request]


def find_evacuating(ctx: RequestContext, targets: Mapping[str, BindTarget]) -> set[str]:
    """Return the instances of a PATCH that are being evacuated."""
    by_instance = {target.instance_uuid: target for target in targets.values()}
    return {instance for instance, target in by_instance.items() if _is_evacuating(ctx, target)}


def record_refusal(ctx: RequestContext, error: OverQuota, **named: str) -> None:
    """Put a refusal in the history, as Nova shows its user only the status."""
    fields = {"project_id": error.project, "detail": "; ".join(error.reasons), **named}
    with suppress(Unavailable):
        ctx.ledger.write(lambda tx: tx.record_event("quota.refused", **fields))


def _within_callers_quota(tx: Transaction, request: BindRequest) -> list[BindRequest]:
    allowance = quota_check.find_allowance(tx, tx.caller.project_id)
    return list(quota_search.within_quota(tx, request, allowance))


def _is_for_callers_server(ctx: RequestContext) -> bool:
    """Return whether a fetch is certain to be for the caller's project, and for no evacuation."""
    nova, is_admin = ctx.backend.cloud.nova, ctx.allows(policy.ALL_PROJECTS)
    if nova is None:
        return not is_admin  # By Nova's default policy, only an admin evacuates.
    try:
        if nova.is_scheduling_evacuation(ctx.identity.project_id or ""):
            return False
        return not (is_admin and nova.is_unshelving_any())
    except Unavailable as error:
        LOG.warning("Cannot ask why Nova fetches a profile: %s", error)
        return False


def _is_evacuating(ctx: RequestContext, target: BindTarget) -> bool:
    """Ask Nova, or else Placement. Without either, go by whether the server has changed hosts."""
    cloud, instance = ctx.backend.cloud, target.instance_uuid
    with suppress(Unavailable):
        if cloud.nova:
            return cloud.nova.is_evacuating(instance)
    with suppress(Unavailable):
        if cloud.placement:
            return cloud.placement.consumer(instance).hosts > 1
    LOG.warning("Neither Nova nor Placement says whether %s is being evacuated", instance)
    return ctx.ledger.read(bind_arqs.has_been_on_other_host, target)
