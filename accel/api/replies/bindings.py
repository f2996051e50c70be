"""Replies with accelerator requests, VANs and their attach handles, and bindings."""

from collections.abc import Mapping
from typing import Annotated, NotRequired

from pydantic import Field

from accel.api.replies.base import (
    DisplayName,
    Fault,
    MemoryMb,
    Paged,
    PciPath,
    Position,
    ProductName,
    Record,
    Reply,
    Scheduler,
    Time,
    Uuid,
)
from accel.model.states import ArqState, BindingState, VanState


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
    moving_from: str | None
    """In a move, the host of the binding that this one is to replace."""
    moving_to: str | None
    """In a move, the host of the binding that is to replace this one."""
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


class Move(Reply):
    bindings: list[Binding]
    """Those at the destination."""


class Destination(Reply):
    """Where an instance could move."""

    instance_uuid: Uuid
    units: int
    """How many it holds on the host that it is to leave."""
    hostname: str | None
    """Null if it has no place."""
    moving: bool
    """Its move to that host has begun."""
    reason: str | None
    """Why it has no place, or null."""


class DestinationList(Reply):
    destinations: list[Destination]
