"""What a quota lets bindings have, and on which of the models and forms that they leave open."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.functional.ledger.sync.test_backup_recovery import adopt, forget
from tests.support import gpu_fleet
from tests.support.api import vgpu
from tests.support.gpu_fleet import gpus, nics
from tests.support.interleaving import before_statement
from tests.support.quotas import PROJECT, held, over_quota, set_quota

SLICE = gpus(1, "CUSTOM_MIG", min_memory="10G", model="H100")


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=()) as rig:
        yield rig


def add_hosts(rig, **models):
    for host, own in models.items():
        gpu_fleet.report(rig, host, gpu_fleet.server(own))


def bind(api, *groups, **fields):
    reply = api.try_bind(*groups, **fields)
    assert reply.status == 202, reply.body
    return reply.json


def move(api, binding, group, host):
    named = {"instance_uuid": binding["instance_uuid"], "replaces": binding["uuid"]}
    return api.try_bind(group, hostname=host, **named)


def models(binding):
    return sorted(van["product_name"].split()[1][:4] for van in binding["vans"])


def explain(api, *groups):
    return api.get(f"/v2/candidates?device_profile_name={api.profile(*groups)}")


def test_a_refusal_gives_the_limit_what_is_held_and_what_was_asked(rig, api):
    add_hosts(rig, one=["h100"] * 4)
    set_quota(api, {"cards": 2.5, "GPU": 3, "CUSTOM_PCI": 1})
    first = bind(api, gpus(2), nics())

    reply = api.try_bind(gpus(2))

    assert over_quota(reply) == [
        "GPU: limit 3, held 2, asked 2",
        "cards: limit 2.5, held 2, asked 2",
    ]
    assert PROJECT in reply.fault
    assert over_quota(api.try_bind(nics())) == ["CUSTOM_PCI: limit 1, held 1, asked 1"]
    assert held(api) == {"cards": 2, "CUSTOM_PCI": 1, "GPU": 2, "PGPU": 2}
    api.release(first)
    bind(api, gpus(2), nics())


def test_keys_that_name_what_the_fleet_lacks_are_listed(rig, api):
    add_hosts(rig, one=["h100", "a100"])
    known = ["cards", "cards:h100", "cards:H100,A100", "GPU", "CUSTOM_MIG"]
    misspelt = ["CUSTOM_MIGG", "cards:H10", "cards:H100,A10O"]

    assert set_quota(api, dict.fromkeys(known + misspelt, 1))["unmatched"] == misspelt


def test_seven_slices_are_exactly_one_card(rig, api):
    add_hosts(rig, one=["h100"] * 2)
    set_quota(api, {"cards:h100": 1})

    for _ in range(7):
        bind(api, SLICE)

    assert over_quota(api.try_bind(SLICE)) == ["cards:h100: limit 1, held 1, asked 0.1429"]


def test_lowering_a_quota_takes_nothing_and_leaves_other_keys_and_projects_alone(rig, api):
    add_hosts(rig, one=["h100"] * 4)
    binding = bind(api, gpus(2))

    assert set_quota(api, {"cards": 1})["held"]["cards"] == 2

    assert len(api.binding(binding)["vans"]) == 2
    over_quota(api.try_bind(SLICE))
    bind(api, nics())
    bind(api.with_headers({**api.headers, "X-Project-Id": "other"}), gpus())


def test_a_project_at_its_quota_on_a_full_fleet_is_told_of_its_quota(rig, api):
    add_hosts(rig, one=["h100"])
    bind(api, gpus())

    set_quota(api, {"cards": 2})
    assert api.try_bind(gpus()).json["code"] == "refused"
    set_quota(api, {"cards": 1})
    over_quota(api.try_bind(gpus(), numa_node=0, numa_policy="preferred"))
    assert api.try_bind(gpus(model="T4")).json["code"] == "refused"


def test_a_move_counts_as_its_larger_half_and_is_allowed_over_the_quota(rig, api):
    add_hosts(rig, one=["h100"] * 4, two=["h100"] * 4, three=["a100"] * 2)
    set_quota(api, {"cards": 3, "cards:A100": 0})
    old = bind(api, gpus(2), hostname="one")

    assert over_quota(move(api, old, gpus(4), "two")) == ["cards: limit 3, held 2, asked 4"]
    assert over_quota(move(api, old, gpus(2), "three"))[0].startswith("cards:A100: limit 0")
    for count, counted, spare in ((1, 2, 202), (3, 3, 409)):
        new = move(api, old, gpus(count), "two").json
        assert held(api)["cards"] == counted
        other = api.try_bind(gpus(model="H100"))
        assert other.status == spare
        for each in (new, other.json)[: 1 + (spare == 202)]:
            api.release(each)

    set_quota(api, {"cards": 0})
    over_quota(move(api, old, gpus(3), "two"))
    assert move(api, old, gpus(2), "two").status == 202


@pytest.mark.parametrize("group", [gpus(model="H100,A100"), gpus(), gpus(1, "GPU")])
def test_another_model_serves_once_one_is_used_up(rig, api, group):
    add_hosts(rig, **{f"h{n}": ["h100"] * 2 for n in range(6)}, last=["a100"])
    set_quota(api, {"cards:H100": 1})
    bind(api, gpus(model="H100"))

    explained = explain(api, group)
    assert [each["hostname"] for each in explained["candidates"]] == ["last"]
    assert "12 cards are beyond the project's quota" in explained["summary"]
    assert models(bind(api, group)) == ["A100"]
    reasons = over_quota(api.try_bind(gpus()))
    assert reasons[0] == "cards:H100: limit 1, held 1, asked 1"
    assert "within the quota have no room" in reasons[1]
    explained = explain(api, gpus(model="H100"))
    assert not explained["candidates"]
    assert "cards:H100: limit 1, held 1, asked 1" in explained["summary"]


def test_another_form_serves_if_the_smallest_is_not_allowed(rig, api):
    add_hosts(rig, one=["h100"] * 2)
    set_quota(api, {"CUSTOM_MIG": 0, "VGPU": 0})
    assert bind(api, gpus(1, "GPU"))["vans"][0]["resource_class"] == "PGPU"

    set_quota(api, {"PGPU": 0})
    assert bind(api, gpus(1, "GPU", min_memory="80G"))["vans"][0]["resource_class"] != "PGPU"


def test_models_are_mixed_only_if_the_quota_leaves_no_other_way(rig, api):
    add_hosts(rig, one=["h100"] * 3 + ["a100"] * 3)
    set_quota(api, {"cards:H100": 2, "cards:A100": 2})

    reasons = over_quota(api.try_bind(gpus(5)))
    assert [each.split(",")[0] for each in reasons] == [
        "cards:A100: limit 2",
        "cards:H100: limit 2",
    ]
    binding = bind(api, gpus(4))
    assert models(binding) == ["A100", "A100", "H100", "H100"]
    api.release(binding)
    set_quota(api, {"cards:H100": 2})
    assert models(bind(api, gpus(3, model="H100,A100"))) == ["A100"] * 3


def test_a_member_gets_only_units_that_a_limit_counts(rig, api):
    add_hosts(rig, h=["h100"] * 2, a=["a100"])
    member = api.with_headers({"X-Roles": "member,reader", "X-Project-Id": "physics"})
    set_quota(api, {"cards:A100": 2, "self_service": True}, "physics")
    card, nic, h100 = (api.profile(each) for each in (gpus(), nics(), gpus(model="H100")))

    assert models(bind(member, device_profile_name=card)) == ["A100"]

    for profile, what in ((nic, "CUSTOM_PCI"), (h100, "PGPU of NVIDIA H100"), (card, "PGPU of")):
        reason = over_quota(member.try_bind(device_profile_name=profile))[0]
        assert reason.startswith(what)
        assert "no limit covers it" in reason
    manager = member.with_headers({**member.headers, "X-Roles": "manager,member,reader"})
    path = f"/v2/candidates?device_profile_name={h100}&project_id="
    assert "no limit covers it" in manager.get(f"{path}physics")["summary"]
    manager.expect(403, "GET", f"{path}other")
    assert api.get(f"{path}physics")["candidates"]
    bind(api, device_profile_name=h100, project_id="physics")
    set_quota(api, {"cards": 2}, "physics")
    assert "project physics: cards: limit 2, held 2" in api.get(f"{path}physics")["summary"]


def test_a_bind_that_loses_one_model_between_its_plan_and_its_claim_takes_the_other(rig, api):
    add_hosts(rig, h=["h100"] * 2, a=["a100"])
    set_quota(api, {"cards:H100": 1})
    either, h100 = api.profile(gpus(model="H100,A100")), api.profile(gpus(model="H100"))
    with rig.statements() as seen:
        api.release(bind(api, device_profile_name=either))
    reads_holdings = next(n for n, each in enumerate(seen) if "accel_usage" in each)

    def take_the_h100():
        with ThreadPoolExecutor(1) as other:
            other.submit(bind, api, device_profile_name=h100).result()

    with before_statement(rig, reads_holdings + 1, take_the_h100):
        binding = bind(api, device_profile_name=either)

    assert models(binding) == ["A100"]
    assert held(api)["cards:H100"] == 1


def test_an_adoption_is_refused_over_the_quota_and_counts_within_it(rig, api):
    rig.start_agent()
    binding = forget(rig, vgpu("simgpu-small"))

    set_quota(api, {"cards": 0.2}, "tenant")
    assert over_quota(adopt(api, binding, 409)) == ["cards: limit 0.2, held 0, asked 0.25"]
    set_quota(api, {"cards": 0.25}, "tenant")
    adopt(api, binding)
    assert held(api, "tenant") == {"cards": 0.25, "VGPU": 1}
