"""What Placement offers as demand changes. tests/openstack has the real Placement and Nova."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest

from accel.bitstreams.directory import Directory
from accel.cmd.conductor import list_periodic_tasks
from accel.db import tables
from accel.errors import Unavailable
from accel.ledger.admin import index_rebuild
from accel.sim import bitstreams
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu, GpuType
from accel.sim.machine import Machine
from tests.support.api import function, new_uuid, vgpu
from tests.support.hardware import GPU, OFS
from tests.support.supply import LARGE, SMALL, Node, Nova, Placement

CONFIG = """
[DEFAULT]
host_timeout = 100000
heartbeat_interval = 10000
periodic_interval = 10000
[placement]
auth_type = none
endpoint_override = http://placement.invalid
supply_wait = {wait}
[nova]
oldest_compute_release = 34
"""
A, B = vgpu(SMALL), vgpu(LARGE)
WHOLE = {"resources:FPGA": "1", "trait:CUSTOM_FPGA_INTEL": "required"}
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}


@pytest.fixture
def open_nova(open_rig, monkeypatch):
    def opened(machine, wait=0):
        placement = Placement(monkeypatch, ["one"])
        rig = stack.enter_context(open_rig(CONFIG.format(wait=wait), ()))
        rig.start_agent("one", machine)
        nova = Nova(rig, placement)
        nova.conduct()
        return nova

    with ExitStack() as stack:
        yield opened


@pytest.fixture
def nova(open_nova):
    """One idle card, open as type A, which the only profile asks for."""
    nova = open_nova(Machine([Gpu(address=GPU)]))
    assert (state(nova), shown(nova)) == (("blank", None), {})
    nova.profile(A)
    nova.conduct()
    assert state(nova) == ("open", SMALL)
    return nova


@pytest.fixture
def fpga(open_nova):
    """One region of four functions."""
    return open_nova(Machine(fpgas=[Fpga(address=OFS)]))


def state(nova, suffix=GPU):
    supply = nova.api.deployable(suffix)["supply"]
    return supply["state"], supply["offer"]


def provider(nova, suffix=GPU):
    return nova.placement.providers[nova.api.deployable(suffix)["rp_uuid"]]


def shown(nova, suffix=GPU):
    """The free units of each class."""
    found = provider(nova, suffix)
    free = {name: nova.placement.free(found["uuid"], name) for name in found["inventories"]}
    return {name.removeprefix("CUSTOM_ACCEL_"): units for name, units in free.items()}


def pin(nova, *offers):
    for offer in offers:
        body = {"deployable_id": nova.api.deployable(GPU)["uuid"], "key": "mode", "value": offer}
        nova.api.expect(201, "POST", "/v2/attributes", body)
    nova.conduct()


@pytest.mark.short
def test_a_card_changes_its_type_once_it_is_idle_and_has_been_withdrawn(nova):
    servers = [nova.boot(A) for _ in range(4)]
    assert all(servers)
    assert (nova.boot(A), nova.boot(B), state(nova)) == (None, None, ("open", SMALL))
    nova.delete(*servers[1:])
    assert (nova.boot(B), shown(nova)["VGPU"]) == (None, 3)

    nova.delete(servers[0])
    nova.fetch(B)
    nova.conduct(5)
    assert (state(nova), shown(nova)) == (("draining", SMALL), {"VGPU": 0, "TYPE_SIMGPU_SMALL": 0})
    nova.conduct(5)

    assert shown(nova) == {"VGPU": 2, "TYPE_SIMGPU_LARGE": 2}
    assert "CUSTOM_MDEV_SIMGPU_SMALL" not in provider(nova)["traits"]
    assert nova.boot(B)
    assert list(nova.rig.hardware["one"].mdevs().values()) == [LARGE]
    events = [e["event"] for e in nova.api.all("history") if e["subject"] == f"one_{GPU}"]
    changes = [event.partition(".")[2] for event in events if event.startswith("deployable.")]
    assert changes == ["open", "draining", "blank", "open"]


@pytest.mark.parametrize("wait", [5, 20])
def test_novas_fetch_waits_for_a_retype_only_if_that_can_end_in_time(open_nova, monkeypatch, wait):
    nova = open_nova(Machine([Gpu(address=GPU)]), wait)
    nova.conduct_while_waiting(monkeypatch)
    nova.delete(nova.boot(A))
    began = nova.rig.seconds

    assert bool(nova.boot(B)) == (wait == 20)
    assert nova.rig.seconds - began == (10 if wait == 20 else 5)


def test_only_nova_is_given_the_added_classes(nova):
    person = nova.api.with_headers({"X-Roles": "admin", "X-Project-Id": "p"})
    assert person.all("device_profiles", f"name={nova.profile(B)}")[0]["groups"] == [B]
    nova.conduct()
    assert state(nova) == ("open", SMALL)

    assert nova.fetch(A) == {**A, "resources:CUSTOM_ACCEL_TYPE_SIMGPU_SMALL": "1"}
    for group in (FAKE, {"resources:VGPU": "1"}):
        assert nova.fetch(group) == group


def test_a_candidate_from_before_a_change_cannot_be_claimed(nova):
    stale = nova.fetch(A)
    (card,) = nova.placement.candidates(stale)
    pin(nova, LARGE)
    nova.conduct(10)
    assert shown(nova)["VGPU"] == 2
    assert not nova.placement.claim(card, stale, new_uuid())


@pytest.mark.parametrize("bound", ["during the retype", "after it"])
def test_a_claim_from_before_the_retype_keeps_its_card(nova, bound):
    instance = nova.claim(A)
    nova.conduct(35)
    nova.fetch(B)
    assert state(nova) == ("draining", SMALL)

    nova.conduct(20 if bound == "after it" else 0)
    nova.patch(A, instance)
    nova.conduct(20)

    assert (state(nova), shown(nova)["VGPU"]) == (("open", SMALL), 3)


def test_a_stale_claim_is_served_if_the_ledger_can_and_allocations_are_left_alone(nova):
    card = provider(nova)["uuid"]
    nova.patch(B, new_uuid(), provider=card)
    assert (state(nova), list(shown(nova))) == (("open", LARGE), ["VGPU", "TYPE_SIMGPU_LARGE"])

    assert "cannot share it" in nova.patch(A, new_uuid(), 404, card).fault
    assert all(call.startswith("GET") for call in nova.placement.calls if "allocations" in call)


def test_a_binding_takes_an_idle_card_of_any_type_but_no_unit_that_was_granted(nova):
    rig, first = nova.rig, nova.claim(A)
    assert "Placement has granted" in nova.api.try_bind(B).fault
    held = [rig.bind(A) for _ in range(3)]
    assert "Placement has granted" in nova.api.try_bind(A).fault
    nova.patch(A, first)

    nova.delete(first)
    for binding in held:
        rig.release(binding)
    rig.bind(B)
    nova.conduct()
    assert shown(nova) == {"VGPU": 1, "TYPE_SIMGPU_LARGE": 1}


def test_a_claim_that_slips_in_behind_a_binding_is_the_only_loser(nova):
    served = nova.fetch(A)
    nova.rig.bind(B)
    late = new_uuid()
    assert nova.placement.claim(provider(nova)["uuid"], served, late)

    nova.patch(A, late, 404)
    assert late in nova.api.deployable(GPU)["placement"]["fault"]
    assert nova.boot(B) is None
    nova.delete(late)
    nova.conduct(5)
    assert nova.boot(B)


def test_a_binding_does_not_need_placement(nova):
    def down(*_call):
        raise Unavailable("Placement is not available")

    nova.placement.before = down
    nova.rig.bind(B)


def test_an_operator_can_limit_a_card_to_some_types(open_nova):
    gpu = Gpu(address=GPU)
    gpu.types["simgpu-tiny"] = GpuType("SIM-1Q", 8, 1, 1024)
    nova = open_nova(Machine([gpu]))
    pin(nova, SMALL, LARGE)

    assert nova.boot(vgpu("simgpu-tiny")) is None
    assert nova.api.try_bind(vgpu("simgpu-tiny")).status == 409
    assert nova.boot(B)


class Crash(BaseException):
    pass


def test_a_conductor_may_die_at_any_call_of_a_change(nova):
    """Known fault: a conductor dies at any call of a change of type. Another finishes it."""
    wanted, other, number = B, A, 0
    while True:
        calls = iter(range(number, -1, -1))

        def die(*_call, calls=calls):
            if next(calls, None) == 0:
                raise Crash

        nova.placement.before = die
        body = {"deployable_id": nova.api.deployable(GPU)["uuid"], "key": "mode"}
        mode = LARGE if wanted is B else SMALL
        made = nova.api.expect(201, "POST", "/v2/attributes", {**body, "value": mode}).json
        try:
            for seconds in (0, 10):
                nova.rig.seconds += seconds
                nova.rig.run("publish")
        except Crash:
            nova.rig.duties = list_periodic_tasks(nova.rig.conf("controller"), nova.rig.ledger)
        else:
            break
        for seconds in (60, 10):
            nova.rig.seconds += seconds
            nova.rig.run("publish")
        assert (len(nova.placement.candidates(wanted)), nova.placement.candidates(other)) == (1, [])
        nova.api.expect(204, "DELETE", f"/v2/attributes/{made['uuid']}")
        wanted, other, number = other, wanted, number + 1
    assert number > 12


@pytest.mark.parametrize("held_up_at", ["GET /resource_providers", "traits", "PUT"])
def test_a_conductor_that_was_held_up_reopens_nothing(nova, held_up_at):
    """Known fault: a conductor is held up while another gives a card to Kubernetes. It reopens
    nothing.
    """
    rig, node = nova.rig, Node(nova.rig, "one")
    second = list_periodic_tasks(rig.conf("controller"), rig.ledger)["publish"][1]
    rig.run("sweep")
    binding = rig.bind(A)

    def overtake(method, path):
        if held_up_at in f"{method} {path}":
            nova.placement.before = lambda *_call: None
            rig.release(binding)
            node.say({"pod": LARGE})
            for _ in range(2):
                second()
                rig.seconds += 10
            assert node.offers(GPU) == {LARGE: (2, 2)}
            nova.placement.before = lambda *_call: offered.append(shown(nova))

    offered, nova.placement.before = [], overtake
    rig.run("publish")

    assert not any([*offered, shown(nova)])
    assert node.offers(GPU) == {LARGE: (2, 2)}


def test_a_card_goes_to_kubernetes_and_back_and_is_never_offered_to_both(nova):
    rig, node = nova.rig, Node(nova.rig, "one")
    assert node.offers("FakeDevice") == {}
    server = nova.boot(A)
    assert node.say({"pod": LARGE}) == {"pod": "refused"}
    nova.delete(server)
    assert node.say({"pod": LARGE}) == {"pod": "coming"}
    assert "offered to Nova" in node.bind(GPU, LARGE, 409).fault
    nova.conduct(5)
    assert (node.offers(GPU), shown(nova)["VGPU"]) == ({}, 0)
    nova.conduct(5)
    assert (node.offers(GPU), shown(nova)) == ({LARGE: (2, 2)}, {})

    pod = node.bind(GPU, LARGE).json
    node.say({})
    assert nova.boot(B) is None
    assert "offered to Kubernetes" in nova.patch(B, new_uuid(), 409, provider(nova)["uuid"]).fault
    rig.release(pod)
    assert node.part(GPU)["state"] == "open"
    nova.conduct(60)
    card = node.part(GPU)
    nova.conduct(20)
    assert (card["state"], shown(nova)) == ("draining", {})
    node.put(withdrawn={card["uuid"]: card["serial"]})
    assert nova.boot(A)


def test_a_claim_in_placement_calls_off_the_move_to_kubernetes(nova):
    node = Node(nova.rig, "one")
    nova.claim(A)
    assert node.say({"pod": LARGE}) == {"pod": "coming"}
    nova.conduct(10)
    assert (node.say({"pod": LARGE}), shown(nova)["VGPU"]) == ({"pod": "refused"}, 3)


def test_a_host_that_is_no_compute_node_offers_to_kubernetes_unasked(nova):
    nova.rig.start_agent("two", Machine([Gpu(address=GPU)]))
    node = Node(nova.rig, "two")
    for _ in range(2):
        nova.conduct()
        node.put()
    assert node.offers("FakeDevice") == {"fake": (16, 16)}
    assert node.say({"pod": LARGE}) == {"pod": "offered"}


@pytest.mark.short
def test_a_region_is_taken_whole_or_by_one_function(fpga):
    gzip, crypto = function("gzip"), function("crypto")
    first = fpga.claim(gzip)
    assert (fpga.claim(crypto), fpga.claim(WHOLE)) == (None, None)
    fpga.patch(gzip, first)
    assert (fpga.claim(crypto), fpga.claim(WHOLE)) == (None, None)
    assert any(
        bitstreams.function_id("gzip")[:8].upper() in t for t in provider(fpga, OFS)["traits"]
    )
    more = [fpga.boot(gzip), fpga.boot(function("gzip", 2))]
    assert (all(more), fpga.boot(gzip), fpga.api.free(OFS)["function"]) == (True, None, 0)

    fpga.delete(first, *more)
    whole = fpga.boot(WHOLE)
    assert (bool(whole), fpga.boot(gzip)) == (True, None)
    fpga.delete(whole)
    assert fpga.boot(function("crypto", 4))
    assert all(call.startswith("GET") for call in fpga.placement.calls if "allocations" in call)


def test_a_region_offers_only_what_it_can_load_and_as_many_as_the_bitstream_serves(fpga):
    alien = bitstreams.build("alien", interface=new_uuid())
    (fpga.rig.bitstreams / "alien.gbs").write_bytes(alien)
    assert (fpga.boot(function("alien")), fpga.boot(function("inference", 2))) == (None, None)
    assert [bool(fpga.boot(function("inference"))) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(("rule", "servers"), [("required", 1), ("forbidden", 4)])
def test_a_function_may_ask_for_the_whole_region_or_rule_it_out(fpga, rule, servers):
    group = {**function("gzip"), "trait:CUSTOM_FPGA_WHOLE_REGION": rule}
    assert sum(bool(fpga.boot(group)) for _ in range(5)) == servers


def test_a_private_bitstream_is_not_shown_and_not_shared(fpga, monkeypatch):
    find = Directory.find
    monkeypatch.setattr(
        Directory,
        "find",
        lambda *a: tuple(replace(i, public="secret" not in i.id) for i in find(*a)),
    )
    for name in ("secret", "secret2"):
        (fpga.rig.bitstreams / f"{name}.gbs").write_bytes(bitstreams.build(name, 4))
    added = [fpga.fetch(function(name)).keys() for name in ("secret", "secret2")]
    assert added[0] == added[1]

    server = fpga.boot(function("secret"))
    assert (bool(server), fpga.boot(function("secret2"))) == (True, None)
    seen = str(fpga.placement.providers).upper()
    assert "SECRET" not in seen
    assert bitstreams.function_id("secret")[:8].upper() not in seen

    fpga.delete(server)
    assert (fpga.boot(WHOLE), bool(fpga.boot(function("gzip")))) == (None, True)


def test_a_function_that_nobody_asks_for_is_dropped(fpga):
    fpga.fetch(function("gzip"))
    assert [units for name, units in shown(fpga, OFS).items() if "FUNCTION_GZIP" in name] == [4]
    fpga.rig.seconds += 31 * 86400
    fpga.rig.run("sweep", "publish")
    assert shown(fpga, OFS) == {"FPGA": 1, "WHOLE": 1, "CLAIM": 1}


def test_a_quiet_fleet_costs_two_statements_and_novas_binds_no_write(nova):
    nova.placement.calls.clear()
    nova.delete(server := nova.boot(A))
    nova.conduct(35)
    with nova.rig.statements() as seen:
        nova.rig.run("publish")
    # Without [nova], the bind learns the server's project from its allocation.
    assert (len(seen), nova.placement.calls) == (2, [f"GET /allocations/{server}"])


def test_two_profiles_for_one_bitstream_share_the_regions_contexts(fpga):
    by_id = {"resources:FPGA": "1", "accel:function_id": bitstreams.function_id("gzip")}
    booted = [fpga.boot(group) for group in (by_id, *[function("gzip", 2)] * 2, by_id, by_id)]
    assert list(map(bool, booted)) == [True, True, False, True, False]


@pytest.mark.parametrize("rule", ["required", "forbidden"])
def test_a_function_heeds_a_trait_that_others_set(fpga, rule):
    provider(fpga, OFS)["traits"].append("CUSTOM_GOLD")
    provider(fpga, OFS)["generation"] += 1
    fpga.rig.run("sweep", "publish")

    assert bool(fpga.boot({**function("gzip"), "trait:CUSTOM_GOLD": rule})) == (rule == "required")


@pytest.mark.short
def test_the_groups_of_a_profile_are_offered_on_one_host(open_rig, monkeypatch):
    placement = Placement(monkeypatch, ["one", "two"])
    with open_rig(CONFIG.format(wait=20), ()) as rig:
        for host in ("one", "two"):
            rig.start_agent(host, Machine([Gpu(address=f"0000:0{n}:00.0") for n in (1, 2, 3)]))
        nova, groups = Nova(rig, placement), [vgpu(LARGE, 2)] * 3
        name = rig.api.profile(*groups)
        nova.profile(A)
        nova.conduct()

        def most_on_a_host():
            found = (placement.providers[uuid] for uuid in placement.candidates(groups[0]))
            return max(Counter(each["parent_provider_uuid"] for each in found).values())

        assert most_on_a_host() < 3
        nova.conduct_while_waiting(monkeypatch)
        rig.api.all("device_profiles", f"name={name}")
        assert most_on_a_host() == 3


@pytest.mark.short
@pytest.mark.parametrize(
    "damage",
    [
        tables.offer_sets.delete(),
        tables.offer_sets.update().values(content={}),
        tables.deployables.update().values(offer_set="wrong", offered_type=None, offered_units=0),
    ],
)
def test_a_rebuild_has_the_conductor_repair_novas_offer_index(nova, damage):
    def index():
        rows = nova.rig.dump()
        columns = "offer_set", "offered_type", "offered_units", "idle"
        sets = {row["digest"]: row["content"] for row in rows[tables.offer_sets]}
        return sets, [[row[name] for name in columns] for row in rows[tables.deployables]]

    before = index()
    nova.rig.ledger.write(lambda tx: tx.execute(damage))
    assert index() != before

    index_rebuild.rebuild_indexes(nova.rig.ledger)
    nova.conduct()

    assert index() == before
