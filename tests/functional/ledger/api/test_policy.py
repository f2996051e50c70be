"""Who may do what."""

import pytest

from accel.api import policy
from accel.api.app import ROUTES
from tests.support.api import ARQS, bind_patch, new_uuid, vgpu

UUID = "5107a6c2-0000-4000-8000-000000000000"
ROLES = ("nobody", "reader", "member", "manager", "admin", "service")


def expected(route):
    """Written from the manual's table, not from the rules."""
    noun = route.path.removeprefix("/v2").split("/")[1]
    if route.method == "GET":
        readers = {"reader", "member", "manager", "admin"}
        return {
            **dict.fromkeys(["device_profiles", "accelerator_requests"], readers),
            **dict.fromkeys(["bindings", "vans", "bitstreams"], readers | {"service"}),
            **dict.fromkeys(["candidates", "metrics"], frozenset({"manager", "admin", "service"})),
            "history": {"admin"},
            "audit": {"admin"},
        }.get(noun, {"manager", "admin"})
    if route.path == "/v2/vans/{uuid}/program":
        return {"member", "manager", "admin", "service"}
    if route.path == "/v2/vans/{uuid}/attachment":
        return {"admin", "service"}
    return {
        "accelerator_requests": {"member", "manager", "admin", "service"},
        "candidates": {"member", "manager", "admin", "service"},
        **dict.fromkeys(["bindings", "moves", "supply"], frozenset({"admin", "service"})),
    }.get(noun, {"admin"})


def as_role(api, role, project="a", **more):
    return api.with_headers({"X-Roles": role, "X-Project-Id": project, **more})


def send(api, route):
    return api.send(route.method, route.path.format(uuid=UUID, key=UUID, name="x", again=UUID))


def test_only_discovery_and_health_are_public():
    assert {route.path for route in ROUTES if route.rule is None} == {
        "/",
        "/v2",
        "/healthcheck",
        "/openapi.json",
        "/ui",
    }
    assert {route.rule for route in ROUTES if route.rule} == policy.RULES.keys() - {
        policy.ALL_PROJECTS
    }


def test_every_route_with_every_role(api):
    system = {"X-Roles": "admin", "OpenStack-System-Scope": "all"}
    for route in filter(lambda route: route.rule, ROUTES):
        replies = {role: send(as_role(api, role), route) for role in ROLES}
        refused = {
            r for r, reply in replies.items() if reply.status == 403 and "Policy" in reply.fault
        }
        assert set(ROLES) - refused == expected(route), route
        assert send(api.with_headers(system), route).status == 403


def test_a_project_sees_and_changes_only_its_own(rig, api):
    profile = api.profile(vgpu("simgpu-small"))
    owner, other = (as_role(api, "member,service", project) for project in "ab")
    binding = owner.try_bind(device_profile_name=profile).json
    (spare,) = owner.expect(201, "POST", ARQS, {"device_profile_name": profile}).json["arqs"]
    rig.settle()
    instance, before = binding["instance_uuid"], rig.dump()

    for name, uuid in {
        "accelerator_requests": spare["uuid"],
        "bindings": binding["uuid"],
        "vans": binding["vans"][0]["uuid"],
    }.items():
        assert owner.get(f"/v2/{name}/{uuid}")["project_id"] == "a"
        assert other.all(name) == other.all(name, f"instance={instance}") == []
        other.expect(404, "GET", f"/v2/{name}/{uuid}")
        other.expect(400, "GET", f"/v2/{name}?marker={uuid}")
    other.expect(404, "DELETE", f"{ARQS}/{spare['uuid']}")
    other.expect(404, "DELETE", f"/v2/bindings/{binding['uuid']}")
    other.expect(204, "DELETE", f"/v2/bindings?instance={instance}")
    repeat = {"uuid": binding["uuid"], "instance_uuid": instance, "device_profile_name": profile}
    assert other.try_bind(**repeat).status == 409
    steal = {spare["uuid"]: bind_patch(api.deployable("FakeDevice"), new_uuid())}
    other.expect(404, "PATCH", ARQS, steal, {"X-Service-Roles": "service"})
    assert rig.dump() == before


def test_a_service_token_finds_an_instances_requests_in_any_project(rig, api):
    instance = rig.bind(vgpu("simgpu-small"))["instance_uuid"]
    nova = as_role(api, "member", **{"X-Service-Roles": "service"})

    assert nova.all("accelerator_requests") == []
    assert len(nova.all("accelerator_requests", f"instance={instance}")) == 1
    nova.expect(204, "DELETE", f"{ARQS}?instance={instance}")
    assert api.all("accelerator_requests") == []


def test_a_policy_file_overrides_the_defaults(open_rig, tmp_path):
    file = tmp_path / "rules.yaml"
    file.write_text(
        '"cyborg:device:get_all": "rule:project_reader_api"\n"cyborg:arq:get_all": "!"\n'
    )
    with open_rig(f"[oslo_policy]\npolicy_file = {file}\n") as rig:
        assert as_role(rig.api, "reader").all("devices")
        rig.api.expect(403, "GET", ARQS)


@pytest.mark.parametrize(("enforced", "status"), [("true", 403), ("false", 200)])
def test_the_legacy_defaults_can_be_kept(open_rig, enforced, status):
    with open_rig(f"[oslo_policy]\nenforce_new_defaults = {enforced}\n") as rig:
        as_role(rig.api, "nobody").expect(status, "GET", ARQS)
        as_role(rig.api, "nobody").expect(403, "GET", "/v2/devices")
