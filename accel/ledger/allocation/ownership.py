"""An instance belongs to one project: that of its requests, for as long as it has any."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, vans
from accel.errors import Conflict
from accel.ledger import deployable_store
from accel.ledger.allocation import releases
from accel.ledger.allocation.arqs import lock as lock_requests
from accel.ledger.deployable_store import Owner
from accel.ledger.transaction import Transaction

ARQ = arqs.c
# The first row decides, if an earlier release let two projects in: Nova's, or else the oldest.
REQUESTS = (
    sa.select(ARQ.uuid, ARQ.instance_uuid, ARQ.project_id)
    .where(ARQ.instance_uuid.in_(sa.bindparam("instances")))
    .order_by(ARQ.binding_uuid.is_not(None), ARQ.id)
)
LAST_BOUND_BY_NOVA = (
    sa.select(vans.c.project_id)
    .where(vans.c.instance_uuid == sa.bindparam("instance"), vans.c.by_nova)
    .order_by(vans.c.id.desc())
    .limit(1)
)


@dataclass(frozen=True)
class SharedInstance:
    """One that has requests of several projects, as releases before this rule allowed."""

    uuid: str
    projects: Sequence[str | None]
    """The one that it is taken to belong to comes first."""


def require_same_project(tx: Transaction, owners: Sequence[Owner]) -> None:
    """Refuse unless each owner's instance is its project's, going by the other requests."""
    instances = {owner.instance_uuid for owner in owners if owner.instance_uuid}
    known = _owners(tx, instances, ignored={owner.arq_uuid for owner in owners})
    for owner in owners:
        if known.get(owner.instance_uuid or "", owner.project_id) != owner.project_id:
            raise _refusal(owner.instance_uuid)


def _refusal(instance: str | None) -> Conflict:
    return Conflict(
        f"Instance {instance} belongs to another project; "
        "use that project's credentials, or another instance's UUID."
    )


def project_for_binding(tx: Transaction, instance: str, of_server: str | None) -> str | None:
    """The project that a new binding gets. `of_server` is Nova's word, if it has the instance.

    An admin binds for the instance's project. Anyone else must be in it.
    """
    caller = tx.caller
    project = of_server or _owners(tx, [instance]).get(instance, caller.project_id)
    if not (caller.sees_all or project == caller.project_id):
        raise _refusal(instance)
    return project


def last_project(tx: Transaction, instance: str) -> str | None:
    """An evacuation deletes the server's requests before it binds, but their VANs remain."""
    return (
        _owners(tx, [instance]).get(instance)
        or tx.execute(LAST_BOUND_BY_NOVA, {"instance": instance}).scalar()
    )


def evict_other_projects(tx: Transaction, instance: str, project: str | None) -> None:
    """Release the bindings that other projects have on a server of this one.

    Nova's requests are the server's own, even if they are stored under an admin's project.
    As after any release, the agent leaves a unit alone for as long as a guest has it open.
    """
    others = ARQ.binding_uuid.is_not(None) & ARQ.project_id.is_distinct_from(project)
    rows = lock_requests(tx, (ARQ.instance_uuid == instance) & others)
    releases.force_delete_locked(tx, rows, "arq.evicted")


def release_server(tx: Transaction, instance: str, project: str) -> None:
    """Delete all of a server's requests, or none. Other projects' attachments do not stop it."""
    evict_other_projects(tx, instance, project)
    releases.delete_instance_arqs(tx, instance)


def list_nova_arq_projects(
    tx: Transaction, instances: Collection[str]
) -> dict[str, set[str | None]]:
    """The projects under which each instance's requests from Nova are recorded."""
    found: dict[str, set[str | None]] = defaultdict(set)
    for row in tx.execute(REQUESTS.where(ARQ.binding_uuid.is_(None)), {"instances": [*instances]}):
        found[row.instance_uuid].add(row.project_id)
    return found


def reassign_nova_arqs(tx: Transaction, instance: str, project: str) -> None:
    """Give a server's project the requests from Nova that were recorded under an admin's."""
    wrong = ARQ.binding_uuid.is_(None) & ARQ.project_id.is_distinct_from(project)
    rows = lock_requests(tx, (ARQ.instance_uuid == instance) & wrong)
    for row in rows:
        tx.execute(arqs.update().where(ARQ.id == row.id).values(project_id=project))
        named = {"arq_uuid": row.uuid, "van_uuid": row.van_uuid, "hostname": row.hostname}
        tx.record_event("arq.reassigned", instance_uuid=instance, project_id=project, **named)
    for row in (each for each in rows if each.van_uuid):
        (account,) = deployable_store.load(
            tx, deployable_store.BY_PROVIDER, providers=[row.rp_uuid]
        )
        van = account.vans[row.van_uuid]
        account.reassign_van(replace(van, owner=replace(van.owner, project_id=project)), None)
        account.increment_generation()  # Its agent keeps track of whose data a card holds.


def list_shared_instances(tx: Transaction) -> list[SharedInstance]:
    several = sa.func.count(sa.func.coalesce(ARQ.project_id, "").distinct()) > 1
    query = sa.select(ARQ.instance_uuid).where(ARQ.instance_uuid.is_not(None))
    shared = query.group_by(ARQ.instance_uuid).having(several)
    projects: dict[str, dict[str | None, None]] = defaultdict(dict)
    for row in _requests(tx, tx.execute(shared).scalars().all()):
        projects[row.instance_uuid][row.project_id] = None
    return [SharedInstance(uuid, list(found)) for uuid, found in sorted(projects.items())]


def _owners(
    tx: Transaction, instances: Collection[str], ignored: Collection[str | None] = ()
) -> dict[str, str | None]:
    owners: dict[str, str | None] = {}
    for row in _requests(tx, instances):
        if row.uuid not in ignored:
            owners.setdefault(row.instance_uuid, row.project_id)
    return owners


def _requests(tx: Transaction, instances: Collection[str]) -> Sequence[sa.Row[Any]]:
    return tx.execute(REQUESTS, {"instances": list(instances)}).all()
