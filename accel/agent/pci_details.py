"""Adds what sysfs and `pci.ids` say of a PCI device to any driver's description of it."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile

from accel.drivers import Host
from accel.drivers.contract.full_host import FullHost
from accel.model.hardware import Device

# A domain that Intel's VMD makes has five digits.
ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
ROOT = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")


def with_pci_details(host: Host, device: Device) -> Device:
    """Return the device with `pci_path` and `product_name` filled in, unless its driver has."""
    if not ADDRESS.fullmatch(device.address):
        return device
    directory = f"/sys/bus/pci/devices/{device.address}"
    # They only describe the device, so it is offered without them too.
    with suppress(OSError):
        device = replace(device, pci_path=device.pci_path or _pci_path(host.resolve(directory)))
        if not device.product_name and isinstance(host, FullHost):
            ids = (host.read(f"{directory}/{name}") for name in ("vendor", "device"))
            vendor, product = (each.lower().removeprefix("0x") for each in ids)
            device = replace(device, product_name=host.pci_name(vendor, product) or "")
    return device


def _pci_path(directory: str) -> tuple[str, ...]:
    """Return the root complex and the bridges above a device, from its resolved sysfs directory.

    It is empty for a copy of sysfs that has a directory in place of the link.

    On Arm and Hyper-V the root complex is below a platform device. Behind a VMD controller there is
    a second root bus, which is no root complex: the controller counts as a bridge.
    """
    above = list(dropwhile(lambda part: not ROOT.fullmatch(part), directory.split("/")[:-1]))
    return (*above[:1], *filter(ADDRESS.fullmatch, above))
