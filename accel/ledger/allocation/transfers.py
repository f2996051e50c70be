"""Transfers Kubernetes' bindings to another project.

A device plugin has to bind before the kubelet says for which pod, so accel-kube binds for its own
project, and transfers the bindings before the pod's container starts.
"""

from collections.abc import Collection
from dataclasses import replace

import sqlalchemy as sa

from accel.db import tables
from accel.errors import Conflict
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, bindings, claims, ownership
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.allocation.bindings import BINDING
from accel.ledger.supply import claim_guard
from accel.ledger.transaction import Transaction
from accel.model.devices import fpga_wiping
from accel.model.scheduling.assignments import KUBERNETES
from accel.model.states import BindingState


def transfer(tx: Transaction, uuids: Collection[str], project: str) -> None:
    """Give all of the bindings to the project, or none. Those that it has already stay.

    Raise OverQuota if they do not fit in its quota, and Conflict unless each is Kubernetes', is
    `Bound`, and leaves no other binding of its instance behind.
    """
    rows = arqs.lock(tx, ARQ.binding_uuid.in_(uuids))
    for binding in (bindings.get(tx, uuid) for uuid in uuids):
        schedulers = {van.scheduler for van in binding.vans}
        if binding.state is not BindingState.BOUND or schedulers != {KUBERNETES}:
            raise Conflict(f"bindings: {binding.uuid} is not a Bound binding of Kubernetes'.")
    rows = [row for row in rows if row.project_id != project]
    if not rows:
        return
    providers = list({row.rp_uuid for row in rows})
    found = deployable_store.load(tx, deployable_store.BY_PROVIDER, providers=providers)
    by_provider = {each.row.rp_uuid: each for each in found}
    new_claims = []
    for row in rows:
        deployable = by_provider[row.rp_uuid]
        van = deployable.vans[row.van_uuid]
        van = replace(van, owner=replace(van.owner, project_id=project))
        claim_guard.require_unshared_memory(deployable, van)
        new_claims.append(claims.Claim(deployable, van))
        if fpga_wiping.applies_to(deployable.spec):
            deployable.increment_generation()  # Its agent keeps track of whose data a card holds.
    # An earlier release stored no `bound_by`, without which the caller would lose sight of them.
    bound_by = sa.func.coalesce(BINDING.bound_by, tx.caller.project_id)
    these = tables.bindings.update().where(BINDING.uuid.in_(uuids))
    tx.execute(these.values(project_id=project, bound_by=bound_by))
    moved = tables.arqs.update().where(ARQ.id.in_([row.id for row in rows]))
    tx.execute(moved.values(project_id=project))
    ownership.require_same_project(tx, [claim.van.owner for claim in new_claims])
    claims.write(tx, new_claims)
