"""Keeping new binds off a host or a device."""

from accel.db.tables import devices, hosts
from accel.ledger import deployable_store
from accel.ledger.inventory.queries import lock_device, lock_host
from accel.ledger.transaction import Transaction
from accel.model.records import HostRecord


def drain(tx: Transaction, name: str, reason: str | None) -> None:
    """A drained host keeps its units and takes no more. With no reason, an earlier one stays."""
    host = lock_host(tx, name)
    _set_drained(tx, host, (host.drained or "") if reason is None else reason)


def resume(tx: Transaction, name: str) -> None:
    _set_drained(tx, lock_host(tx, name), None)


def set_enabled(tx: Transaction, uuid: str, enabled: bool) -> None:
    """A disabled device keeps its units and takes no more."""
    device = lock_device(tx, uuid)
    this = devices.c.id == device.id
    if device.enabled != enabled:
        tx.execute(devices.update().where(this), {"enabled": enabled, "updated_at": tx.now})
        event = "device.enabled" if enabled else "device.disabled"
        tx.record_event(event, hostname=device.hostname, subject=device.address)
        deployable_store.mark_for_publish(tx, this)


def _set_drained(tx: Transaction, host: HostRecord, drained: str | None) -> None:
    if drained != host.drained:
        tx.execute(hosts.update().where(hosts.c.id == host.id), {"drained": drained})
        event = "host.resumed" if drained is None else "host.drained"
        tx.record_event(event, hostname=host.name, detail=drained or None)
        deployable_store.mark_for_publish(tx, devices.c.host_id == host.id)
