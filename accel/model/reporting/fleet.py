"""The fleet as its map needs it: hosts, their cards, the cards' deployables, and their VANs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from accel.model.clone_detection import Contender
from accel.model.hardware import Holding, Place
from accel.model.scheduling import fit
from accel.model.scheduling.state import DeployableState
from accel.model.states import VanState


@dataclass(frozen=True)
class MappedVan:
    uuid: str
    state: VanState
    place: Place
    instance_uuid: str | None
    project_id: str | None
    fault: str | None


@dataclass(frozen=True)
class MappedDeployable:
    site: DeployableState
    vans: Sequence[MappedVan]
    placement_fault: str | None

    def vacancies(self) -> int:
        """The empty places, in its smallest units, whether or not they can be had now."""
        shape = self.site.deployable
        shape = replace(shape, closed=None) if shape.closed else shape
        # A place that is being cleaned can be claimed, but is not empty.
        held = [Holding(each.name, each.place) for each in self.site.held]
        return max((fit.free_units(shape, held, offer) for offer in shape.offers), default=0)


@dataclass(frozen=True, kw_only=True)
class MappedCard:
    description: Mapping[str, str | int | None]
    enabled: bool
    missing: bool
    fault: str | None
    deployables: Sequence[MappedDeployable]
    failures: Sequence[MappedVan]
    """The VANs of binds that have lately failed on it, newest first."""


@dataclass(frozen=True)
class MappedHost:
    name: str
    alive: bool
    seen_at: datetime
    drained: str | None
    cards: Sequence[MappedCard]
    boot_id: str
    clones: Sequence[Contender]
