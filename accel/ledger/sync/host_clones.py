"""Records which machine is a host, and which are clones of it. `accel.model.clone_detection` decides."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, devices, hosts
from accel.errors import Conflict
from accel.ledger.inventory.hosts import drain_host, lock_host, resume_host
from accel.ledger.transaction import Transaction
from accel.model.clone_detection import BootTimeouts, BootTracker, Contender, MessageOrigin
from accel.model.messages import Apply, Probe, Resync, StrictApply, ToAgent

HOST_COLUMNS = hosts.c["id", "name", "boot_id", "boots", "seen_at", "drained", "serial"]
"""What the functions here need of a host's row, which the caller has locked."""
CHANGE = hosts.update().where(hosts.c.id == sa.bindparam("which"))
DRAIN_REASON = "a clone would obey its orders; stop the clone's agent, or upgrade both agents"


@dataclass(frozen=True)
class SenderCheck:
    is_host: bool
    """Whether the sender is the host, now if not before."""
    answers: Sequence[ToAgent] = ()


def identify_sender(tx: Transaction, host: sa.Row[Any], contact: MessageOrigin) -> SenderCheck:
    """Find out whether a report or a heartbeat is from the host."""
    # An imported host has no boot id until its agent reports.
    is_host = host.boot_id in ("", contact.boot_id)
    if is_host and not host.boots:
        return SenderCheck(is_host=True)
    boots, contender = _load(host), None
    limits = BootTimeouts(tx.takeover_wait.total_seconds(), tx.host_timeout.total_seconds())
    if is_host:
        boots.record_host_message(contact, host.seen_at, tx.now, limits)
    else:
        contender = boots.record_contender_message(
            contact, host.seen_at, tx.now, limits, uuid.uuid4().hex
        )
        if contender is None:
            tx.record_event("host.rebooted", hostname=host.name)
            _replace_boot(tx, host, contact.boot_id)
    _save(tx, host, boots)
    if contender is None:
        return SenderCheck(is_host=True)
    # An answer must not cause the next question.
    if contender.barred or contender.legacy or contact.probe:
        return SenderCheck(is_host=False)
    answers: list[ToAgent] = [Probe(contender.probe)]
    is_overdue = contender.alone_for > limits.takeover_wait / 2
    if is_overdue and contact.is_heartbeat and not boots.host_checks_orders:
        answers.append(Resync(host.serial))  # The only question that a legacy agent answers.
    return SenderCheck(is_host=False, answers=answers)


def record_agent_stop(tx: Transaction, host: sa.Row[Any], boot_id: str) -> None:
    """The agent of this boot has said that it is stopping."""
    boots = _load(host)
    if boot_id == host.boot_id:
        boots.host_stopped = True
    elif contender := boots.find(boot_id):
        contender.running = False
    _save(tx, host, boots)


def choose_boot(tx: Transaction, name: str, boot_id: str) -> None:
    """Make the machine with this boot id the host. The others are clones from now on."""
    found = lock_host(tx, name)
    host = tx.execute(sa.select(*HOST_COLUMNS).where(hosts.c.id == found.id)).one()
    boots = _load(host)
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
    _save(tx, host, boots)


def address_order(order: Apply, boot_id: str, stored: object) -> list[Apply]:
    """The order in a form that only the host's boot obeys, or nothing if there is no such form."""
    order = replace(order, boot_id=boot_id)
    boots = codec.load(BootTracker, stored) if stored else BootTracker()
    if boots.blocks_orders:
        return []
    return [StrictApply(**vars(order)) if boots.has_legacy_contender else order]


def _load(host: sa.Row[Any]) -> BootTracker:
    return codec.load(BootTracker, host.boots or {})


def _replace_boot(tx: Transaction, host: sa.Row[Any], boot_id: str) -> None:
    # With no digest, the next heartbeat has everything reported.
    tx.execute(CHANGE, {"which": host.id, "boot_id": boot_id, "digest": "", "seen_at": tx.now})
    # The orders so far were addressed to the former boot.
    waiting = sa.select(deployables.c.id).join(devices)
    waiting = waiting.where(devices.c.host_id == host.id, deployables.c.due_at.is_not(None))
    if ids := tx.execute(waiting).scalars().all():
        again = deployables.update().where(deployables.c.id.in_(ids))
        tx.execute(again.values(due_at=tx.now, attempts=0))


def _save(tx: Transaction, host: sa.Row[Any], boots: BootTracker) -> None:
    tx.execute(CHANGE, {"which": host.id, "boots": codec.dump(boots) if boots else None})
    known = {each.boot_id for each in _load(host).clones}
    for each in boots.clones:
        if each.boot_id not in known:
            tx.record_event("host.cloned", hostname=host.name, detail=each.boot_id)
    # A host that can be sent no orders must take no binds.
    if boots.blocks_orders and boots.clones:
        if host.drained is None:
            drain_host(tx, host.name, DRAIN_REASON)
    elif host.drained == DRAIN_REASON:
        resume_host(tx, host.name)
