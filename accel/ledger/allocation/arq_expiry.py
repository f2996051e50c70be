"""Deletes the requests that nobody came back for: unbound ones, and those of deleted servers."""

from collections.abc import Sequence
from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import arqs
from accel.ledger import clock_jumps
from accel.ledger.allocation import releases
from accel.ledger.transaction import Condition, Transaction
from accel.model.states import ArqState

BATCH = 200
BY_NOVA = arqs.c.instance_uuid.is_not(None) & arqs.c.binding_uuid.is_(None)


def list_expired(tx: Transaction, age: timedelta) -> list[int]:
    return list(tx.execute(sa.select(arqs.c.id).where(_stale(tx, age)).limit(BATCH)).scalars())


def delete_expired(tx: Transaction, ids: Sequence[int], age: timedelta) -> None:
    releases.force_delete(tx, arqs.c.id.in_(ids) & _stale(tx, age), "arq.expired")


def list_nova_instances(tx: Transaction, after: str) -> list[str]:
    """The next instances, in the order of their UUIDs, that have requests bound by PATCH."""
    query = sa.select(arqs.c.instance_uuid).where(BY_NOVA, arqs.c.instance_uuid > after).distinct()
    return list(tx.execute(query.order_by(arqs.c.instance_uuid).limit(BATCH)).scalars())


def list_orphaned_instances(tx: Transaction, grace: timedelta) -> list[str]:
    """The instances that were found gone at least that long ago."""
    query = sa.select(arqs.c.instance_uuid).where(
        arqs.c.orphaned_at <= clock_jumps.cutoff(tx, grace)
    )
    return list(tx.execute(query.distinct().limit(BATCH)).scalars())


def record_server_gone(tx: Transaction, instance: str, grace: timedelta) -> None:
    ours = BY_NOVA & (arqs.c.instance_uuid == instance)
    releases.force_delete(
        tx, ours & (arqs.c.orphaned_at <= clock_jumps.cutoff(tx, grace)), "arq.orphaned"
    )
    tx.execute(arqs.update().where(ours, arqs.c.orphaned_at.is_(None)).values(orphaned_at=tx.now))


def record_servers_present(tx: Transaction, instances: Sequence[str]) -> None:
    marked = arqs.c.instance_uuid.in_(instances) & arqs.c.orphaned_at.is_not(None)
    tx.execute(arqs.update().where(marked).values(orphaned_at=None))


def _stale(tx: Transaction, age: timedelta) -> Condition:
    """Requests that hold nothing. One that failed under Nova stays, to keep its server down."""
    failed_binding = (arqs.c.state == ArqState.BIND_FAILED) & arqs.c.binding_uuid.is_not(None)
    idle = arqs.c.state.in_([ArqState.INITIAL, ArqState.UNBOUND]) | failed_binding
    return idle & (
        sa.func.coalesce(arqs.c.updated_at, arqs.c.created_at) <= clock_jumps.cutoff(tx, age)
    )
