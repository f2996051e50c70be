"""Keeps a claim from taking what a scheduler may have granted to another."""

from typing import TYPE_CHECKING

from accel.errors import Refused
from accel.model.devices import fpga_wiping
from accel.model.hardware import Holding, Place, Tenure
from accel.model.records import Caller
from accel.model.scheduling import assignments, fit
from accel.model.states import WANTED

if TYPE_CHECKING:
    from accel.ledger.deployable_store import Owner, StoredDeployable

SHARED_MEMORY = (
    f"its functions share its memory, and another instance has one; {fpga_wiping.WAIVER_ADVICE}"
)


class NeedsAllocations(Exception):
    """The caller must read this provider's allocations, and try again."""


class AllocatedInPlacement(Exception):
    """The caller must leave this provider alone, and try again."""


def check_project(account: "StoredDeployable", owner: "Owner", scheduler: str | None) -> None:
    """Refuse a claim that could read another tenant's data in an FPGA's memory."""
    shape, name = account.spec, account.row.name
    why = fpga_wiping.why_project_refused(shape, account.state().reserved_for, owner.project_id)
    if scheduler == assignments.KUBERNETES and not why:
        # All of a cluster's tenants bind as one project.
        others = (van.owner for van in account.vans.values() if van.state in WANTED)
        shared = any(each.instance_uuid != owner.instance_uuid for each in others)
        why = fpga_wiping.why_not_scheduled(shape) or (SHARED_MEMORY if shared else None)
    if why:
        raise Refused(f"Cannot bind on {name}: {why}.", [f"{name}: {why}"], fit.Cause.CLOSED)


def check_claim(
    account: "StoredDeployable", caller: Caller, scheduler: str | None, place: Place
) -> None:
    """`scheduler` is None if accel chose the place."""
    row, current = account.row, account.assignment
    if scheduler:
        if why := assignments.claim_objection(current, account.spec, place.offer, scheduler):
            raise Refused(f"Cannot bind on {row.name}: {why}.", [f"{row.name}: {why}"])
    elif current.scheduler == assignments.NOVA and caller.granted is not None:
        if row.rp_uuid not in caller.granted:
            raise NeedsAllocations(row.rp_uuid)
        bound = {van.owner.instance_uuid for van in account.vans.values() if van.by_nova}
        coming = sum(
            n for consumer, n in caller.granted[row.rp_uuid].items() if consumer not in bound
        )
        held = (*account.state().held, Holding("", place, Tenure.OWNED))
        offer = account.spec.offer(current.offer or "")
        if coming and offer and coming > fit.free_units(account.spec, held, offer):
            raise AllocatedInPlacement(row.rp_uuid)
