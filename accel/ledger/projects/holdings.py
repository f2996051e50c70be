"""Reads what projects hold: their usage rows that have not ended."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from accel.db.tables import arqs, bindings, usage, vans
from accel.ledger.projects import usage_rows
from accel.ledger.projects.usage_rows import IS_OPEN
from accel.ledger.transaction import Condition, Transaction
from accel.model.sharing.holdings import Holdings, Move
from accel.model.sharing.quota import Units
from accel.model.states import VanState

RELEASE_CHECK_SECONDS = 15
"""For how long after a release a claim waits to learn whether the unit is still open. A slow
cleaning, or a silent host, must not keep the project from its quota."""

USAGE, ARQ, BINDING, VAN = usage.c, arqs.c, bindings.c, vans.c
OF_PROJECTS = USAGE.project_id.in_(sa.bindparam("projects"))
OF_ANY_PROJECT = USAGE.project_id.is_not(None)
IS_CLAIMED = USAGE.van_uuid.in_(sa.bindparam("claimed"))
# Nova and the kubelet release a unit only once its guest or container has gone.
MAY_STILL_BE_OPEN = sa.and_(
    USAGE.ended.between(sa.bindparam("since"), sa.bindparam("until")),
    USAGE.van_uuid == VAN.uuid,
    VAN.state == VanState.RELEASING,
    VAN.unit["handle"].as_string().is_not(None),
    ~VAN.by_nova,
    VAN.request["scheduler"].as_string().is_(None),
)
TOTAL, SOURCE, DESTINATION, RELEASING = range(4)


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
    now = usage_rows.seconds(tx.now)
    recently = {"since": now - RELEASE_CHECK_SECONDS, "until": now + RELEASE_CHECK_SECONDS}
    values = {"projects": [project], "claimed": list(van_uuids), **recently}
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
        USAGE.van_uuid == ARQ.van_uuid, IS_OPEN, ARQ.binding_uuid == uuid
    )
    return [Units(row.resource_class, row.model, row.share) for row in tx.execute(query)]


@functools.cache
def _select(where: Condition, is_claimed: Condition | None = None) -> sa.Select[Any]:
    """Return a SELECT of the totals, both halves of each move, and for a claim the recent releases.

    It is one statement, so that a move or a release which ends meanwhile counts exactly once.
    """
    flag = sa.literal_column("0") if is_claimed is None else sa.case((is_claimed, 1), else_=0)

    def rows(part: int, move: sa.ColumnElement[Any], which: Condition = IS_OPEN) -> sa.Select[Any]:
        return sa.select(
            *USAGE["project_id", "resource_class", "model", "share"],
            flag.label("is_claimed"),
            sa.literal_column(str(part)).label("part"),
            move.label("move"),
        ).where(where, which)

    halves = (
        rows(part, BINDING.replaces).where(
            # A range, as SQLite reads the whole index for IS NOT NULL.
            BINDING.replaces > "",
            ARQ.binding_uuid == binding,
            USAGE.van_uuid == ARQ.van_uuid,
        )
        for part, binding in ((SOURCE, BINDING.replaces), (DESTINATION, BINDING.uuid))
    )
    releases = [] if is_claimed is None else [rows(RELEASING, sa.null(), MAY_STILL_BE_OPEN)]
    units = sa.union_all(*halves, rows(TOTAL, sa.null()), *releases).subquery().c
    keys = units["project_id", "resource_class", "model", "is_claimed", "part", "move"]
    sums = sa.func.sum(units.share).label("cards"), sa.func.count().label("units")
    return sa.select(*keys, *sums).group_by(*keys)


def _to_holdings(rows: Iterable[sa.Row[Any]]) -> Holdings:
    parts: dict[tuple[int, str | None], list[Units]] = defaultdict(list)
    for row in rows:
        parts[row.part, row.move].append(Units(row.resource_class, row.model, row.cards, row.units))
    moves = {m: Move(parts[SOURCE, m], parts[DESTINATION, m]) for _, m in list(parts) if m}
    return Holdings(parts[TOTAL, None], moves, parts[RELEASING, None])
