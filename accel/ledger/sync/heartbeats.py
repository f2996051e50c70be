"""Records that hosts are alive, and finds out whether the ledger knows their state."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import hosts
from accel.ledger.sync import host_clones
from accel.ledger.transaction import Transaction
from accel.model.clone_detection import MessageOrigin
from accel.model.messages import Acknowledge, Heartbeat, Resync, ToAgent

SEEN = hosts.update().where(hosts.c.name == sa.bindparam("host"))
# The digest covers the boot id, so a clone's heartbeat never matches.
SEEN_UNCHANGED = SEEN.where(hosts.c.digest == sa.bindparam("known"), hosts.c.boots.is_(None))
NAMED = hosts.c.name.in_(sa.bindparam("names"))
STATES = sa.select(*host_clones.HOST_COLUMNS, hosts.c.digest).where(NAMED)
LOCK = STATES.with_for_update()
# Waiting for one host while holding the others would stall their binds too.
LOCK_FREE = STATES.with_for_update(skip_locked=True)
ALL_SEEN = hosts.update().where(NAMED)


def record_heartbeat(tx: Transaction, beat: Heartbeat) -> list[ToAgent]:
    """Returns the answers to send."""
    seen = {"host": beat.host, "seen_at": tx.now, "known": beat.digest}
    if not beat.stopping and tx.execute(SEEN_UNCHANGED, seen).rowcount:
        return _acknowledge(beat)
    row = tx.execute(LOCK, {"names": [beat.host]}).first()
    return _record_one(tx, row, beat) if row else _ask_unknown(beat)


def record_heartbeats(
    tx: Transaction, beats: Sequence[Heartbeat]
) -> dict[Heartbeat, list[ToAgent]]:
    """The answers to each. Those of a host that another transaction has locked are left out."""
    names = {beat.host for beat in beats}
    rows = {row.name: row for row in tx.execute(LOCK_FREE, {"names": sorted(names)})}
    answers = {
        beat: _compare(row, beat)
        for beat in beats
        if (row := rows.get(beat.host)) and _is_routine(row, beat)
    }
    if answers:
        tx.execute(ALL_SEEN, {"names": [beat.host for beat in answers], "seen_at": tx.now})
    unchanged = dict(rows)
    for beat in beats:
        if beat.host in rows and beat not in answers:
            row = unchanged.pop(beat.host, None)
            answers[beat] = _record_one(tx, row, beat) if row else record_heartbeat(tx, beat)
    if others := names - rows.keys():
        unknown = others - {row.name for row in tx.execute(STATES, {"names": list(others)})}
        answers |= {beat: _ask_unknown(beat) for beat in beats if beat.host in unknown}
    return answers


def _is_routine(host: sa.Row[Any], beat: Heartbeat) -> bool:
    return not host.boots and not beat.stopping and beat.boot_id in (None, host.boot_id)


def _record_one(tx: Transaction, host: sa.Row[Any], beat: Heartbeat) -> list[ToAgent]:
    # An older agent does not name its boot. Its digest may tell, or else its report will.
    boot_id = beat.boot_id or (host.boot_id if beat.digest == host.digest else None)
    if boot_id is None:
        if host.boots:
            return [Resync(host.serial)]
    elif beat.stopping:
        host_clones.record_agent_stop(tx, host, boot_id)
        return []
    else:
        contact = MessageOrigin(
            boot_id=boot_id,
            legacy=beat.boot_id is None,
            previous_boot_id=beat.previous_boot_id,
            probe=beat.probe,
            is_heartbeat=True,
        )
        if not (verdict := host_clones.identify_sender(tx, host, contact)).is_host:
            return list(verdict.answers)
    tx.execute(SEEN, {"host": beat.host, "seen_at": tx.now})
    return _compare(host, beat)


def _compare(host: sa.Row[Any], beat: Heartbeat) -> list[ToAgent]:
    return _acknowledge(beat) if beat.digest == host.digest else [Resync(host.serial)]


def _acknowledge(beat: Heartbeat) -> list[ToAgent]:
    return [Acknowledge(beat.digest)] if beat.wants_answer else []


def _ask_unknown(beat: Heartbeat) -> list[ToAgent]:
    return [] if beat.stopping else [Resync(0)]
