"""Refuses a claim that would take a scheduler's units, or reach another tenant's FPGA data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from accel.errors import Refused
from accel.ledger.deployable_store import StoredDeployable, Van
from accel.model.devices import fpga_wiping
from accel.model.hardware import Holding, Place, Tenure
from accel.model.scheduling import assignments, fit
from accel.model.states import WANTED

SHARED_MEMORY = (
    f"its functions share its memory, and another instance has one; {fpga_wiping.WAIVER_ADVICE}"
)


@dataclass
class KnownAllocations:
    """What the API has so far read of Placement's allocations, for one claim.

    A transaction may not call Placement. So `check` raises for what it lacks, and the API fills
    that in and tries again.
    """

    units: dict[str, Mapping[str, int]] = field(default_factory=dict)
    """The number of units of each consumer, by provider."""
    closed_providers: frozenset[str] = frozenset()
    """The providers that the claim must avoid, as Placement has granted their free units."""
    unreachable: bool = False
    """Placement did not answer, so the claim goes ahead unchecked."""


class NeedsAllocations(Exception):
    """The caller must read this provider's allocations, and try again."""

    def __init__(self, provider: str) -> None:
        self.provider = provider


class AllocatedInPlacement(Exception):
    """The caller must add this provider to `closed_providers`, and try again."""

    def __init__(self, provider: str) -> None:
        self.provider = provider


def check(deployable: StoredDeployable, van: Van, allocations: KnownAllocations | None) -> None:
    """Raise Refused, or one of this module's exceptions, if the new VAN may not be added."""
    name, assignment, place = deployable.row.name, deployable.assignment, van.unit.place
    if van.owner.arq_uuid and (why := _why_memory_is_unsafe(deployable, van)):
        raise _memory_refusal(deployable, why)

    # Nova may bind on a deployable that no scheduler has, as it does without Placement.
    scheduler = van.request.scheduler
    if van.by_nova and assignment.scheduler:
        scheduler = assignments.NOVA
    if scheduler:
        if why := assignments.claim_objection(assignment, deployable.spec, place.offer, scheduler):
            raise Refused(f"Cannot bind on {name}: {why}.", [f"{name}: {why}"])
    elif assignment.scheduler == assignments.NOVA and allocations and not allocations.unreachable:
        _require_room_for_allocations(deployable, place, allocations)


def require_unshared_memory(deployable: StoredDeployable, van: Van) -> None:
    """Raise Refused if the VAN is on an FPGA whose memory another instance uses too."""
    if fpga_wiping.is_exclusive(deployable.spec) and _has_other_instance(deployable, van):
        raise _memory_refusal(deployable, SHARED_MEMORY)


def _memory_refusal(deployable: StoredDeployable, why: str) -> Refused:
    name = deployable.row.name
    return Refused(f"Cannot bind on {name}: {why}.", [f"{name}: {why}"], fit.Cause.CLOSED)


def _has_other_instance(deployable: StoredDeployable, van: Van) -> bool:
    return any(
        other.state in WANTED and other.owner.instance_uuid != van.owner.instance_uuid
        for other in deployable.vans.values()
    )


def _why_memory_is_unsafe(deployable: StoredDeployable, van: Van) -> str | None:
    """Return why the VAN's owner could read another tenant's data in an FPGA, or None."""
    spec, owner = deployable.spec, van.owner
    if not fpga_wiping.is_exclusive(spec):
        return None
    why = fpga_wiping.why_project_refused(spec, deployable.state().reserved_for, owner.project_id)
    if why or van.request.scheduler != assignments.KUBERNETES:
        return why
    # Here one project does not mean one tenant. Namespaces may be mapped to the same project,
    # and the device plugin binds every pod's units for its own before it transfers them.
    shared = _has_other_instance(deployable, van)
    return fpga_wiping.why_not_scheduled(spec) or (SHARED_MEMORY if shared else None)


def _require_room_for_allocations(
    deployable: StoredDeployable, place: Place, allocations: KnownAllocations
) -> None:
    """Raise unless `place` leaves room for the servers that Nova has scheduled but not bound."""
    provider = deployable.row.rp_uuid
    if provider not in allocations.units:
        raise NeedsAllocations(provider)
    bound = {van.owner.instance_uuid for van in deployable.vans.values() if van.by_nova}
    granted = allocations.units[provider]
    unbound_units = sum(units for consumer, units in granted.items() if consumer not in bound)
    offer = deployable.spec.offer(deployable.assignment.offer or "")
    if unbound_units and offer:
        held = (*deployable.state().held, Holding("", place, Tenure.OWNED))
        if unbound_units > fit.free_units(deployable.spec, held, offer):
            raise AllocatedInPlacement(provider)
