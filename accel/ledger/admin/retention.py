"""Deletes old records. Each call takes one batch, and says whether there may be more."""

from datetime import datetime, timedelta

import sqlalchemy as sa

from accel.db.tables import arqs, bindings, devices, history, hosts, notifications, slots, vans
from accel.ledger import clock_jumps, outbox
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.handles import MDEV
from accel.model.states import VanState

BATCH = 500
MAX_NOTIFICATIONS = 100_000
IS_MDEV = sa.func.coalesce(vans.c.unit["handle"]["type"].as_string(), "") == MDEV


def delete_old_history(tx: Transaction, age: timedelta) -> bool:
    """With a boot's event go the mdevs that were released before it.

    libvirt would have started any that it still defined, and the agent released them again.
    """
    old = (history.c.created_at < clock_jumps.cutoff(tx, age)) & _not_newest(tx, history)
    rows = tx.execute(
        sa.select(history).where(old).order_by(history.c.created_at).limit(BATCH)
    ).all()
    # One boot at a time, because hosts must be locked in order.
    boot = next((row for row in rows if row.event == "host.rebooted"), None)
    if boot:
        seen = (hosts.c.name == boot.hostname) & ALIVE & ~devices.c.missing
        # A wrong clock may have dated a later release before the boot.
        later = sa.exists().where(history.c.van_uuid == vans.c.uuid, history.c.id > boot.id)
        if _delete_vans(tx, IS_MDEV & seen & ~later, boot.created_at):
            return True
    taken = rows[: rows.index(boot) + 1] if boot else rows
    _delete(tx, history, history.c.id.in_([row.id for row in taken]))
    return len(taken) < len(rows) or len(rows) == BATCH


def delete_expired_notifications(tx: Transaction) -> bool:
    return _delete(
        tx, notifications, outbox.notification_expired(tx) & _not_newest(tx, notifications)
    )


def delete_surplus_notifications(tx: Transaction) -> bool:
    newest_first = sa.select(notifications.c.id).order_by(notifications.c.id.desc())
    edge = tx.execute(newest_first.offset(MAX_NOTIFICATIONS).limit(1)).scalar()
    return edge is not None and _delete(tx, notifications, notifications.c.id <= edge)


def delete_old_vans(tx: Transaction, age: timedelta) -> bool:
    """Those that cannot come back: only an mdev bears its VAN's UUID."""
    return _delete_vans(tx, ~IS_MDEV, clock_jumps.cutoff(tx, age))


def delete_old_bindings(tx: Transaction, age: timedelta) -> bool:
    """Delete bindings that were released `age` ago. Their UUIDs can then be bound again."""
    return _delete(tx, bindings, bindings.c.released_at < clock_jumps.cutoff(tx, age))


def delete_old_guest_addresses(tx: Transaction, age: timedelta) -> bool:
    """Where accelerators appeared in the guests that no longer have any."""
    idle = ~sa.exists().where(arqs.c.instance_uuid == slots.c.instance_uuid)
    return _delete(tx, slots, (slots.c.updated_at < clock_jumps.cutoff(tx, age)) & idle)


def _delete_vans(tx: Transaction, where: Condition, before: datetime) -> bool:
    old = (
        (vans.c.state == VanState.RELEASED)
        & (vans.c.created_at < before)
        & (sa.func.coalesce(vans.c.updated_at, vans.c.created_at) < before)
    )
    query = sa.select(vans.c.id, devices.c.host_id).select_from(WITH_DEVICE_AND_HOST.join(vans))
    rows = tx.execute(query.where(old, where).limit(BATCH)).all()
    if rows:
        tx.lock_hosts(row.host_id for row in rows)
        tx.execute(vans.delete().where(vans.c.id.in_([row.id for row in rows]), old))
    return len(rows) == BATCH


def _not_newest(tx: Transaction, table: sa.Table) -> Condition:
    """The newest row stays, or SQLite would use ids again that a reader or a sender still has."""
    return table.c.id < (tx.execute(sa.select(sa.func.max(table.c.id))).scalar() or 0)


def _delete(tx: Transaction, table: sa.Table, where: Condition) -> bool:
    ids = tx.execute(sa.select(table.c.id).where(where).limit(BATCH)).scalars().all()
    if ids:
        tx.execute(table.delete().where(table.c.id.in_(ids), where))
    return len(ids) == BATCH
