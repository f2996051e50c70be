"""Which of a host's devices a request gets, by links, PCIe paths, NUMA nodes and partitions."""

import itertools
import random
from collections import Counter
from dataclasses import replace

import pytest

from accel.model.hardware import Tenure
from accel.model.profiles import Affinity
from accel.model.scheduling import planner
from accel.model.scheduling.group_planner import NoFit
from accel.model.scheduling.locality import whole_plan
from accel.model.scheduling.planner import plan_host
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.state import PlacedUnit
from accel.model.topology import NVLINK, Link, Partitioning
from tests.support.host_shapes import (
    GPU,
    NIC,
    address,
    below,
    cube_mesh,
    device,
    dgx2,
    directly_linked,
    hgx,
    taking,
    with_partitions,
    with_vfs,
)

REQUIRED, FOR_LINKS = Partitioning.REQUIRED, Partitioning.FOR_LINKS
LINKED = replace(GPU, affinity=Affinity.NVLINK)


def plan(states, *requests, held=(), **options):
    units = [
        PlacedUnit(GPU if "gpu" in name else NIC, states[name], states[name].held[0].place)
        for name in held
    ]
    return plan_host(states, [[each] for each in requests], Preference(), held=units, **options)


def chosen(states, *requests, **options):
    return [each.deployable for each in plan(states, *requests, **options)]


def cost(states, *requests):
    return planner.total_cost(plan(states, *requests))


def random_host(chance):
    """Up to six GPUs and four NICs, some in use, in a tree of any shape."""
    gpus = [f"gpu{n}" for n in range(chance.randint(3, 6))]
    partitioning = chance.choice([Partitioning.NONE] * 3 + [REQUIRED, FOR_LINKS])
    style, states = chance.choice(["none", "switched", "direct", "direct"]), {}
    products = chance.choice([["H100"], ["H100"], ["H100", "A100"]])
    for number, name in enumerate(gpus + [f"nic{n}" for n in range(chance.randint(2, 4))]):
        root = chance.randrange(4)
        ports = chance.choice([(number,), (number,), (20 + chance.randrange(2), number)])
        path = below(root, *ports) if chance.random() < 0.8 else below(root)[:1]
        if name not in gpus:
            states[name] = device(name, root // 2, path, vfs=chance.choice([0, 0, 3]))
            continue
        peers = {"none": [], "switched": [None], "direct": map(address, gpus[:number])}[style]
        links = [
            Link(NVLINK, peer, chance.randint(1, 2)) for peer in peers if chance.random() < 0.6
        ]
        product = chance.choice(products)
        states[name] = device(
            name, root // 2, path, links=links, product=product, partitioning=partitioning
        )
    if partitioning is not Partitioning.NONE:
        sets = {tuple(sorted(chance.sample(gpus, chance.randint(1, 3)))) for _ in range(6)}
        states = with_partitions(states, sorted(sets))
    return taking(states, *chance.sample(list(states), chance.randint(0, 2)))


class BruteForce:
    """The rules and aims of docs/reference/scheduling.md, for a list of GPUs and one of NICs."""

    def __init__(self, states, gpu, nic):
        self.states, self.gpu, self.nic = states, gpu, nic

    def plans(self, gpus, nics):
        room = {
            n: len(s.deployable.offers[0].positions) - len(s.held) for n, s in self.states.items()
        }
        free = [name for name, count in room.items() for _ in range(count)]
        choices = (
            set(itertools.combinations([name for name in free if kind in name], count))
            for kind, count in (("gpu", gpus), ("nic", nics))
        )
        return [each for each in itertools.product(*choices) if self.is_allowed(*each)]

    def offer(self, name):
        return self.states[name].deployable.offers[0]

    def is_partition(self, gpus):
        known = self.states[gpus[0]].location.partitions
        return any(set(each.members) == set(map(address, gpus)) for each in known)

    def links(self, one, other):
        stated = [{n.peer: n.count for n in self.states[d].location.links} for d in (one, other)]
        direct = stated[0].get(address(other), 0) + stated[1].get(address(one), 0)
        return direct + min(each.get(None, 0) for each in stated)

    def links_work(self, gpus):
        return self.offer(gpus[0]).partitioning is Partitioning.NONE or self.is_partition(gpus)

    def depth(self, *names):
        paths = [self.states[name].location.pci_path for name in names]
        return sum(len(set(parts)) == 1 for parts in zip(*paths, strict=False))

    def nodes(self, *names):
        return len({self.states[name].numa_node for name in names})

    def is_allowed(self, gpus, nics):
        if self.offer(gpus[0]).partitioning is REQUIRED and not self.is_partition(gpus):
            return False
        units = [*((n, self.gpu.affinity) for n in gpus), *((n, self.nic.affinity) for n in nics)]
        linked, switched, near = ({n for n, own in units if own is each} for each in Affinity)
        if linked:
            reached = {gpus[0]}
            for _ in gpus:
                reached |= {n for n in gpus if any(self.links(n, other) for other in reached)}
            peers = (n for n in self.states if n != gpus[0])
            has_link = self.states[gpus[0]].location.links or any(
                self.links(n, gpus[0]) for n in peers
            )
            if reached != linked or not has_link or not self.links_work(gpus):
                return False
        return self.nodes(*near) <= 1 and (len(switched) <= 1 or self.depth(*switched) >= 3)

    def best_pairing(self, gpus, nics):
        if not nics:
            return 0, 0
        few, many = sorted((gpus, nics), key=len)
        ways = set(itertools.permutations(few * -(-len(many) // len(few)), len(many)))
        pairings = (list(zip(many, way, strict=True)) for way in ways)
        return min(
            (-sum(self.depth(*p) for p in pairs), sum(self.nodes(*p) for p in pairs))
            for pairs in pairings
        )

    def score(self, gpus, nics):
        products = [self.offer(name).product_name for name in gpus]
        sharing = len(nics) - len(set(nics)) if len(nics) <= len(gpus) else 0
        gpu_pairs = list(itertools.combinations(gpus, 2))
        return (
            len(set(products)),
            sum(self.gpu.models.index(each) for each in products) if self.gpu.models else 0,
            -sum(self.links(*pair) for pair in gpu_pairs) * self.links_work(gpus),
            self.best_pairing(gpus, nics),
            sharing,
        )

    def peer_score(self, gpus, nics):
        pairs = [*itertools.combinations(gpus, 2), *itertools.combinations(nics, 2)]
        bridges, nodes = sum(self.depth(*p) for p in pairs), sum(self.nodes(*p) for p in pairs)
        return -bridges, self.nodes(*gpus, *nics), nodes


def random_case(chance):
    models = chance.choice([(), ("A100", "H100")])
    gpu = replace(GPU, models=models, affinity=chance.choice([None, None, *Affinity]))
    nic = replace(NIC, affinity=chance.choice([None, None, Affinity.SWITCH, Affinity.NUMA]))
    return random_host(chance), gpu, chance.randint(1, 4), nic, chance.randint(0, 3)


def test_the_plan_is_the_best_that_brute_force_finds_within_the_rules():
    chance, outcomes = random.Random(1), Counter()
    for _ in range(300):
        states, gpu, gpus, nic, nics = random_case(chance)
        brute = BruteForce(states, gpu, nic)
        allowed = brute.plans(gpus, nics)

        found = plan(states, *[gpu] * gpus, *[nic] * nics)

        if isinstance(found, NoFit):
            assert not allowed
            assert not found.hit_limit
            assert found.reason or found.refusals
            outcomes["rules" if found.reason else "room"] += 1
            continue
        names = [each.deployable for each in found]
        taken = tuple(sorted(names[:gpus])), tuple(sorted(names[gpus:]))
        assert taken in allowed
        best = min(brute.score(*each) for each in allowed)
        assert brute.score(*taken) == best
        if all(len(brute.offer(name).positions) == 1 for name in states):  # VFs are no peers.
            tied = (each for each in allowed if brute.score(*each) == best)
            assert brute.peer_score(*taken) == min(brute.peer_score(*each) for each in tied)
        groups = [[gpu]] * gpus + [[nic]] * nics
        assert planner.cost_on(states, groups, names, Preference()) is not None
        outcomes["placed"] += 1
    assert min(outcomes[each] for each in ("placed", "rules", "room")) > 30


def test_past_its_limit_the_search_keeps_the_rules_and_refuses_nothing_wrongly(monkeypatch):
    monkeypatch.setattr(whole_plan, "MAX_COMBINATIONS", 0)
    chance, outcomes = random.Random(2), Counter()
    for _ in range(150):
        states, gpu, gpus, nic, nics = random_case(chance)
        allowed = BruteForce(states, gpu, nic).plans(gpus, nics)

        found = plan(states, *[gpu] * gpus, *[nic] * nics)

        if isinstance(found, NoFit):
            assert found.hit_limit or not allowed
        else:
            names = [each.deployable for each in found]
            assert (tuple(sorted(names[:gpus])), tuple(sorted(names[gpus:]))) in allowed
        outcomes[isinstance(found, NoFit) and found.hit_limit] += 1
    assert outcomes[True] < outcomes[False] / 4


def test_links_come_before_nics_and_nics_before_the_other_gpus():
    across = taking(directly_linked([(0, 4, 4)]), "nic4", "nic5")
    assert chosen(across, GPU, GPU, NIC, NIC)[:3] == ["gpu0", "gpu4", "nic0"]

    one_nic_each = taking(directly_linked([], 4), "nic1", "nic3")
    assert chosen(one_nic_each, GPU, GPU, NIC, NIC) == ["gpu0", "gpu2", "nic0", "nic2"]


def test_gpus_get_vfs_of_different_nics_if_those_are_as_near():
    states = taking(hgx(vfs=8, per_switch=4), "nic0")
    assert len(set(chosen(states, GPU, GPU, NIC, NIC))) == 4

    states = taking(with_vfs(hgx(per_switch=4), 8), "nic0.0")
    assert len({name[:4] for name in chosen(states, GPU, GPU, NIC, NIC)}) == 4


def test_a_lone_vf_is_not_the_last_beside_a_free_gpu():
    states = taking(with_vfs(hgx(2), 8), *(f"nic0.{n}" for n in range(7)), "nic1.0")
    assert chosen(states, NIC) == ["nic1.1"]


def test_vfs_that_wait_for_a_cleaning_do_not_hide_the_others():
    states = with_vfs(hgx(2), 20)
    for name in sorted(n for n in states if "nic" in n and not n.endswith("9")):
        (unit,) = taking(states, name)[name].held
        states[name] = replace(states[name], held=(replace(unit, tenure=Tenure.CLEANING),))
    assert chosen(states, GPU, NIC, NIC) == ["gpu0", "nic0.19", "nic0.9"]


def test_fewer_nics_than_gpus_are_shared_out_among_them():
    states = hgx()
    nics = chosen(states, *[GPU] * 8, NIC, NIC)[8:]
    assert {states[name].numa_node for name in nics} == {0, 1}


@pytest.mark.parametrize(
    ("states", "used", "request_", "odd"),
    [
        (dgx2(), ["gpu4", "gpu5", "gpu9"], GPU, "gpu8"),
        (directly_linked([(0, 5, 4), (1, 4, 4), (2, 7, 4), (3, 6, 4)]), ["gpu2"], GPU, "gpu7"),
        (hgx(partitioning=REQUIRED), ["gpu5"], GPU, "gpu7"),
        (hgx(), ["gpu0", "nic0", "nic6"], GPU, "gpu6"),
        (hgx(), ["gpu0", "nic0", "gpu6"], NIC, "nic6"),
    ],
    ids=["switch", "link", "partition", "no NIC", "no GPU"],
)
def test_a_lone_device_is_one_whose_partner_is_taken(states, used, request_, odd):
    assert chosen(taking(states, *used), request_) == [odd]


def leftovers(states, taken):
    """Return how usable the other devices are, by the last aims of `locality.objective`."""
    free = [name for name, state in states.items() if not state.held and name != taken]
    known = {each for state in states.values() for each in state.location.partitions}
    gpus, brute = [name for name in free if "gpu" in name], BruteForce(states, GPU, NIC)
    switches = {name: state.location.pci_path[:3] for name, state in states.items()}
    left, sizes = Counter(switches[name] for name in free), Counter(switches.values())
    beside = Counter(switches[name] for name in gpus)
    return (
        sum(set(each.members) <= set(map(address, gpus)) for each in known),
        sum(brute.links(*pair) for pair in itertools.combinations(gpus, 2)),
        sum(left[each] == size for each, size in sizes.items()),
        sum(min(count, left[each] - count) for each, count in beside.items()),
    )


def test_a_lone_device_leaves_the_most_usable_rest_that_brute_force_finds():
    chance = random.Random(3)
    hosts = [hgx(), hgx(per_switch=2), hgx(partitioning=REQUIRED), cube_mesh()]
    for host, (kind, request), _ in itertools.product(
        hosts, [("gpu", GPU), ("nic", NIC)], range(8)
    ):
        states = taking(host, *chance.sample(list(host), chance.randint(1, 7)))
        free = (name for name, state in states.items() if kind in name and not state.held)

        (name,) = chosen(states, request)

        assert leftovers(states, name) == max(leftovers(states, each) for each in free)


def test_a_second_bind_goes_near_what_the_instance_holds():
    states = taking(hgx(), "gpu2", "nic2", "gpu6", "gpu1")
    assert chosen(states, NIC, held=["gpu2", "nic2", "gpu6"]) == ["nic6"]

    states = taking(cube_mesh(), "gpu1", "gpu2", "gpu7")
    assert chosen(states, GPU, held=["gpu1"]) == ["gpu5"]


def test_devices_whose_paths_are_unknown_are_taken_in_order_on_one_node():
    states = taking({f"gpu{n}": device(f"gpu{n}", n // 3, ()) for n in range(6)}, "gpu0", "gpu5")
    assert chosen(taking(states, "gpu4"), GPU) == ["gpu1"]
    assert chosen(taking(states, "gpu1"), GPU, GPU) == ["gpu3", "gpu4"]


@pytest.mark.parametrize(
    ("paths", "addresses", "is_switch"),
    [
        ([below(0, 1), below(0, 2, 1)], ("0000:03:00.0", "0000:07:00.0"), True),
        ([below(0), below(0)], ("0001:00:00.0", "0101:00:00.0"), True),
        ([below(0), below(0)], ("0000:03:00.0", "0000:03:00.1"), False),
        ([below(0)[:1], below(0)[:1]], ("0000:00:1b.0", "0000:00:1c.0"), False),
        (
            [[*below(0), f"10000:00:0{n}.0"] for n in (1, 2)],
            ("10000:01:00.0", "10000:02:00.0"),
            False,
        ),
        ([(), ()], ("0000:03:00.0", "0000:04:00.0"), False),
    ],
    ids=["nested", "a guest's one bridge", "root port", "root complex", "VMD", "unknown"],
)
def test_what_counts_as_a_switch(paths, addresses, is_switch):
    states = {}
    for name, path, own in zip(("gpu0", "nic0"), paths, addresses, strict=True):
        state = device(name, 0, path)
        states[name] = replace(state, location=replace(state.location, address=own))

    found = plan(states, *(replace(each, affinity=Affinity.SWITCH) for each in (GPU, NIC)))

    assert isinstance(found, list) == is_switch
    assert is_switch or found.reason == "has 1 free GPU and 1 free device on one PCIe switch"


@pytest.mark.parametrize(
    ("states", "requests", "reason"),
    [
        (directly_linked([]), [LINKED], "has 1 free GPU on one NVLink island"),
        (
            hgx(partitioning=FOR_LINKS),
            [LINKED] * 4,
            "has 4 free GPUs on one NVLink partition: ask for 8, "
            "or put the host's Fabric Manager in shared mode",
        ),
        (
            hgx(partitioning=REQUIRED),
            [GPU] * 3,
            "has 3 free GPUs on one NVLink partition: ask for 1, 2, 4 or 8",
        ),
        (
            taking(hgx(partitioning=REQUIRED), "gpu0", "gpu1"),
            [LINKED] * 4,
            "has 4 free GPUs on one NVLink partition",
        ),
        (hgx(), [replace(GPU, affinity=Affinity.NUMA)] * 5, "has 5 free GPUs on one NUMA node"),
    ],
)
def test_a_refusal_names_the_rule(states, requests, reason):
    assert plan(states, *requests).reason == reason


def test_hosts_that_are_equally_close_cost_the_same():
    scattered = taking(hgx(), "gpu0", "gpu1", "gpu4", "gpu5")
    assert cost(scattered, *[GPU] * 4) == cost(hgx(), *[GPU] * 4) == cost(dgx2(), *[GPU] * 4)
    assert cost(scattered, GPU, NIC) == cost(hgx(per_switch=2), GPU, NIC)


def test_a_closer_host_costs_less():
    unlinked = directly_linked([], 4)
    hosts = [hgx(), unlinked, hgx(partitioning=FOR_LINKS), taking(unlinked, "gpu0", "gpu2")]
    costs = [cost(each, GPU, GPU) for each in hosts]
    assert costs == sorted(set(costs))


def test_a_host_with_one_second_choice_model_beats_one_with_a_mixture():
    def host(*products):
        return {f"gpu{n}": device(f"gpu{n}", 0, (), product=p) for n, p in enumerate(products)}

    either = [replace(GPU, models=("H100", "A100"))] * 2
    assert chosen(host("H100", "A100", "A100"), *either) == ["gpu1", "gpu2"]
    assert cost(host("A100", "A100"), *either) < cost(host("H100", "A100"), *either)


def test_a_given_set_is_scored_by_closeness_or_not_at_all():
    def given(states, *numbers, request=GPU):
        names = [f"gpu{n}" for n in numbers]
        return planner.cost_on(states, [[request]] * len(names), names, Preference())

    costs = [given(dgx2(), 0, other) for other in (1, 2, 4, 8)]
    assert costs == sorted(set(costs))
    assert given(hgx(partitioning=REQUIRED), 0, 2) is not None
    assert given(hgx(partitioning=REQUIRED), 0, 1) is None
    assert given(cube_mesh(), 0, 5, request=LINKED) is None


def test_256_groups_get_a_plan_on_one_node_if_they_must():
    states = hgx(vfs=64)
    found = plan(states, *[NIC] * 252, *[GPU] * 4, one_node=True)
    assert len({states[each.deployable].numa_node for each in found}) == 1
