"""Pulls in the times in deployables' listings that a wrong clock has left in the future."""

from dataclasses import replace
from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import deployables
from accel.ledger import clock_jumps, deployable_store
from accel.ledger.transaction import Transaction


def list_future_dated(tx: Transaction, longest: timedelta) -> list[int]:
    """The ids of those deployables. `longest` is the most that a listing is ever made to wait."""
    now = tx.now + clock_jumps.MARGIN
    until, idle_since = (deployables.c.listing[key].as_string() for key in ("until", "idle_since"))
    ahead = (until > (now + longest).isoformat()) | (idle_since > now.isoformat())
    return list(tx.execute(sa.select(deployables.c.id).where(ahead)).scalars())


def clamp_times(tx: Transaction, deployable_id: int, longest: timedelta) -> None:
    for account in deployable_store.lock(tx, deployables.c.id == deployable_id):
        old = account.assignment
        until = old.until and min(old.until, tx.now + longest)
        idle_since = old.idle_since and min(old.idle_since, tx.now)
        account.set_assignment(replace(old, until=until, idle_since=idle_since))
