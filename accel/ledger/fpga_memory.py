"""Keeps track of the project whose data an FPGA's memory may hold."""

import sqlalchemy as sa

from accel.db.tables import deployables, history, vans
from accel.ledger import capacity_index, deployable_store
from accel.ledger.deployable_store import VAN_COLUMNS, StoredDeployable, Van
from accel.ledger.transaction import Ledger, Transaction
from accel.model.devices import fpga_wiping
from accel.model.hardware import was_handed_out
from accel.model.messages import DeployableReport
from accel.model.states import Step

UNEXAMINED = "(unexamined)"
"""What the migration to schema 003 leaves as the last project of what may be an FPGA."""
BATCH = 200


def record_last_project(
    tx: Transaction, account: StoredDeployable, report: DeployableReport
) -> None:
    """Take the agent's word if it has one. An older agent, or one without a journal, has none."""
    if not fpga_wiping.applies_to(account.spec):
        return
    if report.wiped or report.last_project is not None:
        account.last_project = report.last_project
    elif account.last_project is None:
        # The agent has had orders that this ledger lacks: it was restored, or forgot the host.
        if report.generation > account.row.generation:
            account.last_project = fpga_wiping.UNKNOWN_PROJECT
        if not account.row.shape.offers and (last := _last_in_history(tx, account)) is not None:
            account.last_project = last


def backfill_last_projects(ledger: Ledger) -> None:
    """Finish the upgrade to schema 003: find out who last used each FPGA."""
    while ledger.read(_unexamined):
        ledger.write(_examine_batch)


def _unexamined(tx: Transaction) -> list[int]:
    query = sa.select(deployables.c.id).where(deployables.c.last_project == UNEXAMINED)
    return list(tx.execute(query.limit(BATCH)).scalars())


def _examine_batch(tx: Transaction) -> None:
    chosen = deployables.c.id.in_(_unexamined(tx))
    for account in deployable_store.lock(tx, chosen):
        is_fpga = fpga_wiping.applies_to(account.spec)
        account.last_project = _last_user(tx, account) if is_fpga else None
        account.save()
        capacity_index.rebuild_deployable(tx, account.row, account.state())
    # Placement must stop showing those that nothing wipes.
    tx.execute(deployables.update().where(chosen).values(deployable_store.publish_values(tx)))


def _last_user(tx: Transaction, account: StoredDeployable) -> str | None:
    changed = sa.func.coalesce(vans.c.updated_at, vans.c.created_at)
    query = sa.select(*VAN_COLUMNS).where(vans.c.deployable_id == account.row.id)
    known = [
        Van.from_row(row) for row in tx.execute(query.order_by(changed.desc(), vans.c.id.desc()))
    ]
    for van in known:
        if was_handed_out(van.unit):
            return van.project
    if (last := _last_in_history(tx, account)) is not None:
        return last
    # A claim and its release each raise the generation, so a higher one means pruned records.
    claims = len({van.claimed_at for van in known})
    return fpga_wiping.UNKNOWN_PROJECT if account.generation > 2 * claims else None


def _last_in_history(tx: Transaction, account: StoredDeployable) -> str | None:
    query = sa.select(history.c.project_id).where(
        history.c.hostname == account.row.hostname,
        history.c.subject == account.row.name,
        history.c.event.in_([f"van.{Step.COMPLETE}", "van.imported"]),
        history.c.arq_uuid.is_not(None),
    )
    row = tx.execute(query.order_by(history.c.id.desc()).limit(1)).first()
    return None if row is None else row.project_id or ""
