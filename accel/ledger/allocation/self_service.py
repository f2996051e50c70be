"""Records who made a binding, and keeps members to the bindings that members made."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from accel.db.tables import bindings
from accel.errors import Conflict, Forbidden
from accel.ledger.transaction import Transaction
from accel.model.records import Caller
from accel.model.states import BindingState

BINDING = bindings.c


class TakenByMember(Conflict):
    """Members of another project have taken a UUID that the caller has the better right to.

    `displacement.retry_displacing` gives their bindings other UUIDs.
    """

    def __init__(self, project: str | None, *, instance: str = "", binding: str = "") -> None:
        super().__init__(f"Another project's members keep using {instance or binding}; try again.")
        self.project, self.instance, self.binding = project, instance, binding


def unit_owner(caller: Caller, instance: str) -> str:
    """Return the name under which units may share an IOMMU group: as a rule, their instance's.

    A member may name any instance, so its project is part of that name.
    """
    return f"{caller.project_id}/{instance}" if caller.self_service else instance


def claimed_project(tx: Transaction, asked: str | None) -> str | None:
    """Return the project that the caller binds for, or None for an admin who does not say."""
    return asked or (None if tx.caller.sees_all else tx.caller.project_id)


def require_not_taken(
    tx: Transaction, rows: Iterable[sa.Row[Any]], asked: str | None, *, is_move: bool
) -> None:
    """Raise TakenByMember if members of another project made one of these bindings.

    The rows are those that have the UUID of the caller's new binding.
    """
    project = claimed_project(tx, asked)
    for row in rows:
        if tx.caller.self_service or not row.self_service:
            continue
        if project not in (None, row.project_id):
            raise TakenByMember(project, binding=row.uuid)
        if not (project or is_move or row.state == BindingState.RELEASED):
            raise unvouched_error(row)


def unvouched_error(row: sa.Row[Any]) -> Conflict:
    """Return the refusal of an admin who names no project, where only members' word gives one."""
    return Conflict(
        f"project_id: members of project {row.project_id} have bound instance "
        f"{row.instance_uuid}, and may name any UUID; say which project you bind for."
    )


def maker_columns(tx: Transaction, replaces: str | None) -> dict[str, object]:
    """Return the columns that say who made a new binding. A move keeps those of the old one."""
    if replaces:
        old = sa.select(BINDING.self_service, BINDING.bound_by).where(BINDING.uuid == replaces)
        return tx.execute(old).one()._asdict()
    bound_by = tx.caller.project_id if tx.caller.is_service else None
    return {"self_service": tx.caller.self_service, "bound_by": bound_by}


def has_bindings(tx: Transaction) -> bool:
    """Return whether members of the caller's project have a binding that is not released."""
    own = tx.visible(bindings) & BINDING.self_service & BINDING.released_at.is_(None)
    return tx.execute(sa.select(BINDING.id).where(own).limit(1)).first() is not None


def require_own(tx: Transaction, uuids: Iterable[str | None]) -> None:
    """If the caller is a member, raise Forbidden unless members made all these bindings."""
    if not tx.caller.self_service:
        return
    others = BINDING.uuid.in_(set(uuids)) & tx.visible(bindings) & ~BINDING.self_service
    if uuid := tx.execute(sa.select(BINDING.uuid).where(others).limit(1)).scalar():
        raise Forbidden(
            f"Binding {uuid} was made by an admin or a service, such as Kubernetes, "
            "so a member cannot release or extend it."
        )
