"""Capacity as one pure function: a place for a request, or the reason why there is none."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from accel.model import offer_names
from accel.model.devices import fpga_interfaces
from accel.model.hardware import Deployable, Holding, Image, Offer, Place, Position, Tenure
from accel.model.profiles import Request
from accel.model.scheduling import consumers

NEEDS_IMAGE = "it holds a private bitstream, so it serves only requests that name their own"


class Cause(IntEnum):
    """Ordered by how near the request came to fitting."""

    CLASS = 1
    TRAITS = 2
    FORM = 3
    """It has the right hardware, but offers it in no form that the consumer can use."""
    IMAGE = 4
    CLOSED = 5
    MODE = 6
    FULL = 7


@dataclass(frozen=True)
class Refusal:
    cause: Cause
    reason: str
    detail: str = ""
    """The driver's own words, which may name the host's processes."""

    def text(self, for_admin: bool) -> str:
        detail = self.detail if for_admin else "an admin can see why with `accel explain`"
        return f"{self.reason} ({detail})" if self.detail else self.reason


def fit(deployable: Deployable, held: Sequence[Holding], request: Request) -> Place | Refusal:
    """The best place for one more unit. `held` leaves out `deployable.foreign`."""
    found = best_places(deployable, held, request)
    return found if isinstance(found, Refusal) else found[0]


def best_places(
    deployable: Deployable, held: Sequence[Holding], request: Request
) -> list[Place] | Refusal:
    """The best place of each offer that can serve the request.

    A place that is being cleaned may be taken, because the agent cleans before it
    prepares. Such places come last.
    """
    matches = matching_offers(deployable, request)
    if isinstance(matches, Refusal):
        return matches
    settled = without_cleaning(held)
    clean: list[Place] = []
    dirty: list[Place] = []
    refusals: list[Refusal] = []
    # Only offers in the mode of its units can fit. The others matter only for the refusal.
    modes = {each.place.mode for each in (*settled, *deployable.foreign)}
    for offer, image in [m for m in matches if m[0].mode in modes] or matches:
        found = _first_free(deployable, held, offer, image, request.owner)
        if isinstance(found, Place):
            clean.append(found)
            continue
        if len(settled) < len(held):
            found = _first_free(deployable, settled, offer, image, request.owner)
        if isinstance(found, Place):
            dirty.append(found)
        else:
            refusals.append(found)
    return clean + dirty or max(refusals, key=lambda refusal: refusal.cause)


def matching_offers(
    deployable: Deployable, request: Request
) -> list[tuple[Offer, Image | None]] | Refusal:
    """The offers that would serve the request if the deployable were idle."""
    offers = _suitable(deployable.offers, request)
    if isinstance(offers, Refusal):
        return _not_offered(deployable, request, offers) or offers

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
    if fixed := _listed(offer.function_id for offer in offers if offer.function_id):
        return Refusal(Cause.IMAGE, f"it is pre-programmed, and serves only function {fixed}")
    if not request.images:
        return Refusal(Cause.IMAGE, f"there is no bitstream of function {request.function_id}")
    built = _listed(image.interface for image in request.images)
    takes = _listed(offer.interface for offer in offers if offer.interface)
    why = f"it takes interface {takes}" if takes else "it loads no bitstreams"
    return Refusal(Cause.IMAGE, f"the bitstream is built for interface {built}, but {why}")


def _suitable(among: Sequence[Offer], request: Request) -> list[Offer] | Refusal:
    """The offers with the request's class and traits, whose handles its consumer can use."""
    offers = [o for o in among if o.resource_class == request.resource_class]
    if not offers:
        has = _listed(offer.resource_class for offer in among) or "nothing"
        return Refusal(Cause.CLASS, f"it offers {has}, not {request.resource_class}")
    if request.offer and not (offers := [o for o in offers if o.name == request.offer]):
        return Refusal(Cause.TRAITS, f"it has no {request.resource_class} offer {request.offer}")

    def faults(offer: Offer) -> list[str]:
        lacks = [f"lacks {trait}" for trait in request.required if trait not in offer.traits]
        return lacks + [f"has forbidden {t}" for t in request.forbidden if t in offer.traits]

    nearest = min(offers, key=lambda offer: len(faults(offer)))
    if faults(nearest):
        why = " and ".join(faults(nearest))
        why = f"no offer has the right traits ({offer_names.label(nearest)} {why})"
        return Refusal(Cause.TRAITS, why)
    offers = [offer for offer in offers if not faults(offer)]
    usable = [offer for offer in offers if consumers.can_use(request, offer)]
    return usable or Refusal(Cause.FORM, consumers.explain_mismatch(request, offers))


def _not_offered(deployable: Deployable, request: Request, refusal: Refusal) -> Refusal | None:
    """The refusal with the driver's reason, if an offer that it cannot make now would serve."""
    for each in deployable.not_offered:
        offer = each.offer if each.offer.traits else replace(each.offer, traits=request.required)
        if not isinstance(_suitable([offer], request), Refusal):
            why = f"its offer {offer.name} is unavailable"
            why = f"{refusal.reason}; {why}" if refusal.cause is Cause.FORM else why
            return Refusal(Cause.FORM, why, each.reason)
    return None


def find_conflict(deployable: Deployable, held: Sequence[Holding], place: Place) -> Refusal | None:
    """What keeps a unit from this very place."""
    taken = [*held, *deployable.foreign]
    rivals = [each for each in taken if each.place.mode != place.mode]
    if rivals:
        name = offer_names.label_by_id(deployable, place.offer)
        return Refusal(
            Cause.MODE, f"{name} cannot share it with {describe_holdings(deployable, rivals)}"
        )
    rivals = [each for each in taken if _digest(each.place) != _digest(place)]
    if rivals:
        holds = describe_holdings(deployable, rivals)
        return Refusal(Cause.MODE, f"it runs one bitstream at a time, and holds {holds}")
    rivals = [each for each in taken if each.place.owner != place.owner]
    if rivals:
        holds = describe_holdings(deployable, rivals)
        why = f"its units share an IOMMU group or a reset, and another has {holds}"
        return Refusal(Cause.MODE, why)
    overdrawn = any(
        amount + sum(each.place.draws.get(counter, 0) for each in taken)
        > deployable.counters.get(counter, 0)
        for counter, amount in place.draws.items()
    )
    if overdrawn or any(place.overlaps(each.place) for each in taken):
        holds = f"; it holds {describe_holdings(deployable, taken)}" if taken else ""
        return Refusal(
            Cause.FULL, f"no {offer_names.label_by_id(deployable, place.offer)} unit is free{holds}"
        )
    return None


def free_units(deployable: Deployable, held: Sequence[Holding], offer: Offer) -> int:
    """How many units of the offer a new owner can have, with the most favourable bitstream."""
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
        for position in _positions(offer, taken[0].image if taken else None):
            if cells.isdisjoint(position.cells or [position.name]):
                cells.update(position.cells or [position.name])
                free += 1
        limits.append(free)
    return max(0, min(limits))


def total_units(deployable: Deployable, offer: Offer) -> int:
    """How many units of the offer fit when nothing is held, by anyone."""
    return free_units(Deployable(name="", offers=(), counters=deployable.counters), (), offer)


def current_offer(deployable: Deployable, held: Sequence[Holding]) -> Offer | None:
    """The offer in use, or else the one that a request with no traits would get.

    An offer for containers is that only on a deployable that has no other.
    """
    taken = (*without_cleaning(held), *deployable.foreign)
    in_use = (deployable.offer(each.place.offer) for each in taken)
    plain = sorted(
        (o for o in deployable.offers if not o.per_context), key=lambda o: o.for_container
    )
    return next(filter(None, (*in_use, *plain)), None)


def without_cleaning(held: Sequence[Holding]) -> list[Holding]:
    """The holdings that a new claim cannot wait out."""
    return [each for each in held if each.tenure is not Tenure.CLEANING]


def _positions(offer: Offer, image: Image | None) -> Sequence[Position]:
    return offer.positions[: image.contexts] if image and offer.per_context else offer.positions


def all_places(offer: Offer, image: Image | None, owner: str | None = None) -> list[Place]:
    places = [offer.at(position, image, owner) for position in _positions(offer, image)]
    return places or [offer.at(None, image, owner)]


def _first_free(
    deployable: Deployable,
    held: Sequence[Holding],
    offer: Offer,
    image: Image | None,
    owner: str | None,
) -> Place | Refusal:
    cells = occupied_cells(each.place for each in (*held, *deployable.foreign))
    positions = _positions(offer, image)
    free = (each for each in positions if cells.isdisjoint(each.cells or [each.name]))
    place = offer.at(next(free, positions[0] if positions else None), image, owner)
    return find_conflict(deployable, held, place) or place


def occupied_cells(places: Iterable[Place]) -> set[str]:
    positions = (place.position for place in places if place.position)
    return {cell for position in positions for cell in position.cells or [position.name]}


def _digest(place: Place) -> str | None:
    return place.image.digest if place.image else None


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def describe_holdings(deployable: Deployable, holdings: Sequence[Holding]) -> str:
    """Tenants read this, so it names neither owners nor their bitstreams."""
    counts = Counter(
        (offer_names.label_by_id(deployable, each.place.offer), each.tenure) for each in holdings
    )
    return ", ".join(f"{n} x {offer} ({tenure})" for (offer, tenure), n in counts.items())
