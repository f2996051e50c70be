"""Devices: finding and listing them, and disabling them for maintenance."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.json_columns import parsed
from accel.db.tables import deployables, devices, hosts
from accel.errors import NotFound
from accel.ledger import deployable_store, paging
from accel.ledger.inventory.deployables import filter_conditions
from accel.ledger.transaction import Condition, Transaction
from accel.model.devices.drives import StorageRecord
from accel.model.records import DeviceRecord, Page, Paging
from accel.model.topology import Location

DEVICES = sa.select(
    *devices.c["id", "uuid", "created_at", "updated_at", "address", "driver", "type", "vendor"],
    *devices.c["model", "numa_node", "board_info", "vendor_info", "product_name", "memory_mb"],
    *devices.c["enabled", "disabled_reason", "missing", "fault"],
    parsed(devices.c.location, Location),
    parsed(devices.c.storage, StorageRecord),
    hosts.c.name.label("hostname"),
).select_from(devices.join(hosts))
FILTERS = {
    "hostname": hosts.c.name,
    "board": devices.c.model,
    **{name: devices.c[name] for name in ("uuid", "type", "vendor", "model")},
}


def list_devices(tx: Transaction, wanted: Paging, filters: Mapping[str, str]) -> Page[DeviceRecord]:
    """Return a page of the devices that match. Other filters apply to their deployables."""
    conditions = [FILTERS[name] == value for name, value in filters.items() if name in FILTERS]
    others = {name: value for name, value in filters.items() if name not in FILTERS}
    if others:
        of_device = deployables.c.device_id == devices.c.id
        conditions.append(sa.exists().where(of_device, *filter_conditions(others)))
    return paging.read_page(tx, DEVICES.where(*conditions), devices, wanted, _to_records)


def find_devices(tx: Transaction, where: Condition) -> list[DeviceRecord]:
    """Return the devices that meet an SQL condition, in the order of their addresses."""
    return _to_records(tx.execute(DEVICES.where(where).order_by(devices.c.address)).all())


def get_device(tx: Transaction, uuid: str) -> DeviceRecord:
    for record in find_devices(tx, devices.c.uuid == uuid.lower()):
        return record
    raise NotFound(f"Device not found with uuid={uuid!r}.")


def lock_device(tx: Transaction, uuid: str) -> DeviceRecord:
    """Lock a device's host, and return the device as it is under the lock."""
    host_id = sa.select(devices.c.host_id).where(devices.c.uuid == uuid.lower())
    tx.lock_hosts(tx.execute(host_id).scalars())
    return get_device(tx, uuid)


def set_enabled(tx: Transaction, uuid: str, enabled: bool, reason: str | None = None) -> None:
    """Enable or disable a device. A disabled device keeps its units, and takes no new binds.

    If it is disabled again without a reason, an earlier reason is kept.
    """
    device = lock_device(tx, uuid)
    if reason is None and not enabled:
        reason = device.disabled_reason
    reason = reason or None
    this = devices.c.id == device.id
    if (device.enabled, device.disabled_reason) != (enabled, reason):
        values = {"enabled": enabled, "disabled_reason": reason, "updated_at": tx.now}
        tx.execute(devices.update().where(this), values)
        event = "device.enabled" if enabled else "device.disabled"
        tx.record_event(event, hostname=device.hostname, subject=device.address, detail=reason)
        deployable_store.mark_for_publish(tx, this)


def _to_records(rows: Sequence[sa.Row[Any]]) -> list[DeviceRecord]:
    return [DeviceRecord(**row._asdict()) for row in rows]
