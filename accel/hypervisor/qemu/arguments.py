"""Builds QEMU's `-device` arguments for VANs.

Until an address is stored, it follows from the VAN's slot, N. On q35 it is `accel.portN/00.0`, or
`accel.switch-BUS-SHAPE-PORT/00.0` behind a host switch. On pc it is slot 0x10 + N of `pci.0`.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from accel.client import Van
from accel.hypervisor import bars, vfio
from accel.hypervisor.base import HypervisorError
from accel.hypervisor.switches import Port, Switch
from accel.model.handles import MDEV

ID_PREFIX = "accel-"
PC_BUS = "pci.0"
_PORT_PREFIX = "accel.port"
_SWITCH_PREFIX = "accel.switch-"
GAP_PREFIX = "accel.gap-"
# QEMU fills the root bus from the bottom, and q35's chipset has the top.
_FIRST_SLOT = 0x10
_FIRST_CHASSIS = 0xC0
_MAX_VANS = {"q35": 64, "pc": 16}
# Switches come after all the root ports that VANs can have, in slots and in bus numbers.
_SWITCH_SLOTS = range(_FIRST_SLOT + _MAX_VANS["q35"] // 8, 0x1F)
_SWITCH_BUSES = range(_MAX_VANS["q35"] + 1, 0xE0)
_SWITCH_CHASSIS = _FIRST_CHASSIS - 1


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

    @classmethod
    def of_port(cls, port: Port) -> Self:
        """Return the address behind a virtual switch's port, whose id describes the switch."""
        return cls(_bridge_id(port.switch, port.bus))

    @property
    def port(self) -> Port | None:
        """The port of one of accel's virtual switches that it is behind, if any."""
        found = re.fullmatch(rf"{re.escape(_SWITCH_PREFIX)}(.+)-([0-9a-f]{{2}})", self.bus)
        switch = Switch.parse(found[1]) if found else None
        return Port(switch, int(found[2], 16)) if found and switch else None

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


def next_switch(shape: str, switches: Iterable[Switch]) -> Switch | None:
    """Return a switch that comes after these, or None if there are no bus numbers for it."""
    switch = Switch(max((s.bus + s.size for s in switches), default=_SWITCH_BUSES.start), shape)
    return switch if switch.bus + switch.size <= _SWITCH_BUSES.stop else None


def switch_ports(addresses: Iterable[Address], root_ports: int) -> list[dict[str, str]]:
    """Return the properties of the bridges of the virtual switches that these addresses need.

    An empty port reserves the bus numbers before a switch, so that they do not depend on how many
    `root_ports` there are, or on which other switches.
    """
    roots: list[dict[str, str]] = []
    below: list[dict[str, str]] = []
    next_bus = root_ports + 1
    for switch in sorted({port.switch for each in addresses if (port := each.port)}):
        if switch.bus < next_bus:
            raise HypervisorError(
                f"The stored virtual switch {switch} overlaps another; render with --readdress."
            )
        if switch.bus > next_bus:
            gap = {"bus-reserve": str(switch.bus - next_bus - 1), "io-reserve": "0"}
            roots.append(_switch_root(f"{GAP_PREFIX}{next_bus:02x}", len(roots), next_bus) | gap)
        roots.append(_switch_root(_bridge_id(switch, switch.bus), len(roots), switch.bus))
        below += (
            {
                "driver": "x3130-upstream" if bridge.upstream else "xio3130-downstream",
                "id": _bridge_id(switch, bridge.bus),
                "bus": _bridge_id(switch, bridge.parent),
                "addr": f"{bridge.slot:02x}.0",
                **({} if bridge.upstream else _physical_slot(bridge.bus)),
            }
            for bridge in switch.bridges
        )
        next_bus = switch.bus + switch.size
    return roots + below


def with_reserves(
    ports: Sequence[dict[str, str]],
    needed: Mapping[Address, Sequence[bars.Bar]],
    reserve_gb: int | None,
) -> list[dict[str, str]]:
    """Return the root ports with windows reserved for the devices, and for more like them.

    The guest's firmware is not known, and may not boot with a window that it cannot place. So only
    `reserve_gb` takes them beyond what every OVMF gives.
    """
    widest = bars.ovmf_aperture(bars.host_address_bits())
    by_bus = {address.bus: each for address, each in needed.items()}
    reserves = bars.reserves(
        list(needed.values()),
        by_bus,
        [port["id"] for port in ports if port["id"] not in by_bus],
        widest if reserve_gb else bars.OVMF_DEFAULT_APERTURE,
        reserve_gb,
    )
    return [
        port | {name: f"{size // bars.MIB}M" for name, size in reserves.get(port["id"], {}).items()}
        for port in ports
    ]


def address_bits(needed: Iterable[Sequence[bars.Bar]], reserve_gb: int | None) -> list[str]:
    """Return arguments that give the guest the host's address width, if its BARs may need it."""
    large = reserve_gb or bars.exceed_default_aperture(needed)
    return ["-global", "x86_64-cpu.host-phys-bits=on"] if large else []


def command_line(devices: Iterable[Mapping[str, str]], others: Iterable[str] = ()) -> str:
    """Return the other arguments, and the devices as `-device` arguments, quoted for a shell."""
    words = list(others)
    for each in devices:
        # QEMU reads a doubled comma as text.
        options = [
            f"{key}={value.replace(',', ',,')}" for key, value in each.items() if key != "driver"
        ]
        words += ["-device", ",".join([each["driver"], *options])]
    return shlex.join(words)


def _bridge_id(switch: Switch, bus: int) -> str:
    """Return the id of the switch's port that leads to `bus`, which is also that bus's name."""
    return f"{_SWITCH_PREFIX}{switch}-{bus:02x}"


def _switch_root(name: str, number: int, bus: int) -> dict[str, str]:
    """Return the properties of one of the root ports that come after those of single devices."""
    slot, function = divmod(number, 8)
    if slot >= len(_SWITCH_SLOTS):
        raise HypervisorError(
            "The root bus has no room for so many virtual switches; render with --readdress."
        )
    return {
        "driver": "pcie-root-port",
        "id": name,
        "bus": "pcie.0",
        "addr": f"{_SWITCH_SLOTS[slot]:02x}.{function}",
        **_physical_slot(bus),
        **({} if function else {"multifunction": "on"}),
    }


def _physical_slot(bus: int) -> dict[str, str]:
    """Return a chassis and a slot number, which QEMU wants to be unique together."""
    return {"chassis": str(_SWITCH_CHASSIS), "slot": str(bus)}
