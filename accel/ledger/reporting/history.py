"""Lists the events of the history, which `Transaction.record_event` writes."""

from collections.abc import Mapping

import sqlalchemy as sa

from accel.db.tables import history
from accel.ledger import paging
from accel.ledger.transaction import Transaction
from accel.model.records import EventRecord, Page, Paging


def list_events(
    tx: Transaction, wanted: Paging, filters: Mapping[str, str | None]
) -> Page[EventRecord]:
    """Return a page of the events that the caller may see. In `filters`, None matches any value."""
    chosen = paging.filter_by(*((history.c[name], value) for name, value in filters.items()))
    query = sa.select(history).where(chosen, tx.visible(history))
    return paging.read_page(
        tx, query, history, wanted, lambda rows: [EventRecord(**row._asdict()) for row in rows]
    )
