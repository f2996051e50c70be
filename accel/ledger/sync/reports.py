"""Records agents' reports of their hosts, devices and deployables."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.database import Raced
from accel.db.tables import deployables, devices, hosts
from accel.errors import escape_unprintable
from accel.ledger import deployable_store, fpga_memory
from accel.ledger.allocation import quarantine
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory import attributes
from accel.ledger.sync import (
    deployable_names,
    drive_erasure,
    forgotten_devices,
    host_clones,
    van_transitions,
)
from accel.ledger.transaction import Transaction
from accel.model import device_validation
from accel.model.clone_detection import MessageOrigin
from accel.model.hardware import Skipped
from accel.model.hostnames import same_host
from accel.model.messages import (
    DeployableReport,
    DeviceReport,
    Report,
    Resync,
    ToAgent,
    host_digest,
)
from accel.model.sharing import card_share

UNREPORTED = "its agent no longer reports it"
MAX_OVERTAKEN = 1_000_000
"""No report is overtaken by so many others from the same run of its agent."""

BY_NAME = hosts.c.name == sa.bindparam("host")
LOCK_HOST = (
    sa.select(*host_clones.HOST_COLUMNS, *hosts.c["node", "skipped"])
    .where(BY_NAME)
    .with_for_update()
)
UPDATE_HOST = hosts.update().where(BY_NAME)
DEVICES_OF_HOST = sa.select(devices).where(devices.c.host_id == sa.bindparam("host"))
UPDATE_DEVICE = devices.update().where(devices.c.id == sa.bindparam("device"))
DEPLOYABLES_OF_DEVICES = deployable_store.BRIEF_ROWS.where(
    devices.c.id.in_(sa.bindparam("ids"))
).order_by(deployables.c.id)


@dataclass(frozen=True)
class ReportResult:
    has_nova_events: bool
    answers: list[ToAgent]
    """What to send to the agent."""


def record_report(tx: Transaction, report: Report) -> ReportResult:
    """Store an agent's report of its host and devices, and move the VANs on to match.

    A report may be late, repeated, or from a clone. Whatever in it is not newer is ignored.
    """
    host = _lock_or_add_host(tx, report)
    origin = MessageOrigin(
        boot_id=report.boot_id,
        legacy=not report.checks_boot_id,
        previous_boot_id=report.previous_boot_id,
    )
    sender = host_clones.identify_sender(tx, host, origin)
    if not sender.is_host:
        return ReportResult(has_nova_events=False, answers=list(sender.answers))

    stored = {row.address: row for row in tx.execute(DEVICES_OF_HOST, {"host": host.id})}
    digests = {address: row.digest for address, row in stored.items()}
    saved = _save_newer_devices(tx, report, host, stored)
    digests |= saved
    # A late report may still be the newest of its devices, but not of the host as a whole.
    if report.serial > host.serial:
        host_values = _host_columns(report)
        for address in stored.keys() - set(report.addresses):
            if digests.pop(address):
                _mark_unreported(tx, report, stored[address])
    else:
        host_values = {name: getattr(host, name) for name in ("node", "serial", "skipped")}
        host_values["boot_id"] = report.boot_id
    for address in stored.keys() - {each.device.address for each in report.devices}:
        # This report may have freed the name. A digest that differs gets all devices reported.
        if stored[address].name_clash:
            digests[address] = ""
    skipped = codec.load(list[Skipped], host_values["skipped"])
    digest = host_digest(
        host_values["node"], host_values["boot_id"], skipped, filter(None, digests.values())
    )
    tx.execute(UPDATE_HOST, {"host": host.name, **host_values, "digest": digest, "seen_at": tx.now})

    answers: list[ToAgent] = []
    for each in report.devices:
        is_recorded = each.device.address in stored or each.device.address in saved
        if each.missing and not is_recorded:
            answers += forgotten_devices.answer_missing_device(tx, each, report.boot_id, host.boots)
    if report.serial < host.serial - MAX_OVERTAKEN:
        # Its serials start from a clock, which has been set back. Or it is from an earlier run.
        answers.append(Resync(host.serial))
    return ReportResult(tx.nova_event_due, answers)


def _save_newer_devices(
    tx: Transaction, report: Report, host: sa.Row[Any], stored: Mapping[str, sa.Row[Any]]
) -> dict[str, str]:
    """Save the devices of which this report is the newest, and return their digests by address."""
    saved: dict[int, DeviceReport] = {}
    for each in map(device_validation.sanitize_report, report.devices):
        row = stored.get(each.device.address)
        if row is not None:
            is_newer = report.serial > row.serial
        else:
            # Neither a late report nor an agent's old journal brings back a forgotten device.
            is_newer = report.serial >= host.serial and (
                not each.missing or forgotten_devices.has_unreleased_units(tx, each)
            )
        if is_newer:
            saved[_save_device(tx, report, host.id, row, each)] = each
    if saved:
        _save_deployables(tx, saved)
        drive_erasure.record_drives(tx, report.host, stored, saved)
    return {each.device.address: each.digest for each in saved.values()}


def _mark_unreported(tx: Transaction, report: Report, device: sa.Row[Any]) -> None:
    """Mark a device that its agent no longer knows as missing, and its bound VANs as lost."""
    values = {"missing": True, "fault": UNREPORTED, "name_clash": False, "digest": ""}
    _update_device(tx, report.host, device, {**values, "serial": report.serial})
    for deployable in deployable_store.load(tx, devices.c.id == device.id):
        van_transitions.mark_all_lost(tx, deployable, UNREPORTED)


def _host_columns(report: Report) -> dict[str, Any]:
    return {
        "node": report.node,
        "boot_id": report.boot_id,
        "serial": report.serial,
        "skipped": [codec.dump(each) for each in report.skipped],
    }


def add_host(tx: Transaction, report: Report, seen_at: datetime) -> int:
    """Add the host that a report names, and return its id. It is silent unless seen just now."""
    new = {"uuid": str(uuid.uuid4()), "name": report.host, "created_at": tx.now, "digest": ""}
    liveness = {"seen_at": seen_at, "silent": seen_at != tx.now}
    tx.record_event("host.found", hostname=report.host)
    return _inserted_id(tx.execute(hosts.insert(), {**new, **liveness, **_host_columns(report)}))


def _lock_or_add_host(tx: Transaction, report: Report) -> sa.Row[Any]:
    """Lock the row of the report's host. A first report makes one, or takes an imported one."""
    if row := tx.execute(LOCK_HOST, {"host": report.host}).first():
        return row
    # A host that was imported has the hypervisor's name, until its agent says its own.
    imported = tx.execute(sa.select(hosts.c.id, hosts.c.name).where(hosts.c.serial == 0)).all()
    matches = [row.id for row in imported if row.name == report.node]
    if not matches:
        matches = [row.id for row in imported if same_host(row.name, report.node)]
    if len(matches) == 1:
        tx.execute(hosts.update().where(hosts.c.id == matches[0]).values(name=report.host))
    else:
        add_host(tx, report, tx.now)
    if row := tx.execute(LOCK_HOST, {"host": report.host}).first():
        return row
    raise Raced  # The imported one has just been forgotten.


def _inserted_id(result: sa.CursorResult[Any]) -> int:
    assert result.inserted_primary_key is not None
    return int(result.inserted_primary_key[0])


def _save_device(
    tx: Transaction, report: Report, host_id: int, row: sa.Row[Any] | None, reported: DeviceReport
) -> int:
    """Update the device's `row`, or insert one if that is None. Return the device's id."""
    device = reported.device
    values = {
        "driver": reported.driver,
        "type": device.type,
        "vendor": device.vendor,
        "model": device.model,
        "numa_node": device.numa_node,
        "board_info": dict(device.board_info),
        "vendor_info": device.vendor_info,
        # PostgreSQL cannot store a NUL, and one name must not fail the whole report.
        "product_name": escape_unprintable(device.product_name) or None,
        "memory_mb": device.memory_mb,
        "location": codec.dump(device.location),
        "missing": reported.missing,
        "fault": reported.fault,
        "name_clash": False,
        "serial": report.serial,
        "digest": reported.digest,
        "journal_id": reported.journal_id,
    }
    if row is not None:
        _update_device(tx, report.host, row, values)
        return int(row.id)
    new = {"uuid": str(uuid.uuid4()), "created_at": tx.now, "host_id": host_id, "enabled": True}
    result = tx.execute(devices.insert(), {**new, "address": device.address, **values})
    tx.record_event(
        "device.found", hostname=report.host, subject=device.address, detail=reported.driver
    )
    return _inserted_id(result)


def _update_device(tx: Transaction, host: str, row: sa.Row[Any], values: dict[str, Any]) -> None:
    """Write the values that differ from the device's row, and record a change of its fault."""
    changed = {name: value for name, value in values.items() if value != getattr(row, name)}
    if "fault" in changed:
        if values["missing"]:
            event = "device.missing"
        else:
            event = "device.faulty" if values["fault"] else "device.recovered"
        tx.record_event(event, hostname=host, subject=row.address, detail=values["fault"])
    if changed.keys() - {"serial", "digest"}:
        changed["updated_at"] = tx.now
    tx.execute(UPDATE_DEVICE, {"device": row.id, **changed})
    if changed.keys() & {"fault", "numa_node", "location"}:
        deployable_store.mark_for_publish(tx, devices.c.id == row.id)


def _save_deployables(tx: Transaction, reported: Mapping[int, DeviceReport]) -> None:
    """Add and update the deployables of the reported devices, which are given by id."""
    device_ids = {"ids": list(reported)}
    rows = tx.execute(DEPLOYABLES_OF_DEVICES, device_ids).all()
    added = False
    for device_id, report in reported.items():
        own = [row for row in rows if row.device_id == device_id]
        added |= deployable_names.add_reported(tx, device_id, report, own)
    if added:
        rows = tx.execute(DEPLOYABLES_OF_DEVICES, device_ids).all()
    for deployable in deployable_store.load_from_rows(tx, rows):
        _update_deployable(tx, deployable, reported[deployable.row.device_id])


def _update_deployable(tx: Transaction, deployable: StoredDeployable, device: DeviceReport) -> None:
    """Bring one deployable's description and VANs up to date with its device's report."""
    name, before = deployable.row.name, deployable.spec
    report = next((each for each in device.deployables if each.name == name), None)
    report = report or DeployableReport(name=name)
    # One that the driver no longer finds keeps its VANs, and offers nothing.
    deployable.spec = device.device.deployable(name) or replace(before, offers=(), foreign=())
    deployable.spec = card_share.with_default_shares(device.device, deployable.spec)
    if before.private and not report.generation:
        # The agent has lost its journal, and hears of the bitstream with its next order.
        deployable.spec = deployable.spec.concealed(needs_image=True)
    attributes.mirror_default_offer(tx, deployable, before)
    if before.offers and before.offers != deployable.spec.offers:
        offers = " ".join(offer.name for offer in deployable.spec.offers)
        deployable.record_event("deployable.changed", detail=offers)

    forgotten_devices.release_reappeared_units(tx, deployable, report)
    recovering = [van for van in deployable.vans.values() if van.recovery]
    van_transitions.apply_report(tx, deployable, report)
    fpga_memory.record_last_project(tx, deployable, report)
    quarantine.finish_recoveries(deployable, recovering, report.generation)
