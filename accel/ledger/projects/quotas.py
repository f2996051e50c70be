"""Stores each project's quota."""

import sqlalchemy as sa

from accel.db.json_columns import parsed
from accel.db.tables import quotas
from accel.ledger.transaction import Transaction
from accel.model.sharing.quota import Quota

OF_PROJECT = sa.select(parsed(quotas.c.quota, Quota)).where(
    quotas.c.project_id == sa.bindparam("project")
)


def find(tx: Transaction, project: str | None) -> Quota | None:
    """Return the project's quota, or None if it has none."""
    found: Quota | None = tx.execute(OF_PROJECT, {"project": project}).scalar()
    return found
