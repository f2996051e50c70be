"""Keeps Placement what the ledger says, whatever has happened to it."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta

from oslo_log import log

from accel.conductor import retirement
from accel.errors import Conflict, Unavailable
from accel.ledger import clock_jumps
from accel.ledger.supply import nova_retyping, placement_jobs, retired_providers
from accel.ledger.supply.placement_jobs import PublishJob, PublishResult, RetypeStep
from accel.ledger.transaction import Ledger
from accel.model.hostnames import same_host
from accel.model.supply.nova_policy import SupplyOptions
from accel.model.supply.nova_requests import NovaRequest
from accel.model.supply.placement_inventory import CLAIM_CLASS, CLASS_PREFIX
from accel.openstack.placement import Placement, ProviderSummary, Records

LOG = log.getLogger(__name__)
BATCHES_PER_DECISION = 5
MAX_ROUNDS = 6
SWEEP = 1000
"""The deployables that one sweep looks at."""


class ComputeNodes:
    """Root providers, found by a host's name with or without its domain."""

    def __init__(self, providers: Iterable[ProviderSummary]) -> None:
        self._by_first_label: dict[str, list[ProviderSummary]] = defaultdict(list)
        for each in providers:
            if each.parent is None:
                self._by_first_label[each.name.lower().partition(".")[0]].append(each)

    def find(self, names: Iterable[str]) -> list[ProviderSummary]:
        """More than one means that a short name is ambiguous."""
        for name in names:
            near = self._by_first_label.get(name.lower().partition(".")[0], [])
            alike = [each for each in near if same_host(each.name, name)]
            if found := [each for each in alike if each.name == name] or alike:
                return found
        return []


class PlacementSync:
    def __init__(
        self,
        ledger: Ledger,
        placement: Placement,
        settings: SupplyOptions,
        check_nova: Callable[[], None],
        *,
        unmanaged_too: bool,
    ) -> None:
        self._check_nova = check_nova
        self._ledger = ledger
        self._placement = placement
        self._settings = settings
        self._unmanaged_too = unmanaged_too
        self._nodes: ComputeNodes | None = None
        self._swept = 0
        self._news: nova_retyping.DemandVersion | None = None
        self._wants: Sequence[NovaRequest] = ()
        self._has_changed = True

    def publish(self) -> None:
        """Write what has changed in the ledger, and change the types that should.

        What changes during a round is left to the next, or a busy fleet would never let one end.
        """
        for _ in range(MAX_ROUNDS):
            began, batches, follows = self._ledger.clock(), 0, False
            while ids := self._ledger.read(placement_jobs.list_due, began):
                self._has_changed, batches = True, batches + 1
                follows |= self._publish(ids)
                if batches % BATCHES_PER_DECISION == 0:
                    follows |= self._steer()
                if len(ids) < placement_jobs.BATCH:
                    break
            if not (self._steer() or follows):
                return

    def sweep(self) -> None:
        """Find what changed behind accel's back: any write raises a generation.

        Placement has no paging, so a large fleet is looked at in turns, host by host.
        """
        # Here, because nothing is published before the first sweep.
        self._check_nova()
        self._has_changed = True  # Another conductor may have died before it could decide.
        self._ledger.write(nova_retyping.expire_functions)
        retirement.remove_providers(self._ledger, self._placement)
        known = self._ledger.read(placement_jobs.list_published, self._swept, SWEEP)
        if self._nodes is None and len(known) == SWEEP:
            # Or conductors that restart often would all keep to the first hosts.
            self._swept = random.randrange(self._ledger.read(placement_jobs.last_deployable_id))
            known = self._ledger.read(placement_jobs.list_published, self._swept, SWEEP)
        if self._swept or len(known) == SWEEP:
            self._nodes = nodes = ComputeNodes(self._placement.providers(required="COMPUTE_NODE"))
            self._swept = known[-1].id if len(known) == SWEEP else 0
            roots = {node.uuid for each in known for node in nodes.find(each.host_names)}
            found = [each for root in roots for each in self._placement.providers(in_tree=root)]
        else:
            found = self._placement.providers()
            self._nodes = nodes = ComputeNodes(found)
        listed = {each.uuid: each for each in found}
        suspect = []
        for each in known:
            parents = [node.uuid for node in nodes.find(each.host_names)]
            if provider := listed.get(each.rp_uuid):
                strayed = len(parents) == 1 and provider.parent not in parents
                changed = strayed or provider.generation != each.generation
            else:
                changed = each.generation is not None or (each.needed and len(parents) == 1)
            if changed:
                suspect.append(each.id)
        for start in range(0, len(suspect), 500):
            self._ledger.write(placement_jobs.force_resync, suspect[start : start + 500])

    def _steer(self) -> bool:
        """While nothing happens this costs one statement."""
        news, before = self._ledger.read(nova_retyping.read_demand_version), self._news
        if news == before and not (self._has_changed or news.urgent):
            return False
        if before is None or news.profiles != before.profiles:
            self._wants = self._ledger.read(nova_retyping.list_profile_requests)
        self._has_changed = True
        if decision := self._ledger.read(nova_retyping.decide_types, self._wants, self._settings):
            self._ledger.write(
                nova_retyping.apply_decision, decision, unmanaged_too=self._unmanaged_too
            )
        self._news, self._has_changed = news, False
        return bool(decision.changes)

    def _publish(self, ids: Sequence[int]) -> bool:
        """Whether it has changed a listing, which has to be published in its turn."""
        ledger, unmanaged_too = self._ledger, self._unmanaged_too
        if self._nodes is None:
            self.sweep()
        jobs, unsettled = ledger.write(placement_jobs.take_jobs, ids, unmanaged_too=unmanaged_too)
        if unsettled:
            ledger.write(placement_jobs.update_assignments, unsettled, unmanaged_too=unmanaged_too)
        for done, job in enumerate(jobs):
            try:
                if result := self._write(job):
                    ledger.write(
                        placement_jobs.finish_job,
                        job,
                        result,
                        self._settings,
                        unmanaged_too=unmanaged_too,
                    )
                else:
                    ledger.write(retired_providers.abandon_job, job)
            except Conflict as error:
                LOG.log(log.WARNING if job.publication.failures else log.DEBUG, "%s", error)
                ledger.write(placement_jobs.retry_jobs, [job], str(error), refused=True)
                ledger.write(retired_providers.retire_if_forgotten, job)
            except Unavailable as error:
                ledger.write(placement_jobs.retry_jobs, jobs[done:], str(error))
                ledger.write(retired_providers.retire_if_forgotten, job)
                raise
        return bool(unsettled) or any(job.is_retyping for job in jobs)

    def _write(self, job: PublishJob) -> PublishResult | None:
        """None if the job has been overtaken."""
        placement, uuid, wanted = self._placement, job.rp_uuid, job.wanted
        if absent := self._find_or_create(job):
            return absent
        before, generation = placement.traits(uuid)
        # Asked after the generation was read, so whoever acts on a later change fails our writes.
        if not self._ledger.read(
            placement_jobs.is_job_current, job, unmanaged_too=self._unmanaged_too
        ):
            return None
        shown = placement.inventories(uuid)
        traits = (before - set(job.publication.own_traits)) | set(wanted.traits)
        try:
            generation = placement.set_traits(uuid, before, traits, generation)
        except Conflict:
            if job.publication.failures:  # No race, then: it must not be scheduled to as it is.
                placement.set_inventories(uuid, shown, {}, placement.traits(uuid)[1])
            raise
        result = (self._drain if job.is_retyping else self._show)(job, shown, generation)
        return replace(result, outside_traits=traits - set(wanted.traits))

    def _find_or_create(self, job: PublishJob) -> PublishResult | None:
        """A result if there can be no provider."""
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
            return replace(absent, fault=_no_parent(job, parents))
        placement.create(job.rp_uuid, job.name, parents[0].uuid)
        return None

    def _show(self, job: PublishJob, shown: Records, generation: int) -> PublishResult:
        """Every write is under `generation`, which a claim raises, so none slips past a look."""
        placement, wanted, last = self._placement, job.wanted, job.publication.shown
        surplus = _own(job, shown) - wanted.inventories.keys()
        turns = bool(last and shown and wanted.offer and wanted.claim_terms != last.claim_terms)
        granted = placement.allocations(job.rp_uuid) if surplus or turns else {}
        rivals = [name for name, amounts in granted.items() if _is_rival(job, name, amounts)]
        if turns and rivals:
            placement.set_inventories(job.rp_uuid, shown, {}, generation)
            raise Conflict(
                f"{job.name} is reserved, as {rivals[0]} has an allocation there and no bind"
            )
        unused = surplus.difference(*granted.values())
        return PublishResult(
            placement.set_inventories(job.rp_uuid, shown, wanted.inventories, generation, unused)
        )

    def _drain(self, job: PublishJob, shown: Records, generation: int) -> PublishResult:
        """Reserve, wait, check, drop. Each step starts from what Placement shows."""
        placement, uuid = self._placement, job.rp_uuid
        reserved = placement.set_inventories(uuid, shown, {}, generation)
        if reserved != generation or job.assignment.until is None:
            return PublishResult(reserved, retype=RetypeStep.BEGUN)
        if not job.retype_wait_over:
            return PublishResult(generation)
        if self._ledger.read(
            clock_jumps.jumped_forward_within, timedelta(seconds=self._settings.drain_time)
        ):
            return PublishResult(
                generation, retype=RetypeStep.BEGUN
            )  # The wait may not have passed.
        if placement.allocations(uuid):
            return PublishResult(generation, retype=RetypeStep.VETOED)
        dropped = placement.set_inventories(uuid, shown, {}, generation, _own(job, shown))
        return PublishResult(dropped, retype=RetypeStep.DONE)


def _own(job: PublishJob, shown: Records) -> set[str]:
    """While its driver offers nothing, a provider's classes stay, reserved."""
    return {
        name
        for name in shown
        if job.offer_set and (name in job.classes or name.startswith(CLASS_PREFIX))
    }


def _is_rival(job: PublishJob, consumer: str, amounts: Mapping[str, int]) -> bool:
    """Whether it was granted under earlier terms, and may yet be bound. One unit excludes all."""
    units = job.wanted.inventories
    alone = any(
        each.total == 1 and name in amounts
        for name, each in units.items()
        if name in job.classes or name == CLAIM_CLASS
    )
    same_type = len(amounts) > 1 and amounts.keys() <= units.keys()
    return not (consumer in job.instances or alone or same_type)


def _no_parent(job: PublishJob, found: list[ProviderSummary]) -> str:
    names = ", ".join(each.name for each in found)
    what = (
        f"several compute nodes match ({names})" if found else "there is no such compute node yet"
    )
    fault = f"host {job.host_names[0]}: {what}; see [agent] resource_provider_name"
    LOG.warning("%r is not in Placement: %r", job.name, fault)
    return fault
