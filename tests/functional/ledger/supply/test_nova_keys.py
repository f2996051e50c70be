"""Counts, models, memory and partitions under Nova. tests/openstack has the real Nova."""

import itertools
import random
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import pytest

from accel.bitstreams.directory import Directory
from accel.ledger.supply import marked_profiles
from accel.openstack import nova as nova_client
from accel.sim import named_machines
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.machine import Machine
from tests.functional.ledger.supply.test_nova_supply import CONFIG
from tests.support import gpu_hosts
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.gpu_hosts import gpus, nics, partitioned_host, pcie_host
from tests.support.supply import SMALL, Nova, Placement

NO_MATCH = "trait:CUSTOM_ACCEL_FOR_NOTHING"


class Claim(NamedTuple):
    profile: str
    instance: str
    providers: tuple


class Scheduler(Nova):
    """Nova, for profiles of several groups. Like the real one, it tries one candidate a host."""

    def named(self, groups):
        if repr(groups) not in self._profiles:
            self._profiles[repr(groups)] = self.api.profile(*groups)
        return self._profiles[repr(groups)]

    def read(self, *groups):
        return self.api.all("device_profiles", f"name={self.named(groups)}")[0]["groups"]

    def candidates(self, *groups):
        return list(self.placement.candidate_sets(self.read(*groups)))

    def schedule(self, groups, served=None, host=None):
        served, instance = served or self.read(*groups), new_uuid()
        for providers in self.placement.candidate_sets(served):
            if host in (None, self.name_of(self.placement.host_of(providers[0]))):
                assert self.placement.claim_set(providers, served, instance)
                return Claim(self.named(groups), instance, providers)
        return None

    def bind(self, claim):
        cards = {each["rp_uuid"]: each for each in self.api.all("deployables")}
        made = self.api.expect(201, "POST", ARQS, {"device_profile_name": claim.profile})
        providers = {
            arq["uuid"]: claim.providers[arq["device_profile_group_id"]]
            for arq in made.json["arqs"]
        }
        assert set(providers.values()) == set(claim.providers)
        patch = {arq: bind_patch(cards[uuid], claim.instance) for arq, uuid in providers.items()}
        self.api.expect(202, "PATCH", ARQS, patch)
        self.rig.settle()
        vans = self.api.all("vans", f"instance={claim.instance}")
        assert {van["state"] for van in vans} == {"Ready"}
        return vans

    def start(self, *groups, host=None):
        """The server's VANs, or none if it finds no host. The conductor has not run since."""
        claim = self.schedule(groups, host=host)
        return self.bind(claim) if claim else []

    def stop(self, vans):
        self.api.expect(204, "DELETE", f"{ARQS}?instance={vans[0]['instance_uuid']}")
        del self.placement.sets[vans[0]["instance_uuid"]]
        self.rig.settle()

    def name_of(self, provider):
        return self.placement.providers[provider]["name"]


@pytest.fixture
def open_cloud(open_rig, monkeypatch):
    def opened(config=gpu_hosts.CONFIG, **machines):
        placement = Placement(monkeypatch, machines)
        rig = stack.enter_context(open_rig(CONFIG.format(wait=20) + config, ()))
        for host, machine in machines.items():
            rig.start_agent(host, machine)
        nova = Scheduler(rig, placement)
        nova.conduct()
        nova.conduct_while_waiting(monkeypatch)
        return nova

    with ExitStack() as stack:
        yield opened


def hosts(vans):
    return {van["hostname"] for van in vans}


def addresses(names):
    return frozenset(name.partition("_")[2] for name in names)


def take(nova, *names):
    """Bind these cards outside Nova."""
    return [nova.rig.bind(gpus(), on=name) for name in names]


def cards_of(nova, host):
    return [d["name"] for d in nova.api.all("deployables") if d["hostname"] == host]


@pytest.mark.short
def test_a_host_with_room_is_one_candidate_whichever_cards_are_free(open_cloud):
    nova = open_cloud(one=pcie_host("t4", 4), two=pcie_host("t4", 4))
    assert [len(nova.candidates(gpus(count))) for count in (4, 5)] == [2, 0]

    chance, cards = random.Random(1), cards_of(nova, "two")
    for taken in (2, 3):
        bindings = take(nova, *chance.sample(cards, taken))
        nova.conduct()
        assert len(nova.candidates(gpus(2))) == 1 + (taken <= 2)
        for binding in bindings:
            nova.rig.release(binding)


def test_only_nova_sees_the_copies_and_unified_limits_count_them(open_cloud):
    nova, stored = open_cloud(one=pcie_host("t4", 3, with_nics=True)), (gpus(2, "GPU"), nics(2))

    amounts = [[k for k in group if k.startswith("resources:")] for group in nova.read(*stored)]
    assert amounts == [["resources:PGPU"], ["resources:CUSTOM_PCI"]] * 2
    person = nova.api.with_headers({"X-Roles": "admin", "X-Project-Id": "p"})
    assert person.all("device_profiles", f"name={nova.named(stored)}")[0]["groups"] == list(stored)


def test_each_gpu_comes_with_its_own_nic(open_cloud):
    nova = open_cloud(one=pcie_host("t4", 5, with_nics=True))
    take(nova, "one_0000:64:00.0")

    for _ in range(2):
        vans = nova.start(gpus(2), nics(2))
        switches = [van["pci_path"][2] for van in vans]
        assert sorted(map(switches.count, switches)) == [2] * 4
    assert not nova.start(gpus(2), nics(2))


def test_requests_that_come_together_get_different_sets_of_one_host(open_cloud):
    nova, pair = open_cloud(one=partitioned_host()), (gpus(2),)

    answers = [nova.read(*pair) for _ in range(4)]
    candidates = [next(nova.placement.candidate_sets(each)) for each in answers]
    first = nova.bind(nova.schedule(pair, answers[0]))
    nova.conduct()

    # The sets that are on their way stay where they are.
    claims = [nova.schedule(pair, each) for each in answers[1:]]
    assert [claim.providers for claim in claims] == candidates[1:]
    vans = itertools.chain(first, *map(nova.bind, claims))
    assert len({van["deployable_name"] for van in vans}) == 8


def test_cards_that_are_freed_get_a_turn_while_requests_are_on_their_way(open_cloud):
    nova, pair = open_cloud(one=pcie_host("t4", 4)), (gpus(2),)
    for vans in [nova.start(*pair) for _ in range(2)]:
        nova.stop(vans)
        nova.conduct()

    answers = [nova.read(*pair) for _ in range(2)]
    assert all(nova.schedule(pair, each) for each in answers)


def test_a_set_that_is_granted_but_not_bound_is_passed_over(open_cloud):
    nova = open_cloud(one=pcie_host("t4", 4))
    granted = nova.schedule((gpus(2),))
    nova.conduct(60)

    assert len(nova.start(gpus(2))) == len(nova.bind(granted)) == 2


def test_a_rescheduled_server_gives_up_the_cards_of_its_first_host(open_cloud, monkeypatch):
    config = gpu_hosts.CONFIG + "[nova]\nauth_type = none\nendpoint_override = http://127.0.0.1:9\n"
    nova = open_cloud(config, one=pcie_host("t4", 2), two=pcie_host("t4", 2))
    server = nova_client.Server("project", offloaded=False, building=True, task="", node="one")
    monkeypatch.setattr(nova_client.Nova, "server", lambda *_: server)
    served = nova.read(gpus(2))
    first, second = (nova.schedule((gpus(2),), served, host) for host in ("one", "two"))
    nova.bind(first)
    again = second._replace(instance=first.instance)

    with pytest.raises(AssertionError, match="delete the old ones first"):
        nova.bind(again)
    server = replace(server, node=None)
    assert hosts(nova.bind(again)) == {"two"}


def test_a_boot_right_after_a_delete_gets_the_cards(open_cloud):
    nova = open_cloud(one=pcie_host("t4", 3))
    first = nova.start(gpus(3))
    nova.conduct()
    nova.stop(first)
    assert len(nova.start(gpus(3))) == 3


def test_no_candidate_is_ever_anything_but_a_partition(open_cloud):
    nova = open_cloud(one=partitioned_host())
    devices = nova.api.all("devices")
    partitions = {frozenset(p["members"]) for each in devices for p in each["partitions"]}
    profiles = [(gpus(2),), (gpus(4),), (gpus(), gpus())]
    answers = [nova.read(*each) for each in profiles for _ in range(4)]
    nova.conduct(60)
    seen = set()

    def check(method, path):
        for answer in answers if method == "PUT" and "providers" in path else ():
            for providers in nova.placement.candidate_sets(answer):
                seen.add(addresses(map(nova.name_of, providers)))

    nova.placement.before = check
    chance, cards = random.Random(2), cards_of(nova, "one")
    for _ in range(3):
        bindings = take(nova, *chance.sample(cards, 2))
        nova.conduct()
        for binding in bindings:
            nova.rig.release(binding)
            nova.conduct()

    assert seen == {each for each in partitions if len(each) in (2, 4)}


def test_a_partitioned_host_serves_only_its_sizes_and_single_gpus_leave_them_whole(open_cloud):
    nova = open_cloud(board=partitioned_host(), plain=pcie_host("h100", 3))

    assert not nova.start(gpus(3), host="board")
    assert hosts(nova.start(gpus(3))) == {"plain"}
    assert [len(nova.start(gpus(count))) for count in (1, 1, 1, 4, 2, 1)] == [1, 1, 1, 4, 0, 1]


def test_a_card_is_not_offered_while_the_rest_of_its_partition_is_in_use(open_cloud):
    nova = open_cloud(one=partitioned_host())

    def offered():
        """In all the turns."""
        return {nova.name_of(uuid) for _ in range(8) for (uuid,) in nova.candidates(gpus())}

    binding = nova.rig.bind(gpus(2))
    nova.api.expect(204, "DELETE", f"{ARQS}/{binding['vans'][0]['arq_uuid']}")
    nova.rig.settle()
    before = offered()
    nova.rig.release(binding)

    assert len(before) == 6
    assert offered() - before == {van["deployable_name"] for van in binding["vans"]}


def test_affinity_rules_hosts_out(open_cloud):
    nova = open_cloud(
        board=partitioned_host(), pcie=pcie_host("h100", 5), unmanaged=named_machines.hgx_h100()
    )

    def found(*groups):
        providers = (each[0] for each in nova.candidates(*groups))
        return [nova.name_of(nova.placement.host_of(each)) for each in providers]

    # Nova cannot give a guest the switches, without which the third has no links.
    assert found(gpus(8, affinity="nvlink")) == ["board"]
    assert found(gpus(5, affinity="numa")) == []
    assert found(gpus(5)) == ["pcie", "unmanaged"]


@pytest.mark.short
def test_the_second_model_is_taken_once_the_first_is_full_granted_or_on_its_way(open_cloud):
    nova = open_cloud(old=pcie_host("a100", 4), new=pcie_host("h100", 2), no=pcie_host("t4", 1))
    wish = (gpus(model="H100,A100"),)

    first = nova.start(*wish)
    on_its_way = nova.read(*wish)
    assert [hosts(each) for each in (first, nova.start(*wish))] == [{"new"}, {"old"}]
    nova.conduct(60)
    granted = nova.schedule(wish, on_its_way)
    assert hosts(nova.start(*wish)) == {"old"}
    assert [hosts(each) for each in (nova.bind(granted), nova.start(*wish))] == [{"new"}, {"old"}]
    nova.stop(first)
    assert hosts(nova.start(*wish)) == {"new"}


def test_a_bind_ends_its_fetch_though_the_profile_has_changed_since(open_cloud):
    nova = open_cloud(old=pcie_host("a100", 1), new=pcie_host("h100", 2))
    wish = (gpus(model="H100,A100"),)
    claim = nova.schedule(wish)
    made = nova.api.expect(201, "POST", ARQS, {"device_profile_name": claim.profile})
    changed = {"name": claim.profile, "groups": [wish[0] | {"accel:count": "1"}]}
    nova.api.expect(200, "POST", "/v2/apply", {"profiles": [changed], "force": True})

    (arq,), (card,) = (
        made.json["arqs"],
        nova.api.all("deployables", f"rp_uuid={claim.providers[0]}"),
    )
    nova.api.expect(202, "PATCH", ARQS, {arq["uuid"]: bind_patch(card, claim.instance)})
    nova.rig.settle()

    assert hosts(nova.start(*wish)) == {"new"}


def test_requests_that_come_together_use_up_the_first_model(open_cloud):
    nova = open_cloud(old=pcie_host("a100", 2), new=pcie_host("h100", 4))
    wish = (gpus(2, model="H100,A100"),)

    answers = [nova.read(*wish) for _ in range(3)]

    found = [hosts(nova.bind(nova.schedule(wish, each))) for each in answers]
    assert found == [{"new"}, {"new"}, {"old"}]


def test_a_burst_of_single_gpus_fills_hosts_with_and_without_partitions(open_cloud):
    nova, one = open_cloud(board=partitioned_host(), plain=pcie_host("h100", 3)), (gpus(),)

    answers = [nova.read(*one) for _ in range(8)]

    # Without partitions, the choice is Nova's.
    assert {len(list(nova.placement.candidate_sets(each))) for each in answers} == {1 + 3}
    assert all(nova.schedule(one, each, "board") for each in answers)


def test_a_minimum_of_memory_leaves_nova_every_card_that_meets_it(open_cloud):
    nova = open_cloud(**{name: pcie_host(name, 1) for name in ("t4", "a100", "h100")})

    found = [nova.name_of(uuid) for (uuid,) in nova.candidates(gpus(min_memory="40G"))]
    assert [name.partition("_")[0] for name in found] == ["a100", "h100"]


def test_any_gpu_is_the_smallest_that_has_room_or_can_be_retyped(open_cloud):
    shared = Machine(nvidia=[NvidiaGpu(address="0000:3b:00.0", interface="mdev-vf")])
    nova = open_cloud(shared=shared, large=pcie_host("a100", 1), small=pcie_host("t4", 1))
    nova.stop(nova.start(gpus(1, "GPU", min_memory="4G")))
    wish = gpus(1, "GPU", min_memory="5G")

    vans = list(itertools.chain(*(nova.start(wish) for _ in range(5))))

    assert [(van["resource_class"], van["hostname"]) for van in vans] == [
        *[("VGPU", "shared")] * 2,
        ("PGPU", "small"),
        ("PGPU", "large"),
    ]
    assert {van["memory_mb"] for van in vans[:2]} == {8192}
    nova.conduct()
    inventories = (p["inventories"].values() for p in nova.placement.providers.values())
    assert not any(each["reserved"] for each in itertools.chain(*inventories))


def test_any_gpu_binds_the_type_that_placement_granted(open_cloud):
    nova = open_cloud(one=Machine(nvidia=[NvidiaGpu(address="0000:3b:00.0", interface="mdev-vf")]))
    larger = nova.read(gpus(1, "GPU", min_memory="5G"))

    (van,) = nova.bind(nova.schedule((gpus(1, "GPU"),), larger))
    assert van["memory_mb"] == 8192


def test_a_group_that_nothing_matches_is_a_valid_query_without_candidates(open_cloud):
    nova = open_cloud(one=pcie_host("t4", 2))

    for group in (
        gpus(model="B200"),
        gpus(2, "GPU", min_memory="900G"),
        gpus(1, "GPU", attach_target="container"),
    ):
        served = nova.read(group)
        assert all(each[NO_MATCH] and each["resources:PGPU"] for each in served)
        assert not any("resources:GPU" in each for each in served)
        assert nova.candidates(group) == []
    nova.read(gpus(2))
    nova.rig.run("sweep")
    assert "CUSTOM_ACCEL_FOR_NOTHING" in nova.placement.traits


def test_slices_take_separate_cards_until_they_must_share(open_cloud):
    nova = open_cloud(one=Machine([Gpu(address=f"0000:0{n}:00.0") for n in (1, 2, 3, 4)]))
    three, five = ({**vgpu(SMALL), "accel:count": count} for count in "35")

    assert len(nova.candidates(five)) == 1
    vans = nova.start(five)
    assert len(vans) == 5
    nova.stop(vans)
    nova.conduct()
    for _ in range(4):  # In every turn, as a flavor may have `group_policy=isolate`.
        (providers,) = nova.candidates(three)
        assert len(set(providers)) == 3


def test_repeated_functions_are_one_candidate_whichever_image_each_project_finds(
    open_cloud, monkeypatch
):
    nova = open_cloud(
        "", one=Machine(fpgas=[Fpga(address=f"0000:0{n}:00.0") for n in (1, 2, 3, 4)])
    )
    wish = {**function("gzip"), "accel:count": "3"}

    public, find = nova.read(wish), Directory.find
    with monkeypatch.context() as patch:
        patch.setattr(
            Directory, "find", lambda *a: tuple(replace(i, public=False) for i in find(*a))
        )
        private = nova.read(wish)

    assert public != private
    assert [len(list(nova.placement.candidate_sets(each))) for each in (public, private)] == [1, 1]
    assert len(nova.bind(nova.schedule((wish,), public))) == 3


def test_a_fleet_is_marked_in_batches_and_loses_the_marks_of_a_deleted_profile(
    open_cloud, monkeypatch
):
    monkeypatch.setattr(marked_profiles, "BATCH", 2)
    nova = open_cloud(**{name: pcie_host("t4", 2) for name in ("one", "two", "three")})
    assert len(nova.candidates(gpus(2))) == 3

    nova.api.expect(204, "DELETE", f"/v2/device_profiles/{nova.named((gpus(2),))}")
    nova.rig.run("sweep")
    nova.conduct()
    nova.rig.run("sweep")
    traits = nova.placement.traits.union(*(p["traits"] for p in nova.placement.providers.values()))
    assert not [trait for trait in traits if trait.startswith("CUSTOM_ACCEL_FOR_")]


def test_the_weighers_scores_go_by_model_then_closeness_and_packing(open_cloud):
    nova = open_cloud(
        idle=pcie_host("h100", 5, with_nics=True),
        used=pcie_host("h100", 2),
        old=pcie_host("a100", 1),
    )
    providers = {each["name"]: uuid for uuid, each in nova.placement.providers.items()}

    def scores(groups, *allocations):
        named = [
            [providers[name.replace(":", "_0000:") + ":00.0"] for name in each.split()]
            for each in allocations
        ]
        body = {"device_profile_names": [nova.named(groups)], "allocations": named}
        return nova.api.expect(200, "POST", "/v2/candidates", body).json["scores"]

    fewest, most, second = scores((gpus(model="H100,A100"),), "used:53", "idle:53", "old:53")
    assert 1 == fewest > most > second > 0
    pairs = "idle:53 idle:52", "idle:53 idle:63", "idle:53 idle:96"
    switch, node, far = scores((gpus(), nics(1)), *pairs)
    assert 1 == switch > node > far > 0
    assert scores((gpus(2, affinity="numa"),), "idle:53 idle:64", "idle:53 idle:97") == [1, 0]
