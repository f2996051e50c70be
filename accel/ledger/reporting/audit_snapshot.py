"""Reads all that the ledger holds of some hosts, for the audit to compare with the world."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from accel.db import tables
from accel.ledger import deployable_store
from accel.ledger.allocation import vans
from accel.ledger.inventory.deployables import find_deployables
from accel.ledger.supply import nova_functions, placement_jobs
from accel.ledger.transaction import Transaction
from accel.model.records import DeployableRecord, HostRecord, VanRecord
from accel.model.states import LIVE
from accel.model.supply.placement_inventory import ProviderContents


@dataclass(frozen=True)
class AuditSnapshot:
    deployables: Sequence[DeployableRecord]
    vans: Sequence[VanRecord]
    providers: Mapping[int, ProviderContents]
    """What Placement should show, by the deployable's id."""
    moving: Collection[str]
    """The instances that are in a move, from or to any host."""


def read_snapshot(
    tx: Transaction, hosts: Sequence[HostRecord], *, include_unmanaged: bool
) -> AuditSnapshot:
    """Return these hosts' deployables and live VANs, and what Placement should show of them."""
    theirs = tables.hosts.c.id.in_([host.id for host in hosts])
    deployables = find_deployables(tx, theirs)
    moves = sa.select(tables.bindings.c.instance_uuid).where(tables.bindings.c.replaces > "")
    functions = nova_functions.list_functions(tx)
    live_vans = vans.find(tx, theirs & tables.vans.c.state.in_(LIVE))
    providers = {}
    for record in deployables:
        stored = deployable_store.cached(tx)[record.id]
        job = placement_jobs.build_job(tx, stored, include_unmanaged, functions)
        providers[record.id] = job.wanted
    return AuditSnapshot(deployables, live_vans, providers, set(tx.execute(moves).scalars()))
