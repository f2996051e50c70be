"""Records heartbeats, notices hosts that fall silent, and asks for reports that were lost.

A heartbeat carries a digest of its agent's state. If the ledger's differs, a report is missing.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import devices, hosts
from accel.ledger import deployable_store
from accel.ledger.sync import host_clones
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.clone_detection import MessageOrigin
from accel.model.messages import Acknowledge, Heartbeat, Resync, ToAgent

BATCH = 200
MARK_SEEN = hosts.update().where(hosts.c.name == sa.bindparam("host"))
# The digest covers the boot id, so a clone's heartbeat never matches.
MARK_SEEN_IF_UNCHANGED = MARK_SEEN.where(
    hosts.c.digest == sa.bindparam("known"), hosts.c.boots.is_(None)
)
BY_NAMES = hosts.c.name.in_(sa.bindparam("names"))
MARK_ALL_SEEN = hosts.update().where(BY_NAMES)
READ_HOSTS = sa.select(*host_clones.HOST_COLUMNS, hosts.c.digest).where(BY_NAMES)
LOCK_HOSTS = READ_HOSTS.with_for_update()
# Waiting for one host while holding the others would stall their binds too.
LOCK_UNLOCKED_HOSTS = READ_HOSTS.with_for_update(skip_locked=True)
SILENT_FLAG_IS_STALE = (hosts.c.silent & ALIVE) | (~hosts.c.silent & ~ALIVE)


def record_heartbeat(tx: Transaction, beat: Heartbeat) -> list[ToAgent]:
    """Record one heartbeat, and return the answers to send to its agent."""
    seen = {"host": beat.host, "seen_at": tx.now, "known": beat.digest}
    if not beat.stopping and tx.execute(MARK_SEEN_IF_UNCHANGED, seen).rowcount:
        return _acknowledge(beat)
    row = tx.execute(LOCK_HOSTS, {"names": [beat.host]}).first()
    return _record_for_locked_host(tx, row, beat) if row else _answer_unknown_host(beat)


def record_heartbeats(
    tx: Transaction, beats: Sequence[Heartbeat]
) -> dict[Heartbeat, list[ToAgent]]:
    """Record many heartbeats, and return the answers to each.

    Those of a host that another transaction has locked are neither recorded nor returned.
    """
    names = {beat.host for beat in beats}
    rows = {row.name: row for row in tx.execute(LOCK_UNLOCKED_HOSTS, {"names": sorted(names)})}
    locked = [beat for beat in beats if beat.host in rows]
    routine = [beat for beat in locked if _is_routine(rows[beat.host], beat)]
    answers = {beat: _answer_digest(rows[beat.host], beat) for beat in routine}
    if answers:
        tx.execute(MARK_ALL_SEEN, {"names": [beat.host for beat in answers], "seen_at": tx.now})

    # Any other heartbeat may change its host's row, so a second one has to read it again.
    unchanged = dict(rows)
    for beat in locked:
        if beat in answers:
            continue
        if row := unchanged.pop(beat.host, None):
            answers[beat] = _record_for_locked_host(tx, row, beat)
        else:
            answers[beat] = record_heartbeat(tx, beat)

    if others := names - rows.keys():
        unknown = others - {row.name for row in tx.execute(READ_HOSTS, {"names": list(others)})}
        answers |= {beat: _answer_unknown_host(beat) for beat in beats if beat.host in unknown}
    return answers


def list_liveness_changes(tx: Transaction) -> list[int]:
    """Return the ids of some hosts that have fallen silent or come back, and are not marked so."""
    query = sa.select(hosts.c.id).where(SILENT_FLAG_IS_STALE).limit(BATCH)
    return list(tx.execute(query).scalars())


def record_liveness(tx: Transaction, host_id: int) -> None:
    """Mark a host as silent or as back, in its row, in the history and for Placement."""
    tx.lock_hosts([host_id])
    this = hosts.c.id == host_id
    query = sa.select(hosts.c.name, hosts.c.silent).where(this, SILENT_FLAG_IS_STALE)
    if row := tx.execute(query).first():
        tx.execute(hosts.update().where(this).values(silent=not row.silent))
        tx.record_event("host.returned" if row.silent else "host.silent", hostname=row.name)
        deployable_store.mark_for_publish(tx, devices.c.host_id == host_id)


def _is_routine(host: sa.Row[Any], beat: Heartbeat) -> bool:
    """Whether a heartbeat only shows that its host is alive, with no reboot, clone or stop."""
    return not host.boots and not beat.stopping and beat.boot_id in (None, host.boot_id)


def _record_for_locked_host(tx: Transaction, host: sa.Row[Any], beat: Heartbeat) -> list[ToAgent]:
    """Record a heartbeat that may be from a new boot or a clone, and return the answers."""
    boot_id = beat.boot_id or None
    # An older agent does not name its boot. Its digest may tell, or else its report will.
    if boot_id is None and beat.digest == host.digest:
        boot_id = host.boot_id
    if boot_id is None:
        if host.boots:
            return [Resync(host.serial)]
    elif beat.stopping:
        host_clones.record_agent_stop(tx, host, boot_id)
        return []
    else:
        origin = MessageOrigin(
            boot_id=boot_id,
            legacy=beat.boot_id is None,
            previous_boot_id=beat.previous_boot_id,
            probe=beat.probe,
            is_heartbeat=True,
        )
        sender = host_clones.identify_sender(tx, host, origin)
        if not sender.is_host:
            return list(sender.answers)
    tx.execute(MARK_SEEN, {"host": beat.host, "seen_at": tx.now})
    return _answer_digest(host, beat)


def _answer_digest(host: sa.Row[Any], beat: Heartbeat) -> list[ToAgent]:
    """Acknowledge a digest that matches the ledger's, and otherwise ask for a full report."""
    return _acknowledge(beat) if beat.digest == host.digest else [Resync(host.serial)]


def _acknowledge(beat: Heartbeat) -> list[ToAgent]:
    return [Acknowledge(beat.digest)] if beat.wants_answer else []


def _answer_unknown_host(beat: Heartbeat) -> list[ToAgent]:
    """Ask a host that the ledger lacks for a full report, unless its agent is stopping."""
    return [] if beat.stopping else [Resync(0)]
