"""The cdi plugin's files, as the specification's reference library reads them."""

import json
import os
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from accel import hypervisor
from accel.hypervisor import HypervisorError
from accel.kube.cdi_files import CdiFiles
from accel.kube.settings import Settings
from accel.sim import toolkit
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.machine import Machine
from tests.support import cdi
from tests.support.api import function, new_uuid, vgpu
from tests.support.guests import Served
from tests.support.hardware import GPU, OFS
from tests.support.nvidia import mig_card
from tests.support.rig import Rig

pytestmark = pytest.mark.short
MIG = {"resources:CUSTOM_MIG": "1", "trait:CUSTOM_MIG_1G_5GB": "required"}
DRIVERS = "enabled_drivers = nvidia_gpu_driver, mdev_driver, intel_fpga_driver\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "read_cdi"
    debian = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode"}
    build = ["go", "build", "-o", program, Path(__file__).with_name("read_cdi.go")]
    subprocess.run(build, env=os.environ | debian, check=True)

    def read(directory, device, *, common=False):
        done = subprocess.run([program, directory, device], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        shared, edits = json.loads(done.stdout)
        if common:
            return shared
        return [node["path"] for node in edits["deviceNodes"]], edits["env"]

    return read


@pytest.fixture
def instance(tmp_path):
    """It has an mdev in IOMMU group 10, a VF in group 11, and a MIG instance."""
    with closing(Rig(tmp_path, config=DRIVERS)) as rig, ExitStack() as stack:
        rig.start_agent(machine=Machine([Gpu(address=GPU)], [Fpga(address=OFS)], [], [mig_card()]))
        settings = {"sysfs": tmp_path / "sys", "nvidia_spec": toolkit.install(tmp_path / "nvidia")}
        plugin = hypervisor.load("cdi", str(tmp_path / "cdi"), **settings)
        instance = hypervisor.Instance(
            Served(rig, stack).client, new_uuid(), plugin, hostname="one"
        )
        vans = instance.bind(rig.api.profile(vgpu("simgpu-small"), function("gzip"), MIG)).vans
        for group, (bus, van) in enumerate(zip(("mdev", "pci"), vans, strict=False), 10):
            device = tmp_path / f"sys/bus/{bus}/devices" / plugin.source(van)
            device.mkdir(parents=True)
            (device / "iommu_group").symlink_to(f"../../kernel/iommu_groups/{group}")
        yield instance


def test_a_container_gets_each_kind_of_van_under_a_stable_name(instance, read, tmp_path):
    directory, (mdev, vf, mig) = tmp_path / "cdi", instance.vans()
    mig_nodes = [mig.info["path"], *mig.info["other_paths"].split(",")]
    for _ in range(2):
        instance.attach("web-1")
    nodes, variables = read(directory, "accel.local/web-1=all")
    assert nodes == ["/dev/vfio/vfio", "/dev/vfio/10", "/dev/vfio/11", *mig_nodes]
    assert {f"ACCEL_VAN0_SOURCE={mdev.uuid}", f"ACCEL_VAN1_UUID={vf.uuid}"} < set(variables)
    common = read(directory, "accel.local/web-1=van2", common=True)
    assert (len(common["mounts"]), len(common["hooks"])) == (3, 2)
    assert "NVIDIA_VISIBLE_DEVICES=void" in common["env"]
    (file,) = directory.iterdir()
    assert file.stat().st_mode & 0o777 == 0o644

    instance.detach(vans=[mdev.uuid])
    assert read(directory, "accel.local/web-1=van2")[0] == mig_nodes
    assert "/dev/vfio/10" not in read(directory, "accel.local/web-1=all")[0]

    file.unlink()  # As a reboot does.
    instance.attach("web-1")
    assert read(directory, "accel.local/web-1=all")[0] == nodes
    instance.detach()
    assert list(directory.iterdir()) == []

    (directory / "rendered.json").write_text(instance.render())
    assert read(directory, f"accel.local/instance-{instance.uuid}=all")[0] == nodes


def test_a_pods_files_and_fields_of_later_versions_are_valid(instance, read, tmp_path):
    spec, mig = tmp_path / "nvidia/nvidia.yaml", instance.vans()[-1]
    with cdi.editing(spec) as common:
        common["mounts"][0]["type"] = "bind"
        common["deviceNodes"][0]["hostPath"] = "/run/nvidia/driver/dev/nvidia-modeset"
    places = {"kubelet_dir": tmp_path, "cdi_dir": tmp_path / "cdi", "sysfs": tmp_path / "sys"}
    edits = CdiFiles(Settings(node="one", host="one", grace=1, nvidia_spec=spec, **places))
    unit, driver = edits.write("card-0", mig, edits.edits_for(mig, "gpu_0"))
    assert f"ACCEL_GPU_0_GPU_UUID={mig.info['uuid']}" in read(tmp_path / "cdi", unit)[1]
    assert read(tmp_path / "cdi", driver, common=True)["mounts"] == common["mounts"]


def test_bad_input_leaves_no_file_and_no_record(instance, tmp_path):
    for name in ("../up", 'a"b', "1st", "x", "x" * 64):
        with pytest.raises(HypervisorError, match="cannot name a CDI kind"):
            instance.attach(name)
    (next((tmp_path / "sys/bus/pci/devices").iterdir()) / "iommu_group").unlink()
    with pytest.raises(HypervisorError, match="has no IOMMU group here"):
        instance.attach("web")
    assert list((tmp_path / "cdi").iterdir()) == []
    assert [van.attachment for van in instance.vans()] == [None] * 3

    (tmp_path / "cdi/accel.local-web.json").write_text("{")
    with pytest.raises(HypervisorError, match="remove it, and attach again"):
        instance.attach("web")
