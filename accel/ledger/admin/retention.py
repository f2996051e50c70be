"""Deletes old records. Each function deletes one batch, and returns whether there may be more.

Conductors prune notifications every `periodic_interval`, and the rest every hour. They never prune
usage, hosts, devices, the marks of an import, or the UUIDs of units that were forgotten before
their cleaning.

A released mdev's VAN is kept until `retention_days` after its host's next boot. It waits for
another boot if the mdev comes back, or if its host is silent or its card missing when that time
is up.
"""

from datetime import datetime, timedelta

import sqlalchemy as sa

from accel.db.tables import (
    arqs,
    bindings,
    devices,
    history,
    hosts,
    notifications,
    profiles,
    queue,
    slots,
    vans,
)
from accel.ledger import clock_jumps, outbox
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST
from accel.ledger.inventory.profiles import IS_CURRENT
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.handles import MDEV
from accel.model.states import VanState

BATCH = 500
MAX_NOTIFICATIONS = 100_000
IS_MDEV = sa.func.coalesce(vans.c.unit["handle"]["type"].as_string(), "") == MDEV


def delete_old_history(tx: Transaction, age: timedelta) -> bool:
    """Delete events older than `age`, and with a reboot's event the mdev VANs released before it.

    Those mdevs cannot come back any more: libvirt would have started any that it still defined at
    that boot, and the agent would have released them again.
    """
    old = (history.c.created_at < clock_jumps.cutoff(tx, age)) & _not_newest(tx, history)
    oldest_first = sa.select(history).where(old).order_by(history.c.created_at)
    rows = tx.execute(oldest_first.limit(BATCH)).all()
    # One boot at a time, because hosts must be locked in order.
    boot = next((row for row in rows if row.event == "host.rebooted"), None)
    if boot:
        observed = (hosts.c.name == boot.hostname) & ALIVE & ~devices.c.missing
        # A wrong clock may have dated a later release before the boot.
        later = sa.exists().where(history.c.van_uuid == vans.c.uuid, history.c.id > boot.id)
        if _delete_released_vans(tx, IS_MDEV & observed & ~later, boot.created_at):
            return True
    finished = rows[: rows.index(boot) + 1] if boot else rows
    _delete_batch(tx, history, history.c.id.in_([row.id for row in finished]))
    return len(finished) < len(rows) or len(rows) == BATCH


def delete_expired_notifications(tx: Transaction) -> bool:
    """Delete the notifications that are too old to be sent."""
    expired = outbox.notification_expired(tx)
    return _delete_batch(tx, notifications, expired & _not_newest(tx, notifications))


def delete_surplus_notifications(tx: Transaction) -> bool:
    """Delete the unsent notifications beyond the newest `MAX_NOTIFICATIONS`."""
    newest_first = sa.select(notifications.c.id).order_by(notifications.c.id.desc())
    newest_surplus = tx.execute(newest_first.offset(MAX_NOTIFICATIONS).limit(1)).scalar()
    return newest_surplus is not None and _delete_batch(
        tx, notifications, notifications.c.id <= newest_surplus
    )


def delete_old_vans(tx: Transaction, age: timedelta) -> bool:
    """Delete VANs released `age` ago, except mdevs, which may come back with the VAN's UUID."""
    return _delete_released_vans(tx, ~IS_MDEV, clock_jumps.cutoff(tx, age))


def delete_old_bindings(tx: Transaction, age: timedelta) -> bool:
    """Delete bindings that were released `age` ago. Their UUIDs can then be bound again.

    The source of an open move stays, as its replacement still refers to it.
    """
    sources = tx.execute(sa.select(bindings.c.replaces).where(bindings.c.replaces > "")).scalars()
    old = bindings.c.released_at < clock_jumps.cutoff(tx, age)
    return _delete_batch(tx, bindings, old & bindings.c.uuid.not_in(sources.all()))


def delete_old_profile_versions(tx: Transaction, age: timedelta) -> bool:
    """Delete profiles' versions that were replaced `age` ago, unless an ARQ or the queue uses one.

    A bind that has just read a version refers to it by no row yet, so none goes at once.
    """
    old = ~IS_CURRENT & (profiles.c.updated_at < clock_jumps.cutoff(tx, age))
    bound = sa.exists().where(arqs.c.profile_id == profiles.c.id)
    queued = profiles.c.id.in_(sa.select(queue.c.request[("profile", "id")].as_integer()))
    return _delete_batch(tx, profiles, old & ~bound & ~queued)


def delete_old_guest_addresses(tx: Transaction, age: timedelta) -> bool:
    """Delete the guest addresses of instances that have no ARQ, and had no attach for `age`."""
    idle = ~sa.exists().where(arqs.c.instance_uuid == slots.c.instance_uuid)
    return _delete_batch(tx, slots, (slots.c.updated_at < clock_jumps.cutoff(tx, age)) & idle)


def _delete_released_vans(tx: Transaction, where: Condition, before: datetime) -> bool:
    """Delete a batch of the matching VANs that were released before this time."""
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
    """Return a condition that spares the table's newest row.

    Without that row, SQLite would use ids again that a reader or a sender still has.
    """
    return table.c.id < (tx.execute(sa.select(sa.func.max(table.c.id))).scalar() or 0)


def _delete_batch(tx: Transaction, table: sa.Table, where: Condition) -> bool:
    """Delete a batch of the matching rows, and return whether there may be more."""
    ids = tx.execute(sa.select(table.c.id).where(where).limit(BATCH)).scalars().all()
    if ids:
        tx.execute(table.delete().where(table.c.id.in_(ids), where))
    return len(ids) == BATCH
