"""Writes every claim, and plans those on deployables that the caller chose: all or nothing."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from accel.db import tables
from accel.errors import AlreadyBound, Conflict, Invalid, LacksTraits, NoRoom, NotFound, Refused
from accel.ledger import deployable_store
from accel.ledger.allocation import arqs, ownership
from accel.ledger.deployable_store import Owner, StoredDeployable, Van
from accel.ledger.transaction import Transaction
from accel.model.hardware import Place
from accel.model.hostnames import same_host
from accel.model.profiles import ATTACH_TARGET, AttachTarget, Group, Images, Request, parse_groups
from accel.model.scheduling import fit
from accel.model.scheduling.planner import NoFit, plan_groups
from accel.model.scheduling.state import GroupRequest
from accel.model.states import ArqState

NOT_FOR_CONTAINERS = (
    f"its group has {ATTACH_TARGET}=container, and a PATCH binds for a VM; "
    "use another profile, or POST /v2/bindings"
)
EARLIER = tables.arqs.alias()
# Subqueries, as a join would lock the profile too.
LOCK_REQUESTS = (
    sa.select(
        *arqs.ARQ["id", "uuid", "state", "resource_class", "project_id", "profile_id", "group_id"],
        sa.select(tables.profiles.c.groups)
        .where(tables.profiles.c.id == arqs.ARQ.profile_id)
        .label("groups"),
        sa.exists()
        .where(EARLIER.c.instance_uuid.in_(sa.bindparam("instances")))
        .label("has_earlier"),
        sa.exists()
        .where(tables.vans.c.instance_uuid.in_(sa.bindparam("instances")))
        .label("had_units"),
    )
    .where(arqs.BY_UUID)
    .order_by(arqs.ARQ.id)
    .with_for_update()
)


@dataclass(frozen=True)
class BindTarget:
    hostname: str
    rp_uuid: str
    instance_uuid: str
    project_id: str | None = None
    is_servers_project: bool = False
    """Nova or Placement gave `project_id`, so no other project's requests can stand in the way."""


@dataclass(frozen=True)
class Claim:
    """One unit for one request."""

    account: StoredDeployable
    request: Request
    place: Place
    owner: Owner
    slot: int
    columns: Mapping[str, object]
    """The request's other columns. With `arq`, its id, it exists; without, it is added."""
    adopting: Van | None = None


class NeedsImages(Exception):
    """They are looked up outside a transaction."""

    def __init__(self, groups: Collection[Group]) -> None:
        self.groups = groups


def write(tx: Transaction, claims: Sequence[Claim], *, by_nova: bool = False) -> list[str]:
    """Write the VANs and their requests, unless an instance is another project's.

    The caller holds the hosts' locks. Returns the VANs' UUIDs.
    """
    rows = []
    for each in claims:
        van = each.account.claim(
            each.request, each.place, each.owner, by_nova=by_nova, adopting=each.adopting
        )
        bound = bound_columns(each.account, van, each.owner, each.slot)
        rows.append({**bound, **each.columns, "project_id": each.owner.project_id})
    tx.flush()
    tx.execute(arqs.CHANGE if "arq" in rows[0] else arqs.ADD, rows)
    # Checked last, as first claims on different hosts share no lock. They do share slot 0, whose
    # unique key makes the later one wait for the earlier, so the check sees that one's requests.
    # An admin's move only replaces what the instance has.
    owners = [c.owner for c in claims if not (c.columns.get("incoming") and tx.caller.sees_all)]
    ownership.require_same_project(tx, owners)
    return [str(row["van_uuid"]) for row in rows]


def bind(
    tx: Transaction,
    targets: Mapping[str, BindTarget],
    images: Images,
    handle_types: Sequence[str] = (),
) -> None:
    """Bind each request, by its UUID, to its target. Empty `handle_types` allow any."""
    providers = list({target.rp_uuid for target in targets.values()})
    instances = list({target.instance_uuid for target in targets.values()})
    locked = deployable_store.lock_hosts_of(tx, deployable_store.BY_PROVIDER, providers=providers)
    rows = tx.execute(LOCK_REQUESTS, {"uuids": list(targets), "instances": instances}).all()
    arqs.require_found(targets, [row.uuid for row in rows])
    written = {row.profile_id: row.groups for row in rows}
    parsed = {profile: parse_groups(text) for profile, text in written.items()}
    groups = {row.uuid: parsed[row.profile_id][row.group_id] for row in rows}
    if any(group.image and group.image not in images for group in groups.values()):
        raise NeedsImages(groups.values())

    loaded = deployable_store.load_locked(
        tx, locked, deployable_store.BY_PROVIDER, providers=providers
    )
    found = {account.row.rp_uuid: account for account in loaded}
    homes: dict[str, int] = {}
    for target in targets.values():
        host = _check_target(target, found.get(target.rp_uuid)).row.host_id
        if homes.setdefault(target.instance_uuid, host) != host:
            raise Invalid(f"hostname: instance {target.instance_uuid} cannot be on two hosts.")
    projects = _projects(tx, targets, rows)
    if rows[0].has_earlier:
        _require_no_earlier(tx, targets, projects)
    for row in rows:
        if row.state not in (ArqState.INITIAL, ArqState.UNBOUND):
            raise Conflict(f"Accelerator request {row.uuid} is {row.state}; unbind it first.")
        if groups[row.uuid].target is AttachTarget.CONTAINER:
            message = f"Cannot bind accelerator request {row.uuid}: {NOT_FOR_CONTAINERS}."
            raise Refused(message, [NOT_FOR_CONTAINERS], fit.Cause.FORM)

    requests = [
        groups[row.uuid].request(
            row.resource_class, images, targets[row.uuid].instance_uuid, handle_types
        )
        for row in rows
    ]
    chosen = [found[targets[row.uuid].rp_uuid] for row in rows]
    outcome = plan_groups(
        {account.row.name: account.state() for account in found.values()},
        [
            GroupRequest([r], [account.row.name])
            for r, account in zip(requests, chosen, strict=True)
        ],
    )
    if isinstance(outcome, NoFit):
        ((name, refusal),) = outcome.refusals.items()
        raise refusal_error(
            f"Cannot bind accelerator request {rows[outcome.group].uuid}", name, refusal
        )

    # Nova leaves the requests of a failed unshelve behind, and would trip over them now.
    if rows[0].has_earlier:
        columns = tables.arqs.c
        failed = (columns.state == ArqState.BIND_FAILED) & columns.binding_uuid.is_(None)
        tx.execute(tables.arqs.delete().where(columns.instance_uuid.in_(homes), failed))

    slots: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    claims = []
    for row, request, account, choice in zip(rows, requests, chosen, outcome, strict=True):
        instance = targets[row.uuid].instance_uuid
        owner, slot = Owner(row.uuid, instance, projects[instance]), next(slots[instance])
        named = {"arq": row.id, "updated_at": tx.now, "hostname": targets[row.uuid].hostname}
        claims.append(Claim(account, request, choice.places[0], owner, slot, named))
    write(tx, claims, by_nova=True)


def _projects(
    tx: Transaction, targets: Mapping[str, BindTarget], rows: Sequence[sa.Row[Any]]
) -> dict[str, str | None]:
    """Each instance's project: the one given, or else that of the requests."""
    projects: dict[str, str | None] = {}
    for row in rows:
        instance, project = targets[row.uuid].instance_uuid, targets[row.uuid].project_id
        # Requests that an admin has just made say nothing of whose server it is.
        by_admin = tx.caller.sees_all and row.project_id == tx.caller.project_id
        if project is None and by_admin and (row.has_earlier or row.had_units):
            project = projects.get(instance) or ownership.last_project(tx, instance)
        project = project or row.project_id
        if projects.setdefault(instance, project) != project:
            raise Invalid(f"project_id: the requests of instance {instance} must have one project.")
    return projects


def _require_no_earlier(
    tx: Transaction, targets: Mapping[str, BindTarget], projects: Mapping[str, str | None]
) -> None:
    for instance in sorted({t.instance_uuid for t in targets.values() if t.is_servers_project}):
        ownership.evict_other_projects(tx, instance, projects[instance])
    for earlier in arqs.list_holding_units(tx, projects):
        raise AlreadyBound(
            f"instance_uuid: instance {earlier.instance_uuid} already has accelerator requests; "
            "bind all of an instance's requests in one PATCH, or delete the old ones first."
        )


def bound_columns(
    account: StoredDeployable, van_uuid: str, owner: Owner, slot: int
) -> dict[str, object]:
    """What a claim writes on its request."""
    return {
        "state": ArqState.BIND_STARTED,
        "instance_uuid": owner.instance_uuid,
        "project_id": owner.project_id,
        "slot": slot,
        "host_id": account.row.host_id,
        "hostname": account.row.hostname,
        "rp_uuid": account.row.rp_uuid,
        "van_uuid": van_uuid,
    }


def refusal_error(what: str, deployable: str, refusal: fit.Refusal) -> Refused:
    kinds = {fit.Cause.TRAITS: LacksTraits, fit.Cause.MODE: NoRoom, fit.Cause.FULL: NoRoom}
    kind = kinds.get(refusal.cause, Refused)
    reason = f"{deployable}: {refusal.text(for_admin=False)}"  # Nova passes it on to the tenant.
    return kind(f"{what} on {reason}.", [reason], refusal.cause)


def _check_target(target: BindTarget, account: StoredDeployable | None) -> StoredDeployable:
    if account is None:
        raise NotFound(f"device_rp_uuid: no deployable has resource provider {target.rp_uuid}.")
    if not any(same_host(target.hostname, n) for n in (account.row.hostname, account.row.node)):
        raise Invalid(
            f"hostname: resource provider {target.rp_uuid} is on {account.row.hostname}, "
            f"not on {target.hostname}."
        )
    return account
