"""Whether Nova's version attaches mdevs. It is stored, so that an outage changes nothing."""

import sqlalchemy as sa

from accel.db.tables import deployables, nova
from accel.ledger import deployable_store
from accel.ledger.transaction import Transaction
from accel.model.supply import nova_mdev_support


def api_attaches_mdev(tx: Transaction) -> bool | None:
    """Return whether Nova's API is new enough to attach mdevs; None if it has never answered."""
    return tx.execute(sa.select(nova.c.api_attaches_mdev)).scalar()


def record(
    tx: Transaction, answer: bool | None, oldest_compute: int | None, *, asked: bool
) -> str | None:
    """Store Nova's answer, or keep the last one if it was asked and gave none.

    If that changes whether Nova gets mdevs, or why not, have every provider published again,
    and return the new `mdev_refusal`.
    """
    before = tx.execute(sa.select(nova).with_for_update()).first()
    attaches = before.api_attaches_mdev if before and asked and answer is None else answer
    refusal = nova_mdev_support.mdev_refusal(attaches, oldest_compute)
    values = {"api_attaches_mdev": attaches, "mdev_refusal": refusal}
    if before is None:
        tx.execute(nova.insert(), {"id": 1, **values})
    elif (attaches, refusal) != (before.api_attaches_mdev, before.mdev_refusal):
        tx.execute(nova.update(), values)
    if before and before.mdev_refusal == refusal:
        return None
    tx.execute(deployables.update().values(**deployable_store.publish_values(tx)))
    return refusal
