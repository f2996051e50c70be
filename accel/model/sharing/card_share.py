"""How much of a card one unit counts as, in quotas and in usage.

A driver may state it as `Offer.card_share`. Otherwise the units that fill a card share it equally.
"""

from dataclasses import replace

from accel.errors import escape_unprintable
from accel.model.device_validation import LONGEST_NAME
from accel.model.hardware import Deployable, Device, Offer, Place
from accel.model.profiles import CARD_CLASSES, GPU_CLASSES
from accel.model.scheduling import fit

COUNTED_CLASSES = (*GPU_CLASSES, "FPGA")
"""Units of other classes, such as NICs, drives and CPUs, count only as units."""
COUNTED_DEVICE_TYPES = ("GPU", "FPGA", "AICHIP")
"""These count as cards whatever their resource class."""


def share_of_offer(deployable: Deployable, offer: Offer) -> float:
    """Return the part of a card that one unit of an offer counts as."""
    if offer.card_share is not None:
        return offer.card_share
    return _equal_part(deployable, offer) if offer.resource_class in COUNTED_CLASSES else 0


def share_of(deployable: Deployable, resource_class: str, place: Place) -> float:
    """Return the part of a card that the unit at a place counts as."""
    if offer := deployable.known_offer(place.offer):
        share = share_of_offer(deployable, offer)
        if offer.per_context and place.image and place.image.contexts < len(offer.positions):
            return share * len(offer.positions) / place.image.contexts  # Fewer fill the region.
        return share
    if resource_class not in COUNTED_CLASSES:
        return 0
    # Its offer has been withdrawn, or it is imported and its agent has yet to locate it.
    counters = deployable.counters
    parts = [amount / counters[name] for name, amount in place.draws.items() if counters.get(name)]
    return min(parts, default=1 if resource_class in CARD_CLASSES else 0)


def model_of(deployable: Deployable) -> str:
    """Return the product name of the deployable's device, or "" if that is not known."""
    name = next((offer.product_name for offer in deployable.known_offers()), "")
    return escape_unprintable(name)[:LONGEST_NAME]


def with_default_shares(device: Device, deployable: Deployable) -> Deployable:
    """Return the deployable with those shares stated that only its whole device shows.

    A card's deployables are equal parts of it. Of a card that is passed through under another
    class, the first offer is the card itself, and the others are functions such as its audio.
    """

    def stated(offer: Offer) -> Offer:
        if offer.resource_class in COUNTED_CLASSES:
            needs_share = len(device.deployables) > 1
        else:
            needs_share = device.type in COUNTED_DEVICE_TYPES and offer is deployable.offers[0]
        if offer.card_share is not None or not needs_share:
            return offer
        return replace(offer, card_share=_equal_part(deployable, offer) / len(device.deployables))

    return replace(deployable, offers=tuple(map(stated, deployable.offers)))


def _equal_part(deployable: Deployable, offer: Offer) -> float:
    return 1 / max(1, fit.total_units(deployable, offer))
