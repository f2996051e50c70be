"""Counts, models, memory and partitions under real Nova and Placement, on hosts of eight GPUs."""

import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from keystoneauth1.exceptions import BadRequest

from accel.sim import bitstreams
from tests.openstack.cloud import Accel
from tests.openstack.test_registration import admin_shell
from tests.openstack.test_servers import forced_down
from tests.openstack.test_weigher import CONFIG as WEIGHER
from tests.support import gpu_hosts
from tests.support.api import eventually, new_uuid
from tests.support.gpu_hosts import gpus, nics, partitioned_host, pcie_host
from tests.support.manual import commands
from tests.support.processes import ROOT

BOARD, H100, A100 = "compute1", "compute2", "compute3"
"""H100s in NVLink partitions; H100s without NVLink, with NICs; A100s of 40 GB."""


@pytest.fixture(scope="module")
def accel(cloud, tmp_path_factory):
    machines = {
        BOARD: partitioned_host(),
        H100: pcie_host("h100", with_nics=True),
        A100: pcie_host("a100"),
    }
    config = gpu_hosts.CONFIG + "[placement]\nsupply_wait = 100\n"
    with Accel(cloud, tmp_path_factory.mktemp("accel"), config, machines) as deployed:
        eventually(lambda: len(deployed.api.all("deployables")) == 32)
        deployed.wait_for_placement()
        yield deployed
        assert not deployed.services.logs_with_tracebacks()


class Servers:
    """Each must become active or find no host. A bind that is refused fails the test."""

    def __init__(self, cloud, accel, undo):
        self.cloud, self.api, self.undo = cloud, accel.api, undo
        self.admin, self.member = cloud.admin.compute, cloud.as_user("demo-member").compute
        self.uuids = []
        undo.callback(lambda: self.delete(*self.uuids))

    def plain_flavor(self):
        size = {"name": new_uuid(), "ram": 256, "vcpus": 1, "disk": 1}
        flavor = self.admin.post("/flavors", json={"flavor": size}).json()["flavor"]["id"]
        self.undo.callback(self.admin.delete, f"/flavors/{flavor}")
        return flavor

    def flavor(self, *groups):
        flavor = self.plain_flavor()
        specs = {"extra_specs": {"accel:device_profile": self.api.profile(*groups)}}
        self.admin.post(f"/flavors/{flavor}/os-extra_specs", json=specs)
        return flavor

    def create(self, flavor, **fields):
        name, image = new_uuid(), self.cloud.env["LAB_IMAGE_ID"]
        user = self.admin if "host" in fields else self.member
        wish = {"name": name, "flavorRef": flavor, "imageRef": image, "networks": "none"}
        user.post("/servers", json={"server": wish | fields})
        uuids = [each["id"] for each in user.get(f"/servers?name={name}").json()["servers"]]
        self.uuids += uuids
        return uuids

    def boot(self, flavor, **fields):
        (uuid,) = self.create(flavor, **fields)
        return self.vans(uuid)

    def vans(self, uuid, status="ACTIVE"):
        """A server's VANs, which must be what Placement granted; none if it found no host."""
        shown = self.reach(uuid, status, "ERROR")
        if shown["status"] == "ERROR":
            assert "No valid host" in shown["fault"]["message"], shown["fault"]
            return []
        vans = self.api.all("vans", f"instance={uuid}&state=Ready")
        # An evacuated server keeps its allocations on the old host too.
        cards = self.api.all("deployables", f"hostname={host_of(vans)}")
        providers = {each["name"]: each["rp_uuid"] for each in cards}
        granted = self.cloud.admin.placement.get(f"/allocations/{uuid}").json()["allocations"]
        assert {providers[van["deployable_name"]]: {van["resource_class"]: 1} for van in vans} == {
            provider: each["resources"]
            for provider, each in granted.items()
            if provider in providers.values()
        }
        # Nova records an evacuated server's new host last.
        eventually(lambda: self._show(uuid)["OS-EXT-SRV-ATTR:host"] == host_of(vans))
        return vans

    def reach(self, uuid, *statuses):
        def settled():
            shown = self._show(uuid)
            return shown["status"] in statuses and not shown["OS-EXT-STS:task_state"] and shown

        return eventually(settled, 200)

    def act(self, uuid, action, arguments=None):
        self.admin.post(f"/servers/{uuid}/action", json={action: arguments})

    def delete(self, *uuids):
        for uuid in uuids:
            self.admin.delete(f"/servers/{uuid}", raise_exc=False)
        eventually(lambda: not any(map(self._show, uuids)), 200)

    def _show(self, uuid):
        return self.admin.get(f"/servers/{uuid}", raise_exc=False).json().get("server")


@pytest.fixture
def servers(cloud, accel):
    with ExitStack() as undo:
        yield Servers(cloud, accel, undo)
    eventually(lambda: not accel.api.all("accelerator_requests") and not accel.api.all("vans"))


def host_of(vans):
    (host,) = {van["hostname"] for van in vans}
    return host


def active_partitions(accel):
    with accel.hardware[BOARD].machine() as machine:
        return set(map(str, machine.fabric_manager.active))


@pytest.mark.short
def test_four_and_eight_gpus_a_second_model_and_a_minimum_of_memory(
    cloud, accel, servers, tmp_path
):
    four = servers.plain_flavor()
    admin_shell(cloud, tmp_path, FLAVOR=four).run(
        commands("docs/guides/openstack.md", "Give a flavor accelerators")
    )
    eight = servers.flavor(gpus(8, "GPU", min_memory="80G"))

    whole = servers.boot(eight)
    halves = [servers.boot(four) for _ in range(3)]

    assert [len(vans) for vans in (whole, *halves)] == [8, 4, 4, 4]
    (other,) = {BOARD, H100} - {host_of(whole)}
    assert [host_of(vans) for vans in halves] == [other, other, A100]
    assert len(active_partitions(accel)) == (2 if other == BOARD else 1)
    # An A100 has room for neither, and Nova says so plainly.
    assert servers.boot(servers.flavor(gpus(min_memory="80G"))) == []


@pytest.mark.short
def test_the_guides_check_quota_and_bitstream(cloud, accel, servers, tmp_path):
    (tmp_path / ".accel").mkdir()
    # The check warns of an option that is set twice.
    once = re.sub("enabled_drivers = .*", "", accel.config.read_text(), count=1)
    (tmp_path / ".accel/accel.conf").write_text(once)
    (tmp_path / "gzip.gbs").write_bytes(bitstreams.build("gzip"))
    shell, member = admin_shell(cloud, tmp_path), cloud.as_user("demo-member")

    checks = shell.run(commands("docs/guides/openstack.md", "Configure the services")).stdout
    shell.run(commands("docs/guides/openstack.md", "Set a quota", "Keep bitstreams in Glance"))

    servers.undo.callback(accel.api.expect, 204, "DELETE", f"/v2/quotas/{member.project_id}")
    (image,) = member.image.get("/v2/images?name=gzip").json()["images"]
    servers.undo.callback(cloud.admin.image.delete, f"/v2/images/{image['id']}")
    assert "PCI and MDEV" in checks
    assert image["accel:function_id"] == bitstreams.function_id("gzip")
    with pytest.raises(BadRequest) as refused:
        servers.create(servers.flavor(gpus(3, model="H100")))
    assert "Invalid response from Cyborg: <Response [409]>" in refused.value.response.text


def test_the_marks_of_a_deleted_profile_leave_placement(cloud, accel):
    name = accel.api.profile(gpus(3, model="A100"))
    (served,) = accel.api.all("device_profiles", f"name={name}")
    (mark,) = (key.partition(":")[2] for key in served["groups"][0] if key.startswith("trait:"))
    placement = cloud.admin.placement
    assert placement.get(f"/resource_providers?required={mark}").json()["resource_providers"]

    accel.api.expect(204, "DELETE", f"/v2/device_profiles/{name}")

    eventually(lambda: placement.get(f"/traits/{mark}", raise_exc=False).status_code == 404, 100)


def test_any_gpu_is_the_smallest_that_is_large_enough(servers):
    small, large, none = (
        servers.boot(servers.flavor(gpus(1, "GPU", min_memory=size)))
        for size in ("20G", "41G", "81G")
    )
    assert (host_of(small), host_of(large) in (BOARD, H100), none) == (A100, True, [])


def test_a_partitioned_host_gives_whole_partitions_whichever_cards_are_taken(accel, servers):
    def boot(*groups):
        return servers.boot(servers.flavor(*groups), host=BOARD)

    assert boot(gpus(3)) == []
    found = [boot(gpus()), boot(gpus(4)), boot(gpus(), gpus()), boot(gpus(2)), boot(gpus())]

    assert list(map(len, found)) == [1, 4, 2, 0, 1]
    assert len(active_partitions(accel)) == 4


def test_affinity_is_kept_and_each_gpu_gets_the_nic_on_its_switch(accel, servers):
    assert host_of(servers.boot(servers.flavor(gpus(4, affinity="nvlink")))) == BOARD
    everything = servers.boot(servers.flavor(gpus(8), nics(8)))
    assert len(everything) == 16
    servers.delete(everything[0]["instance_uuid"])

    two, one = servers.flavor(gpus(2), nics(2)), servers.flavor(gpus(), nics(1))
    for flavor in (one, two, one, two, two):
        vans = servers.boot(flavor)
        switches = [van["pci_path"][2] for van in vans]
        assert (host_of(vans), set(map(switches.count, switches))) == (H100, {2})


def test_servers_that_are_created_together_all_find_a_host(servers):
    four = servers.flavor(gpus(4))
    first = [servers.vans(uuid) for uuid in servers.create(four, min_count=3, max_count=3)]
    assert sorted(map(host_of, first)) == [BOARD, H100, A100]
    servers.delete(*(vans[0]["instance_uuid"] for vans in first))

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(servers.boot, [four] * 4))

    assert list(map(len, found)) == [4] * 4


def test_an_unshelve_and_an_evacuation_choose_again_and_a_rebuild_does_not(cloud, servers):
    either = servers.flavor(gpus(8, model="A100,H100"))
    first = servers.boot(either)
    uuid = first[0]["instance_uuid"]
    servers.act(uuid, "rebuild", {"imageRef": cloud.env["LAB_IMAGE_ID"]})
    assert (host_of(first), servers.vans(uuid)) == (A100, first)

    servers.act(uuid, "shelve")
    servers.reach(uuid, "SHELVED_OFFLOADED")
    assert host_of(servers.boot(either)) == A100
    servers.act(uuid, "unshelve")
    second = host_of(servers.vans(uuid))

    with forced_down(cloud, second), ExitStack() as undo:
        undo.callback(servers.delete, uuid)  # Nova takes the host back only then.
        servers.act(uuid, "evacuate", {})
        third = host_of(servers.vans(uuid, "SHUTOFF"))
    assert {second, third} == {BOARD, H100}


def test_the_weigher_fills_one_host_before_it_opens_another(cloud, accel, servers, tmp_path):
    config = tmp_path / "weigher.conf"
    config.write_text(WEIGHER.format(url=accel.url, timeout=30, retry_after=0))
    restart = [ROOT / "tools/openstack-lab/openstack-lab", "scheduler", cloud.directory]
    servers.undo.callback(subprocess.run, restart, check=True)
    variables = {"LAB_SCHEDULER_CONFIG": str(config), "PYTHONPATH": str(ROOT)}
    subprocess.run(restart, env=os.environ | variables, check=True)

    one, two = servers.flavor(gpus()), servers.flavor(gpus(2))
    hosts = {host_of(servers.boot(flavor)) for flavor in (two, one, two, one, two)}

    assert len(hosts) == 1
