"""Deletes the ARQs that were left behind: unbound for too long, or orphaned by their server.

Orphans arise because Nova does not retry a delete that failed, and deletes nothing after a failed
unshelve or a host's failed claim. Each period the conductor looks at the next BATCH instances, and
at as many whose grace has run out. Each costs a call to Placement, and one to Nova if it has no
allocation.
"""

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
    """Return the ids of a batch of ARQs that have held no unit for `age`."""
    return list(tx.execute(sa.select(arqs.c.id).where(_is_expired(tx, age)).limit(BATCH)).scalars())


def delete_expired(tx: Transaction, ids: Sequence[int], age: timedelta) -> None:
    """Delete those of these ARQs that are still expired."""
    releases.force_delete(tx, arqs.c.id.in_(ids) & _is_expired(tx, age), "arq.expired")


def list_nova_instances(tx: Transaction, after: str) -> list[str]:
    """Return the next batch of instances that have ARQs bound by PATCH, in UUID order."""
    query = sa.select(arqs.c.instance_uuid).where(BY_NOVA, arqs.c.instance_uuid > after).distinct()
    return list(tx.execute(query.order_by(arqs.c.instance_uuid).limit(BATCH)).scalars())


def list_orphaned_instances(tx: Transaction, grace: timedelta) -> list[str]:
    """Return a batch of the instances whose servers were found gone at least `grace` ago."""
    query = sa.select(arqs.c.instance_uuid).where(
        arqs.c.orphaned_at <= clock_jumps.cutoff(tx, grace)
    )
    return list(tx.execute(query.distinct().limit(BATCH)).scalars())


def record_server_gone(tx: Transaction, instance: str, grace: timedelta) -> None:
    """Mark the ARQs of a server that Nova no longer has, and delete those marked `grace` ago."""
    ours = BY_NOVA & (arqs.c.instance_uuid == instance)
    releases.force_delete(
        tx, ours & (arqs.c.orphaned_at <= clock_jumps.cutoff(tx, grace)), "arq.orphaned"
    )
    tx.execute(arqs.update().where(ours, arqs.c.orphaned_at.is_(None)).values(orphaned_at=tx.now))


def record_servers_present(tx: Transaction, instances: Sequence[str]) -> None:
    """Clear the mark of `record_server_gone` from these servers' ARQs."""
    marked = arqs.c.instance_uuid.in_(instances) & arqs.c.orphaned_at.is_not(None)
    tx.execute(arqs.update().where(marked).values(orphaned_at=None))


def _is_expired(tx: Transaction, age: timedelta) -> Condition:
    """Return the condition for ARQs that have held no unit for `age`.

    One that failed under Nova never expires, as it keeps its server from starting.
    """
    failed_binding = (arqs.c.state == ArqState.BIND_FAILED) & arqs.c.binding_uuid.is_not(None)
    idle = arqs.c.state.in_([ArqState.INITIAL, ArqState.UNBOUND]) | failed_binding
    changed_at = sa.func.coalesce(arqs.c.updated_at, arqs.c.created_at)
    return idle & (changed_at <= clock_jumps.cutoff(tx, age))
