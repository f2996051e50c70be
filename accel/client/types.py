"""The API's records, as the client returns them. /openapi.json says what each field means.

A test checks them against the API's reply models. A field has a default if an older service
does not send it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Profile:
    uuid: str
    name: str
    description: str | None
    groups: Sequence[Mapping[str, str]]
    created_at: str


@dataclass(frozen=True, kw_only=True)
class Attachment:
    hypervisor: str
    guest: str
    address: str | None = None
    location: str = ""
    guest_uuid: str | None = None


@dataclass(frozen=True, kw_only=True)
class Van:
    """An attach handle. `type`, `info` and `details` are filled once it is Ready."""

    uuid: str
    state: str
    type: str | None
    info: Mapping[str, str]
    details: Mapping[str, str]
    hostname: str
    deployable_uuid: str
    deployable_name: str
    numa_node: int | None
    resource_class: str
    offer: str
    position: str | None
    bitstream: Mapping[str, str] | None
    arq_uuid: str | None
    instance_uuid: str | None
    project_id: str | None
    slot: int | None
    fault: str | None
    created_at: str
    incoming: bool = False
    retrying: bool = False
    scheduler: str | None = None
    attachment: Attachment | None = None
    guest_addresses: Mapping[str, str] = field(default_factory=dict)
    product_name: str | None = None
    display_name: str = ""
    memory_mb: int | None = None
    pci_path: Sequence[str] = ()
    partition: str | None = None

    @property
    def label(self) -> str:
        """The name of its offer, for people to read."""
        return self.display_name or self.offer


@dataclass(frozen=True, kw_only=True)
class Arq:
    uuid: str
    state: str
    device_profile_name: str
    hostname: str | None
    instance_uuid: str | None
    project_id: str | None
    binding_uuid: str | None
    fault: str | None


@dataclass(frozen=True, kw_only=True)
class Binding:
    uuid: str
    state: str
    instance_uuid: str
    device_profile_name: str
    hostname: str
    """Empty until a queued binding is served."""
    project_id: str | None
    fault: str | None
    vans: Sequence[Van]
    created_at: str
    replaces: str | None = None
    moving_from: str | None = None
    """In a move, the host of the binding that this one replaces."""
    moving_to: str | None = None
    """In a move, the host of the binding that replaces this one."""
    expires_at: str | None = None
    """When its lease ends."""
    overdue: str | None = None
    """Once its lease has ended: why it has not been released."""
    position: int | None = None
    """Its place in the queue, from 1."""
    reason: str | None = None
    """Why it is still queued."""
    queue_expires_at: str | None = None


@dataclass(frozen=True, kw_only=True)
class Destination:
    """Where an instance could move, or else why it has no place."""

    instance_uuid: str
    units: int
    hostname: str | None
    moving: bool
    """Its move to that host has begun."""
    reason: str | None


@dataclass(frozen=True, kw_only=True)
class HeldBackCards:
    hostname: str
    addresses: Sequence[str]
    until: str


@dataclass(frozen=True, kw_only=True)
class QueuedBinding:
    uuid: str
    instance_uuid: str
    device_profile_name: str
    project_id: str | None
    units: int
    position: int
    reason: str
    created_at: str
    queue_expires_at: str
    held_back: HeldBackCards | None


@dataclass(frozen=True, kw_only=True)
class Bitstream:
    """A bitstream. The fields that are read from its file are None if it has a `fault`."""

    id: str
    name: str | None
    source: str
    format: str | None
    size: int | None
    digest: str | None
    interface: str | None
    function_id: str | None
    function_name: str | None
    contexts: int | None
    public: bool | None
    signed: bool
    fault: str | None


@dataclass(frozen=True, kw_only=True)
class Host:
    name: str
    node: str
    alive: bool
    seen_at: str
    skipped: Sequence[Mapping[str, str]]
    drained: bool = False
    drain_reason: str | None = None
    boot_id: str = ""
    clones: Sequence[Mapping[str, str]] = ()
    """The other machines that use its name, each with `boot_id` and `seen_at`."""


@dataclass(frozen=True, kw_only=True)
class Drive:
    address: str
    serial: str | None
    clean: bool


@dataclass(frozen=True, kw_only=True)
class PeerLink:
    kind: str
    peer: str | None
    count: int


@dataclass(frozen=True, kw_only=True)
class Partition:
    name: str
    members: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Device:
    uuid: str
    hostname: str
    address: str
    driver: str
    type: str
    vendor: str
    model: str
    numa_node: int | None
    status: str
    missing: bool
    fault: str | None
    product_name: str | None = None
    memory_mb: int | None = None
    pci_path: Sequence[str] = ()
    peer_links: Sequence[PeerLink] = ()
    partitions: Sequence[Partition] = ()
    std_board_info: str = "{}"
    drives: Sequence[Drive] = ()
    cleaning: bool = False
    """Its agent has yet to answer an order to erase it."""
    cleaning_fault: str | None = None
    disabled_reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Event:
    id: int
    created_at: str
    event: str
    hostname: str | None
    subject: str | None
    van_uuid: str | None
    arq_uuid: str | None
    instance_uuid: str | None
    project_id: str | None
    request_id: str | None
    detail: str | None


@dataclass(frozen=True, kw_only=True)
class Offer:
    name: str
    resource_class: str
    traits: Sequence[str]
    handle_type: str
    mode: str
    total: int
    free: int
    display_name: str = ""
    memory_mb: int | None = None
    for_container: bool = False


@dataclass(frozen=True, kw_only=True)
class Deployable:
    uuid: str
    name: str
    rp_uuid: str
    hostname: str
    device_uuid: str
    driver_name: str
    bitstream_id: str | None
    offers: Sequence[Offer]
    foreign: Sequence[Mapping[str, str]]
    unavailable: str | None
    placement: Mapping[str, Any] | None
    supply: Mapping[str, str | None] = field(default_factory=dict)
    product_name: str | None = None
    closed: str | None = None
    not_offered: Sequence[Mapping[str, str]] = ()
    wiping: Mapping[str, Any] | None = None
    labels: Sequence[str] = ()
    pins: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Candidate:
    hostname: str
    score: float
    units: Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    device_profile_name: str
    summary: str
    candidates: Sequence[Candidate]
    groups: Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Command:
    """A shell command that helps with a finding."""

    purpose: str
    command: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    source: str = ""
    hostname: str
    detail: str
    remedy: str
    commands: Sequence[Command] = field(default=(), hash=False)
    repairable: bool
    deployable_name: str | None
    instance_uuid: str | None
    van_uuid: str | None
    guest: str | None
    repaired: bool = False


@dataclass(frozen=True, kw_only=True)
class Compared:
    source: str
    hosts: Sequence[str]
    count: int
    what: str


@dataclass(frozen=True, kw_only=True)
class Unchecked:
    source: str
    cause: str = ""
    reason: str
    remedy: str = ""


@dataclass(frozen=True, kw_only=True)
class Audit:
    hosts: Sequence[str]
    findings: Sequence[Finding]
    compared: Sequence[Compared] = ()
    unchecked: Sequence[Unchecked]


@dataclass(frozen=True, kw_only=True)
class HostMap:
    """A host's cards, with their deployables and units, and its problems."""

    name: str
    alive: bool
    seen_at: str
    drained: bool
    cards: Sequence[Mapping[str, Any]]
    problems: Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class FleetMap:
    hosts: Sequence[HostMap] | None
    """None if they were not asked for, or if the caller may not see them."""
    sharing: Mapping[str, Any] | None
    """The projects, the queue and the leases. None at a site that shares nothing."""


@dataclass(frozen=True, kw_only=True)
class Token:
    uuid: str
    project_id: str
    role: str
    created_at: str
    expires_at: str | None


@dataclass(frozen=True, kw_only=True)
class CreatedToken(Token):
    token: str = field(repr=False)
    """The secret, which cannot be read again."""


@dataclass(frozen=True, kw_only=True)
class Quota:
    project_id: str
    limits: Mapping[str, bool | int | float]
    held: Mapping[str, int | float]
    unmatched: Sequence[str] = ()
    """The keys with a class or a model that no device has."""


@dataclass(frozen=True, kw_only=True)
class UsageLine:
    """The hours of one project, model or instance. What the report is not by is None."""

    project_id: str | None = None
    model: str | None = None
    instance_uuid: str | None = None
    card_hours: float
    unit_hours: float


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    start: str
    end: str
    usage: Sequence[UsageLine]
