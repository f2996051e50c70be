"""KubeVirt removes the mdevs that it was not told of, so pods are not given those."""

from contextlib import ExitStack

import pytest

from tests.support.kube import LARGE, SMALL
from tests.support.kubelets import GRACE, Plugin, Site

OWN = "mediatedDevicesConfiguration"
GATED = {"developerConfiguration": {"featureGates": ["DisableMDEVConfiguration"]}}


def permitted(selector, external=True):
    device = {"mdevNameSelector": selector, "externalResourceProvider": external}
    return {"permittedHostDevices": {"mediatedDevices": [device]}}


def on_nodes(selector):
    entry = {"nodeSelector": selector, "mediatedDeviceTypes": [SMALL]}
    return {OWN: {"mediatedDeviceTypes": [LARGE], "nodeMediatedDeviceTypes": [entry]}}


@pytest.fixture
def site(open_rig):
    with ExitStack() as stack:
        yield Site(stack.enter_context(open_rig()), stack)


def install(site, plugin, configuration):
    plugin.record["metadata"]["labels"] = {"kubevirt.io/schedulable": "true", "rack": "a"}
    body = {"metadata": {"name": "kubevirt"}, "spec": {"configuration": configuration}}
    site.k8s.add("kubevirts", body)
    plugin.step(GRACE)


@pytest.mark.parametrize(
    ("configuration", "is_kept"),
    [
        ({}, False),
        ({OWN: {"enabled": False}}, True),
        (GATED, True),
        ({**GATED, OWN: {"enabled": True}}, False),
        (permitted(SMALL), True),
        (permitted("SIM-4Q"), True),
        (permitted("sim-4q"), False),
        (permitted(SMALL, external=False), False),
        (permitted(LARGE), False),
        ({OWN: {"mediatedDevicesTypes": [SMALL]}}, True),
        (on_nodes({"rack": "a"}), True),
        (on_nodes({"rack": "b"}), False),
    ],
)
def test_a_type_is_offered_only_if_kubevirt_keeps_it(site, caplog, configuration, is_kept):
    """Known fault: KubeVirt would remove an mdev. Pods are not offered its type."""
    plugin = Plugin(site, "one")
    install(site, plugin, configuration)

    assert bool(plugin.want(SMALL)) == is_kept
    assert (f"KubeVirt would remove mdevs of type {SMALL}" in caplog.text) != is_kept
    assert plugin.advertised("region")


def test_a_node_without_virt_handler_offers_every_type(site):
    plugin = Plugin(site, "one")
    install(site, plugin, {})
    plugin.record["metadata"]["labels"] = {}
    plugin.step(GRACE)

    assert plugin.want(SMALL)


def test_a_unit_in_use_stays_and_a_late_claim_is_refused_until_kubevirt_is_told(site):
    plugin = Plugin(site, "one")
    used, free, *_ = plugin.want(SMALL)
    assert not plugin.prepare(plugin.allocate("running", used))["error"]
    late = plugin.allocate("late", free)

    install(site, plugin, {})

    assert plugin.advertised(SMALL) == [used]
    assert "mediatedDevicesConfiguration.enabled to false" in plugin.prepare(late)["error"]
    assert len(site.rig.hardware["one"].mdevs()) == 1
    install(site, plugin, {OWN: {"enabled": False}})
    assert not plugin.prepare(late)["error"]


@pytest.mark.parametrize("is_kept", [True, False])
def test_an_outage_of_kubernetes_changes_nothing(site, is_kept):
    plugin = Plugin(site, "one", f"accel.local/small={SMALL}")
    site.pending("wanting", limits={"accel.local/small": 1})
    plugin.step()
    install(site, plugin, {OWN: {"enabled": not is_kept}})

    site.k8s.outage = 503
    plugin.step(GRACE)

    health = {each["health"] for each in plugin.kubelet.devices("accel.local/small").values()}
    assert ("Healthy" in health) == is_kept
