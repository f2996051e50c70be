"""Device profiles: creating, finding and deleting them."""

import uuid as uuids
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, profiles
from accel.drivers.profile_rules import DRIVER_RULES
from accel.errors import Conflict, NotFound
from accel.ledger import paging
from accel.ledger.inventory.deployables import was_ever_offered
from accel.ledger.transaction import Transaction
from accel.model import profile_checks
from accel.model.profiles import parse_groups
from accel.model.records import Page, Paging, ProfileRecord

BY_NAME_OR_UUID = sa.select(profiles).where(
    profiles.c.name.in_(sa.bindparam("names")) | profiles.c.uuid.in_(sa.bindparam("uuids"))
)


def create(
    tx: Transaction,
    name: str,
    groups: Sequence[Mapping[str, str]],
    description: str | None = None,
    uuid: str | None = None,
) -> ProfileRecord:
    """Store a new profile. Raise Invalid if nothing could serve it, and Conflict if it exists."""
    profile_checks.require_satisfiable(
        parse_groups(groups), DRIVER_RULES, partial(was_ever_offered, tx)
    )
    uuid = uuid or str(uuids.uuid4())
    if taken := _find(tx, [name, uuid]):
        field, value = ("name", name) if name in taken else ("uuid", uuid)
        raise Conflict(f"{field}: device profile {value} already exists.")
    values = {"uuid": uuid, "name": name, "description": description, "groups": groups}
    tx.execute(profiles.insert(), {**values, "created_at": tx.now})
    tx.record_event("profile.created", subject=name, project_id=tx.caller.project_id)
    return get(tx, uuid)


def get(tx: Transaction, key: str) -> ProfileRecord:
    """Return the profile with this UUID or name, or raise NotFound."""
    return _get_all(tx, [key])[0]


def list_profiles(
    tx: Transaction, wanted: Paging, names: Sequence[str] | None
) -> Page[ProfileRecord]:
    query = sa.select(profiles)
    if names is not None:
        query = query.where(profiles.c.name.in_(names))
    return paging.read_page(
        tx, query, profiles, wanted, lambda rows: [_to_record(row) for row in rows]
    )


def delete(tx: Transaction, keys: Sequence[str]) -> None:
    """Delete the profiles with these names or UUIDs, or none if one is missing or in use."""
    chosen = {profile.id: profile for profile in _get_all(tx, keys)}
    used = sa.select(arqs.c.profile_id, arqs.c.uuid).where(arqs.c.profile_id.in_(chosen))
    if user := tx.execute(used.limit(1)).first():
        raise Conflict(
            f"Device profile {chosen[user.profile_id].name} is used by accelerator request "
            f"{user.uuid}; delete its requests and bindings first."
        )
    tx.execute(profiles.delete().where(profiles.c.id.in_(chosen)))
    for profile in chosen.values():
        tx.record_event("profile.deleted", subject=profile.name, project_id=tx.caller.project_id)


def _find(tx: Transaction, keys: Sequence[str]) -> dict[str, ProfileRecord]:
    """Return the profiles that exist among these names or UUIDs, each under the key given."""
    named = {"names": list(keys), "uuids": [key.lower() for key in keys]}
    records = [_to_record(row) for row in tx.execute(BY_NAME_OR_UUID, named)]
    return {
        key: record
        for key in keys
        for record in records
        if key == record.name or key.lower() == record.uuid
    }


def _get_all(tx: Transaction, keys: Sequence[str]) -> list[ProfileRecord]:
    """Return the profile for each name or UUID. Raise NotFound if any is missing."""
    found = _find(tx, keys)
    if missing := [key for key in keys if key not in found]:
        raise NotFound(f"Device profile not found: {', '.join(map(repr, missing))}.")
    return [found[key] for key in keys]


def _to_record(row: sa.Row[Any]) -> ProfileRecord:
    return ProfileRecord(
        **paging.record_fields(row), name=row.name, description=row.description, groups=row.groups
    )
