"""Reading VANs."""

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


@dataclass(frozen=True)
class _Offer:
    name: str
    display_name: str = ""
    memory_mb: int | None = None


@dataclass(frozen=True)
class _Shape:
    """Names for VANs that were claimed without any. The whole shape is slow to parse."""

    offers: tuple[_Offer, ...]

    def offer(self, name: str) -> _Offer:
        return next((each for each in self.offers if each.name == name), _Offer(name))


SHOWN = sa.select(
    *vans.c["id", "uuid", "display_name", "memory_mb"],
    *deployable_store.VAN_COLUMNS,
    arqs.c.slot,
    arqs.c.incoming,
    slots.c.addresses,
    deployables.c.uuid.label("deployable_uuid"),
    deployables.c.name.label("deployable_name"),
    parsed(deployables.c.shape, _Shape, kept=16),
    devices.c.numa_node,
    devices.c.product_name,
    hosts.c.name.label("hostname"),
).select_from(
    WITH_DEVICE_AND_HOST.join(vans)
    .outerjoin(arqs, arqs.c.van_uuid == vans.c.uuid)
    .outerjoin(slots, slots.c.instance_uuid == arqs.c.instance_uuid)
)


def find(tx: Transaction, where: Condition) -> list[VanRecord]:
    return _records(tx.execute(SHOWN.where(where).order_by(vans.c.id)).all())


def get(tx: Transaction, uuid: str) -> VanRecord:
    for record in find(tx, (vans.c.uuid == uuid) & tx.visible(vans)):
        return record
    raise NotFound(f"VAN not found with uuid={uuid}.")


def lock(tx: Transaction, uuid: str) -> tuple[StoredDeployable, Van | None]:
    """Its account, and the VAN unless it is released and clean."""
    account = deployable_store.lock_one(tx, deployables.c.uuid == get(tx, uuid).deployable_uuid)
    return account, account.vans.get(uuid)


def list_page(
    tx: Transaction,
    wanted: Paging,
    states: Sequence[VanState],
    instance: str | None,
    hostname: str | None,
) -> Page[VanRecord]:
    chosen = paging.filter_by((vans.c.instance_uuid, instance), (hosts.c.name, hostname))
    query = SHOWN.where(chosen, vans.c.state.in_(states), tx.visible(vans))
    return paging.read_page(tx, query, vans, wanted, _records)


def _records(rows: Sequence[sa.Row[Any]]) -> list[VanRecord]:
    return [
        VanRecord(
            **paging.record_fields(row),
            **vars(van.owner),
            state=van.state,
            hostname=row.hostname,
            deployable_uuid=row.deployable_uuid,
            deployable_name=row.deployable_name,
            numa_node=row.numa_node,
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
                hypervisor: by_slot[str(row.slot)]
                for hypervisor, by_slot in (row.addresses or {}).items()
                if str(row.slot) in by_slot
            },
            by_nova=van.by_nova,
            scheduler=NOVA if van.by_nova else van.request.scheduler,
            fault=van.fault,
            retrying=van.recovery is not None,
        )
        for row, van in zip(rows, map(Van.from_row, rows), strict=True)
        for offer in [row.shape.offer(van.unit.place.offer)]
    ]
