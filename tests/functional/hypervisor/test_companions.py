"""A VM that takes all of a board's GPUs gets its NVSwitches too."""

import json
from contextlib import ExitStack

import pytest

from accel import hypervisor
from accel.hypervisor import Guest, GuestDevice, HypervisorError, Instance, vfio
from tests.functional.drivers.test_nvswitch import GPUS, SWITCHES, board, gpus, running
from tests.support.api import new_uuid
from tests.support.guests import Served


class OneGuest(vfio.VfioHypervisor):
    name, refusal = "one-guest", None

    def __init__(self):
        super().__init__()
        self.devices = {}

    def source(self, van):
        return vfio.source(van)

    def render(self, vans, addresses):
        return ""

    def guest(self, name):
        return Guest(name, instance_uuid=None, running=True, devices=[*self.devices.values()])

    def guests(self):
        return [self.guest("vm")]

    def attach(self, guest, van, address, reserved):
        source = self.source(van)
        self.devices[source] = GuestDevice(source, address=f"at {source}", van_uuid=van.uuid)
        return f"at {source}"

    def detach(self, guest, van):
        self.devices.pop(self.source(van), None)

    def _check_guest(self, guest, vans):
        if self.refusal:
            raise HypervisorError(self.refusal)

    def _cpu_set(self, guest):
        return ()


@pytest.fixture
def bound(tmp_path):
    with running(tmp_path, board()) as rig, ExitStack() as stack:
        client, uuid = Served(rig, stack).client, new_uuid()
        client.bind(uuid, rig.api.profile(gpus(4)), wait=60)
        yield client, lambda plugin: Instance(client, uuid, plugin, hostname="one")


def test_they_come_and_go_with_the_gpus_also_when_the_guest_cannot_map_them(bound):
    (client, instance_on), plugin = bound, OneGuest()
    instance = instance_on(plugin)
    plugin.refusal = "no room"
    with pytest.raises(HypervisorError, match="no room"):
        instance.attach("vm")
    assert not plugin.devices
    assert [(van.attachment, van.guest_addresses) for van in instance.vans()] == [(None, {})] * 4

    plugin.refusal = None
    instance.attach("vm")

    assert sorted(plugin.devices) == [*SWITCHES, *GPUS]
    assert not hypervisor.audit(client, plugin, hostname="one", pause=0).findings
    instance.detach("vm")
    assert not plugin.devices


def test_each_plugin_passes_them_on(bound, tmp_path):
    _, instance_on = bound
    for group, address in enumerate([*SWITCHES, *GPUS]):
        (device := tmp_path / "bus/pci/devices" / address).mkdir(parents=True)
        (device / "iommu_group").symlink_to(str(group))

    qemu, libvirt = (instance_on(hypervisor.load(name)).render() for name in ("qemu", "libvirt"))
    instance_on(hypervisor.load("cdi", str(tmp_path / "cdi"), sysfs=str(tmp_path))).attach("vm")

    assert all(f"host={address}," in qemu for address in [*GPUS, *SWITCHES])
    assert libvirt.count("<hostdev") == 6
    assert 'bus="0x06"' in libvirt
    spec = json.dumps(json.loads((tmp_path / "cdi/accel.local-vm.json").read_text()))
    for group, address in enumerate(SWITCHES):
        assert f'{{"path": "/dev/vfio/{group}"}}' in spec
        assert f"/sys/kernel/iommu_groups/{group}/devices/{address}" in spec
