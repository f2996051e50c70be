"""The ledger's side of publishing to Placement: which providers are due, and what each should show.

A conductor takes jobs, writes to Placement outside any transaction, and then finishes or retries
each. `accel.conductor.placement_sync` does that.
"""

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
from accel.ledger.supply import nova_functions, nova_offer_index, provider_marks
from accel.ledger.transaction import Transaction
from accel.model.hardware import Tenure
from accel.model.scheduling.assignments import NOVA, SchedulerAssignment
from accel.model.scheduling.state import DeployableState
from accel.model.states import WANTED, VanState
from accel.model.supply import nova_choices, placement_inventory
from accel.model.supply.nova_policy import SupplyOptions
from accel.model.supply.nova_requests import OfferSet
from accel.model.supply.placement_inventory import FunctionRequests, ProviderContents, Publication

BATCH = 20
MAX_COUNTED_FAILURES = 10
SLOW_CLEANING = timedelta(seconds=10)
"""Nova may schedule onto a unit as soon as it is released, unless its cleaning lasts longer."""


@dataclass(frozen=True)
class PublishJob:
    """All that a conductor needs to bring one deployable's resource provider up to date."""

    id: int
    """The id of the deployable."""
    revision: int
    name: str
    rp_uuid: str
    host_names: tuple[str, str]
    """The hypervisor's name for the host, and the agent's."""
    assignment: SchedulerAssignment
    wanted: ProviderContents
    publication: Publication
    again_after: timedelta | None
    """When time alone will change what it should show."""
    offer_set: OfferSet | None
    """None if Nova can use none of its offers."""
    index_columns: Mapping[str, Any]
    """Its columns in Nova's offer index."""
    classes: Collection[str]
    """The resource classes of all its offers."""
    instances: Collection[str | None]
    """The instances that Nova has bound on it."""
    retype_wait_over: bool

    @property
    def is_retyping(self) -> bool:
        """Whether the deployable is being withdrawn from Nova, to change its type or scheduler."""
        return self.assignment.retyping and self.assignment.scheduler == NOVA

    @property
    def removes_marks(self) -> bool:
        return not _marks_in(self.publication.own_traits) <= set(self.wanted.traits)


class RetypeStep(Enum):
    """How far withdrawing a provider from Nova has got."""

    BEGUN = auto()
    """All its units are reserved, and the wait for late claims starts."""
    VETOED = auto()
    """It has an allocation that is not bound, so it stays as it was."""
    DONE = auto()


@dataclass(frozen=True)
class PublishResult:
    """What a job did in Placement."""

    generation: int | None = None
    """None if there is no provider."""
    outside_traits: Collection[str] | None = None
    """The traits that others have set on the provider."""
    fault: str | None = None
    retype: RetypeStep | None = None


@dataclass(frozen=True)
class PublishedProvider:
    """What the ledger believes of a deployable's provider, for comparing with Placement."""

    id: int
    rp_uuid: str
    host_names: tuple[str, str]
    generation: int | None
    needed: bool
    """False if Nova has no use for it."""
    marks: Collection[str]


def list_due(tx: Transaction, by: datetime) -> list[int]:
    """Return the ids of the next batch of deployables that were due for publishing by then."""
    query = sa.select(deployables.c.id).where(deployables.c.publish_at <= by)
    return list(tx.execute(query.order_by(deployables.c.publish_at).limit(BATCH)).scalars())


def take_jobs(
    tx: Transaction, ids: Sequence[int], *, include_unmanaged: bool
) -> tuple[list[PublishJob], list[int]]:
    """Lease a job for each of these deployables whose provider is out of date.

    Return the jobs, and the ids of the deployables that need `update_assignments` first, for
    their assignments or their hosts' marks.
    No host is locked: a change that comes in between raises the revision, and is published next.
    """
    still_due = deployables.c.id.in_(ids) & (deployables.c.publish_at <= tx.now)
    found = deployable_store.load(tx, still_due)
    functions = nova_functions.list_functions(tx)
    stale_hosts = {each.row.host_id for each in _find_new_marks(tx, found, include_unmanaged)}
    jobs, stale_assignments, new_sets = [], [], {}
    for deployable in found:
        job = build_job(tx, deployable, include_unmanaged, functions)
        if job.assignment != deployable.assignment or deployable.row.host_id in stale_hosts:
            stale_assignments.append(job.id)
            continue
        digest = job.index_columns["offer_set"]
        if job.offer_set and digest != deployable.row.offer_set:
            new_sets[digest] = job.offer_set
        generation = deployable.row.provider_generation
        in_sync = job.wanted == job.publication.shown and generation is not None
        retype_step_due = job.is_retyping and (job.retype_wait_over or not job.assignment.until)
        if in_sync and not retype_step_due:
            _mark_published(tx, job, {})
        else:
            jobs.append(_lease(tx, job))
    nova_offer_index.add_offer_sets(tx, new_sets)
    return jobs, stale_assignments


def update_assignments(tx: Transaction, ids: Sequence[int], *, include_unmanaged: bool) -> None:
    """Store the changes to these deployables' assignments that need no policy decision.

    Also store their hosts' marks, which the hosts' locks keep other conductors from mixing.
    """
    locked = deployable_store.lock(tx, deployables.c.id.in_(ids))
    for deployable in locked:
        state, _ = nova_offer_index.state_for_nova(deployable, include_unmanaged)
        deployable.set_assignment(placement_inventory.updated_assignment(state))
    provider_marks.store(tx, _find_new_marks(tx, locked, include_unmanaged))


def is_job_current(tx: Transaction, job: PublishJob, *, include_unmanaged: bool) -> bool:
    """Return whether the deployable still has the assignment and claim terms that a job writes.

    A conductor that was held up must not reopen what another has closed since.
    """
    for deployable in deployable_store.load(tx, deployables.c.id == job.id):
        if deployable.row.revision == job.revision:
            return True
        fresh = build_job(tx, deployable, include_unmanaged, nova_functions.list_functions(tx))
        same_assignment = fresh.assignment.serial == job.assignment.serial
        same_marks = _marks_in(fresh.wanted.traits) == _marks_in(job.wanted.traits)
        return same_assignment and same_marks and fresh.wanted.claim_terms == job.wanted.claim_terms
    return False


def finish_job(
    tx: Transaction,
    job: PublishJob,
    result: PublishResult,
    options: SupplyOptions,
    *,
    include_unmanaged: bool,
) -> None:
    """Record what a job wrote to Placement, and move a retype on to its next step."""
    for deployable in deployable_store.lock(tx, deployables.c.id == job.id):
        if result.outside_traits is not None:
            _set_outside_traits(deployable, result.outside_traits)
        state, _ = nova_offer_index.state_for_nova(deployable, include_unmanaged)
        # A bind since the job was taken ends the retype, whatever Placement said.
        unchanged = placement_inventory.updated_assignment(state).serial == job.assignment.serial
        if result.retype and unchanged:
            after = _after_retype_step(deployable.assignment, result.retype, tx.now, options)
            deployable.set_assignment(after)
    absent = result.generation is None
    own_traits = job.publication.own_traits if absent else job.wanted.traits
    publication = Publication(job.wanted, own_traits, result.fault, absent=absent)
    retype_ended = result.retype in (RetypeStep.VETOED, RetypeStep.DONE)
    values = {
        "publication": codec.dump(publication),
        "provider_generation": None if retype_ended else result.generation,
    }
    if absent:
        job = replace(job, index_columns={**job.index_columns, "offered_type": None})
    if not absent and job.removes_marks:
        job = replace(job, again_after=timedelta(0))  # Other providers may now get them.
    _mark_published(tx, job, values)


def retry_jobs(
    tx: Transaction, jobs: Sequence[PublishJob], fault: str, *, refused: bool = False
) -> None:
    """Record that the jobs failed, and schedule each again after a back-off.

    One refusal by Placement may be a race. After more, the policy stops counting on the provider.
    """
    for job in jobs:
        failures = min(job.publication.failures + 1, MAX_COUNTED_FAILURES)
        values = {
            "publication": codec.dump(replace(job.publication, fault=fault, failures=failures)),
            "publish_at": tx.now + delays.PLACEMENT_RETRY.delay(failures - 1),
        }
        if refused and failures > 1:
            values["offered_type"] = None
        tx.execute(deployables.update().where(deployables.c.id == job.id), values)


def record_outside_traits(tx: Transaction, rp_uuid: str, traits: Collection[str]) -> None:
    """Store those of a provider's traits that others have set, so that a bind can require them.

    Nova's scheduler has already matched them in Placement.
    """
    for deployable in deployable_store.lock(tx, deployables.c.rp_uuid == rp_uuid):
        _set_outside_traits(deployable, traits)


def list_published(tx: Transaction, after: int, limit: int) -> list[PublishedProvider]:
    """Return the providers of the deployables after this id that have nothing to publish."""
    columns = deployables.c["id", "rp_uuid", "provider_generation", "offer_set", "marks"]
    query = (
        sa.select(*columns, hosts.c.node, hosts.c.name)
        .select_from(WITH_DEVICE_AND_HOST)
        .where(deployables.c.id > after, deployables.c.publish_at.is_(None))
        .order_by(deployables.c.id)
        .limit(limit)
    )
    return [
        PublishedProvider(
            row.id,
            row.rp_uuid,
            (row.node, row.name),
            row.provider_generation,
            bool(row.offer_set),
            row.marks or (),
        )
        for row in tx.execute(query)
    ]


def last_deployable_id(tx: Transaction) -> int:
    return tx.execute(sa.select(sa.func.max(deployables.c.id))).scalar() or 0


def force_resync(tx: Transaction, ids: Sequence[int]) -> None:
    """Have these deployables' providers read and written again, even if they seem up to date."""
    change = deployables.update().where(deployables.c.id.in_(ids))
    tx.execute(change.values(provider_generation=None, **deployable_store.publish_values(tx)))


def build_job(
    tx: Transaction,
    deployable: StoredDeployable,
    include_unmanaged: bool,
    functions: FunctionRequests,
) -> PublishJob:
    """Work out what a deployable's provider should show now. Nothing is written."""
    row = deployable.row
    state, left_out = _state_to_publish(tx, deployable, include_unmanaged)
    assignment = state.assignment
    nova_vans = [van for van in deployable.vans.values() if van.by_nova and van.state in WANTED]
    used = [(van.request.resource_class, van.unit.place.offer) for van in nova_vans]
    outside = deployable.overrides.outside
    wanted = placement_inventory.build_provider(state, used, functions, outside)
    deadlines = [*_cleaning_deadlines(tx, deployable).values(), assignment.until or tx.now]
    offer_set = nova_offer_index.offer_set_of(deployable, state)
    return PublishJob(
        id=row.id,
        revision=row.revision,
        name=row.name,
        rp_uuid=row.rp_uuid,
        host_names=(row.node, row.hostname),
        assignment=assignment,
        wanted=replace(wanted, traits=(*wanted.traits, *(row.marks or ())), left_out=left_out),
        publication=deployable.publication,
        again_after=min((each - tx.now for each in deadlines if each > tx.now), default=None),
        offer_set=offer_set,
        index_columns={
            **nova_offer_index.index_columns(tx, state),
            "offer_set": offer_set and nova_offer_index.offer_set_digest(offer_set),
        },
        classes={offer.resource_class for offer in deployable.spec.offers},
        instances={van.owner.instance_uuid for van in nova_vans},
        retype_wait_over=assignment.until is not None and assignment.until <= tx.now,
    )


def _state_to_publish(
    tx: Transaction, deployable: StoredDeployable, include_unmanaged: bool
) -> tuple[DeployableState, dict[str, str]]:
    """Return `state_for_nova`, with its assignment updated and its slow cleanings withheld."""
    state, left_out = nova_offer_index.state_for_nova(deployable, include_unmanaged)
    assignment = placement_inventory.updated_assignment(state)
    slow = {uuid for uuid, end in _cleaning_deadlines(tx, deployable).items() if end <= tx.now}
    held = tuple(replace(h, tenure=Tenure.WITHHELD) if h.name in slow else h for h in state.held)
    return replace(state, held=held, assignment=assignment), left_out


def _cleaning_deadlines(tx: Transaction, deployable: StoredDeployable) -> dict[str, datetime]:
    """Return, by the UUID of each VAN that is being cleaned, from when that counts as slow."""
    return {
        uuid: (van.changed_at or tx.now) + SLOW_CLEANING
        for uuid, van in deployable.vans.items()
        if van.state is VanState.RELEASING
    }


def _find_new_marks(
    tx: Transaction, some: Sequence[StoredDeployable], include_unmanaged: bool
) -> dict[StoredDeployable, list[str]]:
    return provider_marks.find_changes(
        tx, some, lambda each: _state_to_publish(tx, each, include_unmanaged)[0]
    )


def _marks_in(traits: Collection[str]) -> set[str]:
    return set(filter(nova_choices.is_mark, traits))


def _lease(tx: Transaction, job: PublishJob) -> PublishJob:
    """Keep other conductors off a job for a while. Return it with its traits recorded as ours."""
    # They are recorded before they are set, so that a crash leaves no trait without an owner.
    own_traits = tuple(sorted({*job.publication.own_traits, *job.wanted.traits}))
    publication = replace(job.publication, own_traits=own_traits)
    values = {
        "publication": codec.dump(publication),
        "provider_generation": None,
        "publish_at": tx.now + delays.PLACEMENT_LEASE,
    }
    tx.execute(deployables.update().where(deployables.c.id == job.id), values)
    return replace(job, publication=publication)


def _after_retype_step(
    assignment: SchedulerAssignment, step: RetypeStep, now: datetime, options: SupplyOptions
) -> SchedulerAssignment:
    """Return the assignment that follows a step of a retype."""
    if step is RetypeStep.BEGUN:  # Only now is it certain that no further claim can succeed.
        return replace(assignment, until=now + timedelta(seconds=options.drain_time))
    if step is RetypeStep.DONE:
        return assignment.finish_retype()
    return assignment.cancel_retype(now + timedelta(seconds=options.hold_time))


def _set_outside_traits(deployable: StoredDeployable, traits: Collection[str]) -> None:
    """Store as the deployable's outside traits those that neither its driver nor accel set."""
    ours = {trait for offer in deployable.spec.offers for trait in offer.traits}
    ours.update(deployable.publication.own_traits, _marks_in(traits))
    deployable.overrides = replace(deployable.overrides, outside=tuple(sorted(set(traits) - ours)))


def _mark_published(tx: Transaction, job: PublishJob, values: dict[str, Any]) -> None:
    """End a job and store `values` with its index columns, unless the deployable has changed."""
    publish_at = tx.now + job.again_after if job.again_after is not None else None
    unchanged = (deployables.c.id == job.id) & (deployables.c.revision == job.revision)
    changes = {**values, **job.index_columns, "publish_at": publish_at}
    updated = tx.execute(deployables.update().where(unchanged), changes).rowcount
    if values and not updated:
        # Another conductor may have written newer figures, before or after ours.
        force_resync(tx, [job.id])
