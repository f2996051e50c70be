"""What a running QEMU has plugged in, read from its object tree.

`query-pci` would not do: it names no host device, and hides what is behind a port until the
firmware has run.
"""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from accel.hypervisor.qemu.arguments import GAP_PREFIX, ID_PREFIX, PC_BUS, Address
from accel.hypervisor.qemu.monitor import Monitor

_PORTS = ("pcie-root-port", "ioh3420", "xio3130-downstream")


@dataclass(frozen=True)
class VfioDevice:
    """A host device in a running QEMU. `path` is its place in QEMU's object tree."""

    path: str
    address: Address

    @property
    def id(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def van_uuid(self) -> str | None:
        """The VAN's UUID that accel put in the device's id, if it did."""
        return self.id.removeprefix(ID_PREFIX) if self.id.startswith(ID_PREFIX) else None


class QemuMachine:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._types_by_path = {
            f"{folder}/{child['name']}": child["type"].removeprefix("child<").removesuffix(">")
            for folder in ("/machine/peripheral", "/machine/peripheral-anon")
            for child in monitor.ask("qom-list", path=folder) or ()
            if child["type"].startswith("child<")
        }

    def machine_type(self) -> str:
        """Return `pc` for an i440fx machine, and otherwise `q35`."""
        return "pc" if self._property("/machine", "type").startswith("pc-i440fx") else "q35"

    def host_devices(self) -> dict[str, VfioDevice]:
        """Return the VFIO devices, by the host's name for each.

        QEMU fills in `sysfsdev` also for a device that was given by `host`.
        """
        devices = {}
        for path, kind in self._types_by_path.items():
            if not kind.startswith("vfio-pci"):
                continue
            sysfs_path = self._property(path, "sysfsdev")
            if sysfs_path and (address := self._address_of(path)):
                devices[PurePosixPath(sysfs_path).name.lower()] = VfioDevice(path, address)
        return devices

    def free_addresses(self) -> list[Address]:
        """Return the addresses at which a device can be hot-plugged."""
        if self.machine_type() == "pc":
            root = next(bus for bus in self._monitor.call("query-pci") if bus["bus"] == 0)
            slots = {device["slot"] for device in root["devices"]}
            return [Address(PC_BUS, slot) for slot in range(3, 32) if slot not in slots]
        taken = {self._bus_of(path) for path in self._types_by_path}
        ports = [
            PurePosixPath(path).name
            for path, kind in self._types_by_path.items()
            # A port's bus is named after the port's id, so a port with no id cannot be used.
            if kind in _PORTS
            and path.startswith("/machine/peripheral/")
            and not path.startswith(f"/machine/peripheral/{GAP_PREFIX}")
            and self._property(path, "hotplug") is not False
        ]
        ports.sort(key=_natural_order)
        return [Address(port) for port in ports if port not in taken]

    def _address_of(self, path: str) -> Address | None:
        """Return the address of the device at this path of the object tree, if it has one."""
        bus, devfn = self._bus_of(path), self._property(path, "addr")
        return Address(bus, *divmod(devfn, 8)) if bus and isinstance(devfn, int) else None

    def _bus_of(self, path: str) -> str:
        """Return the name of the bus that the device is on, or an empty string."""
        return PurePosixPath(self._property(path, "parent_bus") or "").name

    def _property(self, path: str, name: str) -> Any:
        """Return a property of an object in QEMU's tree, or None if either is missing."""
        return self._monitor.ask("qom-get", path=path, property=name)


def _natural_order(name: str) -> str:
    """Return a sort key by which port2 comes before port10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(4), name)
