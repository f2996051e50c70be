"""What the planner is given: the state of each deployable, and the groups of units to place."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from accel.model.devices import fpga_wiping
from accel.model.hardware import Deployable, Holding, Offer, Place
from accel.model.profiles import Request
from accel.model.scheduling import fit
from accel.model.scheduling.assignments import BLANK, RecallState, SchedulerAssignment
from accel.model.topology import UNKNOWN_LOCATION, Location, Partition


@dataclass(frozen=True)
class HeldBack:
    """Marks a deployable as kept for a queued binding."""

    binding_uuid: str
    until: datetime

    @property
    def reason(self) -> str:
        return f"it is held back for a queued request until {self.until:%Y-%m-%d %H:%M:%S} UTC"


@dataclass(frozen=True)
class DeployableState:
    """A deployable, the units that it holds, and whether it takes more."""

    deployable: Deployable
    held: tuple[Holding, ...] = ()
    """The units that the ledger knows. Foreign ones are in `deployable.foreign`."""
    loaded_digest: str | None = None
    """The digest of the bitstream that it runs."""
    closed: str | None = None
    """Why it takes no new units; None if it does."""
    numa_node: int | None = None
    assignment: SchedulerAssignment = BLANK
    reserved_for: str | None = None
    """The only project that it may serve, because that project's data is in its memory."""
    location: Location = UNKNOWN_LOCATION
    """Of its device."""
    held_back: HeldBack | None = None
    """It does not set `closed`, as a unit that a scheduler has granted can still be bound."""

    def with_hold(self, usable: Collection[str] = ()) -> "DeployableState":
        """Return the state closed, if it is held back for a binding that is not in `usable`."""
        if self.closed or self.held_back is None or self.held_back.binding_uuid in usable:
            return self
        return replace(self, closed=self.held_back.reason)

    def with_grants(self) -> "DeployableState":
        """Return the state closed, if its node says that a pod is about to bind a unit."""
        if self.closed or self.assignment.recall_state is not RecallState.KEPT:
            return self
        return replace(self, closed="Kubernetes has granted a unit of it that is yet to be bound")

    def for_project(self, project: str | None) -> "DeployableState":
        """Return the state as this project sees it: closed, if it is reserved for another."""
        spec = self.deployable
        why = self.closed or fpga_wiping.why_project_refused(spec, self.reserved_for, project)
        return self if why == self.closed else replace(self, closed=why)

    def for_schedulers(self) -> "DeployableState":
        """Return the state as Nova and Kubernetes see it.

        An FPGA region whose memory is not wiped is closed to them. Its first use would reserve it
        for one project, and a scheduler cannot be told so.
        """
        why = self.closed or fpga_wiping.why_not_scheduled(self.deployable)
        return (self if why == self.closed else replace(self, closed=why)).with_hold()

    def anonymous(self) -> "DeployableState":
        """Return the state without what only says which deployable it is, and where."""
        spec = replace(self.deployable, name="", identity=None)
        return replace(self, deployable=spec, numa_node=None, location=UNKNOWN_LOCATION)

    def occupants(self) -> list[Holding]:
        """Return the units that block a new claim: foreign ones too, but none being cleaned."""
        return [*fit.without_cleaning(self.held), *self.deployable.foreign]

    def required_digest(self) -> str | None:
        """Return the digest of the bitstream that its occupants use, which must stay loaded."""
        images = (each.place.image for each in self.occupants())
        return next((image.digest for image in images if image), None)

    def effective_digest(self) -> str | None:
        """Return the digest of the bitstream that it runs, or is being programmed with."""
        return self.required_digest() or self.loaded_digest


@dataclass(frozen=True)
class GroupRequest:
    """Units that must all come from one deployable, and the names of those that may serve."""

    requests: Sequence[Request]
    deployables: Sequence[str]


@dataclass(frozen=True)
class PlacedUnit:
    """A unit that is planned or held, with the deployable that it is on."""

    request: Request
    state: DeployableState
    place: Place
    partition: Partition | None = None
    """That of a unit which is already held."""

    @property
    def offer(self) -> Offer | None:
        return self.state.deployable.offer(self.place.offer)
