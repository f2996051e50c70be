"""Unfinished work: what to tell agents, when to tell them again, and when to give up."""

from collections.abc import Collection
from dataclasses import replace
from datetime import timedelta
from itertools import groupby

import sqlalchemy as sa

from accel import codec
from accel.db.json_columns import parsed
from accel.db.tables import deployables, devices, hosts, vans
from accel.ledger import clock_jumps, delays, deployable_store
from accel.ledger.allocation import releases
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, Recovery
from accel.ledger.sync import backup_recovery, drive_erasure, host_clones
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.devices import fpga_wiping
from accel.model.devices.drives import StorageRecord
from accel.model.hardware import Unit
from accel.model.messages import Apply
from accel.model.reporting.counters import FailureReason
from accel.model.states import IN_PROGRESS, LEAVING, LIVE, WANTED, VanState

BATCH = 500
OUTAGE = timedelta(minutes=1)
"""A bind that is this long overdue is from before an outage, and so perhaps from a backup."""
# What an imported device's deployables are called is not known until it has been reported.
REACHABLE = ALIVE & (devices.c.serial > 0)
# One statement, so that a generation is never sent with another generation's VANs.
PENDING = (
    sa.select(hosts.c.name, devices.c.address, deployables.c.name, deployables.c.generation)
    .add_columns(deployables.c.shape["private"].as_boolean(), deployables.c.last_project)
    .add_columns(deployables.c.device_id, parsed(devices.c.storage, StorageRecord))
    .add_columns(*vans.c["state", "unit", "request_id", "recovery", "project_id", "instance_uuid"])
    .add_columns(vans.c.request["resource_class"].as_string().label("resource_class"))
    .add_columns(hosts.c.boot_id, hosts.c.boots, devices.c.journal_id)
    .select_from(
        WITH_DEVICE_AND_HOST.outerjoin(
            vans, (vans.c.deployable_id == deployables.c.id) & vans.c.state.in_(LIVE)
        )
    )
    .where(deployables.c.id.in_(sa.bindparam("ids")), deployables.c.due_at.is_not(None), REACHABLE)
    .order_by(deployables.c.id, vans.c.id)
)
DUE = (
    sa.select(deployables.c.id, deployables.c.attempts)
    .select_from(WITH_DEVICE_AND_HOST)
    .where(deployables.c.due_at <= sa.bindparam("now"), REACHABLE)
    .order_by(deployables.c.due_at)
    .limit(BATCH)
)
OVERDUE = (
    sa.select(vans.c.deployable_id, vans.c.uuid)
    .where(vans.c.state == VanState.PREPARING, vans.c.created_at <= sa.bindparam("before"))
    .limit(BATCH)
)


def build_orders(tx: Transaction, ids: Collection[int]) -> list[tuple[str, Apply]]:
    """Each deployable's order, with its host."""
    orders = []
    for head, rows in groupby(tx.execute(PENDING, {"ids": list(ids)}), lambda row: row[:8]):
        host, address, name, generation, private, last_project, device_id, storage = head
        first, *rest = rows
        held = [row for row in (first, *rest) if row.unit]
        # A deployable may have been renamed since its units were written.
        units = [(r.state, replace(codec.load(Unit, r.unit), deployable=name)) for r in held]
        asked = {r.unit["uuid"]: codec.load(Recovery, r.recovery) for r in held if r.recovery}
        order = Apply(
            address=address,
            deployable=name,
            generation=generation,
            journal_id=first.journal_id,
            wanted=tuple(unit for state, unit in units if state in WANTED),
            released=tuple(unit for state, unit in units if state in LEAVING),
            unconfirmed=tuple(
                u.uuid for state, u in units if u.programmings and state != VanState.READY
            ),
            private=bool(private),
            storage=drive_erasure.storage_order(tx, device_id, storage),
            projects={
                r.unit["uuid"]: r.project_id or ""
                for r in held
                if r.resource_class in fpga_wiping.CLASSES and r.instance_uuid
            },
            last_project=last_project,
            requests={
                r.unit["uuid"]: r.request_id
                for r in held
                if r.request_id and (r.state in IN_PROGRESS or r.recovery)
            },
            marked_clean={
                uuid: each.generation for uuid, each in asked.items() if each.marked_clean
            },
        )
        orders += [
            (host, each) for each in host_clones.address_order(order, first.boot_id, first.boots)
        ]
    return orders


def due_for_resend(tx: Transaction) -> dict[int, int]:
    """The deployables whose agents should be told again, with how often they have been."""
    return {row.id: row.attempts for row in tx.execute(DUE, {"now": tx.now})}


def schedule_resend(tx: Transaction, attempts: dict[int, int]) -> None:
    # The condition keeps work that was finished meanwhile from becoming due again.
    still_due = (deployables.c.id == sa.bindparam("which")) & (deployables.c.due_at <= tx.now)
    changes = [
        {
            "which": which,
            "attempts": count + 1,
            "due_at": tx.now + delays.ORDER_RESEND.delay(count),
        }
        for which, count in sorted(attempts.items())
    ]
    tx.execute(deployables.update().where(still_due), changes)


def overdue_binds(tx: Transaction, timeout: timedelta) -> list[tuple[int, str]]:
    """The deployable's id and the VAN's UUID of each bind that has taken too long."""
    rows = tx.execute(OVERDUE, {"before": clock_jumps.cutoff(tx, timeout)})
    return [(row.deployable_id, row.uuid) for row in rows]


def fail_overdue_bind(
    tx: Transaction, deployable_id: int, van_uuid: str, timeout: timedelta
) -> None:
    for account in deployable_store.lock(tx, deployables.c.id == deployable_id):
        van, row = account.vans.get(van_uuid), account.row
        if van and van.state is VanState.PREPARING:
            why = account.why_unusable(row.alive) or f"see the log of the agent on {row.hostname}"
            fault = f"{row.name}: not ready within {timeout.total_seconds():.0f} s; {why}"
            if van.claimed_at and tx.now - van.claimed_at > timeout + OUTAGE:
                backup_recovery.abandon_bind(tx, account, van, fault)
            else:
                releases.fail_bind(tx, account, van, FailureReason.TIMEOUT, fault)
