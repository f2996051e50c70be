"""Hosts, devices and deployables, as operators see them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.database import Raced
from accel.db.tables import attributes, deployables, devices, hosts, vans
from accel.errors import NotFound
from accel.ledger import deployable_store, paging
from accel.ledger.inventory.attributes import to_records
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.clone_detection import BootTracker
from accel.model.devices.drives import StorageRecord
from accel.model.hardware import Skipped
from accel.model.hostnames import same_host
from accel.model.records import (
    AttributeRecord,
    DeployableRecord,
    DeviceRecord,
    HostRecord,
    Page,
    Paging,
)
from accel.model.states import WANTED

DEVICES = sa.select(devices, hosts.c.name.label("hostname")).select_from(devices.join(hosts))
DEVICE_FILTERS = {
    "hostname": hosts.c.name,
    **{name: devices.c[name] for name in ("uuid", "type", "vendor", "model")},
    "board": devices.c.model,
}
DEPLOYABLE_FILTERS = {
    "hostname": hosts.c.name,
    "board": devices.c.model,
    **{name: deployables.c[name] for name in ("uuid", "name", "rp_uuid")},
}


def list_hosts(tx: Transaction, wanted: Paging, alive: bool | None) -> Page[HostRecord]:
    query = sa.select(hosts, ALIVE.label("alive"))
    if alive is not None:
        query = query.where(ALIVE if alive else ~ALIVE)
    return paging.read_page(tx, query, hosts, wanted, _hosts)


def get_host(tx: Transaction, name: str) -> HostRecord:
    """By its agent's name for it, or else by the hypervisor's, with or without a domain."""
    query = sa.select(hosts, ALIVE.label("alive"))
    rows = tx.execute(query.where(hosts.c.name == name)).all()
    if not rows:
        label = name.lower().partition(".")[0]
        near = (
            sa.func.lower(c).startswith(label, autoescape=True)
            for c in (hosts.c.name, hosts.c.node)
        )
        rows = tx.execute(query.where(sa.or_(*near))).all()
        rows = [row for row in rows if row.node == name] or [
            row for row in rows if same_host(row.name, name) or same_host(row.node, name)
        ]
    if len(rows) == 1:
        return _hosts(rows)[0]
    if rows:
        raise NotFound(f"Several hosts are called {name!r}; give the whole name.")
    raise NotFound(f"Host not found with name={name!r}; no agent has reported as that.")


def lock_host(tx: Transaction, name: str) -> HostRecord:
    found = get_host(tx, name)
    tx.lock_hosts([found.id])
    host = get_host(tx, found.name)
    if host.id != found.id:
        raise Raced
    return host


def list_devices(tx: Transaction, wanted: Paging, filters: Mapping[str, str]) -> Page[DeviceRecord]:
    terms = [DEVICE_FILTERS[name] == filters[name] for name in filters.keys() & DEVICE_FILTERS]
    if inner := {name: filters[name] for name in filters.keys() - DEVICE_FILTERS.keys()}:
        part = deployables.c.device_id == devices.c.id
        terms.append(sa.exists().where(part, *_deployable_terms(inner)))
    return paging.read_page(tx, DEVICES.where(*terms), devices, wanted, _devices)


def get_device(tx: Transaction, uuid: str) -> DeviceRecord:
    for record in _devices(tx.execute(DEVICES.where(devices.c.uuid == uuid.lower())).all()):
        return record
    raise NotFound(f"Device not found with uuid={uuid!r}.")


def lock_device(tx: Transaction, uuid: str) -> DeviceRecord:
    home = sa.select(devices.c.host_id).where(devices.c.uuid == uuid.lower())
    tx.lock_hosts(tx.execute(home).scalars())
    return get_device(tx, uuid)


def list_deployables(
    tx: Transaction, wanted: Paging, filters: Mapping[str, str]
) -> Page[DeployableRecord]:
    query = deployable_store.ROWS.where(*_deployable_terms(filters))
    return paging.read_page(tx, query, deployables, wanted, lambda rows: _deployables(tx, rows))


def find_deployables(tx: Transaction, where: Condition) -> list[DeployableRecord]:
    query = deployable_store.ROWS.where(where).order_by(deployables.c.id)
    return _deployables(tx, tx.execute(query).all())


def get_deployable(tx: Transaction, uuid: str) -> DeployableRecord:
    for record in find_deployables(tx, deployables.c.uuid == uuid):
        return record
    raise NotFound(f"Deployable not found with uuid={uuid}.")


def _deployable_terms(filters: Mapping[str, str]) -> list[Condition]:
    terms: list[Condition] = []
    for name, value in filters.items():
        if name in DEPLOYABLE_FILTERS:
            terms.append(DEPLOYABLE_FILTERS[name] == value)
        elif name == "instance_uuid":
            held = (vans.c.instance_uuid == value.lower()) & vans.c.state.in_(WANTED)
            terms.append(deployables.c.id.in_(sa.select(vans.c.deployable_id).where(held)))
        else:
            # Cyborg's other filters name fields, such as a parent, that no deployable has.
            terms.append(sa.false())
    return terms


def _hosts(rows: Sequence[sa.Row[Any]]) -> list[HostRecord]:
    return [
        HostRecord(
            **paging.record_fields(row),
            name=row.name,
            node=row.node,
            alive=bool(row.alive),
            drained=row.drained,
            seen_at=row.seen_at,
            boot_id=row.boot_id,
            clones=codec.load(BootTracker, row.boots or {}).clones,
            skipped=codec.load(list[Skipped], row.skipped),
        )
        for row in rows
    ]


def _devices(rows: Sequence[sa.Row[Any]]) -> list[DeviceRecord]:
    internal = ("host_id", "serial", "digest", "storage", "journal_id", "name_clash")
    return [
        DeviceRecord(
            **{name: v for name, v in row._asdict().items() if name not in internal},
            storage=row.storage and codec.load(StorageRecord, row.storage),
        )
        for row in rows
    ]


def _deployables(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[DeployableRecord]:
    owned: dict[int, list[AttributeRecord]] = defaultdict(list)
    query = sa.select(attributes).where(attributes.c.deployable_id.in_([row.id for row in rows]))
    for attribute in to_records(tx.execute(query.order_by(attributes.c.id)).all()):
        owned[attribute.deployable_id].append(attribute)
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
            state=account.state(),
            loaded=account.loaded,
            publication=account.publication,
            attributes=owned[row.id],
        )
        for row, account in zip(rows, deployable_store.load_from_rows(tx, rows), strict=True)
    ]
