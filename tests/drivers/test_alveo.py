"""The Alveo driver by itself, judged by the simulated card."""

import pytest

from accel.agent import discovery
from accel.drivers import DriverError, InUse, Unit, pci_handle
from accel.drivers.conformance import Conformance
from accel.sim import bitstreams
from accel.sim.cards.alveo import NULL, Alveo
from accel.sim.machine import Machine, Process
from accel.sim.pci_bus import Function
from accel.sim.xclbins import INTERFACE, build
from tests.support.benches import cached, simulated_bench

CARD, USER = "0000:3b:00.0", "0000:3b:00.1"
OLD = {"interfaces": (), "timestamp": 1561465320}
CONFIG = "[xilinx_fpga]\nready_timeout = 0\n"


def bench_of(directory, *images, address=CARD, **card):
    machine = Machine(alveos=[Alveo(address=address, **card)])
    return simulated_bench(directory, "xilinx_fpga_driver", machine, CARD, CONFIG, images)


def state(bench):
    return bench.snapshot().alveos[0]


def load(bench, number=0):
    image, file = list(bench.images.items())[number]
    bench.driver.load(CARD, f"one_{CARD}", image, file)
    return image


def unit_of(bench, handle=None):
    (part,) = bench.driver.inspect(CARD, (), None).deployables
    (offer,) = part.offers
    return Unit(uuid="u", deployable=part.name, place=offer.at(offer.positions[0]), handle=handle)


class TestAlveo(Conformance):
    @pytest.fixture(params=["uuids", "timestamp"])
    def bench(self, tmp_path, request):
        if request.param == "uuids":
            return bench_of(tmp_path, build("vadd"))
        return bench_of(tmp_path, build("vadd", **OLD), tools=("xbmgmt", "xbutil"), **OLD)


def test_a_card_is_one_device_under_cyborgs_names(tmp_path):
    driver = bench_of(tmp_path).driver
    ((_, device),), skipped = discovery.discover_devices({"xilinx_fpga_driver": driver})
    (part,) = device.deployables
    assert (device.model, part.name, driver.parts(CARD), skipped) == (
        "U250",
        f"one_{CARD}",
        [USER],
        [],
    )
    assert part.offers[0].traits == (
        "CUSTOM_FPGA_XILINX",
        "CUSTOM_FPGA_PRODUCT_ID_5004",
        "CUSTOM_FPGA_SHELL_XILINX_U250_GEN3X16_XDMA_SHELL_4_1",
    )


@pytest.mark.parametrize(
    ("card", "says"),
    [
        ({"product": "d004"}, "flash one"),
        ({"product": "503c"}, "shares its reset"),
        ({"driver": None}, "load XRT's xclmgmt"),
        ({"ready": False}, "not ready"),
        ({"interfaces": (), "vbnv": ""}, "shows no interface"),
        ({"group": "g", "user": Function(address=USER, group="g")}, "which no guest may have"),
    ],
)
def test_a_card_that_cannot_be_offered_is_skipped_with_the_reason(tmp_path, card, says):
    devices, (skipped,) = discovery.discover_devices({"alveo": bench_of(tmp_path, **card).driver})
    assert (devices, skipped.address) == ([], CARD)
    assert says in skipped.reason


def test_the_user_function_is_handed_out_even_where_it_comes_first(tmp_path):
    bench = bench_of(tmp_path, address=USER, user=Function(address=CARD, driver="xocl"))
    assert bench.driver.prepare(CARD, unit_of(bench)) == pci_handle(CARD)
    assert (state(bench).driver, state(bench).user.driver) == ("xclmgmt", "vfio-pci")


@pytest.mark.parametrize(
    ("card", "image"),
    [
        ({}, build("a", interfaces=["1" * 32])),
        ({}, build("a", interfaces=[INTERFACE, "1" * 32])),
        ({}, build("a", **OLD)),
        ({}, build("a", interfaces=[], vbnv="another")),
        ({}, build("a", mode=0)),
        ({}, bitstreams.build("a", interface=INTERFACE)),
        (OLD, build("a")),
        (OLD, build("a", interfaces=[], timestamp=1)),
        (OLD, build("a", interfaces=[])),
    ],
    ids=lambda value: "",
)
def test_a_bitstream_for_another_shell_does_not_touch_the_card(tmp_path, card, image):
    bench = bench_of(tmp_path, image, **card)
    before = bench.snapshot()
    with pytest.raises(DriverError, match=r"but the shell has|not an xclbin"):
        load(bench)
    assert bench.snapshot() == before


def test_a_file_that_names_its_shell_only_by_name_is_loaded(tmp_path):
    named = build("a", interfaces=[], vbnv="xilinx:u250:gen3x16_xdma_shell:4.1")
    bench = bench_of(tmp_path, named)
    image = load(bench)
    assert state(bench).xclbin == image.function_id


def test_a_file_that_claims_the_loaded_uuid_is_really_loaded(tmp_path):
    bench = bench_of(tmp_path, build("a", body=b"first"), build("a", body=b"second"))
    load(bench, 0)
    first = state(bench).logic
    load(bench, 1)
    assert state(bench).logic not in ("", first)


@pytest.mark.parametrize(
    ("card", "faults", "says"),
    [
        ({"fail_next": "Input/output error"}, {}, "xrt-smi program failed.*Input/output error"),
        ({}, {"xrt-smi": "ignore"}, "shows no xclbin"),
        ({"mailbox_works": False}, {}, "not ready 0 s after a reset"),
        ({"tools": ("xbmgmt",)}, {}, "xrt-smi or xbutil is not installed"),
    ],
)
def test_a_load_that_did_not_happen_is_an_error(tmp_path, card, faults, says):
    bench = bench_of(tmp_path, build("a"), **card)
    with bench.driver.host.machine() as machine:
        machine.faults = faults
    with pytest.raises(DriverError, match=says):
        load(bench)


def test_a_card_that_a_host_process_uses_is_left_alone(tmp_path):
    bench = bench_of(tmp_path, build("a"), clients=1)
    before, unit = bench.snapshot(), unit_of(bench)
    assert bench.driver.inspect(CARD, (), None).deployables[0].foreign
    for step in (bench.driver.prepare, bench.driver.release, lambda *_: load(bench)):
        with pytest.raises(InUse, match="process on the host"):
            step(CARD, unit)
    assert bench.snapshot() == before


def test_a_guest_that_cyborg_gave_the_management_function_is_adopted(tmp_path):
    bench = bench_of(tmp_path, driver="vfio-pci")
    (part,) = bench.driver.inspect(CARD, (), None).deployables
    unit = unit_of(bench, handle=pci_handle(CARD))

    assert part.foreign
    assert bench.driver.locate(CARD, part, unit.handle) == unit.place
    with pytest.raises(DriverError, match="not a function of this card"):
        bench.driver.locate(CARD, part, pci_handle("0000:3c:00.1"))
    assert bench.driver.verify(CARD, unit)
    with bench.hold(unit), pytest.raises(InUse):
        bench.driver.release(CARD, unit)
    bench.driver.release(CARD, unit)

    card = state(bench)
    assert (card.driver, card.xclbin, card.hot_resets) == ("xclmgmt", NULL, 1)


@pytest.mark.parametrize("tool", ["xbmgmt", "xrt-smi", "xbutil"])
@pytest.mark.parametrize("option", ["--base", "--shell", "--image", "--revert-to-golden"])
def test_no_form_that_reaches_the_flash_may_be_run(tmp_path, tool, option):
    (file,) = cached(tmp_path, build("a")).values()
    with pytest.raises(PermissionError):
        bench_of(tmp_path).driver.host.run(tool, ["program", "--device", CARD, option, str(file)])


def test_a_card_whose_node_is_open_without_a_context_is_closed_and_left_alone(tmp_path):
    bench = bench_of(tmp_path)
    unit = unit_of(bench)
    with bench.driver.host.machine() as machine:
        machine.processes = [Process(812, "xrt-smi", ["/dev/dri/renderD128"])]

    (part,) = bench.driver.inspect(CARD, (), None).deployables
    assert part.closed == f"{USER} is still open in 'xrt-smi' (pid 812)"
    for call in (bench.driver.prepare, bench.driver.release):
        with pytest.raises(InUse, match="pid 812"):
            call(CARD, unit)
    assert (state(bench).user.driver, state(bench).hot_resets) == ("xocl", 0)
