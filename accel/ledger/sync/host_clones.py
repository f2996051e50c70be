"""Records which machine is a host, and which machines are clones that use its name.

`accel.model.clone_detection` makes the decisions. This module stores them and acts on them.
"""

import copy
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, devices, hosts
from accel.errors import Conflict
from accel.ledger.inventory.hosts import BOOTS, drain_host, lock_host, resume_host
from accel.ledger.transaction import Transaction
from accel.model.clone_detection import BootTimeouts, BootTracker, Contender, MessageOrigin
from accel.model.messages import Apply, Probe, Resync, StrictApply, ToAgent

HOST_COLUMNS = (
    *hosts.c["id", "name", "boot_id", "seen_at", "drained", "drained_for_clone", "serial"],
    BOOTS,
)
"""What the functions here need of a host's row, which the caller has locked."""
UPDATE_HOST = hosts.update().where(hosts.c.id == sa.bindparam("which"))
DRAIN_REASON = "a clone would obey its orders; stop the clone's agent, or upgrade both agents"


@dataclass(frozen=True)
class SenderCheck:
    is_host: bool
    """Whether the sender is the host, or has just become it."""
    answers: Sequence[ToAgent] = ()
    """What to send to the agents with the host's name, if the sender is not the host."""


def identify_sender(tx: Transaction, host: sa.Row[Any], origin: MessageOrigin) -> SenderCheck:
    """Decide whether a report or a heartbeat is from the host, and record a reboot or a clone."""
    # An imported host has no boot id until its agent reports.
    is_host = host.boot_id in ("", origin.boot_id)
    if is_host and not host.boots:
        return SenderCheck(is_host=True)
    boots, contender = _editable_boots(host), None
    timeouts = BootTimeouts(tx.takeover_wait.total_seconds(), tx.host_timeout.total_seconds())
    if is_host:
        boots.record_host_message(origin, host.seen_at, tx.now, timeouts)
    else:
        token = uuid.uuid4().hex
        contender = boots.record_contender_message(origin, host.seen_at, tx.now, timeouts, token)
        if contender is None:
            tx.record_event("host.rebooted", hostname=host.name)
            _replace_boot(tx, host, origin.boot_id)
    _save_boots(tx, host, boots)
    if contender is None:
        return SenderCheck(is_host=True)
    # The answer to a probe must not cause the next probe.
    if contender.barred or contender.legacy or origin.probe:
        return SenderCheck(is_host=False)
    answers: list[ToAgent] = [Probe(contender.probe)]
    host_is_overdue = contender.alone_for > timeouts.takeover_wait / 2
    if host_is_overdue and origin.is_heartbeat and not boots.host_checks_orders:
        answers.append(Resync(host.serial))  # The only question that a legacy agent answers.
    return SenderCheck(is_host=False, answers=answers)


def record_agent_stop(tx: Transaction, host: sa.Row[Any], boot_id: str) -> None:
    """Record that the agent of this boot has said that it is stopping."""
    boots = _editable_boots(host)
    if boot_id == host.boot_id:
        boots.host_stopped = True
    elif contender := boots.find(boot_id):
        contender.running = False
    _save_boots(tx, host, boots)


def choose_boot(tx: Transaction, name: str, boot_id: str) -> None:
    """Make the machine with this boot id the host. The others are clones from now on."""
    found = lock_host(tx, name)
    host = tx.execute(sa.select(*HOST_COLUMNS).where(hosts.c.id == found.id)).one()
    boots = _editable_boots(host)
    chosen = next((each for each in boots.clones if each.boot_id == boot_id), None)
    if chosen is None and boot_id != host.boot_id:
        known = ", ".join([host.boot_id, *(each.boot_id for each in boots.clones)])
        raise Conflict(
            f"No machine with the boot id {boot_id!r} is running as host {host.name}; "
            f"choose one of {known}."
        )
    for each in boots.clones:
        each.barred = True
    if chosen:
        former = Contender(
            boot_id=host.boot_id,
            seen_at=host.seen_at,
            legacy=not boots.host_checks_orders,
            probe=uuid.uuid4().hex,
            clone=True,
            barred=True,
            running=found.alive and not boots.host_stopped,
        )
        boots.promote(chosen)
        boots.contenders.append(former)
        _replace_boot(tx, host, boot_id)
    tx.record_event("host.chosen", hostname=host.name, detail=boot_id)
    _save_boots(tx, host, boots)


def address_order(order: Apply, boot_id: str, boots: BootTracker | None) -> list[Apply]:
    """Return the order in a form that only the host's boot obeys, or nothing if there is none."""
    order = replace(order, boot_id=boot_id)
    if boots and boots.blocks_orders:
        return []
    if boots and boots.has_legacy_contender:
        return [StrictApply(**vars(order))]
    return [order]


def _editable_boots(host: sa.Row[Any]) -> BootTracker:
    """Return a copy of the host's tracker, as the one in the row is shared through a cache."""
    return copy.deepcopy(host.boots) if host.boots else BootTracker()


def _replace_boot(tx: Transaction, host: sa.Row[Any], boot_id: str) -> None:
    """Store the host's new boot id, and have the unfinished orders sent again to that boot."""
    # With no digest, the next heartbeat is answered with a request for a full report.
    tx.execute(UPDATE_HOST, {"which": host.id, "boot_id": boot_id, "digest": "", "seen_at": tx.now})
    waiting = sa.select(deployables.c.id).join(devices)
    waiting = waiting.where(devices.c.host_id == host.id, deployables.c.due_at.is_not(None))
    if ids := tx.execute(waiting).scalars().all():
        resend = deployables.update().where(deployables.c.id.in_(ids))
        tx.execute(resend.values(due_at=tx.now, attempts=0))


def _save_boots(tx: Transaction, host: sa.Row[Any], boots: BootTracker) -> None:
    """Store the tracker and record new clones. Drain the host while it can be sent no orders."""
    tx.execute(UPDATE_HOST, {"which": host.id, "boots": codec.dump(boots) if boots else None})
    known = {each.boot_id for each in host.boots.clones} if host.boots else set()
    for each in boots.clones:
        if each.boot_id not in known:
            tx.record_event("host.cloned", hostname=host.name, detail=each.boot_id)
    if boots.blocks_orders and boots.clones:
        if host.drained is None:
            drain_host(tx, host.name, DRAIN_REASON, for_clone=True)
    elif host.drained_for_clone:
        resume_host(tx, host.name)
