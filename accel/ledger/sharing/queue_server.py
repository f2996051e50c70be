"""Serves the queue: claims units for the waiting requests, in order, as room appears.

Only the oldest request of each line is tried, and again only after a change that could let it fit.
So the work depends on neither the length of the queue nor the binds of other cards.

What a server remembers only saves work. Several may run: a request's claim and its leaving the
queue are one transaction.
"""

import heapq
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from functools import cache, partial

import sqlalchemy as sa

from accel.db.tables import profiles
from accel.errors import AccelError, Conflict, OverQuota, Refused, StillReleasing, Unavailable
from accel.ledger.allocation import arqs, bind_profile, dequeue, displacement, lease_terms
from accel.ledger.allocation.bindings import BINDING
from accel.ledger.projects.quotas import ROWS as QUOTA_ROWS
from accel.ledger.scheduling import host_search, quota_search
from accel.ledger.sharing import queue_changes, queue_reasons, queue_store
from accel.ledger.sharing.queue_changes import Changes, FreeOffers
from accel.ledger.sharing.queue_store import QUEUE, Need, QueuedRequest, Standing
from accel.ledger.supply import placement_grants, recalls
from accel.ledger.supply.claim_guard import KnownAllocations
from accel.ledger.supply.placement_grants import ReadGrants
from accel.ledger.transaction import Condition, Ledger, Transaction
from accel.model.sharing import queue_order
from accel.model.sharing.queue_order import Line, Waiting
from accel.model.sharing.quota import SELF_SERVICE

RETRY_INTERVAL = 60
"""Seconds after which a line is tried although nothing has changed, which renews its reason."""
PAUSE_FACTOR = 49
"""After such a try, the next waits this many times as long as it took."""
PLACEMENT_RETRY_INTERVAL = 0.5
"""Seconds, if Placement's allocations were in the way: nothing tells accel when they end."""

EXPIRED = "its queue_timeout ran out ({reason})"
PROFILE_DELETED = "its device profile was deleted while it was queued"
SELF_SERVICE_ENDED = f"its project's quota no longer has {SELF_SERVICE}"


@dataclass(frozen=True)
class _Obstacle:
    """Why a line cannot be served, and which changes could end that."""

    retry_at: float
    needs: tuple[Need, ...] = ()
    """A host comes to have all this free. It is empty if room is not what is lacking."""
    host: int | None = None
    """The only host that counts, if the request names one."""
    over_quota: Standing | None = None
    """If the quota is in the way: the project's standing changes from this."""
    is_projects_own: bool = False
    """Another project's request of the same shape might fit."""
    is_brief: bool = False
    """It may end unnoticed: a grant in Placement to an unbound server, or a recent release."""


def _may_fit(free: FreeOffers, needs: tuple[Need, ...], host: int | None) -> bool:
    """Return whether one of these hosts has enough cards with room. It may still not fit there."""

    def has(cards: Mapping[int, set[int]], need: Need) -> bool:
        return sum(not need.offer_hashes.isdisjoint(own) for own in cards.values()) >= need.cards

    hosts = (cards for number, cards in free.items() if host in (None, number))
    return bool(needs) and any(all(has(cards, need) for need in needs) for cards in hosts)


class QueueServer:
    """One conductor's server. Call `run` several times a second."""

    def __init__(self, ledger: Ledger, read_grants: ReadGrants | None) -> None:
        self._ledger, self._read_grants = ledger, read_grants
        self._watcher = queue_changes.Watcher()
        self._firsts: dict[Line, Waiting] = {}
        self._obstacles: dict[Line, _Obstacle] = {}
        self._no_retry_before = 0.0

    def run(self) -> None:
        """End the requests that cannot be served any more, and serve those that now fit."""
        changes = self._ledger.read(self._watcher.look)
        if changes is None:
            return
        try:
            if _end_requests(self._ledger, changes) or changes.queue:
                firsts = self._ledger.read(queue_store.first_in_lines)
                same = {each.line for each in firsts if self._firsts.get(each.line) == each}
                self._obstacles = {k: v for k, v in self._obstacles.items() if k in same}
                self._firsts = {each.line: each for each in firsts}
            self._serve(self._list_due(changes))
            self._retry_stalest()
        except BaseException:
            self._watcher = queue_changes.Watcher()  # The changes have not been acted on.
            raise

    def _list_due(self, changes: Changes) -> set[Line]:
        """Return the lines that are new, or that the changes may have let fit."""
        ledger, known = self._ledger, self._obstacles
        due = [line for line in self._firsts if changes.offers or line not in known]
        if changes.freed and known:
            free = ledger.read(queue_changes.list_free_offers, changes.freed)
            may_fit = cache(partial(_may_fit, free))
            due += [line for line, each in known.items() if may_fit(each.needs, each.host)]
        over_quota = {line: each.over_quota for line, each in known.items() if each.over_quota}
        if over_quota and (changes.freed or changes.quotas):
            current = ledger.read(queue_store.list_standings, {line[0] for line in over_quota})
            due += [line for line, standing in over_quota.items() if standing != current[line[0]]]
        now = ledger.timekeeping.uptime()
        return {*due, *(k for k, each in known.items() if each.is_brief and each.retry_at <= now)}

    def _retry_stalest(self) -> None:
        """Try the line that has been due for longest, after those of its shape that come first."""
        known, uptime = self._obstacles, self._ledger.timekeeping.uptime
        stalest, began = min(known, key=lambda k: known[k].retry_at, default=None), uptime()
        if stalest and began >= max(known[stalest].retry_at, self._no_retry_before):
            alike = {k for k, each in known.items() if k[1] == stalest[1] and not each.over_quota}
            self._serve({*alike, stalest}, for_reason=stalest)
            self._no_retry_before = uptime() + min(
                RETRY_INTERVAL, PAUSE_FACTOR * (uptime() - began)
            )

    def _serve(self, due: Set[Line], for_reason: Line | None = None) -> None:
        """Try these lines in the queue's order, each for as long as its requests fit.

        Once a shape has found no room, its other lines are skipped, apart from `for_reason`.
        """
        if not due:
            return
        ledger = self._ledger
        holders = [each.holder for each in ledger.read(queue_store.list_holds).values()]
        projects = {project for project, _ in due} | {each.project for each in holders}
        standings = ledger.read(queue_store.list_standings, projects)
        cards = ledger.read(queue_store.count_fleet_cards)
        shares = {p: queue_order.quota_share(*each, cards) for p, each in standings.items()}
        key = partial(queue_order.serving_key, shares, holders)
        heap = sorted((key(self._firsts[line]), self._firsts[line]) for line in due)
        without_room: dict[object, _Obstacle] = {}
        while heap:
            _, waiting = heapq.heappop(heap)
            project, line = waiting.project, waiting.line
            usable = frozenset(e.uuid for e in queue_order.usable_holds(shares, waiting, holders))
            if (shared := without_room.get((waiting.shape, usable))) and line != for_reason:
                old = self._obstacles.get(line)
                retry_at = old.retry_at if old and not old.over_quota else 0
                self._obstacles[line] = replace(shared, retry_at=retry_at)
                continue
            self._obstacles.pop(line, None)
            if obstacle := self._try_or_fail(waiting, usable, standings[project]):
                self._obstacles[line] = obstacle
                if not obstacle.is_projects_own:
                    without_room[waiting.shape, usable] = obstacle
                continue
            del self._firsts[line]
            standings |= ledger.read(queue_store.list_standings, [project])
            shares[project] = queue_order.quota_share(*standings[project], cards)
            rest = [each for _, each in heap]
            if following := ledger.read(queue_store.next_in_line, waiting):
                self._firsts[line] = following
                rest.append(following)
            heap = sorted((key(each), each) for each in rest)

    def _try_or_fail(
        self, waiting: Waiting, usable: frozenset[str], now: Standing
    ) -> _Obstacle | None:
        """Like `_try`, but fail a request whose error no waiting would end."""
        try:
            return self._try(waiting, usable, now)
        except Unavailable:
            raise
        except AccelError as error:
            self._ledger.write(dequeue.fail, [waiting.uuid], str(error).removesuffix("."))
            return None

    def _try(self, waiting: Waiting, usable: frozenset[str], now: Standing) -> _Obstacle | None:
        """Try to serve a request, and return what is in its way. If nothing, it has left its line.

        `usable` has the bindings whose held-back cards it may take.
        """
        ledger = self._ledger
        request = ledger.read(queue_store.load, waiting)
        if request is None:
            return None
        request = request.with_alternatives(usable_holds=usable)
        own, allocated = ledger.on_behalf_of(request.caller), set[str]()

        def claim(known: KnownAllocations | None) -> None:
            allocated.update(known.closed_providers if known else ())
            bind_profile.bind(own, request.new, request.alternatives, known)

        try:
            own.read(_require_allowed_lease, request)
            bind = partial(placement_grants.claim_around_allocations, self._read_grants, claim)
            displacement.retry_displacing(ledger, bind)
        except (Refused, OverQuota) as refusal:
            if isinstance(refusal, recalls.StillOffered):
                ledger.write(recalls.recall, refusal.host, refusal.offers)
            is_alone = waiting.shape == queue_store.own_shape(waiting)
            instance = request.new.instance_uuid
            if not is_alone and ledger.read(arqs.list_holding_units, [instance]):
                # It must go to its instance's host, which the others of its line need not.
                alone = ledger.write(queue_store.give_own_line, waiting)
                self._firsts[alone.line] = alone
                return None
            reason = own.read(queue_reasons.describe, request, refusal)
            if reason != request.reason:
                ledger.write(queue_store.set_reason, waiting, reason)
            delay = PLACEMENT_RETRY_INTERVAL if allocated else RETRY_INTERVAL
            retry_at = ledger.timekeeping.uptime() + delay
            obstacle = ledger.read(_find_obstacle, request, refusal, now, retry_at)
            return replace(obstacle, is_brief=bool(allocated))
        except StillReleasing:
            retry_at = ledger.timekeeping.uptime() + PLACEMENT_RETRY_INTERVAL
            return _Obstacle(retry_at, is_projects_own=True, is_brief=True)
        return None


def _require_allowed_lease(tx: Transaction, request: QueuedRequest) -> None:
    """Raise Conflict if `max_duration` has been lowered below it, or it would block its line."""
    try:
        if duration := request.new.options.duration:
            lease_terms.allowed_duration(tx, request.caller.project_id, duration)
    except OverQuota as error:
        raise Conflict(str(error)) from None


def _find_obstacle(
    tx: Transaction, request: QueuedRequest, refusal: AccelError, now: Standing, retry_at: float
) -> _Obstacle:
    over_quota = now if isinstance(refusal, OverQuota) else None
    if over_quota and quota_search.NO_ROOM_WITHIN not in refusal.reasons:
        return _Obstacle(retry_at, over_quota=over_quota, is_projects_own=True)
    wanted = request.alternatives[-1]
    # An FPGA region may be reserved for a project.
    has_fpga = any(unit.resource_class == "FPGA" for group in wanted.groups for unit in group)
    needs, host = queue_store.list_needs(tx, request), host_search.requested_host_id(tx, wanted)
    return _Obstacle(retry_at, needs, host, over_quota, bool(over_quota) or has_fpga)


def _end_requests(ledger: Ledger, changes: Changes) -> bool:
    """Fail the requests that have expired or lost their right, and return whether there were any.

    Expiry goes by the clock alone: a caller who has given up must not be served later.
    """
    causes: list[tuple[Condition, str]] = []
    if changes.request_expired:
        causes.append((QUEUE.expires_at <= ledger.clock(), EXPIRED))
    if changes.profiles:
        causes.append((QUEUE.profile_uuid.not_in(sa.select(profiles.c.uuid)), PROFILE_DELETED))
    if changes.quotas:
        allowed = ledger.read(_list_self_service_projects)
        causes.append((BINDING.self_service & QUEUE.project_id.not_in(allowed), SELF_SERVICE_ENDED))
    ended = False
    for where, fault in causes:
        while by_fault := ledger.read(_list_batch, where, fault):
            for text, uuids in by_fault.items():
                ledger.write(dequeue.fail, uuids, text)
            ended = True
    return ended


def _list_self_service_projects(tx: Transaction) -> list[str]:
    return [row.project_id for row in tx.execute(QUOTA_ROWS) if row.quota.self_service]


def _list_batch(tx: Transaction, where: Condition, fault: str) -> dict[str, list[str]]:
    """Return the UUIDs of a batch of the matching requests, by their faults."""
    query = queue_store.WAITING.add_columns(QUEUE.reason).select_from(queue_store.WITH_BINDING)
    rows = tx.execute(query.where(where, dequeue.IS_QUEUED).limit(dequeue.BATCH)).all()
    reasons = queue_store.list_reasons(tx) if rows else {}
    found: dict[str, list[str]] = {}
    for row in rows:
        last = reasons.get((row.project_id, row.shape), row.reason)
        reason = queue_reasons.without_cards(last).removesuffix(".")
        found.setdefault(fault.format(reason=reason), []).append(row.binding_uuid)
    return found
