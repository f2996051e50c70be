"""The choice among places that fit."""

import itertools
import random
from dataclasses import replace

from accel.drivers.contract.nvml import MigProfile
from accel.drivers.nvidia import offers
from accel.model.hardware import Deployable, Holding, Image, Offer, Position, Tenure
from accel.model.profiles import Request
from accel.model.scheduling import fit
from accel.model.scheduling.assignments import KUBERNETES, NOVA, SchedulerAssignment
from accel.model.scheduling.planner import plan_host
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.state import DeployableState

PROFILES = (
    MigProfile(19, "1g", 7, 1, tuple(range(7))),
    MigProfile(14, "2g", 3, 2, (0, 2, 4)),
    MigProfile(9, "3g", 2, 4, (0, 4)),
    MigProfile(5, "4g", 1, 4, (0,)),
)
A100 = Deployable(
    name="a100",
    offers=tuple(offers.mig_instance("20f1", each) for each in PROFILES),
    counters={"mig-1g": 7, "mig-2g": 3, "mig-3g": 2, "mig-4g": 1},
)
REGION = Deployable(
    name="region",
    offers=(
        Offer(
            name="region",
            resource_class="FPGA",
            handle_type="PCI",
            positions=(Position("vf0"),),
            interface="shell",
        ),
    ),
)


def loading(digest):
    return [Request("FPGA", images=(Image("id", digest, 1, "shell", "function"),))]


def mig(name):
    return Request("CUSTOM_MIG", (f"CUSTOM_MIG_{name.upper()}",))


def ones_at(*starts):
    offer = A100.offers[0]
    places = (offer.at(offers.slice_position(start, 1)) for start in starts)
    return DeployableState(A100, tuple(Holding("", place, Tenure.OWNED) for place in places))


def choose(states, *groups, **preference):
    return plan_host(states, groups, Preference(**preference))


def card(resource_class, node, units=4, used=0):
    offer = Offer(name="unit", resource_class=resource_class, handle_type="PCI", draws={"n": 1})
    shape = Deployable(name="card", offers=(offer,), counters={"n": units})
    return DeployableState(shape, (Holding("", offer.at(), Tenure.OWNED),) * used, numa_node=node)


def test_a_mig_slice_goes_beside_the_one_in_use_and_leaves_the_other_half_whole():
    (choice,) = choose({"a": ones_at(0)}, [mig("1g")])

    assert choice.places[0].position.name == "slices1-1"
    assert fit.fit(A100, ones_at(0).held, mig("1g")).position.name == "slices6-6"


def test_no_mig_position_would_have_left_more_room():
    def room_after(state, place):
        held = (*state.held, Holding("", place, Tenure.OWNED))
        return sum(fit.free_units(A100, held, o) * len(o.positions[0].cells) for o in A100.offers)

    for count in range(4):
        for state in (ones_at(*starts) for starts in itertools.combinations(range(7), count)):
            for offer in A100.offers[:2]:
                places = map(offer.at, offer.positions)
                free = [each for each in places if not fit.find_conflict(A100, state.held, each)]
                if free:
                    (choice,) = choose({"a": state}, [mig(offer.name[-2:])])
                    most = max(room_after(state, each) for each in free)
                    assert choice.places[0] in free
                    assert room_after(state, choice.places[0]) == most


def test_a_request_for_any_offer_gets_the_drivers_first_however_full_the_card_is():
    (choice,) = choose({"a": ones_at(6)}, [Request("CUSTOM_MIG")])
    assert choice.places[0].offer == "mig-1g"


def test_packing_takes_the_fullest_card_and_spreading_the_emptiest():
    states = {str(used): card("VGPU", 0, used=used) for used in (0, 1, 3, 4)}

    def chosen(**preference):
        return choose(states, [Request("VGPU")], **preference)[0].deployable

    assert (chosen(), chosen(spread=True)) == ("3", "0")
    del states["0"]
    assert chosen(spread=True) == "1"


def test_an_idle_card_is_taken_from_no_scheduler_if_it_can_be_helped():
    small = Offer(name="small", resource_class="VGPU", handle_type="MDEV", mode="s", draws={"s": 1})
    large = replace(small, name="large", resource_class="CUSTOM_LARGE", mode="l")
    shape = Deployable(name="card", offers=(small, large), counters={"s": 1})
    assignments = {
        "a": SchedulerAssignment(KUBERNETES, "small"),
        "b": SchedulerAssignment(NOVA, "large"),
        "c": SchedulerAssignment(NOVA, "small"),
        "d": SchedulerAssignment(),
    }
    states = {
        name: DeployableState(shape, assignment=assignment)
        for name, assignment in assignments.items()
    }

    chosen = choose(states, *[[Request("VGPU")]] * 2)
    assert [each.deployable for each in chosen] == ["d", "c"]


def test_one_numa_node_outranks_packing_and_a_device_without_one_goes_with_any():
    states = {
        "gpu0": card("VGPU", 0, used=1),
        "gpu1": card("VGPU", 1),
        "gpu?": card("VGPU", None, used=2),
        "cores1": card("CUSTOM_CORES", 1),
        "kvm": card("CUSTOM_KVM", None),
    }
    groups = [[Request(each)] for each in ("CUSTOM_KVM", "VGPU", "CUSTOM_CORES")]

    for one_node in (False, True):
        chosen = plan_host(states, groups, Preference(), one_node=one_node)
        assert [each.deployable for each in chosen] == ["kvm", "gpu1", "cores1"]


def test_a_loaded_bitstream_outranks_the_numa_node_and_a_blank_region_one_to_overwrite():
    region = DeployableState(REGION, numa_node=0)
    states = {
        "a": replace(region, loaded_digest="other"),
        "b": region,
        "c": replace(region, loaded_digest="wanted", numa_node=1),
    }
    group = loading("wanted")

    chosen = choose(states, group, group, group, numa_nodes=frozenset([0]))
    assert [each.deployable for each in chosen] == ["c", "b", "a"]


def test_ranking_needs_at_most_a_fifth_of_first_fits_programmings():
    """`benchmarks/reprogramming.py` does the same through the API, and asks the cards."""

    def programmings(pick):
        chance, busy, count = random.Random(1), [], 0
        states = {f"{n:02}": DeployableState(REGION) for n in range(32)}
        for _ in range(1000):
            if len(busy) == 16:
                busy.pop(chance.randrange(16))
            (digest,) = chance.choices("abcdefgh", [1 / rank for rank in range(1, 9)])
            name = pick({n: state for n, state in states.items() if n not in busy}, loading(digest))
            count += states[name].loaded_digest != digest
            states[name] = DeployableState(REGION, loaded_digest=digest)
            busy.append(name)
        return count

    ranked = programmings(lambda free, group: choose(free, group)[0].deployable)
    assert ranked <= programmings(lambda free, _group: min(free)) / 5
