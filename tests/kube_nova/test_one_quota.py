"""A project's server under Nova and its pods under the kubelet count against one quota."""

from contextlib import ExitStack

import pytest
from keystoneauth1.exceptions import BadRequest

from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.machine import Machine
from tests.kube.lab import DESKTOP, DESKTOP_GPU, FPGA, GPU, AccelKube, Kubernetes, until
from tests.openstack.cloud import Accel
from tests.openstack.test_servers import Server
from tests.support import kube
from tests.support.api import vgpu
from tests.support.kube import SMALL

HOST = "compute1"
FULL = "VGPU: limit 1, held 1, asked 1"
CONFIG = "[placement]\ndrain_time = 3\nsupply_wait = 100\n"


def machine():
    """A card each for servers, claims and the device plugin, so that only the quota refuses."""
    desktop = Gpu(address=DESKTOP_GPU, types={"desk": GpuType("2Q", 2, 4, 2048)})
    return Machine([Gpu(address=GPU), Gpu(address="0000:3c:00.0"), desktop], [Fpga(address=FPGA)])


def service_user(cloud):
    """A user with only the service role, as the manual asks for accel-kube."""
    keystone, project = cloud.admin.identity, cloud.as_user("nova").project_id
    fields = {"name": "accel-kube", "password": cloud.env["OS_PASSWORD"], "domain_id": "default"}
    user = keystone.post("/users", json={"user": fields}).json()["user"]["id"]
    (role,) = keystone.get("/roles?name=service").json()["roles"]
    keystone.put(f"/projects/{project}/users/{user}/roles/{role['id']}")
    return cloud.as_user("accel-kube", "service")


def test_a_server_and_pods_share_one_quota(cloud, tmp_path):
    k8s, project = Kubernetes(), cloud.as_user("demo-member").project_id
    with ExitStack() as stack:
        accel = stack.enter_context(Accel(cloud, tmp_path, CONFIG, {HOST: machine()}))
        accel.wait_for_placement()
        options = ["--host", HOST, "--project", f"default={project}"]
        options += ["--resource", f"{DESKTOP}=desk"]
        credentials = service_user(cloud).env
        Kubernetes().apply("accel-kube.yaml")
        Kubernetes().apply("device-class.yaml")
        AccelKube(stack, tmp_path, accel.url, credentials, accel.hardware[HOST], *options)
        accel.api.expect(200, "PUT", f"/v2/quotas/{project}", {"limits": {"VGPU": 1}})

        def holders():
            vans = accel.api.all("vans", "state=Ready")
            return [van["scheduler"] for van in vans if van["project_id"] == project]

        server = Server(cloud, accel, stack, vgpu(SMALL))
        server.reach("ACTIVE")
        assert holders() == ["nova"]

        k8s.create(kube.claim("claiming", kube.offer_is(SMALL)))
        k8s.create(kube.pod("claiming", claimed="claiming"))
        until(lambda: FULL in k8s.events("claiming"))
        assert (holders(), k8s.is_running("claiming")) == (["nova"], False)

        server.close()
        until(lambda: k8s.is_running("claiming"))
        assert holders() == ["kubernetes"]

        with pytest.raises(BadRequest):
            Server(cloud, accel, stack, vgpu(SMALL))
        # Nova passes on only the status of accel's answer.
        refusals = [each for each in accel.api.all("history") if each["event"] == "quota.refused"]
        assert [(each["project_id"], each["detail"]) for each in refusals] == [(project, FULL)]

        k8s.create(kube.pod("plugged", limits={DESKTOP: 1}))
        until(lambda: FULL in k8s.events("plugged"))
        k8s.delete("claiming")
        until(lambda: k8s.is_running("plugged"))
        assert holders() == ["kubernetes"]

        k8s.delete("plugged")
        until(lambda: not accel.api.all("vans"))
        Server(cloud, accel, stack, vgpu(SMALL)).reach("ACTIVE")
        usage = accel.api.get(f"/v2/usage?by=instance&project_id={project}")["usage"]
        assert len(usage) == 4  # Two servers, the claim, and the device plugin's pod.
