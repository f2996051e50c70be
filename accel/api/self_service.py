"""Lets members bind, extend and release for themselves, where their project's quota says so.

It concerns only callers who fail the route's own rule.
"""

from collections.abc import Mapping

from accel.api import policy
from accel.api.context import RequestContext
from accel.errors import Forbidden
from accel.ledger.allocation import self_service
from accel.ledger.projects import quotas

SERVICE_FIELDS = ("replaces", "scheduler", "deployable_uuid", "more_deployable_uuids", "offer")
"""They move an instance, speak for Kubernetes, or pass over accel's choice of cards."""


def may_bind(ctx: RequestContext, rule: str) -> None:
    """Admit the caller as a member who serves itself, or raise Forbidden for `rule`."""
    _admit(ctx, rule, has_bindings_suffices=False)


def may_release(ctx: RequestContext, rule: str) -> None:
    """Like `may_bind`, but what members have bound stays theirs if self-service is turned off."""
    _admit(ctx, rule, has_bindings_suffices=True)


def check_binding(ctx: RequestContext, fields: Mapping[str, object]) -> None:
    """Raise Forbidden if a new binding has a field that this caller may not give."""
    is_for_another = fields["project_id"] not in (None, ctx.identity.project_id)
    if is_for_another and not ctx.allows(policy.FOR_PROJECT):
        raise Forbidden("project_id: only an admin or a service may bind for another project.")
    for name in SERVICE_FIELDS:
        if ctx.is_self_service and fields[name]:
            raise Forbidden(f"{name}: only an admin or a service may give it.")


def _admit(ctx: RequestContext, rule: str, *, has_bindings_suffices: bool) -> None:
    if not ctx.allows(policy.SELF_SERVICE):
        ctx.authorize(rule)
    ctx.is_self_service = True
    quota = ctx.ledger.read(quotas.find, ctx.identity.project_id)
    if quota and quota.self_service:
        return
    if not (has_bindings_suffices and ctx.ledger.read(self_service.has_bindings)):
        raise Forbidden(
            f"Policy does not allow {rule}, "
            "and the project's quota does not have self_service=true."
        )
