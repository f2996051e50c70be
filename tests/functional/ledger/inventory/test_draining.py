"""A drained host keeps its units, and takes no more by any way."""

from tests.support import supply
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, PAC

SMALL = vgpu("simgpu-small")


def drain(api, host="one", **body):
    api.expect(204, "POST", f"/v2/hosts/{host}/drain", body)


def test_every_way_to_a_drained_host_is_refused_with_the_reason(rig, api):
    region = rig.bind(function("inference"), on=OFS)["vans"][0]["uuid"]
    (arq,) = api.arqs(SMALL)
    drain(api, reason="new fans")
    image = [{"op": "replace", "path": "/program", "value": [{"image_uuid": "simulated-gzip"}]}]
    programming = "POST", f"/v2/vans/{region}/program", {"function_name": "gzip"}

    for reply in (
        api.try_bind(SMALL),
        api.try_bind(SMALL, hostname="one"),
        api.try_bind(SMALL, deployable_uuid=api.deployable(GPU)["uuid"]),
        api.send("PATCH", ARQS, {arq: bind_patch(api.deployable(GPU), new_uuid())}),
        api.send("PATCH", f"/v2/deployables/{api.deployable(PAC)['uuid']}/program", image),
        api.send(*programming),
    ):
        assert reply.json["code"] == "refused"
        assert "host one is drained (new fans)" in reply.fault
    tenant = api.with_headers({"X-Roles": "member", "X-Project-Id": "admin-project"})
    assert "host one is drained; resume it" in tenant.send(*programming).fault
    (group,) = api.get(f"/v2/candidates?device_profile_name={api.profile(SMALL)}")["groups"]
    assert [each["message"] for each in group["reasons"]] == ["1 card is on a drained host"]
    assert supply.Node(rig, "one").say({"pod": supply.SMALL}) == {"pod": "refused"}


def test_it_outlasts_its_agent_finishes_its_work_and_can_be_moved_from(open_rig):
    with open_rig(hosts=("one", "two")) as rig:
        api = rig.api
        old = api.try_bind(SMALL, hostname="one").json
        drain(api, reason="new fans")
        rig.settle()
        rig.stop_agent()
        rig.start_agent()
        drain(api)

        assert api.binding(old)["state"] == "Bound"
        shown = api.get("/v2/hosts/one")
        assert (shown["drained"], shown["drain_reason"]) == (True, "new fans")
        instance = old["instance_uuid"]
        assert rig.bind(SMALL, instance_uuid=instance, replaces=old["uuid"])["hostname"] == "two"
        api.expect(204, "POST", f"/v2/moves/{instance}/confirm")
        rig.settle()
        assert api.all("vans", "hostname=one") == []

        for _ in range(2):
            api.expect(204, "POST", "/v2/hosts/one/resume")
        rig.bind(SMALL, hostname="one")
        events = [(e["event"], e["detail"]) for e in api.all("history", "hostname=one")]
        assert [each for each in events if each[0].startswith("host.")] == [
            ("host.found", None),
            ("host.drained", "new fans"),
            ("host.resumed", None),
        ]


def test_placement_has_its_inventory_reserved_until_it_resumes(open_rig, monkeypatch):
    placement = supply.Placement(monkeypatch, ["one"])
    with open_rig(supply.WITH_PLACEMENT) as rig:
        nova = supply.Nova(rig, placement)
        assert nova.boot(SMALL)

        drain(rig.api)
        nova.conduct()
        assert nova.claim(SMALL) is None

        rig.api.expect(204, "POST", "/v2/hosts/one/resume")
        nova.conduct()
        assert nova.boot(SMALL)
