"""The shape of every JSON reply. /openapi.json is generated from these, docstrings included.

They are TypedDicts: mypy checks each reply where it is built, and nothing is validated at run time.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from accel.model.states import ArqState, BindingState, VanState

Uuid = Annotated[str, Field(json_schema_extra={"format": "uuid"})]
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
Fault = Annotated[str | None, Field(description="What is wrong, or null.")]
MemoryMb = Annotated[int | None, Field(description="In MiB. Null if the driver does not know.")]
ProductName = Annotated[str | None, Field(description="What the vendor calls the device.")]
PciPath = Annotated[
    Sequence[str],
    Field(description="The device's root complex, and each bridge down to it. Empty off PCI."),
]
DisplayName = Annotated[str, Field(description="The offer's name for people; not for requests.")]
Position = Annotated[str | None, Field(description="The unit's place, such as `vf0`.")]
Unavailable = Annotated[str | None, Field(description="Why it takes no binds, or null.")]
Scheduler = Annotated[str | None, Field(description="`nova`, `kubernetes` or null.")]
TotalUnits = Annotated[int, Field(description="How many units fit when the deployable is idle.")]
FreeUnits = Annotated[int, Field(description="How many units can be bound now.")]


@with_config(ConfigDict(use_attribute_docstrings=True))
class Reply(TypedDict):
    """The base of all replies. A field that subclasses inherit is described with `Field`."""


class Link(Reply):
    href: str
    rel: str


class RecordMetadata(Reply):
    created_at: Time
    updated_at: Time | None
    links: list[Link]


class Record(RecordMetadata):
    uuid: Uuid


class Paged(Reply):
    next: NotRequired[Annotated[str, Field(description="The URL of the next page, if any.")]]


class Accepted(Reply):
    """The change is stored, but the database was lost before the result could be read."""

    uuid: Uuid


class Error(Reply):
    error_message: Annotated[str, Field(json_schema_extra={"contentMediaType": "application/json"})]
    """A string that itself holds JSON; its `faultstring` is the message."""
    code: str
    """Stable, and so the thing to match on."""
    reasons: Sequence[str]
    """Why a bind was refused, or failed."""


class KeystoneErrorDetail(Reply):
    code: int
    title: str
    message: str


class KeystoneUnauthorized(Reply):
    """The 401 of Keystone's middleware."""

    error: KeystoneErrorDetail


class KeystoneUnavailable(Reply):
    """The 503 of Keystone's middleware."""

    code: str
    title: str
    message: str


# Discovery


class Version(Reply):
    id: str
    status: str
    min_version: str
    max_version: str
    links: list[Link]


class VersionList(Reply):
    name: str
    description: str
    versions: list[Version]
    default_version: Version


class Health(Reply):
    status: Literal["ok"]


class OpenApiInfo(Reply):
    title: str
    version: str
    description: str


class OpenApiServer(Reply):
    url: str


class OpenApiDocument(Reply):
    openapi: str
    info: OpenApiInfo
    security: list[dict[str, list[str]]]
    paths: dict[str, Any]
    """A Paths Object of OpenAPI 3.1."""
    components: dict[str, Any]
    """A Components Object of OpenAPI 3.1."""
    servers: NotRequired[list[OpenApiServer]]


# Device profiles


class Profile(Record):
    name: str
    description: str | None
    groups: Sequence[Mapping[str, str]]
    """Each has keys such as `resources:FPGA`, `trait:CUSTOM_X` and `accel:function_name`."""


class WrappedProfile(Reply):
    device_profile: Profile


class ProfileList(Paged):
    device_profiles: list[Profile]


# Attach handles


class PciInfo(Reply):
    """A `PCI` or `TEST_PCI` handle: the function's address, in hexadecimal."""

    domain: str
    bus: str
    device: str
    function: str
    physical_network: NotRequired[str]
    """The network of a NIC's function, if the operator has named one."""


class MdevInfo(Reply):
    """An `MDEV` handle: the mdev's type, and its parent's PCI address or name.

    The mdev's UUID is the VAN's.
    """

    asked_type: str
    domain: NotRequired[str]
    bus: NotRequired[str]
    device: NotRequired[str]
    function: NotRequired[str]
    parent: NotRequired[str]
    """The name of a parent that is no PCI device."""
    vgpu_mark: NotRequired[str]
    """Only in a handle that was imported from Cyborg."""


class DeviceNodeInfo(Reply):
    """A `DEVICE_NODE` handle."""

    path: str
    other_paths: NotRequired[str]
    """Further nodes that the consumer needs, with commas between."""
    uuid: NotRequired[str]
    """The vendor's id for the unit, such as `GPU-...` or `MIG-...`."""


class CpusetInfo(Reply):
    """A `CPUSET` handle."""

    cpus: str
    """In the kernel's list format, such as `4-7,12`."""
    pool: str


# A generated client takes the first shape that fits, and an mdev's has a PCI address too.
HandleInfo = Annotated[
    MdevInfo | PciInfo | DeviceNodeInfo | CpusetInfo | Mapping[str, str],
    Field(
        description="The attach handle, in its type's shape. "
        "It is a plain map for a third party's type, and empty until there is a handle."
    ),
]


# Accelerator requests, VANs and bindings


class Arq(Record):
    """An accelerator request, which is for one unit."""

    state: ArqState
    """With Nova, `BindFailed` is shown as `BindStarted` with a `fault`."""
    device_profile_name: str
    device_profile_group_id: int
    hostname: str | None
    device_rp_uuid: Uuid | None
    instance_uuid: Uuid | None
    project_id: str | None
    attach_handle_type: str
    """Empty unless it is `Bound`."""
    attach_handle_uuid: Uuid | None
    """The UUID of its VAN, once it is `Bound`."""
    attach_handle_info: HandleInfo
    binding_uuid: Uuid | None
    fault: Fault


class ArqList(Paged):
    arqs: list[Arq]


class Attachment(Reply):
    """The record that a guest has a VAN."""

    hypervisor: str
    guest: str
    address: str | None
    """Its address in the guest. Null while the device is being plugged."""
    location: str
    guest_uuid: Uuid | None


class VanBitstream(Reply):
    id: str
    digest: str
    function_id: str
    function_name: str


class Van(Record):
    """A claimed unit. Once it is ready, it holds the attach handle."""

    state: VanState
    type: str | None
    """The handle's type: `PCI`, `MDEV`, `DEVICE_NODE`, `CPUSET`, `TEST_PCI` or a third party's."""
    info: HandleInfo
    details: Mapping[str, str]
    """What the driver adds to the handle beyond Cyborg's shape."""
    hostname: str
    deployable_uuid: Uuid
    deployable_name: str
    numa_node: int | None
    pci_path: PciPath
    partition: str | None
    """The name of the partition that its instance's devices are, if they are one."""
    resource_class: str
    product_name: ProductName
    offer: str
    display_name: DisplayName
    memory_mb: MemoryMb
    position: Position
    bitstream: VanBitstream | None
    arq_uuid: Uuid | None
    instance_uuid: Uuid | None
    project_id: str | None
    slot: int | None
    """Its order among the instance's accelerators. Null once it is released."""
    incoming: bool
    """It is at the destination of a move that has not ended."""
    scheduler: Scheduler
    attachment: Attachment | None
    guest_addresses: Mapping[str, str]
    """Its slot's address in the guest, by hypervisor."""
    retrying: bool
    """Its agent has yet to answer a call of `clean` or `mark_clean`."""
    fault: Fault


class VanList(Paged):
    vans: list[Van]


class Binding(Record):
    """A profile's accelerator requests, made and bound in one call."""

    state: BindingState
    """Never `Released`: such a binding is not shown."""
    instance_uuid: Uuid
    device_profile_name: str
    hostname: str
    """Empty while it is `Queued`, and if it ended there."""
    project_id: str | None
    fault: Fault
    replaces: Uuid | None
    """In a move, the binding that this one is to replace."""
    expires_at: Time | None
    """When its lease ends."""
    overdue: str | None
    """Once its lease has ended: why it has not been released."""
    position: int | None
    """While it is `Queued`: its place in the queue, from 1."""
    reason: str | None
    """While it is `Queued`: what it waits for."""
    queue_expires_at: Time | None
    """While it is `Queued`: when it stops waiting, and fails."""
    arqs: list[Arq]
    vans: list[Van]


class BindingList(Paged):
    bindings: list[Binding]


# Hosts, devices and deployables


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


# Candidates


class CandidateUnit(Reply):
    group: int
    deployable_uuid: Uuid
    deployable_name: str
    numa_node: int | None
    product_name: ProductName
    offer: str
    display_name: DisplayName
    driver_name: str
    handle_type: str | None
    position: Position
    programs: bool
    """Binding it would load a bitstream."""


class Candidate(Reply):
    """A host on which the profile fits, with the units that a bind would take."""

    hostname: str
    score: float
    units: list[CandidateUnit]


class NoFitReason(Reply):
    cause: str
    count: int
    """How many devices or hosts it applies to."""
    message: str
    examples: Sequence[str]


class GroupFit(Reply):
    """Where one group of the profile fits, and why not elsewhere."""

    group: int
    room: int
    """On how many deployables it fits."""
    offered: Mapping[str, int]
    """Those deployables, counted by their scheduler or else by their supply state."""
    reasons: list[NoFitReason]


class Explanation(Reply):
    device_profile_name: str
    summary: str
    candidates: list[Candidate]
    groups: list[GroupFit]


class Scores(Reply):
    scores: list[float]
    """One for each allocation. One that cannot be bound scores 0."""


# Supply to Kubernetes


class SupplyOffer(Offer):
    sold_memory_mb: int | None
    """The size at which one unit is sold, which `accel:min_memory` goes by."""
    partitioning: str
    """`none`; or `for links` or `required`, if an instance's units are bound as one partition."""


class SupplyDeployable(Reply):
    uuid: Uuid
    name: str
    address: str
    product_name: ProductName
    numa_node: int | None
    pci_path: PciPath
    islands: dict[str, str]
    """By kind of link, such as `nvlink`: the first address among the devices that those join."""
    partitions: dict[str, list[str]]
    """The addresses in each partition that it is a member of, by name."""
    unavailable: Unavailable
    held_back: bool
    """It is kept for a queued request, so no further pod should be scheduled to it."""
    scheduler: Scheduler
    state: str
    serial: int
    """What `withdrawn` and `kept` name in an answer about it."""
    offers: list[SupplyOffer]
    """What Kubernetes may have now. Here `total` is its own units and the `free` ones."""
    possible: list[SupplyOffer]
    """Every type that the deployable could offer."""


class SupplyAnswer(Reply):
    key: str
    state: str
    """`offered`, `coming`, `elsewhere` or `refused`."""
    reason: str | None


class HostSupply(Reply):
    hostname: str
    deployables: list[SupplyDeployable]
    demands: list[SupplyAnswer]


# The fleet map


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


# Audit and history


class Finding(Reply):
    """A disagreement between the ledger and the hardware, Placement, Nova or a guest."""

    kind: str
    hostname: str
    detail: str
    remedy: str
    repairable: bool
    deployable_name: str | None
    instance_uuid: Uuid | None
    van_uuid: Uuid | None
    guest: str | None


class Unchecked(Reply):
    """Something that the audit could not compare."""

    source: str
    reason: str


class Audit(Paged):
    findings: list[Finding]
    hosts: list[str]
    unchecked: list[Unchecked]


class Event(Reply):
    id: int
    created_at: Time
    event: str
    hostname: str | None
    subject: str | None
    van_uuid: Uuid | None
    arq_uuid: Uuid | None
    instance_uuid: Uuid | None
    project_id: str | None
    request_id: str | None
    detail: str | None


class EventList(Paged):
    history: list[Event]
