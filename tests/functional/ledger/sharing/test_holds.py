"""Cards that are held back for a queued request, so that smaller ones do not starve it."""

import pytest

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
from tests.support.quotas import set_quota
from tests.support.supply import LARGE, WITH_PLACEMENT, Node, Nova, Placement

HOLD_TIME = 600
QUEUE = f"[queue]\nhold_time = {HOLD_TIME}\n"


@pytest.fixture
def rig(open_rig):
    with open_rig(CONFIG + QUEUE, ()) as rig:
        add_host(rig, "one", 2)
        yield rig


def test_a_large_request_gets_the_host_with_the_fewest_to_wait_for(rig, api):
    add_host(rig, "two", 2)
    for _ in range(3):
        rig.bind(HALF, hostname="one")
    last = rig.bind(HALF, hostname="two")
    large = enqueue(rig, CARD, CARD)
    assert held_back(rig) == {large["uuid"]: ("two", 2)}
    assert (
        "2 cards are held back for it on two until 2030-01-01 00:10"
        in (api.binding(large)["reason"])
    )

    assert rig.bind(HALF)["hostname"] == "one"
    refused = api.try_bind(HALF)
    assert refused.status == 409
    assert "held back for a queued request until" in refused.fault
    explained = api.get(f"/v2/candidates?device_profile_name={api.profile(HALF)}")
    assert "2 cards are held back for a queued request" in explained["summary"]
    card = api.all("deployables", "hostname=two")[1]
    assert "held back" in card["unavailable"]
    assert not any(o["free"] for o in card["offers"])
    # Even one that comes first in the order.
    small = enqueue(rig, HALF, project_id="holds nothing")
    assert api.binding(small)["position"] == 1

    release(rig, last)
    assert states(rig, large, small) == ["Bound", "Queued"]
    assert list(held_back(rig)) == [small["uuid"]]


def test_a_hold_ends_with_its_request_or_its_time(rig, api):
    rig.bind(HALF)
    api.release(enqueue(rig, CARD, CARD))
    rig.release(rig.bind(CARD))

    enqueue(rig, CARD, CARD, queue_timeout=5)
    conduct(rig, 5)
    rig.release(rig.bind(CARD))

    large = enqueue(rig, CARD, CARD)
    small = enqueue(rig, QUARTER)
    conduct(rig, HOLD_TIME - 1)
    assert held_back(rig) == {large["uuid"]: ("one", 2)}
    conduct(rig, 1)
    assert (held_back(rig), states(rig, large, small)) == ({}, ["Queued", "Bound"])
    conduct(rig, HOLD_TIME - 1)
    assert held_back(rig) == {}
    conduct(rig, 60)
    assert held_back(rig) == {large["uuid"]: ("one", 2)}


def test_a_hold_moves_to_a_better_host_and_off_a_drained_one_and_keeps_its_end(rig, api):
    add_host(rig, "two", 2)
    on_one = [rig.bind(HALF, hostname="one") for _ in range(3)]
    for _ in range(2):
        rig.bind(HALF, hostname="two")
    large = enqueue(rig, CARD, CARD)
    until = api.all("queue")[0]["held_back"]["until"]

    release(rig, *on_one[1:])
    conduct(rig, 10)
    assert held_back(rig) == {large["uuid"]: ("one", 2)}
    api.expect(204, "POST", "/v2/hosts/one/drain", {})
    conduct(rig, 10)
    assert held_back(rig) == {large["uuid"]: ("two", 2)}
    assert api.all("queue")[0]["held_back"]["until"] == until


def test_young_units_are_waited_for_rather_than_old_ones(rig):
    add_host(rig, "two", 2)
    rig.bind(HALF, hostname="one")
    rig.advance(3600, 3600)
    for _ in range(3):
        rig.bind(HALF, hostname="two")
    large = enqueue(rig, CARD, CARD)
    assert held_back(rig) == {large["uuid"]: ("two", 2)}


@pytest.mark.parametrize(("limit", "served"), [(3, "large"), (10, "small")])
def test_a_host_that_becomes_free_at_once_goes_to_a_holder_if_that_is_fair(rig, limit, served):
    add_host(rig, "two", 2)
    add_host(rig, "three", 1)
    set_quota(rig.api, {"cards": 4}, "p")
    set_quota(rig.api, {"cards": limit}, "q")
    for project, group in (("p", HALF), ("q", QUARTER), ("q", QUARTER)):
        rig.bind(group, hostname="one", project_id=project)
    rig.bind(HALF, hostname="three", project_id="p")
    whole = rig.bind(CARD, CARD, hostname="two")
    asked = {"large": enqueue(rig, CARD, CARD, project_id="p")}
    asked["small"] = enqueue(rig, CARD, project_id="q")
    assert rig.api.binding(asked["small"])["position"] == 1
    assert held_back(rig) == {asked["large"]["uuid"]: ("one", 2)}

    rig.release(whole)
    rig.run("queue")
    assert [name for name, each in asked.items() if states(rig, each) != ["Queued"]] == [served]


def test_holds_are_limited_for_each_project_and_for_all(open_rig):
    with open_rig(CONFIG + QUEUE + "max_held_percent = 25\n", ()) as rig:
        for host in "abcd":
            add_host(rig, host, 2)
            rig.bind(HALF, hostname=host)
        add_host(rig, "too-small", 1)
        asked = [
            enqueue(rig, CARD, CARD, project_id=project, **fields)
            for project, fields in (("p", {}), ("p", {"hostname": "d"}), ("q", {}), ("r", {}))
        ]
        assert held_back(rig) == {asked[0]["uuid"]: ("a", 2), asked[2]["uuid"]: ("b", 2)}


def test_only_what_the_quota_allows_is_held_back(open_rig):
    with open_rig(CONFIG + QUEUE + "max_held_percent = 100\n", ()) as rig:
        for host in "ab":
            add_host(rig, host, 2)
            rig.bind(HALF, hostname=host)
        set_quota(rig.api, {"cards": 3}, "p")
        for _ in range(2):
            enqueue(rig, CARD, CARD, project_id="p")
        for limit, holds in ((3, 1), (4, 2), (1, 0)):
            set_quota(rig.api, {"cards": limit}, "p")
            conduct(rig)
            assert len(held_back(rig)) == holds


def test_nova_is_offered_no_held_back_card_but_keeps_what_it_was_granted(open_rig, monkeypatch):
    placement = Placement(monkeypatch, ["one"])
    with open_rig(CONFIG + QUEUE + WITH_PLACEMENT, ()) as rig:
        add_host(rig, "one", 2)
        nova = Nova(rig, placement)
        first = nova.boot(HALF)
        granted = nova.claim(HALF)
        large = enqueue(rig, CARD, CARD)
        nova.conduct()
        assert nova.claim(HALF) is None

        nova.delete(first)
        conduct(rig)
        assert "Placement has granted" in rig.api.binding(large)["reason"]
        nova.patch(HALF, granted)
        nova.delete(granted)
        conduct(rig)
        assert states(rig, large) == ["Bound"]
        release(rig, large)
        assert nova.boot(HALF)


def test_kubernetes_is_offered_no_held_back_unit_but_keeps_what_it_was_granted(rig):
    node, card = Node(rig, "one"), "0000:10:00.0"
    node.say({"pod": LARGE})
    first = node.bind(card, LARGE).json
    large = enqueue(rig, CARD, CARD)
    assert (node.offers(card), node.part(card)["unavailable"]) == ({LARGE: (1, 0)}, None)
    assert node.say({"next": LARGE}) == {"next": "refused"}

    granted = node.bind(card, LARGE).json
    release(rig, first, granted)
    assert states(rig, large) == ["Queued"]
    node.put(withdrawn={each["uuid"]: each["serial"] for each in node.put()["deployables"]})
    conduct(rig)
    assert states(rig, large) == ["Bound"]


def test_a_held_back_card_is_taken_rather_than_one_that_kubernetes_must_withdraw(rig):
    node = Node(rig, "one")
    node.say({"pod": LARGE})
    pods = [node.bind("0000:10:00.0", LARGE).json for _ in range(2)]
    rig.bind(CARD)
    add_host(rig, "two", 1)
    in_the_way = rig.bind(HALF)
    large = enqueue(rig, CARD)
    assert held_back(rig) == {large["uuid"]: ("two", 1)}

    release(rig, in_the_way, *pods)

    assert states(rig, large) == ["Bound"]


def test_on_one_host_older_small_requests_do_not_delay_the_hold_of_a_large_one_ahead(rig):
    bound = [rig.bind(HALF, project_id=project) for project in "ppqq"]
    for project in "pqpq":
        enqueue(rig, CARD, project_id=project)
    large = enqueue(rig, CARD, CARD, project_id="holds nothing")
    assert held_back(rig) == {large["uuid"]: ("one", 2)}
    for each in bound:
        release(rig, each)
    assert states(rig, large) == ["Bound"]


def test_a_hold_has_its_whole_time_unless_its_cards_have_been_waited_for_in_vain(rig):
    def ends(binding):
        return rig.api.binding(binding)["reason"].partition(" UTC")[0][-8:]

    in_the_way = rig.bind(CARD)
    first, second, third = (enqueue(rig, CARD, CARD, queue_timeout=t) for t in (100, 900, 900))
    conduct(rig, 100)
    assert (states(rig, first), ends(second)) == (["BindFailed"], "00:10:00")
    conduct(rig, 200)
    release(rig, in_the_way)
    assert (states(rig, second), ends(third)) == (["Bound"], "00:15:00")


def test_a_small_hold_that_has_run_out_does_not_close_its_host_to_a_large_one(rig):
    rig.bind(CARD, CARD)
    enqueue(rig, CARD)
    conduct(rig, HOLD_TIME)
    assert held_back(rig) == {}
    large = enqueue(rig, CARD, CARD)
    assert held_back(rig) == {large["uuid"]: ("one", 2)}
