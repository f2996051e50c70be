"""The choice of addresses, on made-up domains. tests/kernel holds the numbering to QEMU's."""

import random
from xml.etree import ElementTree

import pytest

from accel.hypervisor import HypervisorError
from accel.hypervisor.libvirt import address_allocator, device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.topology import Topology
from tests.support.vans import mdev_van

CELLS = "<cpu><numa><cell id='0'/><cell id='1'/></numa></cpu>"


def at(bus, slot, function=0):
    return f"<address type='pci' bus='{bus:#x}' slot='{slot:#x}' function='{function:#x}'/>"


def controller(index, model, inside=""):
    return f"<controller type='pci' index='{index}' model='{model}'>{inside}</controller>"


def domain(*devices, root="pcie-root", top=CELLS):
    inside = controller(0, root) + "".join(devices)
    return f"<domain><name>d</name>{top}<devices>{inside}</devices></domain>"


def random_domain(chance):
    """Ports in any order, which are empty or have a disk or a bridge."""
    places = chance.sample([(slot, f) for slot in (2, 3, 5) for f in range(8)], chance.randrange(9))
    devices = [f"<sound>{at(0, chance.choice([4, 6, 0x1A]))}</sound>"]
    for index, place in enumerate(places, 1):
        bridge = controller(index + 20, "pcie-to-pci-bridge", at(index, 0))
        devices.append(controller(index, "pcie-root-port", at(0, *place)))
        devices.append(chance.choice(["", f"<disk>{at(index, 0)}</disk>", bridge]))
    return domain(*devices)


def with_device(topology, place):
    topology.domain.find("devices").extend(
        [*topology.added, device_xml.hostdev(mdev_van(), place, {})]
    )
    return Topology(ElementTree.tostring(topology.domain, "unicode"))


def seen(topology):
    return {topology.address_of(device).pci for device in topology.devices.values()}


@pytest.mark.parametrize("seed", range(30))
def test_addresses_survive_a_rebuild_in_any_order_and_nothing_is_renumbered(seed):
    chance = random.Random(seed)
    original = random_domain(chance)
    topology, stored = Topology(original), []
    for _ in range(chance.randint(1, 8)):
        place = address_allocator.choose_for_cold_plug(
            topology, stored, chance.choice([None, None, 0, 1])
        )
        assert all(place > other for other in stored if other.expander == place.expander)
        stored.append(Address.parse(str(place)))
        address_allocator.add_spare_ports(topology, stored, place.expander, 2)
        topology = with_device(topology, place)
    assert seen(topology) == {place.pci for place in stored}
    assert Topology(original).buses.items() <= topology.buses.items()
    assert (
        address_allocator.choose_for_hot_plug(topology, stored, stored[-1].node).node
        == stored[-1].node
    )

    kept = chance.sample(stored, chance.randint(1, len(stored)))
    topology = Topology(original)
    for place in kept:
        again = address_allocator.reuse_address(topology, place, running=False)
        assert again.node == place.node
        topology = with_device(topology, again)
    assert seen(topology) == {place.pci for place in kept}


def test_no_port_is_added_ahead_of_a_bridge_in_the_last_slot():
    topology = Topology(domain(controller(1, "dmi-to-pci-bridge", at(0, 0x1E))))
    with pytest.raises(HypervisorError, match="without renumbering its buses"):
        address_allocator.choose_for_cold_plug(topology, (), None)


def test_a_port_that_cannot_hot_plug_is_passed_over():
    fixed = controller(1, "pcie-root-port", at(0, 2) + "<target hotplug='off'/>")
    topology = Topology(domain(fixed, controller(2, "pcie-root-port", at(0, 3))))
    assert str(address_allocator.choose_for_hot_plug(topology, (), None)) == "0000:02:00.0"


def test_an_address_that_another_machine_type_gave_is_refused():
    with pytest.raises(HypervisorError, match="give it the machine type"):
        address_allocator.reuse_address(
            Topology(domain(root="pci-root")), Address.parse("0000:05:00.0"), running=False
        )


def test_the_guest_node_is_the_one_most_closely_tied_to_the_hosts():
    tune = "<memnode cellid='0' nodeset='0-3,^2'/><memnode cellid='1' nodeset='3,5'/>"
    topology = Topology(domain(top=f"<numatune>{tune}</numatune>"))
    found = [topology.guest_node(node) for node in (None, 0, 1, 2, 3, 4, 5)]
    assert found == [None, 0, 0, None, 1, None, 1]
