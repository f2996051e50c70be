"""/v2/usage, and the events that start and end a unit's usage."""

import csv
import io
from urllib.parse import quote

import pytest

from accel.ledger.allocation import ownership
from accel.ledger.reporting import usage as usage_report
from accel.model.messages import Apply
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, PAC
from tests.support.usage import ALWAYS, usage, usage_of_next_hour

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
REGION = {"resources:FPGA": "1"}
HOUR = 3600


def wait(rig, hours):
    rig.advance(int(hours * HOUR), step=int(hours * HOUR))


@pytest.fixture(scope="module")
def january(open_rig):
    """From midnight on the first, red has half a GPU for 2 hours. From 1:00 blue has an FPGA and a
    quarter of the GPU. It is now 4:00."""
    with open_rig() as rig:
        red = rig.bind(vgpu("simgpu-small", 2), project_id="red")
        wait(rig, 1)
        blue = rig.bind(SMALL, project_id="blue")
        rig.bind(REGION, on=PAC, instance_uuid=blue["instance_uuid"])
        wait(rig, 1)
        rig.release(red)
        wait(rig, 2)
        yield rig.api, red["instance_uuid"], blue["instance_uuid"]


@pytest.mark.short
def test_usage_adds_up_by_project_model_and_instance(january):
    api, red, blue = january

    assert api.get("/v2/usage") == {
        "from": "2030-01-01T00:00:00+00:00",
        "to": "2030-01-01T04:00:00+00:00",
        "usage": [
            {"project_id": "blue", "card_hours": 3.75, "unit_hours": 6},
            {"project_id": "red", "card_hours": 1, "unit_hours": 4},
        ],
    }
    assert usage(api, "model") == {"FPGA": (3, 3), "VGPU": (1.75, 7)}
    assert usage(api, "instance") == {red: (1, 4), blue: (3.75, 6)}
    assert usage(api, "model,project&by=instance,model") == {
        f"FPGA blue {blue}": (3, 3),
        f"VGPU blue {blue}": (0.75, 3),
        f"VGPU red {red}": (1, 4),
    }
    assert usage(api, "model&project_id=red") == {"VGPU": (1, 4)}


@pytest.mark.short
@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ("from=2030-01-01T00:30&to=2030-01-01T01:30Z", {"blue": (0.625, 1), "red": (0.5, 2)}),
        ("from=2030-01-01T04:00%2B02:00&to=2029-12-31T22:00-05:00", {"blue": (1.25, 2)}),
        ("to=2030-01-01T01:00:00", {"red": (0.5, 2)}),
        ("from=2030-01-01T03:00&to=9999-12-31", {"blue": (1.25, 2)}),
        ("to=2031-01-01", {"blue": (3.75, 6), "red": (1, 4)}),
        ("from=2030-01-02&to=2030-01-03", {}),
        ("from=0001-01-01&to=2030-01-01", {}),
        ("to=0001-01-01", {}),
    ],
)
def test_only_the_part_in_the_period_that_has_passed_counts(january, period, expected):
    assert usage(january[0], period=period) == expected


def test_the_period_that_ends_a_month_is_that_month(january):
    assert january[0].get("/v2/usage?to=2030-01-01")["from"] == "2029-12-01T00:00:00+00:00"


@pytest.mark.parametrize(
    ("query", "says"),
    [
        ("from=yesterday", "from: 'yesterday' is not a date"),
        ("to=2030-02-30", "to: '2030-02-30' is not a date"),
        ("to=2030-01-01T00:00:00+02:00", "%2B"),
        ("from=0001-01-01T00:00%2B05:00", "from: "),
        ("from=2030-01-01&from=2030-01-02", "from: "),
        ("from=2030-01-02&to=2030-01-01", "from: 2030-01-02T00:00:00+00:00 is after to"),
        ("from=2031-01-01", "is after the present"),
        ("by=project,host", "by[1]: Input should be 'project', 'model' or 'instance'"),
        ("by=", "by: "),
        ("format=xml", "format: "),
        ("by=instance&marker=7", "marker: "),
        ("by=instance&format=csv&limit=5", "limit: only usage by instance, as JSON"),
    ],
)
def test_a_bad_query_is_refused_by_name(january, query, says):
    assert says in january[0].expect(400, "GET", f"/v2/usage?{query}").fault


@pytest.mark.parametrize("roles", ["reader", "reader,service"])
def test_a_tenant_sees_only_its_own_project(january, roles):
    api, red, _ = january
    tenant = api.with_headers({"X-Roles": roles, "X-Project-Id": "red"})

    assert usage(tenant, "project,instance") == {f"red {red}": (1, 4)}
    assert usage(tenant, "model") == {"VGPU": (1, 4)}
    assert usage(tenant, "project&project_id=blue") == {}
    assert b"blue" not in tenant.expect(200, "GET", "/v2/usage?format=csv").body


@pytest.mark.short
def test_instances_come_in_pages_of_one_period_and_other_reports_have_a_limit(rig, monkeypatch):
    instances = sorted(rig.bind(SMALL)["instance_uuid"] for _ in range(3))
    rig.bind(REGION, on=PAC, instance_uuid=instances[1])
    wait(rig, 1)
    whole = rig.api.get("/v2/usage?by=instance,model")["usage"]

    first = rig.api.get("/v2/usage?by=instance,model&limit=2")
    rig.seconds += HOUR
    second = rig.api.get(first["next"].removeprefix("http://localhost"))

    assert (first["usage"], second["usage"], "next" in second) == (whole[:3], whole[3:], False)
    monkeypatch.setattr(usage_report, "MAX_LINES", 3)
    refusal = rig.api.expect(400, "GET", "/v2/usage?by=instance,model&format=csv")
    assert "over 3 lines; ask for a shorter period" in refusal.fault


@pytest.mark.short
def test_names_stay_text_in_csv(rig):
    names = ['=HYPERLINK("a","b")', "\uff20SUM(1)", "-1", 'é,"x\u2028y']
    for name in names:
        rig.bind(SMALL, project_id=name)
    wait(rig, 1)

    reply = rig.api.expect(200, "GET", "/v2/usage?format=csv")

    assert reply.headers["Content-Type"] == "text/csv; charset=utf-8"
    header, *rows = csv.reader(io.StringIO(reply.body.decode()))
    assert header == ["project_id", "card_hours", "unit_hours"]
    shown = ["'-1", '\'=HYPERLINK("a","b")', 'é,"x\\u2028y', "'\uff20SUM(1)"]
    assert rows == [[name, "0.250000", "1.000000"] for name in shown]
    assert usage(rig.api, f"project&project_id={quote(names[0])}") == {names[0]: (0.25, 1)}


@pytest.mark.short
def test_a_withheld_unit_counts_until_its_host_is_forgotten_and_usage_outlives_all(rig, hardware):
    binding = rig.bind(LARGE, project_id="red")
    wait(rig, 1)
    with hardware.held(binding["vans"][0]["uuid"]):
        rig.release(binding)
        rig.stop_agent()
        wait(rig, 1)
        rig.api.expect(204, "DELETE", "/v2/hosts/one")
    rig.advance(400 * 24 * HOUR, step=40 * 24 * HOUR)
    rig.run("pruning")

    assert rig.api.all("history", f"instance={binding['instance_uuid']}") == []
    assert usage(rig.api, "project,model") == {"red VGPU": (1, 2)}


def test_a_server_whose_project_is_corrected_counts_for_the_right_one_from_then_on(rig, api):
    (arq,), server = api.arqs(LARGE), new_uuid()
    api.expect(202, "PATCH", ARQS, {arq: bind_patch(api.deployable(GPU), server)})
    rig.settle()
    wait(rig, 1)
    rig.ledger.write(ownership.reassign_nova_arqs, server, "red")
    wait(rig, 2)

    assert usage(api) == {"admin-project": (0.5, 1), "red": (1, 2)}


def test_a_unit_that_failed_or_is_being_cleaned_does_not_count(rig, hardware):
    hardware.fail_next_load()
    rig.bind(function("gzip"), on=PAC, expect="BindFailed")
    quarantined, releasing = rig.bind(SMALL), rig.bind(SMALL)
    with hardware.fault("*/remove", "fail"):
        rig.release(quarantined)
    with rig.losing(Apply):
        rig.release(releasing)

    assert [van["state"] for van in rig.api.all("vans")] == ["Quarantined", "Releasing"]
    assert usage_of_next_hour(rig) == {}


@pytest.mark.short
def test_a_clock_that_is_set_back_gives_no_negative_hours(rig):
    wait(rig, 5)
    ended, _ = rig.bind(SMALL, project_id="red"), rig.bind(SMALL, project_id="blue")
    rig.seconds -= 2 * HOUR
    rig.release(ended)
    assert usage(rig.api, period=f"{ALWAYS}&to=2031-01-01") == {}

    rig.seconds += 3 * HOUR
    assert usage(rig.api) == {"blue": (0.25, 1), "red": (0, 0)}


def test_a_restored_database_ends_what_was_released_and_starts_what_is_adopted(rig, api):
    released, profile = rig.bind(SMALL, project_id="red"), api.profile(SMALL)
    backup = rig.dump()
    rig.release(released)
    unowned = rig.bind(device_profile_name=profile, project_id="blue")
    rig.restore(backup)
    rig.advance(10)
    assert usage_of_next_hour(rig) == {}

    adoption = {"van_uuids": [unowned["vans"][0]["uuid"]], "instance_uuid": new_uuid()}
    adoption |= {"device_profile_name": profile, "project_id": "blue"}
    api.expect(200, "POST", "/v2/adoptions", adoption)
    assert usage_of_next_hour(rig) == {"blue": (0.25, 1)}


def test_a_bind_that_is_given_up_on_a_silent_host_ends(rig):
    rig.stop_agent()
    binding = rig.api.try_bind(vgpu("simgpu-small", 2), project_id="red").json
    assert usage_of_next_hour(rig) == {"red": (0.5, 2)}

    rig.advance(600, step=100)

    assert (rig.api.binding(binding)["state"], usage_of_next_hour(rig)) == ("BindFailed", {})
