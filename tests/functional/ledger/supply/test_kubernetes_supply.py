"""What a host offers to Kubernetes, where there is no Placement."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import ARQS, bind_patch, new_uuid, vgpu
from tests.support.hardware import GPU, OFS
from tests.support.supply import LARGE, SMALL, Node


@pytest.fixture
def node(rig):
    return Node(rig, "one")


def test_what_has_one_mode_needs_no_demand_and_a_quiet_node_writes_nothing(rig, node):
    assert node.offers("FakeDevice") == {"fake": (16, 16)}
    assert node.offers(OFS) == {"region": (1, 1)}
    card = node.part(GPU)
    assert (card["state"], card["scheduler"], card["offers"]) == ("blank", None, [])
    assert {o["name"]: o["total"] for o in card["possible"]} == {SMALL: 4, LARGE: 2}

    node.say({"pod": LARGE})
    with rig.statements() as seen:
        node.say({"pod": LARGE})
    assert all(statement.startswith("SELECT") for statement in seen)


def test_a_demand_opens_a_card_which_then_serves_only_that_type(rig, api, node):
    assert "state a demand" in node.bind(GPU, LARGE, 409).fault
    assert node.say({"pod": LARGE}) == {"pod": "offered"}

    assert f"offered as {LARGE}" in node.bind(GPU, SMALL, 409).fault
    (van,) = api.binding(node.bind(GPU, LARGE).json)["vans"]
    assert (van["state"], van["offer"], van["scheduler"]) == ("Ready", LARGE, "kubernetes")
    assert node.offers(GPU) == {LARGE: (2, 1)}
    assert node.say({"other": SMALL}) == {"other": "refused"}

    (arq,) = api.arqs(vgpu(LARGE))
    patch = {arq: bind_patch(api.deployable(GPU), new_uuid())}
    assert "offered to Kubernetes" in api.expect(409, "PATCH", ARQS, patch).fault
    rig.bind(vgpu(LARGE))
    assert node.offers(GPU) == {LARGE: (1, 0)}


@pytest.mark.parametrize("answer", ["withdrawn", "kept", "bind"])
def test_a_change_of_type_waits_for_the_nodes_answer(rig, node, answer):
    node.say({"first": LARGE})
    assert node.say({"first": LARGE, "pod": SMALL}) == {"first": "offered", "pod": "refused"}
    assert node.say({"pod": SMALL}) == {"pod": "coming"}
    card = node.part(GPU)
    assert (card["state"], card["offers"][0]["name"]) == ("draining", LARGE)
    rig.advance(120, step=30)
    late = {card["uuid"]: card["serial"] - 1}
    assert node.say({"pod": SMALL}, withdrawn=late) == {"pod": "coming"}

    if answer == "bind":
        node.bind(GPU, LARGE)
    said = {"kept" if answer == "kept" else "withdrawn": {card["uuid"]: card["serial"]}}
    state = node.say({"pod": SMALL}, **said)["pod"]

    expected = ("offered", [SMALL]) if answer == "withdrawn" else ("refused", [LARGE])
    assert (state, list(node.offers(GPU))) == expected
    assert node.part(GPU)["state"] == "open"
    if answer == "kept":
        rig.advance(60, step=30)
        assert node.say({"pod": SMALL}) == {"pod": "coming"}


@pytest.mark.short
def test_of_the_nodes_that_state_a_demand_one_serves_it(open_rig):
    with open_rig(hosts=("one", "two", "three")) as rig:
        nodes = [Node(rig, host) for host in rig.agents]
        with ThreadPoolExecutor(3) as pool:
            states = list(pool.map(lambda node: node.say({"pod": LARGE})["pod"], nodes))
        assert sorted(states) == ["elsewhere", "elsewhere", "offered"]
        assert [bool(node.offers(GPU)) for node in nodes] == [s == "offered" for s in states]

        winner = nodes.pop(states.index("offered"))
        for _ in range(3):
            rig.advance(40, step=40)
            assert (winner.say({"pod": LARGE}), nodes[0].say({"pod": LARGE})) == (
                {"pod": "offered"},
                {"pod": "elsewhere"},
            )
        winner.say({})
        assert nodes[0].say({"pod": LARGE}) == {"pod": "offered"}
        rig.advance(60, step=30)
        assert nodes[1].say({"pod": LARGE}) == {"pod": "offered"}


def test_demands_do_not_share_units_and_can_be_narrowed(api, node):
    assert list(node.say(dict.fromkeys("abc", LARGE)).values()) == ["offered", "offered", "refused"]
    fpgas = {"key": "regions", "offers": ["region"], "amount": 2}
    for demand, state in [
        (fpgas, "offered"),
        ({**fpgas, "amount": 3}, "refused"),
        ({**fpgas, "deployables": [api.deployable(OFS)["uuid"]]}, "refused"),
        ({"key": "k", "resource_class": "FPGA", "traits": ["CUSTOM_FAKE_DEVICE"]}, "offered"),
        ({"key": "k", "resource_class": "VGPU", "traits": ["CUSTOM_FAKE_DEVICE"]}, "refused"),
    ]:
        (answer,) = api.expect(200, "PUT", "/v2/supply/one", {"demands": [demand]}).json["demands"]
        assert (answer["state"], bool(answer["reason"])) == (state, state == "refused")


def test_a_card_that_nova_holds_is_not_offered(rig, api, node):
    (arq,) = api.arqs(vgpu(LARGE))
    api.expect(202, "PATCH", ARQS, {arq: bind_patch(api.deployable(GPU), new_uuid())})
    assert node.say({"pod": LARGE}) == {"pod": "refused"}


def test_bad_input_is_named(api, node):
    assert "no agent" in api.expect(404, "PUT", "/v2/supply/nowhere", {}).fault
    twice = {"demands": [{"key": "k"}, {"key": "k"}]}
    assert "twice" in api.expect(400, "PUT", "/v2/supply/one", twice).fault
    assert "no offer 'huge'" in node.bind(GPU, "huge", 404).fault
    for body, field in [({"offer": LARGE}, "deployable_uuid"), ({}, "device_profile_name")]:
        reply = api.expect(400, "POST", "/v2/bindings", {"instance_uuid": new_uuid(), **body})
        assert field in reply.fault
