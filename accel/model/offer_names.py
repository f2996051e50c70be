"""What people are shown for an offer: its vendor's name for it, or else its id."""

from typing import Protocol

from accel.model.hardware import Deployable


class NamedOffer(Protocol):
    """An offer, as the model or the client has it."""

    @property
    def name(self) -> str: ...
    @property
    def display_name(self) -> str: ...
    @property
    def for_container(self) -> bool: ...


def label(offer: NamedOffer) -> str:
    """Return an offer's name for display, with "(container)" added if it is for containers.

    A card has the same display name whether it goes to a VM or to a container.
    """
    if offer.for_container and offer.display_name not in ("", offer.name):
        return f"{offer.display_name} (container)"
    return offer.display_name or offer.name


def label_by_id(deployable: Deployable, name: str) -> str:
    """Return the label of a deployable's offer, or only its id if the offer is gone."""
    offer = deployable.offer(name)
    return label(offer) if offer else name


def short_label(offer: NamedOffer, product_name: object) -> str:
    """Return an offer's label, or "whole" or "container" where that is the card's own name."""
    if offer.display_name == product_name:
        return "container" if offer.for_container else "whole"
    return label(offer)
