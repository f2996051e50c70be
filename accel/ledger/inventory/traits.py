"""The resource classes and traits that the fleet has offered."""

import sqlalchemy as sa

from accel.db.tables import kinds
from accel.ledger.transaction import Transaction


def traits_by_class(tx: Transaction) -> dict[str, list[str]]:
    """The traits by class. It reads a row for each distinct offer, however many cards have it."""
    found: dict[str, set[str]] = {}
    for row in tx.execute(sa.select(kinds.c.resource_class, kinds.c.traits)):
        found.setdefault(row.resource_class, set()).update(row.traits.split())
    return {name: sorted(found[name]) for name in sorted(found)}
