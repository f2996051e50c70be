"""Writes the usage rows: one for each period in which a project held a unit.

The rows that have not ended are what each project holds now, which is what quotas limit.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from accel.db.tables import usage
from accel.ledger.transaction import Transaction

IS_OPEN = usage.c.ended.is_(None)
NOW = sa.bindparam("now", type_=sa.Double)

START = usage.insert()
# Through the index on `ended`, an update would read every open row of the fleet.
NOT_ENDED = sa.func.coalesce(usage.c.ended, -1) == -1
# The clock may have been set back since the row began.
END = (
    usage.update()
    .where(usage.c.van_uuid.in_(sa.bindparam("vans")), NOT_ENDED)
    .values(ended=sa.case((usage.c.started > NOW, usage.c.started), else_=NOW))
)
CORRECT = usage.update().where(usage.c.van_uuid == sa.bindparam("van"), NOT_ENDED)


@dataclass(frozen=True)
class HeldUnit:
    """A unit that counts against a project."""

    van_uuid: str
    project_id: str | None
    instance_uuid: str
    resource_class: str
    model: str
    share: float
    """The part of a card that it counts as."""


def seconds(time: datetime) -> float:
    """Return a naive UTC time as usage rows store it."""
    return time.replace(tzinfo=UTC).timestamp()


def start(tx: Transaction, units: Sequence[HeldUnit]) -> None:
    """Begin the usage of these units."""
    if units:
        tx.execute(START, [{**vars(unit), "started": seconds(tx.now)} for unit in units])


def correct(tx: Transaction, units: Sequence[HeldUnit]) -> None:
    """Set the model and share of units that are held, from the time that their usage began."""
    if units:
        rows = [{"van": each.van_uuid, "model": each.model, "share": each.share} for each in units]
        tx.execute(CORRECT, rows)


def end(tx: Transaction, van_uuids: Collection[str]) -> None:
    """End the usage of those of these VANs that count against a project."""
    if van_uuids:
        tx.execute(END, {"vans": list(van_uuids), "now": seconds(tx.now)})
