"""Windows for large BARs, with a made-up sysfs. tests/kernel has real firmware."""

import random
import re
import socket
from contextlib import nullcontext
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from accel.hypervisor import HypervisorError, bars, load
from accel.hypervisor.bars import GIB, MIB, Bar
from accel.hypervisor.libvirt import plugin, windows
from accel.hypervisor.libvirt.topology import Topology
from tests.support.vans import function_van, hgx_vans, write_bars
from tests.unit.hypervisor.test_address_allocator import CELLS, domain
from tests.unit.hypervisor.test_switches import cold_plug

BIOS = "<os><type arch='x86_64'/></os>"
UEFI = "<os firmware='efi'><type arch='x86_64'/></os>"
APERTURE = f"""<commandline xmlns='{windows.QEMU_NAMESPACE}'>
  <arg value='name=opt/ovmf/X-PciMmio64Mb,string=262144'/></commandline>"""
HOST_CPU = "<cpu mode='host-passthrough'>"


def command_line(*words):
    arguments = "".join(f"<arg value='{word}'/>" for word in words)
    return f"<commandline xmlns='{windows.QEMU_NAMESPACE}'>{arguments}</commandline>"


@pytest.fixture
def vans(tmp_path, monkeypatch):
    made = hgx_vans()
    write_bars(tmp_path, made, monkeypatch)
    (tmp_path / "cpuinfo").write_text("address sizes\t: 46 bits physical, 57 bits virtual\n")
    monkeypatch.setattr(bars, "CPUINFO", tmp_path / "cpuinfo")
    return made


def planned(vans, top, cpu="<cpu>"):
    xml = domain(top="<memory>16777216</memory>" + top + CELLS.replace("<cpu>", cpu))
    topology = Topology(cold_plug(xml.replace("<domain>", "<domain type='kvm'>"), vans)[0])
    return topology, {source: bars.read(source) for source in topology.devices}


@pytest.mark.parametrize(
    ("gpus", "top", "cpu", "refusal"),
    [
        (2, BIOS, "<cpu>", None),
        (3, BIOS, "<cpu>", "at least 1152 GiB, and with 40 physical address bits it has 896 GiB"),
        (8, BIOS, "<cpu mode='host-passthrough'>", None),
        (8, BIOS, "<cpu><maxphysaddr mode='passthrough' limit='41'/>", "with 41 physical"),
        (8, BIOS, "<cpu><maxphysaddr mode='emulate' bits='42'/>", None),
        (8, BIOS + command_line("-cpu", "host,kvm=off"), "<cpu>", None),
        (1, BIOS.replace("</os>", "<loader>/fw/OVMF.fd</loader></os>"), "<cpu>", "has 128 GiB"),
        (1, UEFI, "<cpu>", "it has 128 GiB for them"),
        (1, UEFI + APERTURE, "<cpu>", None),
        (8, UEFI, "<cpu><maxphysaddr mode='passthrough'/>", None),
    ],
)
def test_a_domain_needs_the_address_bits_for_its_gpus(vans, gpus, top, cpu, refusal):
    topology, needed = planned(vans[:gpus], top, cpu)
    if refusal:
        with pytest.raises(HypervisorError, match=f"{refusal}.*<maxphysaddr mode='passthrough'/>"):
            windows.require_address_space(topology, needed)
    else:
        windows.require_address_space(topology, needed)


@pytest.mark.parametrize(
    ("top", "cpu", "ports"),
    [
        (BIOS, "<cpu mode='maximum'>", 4),
        (BIOS, "<cpu>", 0),
        (BIOS + command_line("-global", "pcie-root-port.pref64-reserve=1T"), HOST_CPU, 0),
        (UEFI, HOST_CPU, 4),
        (UEFI + APERTURE, "<cpu>", 0),
        (UEFI + APERTURE, HOST_CPU, 0),
    ],
)
def test_spare_ports_reserve_only_what_the_domain_has_room_for(vans, top, cpu, ports):
    reserves = windows.plan_reserves(*planned(vans[:1], top, cpu), 2, None)
    assert list(reserves.values()) == [{"pref64-reserve": 256 * GIB, "io-reserve": 0}] * ports


def test_a_domain_that_works_with_an_old_ovmf_reserves_beyond_its_aperture_only_if_told(vans):
    topology, needed = planned(vans[:1], UEFI, HOST_CPU)
    v100 = dict.fromkeys(needed, (Bar(16 * GIB), Bar(32 * MIB)))
    assert windows.plan_reserves(topology, v100, 2, None) == {}
    assert len(windows.plan_reserves(topology, v100, 2, 16)) == 4


@pytest.mark.parametrize(("gpus", "switched"), [(2, 2), (3, 0)])
def test_gpus_that_fit_only_on_root_ports_get_no_switch(vans, monkeypatch, caplog, gpus, switched):
    xml = domain(top=f"<name>vm</name><memory>16777216</memory>{BIOS}")
    stopped = SimpleNamespace(
        name="vm",
        live_topology=lambda: None,
        saved_topology=lambda: None,
        defined_topology=lambda: Topology(xml),
    )
    monkeypatch.setattr(plugin, "Domain", lambda handle: stopped)
    monkeypatch.setattr(plugin, "translate_errors", nullcontext)
    monkeypatch.setattr(plugin.Connection, "find_domain", lambda self, name: None)
    monkeypatch.setattr(plugin.Libvirt, "hostname", lambda self: socket.gethostname())

    assert len(load("libvirt").choose_addresses("vm", vans[:gpus], {})) == switched
    assert ("too little address space" in caplog.text) == (not switched)


@pytest.mark.parametrize(
    ("inside", "after"),
    [
        ("<model name='ioh3420'/>", ""),
        ("", command_line("-device", "nvme,bus=pci.1")),
        ("", f"<override xmlns='{windows.QEMU_NAMESPACE}'><device alias='pci.1'/></override>"),
    ],
)
def test_a_port_that_cannot_reserve_or_whose_name_is_in_use_is_left_alone(inside, after):
    port = f"<controller type='pci' index='1' model='pcie-root-port'>{inside}</controller>"
    xml = f"<domain><devices>{port}</devices>{after}</domain>"
    assert windows.with_reserves(xml, {1: {"mem-reserve": 1}}) == xml


def test_reserves_replace_earlier_ones_and_leave_the_rest_of_a_definition():
    def port(index, inside=""):
        return (
            f"<controller type='pci' index='{index}' model='pcie-root-port'>{inside}</controller>"
        )

    metadata = f"<metadata><!-- kept -->{port(1)}</metadata>"
    theirs = port(3, "<alias name='ua-mine'/>")
    xml = f"<domain>{metadata}<devices>{port(1)}{port(2)}{theirs}</devices></domain>"

    first = windows.with_reserves(xml, {1: {"mem-reserve": 1}, 3: {"mem-reserve": 3}})
    # libvirt writes single quotes.
    second = windows.with_reserves(first.replace('"', "'"), {2: {"mem-reserve": 2}})

    assert windows.read_reserves(ElementTree.fromstring(first)) == {1: {"mem-reserve": 1}}
    assert windows.read_reserves(ElementTree.fromstring(second)) == {2: {"mem-reserve": 2}}
    assert all(text in second for text in (metadata + "<devices>" + port(1), theirs))


def test_qemu_reserves_what_any_firmware_has_room_for_or_as_it_is_told(vans):
    def reserved(chosen, **settings):
        rendered = load("qemu", switches="off", **settings).render(chosen, {})
        sizes = [int(size) * MIB for size in re.findall("pref64-reserve=([0-9]+)M", rendered)]
        return sizes, "host-phys-bits=on" in rendered

    assert reserved(vans[1:2]) == ([], True)
    assert reserved(vans[1:2], reserve_gb=128) == ([256 * GIB] * 8, True)
    assert reserved(vans[8:9]) == ([64 * MIB] * 16, False)
    assert reserved([], reserve_gb=512) == ([1024 * GIB] * 4, True)
    assert reserved(vans[1:2], reserve_gb=0) == ([], True)
    assert reserved([function_van()]) == ([], False)


@pytest.mark.parametrize("seed", range(20))
def test_a_reserved_window_holds_its_device_wherever_firmware_puts_it(seed):
    chance = random.Random(seed)
    device = [Bar(MIB << chance.randint(2, 17)) for _ in range(chance.randint(1, 3))]
    size = bars.reserves([device], {"port": device}, [], 1 << 46, None)["port"]["pref64-reserve"]
    for _ in range(20):
        start = 4 * GIB + 2 * MIB * chance.randrange(1 << 18)
        assert bars.fit(device, (), [range(start, start + size)])


def test_a_bar_needs_an_aligned_place_in_a_window_of_its_kind():
    high, low = range(64 * GIB, 128 * GIB), range(3 * GIB, 4 * GIB)
    assert bars.fit([Bar(64 * GIB), Bar(GIB)], [low], [high])
    assert not bars.fit([Bar(64 * GIB)], (), [range(32 * GIB, 96 * GIB)])
    assert not bars.fit([Bar(MIB, prefetchable=False)], (), [high])
    assert not bars.fit([Bar(MIB, wide=False)], (), [high])
