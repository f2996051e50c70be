"""Records what agents say of their hosts and devices."""

import uuid
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.database import Raced
from accel.db.tables import deployables, devices, hosts
from accel.errors import escape_unprintable
from accel.ledger import deployable_store, fpga_memory
from accel.ledger.admin import removal
from accel.ledger.allocation import quarantine
from accel.ledger.inventory import attributes
from accel.ledger.sync import deployable_names, drive_erasure, host_clones, van_transitions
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

UNREPORTED = "its agent no longer reports it"
MAX_OVERTAKEN = 1_000_000
"""No report is overtaken by so many others from the same run of its agent."""

NAMED = hosts.c.name == sa.bindparam("host")
LOCK_HOST = (
    sa.select(*host_clones.HOST_COLUMNS, *hosts.c["node", "skipped"]).where(NAMED).with_for_update()
)
CHANGE_HOST = hosts.update().where(NAMED)
HOSTS_DEVICES = sa.select(devices).where(devices.c.host_id == sa.bindparam("host"))
CHANGE_DEVICE = devices.update().where(devices.c.id == sa.bindparam("device"))
PARTS = deployable_store.BRIEF_ROWS.where(devices.c.id.in_(sa.bindparam("ids"))).order_by(
    deployables.c.id
)


@dataclass(frozen=True)
class ReportResult:
    has_nova_events: bool
    answers: list[ToAgent]


def record_report(tx: Transaction, report: Report) -> ReportResult:
    host = _lock_host(tx, report)
    sender = MessageOrigin(
        boot_id=report.boot_id,
        legacy=not report.checks_boot_id,
        previous_boot_id=report.previous_boot_id,
    )
    if not (verdict := host_clones.identify_sender(tx, host, sender)).is_host:
        return ReportResult(has_nova_events=False, answers=list(verdict.answers))
    rows = {row.address: row for row in tx.execute(HOSTS_DEVICES, {"host": host.id})}
    digests = {address: row.digest for address, row in rows.items()}

    fresh: dict[int, DeviceReport] = {}
    for each in map(device_validation.sanitize_report, report.devices):
        row = rows.get(each.device.address)
        # Neither a late report nor an agent's old journal brings back what was forgotten.
        is_new = row is None and not each.missing and report.serial >= host.serial
        if is_new or (row and report.serial > row.serial):
            fresh[_save_device(tx, report, host.id, row, each)] = each
            digests[each.device.address] = each.digest
    if fresh:
        _save_deployables(tx, fresh)
        drive_erasure.record_drives(tx, report.host, rows, fresh)

    # A late report may still have news of its devices, but not of the host as a whole.
    latest = {name: getattr(host, name) for name in ("node", "serial", "skipped")}
    latest["boot_id"] = report.boot_id
    if report.serial > host.serial:
        latest = _host_columns(report)
        for address in rows.keys() - set(report.addresses):
            if digests.pop(address):
                gone = {"missing": True, "fault": UNREPORTED, "digest": "", "serial": report.serial}
                _update_device(tx, report.host, rows[address], gone)
                for account in deployable_store.load(tx, devices.c.id == rows[address].id):
                    van_transitions.mark_all_lost(tx, account, UNREPORTED)
    for address in rows.keys() - {each.device.address for each in report.devices}:
        # This report may have freed the name. A digest that differs gets all devices reported.
        if (rows[address].fault or "").startswith(deployable_names.CLASH):
            digests[address] = ""
    skipped = codec.load(list[Skipped], latest["skipped"])
    digest = host_digest(latest["node"], latest["boot_id"], skipped, filter(None, digests.values()))
    tx.execute(CHANGE_HOST, {"host": host.name, **latest, "digest": digest, "seen_at": tx.now})
    unknown = (each for each in report.devices if each.missing and each.device.address not in rows)
    answers: list[ToAgent] = []
    for each in unknown:
        answers += removal.answer_forgotten_device(tx, each, report.boot_id, host.boots)
    if report.serial < host.serial - MAX_OVERTAKEN:
        # Its serials start from a clock, which has been set back. Or it is from an earlier run.
        answers.append(Resync(host.serial))
    return ReportResult(tx.nova_event_due, answers)


def _host_columns(report: Report) -> dict[str, Any]:
    return {
        "node": report.node,
        "boot_id": report.boot_id,
        "serial": report.serial,
        "skipped": [codec.dump(each) for each in report.skipped],
    }


def add_host(tx: Transaction, report: Report, seen_at: datetime) -> int:
    new = {"uuid": str(uuid.uuid4()), "name": report.host, "created_at": tx.now, "digest": ""}
    liveness = {"seen_at": seen_at, "silent": seen_at != tx.now}
    tx.record_event("host.found", hostname=report.host)
    return _new_id(tx.execute(hosts.insert(), {**new, **liveness, **_host_columns(report)}))


def _lock_host(tx: Transaction, report: Report) -> sa.Row[Any]:
    if row := tx.execute(LOCK_HOST, {"host": report.host}).first():
        return row
    # A host that was imported has the hypervisor's name, until its agent says its own.
    unheard = tx.execute(sa.select(hosts.c.id, hosts.c.name).where(hosts.c.serial == 0)).all()
    alike = [row.id for row in unheard if row.name == report.node] or [
        row.id for row in unheard if same_host(row.name, report.node)
    ]
    if len(alike) == 1:
        tx.execute(hosts.update().where(hosts.c.id == alike[0]).values(name=report.host))
    else:
        add_host(tx, report, tx.now)
    if row := tx.execute(LOCK_HOST, {"host": report.host}).first():
        return row
    raise Raced  # The imported one has just been forgotten.


def _new_id(result: sa.CursorResult[Any]) -> int:
    assert result.inserted_primary_key is not None
    return int(result.inserted_primary_key[0])


def _save_device(
    tx: Transaction, report: Report, host_id: int, row: sa.Row[Any] | None, news: DeviceReport
) -> int:
    device = news.device
    values = {
        "driver": news.driver,
        "type": device.type,
        "vendor": device.vendor,
        "model": device.model,
        "numa_node": device.numa_node,
        "board_info": dict(device.board_info),
        "vendor_info": device.vendor_info,
        # PostgreSQL cannot store a NUL, and one name must not fail the whole report.
        "product_name": escape_unprintable(device.product_name) or None,
        "memory_mb": device.memory_mb,
        "pci_path": list(device.pci_path) or None,
        "missing": news.missing,
        "fault": news.fault,
        "serial": report.serial,
        "digest": news.digest,
        "journal_id": news.journal_id,
    }
    if row is not None:
        _update_device(tx, report.host, row, values)
        return int(row.id)
    new = {"uuid": str(uuid.uuid4()), "created_at": tx.now, "host_id": host_id, "enabled": True}
    result = tx.execute(devices.insert(), {**new, "address": device.address, **values})
    tx.record_event(
        "device.found", hostname=report.host, subject=device.address, detail=news.driver
    )
    return _new_id(result)


def _update_device(tx: Transaction, host: str, row: sa.Row[Any], values: dict[str, Any]) -> None:
    changed = {name: value for name, value in values.items() if value != getattr(row, name)}
    if "fault" in changed:
        event = "missing" if values["missing"] else "faulty" if values["fault"] else "recovered"
        tx.record_event(
            f"device.{event}", hostname=host, subject=row.address, detail=values["fault"]
        )
    if changed.keys() - {"serial", "digest"}:
        changed["updated_at"] = tx.now
    tx.execute(CHANGE_DEVICE, {"device": row.id, **changed})
    if changed.keys() & {"fault", "numa_node"}:
        deployable_store.mark_for_publish(tx, devices.c.id == row.id)


def _save_deployables(tx: Transaction, reported: dict[int, DeviceReport]) -> None:
    theirs = {"ids": list(reported)}
    rows = tx.execute(PARTS, theirs).all()
    grown = False
    for device_id, news in reported.items():
        own = [row for row in rows if row.device_id == device_id]
        grown |= deployable_names.add_reported(tx, device_id, news, own)
    found = deployable_store.load_from_rows(tx, tx.execute(PARTS, theirs).all() if grown else rows)

    for account in found:
        name, news, before = account.row.name, reported[account.row.device_id], account.spec
        # One that the driver no longer finds keeps its VANs, and offers nothing.
        account.spec = news.device.deployable(name) or replace(before, offers=(), foreign=())
        state = next((each for each in news.deployables if each.name == name), None)
        if before.private and not (state and state.generation):
            # The agent has lost its journal, and hears of the bitstream with its next order.
            account.spec = account.spec.concealed(needs_image=True)
        attributes.mirror_default_offer(tx, account, before)
        if before.offers and before.offers != account.spec.offers:
            account.record_event(
                "deployable.changed", detail=" ".join(o.name for o in account.spec.offers)
            )
        state = state or DeployableReport(name=name)
        removal.release_reappeared_units(tx, account, state)
        asked = [van for van in account.vans.values() if van.recovery]
        van_transitions.apply_report(tx, account, state)
        fpga_memory.record_last_project(tx, account, state)
        quarantine.finish_recoveries(account, asked, state.generation)
