"""Changes the types that deployables offer to Nova, as profiles and pending requests demand.

`accel.model.supply.nova_policy` decides. This module gathers its input and stores the result.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from accel.db.tables import deployables, pending_requests, profiles
from accel.errors import Invalid
from accel.ledger import deployable_store
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory.profiles import IS_CURRENT
from accel.ledger.supply import nova_offer_index, nova_pending_requests
from accel.ledger.transaction import Transaction
from accel.model.profiles import OFFER_PROFILE_PREFIX, parse_groups
from accel.model.scheduling.assignments import NOVA
from accel.model.supply import nova_policy
from accel.model.supply.nova_policy import SupplyOptions, TypeDemand
from accel.model.supply.nova_requests import NovaRequest

_DEMAND_VERSION = sa.select(
    sa.select(sa.func.count()).select_from(profiles).label("profile_count"),
    sa.select(sa.func.max(profiles.c.id)).label("last_profile"),
    sa.select(sa.func.max(pending_requests.c.id)).label("last_request"),
    sa.select(sa.func.min(pending_requests.c.expires_at)).label("first_expiry"),
    sa.exists().where(~pending_requests.c.answered).label("unanswered"),
)


@dataclass(frozen=True)
class DemandVersion:
    """A summary that changes whenever Nova's demand does."""

    profiles: tuple[int, int | None]
    """Their number, and the highest id."""
    last_request: int | None
    urgent: bool
    """A pending request is unanswered, or has expired."""


class TypeChange(NamedTuple):
    serial: int
    """That of the assignment on which the decision was based."""
    offer: str | None
    """The type for a blank deployable or a free part, or None to start retyping an open one."""


@dataclass
class RetypeDecision:
    """What to write after one run of the policy. It is false if there is nothing."""

    changes: dict[int, TypeChange] = field(default_factory=dict)
    """By the id of a deployable. The other fields have the ids of pending requests."""
    answered: list[int] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    bound: dict[int, str] = field(default_factory=dict)
    """The instance that each turned out to be for."""

    def __bool__(self) -> bool:
        return bool(self.changes or self.answered or self.dropped or self.bound)


def read_demand_version(tx: Transaction) -> DemandVersion:
    """Return, in one statement, a value that tells whether the policy has to run again."""
    row = tx.execute(_DEMAND_VERSION).one()
    expired = row.first_expiry and row.first_expiry <= tx.now
    urgent = bool(row.unanswered or expired)
    return DemandVersion((row.profile_count, row.last_profile), row.last_request, urgent)


def list_profile_requests(tx: Transaction) -> list[NovaRequest]:
    """Return the distinct requests that Nova could make for the groups of the stored profiles.

    Groups with a bitstream are left out: a region is open to every function, so it has no type.
    """
    made_by_users = ~profiles.c.name.startswith(OFFER_PROFILE_PREFIX)
    found: set[NovaRequest | None] = set()
    query = sa.select(profiles.c.groups).where(IS_CURRENT, made_by_users)
    for stored in tx.execute(query).scalars():
        try:
            groups = parse_groups(stored)
        except Invalid:  # It was stored under laxer rules.
            continue
        found.update(NovaRequest.from_group(group) for group in groups if not group.image)
    return sorted(filter(None, found), key=repr)


def decide_types(
    tx: Transaction, profile_requests: Sequence[NovaRequest], options: SupplyOptions
) -> RetypeDecision:
    """Run the policy: decide which deployables change type, and which requests stop waiting."""
    sets = nova_offer_index.list_offer_sets(tx)
    pending = tx.execute(sa.select(pending_requests).order_by(pending_requests.c.id)).all()
    live = [row for row in pending if row.expires_at > tx.now]
    expired = [row.id for row in pending if row.expires_at <= tx.now]
    waiting, newly_bound = nova_pending_requests.match_binds(tx, live)
    decision = RetypeDecision(dropped=expired, bound=newly_bound)

    since = tx.now - timedelta(seconds=options.drain_time)
    bound = (row for row in pending if row.instance_uuid or row.id in newly_bound)
    recently_bound = Counter(row.digest for row in bound if row.created_at > since)
    demands = {
        request: TypeDemand(
            request.serving_types(sets),
            request.amount,
            waiting=len(waiting.get(request, ())),
            recent=recently_bound[nova_pending_requests.request_digest(request)],
            host=request.host,
        )
        for request in dict.fromkeys([*profile_requests, *waiting])
        if request.may_need_retype(sets)
    }
    sampled = nova_offer_index.sample_rows(tx, sets, demands.values())
    rows = [row for row in sampled.values() if row.offer_set in sets]
    plan = nova_policy.plan_types(
        [nova_offer_index.to_nova_deployable(row, sets[row.offer_set]) for row in rows],
        list(dict.fromkeys(demands.values())),
        options,
    )
    for deployable_id, offer in plan.changes.items():
        serial = nova_offer_index.assignment_of(sampled[deployable_id]).serial
        decision.changes[deployable_id] = TypeChange(serial, offer)

    unchanged = [row for row in rows if row.id not in plan.changes]
    ready_in_time = [
        each for each in plan.expected if options.waits_out_retype or not each.retyping
    ]
    for request, queue in waiting.items():
        demand = demands.get(request, TypeDemand(()))
        served_now = nova_offer_index.count_published(demand, unchanged, sets)
        served_soon = sum(map(demand.requests_served_by, ready_in_time))
        _decide_queue(decision, queue, served_now, served_soon)
    return decision


def apply_decision(tx: Transaction, decision: RetypeDecision, *, include_unmanaged: bool) -> None:
    """Store a decision: change the deployables' assignments, and update the pending requests."""
    if decision.changes:
        for deployable in deployable_store.lock(tx, deployables.c.id.in_(decision.changes)):
            _apply_change(tx, deployable, decision.changes[deployable.row.id], include_unmanaged)
    request_id, update = pending_requests.c.id, pending_requests.update()
    for each, instance in decision.bound.items():
        tx.execute(update.where(request_id == each), {"instance_uuid": instance, "answered": True})
    if decision.answered:
        tx.execute(update.where(request_id.in_(decision.answered)), {"answered": True})
    if decision.dropped:
        tx.execute(pending_requests.delete().where(request_id.in_(decision.dropped)))


def _decide_queue(
    decision: RetypeDecision, queue: Sequence[sa.Row[Any]], served_now: int, served_soon: int
) -> None:
    """Answer the oldest of some equal requests, let the next wait, and drop the rest."""
    for position, row in enumerate(queue):
        if row.answered:
            continue
        if position < served_now:
            decision.answered.append(row.id)
        elif position >= served_soon:
            # Nova will find no host for it, so it must not hold a card against the others.
            decision.dropped.append(row.id)


def _apply_change(
    tx: Transaction, deployable: StoredDeployable, change: TypeChange, include_unmanaged: bool
) -> None:
    """Change an assignment, unless a bind or another conductor was quicker, and reindex it."""
    before = deployable.assignment
    state, _ = nova_offer_index.state_for_nova(deployable, include_unmanaged)
    free_part = nova_offer_index.free_part_types(tx, state)
    if before.serial == change.serial and nova_offer_index.index_columns(tx, state)["idle"]:
        if change.offer and before.scheduler is None and state.deployable.offer(change.offer):
            deployable.set_assignment(before.open_to(NOVA, change.offer))
        elif change.offer is None and before.scheduler == NOVA:
            deployable.set_assignment(before.start_retype())
    elif before.serial == change.serial and change.offer and change.offer in free_part:
        deployable.set_assignment(before.start_free_part_retype(change.offer))
    state, _ = nova_offer_index.state_for_nova(deployable, include_unmanaged)
    values = nova_offer_index.index_columns(tx, state)
    if deployable.assignment != before:
        values["provider_generation"] = None
    tx.execute(deployables.update().where(deployables.c.id == deployable.row.id), values)
