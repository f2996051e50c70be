"""Hardware as drivers describe it, and the places that units take on it.

A driver neither sets nor relies on these, which are accel's own: `Deployable.private`, `identity`,
`wiping` and `concealed`; `Offer.needs_image` and `product_name`; `Holding.tenure`; and a `Unit`'s
`traits`, `restorable`, `preloads`, `programmings` and `identity`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from accel.model.handles import Handle
from accel.model.topology import Link, Location, Partition, Partitioning

UNLIMITED = 10_000
"""The counter of something that has no limit. Schedulers need a number, and no host reaches it."""


@dataclass(frozen=True)
class Image:
    """A bitstream. Only `digest` identifies it: the rest is the image's own claim."""

    id: str
    digest: str
    size: int
    interface: str
    function_id: str
    function_name: str = ""
    contexts: int = 1
    """How many separately resettable functions it serves."""
    payload_offset: int = 0
    """Where, in the file, the part for the card begins."""
    format: str = "gbs"
    source: str = "directory"
    public: bool = True
    """False if a tenant may have supplied it."""
    signature: str = ""
    """Of `digest`, in base64. Whoever relies on it verifies it first."""


@dataclass(frozen=True)
class Position:
    """A particular place, such as a VF. Positions that share a cell overlap."""

    name: str
    cells: tuple[str, ...] = ()

    def overlaps(self, other: "Position") -> bool:
        """Return whether the two share a cell. A position without cells is its own one cell."""
        return not set(self.cells or [self.name]).isdisjoint(other.cells or [other.name])


@dataclass(frozen=True, kw_only=True)
class Offer:
    """One thing that a deployable can become."""

    name: str
    resource_class: str
    handle_type: str
    traits: tuple[str, ...] = ()
    mode: str = ""
    """Offers of different modes exclude each other."""
    draws: Mapping[str, int] = field(default_factory=dict)
    """What one unit takes from each of the deployable's counters."""
    positions: tuple[Position, ...] = ()
    """If there are any, each unit needs one to itself."""
    interface: str | None = None
    """The interface of the bitstreams that it can load; see `model.devices.fpga_interfaces`."""
    per_context: bool = False
    """Each unit is one context of a bitstream: the first position serves the first, and so on."""
    one_owner: bool = False
    """Its units share an IOMMU group or a reset, so all that are taken go to one instance."""
    unmanaged: bool = False
    """Its PCI function must stay on its vendor's VFIO driver."""
    function_id: str | None = None
    """What a pre-programmed region runs. Requests for that function need no bitstream here."""
    needs_image: bool = False
    """What is loaded must not be handed on, so a request has to bring a bitstream."""
    for_container: bool = False
    """It serves only requests that have `accel:attach_target=container`, or that name it. Nova is
    never shown it."""
    display_name: str = ""
    """What its vendor calls it, such as "L40S-12Q"."""
    memory_mb: int | None = None
    """The memory of one unit, in MiB."""
    product_name: str = ""
    """Its device's, for `accel:model`. The agent sets this, and no driver does."""
    partitioning: Partitioning = Partitioning.NONE
    card_share: float | None = None
    """The part of a card, from 0 to 1, that one unit counts as in quotas and usage. By default,
    the units that fill a GPU or an FPGA have equal parts of it. The shares of the units that fit
    on a card together must not add up to more than 1."""

    def at(
        self, position: Position | None = None, image: Image | None = None, owner: str | None = None
    ) -> "Place":
        """Return the place that one unit of this offer takes, at a position and with an image."""
        owner = owner if self.one_owner else None
        return Place(self.name, self.mode, self.draws, position, image, owner, self.function_id)


@dataclass(frozen=True)
class NotOffered:
    """An offer that a deployable cannot make now. It only explains refusals.

    An `offer` without traits stands for every offer of its class and handle type.
    """

    offer: Offer
    reason: str
    """The cause and the remedy. It may name the host's processes, so tenants are not shown it."""


@dataclass(frozen=True)
class Place:
    """What one unit takes. It repeats its offer's terms, so that it outlives the offer."""

    offer: str
    mode: str = ""
    draws: Mapping[str, int] = field(default_factory=dict)
    position: Position | None = None
    image: Image | None = None
    owner: str | None = None
    """If set, the deployable is this instance's alone."""
    function_id: str | None = None
    """The function that a pre-programmed region must show."""

    def overlaps(self, other: "Place") -> bool:
        """Return whether both places have a position, and those overlap."""
        return bool(self.position and other.position and self.position.overlaps(other.position))


UNLOCATED = Place("imported unit", mode="imported unit")
"""The place of a unit that is known only by its handle. It excludes everything."""


class Tenure(StrEnum):
    """Why a place is taken."""

    OWNED = "in use"
    FOREIGN = "held by other software"
    CLEANING = "being cleaned"
    WITHHELD = "released but still open"
    QUARANTINED = "quarantined"
    PLANNED = "planned for this request"


@dataclass(frozen=True)
class Holding:
    """A taken place. `name` is the unit's UUID where the hardware keeps one."""

    name: str
    place: Place
    tenure: Tenure = Tenure.FOREIGN


class Wiping(StrEnum):
    """What the operator has chosen for an FPGA's memory; see `accel.model.devices.fpga_wiping`."""

    NONE = "none"
    IMAGE = "image"
    WAIVED = "waived"


@dataclass(frozen=True)
class Identity:
    """What tells a card from others that may come to have its address. Empty means unknown."""

    products: tuple[str, ...] = ()
    """Its PCI ids, or off the PCI bus its vendor and model. Programming it can add to these."""
    serial: str = ""
    """What tells it from other cards of its model."""


@dataclass(frozen=True, kw_only=True)
class Deployable:
    """The part of a device that is allocated on its own. Earlier offers are preferred."""

    name: str
    offers: tuple[Offer, ...]
    counters: Mapping[str, int] = field(default_factory=dict)
    foreign: tuple[Holding, ...] = ()
    not_offered: tuple[NotOffered, ...] = ()
    content_traits: tuple[str, ...] = ()
    """Those of its offers' traits that repeat what the loaded bitstream says of itself."""
    closed: str | None = None
    """Why it can be described but takes no new units."""
    private: bool = False
    """It may hold a tenant's bitstream. The agent sets this, and no driver does."""
    identity: Identity | None = None
    """The kind of card that it is on, which a unit has from its claim. The agent sets this."""
    wiping: Wiping = Wiping.NONE
    """The agent sets this too."""

    @property
    def may_be_region(self) -> bool:
        """Whether it may be an FPGA region, as it may if it has no offers.

        It is not if a card of another kind has taken an FPGA's address, and so its name.
        """
        return not self.offers or any(
            offer.interface or offer.function_id or offer.resource_class == "FPGA"
            for offer in self.offers
        )

    def concealed(self, *, needs_image: bool) -> "Deployable":
        """Return a copy that says nothing of the loaded bitstream, which is a tenant's secret.

        With `needs_image`, its offers serve only requests that bring a bitstream.
        """
        if not self.may_be_region:
            return self
        offers = (
            replace(
                offer,
                traits=tuple(each for each in offer.traits if each not in self.content_traits),
                function_id=None,
                needs_image=needs_image,
            )
            for offer in self.offers
        )
        return replace(self, offers=tuple(offers), not_offered=(), content_traits=(), private=True)

    def with_traits(self, traits: Sequence[str]) -> "Deployable":
        """Return a copy with these traits added to each offer."""

        def extended(offer: Offer) -> Offer:
            return replace(offer, traits=(*offer.traits, *traits))

        absent = (
            replace(each, offer=extended(each.offer)) if each.offer.traits else each
            for each in self.not_offered
        )
        return replace(self, offers=tuple(map(extended, self.offers)), not_offered=tuple(absent))

    def pinned(self, names: Sequence[str]) -> "Deployable":
        """Return a copy with only the offers that have one of these names or modes."""

        def is_named(offer: Offer) -> bool:
            return offer.name in names or offer.mode in names

        absent = (each for each in self.not_offered if is_named(each.offer))
        return replace(self, offers=tuple(filter(is_named, self.offers)), not_offered=tuple(absent))

    def offer(self, name: str) -> Offer | None:
        return next((offer for offer in self.offers if offer.name == name), None)

    def known_offers(self) -> tuple[Offer, ...]:
        """Return its offers, and then those that it cannot make now."""
        return (*self.offers, *(each.offer for each in self.not_offered))

    def known_offer(self, name: str) -> Offer | None:
        """Return the offer of this name, even if it cannot be made now."""
        return next((offer for offer in self.known_offers() if offer.name == name), None)


@dataclass(frozen=True, kw_only=True)
class Device:
    """One card. `address` is where its host has it, and may pass to another card."""

    address: str
    type: str
    vendor: str
    model: str
    deployables: tuple[Deployable, ...]
    numa_node: int | None = None
    board_info: Mapping[str, str] = field(default_factory=dict)
    vendor_info: str = ""
    product_name: str = ""
    """What its vendor calls it, such as "NVIDIA H100 80GB HBM3"."""
    memory_mb: int | None = None
    pci_path: tuple[str, ...] = ()
    """Its root complex, such as `pci0000:00`, and then each bridge down to it."""
    links: tuple[Link, ...] = ()
    partitions: tuple[Partition, ...] = ()
    """Those that it is a member of. They bind the offers whose `partitioning` says so."""

    @property
    def location(self) -> Location:
        return Location(self.address, self.pci_path, self.links, self.partitions)

    def with_named_offers(self) -> "Device":
        """Return a copy whose offers, absent ones too, have the device's `product_name`."""

        def named(offer: Offer) -> Offer:
            return replace(offer, product_name=self.product_name)

        deployables = (
            replace(
                spec,
                offers=tuple(map(named, spec.offers)),
                not_offered=tuple(replace(n, offer=named(n.offer)) for n in spec.not_offered),
            )
            for spec in self.deployables
        )
        return replace(self, deployables=tuple(deployables))

    def deployable(self, name: str) -> Deployable | None:
        return next((each for each in self.deployables if each.name == name), None)


@dataclass(frozen=True, kw_only=True)
class Unit:
    """A VAN as the agent and its drivers see it."""

    uuid: str
    deployable: str
    place: Place
    traits: tuple[str, ...] = ()
    """The driver's traits that the request relies on."""
    restorable: bool = True
    """False if it needs a bitstream that only another service knew."""
    handle: Handle | None = None
    """Set once the unit has been prepared."""
    preloads: bool = False
    """It has no owner, and is made only to leave its bitstream loaded."""
    programmings: int = 0
    """How often its owner has asked for another bitstream."""
    identity: Identity | None = None
    """Of the card that it was claimed or made on. No driver sets this."""
    partition: Partition | None = None
    """Set at the claim, if its instance's devices are exactly this partition."""
    partition_claim: str | None = None
    """With `partition`: an id that the units which were claimed together share, and no others."""


def was_handed_out(unit: Unit) -> bool:
    """Return whether an owner was given the unit's handle, and so may have written to it."""
    return unit.handle is not None and not unit.preloads


@dataclass(frozen=True)
class Skipped:
    """An address that a driver could not offer, and why. A failed scan has no address."""

    driver: str
    address: str
    reason: str
