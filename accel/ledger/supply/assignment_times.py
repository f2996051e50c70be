"""Repairs the times in scheduler assignments that a wrong clock has left in the future."""

from dataclasses import replace
from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import deployables
from accel.ledger import clock_jumps, deployable_store
from accel.ledger.transaction import Transaction


def list_future_dated(tx: Transaction, longest: timedelta) -> list[int]:
    """Return the ids of deployables whose assignment to a scheduler is dated too far ahead.

    `longest` is the most that an assignment is ever made to wait.
    """
    now = tx.now + clock_jumps.MARGIN
    until, idle_since = (deployables.c.listing[key].as_string() for key in ("until", "idle_since"))
    ahead = (until > (now + longest).isoformat()) | (idle_since > now.isoformat())
    return list(tx.execute(sa.select(deployables.c.id).where(ahead)).scalars())


def clamp_times(tx: Transaction, deployable_id: int, longest: timedelta) -> None:
    """Limit the wait in a deployable's assignment to `longest`, and its `idle_since` to now."""
    for deployable in deployable_store.lock(tx, deployables.c.id == deployable_id):
        old = deployable.assignment
        until = old.until and min(old.until, tx.now + longest)
        idle_since = old.idle_since and min(old.idle_since, tx.now)
        deployable.set_assignment(replace(old, until=until, idle_since=idle_since))
