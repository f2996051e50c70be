"""Bindings: all of a profile bound to an instance in one step, with accel choosing the devices."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from accel.db import tables
from accel.db.tables import bindings
from accel.errors import Conflict, NotFound, Refused, Released, Unavailable
from accel.ledger import paging
from accel.ledger.allocation import arqs, claims, ownership, vans
from accel.ledger.deployable_store import Owner
from accel.ledger.inventory.profiles import get as get_profile
from accel.ledger.scheduling import host_search
from accel.ledger.scheduling.host_search import HostCandidate
from accel.ledger.transaction import Condition, Ledger, Transaction
from accel.model import arq_uuids
from accel.model.profiles import MAX_UNITS
from accel.model.records import ArqRecord, BindingRecord, Page, Paging, ProfileRecord
from accel.model.scheduling import planner
from accel.model.scheduling.planner import BindRequest, NoFit
from accel.model.scheduling.ranking import COST_CLEANING, COST_PROGRAMMING
from accel.model.states import ArqState

MAX_ROUNDS = 50
PLENTY = 8
"""With room on this many hosts, starting on one more idle card is better than queueing."""

TRY_HOST = (
    sa.select(tables.hosts.c.id)
    .where(tables.hosts.c.id == sa.bindparam("host"))
    .with_for_update(skip_locked=True)
)
NAMED = sa.select(bindings).where(bindings.c.uuid == sa.bindparam("uuid"))
ADD = bindings.insert()
MARKED = sa.select(tables.vans.c.id).where(
    tables.vans.c.instance_uuid == sa.bindparam("instance"),
    tables.vans.c.arq_uuid == sa.bindparam("mark"),
    tables.vans.c.uuid != sa.bindparam("but"),
)


@dataclass(frozen=True)
class NewBinding:
    uuid: str
    instance_uuid: str
    profile: ProfileRecord
    replaces: str | None = None
    """The binding whose place it takes once the move is confirmed."""
    servers_project: str | None = None
    """Set if Nova has a server of that UUID."""


def create(ledger: Ledger, new: NewBinding, wishes: Sequence[BindRequest]) -> None:
    """Bind by the first of the wishes that can be met."""
    for wish in wishes[:-1]:
        with suppress(Refused):
            return _create(ledger, new, wish)
    return _create(ledger, new, wishes[-1])


def _create(ledger: Ledger, new: NewBinding, wish: BindRequest) -> None:
    """Hosts are ranked without locks, so the claim on each may find that another was quicker."""
    for _ in range(MAX_ROUNDS):
        try:
            ranked = ledger.read(_rank_hosts, new, wish)
            tries = [[each] for each in ranked]
            if len(ranked) >= PLENTY and not new.replaces and ledger.database.supports_skip_locked:
                tries.insert(
                    0, [each for each in ranked if each.cost < ranked[0].cost + COST_CLEANING]
                )
            if any(ledger.write(_claim, new, wish, each) for each in tries):
                return
        except Conflict:
            if ledger.read(is_repeat, new):  # Its own twin may have been what was in the way.
                return
            raise
    raise Unavailable("Other requests keep taking the free units first; try again.")


def is_repeat(tx: Transaction, new: NewBinding) -> bool:
    """Whether this is a repeat of a request that has been taken."""
    made = _was_made(tx, new)  # First, or a twin that commits meanwhile would look released.
    row = tx.execute(NAMED, {"uuid": new.uuid}).first()
    if made and not row:
        raise _released(new)
    if row and not (
        _is_visible(tx, row)
        and (row.instance_uuid, row.profile_name) == (new.instance_uuid, new.profile.name)
    ):
        raise Conflict(f"uuid: binding {new.uuid} exists for another instance or profile.")
    return row is not None


def get(tx: Transaction, uuid: str) -> BindingRecord:
    rows = tx.execute(NAMED, {"uuid": uuid})
    for record in _records(tx, [row for row in rows if _is_visible(tx, row)]):
        return record
    raise NotFound(f"Binding not found with uuid={uuid}.")


def list_page(
    tx: Transaction, wanted: Paging, instance: str | None, hostname: str | None
) -> Page[BindingRecord]:
    chosen = paging.filter_by((bindings.c.instance_uuid, instance), (bindings.c.hostname, hostname))
    query = sa.select(bindings).where(chosen, tx.visible(bindings))
    return paging.read_page(tx, query, bindings, wanted, lambda rows: _records(tx, rows))


def list_incomplete(tx: Transaction, where: Condition) -> list[BindingRecord]:
    """Those that match, and have lost some of their requests."""
    left = sa.select(sa.func.count()).where(tables.arqs.c.binding_uuid == bindings.c.uuid)
    query = sa.select(bindings).where(where, bindings.c.units > left.scalar_subquery())
    return _records(tx, tx.execute(query.order_by(bindings.c.id)).all())


def _is_visible(tx: Transaction, row: sa.Row[Any]) -> bool:
    return tx.caller.sees_all or row.project_id == tx.caller.project_id


def _rank_hosts(tx: Transaction, new: NewBinding, wish: BindRequest) -> list[HostCandidate]:
    host = host_search.requested_host_id(tx, wish)
    held = arqs.list_holding_units(tx, [new.instance_uuid])
    # Before the other refusals, which say where the instance is and what it holds.
    wish = replace(wish, project=_project(tx, new, _replaced(tx, new)) or "")
    beside = _companions(held, new, wish)
    if not beside:
        return host_search.rank_hosts(tx, wish, host)
    home = beside[0].hostname
    if host not in (None, beside[0].host_id):
        moving = f"its move is to {home}; revert that first"
        staying = f"it already has accelerators on {home}; release or move them first"
        raise _refusal(new, moving if new.replaces else staying)
    try:
        return host_search.rank_hosts(tx, wish, beside[0].host_id)
    except Refused as refusal:
        tie = f"Only {home} was tried, as the instance already has accelerators there"
        raise Refused(f"{refusal} {tie}.", [*refusal.reasons, tie], refusal.cause) from None


def _project(tx: Transaction, new: NewBinding, replaced: Sequence[sa.Row[Any]]) -> str | None:
    """The project that the new binding will belong to."""
    if replaced:
        project: str | None = replaced[0].project_id
        return project
    return ownership.project_for_binding(tx, new.instance_uuid, new.servers_project)


def _companions(
    held: Sequence[sa.Row[Any]], new: NewBinding, wish: BindRequest
) -> list[sa.Row[Any]]:
    """Those of the instance's requests whose host the new ones have to share."""
    incoming = [row for row in held if row.incoming]
    if incoming and not new.replaces:
        raise _refusal(new, "it is being moved; confirm or revert the move first")
    beside = incoming if new.replaces else list(held)
    if len(beside) + sum(map(len, wish.groups)) > MAX_UNITS:
        raise _refusal(new, f"an instance may hold {MAX_UNITS} units, and it has {len(beside)}")
    return beside


def _refusal(new: NewBinding, reason: str) -> Refused:
    return Refused(f"Cannot bind instance {new.instance_uuid}: {reason}.", [reason])


def _replaced(tx: Transaction, new: NewBinding) -> Sequence[sa.Row[Any]]:
    """The requests of the binding that the new one is to replace."""
    if new.replaces is None:
        return ()
    columns = tables.arqs.c
    named = (columns.binding_uuid == new.replaces) & (columns.instance_uuid == new.instance_uuid)
    query = sa.select(tables.arqs).where(named, tx.visible(tables.arqs))
    # In the order of new requests, so that each inherits the slot of one of its own class.
    rows = tx.execute(query.order_by(columns.id)).all()
    rows = sorted(rows, key=lambda row: (row.group_id, row.resource_class))
    if not rows:
        raise NotFound(f"replaces: instance {new.instance_uuid} has no binding {new.replaces}.")
    rival = sa.select(bindings.c.uuid).where(bindings.c.replaces == new.replaces)
    if rows[0].incoming or tx.execute(rival).first():
        raise Conflict(f"replaces: {new.replaces} is part of a move; confirm or revert that first.")
    return rows


def _lock_one(tx: Transaction, new: NewBinding, rivals: Sequence[HostCandidate]) -> HostCandidate:
    """Requests that come together rank alike, so each passes over the hosts that others hold."""
    for each in rivals if len(rivals) > 1 else ():
        if tx.execute(TRY_HOST, {"host": each.host}).first():
            return each
    chosen = rivals[UUID(new.uuid).int % len(rivals)]
    # The source's lock orders a move with whatever else is done to the instance.
    # A binding that failed on a host that has since been forgotten has none.
    tx.lock_hosts([chosen.host, *(row.host_id for row in _replaced(tx, new) if row.host_id)])
    return chosen


def _claim(
    tx: Transaction, new: NewBinding, wish: BindRequest, rivals: Sequence[HostCandidate]
) -> bool:
    prospect = _lock_one(tx, new, rivals)
    host = prospect.host
    if is_repeat(tx, new):
        return True
    get_profile(tx, new.profile.uuid)  # It may have been deleted since it was read.
    replaced, held = _replaced(tx, new), arqs.list_holding_units(tx, [new.instance_uuid])
    # Read second, so that another project's requests in `held` are refused as such.
    project = _project(tx, new, replaced)
    wish = replace(wish, project=project or "")
    if any(row.host_id != host for row in _companions(held, new, wish)):
        return False
    found = host_search.load_usable_deployables(tx, wish, [host])[host]
    choices = host_search.plan_on_host(found, wish)
    if isinstance(choices, NoFit):
        return False
    if planner.total_cost(choices) > prospect.cost + COST_PROGRAMMING / 2:
        return False  # Another took the loaded region, and a different host may have one.

    by_name = {account.row.name: account for account in found}
    units = [
        (by_name[choice.deployable], request, place)
        for choice, requests in zip(choices, wish.groups, strict=True)
        for request, place in zip(requests, choice.places, strict=True)
    ]
    taken = {row.slot for row in held}
    inherited = [row.slot for row in replaced if row.slot is not None]
    slots = itertools.chain(inherited, (slot for slot in itertools.count() if slot not in taken))
    rows = arqs.new_rows(tx, new.profile)
    rows[0]["uuid"] = arq_uuids.first_arq_uuid(new.uuid, new.instance_uuid)
    wanted = []
    for row, (account, request, place) in zip(rows, units, strict=True):
        owner = Owner(row["uuid"], new.instance_uuid, project)
        row.update(binding_uuid=new.uuid, incoming=bool(replaced), state=ArqState.BIND_STARTED)
        wanted.append(claims.Claim(account, request, place, owner, next(slots), row))
    binding = {
        "uuid": new.uuid,
        "created_at": tx.now,
        "instance_uuid": new.instance_uuid,
        "profile_name": new.profile.name,
        "hostname": found[0].row.hostname,
        "project_id": project,
        "replaces": new.replaces,
        "units": len(rows),
    }
    tx.execute(ADD, binding)
    first, *_ = claims.write(tx, wanted)
    # A twin on another host may have come and gone since the first look.
    if _was_made(tx, new, but=first):
        raise _released(new)
    return True


def _was_made(tx: Transaction, new: NewBinding, but: str = "") -> bool:
    mark = arq_uuids.first_arq_uuid(new.uuid, new.instance_uuid)
    values = {"instance": new.instance_uuid, "mark": mark, "but": but}
    return tx.execute(MARKED, values).first() is not None


def _released(new: NewBinding) -> Released:
    """A copy of a call may be held up, in a frozen API say, and must not undo a release."""
    return Released(f"uuid: binding {new.uuid} has been released; use a new uuid.")


def _records(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[BindingRecord]:
    if not rows:
        return []
    ours = tables.arqs.c.binding_uuid.in_([row.uuid for row in rows])
    parts: dict[str | None, list[ArqRecord]] = defaultdict(list)
    for arq in arqs.find(tx, ours):
        parts[arq.binding_uuid].append(arq)
    # Read second, so that a request shown as bound has its handle.
    held = {van.arq_uuid: van for van in vans.find(tx, ours)}
    return [
        BindingRecord(
            **paging.record_fields(row),
            instance_uuid=row.instance_uuid,
            profile_name=row.profile_name,
            hostname=row.hostname,
            project_id=row.project_id,
            replaces=row.replaces,
            units=row.units,
            arqs=parts[row.uuid],
            vans=[held[arq.uuid] for arq in parts[row.uuid] if arq.uuid in held],
        )
        for row in rows
        if parts[row.uuid]  # Else it was released between the statements.
    ]
