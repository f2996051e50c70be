"""Two sizes of slice on one card, asked for as an extended resource and by memory."""

from pathlib import Path

import pytest

from accel.kube.kubelet.pod_resources import PodResources
from tests.kube.lab import CDI, CLAIMS, MIG_GPU, MIG_PATH, until
from tests.support import kube

SLICE, RESOURCE = "mig-1g.10gb", "example.org/slice"
LARGE = (
    'device.capacity["accel.local"].memory.compareTo(quantity("40Gi")) >= 0 && '
    f'device.attributes["resource.kubernetes.io"].pcieRoot == "{MIG_PATH[0]}"'
)


@pytest.mark.short
def test_an_extended_resource_opens_a_card_and_a_larger_claim_gets_its_free_part(lab, k8s):
    k8s.apply("examples/nvlink.yaml")  # The API server compiles its selectors.
    k8s.call("DELETE", CLAIMS)
    selectors = [{"cel": {"expression": kube.offer_is(SLICE)}}]
    spec = {"extendedResourceName": RESOURCE, "selectors": selectors}
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass"}
    k8s.create({**kind, "metadata": {"name": "slice"}, "spec": spec})
    first = kube.container("first", {RESOURCE: 1}, "exit")
    k8s.create(kube.pod("small", limits={RESOURCE: 1}, initContainers=[first]))
    until(lambda: k8s.is_running("small"))

    (generated,) = k8s.items(CLAIMS)
    results = generated["status"]["allocation"]["devices"]["results"]
    held = lab.vans(generated["metadata"]["uid"])
    assert [(van["offer"], van["state"]) for van in held] == [(SLICE, "Ready")] * len(results)
    assert sum("/unit=" in name for name in kube.cdi_devices(CDI)) == len(results)
    # By this, the claim of a pod that was deleted by force keeps its units.
    listed = PodResources.read(Path("/var/lib/kubelet")).claims
    assert f"default/{generated['metadata']['name']}" in listed

    k8s.create(kube.claim("large", LARGE, device_class="mig.accel.local"))
    k8s.create(kube.pod("large", claimed="large"))
    until(lambda: k8s.is_running("large"))
    assert sorted(k8s.advertised(MIG_GPU)) == [*[SLICE] * len(results), "mig-3g.40gb"]
    assert lab.vans(generated["metadata"]["uid"]) == held
