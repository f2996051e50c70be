"""Chooses a device's address in a domain, and notes in its topology the controllers to add."""

from collections.abc import Collection

from accel.hypervisor.base import HypervisorError
from accel.hypervisor.libvirt import device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.topology import PORTS, Topology

# libvirt gives a new disk or NIC the lowest free place. Leaving it a few keeps it off the address
# of a VAN that is detached just then, as in a rebuild.
HEADROOM = 2


def reuse_address(topology: Topology, address: Address, *, running: bool) -> Address:
    """That same address, as this domain's controllers give it."""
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
            if running and topology.express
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
    near = [] if node is None else topology.expanders(node)
    for root in (*near, 0):
        if free := _free(topology, root, reserved):
            return (_after_ours(topology, root, free, reserved) or free)[0]
    raise _full(topology, "stop it and attach again, which adds ports and spares")


def choose_for_cold_plug(
    topology: Topology, reserved: Collection[Address], node: int | None
) -> Address:
    root = 0 if node is None or not topology.express else _expander(topology, node)
    skip = 0 if root or _ours(topology, root, reserved) else HEADROOM
    while True:
        free = _free(topology, root, reserved)
        if best := _after_ours(topology, root, free, reserved)[skip:]:
            return best[0]
        if not topology.add_port(root):
            break
    if free:
        return free[0]
    remedy = "none can be added without renumbering its buses, so add a pcie-root-port by hand"
    raise _full(topology, remedy + (", or set numa=off" if root else ""))


def add_spare_ports(topology: Topology, taken: Collection[Address], root: int, count: int) -> None:
    """Ports cannot be hot-plugged, so those for later devices have to be there from the start."""
    for each in sorted({0, root}):
        while len(_after_ours(topology, each, _free(topology, each, taken), taken)) < count:
            if not topology.add_port(each):
                break


def _expander(topology: Topology, node: int) -> int:
    if found := topology.expanders(node):
        return found[0]
    number = topology.room_for_expander(node)
    if number is None or not topology.add_expander(number, node):
        raise HypervisorError(
            f"Domain {topology.name!r} has no room for an expander bus on its node {node}; "
            "free a slot of its root bus, or set numa=off."
        )
    return number


def _free(topology: Topology, root: int, reserved: Collection[Address]) -> list[Address]:
    return [address for address in topology.free(root) if address not in reserved]


def _ours(topology: Topology, root: int, reserved: Collection[Address]) -> list[Address]:
    held = [topology.address(device) for device in topology.devices.values()]
    return [address for address in (*held, *reserved) if address and address.expander == root]


def _after_ours(
    topology: Topology, root: int, free: list[Address], reserved: Collection[Address]
) -> list[Address]:
    """A guest counts its accelerators by address, so a later one should have a higher one."""
    last = max(_ours(topology, root, reserved), default=None)
    return [address for address in free if last is None or address > last]


def _full(topology: Topology, remedy: str) -> HypervisorError:
    if topology.express:
        return HypervisorError(f"Domain {topology.name!r} has no free PCIe port; {remedy}.")
    return HypervisorError(
        f"Domain {topology.name!r} has no free PCI slot; remove a device, or add a pci-bridge."
    )
