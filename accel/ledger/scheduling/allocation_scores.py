"""Scores the allocation candidates of Nova's scheduler, for the weigher. Nothing is claimed."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import sqlalchemy as sa

from accel.db.json_columns import parsed
from accel.db.tables import capacity_rows, deployables, devices
from accel.ledger import deployable_store, host_index
from accel.ledger.scheduling import host_filter
from accel.ledger.transaction import Transaction
from accel.model.profiles import ANY_GPU, Request
from accel.model.scheduling import assignments, planner, ranking
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.state import DeployableState
from accel.model.topology import UNKNOWN_LOCATION, Location

COST_IDLE_CARD = 4
"""For each idle card of a host on which one is opened. It is more than a binding counts, as it
has to outweigh Nova's own weighers, which spread servers and avoid a host that has just built."""
PLAN_SCALE = 8
"""Multiplies the planner's cost, so that a step of closeness outweighs a host of idle cards."""

_BY_ID = deployables.c.id.in_(sa.bindparam("ids"))
_PROVIDER_STATES = (
    sa.select(
        *deployables.c["rp_uuid", "id", "due_at"],
        *capacity_rows.c["state_hash", "closed", "numa_node", "host_id"],
        parsed(devices.c.location, Location),
        host_filter.HOST_ALIVE.label("alive"),
    )
    .select_from(devices.join(deployables).join(capacity_rows))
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
    rows = {row.rp_uuid: row for row in tx.execute(_PROVIDER_STATES, {"providers": providers})}
    # One sample stands for all the deployables in its state. The index does not show work in
    # progress, so a deployable that has some is its own sample.
    samples: dict[object, int] = {}
    sample_of = {}
    for provider, row in rows.items():
        bucket = row.id if row.due_at else (row.state_hash, row.closed, row.numa_node, row.alive)
        sample_of[provider] = samples.setdefault(bucket, row.id)
    loaded = deployable_store.load(tx, _BY_ID, ids=list(samples.values()))
    states = {each.row.id: each.state() for each in loaded}
    idle_cards = {} if spread else host_index.idle_cards(tx, {row.host_id for row in rows.values()})

    @functools.cache
    def plan_cost(targets: tuple[tuple[str, int, Location], ...]) -> float | None:
        """Return the cost with each group on a named copy of a sample, or None if that fails."""
        named = {
            name: _as_granted(replace(states[sample], location=location), group[0])
            for group, (name, sample, location) in zip(groups, targets, strict=True)
        }
        return planner.cost_on(named, groups, [each[0] for each in targets], Preference(spread))

    def allocation_cost(allocation: Sequence[str]) -> float | None:
        if not all(sample_of.get(provider) in states for provider in allocation):
            return None
        # Providers are named by position, so that allocations of the same form share a result.
        targets = (
            (str(allocation.index(p)), sample_of[p], rows[p].location or UNKNOWN_LOCATION)
            for p in allocation
        )
        if (cost := plan_cost(tuple(targets))) is None:
            return None
        used = [states[sample_of[provider]] for provider in allocation]
        idle: Mapping[str, int] = idle_cards.get(rows[allocation[0]].host_id, {})
        return PLAN_SCALE * cost + _packing_cost(used, idle)

    costs = list(map(allocation_cost, allocations))
    best = min((each for each in costs if each is not None), default=0)
    return [0 if each is None else ranking.score(each, best) for each in costs]


def _as_granted(state: DeployableState, request: Request) -> DeployableState:
    """Return the state with only its type on offer, if the request would otherwise pick a size."""
    if request.resource_class != ANY_GPU:
        return state
    spec = assignments.with_type_on_offer(state.assignment, state.deployable)
    return replace(state, deployable=spec)


def _packing_cost(used: Sequence[DeployableState], idle_cards: Mapping[str, int]) -> float:
    """Return the cost of opening those deployables that are idle, on a host with `idle_cards`."""
    offers = (o for state in used if not state.occupants() for o in state.deployable.offers)
    kinds = set(filter(None, map(ranking.card_kind, offers)))
    # A host is chosen for its GPUs before its NICs.
    counts = [idle_cards.get(kind, 0) for kind in kinds & {ANY_GPU} or kinds]
    return COST_IDLE_CARD * min(fmean(counts or [0]), ranking.MAX_COUNTED_IDLE)
