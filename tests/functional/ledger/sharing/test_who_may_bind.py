"""Services bind for other projects, and members for themselves."""

import pytest

from tests.support.api import ARQS, bind_patch, new_uuid, vgpu
from tests.support.queue import conduct, states
from tests.support.quotas import held, over_quota, set_quota

BINDINGS = "/v2/bindings"
GUEST = {"hypervisor": "libvirt", "guest": "web"}
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
SELF_SERVICE = {"VGPU": 4, "self_service": True}


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=("one", "two")) as rig:
        body = [{"name": "small", "groups": [vgpu("simgpu-small")]}]
        rig.api.expect(201, "POST", "/v2/device_profiles", body)
        set_quota(rig.api, SELF_SERVICE, "red")
        yield rig


def caller(rig, role, project, **more):
    return rig.api.with_headers({"X-Roles": role, "X-Project-Id": project, **more})


def try_bind(api, **fields):
    return api.try_bind(device_profile_name="small", **fields)


def bind(rig, api, **fields):
    reply = try_bind(api, **fields)
    assert reply.status == 202, reply.body
    rig.settle()
    return api.binding(reply.json)


def test_a_service_manages_what_it_bound_for_a_project(rig):
    service, reader = caller(rig, "service", "ops"), caller(rig, "reader", "blue")
    fields = {"uuid": new_uuid(), "instance_uuid": new_uuid(), "project_id": "blue"}
    binding = bind(rig, service, hostname="one", **fields)
    instance, van = binding["instance_uuid"], f"/v2/vans/{binding['vans'][0]['uuid']}"

    assert (binding["state"], binding["project_id"]) == ("Bound", "blue")
    assert try_bind(service, **fields).json["uuid"] == binding["uuid"]
    assert service.all("bindings") == reader.all("bindings") == [binding]
    service.expect(204, "PUT", f"{van}/attachment", GUEST)
    service.expect(204, "DELETE", f"{van}/attachment")
    move = {"instance_uuid": instance, "hostname": "two", "replaces": binding["uuid"]}
    assert "a move keeps that" in try_bind(service, project_id="red", **move).fault
    moved = bind(rig, service, **move)
    service.expect(204, "POST", f"/v2/moves/{instance}/confirm")
    assert [(b["uuid"], b["project_id"]) for b in service.all("bindings")] == [
        (moved["uuid"], "blue")
    ]
    service.expect(204, "DELETE", f"{BINDINGS}?instance={instance}")
    rig.settle()
    assert (reader.all("bindings"), service.get(van)["state"]) == ([], "Released")


def test_a_service_gains_nothing_else_of_that_project(rig):
    service, instance = caller(rig, "service,reader", "ops"), new_uuid()
    nova = caller(rig, "member", "blue", **{"X-Service-Roles": "service"})
    (arq,) = nova.expect(201, "POST", ARQS, {"device_profile_name": "small"}).json["arqs"]
    card = rig.api.get(f"/v2/deployables/{bind(rig, rig.api)['vans'][0]['deployable_uuid']}")
    nova.expect(202, "PATCH", ARQS, {arq["uuid"]: bind_patch(card, instance)})
    foreign = bind(rig, caller(rig, "service", "blue"), instance_uuid=instance)
    own = bind(rig, service, instance_uuid=instance, project_id="blue")

    assert service.all("bindings") == [own]
    assert service.all("vans") == own["vans"]
    assert service.all("accelerator_requests", f"instance={instance}") == own["arqs"]
    service.expect(404, "DELETE", f"{BINDINGS}/{foreign['uuid']}")
    service.expect(404, "DELETE", f"{ARQS}/{arq['uuid']}")
    for other in (caller(rig, "service", "lab"), caller(rig, "manager", "ops")):
        assert other.all("bindings") == other.all("vans") == []
    service.expect(204, "DELETE", f"{BINDINGS}?instance={instance}")
    assert len(nova.all("accelerator_requests")) == 2


def test_project_id_cannot_take_an_instance_from_its_project(rig):
    instance = bind(rig, rig.api, project_id="blue")["instance_uuid"]

    for api in (rig.api, caller(rig, "service", "ops")):
        assert "another project" in try_bind(api, instance_uuid=instance, project_id="red").fault
    assert "another project" in try_bind(caller(rig, "member", "red"), instance_uuid=instance).fault


def test_a_member_binds_only_with_self_service_and_only_what_the_quota_lists(rig):
    member = caller(rig, "member", "red")
    binding = bind(rig, member, hostname="two", project_id="red", duration=60)

    assert (binding["project_id"], binding["hostname"]) == ("red", "two")
    member.expect(200, "POST", f"{BINDINGS}/{binding['uuid']}/extend", {"duration": 60})
    over_quota(member.try_bind(device_profile_name=rig.api.profile({"resources:FPGA": "1"})))
    assert try_bind(caller(rig, "reader", "red")).status == 403
    set_quota(rig.api, {"VGPU": 4}, "blue")
    for project in ("blue", "green"):
        refusal = try_bind(caller(rig, "member", project))
        assert (refusal.status, "self_service=true" in refusal.fault) == (403, True)


def test_a_member_gives_no_field_that_is_for_services(rig):
    member = caller(rig, "member", "red")
    own = bind(rig, member)
    card, before = own["vans"][0]["deployable_uuid"], rig.dump()

    for name, value in {
        "replaces": own["uuid"],
        "scheduler": "kubernetes",
        "deployable_uuid": card,
        "more_deployable_uuids": [card],
        "offer": "simgpu-small",
        "project_id": "blue",
    }.items():
        refusal = try_bind(member, instance_uuid=own["instance_uuid"], **{name: value})
        assert (refusal.status, refusal.fault.partition(":")[0]) == (403, name)
    assert rig.dump() == before


def test_a_member_changes_only_what_members_bound(rig):
    member = caller(rig, "member", "red")
    own = bind(rig, member)
    instance = own["instance_uuid"]
    added = bind(rig, rig.api, instance_uuid=instance, project_id="red", duration=60)
    foreign = bind(rig, rig.api, project_id="blue")
    before = rig.dump()

    assert "by an admin" in member.expect(403, "DELETE", f"{BINDINGS}/{added['uuid']}").fault
    member.expect(403, "POST", f"{BINDINGS}/{added['uuid']}/extend", {"duration": 60})
    member.expect(403, "DELETE", f"{BINDINGS}?instance={instance}")
    member.expect(403, "DELETE", f"{ARQS}/{added['arqs'][0]['uuid']}")
    member.expect(404, "DELETE", f"{BINDINGS}/{foreign['uuid']}")
    member.expect(204, "DELETE", f"{BINDINGS}?instance={foreign['instance_uuid']}")
    assert rig.dump() == before
    member.release(own)


def test_a_member_releases_its_own_after_a_move_and_the_end_of_self_service(rig):
    member = caller(rig, "member", "red")
    own = bind(rig, member, hostname="one", duration=60)
    instance = own["instance_uuid"]
    move = {"uuid": new_uuid(), "instance_uuid": instance, "replaces": own["uuid"]}
    moved = bind(rig, rig.api, hostname="two", **move)
    assert try_bind(rig.api, hostname="two", **move).status == 201
    member.expect(403, "POST", f"/v2/moves/{instance}/confirm")
    rig.api.expect(204, "POST", f"/v2/moves/{instance}/confirm")

    rig.api.expect(204, "DELETE", "/v2/quotas/red")

    assert try_bind(member).status == 403
    member.expect(403, "POST", f"{BINDINGS}/{moved['uuid']}/extend", {"duration": 60})
    member.release(moved)


def test_members_whom_a_policy_file_lets_bind_need_no_quota(open_rig, tmp_path):
    file = tmp_path / "rules.yaml"
    rule = '"accel:binding:%s": "rule:project_member_or_service"\n'
    file.write_text(rule % "create" + rule % "delete")
    with open_rig(f"[oslo_policy]\npolicy_file = {file}\n") as rig:
        member, card = caller(rig, "member", "red"), rig.api.deployable("FakeDevice")["uuid"]
        fields = {"device_profile_name": rig.api.profile({"resources:FPGA": "1"}), "duration": 60}

        assert member.try_bind(project_id="blue", **fields).status == 403
        binding = member.try_bind(deployable_uuid=card, **fields).json
        member.expect(200, "POST", f"{BINDINGS}/{binding['uuid']}/extend", {"duration": 60})
        member.release(binding)


@pytest.mark.parametrize("owner", ["admin", "service", "service with its uuid", "nova"])
def test_a_member_that_takes_an_instance_first_keeps_its_unit_and_blocks_nobody(rig, owner):
    member = caller(rig, "member", "red")
    taken = bind(rig, member, hostname="one")
    instance = taken["instance_uuid"]
    card = rig.api.deployable("two_FakeDevice")
    fields = {"instance_uuid": instance, "device_profile_name": rig.api.profile(FAKE)}
    if owner == "nova":  # Which cannot be asked whose the server is.
        nova = caller(rig, "member", "blue", **{"X-Service-Roles": "service"})
        made = nova.expect(201, "POST", ARQS, {"device_profile_name": rig.api.profile(FAKE)})
        reply = nova.send("PATCH", ARQS, {made.json["arqs"][0]["uuid"]: bind_patch(card, instance)})
    elif owner == "admin":
        reply = rig.api.try_bind(project_id="blue", hostname="two", **fields)
    elif owner == "service":
        reply = caller(rig, "service", "blue").try_bind(hostname="two", **fields)
    else:
        fields |= {"uuid": taken["uuid"], "project_id": "blue", "hostname": "two"}
        reply = caller(rig, "service", "ops").try_bind(**fields)
    rig.settle()

    assert reply.status == 202, reply.body
    vans = rig.api.all("vans", f"instance={instance}")
    assert [(van["project_id"], van["hostname"]) for van in vans] == [("blue", "two")]
    (kept,) = member.all("bindings")
    (van,) = kept["vans"]
    assert (van["uuid"], van["state"]) == (taken["vans"][0]["uuid"], "Ready")
    assert van["instance_uuid"] == kept["arqs"][0]["instance_uuid"] == kept["instance_uuid"]
    assert held(rig.api, "red")["VGPU"] == 1
    rig.advance(5)
    used = member.get("/v2/usage?by=instance")["usage"]
    assert kept["instance_uuid"] in [each["instance_uuid"] for each in used]
    assert "binding.displaced" in [e["event"] for e in rig.api.all("history")]
    assert try_bind(member, instance_uuid=instance).status == 409
    member.release(kept)
    rig.settle()
    assert rig.van(kept)["state"] == "Released"


@pytest.mark.parametrize("left", ["bound", "released", "reused"])
def test_a_member_that_takes_a_bindings_uuid_first_blocks_nobody(rig, left):
    member, fields = caller(rig, "member", "red"), {"uuid": new_uuid(), "instance_uuid": new_uuid()}
    taken = bind(rig, member, **fields)
    if left != "bound":
        member.release(taken)
    if left == "reused":
        bind(rig, member, uuid=fields["uuid"])

    binding = bind(rig, rig.api, project_id="blue", **fields)

    assert (binding["uuid"], binding["project_id"]) == (fields["uuid"], "blue")
    assert len(member.all("bindings")) == (left != "released")


def test_queued_requests_for_one_instance_go_to_its_owner_and_not_to_a_member(rig):
    member, service = caller(rig, "member", "red"), caller(rig, "service", "ops")
    fields = {"instance_uuid": new_uuid(), "hostname": "two", "queue": True}
    rig.api.expect(204, "POST", "/v2/hosts/two/drain", {})
    same_uuid = try_bind(member, **fields).json
    owners = try_bind(service, uuid=same_uuid["uuid"], project_id="blue", **fields).json
    elsewhere = {"instance_uuid": fields["instance_uuid"], "hostname": "one"}
    rig.api.release(bind(rig, rig.api, project_id="red", **elsewhere))  # It lets the member in.
    bind(rig, member, **elsewhere)
    assert [each["uuid"] for each in service.all("queue")] == [owners["uuid"]]

    rig.api.expect(204, "POST", "/v2/hosts/two/resume")
    conduct(rig)

    assert states(rig, owners) == ["Bound"]
    vans = rig.api.all("vans", f"instance={fields['instance_uuid']}")
    assert [van["project_id"] for van in vans] == ["blue"]
    assert [each["state"] for each in member.all("bindings")] == ["BindFailed", "Bound"]


def test_a_member_takes_no_uuid_that_another_project_holds_awaits_or_has_released(rig):
    set_quota(rig.api, SELF_SERVICE, "blue")
    member, other = caller(rig, "member", "red"), caller(rig, "member", "blue")
    bound, released = (bind(rig, member, hostname="one") for _ in range(2))
    member.release(released)
    rig.api.expect(204, "POST", "/v2/hosts/two/drain", {})
    queued = try_bind(member, hostname="two", queue=True).json
    taken = [{"instance_uuid": each["instance_uuid"]} for each in (bound, queued, released)]
    before = rig.dump()

    for fields in (*taken, {"uuid": bound["uuid"]}):
        for queue in (False, True):
            refusal = try_bind(other, queue=queue, **fields)
            assert refusal.status == 409
            assert not {"red", "one"} & set(refusal.fault.replace(";", " ").split())
    assert rig.dump() == before
    # An admin can give the instance to the other project.
    other_instance = taken[-1]
    rig.api.release(bind(rig, rig.api, project_id="blue", **other_instance))
    assert try_bind(member, **other_instance).status == 409
    bind(rig, other, **other_instance)


def test_an_admin_must_name_the_project_of_an_instance_that_only_members_claim(rig):
    taken = bind(rig, caller(rig, "member", "red"))
    instance, before = {"instance_uuid": taken["instance_uuid"]}, rig.dump()

    # A repeat counts: `accel attach --profile` would give the member's unit to the guest.
    for fields in ({}, {"queue": True}, {"uuid": taken["uuid"]}):
        refusal = try_bind(rig.api, **instance, **fields)
        assert (refusal.status, refusal.fault.partition(":")[0]) == (409, "project_id")
    assert rig.dump() == before
    bind(rig, rig.api, project_id="red", **instance)
    assert bind(rig, rig.api, **instance)["project_id"] == "red"


def test_a_members_uuid_does_not_keep_a_van_from_its_guest(rig):
    guest = bind(rig, caller(rig, "member", "red"))["instance_uuid"]
    (van,) = bind(rig, rig.api, project_id="blue")["vans"]

    rig.api.expect(204, "PUT", f"/v2/vans/{van['uuid']}/attachment", {**GUEST, "guest_uuid": guest})
