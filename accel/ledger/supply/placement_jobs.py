"""The ledger's side of Placement: which providers are out of date, and what they should show."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, hosts
from accel.ledger import delays, deployable_store
from accel.ledger.deployable_store import WITH_DEVICE_AND_HOST, StoredDeployable
from accel.ledger.supply import nova_offer_index, nova_retyping
from accel.ledger.transaction import Transaction
from accel.model.hardware import Tenure
from accel.model.scheduling.assignments import NOVA, SchedulerAssignment
from accel.model.states import WANTED, VanState
from accel.model.supply import placement_inventory
from accel.model.supply.nova_policy import SupplyOptions
from accel.model.supply.nova_requests import OfferSet
from accel.model.supply.placement_inventory import FunctionRequests, ProviderContents, Publication

BATCH = 20
# Nova may schedule onto a unit as soon as it has released it; that only works if cleaning is quick.
SLOW_CLEANING = timedelta(seconds=10)


@dataclass(frozen=True)
class PublishJob:
    id: int
    revision: int
    name: str
    rp_uuid: str
    host_names: tuple[str, str]
    assignment: SchedulerAssignment
    wanted: ProviderContents
    publication: Publication
    again_after: timedelta | None
    offer_set: OfferSet | None
    """None if Nova can use none of its offers."""
    index_columns: Mapping[str, Any]
    classes: Collection[str]
    """Those of all its offers."""
    instances: Collection[str | None]
    """Those whose allocations have been followed by a bind."""
    retype_wait_over: bool
    """Its drain has lasted long enough."""

    @property
    def is_retyping(self) -> bool:
        return self.assignment.draining and self.assignment.scheduler == NOVA


class RetypeStep(Enum):
    BEGUN = auto()
    VETOED = auto()
    DONE = auto()


@dataclass(frozen=True)
class PublishResult:
    """What became of a job. `generation` is None if there is no provider."""

    generation: int | None = None
    outside_traits: Collection[str] | None = None
    fault: str | None = None
    retype: RetypeStep | None = None


@dataclass(frozen=True)
class PublishedProvider:
    id: int
    rp_uuid: str
    host_names: tuple[str, str]
    generation: int | None
    needed: bool
    """False if Nova has no use for it."""


def list_due(tx: Transaction, by: datetime) -> list[int]:
    query = sa.select(deployables.c.id).where(deployables.c.publish_at <= by)
    return list(tx.execute(query.order_by(deployables.c.publish_at).limit(BATCH)).scalars())


def take_jobs(
    tx: Transaction, ids: Sequence[int], *, unmanaged_too: bool
) -> tuple[list[PublishJob], list[int]]:
    """The jobs that need Placement, and the deployables that must `settle` first.

    No host is locked: a change that comes in between raises the revision, so its turn will come.
    """
    found = deployable_store.load(
        tx, deployables.c.id.in_(ids) & (deployables.c.publish_at <= tx.now)
    )
    functions = nova_retyping.list_functions(tx)
    jobs, unsettled, menus = [], [], {}
    for account in found:
        job, known = build_job(tx, account, unmanaged_too, functions), account.publication
        if job.assignment != account.assignment:
            unsettled.append(job.id)
            continue
        if job.offer_set and job.index_columns["menu"] != account.row.menu:
            menus[job.index_columns["menu"]] = job.offer_set
        in_step = job.wanted == known.shown and account.row.provider_generation is not None
        if in_step and not (job.is_retyping and (job.retype_wait_over or not job.assignment.until)):
            _close(tx, job, {})
            continue
        # Noted before they are set, so that a crash leaves no trait without an owner.
        owned = tuple(sorted({*known.own_traits, *job.wanted.traits}))
        job = replace(job, publication=replace(known, own_traits=owned))
        lease = {"publication": codec.dump(job.publication), "provider_generation": None}
        _update(tx, job, {**lease, "publish_at": tx.now + delays.PLACEMENT_LEASE})
        jobs.append(job)
    nova_offer_index.add_offer_sets(tx, menus)
    return jobs, unsettled


def update_assignments(tx: Transaction, ids: Sequence[int], *, unmanaged_too: bool) -> None:
    for account in deployable_store.lock(tx, deployables.c.id.in_(ids)):
        account.set_assignment(
            placement_inventory.updated_assignment(
                nova_offer_index.state_for_nova(account, unmanaged_too)[0]
            )
        )


def is_job_current(tx: Transaction, job: PublishJob, *, unmanaged_too: bool) -> bool:
    """A conductor that was held up must not reopen what another has closed since."""
    for account in deployable_store.load(tx, deployables.c.id == job.id):
        if account.row.revision == job.revision:
            return True
        now = build_job(tx, account, unmanaged_too, nova_retyping.list_functions(tx))
        return (now.assignment.serial, now.wanted.claim_terms) == (
            job.assignment.serial,
            job.wanted.claim_terms,
        )
    return False


def finish_job(
    tx: Transaction,
    job: PublishJob,
    result: PublishResult,
    settings: SupplyOptions,
    *,
    unmanaged_too: bool,
) -> None:
    for account in deployable_store.lock(tx, deployables.c.id == job.id):
        if result.outside_traits is not None:
            _learn(account, result.outside_traits)
        site, _ = nova_offer_index.state_for_nova(account, unmanaged_too)
        # A bind since the job was taken ends the drain, whatever Placement said.
        if (
            result.retype
            and placement_inventory.updated_assignment(site).serial == job.assignment.serial
        ):
            account.set_assignment(_after(tx, account.assignment, result.retype, settings))
    absent = result.generation is None
    owned = job.publication.own_traits if absent else job.wanted.traits
    shown = Publication(job.wanted, owned, result.fault, absent=absent)
    trusted = None if result.retype in (RetypeStep.VETOED, RetypeStep.DONE) else result.generation
    if absent:
        job = replace(job, index_columns={**job.index_columns, "listed_as": None})
    _close(tx, job, {"publication": codec.dump(shown), "provider_generation": trusted})


def retry_jobs(
    tx: Transaction, jobs: Sequence[PublishJob], fault: str, *, refused: bool = False
) -> None:
    """A race is soon over. What is refused again and again is tried ever more rarely."""
    for job in jobs:
        failures = min(job.publication.failures + 1, 10)
        publication = codec.dump(replace(job.publication, fault=fault, failures=failures))
        pause = delays.PLACEMENT_RETRY.delay(failures - 1)
        values = {"publication": publication, "publish_at": tx.now + pause}
        _update(tx, job, {**values, "listed_as": None} if refused and failures > 1 else values)


def record_outside_traits(tx: Transaction, rp_uuid: str, traits: Collection[str]) -> None:
    """What others set on a provider can be asked for, as the scheduler has already granted it."""
    for account in deployable_store.lock(tx, deployables.c.rp_uuid == rp_uuid):
        _learn(account, traits)


def list_published(tx: Transaction, after: int, limit: int) -> list[PublishedProvider]:
    """The next deployables, by id, that are not waiting to be published anyway."""
    columns = (deployables.c[name] for name in ("id", "rp_uuid", "provider_generation", "menu"))
    query = sa.select(*columns, hosts.c.node, hosts.c.name).select_from(WITH_DEVICE_AND_HOST)
    query = query.where(deployables.c.id > after, deployables.c.publish_at.is_(None))
    return [
        PublishedProvider(
            row.id, row.rp_uuid, (row.node, row.name), row.provider_generation, bool(row.menu)
        )
        for row in tx.execute(query.order_by(deployables.c.id).limit(limit))
    ]


def last_deployable_id(tx: Transaction) -> int:
    return tx.execute(sa.select(sa.func.max(deployables.c.id))).scalar() or 0


def force_resync(tx: Transaction, ids: Sequence[int]) -> None:
    """Have these providers read again."""
    change = deployables.update().where(deployables.c.id.in_(ids))
    tx.execute(change.values(provider_generation=None, **deployable_store.publish_values(tx)))


def build_job(
    tx: Transaction, account: StoredDeployable, unmanaged_too: bool, functions: FunctionRequests
) -> PublishJob:
    (site, left_out), row = nova_offer_index.state_for_nova(account, unmanaged_too), account.row
    listing = placement_inventory.updated_assignment(site)
    waits = {
        name: (van.changed_at or tx.now) + SLOW_CLEANING - tx.now
        for name, van in account.vans.items()
        if van.state is VanState.RELEASING
    }
    slow = {name for name, wait in waits.items() if wait <= timedelta(0)}
    held = tuple(replace(h, tenure=Tenure.WITHHELD) if h.name in slow else h for h in site.held)
    site = replace(site, held=held, assignment=listing)
    novas = [van for van in account.vans.values() if van.by_nova and van.state in WANTED]
    used = [van.request.resource_class for van in novas]
    timers = [*waits.values(), (listing.until or tx.now) - tx.now]
    menu = nova_offer_index.offer_set_of(account, site)
    return PublishJob(
        id=row.id,
        revision=row.revision,
        name=row.name,
        rp_uuid=row.rp_uuid,
        host_names=(row.node, row.hostname),
        assignment=listing,
        wanted=replace(
            placement_inventory.build_provider(site, used, functions, account.overrides.outside),
            left_out=left_out,
        ),
        publication=account.publication,
        again_after=min((each for each in timers if each > timedelta(0)), default=None),
        offer_set=menu,
        index_columns={
            **nova_offer_index.index_columns(tx, site),
            "menu": menu and nova_offer_index.offer_set_digest(menu),
        },
        classes={offer.resource_class for offer in account.spec.offers},
        instances={van.owner.instance_uuid for van in novas},
        retype_wait_over=listing.until is not None and listing.until <= tx.now,
    )


def _after(
    tx: Transaction, listing: SchedulerAssignment, drain: RetypeStep, settings: SupplyOptions
) -> SchedulerAssignment:
    if drain is RetypeStep.BEGUN:  # Only now is it certain that no further claim can succeed.
        return replace(listing, until=tx.now + timedelta(seconds=settings.drain_time))
    hold = timedelta(seconds=settings.hold_time)
    return (
        listing.finish_retype()
        if drain is RetypeStep.DONE
        else listing.cancel_retype(tx.now + hold)
    )


def _learn(account: StoredDeployable, traits: Collection[str]) -> None:
    ours = {trait for offer in account.spec.offers for trait in offer.traits}
    ours.update(account.publication.own_traits)
    account.overrides = replace(account.overrides, outside=tuple(sorted(set(traits) - ours)))


def _close(tx: Transaction, job: PublishJob, values: dict[str, Any]) -> None:
    again = tx.now + job.again_after if job.again_after else None
    same = (deployables.c.id == job.id) & (deployables.c.revision == job.revision)
    changes = {**values, **job.index_columns, "publish_at": again}
    if not tx.execute(deployables.update().where(same), changes).rowcount and values:
        # Another conductor may have written newer figures, before or after ours.
        force_resync(tx, [job.id])


def _update(tx: Transaction, job: PublishJob, values: dict[str, Any]) -> None:
    tx.execute(deployables.update().where(deployables.c.id == job.id), values)
