"""To which scheduler a deployable is offered, and as which type. It is never offered to two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import ClassVar

from accel.model.hardware import Deployable, Holding, Offer
from accel.model.scheduling import fit

NOVA = "nova"
KUBERNETES = "kubernetes"

_STORED_NAMES = {"retyping": "draining", "next_offer": "then"}


@dataclass(frozen=True)
class SchedulerAssignment:
    """Which scheduler a deployable is offered to, and as which type.

    It is *blank* (offered to none), *open*, or *retyping*: withdrawn from its scheduler, which may
    still have a claim on its way. The API and the options call that last state "draining".
    """

    __pydantic_config__: ClassVar[dict[str, object]] = {
        "alias_generator": lambda name: _STORED_NAMES.get(name, name),
        "serialize_by_alias": True,
    }

    scheduler: str | None = None
    offer: str | None = None
    retyping: bool = False
    serial: int = 0
    """Rises with each change of the above, so that a late answer to a retype can be ignored."""
    until: datetime | None = None
    """While retyping from Nova, when the wait ends. While open, until when it is on hold."""
    next_offer: str | None = None
    """The type as which Kubernetes gets it when the retype ends."""
    idle_since: datetime | None = None
    """Since when Kubernetes has had no use for it."""

    @property
    def state(self) -> str:
        """The API's word for it: blank, open or draining."""
        if self.retyping:
            return "draining"
        return "open" if self.scheduler else "blank"

    def __str__(self) -> str:
        return f"{self.offer} for {self.scheduler}" if self.scheduler else "blank"

    def open_to(self, scheduler: str, offer: str) -> "SchedulerAssignment":
        """Return the assignment that is open to the scheduler as this type."""
        if (self.scheduler, self.offer, self.retyping) == (scheduler, offer, False):
            return self
        return SchedulerAssignment(scheduler, offer, serial=self.serial + 1)

    def start_retype(self, next_offer: str | None = None) -> "SchedulerAssignment":
        """Return the assignment withdrawn, to go blank or else to Kubernetes as `next_offer`."""
        if self.retyping:
            return replace(self, next_offer=next_offer)
        return SchedulerAssignment(
            self.scheduler, self.offer, retyping=True, serial=self.serial + 1, next_offer=next_offer
        )

    def finish_retype(self) -> "SchedulerAssignment":
        """Return the assignment after a retype: open to Kubernetes as `next_offer`, or blank."""
        scheduler = KUBERNETES if self.next_offer else None
        return SchedulerAssignment(scheduler, self.next_offer, serial=self.serial + 1)

    def cancel_retype(self, until: datetime) -> "SchedulerAssignment":
        """Return the assignment open again and on hold, as its scheduler had granted a unit."""
        return SchedulerAssignment(self.scheduler, self.offer, serial=self.serial + 1, until=until)

    def is_on_hold(self, now: datetime) -> bool:
        """Return whether a retype was cancelled so recently that no other may start."""
        return not self.retyping and self.until is not None and now < self.until


BLANK = SchedulerAssignment()


def offerable_types(offers: Sequence[Offer]) -> list[Offer]:
    """Return the offers that a deployable can be open as. A region's functions come with it."""
    return [offer for offer in offers if not offer.per_context] or list(offers)


def has_one_mode(offers: Sequence[Offer]) -> bool:
    """Return whether all the offers have the same mode, so that no unit excludes another offer."""
    return len({offer.mode for offer in offers}) == 1


def type_in_use(
    spec: Deployable, held: Sequence[Holding], types: Sequence[Offer], assigned: str | None
) -> str | None:
    """Return the name of the type that best describes what a deployable holds; None if it is idle.

    If it holds none of `types`, any will do, as none has room; `assigned` is then preferred.
    """
    taken = [each.place for each in (*fit.without_cleaning(held), *spec.foreign)]
    if not taken or not types:
        return None

    def distance(offer: Offer) -> tuple[bool, ...]:
        return (
            all(place.offer != offer.name for place in taken),
            all(place.mode != offer.mode for place in taken),
            offer.name != assigned,
        )

    return min(types, key=distance).name


def offered_together(offers: Sequence[Offer], name: str | None) -> list[Offer]:
    """Return the named type, and those that can be offered with it because they never compete."""
    found = [offer for offer in offers if offer.name == name]
    if not found:
        return []
    for offer in offerable_types(offers):
        if not any(_compete(offer, other) for other in found):
            found.append(offer)
    return found


def claim_objection(
    assignment: SchedulerAssignment, spec: Deployable, offer: str, scheduler: str
) -> str | None:
    """Return why the assignment forbids this scheduler to claim the offer, or None if it may.

    Such a claim could take what the other scheduler, or this one as another type, has granted.
    """
    if scheduler == NOVA:
        return "it is offered to Kubernetes now" if assignment.scheduler == KUBERNETES else None
    if assignment.scheduler != KUBERNETES:
        whose = "offered to Nova" if assignment.scheduler else "not offered to Kubernetes"
        return f"it is {whose}; state a demand for it first"
    offered = offered_together(spec.offers, assignment.offer)
    functions = [o for o in spec.offers if o.per_context and offered and o.mode == offered[0].mode]
    if all(each.name != offer for each in (*offered, *functions)):
        return f"it is offered as {assignment.offer}, not as {offer}"
    return None


def _compete(one: Offer, other: Offer) -> bool:
    """Return whether a unit of one offer could leave less room for the other."""

    def cells(offer: Offer) -> set[str]:
        return {cell for each in offer.positions for cell in each.cells or [each.name]}

    return (
        one.name == other.name
        or one.mode != other.mode
        or any(each.one_owner or each.interface for each in (one, other))
        or not one.draws.keys().isdisjoint(other.draws)
        or not cells(one).isdisjoint(cells(other))
    )
