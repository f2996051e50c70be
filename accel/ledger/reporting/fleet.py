"""A page of hosts with all that is on them, in five statements."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, devices, history, hosts, vans
from accel.ledger import deployable_store, paging
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, StoredDeployable, Van
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.clone_detection import BootTracker
from accel.model.records import Page, Paging
from accel.model.reporting.fleet import MappedCard, MappedDeployable, MappedHost, MappedVan
from accel.model.states import VanState

RECENT = timedelta(hours=1)
MAX_FAILURES = 100

HOSTS = sa.select(
    *hosts.c["id", "name", "seen_at", "drained", "boot_id", "boots"], ALIVE.label("alive")
)
DESCRIBED = (
    *("uuid", "address", "type", "vendor", "model"),
    *("product_name", "memory_mb", "driver", "numa_node"),
)
CARDS = sa.select(*devices.c[("id", "host_id", "enabled", "missing", "fault", *DESCRIBED)])
# Nova deletes a failed request at once, but its VAN stays. Only the history says that it failed:
# a VAN that was marked clean has a fault too.
FAILURE = (history.c.van_uuid == vans.c.uuid) & (history.c.event == "van.failed")
FAILED = (
    sa.select(*deployable_store.VAN_COLUMNS, deployables.c.device_id, history.c.detail)
    .select_from(WITH_DEVICE_AND_HOST.join(vans).join(history, FAILURE))
    .where(vans.c.state.in_([VanState.RELEASING, VanState.RELEASED]), vans.c.fault.is_not(None))
    .order_by(vans.c.id.desc())
    .limit(MAX_FAILURES)
)


def list_hosts(tx: Transaction, wanted: Paging) -> Page[MappedHost]:
    """With every project's units: the view decides what the caller sees of them."""
    return paging.read_page(tx, HOSTS, hosts, wanted, lambda rows: _hosts(tx, rows))


def _hosts(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[MappedHost]:
    theirs = devices.c.host_id.in_([row.id for row in rows])
    parts, failures, cards = defaultdict(list), defaultdict(list), defaultdict(list)
    found = tx.execute(deployable_store.ROWS.where(theirs).order_by(deployables.c.id))
    for account in deployable_store.load_from_rows(tx, found):
        parts[account.row.device_id].append(_deployable(account))
    recent = vans.c.created_at.between(tx.now - RECENT, tx.now + RECENT)
    for row in tx.execute(FAILED.where(theirs, recent, tx.visible(vans))):
        failures[row.device_id].append(_van(replace(Van.from_row(row), fault=row.detail)))
    for row in tx.execute(CARDS.where(theirs).order_by(devices.c.address)):
        cards[row.host_id].append(
            MappedCard(
                description={name: getattr(row, name) for name in DESCRIBED},
                enabled=row.enabled,
                missing=row.missing,
                fault=row.fault,
                deployables=parts[row.id],
                failures=failures[row.id],
            )
        )
    return [_host(row, cards[row.id]) for row in rows]


def _host(row: sa.Row[Any], cards: Sequence[MappedCard]) -> MappedHost:
    clones = codec.load(BootTracker, row.boots or {}).clones
    return MappedHost(
        row.name, bool(row.alive), row.seen_at, row.drained, cards, row.boot_id, clones
    )


def _deployable(account: StoredDeployable) -> MappedDeployable:
    held = [_van(van) for van in account.vans.values()]
    return MappedDeployable(account.state(), held, account.publication.problem)


def _van(van: Van) -> MappedVan:
    owner = van.owner
    return MappedVan(
        van.unit.uuid, van.state, van.unit.place, owner.instance_uuid, owner.project_id, van.fault
    )
