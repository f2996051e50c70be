"""A domain's PCI buses, numbered as the guest will see them, and the ports that can be added.

libvirt's XML names a bus by its controller's index. The firmware numbers buses depth first, in
the order of the bridges' addresses, so a port that comes after every other bridge renumbers none.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from accel.hypervisor import switches
from accel.hypervisor.libvirt import device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.switches import Switch
from accel.model.devices import cpuset

PORT, EXPANDER = "pcie-root-port", "pcie-expander-bus"
UPSTREAM, DOWNSTREAM = "pcie-switch-upstream-port", "pcie-switch-downstream-port"
PORTS = (PORT, DOWNSTREAM)
_ROOTS = ("pcie-root", "pci-root", EXPANDER, "pci-expander-bus")
# i440fx keeps slots 1 and 2 for its chipset and its video card.
_SLOTS = {"pci-root": range(3, 32), "pci-bridge": range(1, 32)}
_CHIPSET_SLOT = 0x1F
_BUSES_PER_EXPANDER = 16


@dataclass(frozen=True)
class Bus:
    """A PCI bus. `number` is what the guest sees, and `index` is its controller's in the XML."""

    number: int
    index: int
    model: str
    root: int
    """The number of the root bus above it: 0, or an expander's."""
    node: int | None
    hotplug: bool
    alias: str
    """Its controller's id in QEMU, if the domain runs."""
    switch: Switch | None
    """The virtual switch that it is part of."""

    def address(self, slot: int = 0, function: int = 0) -> Address:
        return Address(self.number, slot, function, self.index, self.root, self.node, self.switch)


class Topology:
    """A domain's buses and host devices, from XML in which libvirt has assigned every address."""

    def __init__(self, xml: str) -> None:
        self.domain = ElementTree.fromstring(xml)
        self.name = self.domain.findtext("name", "")
        self.devices = dict(device_xml.host_devices(self.domain))
        self.added: list[Element] = []
        """Controllers that have been added here, and that libvirt does not have yet."""
        self._by_position = {
            position: device
            for device in self.domain.iterfind("devices/*")
            if (position := device_xml.position(device))
        }
        self._controllers = self.domain.findall("devices/controller[@type='pci']")
        self.buses: dict[int, Bus] = {}
        self._number_buses()

    @property
    def is_pcie(self) -> bool:
        """Whether the machine's main bus is PCI Express, as on q35."""
        return 0 in self.buses and self.buses[0].model == "pcie-root"

    @property
    def roots(self) -> list[int]:
        """The numbers of the root buses: 0, and the expanders'."""
        return sorted({bus.root for bus in self.buses.values()})

    def address_of(self, device: Element) -> Address | None:
        """Return the address at which the guest sees the device, if it is on a known PCI bus."""
        position = device_xml.position(device)
        for bus in self.buses.values():
            if position and position[0] == bus.index:
                return bus.address(*position[1:])
        return None

    def occupant(self, address: Address) -> Element | None:
        bus = self.buses.get(address.bus)
        return self._by_position.get((bus.index, address.slot, address.function)) if bus else None

    def free_addresses(self, root: int) -> list[Address]:
        """Return the empty places under a root bus that allow hot-plugging, in order."""
        taken = {position[:2] for position in self._by_position}
        slots = dict.fromkeys(PORTS, range(1)) if self.is_pcie else _SLOTS
        return sorted(
            bus.address(slot)
            for bus in self.buses.values()
            if bus.root == root and bus.hotplug
            for slot in slots.get(bus.model, ())
            if (bus.index, slot) not in taken
        )

    def numa_cells(self) -> set[int]:
        """Return the ids of the guest's NUMA nodes."""
        return {int(cell.get("id", "0")) for cell in self.domain.iterfind("cpu/numa/cell")}

    def guest_node(self, host_node: int | None) -> int | None:
        """Return the guest NUMA node whose memory is tied most closely to a host node, if any."""
        tied = [
            (len(nodes), int(memnode.get("cellid", "0")))
            for memnode in self.domain.iterfind("numatune/memnode")
            if host_node in (nodes := cpuset.parse(memnode.get("nodeset", "")))
        ]
        return min(tied)[1] if tied else None

    def expanders(self, node: int) -> list[int]:
        """Return the numbers of the expander buses on a guest NUMA node."""
        return [n for n, bus in self.buses.items() if (bus.model, bus.node) == (EXPANDER, node)]

    def free_expander_number(self, node: int, buses: int) -> int | None:
        """Return a bus number for a new expander with room for `buses` below it, or None.

        Each node tries a number of its own first, so the order of attaching does not matter.
        """
        step = _BUSES_PER_EXPANDER
        size = max(step, 1 + buses)
        for number in range(256 - step * (node % 8 + 1), 0, -step):
            if self._are_free(range(number, number + size)):
                return number
        return None

    def add_expander(self, number: int, node: int | None) -> bool:
        """Add an expander bus with this number, and return whether that was possible."""
        # From the top, since ports grow from the bottom. q35 has uses for the slots above.
        slots = [slot for slot in range(0x1A, 1, -1) if not self._devices_in_slot(0, slot)]
        if not self.is_pcie or not slots or number in self.buses:
            return False
        expander = self._add_controller(EXPANDER, "pxb-pcie", (0, slots[0], 0))
        target = SubElement(expander, "target", busNr=str(number))
        if node in self.numa_cells():
            SubElement(target, "node").text = str(node)
        self._number_buses()
        return True

    def add_port(self, root: int) -> bool:
        """Add a port under a root bus unless that renumbers another. Return whether it did."""
        if not self.is_pcie or root not in self.buses:
            return False
        above = self.buses[root]
        if above.model not in ("pcie-root", EXPANDER) or not self.has_room(root, 1):
            return False
        position = next(self._positions_after_bridges(above.index), None)
        if position is None:
            return False
        self._add_port(PORT, PORT, position)
        self._number_buses()
        return True

    def add_switch(self, switch: Switch) -> bool:
        """Add a switch below its root port, and return whether that was possible.

        The port must be empty. So must the ports after it, as their buses are renumbered.
        """
        port = self.buses.get(switch.bus)
        if port is None or not self.has_room(port.root, switch.size - 1):
            return False
        occupied = {index for index, _, _ in self._by_position}
        rest = [b for b in self.buses.values() if b.root == port.root and b.number >= port.number]
        if any(bus.model != PORT or bus.index in occupied for bus in rest):
            return False
        indexes = {switch.bus: port.index}
        for bridge in switch.bridges:
            position = indexes[bridge.parent], bridge.slot, 0
            if bridge.upstream:
                added = self._add_controller(UPSTREAM, "x3130-upstream", position)
            else:
                added = self._add_port(DOWNSTREAM, "xio3130-downstream", position)
            indexes[bridge.bus] = _index(added)
        self._number_buses()
        return True

    def has_room(self, root: int, buses: int) -> bool:
        """Return whether so many bus numbers are free after the last one under a root bus."""
        first = max(bus.number for bus in self.buses.values() if bus.root == root) + 1
        return self._are_free(range(first, first + buses))

    def _are_free(self, numbers: range) -> bool:
        return numbers.stop <= 0x100 and self.buses.keys().isdisjoint(numbers)

    def _add_port(self, model: str, device: str, position: tuple[int, int, int]) -> Element:
        """Add a root port or a downstream port at the position, and return it."""
        targets = [each.find("target[@chassis]") for each in self._controllers]
        used = {int(target.get("chassis", "0")) for target in targets if target is not None}
        chassis = min(set(range(1, len(used) + 2)) - used)
        port = self._add_controller(model, device, position)
        SubElement(port, "target", chassis=str(chassis), port=str(position[1] * 8 + position[2]))
        return port

    def _positions_after_bridges(self, index: int) -> Iterator[tuple[int, int, int]]:
        """Yield the free positions on a controller that come after all of its bridges."""
        # Slot 1 of the main bus is for a video card.
        last, function = (1, 7) if index == 0 else (-1, 7)
        if bridges := self._bridges(index):
            _, last, function = bridges[-1][0]
            shared = all(
                device.get("model") == PORT and device.find("*[@multifunction='off']") is None
                for device in self._devices_in_slot(index, last)
            )
            if shared and function < 7:
                yield index, last, function + 1
        for slot in range(last + 1, _CHIPSET_SLOT):
            if not self._devices_in_slot(index, slot):
                yield index, slot, 0

    def _devices_in_slot(self, index: int, slot: int) -> list[Element]:
        return [device for at, device in self._by_position.items() if at[:2] == (index, slot)]

    def _bridges(self, index: int) -> list[tuple[tuple[int, int, int], Element]]:
        """Return the position and element of each bridge on a controller, in address order."""
        return sorted(
            (position, device)
            for position, device in self._by_position.items()
            if position[0] == index
            and device in self._controllers
            and device.get("model") not in _ROOTS
        )

    def _shape_below(self, port: Element) -> str:
        """Return the shape of the switch that is plugged into a port, or nothing."""
        return "".join(
            switches.NESTED + nested + switches.END
            if (nested := self._shape_below(downstream))
            else switches.PORT
            for _, upstream in self._bridges(_index(port))
            if upstream.get("model") == UPSTREAM
            for _, downstream in self._bridges(_index(upstream))
        )

    def _add_controller(self, model: str, device: str, position: tuple[int, int, int]) -> Element:
        """Add a PCI controller at the position, and return it.

        libvirt fills in no defaults for a controller that is attached, so all is given here.
        """
        index = max(map(_index, self._controllers)) + 1
        controller = Element("controller", type="pci", index=str(index), model=model)
        SubElement(controller, "model", name=device)
        controller.append(device_xml.pci_address(*position))
        self._by_position[position] = controller
        self._controllers.append(controller)
        self.added.append(controller)
        return controller

    def _number_buses(self) -> None:
        """Rebuild `buses`, numbering them depth first as the guest's firmware will."""

        def walk(
            controller: Element,
            number: int,
            root: int,
            node: int | None,
            switch: Switch | None = None,
        ) -> int:
            """Number a controller's bus and those below it, and return the last number used."""
            index, model = _index(controller), controller.get("model", "")
            if model == PORT and (shape := self._shape_below(controller)):
                switch = Switch.parse(f"{number:02x}-{shape}")
            hotplug = controller.find("target[@hotplug='off']") is None
            self.buses[number] = Bus(
                number, index, model, root, node, hotplug, device_xml.alias(controller), switch
            )
            for _, bridge in self._bridges(index):
                number = walk(bridge, number + 1, root, node, switch)
            return number

        self.buses.clear()
        for controller in self._controllers:
            target, node = controller.find("target[@busNr]"), controller.findtext("target/node")
            if target is not None:
                root = int(target.get("busNr", "0"))
                # The conventional expander has a bridge built in.
                first = root if controller.get("model") == EXPANDER else root + 1
                walk(controller, first, root, int(node) if node else None)
            elif controller.get("index") == "0":
                walk(controller, 0, 0, None)


def _index(controller: Element) -> int:
    return int(controller.get("index", "0"))
