"""Matches Nova's requests to the fleet's offers, and rewrites the profiles that Nova reads.

A rewritten group has extra resource classes, so that Placement refuses a stale claim.

A group that several types can serve gets none. Its claim can be stale if Nova holds the candidate
for longer than `drain_time`, as in a reschedule. The PATCH of a stale claim is served if the ledger
can fit it, and refused otherwise: accel never writes an allocation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from accel.model.devices import fpga_interfaces
from accel.model.hardware import Deployable, Image, Offer
from accel.model.profiles import ANY_GPU, Affinity, AttachTarget, Group, Request
from accel.model.scheduling import assignments, fit, matching
from accel.model.supply import placement_inventory
from accel.model.supply.nova_policy import TypeKey


@dataclass(frozen=True)
class OfferSet:
    """The offers that Nova can use of a deployable, in a form that all cards of a model share."""

    shape: Deployable
    """A nameless deployable with those offers, without their modes, draws and positions."""
    types: Mapping[str, int]
    """The total units of each type."""
    classes: Mapping[str, str | None]
    """The resource class that tells each type from the others in Placement, if it needs one."""
    one_mode: bool

    @classmethod
    def from_deployable(cls, spec: Deployable) -> "OfferSet":
        offers = (replace(offer, mode="", draws={}, positions=()) for offer in spec.offers)
        types = assignments.offerable_types(spec.offers)
        return cls(
            Deployable(name="", offers=tuple(offers)),
            {offer.name: fit.total_units(spec, offer) for offer in types},
            {offer.name: placement_inventory.type_class(spec, offer) for offer in types},
            assignments.has_one_mode(spec.offers),
        )

    @property
    def has_several_types(self) -> bool:
        return len(self.types) > 1

    @property
    def is_region(self) -> bool:
        return any(map(placement_inventory.is_region, self.shape.offers))

    def offers_serving(self, request: Request) -> list[Offer]:
        found = fit.matching_offers(self.shape, request)
        offers = [] if isinstance(found, fit.Refusal) else [offer for offer, _ in found]
        if request.affinity is Affinity.NVLINK:  # `shape` does not show which units share a card.
            return [offer for offer in offers if self.types.get(offer.name, 1) == 1]
        return offers

    def has_traits_of(self, request: Request) -> bool:
        """Return whether an offer has the request's class and traits, even if it cannot serve."""
        found = fit.matching_offers(self.shape, request)
        return not isinstance(found, fit.Refusal) or found.cause > fit.Cause.TRAITS


OfferSets = Mapping[str, OfferSet]
"""By digest."""


@dataclass(frozen=True)
class NovaRequest:
    """A group of a profile that one resource provider can serve: a request and its amount."""

    request: Request
    amount: int
    host: int | None = None
    """Set if it has to share a host with the profile's other groups."""
    model: int | None = None
    """If set, only this one of the request's models will do."""
    size_mb: int | None = None
    """If set, only this size will do. The group asked for `GPU`."""

    @classmethod
    def from_group(cls, group: Group) -> "NovaRequest | None":
        """Return a group's request, or None if it has several classes or is for containers."""
        if len(group.amounts) != 1 or group.target is AttachTarget.CONTAINER:
            return None
        ((name, amount),) = group.amounts.items()
        return cls(cls.normalize(replace(group, image=None).request(name, {}, "")), amount)

    @staticmethod
    def normalize(request: Request) -> Request:
        """Return just what a request asks of the hardware, so that equivalent ones are equal."""
        return Request(
            request.resource_class,
            tuple(sorted(request.required)),
            tuple(sorted(request.forbidden)),
            models=request.models,
            min_memory_mb=request.min_memory_mb,
            affinity=request.affinity,
        )

    def admits(self, offer: Offer) -> bool:
        """Return whether an offer that matches the request is also of its model and size."""
        model, size_mb = matching.rank(replace(self.request, resource_class=ANY_GPU), offer)
        same_class = matching.has_class(self.request, offer)
        return same_class and self.model in (None, model) and self.size_mb in (None, size_mb)

    def offers_in(self, offer_set: OfferSet) -> list[Offer]:
        """Return the offers that serve it. For `GPU`, those are the set's smallest that match."""
        offers = list(filter(self.admits, offer_set.offers_serving(self.request)))
        best = min((matching.rank(self.request, offer) for offer in offers), default=None)
        return [offer for offer in offers if matching.rank(self.request, offer) == best]

    def for_planner(self) -> Request:
        """Return a request for which the planner takes this model and size wherever it can."""
        request = self.request
        if self.model is not None:
            request = replace(request, models=request.models[self.model : self.model + 1])
        if self.size_mb in (None, matching.UNKNOWN_SIZE_MB):
            return request
        handles = placement_inventory.NOVA_HANDLES
        return replace(
            request, resource_class=ANY_GPU, min_memory_mb=self.size_mb, handle_types=handles
        )

    def with_known_traits(self, sets: OfferSets) -> Request:
        """Return the request without the required traits that no offer has.

        Others may only just have set such a trait in Placement, which is left to check it.
        """
        traits = _all_traits(sets)
        required = tuple(trait for trait in self.request.required if trait in traits)
        return replace(self.request, required=required)

    def serving_types(self, sets: OfferSets) -> frozenset[TypeKey]:
        """Return the types that match this request, each with the digest of its offer set."""
        return frozenset(
            (digest, offer.name)
            for digest, offer_set in sets.items()
            for offer in self.offers_in(offer_set)
            if offer.name in offer_set.types
        )

    def may_need_retype(self, sets: OfferSets) -> bool:
        """Return whether a change of some deployable's type could give this request more units."""
        return any(
            offer_set.has_several_types and self.offers_in(offer_set) for offer_set in sets.values()
        )


def rewrite_plain_group(
    group: Mapping[str, str], asked: NovaRequest, sets: OfferSets
) -> dict[str, str]:
    """Return a group that names no bitstream, with the resource classes that Nova must ask for."""
    request = asked.with_known_traits(sets)
    known = replace(asked, request=request)
    serving = [(each, offer) for each in sets.values() for offer in known.offers_in(each)]
    classes = {offer_set.classes.get(offer.name) for offer_set, offer in serving}
    added = {}
    if any(offer_set.is_region and offer_set.has_traits_of(request) for offer_set in sets.values()):
        added = {placement_inventory.WHOLE_CLASS: asked.amount, placement_inventory.CLAIM_CLASS: 1}
    elif len(classes) == 1 and any(offer_set.has_several_types for offer_set, _ in serving):
        added = {name: asked.amount for name in classes if name}
    amounts = {request.resource_class: asked.amount, **added}
    others = {key: value for key, value in group.items() if key != f"resources:{ANY_GPU}"}
    return others | {f"resources:{name}": str(amount) for name, amount in amounts.items()}


def build_function_request(
    asked: NovaRequest, images: Sequence[Image] | None, function_id: str | None, sets: OfferSets
) -> Request:
    """Return the request that regions are matched against, for a group with a bitstream.

    `images` is None if none was found; the bind may yet find one, with the server's project.
    Nothing of a private image is kept, so a tenant can neither be seen in Placement nor fill it
    with classes.

    Any image can also claim any function, so only a public one's function becomes a trait.
    """
    offered = sorted({o.interface for s in sets.values() for o in s.shape.offers if o.interface})

    def anonymous(interface: str, contexts: int) -> Image:
        return Image("", "", 0, interface, "", contexts=min(contexts, asked.amount), public=False)

    builds = [anonymous(each, asked.amount) for each in offered] if images is None else []
    for image in images or ():
        loaders = [each for each in offered if fpga_interfaces.is_compatible(each, image.interface)]
        builds += [image] if image.public else [anonymous(i, image.contexts) for i in loaders]
    return replace(
        asked.with_known_traits(sets), images=tuple(dict.fromkeys(builds)), function_id=function_id
    )


def rewrite_function_group(
    group: Mapping[str, str], asked: NovaRequest, name: str, sets: OfferSets
) -> dict[str, str]:
    """Return a group with a bitstream as Nova must ask for it. `name` is its function's class."""
    # An idle region has the traits of all its offers, and the class already honours these.
    honoured = {f"trait:{t}" for t in _all_traits(sets).intersection(asked.request.forbidden)}
    # The group's own class keeps its amount, which Nova's unified limits count.
    units = {
        name: asked.amount,
        placement_inventory.CONTEXT_CLASS: asked.amount,
        placement_inventory.CLAIM_CLASS: 1,
    }
    amounts = {f"resources:{each}": str(amount) for each, amount in units.items()}
    return {key: value for key, value in group.items() if key not in honoured} | amounts


def _all_traits(sets: OfferSets) -> set[str]:
    return {trait for each in sets.values() for o in each.shape.offers for trait in o.traits}
