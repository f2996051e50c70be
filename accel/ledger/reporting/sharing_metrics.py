"""The numbers behind the metrics for sharing: the queue, leases, and who holds each unit."""

from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from accel.db.tables import bindings, deployables, hosts, queue, usage, vans
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST
from accel.ledger.projects import usage_rows
from accel.ledger.reporting.metrics import Backlog, read_backlog
from accel.ledger.sharing import leases
from accel.ledger.sharing.queue_store import IS_HELD_BACK
from accel.ledger.transaction import Transaction
from accel.model.handles import GPU_INSTANCE
from accel.model.profiles import GPU_CLASSES

HELD_BACK = sa.select(sa.func.count(deployables.c.device_id.distinct())).where(IS_HELD_BACK)
OVERDUE = sa.select(sa.func.count()).where(leases.OVERDUE)
CLASS = usage.c.resource_class
HOLDERS = (
    sa.select(
        *usage.c["van_uuid", "instance_uuid", "project_id", "resource_class", "model"],
        hosts.c.name,
        vans.c.unit[("handle", "details", GPU_INSTANCE)].as_string(),
        sa.case((CLASS.in_(GPU_CLASSES), vans.c.unit[("identity", "serial")].as_string())),
        sa.case((CLASS == "CUSTOM_MIG", vans.c.unit[("handle", "info", "uuid")].as_string())),
    )
    .select_from(WITH_DEVICE_AND_HOST.join(vans).join(usage, usage.c.van_uuid == vans.c.uuid))
    .where(usage_rows.IS_OPEN)
)
"""The fields of `HeldVan`."""


class HeldVan(NamedTuple):
    """A VAN that counts against a project. What is unknown, or does not apply, is None."""

    uuid: str
    instance_uuid: str
    project_id: str | None
    resource_class: str
    model: str
    hostname: str
    gpu_instance: str | None
    """A slice's number on its GPU."""
    gpu_uuid: str | None
    """A GPU's serial is its UUID."""
    slice_uuid: str | None


def queue_backlog(tx: Transaction) -> Backlog:
    """Return how many bindings are queued, and for how long the oldest has been."""
    return read_backlog(tx, bindings.c.created_at, bindings.c.uuid == queue.c.binding_uuid)


def count_held_back_cards(tx: Transaction) -> int:
    return int(tx.execute(HELD_BACK).scalar_one())


def count_overdue_leases(tx: Transaction) -> int:
    return int(tx.execute(OVERDUE).scalar_one())


def held_vans(tx: Transaction) -> Iterator[HeldVan]:
    """Return the held VANs that the caller may see."""
    return map(HeldVan._make, tx.execute(HOLDERS.where(tx.visible(usage))))
