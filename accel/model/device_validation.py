"""Checks a driver's description of a device, so that its mistakes spoil nothing else."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from accel.errors import escape_unprintable
from accel.model.hardware import Deployable, Device, Offer
from accel.model.messages import DeviceReport
from accel.model.scheduling import fit

# What every supported database can store.
LONGEST_NAME = 255
LONGEST_DEPLOYABLE_NAME = 512
LONGEST_TEXT = 4000
LARGEST_NUMBER = 2**31 - 1
MOST_PEERS = 1024
"""Of a device's bridges, links and partitions, and of a partition's members."""
_NAMES = ("address", "type", "vendor", "model")


def to_storable_text(text: str, longest: int = LONGEST_TEXT) -> str:
    """Return the text with NULs and lone surrogates escaped, and cut to a storable length."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")[:longest]


def find_name_error(what: str, name: object, longest: int = LONGEST_NAME) -> str | None:
    """Return why a name cannot be stored as it is, or None if it can. `what` begins the message."""
    if isinstance(name, str) and name == to_storable_text(name, longest):
        return None
    return f"{what} {ascii(name)[:60]} is not text of up to {longest} characters without a NUL"


def find_device_error(device: Device) -> str | None:
    """Return the first reason why the device cannot be recorded at all, or None."""
    return next(filter(None, _device_errors(device)), None)


def without_malformed_offers(device: Device) -> Device:
    """Return the device without its malformed offers, and with the reasons in `board_info`.

    A deployable that has no other offer is closed.
    """
    notes: dict[str, str] = {}
    deployables = []
    for spec in device.deployables:
        offers, why = [], None
        for offer in spec.offers:
            if problem := next(filter(None, _offer_errors(spec, offer)), None):
                name = escape_unprintable(offer.name)[:60]
                why = f"its driver's offer {name} is malformed: {problem}; correct the driver"
                notes[f"skipped offer {name}"] = why
            else:
                offers.append(offer)
        closed = spec.closed or (None if offers else why)
        deployables.append(replace(spec, offers=tuple(offers), closed=closed))
    if not notes:
        return device
    return replace(
        device, deployables=tuple(deployables), board_info={**device.board_info, **notes}
    )


def sanitize_report(report: DeviceReport) -> DeviceReport:
    """Return a device's report without anything that would fail its whole host's report.

    The conductor needs this because the first release's agents check nothing.
    """
    device, fault = report.device, report.fault
    if problem := find_device_error(device):
        fault = f"its driver's description is malformed: {problem}; correct the driver"
        address, kind, vendor, model = (
            to_storable_text(getattr(device, n), LONGEST_NAME) for n in _NAMES
        )
        device = Device(address=address, type=kind, vendor=vendor, model=model, deployables=())
    return replace(
        report, device=without_malformed_offers(device), fault=fault and to_storable_text(fault)
    )


def _device_errors(device: Device) -> Iterator[str | None]:
    """Yield, for each check of the device's own fields, what is wrong or None."""
    for name in _NAMES:
        yield find_name_error(f"its {name}", getattr(device, name))
    yield find_name_error("its product_name", escape_unprintable(device.product_name), LONGEST_TEXT)
    yield find_name_error("its vendor_info", device.vendor_info, LONGEST_TEXT)
    for name in ("numa_node", "memory_mb"):
        if abs(getattr(device, name) or 0) > LARGEST_NUMBER:
            yield f"its {name} is beyond {LARGEST_NUMBER}"
    for name, count in Counter(spec.name for spec in device.deployables).items():
        yield find_name_error("the deployable's name", name, LONGEST_DEPLOYABLE_NAME)
        if count > 1:
            yield f"{count} of its deployables are named {name}"
    for held in (each for spec in device.deployables for each in spec.foreign):
        yield find_name_error("a foreign unit's name", held.name, LONGEST_TEXT)
    yield from _location_errors(device)


def _location_errors(device: Device) -> Iterator[str | None]:
    """Yield, for each check of the device's PCI path, links and partitions, what is wrong or None.

    These fail the device: without them, it could be given out in a set that does not work.
    """
    lists = device.pci_path, device.links, device.partitions
    if max(map(len, (*lists, *(each.members for each in device.partitions)))) > MOST_PEERS:
        yield f"it has over {MOST_PEERS} bridges, links, partitions or members of a partition"
    yield from (find_name_error("a part of its pci_path", each) for each in device.pci_path)
    for link in device.links:
        yield find_name_error("a link's kind", link.kind)
        yield find_name_error("a link's peer", link.peer or "")
        if not link.kind or link.peer in ("", device.address):
            yield "a link needs a kind, and as its peer another device's address or None"
        if not 1 <= link.count <= LARGEST_NUMBER:
            yield f"a link's count is not from 1 to {LARGEST_NUMBER}"
    if len({(link.kind, link.peer) for link in device.links}) < len(device.links):
        yield "two of its links have the same kind and peer, where one should have their count"
    for partition in device.partitions:
        name, members = partition.name, partition.members
        yield find_name_error("a partition's name", name)
        yield find_name_error("why a partition is closed", partition.closed or "", LONGEST_TEXT)
        for each in (*members, *partition.companions):
            yield find_name_error("an address in a partition", each)
        if device.address not in members or len(set(members)) < len(members):
            yield f"its partition {name} must list the device itself, and no member twice"
    if len({each.name for each in device.partitions}) < len(device.partitions):
        yield "two of its partitions have the same name"


def _offer_errors(spec: Deployable, offer: Offer) -> Iterator[str | None]:
    """Yield, for each check of an offer, what is wrong or None.

    Each check may assume that the earlier ones have passed.
    """
    yield find_name_error("its name", offer.name)
    yield find_name_error("its resource class", offer.resource_class)
    yield find_name_error("its display name", offer.display_name, LONGEST_TEXT)
    for name in ("handle_type", "mode", "interface", "function_id"):
        yield find_name_error(f"its {name}", getattr(offer, name) or "", LONGEST_TEXT)
    yield from (find_name_error("its trait", each) for each in offer.traits)
    yield from (find_name_error("its position", each.name) for each in offer.positions)
    if not (offer.draws or offer.positions):
        yield "it has neither draws nor positions, so nothing limits it"
    if any(amount < 1 for amount in offer.draws.values()):
        yield "it draws less than 1 from a counter"
    if not 0 <= (offer.card_share or 0) <= 1:
        yield "its card_share is not from 0 to 1"
    if max(fit.total_units(spec, offer), abs(offer.memory_mb or 0)) > LARGEST_NUMBER:
        yield f"its number of units or its memory_mb is beyond {LARGEST_NUMBER}"
