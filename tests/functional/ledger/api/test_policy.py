"""Who may do what."""

import pytest

from accel.api import policy
from accel.api.app import ROUTES
from tests.support.api import ARQS, bind_patch, new_uuid, vgpu
from tests.support.quotas import set_quota
from tests.support.tokens import holder, new_token, token_api

UUID = "5107a6c2-0000-4000-8000-000000000000"
ROLES = ("nobody", "reader", "member", "manager", "admin", "service")
GUARDED = [route for route in ROUTES if route.rule]


def expected(route, *, self_service=False):
    """Written from the manual's table, not from the rules."""
    noun = route.path.removeprefix("/v2").split("/")[1]
    if route.method == "GET":
        readers = {"reader", "member", "manager", "admin"}
        return {
            **dict.fromkeys(["accelerator_requests", "quotas", "usage"], readers),
            **dict.fromkeys(["device_profiles", "bitstreams"], readers | {"service"}),
            **dict.fromkeys(["bindings", "vans", "queue"], readers | {"service"}),
            **dict.fromkeys(["candidates", "metrics"], frozenset({"manager", "admin", "service"})),
            **dict.fromkeys(["history", "audit", "tokens"], frozenset({"admin"})),
            "fleet": readers if self_service else {"manager", "admin"},
        }.get(noun, {"manager", "admin"})
    if route.path == "/v2/vans/{uuid}/program" or (self_service and noun == "bindings"):
        return {"member", "manager", "admin", "service"}
    if route.path == "/v2/vans/{uuid}/attachment":
        return {"admin", "service"}
    return {
        "accelerator_requests": {"member", "manager", "admin", "service"},
        "candidates": {"member", "manager", "admin", "service"},
        **dict.fromkeys(
            ["bindings", "moves", "supply", "transfers"], frozenset({"admin", "service"})
        ),
    }.get(noun, {"admin"})


def as_role(api, role, project="a", **more):
    return api.with_headers({"X-Roles": role, "X-Project-Id": project, **more})


def send(api, route):
    names = {"uuid": UUID, "key": UUID, "name": "x", "again": UUID, "project": "x"}
    return api.send(route.method, route.path.format(**names))


def admitted(route, callers):
    """Return the roles that no policy refuses on a route."""
    replies = {role: send(api, route) for role, api in callers.items()}
    assert 401 not in {reply.status for reply in replies.values()}
    return {r for r, reply in replies.items() if reply.status != 403 or "Policy" not in reply.fault}


def test_only_discovery_and_health_are_public():
    assert {route.path for route in ROUTES if route.rule is None} == {
        "/",
        "/v2",
        "/healthcheck",
        "/openapi.json",
        "/ui",
    }
    assert {route.rule for route in ROUTES if route.rule} == policy.RULES.keys() - {
        policy.ALL_PROJECTS,
        policy.FOR_PROJECT,
        policy.SELF_SERVICE,
        "accel:fleet:get_own",
        "accel:metrics:all_projects",
    }


def test_every_route_with_every_role(api):
    """Known fault: a role tries a route that is not for it. The answer is 403."""
    system = {"X-Roles": "admin", "OpenStack-System-Scope": "all"}
    callers = {role: as_role(api, role) for role in ROLES}
    for route in GUARDED:
        assert admitted(route, callers) == expected(route), route
        assert send(api.with_headers(system), route).status == 403


def test_every_route_with_a_stored_token_of_every_role_and_self_service(rig):
    admin = token_api(rig)
    set_quota(admin, {"cards": 1, "self_service": True}, "a")
    callers = {role: holder(admin, new_token(admin, role, "a")) for role in ROLES[1:]}
    revoked = new_token(admin, "admin")
    admin.expect(204, "DELETE", f"/v2/tokens/{revoked['uuid']}")
    for route in GUARDED:
        assert admitted(route, callers) == expected(route, self_service=True), route
        assert send(holder(admin, revoked), route).status == 401


def test_no_route_shows_a_token_anything_of_another_project(rig):
    admin, project = token_api(rig), "rivals"
    set_quota(admin, {"cards": 9}, project)
    fields = {"device_profile_name": admin.profile(vgpu("simgpu-large")), "project_id": project}
    theirs = [rig.bind(duration=1, **fields)]
    van, guest = theirs[0]["vans"][0]["uuid"], {"hypervisor": "libvirt", "guest": project}
    admin.expect(204, "PUT", f"/v2/vans/{van}/attachment", guest)
    while theirs[-1]["state"] != "Queued":
        theirs.append(admin.try_bind(queue=True, **fields).json)
    rig.advance(5)
    secrets = {project, *(each[key] for each in theirs for key in ("uuid", "instance_uuid"))}
    named = {"name": "one", "project": project, "key": "x", "again": "x"}
    known = [van, theirs[0]["uuid"], theirs[0]["arqs"][0]["uuid"], theirs[-1]["uuid"]]
    known.append(theirs[0]["vans"][0]["deployable_uuid"])
    paths = {r.path.format(uuid=u, **named) for r in GUARDED if r.method == "GET" for u in known}
    paths.add(f"/v2/candidates?device_profile_name={fields['device_profile_name']}")
    paths.add("/v2/usage?by=project,instance&format=csv")
    paths.add(f"/v2/usage?by=instance&project_id={project}")

    for role in ("reader", "manager"):
        caller = holder(admin, new_token(admin, role, "a"))
        for path in paths:
            shown = caller.send("GET", path).body.decode()
            assert not [each for each in secrets if each in shown and each not in path], path
    set_quota(admin, {"cards": 9, "self_service": True}, "a")
    refusal = holder(admin, new_token(admin, "member", "a")).try_bind(
        device_profile_name=fields["device_profile_name"]
    )
    assert refusal.json["code"] == "refused"
    assert not [each for each in secrets if each in refusal.fault]


def test_a_project_sees_and_changes_only_its_own(rig, api):
    """Known fault: one project reaches for another's requests. It sees and changes nothing."""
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
