"""Shows the queued bindings: their positions, their reasons and the cards held back for them."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import sqlalchemy as sa

from accel.db.tables import bindings, deployables, devices, hosts, queue
from accel.errors import Invalid, NotFound
from accel.ledger import paging
from accel.ledger.allocation.bindings import BINDING
from accel.ledger.allocation.bindings import get as get_binding
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST
from accel.ledger.sharing import queue_store
from accel.ledger.sharing.queue_store import QUEUE, WITH_BINDING
from accel.ledger.transaction import Transaction
from accel.model.records import BindingRecord, HeldBackCards, Page, Paging, QueueEntry
from accel.model.sharing import queue_order
from accel.model.sharing.queue_order import Waiting
from accel.model.states import BindingState

ENTRIES = sa.select(
    *QUEUE["id", "shape", "expires_at"],
    *BINDING["uuid", "created_at", "updated_at", "instance_uuid", "project_id"],
    *BINDING["profile_name", "units"],
).select_from(WITH_BINDING)
HELD_CARDS = (
    sa.select(*deployables.c["held_for", "held_until"], hosts.c.name, devices.c.address)
    .select_from(WITH_DEVICE_AND_HOST)
    .where(queue_store.IS_HELD_BACK)
)


def list_page(tx: Transaction, wanted: Paging) -> tuple[Page[QueueEntry], int]:
    """Return a page of the queued bindings that the caller may see, in order, and their number.

    The order changes as projects bind and release, so a marker is the number of those to skip.
    """
    if wanted.marker and not wanted.marker.isdecimal():
        raise Invalid("marker: for the queue, it is the number that the last page's `next` has.")
    own = sa.select(QUEUE.id).select_from(WITH_BINDING).where(tx.visible(bindings))
    visible = None if tx.caller.sees_all else set(tx.execute(own).scalars())
    # Ordering reads the whole queue, and every member's open page asks for it.
    positions = {} if visible == set() else _positions(tx)
    ids = [each for each in positions if visible is None or each in visible]
    start = int(wanted.marker or 0)
    end = start + wanted.limit
    rows = tx.execute(ENTRIES.where(QUEUE.id.in_(ids[start:end]))).all() if ids else ()
    entries = sorted(_to_entries(tx, rows, positions), key=lambda each: each.position)
    return Page(entries, str(end) if end < len(ids) else None), len(ids)


def with_entries(tx: Transaction, records: Sequence[BindingRecord]) -> list[BindingRecord]:
    """Return the bindings, with `queued` filled in for the queued ones.

    One that has just left the queue is read again, unless it has been released.
    """
    uuids = [each.uuid for each in records if each.state is BindingState.QUEUED]
    rows = tx.execute(ENTRIES.where(QUEUE.binding_uuid.in_(uuids))).all()
    entries = {each.uuid: each for each in _to_entries(tx, rows, _positions(tx))}
    found = []
    for each in records:
        if each.uuid in entries:
            each = replace(each, queued=entries[each.uuid])
        elif each.state is BindingState.QUEUED:
            with suppress(NotFound):
                each = get_binding(tx, each.uuid)
        found.append(each)
    return found


def _positions(tx: Transaction) -> dict[int, int]:
    """Return every request's position by its id, in order."""
    rows: Sequence[Any] = tx.execute(sa.select(queue.c.id, queue.c.project_id)).all()
    waiting = [Waiting(number, "", project, "", 0) for number, project in rows]
    shares = queue_store.list_shares(tx, {each.project for each in waiting})
    waiting.sort(key=partial(queue_order.order_key, shares))
    return {each.id: position for position, each in enumerate(waiting, 1)}


def _to_entries(
    tx: Transaction, rows: Collection[sa.Row[Any]], positions: Mapping[int, int]
) -> list[QueueEntry]:
    """Return the entries for rows of `ENTRIES`, less those that have left the queue since."""
    if not rows:
        return []
    reasons = queue_store.list_reasons(tx)
    held: dict[str, HeldBackCards] = {}
    for card in tx.execute(HELD_CARDS):
        uuid, until = card.held_for, card.held_until
        addresses = {card.address, *(held[uuid].addresses if uuid in held else ())}
        held[uuid] = HeldBackCards(hostname=card.name, addresses=sorted(addresses), until=until)
    return [
        QueueEntry(
            **paging.record_fields(row),
            instance_uuid=row.instance_uuid,
            profile_name=row.profile_name,
            project_id=row.project_id,
            units=row.units,
            position=positions[row.id],
            reason=reasons[row.project_id, row.shape],
            expires_at=row.expires_at,
            held_back=held.get(row.uuid),
        )
        for row in rows
        if row.id in positions and (row.project_id, row.shape) in reasons
    ]
