"""Matches existing units to the units that a profile asks for, so that they can be adopted."""

from collections.abc import Sequence
from dataclasses import dataclass

from accel.errors import Conflict
from accel.model import profile_values
from accel.model.hardware import Image, Offer, Unit
from accel.model.profiles import MIN_MEMORY, ImageQuery, Request
from accel.model.scheduling import consumers, matching


@dataclass(frozen=True)
class ExistingUnit:
    """The unit of a VAN that is to be adopted."""

    unit: Unit
    offer: Offer | None
    """None if its deployable no longer makes that offer."""
    resource_class: str
    """Empty if it is not known."""


@dataclass(frozen=True)
class WantedUnit:
    """One unit that the profile asks for."""

    group: int
    request: Request
    image: ImageQuery | None


def match_units(units: Sequence[ExistingUnit], wanted: Sequence[WantedUnit]) -> list[int]:
    """Return the index of a unit for each request, or raise Conflict with the reasons.

    This is a bipartite matching. Units that serve the same requests keep their order.
    """
    faults = [[why_unsuitable(unit, each) for unit in units] for each in wanted]
    request_of_unit: dict[int, int] = {}

    def assign_unit(request: int, tried: set[int]) -> bool:
        """Give the request a suitable unit, moving other requests to other units if need be."""
        suitable = (number for number, fault in enumerate(faults[request]) if not fault)
        for number in sorted(suitable, key=lambda number: number in request_of_unit):
            if number not in tried:
                tried.add(number)
                if number not in request_of_unit or assign_unit(request_of_unit[number], tried):
                    request_of_unit[number] = request
                    return True
        return False

    for request, each in enumerate(wanted):
        if not assign_unit(request, set()):
            reasons = [
                f"VAN {unit.unit.uuid} {fault or 'is needed for another of its requests'}"
                for unit, fault in zip(units, faults[request], strict=True)
            ]
            raise Conflict(
                f"No VAN serves group {each.group} of the profile: {'; '.join(reasons)}. "
                "Name the profile with which these units were bound.",
                reasons,
            )
    return sorted(request_of_unit, key=request_of_unit.__getitem__)


def why_unsuitable(existing: ExistingUnit, wanted: WantedUnit) -> str | None:
    """Return why the unit is not what is wanted, or None. Only what is known is checked."""
    unit, offer, request = existing.unit, existing.offer, wanted.request
    if existing.resource_class not in ("", *matching.classes_serving(request.resource_class)):
        return f"is a {existing.resource_class}, not a {request.resource_class}"
    # What a member bound has its project in front of the instance.
    if unit.place.owner and unit.place.owner.rpartition("/")[2] != request.owner:
        return f"was made for instance {unit.place.owner}"
    if offer:
        if offer.product_name and not matching.has_model(request, offer):
            return f"is on {offer.product_name}, not {' or '.join(request.models)}"
        size = matching.sold_memory_mb(offer)
        if size and not matching.has_memory(request, offer):
            return f"has {profile_values.format_memory(size)} of memory, less than {MIN_MEMORY}"
        traits = {*offer.traits, *unit.traits}
        if lacking := [trait for trait in request.required if trait not in traits]:
            return f"lacks {', '.join(lacking)}"
        if forbidden := [trait for trait in request.forbidden if trait in traits]:
            return f"has forbidden {', '.join(forbidden)}"
        if not consumers.can_use(request, offer):
            return f"does not suit the consumer: {consumers.explain_mismatch(request, [offer])}"
    # Its owner may since have asked for another bitstream than the profile's.
    if not unit.programmings and not _runs_function(unit, wanted):
        return f"does not run {wanted.image}" if wanted.image else "was bound with a bitstream"
    return None


def _runs_function(unit: Unit, wanted: WantedUnit) -> bool:
    """Return whether the unit has the wanted function loaded, or none if none is wanted."""
    loaded, request = unit.place.image, wanted.request
    if wanted.image is None:
        return loaded is None
    if loaded is None:
        return request.function_id is not None and request.function_id == unit.place.function_id
    return not request.images or any(_same_function(loaded, each) for each in request.images)


def _same_function(loaded: Image, found: Image) -> bool:
    """Return whether two bitstreams have one function. `found` may be a newer build."""
    same_name = bool(loaded.function_name) and loaded.function_name == found.function_name
    return same_name or loaded.function_id == found.function_id
