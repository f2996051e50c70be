"""The numbers behind the metrics for sharing: the queue, leases, and who holds each unit."""

from collections.abc import Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from accel.db.tables import bindings, deployables, hosts, queue, usage, vans
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST
from accel.ledger.projects import usage_rows
from accel.ledger.reporting.metrics import Backlog, read_backlog
from accel.ledger.sharing import leases
from accel.ledger.transaction import Transaction
from accel.model.handles import GPU_INSTANCE
from accel.model.profiles import GPU_CLASSES

# A range, as SQLite reads the whole index for IS NOT NULL.
HELD_BACK = sa.select(sa.func.count(deployables.c.device_id.distinct())).where(
    deployables.c.held_for > ""
)
OVERDUE = sa.select(sa.func.count()).where(leases.OVERDUE)
HOLDERS = (
    sa.select(
        *usage.c["van_uuid", "instance_uuid", "project_id", "resource_class", "model"],
        hosts.c.name,
        vans.c.unit[("identity", "serial")].as_string().label("serial"),
        vans.c.unit[("handle", "info", "uuid")].as_string().label("uuid"),
        vans.c.unit[("handle", "details", GPU_INSTANCE)].as_string().label("gpu_instance"),
    )
    .select_from(WITH_DEVICE_AND_HOST.join(vans).join(usage, usage.c.van_uuid == vans.c.uuid))
    .where(usage_rows.IS_OPEN)
)


@dataclass(frozen=True)
class HeldVan:
    """A VAN that counts against a project. What is unknown, or does not apply, is None."""

    uuid: str
    instance_uuid: str
    project_id: str | None
    resource_class: str
    model: str
    hostname: str
    gpu_uuid: str | None
    slice_uuid: str | None
    gpu_instance: str | None
    """A slice's number on its GPU."""


def queue_backlog(tx: Transaction) -> Backlog:
    """Return how many bindings are queued, and for how long the oldest has been."""
    return read_backlog(tx, bindings.c.created_at, bindings.c.uuid == queue.c.binding_uuid)


def count_held_back_cards(tx: Transaction) -> int:
    return int(tx.execute(HELD_BACK).scalar_one())


def count_overdue_leases(tx: Transaction) -> int:
    return int(tx.execute(OVERDUE).scalar_one())


def held_vans(tx: Transaction) -> Iterator[HeldVan]:
    """Yield the held VANs that the caller may see."""
    for van, instance, project, resource_class, model, host, serial, uuid, number in tx.execute(
        HOLDERS.where(tx.visible(usage))
    ):
        # A GPU's serial is its UUID. A slice's handle has a UUID of its own.
        gpu_uuid = serial if resource_class in GPU_CLASSES else None
        slice_uuid = uuid if uuid != serial and gpu_uuid else None
        yield HeldVan(
            van, instance, project, resource_class, model, host, gpu_uuid, slice_uuid, number
        )
