"""Tells a conductor what has changed for the queue since it last looked.

Claims and releases run no statement for this: they only set `freed_at` on rows that they write
anyway. A look takes one statement while the queue is empty, and three while nothing changes.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from accel.db.tables import capacity_rows, deployables, devices, offer_classes, profiles, queue
from accel.ledger.host_index import OFFER_HASH_RANGE
from accel.ledger.projects import quotas
from accel.ledger.sharing.queue_store import IS_HELD_BACK
from accel.ledger.transaction import Condition, Transaction

COMMIT_DELAY = timedelta(seconds=5)
"""A transaction dates its changes when it begins, so they may show this much later."""
BATCH = 500


def _scalar(column: sa.ColumnElement[Any], *where: Condition) -> sa.Label[Any]:
    return sa.select(column).where(*where).scalar_subquery().label(None)


# Ids only rise, so a table whose count and sum of ids are as before has the same rows. The highest
# id would miss a row that commits after a later one, while an older one leaves.
_SUMMARY = sa.select(
    sa.select(sa.func.count()).select_from(queue).label(None),
    _scalar(sa.func.sum(queue.c.id)),
    _scalar(sa.func.count(profiles.c.id)),
    _scalar(sa.func.sum(profiles.c.id)),
    _scalar(sa.func.max(offer_classes.c.id)),
    _scalar(sa.func.min(queue.c.expires_at)),
    _scalar(sa.func.min(deployables.c.held_until), IS_HELD_BACK),
)
_FREED = sa.select(*deployables.c["id", "revision", "freed_at"]).where(
    deployables.c.freed_at >= sa.bindparam("since")
)
_CHANGED_HOSTS = (
    sa.select(devices.c.host_id)
    .join(deployables)
    .where(deployables.c.id.in_(sa.bindparam("ids")))
    .distinct()
    .subquery()
)
_FREE_OFFERS = (
    sa.select(*capacity_rows.c["host_id", "deployable_id", "sort_key"])
    .join(_CHANGED_HOSTS, capacity_rows.c.host_id == _CHANGED_HOSTS.c.host_id)
    .where(capacity_rows.c.free > 0)
)

FreeOffers = dict[int, dict[int, set[int]]]
"""By the ids of the host and the deployable, the hashes of the offers that have a free unit."""


@dataclass(frozen=True)
class Changes:
    """What differs from the last look."""

    queue: bool = False
    """Requests have joined or left it."""
    quotas: bool = False
    profiles: bool = False
    offers: bool = False
    """The fleet has a new kind of offer."""
    freed: Collection[int] = ()
    """The ids of the deployables on which room may have appeared."""
    request_expired: bool = False
    hold_expired: bool = False


class Watcher:
    """Remembers one reader's last look. At the first, everything has changed."""

    def __init__(self) -> None:
        self._seen: dict[str, object] = {}
        self._freed: set[tuple[object, ...]] = set()
        self._looked_at: datetime | None = None

    def look(self, tx: Transaction) -> Changes | None:
        """Return the changes, or None if nothing is queued or held back."""
        row: Sequence[Any] = tx.execute(_SUMMARY).one()
        length, next_expiry, next_hold_end = row[0], row[5], row[6]
        if not (length or next_hold_end):
            self._seen, self._looked_at = {}, None
            return None
        since = min(self._looked_at or tx.now, tx.now) - COMMIT_DELAY
        freed = {tuple(each) for each in tx.execute(_FREED, {"since": since})}
        seen = {
            "queue": row[:2],
            "profiles": row[2:4],
            "offers": row[4],
            "quotas": set(map(repr, tx.execute(quotas.ROWS))),
        }
        changes = Changes(
            **{name: self._seen.get(name, ()) != value for name, value in seen.items()},
            freed={each[0] for each in freed - self._freed},
            request_expired=bool(next_expiry and next_expiry <= tx.now),
            hold_expired=bool(next_hold_end and next_hold_end <= tx.now),
        )
        self._seen, self._freed, self._looked_at = seen, freed, tx.now
        return changes


def list_free_offers(tx: Transaction, deployable_ids: Collection[int]) -> FreeOffers:
    """Return what is free on the hosts of these deployables, held back or not."""
    found: FreeOffers = {}
    ids = list(deployable_ids)
    for start in range(0, len(ids), BATCH):
        for row in tx.execute(_FREE_OFFERS, {"ids": ids[start : start + BATCH]}):
            cards = found.setdefault(row.host_id, {})
            cards.setdefault(row.deployable_id, set()).add(row.sort_key % OFFER_HASH_RANGE)
    return found
