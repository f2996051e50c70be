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
    """A card has the same name whether it goes to a VM or to a container, so this says which."""
    if offer.for_container and offer.display_name not in ("", offer.name):
        return f"{offer.display_name} (container)"
    return offer.display_name or offer.name


def label_by_id(deployable: Deployable, name: str) -> str:
    """By an offer's id. A unit can outlive its offer, and then only the id is known."""
    offer = deployable.offer(name)
    return label(offer) if offer else name


def short_label(offer: NamedOffer, product_name: object) -> str:
    """For where the card's name is shown already."""
    if offer.display_name == product_name:
        return "container" if offer.for_container else "whole"
    return label(offer)
