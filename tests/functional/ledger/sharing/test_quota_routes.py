"""Setting, showing and deleting quotas."""

import pytest

from tests.support.quotas import set_quota

PATH = "/v2/quotas/physics"
BAD_LIMITS = [
    ({"card": 1}, "Did you mean cards?"),
    ({"pgpu": 1}, "Did you mean PGPU?"),
    ({"MIG": 1}, "Did you mean CUSTOM_MIG?"),
    ({"resources:VGPU": 1}, "Did you mean VGPU?"),
    ({"H100": 1}, "Did you mean cards:H100?"),
    ({"gpus:H100": 1}, "Did you mean cards:H100?"),
    ({"max-duration": 1}, "Did you mean max_duration?"),
    ({"colour": None}, "max_duration or self_service."),
    ({"cards:": 1}, "models are one or more names"),
    ({"cards:H*": 1}, "takes no wildcard"),
    ({"cards:H100": 1, "cards:h100": 2}, "the same key as 'cards:H100'"),
    ({"cards": -1}, "not -1; for no limit, remove the key"),
    ({"cards": "4"}, "a limit is a number from 0"),
    ({"cards": True}, "not True"),
    ({"cards": 10**400}, "a limit is a number from 0"),
    ({"cards": [1]}, "not [1]"),
    ({"PGPU": 1.5}, "a whole number"),
    ({"max_duration": 0}, "whole number of seconds from 1"),
    ({"max_duration": 1.5}, "whole number of seconds from 1"),
    ({"self_service": 1}, "true or false"),
]


@pytest.fixture
def api(open_rig):
    with open_rig(hosts=()) as rig:
        yield rig.api


def test_put_replaces_patch_merges_and_each_change_is_in_the_history(api):
    def change(method, limits):
        return api.expect(200, method, PATH, {"limits": limits}).json["limits"]

    first = {"cards": 4, "cards:H100": 1.5, "max_duration": 60, "self_service": True}
    assert change("PATCH", first) == change("PUT", first) == first
    merged = change("PATCH", {"cards:h100": 2, "cards": None, "self_service": False, "PGPU": 0})
    assert merged == {"PGPU": 0, "cards:h100": 2, "max_duration": 60}
    assert change("PUT", {"GPU": 1}) == {"GPU": 1}
    shown = {"project_id": "physics", "limits": {"GPU": 1}, "held": {"cards": 0, "GPU": 0}}
    assert api.get(PATH) == {**shown, "unmatched": ["GPU"]}

    api.expect(204, "DELETE", PATH)

    for method in ("GET", "DELETE"):
        assert api.expect(404, method, PATH).fault == "Project physics has no quota."
    assert [(e["event"], e["project_id"], e["detail"]) for e in api.all("history")] == [
        ("quota.set", "physics", "cards=4 cards:H100=1.5 max_duration=60 self_service=true"),
        ("quota.set", "physics", "PGPU=0 cards:h100=2 max_duration=60"),
        ("quota.set", "physics", "GPU=1"),
        ("quota.deleted", "physics", None),
    ]


def test_a_bad_key_or_amount_is_refused_by_name_and_changes_nothing(api):
    before = set_quota(api, {"FPGA": 1}, "physics")

    for limits, words in BAD_LIMITS:
        fault = api.expect(400, "PATCH", PATH, {"limits": {"FPGA": 2, **limits}}).fault
        assert fault.startswith(f"limits[{[*limits][-1]!r}]: ")
        assert words in fault
    many = {f"CUSTOM_{number}": 1 for number in range(64)}
    assert "64 limits, not 65" in api.expect(400, "PATCH", PATH, {"limits": many}).fault
    assert api.get(PATH) == before


def test_quotas_are_paged_and_a_reader_sees_only_its_own(api):
    for project in ("physics", "Physics", "%C3%A9%27%25%252F"):
        set_quota(api, {"cards": 1}, project)
    reader = api.with_headers({"X-Roles": "reader", "X-Project-Id": "physics"})

    first = api.get("/v2/quotas?limit=2")
    rest = api.get(first["next"].removeprefix("http://localhost"))

    names = [each["project_id"] for each in first["quotas"] + rest["quotas"]]
    assert names == ["physics", "Physics", "é'%/"]
    assert reader.all("quotas") == [reader.get(PATH)]
    reader.expect(404, "GET", "/v2/quotas/Physics")
    api.expect(400, "GET", "/v2/quotas?marker=00000000-0000-0000-0000-000000000000")
