"""What a deployable shows in Placement, which cannot say "or": one type at a time."""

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
    total: int
    reserved: int


@dataclass(frozen=True)
class ProviderContents:
    offer: str | None = None
    inventories: Mapping[str, Inventory] = field(default_factory=dict)
    traits: tuple[str, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    """Why Nova cannot use an offer, by its name."""

    @property
    def claim_terms(self) -> tuple[str | None, frozenset[str]]:
        """What a claim on it is good for."""
        return self.offer, frozenset(self.inventories)


@dataclass(frozen=True)
class Publication:
    """What the ledger knows of a deployable's provider."""

    shown: ProviderContents | None = None
    own_traits: tuple[str, ...] = ()
    """Those that accel may have set. It removes no others."""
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
    shape: Deployable, address: str, *, include_unmanaged: bool, mdev_refusal: str = ""
) -> tuple[Deployable, dict[str, str]]:
    """With only the offers that Nova can use, and why it cannot use the others."""
    reasons = {o.name: _unusable(o, address, include_unmanaged, mdev_refusal) for o in shape.offers}
    left_out = {name: reason for name, reason in reasons.items() if reason}
    offers = [o for o in shape.offers if o.name not in left_out and fit.total_units(shape, o)]
    # Nova misses nothing by not seeing the container offer of a card that it can use.
    needless = {offer.name for offer in shape.offers if offers and offer.for_container}
    left_out = {name: reason for name, reason in left_out.items() if name not in needless}
    return replace(shape, offers=tuple(offers), not_offered=()), left_out


def updated_assignment(site: DeployableState) -> SchedulerAssignment:
    """The listing, once it has followed what is no matter of policy. `site` is as `usable`."""
    current, types = site.assignment, assignments.offerable_types(site.deployable.offers)
    if current.scheduler not in (None, NOVA):
        return current
    used = assignments.type_in_use(site.deployable, site.held, types, current.offer)
    taken = (each.place.offer for each in (*site.held, *site.deployable.foreign))
    if used and (current.scheduler or any(map(site.deployable.offer, taken))):
        return current.open_to(NOVA, used)
    if current.scheduler is None:
        return current.open_to(NOVA, types[0].name) if len(types) == 1 else current
    gone = all(offer.name != current.offer for offer in types)
    return current.start_retype(current.next_offer) if gone and types else current


def build_provider(
    site: DeployableState,
    held_by_nova: Sequence[str],
    functions: FunctionRequests,
    outside: Sequence[str] = (),
) -> ProviderContents:
    """Placement counts Nova's own units as used, so whatever else is not free is reserved.

    `site` is as `usable`. `held_by_nova` has the resource class of each of Nova's units.
    `outside` has the traits that others have set on the provider.
    """
    shape = site.deployable
    offer = shape.offer(site.assignment.offer or "") if site.assignment.scheduler == NOVA else None
    if offer is None:
        common = set.intersection(*(set(o.traits) for o in shape.offers)) if shape.offers else ()
        return ProviderContents(traits=tuple(sorted(common)))
    used = held_by_nova.count(offer.resource_class)
    if is_region(offer):
        shown = _region(site, offer, used, functions, outside)
    else:
        units = _inventory(
            fit.total_units(shape, offer), fit.free_units(shape, site.held, offer), used
        )
        whole = (WHOLE_CLASS, CLAIM_CLASS) if offer.resource_class == "FPGA" else ()
        classes = filter(None, (offer.resource_class, type_class(shape, offer), *whole))
        shown = ProviderContents(offer.name, dict.fromkeys(classes, units), _traits([offer]))
    if site.closed or site.assignment.retyping:
        closed = {name: Inventory(i.total, i.total) for name, i in shown.inventories.items()}
        return replace(shown, inventories=closed)
    return shown


def is_region(offer: Offer) -> bool:
    return bool(offer.interface or offer.function_id)


def type_class(shape: Deployable, offer: Offer) -> str | None:
    """Only where a class does not tell the type: a port's profile may name just one class."""
    rivals = (
        o.mode != offer.mode for o in shape.offers if o.resource_class == offer.resource_class
    )
    ambiguous = offer.resource_class == "VGPU" or any(rivals)
    return (
        f"{CLASS_PREFIX}TYPE_{_word(offer.name)}"[:255]
        if ambiguous and not is_region(offer)
        else None
    )


def function_class(request: Request) -> str:
    """A private bitstream has been made anonymous by now, so the name tells nothing of it."""
    builds = sorted((each.interface, each.digest, each.contexts) for each in request.images)
    traits = sorted(request.required), sorted(request.forbidden)
    terms = repr((request.resource_class, traits, builds, request.function_id))
    names = (each.function_name for each in request.images if each.public)
    name = _word(next(filter(None, names), ""))[:40]
    words = filter(None, (name, hashlib.sha256(terms.encode()).hexdigest()[:12].upper()))
    return f"{CLASS_PREFIX}FUNCTION_{'_'.join(words)}"


def _region(
    site: DeployableState,
    whole: Offer,
    used: int,
    functions: FunctionRequests,
    outside: Sequence[str],
) -> ProviderContents:
    """An idle region has one CLAIM, which every claim takes: the first decides.

    Once a public bitstream runs, its other contexts are on offer, to that function alone,
    if the operator has waived the wiping of its memory.
    """
    shape = site.deployable
    shape = replace(shape, offers=tuple(o for o in shape.offers if o.mode == whole.mode))
    taken = [each.place for each in (*fit.without_cleaning(site.held), *shape.foreign)]
    asked_of = shape.with_traits(outside)
    served = {name: fit.matching_offers(asked_of, request) for name, request in functions.items()}
    ways = {name: found for name, found in served.items() if not isinstance(found, fit.Refusal)}
    part, running = (shape.offer(taken[0].offer), taken[0].image) if taken else (None, None)
    if part and part.per_context and running and running.public:
        units = _inventory(
            _units(shape, part, running), fit.free_units(shape, site.held, part), used
        )
        if fpga_wiping.is_exclusive(shape):  # The next server could be another project's.
            units = Inventory(units.total, units.total)
        same = (
            name
            for name, found in ways.items()
            if any(o.per_context and i and i.digest == running.digest for o, i in found)
        )
        classes = dict.fromkeys((part.resource_class, CONTEXT_CLASS, CLAIM_CLASS, *same), units)
        return ProviderContents(part.name, classes, _traits([part]))
    totals = {name: max(_units(shape, *way) for way in found) for name, found in ways.items()}
    if totals:
        totals[CONTEXT_CLASS] = max(totals.values())
    if not (whole.per_context or whole.needs_image):
        totals[WHOLE_CLASS] = 1
    # An imported or older allocation has no CLAIM, and may have one FPGA for several units.
    # So a region that is taken has no FPGA to spare, and with several units it is reserved.
    totals |= {
        whole.resource_class: max(used, 1) if taken else totals.get(CONTEXT_CLASS, 1),
        CLAIM_CLASS: 1,
    }
    turn = _inventory(1, 0 if taken or shape.closed else 1, used if used == 1 else 0)
    classes = {name: Inventory(total, total * turn.reserved) for name, total in totals.items()}
    return ProviderContents(whole.name, classes, _traits(shape.offers))


def _units(shape: Deployable, offer: Offer, image: Image | None) -> int:
    return min(fit.total_units(shape, offer), image.contexts) if offer.per_context and image else 1


def _inventory(total: int, free: int, used: int) -> Inventory:
    return Inventory(total, max(0, total - free - used))


def _traits(offers: Sequence[Offer]) -> tuple[str, ...]:
    return tuple(sorted({trait for offer in offers for trait in offer.traits}))


def _word(text: str) -> str:
    return re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")


def _unusable(offer: Offer, address: str, include_unmanaged: bool, mdev_refusal: str) -> str | None:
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
