"""Frees a UUID that members have taken, for the project that has the better right to it.

Members choose their UUIDs, and nobody vouches for them. Nova, a service or an admin may later claim
the same instance, or binding, for another project. The members' bindings then get new UUIDs, and
keep their units: a release would erase drives, perhaps because an admin mistyped a project.
"""

from collections.abc import Callable
from typing import TypeVar
from uuid import uuid4

import sqlalchemy as sa

from accel.db import tables
from accel.ledger.allocation import arqs, dequeue, ownership
from accel.ledger.allocation.arqs import ARQ
from accel.ledger.allocation.self_service import BINDING, TakenByMember
from accel.ledger.transaction import Condition, Ledger, Transaction

T = TypeVar("T")

MAX_ROUNDS = 10


def retry_displacing(ledger: Ledger, claim: Callable[[], T]) -> T:
    """Call `claim`. Each time that members' bindings are in its way, displace them and retry."""
    for _ in range(MAX_ROUNDS):
        try:
            return claim()
        except TakenByMember as taken:
            if taken.instance:
                ledger.write(free_instance, taken.instance, taken.project)
            else:
                ledger.write(_free_binding_uuid, taken.binding, taken.project)
    return claim()


def free_instance(tx: Transaction, instance: str, project: str | None) -> None:
    """Give a new instance UUID to what other projects' members have bound to this one."""
    theirs = sa.select(BINDING.uuid).where(BINDING.instance_uuid == instance, _of_others(project))
    rows = arqs.lock(tx, ARQ.binding_uuid.in_(theirs))
    if not rows:
        return
    new_instance = str(uuid4())
    new = {"instance_uuid": new_instance, "updated_at": tx.now}
    projects = {row.binding_uuid: row.project_id for row in rows}
    tx.execute(tables.arqs.update().where(ARQ.id.in_([row.id for row in rows])), new)
    tx.execute(tables.bindings.update().where(BINDING.uuid.in_(projects)), new)
    for row in rows:
        if row.van_uuid:
            ownership.change_van_owner(tx, row, instance_uuid=new_instance)
    detail = f"its instance is now {new_instance}"
    for uuid, its_project in projects.items():
        named = {"subject": uuid, "instance_uuid": instance, "project_id": its_project}
        tx.record_event("binding.displaced", detail=detail, **named)


def _free_binding_uuid(tx: Transaction, uuid: str, project: str | None) -> None:
    """Give a new UUID to the binding that has this one, if another project's member made it."""
    rows = arqs.lock(tx, ARQ.binding_uuid == uuid)
    this = (BINDING.uuid == uuid) & _of_others(project)
    query = sa.select(BINDING.instance_uuid, BINDING.project_id).where(this).with_for_update()
    binding = tx.execute(query).first()
    if binding is None:
        return
    dequeue.end_holds(tx, [uuid])
    new = str(uuid4())
    its_arqs = tables.arqs.update().where(ARQ.id.in_([row.id for row in rows]))
    tx.execute(its_arqs, {"binding_uuid": None})  # The foreign key does not follow an update.
    tx.execute(tables.bindings.update().where(this), {"uuid": new, "updated_at": tx.now})
    tx.execute(its_arqs, {"binding_uuid": new})
    queued = tables.queue.update().where(tables.queue.c.binding_uuid == uuid)
    tx.execute(queued, {"binding_uuid": new})
    tx.execute(tables.bindings.update().where(BINDING.replaces == uuid), {"replaces": new})
    detail = f"its UUID is now {new}"
    tx.record_event("binding.displaced", subject=uuid, detail=detail, **binding._asdict())


def _of_others(project: str | None) -> Condition:
    return BINDING.self_service & BINDING.project_id.is_distinct_from(project)
