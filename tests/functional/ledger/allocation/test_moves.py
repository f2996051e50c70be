"""Attachments, and bindings that replace others."""

import pytest

from tests.support.api import ARQS, new_uuid, vgpu

pytestmark = pytest.mark.short
SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
GUEST = {"hypervisor": "libvirt", "guest": "vm"}
UNSAID = {"location": "", "guest_uuid": None}


@pytest.fixture
def rig(open_rig):
    with open_rig(hosts=("one", "two")) as rig:
        yield rig


def attachment(binding, unit=0):
    return f"/v2/vans/{binding['vans'][unit]['uuid']}/attachment"


def replacing(old, host="two"):
    return {"instance_uuid": old["instance_uuid"], "replaces": old["uuid"], "hostname": host}


def end(rig, binding, how, status=204):
    reply = rig.api.expect(status, "POST", f"/v2/moves/{binding['instance_uuid']}/{how}")
    rig.settle()
    return reply


def test_only_force_releases_an_attached_van(rig, api):
    binding = rig.bind(SMALL)
    instance, arq = binding["instance_uuid"], binding["arqs"][0]["uuid"]
    api.expect(404, "GET", attachment(binding))
    api.expect(204, "PUT", attachment(binding), {**GUEST, "address": "here"})
    api.expect(204, "PUT", attachment(binding), GUEST)
    assert api.get(attachment(binding)) == {**GUEST, "address": "here", **UNSAID}
    before = rig.dump()

    unbind = [
        {"op": "remove", "path": f"/{n}"} for n in ("hostname", "device_rp_uuid", "instance_uuid")
    ]
    for request in [
        ("DELETE", f"/v2/bindings/{binding['uuid']}"),
        ("DELETE", f"/v2/bindings?instance={instance}"),
        ("DELETE", f"{ARQS}/{arq}"),
        ("DELETE", f"{ARQS}?instance={instance}"),
        ("PATCH", ARQS, {arq: unbind}),
        ("PUT", attachment(binding), {**GUEST, "guest": "another"}),
    ]:
        assert api.expect(409, *request).json["code"] == "attached"
    assert rig.dump() == before

    api.expect(204, "DELETE", f"{ARQS}?instance={instance}&force=true")
    assert "only one that is Ready" in api.expect(409, "PUT", attachment(binding), GUEST).fault
    rig.settle()
    assert (rig.van(binding)["state"], rig.van(binding)["attachment"]) == ("Released", None)
    api.expect(204, "DELETE", attachment(binding))


def test_a_vacant_slot_gives_up_an_address_that_another_takes(rig, api):
    first = rig.bind(SMALL, hostname="one")
    same = {"instance_uuid": first["instance_uuid"]}
    second = rig.bind(SMALL, **same)
    api.expect(204, "PUT", attachment(first), {**GUEST, "address": "a"})
    api.expect(204, "DELETE", attachment(first))
    rig.release(first)
    api.expect(204, "PUT", attachment(second), {**GUEST, "address": "a"})

    (van,) = rig.bind(SMALL, **same)["vans"]
    assert (van["slot"], van["guest_addresses"]) == (0, {})


@pytest.mark.parametrize(
    ("how", "kept", "freed"), [("confirm", "two", "one"), ("revert", "one", "two")]
)
def test_a_move_makes_the_new_handle_before_it_releases_the_old(rig, api, how, kept, freed):
    """Known fault: an instance moves. The new handle is made before the old one is released."""
    gap = rig.bind(SMALL, hostname="one")
    old = rig.bind(SMALL, instance_uuid=gap["instance_uuid"])
    rig.release(gap)
    api.expect(204, "PUT", attachment(old), {**GUEST, "address": "a"})
    api.expect(204, "DELETE", attachment(old))

    new = rig.bind(vgpu("simgpu-large", 2), **replacing(old))
    assert [(van["slot"], van["guest_addresses"], van["incoming"]) for van in new["vans"]] == [
        (1, {"libvirt": "a"}, True),
        (0, {}, True),
    ]
    assert all(each.mdevs() for each in rig.hardware.values())

    end(rig, old, how)
    (left,) = api.all("bindings")
    assert (left["hostname"], left["replaces"], left["vans"][0]["incoming"]) == (kept, None, False)
    assert rig.hardware[kept].mdevs().keys() == {van["uuid"] for van in left["vans"]}
    assert rig.hardware[freed].mdevs() == {}
    end(rig, old, "confirm")
    end(rig, old, "revert")
    assert api.all("bindings") == [left]


def test_a_move_never_leaves_an_instance_on_two_hosts(rig, api):
    first = rig.bind(SMALL, hostname="one")
    same = {"instance_uuid": first["instance_uuid"]}
    second = rig.bind(SMALL, **same)
    new = rig.bind(SMALL, **replacing(first))

    assert "is being moved" in api.try_bind(SMALL, **same).fault
    assert "its move is to two" in api.try_bind(SMALL, **replacing(second, "one")).fault
    for old in (first, new):
        assert "part of a move" in api.try_bind(SMALL, **replacing(old)).fault
    assert api.try_bind(SMALL, replaces=second["uuid"]).status == 404
    assert "left behind on one" in end(rig, first, "confirm", 409).fault

    rig.bind(SMALL, **replacing(second, None))
    end(rig, first, "confirm")
    assert [each["hostname"] for each in api.all("bindings")] == ["two", "two"]


def test_a_move_is_not_confirmed_until_its_destination_is_ready(rig, api):
    old = rig.bind(SMALL, hostname="one")
    with rig.hardware["two"].fault("*/create", "fail"):
        repeatable = {
            "uuid": new_uuid(),
            "device_profile_name": api.profile(LARGE),
            **replacing(old),
        }
        assert [api.try_bind(**repeatable).status for _ in range(2)] == [202, 202]
        assert "wait until it is Bound" in end(rig, old, "confirm", 409).fault
    assert "Input/output error" in end(rig, old, "confirm", 409).fault

    end(rig, old, "revert")
    assert api.all("bindings") == [old]


def test_a_move_stays_in_its_project(rig, api):
    owner, other = (api.with_headers({"X-Roles": "service", "X-Project-Id": p}) for p in "ab")
    profile = api.profile(SMALL)
    old = owner.try_bind(device_profile_name=profile, hostname="one").json
    assert other.try_bind(device_profile_name=profile, **replacing(old)).status == 404
    assert rig.bind(SMALL, **replacing(old))["project_id"] == "a"

    for how in ("confirm", "revert"):
        other.expect(204, "POST", f"/v2/moves/{old['instance_uuid']}/{how}")
    assert len(owner.all("bindings")) == 2
