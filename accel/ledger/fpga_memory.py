"""Records the project whose data an FPGA's memory may hold. `fpga_wiping` has the rules."""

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
    tx: Transaction, deployable: StoredDeployable, report: DeployableReport
) -> None:
    """Set an FPGA's last project from the agent's report.

    An older agent, or one that has lost its journal, reports none. The ledger's then stands.
    """
    if not fpga_wiping.applies_to(deployable.spec):
        return
    if report.wiped or report.last_project is not None:
        deployable.last_project = report.last_project
    elif deployable.last_project is None:
        # The agent has had orders that this ledger lacks: it was restored, or forgot the host.
        if report.generation > deployable.row.generation:
            deployable.last_project = fpga_wiping.UNKNOWN_PROJECT
        if not deployable.row.shape.offers:  # Its row is new, but it may have been here before.
            last = _last_project_in_history(tx, deployable)
            if last is not None:
                deployable.last_project = last


def backfill_last_projects(ledger: Ledger) -> None:
    """Finish the upgrade to schema 003: find out who last used each FPGA."""
    while ledger.read(_list_unexamined):
        ledger.write(_backfill_batch)


def _list_unexamined(tx: Transaction) -> list[int]:
    """Return the ids of a batch of deployables whose last project is yet to be found."""
    query = sa.select(deployables.c.id).where(deployables.c.last_project == UNEXAMINED)
    return list(tx.execute(query.limit(BATCH)).scalars())


def _backfill_batch(tx: Transaction) -> None:
    """Replace `UNEXAMINED` with the real last project, for one batch of deployables."""
    chosen = deployables.c.id.in_(_list_unexamined(tx))
    for deployable in deployable_store.lock(tx, chosen):
        is_fpga = fpga_wiping.applies_to(deployable.spec)
        deployable.last_project = _find_last_project(tx, deployable) if is_fpga else None
        deployable.save()
        capacity_index.rebuild_deployable(tx, deployable.row, deployable.state())
    # Placement must stop showing those that nothing wipes.
    tx.execute(deployables.update().where(chosen).values(deployable_store.publish_values(tx)))


def _find_last_project(tx: Transaction, deployable: StoredDeployable) -> str | None:
    """Return the project that last had a unit of it, by its VANs or else by the history."""
    changed = sa.func.coalesce(vans.c.updated_at, vans.c.created_at)
    query = sa.select(*VAN_COLUMNS).where(vans.c.deployable_id == deployable.row.id)
    known = [
        Van.from_row(row) for row in tx.execute(query.order_by(changed.desc(), vans.c.id.desc()))
    ]
    for van in known:
        if was_handed_out(van.unit):
            return van.project
    if (last := _last_project_in_history(tx, deployable)) is not None:
        return last
    # A claim and its release each raise the generation, so a higher one means pruned records.
    claims = len({van.claimed_at for van in known})
    return fpga_wiping.UNKNOWN_PROJECT if deployable.generation > 2 * claims else None


def _last_project_in_history(tx: Transaction, deployable: StoredDeployable) -> str | None:
    """Return the project of the history's latest bind on the deployable, or None if it has none."""
    query = sa.select(history.c.project_id).where(
        history.c.hostname == deployable.row.hostname,
        history.c.subject == deployable.row.name,
        history.c.event.in_([f"van.{Step.COMPLETE}", "van.imported"]),
        history.c.arq_uuid.is_not(None),
    )
    row = tx.execute(query.order_by(history.c.id.desc()).limit(1)).first()
    if row is None:
        return None
    return row.project_id or ""
