"""Reads the moves that are neither confirmed nor reverted, and so hold units on two hosts."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import sqlalchemy as sa

from accel.db.tables import bindings
from accel.ledger.allocation.bindings import BINDING, MOVING_FROM
from accel.ledger.transaction import Transaction
from accel.model.states import BindingState, worst_binding_state

OLD_AFTER = timedelta(hours=1)

REPLACEMENTS = (
    sa.select(
        *BINDING["instance_uuid", "project_id", "hostname", "created_at", "state"], MOVING_FROM
    ).where(BINDING.replaces > "")  # A range, as SQLite reads the whole index for IS NOT NULL.
)


@dataclass(frozen=True)
class OpenMove:
    instance_uuid: str
    project_id: str | None
    source: str
    """Empty if an earlier release of accel has pruned its released binding there."""
    destination: str
    started_at: datetime
    state: BindingState
    """The worst of its bindings at the destination."""
    is_old: bool
    """It has been open for longer than `OLD_AFTER`."""


def list_open(tx: Transaction, hostnames: Collection[str]) -> list[OpenMove]:
    """Return the moves from or to these hosts that the caller may see, oldest first."""
    rows = tx.execute(REPLACEMENTS.where(tx.visible(bindings)))
    found: dict[str, OpenMove] = {}
    for row in sorted(rows, key=lambda each: each.created_at):
        first = found.get(row.instance_uuid) or OpenMove(
            row.instance_uuid,
            row.project_id,
            row.moving_from or "",
            row.hostname,
            row.created_at,
            BindingState.BOUND,
            tx.now - row.created_at > OLD_AFTER,
        )
        state = worst_binding_state([first.state, row.state])
        found[row.instance_uuid] = replace(first, state=state)
    names = set(hostnames)
    return [each for each in found.values() if names & {each.source, each.destination}]
