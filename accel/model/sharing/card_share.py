"""How much of a card one unit counts as, in quotas and in usage."""

from accel.model.hardware import Deployable, Place
from accel.model.profiles import GPU_CLASSES

COUNTED_AS_CARDS = (*GPU_CLASSES, "FPGA")
"""Units of other classes, such as NICs, drives and CPUs, count only as units."""


def share_of_deployable(deployable: Deployable, resource_class: str, place: Place) -> float:
    """Return the largest part that a unit takes of any counter, or 0 if it is not of a card."""
    if resource_class not in COUNTED_AS_CARDS:
        return 0
    counters = deployable.counters
    parts = [amount / counters[name] for name, amount in place.draws.items() if counters.get(name)]
    offer = deployable.offer(place.offer)
    if offer and offer.positions:
        parts.append(1 / len(offer.positions))
    return min(1, max(parts, default=1))
