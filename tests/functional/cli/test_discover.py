"""`accel discover` on copies of sysfs."""

import json
import os

import pytest
from click.testing import CliRunner

from accel.cli.main import main
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support.api import new_uuid
from tests.support.hardware import GPU, OFS, PAC, cards


def write_sysfs(root, machine):
    tree = machine.tree()
    for directory in tree.children:
        (root / directory.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for path, file in tree.files.items():
        text = f"{file.text}\n" if isinstance(file.text, str) else ""
        (root / path.lstrip("/")).write_text(text.ljust(64, "\0"))
    for path, target in tree.links.items():
        (root / path.lstrip("/")).symlink_to(os.path.relpath(target, os.path.dirname(path)))
    return root / "sys"


def discover(sysfs, *options):
    done = CliRunner().invoke(
        main, ["discover", f"--sysfs-root={sysfs}", "--format=json", *options]
    )
    assert done.exit_code == 0, done.output
    found = json.loads(done.stdout)
    return {device["address"]: device for device in found["devices"]}, found["skipped"]


def offers(device):
    return {o["name"]: (o["free"], o["total"]) for o in device["deployables"][0]["offers"]}


@pytest.fixture
def sysfs(tmp_path):
    return write_sysfs(tmp_path, cards())


def test_each_card_is_shown_with_its_offers_and_traits(sysfs):
    devices, skipped = discover(sysfs)

    assert skipped == []
    assert {address: offers(device) for address, device in devices.items()} == {
        GPU: {"simgpu-small": (4, 4), "simgpu-large": (2, 2)},
        PAC: {"region": (1, 1)},
        OFS: {"function": (4, 4), "region": (1, 1)},
    }
    assert devices[GPU]["deployables"][0]["offers"][0]["traits"] == [
        "CUSTOM_MDEV_SIMGPU_SMALL",
        "CUSTOM_MDEV_NAME_SIM_4Q",
        "CUSTOM_VGPU_HEADS_2",
        "CUSTOM_VGPU_FRAMEBUFFER_4096M",
    ]
    assert devices[PAC]["deployables"][0]["offers"][0]["traits"][:3] == [
        "CUSTOM_FPGA_INTEL",
        "CUSTOM_FPGA_INTEL_PAC_ARRIA10",
        "CUSTOM_FPGA_REGION_INTEL_11111111222233334444555555555555",
    ]


def test_a_type_that_another_hides_keeps_its_total(tmp_path):
    machine = cards()
    machine.gpus[0].mdevs = {new_uuid(): "simgpu-large"}
    devices, _ = discover(write_sysfs(tmp_path, machine), "--driver=mdev_driver")
    assert offers(devices[GPU]) == {"simgpu-small": (0, 4), "simgpu-large": (1, 2)}


def test_cards_that_cannot_be_used_are_skipped_with_the_reason(sysfs):
    (sysfs / f"class/mdev_bus/{GPU}/mdev_supported_types/simgpu-small/available_instances").unlink()
    (sysfs / f"bus/pci/devices/{PAC}/sriov_totalvfs").write_text("0\n")

    devices, skipped = discover(sysfs)

    assert list(devices) == [OFS]
    reasons = {each["address"]: each["reason"] for each in skipped}
    assert "available_instances" in reasons[GPU]
    assert "enable SR-IOV" in reasons[PAC]


def test_options_narrow_what_is_offered(sysfs, tmp_path):
    config = tmp_path / "accel.conf"
    config.write_text("[agent]\r\nenabled_drivers = mdev_driver,\r\n[mdev]\r\ntypes = sim-8q\r\n")
    devices, _ = discover(sysfs, f"--config-file={config}")
    assert {address: offers(d) for address, d in devices.items()} == {GPU: {"simgpu-large": (2, 2)}}

    config.write_text("[mdev]\nparents = 0x6:0.0\n")
    assert GPU in discover(sysfs, f"--config-file={config}")[0]
    config.write_text("[mdev]\nparents = mtty\n")
    assert (
        discover(sysfs, f"--config-file={config}")[1][0]["reason"] == "it is not in [mdev] parents"
    )


def test_a_refused_pool_is_given_its_reason_and_no_row(tmp_path):
    (tmp_path / "devices/system/cpu").mkdir(parents=True)
    (tmp_path / "devices/system/cpu/online").write_text("0-1\n")
    (config := tmp_path / "accel.conf").write_text("[cpu_pools]\nexclusive = fast:8-9\n")
    options = [f"--sysfs-root={tmp_path}", f"--config-file={config}", "--driver=cpu_pool_driver"]

    first, reason = CliRunner().invoke(main, ["discover", *options]).stdout.splitlines()

    assert first == "Nothing is offered."
    assert "CPU pool fast is refused" in reason


def test_mistakes_are_named(sysfs):
    for options, says in (
        (["--driver=mdev", f"--sysfs-root={sysfs}"], "no driver named 'mdev'"),
        ([f"--sysfs-root={sysfs.parent}"], f"try {sysfs}"),
    ):
        done = CliRunner().invoke(main, ["discover", *options])
        assert done.exit_code == 2
        assert says in done.stderr


def test_gvt_g_is_an_mdev_parent_like_any_other(tmp_path):
    parent = tmp_path / "class/mdev_bus/0000:00:02.0"
    for name, available in {"i915-GVTg_V5_4": 1, "i915-GVTg_V5_8": 2}.items():
        kind = parent / "mdev_supported_types" / name
        kind.mkdir(parents=True)
        (kind / "available_instances").write_text(f"{available}\n")
        lines = ["low_gm_size: 64MB", "high_gm_size: 384MB", "fence: 4", "resolution: 1024x768"]
        (kind / "description").write_text("\n".join([*lines, "weight: 2\n"]))

    (device,) = discover(tmp_path)[0].values()

    assert offers(device) == {"i915-GVTg_V5_8": (2, 2), "i915-GVTg_V5_4": (1, 1)}
    assert device["deployables"][0]["offers"][0]["traits"] == ["CUSTOM_MDEV_I915_GVTG_V5_8"]


def test_two_drivers_never_claim_one_device(tmp_path):
    machine, vf = cards(), "0000:07:00.1"
    machine.tree().file(f"/sys/bus/pci/devices/{OFS}/sriov_numvfs").write("4")
    sysfs, config = write_sysfs(tmp_path, machine), tmp_path / "accel.conf"
    config.write_text("".join(f'[pci]\ndevice_spec = {{"address": "{a}"}}\n' for a in (PAC, vf)))

    devices, skipped = discover(sysfs, f"--config-file={config}")

    assert {devices[address]["driver"] for address in (PAC, OFS)} == {"intel_fpga_driver"}
    assert vf not in devices
    reasons = [each["reason"] for each in skipped if each["driver"] == "pci_driver"]
    assert [reason.startswith("intel_fpga_driver has it") for reason in reasons] == [True, True]


@pytest.mark.parametrize("driver", ["nvidia_gpu_driver", "pci_driver"])
def test_a_gpu_whose_group_has_a_host_bridge_and_a_root_port_is_offered(tmp_path, driver):
    gpu = NvidiaGpu(address="0000:81:00.0", product="20b5", driver="vfio-pci", group="7")
    bridges = [
        PlainCard(address="0000:80:01.0", kind="060000", driver=None, group="7"),
        PlainCard(address="0000:80:01.1", kind="060400", driver="pcieport", group="7"),
    ]
    config = tmp_path / "agent.conf"
    config.write_text('[pci]\ndevice_spec = {"vendor_id": "10de"}\n')
    sysfs = write_sysfs(tmp_path, Machine(nvidia=[gpu], plain=bridges, vfio_loaded=True))
    devices, _ = discover(sysfs, f"--driver={driver}", f"--config-file={config}")
    assert [list(offers(each).values()) for each in devices.values()] == [[(1, 1)]]
