"""The one function through which every claim gives units an owner.

Nova's PATCH (`bind_arqs`), bindings, which Kubernetes uses too (`bind_profile`), adoptions and
programming each choose their units, and then call `write`. A rule for all claims belongs there.

VANs that only record what a host already holds are not claims, and no rule may refuse them. So
`cyborg_import` writes its own, with Cyborg's owners, as do `backup_recovery`, without an owner,
and `forgotten_devices`, already released.
"""

import itertools
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from accel.errors import Conflict, LacksTraits, NoRoom, Refused
from accel.ledger.allocation import arqs, ownership
from accel.ledger.deployable_store import Owner, StoredDeployable, Van
from accel.ledger.projects import quota_check
from accel.ledger.scheduling import host_search
from accel.ledger.supply import claim_guard
from accel.ledger.supply.claim_guard import KnownAllocations
from accel.ledger.transaction import Transaction
from accel.model.hardware import Place, Unit
from accel.model.profiles import Request
from accel.model.scheduling import fit, matching
from accel.model.scheduling.locality import partitions
from accel.model.scheduling.state import PlacedUnit
from accel.model.states import WANTED, ArqState, VanState
from accel.model.topology import Partition, Partitioning

ERROR_BY_CAUSE: Mapping[fit.Cause, type[Refused]] = {
    fit.Cause.TRAITS: LacksTraits,
    fit.Cause.MODE: NoRoom,
    fit.Cause.FULL: NoRoom,
}


@dataclass(frozen=True)
class ClaimedArq:
    """What to write on the ARQ of a claim, beside `bound_columns`."""

    slot: int
    columns: Mapping[str, object]
    id: int | None = None
    """The row to update. Without one, the ARQ is inserted."""
    incoming: bool = False
    """It is at the destination of a move."""


@dataclass(frozen=True)
class Claim:
    """One unit for one owner."""

    deployable: StoredDeployable
    van: Van
    """From `new_van`, or one of the deployable's VANs with its new owner filled in."""
    arq: ClaimedArq | None = None
    """None for a VAN that only loads a bitstream."""

    @property
    def adopts(self) -> bool:
        return self.van.unit.uuid in self.deployable.vans

    def placed_unit(self) -> PlacedUnit:
        unit = self.van.unit
        return PlacedUnit(self.van.request, self.deployable.state(), unit.place, unit.partition)


def new_van(
    tx: Transaction,
    deployable: StoredDeployable,
    request: Request,
    place: Place,
    owner: Owner,
    *,
    by_nova: bool = False,
) -> Van:
    """Return a `Preparing` VAN for a place that the planner chose. Nothing is written."""
    # The agent verifies the unit's traits, and knows only those of the driver.
    added_traits = deployable.overrides.all_traits
    unit = Unit(
        uuid=str(uuid.uuid4()),
        deployable=deployable.row.name,
        place=place,
        traits=tuple(trait for trait in request.required if trait not in added_traits),
        preloads=owner.arq_uuid is None,
        identity=deployable.spec.identity,
    )
    request = matching.with_offer_class(request, deployable.spec.offer(place.offer))
    request = replace(request, permitted=None)
    return Van(VanState.PREPARING, request, unit, owner, tx.caller.request_id, by_nova=by_nova)


def write(
    tx: Transaction,
    claims: Sequence[Claim],
    allocations: KnownAllocations | None = None,
    on_host: Sequence[StoredDeployable] = (),
    evacuating: Collection[str] = (),
) -> None:
    """Write the claims' VANs and ARQs. The caller holds the hosts' locks.

    `on_host` saves a statement if the claims are on one host: it has all that host's deployables.
    Raise what `claim_guard.check` raises, Refused if the units break the rules of partitions,
    Conflict if an instance is another project's, or OverQuota. No quota refuses the instances
    that Nova is `evacuating`.
    """
    claims = _with_partitions(tx, claims, on_host)
    for claim in claims:
        if claim.adopts:
            # It takes no more capacity than before, so no scheduler's grant is in its way.
            had_owner = claim.deployable.vans[claim.van.unit.uuid].owner.instance_uuid
            claim.deployable.reassign_van(claim.van, "transferred" if had_owner else "adopted")
        else:
            claim_guard.check(claim.deployable, claim.van, allocations)
            claim.deployable.add_van(claim.van, "claimed")
    tx.flush()  # The ARQs refer to the VANs.

    inserts, updates, owners = [], [], []
    for claim in claims:
        van, arq = claim.van, claim.arq
        if arq is None:
            continue
        row = bound_columns(claim.deployable, van.unit.uuid, van.owner, arq.slot)
        row |= {**arq.columns, "project_id": van.owner.project_id}
        if arq.id is None:
            inserts.append({**row, "incoming": arq.incoming})
        else:
            updates.append({**row, "arq": arq.id})
        # An admin's move only replaces what the instance already has.
        if not (arq.incoming and tx.caller.sees_all):
            owners.append(van.owner)
    if inserts:
        tx.execute(arqs.INSERT, inserts)
    if updates:
        tx.execute(arqs.UPDATE, updates)
    # Checked last, as first claims on different hosts share no lock. They do share slot 0, whose
    # unique key makes the later one wait for the earlier, so the check sees that one's ARQs.
    if owners:
        ownership.require_same_project(tx, owners)
    _require_within_quotas(tx, [claim.van for claim in claims], evacuating)


def _require_within_quotas(tx: Transaction, vans: Sequence[Van], exempt: Collection[str]) -> None:
    """Check each project's new VANs. It comes last, as it keeps the project's claims waiting."""
    by_project = defaultdict(list)
    for van in vans:
        instance, project = van.owner.instance_uuid, van.owner.project_id
        if instance and project and instance not in exempt:
            by_project[project].append(van.unit.uuid)
    for project in sorted(by_project):
        quota_check.require_within_quota(tx, project, by_project[project])


def _with_partitions(
    tx: Transaction, claims: Sequence[Claim], loaded: Sequence[StoredDeployable]
) -> list[Claim]:
    """Return the claims with `Unit.partition` set where an instance's units are exactly one."""
    by_instance = defaultdict(list)
    for claim in claims:
        location, instance = claim.deployable.row.location, claim.van.owner.instance_uuid
        offer = claim.deployable.spec.offer(claim.van.unit.place.offer)
        is_member = location and location.partitions
        if instance and (is_member or (offer and offer.partitioning is not Partitioning.NONE)):
            by_instance[instance].append(claim)
    changed = {}
    for instance, own in by_instance.items():
        host_id = own[0].deployable.row.host_id
        on_host = loaded or host_search.load_hosts(tx, [host_id])[host_id]
        if own[0].adopts:
            _require_undivided(instance, own, on_host)
        elif partition := _choose_partition(tx, instance, own, on_host):
            members = [each for each in own if partitions.is_partitioned(each.placed_unit())]
            claim_id = members[0].van.unit.uuid
            for each in members:
                unit = replace(each.van.unit, partition=partition, partition_claim=claim_id)
                changed[unit.uuid] = replace(each, van=replace(each.van, unit=unit))
    return [changed.get(claim.van.unit.uuid, claim) for claim in claims]


def _choose_partition(
    tx: Transaction, instance: str, own: Sequence[Claim], on_host: Sequence[StoredDeployable]
) -> Partition | None:
    """Return the partition that one instance's new units are, if any. Raise Refused if need be."""
    in_use = host_search.partitions_in_use(on_host)
    new = [claim.placed_unit() for claim in own]
    for claim, unit in zip(own, new, strict=True):
        if partition := in_use.get(unit.state.location.address):
            refusal = fit.Refusal(fit.Cause.MODE, partitions.why_closed(partition))
            raise refusal_error(f"Cannot bind {instance}", claim.deployable.row.name, refusal)
    # The two ends of a move are apart, even on one host.
    incoming = any(claim.arq and claim.arq.incoming for claim in own)
    owners = {van.owner.instance_uuid for each in on_host for van in each.vans.values()}
    rows = arqs.list_holding_units(tx, [instance]) if instance in owners else ()
    held = host_search.held_units(on_host, {r.van_uuid for r in rows if r.incoming == incoming})
    partition = partitions.find_partition(new, held)
    if partition and partition.companions and own[0].van.by_nova:
        partition = None  # Nova gives a guest one device for each ARQ, and so no companions.
    if reason := partitions.why_refused(new, held) or (partition and partition.closed):
        raise Refused(f"Cannot bind instance {instance}: {reason}.", [reason])
    return partition


def _require_undivided(
    instance: str, own: Sequence[Claim], on_host: Sequence[StoredDeployable]
) -> None:
    """Raise Conflict if an adoption would share a partition between two instances."""
    adopted = {claim.van.unit.partition for claim in own} - {None}
    for van in (van for deployable in on_host for van in deployable.vans.values()):
        other, partition = van.owner.instance_uuid, van.unit.partition
        in_use = van.state in WANTED and other not in (None, instance)
        if partition and partition in adopted and in_use:
            raise Conflict(
                f"Instance {other} has VAN {van.unit.uuid} of partition {partition.name}, "
                "and all of a partition's units must go to one instance."
            )


def bound_columns(
    deployable: StoredDeployable, van_uuid: str, owner: Owner, slot: int
) -> dict[str, object]:
    """Return the columns that tie an ARQ to its VAN, its instance and its host."""
    return {
        "state": ArqState.BIND_STARTED,
        "instance_uuid": owner.instance_uuid,
        "project_id": owner.project_id,
        "slot": slot,
        "host_id": deployable.row.host_id,
        "hostname": deployable.row.hostname,
        "rp_uuid": deployable.row.rp_uuid,
        "van_uuid": van_uuid,
    }


def free_slots(taken: Collection[int]) -> Iterator[int]:
    """Yield an instance's unused slot numbers, lowest first."""
    return (slot for slot in itertools.count() if slot not in taken)


def refusal_error(what: str, deployable: str, refusal: fit.Refusal) -> Refused:
    """Return the error for a deployable's refusal. Its message starts with `what`."""
    reason = f"{deployable}: {refusal.text(for_admin=False)}"  # Nova passes it on to the tenant.
    error = ERROR_BY_CAUSE.get(refusal.cause, Refused)
    return error(f"{what} on {reason}.", [reason], refusal.cause)
