"""Pods under a quota, through both interfaces, and beside the queue."""

import pytest

from tests.kube.lab import DESKTOP, GPU, until
from tests.support import kube
from tests.support.api import vgpu
from tests.support.kube import SMALL

QUOTA = "/v2/quotas/default"


@pytest.fixture
def allow(lab):
    yield lambda units: lab.api.expect(200, "PUT", QUOTA, {"limits": {"VGPU": units}})
    lab.api.expect(204, "DELETE", QUOTA)


def projects(lab):
    return [van["project_id"] for van in lab.vans()]


def test_a_claim_waits_for_quota_and_holds_nothing_meanwhile(lab, k8s, allow):
    allow(0)
    lab.run_claim("waiting", SMALL)
    until(lambda: "over_quota" in k8s.events("waiting"))
    assert (lab.vans(), lab.hardware.mdevs(), k8s.is_running("waiting")) == ([], {}, False)

    allow(1)
    until(lambda: k8s.is_running("waiting"))
    assert projects(lab) == ["default"]


@pytest.mark.parametrize("asked_by", ["containers", "initContainers"])
def test_no_container_of_the_device_plugins_starts_without_quota(lab, k8s, allow, asked_by):
    name = asked_by.lower()  # Events outlast their pod.
    allow(0)
    k8s.create(kube.pod(name, **{asked_by: [kube.container("guest", {DESKTOP: 1})]}))
    until(lambda: "over_quota" in k8s.events(name))
    assert "Started container" not in k8s.events(name)
    assert projects(lab) == ["kubernetes"]

    allow(1)
    assert "vfio" in k8s.output(name, "guest")
    assert projects(lab) == ["default"]


def test_a_held_back_card_goes_to_the_queue_and_not_to_a_pending_pod(lab, k8s):
    lab.run_claim("leaving", SMALL)
    until(lambda: k8s.is_running("leaving"))
    queued = lab.api.try_bind(vgpu(SMALL, 4), queue=True).json
    until(lambda: not k8s.advertised(GPU))
    lab.run_claim("behind", SMALL)
    until(lambda: k8s.is_unschedulable("behind"))
    assert k8s.is_running("leaving")

    k8s.delete("leaving")
    until(lambda: lab.api.binding(queued)["state"] == "Bound")
    assert k8s.is_unschedulable("behind")

    lab.api.release(queued)
    until(lambda: k8s.is_running("behind"))
