"""What a running QEMU has plugged in, read from its object tree.

`query-pci` would not do: it names no host device, and hides what is behind a port until the
firmware has run.
"""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from accel.hypervisor.qemu.arguments import PC_BUS, Address
from accel.hypervisor.qemu.monitor import Monitor, QmpCommandError

_PORTS = ("pcie-root-port", "ioh3420", "xio3130-downstream")


@dataclass(frozen=True)
class VfioDevice:
    path: str
    address: Address

    @property
    def id(self) -> str:
        return PurePosixPath(self.path).name


class QemuMachine:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._kinds = {
            f"{folder}/{child['name']}": child["type"].removeprefix("child<").removesuffix(">")
            for folder in ("/machine/peripheral", "/machine/peripheral-anon")
            for child in self._ask("qom-list", path=folder) or ()
            if child["type"].startswith("child<")
        }

    def kind(self) -> str:
        return "pc" if self._get("/machine", "type").startswith("pc-i440fx") else "q35"

    def host_devices(self) -> dict[str, VfioDevice]:
        """By the host's name. QEMU fills in `sysfsdev` for one that was given by `host`."""
        return {
            PurePosixPath(origin).name.lower(): VfioDevice(path, address)
            for path, kind in self._kinds.items()
            if kind.startswith("vfio-pci")
            and (origin := self._get(path, "sysfsdev"))
            and (address := self._address(path))
        }

    def free(self) -> list[Address]:
        """Where a device can be hot-plugged."""
        if self.kind() == "pc":
            root = next(bus for bus in self._monitor.call("query-pci") if bus["bus"] == 0)
            slots = {device["slot"] for device in root["devices"]}
            return [Address(PC_BUS, slot) for slot in range(3, 32) if slot not in slots]
        taken = {self._bus(path) for path in self._kinds}
        ports = [
            PurePosixPath(path).name
            for path, kind in self._kinds.items()
            # A port's bus has the port's id for a name, and so one with no id is of no use.
            if kind in _PORTS
            and path.startswith("/machine/peripheral/")
            and self._get(path, "hotplug") is not False
        ]
        ports.sort(key=lambda name: re.sub(r"[0-9]+", lambda found: found[0].zfill(4), name))
        return [Address(port) for port in ports if port not in taken]

    def _address(self, path: str) -> Address | None:
        bus, devfn = self._bus(path), self._get(path, "addr")
        return Address(bus, *divmod(devfn, 8)) if bus and isinstance(devfn, int) else None

    def _bus(self, path: str) -> str:
        return PurePosixPath(self._get(path, "parent_bus") or "").name

    def _get(self, path: str, name: str) -> Any:
        return self._ask("qom-get", path=path, property=name)

    def _ask(self, command: str, **arguments: str) -> Any:
        """None for what this QEMU lacks, or for a device that has just gone."""
        try:
            return self._monitor.call(command, arguments)
        except QmpCommandError:
            return None
