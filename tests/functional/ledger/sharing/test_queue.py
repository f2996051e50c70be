"""Bindings that wait for room: their order, their ends, and what serving them costs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from accel.cmd.conductor import list_periodic_tasks
from accel.ledger.sharing import queue_reasons
from tests.support.api import function, new_uuid
from tests.support.interleaving import before_statement
from tests.support.queue import (
    CARD,
    CONFIG,
    HALF,
    QUARTER,
    add_host,
    conduct,
    enqueue,
    held_back,
    release,
    states,
)
from tests.support.quotas import over_quota, set_quota
from tests.support.sample_fleet import as_role


@pytest.fixture
def rig(open_rig):
    with open_rig(CONFIG + "[queue]\nmax_per_project = 6\n", ()) as rig:
        add_host(rig, "one", 2)
        yield rig


def fill(rig, **fields):
    return [rig.bind(HALF, **fields) for _ in range(4)]


def test_a_request_binds_at_once_if_it_can_and_else_waits_for_a_release(rig, api):
    first, *_ = fill(rig, queue=True)
    uuid, instance = new_uuid(), new_uuid()
    waiting = enqueue(rig, HALF, uuid=uuid, instance_uuid=instance, duration=600)
    assert (waiting["position"], waiting["hostname"], waiting["vans"]) == (1, "", [])
    assert (waiting["expires_at"], waiting["fault"]) == (None, None)
    assert "unit is free" in waiting["reason"]
    assert waiting["queue_expires_at"].startswith("2030-01-02T00:00:00")
    again = {"uuid": uuid, "instance_uuid": instance, "queue": True}
    again["device_profile_name"] = waiting["device_profile_name"]
    assert api.try_bind(**again).json["position"] == 1
    assert [each["position"] for each in api.all("bindings")] == [None] * 4 + [1]

    rig.advance(100, 100)
    rig.duties = list_periodic_tasks(rig.conf("controller"), rig.ledger)  # A restart.
    release(rig, first)

    served = api.try_bind(**again).json
    assert (served["state"], served["hostname"], served["position"]) == ("Bound", "one", None)
    assert served["expires_at"].startswith("2030-01-01T00:11:40")
    assert api.get("/v2/queue") == {"queue": [], "total": 0}


def test_a_new_host_a_resume_and_a_raised_quota_each_make_room(rig, api):
    three = enqueue(rig, CARD, CARD, CARD)
    assert three["reason"].startswith("No host has the cards for it, even when idle: ")
    assert held_back(rig) == {}
    add_host(rig, "two", 3)
    conduct(rig)
    assert states(rig, three) == ["Bound"]

    api.expect(204, "POST", "/v2/hosts/one/drain", {"reason": "a secret"})
    drained = enqueue(rig, CARD)
    assert "drained" in drained["reason"]
    assert "secret" not in drained["reason"]
    api.expect(204, "POST", "/v2/hosts/one/resume")
    conduct(rig)
    assert states(rig, drained) == ["Bound"]

    set_quota(api, {"cards": 0}, "vision")
    over = enqueue(rig, CARD, project_id="vision")
    assert "limit 0, held 0, asked 1. It needs a larger quota" in over["reason"]
    assert held_back(rig) == {}
    set_quota(api, {"cards": 1}, "vision")
    conduct(rig)
    assert states(rig, over) == ["Bound"]


def test_a_request_that_could_never_fit_says_so(rig):
    add_host(rig, "two", 3)
    rig.bind(CARD, hostname="two")
    assert enqueue(rig, CARD, CARD, CARD)["reason"].startswith("No host has room for it now")
    for fields in ({"hostname": "one"}, {"numa_node": 7}):
        assert enqueue(rig, CARD, CARD, CARD, **fields)["reason"].startswith(
            "No host has the cards"
        )
    assert len(held_back(rig)) == 1


def test_a_request_has_the_last_reason_of_its_line_whichever_leaves_first(rig, api):
    set_quota(api, {"cards": 0}, "vision")
    fill(rig)
    first, expiring, last = (
        enqueue(rig, HALF, project_id="vision", queue_timeout=each) for each in (50, 5, 50)
    )
    set_quota(api, {"cards": 1}, "vision")
    conduct(rig)
    conduct(rig, 5)
    assert (
        api.binding(expiring)["fault"] == "its queue_timeout ran out (No host has room for it now)"
    )
    release(rig, first)
    assert "No host has room" in api.binding(last)["reason"]


def test_the_least_part_of_a_quota_goes_first_and_then_the_oldest(rig, api):
    set_quota(api, {"VGPU": 3}, "small")
    set_quota(api, {"VGPU": 12}, "large")
    add_host(rig, "two", 2)
    for project in ("small", "large", "large", "free"):
        rig.bind(HALF, project_id=project)
    others = fill(rig)
    # They hold a third, a sixth and, of the fleet's six cards with the fake ones, a twelfth.
    asked = [enqueue(rig, HALF, project_id=p) for p in ("small", "large", "free", "free", "small")]
    order = [each["uuid"] for each in api.all("queue")]
    assert order == [asked[n]["uuid"] for n in (2, 3, 1, 0, 4)]
    own = as_role(api, "reader", "small").get("/v2/queue?limit=1")
    assert ([each["position"] for each in own["queue"]], own["total"]) == ([4], 2)
    assert own["queue"][0]["reason"].endswith("No host has room for it now.")
    assert [each["position"] for each in api.all("queue", "marker=3")] == [4, 5]

    # After its first, `free` holds a sixth too, and the request of `large` is older.
    for other, number in zip(others, (2, 1, 3, 0), strict=True):
        assert states(rig, asked[number]) == ["Queued"]
        release(rig, other)
        assert states(rig, asked[number]) == ["Bound"]


def test_a_newcomer_takes_only_room_that_no_request_ahead_can_use(rig, api):
    rig.bind(QUARTER)
    card = rig.bind(CARD)
    with_no_hold = enqueue(rig, CARD, CARD, CARD)
    rig.bind(QUARTER, queue=True)
    older = api.try_bind(HALF, queue=True).json
    rig.release(card)

    newer = api.try_bind(CARD, queue=True).json
    assert (newer["state"], newer["position"]) == ("Queued", 3)
    conduct(rig)
    assert states(rig, with_no_hold, older, newer) == ["Queued", "Bound", "Queued"]
    assert "There is room" not in api.binding(newer)["reason"]


def test_a_request_can_be_cancelled_or_expire(rig, api):
    first, *_ = fill(rig)
    by_uuid, by_instance, forced = (enqueue(rig, HALF) for _ in range(3))
    expiring, deleted = (enqueue(rig, HALF, queue_timeout=30) for _ in range(2))
    as_role(api, "service", "other").expect(404, "DELETE", f"/v2/bindings/{by_uuid['uuid']}")
    api.release(by_uuid)
    api.expect(204, "DELETE", f"/v2/bindings?instance={by_instance['instance_uuid']}")
    api.expect(204, "DELETE", f"/v2/accelerator_requests?instance={forced['instance_uuid']}")
    again = {key: by_uuid[key] for key in ("uuid", "instance_uuid", "device_profile_name")}
    assert "has been released" in api.try_bind(queue=True, **again).fault
    conduct(rig, 29)
    assert len(api.all("queue")) == 2

    rig.advance(1)
    release(rig, first)
    failed = api.get(f"/v2/bindings/{expiring['uuid']}?wait=300")
    assert (failed["state"], failed["hostname"], failed["position"]) == ("BindFailed", "", None)
    assert failed["fault"] == "its queue_timeout ran out (No host has room for it now)"
    rig.bind(HALF)
    api.release(deleted)
    assert len(api.all("bindings")) == 5
    rig.advance(3600, 5)
    rig.run("expiry")
    assert len(api.all("bindings")) == 4


def test_self_service_may_end_between_a_refusal_and_its_reason(rig, api, monkeypatch):
    set_quota(api, {"cards": 0, "self_service": True}, "vision")
    waiting = enqueue(rig, CARD, api=as_role(api, "member"))
    describe = queue_reasons.describe

    def end_self_service_first(*arguments):
        set_quota(api, {"cards": 0}, "vision")
        return describe(*arguments)

    monkeypatch.setattr(queue_reasons, "describe", end_self_service_first)
    set_quota(api, {"cards": 0.5, "self_service": True}, "vision")
    conduct(rig)

    assert "self_service" in api.binding(waiting)["fault"]


def test_a_request_that_has_lost_its_right_fails_with_the_reason(rig, api):
    set_quota(api, {"cards": 2, "self_service": True}, "vision")
    member = as_role(api, "member")
    first, second, *_ = fill(rig)
    squatter = enqueue(rig, HALF, api=member)
    no_profile = enqueue(rig, HALF)
    unwanted = enqueue(rig, CARD, CARD, api=member)
    by_admin = enqueue(rig, CARD, CARD, project_id="vision")
    member.expect(403, "DELETE", f"/v2/bindings/{by_admin['uuid']}")

    add_host(rig, "two", 1)
    rig.bind(CARD, instance_uuid=squatter["instance_uuid"], project_id="owner")
    api.expect(204, "DELETE", f"/v2/device_profiles?value={no_profile['device_profile_name']}")
    release(rig, first, second)
    set_quota(api, {"cards": 2}, "vision")
    conduct(rig)

    assert "belongs to another project" in api.binding(squatter)["fault"]
    assert "profile was deleted" in api.binding(no_profile)["fault"]
    assert "self_service" in api.binding(unwanted)["fault"]
    assert [each["uuid"] for each in api.all("queue")] == [by_admin["uuid"]]


def test_a_request_that_is_tied_to_its_instances_host_blocks_no_other(rig):
    first, *_ = fill(rig)
    tied = enqueue(rig, HALF, instance_uuid=first["instance_uuid"])
    behind = enqueue(rig, HALF)
    add_host(rig, "two", 1)
    conduct(rig)
    assert states(rig, tied, behind) == ["Queued", "Bound"]
    assert "Only one was tried" in rig.api.binding(tied)["reason"]


def test_a_members_request_that_the_quota_does_not_list_blocks_no_admins(rig, api):
    set_quota(api, {"CUSTOM_MIG": 1, "self_service": True}, "vision")
    bound = fill(rig)
    by_member = enqueue(rig, HALF, api=as_role(api, "member"))
    by_admin = enqueue(rig, HALF, project_id="vision")
    release(rig, *bound)
    assert states(rig, by_member, by_admin) == ["Queued", "Bound"]


def test_a_request_whose_lease_has_become_too_long_fails_and_blocks_no_other(rig, api):
    bound = fill(rig)
    long, short = (enqueue(rig, HALF, project_id="vision", duration=each) for each in (7200, 600))
    set_quota(api, {"max_duration": 3600}, "vision")
    release(rig, *bound)
    assert states(rig, long, short) == ["BindFailed", "Bound"]
    assert "max_duration=1h" in api.binding(long)["fault"]


def test_a_bitstream_is_looked_up_when_the_request_is_made(open_rig):
    with open_rig() as rig:
        profile, bound = rig.api.profile(function("inference")), []
        while (reply := rig.api.try_bind(device_profile_name=profile, queue=True)).json["vans"]:
            bound.append(reply.json)
        rig.settle()
        release(rig, bound[-1])
        assert states(rig, reply.json) == ["Bound"]


def test_bad_and_surplus_requests_are_refused(rig, api):
    first, *_ = fill(rig)
    card = api.all("deployables")[0]["uuid"]
    for named, fields in {
        "queue_timeout: it needs queue": {"queue_timeout": 5},
        "queue_timeout": {"queue": True, "queue_timeout": 0},
        "queue: a move": {"queue": True, "replaces": first["uuid"]},
        "queue: with scheduler": {
            "queue": True,
            "scheduler": "kubernetes",
            "deployable_uuid": card,
        },
    }.items():
        reply = api.try_bind(HALF, **fields)
        assert reply.status == 400
        assert named in reply.fault
    assert api.try_bind(HALF, queue=True, hostname="nowhere").status == 404
    set_quota(api, {"max_duration": 60})
    over_quota(api.try_bind(HALF, queue=True, duration=61))

    replies = [api.try_bind(HALF, queue=True) for _ in range(7)]
    assert [each.status for each in replies] == [202] * 6 + [409]
    assert replies[-1].json["code"] == "queue_full"
    assert "max_per_project is 6" in replies[-1].fault
    enqueue(rig, HALF, project_id="other")


def test_racing_calls_keep_to_the_limit_of_a_project_with_a_quota(rig, api):
    set_quota(api, {"cards": 0}, "vision")
    fields = {"device_profile_name": api.profile(HALF), "project_id": "vision", "queue": True}
    with ThreadPoolExecutor(12) as pool:
        statuses = sorted(pool.map(lambda _: api.try_bind(**fields).status, range(12)))
    assert statuses == [202] * 6 + [409] * 6


def test_a_pass_is_nearly_free_unless_a_request_could_use_what_has_changed(rig):
    def statements():
        with rig.statements() as seen:
            rig.run("queue")
        return len(seen)

    assert statements() == 1
    fill(rig)
    for _ in range(3):
        enqueue(rig, HALF)
    assert statements() == 3
    rig.start_agent("two")
    conduct(rig)
    rig.release(rig.bind({"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}))
    assert statements() == 5


def test_two_conductors_serve_each_request_once(rig, api):
    bound = fill(rig)
    waiting = [enqueue(rig, HALF) for _ in range(5)]
    for each in bound:
        rig.release(each)
    conductors = [list_periodic_tasks(rig.conf("controller"), rig.ledger) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tasks: [tasks[name][1]() for name in ("queue", "holds")], conductors))
    conduct(rig)
    assert states(rig, *waiting) == ["Bound"] * 4 + ["Queued"]
    assert len(api.all("accelerator_requests")) == 4


def test_a_cancellation_at_any_point_of_a_pass_leaves_nothing_bound(rig, api):
    rig.bind(CARD)
    for number in range(0, 24, 3):
        card = rig.bind(CARD)
        waiting = enqueue(rig, CARD)
        rig.release(card)
        path = f"/v2/bindings/{waiting['uuid']}"
        with before_statement(rig, number, lambda path=path: api.expect(204, "DELETE", path)):
            rig.run("queue")
        api.send("DELETE", path)
        conduct(rig)
        assert (len(api.all("bindings")), len(api.all("accelerator_requests"))) == (1, 2)
