"""Creates, reads and locks accelerator requests (ARQs)."""

import functools
import uuid as uuids
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.database import Raced
from accel.db.tables import arqs, profiles, vans
from accel.errors import NotFound
from accel.ledger import paging
from accel.ledger.inventory.profiles import NAME as PROFILE_NAME
from accel.ledger.inventory.profiles import get as get_profile
from accel.ledger.transaction import OWN_ARQ, Condition, Transaction
from accel.model.hardware import Unit
from accel.model.profiles import parse_groups
from accel.model.records import ArqRecord, Page, Paging, ProfileRecord
from accel.model.states import ArqState

ARQ = arqs.c
BY_UUID = ARQ.uuid.in_(sa.bindparam("uuids")) & OWN_ARQ
BY_INSTANCE = (ARQ.instance_uuid == sa.bindparam("instance")) & OWN_ARQ
FAILED_UNDER_NOVA = (ARQ.state == ArqState.BIND_FAILED) & ARQ.binding_uuid.is_(None)
# Each column costs the database driver time, so these select only what is used.
SHOWN = sa.select(
    *ARQ["id", "uuid", "created_at", "updated_at", "state", "group_id", "project_id", "hostname"],
    *ARQ["rp_uuid", "instance_uuid", "binding_uuid", "van_uuid", "fault"],
    PROFILE_NAME.label("profile_name"),
    vans.c.unit,
).select_from(arqs.join(profiles).outerjoin(vans, vans.c.uuid == ARQ.van_uuid))
LOCKED = sa.select(
    *ARQ["id", "uuid", "state", "resource_class", "project_id", "binding_uuid", "instance_uuid"],
    *ARQ["incoming", "host_id", "hostname", "rp_uuid", "van_uuid", "fault"],
).with_for_update()
HOST_IDS = sa.select(ARQ.host_id)
HOLDING_UNITS = sa.select(
    *ARQ["id", "state", "instance_uuid", "binding_uuid", "van_uuid"],
    *ARQ["slot", "incoming", "host_id", "hostname"],
).where(ARQ.instance_uuid.in_(sa.bindparam("instances")), ARQ.slot.is_not(None))
UNRESOLVED = sa.select(ARQ.uuid).where(
    ARQ.uuid.in_(sa.bindparam("uuids")), ARQ.state == ArqState.BIND_STARTED
)
INSERT = arqs.insert()
UPDATE = arqs.update().where(ARQ.id == sa.bindparam("arq"))
DELETE = arqs.delete().where(ARQ.id.in_(sa.bindparam("ids")))


def new_rows(tx: Transaction, profile: ProfileRecord) -> list[dict[str, Any]]:
    """Return the row of an `Initial` ARQ for each unit of the profile. Nothing is written."""
    return [
        {
            "uuid": str(uuids.uuid4()),
            "created_at": tx.now,
            "state": ArqState.INITIAL,
            "profile_id": profile.id,
            "group_id": number,
            "resource_class": resource_class,
            "project_id": tx.caller.project_id,
        }
        for number, group in enumerate(parse_groups(profile.groups))
        for resource_class in group.classes()
    ]


def create(tx: Transaction, profile_name: str) -> list[ArqRecord]:
    """Store an `Initial` ARQ for each unit of the profile, and return them."""
    profile = get_profile(tx, profile_name)
    rows = new_rows(tx, profile)
    tx.execute(INSERT, rows)
    return [
        ArqRecord(
            id=0,  # Only paging needs it, and it would cost a statement.
            profile_name=profile.name,
            **{key: row[key] for key in ("uuid", "created_at", "state", "group_id", "project_id")},
        )
        for row in rows
    ]


def find(tx: Transaction, where: Condition, **values: object) -> list[ArqRecord]:
    """Return the ARQs that match, oldest first. `values` has the condition's parameters."""
    return to_records(tx.execute(_with_condition(SHOWN, where), values).all())


def get(tx: Transaction, uuids: Sequence[str]) -> list[ArqRecord]:
    """Return the ARQs with these UUIDs. Raise NotFound if the caller cannot see them all."""
    found = find(tx, BY_UUID, uuids=list(uuids))
    require_found(uuids, [arq.uuid for arq in found])
    return found


def find_unresolved(tx: Transaction, uuids: Collection[str]) -> set[str]:
    """Return those of these UUIDs whose ARQs are still `BindStarted`."""
    return set(tx.execute(UNRESOLVED, {"uuids": list(uuids)}).scalars())


def list_page(
    tx: Transaction,
    wanted: Paging,
    instance: str | None = None,
    states: Sequence[ArqState] | None = None,
) -> Page[ArqRecord]:
    """Return a page of the ARQs that the caller may see."""
    if instance and states is None and wanted == Paging(wanted.limit):  # Nova's lookup, a hot path.
        found = find(tx, BY_INSTANCE, instance=instance)
        if len(found) <= wanted.limit:
            return Page(found)
    query = SHOWN.where(tx.visible(arqs), paging.filter_by((arqs.c.instance_uuid, instance)))
    if states is not None:
        query = query.where(arqs.c.state.in_(states))
    return paging.read_page(tx, query, arqs, wanted, to_records)


def lock(tx: Transaction, where: Condition, **values: object) -> Sequence[sa.Row[Any]]:
    """Lock the matching ARQs' hosts and then the ARQs, and return their rows."""
    hosts = tx.lock_hosts_in(_with_condition(HOST_IDS, where), values)
    rows = lock_rows(tx, where, **values)
    if any(row.host_id is not None and row.host_id not in hosts for row in rows):
        raise Raced
    return rows


def lock_rows(tx: Transaction, where: Condition, **values: object) -> Sequence[sa.Row[Any]]:
    """Lock and return the matching ARQs, for a caller that holds their hosts' locks."""
    return tx.execute(_with_condition(LOCKED, where), values).all()


def list_holding_units(tx: Transaction, instances: Iterable[str]) -> Sequence[sa.Row[Any]]:
    """Return the ARQs, of any project, that hold a unit for one of these instances."""
    return tx.execute(HOLDING_UNITS, {"instances": list(instances)}).all()


# Building a statement is slow. The cache hits for a condition that is a constant with parameters.
@functools.lru_cache(64)
def _with_condition(query: sa.Select[Any], where: Condition) -> sa.Select[Any]:
    return query.where(where).order_by(ARQ.id)


def require_found(wanted: Iterable[str], found: Iterable[str]) -> None:
    """Raise NotFound for the UUIDs in `wanted` that are not in `found`."""
    if missing := sorted(set(wanted) - set(found)):
        raise NotFound(f"Accelerator request not found: {', '.join(missing)}.")


def to_records(rows: Sequence[sa.Row[Any]]) -> list[ArqRecord]:
    """Return a record for each row of `SHOWN`."""
    return [
        ArqRecord(
            **paging.record_fields(row),
            state=ArqState(row.state),
            profile_name=row.profile_name,
            group_id=row.group_id,
            project_id=row.project_id,
            hostname=row.hostname,
            rp_uuid=row.rp_uuid,
            instance_uuid=row.instance_uuid,
            binding_uuid=row.binding_uuid,
            van_uuid=row.van_uuid,
            handle=codec.load(Unit, row.unit).handle if row.unit else None,
            fault=row.fault,
        )
        for row in rows
    ]
