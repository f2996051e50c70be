"""Writes the usage rows: one for each period in which a project held a unit.

The rows that have not ended are what each project holds now, which is what quotas limit.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import sqlalchemy as sa

from accel.db.tables import deployables, usage
from accel.ledger.transaction import Transaction

DEPLOYABLES_OF_DEVICE = (
    sa.select(sa.func.count())
    .where(deployables.c.device_id == sa.bindparam("device"))
    .scalar_subquery()
)
START = usage.insert().values(share=sa.bindparam("part", type_=sa.Double) / DEPLOYABLES_OF_DEVICE)
END = usage.update().where(usage.c.van_uuid.in_(sa.bindparam("vans")), usage.c.ended.is_(None))


@dataclass(frozen=True)
class HeldUnit:
    """A unit that counts against a project."""

    van_uuid: str
    project_id: str | None
    instance_uuid: str
    resource_class: str
    model: str
    part: float
    """Its share of its deployable. A card's deployables count as equal parts of it."""


def seconds(time: datetime) -> float:
    """Return a naive UTC time as usage rows store it."""
    return time.replace(tzinfo=UTC).timestamp()


def start(tx: Transaction, device_id: int, units: Sequence[HeldUnit]) -> None:
    """Begin the usage of these units, which are on one device."""
    if units:
        common = {"device": device_id, "started": seconds(tx.now)}
        tx.execute(START, [{**vars(unit), **common} for unit in units])


def end(tx: Transaction, van_uuids: Collection[str]) -> None:
    """End the usage of those of these VANs that count against a project."""
    if van_uuids:
        tx.execute(END, {"vans": list(van_uuids), "ended": seconds(tx.now)})
