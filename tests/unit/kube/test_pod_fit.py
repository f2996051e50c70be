import re

import pytest

from accel.client.kube_supply import SupplyDeployable, SupplyOffer
from accel.kube import pod_requests
from accel.kube.demand import cel_selectors, pod_fit
from accel.kube.inventory import DeviceGroup
from tests.support import kube

NODE = {
    "metadata": {"name": "one", "labels": {"zone": "a", "rack": "7"}},
    "spec": {"taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]},
}


def group(name="nvidia-231", traits=("CUSTOM_VGPU_2Q",)):
    offer = SupplyOffer(
        name=name,
        resource_class="VGPU",
        traits=traits,
        handle_type="MDEV",
        mode="",
        total=2,
        free=2,
    )
    card = SupplyDeployable(
        uuid="",
        name=f"host_{name}",
        address="0000:3b:00.0",
        numa_node=1,
        unavailable=None,
        scheduler="kubernetes",
        state="open",
        serial=1,
        offers=[offer],
        possible=[offer],
    )
    return DeviceGroup(card, offer, "", True)


def test_a_pod_asks_for_what_the_scheduler_counts():
    def asks(main, *inits):
        listed = [kube.container(limits={"a/b": n}) | more for n, more in inits]
        return pod_requests.requested_units(
            kube.pod("p", limits={"a/b": main}, initContainers=listed), "a/b"
        )

    sidecar = {"restartPolicy": "Always"}
    assert [asks(2, (1, {})), asks(1, (1, sidecar)), asks(1, (1, sidecar), (3, {}))] == [2, 2, 4]
    assert (asks("1k"), pod_requests.requested_units(kube.pod("p"), "a/b")) == (1000, 0)
    assert asks("1e30") > 10**9


@pytest.mark.parametrize(
    ("key", "operator", "values", "holds"),
    [
        ("zone", "In", ["a", "b"], True),
        ("zone", "NotIn", ["a"], False),
        ("absent", "NotIn", ["a"], True),
        ("absent", "Exists", None, False),
        ("absent", "DoesNotExist", None, True),
        ("rack", "Gt", ["6"], True),
        ("rack", "Lt", ["7"], False),
        ("zone", "Lt", ["7"], False),
    ],
)
def test_node_affinity(key, operator, values, holds):
    terms = [{}, {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pod = kube.pod("p", affinity={"nodeAffinity": required}, tolerations=[{"operator": "Exists"}])
    assert pod_fit.may_run(pod, NODE) == holds


def test_taints_and_cordons():
    def may_run(node=NODE, **toleration):
        return pod_fit.may_run(kube.pod("p", tolerations=[toleration]), node)

    assert may_run(key="gpu", value="yes")
    assert not may_run(key="gpu", value="no")
    assert not may_run(key="gpu", operator="Exists", effect="NoExecute")
    assert not may_run({**NODE, "spec": {"unschedulable": True}}, key="gpu", operator="Exists")


@pytest.mark.parametrize(
    ("expression", "holds"),
    [
        ('cel.bind(a, device.attributes["accel.local"], a.numaNode > 0 && a.offer != "")', True),
        ('device.attributes["trait.accel.local"].?VGPU_2Q.orValue(false)', True),
        ('!has(device.attributes["example.org"].model)', True),
        ('device.attributes["trait.accel.local"].VGPU_4Q', False),
        ('device.capacity["accel.local"].memory.isGreaterThan(quantity("1Gi"))', False),
        ('"true"', False),
    ],
)
def test_selectors(expression, holds):
    assert (
        bool(cel_selectors.matching_groups([{"cel": {"expression": expression}}], [group()]))
        == holds
    )


@pytest.mark.parametrize("name", ["GRID T4/2Q", "1g.5gb", "é" * 255, "x" * 255])
def test_names_and_attributes_keep_to_kubernetes_limits(name):
    long = group(name, ["CUSTOM_1G", *(f"CUSTOM_{'A' * 40}_{n}" for n in range(40))])
    assert re.fullmatch(r"[a-z0-9][-a-z0-9]{0,57}", long.name)
    assert long.name != group(f"{name}!").name
    attributes = long.attributes
    assert len(attributes) == 32
    for key, value in attributes.items():
        assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,31}", key.partition("/")[2])
        assert len(str(value).encode()) <= 64
