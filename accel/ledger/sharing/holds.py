"""Holds cards back for the oldest queued requests, and moves and ends those holds.

`accel.model.sharing.holding_back` decides. A held-back deployable has `held_for` set, which closes
it in the capacity index, in Placement and to Kubernetes.
"""

import heapq
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

import sqlalchemy as sa

from accel.db.tables import bindings, capacity_rows, deployables, devices, queue, usage, vans
from accel.errors import AccelError, Unavailable
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, dequeue, lease_terms, ownership
from accel.ledger.allocation.bindings import NO_HOST
from accel.ledger.availability import Closure
from accel.ledger.projects import quota_check, usage_rows
from accel.ledger.scheduling import host_filter, host_search, quota_search
from accel.ledger.sharing import queue_changes, queue_store
from accel.ledger.sharing.queue_store import IS_HELD_BACK, QUEUE, QueuedRequest
from accel.ledger.transaction import Ledger, Transaction
from accel.model.scheduling import planner
from accel.model.scheduling.ranking import Preference
from accel.model.sharing import holding_back
from accel.model.sharing.holding_back import Hold, HostLoad, QueueOptions
from accel.model.sharing.queue_order import Shares, Waiting
from accel.model.states import WANTED

MAX_PLANNED_HOSTS = 16
"""The best hosts that are planned on for one hold."""
PAUSE_FACTOR = 9
"""After a review, the next waits this many times as long as it took."""
LONGEST_PAUSE = 30
"""Seconds. A review may have been slow only because the database stalled."""

CARD = deployables.c
_ABANDONED = IS_HELD_BACK & ~sa.exists().where(QUEUE.binding_uuid == CARD.held_for)
_LIST_ABANDONED = sa.select(CARD.held_for).where(_ABANDONED).distinct()


class HoldKeeper:
    """One conductor's upkeep of the holds. Call `run` several times a second."""

    def __init__(self, ledger: Ledger, options: QueueOptions) -> None:
        self._ledger, self._options = ledger, options
        self._watcher = queue_changes.Watcher()
        self._reviewed_at = self._not_before = -float(holding_back.REVIEW_INTERVAL)
        self._is_due = self._is_stale = False
        self._unchanged: set[int] = set()
        """The held-back cards that have not changed since they were last planned on."""

    def run(self) -> None:
        """Review the holds if the queue or a quota has changed, or else now and then."""
        ledger, uptime = self._ledger, self._ledger.timekeeping.uptime
        changes = ledger.read(self._watcher.look)
        if changes is None:
            return
        began, age = uptime(), uptime() - self._reviewed_at
        self._unchanged.difference_update(changes.freed)
        self._is_stale |= bool(changes.freed) or age >= 6 * holding_back.REVIEW_INTERVAL
        self._is_due |= changes.queue or changes.quotas or changes.offers or changes.hold_expired
        self._is_due |= self._is_stale and age >= holding_back.REVIEW_INTERVAL
        if not self._is_due:
            return
        if began >= self._not_before:
            self._unchanged = _Review(ledger, self._options, self._unchanged).run()
            self._is_due = self._is_stale = False
            self._reviewed_at = uptime()
            pause = min(PAUSE_FACTOR * (self._reviewed_at - began), LONGEST_PAUSE)
            self._not_before = self._reviewed_at + pause
        # Last, so that the next request can have them before smaller ones take them.
        if abandoned := ledger.read(_list_abandoned):
            ledger.write(dequeue.end_holds, abandoned)


@dataclass(frozen=True)
class _Choice:
    host: int
    cards: frozenset[int]


class _Review:
    """Goes through the queue from its oldest request, and decides each one's hold afresh.

    Holds go by age. By the order of serving, a project that holds little could keep another's
    large request from ever getting one.
    """

    def __init__(self, ledger: Ledger, options: QueueOptions, unchanged: Set[int]) -> None:
        self._ledger, self._options, self._unchanged = ledger, options, unchanged
        self._hold_time = timedelta(seconds=options.hold_time)
        self._holds = ledger.read(queue_store.list_holds)
        self._loads: dict[str, list[HostLoad]] = {}
        self._holding: list[QueuedRequest] = []

    def run(self) -> set[int]:
        """Return the cards that are held back in the end."""
        ledger, now = self._ledger, self._ledger.clock()
        longest = now + self._hold_time  # The clock may have gone back.
        for hold in [each for each in self._holds.values() if not now < each.until <= longest]:
            self._end(hold.holder, ran_out=True)
        heap = sorted(ledger.read(queue_store.first_in_lines))
        shares = ledger.read(queue_store.list_shares, {each.project for each in heap})
        unseen = {number: hold.holder for number, hold in self._holds.items()}
        while heap:
            waiting = heapq.heappop(heap)
            if self._decide(waiting, shares):
                unseen.pop(waiting.id, None)
                if following := ledger.read(queue_store.next_in_line, waiting):
                    heapq.heappush(heap, following)
        for holder in unseen.values():
            self._end(holder)
        return {card for hold in self._holds.values() for card in hold.cards}

    def _decide(self, waiting: Waiting, shares: Shares) -> bool:
        """Place, keep or move a request's hold. Return False if it may have none."""
        ledger, current = self._ledger, self._holds.get(waiting.id)
        others = holding_back.stronger_holds(shares, waiting, self._holds.values())
        older = [each for each in others if each.holder.id < waiting.id]
        if waiting.shape in self._loads and not self._may_hold(waiting, older):
            return False
        if (request := ledger.read(queue_store.load, waiting)) is None:
            return True
        if waiting.shape not in self._loads:
            self._loads[waiting.shape] = ledger.read(_read_loads, request, self._hold_time)
            if not self._may_hold(waiting, older):
                return False
        ranked = holding_back.rank_hosts(waiting, self._hosts_for(waiting), others, current)
        own = [each for each in self._holding if each.caller.project_id == waiting.project]
        kept = current if current and current.cards <= self._unchanged else None
        try:
            as_owner = ledger.on_behalf_of(request.caller)
            choice = as_owner.read(_choose, request, ranked, own, others, kept)
        except Unavailable:
            raise
        except AccelError:  # It is over its quota, or the server is about to end it.
            return False
        if choice is None:
            return False
        self._holding.append(request)
        if current is None or choice.cards != current.cards:
            until = current.until if current else ledger.clock() + self._hold_time
            ledger.write(_store, waiting, choice, until)
            self._holds = ledger.read(queue_store.list_holds)
        return True

    def _hosts_for(self, waiting: Waiting) -> list[HostLoad]:
        return holding_back.large_enough(self._loads[waiting.shape], waiting.size)

    def _may_hold(self, waiting: Waiting, older: Collection[Hold]) -> bool:
        return holding_back.may_hold(self._options, waiting, self._hosts_for(waiting), older)

    def _end(self, holder: Waiting, *, ran_out: bool = False) -> None:
        self._ledger.write(dequeue.end_holds, [holder.uuid], ran_out=ran_out)
        self._holds.pop(holder.id, None)


def _list_abandoned(tx: Transaction) -> list[str]:
    """Return the bindings that have left the queue, and still have cards held back."""
    return list(tx.execute(_LIST_ABANDONED).scalars())


def _read_loads(tx: Transaction, request: QueuedRequest, hold_time: timedelta) -> list[HostLoad]:
    """Return the load of each open host that has every kind of unit that a request needs.

    It counts the cards of the kind of which the request needs the most.
    """
    needs = queue_store.list_needs(tx, request)
    is_open = capacity_rows.c.closed.in_([int(Closure.NO), int(Closure.HELD_BACK)])
    suitable = [
        sa.select(capacity_rows.c.host_id)
        .where(is_open, host_filter.has_offer_hash(capacity_rows, f"hashes{n}"))
        .distinct()
        for n in range(len(needs))
    ]
    cards = suitable[0].add_columns(capacity_rows.c.deployable_id).subquery()
    in_use = (vans.c.deployable_id == CARD.id) & vans.c.state.in_(WANTED)
    its_usage = (usage.c.van_uuid == vans.c.uuid) & usage_rows.IS_OPEN
    age, most = usage_rows.seconds(tx.now) - usage.c.started, holding_back.LONGEST_COUNTED_AGE
    ran_out = CARD.held_for.is_(None) & (CARD.held_until > tx.now - hold_time)
    query = (
        sa.select(
            cards.c.host_id,
            sa.func.count(CARD.id.distinct()),
            sa.func.count(vans.c.deployable_id.distinct()),
            sa.func.count(vans.c.instance_uuid.distinct()),
            sa.func.count(vans.c.id),
            sa.func.coalesce(sa.func.sum(sa.case((age > most, most), (age > 0, age))), 0.0),
            sa.func.count(sa.case((ran_out & (CARD.held_until <= tx.now), CARD.id)).distinct()),
        )
        .select_from(cards.join(deployables, CARD.id == cards.c.deployable_id))
        .outerjoin(vans, in_use)
        .outerjoin(usage, its_usage)
        .where(*(cards.c.host_id.in_(each.correlate(None)) for each in suitable[1:]))
        .group_by(cards.c.host_id)
    )
    hashes = {f"hashes{n}": list(need.offer_hashes) for n, need in enumerate(needs)}
    return list(map(HostLoad._make, tx.execute(query, hashes)))


def _choose(
    tx: Transaction,
    request: QueuedRequest,
    ranked: Sequence[int],
    holding: Sequence[QueuedRequest],
    others: Collection[Hold],
    kept: Hold | None,
) -> _Choice | None:
    """Return the cards to hold back on the first of the ranked hosts that could serve a request.

    Raise OverQuota unless the quota allows it together with the project's requests that are
    `holding` cards back already. The cards of the `others` are passed over. `kept` is its
    own hold, if that needs no new plan.
    """
    new, project = request.new, request.caller.project_id
    ownership.project_for_binding(tx, new.instance_uuid, None, project)
    lease_terms.allowed_duration(tx, project, new.options.duration)
    held = arqs.list_holding_units(tx, [new.instance_uuid])
    own_vans = frozenset(row.van_uuid for row in held)
    wanted = replace(request.alternatives[-1], project=project or "", held_vans=own_vans)
    allowance = quota_check.find_allowance(tx, project)
    together = [group for each in (*holding, request) for group in each.alternatives[-1].groups]
    quota_search.within_quota(tx, replace(wanted, groups=together), allowance)
    variants = list(quota_search.within_quota(tx, wanted, allowance))

    required = {host_search.requested_host_id(tx, wanted), *(row.host_id for row in held)} - {None}
    taken = {card for hold in others for card in hold.cards}
    hosts = [host for host in ranked if required <= {host}]
    for host in hosts[:MAX_PLANNED_HOSTS]:
        if kept and kept.host == host:
            return _Choice(host, kept.cards)
        on_host = [e for e in host_search.load_hosts(tx, [host])[host] if e.row.id not in taken]
        holders = frozenset(filter(None, (each.row.held_for for each in on_host)))
        for variant in variants:
            states = host_search.usable_states(on_host, replace(variant, usable_holds=holders))
            plan = partial(
                planner.plan_host,
                groups=variant.groups,
                preference=Preference(variant.spread),
                one_node=variant.same_numa_node,
            )
            if names := holding_back.choose_cards(states, plan, own_vans):
                return _Choice(host, frozenset(e.row.id for e in on_host if e.row.name in names))
    return None


def _store(tx: Transaction, waiting: Waiting, choice: _Choice, until: datetime) -> None:
    """Hold these cards back for a request, in place of those that it had.

    If all are held back already, for requests that have not been served, their time runs on.
    Otherwise one request after another could keep them idle for ever.
    """
    tx.lock_hosts([choice.host, *tx.execute(_hosts_holding(waiting.uuid)).scalars()])
    if not tx.execute(
        sa.select(queue.c.id).where(QUEUE.id == waiting.id).with_for_update()
    ).first():
        return
    chosen = CARD.id.in_(choice.cards)
    rows = tx.execute(deployable_store.BRIEF_ROWS.where(chosen)).all()
    if len(rows) < len(choice.cards):  # One has been forgotten.
        return
    holders = {row.held_for for row in rows if row.held_for}
    served = sa.select(bindings.c.id).where(
        bindings.c.uuid.in_(holders), bindings.c.hostname != NO_HOST
    )
    if all(row.held_for for row in rows) and not tx.execute(served).first():
        until = min(until, max(row.held_until for row in rows))
    dequeue.end_holds(tx, {waiting.uuid, *holders})
    tx.execute(deployables.update().where(chosen), {"held_for": waiting.uuid, "held_until": until})
    deployable_store.mark_for_publish(tx, chosen)
    tx.record_event(
        "host.held_back",
        hostname=rows[0].hostname,
        subject=waiting.uuid,
        project_id=waiting.project,
        detail=f"{len(rows)} of its deployables, until {until:%Y-%m-%d %H:%M:%S} UTC",
    )


def _hosts_holding(uuid: str) -> sa.Select[tuple[int]]:
    return sa.select(devices.c.host_id).join(deployables).where(CARD.held_for == uuid)
