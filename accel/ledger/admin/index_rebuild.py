"""Rebuilds the capacity index and Nova's offer index from the deployables and their VANs.

One batch of deployables is locked at a time, so the services may keep running.

The capacity index is complete on return. Nova's follows at a conductor's next pass.
"""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from accel.db.tables import capacity_rows, deployables
from accel.ledger import capacity_index, deployable_store
from accel.ledger.supply import nova_offer_index
from accel.ledger.transaction import Condition, Ledger, Transaction

BATCH = 200

_UNINDEXED = ~sa.exists().where(capacity_rows.c.deployable_id == deployables.c.id)


def rebuild_indexes(ledger: Ledger) -> int:
    """Rewrite the capacity index, and have a conductor rewrite Nova's offer index.

    Return the number of deployables.
    """
    ledger.write(capacity_index.delete_damaged_classes)
    ledger.write(nova_offer_index.delete_damaged_offer_sets)
    count = 0
    for ids in _id_batches(ledger, sa.true()):
        count += ledger.write(_rebuild_capacity_rows, ids)
        ledger.write(nova_offer_index.mark_for_reindex, ids)
    return count


def index_missing_deployables(ledger: Ledger) -> None:
    """Write the capacity index for the deployables that have no rows in it, as after an upgrade."""
    for ids in _id_batches(ledger, _UNINDEXED):
        # A deployable without offers never has rows, and is not worth a lock at every start.
        if with_offers := ledger.read(_ids_with_offers, ids):
            ledger.write(_rebuild_capacity_rows, with_offers)


def _id_batches(ledger: Ledger, where: Condition) -> Iterator[Sequence[int]]:
    last_id = 0
    while ids := ledger.read(_next_ids, where, last_id):
        yield ids
        last_id = ids[-1]


def _next_ids(tx: Transaction, where: Condition, last_id: int) -> Sequence[int]:
    query = sa.select(deployables.c.id).where(where, deployables.c.id > last_id)
    return tx.execute(query.order_by(deployables.c.id).limit(BATCH)).scalars().all()


def _ids_with_offers(tx: Transaction, ids: Sequence[int]) -> list[int]:
    found = deployable_store.load(tx, deployables.c.id.in_(ids))
    return [each.row.id for each in found if each.spec.offers or each.spec.not_offered]


def _rebuild_capacity_rows(tx: Transaction, ids: Sequence[int]) -> int:
    """Lock these deployables and rewrite their index rows. Return how many still exist."""
    found = deployable_store.lock(tx, deployables.c.id.in_(ids))
    for deployable in found:
        capacity_index.rebuild_deployable(tx, deployable.row, deployable.state())
    return len(found)
