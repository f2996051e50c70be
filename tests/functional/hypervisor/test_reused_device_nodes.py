"""A CDI file that is older than the numbers of its device nodes starts no container."""

import json
import shutil
from dataclasses import replace

import pytest

from accel.hypervisor.cdi import Cdi
from accel.sim import toolkit
from tests.support import cdi

CARD, OTHER_CARD = "0000:41:00.0", "0000:42:00.0"
MIG_NODES = "/dev/nvidia-caps/nvidia-cap147,/dev/nvidia1"


@pytest.fixture
def plugin(tmp_path):
    toolkit.install(tmp_path / "cdi", cdi.CARDS)
    return Cdi(str(tmp_path / "cdi"), settings={"sysfs": str(tmp_path / "sys")})


def refusal(root, device="all"):
    return cdi.Container(root / "cdi", f"accel.local/web={device}").refusal(root)


def put_in_group(root, bus, name, number):
    """Whatever had that group is gone."""
    device, group = (
        root / f"sys/bus/{bus}/devices/{name}",
        root / f"sys/kernel/iommu_groups/{number}",
    )
    for each in (device, group):
        shutil.rmtree(each, ignore_errors=True)
    device.mkdir(parents=True)
    (group / "devices").mkdir(parents=True)
    (device / "iommu_group").symlink_to(group)
    (group / "devices" / name).symlink_to(device)


def number_card(root, address, minor, render):
    folder = root / "proc/driver/nvidia/gpus" / address
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "information").write_text(
        f"IRQ:   \t\t 1\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
    )
    drm = root / "sys/bus/pci/devices" / address / "drm"
    shutil.rmtree(drm, ignore_errors=True)
    (drm / f"renderD{render}").mkdir(parents=True)


@pytest.mark.parametrize("kind", ["MDEV", "PCI"])
def test_a_group_that_is_now_anothers_is_refused_until_the_next_attach(plugin, tmp_path, kind):
    bus, sound = kind.lower(), cdi.van("MDEV", 1)
    van = cdi.van(kind, domain="0000", bus="41", device="00", function="4")
    put_in_group(tmp_path, bus, plugin.source(van), 7)
    put_in_group(tmp_path, "mdev", sound.uuid, 8)
    for each in (sound, van):
        plugin.attach("web", each, None, ())
    assert refusal(tmp_path) is None

    put_in_group(tmp_path, bus, "another", 7)
    put_in_group(tmp_path, bus, plugin.source(van), 9)
    for device in ("all", "van0"):
        assert f"/dev/vfio/7 is no longer a node of VAN {van.uuid}" in refusal(tmp_path, device)
    assert refusal(tmp_path, "van1") is None
    plugin.attach("web", van, None, ())
    assert refusal(tmp_path) is None


@pytest.mark.parametrize(
    ("is_mig", "minor", "render", "node"),
    [
        (False, 10, 129, "/dev/nvidia1"),
        (False, 1, 130, "/dev/dri/renderD129"),
        (True, 0, 129, "/dev/nvidia1"),
    ],
)
def test_a_gpus_node_that_is_now_another_cards_is_refused(
    plugin, tmp_path, is_mig, minor, render, node
):
    path = "/dev/nvidia-caps/nvidia-cap148"
    mig = cdi.van("DEVICE_NODE", path=path, other_paths=MIG_NODES, uuid="MIG-1234")
    van = replace(mig if is_mig else cdi.gpu_van(1), deployable_name=f"rack_one_{CARD}")
    number_card(tmp_path, CARD, 1, 129)
    plugin.attach("web", van, None, ())
    assert refusal(tmp_path) is None

    number_card(tmp_path, CARD, minor, render)
    number_card(tmp_path, OTHER_CARD, 1, 129)
    assert f"{node} is no longer a node of VAN {van.uuid}" in refusal(tmp_path)


def test_a_file_without_the_check_still_works_and_an_attach_adds_it(plugin, tmp_path):
    van, file = cdi.van("MDEV"), tmp_path / "cdi/accel.local-web.json"
    put_in_group(tmp_path, "mdev", van.uuid, 7)
    plugin.attach("web", van, None, ())
    checked = file.read_text()
    earlier = json.loads(checked)
    for device in earlier["devices"]:
        del device["containerEdits"]["hooks"]
    file.write_text(json.dumps(earlier))

    assert [each.van_uuid for each in plugin.guest("web").devices] == [van.uuid]
    plugin.attach("web", van, None, ())
    assert file.read_text() == checked
