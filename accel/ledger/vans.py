"""Reading VANs, and the history of what happened to them."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, deployables, devices, history, hosts, vans
from accel.errors import NotFound
from accel.ledger import paging
from accel.ledger.accounts import LOCATED, Van
from accel.ledger.transaction import Condition, Transaction
from accel.model.records import EventRecord, Page, Paging, VanRecord
from accel.model.states import VanState

SHOWN = sa.select(
    vans,
    arqs.c.slot,
    deployables.c.uuid.label("deployable_uuid"),
    deployables.c.name.label("deployable_name"),
    devices.c.numa_node,
    hosts.c.name.label("hostname"),
).select_from(LOCATED.join(vans).outerjoin(arqs, arqs.c.van_uuid == vans.c.uuid))


def find(tx: Transaction, where: Condition) -> list[VanRecord]:
    return _records(tx.execute(SHOWN.where(where).order_by(vans.c.id)).all())


def get(tx: Transaction, uuid: str) -> VanRecord:
    for record in find(tx, (vans.c.uuid == uuid) & tx.visible(vans)):
        return record
    raise NotFound(f"VAN not found with uuid={uuid}.")


def listed(
    tx: Transaction,
    wanted: Paging,
    states: Sequence[VanState],
    instance: str | None,
    hostname: str | None,
) -> Page[VanRecord]:
    chosen = paging.given((vans.c.instance_uuid, instance), (hosts.c.name, hostname))
    query = SHOWN.where(chosen, vans.c.state.in_(states), tx.visible(vans))
    return paging.page(tx, query, vans, wanted, _records)


def events(
    tx: Transaction, wanted: Paging, instance: str | None, van: str | None
) -> Page[EventRecord]:
    chosen = paging.given((history.c.instance_uuid, instance), (history.c.van_uuid, van))
    query = sa.select(history).where(chosen, tx.visible(history))
    return paging.page(
        tx, query, history, wanted, lambda rows: [EventRecord(**row._asdict()) for row in rows]
    )


def _records(rows: Sequence[sa.Row[Any]]) -> list[VanRecord]:
    return [
        VanRecord(
            **paging.common(row),
            **vars(van.owner),
            state=van.state,
            hostname=row.hostname,
            deployable_uuid=row.deployable_uuid,
            deployable_name=row.deployable_name,
            numa_node=row.numa_node,
            resource_class=van.request.resource_class,
            place=van.unit.place,
            handle=van.unit.handle,
            slot=row.slot,
            fault=van.fault,
        )
        for row, van in zip(rows, map(Van.of, rows), strict=True)
    ]
