"""The stored binding: adding its row, changing its state, and reading it.

A binding may wait as `Queued`, with no host and no ARQs; `dequeue` ends those that never get any.
With its units it is `BindStarted`, and is `Bound` once they all are. It is `BindFailed` once a
unit fails, or is released apart from the others. With its last ARQ it is `Released`. The API no
longer shows it then, but the row stays until it is pruned, so that its UUID is not bound again.

A released row may be stored under the UUID of its first ARQ, a hash of its own and its instance's:
if it dates from before schema 004, or another binding has since taken its UUID.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db import tables
from accel.db.database import Raced
from accel.db.tables import bindings
from accel.errors import Conflict, NotFound, Released
from accel.ledger import paging
from accel.ledger.allocation import arqs, lease_terms, self_service, vans
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.transaction import Condition, Transaction
from accel.model import arq_uuids
from accel.model.records import (
    ArqRecord,
    BindingOptions,
    BindingRecord,
    Page,
    Paging,
    ProfileRecord,
)
from accel.model.states import ArqState, BindingState

BINDING = bindings.c
NOW = sa.bindparam("now", type_=tables.TIME)
NO_HOST = ""
"""The `hostname` of a binding that has never left the queue. Clients rely on it being text."""
IS_RELEASED = BINDING.state == BindingState.RELEASED
HAS_ARQS = sa.exists().where(ARQ.binding_uuid == BINDING.uuid)
OTHER = bindings.alias("other").c
MOVING_FROM = sa.select(OTHER.hostname).where(OTHER.uuid == BINDING.replaces).label("moving_from")
MOVING_TO = sa.select(OTHER.hostname).where(OTHER.replaces == BINDING.uuid).label("moving_to")

SHOWN = sa.select(
    *BINDING["id", "uuid", "created_at", "updated_at", "instance_uuid", "profile_name"],
    *BINDING["hostname", "project_id", "replaces", "units", "expires_at", "overdue", "bound_by"],
    *BINDING["state", "fault"],
    MOVING_FROM,
    MOVING_TO,
)
BY_UUID = SHOWN.where(BINDING.uuid == sa.bindparam("uuid"), ~IS_RELEASED)
WITH_UUIDS = sa.select(
    *BINDING["uuid", "state", "instance_uuid", "profile_name", "project_id"],
    *BINDING["self_service", "bound_by"],
).where(BINDING.uuid.in_([sa.bindparam("uuid"), sa.bindparam("first_arq")]))
STATE_BY_UUID = sa.select(*BINDING["id", "uuid", "state", "instance_uuid"]).where(
    BINDING.uuid == sa.bindparam("uuid")
)
ARQS_WITH_STATE = (
    arqs.SHOWN.add_columns(BINDING.state.label("binding_state"))
    .join(bindings, BINDING.uuid == ARQ.binding_uuid)
    .where(ARQ.binding_uuid.in_(sa.bindparam("uuids")))
    .order_by(ARQ.id)
)

INSERT = bindings.insert()
OF_VAN = sa.select(ARQ.binding_uuid).where(ARQ.van_uuid == sa.bindparam("van")).scalar_subquery()
SET_BOUND = (
    bindings.update()
    .where(BINDING.uuid == OF_VAN, BINDING.state == BindingState.BIND_STARTED)
    .where(~HAS_ARQS.where(ARQ.state == ArqState.BIND_STARTED))
    .values(state=BindingState.BOUND, bound_at=NOW)
)
SET_FAILED_OR_RELEASED = (
    bindings.update()
    .where(BINDING.uuid.in_(sa.bindparam("uuids")))
    .values(
        state=sa.case(
            (HAS_ARQS, BindingState.BIND_FAILED.value), else_=BindingState.RELEASED.value
        ),
        released_at=sa.case((~HAS_ARQS, NOW)),
        replaces=sa.case((HAS_ARQS, BINDING.replaces)),
    )
)


@dataclass(frozen=True)
class NewBinding:
    """A binding as its caller asks for it."""

    uuid: str
    instance_uuid: str
    profile: ProfileRecord
    options: BindingOptions = field(default_factory=BindingOptions)
    replaces: str | None = None
    """The binding whose place it takes once the move is confirmed."""
    servers_project: str | None = None
    """The instance's project, if Nova has a server of that UUID."""
    project_id: str | None = None
    """The project that the caller binds for, if it names one."""
    queue: bool = False
    """The caller will wait for room."""
    queue_timeout: int | None = None
    """For how many seconds, if it says."""
    is_queued: bool = False
    """It is stored as `Queued`, and its turn has come."""


def is_repeat(tx: Transaction, new: NewBinding) -> bool:
    """Return whether an earlier call has already made this binding.

    Raise Conflict if another binding has the UUID. Raise Released if this one has been released:
    a copy of a call may be held up, in a frozen API say, and must not undo the release.
    """
    if new.is_queued:  # Another conductor has served it, or it has been cancelled.
        stored = tx.execute(STATE_BY_UUID, {"uuid": new.uuid}).first()
        return stored is None or stored.state != BindingState.QUEUED
    first_arq = arq_uuids.first_arq_uuid(new.uuid, new.instance_uuid)
    rows = tx.execute(WITH_UUIDS, {"uuid": new.uuid, "first_arq": first_arq}).all()
    self_service.require_not_taken(tx, rows, new.project_id, is_move=bool(new.replaces))
    released = [row for row in rows if row.state == BindingState.RELEASED]
    for row in rows:
        if row.uuid == new.uuid and row not in released:
            same = (row.instance_uuid, row.profile_name) == (new.instance_uuid, new.profile.name)
            if not (same and _is_visible(tx, row)):
                raise Conflict(f"uuid: binding {new.uuid} exists for another instance or profile.")
            return True
    if any(row.instance_uuid == new.instance_uuid for row in released):
        raise Released(f"uuid: binding {new.uuid} has been released; use a new uuid.")
    return False


def add(tx: Transaction, new: NewBinding, hostname: str, project: str | None, units: int) -> None:
    """Store a binding as `BindStarted`, with its lease. A queued one leaves the queue."""
    lease = lease_terms.new_lease(tx, project, new.options, new.replaces)
    if not new.is_queued:
        _insert(tx, new, _new_row(tx, new, hostname, project, units) | lease)
        return
    queued = (BINDING.uuid == new.uuid) & (BINDING.state == BindingState.QUEUED)
    started = {"state": BindingState.BIND_STARTED, "hostname": hostname, "updated_at": tx.now}
    if not tx.execute(bindings.update().where(queued), started | lease).rowcount:
        raise Raced
    tx.execute(tables.queue.delete().where(tables.queue.c.binding_uuid == new.uuid))
    owner = {"instance_uuid": new.instance_uuid, "project_id": project}
    tx.record_event("binding.served", subject=new.uuid, hostname=hostname, **owner)


def add_queued(tx: Transaction, new: NewBinding, project: str | None, units: int) -> None:
    _insert(tx, new, _new_row(tx, new, NO_HOST, project, units) | {"state": BindingState.QUEUED})


def add_adopted(tx: Transaction, new: NewBinding, hostname: str, project: str, units: int) -> None:
    """Insert a binding that is `Bound` at once. It may reuse the UUID of any released one."""
    old = tx.execute(STATE_BY_UUID, {"uuid": new.uuid}).first()
    if old and old.state != BindingState.RELEASED:
        raise Conflict(f"binding_uuid: binding {new.uuid} exists; release it, or use another UUID.")
    if old:
        _free_uuid(tx, old)
    row = _new_row(tx, new, hostname, project, units)
    tx.execute(INSERT, {**row, "state": BindingState.BOUND, "bound_at": tx.now})


def record_unit_bound(tx: Transaction, van_uuid: str) -> None:
    """Make a VAN's binding `Bound`, if the VAN's ARQ was the last of it to become `Bound`."""
    tx.execute(SET_BOUND, {"van": van_uuid, "now": tx.now})


def record_units_lost(tx: Transaction, arq_rows: Sequence[sa.Row[Any]]) -> None:
    """Update the bindings of these ARQs, which have just failed, or been deleted or unbound.

    Each is `BindFailed` if it has an ARQ left, and otherwise `Released`.
    """
    if uuids := {row.binding_uuid for row in arq_rows if row.binding_uuid}:
        tx.execute(SET_FAILED_OR_RELEASED, {"uuids": list(uuids), "now": tx.now})


def get(tx: Transaction, uuid: str) -> BindingRecord:
    rows = tx.execute(BY_UUID, {"uuid": uuid})
    records = _to_records(tx, [row for row in rows if _is_visible(tx, row)])
    if not records:
        raise NotFound(f"Binding not found with uuid={uuid}.")
    return records[0]


def list_page(
    tx: Transaction, wanted: Paging, instance: str | None, hostname: str | None
) -> Page[BindingRecord]:
    """Return a page of the unreleased bindings that the caller may see."""
    chosen = paging.filter_by((BINDING.instance_uuid, instance), (BINDING.hostname, hostname))
    # The index on `released_at` skips the released rows, but must not displace the instance's.
    unreleased = ~IS_RELEASED if instance else BINDING.released_at.is_(None)
    query = SHOWN.where(chosen, unreleased, tx.visible(bindings))
    return paging.read_page(tx, query, bindings, wanted, lambda rows: _to_records(tx, rows))


def list_incomplete(tx: Transaction, where: Condition) -> list[BindingRecord]:
    """Return the matching bindings that have lost some of their ARQs."""
    arqs_left = sa.select(sa.func.count()).where(ARQ.binding_uuid == BINDING.uuid).scalar_subquery()
    failed = (BINDING.state == BindingState.BIND_FAILED) & (BINDING.hostname != NO_HOST)
    query = SHOWN.where(where, failed, BINDING.units > arqs_left)
    return _to_records(tx, tx.execute(query.order_by(BINDING.id)).all())


def list_replacements(tx: Transaction, instance: str) -> list[BindingRecord]:
    """Return the bindings at the destination of an instance's move that the caller may see."""
    incoming = (BINDING.instance_uuid == instance) & BINDING.replaces.is_not(None)
    query = SHOWN.where(incoming, tx.visible(bindings)).order_by(BINDING.id)
    return _to_records(tx, tx.execute(query).all())


def record_move(tx: Transaction, event: str, replacement: str) -> None:
    """Record `move.EVENT` for the move that this binding is the destination of."""
    row = tx.execute(BY_UUID, {"uuid": replacement}).one()
    tx.record_event(
        f"move.{event}",
        hostname=row.moving_from,
        instance_uuid=row.instance_uuid,
        project_id=row.project_id,
        detail=f"from {row.moving_from} to {row.hostname}",
    )


def is_being_replaced(tx: Transaction, uuid: str) -> bool:
    """Return whether a move that is still in progress is to replace this binding."""
    return tx.execute(sa.select(BINDING.id).where(BINDING.replaces == uuid)).first() is not None


def _insert(tx: Transaction, new: NewBinding, row: dict[str, object]) -> None:
    """Insert a binding. It may reuse the UUID of another instance's released one.

    If a copy of the call has got in since `is_repeat`, on another host, the insert conflicts
    and the transaction starts over.
    """
    old = tx.execute(STATE_BY_UUID, {"uuid": new.uuid}).first()
    if old and old.state == BindingState.RELEASED and old.instance_uuid != new.instance_uuid:
        _free_uuid(tx, old)
    tx.execute(INSERT, row)


def _free_uuid(tx: Transaction, released: sa.Row[Any]) -> None:
    """Move a released binding to its first ARQ's UUID, where `is_repeat` still finds it."""
    first_arq = arq_uuids.first_arq_uuid(released.uuid, released.instance_uuid)
    this = (BINDING.id == released.id) & (BINDING.uuid == released.uuid) & IS_RELEASED
    if tx.execute(STATE_BY_UUID, {"uuid": first_arq}).first():  # It was adopted after a release.
        tx.execute(bindings.delete().where(this))
    else:
        tx.execute(bindings.update().where(this).values(uuid=first_arq))
    # Or an open move would take the UUID's next binding for its source, which the quota discounts.
    tx.execute(bindings.update().where(BINDING.replaces == released.uuid), {"replaces": first_arq})


def _new_row(
    tx: Transaction, new: NewBinding, hostname: str, project: str | None, units: int
) -> dict[str, object]:
    return {
        "uuid": new.uuid,
        "created_at": tx.now,
        "state": BindingState.BIND_STARTED,
        "request": {"groups": list(new.profile.groups), **codec.dump(new.options)},
        "instance_uuid": new.instance_uuid,
        "profile_name": new.profile.name,
        "hostname": hostname,
        "project_id": project,
        "replaces": new.replaces,
        "units": units,
        **self_service.maker_columns(tx, new.replaces),
    }


def _is_visible(tx: Transaction, row: sa.Row[Any]) -> bool:
    caller = tx.caller
    made_it = caller.is_service and row.bound_by == caller.project_id
    return caller.sees_all or made_it or row.project_id == caller.project_id


def _to_records(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[BindingRecord]:
    """Return the bindings with their ARQs and VANs, less those released since `rows` were read."""
    if not rows:
        return []
    uuids = [row.uuid for row in rows if row.hostname != NO_HOST]
    # The state is read in the same statement as the ARQs, so that the two agree.
    arq_rows = tx.execute(ARQS_WITH_STATE, {"uuids": uuids}).all() if uuids else ()
    states = {row.uuid: BindingState(row.state) for row in rows if row.hostname == NO_HOST}
    states |= {row.binding_uuid: BindingState(row.binding_state) for row in arq_rows}
    arqs_of: dict[str | None, list[ArqRecord]] = defaultdict(list)
    for arq in arqs.to_records(arq_rows):
        arqs_of[arq.binding_uuid].append(arq)
    # Read last, so that the VAN of an ARQ that is shown as bound has its handle.
    found = vans.find(tx, ARQ.binding_uuid.in_(uuids)) if uuids else ()
    van_of = {van.arq_uuid: van for van in found}
    return [
        BindingRecord(
            **paging.record_fields(row),
            state=states[row.uuid],
            instance_uuid=row.instance_uuid,
            profile_name=row.profile_name,
            hostname=row.hostname,
            project_id=row.project_id,
            replaces=row.replaces,
            moving_from=row.moving_from,
            moving_to=row.moving_to,
            units=row.units,
            expires_at=row.expires_at,
            overdue=row.overdue,
            queue_fault=row.fault,
            arqs=arqs_of[row.uuid],
            vans=[van_of[arq.uuid] for arq in arqs_of[row.uuid] if arq.uuid in van_of],
        )
        for row in rows
        if row.uuid in states
    ]
