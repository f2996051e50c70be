"""Stores each project's quota, and reads it with what the project holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.json_columns import parsed
from accel.db.tables import offer_classes, quotas
from accel.errors import Invalid, NotFound
from accel.ledger import paging
from accel.ledger.projects import holdings
from accel.ledger.transaction import Transaction
from accel.model.records import Page, Paging
from accel.model.sharing.holdings import Holdings
from accel.model.sharing.quota import Quota, Units

IS_OF_PROJECT = quotas.c.project_id == sa.bindparam("project")
OF_PROJECT = sa.select(parsed(quotas.c.quota, Quota)).where(IS_OF_PROJECT)
LOCK = OF_PROJECT.with_for_update()
ROWS = sa.select(*quotas.c["id", "project_id"], parsed(quotas.c.quota, Quota))


@dataclass(frozen=True)
class QuotaUse:
    """What a project holds, with its quota if it has one."""

    project_id: str
    quota: Quota | None
    held: Holdings


def find(tx: Transaction, project: str | None) -> Quota | None:
    """Return the project's quota, or None if it has none."""
    found: Quota | None = tx.execute(OF_PROJECT, {"project": project}).scalar()
    return found


def lock(tx: Transaction, project: str) -> Quota | None:
    """Like `find`, and keep the project's other claims waiting. Lock any hosts first."""
    found: Quota | None = tx.execute(LOCK, {"project": project}).scalar()
    return found


def get(tx: Transaction, project: str) -> QuotaUse:
    """Return a project's quota and holdings. Raise NotFound if the caller can see no such quota."""
    if not (found := _with_holdings(tx, tx.execute(_visible(tx, project)).all())):
        raise _not_found(project)
    return found[0]


def list_page(tx: Transaction, wanted: Paging) -> Page[QuotaUse]:
    """Return a page of the quotas that the caller may see."""
    if wanted.marker and not wanted.marker.isdecimal():
        raise Invalid("marker: for quotas, a marker is the number that the last page's `next` has.")
    return paging.read_page(tx, _visible(tx), quotas, wanted, lambda rows: _with_holdings(tx, rows))


def list_projects(tx: Transaction) -> list[QuotaUse]:
    """Return, by name, the projects that the caller may see and that have a quota or any unit."""
    own = None if tx.caller.sees_all else [tx.caller.project_id or ""]
    held = holdings.of_projects(tx, own)
    found = {row.project_id: row.quota for row in tx.execute(_visible(tx))}
    return [QuotaUse(p, found.get(p), held.get(p, Holdings())) for p in sorted({*found, *held})]


def list_offered(tx: Transaction) -> set[Units]:
    """Return a unit of each class and model that the fleet has had."""
    model = offer_classes.c.offer["product_name"].as_string().label("model")
    rows = tx.execute(sa.select(offer_classes.c.resource_class, model))
    return {Units(row.resource_class, row.model or row.resource_class, cards=1) for row in rows}


def update(
    tx: Transaction, project: str, changes: Mapping[str, object], *, merge: bool
) -> QuotaUse:
    """Set a project's quota to these keys, or with `merge` change only them. No unit is taken."""
    old = lock(tx, project)
    new = (old if old and merge else Quota()).with_changes(changes)
    if old is None:
        tx.execute(quotas.insert(), {"project_id": project, "quota": codec.dump(new)})
    elif new != old:
        tx.execute(
            quotas.update().where(IS_OF_PROJECT), {"project": project, "quota": codec.dump(new)}
        )
    if new != old:
        pairs = (f"{key}={str(value).lower()}" for key, value in new.values().items())
        tx.record_event("quota.set", project_id=project, detail=" ".join(pairs))
    return QuotaUse(project, new, holdings.of_project(tx, project))


def delete(tx: Transaction, project: str) -> None:
    """Delete a project's quota, which ends its limits and its self-service."""
    if not tx.execute(quotas.delete().where(IS_OF_PROJECT), {"project": project}).rowcount:
        raise _not_found(project)
    tx.record_event("quota.deleted", project_id=project)


def _visible(tx: Transaction, project: str | None = None) -> sa.Select[Any]:
    return ROWS.where(tx.visible(quotas), paging.filter_by((quotas.c.project_id, project)))


def _with_holdings(tx: Transaction, rows: Sequence[sa.Row[Any]]) -> list[QuotaUse]:
    held = holdings.of_projects(tx, [row.project_id for row in rows]) if rows else {}
    return [QuotaUse(r.project_id, r.quota, held.get(r.project_id, Holdings())) for r in rows]


def _not_found(project: str) -> NotFound:
    return NotFound(f"Project {project} has no quota.")
