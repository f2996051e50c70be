"""What a guest sees of its devices: virtual switches, windows for BARs, and interrupts.

The lab has four CPUs here, of which 2 and 3 are on the switch's node.
"""

import os
import re
import socket
from contextlib import closing, suppress
from pathlib import Path
from xml.etree import ElementTree

import pytest

from accel import hypervisor
from accel.hypervisor import HypervisorError, Instance, bars
from accel.hypervisor.guest_pci import GuestPci
from accel.hypervisor.qemu import plugin as qemu_plugin
from tests.kernel.virt.guests import SWITCHED, Qemu, addresses, domain_xml
from tests.kernel.virt.test_libvirt import CROSSED
from tests.kernel.virt.test_qemu import NAME, qemu, sockets, start
from tests.support.api import eventually, new_uuid
from tests.support.processes import run
from tests.support.vans import hgx_vans, write_bars

__all__ = ["qemu", "sockets", "start"]

PROGRAM = "/usr/lib/edu-guest"
EDU_ID, DOWNSTREAM_ID, UPSTREAM_ID = 0x11E8_1234, 0x8233_104C, 0x8232_104C
RULES = Path("/run/accel-irqs")


class Program:
    """tools/kernel-lab/edu-guest.c, through its serial port."""

    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(300)
        self._socket.connect(str(path))
        self._lines = self._socket.makefile()

    def ask(self, command):
        self._socket.sendall(command.encode())
        return [int(word, 16) for word in self._lines.readline().split()]

    def close(self):
        self._lines.close()
        self._socket.close()


def msi():
    """The number of the IRQ that VFIO has for edu, and its count on each CPU."""
    text = Path("/proc/interrupts").read_text()
    (line,) = (line for line in text.splitlines() if f"vfio-msi[0]({SWITCHED})" in line)
    number, *counts = line.split()[: 1 + os.cpu_count()]
    return number.rstrip(":"), [int(count) for count in counts]


def affinity():
    return Path(f"/proc/irq/{msi()[0]}/smp_affinity_list")


def computes_with_interrupts_on_cpu_3(serial):
    with closing(Program(serial)) as program:
        assert program.ask("?") == [EDU_ID, DOWNSTREAM_ID, UPSTREAM_ID]
        # Each time, the IRQ is a new one. The kernel alone would give it CPUs 2 and 3.
        for count, (digit, factorial) in enumerate([("5", 120), ("9", 362_880)], 1):
            program.ask("m")
            eventually(lambda: affinity().read_text() == "3\n", 60)
            before = msi()[1]
            assert program.ask(digit) == [factorial, count]
            assert [now - then for now, then in zip(msi()[1], before, strict=True)] == [0, 0, 0, 1]


def watchers():
    count = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            count += b"irq_watcher.py" in (process / "cmdline").read_bytes()
    return count


def port_of(guest, van):
    return next(
        each
        for each in guest.pci()
        for device in each.get("pci_bridge", {}).get("devices", ())
        if device["qdev_id"].endswith(van.uuid)
    )


def window(port):
    found = port["pci_bridge"]["bus"]["prefetchable_range"]
    return found["limit"] + 1 - found["base"]


@pytest.mark.short
def test_a_guest_computes_behind_a_switch_and_its_interrupt_is_steered(client, start, sockets):
    qemu = hypervisor.load("qemu", str(sockets), irqs="cpuset", timeout=300)
    instance = Instance(client, new_uuid(), qemu)
    instance.bind("switched")
    program = f"-kernel {PROGRAM} -append 0000:43:00.0"
    serial = f"-serial unix:{sockets}/serial,server=on,wait=off"
    guest = start(instance.uuid, f"{instance.render()} {program} {serial}")
    (vcpu,) = guest.qmp("query-cpus-fast")
    os.sched_setaffinity(vcpu["thread-id"], {3})

    instance.attach(NAME)

    assert list(addresses(instance).values()) == ["accel.switch-41-ppp-43/00.0"]
    computes_with_interrupts_on_cpu_3(sockets / "serial")
    guest.stop()
    instance.detach()
    eventually(lambda: not watchers(), 60)


def test_a_rebuilt_domain_computes_at_the_stored_address(client, domains, virt, serve, tmp_path):
    uuid = new_uuid()
    domain = domains.define(domain_xml("vm", uuid=uuid, top=CROSSED))
    instance = Instance(client, uuid, virt)
    instance.attach("vm", profile="neighbours")
    edu, big, _ = instance.vans()
    stored = "0000:f3:00.0,index=[0-9]+,expander=f0,node=0,switch=f1-pppp"
    assert re.fullmatch(stored, edu.attachment.address)
    domain.handle.undefine()
    instance.detach()
    serial = f"<serial type='unix'><source mode='bind' path='{tmp_path}/serial'/></serial>"
    boot = f"<kernel>{PROGRAM}</kernel><cmdline>0000:f3:00.0</cmdline>"
    domain = domains.define(domain_xml("vm", uuid=uuid, top=CROSSED, devices=serial, boot=boot))

    # The steering outlasts the command, and is there before the guest has any IRQ.
    done = run("accel", "attach", "vm", "--set", "irqs=cpuset", env=serve.env)
    assert (done.returncode, done.stderr) == (0, "")
    domains.validated(domain.definition()).start()

    computes_with_interrupts_on_cpu_3(tmp_path / "serial")
    assert domain.sees() == {edu.uuid: "0000:f3:00.0", big.uuid: "0000:f4:00.0"}
    assert window(port_of(domain, big)) == 256 * bars.MIB

    # As irqbalance would. Steering to the node takes it back.
    with hypervisor.load("libvirt", irqs="node") as steering:
        Instance(client, uuid, steering).attach("vm")
    affinity().write_text("0")
    eventually(lambda: affinity().read_text() == "2-3\n", 60)
    assert watchers() == 1
    domain.handle.destroy()
    instance.detach("vm")
    assert not list(RULES.glob("*.json"))
    eventually(lambda: not watchers(), 60)


def test_a_later_bind_is_hot_plugged_behind_its_neighbours_switch(client, domains, virt):
    domain = domains.define(domain_xml("vm"))
    instance = Instance(client, domain.uuid, virt)
    instance.attach("vm", profile="big")
    domain.start()

    instance.attach("vm", profile="switched")

    big, edu = (van.attachment.address for van in instance.vans())
    assert big.partition(",switch=")[2] == edu.partition(",switch=")[2] != ""
    first = addresses(instance)
    assert domain.sees() == first
    # The port keeps the window that it got at boot.
    domain.agreeing(instance.detach, "vm")
    instance.attach("vm")
    assert domain.sees() == first


def test_libvirt_hot_plugs_a_large_bar_only_where_a_port_has_reserved_for_it(client, domains):
    domain = domains.define(domain_xml("vm"))

    def instance(**settings):
        return Instance(client, domain.uuid, hypervisor.load("libvirt", **settings))

    instance().attach("vm", profile="vgpu")
    before, held = domain.start().definition(), domain.sees()
    refusal = r"cannot map VAN .* \(256 MiB, .* \(2 MiB prefetchable, .* stop the domain"
    with pytest.raises(HypervisorError, match=refusal):
        domain.agreeing(instance().attach, "vm", profile="big")
    assert (domain.sees(), domain.definition(), len(client.bindings())) == (held, before, 1)

    domain.handle.destroy()
    instance(reserve_gb=1).attach("vm")
    domains.validated(domain.definition()).start()
    instance().attach("vm", profile="big")
    assert window(port_of(domain, instance().vans()[1])) == 2 * bars.GIB


def test_qemu_hot_plugs_a_large_bar_only_where_a_port_has_reserved_for_it(
    client, qemu, start, sockets
):
    instance = Instance(client, new_uuid(), qemu)
    instance.bind("big")
    guest = start(instance.uuid, qemu.render([], {}))
    refusal = "cannot map VAN .* its port's windows .* start QEMU with the device"
    with pytest.raises(HypervisorError, match=refusal):
        guest.agreeing(instance.attach, NAME)
    guest.qmp("stop")
    with pytest.raises(HypervisorError, match=refusal):
        instance.attach(NAME)
    assert (guest.sees(), addresses(instance)) == ({}, {})
    guest.stop()

    guest = start(instance.uuid, hypervisor.load("qemu", reserve_gb=1).render([], {}))
    instance.attach(NAME)
    assert window(port_of(guest, instance.vans()[0])) == 2 * bars.GIB


def test_a_guest_whose_firmware_has_yet_to_run_takes_a_large_bar(client, qemu, sockets):
    instance = Instance(client, new_uuid(), qemu)
    guest = Qemu(sockets / NAME, instance.uuid, f"-S {qemu.render([], {})}")
    try:
        instance.attach(NAME, profile="big")
        guest.qmp("cont")
        (van,) = instance.vans()
        guest.booted()
        eventually(lambda: window(port_of(guest, van)) == 256 * bars.MIB, 300)
    finally:
        guest.stop()


@pytest.mark.parametrize(
    ("machine", "arguments", "plugged", "problem"),
    [
        ("q35", "-cpu qemu64,phys-bits=36 -device {device}", False, "need 38 physical address"),
        ("q35", "-device {device}", False, None),
        ("pc", "", True, "64-bit PCI hole of 2 GiB"),
        ("pc", "-global i440FX-pcihost.pci-hole64-size=256G", True, None),
    ],
)
def test_a_bar_of_128_gib_needs_address_bits_and_a_hole(
    start, machine, arguments, plugged, problem
):
    """The card is the inner QEMU's own, as VFIO would take too long to map so much."""
    guest = start(new_uuid(), arguments.format(device="pci-testdev,id=gpu,membar=128G"), machine)
    eventually(lambda: any(r["address"] > 0 for d in guest.pci() for r in d["regions"]), 300)
    if plugged:
        guest.qmp("device_add", driver="pci-testdev", id="gpu", membar=128 * bars.GIB)

    def ask(command, **arguments):
        with suppress(KeyError):
            return guest.qmp(command, **arguments)

    found = GuestPci(ask, qemu_plugin.REMEDIES).problem("gpu")
    assert (problem in found) if problem else found is None


def test_libvirt_numbers_the_buses_of_eight_gpus_and_nics_as_firmware_does(
    domains, virt, tmp_path, monkeypatch
):
    """The cards are made up, so the domain starts with a small device in the place of each."""
    vans = hgx_vans()
    write_bars(tmp_path, vans, monkeypatch)
    devices = [*vans, *virt.companions(vans[0])]
    wide = CROSSED.replace("<cpu>", "<cpu><maxphysaddr mode='emulate' bits='46'/>")
    domain = domains.define(domain_xml("hgx", top=wide))
    given = dict(virt.choose_addresses("hgx", devices, {}))
    for van in devices:
        others = {at for uuid, at in given.items() if uuid != van.uuid}
        given[van.uuid] = virt.attach("hgx", van, given.get(van.uuid), others)
    virt.after_attach("hgx", devices)

    xml = ElementTree.fromstring(domain.definition())
    for each in xml.iterfind("devices/hostdev"):
        each.tag, each.attrib = "rng", {"model": "virtio"}
        each.remove(each.find("source"))
        ElementTree.SubElement(each, "backend", model="builtin")
    domain = domains.validated(ElementTree.tostring(xml, "unicode")).start()

    seen = {each["qdev_id"]: each["bus"] for each in domain.pci()}
    assert {van.uuid: f"{seen[f'ua-accel-{van.uuid}']:02x}" for van in devices} == {
        uuid: address[5:7] for uuid, address in given.items()
    }
    eventually(
        lambda: 256 * bars.GIB in [window(d) for d in domain.pci() if "pci_bridge" in d], 300
    )
