"""Decides whether one unit fits on a deployable, and counts free units. It knows no vendor."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from accel.model import offer_names, profile_values
from accel.model.devices import fpga_interfaces
from accel.model.hardware import Deployable, Holding, Image, Offer, Place, Position, Tenure
from accel.model.profiles import AFFINITY, ANY_GPU, MIN_MEMORY, MODEL, Affinity, Request
from accel.model.scheduling import consumers, matching

NEEDS_IMAGE = "it holds a private bitstream, so it serves only requests that name their own"


class Cause(IntEnum):
    """Why a deployable refuses a request. A higher one means that it came nearer to fitting."""

    CLASS = 1
    MODEL = 2
    MEMORY = 3
    TRAITS = 4
    FORM = 5
    """It has the right hardware, but offers it in no form that the consumer can use."""
    IMAGE = 6
    QUOTA = 7
    CLOSED = 8
    MODE = 9
    FULL = 10


@dataclass(frozen=True)
class Refusal:
    """Why one deployable cannot serve a request."""

    cause: Cause
    reason: str
    detail: str = ""
    """The driver's own words, which may name the host's processes."""

    def text(self, for_admin: bool) -> str:
        """Return the reason, with the driver's detail only for an admin."""
        detail = self.detail if for_admin else "an admin can see why with `accel explain`"
        return f"{self.reason} ({detail})" if self.detail else self.reason


def fit(deployable: Deployable, held: Sequence[Holding], request: Request) -> Place | Refusal:
    """Return the best place for one more unit, or why there is none.

    `held` has the ledger's units. Those in `deployable.foreign` count as well.
    """
    found = best_places(deployable, held, request)
    return found if isinstance(found, Refusal) else found[0]


def best_places(
    deployable: Deployable, held: Sequence[Holding], request: Request
) -> list[Place] | Refusal:
    """Return the best free place of each offer that can serve the request, or why there is none.

    A place that is being cleaned may be taken, because the agent cleans before it
    prepares. Such places come last.
    """
    matches = matching_offers(deployable, request)
    if isinstance(matches, Refusal):
        return matches
    lasting = without_cleaning(held)
    clean: list[Place] = []
    being_cleaned: list[Place] = []
    refusals: list[Refusal] = []
    # Only offers in the mode of its units can fit. The others matter only for the refusal.
    modes = {each.place.mode for each in (*lasting, *deployable.foreign)}
    in_mode = [(offer, image) for offer, image in matches if offer.mode in modes]
    for offer, image in in_mode or matches:
        found = _first_free_place(deployable, held, offer, image, request.owner)
        if isinstance(found, Place):
            clean.append(found)
            continue
        if len(lasting) < len(held):
            found = _first_free_place(deployable, lasting, offer, image, request.owner)
        if isinstance(found, Place):
            being_cleaned.append(found)
        else:
            refusals.append(found)
    return (clean + being_cleaned) or max(refusals, key=lambda refusal: refusal.cause)


def matching_offers(
    deployable: Deployable, request: Request
) -> list[tuple[Offer, Image | None]] | Refusal:
    """Return the offers that could serve the request if the deployable were idle, or why none can.

    Each comes with the bitstream that it would have to run, if any. For `GPU`, the smallest
    offers come first.
    """
    offers = _filter_offers(deployable.offers, request)
    if isinstance(offers, Refusal):
        return _absent_offer_refusal(deployable, request, offers) or offers
    if request.affinity is Affinity.NVLINK:
        if request.resource_class == ANY_GPU:
            offers = list(filter(matching.is_whole_card, offers))
        offers = [each for each in offers if takes_whole_device(deployable, each)]
        if not offers:
            why = f"it offers no such unit with the card's links, as {AFFINITY}=nvlink asks"
            return Refusal(Cause.FORM, why)
    if request.resource_class == ANY_GPU:
        offers.sort(key=lambda offer: matching.rank(request, offer))

    found: list[tuple[Offer, Image | None]]
    if not request.images and not request.function_id:
        found = [(o, None) for o in offers if not o.per_context and not o.needs_image]
        first = offers[0]
        why = NEEDS_IMAGE if first.needs_image else f"{first.name} needs a bitstream; name one"
        return found or Refusal(Cause.IMAGE, why)
    found = [(o, None) for o in offers if o.function_id and o.function_id == request.function_id]
    found += [
        (offer, image)
        for offer in offers
        for image in request.images
        if fpga_interfaces.is_compatible(offer.interface, image.interface)
    ]
    if found:
        return found
    if fixed := _join_distinct(offer.function_id for offer in offers if offer.function_id):
        return Refusal(Cause.IMAGE, f"it is pre-programmed, and serves only function {fixed}")
    if not request.images:
        return Refusal(Cause.IMAGE, f"there is no bitstream of function {request.function_id}")
    built = _join_distinct(image.interface for image in request.images)
    takes = _join_distinct(offer.interface for offer in offers if offer.interface)
    why = f"it takes interface {takes}" if takes else "it loads no bitstreams"
    return Refusal(Cause.IMAGE, f"the bitstream is built for interface {built}, but {why}")


def _filter_offers(all_offers: Sequence[Offer], request: Request) -> list[Offer] | Refusal:
    """Return the offers that have all that the request asks for, and suit its consumer."""
    classes = matching.classes_serving(request.resource_class)
    offers = [o for o in all_offers if o.resource_class in classes]
    if not offers:
        has = _join_distinct(offer.resource_class for offer in all_offers) or "nothing"
        return Refusal(Cause.CLASS, f"it offers {has}, not {request.resource_class}")
    if request.offer:
        offers = [o for o in offers if o.name == request.offer]
        if not offers:
            why = f"it has no {request.resource_class} offer {request.offer}"
            return Refusal(Cause.TRAITS, why)
    # All the offers of a deployable have its device's product name.
    if request.models and not matching.has_model(request, offers[0]):
        return Refusal(Cause.MODEL, _why_other_model(offers[0].product_name, request.models))

    def trait_faults(offer: Offer) -> list[str]:
        lacks = [f"lacks {trait}" for trait in request.required if trait not in offer.traits]
        return lacks + [f"has forbidden {t}" for t in request.forbidden if t in offer.traits]

    nearest = min(offers, key=lambda offer: len(trait_faults(offer)))
    if trait_faults(nearest):
        why = " and ".join(trait_faults(nearest))
        why = f"no offer has the right traits ({offer_names.label(nearest)} {why})"
        return Refusal(Cause.TRAITS, why)
    offers = [offer for offer in offers if not trait_faults(offer)]
    if request.min_memory_mb:
        large = [offer for offer in offers if matching.has_memory(request, offer)]
        if not large:
            return Refusal(Cause.MEMORY, _why_too_small(offers, request.min_memory_mb))
        offers = large
    usable = [offer for offer in offers if consumers.can_use(request, offer)]
    if not usable:
        return Refusal(Cause.FORM, consumers.explain_mismatch(request, offers))
    if request.permitted is not None:
        usable = [o for o in usable if (o.product_name, o.name) in request.permitted]
    return usable or Refusal(Cause.QUOTA, "it is beyond the project's quota")


def _why_other_model(product_name: str, models: Sequence[str]) -> str:
    if product_name:
        return f"it is {product_name}, not {' or '.join(models)} as {MODEL} asks"
    advice = "upgrade the host's agent, or its pci.ids"
    return f"it is of an unknown model, which does not meet {MODEL}={','.join(models)} ({advice})"


def _why_too_small(offers: Sequence[Offer], min_memory_mb: int) -> str:
    """Return a reason that gives the size of the largest of these offers."""
    key = f"{MIN_MEMORY}={profile_values.format_memory(min_memory_mb)}"
    largest = max(offers, key=lambda offer: matching.sold_memory_mb(offer) or 0)
    if not (size := matching.sold_memory_mb(largest)):
        return f"it has an unknown amount of memory, which does not meet {key}"
    text = f"{size} MB" if size % matching.GB else f"{size // matching.GB} GB"
    units = "" if matching.is_whole_card(largest) else "units of at most "
    return f"it has {units}{text}, less than {key}"


def _absent_offer_refusal(
    deployable: Deployable, request: Request, refusal: Refusal
) -> Refusal | None:
    """Return a refusal with the driver's reason, if an offer that it cannot make now matches."""
    for each in deployable.not_offered:
        offer = each.offer
        if not offer.traits:
            # It stands for offers of any traits, and of any size that the card could hold.
            card_size = max((matching.sold_memory_mb(o) or 0 for o in deployable.offers), default=0)
            size = offer.memory_mb or card_size or request.min_memory_mb
            offer = replace(offer, traits=request.required, memory_mb=size)
        if not isinstance(_filter_offers([offer], request), Refusal):
            why = f"its offer {offer.name} is unavailable"
            # For `GPU`, the card's other forms were refused for a reason of their own.
            if refusal.cause is Cause.FORM or request.resource_class == ANY_GPU:
                why = f"{refusal.reason}; {why}"
            return Refusal(Cause.FORM, why, each.reason)
    return None


def find_conflict(deployable: Deployable, held: Sequence[Holding], place: Place) -> Refusal | None:
    """Return why a unit cannot have this exact place beside the others, or None if it can."""
    taken = [*held, *deployable.foreign]
    conflicting = [each for each in taken if each.place.mode != place.mode]
    if conflicting:
        name = offer_names.label_by_id(deployable, place.offer)
        holds = describe_holdings(deployable, conflicting)
        return Refusal(Cause.MODE, f"{name} cannot share it with {holds}")
    conflicting = [each for each in taken if _image_digest(each.place) != _image_digest(place)]
    if conflicting:
        holds = describe_holdings(deployable, conflicting)
        return Refusal(Cause.MODE, f"it runs one bitstream at a time, and holds {holds}")
    conflicting = [each for each in taken if each.place.owner != place.owner]
    if conflicting:
        holds = describe_holdings(deployable, conflicting)
        why = f"its units share an IOMMU group or a reset, and another has {holds}"
        return Refusal(Cause.MODE, why)
    overdrawn = any(
        amount + sum(each.place.draws.get(counter, 0) for each in taken)
        > deployable.counters.get(counter, 0)
        for counter, amount in place.draws.items()
    )
    if overdrawn or any(place.overlaps(each.place) for each in taken):
        holds = f"; it holds {describe_holdings(deployable, taken)}" if taken else ""
        name = offer_names.label_by_id(deployable, place.offer)
        return Refusal(Cause.FULL, f"no {name} unit is free{holds}")
    return None


def free_units(deployable: Deployable, held: Sequence[Holding], offer: Offer) -> int:
    """Return how many more units of the offer a new owner could have, with the best bitstream."""
    if deployable.closed:
        return 0
    taken = [each.place for each in (*without_cleaning(held), *deployable.foreign)]
    if any(place.mode != offer.mode or place.owner or offer.one_owner for place in taken):
        return 0
    limits = [
        (deployable.counters.get(counter, 0) - sum(p.draws.get(counter, 0) for p in taken)) // draw
        for counter, draw in offer.draws.items()
    ]
    if offer.positions:
        cells, free = occupied_cells(taken), 0
        for position in _usable_positions(offer, taken[0].image if taken else None):
            if cells.isdisjoint(position.cells or [position.name]):
                cells.update(position.cells or [position.name])
                free += 1
        limits.append(free)
    return max(0, min(limits))


def total_units(deployable: Deployable, offer: Offer) -> int:
    """Return how many units of the offer fit on the deployable when it is empty."""
    return free_units(Deployable(name="", offers=(), counters=deployable.counters), (), offer)


def takes_whole_device(deployable: Deployable, offer: Offer) -> bool:
    """Return whether a unit has all of the deployable, and so its links. No MIG slice has."""
    if offer.resource_class == "CUSTOM_MIG":
        return False
    # The index keeps offers without their capacity, and leaves this to the planner.
    return not (offer.draws or offer.positions) or total_units(deployable, offer) <= 1


def current_offer(deployable: Deployable, held: Sequence[Holding]) -> Offer | None:
    """Return the offer in use, or else the one that a request with no traits would get.

    An offer for containers is the default only on a deployable that has no other.
    """
    taken = (*without_cleaning(held), *deployable.foreign)
    in_use = (deployable.offer(each.place.offer) for each in taken)
    plain = [offer for offer in deployable.offers if not offer.per_context]
    plain.sort(key=lambda offer: offer.for_container)
    return next(filter(None, (*in_use, *plain)), None)


def without_cleaning(held: Sequence[Holding]) -> list[Holding]:
    """Return the holdings, without those being cleaned, whose places a new claim may take."""
    return [each for each in held if each.tenure is not Tenure.CLEANING]


def _usable_positions(offer: Offer, image: Image | None) -> Sequence[Position]:
    """Return an offer's positions, limited to as many as the bitstream has contexts."""
    return offer.positions[: image.contexts] if image and offer.per_context else offer.positions


def all_places(offer: Offer, image: Image | None, owner: str | None = None) -> list[Place]:
    """Return every place that a unit of the offer could have, free or not."""
    places = [offer.at(position, image, owner) for position in _usable_positions(offer, image)]
    return places or [offer.at(None, image, owner)]


def _first_free_place(
    deployable: Deployable,
    held: Sequence[Holding],
    offer: Offer,
    image: Image | None,
    owner: str | None,
) -> Place | Refusal:
    """Return the offer's first free place, or why it has none."""
    cells = occupied_cells(each.place for each in (*held, *deployable.foreign))
    positions = _usable_positions(offer, image)
    free = (each for each in positions if cells.isdisjoint(each.cells or [each.name]))
    place = offer.at(next(free, positions[0] if positions else None), image, owner)
    return find_conflict(deployable, held, place) or place


def occupied_cells(places: Iterable[Place]) -> set[str]:
    """Return the cells that these places cover. A position without cells is a cell itself."""
    positions = (place.position for place in places if place.position)
    return {cell for position in positions for cell in position.cells or [position.name]}


def _image_digest(place: Place) -> str | None:
    return place.image.digest if place.image else None


def _join_distinct(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def describe_holdings(deployable: Deployable, holdings: Sequence[Holding]) -> str:
    """Return the number of units of each offer and tenure, in words.

    Tenants read this, so it names neither owners nor their bitstreams.
    """
    counts = Counter(
        (offer_names.label_by_id(deployable, each.place.offer), each.tenure) for each in holdings
    )
    return ", ".join(f"{n} x {offer} ({tenure})" for (offer, tenure), n in counts.items())
