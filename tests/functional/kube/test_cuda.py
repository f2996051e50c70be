"""Whole NVIDIA GPUs and MIG slices, from the driver to a container or a pod."""

import shutil
from contextlib import ExitStack

import pytest
import yaml

from accel import hypervisor
from accel.client.kube_supply import SupplyClient, SupplyDemand
from accel.hypervisor import HypervisorError
from accel.kube.device_plugin import allocations
from accel.kube.errors import KubeError
from accel.sim import toolkit
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from accel.sim.sysfs_tree import Tree
from tests.support import kube
from tests.support.api import new_uuid
from tests.support.cdi import Container
from tests.support.kubelets import GRACE, Plugin, Site

GPU, VFIO = "example.org/gpu", "example.org/vfio"
LIBCUDA = f"libcuda.so.{toolkit.VERSION}"


@pytest.fixture
def open_site(open_rig, caplog, monkeypatch):
    with ExitStack() as stack:

        def open_site(*models, iommu=True):
            if not iommu:
                monkeypatch.setattr(Tree, "add_iommu_group", lambda *_, **__: None)
            rig = stack.enter_context(open_rig("enabled_drivers = nvidia_gpu_driver\n", hosts=()))
            cards = [
                NvidiaGpu(model=model, address=f"0000:4{n}:00.0", persistent=True)
                for n, model in enumerate(models)
            ]
            rig.start_agent(machine=Machine(nvidia=cards))
            site = Site(rig, stack)
            for each in yaml.safe_load_all((kube.MANIFESTS / "device-class.yaml").read_text()):
                site.k8s.add("deviceclasses", each)
            return site

        yield open_site
    assert not [record for record in caplog.get_records("call") if record.exc_info]


def install(plugin, version=toolkit.VERSION):
    """The toolkit's file in the host's /etc/cdi, with paths as the host has them."""
    shutil.rmtree(plugin.host_root, ignore_errors=True)
    spec = toolkit.install(plugin.host_root / "etc/cdi", version=version)
    spec.write_text(spec.read_text().replace(str(plugin.host_root), ""))


def ask(plugin, device_class, expression="true", count=1):
    """A pod is pending until a retype has had time to end."""
    claim = kube.claim("wanting", expression, count, device_class=device_class)
    plugin.site.k8s.add("resourceclaims", claim)
    plugin.site.pending("wanting", claimed="wanting")
    for _ in range(3):
        plugin.step(GRACE / 2)
    del plugin.site.k8s.objects["pods", "wanting"]
    plugin.step()


def cdi_ids(answer):
    assert not answer["error"]
    return [each for device in answer["devices"] for each in device["cdi_ids"]]


def drivers(site):
    with site.rig.hardware["one"].machine() as machine:
        return [card.driver for card in machine.nvidia]


def renumber(site, minor):
    """After this reboot the first card has another node."""
    site.rig.stop_agent()
    with site.rig.hardware["one"].machine() as machine:
        machine.reboot()
        machine.nvidia[0].minor = minor
    site.rig.start_agent()
    site.rig.advance(120, 10)


def test_an_attach_without_the_toolkit_leaves_nothing_and_succeeds_once_it_is_there(
    open_site, tmp_path
):
    site = open_site("t4", "t4", iommu=False)
    plugin = hypervisor.load("cdi", str(tmp_path), host_root=tmp_path, sysfs=tmp_path)
    instance = hypervisor.Instance(site.client, new_uuid(), plugin, hostname="one")
    profile = site.api.profile({"resources:PGPU": "1", "accel:attach_target": "container"})
    with pytest.raises(HypervisorError, match="Install the NVIDIA Container Toolkit"):
        instance.attach("web", profile=profile)
    assert (site.client.vans(), list(tmp_path.iterdir())) == ([], [])

    spec = toolkit.install(tmp_path)
    spec.write_text(spec.read_text().replace(str(tmp_path), ""))
    instance.attach("web", profile=profile)
    container, (van,) = Container(tmp_path, "accel.local/web=all"), instance.vans()
    assert (container.card_nodes, drivers(site)) == ({van.info["path"]}, ["nvidia"] * 2)
    assert container.env["ACCEL_VAN0_GPU_UUID"].startswith("GPU-")
    assert LIBCUDA in container.mounts
    spec.unlink()
    instance.delete()
    assert (site.client.vans(), list(tmp_path.glob("*.json"))) == ([], [])


def test_claims_get_whole_gpus_with_no_iommu_and_the_driver_once(open_site):
    site = open_site("t4", "t4", "t4", iommu=False)
    plugin = Plugin(site, "one")
    names = plugin.advertised("container")
    (attributes,) = (
        device["attributes"]
        for each in site.k8s.all("resourceslices")
        for device in each["spec"]["devices"]
        if device["name"] == names[0]
    )
    assert attributes["accel.local/productName"] == {"string": "Tesla T4"}
    assert attributes["accel.local/memoryMb"] == {"int": 15360}

    first, second = plugin.allocate("first", names[0]), plugin.allocate("second", names[2])
    assert "Install the NVIDIA Container Toolkit" in plugin.prepare(first)["error"]
    assert kube.cdi_devices(plugin.cdi) == {}
    install(plugin)
    ids = cdi_ids(plugin.prepare(first)), cdi_ids(plugin.prepare(second))
    both = Container(plugin.cdi, *ids[0], *ids[1])
    assert both.card_nodes == {"/dev/nvidia0", "/dev/nvidia2"}
    assert (both.mounts.count(LIBCUDA), len(both.hooks)) == (1, 2)
    assert both.env["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert drivers(site) == ["nvidia"] * 3

    plugin.unprepare(first)
    assert LIBCUDA in Container(plugin.cdi, *ids[1]).mounts
    plugin.unprepare(second)
    assert (list(plugin.cdi.iterdir()), site.client.vans()) == ([], [])


def test_each_shipped_class_gets_its_own_form_of_a_card(open_site):
    site = open_site("h100")
    plugin = Plugin(site, "one")
    install(plugin)

    def run(offer):
        claim = plugin.allocate("job", plugin.advertised(offer)[0])
        container = Container(plugin.cdi, *cdi_ids(plugin.prepare(claim)))
        plugin.unprepare(claim)
        del site.k8s.objects["resourceclaims", "job"]
        return container

    ask(plugin, "gpu.accel.local")
    assert run("container").card_nodes == {"/dev/nvidia0"}
    ask(plugin, "accel.local", 'device.attributes["accel.local"].resourceClass == "PGPU"')
    whole = run("whole")
    assert (whole.env["ACCEL_GPU_0_TYPE"], LIBCUDA in whole.mounts) == ("PCI", False)
    ask(plugin, "mig.accel.local", kube.offer_is("mig-3g.40gb"))
    mig = run("mig-3g.40gb")
    assert (len(mig.card_nodes - {"/dev/nvidia0"}), LIBCUDA in mig.mounts) == (2, True)
    assert mig.env["ACCEL_GPU_0_GPU_UUID"].startswith("MIG-")


def test_a_plain_pgpu_is_still_a_card_on_vfio(open_site):
    site = open_site("t4")
    plugin = Plugin(site, "one", f"{VFIO}=PGPU")
    (name,) = plugin.kubelet.devices(VFIO)
    assert list(plugin.kubelet.allocate(VFIO, name)["envs"]) == ["PCI_RESOURCE_EXAMPLE_ORG_VFIO"]

    site = open_site("t4", iommu=False)
    plugin = Plugin(site, "one", f"{VFIO}=PGPU")
    assert (plugin.kubelet.devices(VFIO), len(plugin.advertised("container"))) == ({}, 1)
    with SupplyClient(site.url) as client:
        (answer,) = client.supply("one", [SupplyDemand(key="vm", resource_class="PGPU")]).demands
    assert answer.state == "refused"


def test_a_claims_files_follow_the_driver_and_the_cards_nodes(open_site, caplog):
    site = open_site("t4", iommu=False)
    plugin = Plugin(site, "one")
    install(plugin)
    ids = cdi_ids(plugin.prepare(plugin.allocate("job", *plugin.advertised("container"))))
    before = Container(plugin.cdi, *ids)

    (plugin.host_root / "etc/cdi" / LIBCUDA).unlink()
    plugin.step()
    with pytest.raises(KeyError):
        Container(plugin.cdi, *ids)
    assert "nvidia.yaml is stale" in caplog.text
    install(plugin, "580.65.06")
    plugin.step()
    assert Container(plugin.cdi, *ids).mounts[1] == "libcuda.so.580.65.06"

    renumber(site, 5)
    plugin.step()
    site.intercept = lambda request: (502, {})
    plugin.restart()
    after = Container(plugin.cdi, *ids)
    assert after.card_nodes == {"/dev/nvidia5"}
    moved = dict.fromkeys(("ACCEL_GPU_0_SOURCE", "ACCEL_GPU_0_PATH"), "/dev/nvidia5")
    assert after.env == before.env | moved


def test_a_claims_container_does_not_start_with_a_number_that_its_card_has_lost(
    open_site, tmp_path
):
    site = open_site("t4", iommu=False)
    plugin = Plugin(site, "one")
    install(plugin)
    ids = cdi_ids(plugin.prepare(plugin.allocate("job", *plugin.advertised("container"))))
    card = tmp_path / "proc/driver/nvidia/gpus/0000:40:00.0"
    card.mkdir(parents=True)
    (card / "information").write_text("Device Minor: \t 0\n")
    assert Container(plugin.cdi, *ids).refusal(tmp_path) is None

    renumber(site, 5)
    (card / "information").write_text("Device Minor: \t 5\n")
    assert "/dev/nvidia0 is no longer" in Container(plugin.cdi, *ids).refusal(tmp_path)
    plugin.step()
    assert Container(plugin.cdi, *ids).refusal(tmp_path) is None


def test_the_device_plugin_gives_a_gpu_with_the_driver(open_site, monkeypatch):
    site = open_site("t4", "t4", iommu=False)
    plugin = Plugin(site, "one", f"{GPU}=container")
    kubelet = plugin.kubelet
    names = list(kubelet.devices(GPU))
    with pytest.raises(KubeError, match="Install the NVIDIA Container Toolkit"):
        kubelet.allocate(GPU, *names)
    install(plugin)
    answer = kubelet.allocate(GPU, *names)
    assert answer["envs"] == {"NVIDIA_VISIBLE_DEVICES": "void"}

    shutil.rmtree(plugin.cdi)  # As a reboot does.
    kubelet.start_container(GPU, *names)
    container = Container(plugin.cdi, *(each["name"] for each in answer["cdi_devices"]))
    assert container.card_nodes == {"/dev/nvidia0", "/dev/nvidia1"}
    assert {each["host_path"] for each in answer["devices"]} <= container.nodes
    assert (container.mounts.count(LIBCUDA), len(container.hooks)) == (1, 2)

    renumber(site, 5)
    monkeypatch.setattr(allocations, "boot_id", lambda: "another")
    with pytest.raises(KubeError, match=r"is now /dev/nvidia5.*may be another's"):
        kubelet.start_container(GPU, names[0])
