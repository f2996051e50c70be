"""Gives a request's claim the allocations in the API's Placement, if it has one."""

from collections.abc import Callable
from typing import TypeVar

from accel.api.context import RequestContext
from accel.ledger.supply import placement_grants
from accel.ledger.supply.claim_guard import KnownAllocations

T = TypeVar("T")


def claim_around_allocations(
    ctx: RequestContext, claim: Callable[[KnownAllocations | None], T]
) -> T:
    """Call `claim` until it takes no unit that Placement has granted to one of Nova's servers."""
    placement = ctx.backend.cloud.placement
    read_grants = placement.allocations if placement else None
    return placement_grants.claim_around_allocations(read_grants, claim)
