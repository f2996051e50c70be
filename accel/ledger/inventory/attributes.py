"""Attributes of deployables: keys and values that drivers and operators set.

An operator's attribute adds a trait if its key starts with "trait". Those whose key is "mode" name
the only offers that the deployable may serve.
"""

import uuid as uuids
from collections.abc import Collection, Sequence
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


def create(tx: Transaction, id_or_uuid: int | str, key: str, value: str) -> AttributeRecord:
    """Add an operator's attribute to a deployable, and apply it if it is a trait or a mode."""
    if key == "rc":
        raise Invalid("key: 'rc' is the resource class, which the driver sets.")
    if key.startswith("trait") and not is_trait(value):
        raise Invalid("value: a trait is a standard one, or CUSTOM_ followed by A-Z, 0-9 and _.")
    column = deployables.c.id if isinstance(id_or_uuid, int) else deployables.c.uuid
    found = deployable_store.lock(tx, column == id_or_uuid)
    if not found:
        raise NotFound(f"deployable_id: deployable {id_or_uuid} not found.")
    (deployable,) = found
    if key == "mode":
        modes = {name for o in deployable.spec.offers for name in (o.name, o.mode) if name}
        if value not in modes:
            raise Invalid(
                f"value: the mode of this deployable is one of {', '.join(sorted(modes))}."
            )
        if value in deployable.overrides.modes:
            raise Conflict(f"value: it is pinned to {value} already.")
    if len(_operators_rows(tx, deployable)) >= MAX_ATTRIBUTES:
        raise Conflict(f"deployable_id: a deployable may have {MAX_ATTRIBUTES} attributes.")
    row = _new_row(tx, deployable, key, value, from_driver=False)
    tx.execute(attributes.insert(), row)
    _record_change(tx, deployable, "attribute.created", f"{key}={value}")
    return get(tx, row["uuid"])


def delete(tx: Transaction, uuid: str) -> None:
    """Delete an operator's attribute. Raise Conflict for one that mirrors the driver's offer."""
    attribute = get(tx, uuid)
    deployable = deployable_store.lock_one(tx, deployables.c.id == attribute.deployable_id)
    operators = (attributes.c.id == attribute.id) & ~attributes.c.from_driver
    if not tx.execute(attributes.delete().where(operators)).rowcount:
        get(tx, uuid)  # It raises NotFound if another request has just deleted it.
        raise Conflict(f"Attribute {uuid} is what the driver reports, so it cannot be deleted.")
    _record_change(tx, deployable, "attribute.deleted", f"{attribute.key}={attribute.value}")


def edit(
    tx: Transaction,
    deployable: StoredDeployable,
    kind: str,
    add: Collection[str],
    remove: Collection[str],
) -> None:
    """Add and remove values of a locked deployable's attributes, of the kind "trait" or "mode".

    A value that is there already is not added again. The caller has checked the values.
    """
    rows = _operators_rows(tx, deployable)
    of_kind = [r for r in rows if r.key == kind or (kind == "trait" and r.key.startswith(kind))]
    gone = [row for row in of_kind if row.value in remove]
    new = sorted(set(add) - {row.value for row in of_kind})
    if new and len(rows) - len(gone) + len(new) > MAX_ATTRIBUTES:
        raise Conflict(
            f"{deployable.row.name} may have {MAX_ATTRIBUTES} labels, pins and other attributes."
        )
    if gone:
        tx.execute(attributes.delete().where(attributes.c.id.in_([row.id for row in gone])))
    if new:
        added = [_new_row(tx, deployable, kind, value, from_driver=False) for value in new]
        tx.execute(attributes.insert(), added)
    for row in gone:
        deployable.record_event("attribute.deleted", detail=f"{row.key}={row.value}")
    for value in new:
        deployable.record_event("attribute.created", detail=f"{kind}={value}")
    load_overrides(tx, deployable)


def get(tx: Transaction, uuid: str) -> AttributeRecord:
    rows = tx.execute(sa.select(attributes).where(attributes.c.uuid == uuid)).all()
    for record in _to_records(rows):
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


def load_overrides(tx: Transaction, deployable: StoredDeployable) -> None:
    """Set the deployable's added traits and pinned modes from its operator's attributes."""
    rows = _operators_rows(tx, deployable)
    traits = {row.value for row in rows if row.key.startswith("trait") and is_trait(row.value)}
    modes = tuple(sorted({row.value for row in rows if row.key == "mode"}))
    deployable.overrides = replace(deployable.overrides, traits=tuple(sorted(traits)), modes=modes)


def mirror_default_offer(tx: Transaction, deployable: StoredDeployable, before: Deployable) -> None:
    """Show the default offer's class and traits as attributes, where Cyborg's clients look."""
    pairs = _default_offer_attributes(deployable.spec)
    if pairs != _default_offer_attributes(before):
        ours = attributes.c.deployable_id == deployable.row.id
        tx.execute(attributes.delete().where(ours, attributes.c.from_driver))
        if rows := [_new_row(tx, deployable, *pair, from_driver=True) for pair in pairs]:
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


def is_trait(name: str) -> bool:
    """Whether this is a standard trait's name, or a valid custom one."""
    return bool(CUSTOM_NAME.fullmatch(name)) or name in os_traits.get_traits()


def _default_offer_attributes(spec: Deployable) -> list[tuple[str, str]]:
    """Return the keys and values that show the traits and class of what it offers when idle."""
    offer = fit.current_offer(Deployable(name=spec.name, offers=spec.offers), ())
    if offer is None:
        return []
    traits = [(f"traits{n}", trait) for n, trait in enumerate(offer.traits, 1)]
    return [*traits, ("rc", offer.resource_class)]


def _operators_rows(tx: Transaction, deployable: StoredDeployable) -> Sequence[sa.Row[Any]]:
    """Return the rows of the deployable's attributes that operators have set."""
    ours = (attributes.c.deployable_id == deployable.row.id) & ~attributes.c.from_driver
    return tx.execute(sa.select(attributes).where(ours)).all()


def _record_change(tx: Transaction, deployable: StoredDeployable, event: str, detail: str) -> None:
    """Apply the deployable's changed attributes, and record the event."""
    load_overrides(tx, deployable)
    deployable.record_event(event, detail=detail)


def _new_row(
    tx: Transaction, deployable: StoredDeployable, key: str, value: str, *, from_driver: bool
) -> dict[str, Any]:
    return {
        "uuid": str(uuids.uuid4()),
        "created_at": tx.now,
        "deployable_id": deployable.row.id,
        "key": key,
        "value": value,
        "from_driver": from_driver,
    }
