"""What slices say of each device's place and size, the demands that use it, and partitions."""

import json
import shutil

import pytest
import yaml

from accel.kube.errors import KubeError
from accel.kube.kubelet import rpc
from accel.sim import named_machines
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support import kube
from tests.support.api import new_uuid
from tests.support.kubelets import GRACE, Plugin

GPUS = "example.org/gpu"
ROOT = "resource.kubernetes.io/pcieRoot"
MEMORY = 'device.capacity["accel.local"].memory'


def devices(site):
    return [device for each in site.k8s.all("resourceslices") for device in each["spec"]["devices"]]


def value(device, name):
    name = name if "/" in name else f"accel.local/{name}"
    return device["attributes"].get(name, {}).get("string")


def listed(site, offer):
    return [device for device in devices(site) if value(device, "offer") == offer]


def ask(plugin, requests, *constraints):
    """A pod is pending with a claim of these requests: by name, a class, selector and count."""
    claim = kube.claim("wanting", "true")
    claim["spec"]["devices"] = {"requests": [], "constraints": list(constraints)}
    for name, (device_class, expression, count) in requests.items():
        (request,) = kube.claim("", expression, count, device_class)["spec"]["devices"]["requests"]
        claim["spec"]["devices"]["requests"].append({**request, "name": name})
    plugin.site.k8s.add("resourceclaims", claim)
    plugin.site.pending("wanting", claimed="wanting")
    plugin.step()


def cards(*models):
    return Machine(
        nvidia=[NvidiaGpu(model=m, address=f"0000:4{n}:00.0") for n, m in enumerate(models)]
    )


def gpus_beside_nics():
    """The last two GPUs of an HGX H100, each with its NIC."""
    full = named_machines.hgx_h100()
    return Machine(nvidia=full.nvidia[6:], plain=full.plain[6:8])


def shared_board():
    """Half an HGX H100 in shared NVSwitch mode, without NICs."""
    full = named_machines.hgx_h100_shared()
    manager = full.fabric_manager
    manager.partitions = tuple(each for each in manager.partitions if max(each) <= 4)
    return Machine(nvidia=full.nvidia[4:], plain=full.plain[8:9], fabric_manager=manager)


@pytest.mark.parametrize(
    ("expression", "sizes"),
    [
        (f'{MEMORY} == quantity("48Gi") || {MEMORY}.isLessThan(quantity("16Gi"))', ["48Gi"]),
        (f'{MEMORY}.isGreaterThan(quantity("50G").add(quantity("2Gi")))', ["80Gi"]),
    ],
)
def test_a_selector_on_the_memory_as_sold_opens_the_card_that_has_it(site_of, expression, sizes):
    site = site_of(cards("t4", "l40s", "h100"))
    plugin = Plugin(site, "one")
    ask(plugin, {"gpu": ("gpu.accel.local", expression, 1)})
    for _ in range(2):  # A card that was offered for VMs unasked is retyped.
        plugin.step(GRACE / 3)
    found = listed(site, "container")
    assert [each["capacity"]["accel.local/memory"]["value"] for each in found] == sizes


def test_a_gpu_is_opened_beside_the_nic_that_is_free(site_of):
    site = site_of(gpus_beside_nics())
    plugin = Plugin(site, "one")
    *taken, free = devices(site)
    assert (value(free, ROOT), value(free, "pcieSwitch")) == ("pci0000:c6", "0000:c7:00.0")
    assert not plugin.prepare(plugin.allocate("nics", *(each["name"] for each in taken)))["error"]
    plugin.step()

    nic = "accel.local", 'device.attributes["accel.local"].resourceClass == "CUSTOM_PCI"', 1
    ask(plugin, {"gpu": ("gpu.accel.local", "true", 1), "nic": nic}, {"matchAttribute": ROOT})

    (gpu,) = listed(site, "container")
    assert (value(gpu, ROOT), value(gpu, "productName")) == ("pci0000:c6", "NVIDIA H100 80GB HBM3")


def test_a_gpu_is_opened_below_every_root_if_another_driver_has_the_nic(site_of):
    site = site_of(gpus_beside_nics())
    selectors = [{"cel": {"expression": 'device.driver == "net.example.org"'}}]
    site.k8s.add("deviceclasses", {"metadata": {"name": "net"}, "spec": {"selectors": selectors}})
    requests = {"gpu": ("gpu.accel.local", "true", 1), "nic": ("net", "true", 1)}
    ask(Plugin(site, "one"), requests, {"matchAttribute": ROOT, "requests": ["gpu", "nic"]})
    assert len({value(each, ROOT) for each in listed(site, "container")}) == 2


def test_the_example_opens_two_gpus_on_one_island(site_of):
    machine = cards("h100", "h100", "h100")
    machine.nvidia[1].nvlinks = {machine.nvidia[2].address: 12}
    site = site_of(machine)
    plugin = Plugin(site, "one")
    example = yaml.safe_load((kube.MANIFESTS / "examples/nvlink.yaml").read_text())
    site.k8s.add("resourceclaims", example)
    site.pending("wanting", claimed="two-gpus")
    plugin.step()
    found = [(value(d, "address"), value(d, "nvlinkIsland")) for d in listed(site, "container")]
    assert found == [("0000:41:00.0", "0000:41:00.0"), ("0000:42:00.0", "0000:41:00.0")]


@pytest.mark.parametrize(
    ("resource", "init", "opened"),
    [
        ("deviceclass.resource.kubernetes.io/gpu.accel.local", 0, 2),
        ("accel.local/gpu", 1, 3),
        ("example.org/no-class", 0, 0),
    ],
)
def test_an_extended_resource_of_a_class_makes_a_demand(site_of, resource, init, opened):
    site = site_of(cards(*["h100"] * 4))
    plugin = Plugin(site, "one")
    first = [kube.container("first", {resource: init})]
    site.pending("wanting", limits={resource: 2}, initContainers=first)
    plugin.step()
    assert len(listed(site, "container")) == opened


def test_an_extended_resource_that_another_plugin_serves_here_makes_none(site_of):
    site = site_of(cards("h100"))
    plugin = Plugin(site, "one")
    plugin.record["status"] = {"allocatable": {"accel.local/gpu": "1"}}
    site.pending("wanting", limits={"accel.local/gpu": 1})
    plugin.step()
    assert devices(site) == []


def test_a_claims_profile_is_checked_or_refused_with_the_reason(site_of):
    site = site_of(cards("h100"))
    plugin = Plugin(site, "one")
    (name,) = plugin.want("whole")
    for number, (keys, says) in enumerate(
        [
            ({"accel:count": "2"}, "put the number in the claim"),
            ({"accel:affinity": "nvlink"}, "matchAttribute"),
            ({"accel:model": "A100"}, "A100"),
            ({"accel:min_memory": "100G"}, "80 GB"),
            ({"accel:model": "A100,H100", "accel:min_memory": "80G"}, ""),
        ]
    ):
        site.client.create_profile(f"p{number}", [{"resources:GPU": "1", **keys}])
        claim = plugin.allocate("job", name, parameters={"profile": f"p{number}"})
        error = plugin.prepare(claim)["error"]
        assert says in error
        assert (bool(error), len(site.client.vans())) == (bool(says), not says)
        plugin.unprepare(claim)


def partitions(site):
    return [van["partition"] for van in site.rig.api.all("vans")]


def test_a_claims_gpus_are_opened_and_bound_as_one_partition(site_of):
    site = site_of(shared_board())
    plugin = Plugin(site, "one")
    whole = "accel.local", kube.offer_is("whole")
    ask(plugin, {"gpu": (*whole, 2)})
    pair = listed(site, "whole")
    (partition,) = {value(each, "partition2") for each in pair}
    ask(plugin, {"gpu": (*whole, 4)})
    four = listed(site, "whole")
    assert len({value(each, "partition4") for each in four}) == 1
    assert value(four[0], "partition2") == value(four[1], "partition2")

    apart = plugin.allocate("apart", four[0]["name"], four[2]["name"])
    assert "matchAttribute: accel.local/partition2" in plugin.prepare(apart)["error"]
    plugin.unprepare(apart)

    # The first attempt is refused, and a crash interrupts the change of the binding's UUID.
    claim = plugin.allocate("job", *(each["name"] for each in pair))
    site.intercept = lambda request: b"more_deployable_uuids" in request.body and (409, {})
    assert plugin.prepare(claim)["error"]
    site.intercept = lambda _request: None
    record = plugin.checkpoint_dir / f"{pair[0]['name']}.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"binding": new_uuid()}))
    plugin.restart()

    answer = plugin.prepare(claim)
    assert (answer["error"], partitions(site)) == ("", [partition] * 2)
    shutil.rmtree(plugin.checkpoint_dir)
    plugin.restart()
    assert (plugin.prepare(claim), len(site.client.bindings())) == (answer, 1)
    plugin.unprepare(claim)
    assert (site.client.vans(), kube.cdi_devices(plugin.cdi)) == ([], {})


def test_the_device_plugin_prefers_a_partition_and_binds_it_as_one(site_of):
    site = site_of(shared_board())
    plugin = Plugin(site, "one", f"{GPUS}=whole")
    site.pending("wanting", limits={GPUS: 4})
    plugin.step()
    kubelet, free = plugin.kubelet, list(plugin.kubelet.devices(GPUS))

    def prefer(size):
        request = {"containers": [{"available": free, "size": size}]}
        return kubelet.call(GPUS, rpc.PREFER, request)["containers"][0]["ids"]

    free.remove(prefer(1)[0])
    one, two = prefer(1), prefer(2)
    assert set(one).isdisjoint(two)
    kubelet.allocate(GPUS, *two)
    kubelet.start_container(GPUS, *two)
    assert len(partitions(site)) == 2
    assert all(partitions(site))

    kubelet.allocate(GPUS, two[0])  # So the pod that had both has gone.
    assert len(partitions(site)) == 1
    with pytest.raises(KubeError, match="exactly one partition"):
        kubelet.allocate(GPUS, two[1], one[0])
