"""Replies with the fleet map."""

from typing import NotRequired

from accel.api.replies.audit import Remedy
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


class FleetMove(Reply):
    """A unit's part in a move that is neither confirmed nor reverted."""

    role: str
    """`source` or `destination`."""
    hostname: str
    """The host at the other end."""
    since: Time


class FleetUnit(Reply):
    """The optional fields are present for a VAN that the caller may see."""

    state: str
    """A VAN's state in lower case, `taken` or `foreign`."""
    offer: str
    position: Position
    van_uuid: NotRequired[Uuid]
    instance_uuid: NotRequired[Uuid | None]
    project_id: NotRequired[str | None]
    device_profile_name: NotRequired[str | None]
    function_name: NotRequired[str | None]
    move: NotRequired[FleetMove]


class FleetDeployable(Reply):
    name: str
    unavailable: Unavailable
    serves: str | None
    """The only function that its free units serve: it is fixed, or units in use need it."""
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


class FleetProblem(Remedy):
    """Something that needs attention. Its owner's fields are null if it has none, or is hidden."""

    kind: str
    """Of a host: `silent`, `cloned` or `drained`. Of a card: `missing`, `fault`, `disabled`,
    `closed`, `unpublished`, `held_back` or `foreign`. Of a unit or an instance: `lost`, `withheld`,
    `quarantined`, `unowned`, `failed`, `overdue`, `stale_move` or `shared`. A page has the newest
    100 that are `failed`."""
    address: str | None
    """The card's address. Null for a problem of the host."""
    detail: str
    since: Time | None
    """When it began, if that is recorded."""
    van_uuid: Uuid | None
    instance_uuid: Uuid | None
    project_id: str | None
    device_profile_name: str | None


class FleetHost(Reply):
    name: str
    alive: bool
    seen_at: Time
    drained: bool
    cards: list[FleetCard]
    problems: list[FleetProblem]


class FleetMap(Paged):
    hosts: list[FleetHost]
