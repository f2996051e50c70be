"""The requests that Nova is scheduling now.

Nova fetches a profile just before it schedules a server. Each group of it is stored here as a
pending request. That is *answered* once enough units are on offer, and lasts until it expires.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from accel import codec
from accel.db.tables import pending_requests, vans
from accel.ledger import clock_jumps, delays
from accel.ledger.scheduling import host_search
from accel.ledger.supply import nova_offer_index
from accel.ledger.transaction import Transaction
from accel.model.profiles import Request
from accel.model.scheduling.planner import BindRequest
from accel.model.states import VanState
from accel.model.supply.nova_policy import TypeDemand
from accel.model.supply.nova_requests import NovaRequest, OfferSets

MAX_PENDING = 64
"""For each distinct request. Any tenant can make Nova fetch a profile."""
MAX_BINDS = 2000
"""The recent binds that are read to find out which requests have ended."""
HOSTS_TO_TRY = 8

_NOT_BOUND = pending_requests.c.instance_uuid.is_(None)


class BindMatches(NamedTuple):
    """Which pending requests a bind has followed."""

    waiting: dict[NovaRequest, list[sa.Row[Any]]]
    """The rows that no bind has followed, oldest first."""
    newly_bound: dict[int, str]
    """By the id of a row, the instance that it has now turned out to be for."""


def choose_common_host(
    tx: Transaction, profile_name: str, requests: Sequence[NovaRequest]
) -> int | None:
    """Return a host on which Nova could be offered all of a profile's groups, or None.

    The host that the fewest other pending requests have chosen is preferred.
    """
    groups = [[each.for_planner()] * each.amount for each in requests]
    pending = tx.execute(sa.select(pending_requests.c.request).where(_NOT_BOUND)).scalars()
    times_chosen = Counter(codec.load(NovaRequest, each).host for each in pending)
    usable = []
    search = host_search.HostSearch(tx, BindRequest(profile_name, groups))
    for found in search.run(None, HOSTS_TO_TRY):
        for_nova = {d.row.name: d.spec for d in found.deployables if d.row.offered_type is not None}
        if not all(plan.deployable in for_nova for plan in found.plans):
            continue
        offers = (for_nova[plan.deployable].offer(plan.places[0].offer) for plan in found.plans)
        if all(offer and each.admits(offer) for each, offer in zip(requests, offers, strict=True)):
            usable.append(found.host)
    return min(usable, key=lambda host: times_chosen[host], default=None)


def add_pending_requests(
    tx: Transaction, requests: Sequence[NovaRequest], sets: OfferSets, wait: timedelta
) -> list[int]:
    """Store requests that Nova is about to schedule. Return the ids of the unanswered ones."""
    unanswered = []
    for request in requests:
        digest = request_digest(request)
        same = (pending_requests.c.digest == digest) & (pending_requests.c.expires_at > tx.now)
        ahead = tx.execute(sa.select(sa.func.count()).where(same, _NOT_BOUND)).scalar_one()
        if ahead >= MAX_PENDING:
            continue
        answered = _count_servable(tx, request, sets) > ahead
        row = {
            "digest": digest,
            "request": codec.dump(request),
            "answered": answered,
            "created_at": tx.now,
            "expires_at": tx.now + wait + delays.NOVA_SCHEDULING_TIME,
        }
        key = tx.execute(pending_requests.insert(), row).inserted_primary_key
        if key and not answered:
            unanswered.append(key[0])
    return unanswered


def are_answered(tx: Transaction, ids: Sequence[int]) -> bool:
    """Return whether each of these pending requests has been answered or dropped."""
    waiting = pending_requests.c.id.in_(ids) & ~pending_requests.c.answered
    return tx.execute(sa.select(pending_requests.c.id).where(waiting).limit(1)).first() is None


def match_binds(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> BindMatches:
    """Match Nova's recent binds to these pending requests.

    A fetch names no server, so each bind is taken to end the oldest request like it.
    """
    matches = BindMatches(defaultdict(list), {})
    if not rows:
        return matches
    # A bind that a wrong clock has dated ahead would end every request until then.
    oldest = min(row.created_at for row in rows)
    recent = vans.c.created_at.between(oldest, tx.now + clock_jumps.MARGIN)
    binds = (
        sa.select(vans.c.request, vans.c.instance_uuid, vans.c.created_at)
        # Naming every state lets the database use its index on state and time.
        .where(vans.c.state.in_(VanState), recent, vans.c.by_nova)
        .order_by(vans.c.id)
        .limit(MAX_BINDS)
    )
    unmatched: dict[Request, Counter[str]] = defaultdict(Counter)
    bound_at = {}
    for van in tx.execute(binds):
        unmatched[NovaRequest.normalize(codec.load(Request, van.request))][van.instance_uuid] += 1
        bound_at[van.instance_uuid] = van.created_at
    # The rows that were matched earlier take their units first.
    for row in sorted(rows, key=lambda row: row.instance_uuid is None):
        request = codec.load(NovaRequest, row.request)
        units = unmatched[request.request]
        instance = row.instance_uuid
        if instance is None:
            later = (
                each for each, n in units.items() if n > 0 and bound_at[each] >= row.created_at
            )
            instance = next(later, None)
            if instance is None:
                matches.waiting[request].append(row)
                continue
            matches.newly_bound[row.id] = instance
        units[instance] -= request.amount
    return matches


def request_digest(request: NovaRequest) -> str:
    """Return the key that equal pending requests share."""
    return hashlib.sha256(codec.to_json(request)).hexdigest()[:32]


def _count_servable(tx: Transaction, request: NovaRequest, sets: OfferSets) -> int:
    """Return how many requests like this one Placement could grant now, going by a sample."""
    demand = TypeDemand(request.serving_types(sets), request.amount, host=request.host)
    serving = {digest: sets[digest] for digest, _ in demand.offers}
    rows = nova_offer_index.sample_rows(tx, serving if request.host is None else {}, [demand])
    suitable = [row for row in rows.values() if row.offer_set in serving]
    return nova_offer_index.count_published(demand, suitable, sets)
