"""Holds a claim to its project's quota."""

from collections.abc import Collection
from dataclasses import replace

from accel.errors import Forbidden, OverQuota, StillReleasing
from accel.ledger.projects import holdings, quotas
from accel.ledger.transaction import Transaction
from accel.model.sharing.allowance import Allowance
from accel.model.sharing.quota import SELF_SERVICE, Quota


def find_allowance(
    tx: Transaction, project: str | None, replaces: str | None = None
) -> Allowance | None:
    """Return what the caller may claim for a project, or None if nothing limits that.

    `replaces` is the binding that a move starts from. No lock is taken, so the answer is only
    for planning. Raise Forbidden if the caller is a member that may not bind.
    """
    quota = _limiting(tx, project, quotas.find(tx, project) if project else None)
    if not (project and quota):
        return None
    replaced = holdings.of_binding(tx, replaces) if replaces else ()
    held = holdings.of_project(tx, project)
    return Allowance(project, quota, held, tx.caller.self_service, replaced)


def require_within_quota(tx: Transaction, project: str, van_uuids: Collection[str]) -> None:
    """Raise OverQuota if the project may not have these VANs, which have just been saved.

    Raise StillReleasing if that depends on whether units that it has released are still open.
    The quota's row stays locked until the commit, so the project's next claim, on whichever
    host, counts these VANs.
    """
    if quota := _limiting(tx, project, quotas.lock(tx, project)):
        held, claimed, replaced = holdings.apart_from_claim(tx, project, van_uuids)
        allowance = Allowance(project, quota, held, tx.caller.self_service, replaced)
        allowance.require(claimed)
        if not held.releasing:
            return
        at_worst = replace(held, units=[*held.units, *held.releasing])
        try:
            replace(allowance, held=at_worst).require(claimed)
        except OverQuota:
            raise StillReleasing(
                f"Project {project} is at its quota until its hosts have found the units "
                "that it has just released unused; try again."
            ) from None


def _limiting(tx: Transaction, project: str | None, quota: Quota | None) -> Quota | None:
    """Return the quota if it limits the caller's claims. Raise Forbidden if it allows none."""
    if tx.caller.self_service and not (quota and quota.self_service):
        raise Forbidden(
            f"Members of project {project} may not bind, as it has no quota with {SELF_SERVICE}."
        )
    return quota if quota and (quota.limits or tx.caller.self_service) else None
