"""Checks that the card at an address is still the one that a unit was made on. It only reads."""

from dataclasses import replace

from accel.drivers.contract.host import Host
from accel.drivers.host_access import pci
from accel.model.handles import PciAddress
from accel.model.hardware import Device, Identity, Unit


def read_pci_ids(host: Host, address: str) -> Identity:
    """Return the identity made of the PCI ids at an address. It is empty off the PCI bus.

    sysfs shows the ids whichever driver has the function.
    """
    if not PciAddress.parse(address):
        return Identity()
    vendor, product = map(pci.Function(host, address).read_id, ("vendor", "device"))
    return Identity((f"{vendor}:{product}",) if vendor else ())


def identify_device(host: Host, device: Device) -> Identity:
    """Return the product and the serial of a device that its driver has just described."""
    serial = device.board_info.get("serial") or device.board_info.get("hardware_id", "")
    if PciAddress.parse(device.address):
        return replace(read_pci_ids(host, device.address), serial=serial)
    return Identity((f"{device.vendor} {device.model}",), serial)


def expected_for_unit(address: str, unit: Unit) -> Identity:
    """Return the identity that the device at `address` must have to be the unit's card.

    A serial in the unit's handle overrides the recorded one. A unit that was imported, or bound
    before an upgrade, has no recorded identity, and takes it from its first successful check.
    """
    recorded = unit.identity or Identity()
    serial = unit.handle.details.get("serial") if unit.handle else None
    if not serial:
        return recorded
    # The device shows the serial of its own address, and not those of its other functions.
    is_elsewhere = unit.place.position and unit.place.position.name != address
    return replace(recorded, serial="" if is_elsewhere else serial)


def why_different(address: str, expected: Identity, found: Identity) -> str | None:
    """Return why `found` is another card than `expected`, or None. Unknown values match."""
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
    """Return whether both identities name products, and have none in common."""
    known = expected.products and found.products
    return bool(known) and set(expected.products).isdisjoint(found.products)


def merge(known: Identity | None, found: Identity) -> Identity:
    """Return a card's known identity, extended by what has just been found."""
    known = known or Identity()
    products = dict.fromkeys((*known.products, *found.products))
    return Identity(tuple(products), known.serial or found.serial)
