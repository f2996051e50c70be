"""Starts the usage of the units that were bound before the upgrade that added it."""

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from accel.db.tables import deployables, usage, vans
from accel.ledger import deployable_store
from accel.ledger.deployable_store import VAN_COLUMNS, Van
from accel.ledger.projects import usage_rows
from accel.ledger.transaction import Ledger, Transaction

BATCH = 200

UNRECORDED = sa.select(vans.c.deployable_id).where(
    vans.c.state.in_(deployable_store.CHARGED),
    vans.c.instance_uuid.is_not(None),
    ~sa.exists().where(usage.c.van_uuid == vans.c.uuid, usage_rows.NOT_ENDED),
)


def start_missing_usage(ledger: Ledger) -> None:
    """Begin a usage row for each held unit that has none. Other services may be running."""
    ids = sorted(ledger.read(lambda tx: set(tx.execute(UNRECORDED).scalars())))
    for first in range(0, len(ids), BATCH):
        ledger.write(_start_batch, ids[first : first + BATCH])


def _start_batch(tx: Transaction, ids: Sequence[int]) -> None:
    locked = {each.row.id: each for each in deployable_store.lock(tx, deployables.c.id.in_(ids))}
    # Read again under the lock, as another service may have started or ended them.
    query = UNRECORDED.add_columns(vans.c.uuid, *VAN_COLUMNS).where(vans.c.deployable_id.in_(ids))
    units = [
        replace(locked[row.deployable_id].held_unit(Van.from_row(row)), van_uuid=row.uuid)
        for row in tx.execute(query).all()
    ]
    usage_rows.start(tx, units)
