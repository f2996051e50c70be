"""The libvirt plugin, with real libvirtd, an inner QEMU and real VFIO devices."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from accel import hypervisor
from accel.client import ApiError
from accel.hypervisor import HypervisorError, Instance, UnknownGuest
from tests.kernel.hardware import MDEVS
from tests.kernel.virt.guests import EDU, addresses, domain_xml
from tests.support.api import eventually, new_uuid
from tests.support.manual import Shell, commands
from tests.support.processes import run
from tests.support.vans import cpuset_van, function_van, mdev_van

RNG = "<rng model='virtio'><backend model='builtin'/></rng>"
VNC = "<graphics type='vnc' passwd='s&amp;cret'><listen type='none'/></graphics>"
OTHERS = """<metadata><nova:instance xmlns:nova='http://openstack.org/xmlns/libvirt/nova/1.1'>
  <!-- kept --><nova:name note='a&#10;b'>x &lt; y</nova:name></nova:instance></metadata>
  <qemu:commandline><qemu:env name='KEPT' value='1'/></qemu:commandline>"""
CROSSED = """<vcpu>2</vcpu><cpu><numa>
    <cell id='0' cpus='0' memory='32' unit='MiB'/><cell id='1' cpus='1' memory='32' unit='MiB'/>
  </numa></cpu><numatune><memnode cellid='0' mode='preferred' nodeset='1'/>
    <memnode cellid='1' mode='preferred' nodeset='0'/></numatune>"""


def ports(count):
    port = "<controller type='pci' model='pcie-root-port'/>"
    return "<controller type='pci' model='pcie-root'/>" + port * count


def test_a_guest_finds_each_device_at_one_address_all_its_life(client, domains, virt, serve):
    name, uuid = "a <guest>, & 'more'", new_uuid()
    domain = domains.define(domain_xml(name, uuid=uuid))
    instance = Instance(client, uuid, virt)
    instance.bind("cards")

    done = run("accel", "attach", name, "--profile", "vgpu", "--format", "json", env=serve.env)
    assert done.returncode == 0, done.stderr
    assert [van["type"] for van in json.loads(done.stdout)] == ["PCI", "PCI", "MDEV"]
    first = addresses(instance)
    assert list(first.values()) == sorted(set(first.values()))
    assert domain.start().sees() == first
    # edu, the vGPU, and the FPGA's VF.
    assert domain.ids() == ["1234:11e8", "1234:acce", "8086:09c5"]
    with pytest.raises(ApiError, match="attached"):
        instance.release()

    # Taking one out shifts no other, now or at the next start.
    gone, *_ = first
    rest = {van: address for van, address in first.items() if van != gone}
    domain.agreeing(instance.detach, name, vans=[gone])
    assert domain.sees() == rest
    domain.handle.destroy()
    assert {device.van_uuid: device.address for device in virt.guest(uuid).devices} == rest
    assert domain.start().sees() == rest

    # Suspend and resume, which unplug and hot-plug all three.
    domain.agreeing(instance.detach, name)
    assert (domain.sees(), "<hostdev" in domain.definition()) == ({}, False)
    domain.handle.managedSave()
    saved = domain.definition()
    with pytest.raises(HypervisorError, match=r"has a managed save.*start it and attach again"):
        instance.attach(name)
    assert (domain.definition(), addresses(instance)) == (saved, {})
    domain.start()
    instance.attach(name)
    instance.attach(name)
    assert (domain.sees(), domain.definition().count("<hostdev")) == (first, 3)

    # Stop and start.
    domain.handle.destroy()
    instance.detach(name)
    assert not virt.guest(name).devices
    instance.attach(name)
    assert domain.start().sees() == first

    # Rebuild, with a device of the guest's own that it did not have, and another card's mdev.
    domain.handle.destroy()
    domain.handle.undefine()
    instance.detach()
    instance.move(profiles={"vgpu": "serial"})
    domain = domains.define(domain_xml(name, uuid=uuid, devices=RNG))
    instance.attach(name)
    instance.confirm_move()
    moved = dict(zip(addresses(instance), first.values(), strict=True))
    assert domain.start().sees() == moved
    assert domain.ids() == ["1234:11e8", "4348:3253", "8086:09c5"]

    domain.agreeing(instance.delete, name)
    assert (domain.sees(), "<hostdev" in domain.definition()) == ({}, False)
    eventually(lambda: not client.vans(), 300)
    assert not list(MDEVS.iterdir())


@pytest.mark.short
def test_a_transient_i440fx_domain_takes_devices_and_gives_them_back(client, domains, virt):
    domain = domains.transient(domain_xml("old", "pc"))
    instance = Instance(client, domain.uuid, virt)

    instance.attach(domain.uuid, profile="pair")

    first = addresses(instance)
    assert domain.sees() == first
    assert sorted(first.values()) == ["0000:00:03.0", "0000:00:04.0"]
    domain.agreeing(instance.detach, "old")
    assert domain.sees() == {}


@pytest.mark.short
def test_the_guides_commands(client, domains, serve, tmp_path):
    domain, shell = domains.define(domain_xml("web")), Shell(tmp_path, **serve.env)

    script = commands("docs/guides/libvirt.md", "Attach it to a domain", "Check for drift")
    done = shell.run(script)
    (van,) = client.vans()
    assert f"<address uuid='{van.uuid}'/>" in domain.definition()
    assert van.attachment.address in done.stdout
    assert "Drift: none" in done.stdout

    shell.run(commands("docs/guides/libvirt.md", "Detach it"))
    assert ("<hostdev" in domain.definition(), client.bindings()) == (False, [])


def test_bad_input_leaves_the_domain_and_the_ledger_as_they_were(client, domains, virt):
    domain = domains.define(domain_xml("tight", top=OTHERS, devices=ports(1))).start()
    instance, before = Instance(client, domain.uuid, virt), domain.definition()

    for name in ("nobody", new_uuid(), "nul\0"):
        with pytest.raises(UnknownGuest, match=r"no domain .* `virsh list --all`"):
            instance.attach(name, profile="pair")
    assert not client.bindings()

    # The first device takes the only port, and has to come out again.
    instance.bind("pair")
    with pytest.raises(HypervisorError, match="no free PCIe port; stop it and attach again"):
        domain.agreeing(instance.attach, "tight")
    with pytest.raises(HypervisorError, match="is on localhost, and this hypervisor on far"):
        Instance(client, domain.uuid, virt, hostname="far").attach("tight")
    with pytest.raises(HypervisorError, match=r"could not attach .* not found; fix that"):
        virt.attach("tight", mdev_van(), None, ())
    assert (domain.sees(), domain.definition()) == ({}, before)
    assert [(van.attachment, van.guest_addresses) for van in instance.vans()] == [(None, {})] * 2

    van = instance.vans()[0]
    held = {van.uuid: virt.attach("tight", van, None, ())}
    before = domain.definition()
    domain.handle.suspend()
    with pytest.raises(HypervisorError, match=r"is paused.*resume or stop it"):
        virt.detach("tight", van)
    domain.handle.resume()
    with hypervisor.load("libvirt", timeout="1") as hasty:
        for _ in range(2):
            with pytest.raises(HypervisorError, match=r"not closed .* Stop what uses the device"):
                Instance(client, domain.uuid, hasty).detach("tight")
    assert (domain.sees(), domain.definition()) == (held, before)

    # It closes the device late, and the repeat finishes the job.
    domain.agree()
    instance.detach("tight")
    assert (domain.sees(), "<hostdev" in domain.definition()) == ({}, False)


def test_a_device_goes_to_the_guest_node_that_has_its_hosts_memory(client, domains, virt):
    xml = domain_xml("numa", top=CROSSED)
    domain = domains.define(xml)
    instance = Instance(client, domain.uuid, virt)
    instance.attach("numa", profile="far")
    instance.attach("numa", profile="vgpu")
    far, _ = vans = instance.vans()
    assert [van.numa_node for van in vans] == [1, None]
    first = addresses(instance)

    domain.handle.undefine()
    domain = domains.define(xml)
    instance.attach("numa")

    assert domain.start().sees() == first
    (bus,) = (bus["bus"] for bus in domain.qmp("query-pci") if far.uuid in json.dumps(bus))
    expander = next(device["qdev_id"] for device in domain.pci() if device["id"]["device"] == 0xB)
    node = domain.qmp("qom-get", path=f"/machine/peripheral/{expander}", property="numa_node")
    assert (bus, node) == (0xF0, 0)
    # With the nodes the other way round, the address is worth more than the node.
    domain.handle.destroy()
    instance.detach("numa")
    assert virt.attach("numa", replace(far, numa_node=0), far.attachment.address, ()).startswith(
        first[far.uuid]
    )


def test_bus_numbers_allow_for_bridges_that_the_domain_has(client, domains, virt):
    bridged = "<controller type='pci' model='pcie-to-pci-bridge'/><watchdog model='i6300esb'/>"
    domain = domains.define(domain_xml("bridged", devices=ports(2) + bridged))
    instance = Instance(client, domain.uuid, virt)
    instance.attach("bridged", profile="vgpu")
    domain.start()

    instance.attach("bridged", profile="serial")  # Into a spare port.

    assert len(addresses(instance)) == 2
    assert domain.sees() == addresses(instance)


def test_editing_a_domain_and_undoing_that_lose_nothing_of_it(domains, virt):
    by_hand = """<hostdev mode='subsystem' type='pci'>
      <source><address bus='3' slot='0' function='1'/></source></hostdev>"""
    domain = domains.define(domain_xml("full", top=OTHERS, devices=VNC + by_hand))
    before, van = domain.definition(), mdev_van()
    assert all(text in before for text in ("s&amp;cret", "<!-- kept -->", "a&#10;b", "qemu:env"))
    (theirs,) = virt.guest("full").devices
    assert (theirs.source, theirs.van_uuid) == ("0000:03:00.1", None)

    def attach_two():
        with virt.changing("full"):
            virt.attach("full", van, None, ())
            virt.attach("full", mdev_van(), theirs.address, ())

    with pytest.raises(HypervisorError, match=r"but its <hostdev> is there; move that"):
        attach_two()
    assert domain.definition() == before

    virt.attach("full", van, None, ())
    lines = iter(domain.definition().replace(" multifunction='on'", "").splitlines())
    assert all(line in lines for line in before.replace(" multifunction='on'", "").splitlines())


def test_undoing_keeps_what_another_caller_did_meanwhile(domains, virt):
    domains.define(domain_xml("shared"))
    ours, theirs = mdev_van(), mdev_van()

    def interrupted():
        with virt.changing("shared"), hypervisor.load("libvirt") as other:
            virt.attach("shared", ours, None, ())
            other.attach("shared", theirs, None, ())
            virt.detach("shared", ours)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [device.source for device in virt.guest("shared").devices] == [theirs.uuid]


def test_rendered_xml_passes_the_schema_and_starts(client, domains, virt):
    instance = Instance(client, new_uuid(), virt)
    instance.bind("pair")
    vans = [*instance.vans(), function_van(managed="no")]
    settled = {vans[0].uuid: "0000:04:00.0"}
    for settings in ({}, {"managed": "yes", "display": "on"}):
        rendered = hypervisor.load("libvirt", **settings).render(vans, settled)
        domain = domains.validated(domain_xml(new_uuid(), devices=VNC + rendered))
        assert len(ElementTree.fromstring(domain.definition()).findall("devices/hostdev")) == 3
    with pytest.raises(domains.libvirt.libvirtError, match="validate"):
        domains.validated(domain_xml("bad", devices=rendered.replace("<alias", "<x/><alias")))

    # Left to place a conventional PCI device, libvirt would add a bridge, and so a bus.
    settled[vans[1].uuid] = "0000:02:00.0"
    rendered = virt.render(vans[:2], settled)
    domain = domains.validated(domain_xml("rendered", devices=ports(5) + rendered)).start()
    instance.attach("rendered")

    assert domain.sees() == addresses(instance) == settled
    assert {device.source for device in virt.guest("rendered").devices} == {vans[0].uuid, EDU}


@pytest.mark.short
def test_a_cpu_set_becomes_the_pins_of_a_definition(domains, virt):
    """tests/kernel/pools has running domains, and more."""
    domain, van = domains.define(domain_xml("vm")), cpuset_van("0")
    assert virt.attach("vm", van, None, ()) == "cpus0"
    pins = ElementTree.fromstring(domain.definition()).find("cputune")
    assert {each.tag: each.get("cpuset") for each in pins} == {"vcpupin": "0", "emulatorpin": "0"}
    assert [each.van_uuid for each in virt.guest("vm").devices] == [van.uuid]

    virt.detach("vm", van)
    assert "cpuset" not in domain.definition()
