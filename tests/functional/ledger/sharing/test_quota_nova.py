"""Quotas under Nova. tests/openstack has the real one."""

from contextlib import closing

import pytest

from accel.errors import Unavailable
from accel.openstack.nova import Nova
from tests.functional.ledger.api.test_nova_starts import SMALL, Compute
from tests.functional.ledger.supply.test_nova_keys import open_cloud  # noqa: F401
from tests.support import gpu_hosts
from tests.support.api import ADMIN, ARQS, bind_patch, function
from tests.support.gpu_hosts import gpus, pcie_host
from tests.support.hardware import GPU, PAC
from tests.support.quotas import PROJECT, held, over_quota, set_quota
from tests.support.stand_in import StandIn

FPGA = {"resources:FPGA": "1"}
MEMBER = {**ADMIN, "X-Roles": "member,reader"}


@pytest.fixture
def compute():
    return Compute()


@pytest.fixture
def rig(open_rig, compute):
    with (
        closing(StandIn(compute)) as server,
        open_rig(server.section("nova"), hosts=("one", "two")) as rig,
    ):
        yield rig


def patch(rig, compute, on, group=SMALL):
    """Bind as Nova does for a build, an unshelve or an evacuation, with an admin's token."""
    rig.api.expect(204, "DELETE", f"{ARQS}?instance={compute.uuid}")
    arqs, card = rig.api.arqs(group), rig.api.deployable(on)
    reply = rig.api.send("PATCH", ARQS, {arq: bind_patch(card, compute.uuid) for arq in arqs})
    rig.settle()
    return reply


def refusals(api):
    events = (each for each in api.all("history") if each["event"] == "quota.refused")
    return [(each["project_id"], each["detail"]) for each in events]


def test_a_server_counts_against_its_own_project_with_the_bindings(rig, api, compute):
    set_quota(api, {"VGPU": 0})
    set_quota(api, {"VGPU": 1}, "tenant")

    assert patch(rig, compute, f"one_{GPU}").status == 202
    over_quota(api.try_bind(SMALL, project_id="tenant"))
    api.expect(204, "DELETE", f"{ARQS}?instance={compute.uuid}")
    rig.bind(SMALL, project_id="tenant")

    assert over_quota(patch(rig, compute, f"one_{GPU}")) == ["VGPU: limit 1, held 1, asked 1"]
    assert refusals(api) == [("tenant", "VGPU: limit 1, held 1, asked 1")]


def test_a_patch_on_a_full_card_is_told_of_the_quota_too(rig, api, compute):
    rig.bind(function("gzip"), on=f"one_{PAC}")
    assert patch(rig, compute, f"one_{PAC}", FPGA).status == 404

    set_quota(api, {"FPGA": 0}, "tenant")

    over_quota(patch(rig, compute, f"one_{PAC}", FPGA))


def test_an_evacuation_is_never_refused_and_an_unshelve_is(rig, api, compute):
    assert patch(rig, compute, f"one_{GPU}").status == 202
    set_quota(api, {"cards": 0}, "tenant")

    compute.evacuations = ["accepted"]
    assert patch(rig, compute, f"two_{GPU}").status == 202
    assert held(api, "tenant")["VGPU"] == 1
    compute.evacuations = ["done"]
    over_quota(patch(rig, compute, f"one_{GPU}"))


def test_with_nobody_to_ask_only_a_server_from_another_host_is_let_through(rig, api, compute):
    assert patch(rig, compute, f"one_{GPU}").status == 202
    set_quota(api, {"cards": 0}, "tenant")
    compute.down = True

    over_quota(patch(rig, compute, f"one_{GPU}"))
    assert patch(rig, compute, f"two_{GPU}").status == 202


@pytest.fixture
def granted(open_rig, compute):
    """A rig with a Placement too, and the providers on which that has the server's memory."""
    providers = []

    def answer(request):
        if request.method == "DELETE":
            providers.clear()
        return 200, {"allocations": {each: {"resources": {"MEMORY_MB": 1}} for each in providers}}

    with closing(StandIn(compute)) as nova, closing(StandIn(answer)) as placement:
        config = nova.section("nova") + placement.section("placement")
        with open_rig(config, hosts=("one", "two")) as rig:
            yield rig, providers


def test_while_nova_is_down_placement_tells_an_evacuation(granted, compute):
    rig, providers = granted
    assert patch(rig, compute, f"one_{PAC}", FPGA).status == 202
    set_quota(rig.api, {"cards": 0}, "tenant")
    compute.down = True

    providers.append("two")
    over_quota(patch(rig, compute, f"two_{PAC}", FPGA))
    providers.append("one")
    assert patch(rig, compute, f"two_{PAC}", FPGA).status == 202


def test_only_a_refused_unshelve_loses_its_allocation(granted, compute):
    rig, providers = granted
    set_quota(rig.api, {"cards": 0}, "tenant")
    providers.append("one")

    for status, task, kept in (
        ("BUILD", "scheduling", True),
        ("SHELVED_OFFLOADED", "spawning", True),
        ("SHELVED_OFFLOADED", "unshelving", False),
    ):
        compute.set(status, task, None)
        over_quota(patch(rig, compute, f"one_{PAC}", FPGA))
        assert bool(providers) is kept


def test_a_fetch_gets_what_is_within_the_quota_and_then_a_refusal(open_cloud):  # noqa: F811
    nova = open_cloud(h=pcie_host("h100", 2), a=pcie_host("a100", 2))
    admin, either = nova.api, gpus(model="H100,A100")
    set_quota(admin, {"cards:H100": 1, "cards": 3})

    def fetch(headers):
        return admin.send("GET", f"/v2/device_profiles?name={nova.named((either,))}", None, headers)

    def start(group):
        served = admin.with_headers(MEMBER).all("device_profiles", f"name={nova.named((group,))}")
        places = nova.placement.candidate_sets(served[0]["groups"])
        offered = {nova.name_of(nova.placement.host_of(each[0])) for each in places}
        nova.bind(nova.schedule((group,), served[0]["groups"]))
        nova.conduct()
        return offered

    assert [start(group) for group in (either, gpus(), either)] == [{"h"}, {"a"}, {"a"}]
    assert over_quota(fetch(MEMBER)) == ["cards: limit 3, held 3, asked 1"]
    assert refusals(admin) == [(PROJECT, "cards: limit 3, held 3, asked 1")]
    assert fetch({**MEMBER, "X-Service-Roles": ""}).status == 200
    assert fetch(ADMIN).status == 200


def test_a_fetch_is_refused_only_if_it_is_for_the_callers_own_server(open_cloud, monkeypatch):  # noqa: F811
    doing = set()

    def is_doing(what):
        if "down" in doing:
            raise Unavailable("Nova is down.")
        return what in doing

    monkeypatch.setattr(Nova, "attaches_mdev", lambda _: True)
    monkeypatch.setattr(Nova, "is_scheduling_evacuation", lambda _, project: is_doing(project))
    monkeypatch.setattr(Nova, "is_unshelving_any", lambda _: is_doing("unshelve"))
    section = "[nova]\nauth_type = none\nendpoint_override = http://nova.invalid\n"
    nova = open_cloud(gpu_hosts.CONFIG + section, h=pcie_host("h100", 1))
    path = f"/v2/device_profiles?name={nova.named((gpus(),))}"
    set_quota(nova.api, {"cards": 0})

    for now, statuses in {
        "another project's evacuation": [409, 409],
        "unshelve": [409, 200],
        PROJECT: [200, 200],
        "down": [200, 200],
    }.items():
        doing = {now}
        assert [nova.api.send("GET", path, None, who).status for who in (MEMBER, ADMIN)] == statuses
