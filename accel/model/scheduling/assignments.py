"""To which scheduler a deployable is offered, and as what. It is never offered to two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from accel.model.hardware import Deployable, Holding, Offer
from accel.model.scheduling import fit

NOVA = "nova"
KUBERNETES = "kubernetes"


@dataclass(frozen=True)
class SchedulerAssignment:
    """Blank, open as one type, or draining: withdrawn, while a claim may be on its way."""

    scheduler: str | None = None
    offer: str | None = None
    draining: bool = False
    serial: int = 0
    """Rises with each change of the above, so that a late answer to a drain is known."""
    until: datetime | None = None
    """Draining from Nova, when the wait ends. Open, until when it is not drained again."""
    then: str | None = None
    """What Kubernetes gets it as, once it has drained."""
    idle_since: datetime | None = None
    """Since when Kubernetes has had no use for it."""

    @property
    def state(self) -> str:
        return "draining" if self.draining else "open" if self.scheduler else "blank"

    def __str__(self) -> str:
        return f"{self.offer} for {self.scheduler}" if self.scheduler else "blank"

    def open_to(self, scheduler: str, offer: str) -> "SchedulerAssignment":
        same = (self.scheduler, self.offer, self.draining) == (scheduler, offer, False)
        return self if same else SchedulerAssignment(scheduler, offer, serial=self.serial + 1)

    def start_retype(self, then: str | None = None) -> "SchedulerAssignment":
        if self.draining:
            return replace(self, then=then)
        return SchedulerAssignment(self.scheduler, self.offer, True, self.serial + 1, then=then)

    def finish_retype(self) -> "SchedulerAssignment":
        return SchedulerAssignment(self.then and KUBERNETES, self.then, serial=self.serial + 1)

    def cancel_retype(self, until: datetime) -> "SchedulerAssignment":
        """Its scheduler had granted a unit after all."""
        return SchedulerAssignment(self.scheduler, self.offer, serial=self.serial + 1, until=until)

    def is_on_hold(self, now: datetime) -> bool:
        return not self.draining and self.until is not None and now < self.until


BLANK = SchedulerAssignment()


def offerable_types(offers: Sequence[Offer]) -> list[Offer]:
    """What a deployable can be open as. A region's functions come with the region."""
    return [offer for offer in offers if not offer.per_context] or list(offers)


def has_one_mode(offers: Sequence[Offer]) -> bool:
    return len({offer.mode for offer in offers}) == 1


def type_in_use(
    shape: Deployable, held: Sequence[Holding], among: Sequence[Offer], listed: str | None
) -> str | None:
    """None if it is idle. If it holds none of these types, any will do, as none has room."""
    taken = [each.place for each in (*fit.without_cleaning(held), *shape.foreign)]
    if not taken or not among:
        return None

    def distance(offer: Offer) -> tuple[bool, ...]:
        return (
            all(place.offer != offer.name for place in taken),
            all(place.mode != offer.mode for place in taken),
            offer.name != listed,
        )

    return min(among, key=distance).name


def offered_together(offers: Sequence[Offer], name: str | None) -> list[Offer]:
    """The named type, and those that can be offered with it because they never compete."""
    found = [offer for offer in offers if offer.name == name]
    for offer in offerable_types(offers) if found else ():
        if not any(_compete(offer, other) for other in found):
            found.append(offer)
    return found


def claim_objection(
    listing: SchedulerAssignment, shape: Deployable, offer: str, scheduler: str
) -> str | None:
    """Why a scheduler's claim would take what the other one, or it itself, may have granted."""
    if scheduler == NOVA:
        return "it is offered to Kubernetes now" if listing.scheduler == KUBERNETES else None
    if listing.scheduler != KUBERNETES:
        whose = "it is offered to Nova" if listing.scheduler else "it is not offered to Kubernetes"
        return f"{whose}; state a demand for it first"
    shown = offered_together(shape.offers, listing.offer)
    comes_with = [o for o in shape.offers if o.per_context and shown and o.mode == shown[0].mode]
    if all(each.name != offer for each in (*shown, *comes_with)):
        return f"it is offered as {listing.offer}, not as {offer}"
    return None


def _compete(one: Offer, other: Offer) -> bool:
    def cells(offer: Offer) -> set[str]:
        return {cell for each in offer.positions for cell in each.cells or [each.name]}

    return (
        one.name == other.name
        or one.mode != other.mode
        or any(each.one_owner or each.interface for each in (one, other))
        or not one.draws.keys().isdisjoint(other.draws)
        or not cells(one).isdisjoint(cells(other))
    )
