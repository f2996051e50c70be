"""Fails the binds that an agent has not finished in time."""

from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import deployables, vans
from accel.ledger import clock_jumps, deployable_store
from accel.ledger.allocation import releases
from accel.ledger.sync import backup_recovery
from accel.ledger.transaction import Transaction
from accel.model.reporting.counters import FailureReason
from accel.model.states import VanState

BATCH = 500
OUTAGE = timedelta(minutes=1)
"""A bind that is this long overdue is from before an outage, and so perhaps from a backup."""
OVERDUE = (
    sa.select(vans.c.deployable_id, vans.c.uuid)
    .where(vans.c.state == VanState.PREPARING, vans.c.created_at <= sa.bindparam("before"))
    .limit(BATCH)
)


def overdue_binds(tx: Transaction, timeout: timedelta) -> list[tuple[int, str]]:
    """Return the deployable's id and the VAN's UUID of each bind that has taken too long."""
    rows = tx.execute(OVERDUE, {"before": clock_jumps.cutoff(tx, timeout)})
    return [(row.deployable_id, row.uuid) for row in rows]


def fail_overdue_bind(
    tx: Transaction, deployable_id: int, van_uuid: str, timeout: timedelta
) -> None:
    """Fail a bind that has timed out, unless its unit has become ready meanwhile."""
    for deployable in deployable_store.lock(tx, deployables.c.id == deployable_id):
        van, row = deployable.vans.get(van_uuid), deployable.row
        if van and van.state is VanState.PREPARING:
            why = (
                deployable.why_unusable(row.alive) or f"see the log of the agent on {row.hostname}"
            )
            fault = f"{row.name}: not ready within {timeout.total_seconds():.0f} s; {why}"
            if van.claimed_at and tx.now - van.claimed_at > timeout + OUTAGE:
                backup_recovery.abandon_bind(tx, deployable, van, fault)
            else:
                releases.fail_bind(tx, deployable, van, FailureReason.TIMEOUT, fault)
