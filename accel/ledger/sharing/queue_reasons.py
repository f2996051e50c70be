"""Words why a queued request waits, and whether waiting can help."""

from dataclasses import replace

import sqlalchemy as sa

from accel.db.tables import capacity_rows
from accel.errors import OverQuota, Refused
from accel.ledger.projects import quota_check
from accel.ledger.scheduling import host_filter, host_search, quota_search
from accel.ledger.sharing import queue_store
from accel.ledger.sharing.queue_store import QueuedRequest
from accel.ledger.transaction import Transaction
from accel.model.scheduling import planner
from accel.model.scheduling.group_planner import NoFit
from accel.model.scheduling.ranking import Preference

OTHERS_FIRST = "There is room, but the requests ahead of it are served first."
NO_ROOM = "No host has room for it now"
NO_HOST = "No host has the cards for it, even when idle"
ABOVE_WHOLE_QUOTA = "It needs a larger quota, whatever its project releases."
MAX_PLANNED_HOSTS = 4
"""If more hosts than these have enough cards, one of them is taken to suit."""

_HOSTS_WITH_CARDS = (
    sa.select(capacity_rows.c.host_id)
    .where(host_filter.has_offer_hash(capacity_rows, "hashes"))
    .group_by(capacity_rows.c.host_id)
    .having(sa.func.count(capacity_rows.c.deployable_id.distinct()) >= sa.bindparam("cards"))
    .limit(MAX_PLANNED_HOSTS + 1)
)


def describe(tx: Transaction, request: QueuedRequest, refusal: Refused | OverQuota) -> str:
    """Return a refusal as the reason of every request of its line. So it names no profile."""
    wanted, project = request.alternatives[-1], request.caller.project_id
    if isinstance(refusal, OverQuota):
        allowance = quota_check.find_allowance(tx, project)
        try:
            quota_search.within_quota(tx, wanted, allowance and allowance.when_idle())
        except OverQuota:
            return f"{refusal} {ABOVE_WHOLE_QUOTA}"
        return str(refusal)
    return f"{NO_ROOM if _could_fit(tx, request) else NO_HOST}: {'; '.join(refusal.reasons)}."


def _could_fit(tx: Transaction, request: QueuedRequest) -> bool:
    """Return whether a request may fit on some host, once that is idle and open."""
    wanted = request.alternatives[-1]
    if (named := host_search.requested_host_id(tx, wanted)) is not None:
        hosts = [named]
    else:
        needs = queue_store.list_needs(tx, request)
        values = ({"cards": cards, "hashes": list(hashes)} for cards, hashes in needs)
        hosts = min((list(tx.execute(_HOSTS_WITH_CARDS, e).scalars()) for e in values), key=len)

    def fits_when_idle(host: int) -> bool:
        states = host_search.usable_states(host_search.load_hosts(tx, [host])[host], wanted)
        idle = {name: replace(each, held=(), closed=None) for name, each in states.items()}
        plan = planner.plan_host(
            idle, wanted.groups, Preference(wanted.spread), one_node=wanted.same_numa_node
        )
        return not isinstance(plan, NoFit)

    return len(hosts) > MAX_PLANNED_HOSTS or any(map(fits_when_idle, hosts))


def without_cards(reason: str) -> str:
    """Return a reason without its list of cards, for readers who may not see what hosts hold."""
    summary = reason.partition(":")[0]
    return f"{summary}." if summary in (NO_ROOM, NO_HOST) else reason
