"""Replies with hosts, devices, deployables, attributes and bitstreams."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NotRequired

from pydantic import Field

from accel.api.replies.base import (
    DisplayName,
    Fault,
    FreeUnits,
    Link,
    MemoryMb,
    Paged,
    PciPath,
    ProductName,
    Record,
    Reply,
    Scheduler,
    Time,
    TotalUnits,
    Unavailable,
    Uuid,
)


class HostClone(Reply):
    """Another machine that uses the host's name."""

    boot_id: str
    seen_at: Time


class SkippedDevice(Reply):
    """A device that a driver found, and does not offer."""

    driver: str
    address: str
    reason: str


class Host(Reply):
    name: str
    node: str
    """The hypervisor's name for the host."""
    alive: bool
    drained: bool
    drain_reason: str | None
    """Only admins see it."""
    seen_at: Time
    boot_id: str
    clones: list[HostClone]
    skipped: list[SkippedDevice]
    created_at: Time
    links: list[Link]


class HostList(Paged):
    hosts: list[Host]


class Drive(Reply):
    address: str
    serial: str | None
    clean: bool


class PeerLink(Reply):
    """The links of one kind that a device has to one peer, beside PCIe."""

    kind: str
    """`nvlink`, `xgmi` or a third party's."""
    peer: str | None
    """The other device's address, or null for the host's switches of that kind."""
    count: int


class Partition(Reply):
    """A set of devices that the hardware lets one guest have together, with their links."""

    name: str
    members: Sequence[str]
    """The devices' addresses."""


class DeviceStatus(Reply):
    status: NotRequired[
        Annotated[
            Literal["enabled", "maintaining"],
            Field(description="From microversion 2.3. A disabled device is `maintaining`."),
        ]
    ]


class Device(Record, DeviceStatus):
    type: str
    vendor: str
    model: str
    hostname: str
    std_board_info: str
    """A string that itself holds a JSON object."""
    vendor_board_info: str
    device_id: int
    product_name: ProductName
    memory_mb: MemoryMb
    address: str
    pci_path: PciPath
    peer_links: list[PeerLink]
    """As its driver states them. A link that only its peer states counts too."""
    partitions: list[Partition]
    """Those that it is a member of."""
    driver: str
    numa_node: int | None
    disabled_reason: str | None
    """While it is disabled: the reason that the operator gave, if any. Only admins see it."""
    missing: bool
    fault: Fault
    drives: list[Drive]
    cleaning: bool
    """Its agent has yet to answer an order to erase its drives."""
    cleaning_fault: str | None


class DeviceList(Paged):
    devices: list[Device]


class OfferSummary(Reply):
    name: str
    display_name: DisplayName
    memory_mb: MemoryMb
    resource_class: str
    for_container: bool


class Offer(OfferSummary):
    """A kind of unit that a deployable can provide."""

    traits: Sequence[str]
    handle_type: str
    mode: str
    """Units of different modes cannot share a deployable."""
    total: TotalUnits
    free: FreeUnits


class NotOffered(Reply):
    """An offer that the driver cannot make now."""

    name: str
    reason: str


class ForeignUnit(Reply):
    """A unit that other software holds."""

    name: str
    offer: str


class Wiping(Reply):
    """How an FPGA's memory is wiped between projects."""

    mode: str
    """`none`, `image` or `waived`."""
    reserved: bool
    """It may hold one project's data, and serves only that project."""
    project_id: str | None
    """That project. Null unless the caller is an admin."""
    remedy: str | None
    """What to do, if nothing wipes it."""


class PlacementInventory(Reply):
    total: int
    reserved: int


class PlacementProvider(Reply):
    """What a deployable's resource provider shows."""

    offer: str | None
    inventories: dict[str, PlacementInventory]
    """By resource class."""
    traits: Sequence[str]
    left_out: Mapping[str, str]
    """By offer, why it is not published."""
    fault: Fault


class SchedulerAssignment(Reply):
    """To which scheduler a deployable is offered, and as which type."""

    state: str
    scheduler: Scheduler
    offer: str | None


class Deployable(Record):
    """A part of a device that is allocated separately."""

    name: str
    parent_id: int | None
    """Always null."""
    root_id: int | None
    """Always null."""
    device_id: int
    num_accelerators: int
    """The `total` of the offer in use, or else of the default offer."""
    rp_uuid: Uuid
    driver_name: str
    bitstream_id: str | None
    """What is loaded. One that is not public is shown only to admins."""
    attributes_list: str
    """A string that itself holds a JSON list, with one object for each attribute."""
    deployable_id: int
    hostname: str
    device_uuid: Uuid
    product_name: ProductName
    offers: list[Offer]
    not_offered: list[NotOffered]
    foreign: list[ForeignUnit]
    unavailable: Unavailable
    closed: str | None
    """Why its driver offers no units of it, or null."""
    labels: Sequence[str]
    """The traits that operators have added to its offers."""
    pins: Sequence[str]
    """The only offers or modes that operators let it serve, if there are any."""
    wiping: Wiping | None
    """Null unless it is an FPGA."""
    placement: PlacementProvider | None
    """Null until accel has tried to publish it."""
    supply: SchedulerAssignment


class DeployableList(Paged):
    deployables: list[Deployable]


class TraitList(Reply):
    traits: Mapping[str, Sequence[str]]
    """By resource class."""
    products: Sequence[str]
    """The names that `accel:model` is matched with."""


class Attribute(Record):
    deployable_id: int
    key: str
    value: str


class AttributeList(Paged):
    attributes: list[Attribute]


class Bitstream(Reply):
    """A bitstream. The fields that are read from its file are null if it has a `fault`."""

    id: str
    name: str | None
    source: str
    """`directory` or `glance`."""
    format: str | None
    size: int | None
    digest: str | None
    interface: str | None
    function_id: str | None
    function_name: str | None
    contexts: int | None
    public: bool | None
    signed: bool
    fault: Fault


class BitstreamList(Paged):
    bitstreams: list[Bitstream]
