"""To which scheduler a deployable is offered, and as which type. It is never offered to two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import StrEnum
from typing import ClassVar

from accel.model.hardware import Deployable, Holding, Offer, Place
from accel.model.scheduling import fit

NOVA = "nova"
KUBERNETES = "kubernetes"

_STORED_NAMES = {"retyping": "draining", "next_offer": "then"}


class RecallState(StrEnum):
    ASKED = "asked"
    WITHDRAWN = "withdrawn"
    KEPT = "kept"
    """A claim or a pod has been granted a unit, which is not bound yet."""


RECALL_TIMES = {
    RecallState.ASKED: timedelta(seconds=60),
    RecallState.WITHDRAWN: timedelta(seconds=2),
    RecallState.KEPT: timedelta(seconds=30),
}
"""How long the queue waits for the node, has to claim the units, and waits to ask again."""


@dataclass(frozen=True)
class Recall:
    """The queue's request that a Kubernetes node withdraw a deployable's free units."""

    state: RecallState
    since: datetime

    def has_run_out(self, now: datetime) -> bool:
        return abs(now - self.since) >= RECALL_TIMES[self.state]  # The clock may have gone back.


@dataclass(frozen=True)
class SchedulerAssignment:
    """Which scheduler a deployable is offered to, and as which type.

    It is *blank* (offered to none), *open*, or *retyping*: withdrawn from its scheduler, which may
    still have a claim on its way. The API and the options call that last state "draining".
    Of a deployable in use, all this applies to the free part.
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
    free_part_as: str | None = None
    """The type as which the same scheduler gets the free part when the retype ends."""
    former_types: tuple[str, ...] = ()
    """The types that Kubernetes still has units of, though the free part is another now."""
    recall: Recall | None = None

    @property
    def state(self) -> str:
        """The API's word for it: blank, open or draining."""
        if self.retyping or self.recall_state in (RecallState.ASKED, RecallState.WITHDRAWN):
            return "draining"
        return "open" if self.scheduler else "blank"

    @property
    def recall_state(self) -> RecallState | None:
        return self.recall.state if self.recall else None

    def __str__(self) -> str:
        return f"{self.offer} for {self.scheduler}" if self.scheduler else "blank"

    def open_to(self, scheduler: str, offer: str) -> "SchedulerAssignment":
        """Return the assignment that is open to the scheduler as this type."""
        if (self.scheduler, self.offer, self.retyping) == (scheduler, offer, False):
            return self
        return self._next(scheduler, offer)

    def start_retype(self, next_offer: str | None = None) -> "SchedulerAssignment":
        """Return the assignment withdrawn, to go blank or else to Kubernetes as `next_offer`."""
        if not self.retyping:
            return replace(
                self._next(self.scheduler, self.offer), retyping=True, next_offer=next_offer
            )
        free_part_as = None if next_offer else self.free_part_as
        return replace(self, next_offer=next_offer, free_part_as=free_part_as)

    def start_free_part_retype(self, offer: str) -> "SchedulerAssignment":
        """Return the assignment with its free part withdrawn, to come back as this type."""
        return replace(self.start_retype(), free_part_as=offer)

    def finish_retype(self) -> "SchedulerAssignment":
        """Return the assignment after a retype: open as the type that was named, or blank."""
        if self.free_part_as:
            return self._next(self.scheduler, self.free_part_as)
        scheduler = KUBERNETES if self.next_offer else None
        return SchedulerAssignment(scheduler, self.next_offer, serial=self.serial + 1)

    def cancel_retype(self, until: datetime) -> "SchedulerAssignment":
        """Return the assignment open again and on hold, as its scheduler had granted a unit."""
        return replace(self._next(self.scheduler, self.offer), until=until)

    def is_on_hold(self, now: datetime) -> bool:
        """Return whether a retype was cancelled so recently that no other may start."""
        return not self.retyping and self.until is not None and now < self.until

    def start_recall(self, now: datetime) -> "SchedulerAssignment":
        """Return the assignment with the node asked to withdraw it, unless it has been."""
        if self.recall:
            return self
        return replace(self, recall=Recall(RecallState.ASKED, now), serial=self.serial + 1)

    def may_be_granted(self, now: datetime) -> bool:
        """Return whether Kubernetes may have granted a free unit. A silent node counts as gone."""
        if self.recall and self.recall.state is RecallState.ASKED:
            return not self.recall.has_run_out(now)
        return self.scheduler == KUBERNETES and self.recall_state is not RecallState.WITHDRAWN

    def _next(self, scheduler: str | None, offer: str | None) -> "SchedulerAssignment":
        former = self.former_types if scheduler == self.scheduler else ()
        return SchedulerAssignment(scheduler, offer, serial=self.serial + 1, former_types=former)


BLANK = SchedulerAssignment()


def offerable_types(offers: Sequence[Offer]) -> list[Offer]:
    """Return the offers that a deployable can be open as. A region's functions come with it."""
    return [offer for offer in offers if not offer.per_context] or list(offers)


def has_one_mode(offers: Sequence[Offer]) -> bool:
    """Return whether all the offers have the same mode, so that no unit excludes another offer."""
    return len({offer.mode for offer in offers}) == 1


def mixable_types(spec: Deployable, held: Sequence[Holding]) -> list[Offer]:
    """Return the types that the free part of a deployable could be, with room or not.

    There are none if it is idle, or holds a unit that excludes all other types.
    """
    taken = [each.place for each in (*fit.without_cleaning(held), *spec.foreign)]
    if not taken or any(place.owner or place.image or place.function_id for place in taken):
        return []
    return [
        offer
        for offer in offerable_types(spec.offers)
        if all(place.mode == offer.mode for place in taken)
        and not (offer.one_owner or offer.interface or offer.function_id)
    ]


def is_retyping_free_part(
    assignment: SchedulerAssignment, spec: Deployable, held: Sequence[Holding]
) -> bool:
    """Return whether a retype is under way that the units in use do not stand in the way of."""
    return any(offer.name == assignment.free_part_as for offer in mixable_types(spec, held))


def type_in_use(
    spec: Deployable, held: Sequence[Holding], types: Sequence[Offer], assigned: str | None
) -> str | None:
    """Return the name of the type as which a deployable in use is open; None if it is idle.

    That is `assigned` if it can mix with what the deployable holds, and else the type that it
    holds. If it holds none of `types`, any will do, as none has room.
    """
    taken = [each.place for each in (*fit.without_cleaning(held), *spec.foreign)]
    if not taken or not types:
        return None
    if any(offer.name == assigned for offer in mixable_types(spec, held)):
        return assigned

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
    if offer not in (*(each.name for each in (*offered, *functions)), *assignment.former_types):
        return f"it is offered as {assignment.offer}, not as {offer}"
    return None


def with_type_on_offer(assignment: SchedulerAssignment, spec: Deployable) -> Deployable:
    """Return the deployable with only the type that it is open as. A region keeps all."""
    shown = spec.offer(assignment.offer or "")
    if shown is None or shown.interface or shown.function_id or len(spec.offers) == 1:
        return spec
    return replace(spec, offers=(shown,))


def place_for_former_type(
    assignment: SchedulerAssignment, spec: Deployable, held: Sequence[Holding], place: Place
) -> Place:
    """Return the free place of the same offer that leaves most room for the type now on offer.

    A pod that follows another on a device of a former type must not take what is advertised.
    Any other `place` is returned as it is.
    """
    offer, shown = spec.offer(place.offer), spec.offer(assignment.offer or "")
    if not (offer and shown and place.offer in assignment.former_types):
        return place
    lasting = fit.without_cleaning(held)
    places = fit.all_places(offer, place.image, place.owner)
    free = [each for each in places if not fit.find_conflict(spec, lasting, each)]
    return max(
        (place, *free), key=lambda each: fit.free_units(spec, (*lasting, Holding("", each)), shown)
    )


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
