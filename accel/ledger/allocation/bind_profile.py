"""Creates a binding: chooses a host for all of a profile's units, and claims them there."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import UUID

import sqlalchemy as sa

from accel.db import tables
from accel.db.database import Raced
from accel.errors import Conflict, NotFound, OverQuota, Refused, Unavailable
from accel.ledger.allocation import arqs, bindings, claims, ownership
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.allocation.bindings import NewBinding
from accel.ledger.deployable_store import Owner, StoredDeployable
from accel.ledger.inventory import profiles
from accel.ledger.projects import quota_check
from accel.ledger.scheduling import host_search, quota_search
from accel.ledger.scheduling.host_search import HostCandidate
from accel.ledger.supply import recalls
from accel.ledger.supply.claim_guard import KnownAllocations
from accel.ledger.transaction import Ledger, Transaction
from accel.model import arq_uuids
from accel.model.hardware import Place
from accel.model.profiles import MAX_UNITS, Request
from accel.model.scheduling import planner
from accel.model.scheduling.assignments import place_for_former_type
from accel.model.scheduling.group_planner import NoFit
from accel.model.scheduling.planner import BindRequest
from accel.model.scheduling.ranking import (
    COST_CLEANING,
    COST_DISPLACING,
    COST_OTHER_NODE,
    GroupPlan,
)
from accel.model.states import ArqState

MAX_ROUNDS = 50
MAX_COST_INCREASE = (COST_DISPLACING + COST_OTHER_NODE) / 2
"""Under the lock, a plan may have lost its place in the packing. It may not have come to need a
programming, a further NUMA node, or a later model."""
MANY_HOSTS = 8
"""With room on this many hosts, a bind takes one that is nearly as good over waiting for a lock."""
MAX_OFFERED_HOSTS = 8
"""How many hosts a queued request passes over because Kubernetes is offered their cards."""

TRY_LOCK_HOST = (
    sa.select(tables.hosts.c.id)
    .where(tables.hosts.c.id == sa.bindparam("host"))
    .with_for_update(skip_locked=True)
)


def bind(
    ledger: Ledger,
    new: NewBinding,
    alternatives: Sequence[BindRequest],
    allocations: KnownAllocations | None = None,
) -> None:
    """Create the binding by the first of the alternatives that fits, or raise the last refusal."""
    alternatives = avoiding_allocations(alternatives, allocations)
    for request in alternatives[:-1]:
        with suppress(Refused, OverQuota):
            return _bind_around_offered(ledger, new, request, allocations)
    return _bind_around_offered(ledger, new, alternatives[-1], allocations)


def avoiding_allocations(
    requests: Sequence[BindRequest], allocations: KnownAllocations | None
) -> Sequence[BindRequest]:
    """Keep the requests off the cards whose free units Placement has granted to servers."""
    if not allocations:
        return requests
    closed = allocations.closed_providers
    return [replace(each, closed_providers=closed) for each in requests]


def bind_on_locked_host(
    tx: Transaction,
    new: NewBinding,
    alternatives: Sequence[BindRequest],
    allocations: KnownAllocations | None,
) -> None:
    """Like `bind`, within a transaction that has locked the host which the alternatives name."""
    for request in alternatives:
        try:
            narrowed, ranked = rank_hosts(tx, new, request)
            break
        except (Refused, OverQuota):
            if request is alternatives[-1]:
                raise
    if not _try_claim(tx, new, narrowed, ranked, allocations):
        raise Raced


def _bind_around_offered(
    ledger: Ledger, new: NewBinding, request: BindRequest, allocations: KnownAllocations | None
) -> None:
    """Take any cards that fit now, rather than wait until Kubernetes has withdrawn others."""
    offered: list[recalls.StillOffered] = []
    while len(offered) < MAX_OFFERED_HOSTS:
        try:
            return _bind_on_best_host(ledger, new, request, allocations)
        except recalls.StillOffered as error:
            offered.append(error)
            request = replace(request, closed_providers=request.closed_providers | error.providers)
        except (Refused, OverQuota):
            if not offered:
                raise
            break
    raise offered[0]


def _bind_on_best_host(
    ledger: Ledger, new: NewBinding, request: BindRequest, allocations: KnownAllocations | None
) -> None:
    """Rank the hosts and try each in turn. Ranking takes no lock, so a claim may lose a race."""
    for rounds in range(MAX_ROUNDS):
        ranked: list[HostCandidate] = []
        try:
            narrowed, ranked = ledger.read(rank_hosts, new, request)
            attempts = [[host] for host in ranked]
            can_skip_locked = ledger.database.supports_skip_locked and not new.replaces
            if can_skip_locked and len(ranked) >= MANY_HOSTS:
                cost_limit = ranked[0].cost + COST_CLEANING
                attempts.insert(0, [host for host in ranked if host.cost < cost_limit])
            for hosts in attempts:
                if ledger.write(_try_claim, new, narrowed, hosts, allocations):
                    return
        except Conflict as error:
            # A copy of this very call may have been what was in the way.
            if ledger.read(bindings.is_repeat, new):
                return
            # Another claim has used the quota since the ranking, and may have left other offers.
            if not (isinstance(error, OverQuota) and ranked and rounds < MAX_ROUNDS - 1):
                raise
    raise Unavailable("Other requests keep taking the free units first; try again.")


def rank_hosts(
    tx: Transaction, new: NewBinding, request: BindRequest
) -> tuple[BindRequest, list[HostCandidate]]:
    """Return the request as the quota narrows it, and the hosts with room for that, best first.

    An instance that has units stays on their host.
    """
    named_host = host_search.requested_host_id(tx, request)
    held = arqs.list_holding_units(tx, [new.instance_uuid])
    # Before the other refusals, which say where the instance is and what it holds.
    project = _owning_project(tx, new, _replaced_arqs(tx, new))
    request = replace(request, project=project or "")
    same_host = _arqs_sharing_host(held, new, request)
    allowance = quota_check.find_allowance(tx, project, new.replaces)
    if not same_host:
        return quota_search.rank_hosts(tx, request, named_host, allowance)

    request = replace(request, held_vans=frozenset(row.van_uuid for row in same_host))
    host_id, hostname = same_host[0].host_id, same_host[0].hostname
    if named_host not in (None, host_id):
        if new.replaces:
            raise _refusal(new, f"its move is to {hostname}; revert that first")
        raise _refusal(
            new, f"it already has accelerators on {hostname}; release or move them first"
        )
    try:
        return quota_search.rank_hosts(tx, request, host_id, allowance)
    except Refused as refusal:
        note = f"Only {hostname} was tried, as the instance already has accelerators there"
        raise Refused(f"{refusal} {note}.", [*refusal.reasons, note], refusal.cause) from None


def _try_claim(
    tx: Transaction,
    new: NewBinding,
    request: BindRequest,
    hosts: Sequence[HostCandidate],
    allocations: KnownAllocations | None,
) -> bool:
    """Lock one of the hosts and write the binding there. Return False if it no longer fits."""
    candidate = _lock_one_host(tx, new, hosts)
    if bindings.is_repeat(tx, new):
        return True
    profiles.get(tx, new.profile.uuid)  # It may have been deleted since it was read.
    replaced = _replaced_arqs(tx, new)
    held = arqs.list_holding_units(tx, [new.instance_uuid])
    # Read after `held`, so that another project's ARQs in it are refused as such.
    project = _owning_project(tx, new, replaced)
    same_host = _arqs_sharing_host(held, new, request)
    if any(row.host_id != candidate.host for row in same_host):
        return False
    held_vans = frozenset(row.van_uuid for row in same_host)
    request = replace(request, project=project or "", held_vans=held_vans)
    deployables = host_search.load_hosts(tx, [candidate.host])[candidate.host]
    plans = candidate.replan(deployables, request)
    if isinstance(plans, NoFit):
        return False
    if planner.total_cost(plans) > candidate.cost + MAX_COST_INCREASE:
        return False  # A different host may have what another bind has taken here.

    units = _planned_units(deployables, request, plans)
    if new.queue or new.is_queued:
        recalls.require_withdrawn(tx, [deployable for deployable, _, _ in units], deployables)
    inherited_slots = [row.slot for row in replaced if row.slot is not None]
    slots = itertools.chain(inherited_slots, claims.free_slots({row.slot for row in held}))
    copies = 1 + len(request.more_deployable_uuids)
    rows = [row for _ in range(copies) for row in arqs.new_rows(tx, new.profile)]
    if not tx.caller.self_service:  # A member could take that of another's binding to come.
        rows[0]["uuid"] = arq_uuids.first_arq_uuid(new.uuid, new.instance_uuid)
    new_claims = []
    for row, (deployable, unit_request, place) in zip(rows, units, strict=True):
        owner = Owner(row["uuid"], new.instance_uuid, project)
        van = claims.new_van(tx, deployable, unit_request, place, owner)
        row.update(binding_uuid=new.uuid, state=ArqState.BIND_STARTED)
        arq = claims.ClaimedArq(next(slots), row, incoming=bool(replaced))
        new_claims.append(claims.Claim(deployable, van, arq))
    hostname = deployables[0].row.hostname
    bindings.add(tx, new, hostname, project, len(rows))
    if replaced and not same_host:
        bindings.record_move(tx, "started", new.uuid)
    claims.write(tx, new_claims, allocations, deployables)
    return True


def _planned_units(
    deployables: Sequence[StoredDeployable], request: BindRequest, plans: Sequence[GroupPlan]
) -> list[tuple[StoredDeployable, Request, Place]]:
    """Return the deployable, the request and the place of each unit."""
    by_name = {deployable.row.name: deployable for deployable in deployables}
    units = [
        (by_name[plan.deployable], unit_request, place)
        for plan, group in zip(plans, request.groups, strict=True)
        for unit_request, place in zip(group, plan.places, strict=True)
    ]
    deployable, first, place = units[0]
    if len(units) > 1 or not first.scheduler:  # Only a lone unit can change places safely.
        return units
    state = deployable.state()
    place = place_for_former_type(state.assignment, state.deployable, state.held, place)
    return [(deployable, first, place)]


def _lock_one_host(
    tx: Transaction, new: NewBinding, hosts: Sequence[HostCandidate]
) -> HostCandidate:
    """Lock the first of the hosts that nobody has locked, or else wait for one of them.

    Binds that arrive together rank the hosts alike, and would otherwise all queue for the best.
    """
    if len(hosts) > 1:
        for candidate in hosts:
            if tx.execute(TRY_LOCK_HOST, {"host": candidate.host}).first():
                return candidate
    chosen = hosts[UUID(new.uuid).int % len(hosts)]
    # The source's lock orders a move with whatever else is done to the instance.
    # A binding that failed on a host that has since been forgotten has no source.
    sources = [row.host_id for row in _replaced_arqs(tx, new) if row.host_id]
    tx.lock_hosts([chosen.host, *sources])
    return chosen


def _owning_project(
    tx: Transaction, new: NewBinding, replaced: Sequence[sa.Row[Any]]
) -> str | None:
    """Return the project that the new binding will belong to."""
    if replaced:
        project: str | None = replaced[0].project_id
        if new.project_id not in (None, project):
            raise Conflict(
                f"project_id: {new.replaces} is of project {project}; a move keeps that."
            )
        return project
    return ownership.project_for_binding(tx, new.instance_uuid, new.servers_project, new.project_id)


def _arqs_sharing_host(
    held: Sequence[sa.Row[Any]], new: NewBinding, request: BindRequest
) -> list[sa.Row[Any]]:
    """Return those of the instance's ARQs whose host the new ones have to share.

    Raise Refused if the instance is being moved, or would have too many units.
    """
    incoming = [row for row in held if row.incoming]
    if incoming and not new.replaces:
        raise _refusal(new, "it is being moved; confirm or revert the move first")
    sharing = incoming if new.replaces else list(held)
    if len(sharing) + sum(map(len, request.groups)) > MAX_UNITS:
        raise _refusal(new, f"an instance may hold {MAX_UNITS} units, and it has {len(sharing)}")
    return sharing


def _replaced_arqs(tx: Transaction, new: NewBinding) -> Sequence[sa.Row[Any]]:
    """Return the ARQs of the binding that the new one is to replace, if it is part of a move."""
    if new.replaces is None:
        return ()
    named = (ARQ.binding_uuid == new.replaces) & (ARQ.instance_uuid == new.instance_uuid)
    query = sa.select(tables.arqs).where(named, tx.visible(tables.arqs)).order_by(ARQ.id)
    # In the order of new ARQs, so that each inherits the slot of one of its own class.
    rows = sorted(tx.execute(query), key=lambda row: (row.group_id, row.resource_class))
    if not rows:
        raise NotFound(f"replaces: instance {new.instance_uuid} has no binding {new.replaces}.")
    if rows[0].incoming or bindings.is_being_replaced(tx, new.replaces):
        raise Conflict(f"replaces: {new.replaces} is part of a move; confirm or revert that first.")
    return rows


def _refusal(new: NewBinding, reason: str) -> Refused:
    return Refused(f"Cannot bind instance {new.instance_uuid}: {reason}.", [reason])
