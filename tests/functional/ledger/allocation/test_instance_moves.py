"""Moves of whole instances, and the plan that empties a host."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from accel.ledger.moves import destinations, starting
from accel.sim.cards.mdev_gpu import Gpu
from tests.support import supply
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS, cards
from tests.support.quotas import set_quota

SMALL, LARGE = vgpu("simgpu-small"), vgpu("simgpu-large")
WHOLE_CARD = vgpu("simgpu-large", 2)


@pytest.fixture
def rig(open_rig):
    """Three hosts, each with a GPU on either NUMA node."""
    with open_rig(hosts=()) as rig:
        for host in ("one", "two", "three"):
            machine = cards()
            machine.gpus.append(Gpu(address="0000:86:00.0", numa_node=1))
            rig.start_agent(host, machine)
        yield rig


def start(rig, binding, status=202, api=None, **fields):
    body = {"instance_uuid": binding["instance_uuid"], **fields}
    reply = (api or rig.api).expect(status, "POST", "/v2/moves", body)
    rig.settle()
    return reply


def end(rig, binding, how="confirm"):
    rig.api.expect(204, "POST", f"/v2/moves/{binding['instance_uuid']}/{how}")
    rig.settle()
    return rig.api.all("bindings", f"instance={binding['instance_uuid']}")


def fill(rig, host, group=WHOLE_CARD, **fields):
    """Bind the group on the host until it has no room, and return the bindings."""
    made = []
    while (reply := rig.api.try_bind(group, hostname=host, **fields)).status == 202:
        made.append(reply.json)
    rig.settle()
    return made


def drain(rig, host):
    rig.api.expect(204, "POST", f"/v2/hosts/{host}/drain", {})


def plan(rig, host="one"):
    before = rig.dump()
    found = rig.api.expect(200, "POST", f"/v2/hosts/{host}/destinations").json["destinations"]
    assert (rig.dump(), list(rig.messages)) == (before, [])
    return found


@pytest.mark.short
def test_all_bindings_go_to_the_one_other_host_that_has_room_for_all(rig, api):
    first = rig.bind(SMALL, hostname="one", duration=600, project_id="a")
    instance = first["instance_uuid"]
    second = rig.bind(function("gzip"), instance_uuid=instance)
    set_quota(api, {"VGPU": 1}, "a")
    fill(rig, "two", function("gzip"))  # It still has room for the first binding.
    before = rig.dump()
    assert "to two" in start(rig, first, 409, hostname="two").fault
    assert rig.dump() == before

    start(rig, first)
    new = start(rig, first, 200).json["bindings"]
    assert start(rig, first, 200, hostname="three").json["bindings"] == new
    assert "being moved to three" in start(rig, first, 409, hostname="two").fault

    kept = ("device_profile_name", "project_id", "expires_at")
    for old, each in zip((first, second), new, strict=True):
        assert [each[name] for name in kept] == [old[name] for name in kept]
        assert (each["replaces"], each["moving_from"]) == (old["uuid"], "one")
        assert api.binding(old)["moving_to"] == "three"
    left = end(rig, first)
    assert [(b["hostname"], b["moving_from"], b["moving_to"]) for b in left] == [
        ("three", None, None)
    ] * 2
    assert start(rig, first, 200, hostname="three").json == {"bindings": []}

    start(rig, first, hostname="one")
    assert end(rig, first, "revert") == left
    events = [e for e in api.all("history", f"instance={instance}") if "move." in e["event"]]
    assert [(e["event"], e["hostname"], e["detail"], e["project_id"]) for e in events] == [
        ("move.started", "one", "from one to three", "a"),
        ("move.confirmed", "one", "from one to three", "a"),
        ("move.started", "three", "from three to one", "a"),
        ("move.reverted", "three", "from three to one", "a"),
    ]


def test_it_neither_stays_nor_lands_on_a_drained_host(rig):
    old = rig.bind(SMALL, hostname="one")
    drain(rig, "two")
    drain(rig, "three")
    for fields in ({}, {"hostname": "two"}):
        reply = start(rig, old, 409, **fields)
        assert (reply.json["code"], "is drained" in reply.fault) == ("refused", True)
    assert "nowhere" in start(rig, old, 404, hostname="nowhere").fault
    assert "holds no units" in start(rig, {"instance_uuid": new_uuid()}, 404).fault


def test_with_no_other_host_it_says_so(open_rig):
    with open_rig() as rig:
        assert "no device of another host offers VGPU" in start(rig, rig.bind(SMALL), 409).fault


def test_it_completes_a_move_that_was_begun_binding_by_binding(rig):
    first = rig.bind(SMALL, hostname="one")
    same = {"instance_uuid": first["instance_uuid"]}
    rig.bind(LARGE, **same)
    rig.bind(SMALL, replaces=first["uuid"], hostname="three", **same)
    start(rig, first)
    assert [each["hostname"] for each in end(rig, first)] == ["three", "three"]


def test_a_copy_of_the_call_that_gets_in_first_is_not_doubled(rig, api, monkeypatch):
    old, place = rig.bind(SMALL, hostname="one"), starting.place

    def overtaken(*arguments):
        monkeypatch.undo()
        with ThreadPoolExecutor() as pool:  # Pecan serves one request in a thread.
            pool.submit(start, rig, old, hostname="three").result()
        return place(*arguments)

    monkeypatch.setattr(starting, "place", overtaken)
    (new,) = start(rig, old, 200).json["bindings"]
    assert (new["hostname"], len(api.all("bindings"))) == ("three", 2)


def test_it_keeps_the_numa_node(rig):
    for node in (0, 1):
        old = rig.bind(SMALL, hostname="one", numa_node=node)
        start(rig, old)
        assert end(rig, old)[0]["vans"][0]["numa_node"] == node


@pytest.mark.parametrize("group", [function("inference"), {"resources:FPGA": "1"}])
def test_each_move_keeps_a_bitstream_that_the_owner_loaded(rig, api, group):
    old = rig.bind(group, on=OFS)
    api.send("POST", f"/v2/vans/{old['vans'][0]['uuid']}/program", {"function_name": "gzip"})
    rig.settle()
    for host in ("two", "three"):
        start(rig, old, hostname=host)
        bitstream = end(rig, old)[0]["vans"][0]["bitstream"]
        assert (bitstream or {}).get("function_name") == "gzip", host


def test_it_replaces_nothing_that_is_at_the_destination_already(rig):
    resized = rig.bind(SMALL, hostname="one")
    same = {"instance_uuid": resized["instance_uuid"]}
    kept = rig.bind(function("gzip"), **same)
    larger = rig.bind(LARGE, replaces=resized["uuid"], hostname="one", **same)
    assert start(rig, resized, 200).json["bindings"] == [larger]
    assert [each["uuid"] for each in end(rig, resized)] == [kept["uuid"], larger["uuid"]]


@pytest.mark.parametrize("days", [0, 91])
def test_a_binding_that_takes_the_uuid_of_a_released_source_is_no_part_of_the_move(rig, api, days):
    set_quota(api, {"VGPU": 2}, "a")
    old = rig.bind(SMALL, hostname="one", project_id="a")
    (new,) = start(rig, old, hostname="two").json["bindings"]
    rig.release(old)
    if days:
        rig.advance(days * 86400, step=days * 86400)
        rig.run("pruning")
    other = rig.bind(SMALL, uuid=old["uuid"], hostname="three", project_id="a")
    assert api.try_bind(SMALL, project_id="a").status == 409
    assert (other["moving_to"], api.binding(new)["moving_from"]) == (None, "one")
    assert [each["hostname"] for each in end(rig, old)] == ["two"]
    assert api.binding(other) == other


def test_a_binding_that_has_lost_a_unit_arrives_whole(rig, api):
    old = rig.bind(SMALL, function("gzip"), hostname="one")
    api.expect(204, "DELETE", f"/v2/vans/{old['vans'][1]['uuid']}")
    start(rig, old)
    (new,) = end(rig, old)
    assert (new["state"], new["vans"][1]["bitstream"]["function_name"]) == ("Bound", "gzip")


def test_a_failure_at_the_destination_is_reported_until_it_is_reverted(rig):
    old = rig.bind(SMALL, hostname="one")
    with rig.hardware["two"].fault("*/create", "fail"):
        start(rig, old, hostname="two")
        rig.settle()
    reply = start(rig, old, 409)
    assert (reply.json["code"], "revert it" in reply.fault) == ("bind_failed", True)
    (planned,) = plan(rig)
    assert (planned["moving"], planned["reason"]) == (
        False,
        "its move to two has failed; revert it",
    )
    assert end(rig, old, "revert") == [old]


def test_it_stays_in_its_project(rig, api):
    owner, other = (api.with_headers({"X-Roles": "service", "X-Project-Id": p}) for p in "ab")
    old = owner.try_bind(device_profile_name=api.profile(SMALL), hostname="one").json
    start(rig, old, 404, api=other)
    assert start(rig, old, api=owner).json["bindings"][0]["project_id"] == "a"


def test_servers_and_pods_are_left_to_their_schedulers(open_rig):
    with open_rig() as rig:
        api, node = rig.api, supply.Node(rig, "one")
        server, (arq,) = new_uuid(), api.arqs(function("gzip"))
        api.expect(202, "PATCH", ARQS, {arq: bind_patch(api.deployable(OFS), server)})
        node.say({"pod": supply.SMALL})
        pod = node.bind(GPU, supply.SMALL).json

        assert "openstack server shelve" in start(rig, {"instance_uuid": server}, 409).fault
        assert "kubectl drain" in start(rig, pod, 409).fault
        reasons = {each["instance_uuid"]: each["reason"] for each in plan(rig)}
        assert "Nova" in reasons[server]
        assert "Kubernetes" in reasons[pod["instance_uuid"]]


@pytest.mark.short
def test_the_plan_promises_no_card_twice_and_its_moves_all_succeed(rig, monkeypatch):
    fill(rig, "two")
    rig.bind(WHOLE_CARD, hostname="three")
    both = rig.bind(SMALL, hostname="one")
    rig.bind(function("gzip"), instance_uuid=both["instance_uuid"])
    smalls = fill(rig, "one", SMALL)
    drain(rig, "one")

    found = plan(rig)
    placed = [each for each in found if each["hostname"]]
    assert (found[0]["instance_uuid"], found[0]["units"]) == (both["instance_uuid"], 2)
    assert (len(found), len(smalls)) == (8, 7)
    assert [each["hostname"] for each in placed] == ["three"] * 4
    assert all("once those before it have moved" in each["reason"] for each in found[4:])

    with monkeypatch.context() as patch:
        patch.setattr(destinations, "MAX_PLANNED", 1)
        assert "planned at a time" in plan(rig)[1]["reason"]
    for each in placed:
        start(rig, each, hostname=each["hostname"])
    for each in found[4:]:
        start(rig, each, 409)
    assert [(e["hostname"], e["moving"]) for e in plan(rig)[:4]] == [("three", True)] * 4
    arriving = {e["instance_uuid"]: e["reason"] for e in plan(rig, "three")}
    assert "confirmed or reverted" in arriving[both["instance_uuid"]]


def test_only_an_admin_who_asks_for_it_binds_on_a_drained_host(rig, api):
    for host in rig.hardware:
        drain(rig, host)
    service = api.with_headers({"X-Roles": "service", "X-Project-Id": "a"})
    fields = {"device_profile_name": api.profile(WHOLE_CARD), "allow_drained": True}
    assert service.try_bind(hostname="one", **fields).status == 403
    assert api.try_bind(**fields).status == 400
    assert api.try_bind(hostname="one", queue=True, **fields).status == 400

    (card,) = (d for d in api.all("devices", "hostname=one") if d["address"] == GPU)
    api.expect(204, "POST", f"/v2/devices/{card['uuid']}/disable", {"reason": "new fan"})
    assert rig.bind(hostname="one", **fields)["hostname"] == "one"
    assert "is disabled (new fan)" in api.try_bind(hostname="one", **fields).fault


def test_a_disabled_device_keeps_its_reason_from_tenants_and_until_it_is_enabled(rig, api):
    card = api.deployable(GPU)
    device = f"/v2/devices/{card['device_uuid']}"
    api.expect(204, "POST", f"{device}/disable", {"reason": "new fan"})
    api.expect(204, "POST", f"{device}/disable")
    assert api.get(device)["disabled_reason"] == "new fan"

    fields = {"device_profile_name": api.profile(SMALL), "deployable_uuid": card["uuid"]}
    service = api.with_headers({"X-Roles": "service", "X-Project-Id": "a"})
    assert "is disabled; enable it" in service.try_bind(**fields).fault
    api.expect(204, "POST", "/v2/hosts/one/drain", {"reason": "new fan"})
    manager = api.with_headers({"X-Roles": "manager,member,reader", "X-Project-Id": "a"})
    for path in ("devices", "deployables", "hosts", "fleet"):
        assert "new fan" not in str(manager.get(f"/v2/{path}")), path
    api.expect(204, "POST", f"{device}/enable")
    assert api.get(device)["disabled_reason"] is None
    events = [(e["event"], e["detail"]) for e in api.all("history") if "abled" in e["event"]]
    assert events == [("device.disabled", "new fan"), ("device.enabled", None)]
