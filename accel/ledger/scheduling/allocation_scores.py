"""Scores the allocation candidates of Nova's scheduler, for the weigher. Nothing is claimed."""

import functools
from collections.abc import Sequence

import sqlalchemy as sa

from accel.db.tables import capacity_rows, deployables
from accel.ledger import deployable_store
from accel.ledger.scheduling import host_filter
from accel.ledger.transaction import Transaction
from accel.model.profiles import Request
from accel.model.scheduling import planner, ranking
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.state import GroupRequest

_BY_ID = deployables.c.id.in_(sa.bindparam("ids"))
_PROVIDER_STATES = (
    sa.select(
        *deployables.c["rp_uuid", "id", "due_at"],
        *capacity_rows.c["state_hash", "closed", "numa_node"],
        host_filter.HOST_ALIVE.label("alive"),
    )
    .join(capacity_rows)
    .where(deployable_store.BY_PROVIDER, capacity_rows.c.ordinal == 0)
)


def score_allocations(
    tx: Transaction,
    groups: Sequence[Sequence[Request]],
    allocations: Sequence[Sequence[str]],
    spread: bool,
) -> list[float]:
    """Return a score for each of Nova's allocation candidates: 1 for the best, 0 if it fails.

    An allocation names a resource provider for each group.
    """
    providers = list({provider for allocation in allocations for provider in allocation})
    # One sample stands for all the deployables in its state. The index does not show work in
    # progress, so a deployable that has some is its own sample.
    samples: dict[object, int] = {}
    sample_of = {}
    for row in tx.execute(_PROVIDER_STATES, {"providers": providers}):
        bucket = row.id if row.due_at else (row.state_hash, row.closed, row.numa_node, row.alive)
        sample_of[row.rp_uuid] = samples.setdefault(bucket, row.id)
    loaded = deployable_store.load(tx, _BY_ID, ids=list(samples.values()))
    states = {each.row.id: each.state() for each in loaded}

    @functools.cache
    def plan_cost(targets: tuple[tuple[str, int], ...]) -> float | None:
        """Return the cost with each group on a named copy of a sample, or None if that fails."""
        requests = [GroupRequest(g, [name]) for g, (name, _) in zip(groups, targets, strict=True)]
        named = {name: states[sample] for name, sample in targets}
        plans = planner.plan_groups(named, requests, Preference(spread))
        return planner.total_cost(plans) if isinstance(plans, list) else None

    def allocation_cost(allocation: Sequence[str]) -> float | None:
        if not all(sample_of.get(provider) in states for provider in allocation):
            return None
        # Providers are named by position, so that allocations of the same form share a result.
        return plan_cost(tuple((str(allocation.index(p)), sample_of[p]) for p in allocation))

    costs = list(map(allocation_cost, allocations))
    best = min((each for each in costs if each is not None), default=0)
    return [0 if each is None else ranking.score(each, best) for each in costs]
