"""Deployables: finding and listing them, and the traits that they have offered."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import deployables, devices, hosts, offer_classes, vans
from accel.errors import NotFound
from accel.ledger import deployable_store, paging
from accel.ledger.inventory import attributes
from accel.ledger.transaction import Condition, Transaction
from accel.model.records import DeployableRecord, Page, Paging
from accel.model.states import WANTED

FILTERS = {
    "hostname": hosts.c.name,
    "board": devices.c.model,
    **{name: deployables.c[name] for name in ("uuid", "name", "rp_uuid")},
}


def list_deployables(
    tx: Transaction, wanted: Paging, filters: Mapping[str, str]
) -> Page[DeployableRecord]:
    query = deployable_store.ROWS.where(*filter_conditions(filters))
    return paging.read_page(tx, query, deployables, wanted, lambda rows: _to_records(tx, rows))


def find_deployables(tx: Transaction, where: Condition) -> list[DeployableRecord]:
    """Return the deployables that meet an SQL condition on them, their device or their host."""
    query = deployable_store.ROWS.where(where).order_by(deployables.c.id)
    return _to_records(tx, tx.execute(query).all())


def get_deployable(tx: Transaction, uuid: str) -> DeployableRecord:
    for record in find_deployables(tx, deployables.c.uuid == uuid):
        return record
    raise NotFound(f"Deployable not found with uuid={uuid}.")


def traits_by_class(tx: Transaction) -> dict[str, list[str]]:
    """Return the traits that the fleet has ever offered, by resource class.

    It reads one row for each distinct offer, however many cards have that offer.
    """
    found = defaultdict(set)
    for row in tx.execute(sa.select(offer_classes.c.resource_class, offer_classes.c.traits)):
        found[row.resource_class].update(row.traits.split())
    return {name: sorted(found[name]) for name in sorted(found)}


def list_products(tx: Transaction) -> list[str]:
    """Return the product names of the offers that the fleet has ever had."""
    names = tx.execute(sa.select(offer_classes.c.offer["product_name"].as_string())).scalars()
    return sorted(set(filter(None, names)))


def was_ever_offered(tx: Transaction, resource_class: str, traits: Collection[str]) -> bool:
    """Whether the fleet has ever had an offer of this class with all these traits."""
    query = sa.select(offer_classes.c.traits).where(
        offer_classes.c.resource_class == resource_class
    )
    return any(set(traits) <= set(row.traits.split()) for row in tx.execute(query))


def filter_conditions(filters: Mapping[str, str]) -> list[Condition]:
    """Turn the filters of a list request into SQL conditions on deployables."""
    conditions: list[Condition] = []
    for name, value in filters.items():
        if name in FILTERS:
            conditions.append(FILTERS[name] == value)
        elif name == "instance_uuid":
            held = (vans.c.instance_uuid == value.lower()) & vans.c.state.in_(WANTED)
            conditions.append(deployables.c.id.in_(sa.select(vans.c.deployable_id).where(held)))
        else:
            # Cyborg's other filters name fields, such as a parent, that no deployable has.
            conditions.append(sa.false())
    return conditions


def _to_records(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[DeployableRecord]:
    their_attributes = attributes.by_deployable(tx, [row.id for row in rows])
    return [
        DeployableRecord(
            **paging.record_fields(row),
            name=row.name,
            rp_uuid=row.rp_uuid,
            hostname=row.hostname,
            device_id=row.device_id,
            device_uuid=row.device_uuid,
            address=row.address,
            driver=row.driver,
            product_name=row.product_name,
            state=deployable.state(),
            loaded=deployable.loaded,
            publication=deployable.publication,
            attributes=their_attributes[row.id],
            labels=deployable.overrides.traits,
            pins=deployable.overrides.modes,
        )
        for row, deployable in zip(rows, deployable_store.load_from_rows(tx, rows), strict=True)
    ]
