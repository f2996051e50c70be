"""Accelerator requests: making, finding and locking them."""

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
# The driver's work grows with each column, so these name only what is used.
SHOWN = sa.select(
    *ARQ["id", "uuid", "created_at", "updated_at", "state", "group_id", "project_id", "hostname"],
    *ARQ["rp_uuid", "instance_uuid", "binding_uuid", "van_uuid", "fault"],
    profiles.c.name.label("profile_name"),
    vans.c.unit,
).select_from(arqs.join(profiles).outerjoin(vans, vans.c.uuid == ARQ.van_uuid))
LOCKED = sa.select(
    *ARQ["id", "uuid", "state", "resource_class", "project_id", "binding_uuid", "instance_uuid"],
    *ARQ["incoming", "host_id", "hostname", "rp_uuid", "van_uuid", "fault"],
).with_for_update()
HOMES = sa.select(ARQ.host_id)
OF_INSTANCES = sa.select(
    *ARQ["id", "state", "instance_uuid", "binding_uuid", "slot", "incoming", "host_id", "hostname"]
).where(ARQ.instance_uuid.in_(sa.bindparam("instances")), ARQ.slot.is_not(None))
BINDING = sa.select(ARQ.uuid).where(
    ARQ.uuid.in_(sa.bindparam("uuids")), ARQ.state == ArqState.BIND_STARTED
)
INSERT = arqs.insert()
UPDATE = arqs.update().where(ARQ.id == sa.bindparam("arq"))
DELETE = arqs.delete().where(ARQ.id.in_(sa.bindparam("ids")))


def new_rows(tx: Transaction, profile: ProfileRecord) -> list[dict[str, Any]]:
    """One for each unit of each group."""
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
    return to_records(tx.execute(_narrowed(SHOWN, where), values).all())


def get(tx: Transaction, uuids: Sequence[str]) -> list[ArqRecord]:
    found = find(tx, BY_UUID, uuids=list(uuids))
    require_found(uuids, [arq.uuid for arq in found])
    return found


def find_unresolved(tx: Transaction, uuids: Collection[str]) -> set[str]:
    return set(tx.execute(BINDING, {"uuids": list(uuids)}).scalars())


def list_page(
    tx: Transaction,
    wanted: Paging,
    instance: str | None = None,
    states: Sequence[ArqState] | None = None,
) -> Page[ArqRecord]:
    if instance and states is None and wanted == Paging(wanted.limit):  # Nova's lookup.
        found = find(tx, BY_INSTANCE, instance=instance)
        if len(found) <= wanted.limit:
            return Page(found)
    query = SHOWN.where(tx.visible(arqs), paging.filter_by((arqs.c.instance_uuid, instance)))
    if states is not None:
        query = query.where(arqs.c.state.in_(states))
    return paging.read_page(tx, query, arqs, wanted, to_records)


def lock(tx: Transaction, where: Condition, **values: object) -> Sequence[sa.Row[Any]]:
    """Lock the requests, and before them the hosts that they are on."""
    hosts = tx.lock_hosts_in(_narrowed(HOMES, where), values)
    rows = lock_rows(tx, where, **values)
    if any(row.host_id is not None and row.host_id not in hosts for row in rows):
        raise Raced
    return rows


def lock_rows(tx: Transaction, where: Condition, **values: object) -> Sequence[sa.Row[Any]]:
    return tx.execute(_narrowed(LOCKED, where), values).all()


def list_holding_units(tx: Transaction, instances: Iterable[str]) -> Sequence[sa.Row[Any]]:
    """The requests that hold a unit for these instances, whoever owns them."""
    return tx.execute(OF_INSTANCES, {"instances": list(instances)}).all()


# A condition that is a constant, with parameters for its values, is found here again.
@functools.lru_cache(64)
def _narrowed(query: sa.Select[Any], where: Condition) -> sa.Select[Any]:
    return query.where(where).order_by(ARQ.id)


def require_found(wanted: Iterable[str], found: Iterable[str]) -> None:
    if missing := sorted(set(wanted) - set(found)):
        raise NotFound(f"Accelerator request not found: {', '.join(missing)}.")


def to_records(rows: Sequence[sa.Row[Any]]) -> list[ArqRecord]:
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
