"""Tracks which drives are clean, by serial across the fleet, and an admin's order to erase one.

An agent knows when it erased a drive. The ledger adds where the drive has been since: an erase
lapses, and no longer counts, once the drive has been seen on another device.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.json_columns import parsed
from accel.db.tables import devices, drives, hosts, vans
from accel.errors import Conflict, Invalid, escape_unprintable
from accel.ledger import deployable_store
from accel.ledger.allocation import quarantine
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, Recovery, StoredDeployable
from accel.ledger.inventory.devices import lock_device
from accel.ledger.transaction import Transaction
from accel.model.devices.drives import (
    ERASING_DRIVERS,
    Drive,
    PendingErase,
    StorageOrder,
    StorageRecord,
    clean_command,
)
from accel.model.messages import DeviceReport
from accel.model.states import LIVE, WANTED, VanState

BY_SERIAL = sa.select(drives).where(drives.c.serial == sa.bindparam("serial"))
BEING_ERASED = "its drive is being erased"
UNANSWERED = "its agent restarted, or the drive changed, before the order was answered"


def request_erase(tx: Transaction, uuid: str) -> None:
    """Order a device's agent to erase its idle drives that are not known to be clean.

    Raise Invalid or Conflict if the device cannot be erased, is in use, or is clean already.
    """
    device = lock_device(tx, uuid)
    title, storage = f"Device {device.address} of {device.hostname}", device.storage
    if device.driver not in ERASING_DRIVERS:
        raise Invalid(f"{title} belongs to {device.driver}, which erases no drives.")
    if device.fault:
        raise Conflict(f"{title} cannot be erased: {device.fault}.")
    if storage is None:
        raise Invalid(f"The agent of {device.hostname} is too old to erase a drive; upgrade it.")
    deployables = deployable_store.load(tx, devices.c.id == device.id)
    if storage.cleaning:
        raise Conflict(f"{title} is being erased already.")
    _end_former_quarantines(tx, storage, device.hostname)
    if why := _why_in_use(deployables) or _why_owned_elsewhere(tx, storage, device.hostname):
        raise Conflict(f"{title} cannot be erased: {why}.")
    if not storage.withheld():
        raise Conflict(f"{title} is clean already.")

    storage = replace(storage, cleaning=True, fault=None)
    _save_storage(tx, device.id, storage)
    for deployable in deployables:
        deployable.spec = replace(deployable.spec, closed=BEING_ERASED)
        deployable.increment_generation()
    where = {"hostname": device.hostname, "subject": device.address}
    tx.record_event("device.clean_requested", detail=_list_serials(storage), **where)


def storage_order(
    tx: Transaction, device_id: int, storage: StorageRecord | None
) -> StorageOrder | None:
    """Return the part of an order that concerns a device's drives, or None if it has none.

    It looks up each drive afresh, as another host may have reported the drive since.
    """
    if storage is None:
        return None
    lapsed = []
    for drive in storage.report.drives:
        if drive.serial is not None:
            row = tx.execute(BY_SERIAL, {"serial": _storable_serial(drive.serial)}).first()
            if drive.address in storage.lapsed or (row and row.device_id != device_id):
                lapsed.append(drive.serial)
    ticket = storage.report.ticket if storage.cleaning else None
    owners = {each.id: _new_owner(tx, each) for each in storage.report.pending}
    return StorageOrder(lapsed=tuple(lapsed), ticket=ticket, owners=owners)


def record_drives(
    tx: Transaction,
    host: str,
    rows: Mapping[str, sa.Row[Any]],
    reported: Mapping[int, DeviceReport],
) -> None:
    """Store what the reported devices, given by id, say of their drives.

    Call it after their deployables are recorded. `rows` are the devices' earlier rows, by address.
    """
    for device_id, device in reported.items():
        row = rows.get(device.device.address)
        before = codec.load(StorageRecord, row.storage) if row and row.storage else None
        if device.storage:
            _record_storage(tx, host, device_id, device, before)
            continue
        if before:
            _save_storage(tx, device_id, None)
        # An agent that keeps no record of drives still shows where they are.
        serial = device.device.board_info.get("serial")
        if serial and device.driver in ERASING_DRIVERS and not device.missing:
            _record_location(tx, device_id, Drive(device.device.address, serial), watched=False)


def _record_storage(
    tx: Transaction, host: str, device_id: int, device: DeviceReport, before: StorageRecord | None
) -> None:
    """Store one device's drives, and close its deployables while a drive is not clean."""
    report, address = device.storage, device.device.address
    assert report is not None
    lapsed = [
        drive.address
        for drive in report.drives
        if not _record_location(tx, device_id, drive, watched=drive.address in report.watched)
    ]
    storage = StorageRecord(report, tuple(lapsed), fault=before.fault if before else None)
    if before and before.cleaning:
        storage = _apply_erase_result(tx, host, before, storage)
        if not storage.cleaning:
            event = "device.clean_failed" if storage.fault else "device.cleaned"
            detail = storage.fault or _list_serials(storage)
            tx.record_event(event, hostname=host, subject=address, detail=detail)
    elif not storage.withheld() and report.drives:
        storage = replace(storage, fault=None)
    if storage != before:
        _save_storage(tx, device_id, storage)

    for deployable in deployable_store.cached(tx).values():
        if deployable.row.device_id != device_id:
            continue
        if not (deployable.spec.closed or device.fault):
            deployable.spec = replace(deployable.spec, closed=_why_closed(storage, host, address))
        if set(lapsed) - set(before.lapsed if before else ()):
            deployable.increment_generation()  # Its agent learns of a lapse only from an order.
        if storage.cleaning and not deployable.order_due:
            deployable.request_order()
        if set(report.pending) - set(before.report.pending if before else ()):
            deployable.request_order()
        elif report.pending:
            # The answer may have been lost, so it is sent again in a while.
            deployable.order_due = True


def _record_location(tx: Transaction, device_id: int, drive: Drive, *, watched: bool) -> bool:
    """Record which device has a drive. Return False if it may have been used since its erase.

    `watched` means that the running agent erased the drive, and has seen it ever since.
    """
    if drive.serial is None:
        return True
    key = {"serial": _storable_serial(drive.serial)}
    row = tx.execute(BY_SERIAL.with_for_update(), key).first()
    if row and row.device_id == device_id:
        return drive.erasure is None or drive.erasure != row.lapsed_erasure
    # It has just arrived, so a journal that has it as clean knows only of an earlier stay.
    values = {"device_id": device_id, "lapsed_erasure": None if watched else drive.erasure}
    if row:
        tx.execute(drives.update().where(drives.c.id == row.id), values)
    else:
        tx.execute(drives.insert(), {**key, **values})
    return values["lapsed_erasure"] is None


def _apply_erase_result(
    tx: Transaction, host: str, before: StorageRecord, storage: StorageRecord
) -> StorageRecord:
    """Return the record as it stands with an admin's erase: in progress, done or failed."""
    ticket, report = before.report.ticket, storage.report
    if report.ticket == ticket:
        return replace(storage, cleaning=True)
    if report.drives and all(map(storage.is_clean, report.drives)):
        return storage
    fault = report.fault if report.answered == ticket else UNANSWERED
    if not fault and any(each.serial is None for each in before.report.drives):
        # The agent has only read the serials, which are checked before anything is erased.
        fault = _why_owned_elsewhere(tx, storage, host)
        return replace(storage, cleaning=fault is None, fault=fault)
    return replace(
        storage, fault=escape_unprintable(fault or "it changed just after it was erased")
    )


def _why_closed(storage: StorageRecord, host: str, address: str) -> str | None:
    """Return why the device's drives keep it from taking binds, or None if they are clean."""
    if storage.cleaning:
        return BEING_ERASED
    if not storage.withheld():
        return None
    failed = f", and the last erase failed ({storage.fault})" if storage.fault else ""
    return f"its drive is not known to be clean{failed}; {clean_command(host, address)} erases it"


def _why_in_use(deployables: Sequence[StoredDeployable]) -> str | None:
    """Return what on the device's deployables keeps it from being erased now, or None."""
    for deployable in deployables:
        if not deployable.row.alive:
            return "its host is silent; start the agent"
        for uuid, van in deployable.vans.items():
            if van.state in WANTED:
                return f"it is bound as VAN {uuid}, and is erased when that is released"
            return f"its VAN {uuid} is {van.state}; `accel van clean {uuid}` erases it"
        if deployable.spec.foreign:
            return "other software holds it; stop that first"
    return None


def _why_owned_elsewhere(tx: Transaction, storage: StorageRecord, host: str) -> str | None:
    """Return which VAN still has a claim on one of these drives, as a message, or None."""
    for row in _find_vans_with_drives(tx, storage.report.drives):
        whose = f"it is the drive of VAN {row.uuid}, at {row.address} of {row.hostname}"
        if row.state in WANTED:
            return f"{whose}; move it back, or release that VAN"
        # Its quarantine has to end first, or that host would still be due to erase the drive.
        if row.hostname != host and not (row.recovery and row.recovery.marked_clean):
            return (
                f"{whose}, which is yet to be cleaned; run `accel van mark-clean {row.uuid}` "
                "once it is Quarantined, or forget that host if it is gone"
            )
    return None


def _end_former_quarantines(tx: Transaction, storage: StorageRecord, host: str) -> None:
    """Mark clean the quarantined VANs on other hosts whose drives have moved to this host.

    Their places hold no data once the drive has left.
    """
    for row in _find_vans_with_drives(tx, storage.report.drives):
        if row.state == VanState.QUARANTINED and row.missing and row.hostname != host:
            with suppress(Conflict):  # Its host is silent, for example.
                quarantine.mark_clean(tx, row.uuid, f"its drive has moved to {host}")
    tx.flush()


def _new_owner(tx: Transaction, erase: PendingErase) -> str | None:
    """Return the UUID of another bound VAN that has the drive of a pending erase, or None."""
    bound = (row.uuid for row in _find_vans_with_drives(tx, [erase]) if row.state in WANTED)
    return next((uuid for uuid in bound if uuid != erase.van), None)


def _find_vans_with_drives(
    tx: Transaction, found: Iterable[Drive | PendingErase]
) -> Sequence[sa.Row[Any]]:
    """Return the live VANs, on any host, that were handed one of these drives."""
    serials = [each.serial for each in found if each.serial]
    query = (
        sa.select(vans.c.uuid, vans.c.state, devices.c.address, devices.c.missing)
        .add_columns(hosts.c.name.label("hostname"), parsed(vans.c.recovery, Recovery))
        .select_from(WITH_DEVICE_AND_HOST.join(vans))
        .where(devices.c.driver.in_(ERASING_DRIVERS), vans.c.state.in_(LIVE))
        .where(vans.c.unit["handle", "details", "serial"].as_string().in_(serials))
    )
    return tx.execute(query).all()


def _save_storage(tx: Transaction, device_id: int, storage: StorageRecord | None) -> None:
    values = {"storage": storage and codec.dump(storage)}
    tx.execute(devices.update().where(devices.c.id == device_id), values)


def _list_serials(storage: StorageRecord) -> str | None:
    """Return the known serials of the device's drives as one line for the history, or None."""
    serials = [each.serial for each in storage.report.drives if each.serial]
    return escape_unprintable(" ".join(serials)) or None


def _storable_serial(serial: str) -> str:
    """Return a serial as it is stored. A drive may give any bytes; PostgreSQL takes no NUL."""
    return escape_unprintable(serial)[:255]
