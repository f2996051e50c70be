"""Chooses a device's PCI address in a domain, and adds to its topology the controllers needed."""

from collections.abc import Collection

from accel.hypervisor.base import HypervisorError
from accel.hypervisor.libvirt import device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.topology import PORTS, Topology

# libvirt gives a new disk or NIC the lowest free place. Leaving it a few keeps it off the address
# of a VAN that is detached just then, as in a rebuild.
HEADROOM = 2


def reuse_address(topology: Topology, address: Address, *, running: bool) -> Address:
    """Return the address that a device had before, as this domain's controllers give it.

    A stopped domain gets the controllers that it lacks. Raise if the place is missing or taken.
    """
    if not running:
        if address.expander:
            topology.add_expander(address.expander, address.node)
        while address.bus not in topology.buses and topology.add_port(address.expander):
            pass
    bus = topology.buses.get(address.bus)
    start = f"Domain {topology.name!r} must have the device at {address.pci}, as before, but"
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
    topology: Topology, reserved: Collection[Address], node: int | None
) -> Address:
    """Return a free address in a running domain, on the guest's NUMA `node` if possible."""
    near = [] if node is None else topology.expanders(node)
    for root in (*near, 0):
        if free := _unreserved(topology, root, reserved):
            return (_above_host_devices(topology, root, free, reserved) or free)[0]
    raise _no_room_error(topology, "stop it and attach again, which adds ports and spares")


def choose_for_cold_plug(
    topology: Topology, reserved: Collection[Address], node: int | None
) -> Address:
    """Return a free address in a stopped domain, adding a port or an expander bus if needed."""
    root = 0 if node is None or not topology.is_pcie else _ensure_expander(topology, node)
    skip = 0 if root or _host_device_addresses(topology, root, reserved) else HEADROOM
    while True:
        free = _unreserved(topology, root, reserved)
        if best := _above_host_devices(topology, root, free, reserved)[skip:]:
            return best[0]
        if not topology.add_port(root):
            break
    if free:
        return free[0]
    remedy = "none can be added without renumbering its buses, so add a pcie-root-port by hand"
    raise _no_room_error(topology, remedy + (", or set numa=off" if root else ""))


def add_spare_ports(topology: Topology, taken: Collection[Address], root: int, count: int) -> None:
    """Add ports until the main bus and `root` each have `count` free ones for later devices.

    Ports cannot be hot-plugged, so they have to be there when the domain starts.
    """
    for each in sorted({0, root}):
        while True:
            spare = _above_host_devices(topology, each, _unreserved(topology, each, taken), taken)
            if len(spare) >= count or not topology.add_port(each):
                break


def _ensure_expander(topology: Topology, node: int) -> int:
    """Return the number of the expander bus on a guest NUMA node, adding one if there is none."""
    if found := topology.expanders(node):
        return found[0]
    number = topology.free_expander_number(node)
    if number is None or not topology.add_expander(number, node):
        raise HypervisorError(
            f"Domain {topology.name!r} has no room for an expander bus on its node {node}; "
            "free a slot of its root bus, or set numa=off."
        )
    return number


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
