"""Nova's libvirt driver, given ARQs that accel has bound."""

import json
from xml.etree import ElementTree

import pytest

from accel.sim import bitstreams
from tests.openstack.cloud import IN_LAB
from tests.support.api import ARQS, bind_patch, new_uuid, vgpu
from tests.support.hardware import GPU, OFS

HOST = "compute1"


@pytest.fixture(scope="module")
def arqs(cloud, accel):
    """One instance's two vGPUs and two FPGA functions, fetched as Nova fetches them."""
    function = {"accel:function_id": bitstreams.function_id("hostdev")}
    image = cloud.upload(bitstreams.build("hostdev", contexts=2), name="hostdev", **function)
    try:
        made = accel.api.arqs(vgpu("simgpu-small", 2), {"resources:FPGA": "2", **function})
        instance = new_uuid()
        patch = {
            arq: bind_patch(accel.api.deployable(f"{HOST}_{address}"), instance)
            for arq, address in zip(made, (GPU, GPU, OFS, OFS), strict=True)
        }
        accel.api.expect(202, "PATCH", f"{ARQS}?wait=120", patch)
    finally:
        cloud.admin.image.delete(f"/v2/images/{image}")
    found = accel.api.all("accelerator_requests", f"instance={instance}")
    assert [arq["state"] for arq in found] == ["Bound"] * 4
    return found


@pytest.fixture(scope="module")
def built(cloud, accel, arqs):
    """What Nova builds on the host as accel left it, and on one that has lost its mdevs."""
    # libvirt's names for them.
    names = [f"mdev_{uuid}_{GPU}" for uuid in accel.hardware[HOST].mdevs()]
    present = [name.translate(str.maketrans("-:.", "___")) for name in names]
    cases = [{"arqs": arqs, "node_devices": devices} for devices in (present, [])]
    done = cloud.run("python", IN_LAB / "nova_libvirt.py", input=json.dumps(cases))
    assert done.returncode == 0, done.stderr
    return dict(zip(("intact", "rebooted"), json.loads(done.stdout), strict=True))


def hostdevs(result, kind):
    devices = ElementTree.fromstring(result["domain"]).findall(f"devices/hostdev[@type='{kind}']")
    return [(device.attrib, device.find("source/address").attrib) for device in devices]


def test_pci_handles_become_hostdevs_for_the_virtual_functions(accel, built):
    passed_through = [vf for vf in accel.hardware[HOST].fpga(OFS).vfs if vf.driver == "vfio-pci"]

    found = hostdevs(built["intact"], "pci")

    expected = {"mode": "subsystem", "type": "pci", "managed": "yes"}
    assert [attributes for attributes, _ in found] == [expected] * 2
    addresses = [
        "{domain:04x}:{bus:02x}:{slot:02x}.{function:x}".format(
            **{part: int(number, 0) for part, number in source.items()}
        )
        for _, source in found
    ]
    assert sorted(addresses) == sorted(vf.address for vf in passed_through)


@pytest.mark.parametrize("host", ["intact", "rebooted"])
def test_mdev_handles_become_hostdevs_for_the_mdevs(accel, built, host):
    found = hostdevs(built[host], "mdev")

    expected = {"mode": "subsystem", "type": "mdev", "model": "vfio-pci", "managed": "no"}
    assert [attributes for attributes, _ in found] == [expected] * 2
    assert {source["uuid"] for _, source in found} == set(accel.hardware[HOST].mdevs())


def test_nova_finds_the_mdevs_that_accel_made(built):
    assert built["intact"]["created"] == []


def test_nova_recreates_missing_mdevs_on_the_same_parent(accel, built):
    created = [ElementTree.fromstring(xml) for xml in built["rebooted"]["created"]]

    assert [device.findtext("parent") for device in created] == ["pci_0000_06_00_0"] * 2
    assert {
        device.findtext("capability/uuid"): device.find("capability/type").get("id")
        for device in created
    } == accel.hardware[HOST].mdevs()
