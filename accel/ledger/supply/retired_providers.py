"""The resource providers of forgotten deployables, until they are deleted from Placement."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, retired
from accel.ledger import delays
from accel.ledger.supply import placement_jobs
from accel.ledger.transaction import Transaction
from accel.model.supply.placement_inventory import Publication

BATCH = 200
_RETURNED = sa.exists().where(deployables.c.rp_uuid == retired.c.rp_uuid).label("returned")


@dataclass(frozen=True)
class RetiredProvider:
    """A provider that is due to be deleted from Placement."""

    id: int
    """A provider that is retired again gets a new id, so an earlier attempt cannot end that."""
    rp_uuid: str
    returned: bool
    """Its deployable has come back, and needs it again."""


def retire(tx: Transaction, providers: Mapping[str, Collection[str]]) -> None:
    """Queue providers for deletion. Each UUID comes with the traits that accel may have set."""
    if not providers:
        return
    these = retired.c.rp_uuid.in_(list(providers))
    earlier = {row.rp_uuid: row.traits for row in tx.execute(sa.select(retired).where(these))}
    tx.execute(retired.delete().where(these))
    rows = [
        {"rp_uuid": uuid, "due_at": tx.now, "traits": sorted({*traits, *earlier.get(uuid, ())})}
        for uuid, traits in providers.items()
    ]
    tx.execute(retired.insert(), rows)


def inherited_publication(tx: Transaction, provider: str) -> Any:
    """Return the `publication` column for a new deployable, whose provider may still exist.

    It lists the traits that accel set there earlier, so that they do not pass for an operator's.
    """
    query = sa.select(retired.c.traits).where(retired.c.rp_uuid == provider)
    traits = tx.execute(query).scalar()
    return codec.dump(Publication(own_traits=tuple(traits))) if traits else {}


def list_due(tx: Transaction) -> list[RetiredProvider]:
    """Return the next batch of providers whose deletion should be tried now."""
    query = sa.select(retired.c.id, retired.c.rp_uuid, _RETURNED).where(retired.c.due_at <= tx.now)
    rows = tx.execute(query.order_by(retired.c.due_at).limit(BATCH))
    return [RetiredProvider(row.id, row.rp_uuid, bool(row.returned)) for row in rows]


def record_removal(tx: Transaction, provider: RetiredProvider, *, done: bool) -> None:
    """Take a provider off the queue if `done`, or else schedule another attempt."""
    this = retired.c.id == provider.id
    again = retired.update().where(this).values(due_at=tx.now + delays.PROVIDER_REMOVAL_RETRY)
    tx.execute(retired.delete().where(this) if done else again)
    # It may have come back while its provider was being removed.
    query = sa.select(deployables.c.id).where(deployables.c.rp_uuid == provider.rp_uuid)
    if returned := tx.execute(query).scalars().all():
        placement_jobs.force_resync(tx, returned)


def abandon_job(tx: Transaction, job: placement_jobs.PublishJob) -> None:
    """Give up an outdated job: publish its deployable afresh, or retire it if it is gone."""
    if not retire_if_forgotten(tx, job):
        placement_jobs.force_resync(tx, [job.id])


def retire_if_forgotten(tx: Transaction, job: placement_jobs.PublishJob) -> bool:
    """Queue a job's provider for deletion if its deployable is gone, and return whether it is.

    The job may have created the provider after the deployable was forgotten.
    """
    if tx.execute(sa.select(deployables.c.id).where(deployables.c.id == job.id)).first():
        return False
    retire(tx, {job.rp_uuid: job.publication.own_traits})
    return True
