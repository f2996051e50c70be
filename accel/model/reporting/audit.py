"""The audit's comparisons: where the ledger, the hardware, Placement and the guests disagree."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from accel.model.records import DeployableRecord, VanRecord
from accel.model.reporting import remedies
from accel.model.reporting.remedies import Remedy
from accel.model.states import WANTED, VanState, is_unowned
from accel.model.supply.placement_inventory import Inventory, ProviderContents


class Source(StrEnum):
    """What the ledger is compared with."""

    HARDWARE = "hardware"
    PLACEMENT = "placement"
    NOVA = "nova"
    GUESTS = "guests"


class Cause(StrEnum):
    """Why a source was not compared."""

    NOT_CONFIGURED = "not_configured"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    SILENT = "silent"
    NOT_ON_HOST = "not_on_host"


class FindingKind(StrEnum):
    MISSING = "missing_from_guest"
    NOT_BOUND = "not_bound_to_guest"
    UNRECORDED = "attachment_unrecorded"
    GONE = "instance_gone"
    LOST = "lost"
    STILL_OPEN = "still_open"
    QUARANTINED = "quarantined"
    PROVIDER = "provider"
    ALLOCATION = "allocation"


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One disagreement. It is `repairable` if the audit can correct it by itself."""

    kind: FindingKind
    source: Source
    hostname: str
    detail: str
    remedy: Remedy
    repairable: bool = False
    deployable_name: str | None = None
    instance_uuid: str | None = None
    van_uuid: str | None = None
    guest: str | None = None


@dataclass(frozen=True)
class UncheckedSource:
    """A service or hypervisor that the audit could not ask, and why."""

    source: Source
    cause: Cause
    reason: str
    remedy: str


@dataclass
class Report:
    """What the audit of some hosts has found so far, and how much it could compare."""

    findings: list[Finding] = field(default_factory=list)
    unchecked: list[UncheckedSource] = field(default_factory=list)
    compared: dict[Source, dict[str, int]] = field(default_factory=dict)
    """By source, the hosts that were compared in full, and how many things on each."""

    def add_compared(self, source: Source, host: str, count: int) -> None:
        self.compared.setdefault(source, {})[host] = count


@dataclass(frozen=True)
class ObservedDevice:
    """A host device that a guest has. `source` is the host's name for it."""

    source: str
    van_uuid: str | None = None


@dataclass(frozen=True)
class ObservedGuest:
    name: str
    instance_uuid: str | None
    running: bool
    devices: Sequence[ObservedDevice]


@dataclass(frozen=True)
class ObservedHypervisor:
    """All the guests of one hypervisor on one host."""

    hypervisor: str
    lists_stopped_guests: bool
    guests: Sequence[ObservedGuest]
    location: str = ""

    @property
    def options(self) -> list[str]:
        """The options with which a command reaches these guests."""
        return remedies.plugin_options(self.hypervisor, self.location)

    def guest_of(self, van: VanRecord) -> ObservedGuest | None:
        """Return the guest that a VAN is attached to or, if it is not, that of its instance."""
        if van.instance_uuid is None:
            return None
        if van.attachment is None:
            return next((g for g in self.guests if g.instance_uuid == van.instance_uuid), None)
        attachment = van.attachment
        if attachment.hypervisor != self.hypervisor:
            return None
        guests, fallback = self.guests, None
        if attachment.guest_uuid:  # A guest can be renamed, and its name can pass to another.
            guests = [guest for guest in guests if guest.instance_uuid == attachment.guest_uuid]
            fallback = guests[0] if guests else None
        return next((guest for guest in guests if guest.name == attachment.guest), fallback)


@dataclass(frozen=True)
class ObservedProvider:
    """A resource provider as Placement shows it."""

    inventories: Mapping[str, Inventory]
    traits: Collection[str]
    allocations: Mapping[str, int]
    """Units, by consumer."""


class HardwareProblem(NamedTuple):
    kind: FindingKind
    description: str


HARDWARE_PROBLEMS = {
    VanState.LOST: HardwareProblem(FindingKind.LOST, "is bound, but not on the hardware"),
    VanState.WITHHELD: HardwareProblem(FindingKind.STILL_OPEN, "is released, but still open"),
    VanState.QUARANTINED: HardwareProblem(FindingKind.QUARANTINED, "could not be cleaned"),
}


def check_hardware(vans: Sequence[VanRecord]) -> Iterator[Finding]:
    """Yield a finding for each lost, withheld or quarantined VAN.

    Agents compare VANs with the hardware all the time, so their states already say this.
    """
    for van in vans:
        if van.state in HARDWARE_PROBLEMS:
            kind, what = HARDWARE_PROBLEMS[van.state]
            detail = f"VAN {van.uuid} {what}: {van.fault}"
            remedy = remedies.broken_unit(van.state, van.uuid)
            yield _van_finding(van, kind, Source.HARDWARE, detail, remedy)


def describe_unowned(van_uuid: str) -> str:
    """Return what to say of a VAN that a restore or an import has left without an owner."""
    return (
        f"has no owner; give it one with `accel van adopt {van_uuid}`, "
        f"or free it with `accel release --van {van_uuid}`"
    )


def instance_gone_finding(
    van: VanRecord, why: str, seen: ObservedHypervisor | None = None
) -> Finding:
    """Return the finding for a bound VAN whose instance `seen` lacks or, without that, Nova."""
    plugin = seen.options if seen and not van.by_nova else None
    remedy = remedies.instance_gone(van.hostname, str(van.instance_uuid), plugin)
    source = Source.GUESTS if seen else Source.NOVA
    return _van_finding(
        van, FindingKind.GONE, source, f"VAN {van.uuid} is bound, but {why}", remedy
    )


def check_guests(
    hostname: str,
    seen: ObservedHypervisor,
    vans: Sequence[VanRecord],
    deployables: Sequence[DeployableRecord],
    moving: Collection[str],
) -> Iterator[Finding]:
    """Yield a finding where a guest lacks a device bound to it, or has one that it should not.

    The instances in `moving` are in a move, so a running guest may rightly lack a VAN of theirs.
    """
    for van in vans:
        guest = seen.guest_of(van) if van.state is VanState.READY else None
        if guest is None:
            continue
        is_present = any(device.van_uuid == van.uuid for device in guest.devices)
        expected = van.attachment or (guest.running and van.instance_uuid not in moving)
        if expected and not is_present:
            detail = f"VAN {van.uuid} is bound, but guest {guest.name!r} lacks it"
            remedy = remedies.missing_from_guest(van, guest.name, seen.options)
            # One that is not recorded may have been detached on purpose.
            repairable = bool(van.attachment)
            yield _van_finding(
                van, FindingKind.MISSING, Source.GUESTS, detail, remedy, guest, repairable
            )
        elif is_present and not van.attachment and not van.by_nova:
            detail = (
                f"VAN {van.uuid} is in guest {guest.name!r}, "
                "but could be released as if it were not"
            )
            remedy = remedies.unrecorded(hostname, seen.options)
            yield _van_finding(
                van, FindingKind.UNRECORDED, Source.GUESTS, detail, remedy, guest, repairable=True
            )
    yield from _check_unbound_devices(hostname, seen, vans, deployables)


def check_guests_exist(
    seen: ObservedHypervisor, vans: Sequence[VanRecord], recent: datetime
) -> Iterator[Finding]:
    """Yield a finding for each bound VAN whose guest this hypervisor should have, and does not.

    A guest is defined after its bind, so a VAN made since `recent` may not have one yet.
    """
    here = seen.hypervisor, seen.location
    for van in vans:
        if van.state not in WANTED or not van.instance_uuid or seen.guest_of(van):
            continue
        if van.attachment:
            if (van.attachment.hypervisor, van.attachment.location) == here:
                yield instance_gone_finding(van, f"there is no {van.attachment}", seen)
        elif seen.lists_stopped_guests:
            was_here = seen.hypervisor in van.guest_addresses
            if was_here or (not van.guest_addresses and van.created_at < recent):
                why = f"{seen.hypervisor} has no guest {van.instance_uuid}"
                yield instance_gone_finding(van, why, seen)


def _check_unbound_devices(
    hostname: str,
    seen: ObservedHypervisor,
    vans: Sequence[VanRecord],
    deployables: Sequence[DeployableRecord],
) -> Iterator[Finding]:
    """Yield a finding for each device of accel's that is in a guest to which it is not bound."""
    bound = {van.uuid: van for van in vans if van.state in WANTED}
    owners = [seen.guest_of(van) for van in bound.values()]
    offered, foreign = _hardware_names(deployables)
    for guest in seen.guests:
        for device in guest.devices:
            van = bound.get(device.van_uuid or "")
            if van and seen.guest_of(van) is guest:
                continue
            remedy = remedies.not_bound(hostname)
            # What other software gave to a guest of its own is not accel's business.
            is_ours = guest in owners if device.source in foreign else device.source in offered
            if van and van.instance_uuid is None:
                why = f"which is VAN {van.uuid} and has no owner"
                remedy = remedies.unowned_in_guest(van.uuid, guest.instance_uuid)
            elif van:
                why = f"which is VAN {van.uuid} of instance {van.instance_uuid}"
            elif device.van_uuid:
                why = f"but VAN {device.van_uuid} is not bound"
            elif is_ours:
                why = "which is on a device of accel's, and not bound to it"
            else:
                continue
            yield Finding(
                kind=FindingKind.NOT_BOUND,
                source=Source.GUESTS,
                hostname=hostname,
                detail=f"guest {guest.name!r} has {device.source}, {why}",
                remedy=remedy,
                instance_uuid=guest.instance_uuid,
                van_uuid=device.van_uuid,
                guest=guest.name,
            )


def _hardware_names(deployables: Sequence[DeployableRecord]) -> tuple[set[str], set[str]]:
    """Return drivers' names for the hardware that they offer, and for what other software holds."""
    offered, foreign = set(), set()
    for record in deployables:
        spec = record.state.deployable
        offered |= {position.name for offer in spec.offers for position in offer.positions}
        offered.add(record.address)
        for each in spec.foreign:
            foreign.add(each.name)
            if each.place.position:
                foreign.add(each.place.position.name)
    return offered, foreign


def check_placement(
    record: DeployableRecord,
    wanted: ProviderContents,
    seen: ObservedProvider | None,
    vans: Sequence[VanRecord],
) -> Iterator[Finding]:
    """Yield the findings where a deployable's provider or allocations differ from the ledger."""
    where = {"hostname": record.hostname, "deployable_name": record.name}
    if faults := _provider_faults(wanted, seen):
        yield Finding(
            kind=FindingKind.PROVIDER,
            source=Source.PLACEMENT,
            detail=f"the provider of {record.name} {'; '.join(faults)}",
            remedy=remedies.wrong_provider(record.hostname, record.publication.fault),
            repairable=True,
            **where,
        )
    held = Counter(van.instance_uuid for van in vans if van.by_nova and van.state in WANTED)
    allocated = seen.allocations if seen else {}
    unowned = [van.uuid for van in vans if is_unowned(van.state, van.instance_uuid)]
    for instance in sorted({*filter(None, held), *allocated}):
        bound, granted = held[instance], allocated.get(instance, 0)
        if bound != granted:
            remedy = remedies.wrong_allocation(instance, record.rp_uuid)
            if unowned and bound < granted:
                remedy = remedies.unowned_allocation(instance, unowned, granted - bound)
            yield Finding(
                kind=FindingKind.ALLOCATION,
                source=Source.PLACEMENT,
                detail=f"{instance} has {bound} bound on {record.name}, and {granted} allocated",
                remedy=remedy,
                repairable=False,
                instance_uuid=instance,
                **where,
            )


def _provider_faults(wanted: ProviderContents, seen: ObservedProvider | None) -> list[str]:
    """Describe each way in which a provider in Placement differs from what it should show."""
    if seen is None:
        return ["is not in Placement"] if wanted.inventories else []
    faults = [f"lacks {trait}" for trait in wanted.traits if trait not in seen.traits]
    for name in sorted({*wanted.inventories, *seen.inventories}):
        shown = seen.inventories.get(name, Inventory(0, 0))
        expected = wanted.inventories.get(name, Inventory(shown.total, shown.total))
        if shown != expected:
            faults.append(
                f"has {shown.total} {name} with {shown.reserved} reserved, "
                f"not {expected.total} with {expected.reserved}"
            )
    return faults


def _van_finding(
    van: VanRecord,
    kind: FindingKind,
    source: Source,
    detail: str,
    remedy: Remedy,
    guest: ObservedGuest | None = None,
    repairable: bool = False,
) -> Finding:
    """Return a finding about a VAN, with its host, deployable and instance filled in."""
    return Finding(
        kind=kind,
        source=source,
        hostname=van.hostname,
        detail=detail,
        remedy=remedy,
        repairable=repairable,
        deployable_name=van.deployable_name,
        instance_uuid=van.instance_uuid,
        van_uuid=van.uuid,
        guest=guest.name if guest else None,
    )
