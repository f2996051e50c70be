"""A project's quota under real Nova: where it is refused, what its user sees, and evacuation."""

from contextlib import ExitStack

import pytest

from tests.openstack.cloud import Accel
from tests.openstack.test_gpu_requests import Servers, host_of
from tests.openstack.test_servers import forced_down
from tests.support import gpu_hosts
from tests.support.api import eventually, new_uuid
from tests.support.gpu_hosts import gpus, pcie_host
from tests.support.quotas import held, over_quota, set_quota

H100, A100 = "compute1", "compute2"


@pytest.fixture(scope="module")
def accel(cloud, tmp_path_factory):
    machines = {H100: pcie_host("h100", 4), A100: pcie_host("a100", 4)}
    config = gpu_hosts.CONFIG + "[placement]\nsupply_wait = 100\n"
    with Accel(cloud, tmp_path_factory.mktemp("accel"), config, machines) as deployed:
        deployed.wait_for_placement()
        yield deployed
        assert not deployed.services.logs_with_tracebacks()


@pytest.fixture
def servers(cloud, accel):
    with ExitStack() as undo:
        yield Servers(cloud, accel, undo)
    eventually(lambda: not accel.api.all("accelerator_requests") and not accel.api.all("vans"))


@pytest.fixture
def project(cloud):
    return cloud.as_user("demo-member").project_id


def refusal_of(cloud, compute, flavor):
    """Return what Nova tells a user whose create it refuses. No server is made."""
    name, image = new_uuid(), cloud.env["LAB_IMAGE_ID"]
    wish = {"name": name, "flavorRef": flavor, "imageRef": image, "networks": "none"}
    reply = compute.post("/servers", json={"server": wish}, raise_exc=False)
    assert compute.get(f"/servers?name={name}").json()["servers"] == []
    return reply.json()["badRequest"]["message"]


def refusals(accel):
    return [each for each in accel.api.all("history") if each["event"] == "quota.refused"]


def test_a_create_gets_a_model_within_the_quota_and_then_is_refused_at_once(
    cloud, accel, servers, project
):
    set_quota(accel.api, {"cards": 3, "cards:H100": 1}, project)
    either, any_card = servers.flavor(gpus(model="H100,A100")), servers.flavor(gpus())

    hosts = [host_of(servers.boot(each)) for each in (either, either, any_card)]

    assert hosts == [H100, A100, A100]
    message = refusal_of(cloud, servers.member, any_card)
    assert message.endswith(": Invalid response from Cyborg: <Response [409]>")
    assert refusals(accel)[-1]["detail"] == "cards: limit 3, held 3, asked 1"
    over_quota(accel.api.try_bind(gpus(), project_id=project))


def test_servers_that_are_created_together_cannot_pass_the_quota(accel, servers, project):
    set_quota(accel.api, {"cards": 1}, project)

    uuids = servers.create(servers.flavor(gpus()), min_count=2)

    failed = eventually(
        lambda: [each for each in refusals(accel) if each["instance_uuid"] in uuids]
    )
    shown = servers.reach(failed[0]["instance_uuid"], "ERROR")
    assert shown["fault"]["message"].startswith("Failed to bind accelerator requests")
    assert "<Response [409]>" in shown["fault"]["message"]
    assert held(accel.api, project)["cards"] <= 1


def test_over_its_quota_a_server_is_evacuated_and_rebuilt_but_not_unshelved(
    cloud, accel, servers, project
):
    set_quota(accel.api, {"cards": 1}, project)
    flavor = servers.flavor(gpus())
    (uuid,) = servers.create(flavor)
    vans = servers.vans(uuid)
    for each in (project, cloud.admin.project_id):
        set_quota(accel.api, {"cards": 0}, each)
    assert "409" in refusal_of(cloud, servers.admin, flavor)

    servers.act(uuid, "rebuild", {"imageRef": cloud.env["LAB_IMAGE_ID"]})
    assert servers.vans(uuid) == vans

    servers.act(uuid, "shelve")
    servers.reach(uuid, "SHELVED_OFFLOADED")
    for compute, named in ((servers.member, None), (servers.admin, uuid)):
        known = len(refusals(accel))
        compute.post(f"/servers/{uuid}/action", json={"unshelve": None})
        servers.reach(uuid, "SHELVED_OFFLOADED")
        # The owner is refused at the fetch, and an admin of another project at the bind.
        (refusal,) = refusals(accel)[known:]
        assert (refusal["project_id"], refusal["instance_uuid"]) == (project, named)
        assert not cloud.admin.placement.get(f"/allocations/{uuid}").json()["allocations"]
    set_quota(accel.api, {"cards": 1}, project)
    servers.act(uuid, "unshelve")
    home = host_of(servers.vans(uuid))

    set_quota(accel.api, {"cards": 0}, project)
    with forced_down(cloud, home), ExitStack() as undo:
        undo.callback(servers.delete, uuid)  # Nova takes the host back only then.
        servers.act(uuid, "evacuate", {})
        assert host_of(servers.vans(uuid, "SHUTOFF")) != home
        # What accel goes by if Nova does not answer.
        granted = cloud.admin.placement.get(f"/allocations/{uuid}").json()["allocations"]
        assert sum("MEMORY_MB" in each["resources"] for each in granted.values()) == 2
