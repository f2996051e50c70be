"""Binds existing ARQs to the deployables that the caller names, as Nova's PATCH does.

All the ARQs of one call are bound, or none.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import AlreadyBound, Conflict, Invalid, NoRoom, NotFound, Refused
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, claims, displacement, ownership
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.deployable_store import BY_PROVIDER, Owner, StoredDeployable
from accel.ledger.projects import quota_check
from accel.ledger.scheduling import quota_search
from accel.ledger.supply import marked_profiles
from accel.ledger.transaction import Transaction
from accel.model.handles import MDEV
from accel.model.hardware import Place
from accel.model.hostnames import same_host
from accel.model.profiles import ATTACH_TARGET, AttachTarget, Group, Images, Request, parse_groups
from accel.model.scheduling import assignments, fit
from accel.model.scheduling.group_planner import NoFit, plan_groups
from accel.model.scheduling.planner import BindRequest
from accel.model.scheduling.state import GroupRequest
from accel.model.states import ArqState
from accel.model.supply import nova_choices

NOT_FOR_CONTAINERS = (
    f"its group has {ATTACH_TARGET}=container, and a PATCH binds for a VM; "
    "use another profile, or POST /v2/bindings"
)
EARLIER = tables.arqs.alias()
# Subqueries, as a join would lock the profile too. The two flags let a first boot skip statements.
LOCK_ARQS = (
    sa.select(
        *ARQ["id", "uuid", "state", "resource_class", "project_id", "profile_id", "group_id"],
        sa.select(tables.profiles.c.groups)
        .where(tables.profiles.c.id == ARQ.profile_id)
        .label("groups"),
        sa.exists()
        .where(EARLIER.c.instance_uuid.in_(sa.bindparam("instances")))
        .label("has_earlier_arqs"),
        sa.exists()
        .where(tables.vans.c.instance_uuid.in_(sa.bindparam("instances")))
        .label("had_units"),
    )
    .where(arqs.BY_UUID)
    .order_by(ARQ.id)
    .with_for_update()
)


@dataclass(frozen=True)
class BindTarget:
    """Where one ARQ is to be bound, and for whom."""

    hostname: str
    rp_uuid: str
    instance_uuid: str
    project_id: str | None = None
    is_servers_project: bool = False
    """Nova or Placement gave `project_id`, so other projects' bindings on it are evicted."""


@dataclass(frozen=True)
class UsableHandles:
    """The types of attach handle that the caller can give to a guest."""

    types: Sequence[str] = ()
    """Empty allows any."""
    why_no_mdevs: str = ""
    """Why `types` lacks MDEV. It is added to the refusal of a deployable that offers mdevs."""


class NeedsImages(Exception):
    """The caller must look up these groups' bitstreams, outside a transaction, and try again."""

    def __init__(self, groups: Collection[Group]) -> None:
        self.groups = groups


@dataclass(frozen=True)
class _ArqToBind:
    row: sa.Row[Any]
    target: BindTarget
    deployable: StoredDeployable
    request: Request


def bind(
    tx: Transaction,
    targets: Mapping[str, BindTarget],
    images: Images,
    handles: UsableHandles,
    evacuating: Collection[str] = (),
) -> None:
    """Claim a unit for each ARQ on its target's deployable. `targets` is keyed by ARQ UUID.

    No quota refuses the instances in `evacuating`.
    """
    providers = list({target.rp_uuid for target in targets.values()})
    instances = list({target.instance_uuid for target in targets.values()})
    locked_hosts = deployable_store.lock_hosts_of(tx, BY_PROVIDER, providers=providers)
    rows = tx.execute(LOCK_ARQS, {"uuids": list(targets), "instances": instances}).all()
    arqs.require_found(targets, [row.uuid for row in rows])
    groups = _groups_by_arq(rows)
    if any(group.image and group.image not in images for group in groups.values()):
        raise NeedsImages(groups.values())

    loaded = deployable_store.load_locked(tx, locked_hosts, BY_PROVIDER, providers=providers)
    by_provider = {deployable.row.rp_uuid: deployable for deployable in loaded}
    _check_targets(targets.values(), by_provider)
    projects = _projects_by_instance(tx, targets, rows)
    has_earlier_arqs = rows[0].has_earlier_arqs
    if has_earlier_arqs:
        for instance in sorted({t.instance_uuid for t in targets.values() if t.is_servers_project}):
            ownership.evict_other_projects(tx, instance, projects[instance])
        for instance in sorted(instances):
            displacement.free_instance(tx, instance, projects[instance])
        _require_no_units(tx, instances)

    wanted = []
    for row in rows:
        target, group = targets[row.uuid], groups[row.uuid]
        _require_bindable(row, group)
        request = group.request(row.resource_class, images, target.instance_uuid, handles.types)
        wanted.append(_ArqToBind(row, target, by_provider[target.rp_uuid], request))
    try:
        places = _find_places(loaded, wanted, handles)
    except NoRoom:
        # If the quota is in the way too, room would not help.
        for instance in sorted(set(instances) - set(evacuating)):
            own = [[each.request] for each in wanted if each.target.instance_uuid == instance]
            allowance = quota_check.find_allowance(tx, projects[instance])
            quota_search.within_quota(tx, BindRequest("", own), allowance)
        raise

    if has_earlier_arqs:
        # Nova leaves the ARQs of a failed unshelve behind, and would read them with the new ones.
        leftovers = ARQ.instance_uuid.in_(instances) & arqs.FAILED_UNDER_NOVA
        tx.execute(tables.arqs.delete().where(leftovers))

    slots: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    new_claims = []
    for each, place in zip(wanted, places, strict=True):
        instance = each.target.instance_uuid
        owner = Owner(each.row.uuid, instance, projects[instance])
        van = claims.new_van(tx, each.deployable, each.request, place, owner, by_nova=True)
        columns = {"updated_at": tx.now, "hostname": each.target.hostname}
        arq = claims.ClaimedArq(next(slots[instance]), columns, id=each.row.id)
        new_claims.append(claims.Claim(each.deployable, van, arq))
    claims.write(tx, new_claims, evacuating=evacuating)
    if resolved := {r.profile_id for r in rows if nova_choices.has_alternatives(groups[r.uuid])}:
        marked_profiles.record_bind(tx, resolved)


def has_been_on_other_host(tx: Transaction, target: BindTarget) -> bool:
    """Return whether Nova has bound a unit for the instance on another host than the target's."""
    deployable, van = tables.deployables.c, tables.vans.c
    hosts = sa.select(tables.devices.c.host_id).join_from(tables.devices, tables.deployables)
    here = hosts.where(deployable.rp_uuid == target.rp_uuid)
    before = hosts.where(
        van.deployable_id == deployable.id, van.by_nova, van.instance_uuid == target.instance_uuid
    )
    return bool(set(tx.execute(before).scalars()) - set(tx.execute(here).scalars()))


def _groups_by_arq(rows: Sequence[sa.Row[Any]]) -> dict[str, Group]:
    """Return the profile group of each ARQ, by its UUID. Each profile is parsed once."""
    stored = {row.profile_id: row.groups for row in rows}
    parsed = {profile_id: parse_groups(groups) for profile_id, groups in stored.items()}
    return {row.uuid: parsed[row.profile_id][row.group_id] for row in rows}


def _check_targets(
    targets: Collection[BindTarget], by_provider: Mapping[str, StoredDeployable]
) -> None:
    """Raise unless each provider is on the host named, and each instance is on one host."""
    host_ids: dict[str, int] = {}
    for target in targets:
        if target.rp_uuid not in by_provider:
            raise NotFound(f"device_rp_uuid: no deployable has resource provider {target.rp_uuid}.")
        row = by_provider[target.rp_uuid].row
        if not any(same_host(target.hostname, name) for name in (row.hostname, row.node)):
            raise Invalid(
                f"hostname: resource provider {target.rp_uuid} is on {row.hostname}, "
                f"not on {target.hostname}."
            )
        if host_ids.setdefault(target.instance_uuid, row.host_id) != row.host_id:
            raise Invalid(f"hostname: instance {target.instance_uuid} cannot be on two hosts.")


def _projects_by_instance(
    tx: Transaction, targets: Mapping[str, BindTarget], rows: Sequence[sa.Row[Any]]
) -> dict[str, str | None]:
    """Return each instance's project: the one that its target names, or else that of its ARQs."""
    projects: dict[str, str | None] = {}
    for row in rows:
        instance, project = targets[row.uuid].instance_uuid, targets[row.uuid].project_id
        # ARQs that an admin has just made say nothing of whose server it is.
        made_by_admin = tx.caller.sees_all and row.project_id == tx.caller.project_id
        if project is None and made_by_admin and (row.has_earlier_arqs or row.had_units):
            project = projects.get(instance) or ownership.last_project(tx, instance)
        project = project or row.project_id
        if projects.setdefault(instance, project) != project:
            raise Invalid(f"project_id: the requests of instance {instance} must have one project.")
    return projects


def _require_no_units(tx: Transaction, instances: Sequence[str]) -> None:
    """Raise AlreadyBound if any of the instances holds a unit."""
    if held := arqs.list_holding_units(tx, instances):
        raise AlreadyBound(
            f"instance_uuid: instance {held[0].instance_uuid} already has accelerator requests; "
            "bind all of an instance's requests in one PATCH, or delete the old ones first."
        )


def _require_bindable(row: sa.Row[Any], group: Group) -> None:
    """Raise unless the ARQ is unbound, and its group is not meant for a container."""
    if row.state not in (ArqState.INITIAL, ArqState.UNBOUND):
        raise Conflict(f"Accelerator request {row.uuid} is {row.state}; unbind it first.")
    if group.target is AttachTarget.CONTAINER:
        message = f"Cannot bind accelerator request {row.uuid}: {NOT_FOR_CONTAINERS}."
        raise Refused(message, [NOT_FOR_CONTAINERS], fit.Cause.FORM)


def _find_places(
    deployables: Sequence[StoredDeployable], wanted: Sequence[_ArqToBind], handles: UsableHandles
) -> list[Place]:
    """Return a place for each ARQ on its deployable, or raise Refused for one that has none."""
    states = {deployable.row.name: deployable.state() for deployable in deployables}
    groups = [GroupRequest([each.request], [each.deployable.row.name]) for each in wanted]
    # A request that several types can serve was granted the one on offer, as others may have been.
    on_offer = {
        name: replace(s, deployable=assignments.with_type_on_offer(s.assignment, s.deployable))
        for name, s in states.items()
    }
    plans = plan_groups(on_offer, groups)
    if isinstance(plans, NoFit) and on_offer != states:
        plans = plan_groups(states, groups)
    if not isinstance(plans, NoFit):
        return [plan.places[0] for plan in plans]

    refused = wanted[plans.group]
    ((name, refusal),) = plans.refusals.items()
    what = f"Cannot bind accelerator request {refused.row.uuid}"
    error = claims.refusal_error(what, name, refusal)
    offers_mdevs = any(
        offer.handle_type == MDEV and offer.resource_class == refused.request.resource_class
        for offer in states[name].deployable.offers
    )
    if handles.why_no_mdevs and offers_mdevs and refusal.cause is fit.Cause.FORM:
        raise Refused(f"{error} {handles.why_no_mdevs}.", [handles.why_no_mdevs], refusal.cause)
    raise error
