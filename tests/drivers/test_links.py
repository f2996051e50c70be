"""The links that the drivers state: NVLink, through the real pynvml module, and xGMI."""

import pynvml
import pytest

from accel.drivers import Link
from accel.drivers.conformance import Conformance
from accel.sim import named_machines
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support import libnvml
from tests.support.benches import load_driver, simulated_bench

A, B, C, D, E = ADDRESSES = [f"0000:{bus}:00.0" for bus in ("1a", "2b", "3c", "4d", "5e")]
SWITCH = {"address": "0000:05:00.0", "vendor": "10de", "product": "22a3", "kind": "068000"}
AMD = '[pci]\ndevice_spec = {"vendor_id": "1002"}\n'


def bridged_pair():
    """Two PCIe cards, whose product tells nothing of their links."""
    fields = {"model": "h100", "product": "2331"}
    return [NvidiaGpu(address=A, nvlinks={B: 12}, **fields), NvidiaGpu(address=B, **fields)]


def instinct(address, hive, product="740f", **fields):
    return PlainCard(address=address, vendor="1002", product=product, xgmi_hive=hive, **fields)


class Inspector:
    """Inspects cards as the agent does, with the last description of each."""

    def __init__(self, driver):
        self.driver, self.last = driver, {}

    def links(self, address=A):
        self.last[address] = self.driver.inspect(address, (), self.last.get(address))
        return {link.peer: link.count for link in self.last[address].links}

    def change(self, address, **fields):
        with self.driver.host.machine() as machine:
            vars(next(each for each in machine.cards() if each.address == address)).update(fields)


@pytest.fixture
def nvidia(monkeypatch, tmp_path):
    def start(cards, plain=()):
        machine = Machine(nvidia=cards, plain=[PlainCard(**each) for each in plain])
        library = libnvml.install(monkeypatch, tmp_path, machine)
        return Inspector(load_driver("nvidia_gpu_driver", library.host, tmp_path))

    return start


class TestLinkedCards(Conformance):
    @pytest.fixture(params=["nvlink", "xgmi"])
    def bench(self, tmp_path, request):
        if request.param == "xgmi":
            machine = Machine(plain=[instinct(A, 7), instinct(B, 7)])
            bench = simulated_bench(tmp_path, "pci_driver", machine, A, AMD)
        else:
            cards = [NvidiaGpu(address=A, nvlinks={B: 2}), NvidiaGpu(address=B)]
            bench = simulated_bench(tmp_path, "nvidia_gpu_driver", Machine(nvidia=cards), A)
        assert [(e.kind, e.peer) for e in bench.driver.inspect(A, (), None).links] == [
            (request.param, B)
        ]
        return bench


class TestPartitionedCards(Conformance):
    @pytest.fixture
    def bench(self, tmp_path):
        machine = named_machines.NAMED["hgx-h100-shared"]()
        for card in machine.nvidia:
            card.profiles, card.model = (), None  # Its MIG offers would only add time.
        bench = simulated_bench(tmp_path, "nvidia_gpu_driver", machine, machine.nvidia[0].address)
        assert len(bench.driver.inspect(bench.address, (), None).partitions) == 4
        return bench


@pytest.mark.parametrize("end", [A, B])
@pytest.mark.parametrize("state", [{"driver": "vfio-pci"}, {"mig": True}])
def test_a_link_that_is_down_is_still_stated_by_the_end_that_took_it_down(nvidia, end, state):
    host = nvidia(bridged_pair())
    assert (host.links(A), host.links(B)) == ({B: 12}, {A: 12})
    host.change(end, **state)
    assert host.links(end) == {B if end == A else A: 12}


def test_a_link_to_a_peer_on_vfio_is_kept_and_a_removed_bridge_is_forgotten(nvidia):
    host = nvidia(bridged_pair())
    host.links()
    host.change(B, driver="vfio-pci")
    assert host.links() == {B: 12}
    host.change(B, driver="nvidia")
    host.change(A, nvlinks={})
    assert host.links() == {}


def test_a_link_to_a_card_that_has_gone_is_forgotten(nvidia):
    host = nvidia(bridged_pair())
    host.links()
    host.change(A, driver="vfio-pci")
    host.change(B, present=False)
    assert host.links() == {}


def test_the_switches_and_the_module_id_are_remembered_on_vfio(nvidia):
    host = nvidia([NvidiaGpu(address=A, model="gb300", nvswitch_links=18, module_id=2)])
    for driver in ("nvidia", "vfio-pci", "vfio-pci"):
        host.change(A, driver=driver)
        assert (host.links(), host.last[A].board_info["module_id"]) == ({None: 18}, "2")


@pytest.mark.parametrize(
    ("model", "cards", "plain", "links"),
    [
        ("h100", 2, [SWITCH], {None: 18}),
        ("b200", 1, [], {None: 18}),
        ("a100", 4, [], {B: 4, C: 4, D: 4}),
        ("h100", 2, [], {}),
        ("h100", 2, [{**SWITCH, "product": "0373"}], {}),  # An nForce NIC.
        ("l40s", 4, [SWITCH], {}),
    ],
)
def test_a_card_that_nvml_never_saw_has_its_baseboards_links(nvidia, model, cards, plain, links):
    gpus = [NvidiaGpu(address=each, model=model, driver="vfio-pci") for each in ADDRESSES[:cards]]
    host = nvidia(gpus, plain)
    assert host.links() == host.links() == links
    assert "module_id" not in host.last[A].board_info


def test_cards_on_vfio_are_linked_once_their_baseboard_is_whole(nvidia):
    host = nvidia([NvidiaGpu(address=e, model="h100", driver="vfio-pci") for e in (A, B, C, D)])
    host.change(D, present=False)
    assert host.links() == {}
    host.change(D, present=True)
    assert host.links() == {B: 6, C: 6, D: 6}


def test_nvml_is_believed_over_the_baseboard_unless_switches_may_be_down(nvidia):
    cards = [NvidiaGpu(address=ADDRESSES[n], model="h100", module_id=n + 1) for n in range(4)]
    host = nvidia(cards, [{**SWITCH, "present": False}])
    assert host.links() == {}
    host.change(A, driver="vfio-pci")
    assert host.links() == {}
    host.change(SWITCH["address"], present=True)
    assert host.links(B) == {None: 18}


@pytest.mark.parametrize(
    ("kind", "bus_id", "links"),
    [
        (pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH, None, {None: 12}),
        (pynvml.NVML_NVLINK_DEVICE_TYPE_UNKNOWN, "00000000:05:00.0", {None: 12}),
        (pynvml.NVML_NVLINK_DEVICE_TYPE_UNKNOWN, "FFFFFFFF:FF:FF.0", {}),
        (pynvml.NVML_NVLINK_DEVICE_TYPE_IBMNPU, "00000006:00:00.1", {}),
        (pynvml.NVML_NVLINK_DEVICE_TYPE_GPU, None, {}),
    ],
)
def test_only_a_gpu_or_a_switch_is_a_peer(nvidia, monkeypatch, kind, bus_id, links):
    def remote_type(_self, _card, _link, out):
        libnvml.put(out, kind)

    def pci_info(_self, _card, _link, out):
        out._obj.busId = (bus_id or "").encode()
        return 0 if bus_id else libnvml.NOT_SUPPORTED

    monkeypatch.setattr(libnvml.Library, "DeviceGetNvLinkRemoteDeviceType", remote_type)
    monkeypatch.setattr(libnvml.Library, "DeviceGetNvLinkRemotePciInfo_v2", pci_info)
    assert nvidia(bridged_pair(), [SWITCH]).links() == links


def test_a_card_is_still_offered_if_these_calls_are_missing_from_nvml(nvidia, monkeypatch):
    monkeypatch.delattr(libnvml.Library, "DeviceGetModuleId")
    monkeypatch.delattr(libnvml.Library, "DeviceGetNvLinkRemoteDeviceType")
    host = nvidia(bridged_pair())
    assert host.links() == {}
    assert host.last[A].deployables[0].offers


def test_amd_gpus_are_linked_within_their_hive_also_once_one_is_on_vfio(tmp_path):
    cards = [instinct(A, 1), instinct(B, 2), instinct(C, 1), instinct(D, 2), instinct(E, None)]
    host = Inspector(simulated_bench(tmp_path, "pci_driver", Machine(plain=cards), A, AMD).driver)
    right = [{C: 1}, {D: 1}, {A: 1}, {B: 1}, {}]
    assert list(map(host.links, ADDRESSES)) == right
    host.change(C, driver="vfio-pci")
    assert list(map(host.links, ADDRESSES)) == right


def test_mi300x_cards_under_gim_have_their_baseboards_links(tmp_path):
    cards = [instinct(each, None, "74a1", total_vfs=1, vf_product="74b5") for each in (A, B, C)]
    driver = simulated_bench(tmp_path, "amd_mxgpu_driver", Machine(plain=cards), A).driver
    driver.host.write(f"/sys/bus/pci/devices/{A}/sriov_numvfs", "1")
    assert driver.inspect(A, (), None).links == (Link("xgmi", B), Link("xgmi", C))
