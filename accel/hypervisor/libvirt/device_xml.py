"""Writes and reads the XML elements that give a domain a host's device."""

from collections.abc import Iterator, Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from accel.client import Van
from accel.hypervisor import vfio
from accel.hypervisor.libvirt.address import Address
from accel.model.handles import MDEV, PciAddress

ALIAS_PREFIX = "ua-accel-"
_PARTS = ("domain", "bus", "slot", "function")


def hostdev(van: Van, address: Address | None, settings: Mapping[str, str]) -> Element:
    """Return the VAN's <hostdev> element, marked with the VAN's UUID in its alias."""
    source = vfio.source(van)
    if van.type == MDEV:
        kind = {"type": "mdev", "model": vfio.model(van)}
        if "display" in settings and kind["model"] == vfio.VFIO_PCI:
            kind["display"] = settings["display"]
        origin = {"uuid": source}
    else:
        # accel's driver has bound it to VFIO already. The VAN's `managed` overrides the setting,
        # because for such a unit a rebind by libvirt would destroy it.
        kind = {"type": "pci", "managed": van.details.get("managed", settings.get("managed", "no"))}
        parts = zip(_PARTS, PciAddress.of(van.info), strict=True)
        origin = {name: f"0x{part}" for name, part in parts}
    element = Element("hostdev", {"mode": "subsystem", **kind})
    SubElement(SubElement(element, "source"), "address", origin)
    SubElement(element, "alias", name=ALIAS_PREFIX + van.uuid)
    if address:
        element.append(pci_address(address.index, address.slot, address.function))
    return element


def pci_address(index: int, slot: int, function: int) -> Element:
    """Return the <address> element for a slot and function of the controller with this index."""
    parts = ("0x0000", f"0x{index:02x}", f"0x{slot:02x}", f"0x{function:x}")
    return Element("address", {"type": "pci", **dict(zip(_PARTS, parts, strict=True))})


def position(device: Element) -> tuple[int, int, int] | None:
    """Return a device's controller index, slot and function, or None if it has no PCI address."""
    address = device.find("address[@type='pci']")
    if address is None:
        return None
    _, index, slot, function = (int(address.get(name, "0"), 16) for name in _PARTS)
    return index, slot, function


def host_devices(domain: Element) -> Iterator[tuple[str, Element]]:
    """Yield the host's name and the element of each of the domain's mdevs and PCI functions."""
    for device in domain.iterfind("devices/*"):
        kind = (device.tag, device.get("type"))
        origin = device.find("source/address")
        if origin is None:
            continue
        if kind == ("hostdev", "mdev"):
            yield origin.get("uuid", "").lower(), device
        elif kind == ("hostdev", "pci") or (
            kind == ("interface", "hostdev") and origin.get("type") == "pci"
        ):
            parts = zip(PciAddress._fields, _PARTS, strict=True)
            fields = {field: origin.get(attribute, "0") for field, attribute in parts}
            yield str(PciAddress.of(fields)), device


def alias(device: Element) -> str:
    found = device.find("alias")
    return "" if found is None else found.get("name", "")


def van_uuid(device: Element) -> str | None:
    """Return the VAN's UUID that accel put in the device's alias, if it did."""
    name = alias(device)
    return name.removeprefix(ALIAS_PREFIX) if name.startswith(ALIAS_PREFIX) else None


def to_xml(element: Element) -> str:
    ElementTree.indent(element)
    return ElementTree.tostring(element, encoding="unicode").strip()
