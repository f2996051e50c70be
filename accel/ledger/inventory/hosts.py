"""Hosts: finding them by name, listing them, and draining them for maintenance."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.database import Raced
from accel.db.json_columns import parsed
from accel.db.tables import devices, hosts
from accel.errors import NotFound
from accel.ledger import deployable_store, paging
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.clone_detection import BootTracker
from accel.model.hardware import Skipped
from accel.model.hostnames import same_host
from accel.model.records import HostRecord, Page, Paging

BOOTS = parsed(hosts.c.boots, BootTracker)
"""A host's `BootTracker`, or None, for a SELECT. The value is cached, so copy it to change it."""
HOSTS = sa.select(
    *hosts.c["id", "uuid", "created_at", "updated_at", "name", "node"],
    *hosts.c["drained", "seen_at", "boot_id", "skipped"],
    BOOTS,
    ALIVE.label("alive"),
)


def list_hosts(tx: Transaction, wanted: Paging, alive: bool | None) -> Page[HostRecord]:
    """Return a page of all hosts or, if `alive` is given, of those that are alive or silent."""
    query = HOSTS
    if alive is not None:
        query = query.where(ALIVE if alive else ~ALIVE)
    return paging.read_page(tx, query, hosts, wanted, _to_records)


def get_host(tx: Transaction, name: str) -> HostRecord:
    """Return the host with this name, or raise NotFound if there is not exactly one.

    The agent's name for it is tried first, then the hypervisor's, with or without a domain.
    """
    rows = tx.execute(HOSTS.where(hosts.c.name == name)).all() or _find_by_other_name(tx, name)
    if len(rows) == 1:
        return _to_records(rows)[0]
    if rows:
        raise NotFound(f"Several hosts are called {name!r}; give the whole name.")
    raise NotFound(f"Host not found with name={name!r}; no agent has reported as that.")


def names(tx: Transaction, ids: Sequence[int]) -> list[str]:
    """Return the names of those of these hosts that exist, in the same order."""
    rows = tx.execute(sa.select(hosts.c.id, hosts.c.name).where(hosts.c.id.in_(ids)))
    by_id = {row.id: row.name for row in rows}
    return [by_id[each] for each in ids if each in by_id]


def lock_host(tx: Transaction, name: str) -> HostRecord:
    """Lock the host with this name, and return it as it is under the lock."""
    found = get_host(tx, name)
    tx.lock_hosts([found.id])
    host = get_host(tx, found.name)
    if host.id != found.id:  # It was forgotten and came back before it was locked.
        raise Raced
    return host


def drain_host(tx: Transaction, name: str, reason: str | None, *, for_clone: bool = False) -> None:
    """Keep new binds off a host; its units stay. Without a reason, an earlier reason is kept.

    `for_clone` marks a drain that accel ends by itself when the host's clone has gone.
    """
    host = lock_host(tx, name)
    if reason is None:
        reason = host.drained or ""
    _set_drained(tx, host, reason, for_clone)


def resume_host(tx: Transaction, name: str) -> None:
    """End a host's drain."""
    _set_drained(tx, lock_host(tx, name), None)


def _set_drained(
    tx: Transaction, host: HostRecord, reason: str | None, for_clone: bool = False
) -> None:
    """Store the reason why a host is drained, or None to resume it, and record the event."""
    if reason != host.drained:
        values = {"drained": reason, "drained_for_clone": for_clone}
        tx.execute(hosts.update().where(hosts.c.id == host.id), values)
        event = "host.resumed" if reason is None else "host.drained"
        tx.record_event(event, hostname=host.name, detail=reason or None)
        deployable_store.mark_for_publish(tx, devices.c.host_id == host.id)


def _find_by_other_name(tx: Transaction, name: str) -> list[sa.Row[Any]]:
    """Return the hosts whose hypervisor has this name, or else whose names differ by a domain."""
    short_name = name.lower().partition(".")[0]
    similar = (
        sa.func.lower(column).startswith(short_name, autoescape=True)
        for column in (hosts.c.name, hosts.c.node)
    )
    rows = tx.execute(HOSTS.where(sa.or_(*similar))).all()
    if exact := [row for row in rows if row.node == name]:
        return exact
    return [row for row in rows if same_host(row.name, name) or same_host(row.node, name)]


def _to_records(rows: Sequence[sa.Row[Any]]) -> list[HostRecord]:
    return [
        HostRecord(
            **paging.record_fields(row),
            name=row.name,
            node=row.node,
            alive=bool(row.alive),
            drained=row.drained,
            seen_at=row.seen_at,
            boot_id=row.boot_id,
            clones=row.boots.clones if row.boots else [],
            skipped=codec.load(list[Skipped], row.skipped),
        )
        for row in rows
    ]
