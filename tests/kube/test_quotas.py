"""A namespace's quota holds through both interfaces, and its pods start once there is room."""

import pytest

from tests.kube.lab import DESKTOP, until
from tests.support import kube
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
    allow(0)
    k8s.create(kube.pod("vm", **{asked_by: [kube.container("guest", {DESKTOP: 1})]}))
    until(lambda: "over_quota" in k8s.events("vm"))
    assert "Started container" not in k8s.events("vm")
    assert projects(lab) == ["cluster"]

    allow(1)
    assert "vfio" in k8s.output("vm", "guest")
    assert projects(lab) == ["default"]
