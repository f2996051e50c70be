"""Virtual switches, on made-up hosts and domains. tests/kernel holds the numbering to QEMU's."""

import random
from dataclasses import replace
from itertools import combinations, permutations
from xml.etree import ElementTree

import pytest

from accel.hypervisor import HypervisorError, load, switches
from accel.hypervisor.libvirt import address_allocator, device_xml
from accel.hypervisor.libvirt.address import Address
from accel.hypervisor.libvirt.topology import Topology
from accel.hypervisor.qemu import arguments
from tests.support.vans import behind, function_van, hgx_vans
from tests.unit.hypervisor.test_address_allocator import at, controller, domain, random_domain
from tests.unit.hypervisor.test_qemu_plugins import devices


def van(slot, *above):
    made = function_van(f"0000:c0:{slot // 8:02x}.{slot % 8}", slot)
    return behind(made, *above) if above else made


def random_vans(chance):
    """Behind up to three levels of switches, or none."""
    vans = []
    for slot in range(chance.randint(1, 10)):
        path = [chance.choice([0x10, 0x40, 0x70])]
        for step in (12, 4):
            path.append(path[-1] + chance.choice([2, 2 + step]))
        made = van(slot, *path[: chance.randrange(4)])
        vans.append(replace(made, numa_node={0x10: None, 0x40: 0, 0x70: 1}[path[0]]))
    return vans


def cold_plug(xml, vans, stored=()):
    """As the plugin does for an attach. Return the new XML, and the addresses by VAN."""
    given = dict(stored)
    given |= address_allocator.choose_switch_ports(
        Topology(xml), vans, given, lambda each: each.numa_node
    )
    for each in vans:
        topology = Topology(xml)
        if load("libvirt").source(each) in topology.devices:
            continue
        address_allocator.rebuild(topology, given.values())
        if each.uuid in given:
            place = address_allocator.reuse_address(topology, given[each.uuid], running=False)
        else:
            place = address_allocator.choose_for_cold_plug(topology, given.values(), each.numa_node)
        given[each.uuid] = Address.parse(str(place))
        address_allocator.add_spare_ports(topology, given.values(), place.expander, 2)
        topology.domain.find("devices").extend(
            [*topology.added, device_xml.hostdev(each, place, {})]
        )
        xml = ElementTree.tostring(topology.domain, "unicode")
    return xml, given


def seen(xml):
    topology = Topology(xml)
    return {device_xml.van_uuid(d): topology.address_of(d) for d in topology.devices.values()}


def libvirt_paths(xml):
    """The indexes of the bridges above each VAN, read from the XML alone."""
    root = ElementTree.fromstring(xml)
    above = {
        int(each.get("index")): device_xml.position(each)[0]
        for each in root.iterfind("devices/controller[address]")
        if "expander" not in each.get("model")
    }

    def path(index):
        return [*path(above[index]), index] if index in above else []

    return {device_xml.van_uuid(d): path(device_xml.position(d)[0]) for d in root.iter("hostdev")}


def qemu_layout(vans, stored=None, **settings):
    """Each VAN's address, the ids of the bridges above it, and its bus number in the guest."""
    options = [
        dict(o.split("=") for o in d.split(",")[1:]) for d in devices(vans, stored, **settings)
    ]
    found, last = {}, 0

    def walk(bus, path):
        nonlocal last
        number = last
        for each in sorted((o for o in options if o["bus"] == bus), key=lambda o: o["addr"]):
            if "host" in each:
                found[each["id"].removeprefix("accel-")] = f"{bus}/{each['addr']}", path, number
            else:
                last += 1
                walk(each["id"], [*path, each["id"]])
                last += int(each.get("bus-reserve", 0))

    walk("pcie.0", [])
    slots = [(each["chassis"], each.get("slot")) for each in options if "chassis" in each]
    assert len(set(slots)) == len(slots)
    return found


def assert_as_on_the_host(vans, paths):
    """Two share a switch exactly if they do on the host, and a nearer neighbour stays nearer."""

    def host(one, other):
        return len({*one.pci_path[2::2]} & {*other.pci_path[2::2]})

    def guest(one, other):
        return len({*paths[one.uuid]} & {*paths[other.uuid]})

    for pair in combinations(vans, 2):
        assert bool(host(*pair)) == bool(guest(*pair))
    for one, near, far in permutations(vans, 3):
        assert (host(one, near) > host(one, far)) == (guest(one, near) > guest(one, far))


@pytest.mark.parametrize("seed", range(15))
def test_libvirt_shows_the_hosts_switches_and_any_of_the_addresses_rebuild_them(seed):
    chance = random.Random(seed)
    original, vans = random_domain(chance), random_vans(chance)

    xml, stored = cold_plug(original, vans)

    assert_as_on_the_host(vans, libvirt_paths(xml))
    assert seen(xml) == stored
    assert all(stored[each.uuid].node == each.numa_node for each in vans if not each.pci_path)
    occupied = {
        device_xml.position(each)[0] for each in ElementTree.fromstring(original).iter("disk")
    }
    disks = {n: bus for n, bus in Topology(original).buses.items() if bus.index in occupied}
    assert disks.items() <= Topology(xml).buses.items()

    kept = chance.sample(vans, chance.randint(1, len(vans)))
    again, _ = cold_plug(original, kept, {each.uuid: stored[each.uuid] for each in kept})
    assert {uuid: (a, a.switch, a.node) for uuid, a in seen(again).items()} == {
        each.uuid: (a := stored[each.uuid], a.switch, a.node) for each in kept
    }


@pytest.mark.parametrize("seed", range(15))
def test_qemu_shows_the_hosts_switches_and_a_bus_keeps_its_number(seed):
    chance = random.Random(seed)
    vans = random_vans(chance)

    first = qemu_layout(vans)

    assert_as_on_the_host(vans, {uuid: path for uuid, (_, path, _) in first.items()})
    # Some go, and others come: so many that they need more root ports.
    kept = chance.sample(vans, chance.randint(1, len(vans)))
    stored = {each.uuid: first[each.uuid][0] for each in kept}
    later = qemu_layout([*kept, van(20), van(21, 0xA0), van(22, 0x10)], stored)
    assert all(later[uuid] == first[uuid] for uuid in stored)


def test_eight_gpus_and_nics_and_four_nvswitches_fit_on_two_nodes():
    vans = hgx_vans()
    others = load("libvirt").companions(vans[0])

    xml, stored = cold_plug(domain(), [*vans, *others])

    assert_as_on_the_host(vans, libvirt_paths(xml))
    assert seen(xml) == stored
    assert [stored[each.uuid].node for each in [*vans, *others]] == [
        *(each.numa_node for each in vans),
        *[None] * 4,
    ]
    assert len(qemu_layout(vans)) == 20


def test_a_later_bind_joins_its_neighbour_while_the_switch_has_ports():
    gpu, *later = (van(slot, 0x10) for slot in range(4))
    xml, stored = cold_plug(domain(), [gpu])

    running = address_allocator.choose_switch_ports_for_hot_plug(
        Topology(xml), [gpu, *later], stored, (), lambda each, bus: each != later[0]
    )
    _, stopped = cold_plug(xml, [gpu, *later], stored)

    switch = stored[gpu.uuid].switch
    assert {uuid: a.switch for uuid, a in running.items()} == {v.uuid: switch for v in later[1:]}
    assert [stopped[each.uuid].switch == switch for each in later] == [True, True, False]
    assert address_allocator.choose_for_hot_plug(Topology(xml), (), None).switch is None


def test_readdressing_takes_the_switches_that_the_domain_has():
    vans = [van(0, 0x10), van(1, 0x40), van(2, 0x10)]
    xml, first = cold_plug(domain(), vans)
    emptied = ElementTree.fromstring(xml)
    for each in emptied.findall("devices/hostdev"):
        emptied.find("devices").remove(each)

    again, second = cold_plug(ElementTree.tostring(emptied, "unicode"), vans)

    assert (second, again.count("<controller")) == (first, xml.count("<controller"))


def test_an_address_from_before_there_were_switches_stays(caplog):
    gpu, nic = van(0, 0x10), van(1, 0x10)

    xml, given = cold_plug(domain(), [gpu, nic], {gpu.uuid: Address.parse("0000:03:00.0")})
    layout = qemu_layout([gpu, nic], {gpu.uuid: "accel.port0/00.0"})

    assert str(seen(xml)[gpu.uuid]) == "0000:03:00.0"
    assert layout[gpu.uuid] == ("accel.port0/00.0", ["accel.port0"], 1)
    switches.warn_if_apart("vm", [gpu, nic], {uuid: each.port for uuid, each in given.items()})
    assert f"{gpu.uuid}, {nic.uuid} share a PCIe switch on the host but not" in caplog.text


def test_a_domain_that_has_no_room_for_the_switch_keeps_the_address():
    ports = (controller(n, "pcie-root-port", at(0, 2, n - 1)) for n in range(1, 7))
    xml = domain(*ports, f"<disk>{at(6, 0)}</disk>")
    stored = Address.parse("0000:05:00.0,switch=03-ppp")

    place = address_allocator.reuse_address(Topology(xml), stored, running=False)

    assert str(place) == "0000:05:00.0"


def test_more_devices_than_a_switch_has_slots_still_share_one():
    layout = qemu_layout([van(slot, 0x10) for slot in range(40)])
    assert len({path[0] for _, path, _ in layout.values()}) == 1
    assert len({number for _, _, number in layout.values()}) == 40


@pytest.mark.parametrize("settings", [{"switches": "off"}, {"machine": "pc"}])
def test_without_switches_each_device_has_the_place_of_its_slot(settings):
    vans = [van(0, 0x10), van(1, 0x10)]
    plain = [replace(each, pci_path=()) for each in vans]
    assert devices(vans, **settings) == devices(plain, **settings)


@pytest.mark.parametrize("shape", ["", "e", "upp", "epu", "p" * 201, "p'/>"])
def test_a_damaged_shape_is_no_address(shape):
    with pytest.raises(HypervisorError, match="is not an address"):
        Address.parse(f"0000:05:00.0,switch=03-{shape}")
    assert arguments.Address(f"accel.switch-41-{shape}-43").port is None


def test_stored_switches_that_overlap_are_refused():
    one, other = van(0, 0x10), van(1, 0x40)
    stored = {one.uuid: "accel.switch-41-pppp-43/00.0", other.uuid: "accel.switch-46-ppp-48/00.0"}
    with pytest.raises(HypervisorError, match="overlaps another; render with --readdress"):
        devices([one, other], stored)
