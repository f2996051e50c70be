"""Works out the inventories and traits that a deployable's resource provider shows in Placement.

Placement cannot say "this type or that", so a provider shows one type at a time.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from accel.model.devices import fpga_wiping
from accel.model.handles import MDEV, PCI, TEST_PCI, PciAddress
from accel.model.hardware import Deployable, Image, Offer
from accel.model.profiles import Request
from accel.model.scheduling import assignments, fit
from accel.model.scheduling.assignments import NOVA, SchedulerAssignment
from accel.model.scheduling.state import DeployableState
from accel.model.supply import nova_mdev_support

# A claim from a stale candidate fails if a class has gone, but not if a trait has. So whatever
# may change on a provider is also a class, which accel adds to the profile that Nova reads.
CLASS_PREFIX = "CUSTOM_ACCEL_"
WHOLE_CLASS = f"{CLASS_PREFIX}WHOLE"
"""An FPGA as it is, for a request that brings no bitstream."""
CONTEXT_CLASS = f"{CLASS_PREFIX}CONTEXT"
"""Counts a region's functions, also in allocations that have one FPGA for several of them."""
CLAIM_CLASS = f"{CLASS_PREFIX}CLAIM"
"""One for each group, whatever its amount. An idle region has one, so the first claim decides."""

NOVA_HANDLES = (PCI, MDEV, TEST_PCI)
"""Nova skips a handle of any other type."""

FunctionRequests = Mapping[str, Request]
"""The requests with a bitstream that Nova has made, by their class."""


@dataclass(frozen=True)
class Inventory:
    """A provider's units of one resource class."""

    total: int
    reserved: int


@dataclass(frozen=True)
class ProviderContents:
    """What a provider shows: the type on offer, inventories by resource class, and traits."""

    offer: str | None = None
    inventories: Mapping[str, Inventory] = field(default_factory=dict)
    traits: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why Nova cannot use an offer, by its name."""

    @property
    def claim_terms(self) -> tuple[str | None, frozenset[str]]:
        """The type and the resource classes, which decide what a claim on it is good for."""
        return self.offer, frozenset(self.inventories)


@dataclass(frozen=True)
class Publication:
    """What the ledger last wrote to a deployable's provider, and how that went."""

    shown: ProviderContents | None = None
    own_traits: tuple[str, ...] = ()
    """The traits that accel may have set. It removes no others."""
    fault: str | None = None
    failures: int = 0
    absent: bool = False
    """It has no provider, as its host is no compute node or Nova can use none of its offers."""

    @property
    def problem(self) -> str | None:
        """What an operator has to put right before Nova is offered all that it can use."""
        unknown = self.shown and nova_mdev_support.VERSION_UNKNOWN in self.shown.left_out.values()
        return self.fault or (nova_mdev_support.VERSION_UNKNOWN if unknown else None)


def usable_by_nova(
    spec: Deployable, address: str, *, include_unmanaged: bool, mdev_refusal: str = ""
) -> tuple[Deployable, dict[str, str]]:
    """Return the deployable with only the offers that Nova can use, and why not for each other."""
    reasons = {
        o.name: _why_unusable(o, address, include_unmanaged, mdev_refusal) for o in spec.offers
    }
    left_out = {name: reason for name, reason in reasons.items() if reason}
    offers = [o for o in spec.offers if o.name not in left_out and fit.total_units(spec, o)]
    # Nova misses nothing by not seeing the container offer of a card that it can use.
    needless = {offer.name for offer in spec.offers if offers and offer.for_container}
    left_out = {name: reason for name, reason in left_out.items() if name not in needless}
    return replace(spec, offers=tuple(offers), not_offered=()), left_out


def updated_assignment(state: DeployableState) -> SchedulerAssignment:
    """Return the scheduler assignment after the changes that need no policy decision.

    A deployable in use opens to Nova as a type that fits what it holds, a blank one with a single
    type opens as that, and one whose type has gone is withdrawn. `state` has only Nova's offers.
    """
    current, types = state.assignment, assignments.offerable_types(state.deployable.offers)
    if current.scheduler not in (None, NOVA):
        return current
    if assignments.is_retyping_free_part(current, state.deployable, state.held):
        return current
    used = assignments.type_in_use(state.deployable, state.held, types, current.offer)
    taken = (each.place.offer for each in (*state.held, *state.deployable.foreign))
    if used and (current.scheduler or any(map(state.deployable.offer, taken))):
        return current.open_to(NOVA, used)
    if current.scheduler is None:
        return current.open_to(NOVA, types[0].name) if len(types) == 1 else current
    gone = all(offer.name != current.offer for offer in types)
    return current.start_retype(current.next_offer) if gone and types else current


def build_provider(
    state: DeployableState,
    held_by_nova: Sequence[tuple[str, str]],
    functions: FunctionRequests,
    outside: Sequence[str] = (),
) -> ProviderContents:
    """Return what a deployable's provider should show. `state` has only Nova's offers.

    Placement counts Nova's own units as used, so whatever else is not free is reserved.
    `held_by_nova` has the resource class and the offer of each of Nova's units, and `outside` has
    the traits that others have set on the provider.
    """
    spec = state.deployable
    offer = spec.offer(state.assignment.offer or "") if state.assignment.scheduler == NOVA else None
    if offer is None:
        common = set.intersection(*(set(o.traits) for o in spec.offers)) if spec.offers else ()
        return ProviderContents(traits=tuple(sorted(common)))
    used = [name for each, name in held_by_nova if each == offer.resource_class]
    if is_region(offer):
        shown = _build_region_provider(state, offer, len(used), functions, outside)
    else:
        shown = _build_type_provider(state, offer, used)
    if state.closed or state.assignment.retyping:
        closed = {name: Inventory(i.total, i.total) for name, i in shown.inventories.items()}
        return replace(shown, inventories=closed)
    return shown


def is_region(offer: Offer) -> bool:
    """Return whether the offer is of an FPGA region, programmable or pre-programmed."""
    return bool(offer.interface or offer.function_id)


def type_class(spec: Deployable, offer: Offer) -> str | None:
    """Return the extra resource class that stands for an offer's type, or None if it needs none.

    One is added only where the offer's own class does not tell the type, because the profile of a
    SmartNIC port may name just one class.
    """
    same_class = (o for o in spec.offers if o.resource_class == offer.resource_class)
    ambiguous = offer.resource_class == "VGPU" or any(o.mode != offer.mode for o in same_class)
    if not ambiguous or is_region(offer):
        return None
    return f"{CLASS_PREFIX}TYPE_{_class_word(offer.name)}"[:255]


def function_class(request: Request) -> str:
    """Return the name of the resource class that stands for a request with a bitstream.

    A private bitstream has been made anonymous by now, so the name tells nothing of it.
    """
    builds = sorted((each.interface, each.digest, each.contexts) for each in request.images)
    traits = sorted(request.required), sorted(request.forbidden)
    # Allocations in Placement hold the name, so this text must never change. A test pins it.
    terms = repr((request.resource_class, traits, builds, request.function_id))
    names = (each.function_name for each in request.images if each.public)
    name = _class_word(next(filter(None, names), ""))[:40]
    words = filter(None, (name, hashlib.sha256(terms.encode()).hexdigest()[:12].upper()))
    return f"{CLASS_PREFIX}FUNCTION_{'_'.join(words)}"


def _build_type_provider(
    state: DeployableState, offer: Offer, used: Sequence[str]
) -> ProviderContents:
    """Return what a deployable shows as one type.

    `used` has the offers of Nova's units of its class. Units of the other types in use have
    allocations of the same class, but not of this type's own.
    """
    spec, same_type = state.deployable, used.count(offer.name)
    total, free = fit.total_units(spec, offer), fit.free_units(spec, state.held, offer)
    units = _build_inventory(total, free, len(used))
    if same_type < len(used):
        # With no room all is reserved, or the end of a smaller unit's allocation would show as one.
        both = max(total, free + len(used))
        units = _build_inventory(both, free, len(used) if free else 0)
    whole = (WHOLE_CLASS, CLAIM_CLASS) if offer.resource_class == "FPGA" else ()
    inventories = dict.fromkeys((offer.resource_class, *whole), units)
    if own_class := type_class(spec, offer):
        inventories[own_class] = _build_inventory(total, free, same_type)
    return ProviderContents(offer.name, inventories, _sorted_traits([offer]))


def _build_region_provider(
    state: DeployableState,
    whole: Offer,
    used: int,
    functions: FunctionRequests,
    outside: Sequence[str],
) -> ProviderContents:
    """Return what an FPGA region shows: a class for each function that it can serve.

    An idle region has one unit of CLAIM_CLASS, which every claim takes, so the first decides.
    Once a public bitstream runs, its other contexts are on offer, to that function alone,
    if the operator has waived the wiping of its memory.
    """
    spec = state.deployable
    spec = replace(spec, offers=tuple(o for o in spec.offers if o.mode == whole.mode))
    taken = [each.place for each in (*fit.without_cleaning(state.held), *spec.foreign)]
    asked_of = spec.with_traits(outside)
    served = {name: fit.matching_offers(asked_of, request) for name, request in functions.items()}
    servable = {name: found for name, found in served.items() if not isinstance(found, fit.Refusal)}
    part, running = (spec.offer(taken[0].offer), taken[0].image) if taken else (None, None)
    if part and part.per_context and running and running.public:
        free = fit.free_units(spec, state.held, part)
        units = _build_inventory(_units_with_image(spec, part, running), free, used)
        if fpga_wiping.is_exclusive(spec):  # The next server could be another project's.
            units = Inventory(units.total, units.total)
        same = (
            name
            for name, found in servable.items()
            if any(o.per_context and i and i.digest == running.digest for o, i in found)
        )
        classes = dict.fromkeys((part.resource_class, CONTEXT_CLASS, CLAIM_CLASS, *same), units)
        return ProviderContents(part.name, classes, _sorted_traits([part]))
    totals = {
        name: max(_units_with_image(spec, *way) for way in found)
        for name, found in servable.items()
    }
    if totals:
        totals[CONTEXT_CLASS] = max(totals.values())
    if not (whole.per_context or whole.needs_image):
        totals[WHOLE_CLASS] = 1
    # An imported or older allocation has no CLAIM_CLASS, and may have one FPGA for several units.
    # So a region that is taken has no FPGA to spare, and with several units it is reserved.
    totals |= {
        whole.resource_class: max(used, 1) if taken else totals.get(CONTEXT_CLASS, 1),
        CLAIM_CLASS: 1,
    }
    reserved = (bool(taken) or bool(spec.closed)) and used != 1
    classes = {name: Inventory(total, total if reserved else 0) for name, total in totals.items()}
    return ProviderContents(whole.name, classes, _sorted_traits(spec.offers))


def _units_with_image(spec: Deployable, offer: Offer, image: Image | None) -> int:
    """Return how many units an offer has with a bitstream: one for each context, or else one."""
    return min(fit.total_units(spec, offer), image.contexts) if offer.per_context and image else 1


def _build_inventory(total: int, free: int, used: int) -> Inventory:
    """Return an inventory that reserves the units that are neither free nor used by Nova."""
    return Inventory(total, max(0, total - free - used))


def _sorted_traits(offers: Sequence[Offer]) -> tuple[str, ...]:
    return tuple(sorted({trait for offer in offers for trait in offer.traits}))


def _class_word(text: str) -> str:
    """Return the text in the characters that the name of a resource class may have."""
    return re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")


def _why_unusable(
    offer: Offer, address: str, include_unmanaged: bool, mdev_refusal: str
) -> str | None:
    """Return why Nova cannot use an offer, or None if it can."""
    if offer.for_container:
        return "it is for containers"
    if offer.handle_type not in NOVA_HANDLES:
        return f"Nova would skip its {offer.handle_type} handle, and start the guest without it"
    if offer.handle_type == MDEV and PciAddress.parse(address) is None:
        return "Nova attaches an mdev only if its parent is a PCI device"
    if offer.unmanaged and not include_unmanaged:
        return "Nova would have libvirt rebind it to vfio-pci; see [placement] publish_unmanaged"
    if offer.handle_type == MDEV and mdev_refusal:
        return mdev_refusal
    return None
