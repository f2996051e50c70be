"""The libvirt and qemu plugins, as far as they go with no hypervisor."""

import shlex
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from accel.hypervisor import HypervisorError, UnknownGuest, load
from tests.support.vans import cpuset_van, function_van, mdev_van


def hostdevs(vans, addresses=None, **settings):
    rendered = load("libvirt", **settings).render(vans, addresses or {})
    return list(ElementTree.fromstring(f"<devices>{rendered}</devices>"))


def devices(vans, addresses=None, **settings):
    words = shlex.split(load("qemu", **settings).render(vans, addresses or {}))
    assert set(words[::2]) == {"-device"}
    return words[1::2]


@pytest.fixture
def sockets():
    """A socket's path is limited to 107 bytes, which `tmp_path` may pass."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def test_each_setting_goes_to_the_kind_of_hostdev_that_has_it():
    vans = [mdev_van(), mdev_van(model="vfio-ccw"), function_van(), function_van(managed="no")]

    rendered = hostdevs(vans, managed="yes", display="on")

    assert [(each.get("model"), each.get("display"), each.get("managed")) for each in rendered] == [
        ("vfio-pci", "on", None),
        ("vfio-ccw", None, None),
        (None, None, "yes"),
        (None, None, "no"),
    ]


@pytest.mark.parametrize(
    ("address", "bus", "slot"),
    [
        ("0000:00:1b.0", "0x00", "0x1b"),
        ("0000:0c:00.0", "0x0c", "0x00"),
        ("0000:f1:00.0,index=12,expander=f0,node=0", "0x0c", "0x00"),
    ],
)
def test_a_settled_address_names_its_controller(address, bus, slot):
    van = mdev_van()

    settled, free = hostdevs([van, mdev_van()], {van.uuid: address})

    assert (settled.find("address").get("bus"), settled.find("address").get("slot")) == (bus, slot)
    assert free.find("address") is None


@pytest.mark.parametrize(
    ("own", "shared", "vcpus", "pinned"),
    [
        (["6,14", "2,10"], [], {}, ["6", "14", "2", "10", "2,6,10,14"]),
        (["2,10", "3,11"], [], {"vcpus": "3"}, ["2", "10", "3", "11"]),
        (["2,10"], ["1,9"], {}, ["2", "10", "1,9"]),
        (["2,10"], ["1,9"], {"vcpus": "3"}, ["1-2,9-10"] * 4),
        ([], ["1,9", "1,9"], {"vcpus": "1"}, ["1,9"] * 2),
    ],
)
def test_each_vcpu_gets_a_cpu_of_its_own_if_there_are_enough(own, shared, vcpus, pinned):
    vans = [cpuset_van(cpus, shared="yes") for cpus in shared]
    vans += [cpuset_van(cpus, slot) for slot, cpus in enumerate(own)]
    # A slot keeps its address when a VAN of another kind takes it.
    card = function_van()
    stored = {card.uuid: "cpus3", vans[0].uuid: "0000:05:00.0"}

    metadata, cputune, hostdev = hostdevs([card, *vans], stored, **vcpus)

    assert [each.get("cpuset") for each in cputune] == pinned
    assert (cputune[-1].tag, len(metadata)) == ("emulatorpin", len(vans))
    assert hostdev.find("address") is None


def test_shared_cpus_alone_are_not_rendered_for_an_unknown_number_of_vcpus():
    with pytest.raises(HypervisorError, match="set vcpus=N"):
        hostdevs([cpuset_van("1,9", shared="yes")])


def test_text_stays_text_in_xml():
    odd = "a'\"/><disk/>&amp;"
    (hostdev,) = hostdevs([mdev_van(model=odd)])
    assert hostdev.get("model") == odd


def test_text_stays_text_for_the_shell_and_for_qemu():
    van = function_van()
    rendered = load("qemu", machine="pc").render([van], {van.uuid: "a,rombar=0 $(id) '/03.0"})

    shown = subprocess.run(["sh", "-c", f"printf '%s\\n' {rendered}"], capture_output=True)

    assert shown.stdout.decode().splitlines() == [
        "-device",
        f"vfio-pci,id=accel-{van.uuid},host=0000:03:00.1,bus=a,,rombar=0 $(id) ',addr=03.0",
    ]


def test_qemu_has_a_port_for_each_slot_whichever_are_in_use():
    mdev, function = mdev_van(2), function_van("10000:01:00.0", 9)

    *ports, first, second = devices([mdev, function], display="on")

    assert len(ports) == 16
    assert ports[8] == (
        "pcie-root-port,id=accel.port8,bus=pcie.0,addr=11.0,chassis=200,multifunction=on"
    )
    assert first == (
        f"vfio-pci,id=accel-{mdev.uuid},sysfsdev=/sys/bus/mdev/devices/{mdev.uuid},display=on,"
        "bus=accel.port2,addr=00.0"
    )
    assert second.endswith("sysfsdev=/sys/bus/pci/devices/10000:01:00.0,bus=accel.port9,addr=00.0")
    assert devices([function]) == [*ports, second]
    assert devices([]) == ports[:8]


def test_a_van_whose_own_address_another_has_settled_at_takes_the_next():
    new, old = mdev_van(0), mdev_van(1)

    rendered = devices([new, old], {old.uuid: "pci.0/10.0"}, machine="pc")

    assert [each.rpartition("=")[2] for each in rendered] == ["11.0", "10.0"]


@pytest.mark.parametrize("name", ["libvirt", "qemu"])
def test_what_cannot_be_rendered_is_refused_with_its_cause(name):
    plugin, van = load(name), function_van()
    with pytest.raises(HypervisorError, match="of type DEVICE_NODE"):
        plugin.render([replace(van, type="DEVICE_NODE")], {})
    with pytest.raises(HypervisorError, match="has no PCI address"):
        plugin.render([replace(van, info={"bus": "'/>"})], {})
    with pytest.raises(HypervisorError, match="'slot 3' is not an address"):
        plugin.render([van], {van.uuid: "slot 3"})
    for seconds in ("0", "soon", "-1"):
        with pytest.raises(HypervisorError, match="timeout is 1 to 3600"):
            load(name, timeout=seconds)


def test_qemu_refuses_what_has_no_place_on_its_bus():
    with pytest.raises(HypervisorError, match=r"no place for VAN .* in slot 16"):
        devices([mdev_van(16)], machine="pc")
    with pytest.raises(HypervisorError, match="'vfio-ap' device"):
        devices([mdev_van(model="vfio-ap")])


@pytest.mark.parametrize("name", ["libvirt", "qemu"])
def test_without_its_library_a_plugin_renders_and_names_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    plugin, van = load(name), mdev_van()

    assert van.uuid in plugin.render([van], {})
    with pytest.raises(HypervisorError, match=rf"install accel\[{name}\]"):
        plugin.guest("web")


def test_a_socket_that_qemu_left_behind_is_no_guest(sockets):
    plugin = load("qemu", str(sockets))
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(sockets / "stale"))
    (sockets / "notes").touch()

    assert plugin.guests() == []
    for name in ("stale", "absent", "nul\0"):
        with pytest.raises(UnknownGuest, match="No QEMU listens"):
            plugin.guest(name)


def test_a_qemu_that_does_not_answer_is_not_taken_for_gone(sockets):
    with socket.socket(socket.AF_UNIX) as busy:
        busy.bind(str(sockets / "busy"))
        busy.listen()
        with pytest.raises(HypervisorError, match="one client at a time"):
            load("qemu", str(sockets), qmp_timeout="1").guests()
    for connection in (None, str(sockets / "absent")):
        with pytest.raises(HypervisorError, match="give the directory of QMP sockets"):
            load("qemu", connection).guests()
