"""/v2/candidates: where a profile fits, why not elsewhere, and scores for Nova."""

import pytest

from accel.ledger.scheduling import candidates
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.machine import Machine
from tests.support import fleet
from tests.support.api import function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
PATH = "/v2/candidates"


def explain(api, *groups, query=""):
    return api.get(f"{PATH}?device_profile_name={api.profile(*groups)}&{query}")


@pytest.mark.short
def test_the_rest_of_the_fleet_is_counted_by_reason(rig, api, monkeypatch):
    rig.start_agent("two", fleet.machine("simgpu", "simgpu", "simgpu", "other"))
    rig.start_agent("quiet", fleet.machine("simgpu", "simgpu"))
    rig.stop_agent("quiet")
    rig.advance(60, step=30)
    rig.bind(vgpu("simgpu-small", 4), SMALL, vgpu("simgpu-large", 2), hostname="two")
    fleet.copy(rig, 5)
    api.expect(204, "POST", f"/v2/devices/{api.deployable(f'one_{GPU}')['device_uuid']}/disable")
    profile = api.profile(LARGE)
    before = rig.dump()

    found = api.get(f"{PATH}?device_profile_name={profile}&limit=3")

    assert rig.dump() == before
    assert [each["score"] for each in found["candidates"]] == [1, 1, 1]
    (group,) = found["groups"]
    assert (group["room"], group["offered"]) == (5, {"blank": 5})
    assert {(r["cause"], r["count"], r["message"]) for r in group["reasons"]} == {
        ("mode", 12, "12 cards are in mode SIM-4Q"),
        ("full", 6, "6 cards are full"),
        ("traits", 6, "6 cards lack CUSTOM_MDEV_SIMGPU_LARGE"),
        ("disabled", 1, "1 card is disabled"),
        ("silent", 6, "6 hosts are silent"),
    }
    assert found["summary"].startswith("12 cards are in mode SIM-4Q; ")
    assert explain(api, LARGE, query="hostname=quiet")["summary"] == "1 host is silent"
    assert (
        api.try_bind(device_profile_name=profile).json["hostname"]
        == (found["candidates"][0]["hostname"])
    )

    monkeypatch.setattr(candidates, "MAX_BUCKETS", 1)
    assert "devices are in states too rare" in explain(api, LARGE)["summary"]


def test_a_profile_that_nothing_meets_today_is_accepted_and_explained(rig, api):
    def why(*groups, query=""):
        found = explain(api, *groups, query=query)
        assert found["candidates"] == []
        return found["summary"]

    assert why({"resources:CUSTOM_QAT": "1"}) == "no device offers CUSTOM_QAT"
    assert why(vgpu("simgpu-small", 5)) == "1 card has room for fewer than 5 units"
    assert why(function("gzip"), vgpu("huge")) == "group 1: 1 card lacks CUSTOM_MDEV_HUGE"
    assert why(SMALL, LARGE) == "no host has room for all its groups"
    assert "unwritten" in why(function("unwritten"))
    for region in (PAC, OFS):
        rig.bind(function("gzip"), on=region)
    assert "2 regions run another bitstream" in why(function("crypto"))
    api.expect(404, "GET", f"{PATH}?device_profile_name=absent")
    api.expect(404, "GET", f"{PATH}?device_profile_name={api.profile(SMALL)}&hostname=absent")


def test_the_host_with_the_function_loaded_comes_first(rig, api):
    rig.start_agent("two")
    rig.release(rig.bind(function("gzip"), on=f"two_{OFS}"))

    best, other = explain(api, function("gzip"))["candidates"]

    assert (best["hostname"], best["score"], other["hostname"]) == ("two", 1, "one")
    assert other["score"] < 0.5
    assert [(u["deployable_name"], u["programs"]) for u in best["units"]] == [(f"two_{OFS}", False)]
    assert other["units"][0]["programs"]


@pytest.mark.short
def test_allocations_are_scored_as_a_binding_would_rank_them(rig, api):
    far = "0000:81:00.0"
    rig.start_agent("two", Machine([Gpu(address=GPU), Gpu(address=far, numa_node=1)]))
    rig.release(rig.bind(function("gzip"), on=f"one_{OFS}"))
    rig.bind(LARGE, on=f"one_{GPU}")
    rp = {each["name"]: each["rp_uuid"] for each in api.all("deployables")}

    def scores(groups, *allocations):
        body = {
            "device_profile_names": [api.profile(group) for group in groups],
            "allocations": [[rp.get(name) or new_uuid() for name in each] for each in allocations],
        }
        return api.expect(200, "POST", PATH, body).json["scores"]

    blank, loaded, absent = scores([function("gzip")], [f"one_{PAC}"], [f"one_{OFS}"], ["absent"])
    assert (absent, loaded) == (0, 1)
    # With the weigher's default multiplier of 30, this costs the 27 that the manual gives.
    assert blank == pytest.approx(0.1096, abs=1e-4)
    in_mode, idle = scores([LARGE], [f"one_{GPU}"], [f"two_{GPU}"])
    # And opening one of two idle cards costs 8, so programming outweighs it.
    assert (in_mode, idle) == (1, pytest.approx(0.7347, abs=1e-4))
    assert scores([SMALL], [f"one_{GPU}"], [f"two_{GPU}"]) == [0, 1]
    together, apart = scores([SMALL, SMALL], [f"two_{GPU}"] * 2, [f"two_{GPU}", f"two_{far}"])
    assert together > apart
    assert scores([SMALL, LARGE], [f"two_{GPU}"] * 2, [f"two_{GPU}", f"two_{far}"]) == [0, 1]


def test_a_tenant_gets_scores_only_through_nova(api):
    body = {"device_profile_names": [api.profile(SMALL)], "allocations": [[new_uuid()]]}
    member = api.with_headers({"X-Roles": "member", "X-Project-Id": "a"})

    assert "service token" in member.expect(403, "POST", PATH, body).fault
    member.expect(200, "POST", PATH, body, {"X-Service-Roles": "service"})
    assert "as many providers" in api.expect(400, "POST", PATH, body | {"allocations": [[]]}).fault
