"""Reads what projects hold: their usage rows that have not ended."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, bindings, usage
from accel.ledger.transaction import Condition, Transaction
from accel.model.sharing.holdings import Holdings, Move
from accel.model.sharing.quota import Units

USAGE, ARQ, BINDING = usage.c, arqs.c, bindings.c
OF_PROJECTS = USAGE.project_id.in_(sa.bindparam("projects"))
OF_ANY_PROJECT = USAGE.project_id.is_not(None)
IS_CLAIMED = USAGE.van_uuid.in_(sa.bindparam("claimed"))
TOTAL, SOURCE, DESTINATION = range(3)


def of_project(tx: Transaction, project: str) -> Holdings:
    return of_projects(tx, [project]).get(project, Holdings())


def of_projects(tx: Transaction, projects: Collection[str] | None = None) -> dict[str, Holdings]:
    """Return the holdings of these projects, or else of all. One that holds nothing is left out."""
    if projects is None:
        rows = tx.execute(_select(OF_ANY_PROJECT))
    else:
        rows = tx.execute(_select(OF_PROJECTS), {"projects": list(projects)})
    by_project = defaultdict(list)
    for row in rows:
        by_project[row.project_id].append(row)
    return {project: _to_holdings(own) for project, own in by_project.items()}


def apart_from_claim(
    tx: Transaction, project: str, van_uuids: Collection[str]
) -> tuple[Holdings, list[Units], Sequence[Units]]:
    """Return what a project holds without these VANs, what they count as, and what they replace.

    The VANs must have been saved.
    """
    values = {"projects": [project], "claimed": list(van_uuids)}
    rows = tx.execute(_select(OF_PROJECTS, IS_CLAIMED), values).all()
    held = _to_holdings(row for row in rows if not row.is_claimed)
    claimed = _to_holdings(row for row in rows if row.is_claimed)
    replaced = [
        units for uuid in claimed.moves.keys() & held.moves for units in held.moves[uuid].source
    ]
    return held, list(claimed.units), replaced


def of_binding(tx: Transaction, uuid: str) -> list[Units]:
    """Return what a binding's units count as."""
    query = sa.select(*USAGE["resource_class", "model", "share"]).where(
        USAGE.van_uuid == ARQ.van_uuid, USAGE.ended.is_(None), ARQ.binding_uuid == uuid
    )
    return [Units(row.resource_class, row.model, row.share) for row in tx.execute(query)]


@functools.cache
def _select(where: Condition, is_claimed: Condition | None = None) -> sa.Select[Any]:
    """Return a SELECT of the totals, and of both halves of each move.

    It is one statement, so that a move which ends meanwhile is in both or in neither.
    """
    flag = sa.literal_column("0") if is_claimed is None else sa.case((is_claimed, 1), else_=0)

    def rows(part: int, move: sa.ColumnElement[Any]) -> sa.Select[Any]:
        return sa.select(
            *USAGE["project_id", "resource_class", "model", "share"],
            flag.label("is_claimed"),
            sa.literal_column(str(part)).label("part"),
            move.label("move"),
        ).where(where, USAGE.ended.is_(None))

    halves = (
        rows(part, BINDING.replaces).where(
            # A range, as SQLite reads the whole index for IS NOT NULL.
            BINDING.replaces > "",
            ARQ.binding_uuid == binding,
            USAGE.van_uuid == ARQ.van_uuid,
        )
        for part, binding in ((SOURCE, BINDING.replaces), (DESTINATION, BINDING.uuid))
    )
    units = sa.union_all(*halves, rows(TOTAL, sa.null())).subquery().c
    keys = units["project_id", "resource_class", "model", "is_claimed", "part", "move"]
    sums = sa.func.sum(units.share).label("cards"), sa.func.count().label("units")
    return sa.select(*keys, *sums).group_by(*keys)


def _to_holdings(rows: Iterable[sa.Row[Any]]) -> Holdings:
    parts: dict[tuple[int, str | None], list[Units]] = defaultdict(list)
    for row in rows:
        parts[row.part, row.move].append(Units(row.resource_class, row.model, row.cards, row.units))
    moves = {move for _, move in parts if move}
    return Holdings(
        parts[TOTAL, None], {m: Move(parts[SOURCE, m], parts[DESTINATION, m]) for m in moves}
    )
