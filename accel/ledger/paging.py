"""Pages of a list, found through an index rather than by counting rows off."""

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
    """The next page is named by a row id, which still works after that row is deleted."""
    keys = [table.c[name] for name in dict.fromkeys([paging.sort_key, "id"])]
    if paging.marker:
        after: Sequence[Any] | None
        numbered = paging.marker.isdecimal()
        if numbered and len(keys) == 1:
            after = [int(paging.marker)]
        else:
            named = table.c.id == int(paging.marker) if numbered else table.c.uuid == paging.marker
            after = tx.execute(query.with_only_columns(*keys).where(named)).first()
        if after is None:
            raise Invalid(f"marker: {paging.marker} is not in this list.")
        here, mark = sa.tuple_(*keys), sa.tuple_(*map(sa.literal, after))
        query = query.where(here < mark if paging.descending else here > mark)
    order = [key.desc() if paging.descending else key for key in keys]
    rows = tx.execute(query.order_by(*order).limit(paging.limit + 1)).all()
    more = len(rows) > paging.limit
    return Page(build(rows[: paging.limit]), str(rows[-2].id) if more else None)


def filter_by(*pairs: tuple[sa.ColumnElement[Any], object]) -> Condition:
    """Each column equals its value, where a value was given."""
    return sa.and_(sa.true(), *(column == value for column, value in pairs if value is not None))


def record_fields(row: sa.Row[Any]) -> dict[str, Any]:
    """The fields of every Record."""
    return {name: getattr(row, name) for name in ("id", "uuid", "created_at", "updated_at")}
