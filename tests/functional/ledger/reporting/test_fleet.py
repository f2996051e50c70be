"""GET /v2/fleet"""

import json

import pytest

from accel.db.tables import deployables, devices
from tests.support import fleet, sample_fleet
from tests.support.api import vgpu
from tests.support.hardware import GPU
from tests.support.sample_fleet import FIFTH, FIRST, FOURTH, SECOND, THIRD, as_role


@pytest.fixture(scope="module")
def shown(open_rig):
    with open_rig(sample_fleet.CONFIG, hosts=()) as rig:
        yield rig.api, sample_fleet.build(rig)


def hosts(api):
    return api.get("/v2/fleet")["hosts"]


def parts(api):
    return {
        part["name"]: part
        for host in hosts(api)
        for card in host["cards"]
        for part in card["deployables"]
    }


def problems(api):
    return {(p["kind"], h["name"], p["address"]): p for h in hosts(api) for p in h["problems"]}


def states(part):
    return [unit["state"] for unit in part["units"]]


def test_free_units_are_those_that_the_deployables_show(shown):
    api, _ = shown
    assert {
        name: [(o["name"], o["free"], o["total"]) for o in part["offers"]]
        for name, part in parts(api).items()
    } == {
        part["name"]: [(o["name"], o["free"], o["total"]) for o in part["offers"]]
        for part in api.all("deployables")
    }


@pytest.mark.parametrize(
    ("name", "held", "vacancies", "free"),
    [
        (f"gpu-01_{FIRST}", ["ready"], 1, [1, 0]),
        (f"gpu-01_{FIFTH}", [], 4, [2, 4]),
        (f"gpu-01_{THIRD}", ["releasing", "ready", "ready"], 1, [0, 2]),
        (f"gpu-02_{SECOND}", ["withheld", "ready"], 2, [0, 2]),
        (f"gpu-02_{THIRD}", ["foreign"], 3, [0, 3]),
        (f"gpu-02_{FOURTH}", ["lost"], 1, [0, 0]),
        (f"gpu-03_{SECOND}", [], 4, [0, 0]),
        (f"mixed-01_{SECOND}", [], 4, [0, 0]),
        (f"fpga-01_{SECOND}", ["quarantined", "ready", "ready"], 1, [1, 0]),
        (f"fpga-01_{THIRD}", ["preparing", "preparing"], 2, [2, 0]),
    ],
)
def test_a_deployable_shows_what_it_holds_and_what_is_left(shown, name, held, vacancies, free):
    part = parts(shown[0])[name]
    assert (states(part), part["vacancies"]) == (held, vacancies)
    assert [offer["free"] for offer in sorted(part["offers"], key=lambda o: o["name"])] == free


def test_each_problem_is_placed_and_explained(shown):
    api, made = shown
    found = problems(api)
    assert found.keys() == {
        ("silent", "gpu-03", None),
        ("drained", "mixed-01", None),
        ("disabled", "mixed-01", THIRD),
        ("missing", "gpu-02", FOURTH),
        ("lost", "gpu-02", FOURTH),
        ("withheld", "gpu-02", SECOND),
        ("foreign", "gpu-02", THIRD),
        ("quarantined", "fpga-01", SECOND),
        ("failed", "gpu-01", FIFTH),
    }
    assert found["drained", "mixed-01", None]["detail"] == "new firmware"
    assert [host["name"] for host in hosts(api) if host["drained"] is True] == ["mixed-01"]
    failed = found["failed", "gpu-01", FIFTH]
    assert failed["van_uuid"] == made.failed["vans"][0]["uuid"]
    assert "Input/output error" in failed["detail"]
    for key in ("instance_uuid", "project_id", "device_profile_name"):
        assert failed[key] == made.failed[key]


def test_a_region_in_use_says_which_function_its_free_units_serve(shown):
    def served(api):
        found = parts(api)
        return [found[f"fpga-01_{address}"]["serves"] for address in (FIRST, THIRD, FIFTH)]

    assert served(shown[0]) == ["crypto", "gzip", None]
    assert served(as_role(shown[0], "manager")) == ["the loaded function", "gzip", None]


def test_a_manager_sees_other_projects_units_only_as_taken(shown):
    api, made = shown
    manager = as_role(api, "manager")
    secrets = ["payments", "crypto", "Input/output"]
    for binding in (made.theirs, made.quarantined, made.lost, made.failed):
        secrets += [binding["vans"][0]["uuid"]]
    secrets += [made.theirs["instance_uuid"], made.lost["instance_uuid"]]
    whole, confined = (json.dumps(hosts(each)) for each in (api, manager))

    assert [each for each in secrets if each in whole] == secrets
    assert [each for each in secrets if each in confined] == []
    seen = parts(manager)
    assert states(seen[f"fpga-01_{FIRST}"]) == ["taken"] * 3
    assert states(seen[f"gpu-02_{FOURTH}"]) == ["taken"]
    assert states(seen[f"fpga-01_{SECOND}"]) == ["quarantined", "ready", "ready"]
    assert seen[f"gpu-01_{FIRST}"]["units"][0]["instance_uuid"] == made.ours["instance_uuid"]
    assert {kind for kind, _, _ in problems(api).keys() - problems(manager)} == {"lost", "failed"}


def test_what_is_said_of_a_card_names_no_unit_to_a_manager(rig, api):
    van = rig.bind(vgpu("simgpu-small"))["vans"][0]["uuid"]
    with rig.ledger.database.engine.begin() as connection:
        connection.execute(devices.update().values(fault=f"mdev {van} hangs"))
        connection.execute(deployables.update().values(publication={"fault": f"{van} is odd"}))

    assert van in problems(api)["fault", "one", GPU]["detail"]
    assert van in problems(api)["unpublished", "one", GPU]["detail"]
    manager = as_role(api, "manager")
    assert problems(manager)["fault", "one", GPU]["detail"] == "mdev (hidden) hangs"
    assert van not in json.dumps(hosts(manager))


def test_a_policy_that_hides_vans_hides_them_on_the_map(open_rig, tmp_path):
    (tmp_path / "rules.yaml").write_text('"accel:van:get_all": "!"\n')
    with open_rig(f"[oslo_policy]\npolicy_file = {tmp_path}/rules.yaml\n") as rig:
        rig.bind(vgpu("simgpu-small"))
        (unit,) = parts(rig.api)[f"one_{GPU}"]["units"]
    assert unit == {"state": "taken", "offer": "simgpu-small", "position": None}


def test_a_failed_bind_is_shown_for_an_hour_though_its_request_is_gone(rig, api, hardware):
    with hardware.fault("*/create", "fail"):
        rig.release(rig.bind(vgpu("simgpu-small"), expect="BindFailed"))
    rig.release(rig.bind(vgpu("simgpu-small")))

    rig.seconds += 3500
    assert [p["kind"] for p in hosts(api)[0]["problems"]] == ["silent", "failed"]
    rig.seconds += 200
    assert [p["kind"] for p in hosts(api)[0]["problems"]] == ["silent"]


def test_a_page_takes_eight_statements_whatever_its_size(open_rig):
    with open_rig(hosts=()) as rig:
        fleet.build(rig, 103)
        for limit in (2, 100):
            with rig.statements() as seen:
                first = rig.api.get(f"/v2/fleet?limit={limit}")
            assert (len(first["hosts"]), len(seen)) == (limit, 8)
        second = rig.api.get(first["next"])
        assert "next" not in second
        assert len({host["name"] for host in first["hosts"] + second["hosts"]}) == 103
        assert "limit" in rig.api.expect(400, "GET", "/v2/fleet?limit=101").fault


def test_a_deployable_that_its_driver_closes_keeps_its_empty_places(rig, api):
    with rig.ledger.database.engine.begin() as connection:
        for row in connection.execute(deployables.select()).all():
            change = deployables.update().where(deployables.c.id == row.id)
            connection.execute(change.values(shape=row.shape | {"closed": "it is too hot"}))

    part = parts(api)[f"one_{GPU}"]
    assert (part["vacancies"], [offer["free"] for offer in part["offers"]]) == (4, [0, 0])
    assert problems(api)["closed", "one", GPU]["detail"] == part["unavailable"] == "it is too hot"
