"""Device profiles."""

import uuid as uuids
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, profiles
from accel.drivers.profile_rules import DRIVER_RULES
from accel.errors import Conflict, NotFound
from accel.ledger import paging
from accel.ledger.scheduling import host_filter
from accel.ledger.transaction import Transaction
from accel.model import profile_checks
from accel.model.profiles import parse_groups
from accel.model.records import Page, Paging, ProfileRecord

NAMED = sa.select(profiles).where(
    profiles.c.name.in_(sa.bindparam("names")) | profiles.c.uuid.in_(sa.bindparam("uuids"))
)


def create(
    tx: Transaction,
    name: str,
    groups: Sequence[Mapping[str, str]],
    description: str | None = None,
    uuid: str | None = None,
) -> ProfileRecord:
    profile_checks.require_satisfiable(
        parse_groups(groups), DRIVER_RULES, partial(host_filter.was_ever_offered, tx)
    )
    uuid = uuid or str(uuids.uuid4())
    if taken := _matching(tx, [name, uuid]):
        field, value = ("name", name) if name in taken else ("uuid", uuid)
        raise Conflict(f"{field}: device profile {value} already exists.")
    values = {"uuid": uuid, "name": name, "description": description, "groups": groups}
    tx.execute(profiles.insert(), {**values, "created_at": tx.now})
    tx.record_event("profile.created", subject=name, project_id=tx.caller.project_id)
    return get(tx, uuid)


def get(tx: Transaction, key: str) -> ProfileRecord:
    """By UUID or name."""
    return _all(tx, [key])[0]


def list_profiles(
    tx: Transaction, wanted: Paging, names: Sequence[str] | None
) -> Page[ProfileRecord]:
    query = sa.select(profiles)
    if names is not None:
        query = query.where(profiles.c.name.in_(names))
    return paging.read_page(
        tx, query, profiles, wanted, lambda rows: [_record(row) for row in rows]
    )


def delete(tx: Transaction, keys: Sequence[str]) -> None:
    """All of them or none."""
    doomed = {profile.id: profile for profile in _all(tx, keys)}
    used = sa.select(arqs.c.profile_id, arqs.c.uuid).where(arqs.c.profile_id.in_(doomed))
    if user := tx.execute(used.limit(1)).first():
        raise Conflict(
            f"Device profile {doomed[user.profile_id].name} is used by accelerator request "
            f"{user.uuid}; delete its requests and bindings first."
        )
    tx.execute(profiles.delete().where(profiles.c.id.in_(doomed)))
    for profile in doomed.values():
        tx.record_event("profile.deleted", subject=profile.name, project_id=tx.caller.project_id)


def _matching(tx: Transaction, keys: Sequence[str]) -> dict[str, ProfileRecord]:
    named = {"names": list(keys), "uuids": [key.lower() for key in keys]}
    records = [_record(row) for row in tx.execute(NAMED, named)]
    return {k: each for k in keys for each in records if k == each.name or k.lower() == each.uuid}


def _all(tx: Transaction, keys: Sequence[str]) -> list[ProfileRecord]:
    found = _matching(tx, keys)
    if missing := [key for key in keys if key not in found]:
        raise NotFound(f"Device profile not found: {', '.join(map(repr, missing))}.")
    return [found[key] for key in keys]


def _record(row: sa.Row[Any]) -> ProfileRecord:
    return ProfileRecord(
        **paging.record_fields(row), name=row.name, description=row.description, groups=row.groups
    )
