"""Chooses a device's PCI address in a domain, and adds to its topology the controllers needed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from accel.client import Van
from accel.hypervisor import switches
from accel.hypervisor.base import HypervisorError
from accel.hypervisor.libvirt import device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.topology import PORTS, UPSTREAM, Bus, Topology
from accel.hypervisor.switches import Port, Switch

# libvirt gives a new disk or NIC the lowest free place. Leaving it a few keeps it off the address
# of a VAN that is detached just then, as in a rebuild.
HEADROOM = 2


def rebuild(topology: Topology, addresses: Iterable[Address]) -> None:
    """Add to a stopped domain, as far as it can take them, the controllers that addresses need.

    The lowest comes first, since a switch cannot be put in front of a device.
    """
    for address in sorted(addresses):
        if address.expander:
            topology.add_expander(address.expander, address.node)
        if address.switch:
            _add_ports_until(topology, address.switch.bus, address.expander)
            topology.add_switch(address.switch)
        # If the switch could not be added, a root port gives the same address.
        _add_ports_until(topology, address.bus, address.expander)


def reuse_address(topology: Topology, address: Address, *, running: bool) -> Address:
    """Return the address that a device had before, as this domain's controllers give it.

    A stopped domain gets the controllers that it lacks. Raise if the place is missing or taken.
    """
    if not running:
        rebuild(topology, [address])
    bus = topology.buses.get(address.bus)
    start = f"Domain {topology.name!r} must have the device at {address.pci}, as before, but"
    if bus and bus.switch and (bus.model == UPSTREAM or bus.number == bus.switch.bus):
        raise HypervisorError(f"{start} that is inside a PCIe switch; attach with --readdress.")
    if bus is None or (bus.model in PORTS and address.slot):
        remedy = (
            "stop the domain and attach again, which adds the port"
            if running and topology.is_pcie
            else "give it the machine type and the PCI controllers that it had"
        )
        raise HypervisorError(f"{start} has no such place; {remedy}.")
    if (other := topology.occupant(address)) is not None:
        name = f"<{other.tag}> {device_xml.alias(other)}".strip()
        raise HypervisorError(f"{start} its {name} is there; move that to another address.")
    return bus.address(address.slot, address.function)


def choose_for_hot_plug(
    topology: Topology,
    reserved: Collection[Address],
    node: int | None,
    fits: Callable[[Address], bool] = lambda address: True,
) -> Address:
    """Return a free address in a running domain, on the guest's NUMA `node` if possible.

    One that `fits` the device comes first, and a switch's spare port last.
    """
    options = []
    for root in (*([] if node is None else topology.expanders(node)), 0):
        free = _unreserved(topology, root, reserved)
        options += _above_host_devices(topology, root, free, reserved) + free
    if not options:
        raise _no_room_error(topology, "stop it and attach again, which adds ports and spares")
    return min(options, key=lambda address: (not fits(address), address.switch is not None))


def choose_for_cold_plug(
    topology: Topology, reserved: Collection[Address], node: int | None
) -> Address:
    """Return a free address in a stopped domain, adding a port or an expander bus if needed."""
    for root in _roots(topology, node, 1):
        if best := next(_next_ports(topology, root, reserved), None):
            return best
        if free := [
            each for each in _unreserved(topology, root, reserved) if not (root and each.switch)
        ]:
            return free[0]
    if node is not None and topology.is_pcie:
        raise HypervisorError(
            f"Domain {topology.name!r} has no room for an expander bus on its node {node}; "
            "free a slot of its root bus, or set numa=off."
        )
    remedy = "none can be added without renumbering its buses, so add a pcie-root-port by hand"
    raise _no_room_error(topology, remedy)


def choose_switch_ports(
    topology: Topology,
    vans: Sequence[Van],
    held: Mapping[str, Address],
    node_of: Callable[[Van], int | None],
) -> dict[str, Address]:
    """Return addresses in a stopped domain for the VANs that need a virtual switch, adding those.

    `held` has, by VAN UUID, the addresses that are already decided.
    """
    reserved = set(held.values())
    rebuild(topology, reserved)
    chosen = switches.choose_ports(
        vans,
        {uuid: address.port for uuid, address in held.items()},
        _free_switch_ports(topology, reserved),
        lambda shape, van: _add_switch(topology, shape, reserved, node_of(van)),
    )
    return {uuid: topology.buses[port.bus].address() for uuid, port in chosen.items()}


def choose_switch_ports_for_hot_plug(
    topology: Topology,
    vans: Sequence[Van],
    held: Mapping[str, Address],
    reserved: Collection[Address],
    fits: Callable[[Van, Bus], bool],
) -> dict[str, Address]:
    """Return such addresses in a running domain, which has only the switches that it began with."""
    chosen = switches.choose_ports(
        vans,
        {uuid: address.port for uuid, address in held.items()},
        _free_switch_ports(topology, {*reserved, *held.values()}),
        lambda shape, van: None,
        lambda van, port: fits(van, topology.buses[port.bus]),
    )
    return {uuid: topology.buses[port.bus].address() for uuid, port in chosen.items()}


def add_spare_ports(topology: Topology, taken: Collection[Address], root: int, count: int) -> None:
    """Add ports until the main bus and `root` each have `count` free ones for later devices.

    Ports cannot be hot-plugged, so they have to be there when the domain starts.
    """
    for each in sorted({0, root}):
        while True:
            if len(_spare_ports(topology, each, taken)) >= count or not topology.add_port(each):
                break


def _add_switch(
    topology: Topology, shape: str, reserved: Collection[Address], node: int | None
) -> Switch | None:
    """Add a switch after a stopped domain's devices and reserved addresses, if there is room."""
    size = Switch(0, shape).size
    for root in _roots(topology, node, size):
        for address in _next_ports(topology, root, reserved):
            if not topology.has_room(root, size - 1):
                break
            if topology.add_switch(switch := Switch(address.bus, shape)):
                return switch
    return None


def _free_switch_ports(topology: Topology, reserved: Collection[Address]) -> list[Port]:
    free = (each for root in topology.roots for each in _unreserved(topology, root, reserved))
    return [address.port for address in free if address.port]


def _add_ports_until(topology: Topology, bus: int, root: int) -> None:
    while bus not in topology.buses and topology.add_port(root):
        pass


def _roots(topology: Topology, node: int | None, buses: int) -> Iterator[int]:
    """Yield the root buses for a guest NUMA node: its expanders, then a new one for `buses`."""
    if node is None or not topology.is_pcie:
        yield 0
        return
    yield from topology.expanders(node)
    number = topology.free_expander_number(node, buses)
    if number is not None and topology.add_expander(number, node):
        yield number


def _next_ports(topology: Topology, root: int, reserved: Collection[Address]) -> Iterator[Address]:
    """Yield the places for a new device under a root bus, in order, adding ports as needed."""
    skip = 0 if root or _host_device_addresses(topology, root, reserved) else HEADROOM
    while True:
        if spare := _spare_ports(topology, root, reserved)[skip:]:
            yield spare[0]
            skip += 1
        elif not topology.add_port(root):
            return


def _spare_ports(topology: Topology, root: int, reserved: Collection[Address]) -> list[Address]:
    """Return the free addresses that are above the host devices, and not behind a switch."""
    free = [address for address in _unreserved(topology, root, reserved) if not address.switch]
    return _above_host_devices(topology, root, free, reserved)


def _unreserved(topology: Topology, root: int, reserved: Collection[Address]) -> list[Address]:
    """Return the free addresses under a root bus that are not reserved."""
    return [address for address in topology.free_addresses(root) if address not in reserved]


def _host_device_addresses(
    topology: Topology, root: int, reserved: Collection[Address]
) -> list[Address]:
    """Return the addresses under a root bus that host devices have, or that are reserved."""
    held = [topology.address_of(device) for device in topology.devices.values()]
    return [address for address in (*held, *reserved) if address and address.expander == root]


def _above_host_devices(
    topology: Topology, root: int, free: list[Address], reserved: Collection[Address]
) -> list[Address]:
    """Return those of `free` that are above every host device's and reserved address.

    A guest numbers its accelerators by address, so a later one should get a higher one.
    """
    last = max(_host_device_addresses(topology, root, reserved), default=None)
    return [address for address in free if last is None or address > last]


def _no_room_error(topology: Topology, remedy: str) -> HypervisorError:
    if topology.is_pcie:
        return HypervisorError(f"Domain {topology.name!r} has no free PCIe port; {remedy}.")
    return HypervisorError(
        f"Domain {topology.name!r} has no free PCI slot; remove a device, or add a pci-bridge."
    )
