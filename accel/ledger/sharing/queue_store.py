"""Stores queued requests, and reads them with what decides their order."""

import hashlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from accel import codec
from accel.db.tables import bindings as binding_rows
from accel.db.tables import deployables, devices, queue
from accel.errors import Conflict
from accel.ledger.allocation import bindings, self_service
from accel.ledger.allocation.bindings import BINDING, NewBinding
from accel.ledger.projects import holdings, quotas
from accel.ledger.scheduling import host_filter
from accel.ledger.scheduling.capacity_query import CapacityQuery
from accel.ledger.transaction import Transaction
from accel.model.records import BindingOptions, Caller, ProfileRecord
from accel.model.scheduling.planner import BindRequest
from accel.model.sharing import queue_order
from accel.model.sharing.card_share import COUNTED_DEVICE_TYPES
from accel.model.sharing.holding_back import Hold, QueueOptions
from accel.model.sharing.holdings import Holdings
from accel.model.sharing.queue_order import Line, Waiting
from accel.model.sharing.quota import Quota

QUEUE = queue.c
WITH_BINDING = queue.join(binding_rows, BINDING.uuid == QUEUE.binding_uuid)
WAITING = sa.select(*QUEUE["id", "binding_uuid", "project_id", "shape", "size"])
_FIRST_IDS = sa.select(sa.func.min(QUEUE.id).label("id")).group_by(QUEUE.project_id, QUEUE.shape)
FIRST_IDS = _FIRST_IDS.subquery()
"""Of the oldest request of each line."""
FIRST_IN_LINE = WAITING.join(FIRST_IDS, FIRST_IDS.c.id == QUEUE.id)
LINE_REASONS = sa.select(*QUEUE["project_id", "shape", "reason"]).join(
    FIRST_IDS, FIRST_IDS.c.id == QUEUE.id
)
REQUEST = (
    sa.select(*QUEUE["request", "reason"])
    .add_columns(*BINDING["uuid", "instance_uuid", "project_id", "self_service"])
    .select_from(WITH_BINDING)
    .where(QUEUE.id == sa.bindparam("id"))
)
# A range, as SQLite reads the whole index for IS NOT NULL.
IS_HELD_BACK = deployables.c.held_for > ""
HELD_CARDS = (
    WAITING.add_columns(deployables.c.id.label("card"), deployables.c.held_until, devices.c.host_id)
    .select_from(
        deployables.join(devices).join(queue, QUEUE.binding_uuid == deployables.c.held_for)
    )
    .where(IS_HELD_BACK)
    .order_by(QUEUE.id)
)
FLEET_CARDS = sa.select(sa.func.count()).where(devices.c.type.in_(COUNTED_DEVICE_TYPES))


class QueueFull(Conflict):
    """The project has as many queued requests as it may."""

    code = "queue_full"


@dataclass(frozen=True)
class _StoredRequest:
    """The column `request`. Its bitstreams are looked up already, as only the API can do that."""

    profile: ProfileRecord
    options: BindingOptions
    alternatives: Sequence[BindRequest]
    """Without the instance, which the binding's row has."""
    request_id: str | None


@dataclass(frozen=True)
class QueuedRequest:
    """All that it takes to claim a request's units later."""

    new: NewBinding
    alternatives: Sequence[BindRequest]
    """The strictest first."""
    caller: Caller
    """The binding's project, with no right beyond it. So a refusal is fit for its members."""
    reason: str = ""

    def with_alternatives(self, **changes: object) -> "QueuedRequest":
        """Return the request with these fields changed in each alternative."""
        changed = [replace(each, **changes) for each in self.alternatives]  # type: ignore[arg-type]
        return replace(self, alternatives=changed)


class Need(NamedTuple):
    """At least so many cards of one host must each have one of these offers."""

    cards: int
    offer_hashes: frozenset[int]


class Standing(NamedTuple):
    """What a project holds, and may hold."""

    held: Holdings
    quota: Quota | None


def add(tx: Transaction, request: QueuedRequest, reason: str, options: QueueOptions) -> None:
    """Store a `Queued` binding, unless a copy of the call has. Raise QueueFull at the limit."""
    new, project = request.new, request.caller.project_id
    if bindings.is_repeat(tx, new):
        return
    if project:
        quotas.lock(tx, project)  # So that members' racing calls cannot pass the limit.
    waiting = tx.execute(sa.select(sa.func.count()).where(QUEUE.project_id == project)).scalar_one()
    if waiting >= options.max_per_project:
        raise QueueFull(
            f"Project {project} has {waiting} queued requests, and [queue] max_per_project is "
            f"{options.max_per_project}; cancel some, or ask again later. It would wait: {reason}"
        )
    alternatives = _for_instance(request.alternatives, None)
    groups = alternatives[-1].groups
    bindings.add_queued(tx, new, project, sum(map(len, groups)))
    stored = _StoredRequest(new.profile, new.options, alternatives, tx.caller.request_id)
    row = {
        "binding_uuid": new.uuid,
        "project_id": project,
        "shape": _shape_of(alternatives[-1], request.caller),
        "size": _size_of(tx, alternatives[-1], project),
        "profile_uuid": new.profile.uuid,
        "expires_at": tx.now + timedelta(seconds=new.queue_timeout or options.timeout),
        "request": codec.dump(stored),
        "reason": reason,
    }
    tx.execute(queue.insert(), row)
    owner = {"instance_uuid": new.instance_uuid, "project_id": project}
    tx.record_event("binding.queued", subject=new.uuid, detail=new.profile.name, **owner)


def load(tx: Transaction, waiting: Waiting) -> QueuedRequest | None:
    """Return a request, or None if it has left the queue."""
    row = tx.execute(REQUEST, {"id": waiting.id}).first()
    if row is None:
        return None
    stored = codec.load(_StoredRequest, row.request)
    new = NewBinding(
        row.uuid,
        row.instance_uuid,
        stored.profile,
        stored.options,
        project_id=row.project_id,
        is_queued=True,
    )
    caller = Caller(row.project_id, stored.request_id, False, self_service=row.self_service)
    owner = self_service.unit_owner(caller, row.instance_uuid)
    return QueuedRequest(new, _for_instance(stored.alternatives, owner), caller, row.reason)


def set_reason(tx: Transaction, waiting: Waiting, reason: str) -> None:
    tx.execute(queue.update().where(QUEUE.id == waiting.id).values(reason=reason))


def list_reasons(tx: Transaction) -> dict[Line, str]:
    """Return why each line waits. Only its oldest request is tried, so the others' are stale."""
    return {(row.project_id, row.shape): row.reason for row in tx.execute(LINE_REASONS)}


def give_own_line(tx: Transaction, waiting: Waiting) -> Waiting:
    """Give a request a shape that no other has, so that none waits for it."""
    shape = own_shape(waiting)
    tx.execute(queue.update().where(QUEUE.id == waiting.id).values(shape=shape))
    return waiting._replace(shape=shape)


def own_shape(waiting: Waiting) -> str:
    return str(waiting.id)


def first_in_lines(tx: Transaction) -> list[Waiting]:
    """Return the oldest request of each project and shape."""
    return list(map(Waiting._make, tx.execute(FIRST_IN_LINE)))


def next_in_line(tx: Transaction, waiting: Waiting) -> Waiting | None:
    line = (QUEUE.project_id == waiting.project) & (QUEUE.shape == waiting.shape)
    row = tx.execute(WAITING.where(line, QUEUE.id > waiting.id).order_by(QUEUE.id).limit(1)).first()
    return Waiting._make(row) if row else None


def list_holds(tx: Transaction) -> dict[int, Hold]:
    """Return the holds by their requests' ids, the oldest first."""
    found: dict[int, Hold] = {}
    for row in tx.execute(HELD_CARDS):
        cards = {row.card, *(found[row.id].cards if row.id in found else ())}
        found[row.id] = Hold(Waiting._make(row[:5]), row.host_id, frozenset(cards), row.held_until)
    return found


def list_standings(tx: Transaction, projects: Collection[str | None]) -> dict[str | None, Standing]:
    named = [each for each in projects if each]
    rows = tx.execute(quotas.ROWS.where(quotas.ROWS.selected_columns.project_id.in_(named)))
    limits, held = {row.project_id: row.quota for row in rows}, holdings.of_projects(tx, named)
    return {p: Standing(held.get(p or "", Holdings()), limits.get(p)) for p in projects}


def count_fleet_cards(tx: Transaction) -> int:
    return tx.execute(FLEET_CARDS).scalar() or 0


def list_shares(tx: Transaction, projects: Collection[str | None]) -> queue_order.Shares:
    """Return what orders these projects. One project alone needs no order."""
    if len(projects) < 2:
        return {}
    cards, standings = count_fleet_cards(tx), list_standings(tx, projects)
    return {project: queue_order.quota_share(*own, cards) for project, own in standings.items()}


def cards_needed(query: CapacityQuery) -> float:
    """Return the fewest cards that could have all the units of a query."""
    most_on_a_card = max([1, query.amount, *(each.max_units for each in query.ranges)])
    return query.total / most_on_a_card


def list_needs(tx: Transaction, request: QueuedRequest) -> tuple[Need, ...]:
    """Return what a host must have for each kind of unit of a request, the most cards first."""
    groups = request.alternatives[-1].groups
    needs = (
        Need(math.ceil(cards_needed(query)), frozenset(host_filter.offer_hashes([query])))
        for query in host_filter.build_queries(tx, groups, request.caller.project_id)
    )
    return tuple(sorted(needs, key=lambda need: -need.cards))


def _for_instance(alternatives: Sequence[BindRequest], instance: str | None) -> list[BindRequest]:
    groups = [[replace(unit, owner=instance) for unit in g] for g in alternatives[0].groups]
    return [replace(each, groups=groups) for each in alternatives]


def _shape_of(request: BindRequest, caller: Caller) -> str:
    """Return a digest of what decides whether a request fits. A quota allows members less."""
    deciding = codec.to_json(replace(request, profile_name="")) + bytes([caller.self_service])
    return hashlib.sha256(deciding).hexdigest()[:32]


def _size_of(tx: Transaction, request: BindRequest, project: str | None) -> float:
    """Return how many cards a request takes up in the smallest units that would serve it."""
    queries = host_filter.build_queries(tx, request.groups, project)
    return max(map(cards_needed, queries))
