"""The free part of a card in use changes its type, for Nova and for Kubernetes."""

import random
from contextlib import ExitStack

import pytest

from accel.drivers.contract.nvml import VgpuType
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.support.api import ARQS, new_uuid
from tests.support.supply import Node, Nova, Placement

DRIVERS = "[agent]\nenabled_drivers = nvidia_gpu_driver\n"
CONFIG = f"""{DRIVERS}
[DEFAULT]
host_timeout = 100000
heartbeat_interval = 10000
periodic_interval = 10000
[placement]
auth_type = none
endpoint_override = http://placement.invalid
[nova]
oldest_compute_release = 34
"""
CARDS = "0000:41:00.0", "0000:42:00.0"
CARD = CARDS[0]
ONE, TWO, THREE, Q, C = (f"nvidia-{number}" for number in (474, 475, 476, 746, 754))
TYPES = (
    VgpuType(474, "GRID A100-1-5C", 5120, 7, 1, 19),
    VgpuType(475, "GRID A100-2-10C", 10240, 3, 1, 14),
    VgpuType(476, "GRID A100-3-20C", 20480, 2, 1, 9),
)
SLICE, HALF = "mig-1g.10gb", "mig-3g.40gb"


def group(offer):
    return {
        "resources:VGPU": "1",
        f"trait:CUSTOM_MDEV_{offer.upper().replace('-', '_')}": "required",
    }


def mig_backed(address=CARD):
    terms = {"types": TYPES, "total_vfs": 8, "mig": True}
    return NvidiaGpu(address=address, model="a100", interface="mdev-vf", **terms)


@pytest.fixture
def open_nova(open_rig, monkeypatch):
    def opened(*cards):
        placement = Placement(monkeypatch, ["one"])
        rig = stack.enter_context(open_rig(CONFIG, ()))
        rig.start_agent("one", Machine(nvidia=list(cards)))
        nova = Nova(rig, placement)
        nova.conduct_while_waiting(monkeypatch)
        nova.conduct()
        return nova

    with ExitStack() as stack:
        yield opened


def state(api, card=CARD):
    supply = api.deployable(card)["supply"]
    return supply["state"], supply["offer"]


def shown(nova, card=CARD):
    """The free units of each class."""
    uuid = nova.api.deployable(card)["rp_uuid"]
    names = nova.placement.providers[uuid]["inventories"]
    return {name.rpartition("_")[2]: max(0, nova.placement.free(uuid, name)) for name in names}


def delete_before_the_conductor_looks(nova, instance):
    nova.api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
    del nova.placement.claims[instance]


def held(api):
    return sorted(van["offer"] for van in api.all("vans") if van["state"] == "Ready")


def test_one_card_serves_nova_three_sizes_and_leaves_each_in_place(open_nova):
    nova = open_nova(mig_backed())
    three = nova.boot(group(THREE))
    before = nova.api.all("vans")

    assert nova.boot(group(TWO))
    assert shown(nova) == {"VGPU": 1, "475": 1, "476": 0}
    assert [bool(nova.boot(group(ONE))) for _ in range(3)] == [True, True, False]

    assert held(nova.api) == [ONE, ONE, TWO, THREE]
    assert before[0] in nova.api.all("vans")
    assert not nova.boot(group(THREE))
    nova.delete(three)
    assert nova.boot(group(THREE))


def test_a_minimum_of_memory_gets_the_smallest_type_that_a_free_part_can_be(open_nova):
    nova = open_nova(mig_backed())
    for size in ("16G", "8G", "4G"):
        assert nova.boot({"resources:GPU": "1", "accel:min_memory": size})
    assert held(nova.api) == [ONE, TWO, THREE]


def test_types_of_one_size_share_a_card_and_another_size_does_not(open_nova):
    nova = open_nova(NvidiaGpu(address=CARD, interface="mdev-vf"))
    assert nova.boot(group(Q))
    assert not nova.boot(group("nvidia-747"))
    assert [bool(nova.boot(group(each))) for each in (C, C, Q, C)] == [True, True, True, False]
    assert held(nova.api) == [Q, Q, C, C]


@pytest.mark.parametrize("bound", ["during the retype", "after it"])
def test_a_claim_that_is_not_bound_yet_keeps_its_room(open_nova, monkeypatch, bound):
    nova = open_nova(mig_backed())
    nova.boot(group(THREE))
    slow = nova.claim(group(THREE))
    nova.conduct(60)
    nova.profile(group(ONE))
    with monkeypatch.context() as without_waiting:
        without_waiting.setattr("accel.api.context.RequestContext.wait", lambda *_: None)
        wanted = nova.fetch(group(ONE))
    assert (state(nova.api), shown(nova)["VGPU"]) == (("draining", THREE), 0)

    if bound == "during the retype":
        nova.patch(group(THREE), slow)
    nova.conduct(15)
    assert not nova.placement.candidates(wanted)
    if bound == "after it":
        assert state(nova.api) == ("open", THREE)
        nova.patch(group(THREE), slow)
    assert held(nova.api) == [THREE, THREE]


def test_a_stale_candidate_and_an_ended_allocation_give_no_room_that_is_not_there(
    open_nova, monkeypatch
):
    nova = open_nova(mig_backed())
    small, stale = nova.boot(group(ONE)), nova.fetch(group(ONE))
    (card,) = nova.placement.candidates(stale)
    nova.conduct(60)
    assert nova.boot(group(THREE))
    assert not nova.placement.claim(card, stale, new_uuid())

    # No conductor has seen the release yet, and one slice is too small for the type on offer.
    monkeypatch.setattr("accel.api.context.RequestContext.wait", lambda *_, **__: None)
    delete_before_the_conductor_looks(nova, small)
    assert shown(nova) == {"VGPU": 0, "474": 0, "476": 0}


@pytest.mark.parametrize("named_by", ["instance", "arqs"])
def test_the_end_of_a_small_unit_is_not_granted_as_a_large_one(open_nova, named_by):
    nova = open_nova(mig_backed())
    small, _ = nova.boot(group(ONE)), nova.boot(group(ONE))
    nova.boot(group(TWO))
    nova.fetch(group(THREE))
    (arq,) = nova.api.get(f"{ARQS}?instance={small}")["arqs"]
    value = small if named_by == "instance" else arq["uuid"]

    nova.api.expect(204, "DELETE", f"{ARQS}?{named_by}={value}")
    del nova.placement.claims[small]

    granted = shown(nova)["VGPU"]
    nova.conduct()
    assert granted == shown(nova)["VGPU"] > 0


def test_a_request_that_any_type_serves_is_bound_as_the_one_that_it_was_granted(open_nova):
    nova, anything = open_nova(mig_backed()), {"resources:VGPU": "1"}
    nova.boot(group(ONE))
    nova.boot(group(TWO))
    granted = [nova.claim(anything), nova.claim(group(TWO))]
    nova.patch(anything, granted[0])
    nova.patch(group(TWO), granted[1])
    assert held(nova.api) == [ONE, TWO, TWO, TWO]


def test_nova_is_given_a_free_part_before_an_idle_card(open_nova):
    nova = open_nova(*map(mig_backed, CARDS))
    first, second = nova.boot(group(THREE)), nova.boot(group(ONE))
    assert nova.placement.claims[first][0] == nova.placement.claims[second][0]


class Crash(BaseException):
    pass


def test_no_claim_is_refused_whatever_the_order_of_claims_binds_and_crashes(open_nova):
    nova, chance = open_nova(mig_backed()), random.Random(6)
    placement, anything = nova.placement, {"resources:VGPU": "1"}
    claimed, bound = [], [nova.boot(group(each)) for each in (ONE, TWO)]
    sizes, served, granted = [*map(group, (ONE, TWO, THREE)), anything], {}, set()

    def claim(wanted):
        instance, found = new_uuid(), placement.candidates(served[repr(wanted)])
        if found and placement.claim(found[0], served[repr(wanted)], instance):
            claimed.append((wanted, instance))
            granted.add(repr(wanted))

    def crash_now_and_then(*_call):
        if chance.random() < 0.1:
            raise Crash

    served[repr(anything)] = nova.fetch(anything)
    for _ in range(24):
        step, wanted = chance.random(), chance.choice(sizes)
        if step < 0.4:
            served[repr(wanted)] = nova.fetch(wanted)
            claim(wanted)
        elif step < 0.8 and claimed:
            wanted, instance = claimed.pop(chance.randrange(len(claimed)))
            nova.patch(wanted, instance)
            bound.append(instance)
        elif len(bound) > 1:
            delete_before_the_conductor_looks(nova, bound.pop(chance.randrange(len(bound))))
            claim(anything)
        placement.before = crash_now_and_then
        try:
            nova.conduct(chance.choice([0, 0, 15]))
        except Crash:
            placement.before = lambda *_: None
            nova.rig.advance(60, 60)  # The dead conductor's lease ends.
        placement.before = lambda *_: None
    for wanted, instance in claimed:
        nova.patch(wanted, instance)
    assert len(granted) > 2


@pytest.fixture
def node(open_rig):
    """Two cards, of which the first has one slice in use."""
    with open_rig(DRIVERS, ()) as rig:
        cards = [NvidiaGpu(address=address, model="h100") for address in CARDS]
        rig.start_agent("one", Machine(nvidia=cards))
        node = Node(rig, "one")
        node.say({"first": SLICE})
        node.bind(CARD, SLICE)
        yield node


@pytest.mark.parametrize("answer", ["withdrawn", "kept", "none, as the pod has gone"])
def test_kubernetes_gets_a_free_part_before_an_idle_card_once_the_node_agrees(node, answer):
    assert node.say({"pod": HALF}) == {"pod": "coming"}
    card = node.part(CARD)
    assert (card["state"], node.part(CARDS[1])["state"]) == ("draining", "blank")
    assert "not as" in node.bind(CARD, HALF, 409).fault

    if answer == "withdrawn":
        said = node.say({"pod": HALF}, withdrawn={card["uuid"]: card["serial"]})
        assert (said, node.offers(CARD)) == ({"pod": "offered"}, {HALF: (1, 1)})
        node.bind(CARD, HALF)
        assert held(node.api) == [SLICE, HALF]
        return
    if answer == "kept":
        assert node.say({"pod": HALF}, kept={card["uuid"]: card["serial"]}) == {"pod": "offered"}
        assert node.offers(CARDS[1]) == {HALF: (2, 2)}
    else:
        node.say({})
    assert (state(node.api), node.offers(CARD)) == (("open", SLICE), {SLICE: (7, 6)})


def test_more_deployables_must_be_distinct_whole_cards_of_one_host(node):
    node.rig.start_agent("two", Machine(nvidia=[NvidiaGpu(address=CARD, model="h100")]))
    names = (f"one_{CARD}", f"one_{CARDS[1]}", f"two_{CARD}")
    first, second, elsewhere = (node.api.deployable(name)["uuid"] for name in names)
    body = {"instance_uuid": new_uuid(), "scheduler": "kubernetes", "deployable_uuid": first}
    for offer, more, status, says in [
        ("whole", [first], 400, "twice"),
        ("whole", [second, second], 400, "twice"),
        ("whole", [new_uuid()], 404, "more_deployable_uuids: there is no"),
        ("whole", [elsewhere], 400, "not on the host"),
        (SLICE, [second], 400, "not a whole card"),
    ]:
        asked = {**body, "offer": offer, "more_deployable_uuids": more}
        assert says in node.api.expect(status, "POST", "/v2/bindings", asked).fault
    assert held(node.api) == [SLICE]
