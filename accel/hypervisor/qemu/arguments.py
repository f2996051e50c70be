"""Builds QEMU's `-device` arguments for VANs."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from accel.client import Van
from accel.hypervisor import vfio
from accel.hypervisor.base import HypervisorError
from accel.model.handles import MDEV

ID_PREFIX = "accel-"
PC_BUS = "pci.0"
_PORT_PREFIX = "accel.port"
# QEMU fills the root bus from the bottom, and q35's chipset has the top.
_FIRST_SLOT = 0x10
_FIRST_CHASSIS = 0xC0
_MAX_VANS = {"q35": 64, "pc": 16}


class Address(NamedTuple):
    """A device's place in a guest: QEMU's name for a bus, a slot and a function."""

    bus: str
    slot: int = 0
    function: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"([^/]+)/([01][0-9a-f])\.([0-7])", text)
        if not found:
            raise HypervisorError(
                f"{text!r} is not an address of QEMU's; attach with the plugin that gave it, "
                "or delete the instance and bind again."
            )
        return cls(found[1], int(found[2], 16), int(found[3]))

    @classmethod
    def of_slot(cls, slot: int | None, machine: str) -> Self | None:
        """Return the default address for a VAN's slot, or None if the machine has too few."""
        if slot is None or slot >= _MAX_VANS[machine]:
            return None
        if machine == "q35":
            return cls(f"{_PORT_PREFIX}{slot}")
        return cls(PC_BUS, _FIRST_SLOT + slot)

    @property
    def addr(self) -> str:
        """The value of QEMU's `addr` property."""
        return f"{self.slot:02x}.{self.function}"

    def __str__(self) -> str:
        return f"{self.bus}/{self.addr}"


def device_properties(van: Van, address: Address, settings: Mapping[str, str]) -> dict[str, str]:
    """Return the properties of the VAN's vfio-pci device, for `-device` or `device_add`."""
    source = vfio.source(van)
    vfio.require_pci(van)
    if van.type == MDEV:
        origin = {"sysfsdev": f"/sys/bus/mdev/devices/{source}"}
        if "display" in settings:
            origin["display"] = settings["display"]
    elif source.index(":") > 4:  # `host` has 16 bits for the domain.
        origin = {"sysfsdev": f"/sys/bus/pci/devices/{source}"}
    else:
        origin = {"host": source}
    where = {"bus": address.bus, "addr": address.addr}
    return {"driver": vfio.VFIO_PCI, "id": ID_PREFIX + van.uuid, **origin, **where}


def root_ports(addresses: Iterable[Address]) -> list[dict[str, str]]:
    """Return the properties of the PCIe root ports that these addresses need.

    Ports come in whole slots of eight, from the first, so that no bus's number depends on which are
    in use.
    """
    port_name = re.compile(rf"{re.escape(_PORT_PREFIX)}([0-9]{{1,2}})")
    ours = [port_name.fullmatch(each.bus) for each in addresses]
    last = max((int(found[1]) for found in ours if found), default=0)
    return [
        {
            "driver": "pcie-root-port",
            "id": f"{_PORT_PREFIX}{number}",
            "bus": "pcie.0",
            "addr": f"{_FIRST_SLOT + number // 8:02x}.{number % 8}",
            "chassis": str(_FIRST_CHASSIS + number),
            **({} if number % 8 else {"multifunction": "on"}),
        }
        for number in range((last // 8 + 1) * 8)
    ]


def command_line(devices: Iterable[Mapping[str, str]]) -> str:
    """Return the devices as `-device` arguments, quoted for a shell."""
    words = []
    for each in devices:
        # QEMU reads a doubled comma as text.
        options = [
            f"{key}={value.replace(',', ',,')}" for key, value in each.items() if key != "driver"
        ]
        words += ["-device", ",".join([each["driver"], *options])]
    return shlex.join(words)
