"""Where the ledger, the hardware, Placement and the guests disagree."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from accel.model.records import DeployableRecord, VanRecord
from accel.model.states import WANTED, VanState, is_unowned
from accel.model.supply.placement_inventory import Inventory, ProviderContents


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
    kind: FindingKind
    hostname: str
    detail: str
    remedy: str
    repairable: bool = False
    deployable_name: str | None = None
    instance_uuid: str | None = None
    van_uuid: str | None = None
    guest: str | None = None


@dataclass(frozen=True)
class UncheckedSource:
    source: str
    reason: str


@dataclass(frozen=True)
class ObservedDevice:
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

    def guest_of(self, van: VanRecord) -> ObservedGuest | None:
        if van.instance_uuid is None:
            return None
        if van.attachment is None:
            return next((g for g in self.guests if g.instance_uuid == van.instance_uuid), None)
        record = van.attachment
        ours = self.guests if record.hypervisor == self.hypervisor else ()
        if record.guest_uuid:  # A guest can be renamed, and its name can pass to another.
            ours = [guest for guest in ours if guest.instance_uuid == record.guest_uuid]
        named = (guest for guest in ours if guest.name == record.guest)
        return next(named, ours[0] if ours and record.guest_uuid else None)


@dataclass(frozen=True)
class ObservedProvider:
    inventories: Mapping[str, Inventory]
    traits: Collection[str]
    allocations: Mapping[str, int]
    """Units, by consumer."""


HARDWARE_PROBLEMS = {
    VanState.LOST: (
        FindingKind.LOST,
        "is bound, but not on the hardware",
        "mend the device, or rebind",
    ),
    VanState.WITHHELD: (
        FindingKind.STILL_OPEN,
        "is released, but still open",
        "stop what has it open",
    ),
    VanState.QUARANTINED: (FindingKind.QUARANTINED, "could not be cleaned", "mend the device"),
}


def check_hardware(vans: Sequence[VanRecord]) -> Iterator[Finding]:
    """Agents compare these all the time, and keep trying to mend what they find."""
    for van in vans:
        if van.state in HARDWARE_PROBLEMS:
            kind, what, remedy = HARDWARE_PROBLEMS[van.state]
            yield _about(van, kind, f"VAN {van.uuid} {what}: {van.fault}", remedy)


def describe_unowned(van_uuid: str) -> str:
    """What to say of a VAN that a restored database, or an import, has left without an owner."""
    return (
        f"has no owner; give it one with `accel van adopt {van_uuid}`, "
        f"or free it with `accel release --van {van_uuid}`"
    )


def instance_gone_finding(van: VanRecord, why: str) -> Finding:
    command = "release --force" if van.by_nova else "detach --release"
    release = f"accel {command} --instance {van.instance_uuid}"
    return _about(
        van,
        FindingKind.GONE,
        f"VAN {van.uuid} is bound, but {why}",
        f"attach it anew; or, for good: {release}",
    )


def check_guests(
    hostname: str,
    seen: ObservedHypervisor,
    vans: Sequence[VanRecord],
    deployables: Sequence[DeployableRecord],
    moving: Collection[str],
) -> Iterator[Finding]:
    for van in vans:
        if van.state is not VanState.READY or not (guest := seen.guest_of(van)):
            continue
        named = f"VAN {van.uuid}", f"guest {guest.name!r}"
        has = any(device.van_uuid == van.uuid for device in guest.devices)
        expected = van.attachment or (guest.running and van.instance_uuid not in moving)
        if expected and not has:
            detail = "{} is bound, but {} lacks it".format(*named)
            # One that is not recorded may have been detached on purpose.
            remedy = "attach it" if van.attachment else "attach it, or release it"
            yield _about(
                van, FindingKind.MISSING, detail, remedy, guest, van.attachment is not None
            )
        elif has and not van.attachment and not van.by_nova:
            detail = "{} is in {}, but could be released as if it were not".format(*named)
            yield _about(van, FindingKind.UNRECORDED, detail, "attach it", guest, repairable=True)
    yield from _intruders(hostname, seen, vans, deployables)


def check_guests_exist(
    seen: ObservedHypervisor, vans: Sequence[VanRecord], young: datetime
) -> Iterator[Finding]:
    """A guest is defined after its bind, so a VAN made since `young` may not have one yet."""
    here = seen.hypervisor, seen.location
    for van in vans:
        if van.state not in WANTED or not van.instance_uuid or seen.guest_of(van):
            continue
        if van.attachment:
            if (van.attachment.hypervisor, van.attachment.location) == here:
                yield instance_gone_finding(van, f"there is no {van.attachment}")
        elif seen.lists_stopped_guests:
            was_here = seen.hypervisor in van.guest_addresses
            if was_here or (not van.guest_addresses and van.created_at < young):
                yield instance_gone_finding(
                    van, f"{seen.hypervisor} has no guest {van.instance_uuid}"
                )


def _intruders(
    hostname: str,
    seen: ObservedHypervisor,
    vans: Sequence[VanRecord],
    deployables: Sequence[DeployableRecord],
) -> Iterator[Finding]:
    bound = {van.uuid: van for van in vans if van.state in WANTED}
    owners = [seen.guest_of(van) for van in bound.values()]
    offered, foreign = _names(deployables)
    for guest in seen.guests:
        for device in guest.devices:
            van = bound.get(device.van_uuid or "")
            if van and seen.guest_of(van) is guest:
                continue
            remedy = "take it from that guest"
            if van and van.instance_uuid is None:
                why = f"which is VAN {van.uuid} and has no owner"
                instance = guest.instance_uuid or "UUID"
                remedy = f"if it is that guest's: accel van adopt {van.uuid} --instance {instance}"
            elif van:
                why = f"which is VAN {van.uuid} of instance {van.instance_uuid}"
            elif device.van_uuid:
                why = f"but VAN {device.van_uuid} is not bound"
            # What other software gave to a guest of its own is not accel's business.
            elif guest in owners if device.source in foreign else device.source in offered:
                why = "which is on a device of accel's, and not bound to it"
            else:
                continue
            yield Finding(
                kind=FindingKind.NOT_BOUND,
                hostname=hostname,
                detail=f"guest {guest.name!r} has {device.source}, {why}",
                remedy=remedy,
                instance_uuid=guest.instance_uuid,
                van_uuid=device.van_uuid,
                guest=guest.name,
            )


def _names(deployables: Sequence[DeployableRecord]) -> tuple[set[str], set[str]]:
    """What drivers call the hardware that they offer, and the parts that others hold."""
    offered, foreign = set(), set()
    for record in deployables:
        shape = record.state.deployable
        offered |= {position.name for offer in shape.offers for position in offer.positions}
        offered.add(record.address)
        for each in shape.foreign:
            foreign |= {each.name, *([each.place.position.name] if each.place.position else [])}
    return offered, foreign


def check_placement(
    record: DeployableRecord,
    wanted: ProviderContents,
    seen: ObservedProvider | None,
    vans: Sequence[VanRecord],
) -> Iterator[Finding]:
    where = {"hostname": record.hostname, "deployable_name": record.name}
    if faults := _provider_faults(wanted, seen):
        yield Finding(
            kind=FindingKind.PROVIDER,
            detail=f"the provider of {record.name} {'; '.join(faults)}",
            remedy=record.publication.fault or "have the conductor write it again",
            repairable=True,
            **where,
        )
    held = Counter(van.instance_uuid for van in vans if van.by_nova and van.state in WANTED)
    allocated = seen.allocations if seen else {}
    unowned = ", ".join(van.uuid for van in vans if is_unowned(van.state, van.instance_uuid))
    for instance in sorted({*filter(None, held), *allocated}):
        if (bound := held[instance]) != (granted := allocated.get(instance, 0)):
            remedy = "allocations are Nova's; see nova-manage placement audit"
            if unowned and bound < granted:
                remedy = f"with accel van adopt, give it its units from among {unowned}"
            yield Finding(
                kind=FindingKind.ALLOCATION,
                detail=f"{instance} has {bound} bound on {record.name}, and {granted} allocated",
                remedy=remedy,
                repairable=False,
                instance_uuid=instance,
                **where,
            )


def _provider_faults(wanted: ProviderContents, seen: ObservedProvider | None) -> list[str]:
    if seen is None:
        return ["is not in Placement"] if wanted.inventories else []
    faults = [f"lacks {trait}" for trait in wanted.traits if trait not in seen.traits]
    for name in sorted({*wanted.inventories, *seen.inventories}):
        shown = seen.inventories.get(name, Inventory(0, 0))
        right = wanted.inventories.get(name, Inventory(shown.total, shown.total))
        if shown != right:
            faults.append(
                f"has {shown.total} {name} with {shown.reserved} reserved, "
                f"not {right.total} with {right.reserved}"
            )
    return faults


def _about(
    van: VanRecord,
    kind: FindingKind,
    detail: str,
    remedy: str,
    guest: ObservedGuest | None = None,
    repairable: bool = False,
) -> Finding:
    return Finding(
        kind=kind,
        hostname=van.hostname,
        detail=detail,
        remedy=remedy,
        repairable=repairable,
        deployable_name=van.deployable_name,
        instance_uuid=van.instance_uuid,
        van_uuid=van.uuid,
        guest=guest.name if guest else None,
    )
