"""Builds the orders for agents, and schedules their resending."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.json_columns import parsed
from accel.db.tables import deployables, devices, hosts, vans
from accel.ledger import delays
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, Recovery
from accel.ledger.inventory.hosts import BOOTS
from accel.ledger.sync import drive_erasure, host_clones
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.devices import fpga_wiping
from accel.model.devices.drives import StorageRecord
from accel.model.hardware import Unit
from accel.model.messages import Apply
from accel.model.states import IN_PROGRESS, LIVE, WANTED, VanState

BATCH = 500
# The names of an imported device's deployables are not known until its agent has reported it.
REACHABLE = ALIVE & (devices.c.serial > 0)
# One statement, so that a generation is never sent with another generation's VANs.
PENDING = (
    sa.select(*deployables.c["id", "name", "generation", "last_project", "device_id"])
    .add_columns(deployables.c.shape["private"].as_boolean().label("private"))
    .add_columns(hosts.c.name.label("hostname"), hosts.c.boot_id, BOOTS)
    .add_columns(*devices.c["address", "journal_id"], parsed(devices.c.storage, StorageRecord))
    .add_columns(*vans.c["state", "unit", "request_id", "recovery", "project_id", "instance_uuid"])
    .add_columns(vans.c.request["resource_class"].as_string().label("resource_class"))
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


def build_orders(tx: Transaction, ids: Collection[int]) -> list[tuple[str, Apply]]:
    """Return the host's name and the order for each of these deployables whose agent has work."""
    orders = []
    for _, group in groupby(tx.execute(PENDING, {"ids": list(ids)}), lambda row: row.id):
        rows = list(group)
        first, order = rows[0], _build_order(tx, rows)
        for addressed in host_clones.address_order(order, first.boot_id, first.boots):
            orders.append((first.hostname, addressed))
    return orders


def _build_order(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> Apply:
    """Make one deployable's order from its rows of `PENDING`, which has one for each live VAN."""
    deployable = rows[0]
    wanted, released, unconfirmed = [], [], []
    projects, requests, marked_clean = {}, {}, {}
    for van in rows:
        if not van.unit:  # The outer join gives this row to a deployable without VANs.
            continue
        # The deployable may have been renamed since the unit was written.
        unit = replace(codec.load(Unit, van.unit), deployable=deployable.name)
        if van.state in WANTED:
            wanted.append(unit)
        else:
            released.append(unit)
        if unit.programmings and van.state != VanState.READY:
            unconfirmed.append(unit.uuid)
        if van.resource_class in fpga_wiping.CLASSES and van.instance_uuid:
            projects[unit.uuid] = van.project_id or ""
        if van.request_id and (van.state in IN_PROGRESS or van.recovery):
            requests[unit.uuid] = van.request_id
        recovery = van.recovery and codec.load(Recovery, van.recovery)
        if recovery and recovery.marked_clean:
            marked_clean[unit.uuid] = recovery.generation
    return Apply(
        address=deployable.address,
        deployable=deployable.name,
        generation=deployable.generation,
        journal_id=deployable.journal_id,
        wanted=tuple(wanted),
        released=tuple(released),
        unconfirmed=tuple(unconfirmed),
        private=bool(deployable.private),
        storage=drive_erasure.storage_order(tx, deployable.device_id, deployable.storage),
        projects=projects,
        last_project=deployable.last_project,
        requests=requests,
        marked_clean=marked_clean,
    )


def due_for_resend(tx: Transaction) -> dict[int, int]:
    """Return the ids of deployables whose order is due again, with how often it was resent."""
    return {row.id: row.attempts for row in tx.execute(DUE, {"now": tx.now})}


def schedule_resend(tx: Transaction, attempts: dict[int, int]) -> None:
    """Set when each order is next due. `attempts` is what `due_for_resend` returned."""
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
