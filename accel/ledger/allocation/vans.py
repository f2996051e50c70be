"""Reads VANs for the API, and locks one for changing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from accel.db.json_columns import parsed
from accel.db.tables import arqs, deployables, devices, hosts, slots, vans
from accel.errors import NotFound
from accel.ledger import deployable_store, paging
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, StoredDeployable, Van
from accel.ledger.transaction import Condition, Transaction
from accel.model.records import Page, Paging, VanRecord
from accel.model.scheduling.assignments import NOVA
from accel.model.states import VanState
from accel.model.topology import Location


@dataclass(frozen=True)
class _OfferLabel:
    name: str
    display_name: str = ""
    memory_mb: int | None = None


@dataclass(frozen=True)
class _OfferLabels:
    """The offers' display names and memory, for VANs that were stored without them.

    A deployable's whole description would be slow to parse.
    """

    offers: tuple[_OfferLabel, ...]

    def offer(self, name: str) -> _OfferLabel:
        return next((each for each in self.offers if each.name == name), _OfferLabel(name))


SHOWN = sa.select(
    *vans.c["id", "uuid", "display_name", "memory_mb"],
    *deployable_store.VAN_COLUMNS,
    arqs.c.slot,
    arqs.c.incoming,
    slots.c.addresses,
    deployables.c.uuid.label("deployable_uuid"),
    deployables.c.name.label("deployable_name"),
    parsed(deployables.c.shape, _OfferLabels, kept=16),
    devices.c.numa_node,
    parsed(devices.c.location, Location),
    devices.c.product_name,
    hosts.c.name.label("hostname"),
).select_from(
    WITH_DEVICE_AND_HOST.join(vans)
    .outerjoin(arqs, arqs.c.van_uuid == vans.c.uuid)
    .outerjoin(slots, slots.c.instance_uuid == arqs.c.instance_uuid)
)


def find(tx: Transaction, where: Condition) -> list[VanRecord]:
    """Return the VANs that match, of any project, oldest first."""
    return _to_records(tx.execute(SHOWN.where(where).order_by(vans.c.id)).all())


def get(tx: Transaction, uuid: str) -> VanRecord:
    """Return a VAN. Raise NotFound if the caller cannot see it."""
    found = find(tx, (vans.c.uuid == uuid) & tx.visible(vans))
    if not found:
        raise NotFound(f"VAN not found with uuid={uuid}.")
    return found[0]


def lock(tx: Transaction, uuid: str) -> tuple[StoredDeployable, Van | None]:
    """Lock a VAN's host. Return its deployable, and the VAN unless it is `Released`."""
    deployable = deployable_store.lock_one(tx, deployables.c.uuid == get(tx, uuid).deployable_uuid)
    return deployable, deployable.vans.get(uuid)


def list_page(
    tx: Transaction,
    wanted: Paging,
    states: Sequence[VanState],
    instance: str | None,
    hostname: str | None,
    guest: str | None = None,
) -> Page[VanRecord]:
    """Return a page of the VANs in these states that the caller may see."""
    chosen = paging.filter_by((vans.c.instance_uuid, instance), (hosts.c.name, hostname))
    if guest:
        chosen &= vans.c.attachment["guest"].as_string() == guest
    query = SHOWN.where(chosen, vans.c.state.in_(states), tx.visible(vans))
    return paging.read_page(tx, query, vans, wanted, _to_records)


def _to_records(rows: Sequence[sa.Row[Any]]) -> list[VanRecord]:
    return [_to_record(row) for row in rows]


def _to_record(row: sa.Row[Any]) -> VanRecord:
    van, slot = Van.from_row(row), str(row.slot)
    offer = row.shape.offer(van.unit.place.offer)
    addresses = row.addresses or {}
    return VanRecord(
        **paging.record_fields(row),
        **vars(van.owner),
        state=van.state,
        hostname=row.hostname,
        deployable_uuid=row.deployable_uuid,
        deployable_name=row.deployable_name,
        numa_node=row.numa_node,
        pci_path=row.location.pci_path if row.location else (),
        partition=van.unit.partition.name if van.unit.partition else None,
        product_name=row.product_name,
        resource_class=van.request.resource_class,
        place=van.unit.place,
        display_name=row.display_name or offer.display_name or offer.name,
        memory_mb=row.memory_mb or offer.memory_mb,
        handle=van.unit.handle,
        slot=row.slot,
        incoming=bool(row.incoming),
        attachment=van.attachment,
        guest_addresses={
            hypervisor: by_slot[slot]
            for hypervisor, by_slot in addresses.items()
            if slot in by_slot
        },
        by_nova=van.by_nova,
        scheduler=NOVA if van.by_nova else van.request.scheduler,
        fault=van.fault,
        retrying=van.recovery is not None,
    )
