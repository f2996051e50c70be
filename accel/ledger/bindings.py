"""Bindings: all of a profile bound to an instance in one step, with accel choosing the devices."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.db.tables import bindings
from accel.errors import Conflict, NotFound, Refused, Unavailable
from accel.ledger import accounts, arqs, choosing, claims, paging, vans
from accel.ledger.accounts import Owner
from accel.ledger.choosing import Wish
from accel.ledger.profiles import get as get_profile
from accel.ledger.transaction import Ledger, Transaction
from accel.model.planning import Shortfall
from accel.model.profiles import MAX_UNITS
from accel.model.records import ArqRecord, BindingRecord, Page, Paging, ProfileRecord

MAX_ROUNDS = 50


@dataclass(frozen=True)
class NewBinding:
    uuid: str
    instance_uuid: str
    profile: ProfileRecord


def create(ledger: Ledger, new: NewBinding, wish: Wish) -> None:
    """Hosts are ranked without locks, so the claim on each may find that another was quicker."""
    for _ in range(MAX_ROUNDS):
        try:
            ranked = ledger.read(_rank_hosts, new, wish)
        except Refused:
            if ledger.read(exists, new):  # Its own twin may have taken the last unit.
                return
            raise
        if any(ledger.write(_claim, new, wish, host) for host in ranked):
            return
    raise Unavailable("Other requests keep taking the free units first; try again.")


def exists(tx: Transaction, new: NewBinding) -> bool:
    """Whether this is a repeat of a request that has been taken."""
    query = sa.select(bindings, tx.visible(bindings).label("visible"))
    row = tx.execute(query.where(bindings.c.uuid == new.uuid)).first()
    if row and not (
        row.visible
        and (row.instance_uuid, row.profile_name) == (new.instance_uuid, new.profile.name)
    ):
        raise Conflict(f"uuid: binding {new.uuid} exists for another instance or profile.")
    return row is not None


def get(tx: Transaction, uuid: str) -> BindingRecord:
    query = sa.select(bindings).where(bindings.c.uuid == uuid, tx.visible(bindings))
    for record in _records(tx, tx.execute(query).all()):
        return record
    raise NotFound(f"Binding not found with uuid={uuid}.")


def listed(
    tx: Transaction, wanted: Paging, instance: str | None, hostname: str | None
) -> Page[BindingRecord]:
    chosen = paging.given((bindings.c.instance_uuid, instance), (bindings.c.hostname, hostname))
    query = sa.select(bindings).where(chosen, tx.visible(bindings))
    return paging.page(tx, query, bindings, wanted, lambda rows: _records(tx, rows))


def _rank_hosts(tx: Transaction, new: NewBinding, wish: Wish) -> list[int]:
    host = choosing.named_host(tx, wish)
    if held := arqs.of_instances(tx, [new.instance_uuid]):
        reason = None
        if host not in (None, held[0].host_id):
            reason = f"it already has accelerators on {held[0].hostname}; release them first"
        elif len(held) + sum(map(len, wish.groups)) > MAX_UNITS:
            reason = f"an instance may hold {MAX_UNITS} units, and it has {len(held)}"
        if reason:
            raise Refused(f"Cannot bind instance {new.instance_uuid}: {reason}.", [reason])
        host = held[0].host_id
    try:
        return choosing.rank_hosts(tx, wish, host)
    except Refused as refusal:
        if not held:
            raise
        tie = f"Only {held[0].hostname} was tried, as the instance already has accelerators there"
        raise Refused(f"{refusal} {tie}.", [*refusal.reasons, tie]) from None


def _claim(tx: Transaction, new: NewBinding, wish: Wish, host: int) -> bool:
    tx.lock_hosts([host])
    if exists(tx, new):
        return True
    get_profile(tx, new.profile.uuid)  # It may have been deleted since it was read.
    held = arqs.of_instances(tx, [new.instance_uuid])
    found = accounts.load(tx, (tables.hosts.c.id == host) & wish.allows())
    choices = choosing.plan_on(found, wish)
    if isinstance(choices, Shortfall) or any(row.host_id != host for row in held):
        return False

    by_name = {account.row.name: account for account in found}
    units = [
        (by_name[choice.deployable], request, place)
        for choice, requests in zip(choices, wish.groups, strict=True)
        for request, place in zip(requests, choice.places, strict=True)
    ]
    taken = {row.slot for row in held}
    slots = (slot for slot in itertools.count() if slot not in taken)
    rows = arqs.new_rows(tx, new.profile)
    for row, (account, request, place) in zip(rows, units, strict=True):
        owner = Owner(row["uuid"], new.instance_uuid, tx.caller.project_id)
        van = account.claim(request, place, owner)
        row.update(claims.bound_columns(account, van, owner, next(slots)), binding_uuid=new.uuid)
    tx.flush()
    binding = {
        "uuid": new.uuid,
        "created_at": tx.now,
        "instance_uuid": new.instance_uuid,
        "profile_name": new.profile.name,
        "hostname": found[0].row.hostname,
        "project_id": tx.caller.project_id,
    }
    tx.execute(bindings.insert(), binding)
    tx.execute(tables.arqs.insert(), rows)
    return True


def _records(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[BindingRecord]:
    if not rows:
        return []
    ours = tables.arqs.c.binding_uuid.in_([row.uuid for row in rows])
    parts: dict[str | None, list[ArqRecord]] = defaultdict(list)
    for arq in arqs.find(tx, ours):
        parts[arq.binding_uuid].append(arq)
    # Read second, so that a request shown as bound has its handle.
    held = {van.arq_uuid: van for van in vans.find(tx, ours)}
    return [
        BindingRecord(
            **paging.common(row),
            instance_uuid=row.instance_uuid,
            profile_name=row.profile_name,
            hostname=row.hostname,
            project_id=row.project_id,
            arqs=parts[row.uuid],
            vans=[held[arq.uuid] for arq in parts[row.uuid] if arq.uuid in held],
        )
        for row in rows
        if parts[row.uuid]  # Else it was released between the statements.
    ]
