"""GET /v2/fleet, at a site whose projects share cards."""

import json

import pytest

from accel.api.controllers.sharing import fleet as fleet_controller
from tests.support import shared_fleet
from tests.support.quotas import set_quota
from tests.support.sample_fleet import SMALL, as_role
from tests.support.shared_fleet import MARKUP


@pytest.fixture(scope="module")
def shown(open_rig):
    with open_rig(hosts=()) as rig:
        yield rig, shared_fleet.build(rig)


def uuids(*bindings):
    return [each["uuid"] for each in bindings]


def problems(reply, kind):
    return [each for host in reply["hosts"] for each in host["problems"] if each["kind"] == kind]


@pytest.mark.short
def test_an_admin_sees_every_project_with_the_queue_and_the_leases(shown):
    rig, made = shown
    reply = rig.api.get("/v2/fleet")
    sharing = reply["sharing"]

    assert [
        (p["project_id"], p["limits"].get("cards"), p["held"]) for p in sharing["projects"]
    ] == [
        (MARKUP, 0.1, {"cards": 0.25, "VGPU": 1}),
        ("vision", 2, {"cards": 0.5, "VGPU": 2}),
        ("payments", None, {"cards": 0.25, "VGPU": 1}),
    ]
    assert sharing["queue"] == rig.api.all("queue")
    assert uuids(*sharing["leases"]) == uuids(made.our_overdue, made.their_overdue, made.our_lease)
    assert sharing["totals"] == {"projects": 3, "queue": 2, "leases": 3, "overdue": 2}
    ours, theirs = (each["detail"] for each in problems(reply, "overdue"))
    assert made.our_overdue["uuid"] in ours
    assert "vm-of-payments" in theirs


def test_a_card_that_is_held_back_has_nothing_free_and_says_why(shown):
    reply = shown[0].api.get("/v2/fleet")
    holds = [each["held_back"] for each in reply["sharing"]["queue"] if each["held_back"]]
    held = {address for hold in holds for address in hold["addresses"]}

    assert 0 < len(held) < 3
    assert {each["address"] for each in problems(reply, "held_back")} == held
    for card in reply["hosts"][0]["cards"]:
        (part,) = card["deployables"]
        is_free = any(offer["free"] for offer in part["offers"])
        assert is_free == (part["unavailable"] is None) == (card["address"] not in held)


@pytest.mark.parametrize(("role", "hosts"), [("reader", 0), ("member", 0), ("manager", 1)])
def test_other_roles_see_only_their_own_project(shown, role, hosts):
    rig, made = shown
    reply = as_role(rig.api, role).get("/v2/fleet")
    sharing, secrets = reply["sharing"], shared_fleet.secrets_of_others(made)

    assert (len(reply["hosts"]), reply.get("hosts_hidden", False)) == (hosts, not hosts)
    assert len(problems(reply, "overdue")) == hosts
    projects = [{**each, "unmatched": []} for each in sharing["projects"]]
    assert projects == [rig.api.get("/v2/quotas/vision")]
    assert uuids(*sharing["queue"]) == uuids(made.our_request)
    assert uuids(*sharing["leases"]) == uuids(made.our_overdue, made.our_lease)
    assert sharing["totals"] == {"projects": 1, "queue": 1, "leases": 2, "overdue": 1}
    assert [each for each in secrets if each in json.dumps(reply)] == []


def test_only_those_who_may_ask_for_candidates_are_told_what_fills_the_cards(shown):
    rig, made = shown

    def reasons(api):
        listed = [*api.all("queue"), *api.get("/v2/fleet")["sharing"]["queue"]]
        ours = [each for each in listed if each["uuid"] == made.our_request["uuid"]]
        return [each["reason"] for each in (*ours, api.binding(made.our_request))]

    assert ["No host has room for it now: " in each for each in reasons(rig.api)] == [True] * 3
    told = reasons(as_role(rig.api, "reader"))
    assert [each.endswith("No host has room for it now.") for each in told] == [True] * 3


def test_long_lists_are_cut_and_still_counted(shown, monkeypatch):
    whole = shown[0].api.get("/v2/fleet")["sharing"]
    monkeypatch.setattr(fleet_controller, "MAX_ROWS", 1)

    cut = shown[0].api.get("/v2/fleet")["sharing"]

    assert cut == whole | {name: whole[name][:1] for name in ("projects", "queue", "leases")}


def test_only_the_first_page_has_the_sharing(rig, api):
    rig.start_agent("two")
    set_quota(api, {"cards": 1})
    first = api.get("/v2/fleet?limit=1")
    assert ("sharing" in first, "sharing" in api.get(first["next"])) == (True, False)


@pytest.mark.short
def test_a_site_that_shares_nothing_has_the_map_only_for_managers(rig, api):
    member = as_role(api, "member")
    rig.bind(SMALL, project_id="vision")
    rig.release(rig.bind(SMALL, duration=60))
    assert list(api.get("/v2/fleet")) == ["hosts"]
    assert "accel:fleet:get" in member.expect(403, "GET", "/v2/fleet").fault

    rig.bind(SMALL, duration=60)

    (project,) = member.get("/v2/fleet")["sharing"]["projects"]
    assert project == {"project_id": "vision", "limits": {}, "held": {"cards": 0.25, "VGPU": 1}}
    (idle,) = as_role(api, "member", "idle").get("/v2/fleet")["sharing"]["projects"]
    assert idle == {"project_id": "idle", "limits": {}, "held": {"cards": 0}}


def test_a_policy_that_hides_a_list_hides_it_on_the_map(open_rig, tmp_path):
    rules = [f"accel:{noun}:get_all" for noun in ("quota", "queue", "binding")]
    file = tmp_path / "rules.yaml"
    file.write_text(json.dumps(dict.fromkeys(rules, "role:admin") | {"accel:fleet:get_own": "!"}))
    with open_rig(f"[oslo_policy]\npolicy_file = {file}\n", hosts=()) as rig:
        shared_fleet.build(rig)
        as_role(rig.api, "member").expect(403, "GET", "/v2/fleet")
        reply = as_role(rig.api, "manager").get("/v2/fleet")
    assert not any(reply["sharing"].pop("totals").values())
    assert reply["sharing"] == {"projects": [], "queue": [], "leases": []}
    assert problems(reply, "overdue") == []
