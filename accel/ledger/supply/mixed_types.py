"""Finds the releases that Placement must hear of before Nova drops their allocations.

Units of all types count as one `VGPU` each. So when the allocation of a small unit ends, Placement
would show room for a unit of the type on offer, which may be larger.

That can still happen if Placement cannot be written in time, or if the allocation is deleted before
its ARQs. The PATCH of the server that is granted that room is then refused.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from accel import codec
from accel.db.tables import arqs, deployables, vans
from accel.ledger.supply.nova_offer_index import assignment_of
from accel.ledger.transaction import Transaction
from accel.model.hardware import Unit
from accel.model.scheduling.assignments import NOVA

_UNITS = (
    sa.select(arqs.c.host_id, vans.c.unit, deployables.c.listing)
    .select_from(arqs.join(vans, vans.c.uuid == arqs.c.van_uuid))
    .join(deployables, deployables.c.rp_uuid == arqs.c.rp_uuid)
    .where(arqs.c.binding_uuid.is_(None))
)


def hosts_with_former_types(
    tx: Transaction, uuids: Sequence[str] = (), instance: str | None = None
) -> set[int]:
    """Return the hosts where these ARQs, or the instance's, hold a type that is not on offer."""
    named = arqs.c.instance_uuid == instance if instance else arqs.c.uuid.in_(uuids)
    found = set()
    for row in tx.execute(_UNITS.where(named)):
        assignment, place = assignment_of(row), codec.load(Unit, row.unit).place
        can_mix = assignment.scheduler == NOVA and not (place.image or place.function_id)
        if can_mix and (assignment.retyping or place.offer != assignment.offer):
            found.add(row.host_id)
    return found
