"""What each profile asks for and what each unit counts as, stated apart from accel's own rules."""

from typing import NamedTuple

from tests.simulation import cards

CARDS = "cards"
TOLERANCE = 1e-6

# By offer: its resource class, and its share of a card.
OFFERS = {
    "simgpu-small": ("VGPU", 1 / 3),
    "simgpu-large": ("VGPU", 1),
    "function": ("FPGA", 1 / 2),
    "region": ("FPGA", 1),
    "1234:11e8": ("CUSTOM_PCI", 1),
    "1b36:0010": ("CUSTOM_NVME_1B36_0010", 0),
    "whole": ("PGPU", 1),
    "nvidia-746": ("VGPU", 1 / 2),
    "nvidia-747": ("VGPU", 1 / 2),
    "mig-3g.20gb": ("CUSTOM_MIG", 3 / 6),  # The card's short list of profiles can fill only six.
    "mig-4g.20gb": ("CUSTOM_MIG", 4 / 6),
}


class Group(NamedTuple):
    """Units that come from one card."""

    offers: tuple
    """A card serves it with the first of these that it has."""
    amount: int = 1

    def offer_on(self, card):
        return next((each for each in self.offers if each in card.capacity), None)


def _one(*offers):
    return [Group(offers)]


GROUPS = {
    "small": _one("simgpu-small"),
    "two-small": [Group(("simgpu-small",), 2)],
    "large": _one("simgpu-large"),
    **dict.fromkeys(cards.IMAGES, _one("function", "region")),
    "two-gzip": [Group(("function", "region"), 2)],
    "region": _one("region"),
    "drive": _one("1b36:0010"),
    "pci": _one("1234:11e8"),
    "whole": _one("whole"),
    "pair": _one("whole") * 2,
    "board": _one("whole") * 4,
    "4q": _one("nvidia-746"),
    "8q": _one("nvidia-747"),
    "3g": _one("mig-3g.20gb"),
    "4g": _one("mig-4g.20gb"),
    "small-and-drive": _one("simgpu-small") + _one("1b36:0010"),
}


def count(offer, key):
    """What one unit counts against a quota's key."""
    resource_class, share = OFFERS[offer]
    return share if key == CARDS else int(key == resource_class)


def count_vans(vans, key):
    return sum(count(van.unit.place.offer, key) for van in vans)


def count_profile(profile, key, extreme):
    """The most or the least that a profile's units could count, by `max` or `min`."""
    return sum(g.amount * extreme(count(o, key) for o in g.offers) for g in GROUPS[profile])


def is_charged(van):
    """Whether it counts against a project. A withheld unit is still in use."""
    return bool(van.instance) and (van.wanted or van.state == "Withheld")
