"""What the deployables of a fleet can offer to Nova, and how it must ask Placement for that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from accel.model.devices import fpga_interfaces
from accel.model.hardware import Deployable, Image, Offer
from accel.model.profiles import AttachTarget, Group, Request
from accel.model.scheduling import assignments, fit
from accel.model.supply import placement_inventory


@dataclass(frozen=True)
class OfferSet:
    """What Nova can use of a deployable, without whatever tells one such from another."""

    shape: Deployable
    types: Mapping[str, int]
    """The units of each."""
    classes: Mapping[str, str | None]
    """The class that stands for each type."""
    one_mode: bool

    @classmethod
    def from_deployable(cls, shape: Deployable) -> "OfferSet":
        offers = (replace(offer, mode="", draws={}, positions=()) for offer in shape.offers)
        types = assignments.offerable_types(shape.offers)
        return cls(
            Deployable(name="", offers=tuple(offers)),
            {offer.name: fit.total_units(shape, offer) for offer in types},
            {offer.name: placement_inventory.type_class(shape, offer) for offer in types},
            assignments.has_one_mode(shape.offers),
        )

    @property
    def has_several_types(self) -> bool:
        return len(self.types) > 1

    @property
    def is_region(self) -> bool:
        return any(map(placement_inventory.is_region, self.shape.offers))

    def offers_serving(self, request: Request) -> list[Offer]:
        found = fit.matching_offers(self.shape, request)
        return [] if isinstance(found, fit.Refusal) else [offer for offer, _ in found]

    def has_traits_of(self, request: Request) -> bool:
        found = fit.matching_offers(self.shape, request)
        return not isinstance(found, fit.Refusal) or found.cause > fit.Cause.TRAITS


OfferSets = Mapping[str, OfferSet]
"""By digest."""


@dataclass(frozen=True)
class NovaRequest:
    """A group of a profile, as far as one provider can serve it."""

    request: Request
    amount: int
    host: int | None = None
    """Set if it has to share a host with the profile's other groups."""

    @classmethod
    def from_group(cls, group: Group) -> "NovaRequest | None":
        """None if no provider can serve it to Nova."""
        if len(group.amounts) != 1 or group.target is AttachTarget.CONTAINER:
            return None
        ((name, amount),) = group.amounts.items()
        return cls(cls.normalize(Request(name, group.required, group.forbidden)), amount)

    @staticmethod
    def normalize(request: Request) -> Request:
        required, forbidden = tuple(sorted(request.required)), tuple(sorted(request.forbidden))
        return Request(request.resource_class, required, forbidden)

    def with_known_traits(self, menus: OfferSets) -> Request:
        """A trait that others have only just set is left for Placement to check."""
        traits = _traits(menus)
        return replace(
            self.request, required=tuple(t for t in self.request.required if t in traits)
        )

    def serving_types(self, menus: OfferSets) -> frozenset[tuple[str, str]]:
        return frozenset(
            (digest, offer.name)
            for digest, menu in menus.items()
            for offer in menu.offers_serving(self.request)
            if offer.name in menu.types
        )

    def may_need_retype(self, menus: OfferSets) -> bool:
        """Whether a change of type can give it more."""
        return any(
            menu.has_several_types and menu.offers_serving(self.request) for menu in menus.values()
        )


def rewrite_plain_group(
    written: Mapping[str, str], want: NovaRequest, menus: OfferSets
) -> dict[str, str]:
    """For Nova: a group that names no bitstream."""
    request = want.with_known_traits(menus)
    serving = [(m, offer) for m in menus.values() for offer in m.offers_serving(request)]
    classes = {menu.classes.get(offer.name) for menu, offer in serving}
    added = {}
    if any(menu.is_region and menu.has_traits_of(request) for menu in menus.values()):
        added = {placement_inventory.WHOLE_CLASS: want.amount, placement_inventory.CLAIM_CLASS: 1}
    elif len(classes) == 1 and any(menu.has_several_types for menu, _ in serving):
        added = {name: want.amount for name in classes if name}
    return {**written, **{f"resources:{name}": str(amount) for name, amount in added.items()}}


def build_function_request(
    want: NovaRequest, images: Sequence[Image] | None, function_id: str | None, menus: OfferSets
) -> Request:
    """What regions are told of a group with a bitstream. `images` is None if none was found.

    The bind may yet find one, with the server's project. Nothing of a private image is kept,
    so a tenant can neither be seen in Placement nor fill it with classes.
    """
    offered = sorted({o.interface for m in menus.values() for o in m.shape.offers if o.interface})

    def anonymous(interface: str, contexts: int) -> Image:
        return Image("", "", 0, interface, "", contexts=min(contexts, want.amount), public=False)

    builds = [anonymous(each, want.amount) for each in offered] if images is None else []
    for image in images or ():
        loaders = [each for each in offered if fpga_interfaces.is_compatible(each, image.interface)]
        builds += [image] if image.public else [anonymous(i, image.contexts) for i in loaders]
    return replace(
        want.with_known_traits(menus), images=tuple(dict.fromkeys(builds)), function_id=function_id
    )


def rewrite_function_group(
    written: Mapping[str, str], want: NovaRequest, name: str, menus: OfferSets
) -> dict[str, str]:
    """For Nova: a group with a bitstream, whose class is `name`."""
    # An idle region has the traits of all its offers, and the class already honours these.
    settled = {f"trait:{trait}" for trait in _traits(menus).intersection(want.request.forbidden)}
    # The group's own class keeps its amount, which Nova's unified limits count.
    units = {
        name: want.amount,
        placement_inventory.CONTEXT_CLASS: want.amount,
        placement_inventory.CLAIM_CLASS: 1,
    }
    amounts = {f"resources:{each}": str(amount) for each, amount in units.items()}
    return {key: value for key, value in written.items() if key not in settled} | amounts


def _traits(menus: OfferSets) -> set[str]:
    return {trait for menu in menus.values() for o in menu.shape.offers for trait in o.traits}
