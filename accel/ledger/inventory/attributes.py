"""Attributes of deployables.

An operator's adds a trait if its key starts with "trait". Those whose key is "mode" name
the only offers that it may serve.
"""

import uuid as uuids
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import os_traits
import sqlalchemy as sa

from accel.db.tables import attributes, deployables
from accel.errors import Conflict, Invalid, NotFound
from accel.ledger import deployable_store, paging
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.transaction import Transaction
from accel.model.hardware import Deployable
from accel.model.profiles import CUSTOM_NAME
from accel.model.records import AttributeRecord, Page, Paging
from accel.model.scheduling import fit

MAX_ATTRIBUTES = 100


def create(tx: Transaction, deployable: int | str, key: str, value: str) -> AttributeRecord:
    """`deployable` is an id or a UUID."""
    if key == "rc":
        raise Invalid("key: 'rc' is the resource class, which the driver sets.")
    if key.startswith("trait") and not _is_trait(value):
        raise Invalid("value: a trait is a standard one, or CUSTOM_ followed by A-Z, 0-9 and _.")
    column = deployables.c.id if isinstance(deployable, int) else deployables.c.uuid
    found = deployable_store.lock(tx, column == deployable)
    if not found:
        raise NotFound(f"deployable_id: deployable {deployable} not found.")
    (account,) = found
    if key == "mode":
        modes = {name for o in account.spec.offers for name in (o.name, o.mode) if name}
        if value not in modes:
            raise Invalid(
                f"value: the mode of this deployable is one of {', '.join(sorted(modes))}."
            )
        if value in account.overrides.modes:
            raise Conflict(f"value: it is pinned to {value} already.")
    if len(_operators(tx, account)) >= MAX_ATTRIBUTES:
        raise Conflict(f"deployable_id: a deployable may have {MAX_ATTRIBUTES} attributes.")
    row = _new_row(tx, account, key, value, from_driver=False)
    tx.execute(attributes.insert(), row)
    _changed(tx, account, "attribute.created", f"{key}={value}")
    return get(tx, row["uuid"])


def delete(tx: Transaction, uuid: str) -> None:
    attribute = get(tx, uuid)
    account = deployable_store.lock_one(tx, deployables.c.id == attribute.deployable_id)
    operators = (attributes.c.id == attribute.id) & ~attributes.c.from_driver
    if not tx.execute(attributes.delete().where(operators)).rowcount:
        get(tx, uuid)
        raise Conflict(f"Attribute {uuid} is what the driver reports, so it cannot be deleted.")
    _changed(tx, account, "attribute.deleted", f"{attribute.key}={attribute.value}")


def get(tx: Transaction, uuid: str) -> AttributeRecord:
    for record in _to_records(
        tx.execute(sa.select(attributes).where(attributes.c.uuid == uuid)).all()
    ):
        return record
    raise NotFound(f"Attribute not found with uuid={uuid}.")


def list_attributes(
    tx: Transaction, wanted: Paging, deployable_id: int | None, key: str | None
) -> Page[AttributeRecord]:
    chosen = paging.filter_by((attributes.c.deployable_id, deployable_id), (attributes.c.key, key))
    return paging.read_page(
        tx, sa.select(attributes).where(chosen), attributes, wanted, _to_records
    )


def by_deployable(tx: Transaction, ids: Sequence[int]) -> dict[int, list[AttributeRecord]]:
    """Return the attributes of these deployables, oldest first, by the deployable's id."""
    found: dict[int, list[AttributeRecord]] = {each: [] for each in ids}
    query = sa.select(attributes).where(attributes.c.deployable_id.in_(ids))
    for record in _to_records(tx.execute(query.order_by(attributes.c.id)).all()):
        found[record.deployable_id].append(record)
    return found


def load_overrides(tx: Transaction, account: StoredDeployable) -> None:
    rows = _operators(tx, account)
    traits = {row.value for row in rows if row.key.startswith("trait") and _is_trait(row.value)}
    modes = tuple(sorted({row.value for row in rows if row.key == "mode"}))
    account.overrides = replace(account.overrides, traits=tuple(sorted(traits)), modes=modes)


def mirror_default_offer(tx: Transaction, account: StoredDeployable, before: Deployable) -> None:
    """Show the default offer's class and traits as attributes, where Cyborg's clients look."""
    pairs = _mirrored(account.spec)
    if pairs != _mirrored(before):
        ours = attributes.c.deployable_id == account.row.id
        tx.execute(attributes.delete().where(ours, attributes.c.from_driver))
        if rows := [_new_row(tx, account, *pair, from_driver=True) for pair in pairs]:
            tx.execute(attributes.insert(), rows)


def _to_records(rows: Sequence[sa.Row[Any]]) -> list[AttributeRecord]:
    return [
        AttributeRecord(
            **paging.record_fields(row),
            deployable_id=row.deployable_id,
            key=row.key,
            value=row.value,
        )
        for row in rows
    ]


def _is_trait(name: str) -> bool:
    return bool(CUSTOM_NAME.fullmatch(name)) or name in os_traits.get_traits()


def _mirrored(shape: Deployable) -> list[tuple[str, str]]:
    offer = fit.current_offer(Deployable(name=shape.name, offers=shape.offers), ())
    if offer is None:
        return []
    traits = [(f"traits{n}", trait) for n, trait in enumerate(offer.traits, 1)]
    return [*traits, ("rc", offer.resource_class)]


def _operators(tx: Transaction, account: StoredDeployable) -> Sequence[sa.Row[Any]]:
    ours = (attributes.c.deployable_id == account.row.id) & ~attributes.c.from_driver
    return tx.execute(sa.select(attributes).where(ours)).all()


def _changed(tx: Transaction, account: StoredDeployable, event: str, detail: str) -> None:
    load_overrides(tx, account)
    account.record_event(event, detail=detail)


def _new_row(
    tx: Transaction, account: StoredDeployable, key: str, value: str, *, from_driver: bool
) -> dict[str, Any]:
    return {
        "uuid": str(uuids.uuid4()),
        "created_at": tx.now,
        "deployable_id": account.row.id,
        "key": key,
        "value": value,
        "from_driver": from_driver,
    }
