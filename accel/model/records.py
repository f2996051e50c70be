"""The records that the ledger returns to its readers. Times are naive UTC."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from accel.model.clone_detection import Contender
from accel.model.devices.drives import StorageRecord
from accel.model.handles import Handle
from accel.model.hardware import Image, Place, Skipped
from accel.model.scheduling.state import DeployableState
from accel.model.states import ArqState, BindingState, VanState
from accel.model.supply.placement_inventory import Publication
from accel.model.topology import Location

T = TypeVar("T")


@dataclass(frozen=True)
class Caller:
    """On whose behalf a transaction runs."""

    project_id: str | None = None
    request_id: str | None = None
    sees_all: bool = True
    """False confines the caller to its own project's records."""
    self_service: bool = False
    """It is a member that acts for itself."""
    is_service: bool = False
    """It may bind for other projects."""


@dataclass(frozen=True)
class Paging:
    """Which page of a list is wanted, and in what order."""

    limit: int
    marker: str | None = None
    """The UUID of the last item seen, or the `next` of the last page."""
    sort_key: str = "id"
    descending: bool = False


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    next: str | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    id: int
    uuid: str
    created_at: datetime
    updated_at: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class ProfileRecord(Record):
    name: str
    description: str | None
    groups: Sequence[Mapping[str, str]]


@dataclass(frozen=True, kw_only=True)
class ArqRecord(Record):
    state: ArqState
    profile_name: str
    group_id: int
    project_id: str | None
    hostname: str | None = None
    rp_uuid: str | None = None
    instance_uuid: str | None = None
    binding_uuid: str | None = None
    van_uuid: str | None = None
    handle: Handle | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Attachment:
    """The guest that has a VAN."""

    hypervisor: str
    guest: str
    address: str | None = None
    """None while the device is being plugged."""
    location: str = ""
    guest_uuid: str | None = None

    def __str__(self) -> str:
        return f"{self.hypervisor} guest {self.guest!r}"


@dataclass(frozen=True, kw_only=True)
class VanRecord(Record):
    state: VanState
    hostname: str
    deployable_uuid: str
    deployable_name: str
    numa_node: int | None
    product_name: str | None
    resource_class: str
    place: Place
    display_name: str
    memory_mb: int | None
    """This and `display_name` are those of its offer."""
    handle: Handle | None
    arq_uuid: str | None
    instance_uuid: str | None
    project_id: str | None
    slot: int | None
    """Its order among the instance's units."""
    incoming: bool
    """It is at the destination of a move that is not yet confirmed."""
    attachment: Attachment | None
    guest_addresses: Mapping[str, str]
    """The address at which its slot last appeared in the guest, by hypervisor."""
    by_nova: bool
    scheduler: str | None = None
    fault: str | None
    retrying: bool = False
    """Its agent has yet to answer an operator's call to clean it."""
    pci_path: Sequence[str] = ()
    partition: str | None = None


@dataclass(frozen=True, kw_only=True)
class BindingOptions:
    """What a binding's caller asked for beside the profile. It is stored with the binding."""

    hostname: str | None = None
    numa_node: int | None = None
    numa_policy: str | None = None
    deployable_uuid: str | None = None
    offer: str | None = None
    scheduler: str | None = None
    handle_types: tuple[str, ...] = ()
    private_bitstreams: bool = False
    duration: int | None = None
    """Of its lease, in seconds."""


@dataclass(frozen=True, kw_only=True)
class HeldBackCards:
    """The cards of one host that are held back for a queued binding."""

    hostname: str
    addresses: Sequence[str]
    until: datetime


@dataclass(frozen=True, kw_only=True)
class QueueEntry(Record):
    """A `Queued` binding, and where it stands."""

    instance_uuid: str
    profile_name: str
    project_id: str | None
    units: int
    position: int
    """From 1, in the order in which the queue is served now."""
    reason: str
    expires_at: datetime
    held_back: HeldBackCards | None


@dataclass(frozen=True, kw_only=True)
class BindingRecord(Record):
    state: BindingState
    instance_uuid: str
    profile_name: str
    hostname: str
    """Empty if it has never left the queue."""
    project_id: str | None
    replaces: str | None
    arqs: Sequence[ArqRecord]
    vans: Sequence[VanRecord]
    units: int
    """How many ARQs it was made with."""
    expires_at: datetime | None = None
    overdue: str | None = None
    """Once its lease has ended: why it has not been released."""
    queued: QueueEntry | None = None
    queue_fault: str | None = None
    """Why it failed in the queue."""
    moving_from: str | None = None
    """In a move, the host of the binding that it replaces."""
    moving_to: str | None = None
    """In a move, the host of the binding that replaces it."""

    @property
    def fault(self) -> str | None:
        """The first fault of its ARQs, and how many units it has lost; None if there is neither."""
        if not self.hostname:
            return self.queue_fault
        faults = [arq.fault for arq in self.arqs if arq.fault][:1]
        if len(self.arqs) < self.units:
            faults.append(
                f"it has only {len(self.arqs)} of its {self.units} units, "
                "as the rest were released apart from it"
            )
        return "; ".join(faults) or None


@dataclass(frozen=True, kw_only=True)
class HostRecord(Record):
    name: str
    node: str
    alive: bool
    drained: str | None
    """While it is drained, the reason, which may be empty."""
    seen_at: datetime
    boot_id: str
    clones: Sequence[Contender]
    skipped: Sequence[Skipped]


@dataclass(frozen=True, kw_only=True)
class DeviceRecord(Record):
    hostname: str
    address: str
    driver: str
    type: str
    vendor: str
    model: str
    numa_node: int | None
    board_info: Mapping[str, str]
    vendor_info: str
    product_name: str | None
    memory_mb: int | None
    location: Location | None
    enabled: bool
    missing: bool
    fault: str | None
    storage: StorageRecord | None = None
    disabled_reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class AttributeRecord(Record):
    deployable_id: int
    key: str
    value: str


@dataclass(frozen=True, kw_only=True)
class DeployableRecord(Record):
    name: str
    rp_uuid: str
    hostname: str
    device_id: int
    device_uuid: str
    address: str
    driver: str
    product_name: str | None
    state: DeployableState
    loaded: Image | None
    publication: Publication
    attributes: Sequence[AttributeRecord]
    labels: Sequence[str] = ()
    """The traits that operators have added."""
    pins: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class EventRecord:
    """One event of the history."""

    id: int
    created_at: datetime
    event: str
    hostname: str | None
    subject: str | None
    van_uuid: str | None
    arq_uuid: str | None
    instance_uuid: str | None
    project_id: str | None
    request_id: str | None
    detail: str | None
