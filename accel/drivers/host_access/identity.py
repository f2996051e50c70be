"""Tells the card that a unit was made on from other hardware at its address. It only reads."""

from dataclasses import replace

from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci
from accel.model.handles import PciAddress
from accel.model.hardware import Device, Identity, Unit


def read_pci_ids(host: Host, address: str) -> Identity:
    """The PCI ids at an address, which sysfs shows whichever driver has the function."""
    if not PciAddress.parse(address):
        return Identity()
    vendor, product = map(pci.Function(host, address).read_id, ("vendor", "device"))
    return Identity((f"{vendor}:{product}",) if vendor else ())


def identify_device(host: Host, device: Device) -> Identity:
    """The identity of a device that its driver has just described."""
    serial = device.board_info.get("serial") or device.board_info.get("hardware_id", "")
    if PciAddress.parse(device.address):
        return replace(read_pci_ids(host, device.address), serial=serial)
    return Identity((f"{device.vendor} {device.model}",), serial)


def expected_for_unit(address: str, unit: Unit) -> Identity:
    """What the device at `address` must be. A serial in the unit's handle has the last word."""
    recorded = unit.identity or Identity()
    if not (unit.handle and (serial := unit.handle.details.get("serial"))):
        return recorded
    # The device shows the serial of its own address, and not those of its other functions.
    is_elsewhere = unit.place.position and unit.place.position.name != address
    return replace(recorded, serial="" if is_elsewhere else serial)


def why_different(address: str, expected: Identity, found: Identity) -> str | None:
    """Why `found` is another card. What is unknown on either side is no difference."""
    if is_other_product(expected, found):
        return (
            f"{address} is now a {found.products[0]}, not the {expected.products[0]} that was there"
        )
    if expected.serial and found.serial and found.serial != expected.serial:
        return (
            f"{address} is now the card with serial {found.serial!r}, "
            f"not the one with {expected.serial!r} that was there"
        )
    return None


def is_other_product(expected: Identity, found: Identity) -> bool:
    known = expected.products and found.products
    return bool(known) and set(expected.products).isdisjoint(found.products)


def merge(known: Identity | None, found: Identity) -> Identity:
    """All that is known of one card after another look at it."""
    known = known or Identity()
    products = dict.fromkeys((*known.products, *found.products))
    return Identity(tuple(products), known.serial or found.serial)
