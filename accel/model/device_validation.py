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
_NAMES = ("address", "type", "vendor", "model")


def to_storable_text(text: str, longest: int = LONGEST_TEXT) -> str:
    """The text with NULs and lone surrogates escaped, and cut to a length that can be stored."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")[:longest]


def find_name_error(what: str, name: object, longest: int = LONGEST_NAME) -> str | None:
    if isinstance(name, str) and name == to_storable_text(name, longest):
        return None
    return f"{what} {ascii(name)[:60]} is not text of up to {longest} characters without a NUL"


def find_device_error(device: Device) -> str | None:
    """Why the device cannot be recorded at all."""
    return next(filter(None, _device_flaws(device)), None)


def without_malformed_offers(device: Device) -> Device:
    """`board_info` says why an offer is left out. A deployable that has no other is closed."""
    notes: dict[str, str] = {}
    deployables = []
    for shape in device.deployables:
        offers, why = [], None
        for offer in shape.offers:
            if flaw := next(filter(None, _offer_flaws(shape, offer)), None):
                name = escape_unprintable(offer.name)[:60]
                why = f"its driver's offer {name} is malformed: {flaw}; correct the driver"
                notes[f"skipped offer {name}"] = why
            else:
                offers.append(offer)
        closed = shape.closed or (None if offers else why)
        deployables.append(replace(shape, offers=tuple(offers), closed=closed))
    if not notes:
        return device
    return replace(
        device, deployables=tuple(deployables), board_info={**device.board_info, **notes}
    )


def sanitize_report(news: DeviceReport) -> DeviceReport:
    """A report without what would fail its whole host's. The first release's agents check none."""
    device, fault = news.device, news.fault
    if flaw := find_device_error(device):
        fault = f"its driver's description is malformed: {flaw}; correct the driver"
        address, kind, vendor, model = (
            to_storable_text(getattr(device, n), LONGEST_NAME) for n in _NAMES
        )
        device = Device(address=address, type=kind, vendor=vendor, model=model, deployables=())
    return replace(
        news, device=without_malformed_offers(device), fault=fault and to_storable_text(fault)
    )


def _device_flaws(device: Device) -> Iterator[str | None]:
    for name in _NAMES:
        yield find_name_error(f"its {name}", getattr(device, name))
    yield find_name_error("its product_name", escape_unprintable(device.product_name), LONGEST_TEXT)
    yield find_name_error("its vendor_info", device.vendor_info, LONGEST_TEXT)
    for name in ("numa_node", "memory_mb"):
        if abs(getattr(device, name) or 0) > LARGEST_NUMBER:
            yield f"its {name} is beyond {LARGEST_NUMBER}"
    for name, count in Counter(shape.name for shape in device.deployables).items():
        yield find_name_error("the deployable's name", name, LONGEST_DEPLOYABLE_NAME)
        if count > 1:
            yield f"{count} of its deployables are named {name}"
    for held in (each for shape in device.deployables for each in shape.foreign):
        yield find_name_error("a foreign unit's name", held.name, LONGEST_TEXT)


def _offer_flaws(shape: Deployable, offer: Offer) -> Iterator[str | None]:
    """Each check may assume that the earlier ones have passed."""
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
    if max(fit.total_units(shape, offer), abs(offer.memory_mb or 0)) > LARGEST_NUMBER:
        yield f"its number of units or its memory_mb is beyond {LARGEST_NUMBER}"
