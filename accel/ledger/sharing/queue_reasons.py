"""Words why a queued request waits, and whether waiting can help."""

import sqlalchemy as sa

from accel.db.tables import capacity_rows
from accel.errors import OverQuota, Refused
from accel.ledger.projects import quota_check
from accel.ledger.scheduling import host_filter, quota_search
from accel.ledger.sharing import queue_store
from accel.ledger.sharing.queue_store import QueuedRequest
from accel.ledger.transaction import Transaction

OTHERS_FIRST = "There is room, but the requests ahead of it are served first."
NO_ROOM = "No host has room for it now"
NO_HOST = "No host has the cards for it, even when idle"
ABOVE_WHOLE_QUOTA = "It needs a larger quota, whatever its project releases."

_HOST_WITH_CARDS = (
    sa.select(capacity_rows.c.host_id)
    .where(host_filter.has_offer_hash(capacity_rows, "hashes"))
    .group_by(capacity_rows.c.host_id)
    .having(sa.func.count(capacity_rows.c.deployable_id.distinct()) >= sa.bindparam("cards"))
    .limit(1)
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
    could_fit = all(
        tx.execute(_HOST_WITH_CARDS, {"cards": cards, "hashes": list(hashes)}).first()
        for cards, hashes in queue_store.list_needs(tx, request)
    )
    return f"{NO_ROOM if could_fit else NO_HOST}: {'; '.join(refusal.reasons)}."


def without_cards(reason: str) -> str:
    """Return a reason without its list of cards, for readers who may not see what hosts hold."""
    summary = reason.partition(":")[0]
    return f"{summary}." if summary in (NO_ROOM, NO_HOST) else reason
