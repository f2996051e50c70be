"""Keeps accel's own claims off the units that Placement has granted to Nova's servers.

A grant can still lose to a claim if it comes between this look and the conductor's next write,
about a second later, or if the look fails.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from oslo_log import log

from accel.errors import Conflict, Unavailable
from accel.ledger.supply.claim_guard import AllocatedInPlacement, KnownAllocations, NeedsAllocations

LOG = log.getLogger(__name__)
T = TypeVar("T")

ReadGrants = Callable[[str], Mapping[str, Mapping[str, int]]]
"""Returns a provider's allocations from Placement: for each consumer, the amounts by class."""


def claim_around_allocations(
    read_grants: ReadGrants | None, claim: Callable[[KnownAllocations | None], T]
) -> T:
    """Call `claim` until it goes through, reading from Placement each allocation that it needs."""
    if read_grants is None:
        return claim(None)
    known = KnownAllocations()
    while True:
        try:
            return claim(known)
        except AllocatedInPlacement as taken:
            known.closed_providers |= {taken.provider}
        except NeedsAllocations as need:
            try:
                known.units[need.provider] = _units_by_consumer(read_grants, need.provider)
            except Unavailable as outage:
                LOG.warning("Binding without a look at the claims in Placement: %s", outage)
                known.unreachable = True


def _units_by_consumer(read_grants: ReadGrants, provider: str) -> dict[str, int]:
    """Return how many of a provider's units Placement has granted to each consumer."""
    try:
        allocations = read_grants(provider)
    except Conflict:  # Placement has no such provider.
        return {}
    return {consumer: max(amounts.values()) for consumer, amounts in allocations.items()}
