"""Accelerator requests, as Nova and Cyborg's clients use them."""

import pytest

from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC

pytestmark = pytest.mark.short
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}
UNBIND = [
    {"op": "remove", "path": f"/{n}"} for n in ("hostname", "device_rp_uuid", "instance_uuid")
]


def patch(api, arqs, on="FakeDevice", instance=None, **changes):
    operations = bind_patch(api.deployable(on) | changes, instance or new_uuid())
    return api.send("PATCH", ARQS, dict.fromkeys(arqs, operations))


def states(api):
    return [arq["state"] for arq in api.all("accelerator_requests")]


def test_there_is_one_request_for_each_unit_of_each_group(api):
    api.arqs({"resources:VGPU": "2"}, {"resources:FPGA": "1"})

    arqs = api.all("accelerator_requests")
    assert [arq["device_profile_group_id"] for arq in arqs] == [0, 0, 1]
    handle = ("attach_handle_type", "attach_handle_uuid", "attach_handle_info")
    assert [arqs[0][name] for name in ("state", *handle)] == ["Initial", "", None, {}]


def test_a_request_is_bound_only_once_the_agent_has_answered(rig, api):
    instance = new_uuid()
    resolved = f"{ARQS}?instance={instance}&bind_state=resolved"

    reply = patch(api, api.arqs(FAKE), instance=instance)

    assert (reply.status, reply.body, states(api)) == (202, b"", ["BindStarted"])
    api.expect(423, "GET", resolved)
    assert api.all("accelerator_requests", "bind_state=resolved") == []
    rig.settle()
    (arq,) = api.get(resolved)["arqs"]
    assert (arq["state"], arq["hostname"], arq["attach_handle_type"]) == (
        "Bound",
        "one",
        "TEST_PCI",
    )
    assert arq["attach_handle_info"] == {
        "domain": "0000",
        "bus": "0c",
        "device": "0",
        "function": "1",
    }


def test_an_unbound_request_can_be_bound_again(rig, api, hardware):
    (arq,) = api.arqs(vgpu(hardware.small))
    for _ in range(2):
        assert patch(api, [arq], GPU).status == 202
        rig.settle()
        assert len(hardware.mdevs()) == 1
        api.expect(202, "PATCH", f"{ARQS}/{arq}", {arq: UNBIND})
        rig.settle()
        shown = api.get(f"{ARQS}/{arq}")
        assert (shown["state"], shown["instance_uuid"], hardware.mdevs()) == ("Unbound", None, {})


def test_a_patch_binds_all_of_its_requests_or_none(rig, api):
    """Known fault: no handle is free. The `PATCH` is refused with the reason, and
    stores nothing.
    """
    arqs = api.arqs(vgpu("simgpu-large", 3))
    before = rig.dump()

    reply = patch(api, arqs, GPU)

    assert reply.status == 404
    assert "no SIM-8Q unit is free" in reply.fault
    assert rig.dump() == before


@pytest.mark.parametrize(
    ("group", "on", "changes", "status", "says"),
    [
        (FAKE, "FakeDevice", {"hostname": "other"}, 400, "is on one, not on other"),
        (FAKE, "FakeDevice", {"rp_uuid": new_uuid()}, 404, "device_rp_uuid"),
        ({"resources:VGPU": "1"}, "FakeDevice", {}, 409, "it offers FPGA, not VGPU"),
        (FAKE, PAC, {}, 409, "lacks CUSTOM_FAKE_DEVICE"),
        ({**FAKE, "trait:CUSTOM_FAKE_DEVICE": "forbidden"}, "FakeDevice", {}, 409, "forbidden"),
        (function("gzip"), "FakeDevice", {}, 409, "it loads no bitstreams"),
        (function("absent"), OFS, {}, 404, "accel:function_name=absent"),
    ],
    ids=["host", "provider", "class", "trait", "forbidden", "no-loading", "no-bitstream"],
)
def test_what_cannot_work_is_refused_at_once(api, group, on, changes, status, says):
    """Known fault: the provider is unknown, on another host, or of another class. It is refused;
    the ARQ stays `Initial`.
    """
    reply = patch(api, api.arqs(group), on, **changes)

    assert (reply.status, states(api)) == (status, ["Initial"])
    assert says in reply.fault


def test_the_hypervisors_name_may_have_a_domain(api):
    assert patch(api, api.arqs(FAKE), hostname="one.example.org").status == 202
    assert api.all("accelerator_requests")[0]["hostname"] == "one.example.org"


def test_a_second_patch_changes_nothing(rig, api):
    """Known fault: a bound ARQ is patched again. The answer is 400 or 409, and no change."""
    instance, (arq,), (other,) = new_uuid(), api.arqs(FAKE), api.arqs(FAKE)
    patch(api, [arq], instance=instance)
    before = rig.dump()

    assert patch(api, [arq], instance=instance).status == 400
    assert patch(api, [other], instance=instance).status == 400
    assert patch(api, [arq]).status == 409
    assert rig.dump() == before


def test_an_admin_may_name_the_project_from_2_1_on(api):
    (arq,) = api.arqs(FAKE)
    project = {"op": "add", "path": "/project_id", "value": "tenant"}
    body = {arq: [*bind_patch(api.deployable("FakeDevice"), new_uuid()), project]}
    newer = {"OpenStack-API-Version": "accelerator 2.1"}

    api.expect(406, "PATCH", ARQS, body)
    api.expect(403, "PATCH", ARQS, body, {**newer, "X-Roles": "member"})
    api.expect(202, "PATCH", ARQS, body, newer)
    assert api.get(f"{ARQS}/{arq}")["project_id"] == "tenant"


def test_known_requests_are_deleted_even_beside_unknown_ones(api):
    known, unknown = api.arqs(FAKE, FAKE), new_uuid()

    reply = api.expect(404, "DELETE", f"{ARQS}?arqs={known[0]}%2C{unknown},{known[1]}")

    assert unknown in reply.fault
    assert states(api) == []


def test_a_delete_during_a_bind_leaves_nothing(rig, api, hardware):
    instance = new_uuid()
    patch(api, api.arqs(vgpu(hardware.small)), GPU, instance)
    rig.deliver()
    rig.jobs.popleft()()
    assert len(hardware.mdevs()) == 1

    for _ in range(2):
        api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
    rig.settle()

    assert (states(api), api.all("vans"), hardware.mdevs()) == ([], [], {})


def test_only_a_service_token_touches_what_an_instance_holds(api):
    instance, (bound, spare) = new_uuid(), api.arqs(FAKE, FAKE)
    patch(api, [bound], instance=instance)
    admin = api.with_headers({"X-Roles": "admin,service"})

    for reply in (
        patch(admin, [spare]),
        admin.send("PATCH", ARQS, {bound: UNBIND}),
        admin.send("DELETE", f"{ARQS}?instance={instance}"),
        admin.send("DELETE", f"{ARQS}?arqs={spare},{bound}"),
    ):
        assert reply.status == 403
        assert "requires a service token" in reply.fault
    assert states(api) == ["BindStarted", "Initial"]
    admin.expect(204, "DELETE", f"{ARQS}/{spare}")


def test_one_instance_is_not_bound_on_two_hosts(rig, api):
    rig.start_agent("two")
    instance, arqs = new_uuid(), api.arqs(FAKE, FAKE)
    targets = [bind_patch(api.deployable(f"{h}_FakeDevice"), instance) for h in ("one", "two")]

    assert (
        "two hosts" in api.expect(400, "PATCH", ARQS, dict(zip(arqs, targets, strict=True))).fault
    )
