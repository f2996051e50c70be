"""Releases the bindings whose leases have ended, and marks as overdue those that cannot be.

Only its agent knows whether a unit is open, so a release takes two steps. `check_due` stores when
it asks, as `lease_asked_at`, and `record_answer` takes one answer that quotes that time. Whatever
outdates the question clears the column: an answer, an extension, a detach or the end of a move.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.db.json_columns import parsed
from accel.db.tables import bindings, devices, hosts, vans
from accel.ledger import clock_jumps, delays
from accel.ledger.allocation import arqs, releases
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.allocation.bindings import BINDING
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST
from accel.ledger.sharing import leases
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.devices.drives import ERASING_DRIVERS, StorageRecord
from accel.model.messages import CheckUse, UseReport
from accel.model.records import Attachment
from accel.model.states import BindingState

BATCH = 200
UNCOUNTED = "the conductors have just started, or the clock has skipped time that does not count"
MOVING = "its instance is being moved; confirm or revert the move"

IS_DUE = BINDING.lease_due_at <= sa.bindparam("now")
DUE = sa.select(BINDING.id).where(IS_DUE).order_by(BINDING.lease_due_at).limit(BATCH)
LEASES = sa.select(
    *BINDING["id", "uuid", "state", "hostname", "instance_uuid", "project_id"],
    *BINDING["leased_at", "expires_at", "overdue", "lease_asked_at"],
)
BY_UUID = LEASES.where(BINDING.uuid == sa.bindparam("uuid"), BINDING.released_at.is_(None))
LOCK_DUE = (
    LEASES.where(BINDING.id.in_(sa.bindparam("ids")), IS_DUE).order_by(BINDING.id).with_for_update()
)
UPDATE = bindings.update().where(BINDING.id == sa.bindparam("which"))
UNITS = (
    sa.select(ARQ.binding_uuid, vans.c.uuid, parsed(vans.c.attachment, Attachment))
    .add_columns(*devices.c["address", "driver"], parsed(devices.c.storage, StorageRecord))
    .add_columns(devices.c.board_info["keep_data"].as_string().label("keep_data"))
    .add_columns(hosts.c.name.label("hostname"), hosts.c.boot_id, ALIVE.label("alive"))
    .select_from(WITH_DEVICE_AND_HOST.join(vans).join(tables.arqs, ARQ.van_uuid == vans.c.uuid))
    .where(ARQ.binding_uuid.in_(sa.bindparam("uuids")))
    .order_by(ARQ.id)
)
IN_MOVES = sa.select(ARQ.instance_uuid).where(
    ARQ.instance_uuid.in_(sa.bindparam("instances")), ARQ.incoming
)


def list_due(tx: Transaction) -> list[int]:
    """Return the ids of a batch of bindings whose leases are to be looked at now."""
    return list(tx.execute(DUE, {"now": tx.now}).scalars())


def check_due(tx: Transaction, ids: Sequence[int]) -> tuple[list[tuple[str, CheckUse]], list[str]]:
    """Look at those of these leases that are still due, and set when each is looked at next.

    Return the questions to send, each with its host, and the UUIDs of the expired bindings that
    have no unit to ask about. No host is locked, and a batch takes the same few statements as one.
    """
    rows = tx.execute(LOCK_DUE, {"ids": list(ids), "now": tx.now}).all()
    if not rows:
        return [], []
    timeline = clock_jumps.current_timeline(tx)
    units_of, obstacles = _read_units(tx, rows)
    changes, questions, without_units = [], [], []
    for row in rows:
        units = units_of[row.uuid]
        began_by = timeline.cutoff(row.expires_at - row.leased_at, of_lease=True)
        if row.state == BindingState.RELEASED:
            changes.append(_recheck_later(tx, row, None) | {"lease_due_at": None})
        elif row.expires_at > tx.now:  # The clock has been set back.
            changes.append(_recheck_later(tx, row, None) | {"lease_due_at": row.expires_at})
        elif row.leased_at > began_by:
            changes.append(_recheck_later(tx, row, UNCOUNTED))
        elif row.state == BindingState.BIND_STARTED:  # The bind ends by its own timeout.
            changes.append(_recheck_later(tx, row, row.overdue))
        elif why := obstacles[row.uuid]:
            changes.append(_recheck_later(tx, row, why))
        elif units:
            changes.append(_await_answer(tx, row))
            questions.append((units[0].hostname, _question(tx, row.uuid, units)))
        else:
            changes.append(_recheck_later(tx, row, row.overdue))
            without_units.append(row.uuid)
    tx.execute(UPDATE, changes)
    return questions, without_units


def record_answer(tx: Transaction, answer: UseReport) -> None:
    """Release a binding whose units are unused, or mark it as overdue. Ignore an old answer."""
    if answer.in_use:
        if row := _lock_lease(tx, answer.binding, answer.asked_at):
            tx.execute(UPDATE, _recheck_later(tx, row, answer.in_use))
    elif timedelta(0) <= tx.now - answer.asked_at <= delays.USE_CHECK_TIMEOUT:
        release_if_free(tx, answer.binding, answer.asked_at)


def release_if_free(tx: Transaction, uuid: str, asked_at: datetime | None) -> None:
    """Release an expired binding whole, unless it has been extended, attached or moved meanwhile.

    `asked_at` is that of the question to which its agent has said that no unit is open. It is None
    for a binding without units.
    """
    found = tx.execute(BY_UUID, {"uuid": uuid}).first()
    if found is None or found.lease_asked_at != asked_at:
        return
    # An attach, an extension and the start of a move all take this host's lock too.
    held = arqs.lock(tx, releases.BY_BINDING, binding=uuid)
    row = _lock_lease(tx, uuid, asked_at)
    if row is None or row.expires_at != found.expires_at or row.expires_at > tx.now:
        return
    if why := _read_units(tx, [row])[1][uuid]:
        tx.execute(UPDATE, _recheck_later(tx, row, why))
        return
    leases.record_event(tx, "expired", row, None)
    tx.execute(UPDATE, _recheck_later(tx, row, None) | {"lease_due_at": None})
    releases.delete_detached(tx, held)


def _lock_lease(tx: Transaction, uuid: str, asked_at: datetime | None) -> sa.Row[Any] | None:
    """Lock and return an unreleased binding's row, if this question is the one that it awaits."""
    row = tx.execute(BY_UUID.with_for_update(), {"uuid": uuid}).first()
    return row if row and row.lease_asked_at == asked_at else None


def _read_units(
    tx: Transaction, rows: Sequence[sa.Row[Any]]
) -> tuple[dict[str, list[sa.Row[Any]]], dict[str, str | None]]:
    """Return, by binding, its rows of `UNITS`, and what the ledger has against its release."""
    units_of: dict[str, list[sa.Row[Any]]] = defaultdict(list)
    for unit in tx.execute(UNITS, {"uuids": [row.uuid for row in rows]}):
        units_of[unit.binding_uuid].append(unit)
    moving = set(tx.execute(IN_MOVES, {"instances": [r.instance_uuid for r in rows]}).scalars())
    obstacles = {
        row.uuid: MOVING if row.instance_uuid in moving else _why_kept(units_of[row.uuid])
        for row in rows
    }
    return units_of, obstacles


def _why_kept(units: Sequence[sa.Row[Any]]) -> str | None:
    """Return why these units of one binding stay whatever their agent might say, or None."""
    for unit in units:
        if unit.storage or unit.driver in ERASING_DRIVERS or unit.keep_data:
            return f"VAN {unit.uuid} is a drive; release the binding once its data is not needed"
    for unit in units:
        if unit.attachment:
            return f"VAN {unit.uuid} is attached to {unit.attachment}; detach it"
    if units and not units[0].alive:
        return f"host {units[0].hostname} is silent, so nothing shows that its units are unused"
    return None


def _question(tx: Transaction, uuid: str, units: Sequence[sa.Row[Any]]) -> CheckUse:
    by_address: dict[str, tuple[str, ...]] = defaultdict(tuple)
    for unit in units:
        by_address[unit.address] += (unit.uuid,)
    return CheckUse(binding=uuid, asked_at=tx.now, boot_id=units[0].boot_id, units=dict(by_address))


def _await_answer(tx: Transaction, row: sa.Row[Any]) -> dict[str, Any]:
    """Return the values for `UPDATE` of a binding whose agent is asked now."""
    unanswered = (
        f"the agent of {row.hostname} has not said whether its units are open; "
        "if it is older than the conductor, upgrade it"
    )
    values = _recheck_later(tx, row, unanswered if row.lease_asked_at else row.overdue)
    due_at = max(values["lease_due_at"], tx.now + delays.USE_CHECK_TIMEOUT)
    return values | {"lease_asked_at": tx.now, "lease_due_at": due_at}


def _recheck_later(tx: Transaction, row: sa.Row[Any], overdue: str | None) -> dict[str, Any]:
    """Return the values for `UPDATE` of a locked binding. Record it if it has become overdue.

    The longer it has been overdue, the less often it is looked at.
    """
    # A restart of the conductor delays every lease a little, which is not worth a notification.
    if overdue not in (None, UNCOUNTED) and row.overdue in (None, UNCOUNTED):
        leases.record_event(tx, "overdue", row, overdue)
    due_at = tx.now + delays.OVERDUE_RECHECK.clamp((tx.now - row.expires_at) / 4)
    return {"which": row.id, "overdue": overdue, "lease_due_at": due_at, "lease_asked_at": None}
