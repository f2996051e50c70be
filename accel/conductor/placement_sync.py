"""Makes the resource providers in Placement match the ledger, and changes types for Nova."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

from oslo_log import log

from accel.errors import Conflict, Unavailable
from accel.ledger import clock_jumps
from accel.ledger.supply import (
    marked_profiles,
    nova_functions,
    nova_retyping,
    placement_jobs,
    retired_providers,
)
from accel.ledger.supply.placement_jobs import (
    PublishedProvider,
    PublishJob,
    PublishResult,
    RetypeStep,
)
from accel.ledger.transaction import Ledger
from accel.model.hostnames import same_host
from accel.model.supply.nova_choices import MARK_PREFIX, NO_MATCH, is_mark
from accel.model.supply.nova_policy import SupplyOptions
from accel.model.supply.nova_requests import NovaRequest
from accel.model.supply.placement_inventory import CLAIM_CLASS, CLASS_PREFIX
from accel.openstack.placement import Placement, ProviderSummary, Records

LOG = log.getLogger(__name__)
BATCHES_PER_DECISION = 5
MAX_ROUNDS = 8
SWEEP = 1000
"""The deployables that one sweep looks at."""
RESYNC_BATCH = 500
MAX_DELETED_MARKS = 200


class ComputeNodes:
    """Placement's root providers, to be found by a host's name with or without its domain."""

    def __init__(self, providers: Iterable[ProviderSummary]) -> None:
        self._by_first_label: dict[str, list[ProviderSummary]] = defaultdict(list)
        for each in providers:
            if each.parent is None:
                self._by_first_label[each.name.lower().partition(".")[0]].append(each)

    def find(self, names: Iterable[str]) -> list[ProviderSummary]:
        """Return the nodes that match the first name that has any. Several make it ambiguous."""
        for name in names:
            same_label = self._by_first_label.get(name.lower().partition(".")[0], [])
            matches = [each for each in same_label if same_host(each.name, name)]
            if matches:
                return [each for each in matches if each.name == name] or matches
        return []


class PlacementSync:
    """A conductor's two periodic tasks for Placement: `publish` often, and `sweep` rarely."""

    def __init__(
        self,
        ledger: Ledger,
        placement: Placement,
        options: SupplyOptions,
        check_nova: Callable[[], None],
        *,
        include_unmanaged: bool,
    ) -> None:
        self._check_nova = check_nova
        self._ledger = ledger
        self._placement = placement
        self._options = options
        self._include_unmanaged = include_unmanaged
        self._nodes: ComputeNodes | None = None
        self._last_swept_id = 0
        self._has_used_marks = False
        self._demand_version: nova_retyping.DemandVersion | None = None
        self._profile_requests: Sequence[NovaRequest] = ()
        self._supply_changed = True

    def publish(self) -> None:
        """Write the ledger's changes to Placement, and change the types that demand calls for.

        What changes during a round is left to the next, or a busy fleet would never let one end.
        """
        for _ in range(MAX_ROUNDS):
            began, batches, more_to_publish = self._ledger.clock(), 0, False
            while ids := self._ledger.read(placement_jobs.list_due, began):
                self._supply_changed = True
                more_to_publish |= self._publish_batch(ids)
                batches += 1
                if batches % BATCHES_PER_DECISION == 0:
                    more_to_publish |= self._run_policy()
                if len(ids) < placement_jobs.BATCH:
                    break
            more_to_publish |= self._run_policy()
            if batches:
                more_to_publish |= self._continue_marking()
            if not more_to_publish:
                return

    def sweep(self) -> None:
        """Find the providers that others have changed in Placement, and have them published again.

        Also remove the providers of forgotten devices and the marks of forgotten profiles, and
        check Nova's version.

        It lists all providers in one call, and repairs those that are gone, moved or of another
        generation. A larger fleet is taken SWEEP deployables at a time, with one call for each of
        their hosts and one for the compute nodes. A profile with marks finds a trait that others
        have set only after this.
        """
        # Here, because nothing is published before the first sweep.
        self._check_nova()
        self._supply_changed = True  # Another conductor may have died before it could decide.
        self._ledger.write(nova_functions.expire_functions)
        self._ledger.write(marked_profiles.expire)
        self._continue_marking()
        for retired in self._ledger.read(retired_providers.list_due):
            done = retired.returned or self._delete_provider(retired.rp_uuid)
            self._ledger.write(retired_providers.record_removal, retired, done=done)
        published = self._ledger.read(placement_jobs.list_published, self._last_swept_id, SWEEP)
        if self._nodes is None and len(published) == SWEEP:
            # Start at random, or conductors that restart often would all keep to the first hosts.
            start = random.randrange(self._ledger.read(placement_jobs.last_deployable_id))
            self._last_swept_id = start
            published = self._ledger.read(placement_jobs.list_published, start, SWEEP)
        if self._last_swept_id or len(published) == SWEEP:
            # Placement has no paging, so a large fleet is read in turns, host by host.
            self._nodes = nodes = ComputeNodes(self._placement.providers(required="COMPUTE_NODE"))
            self._last_swept_id = published[-1].id if len(published) == SWEEP else 0
            roots = {node.uuid for each in published for node in nodes.find(each.host_names)}
            found = [each for root in roots for each in self._placement.providers(in_tree=root)]
        else:
            found = self._placement.providers()
            self._nodes = nodes = ComputeNodes(found)
        by_uuid = {each.uuid: each for each in found}
        marks = self._ledger.read(marked_profiles.list_marks)
        drifted = [
            each.id
            for each in published
            if _has_drifted(each, by_uuid.get(each.rp_uuid), nodes)
            or not marks.issuperset(each.marks)
        ]
        for start in range(0, len(drifted), RESYNC_BATCH):
            self._ledger.write(placement_jobs.force_resync, drifted[start : start + RESYNC_BATCH])
        self._has_used_marks |= bool(marks) or any(each.marks for each in published)
        if self._has_used_marks:
            self._delete_forgotten_marks()

    def _delete_forgotten_marks(self) -> None:
        """Delete the traits that stood for marks which no provider has and no fetch can name."""
        # Listed first, so that the marks of a fetch in between are not taken for forgotten.
        unused = self._placement.unused_traits(MARK_PREFIX) - {NO_MATCH}
        unused -= self._ledger.read(marked_profiles.list_marks)
        for name in sorted(unused)[:MAX_DELETED_MARKS]:
            with suppress(Conflict):  # Another conductor was first, or a provider has it again.
                self._placement.delete_trait(name)

    def _continue_marking(self) -> bool:
        """Have more deployables marked for new choices, and return whether any were left."""
        ledger = self._ledger
        return ledger.read(marked_profiles.is_marking) and ledger.write(
            marked_profiles.continue_marking
        )

    def _delete_provider(self, uuid: str) -> bool:
        """Delete a provider, and return whether it is gone. One with allocations is reserved."""
        placement = self._placement
        try:
            for provider in placement.providers(uuid=uuid):
                shown = placement.inventories(uuid)
                placement.set_inventories(uuid, shown, {}, provider.generation)
                if consumers := placement.allocations(uuid):
                    raise Conflict(f"it has allocations of {', '.join(consumers)}")
                placement.delete(uuid)
        except Conflict as error:
            LOG.warning("The provider %s of a forgotten device stays: %s", uuid, error)
            return False
        return True

    def _run_policy(self) -> bool:
        """Change types if supply or demand has changed, and return whether any was changed.

        While nothing happens this costs one statement.
        """
        ledger, before = self._ledger, self._demand_version
        version = ledger.read(nova_retyping.read_demand_version)
        if version == before and not (self._supply_changed or version.urgent):
            return False
        if before is None or version.profiles != before.profiles:
            self._profile_requests = ledger.read(nova_retyping.list_profile_requests)
        self._supply_changed = True  # So that the policy runs again if what follows fails.
        decision = ledger.read(nova_retyping.decide_types, self._profile_requests, self._options)
        if decision:
            unmanaged = self._include_unmanaged
            ledger.write(nova_retyping.apply_decision, decision, include_unmanaged=unmanaged)
        self._demand_version, self._supply_changed = version, False
        return bool(decision.changes)

    def _publish_batch(self, ids: Sequence[int]) -> bool:
        """Publish these deployables. Return whether that may have left more to publish."""
        ledger, unmanaged = self._ledger, self._include_unmanaged
        if self._nodes is None:
            self.sweep()
        jobs, stale = ledger.write(placement_jobs.take_jobs, ids, include_unmanaged=unmanaged)
        if stale:
            ledger.write(placement_jobs.update_assignments, stale, include_unmanaged=unmanaged)
        for done, job in enumerate(jobs):
            try:
                self._run_job(job)
            except Conflict as error:
                LOG.log(log.WARNING if job.publication.failures else log.DEBUG, "%s", error)
                ledger.write(placement_jobs.retry_jobs, [job], str(error), refused=True)
                ledger.write(retired_providers.retire_if_forgotten, job)
            except Unavailable as error:
                ledger.write(placement_jobs.retry_jobs, jobs[done:], str(error))
                ledger.write(retired_providers.retire_if_forgotten, job)
                raise
        return bool(stale) or any(job.is_retyping or job.removes_marks for job in jobs)

    def _run_job(self, job: PublishJob) -> None:
        """Write one provider, and record the result in the ledger."""
        result = self._write_provider(job)
        if result is None:
            self._ledger.write(retired_providers.abandon_job, job)
            return
        unmanaged = self._include_unmanaged
        self._ledger.write(
            placement_jobs.finish_job, job, result, self._options, include_unmanaged=unmanaged
        )

    def _write_provider(self, job: PublishJob) -> PublishResult | None:
        """Write a provider's traits and inventories. Return None if the job is out of date."""
        placement, uuid, wanted = self._placement, job.rp_uuid, job.wanted
        if absent := self._ensure_provider(job):
            return absent
        before, generation = placement.traits(uuid)
        # Asked after the generation was read, so whoever acts on a later change fails our writes.
        unmanaged = self._include_unmanaged
        if not self._ledger.read(placement_jobs.is_job_current, job, include_unmanaged=unmanaged):
            return None
        shown = placement.inventories(uuid)
        # A mark is accel's even if the ledger has no record of it, as after a restore.
        others = {each for each in before - set(job.publication.own_traits) if not is_mark(each)}
        traits = others | set(wanted.traits)
        try:
            generation = placement.set_traits(uuid, before, traits, generation)
        except Conflict:
            if job.publication.failures:
                # A repeated conflict is no race. Reserve it, as its traits are wrong.
                placement.set_inventories(uuid, shown, {}, placement.traits(uuid)[1])
            raise
        if job.is_retyping:
            result = self._advance_retype(job, shown, generation)
        else:
            result = self._write_inventories(job, shown, generation)
        return replace(result, outside_traits=traits - set(wanted.traits))

    def _ensure_provider(self, job: PublishJob) -> PublishResult | None:
        """Create the provider under its compute node, or move it there.

        Return None once it exists, or the job's result if it is not needed or has no parent.
        """
        placement = self._placement
        parents = self._nodes.find(job.host_names) if self._nodes else []
        if current := next(iter(placement.providers(uuid=job.rp_uuid)), None):
            if len(parents) == 1 and current.parent != parents[0].uuid:
                placement.set_parent(current, parents[0].uuid)
            return None
        absent = PublishResult(retype=RetypeStep.DONE if job.is_retyping else None)
        if job.offer_set is None:
            return absent
        if len(parents) != 1:
            parents = placement.providers(name=job.host_names[0]) or parents
        if len(parents) != 1:
            return replace(absent, fault=_log_missing_parent(job, parents))
        placement.create(job.rp_uuid, job.name, parents[0].uuid)
        return None

    def _write_inventories(self, job: PublishJob, shown: Records, generation: int) -> PublishResult:
        """Write the wanted inventories, or reserve all if an earlier allocation conflicts.

        Each write carries `generation`, which a claim raises, so no claim can come unseen
        between the reading of the allocations and the write.
        """
        placement, wanted, last = self._placement, job.wanted, job.publication.shown
        surplus = _own_classes(job, shown) - wanted.inventories.keys()
        new_terms = bool(last and shown and wanted.offer and wanted.claim_terms != last.claim_terms)
        granted = placement.allocations(job.rp_uuid) if surplus or new_terms else {}
        conflicting = [name for name in granted if _is_conflicting(job, name, granted[name])]
        if new_terms and conflicting:
            placement.set_inventories(job.rp_uuid, shown, {}, generation)
            raise Conflict(
                f"{job.name} is reserved, as {conflicting[0]} has an allocation there and no bind"
            )
        unused = surplus.difference(*granted.values())
        return PublishResult(
            placement.set_inventories(job.rp_uuid, shown, wanted.inventories, generation, unused)
        )

    def _advance_retype(self, job: PublishJob, shown: Records, generation: int) -> PublishResult:
        """Take the next step in withdrawing a provider from Nova, going by what Placement shows.

        The steps are: reserve all units, wait, check that every allocation is bound, and drop the
        classes that none has. Only a free part's retype has any that are bound.

        Each write carries the provider's generation and each step is stored, so any conductor can
        take over.
        """
        placement, uuid = self._placement, job.rp_uuid
        reserved = placement.set_inventories(uuid, shown, {}, generation)
        if reserved != generation or job.assignment.until is None:
            return PublishResult(reserved, retype=RetypeStep.BEGUN)
        if not job.retype_wait_over:
            return PublishResult(generation)
        wait = timedelta(seconds=self._options.drain_time)
        if self._ledger.read(clock_jumps.jumped_forward_within, wait):
            # The wait may not really have passed, so it starts again.
            return PublishResult(generation, retype=RetypeStep.BEGUN)
        granted = placement.allocations(uuid)
        if any(consumer not in job.instances for consumer in granted):
            return PublishResult(generation, retype=RetypeStep.VETOED)
        unused = _own_classes(job, shown).difference(*granted.values())
        dropped = placement.set_inventories(uuid, shown, {}, generation, unused)
        return PublishResult(dropped, retype=RetypeStep.DONE)


def _has_drifted(
    published: PublishedProvider, actual: ProviderSummary | None, nodes: ComputeNodes
) -> bool:
    """Return whether a provider differs from the ledger's record. Any write raises a generation."""
    parents = [node.uuid for node in nodes.find(published.host_names)]
    if actual is None:
        can_be_created = published.needed and len(parents) == 1
        return published.generation is not None or can_be_created
    wrong_parent = len(parents) == 1 and actual.parent not in parents
    return wrong_parent or actual.generation != published.generation


def _own_classes(job: PublishJob, shown: Records) -> set[str]:
    """Return those of a provider's resource classes that accel may remove.

    There are none while its driver offers nothing: the classes then stay, reserved.
    """
    if not job.offer_set:
        return set()
    return {name for name in shown if name in job.classes or name.startswith(CLASS_PREFIX)}


def _is_conflicting(job: PublishJob, consumer: str, amounts: Mapping[str, int]) -> bool:
    """Return whether an allocation under earlier terms could collide with one under the new."""
    if consumer in job.instances:  # It is bound, so the new inventories account for it.
        return False
    inventories = job.wanted.inventories
    excludes_all_others = any(
        each.total == 1 and name in amounts
        for name, each in inventories.items()
        if name in job.classes or name == CLAIM_CLASS
    )
    same_type = len(amounts) > 1 and amounts.keys() <= inventories.keys()
    return not (excludes_all_others or same_type)


def _log_missing_parent(job: PublishJob, matches: list[ProviderSummary]) -> str:
    """Log that no single compute node matches the job's host, and return that as a fault."""
    problem = "there is no such compute node yet"
    if matches:
        problem = f"several compute nodes match ({', '.join(each.name for each in matches)})"
    fault = f"host {job.host_names[0]}: {problem}; see [agent] resource_provider_name"
    LOG.warning("%r is not in Placement: %r", job.name, fault)
    return fault
