"""Adds up the usage rows of a period. The database does the adding, from an index."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from accel.db.tables import usage
from accel.errors import Invalid
from accel.ledger import paging
from accel.ledger.projects import usage_rows
from accel.ledger.transaction import Condition, Transaction
from accel.model.records import Page

MAX_LINES = 100_000
HOUR = 3600
USAGE = usage.c


@dataclass(frozen=True)
class UsageQuery:
    """Which usage to add up. The period includes `since`, and excludes `until`."""

    since: datetime
    until: datetime
    by: Sequence[str]
    """The columns to group by: any of `project_id`, `model` and `instance_uuid`."""
    project_id: str | None = None


@dataclass(frozen=True)
class UsageLine:
    group: Sequence[str | None]
    """Its value for each column of the query's `by`."""
    card_hours: float
    unit_hours: float


def report(tx: Transaction, query: UsageQuery) -> list[UsageLine]:
    """Return the usage that the caller may see, or raise Invalid if it has too many lines."""
    return _add_up(tx, query, _in_period(tx, query))


def page_by_instance(
    tx: Transaction, query: UsageQuery, limit: int, after: str | None
) -> Page[UsageLine]:
    """Return the usage of the `limit` instances whose UUIDs follow `after`."""
    where = _in_period(tx, query) & (USAGE.instance_uuid > (after or ""))
    in_order = sa.select(USAGE.instance_uuid).distinct().order_by(USAGE.instance_uuid)
    instances = tx.execute(in_order.where(where).limit(limit + 1)).scalars().all()
    lines = _add_up(tx, query, where & USAGE.instance_uuid.in_(instances[:limit]))
    return Page(lines, instances[-2] if len(instances) > limit else None)


def _bounds(tx: Transaction, query: UsageQuery) -> tuple[float, float]:
    """Return the period in the rows' terms, without any part that is yet to come."""
    return usage_rows.seconds(query.since), usage_rows.seconds(min(query.until, tx.now))


def _in_period(tx: Transaction, query: UsageQuery) -> Condition:
    """Return the condition for the rows that the query covers and the caller may see."""
    since, until = _bounds(tx, query)
    if since >= until:
        return sa.false()
    overlaps = (sa.func.coalesce(USAGE.ended, until) > since) & (USAGE.started < until)
    return overlaps & tx.visible(usage) & paging.filter_by((USAGE.project_id, query.project_id))


def _add_up(tx: Transaction, query: UsageQuery, where: Condition) -> list[UsageLine]:
    """Return the lines for the matching rows, in the order of their groups."""
    totals: dict[tuple[str | None, ...], list[float]] = defaultdict(lambda: [0, 0])
    for row in _read_sums(tx, query.by, where, *_bounds(tx, query)):
        total = totals[tuple(getattr(row, name) for name in query.by)]
        total[0] += row.card_seconds / HOUR
        total[1] += row.unit_seconds / HOUR
    groups = sorted(totals, key=lambda group: [value or "" for value in group])
    return [UsageLine(group, *totals[group]) for group in groups]


def _read_sums(
    tx: Transaction, by: Collection[str], where: Condition, since: float, until: float
) -> Sequence[sa.Row[Any]]:
    """Return the seconds for each project and model, and for each instance if `by` has that.

    These groups may be finer than `by`, but they follow an index, so the database need not sort.
    """
    keys = [USAGE.instance_uuid] if "instance_uuid" in by else []
    keys += [USAGE.project_id, USAGE.model]
    end = sa.case((USAGE.ended < until, USAGE.ended), else_=until)
    seconds = end - sa.case((USAGE.started > since, USAGE.started), else_=since)
    sums = sa.select(
        *keys,
        sa.func.sum(seconds * USAGE.share).label("card_seconds"),
        sa.func.sum(seconds).label("unit_seconds"),
    )
    rows = tx.execute(sums.where(where).group_by(*keys).limit(MAX_LINES + 1)).all()
    if len(rows) > MAX_LINES:
        raise Invalid(
            f"by: the report would have over {MAX_LINES} lines; ask for a shorter period or for "
            "one project, or read the usage by instance as JSON, which comes in pages."
        )
    return rows
