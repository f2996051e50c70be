"""Reads what the fleet map says of sharing: projects, leases, and whether there is any."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from accel.db import tables
from accel.db.tables import bindings
from accel.ledger.allocation.bindings import BINDING, IS_RELEASED
from accel.ledger.projects import quotas
from accel.ledger.projects.quotas import QuotaUse
from accel.ledger.sharing.leases import OVERDUE
from accel.ledger.transaction import Transaction
from accel.model.sharing.holdings import Holdings
from accel.model.sharing.quota import CARDS

# A range, as SQLite reads the whole index for IS NOT NULL.
HAS_LEASE = (BINDING.lease_due_at > datetime(1970, 1, 1)) & ~IS_RELEASED
IS_IN_USE = sa.select(
    sa.or_(
        *(sa.select(table.c.id).exists() for table in (tables.quotas, tables.tokens, tables.queue)),
        sa.exists().where(HAS_LEASE),
    )
)
LEASES = sa.select(
    *BINDING["uuid", "project_id", "instance_uuid", "profile_name", "hostname"],
    *BINDING["expires_at", "overdue"],
).where(HAS_LEASE)
BY_END = BINDING.expires_at, BINDING.id


@dataclass(frozen=True)
class Lease:
    uuid: str
    """Of its binding."""
    project_id: str | None
    instance_uuid: str
    profile_name: str
    hostname: str
    expires_at: datetime
    overdue: str | None


def is_in_use(tx: Transaction) -> bool:
    """Return whether any project has a quota, a token, a queued request or a lease."""
    return bool(tx.execute(IS_IN_USE).scalar())


def list_projects(tx: Transaction) -> list[QuotaUse]:
    """Return the projects that the caller may see, those nearest to a limit first.

    Of those that are equally near, the one with the most cards is first. A caller who sees only its
    own project gets that even if it holds nothing.
    """

    def fullness(use: QuotaUse) -> tuple[float, float]:
        return use.held.fraction_of(use.quota) if use.quota else 0, use.held.amount(CARDS)

    found = quotas.list_projects(tx)
    if not found and not tx.caller.sees_all and tx.caller.project_id:
        return [QuotaUse(tx.caller.project_id, None, Holdings())]
    return sorted(found, key=fullness, reverse=True)


def list_leases(tx: Transaction, limit: int) -> tuple[list[Lease], int, int]:
    """Return the leases that end first, how many the caller may see, and how many are overdue."""
    visible = LEASES.where(tx.visible(bindings))
    counts = sa.func.count().label("total"), sa.func.count(BINDING.overdue).label("overdue")
    found = tx.execute(visible.with_only_columns(*counts)).one()
    rows = tx.execute(visible.order_by(*BY_END).limit(limit))
    return [Lease(**row._asdict()) for row in rows], found.total, found.overdue


def list_overdue(tx: Transaction, hostnames: Collection[str]) -> list[Lease]:
    """Return the overdue leases on these hosts that the caller may see."""
    query = LEASES.where(OVERDUE, BINDING.hostname.in_(hostnames), tx.visible(bindings))
    return [Lease(**row._asdict()) for row in tx.execute(query.order_by(*BY_END))]
