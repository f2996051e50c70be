"""Reads one page of a list, by a marker and an index rather than by an offset."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from accel.errors import Invalid
from accel.ledger.transaction import Condition, Transaction
from accel.model.records import Page, Paging

T = TypeVar("T")


def read_page(
    tx: Transaction,
    query: sa.Select[Any],
    table: sa.Table,
    paging: Paging,
    build: Callable[[Sequence[sa.Row[Any]]], list[T]],
) -> Page[T]:
    """Return one page of the query's rows, which `build` turns into records.

    The next page's marker is a row id, which still works after that row is deleted.
    """
    keys = [table.c[name] for name in dict.fromkeys([paging.sort_key, "id"])]
    if paging.marker:
        after = _marker_keys(tx, query, table, paging.marker, keys)
        this, marked = sa.tuple_(*keys), sa.tuple_(*map(sa.literal, after))
        query = query.where(this < marked if paging.descending else this > marked)
    order = [key.desc() if paging.descending else key for key in keys]
    rows = tx.execute(query.order_by(*order).limit(paging.limit + 1)).all()
    more = len(rows) > paging.limit
    return Page(build(rows[: paging.limit]), str(rows[-2].id) if more else None)


def _marker_keys(
    tx: Transaction,
    query: sa.Select[Any],
    table: sa.Table,
    marker: str,
    keys: Sequence[sa.ColumnElement[Any]],
) -> Sequence[Any]:
    """Return the sort keys of the row that the marker names, by its id or by its UUID."""
    is_id = marker.isdecimal()
    if is_id and len(keys) == 1:
        return [int(marker)]
    named = table.c.id == int(marker) if is_id else table.c.uuid == marker
    row = tx.execute(query.with_only_columns(*keys).where(named)).first()
    if row is None:
        raise Invalid(f"marker: {marker} is not in this list.")
    return row


def filter_by(*pairs: tuple[sa.ColumnElement[Any], object]) -> Condition:
    """Return the condition that each column equals its value. A value of None is no filter."""
    return sa.and_(sa.true(), *(column == value for column, value in pairs if value is not None))


def record_fields(row: sa.Row[Any]) -> dict[str, Any]:
    """Return a row's values for the fields that every `Record` has."""
    return {name: getattr(row, name) for name in ("id", "uuid", "created_at", "updated_at")}
