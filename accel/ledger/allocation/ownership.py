"""Keeps an instance in one project: that of its ARQs, for as long as it has any."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, bindings, vans
from accel.errors import Conflict
from accel.ledger import deployable_store
from accel.ledger.allocation import releases, self_service
from accel.ledger.allocation.arqs import lock as lock_arqs
from accel.ledger.deployable_store import Owner, StoredDeployable
from accel.ledger.transaction import Transaction

ARQ = arqs.c
# The first row decides, if an earlier release let two projects in: Nova's, or else the oldest.
ARQS_OF_INSTANCES = (
    sa.select(ARQ.uuid, ARQ.instance_uuid, ARQ.project_id, bindings.c.self_service)
    .select_from(arqs.outerjoin(bindings, bindings.c.uuid == ARQ.binding_uuid))
    .where(ARQ.instance_uuid.in_(sa.bindparam("instances")))
    .order_by(ARQ.binding_uuid.is_not(None), ARQ.id)
)
LAST_BOUND_BY_NOVA = (
    sa.select(vans.c.project_id)
    .where(vans.c.instance_uuid == sa.bindparam("instance"), vans.c.by_nova)
    .order_by(vans.c.id.desc())
    .limit(1)
)
LAST_BINDING = (
    sa.select(bindings.c.project_id)
    .where(bindings.c.instance_uuid == sa.bindparam("instance"))
    .order_by(bindings.c.id.desc())
    .limit(1)
)


@dataclass(frozen=True)
class SharedInstance:
    """An instance with ARQs of several projects, as earlier releases allowed."""

    uuid: str
    projects: Sequence[str | None]
    """The first is the one that it is taken to belong to."""


def require_same_project(tx: Transaction, owners: Sequence[Owner]) -> None:
    """Raise Conflict if an owner's instance has other ARQs that are another project's."""
    instances = {owner.instance_uuid for owner in owners if owner.instance_uuid}
    known = _projects_by_instance(tx, instances, ignored={owner.arq_uuid for owner in owners})
    for owner in owners:
        if known.get(owner.instance_uuid or "", owner.project_id) != owner.project_id:
            raise _other_project_error(owner.instance_uuid)


def _other_project_error(instance: str | None) -> Conflict:
    return Conflict(
        f"Instance {instance} belongs to another project; "
        "bind for that project, or use another instance's UUID."
    )


def project_for_binding(
    tx: Transaction, instance: str, servers_project: str | None, asked: str | None = None
) -> str | None:
    """Return the project that a new binding gets: Nova's for the server, or else the instance's.

    Raise Conflict if the caller binds for another, and TakenByMember if only members are in its
    way. The API has checked the caller's right to the project that it `asked` for.
    """
    claimed = self_service.claimed_project(tx, asked)
    if servers_project and claimed not in (None, servers_project):
        raise _other_project_error(instance)
    claimed = servers_project or claimed
    is_vouched = bool(servers_project) or not tx.caller.self_service
    rows = _list_arqs(tx, [instance])
    if not rows:
        # A member must not take an instance that waits in the queue, or is between two bindings.
        last = None if is_vouched else tx.execute(LAST_BINDING, {"instance": instance}).scalar()
        if last not in (None, claimed):
            raise _other_project_error(instance)
        return claimed or tx.caller.project_id
    project: str | None = rows[0].project_id
    if is_vouched and claimed != project and all(row.self_service for row in rows):
        if claimed is None:
            raise self_service.unvouched_error(rows[0])
        raise self_service.TakenByMember(claimed, instance=instance)
    if claimed not in (None, project):
        raise _other_project_error(instance)
    return project


def last_project(tx: Transaction, instance: str) -> str | None:
    """Return the project of the instance's ARQs, or else of the last VAN that Nova bound for it.

    An evacuation deletes the server's ARQs before it binds, but their VANs remain.
    """
    return (
        _vouched_project(tx, instance)
        or tx.execute(LAST_BOUND_BY_NOVA, {"instance": instance}).scalar()
    )


def require_guest_of(tx: Transaction, guest: str, project: str | None) -> None:
    """Raise Conflict if a guest's UUID is that of another project's instance."""
    if _vouched_project(tx, guest) not in (None, project):
        raise _other_project_error(guest)


def _vouched_project(tx: Transaction, instance: str) -> str | None:
    """Return the project of the instance's ARQs, apart from members', who may name any UUID."""
    rows = _list_arqs(tx, [instance])
    return next((row.project_id for row in rows if not row.self_service), None)


def evict_other_projects(tx: Transaction, instance: str, project: str | None) -> None:
    """Release the bindings that other projects have on a server of this project.

    Nova's ARQs are the server's own, even if they are stored under an admin's project.
    As after any release, the agent leaves a unit alone for as long as a guest has it open.
    """
    others = ARQ.binding_uuid.is_not(None) & ARQ.project_id.is_distinct_from(project)
    rows = lock_arqs(tx, (ARQ.instance_uuid == instance) & others)
    releases.force_delete_locked(tx, rows, "arq.evicted")


def release_server(tx: Transaction, instance: str, project: str) -> None:
    """Delete all of a server's ARQs, or none. Other projects' attachments do not stop it."""
    evict_other_projects(tx, instance, project)
    releases.delete_instance_arqs(tx, instance)


def list_nova_arq_projects(
    tx: Transaction, instances: Collection[str]
) -> dict[str, set[str | None]]:
    """Return, by instance, the projects under which the ARQs that Nova bound are stored."""
    found: dict[str, set[str | None]] = defaultdict(set)
    from_nova = ARQS_OF_INSTANCES.where(ARQ.binding_uuid.is_(None))
    for row in tx.execute(from_nova, {"instances": [*instances]}):
        found[row.instance_uuid].add(row.project_id)
    return found


def reassign_nova_arqs(tx: Transaction, instance: str, project: str) -> None:
    """Move to the server's project those ARQs from Nova, and their VANs, that another has."""
    wrong = ARQ.binding_uuid.is_(None) & ARQ.project_id.is_distinct_from(project)
    rows = lock_arqs(tx, (ARQ.instance_uuid == instance) & wrong)
    for row in rows:
        tx.execute(arqs.update().where(ARQ.id == row.id).values(project_id=project))
        named = {"arq_uuid": row.uuid, "van_uuid": row.van_uuid, "hostname": row.hostname}
        tx.record_event("arq.reassigned", instance_uuid=instance, project_id=project, **named)
    for row in rows:
        if row.van_uuid:
            deployable = change_van_owner(tx, row, project_id=project)
            deployable.increment_generation()  # Its agent keeps track of whose data a card holds.


def change_van_owner(tx: Transaction, arq: sa.Row[Any], **changes: str) -> StoredDeployable:
    """Change these fields of the `Owner` of a locked ARQ's VAN, and return its deployable."""
    (deployable,) = deployable_store.load(tx, deployable_store.BY_PROVIDER, providers=[arq.rp_uuid])
    van = deployable.vans[arq.van_uuid]
    deployable.reassign_van(replace(van, owner=replace(van.owner, **changes)), None)
    return deployable


def list_shared_instances(tx: Transaction) -> list[SharedInstance]:
    """Return the instances that have ARQs of more than one project."""
    several = sa.func.count(sa.func.coalesce(ARQ.project_id, "").distinct()) > 1
    query = sa.select(ARQ.instance_uuid).where(ARQ.instance_uuid.is_not(None))
    shared = query.group_by(ARQ.instance_uuid).having(several)
    projects: dict[str, dict[str | None, None]] = defaultdict(dict)
    for row in _list_arqs(tx, tx.execute(shared).scalars().all()):
        projects[row.instance_uuid][row.project_id] = None
    return [SharedInstance(uuid, list(found)) for uuid, found in sorted(projects.items())]


def _projects_by_instance(
    tx: Transaction, instances: Collection[str], ignored: Collection[str | None]
) -> dict[str, str | None]:
    """Return the project of each instance that has ARQs, not counting those in `ignored`."""
    owners: dict[str, str | None] = {}
    for row in _list_arqs(tx, instances):
        if row.uuid not in ignored:
            owners.setdefault(row.instance_uuid, row.project_id)
    return owners


def _list_arqs(tx: Transaction, instances: Collection[str]) -> Sequence[sa.Row[Any]]:
    return tx.execute(ARQS_OF_INSTANCES, {"instances": list(instances)}).all()
