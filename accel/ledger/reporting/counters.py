"""The totals behind /metrics. Each process adds its share, so any API gives the same answer."""

from collections.abc import Mapping

import sqlalchemy as sa

from accel.db.tables import tallies
from accel.errors import Unconfirmed
from accel.ledger.transaction import Ledger, Transaction

RAISE = (
    tallies.update()
    .where(tallies.c.series == sa.bindparam("name"))
    .values(value=tallies.c.value + sa.bindparam("amount"))
)


def flush_counters(ledger: Ledger) -> None:
    """Add what this process has counted. What cannot be stored is kept for the next time."""
    if amounts := ledger.counters.take():
        try:
            ledger.write(_add, amounts)
        except Unconfirmed:  # It may have been added, and a false alarm is worse than a gap.
            raise
        except Exception:
            ledger.counters.add(amounts)
            raise


def counter_totals(tx: Transaction) -> dict[str, float]:
    return {row.series: row.value for row in tx.execute(sa.select(tallies))}


def _add(tx: Transaction, amounts: Mapping[str, float]) -> None:
    # In one order, so that two processes cannot deadlock.
    for name, amount in sorted(amounts.items()):
        if not tx.execute(RAISE, {"name": name, "amount": amount}).rowcount:
            tx.execute(tallies.insert(), {"series": name, "value": amount})
