"""The qemu plugin, with a plain inner QEMU and real VFIO devices."""

import os

import pytest

from accel import hypervisor
from accel.hypervisor import HypervisorError, Instance, UnknownGuest
from tests.kernel.hardware import MDEVS, PCI
from tests.kernel.virt.guests import EDU, Qemu, addresses
from tests.support.api import new_uuid
from tests.support.vans import mdev_van

NAME = "a guest, it's"


@pytest.fixture
def sockets(tmp_path_factory):
    return tmp_path_factory.mktemp("qmp")


@pytest.fixture
def qemu(sockets):
    return hypervisor.load("qemu", str(sockets), timeout="300")


@pytest.fixture
def start(client, sockets):
    started = []

    def start(*arguments):
        started.append(Qemu(sockets / NAME, *arguments))
        return started[-1].booted()

    yield start
    for guest in started:
        guest.stop()


def open_groups(guest):
    files = f"/proc/{guest.process.pid}/fd"
    paths = {os.path.realpath(f"{files}/{name}") for name in os.listdir(files)}
    return {path for path in paths if path.startswith("/dev/vfio/") and path[-1].isdigit()}


def test_a_guest_finds_each_device_at_one_address_however_it_was_plugged(client, qemu, start):
    instance = Instance(client, new_uuid(), qemu)
    instance.bind("cards")
    instance.bind("vgpu")
    guest = start(instance.uuid, instance.render())
    first = guest.sees()
    assert [first[van.uuid] for van in instance.vans()] == [f"0000:0{n}:00.0" for n in (1, 2, 3)]
    assert guest.ids() == ["1234:11e8", "1234:acce", "8086:09c5"]
    instance.attach(NAME)
    (found,) = qemu.guests()
    assert (found.instance_uuid, found.running) == (instance.uuid, True)
    assert {d.van_uuid: (d.source, d.address) for d in found.devices} == {
        van.uuid: (qemu.source(van), van.attachment.address) for van in instance.vans()
    }
    edu, _, mdev = instance.vans()
    groups = [
        f"/dev/vfio/{(device / 'iommu_group').readlink().name}"
        for device in (PCI / EDU, MDEVS / mdev.uuid)
    ]
    assert open_groups(guest) > set(groups)

    guest.agreeing(instance.detach, NAME, vans=[edu.uuid])
    assert groups[0] not in open_groups(guest)
    assert guest.sees() == {van: address for van, address in first.items() if van != edu.uuid}
    guest.agreeing(instance.detach, NAME)
    assert (guest.sees(), open_groups(guest)) == ({}, set())
    instance.attach(NAME)
    assert guest.sees() == first

    guest.stop()
    assert qemu.guests() == []
    instance.detach()
    guest = start(instance.uuid, qemu.render([], {}))
    instance.attach(NAME)
    assert guest.sees() == first

    guest.agreeing(instance.delete, NAME)
    assert (guest.sees(), client.bindings()) == ({}, [])


@pytest.mark.short
def test_i440fx_has_the_same_slots_from_the_command_line_and_from_qmp(client, qemu, start):
    instance = Instance(client, new_uuid(), qemu)
    instance.bind("pair")
    rendered = hypervisor.load("qemu", machine="pc").render(instance.vans(), {})
    guest = start(instance.uuid, rendered, "pc")
    first = guest.sees()
    assert sorted(first.values()) == ["0000:00:10.0", "0000:00:11.0"]

    guest.agreeing(instance.detach, NAME)
    assert guest.sees() == {}
    instance.attach(NAME)

    assert guest.sees() == first


def test_bad_input_leaves_the_guest_and_the_ledger_as_they_were(client, qemu, start, sockets):
    instance = Instance(client, new_uuid(), qemu)
    guest = start(instance.uuid, "-device pcie-root-port,id=only,chassis=1")
    with pytest.raises(UnknownGuest, match=r"No QEMU listens at .* start it with -qmp"):
        instance.attach("nobody", profile="pair")
    assert not client.bindings()

    instance.bind("pair")
    with pytest.raises(HypervisorError, match="no free port; start QEMU with"):
        guest.agreeing(instance.attach, NAME)
    with pytest.raises(HypervisorError, match=r"could not attach .* no such host device"):
        qemu.attach(NAME, mdev_van(), None, ())
    van = instance.vans()[0]
    with pytest.raises(HypervisorError, match=r"at other/00\.0, as before, but that is taken"):
        qemu.attach(NAME, van, "other/00.0", ())
    assert (guest.sees(), addresses(instance)) == ({}, {})

    assert qemu.attach(str(sockets / NAME), van, None, ()) == "only/00.0"
    guest.qmp("stop")
    with pytest.raises(HypervisorError, match=r"is paused.*resume or stop it"):
        qemu.detach(NAME, van)
    guest.qmp("cont")
    with pytest.raises(HypervisorError, match=r"not closed .* Stop what uses the device"):
        hypervisor.load("qemu", str(sockets), timeout="1").detach(NAME, van)
    assert guest.sees() == {van.uuid: "0000:01:00.0"}

    guest.agreeing(qemu.detach, NAME, van)
    assert (guest.sees(), open_groups(guest)) == ({}, set())
