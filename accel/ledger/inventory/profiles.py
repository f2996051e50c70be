"""Device profiles: creating, finding, changing and deleting them.

A row's groups never change. A profile that gets other groups gets a new row, which takes over its
name and UUID. The earlier row stays, so that the ARQs, the queued bindings and the binds in
progress that refer to its id keep the groups that they began with. It is deleted with the profile,
or by `retention` once it is old and unused.
"""

import uuid as uuids
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from accel.db.database import Raced
from accel.db.tables import arqs, profiles
from accel.drivers.profile_rules import DRIVER_RULES
from accel.errors import Conflict, NotFound
from accel.ledger import paging
from accel.ledger.inventory.deployables import was_ever_offered
from accel.ledger.transaction import Transaction
from accel.model import profile_checks
from accel.model.profiles import parse_groups
from accel.model.records import Page, Paging, ProfileRecord

IS_CURRENT = profiles.c.former_name.is_(None)
NAME = sa.func.coalesce(profiles.c.former_name, profiles.c.name)
"""The name of the profile of which a row is the current or an earlier version."""
CURRENT = sa.select(profiles).where(IS_CURRENT)
BY_NAME_OR_UUID = CURRENT.where(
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
    _require_satisfiable(tx, groups)
    uuid = uuid or str(uuids.uuid4())
    if taken := _find(tx, [name, uuid]):
        field, value = ("name", name) if name in taken else ("uuid", uuid)
        raise Conflict(f"{field}: device profile {value} already exists.")
    values = {"uuid": uuid, "name": name, "description": description, "groups": groups}
    tx.execute(profiles.insert(), {**values, "created_at": tx.now})
    tx.record_event("profile.created", subject=name, project_id=tx.caller.project_id)
    return get(tx, uuid)


def update(
    tx: Transaction,
    old: ProfileRecord,
    groups: Sequence[Mapping[str, str]],
    description: str | None,
) -> None:
    """Change a profile, for later binds only. Raise Invalid if nothing could serve its groups."""
    this = profiles.update().where(profiles.c.id == old.id, IS_CURRENT)
    values = {"description": description, "updated_at": tx.now}
    if has_same_groups := list(groups) == list(old.groups):
        changed = tx.execute(this, values)
    else:
        _require_satisfiable(tx, groups)
        unused = str(uuids.uuid4())
        earlier = {"former_name": old.name, "name": unused, "uuid": unused, "updated_at": tx.now}
        changed = tx.execute(this, earlier)
    if not changed.rowcount:
        raise Raced
    if not has_same_groups:
        kept = {"uuid": old.uuid, "name": old.name, "created_at": old.created_at}
        tx.execute(profiles.insert(), {**kept, **values, "groups": groups})
    detail = "description" if has_same_groups else "groups"
    project = tx.caller.project_id
    tx.record_event("profile.updated", subject=old.name, project_id=project, detail=detail)


def get(tx: Transaction, key: str) -> ProfileRecord:
    """Return the profile with this UUID or name, or raise NotFound."""
    return _get_all(tx, [key])[0]


def get_for_move(tx: Transaction, key: str, replaced: str) -> ProfileRecord:
    """Like `get`, but with the groups that the binding `replaced` has, if it is of this profile.

    A guest that moves needs the devices that it had, whatever has become of the profile.
    """
    current = get(tx, key)
    query = (
        sa.select(profiles.c.id, profiles.c.groups)
        .join(arqs)
        .where(arqs.c.binding_uuid == replaced, profiles.c.former_name == current.name)
    )
    earlier = tx.execute(query.where(tx.visible(arqs)).limit(1)).first()
    return replace(current, id=earlier.id, groups=earlier.groups) if earlier else current


def list_all(tx: Transaction) -> list[ProfileRecord]:
    return [_to_record(row) for row in tx.execute(CURRENT.order_by(profiles.c.name))]


def list_profiles(
    tx: Transaction, wanted: Paging, names: Sequence[str] | None
) -> Page[ProfileRecord]:
    query = CURRENT
    if names is not None:
        query = query.where(profiles.c.name.in_(names))
    return paging.read_page(
        tx, query, profiles, wanted, lambda rows: [_to_record(row) for row in rows]
    )


def delete(tx: Transaction, keys: Sequence[str]) -> None:
    """Delete the profiles with these names or UUIDs, or none if one is missing or in use."""
    chosen = {profile.id: profile for profile in _get_all(tx, keys)}
    earlier = profiles.c.former_name.in_([profile.name for profile in chosen.values()])
    used = sa.select(NAME.label("name"), arqs.c.uuid).join_from(profiles, arqs)
    if user := tx.execute(used.where(profiles.c.id.in_(chosen) | earlier).limit(1)).first():
        raise Conflict(
            f"Device profile {user.name} is used by accelerator request "
            f"{user.uuid}; delete its requests and bindings first."
        )
    deleted = tx.execute(profiles.delete().where(profiles.c.id.in_(chosen), IS_CURRENT))
    if deleted.rowcount != len(chosen):
        raise Raced
    tx.execute(profiles.delete().where(earlier))
    for profile in chosen.values():
        tx.record_event("profile.deleted", subject=profile.name, project_id=tx.caller.project_id)


def _require_satisfiable(tx: Transaction, groups: Sequence[Mapping[str, str]]) -> None:
    was_offered = partial(was_ever_offered, tx)
    profile_checks.require_satisfiable(parse_groups(groups), DRIVER_RULES, was_offered)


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
