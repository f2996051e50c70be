"""Replies with the fleet map."""

from typing import NotRequired

from accel.api.replies.base import (
    FreeUnits,
    MemoryMb,
    Paged,
    Position,
    ProductName,
    Reply,
    Time,
    TotalUnits,
    Unavailable,
    Uuid,
)
from accel.api.replies.inventory import OfferSummary


class FleetOffer(OfferSummary):
    label: str
    """Its name in the fleet's totals."""
    short_label: str
    """Its name beside its card."""
    total: TotalUnits
    free: FreeUnits


class FleetUnit(Reply):
    """The optional fields are present for a VAN that the caller may see."""

    state: str
    """A VAN's state in lower case, `taken` or `foreign`."""
    offer: str
    position: Position
    van_uuid: NotRequired[Uuid]
    instance_uuid: NotRequired[Uuid | None]
    project_id: NotRequired[str | None]
    function_name: NotRequired[str | None]


class FleetDeployable(Reply):
    name: str
    unavailable: Unavailable
    offers: list[FleetOffer]
    units: list[FleetUnit]
    vacancies: int
    """Its empty places, in its smallest units, even if it is unavailable."""


class FleetCard(Reply):
    uuid: Uuid
    address: str
    type: str
    vendor: str
    model: str
    product_name: ProductName
    memory_mb: MemoryMb
    driver: str
    numa_node: int | None
    deployables: list[FleetDeployable]


class FleetProblem(Reply):
    kind: str
    address: str | None
    """The card's address. Null for a problem of the host."""
    van_uuid: Uuid | None
    detail: str


class FleetHost(Reply):
    name: str
    alive: bool
    seen_at: Time
    drained: bool
    cards: list[FleetCard]
    problems: list[FleetProblem]


class FleetMap(Paged):
    hosts: list[FleetHost]
