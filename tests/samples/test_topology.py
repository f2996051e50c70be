"""Binds on simulated copies of real servers. The right sets are written out, not computed.

They are an AWS p4d, Azure's ND v4 and v5, an MI300X host and a guest on one, a DGX-2 and a POWER8.
Each is filled, released at random and filled again.
"""

import random
from contextlib import closing
from dataclasses import dataclass
from itertools import permutations

import pytest

from accel.model.handles import PciAddress
from accel.sim import named_machines
from tests.samples import topology_files
from tests.support.rig import Rig
from tests.support.samples import sample


def near(form, table):
    """Expand "1 2 = 101, 3 = 102 103" into each GPU's address with its nearest NICs' addresses."""
    rows = ([side.split() for side in row.split("=")] for row in table.split(","))
    return {
        form.format(gpu): {form.format(nic) for nic in nics} for gpus, nics in rows for gpu in gpus
    }


def pairs(form, table):
    return [{form.format(each) for each in pair.split("+")} for pair in table.split()]


BUS, DOMAIN = "0000:{}:00.0", "{:0>4}:00:00.0"
NEAREST_NICS = {
    "aws-p4d-24xl-topo": near(
        "0000:{}.0", ",".join(f"{b}:1c {b}:1d = {b}:1b" for b in ("10", "20", "90", "a0"))
    ),
    "azure-ndv4-topo": near(DOMAIN, "1 2 = 101 102, 3 4 = 103 104, b c = 105 106, d e = 107 108"),
    "azure-ndv5-topo": near(DOMAIN, "1=101, 2=102, 3=103, 8=104, 9=105, a=106, b=107, c=108"),
    "rccl-topo_8p_940": near(BUS, "0c=07, 15=10, 1e=19, 69=64, 9f=9a, af=aa, bf=ba, df=da"),
    "rccl-topo_8p_940vm": near(DOMAIN, "11 21 31 41 = 10 20 30 40, 51 61 71 81 = 50 60 70 80"),
}
DGX2, POWER8 = "hwloc-nvidiaDGX2", "hwloc-power8-nvlink"
GPU_PAIRS = {
    DGX2: pairs(BUS, "34+36 39+3b 57+59 5c+5e b7+b9 bc+be e0+e2 e5+e7"),
    POWER8: pairs("{:0>4}:01:00.0", "2+3 a+b"),
}
GPUS = {"resources:PGPU": "1"}


@dataclass
class Server:
    name: str
    rig: Rig
    gpu: dict
    nic: dict

    def bind(self, *groups):
        """Return the binding, and the addresses that it has."""
        binding = self.rig.bind(*groups)
        return binding, [str(PciAddress.of(van["info"])) for van in binding["vans"]]

    def fill_and_churn(self, groups, room, check, rounds=2):
        """Bind until the host is full. Then release some at random and fill it again, in turns."""
        chance, held = random.Random(self.name), []
        for turn in range(1 + rounds):
            chance.shuffle(held)
            for _ in range(chance.randint(min(2, room), room) if turn else 0):
                self.rig.release(held.pop()[0])
            while len(held) < room:
                held.append(self.bind(*groups))
                check(held[-1][1])
            taken = [address for _, addresses in held for address in addresses]
            assert len(set(taken)) == len(taken)
            assert self.rig.api.try_bind(*groups).status == 409

    def check_pairing(self, addresses):
        """Assert that each GPU can have one of its nearest NICs to itself."""
        nearest = NEAREST_NICS[self.name]
        gpus = [each for each in addresses if each in nearest]
        nics = [each for each in addresses if each not in nearest]
        assert len(gpus) == len(nics)
        assert any(
            all(nic in nearest[gpu] for gpu, nic in zip(gpus, order, strict=True))
            for order in permutations(nics)
        ), addresses

    @property
    def nic_count(self):
        return len(set().union(*NEAREST_NICS[self.name].values()))


@pytest.fixture
def server(request, tmp_path):
    machine = topology_files.machine(request.param)
    specs = named_machines.device_specs(machine).get("pci", ())
    config = f"[agent]\nenabled_drivers = {', '.join(named_machines.drivers(machine))}\n[pci]\n"
    config += "".join(f"device_spec = {each}\n" for each in specs)
    groups = {
        card.kind[:2]: {
            "resources:CUSTOM_PCI": "1",
            f"trait:CUSTOM_PCI_PRODUCT_ID_{card.product.upper()}": "required",
        }
        for card in machine.plain
    }
    with closing(Rig(tmp_path, config=config)) as rig:
        rig.start_agent(machine=machine)
        # AMD's GPUs have the PCI class of accelerators, and go to guests through pci_driver.
        yield Server(request.param, rig, groups.get("12", GPUS), groups.get("02"))


def on(*names):
    return pytest.mark.parametrize("server", names, indirect=True)


def times(count, group):
    return {**group, "accel:count": str(count)}


def links(server):
    return {
        device["address"]: {(e["kind"], e["peer"], e["count"]) for e in device["peer_links"]}
        for device in server.rig.api.all("devices")
        if device["peer_links"]
    }


def test_every_file_is_tried():
    assert {each.stem for each in sample("topology").iterdir()} == {*NEAREST_NICS, *GPU_PAIRS}


@on(*NEAREST_NICS)
def test_a_gpu_gets_its_nearest_nic_until_the_host_is_full(server):
    server.fill_and_churn([server.gpu, server.nic], server.nic_count, server.check_pairing)


@on(*NEAREST_NICS)
def test_four_gpus_each_get_a_nearest_nic_of_their_own(server):
    groups = [times(4, server.nic), times(4, server.gpu)]
    server.fill_and_churn(groups, server.nic_count // 4, server.check_pairing, rounds=0)


@on(*NEAREST_NICS)
def test_bindings_of_mixed_sizes_are_paired_whatever_was_released_before(server):
    chance, held = random.Random(server.name), []
    for _ in range(8):
        room = server.nic_count - sum(len(addresses) // 2 for _, addresses in held)
        if room and (not held or chance.random() < 0.7):
            count = chance.randint(1, min(3, room))
            held.append(server.bind(times(count, server.gpu), times(count, server.nic)))
            server.check_pairing(held[-1][1])
        else:
            server.rig.release(held.pop(chance.randrange(len(held)))[0])


@on("aws-p4d-24xl-topo")
def test_two_gpus_come_with_the_nic_that_they_share(server):
    def check(addresses):
        assert len({address[:7] for address in addresses}) == 1, addresses

    server.fill_and_churn([times(2, server.gpu), server.nic], 4, check, rounds=1)


@on(*GPU_PAIRS)
def test_two_gpus_are_a_pair_until_the_host_is_full(server):
    def check(addresses):
        assert set(addresses) in GPU_PAIRS[server.name]

    server.fill_and_churn([{"resources:PGPU": "2"}], len(GPU_PAIRS[server.name]), check)


@on(*GPU_PAIRS)
def test_single_gpus_leave_the_other_pairs_whole(server):
    first, second = server.bind(GPUS)[1], server.bind(GPUS)[1]
    assert {*first, *second} in GPU_PAIRS[server.name]


@on(DGX2)
def test_four_and_eight_gpus_of_the_dgx2_share_the_next_switch_and_a_numa_node(server):
    sets = GPU_PAIRS[DGX2]
    server.bind(GPUS)
    for size in (2, 4):
        right = [set().union(*sets[n : n + size]) for n in range(0, len(sets), size)]
        assert set(server.bind({"resources:PGPU": str(2 * size)})[1]) in right


@on(POWER8)
def test_nvlink_affinity_takes_a_linked_pair_or_nothing(server):
    linked = {"resources:PGPU": "2", "accel:affinity": "nvlink"}
    assert server.rig.api.try_bind({**linked, "resources:PGPU": "3"}).status == 409
    server.bind(GPUS)
    assert set(server.bind(linked)[1]) in GPU_PAIRS[POWER8]


@on(DGX2, POWER8, "rccl-topo_8p_940", "rccl-topo_8p_940vm")
def test_the_links_are_the_files_also_while_the_gpus_are_on_vfio(server):
    if server.name in NEAREST_NICS:
        gpus = NEAREST_NICS[server.name].keys()
        right = {gpu: {("xgmi", peer, 1) for peer in gpus - {gpu}} for gpu in gpus}
    else:
        right = {
            gpu: {("nvlink", None, 6) if server.name == DGX2 else ("nvlink", *pair - {gpu}, 2)}
            for pair in GPU_PAIRS[server.name]
            for gpu in pair
        }
    assert links(server) == right
    server.bind(times(3, server.gpu))
    server.rig.stop_agent()
    server.rig.start_agent()
    assert links(server) == right
