"""Builds a domain with Nova's libvirt driver, for the ARQs on standard input.

The input also lists the mdevs that the host already has. The output is the domain's XML and that
of each node device that Nova created. libvirt itself is the fake one that Nova ships.
"""

import json
import sys
import tempfile
import uuid
from unittest import mock

import nova.conf
from nova import context, objects
from nova.tests.fixtures import libvirt as fake_libvirt
from nova.virt import fake
from nova.virt.libvirt import blockinfo, driver

CONF = nova.conf.CONF


def instance():
    flavor = objects.Flavor(
        id=1,
        flavorid="1",
        name="tiny",
        memory_mb=64,
        vcpus=1,
        root_gb=1,
        ephemeral_gb=0,
        swap=0,
        extra_specs={},
    )
    return objects.Instance(
        id=1,
        uuid=str(uuid.uuid4()),
        flavor=flavor,
        display_name="guest",
        user_id="user",
        project_id="project",
        image_ref=str(uuid.uuid4()),
        system_metadata={},
        pci_devices=objects.PciDeviceList(),
        pci_requests=objects.InstancePCIRequests(requests=[]),
        ephemeral_gb=0,
        config_drive="",
        **dict.fromkeys(UNSET),
    )


UNSET = (
    "numa_topology", "vcpu_model", "resources", "migration_context", "os_type", "vm_mode",
    "kernel_id", "ramdisk_id", "root_device_name", "ephemeral_key_uuid",
)  # fmt: skip


def build(arqs, node_devices):
    nova_driver = driver.LibvirtDriver(fake.FakeVirtAPI())
    host, guest = nova_driver._host, instance()

    def look_up(name):
        if name not in node_devices:
            code = fake_libvirt.VIR_ERR_NO_NODE_DEVICE
            raise fake_libvirt.make_libvirtError(fake_libvirt.libvirtError, name, error_code=code)

    image = objects.ImageMeta.from_dict({"disk_format": "raw"})
    disks = blockinfo.get_disk_info(CONF.libvirt.virt_type, guest, image)
    create = mock.Mock()
    with mock.patch.multiple(
        host,
        device_lookup_by_name=look_up,
        device_create=create,
        device_define=mock.DEFAULT,
        device_set_autostart=mock.DEFAULT,
    ):
        # The two steps of spawn() that read ARQs.
        mdevs = nova_driver._allocate_cyborg_mdevs(arqs)
        domain = nova_driver._get_guest_xml(
            context.get_admin_context(), guest, [], disks, image, mdevs=mdevs, accel_info=arqs
        )
    return {"domain": domain, "created": [call.args[0].to_xml() for call in create.call_args_list]}


def main():
    objects.register_all()
    CONF([], default_config_files=[])
    nova.conf.neutron.register_dynamic_opts(CONF)
    with tempfile.TemporaryDirectory() as directory, fake_libvirt.LibvirtFixture():
        CONF.set_override("state_path", directory)
        json.dump([build(**case) for case in json.load(sys.stdin)], sys.stdout)


if __name__ == "__main__":
    main()
