import struct
from dataclasses import replace

import pytest

from accel.drivers import DriverError, InUse
from accel.drivers.conformance import Conformance
from accel.drivers.host_access.tools import TOOLS
from accel.model.handles import pci_handle
from accel.model.hardware import Unit
from accel.sim import bitstreams
from accel.sim.cards.intel_fpga import BLANK, SILENT, Fpga, Region
from accel.sim.machine import Machine, Process
from accel.sim.pci_bus import Function
from tests.support.benches import cached, simulated_bench
from tests.support.hardware import OFS, PAC

GZIP, AES = bitstreams.build("gzip", 4), bitstreams.build("aes")
CLOCKED = bitstreams.build("fast", megahertz=400)
CRC = "reconfig CRC error"


def pac(**fields):
    return Fpga(address=PAC, total_vfs=1, **fields)


def twin(second=None):
    return Fpga(address=PAC, total_vfs=2, more_regions=[second or Region()])


class TestIntelFpga(Conformance):
    @pytest.fixture(params=["pac", "ofs", "two ports", "pre-programmed"])
    def bench(self, tmp_path, request):
        card, config, image = {
            "pac": (pac(), "", GZIP),
            "ofs": (Fpga(address=OFS), "", GZIP),
            "two ports": (twin(), "", GZIP),
            "pre-programmed": (
                pac(function=bitstreams.function_id("gzip")),
                "[intel_fpga]\npreprogrammed = 5:0.0",
                GZIP,
            ),
        }[request.param]
        machine = Machine(fpgas=[card])
        return simulated_bench(
            tmp_path, "intel_fpga_driver", machine, card.address, config, [image]
        )


class Desk:
    """One card, and its driver called as the agent calls it."""

    def __init__(self, directory, card):
        self.directory = directory
        self.bench = simulated_bench(directory, "intel_fpga_driver", Machine(fpgas=[card]), PAC)
        self.driver = self.bench.driver

    def card(self):
        return self.bench.snapshot().fpgas[0]

    def fail_next(self, status):
        with self.driver.host.machine() as machine:
            machine.fpgas[0].fail_next = status

    def unit(self, port=0):
        region = self.driver.inspect(PAC, (), None).deployables[port]
        whole = region.offers[-1]
        return Unit(uuid=f"unit{port}", deployable=region.name, place=whole.at(whole.positions[0]))

    def bind(self, data, port=0):
        unit = self.unit(port)
        ((image, file),) = cached(self.directory, data).items()
        unit = replace(unit, place=replace(unit.place, image=image))
        self.driver.load(PAC, unit.deployable, image, file)
        return replace(unit, handle=self.driver.prepare(PAC, unit))


@pytest.mark.parametrize("failure", [CRC, SILENT])
@pytest.mark.parametrize("busy", [0, 1])
def test_programming_failing_and_recovering_a_region_spares_the_other(tmp_path, busy, failure):
    desk, other = Desk(tmp_path, twin()), 1 - busy
    kept = desk.bind(GZIP, busy)

    def state():
        region = desk.card().regions()[busy]
        return region.function, region.loads, region.port_resets, desk.card().vfs[busy]

    before = state()
    with desk.bench.hold(kept):
        desk.driver.release(PAC, desk.bind(AES, other))
        desk.fail_next(failure)
        with pytest.raises(DriverError, match=r"programming failed: .*(CRC error|timed out)"):
            desk.bind(GZIP, other)
        desk.driver.release(PAC, desk.unit(other))
        again = desk.bind(AES, other)

    assert again.handle.info["function"] == str(other + 1)
    assert desk.card().regions()[other].function == bitstreams.function_id("aes")
    assert (state(), desk.driver.verify(PAC, kept)) == (before, True)


def test_a_recovery_waits_for_a_process_that_has_the_other_port_open(tmp_path):
    desk = Desk(tmp_path, twin())
    with desk.driver.host.machine() as machine:
        machine.opened.append("/dev/dfl-port.1")
    desk.fail_next(CRC)
    with pytest.raises(DriverError, match=CRC):
        desk.bind(GZIP)

    with pytest.raises(InUse, match=r"dfl-port\.1 is open"):
        desk.driver.release(PAC, desk.unit())
    assert desk.card().stuck

    with desk.driver.host.machine() as machine:
        machine.opened.clear()
    desk.driver.release(PAC, desk.unit())
    assert not desk.card().stuck


@pytest.mark.parametrize(
    "card",
    [
        pac(stuck=True),
        pac(driverless=True),
        pac(released=True),
        pac(released=True, vfs=[Function(address="0000:05:00.1", override="vfio-pci")]),
        twin(Region(stuck=True)),
        twin(Region(driverless=True)),
        twin(Region(released=True)),
    ],
)
def test_a_card_that_is_found_stuck_is_recovered_by_a_bind(tmp_path, card):
    desk = Desk(tmp_path, card)

    desk.bind(GZIP)

    after = desk.card()
    assert (after.function, after.vfs[0].driver) == (bitstreams.function_id("gzip"), "vfio-pci")
    assert not any(region.stuck or region.driverless for region in after.regions())


def test_a_failure_that_the_vf_hides_is_recovered_too(tmp_path):
    desk = Desk(tmp_path, pac())
    desk.driver.release(PAC, desk.bind(GZIP))
    desk.fail_next(CRC)

    with pytest.raises(DriverError, match=CRC):
        desk.bind(AES)

    assert (desk.card().stuck, desk.card().driver) == (False, "dfl-pci")


def test_clocks_are_set_with_the_port_on_the_pf_or_on_its_vf(tmp_path):
    desk = Desk(tmp_path, pac(opae=True))
    for megahertz in (400, 300):
        unit = desk.bind(bitstreams.build("fast", megahertz=megahertz))
        assert desk.card().clocks == (megahertz, megahertz // 2)
        desk.driver.release(PAC, unit)

    desk.fail_next(CRC)
    with pytest.raises(DriverError, match=CRC):
        desk.bind(CLOCKED)
    assert not desk.card().stuck


def signed(kind, subtype):
    return AES[:-32] + struct.pack("<IIBB", 0xB6EAFD19, 128, kind, subtype).ljust(1152, b"\0")


@pytest.mark.parametrize(
    ("card", "data", "says"),
    [
        (pac(), CLOCKED, "install OPAE's fpgaconf"),
        (replace(twin(), opae=True), CLOCKED, "several regions"),
        (pac(driver="intel-fpga-pci"), GZIP, "out-of-tree"),
        *(
            (pac(opae=True), signed(*content), "flash or keys")
            for content in [(0, 0), (1, 0), (2, 1), (2, 2), (2, 3)]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_loaded_faithfully_leaves_the_card_alone(tmp_path, card, data, says):
    desk = Desk(tmp_path, card)
    before = desk.card()

    with pytest.raises(DriverError, match=says):
        desk.bind(data)

    assert desk.card() == before


def test_a_signed_image_of_a_region_is_left_to_the_card_to_judge(tmp_path):
    with pytest.raises(DriverError, match="reconfig incompatible image"):
        Desk(tmp_path, pac()).bind(signed(2, 0))


def test_no_tool_that_writes_flash_may_run():
    assert not TOOLS.keys() & {"fpgasupdate", "fpgaflash", "rsu"}
    assert not TOOLS["fpgaconf"].allows([PAC, "/tmp/any.gbs"])


def test_a_programming_that_does_nothing_does_not_name_the_last_function(tmp_path):
    desk = Desk(tmp_path, pac(function=bitstreams.function_id("secret")))
    with desk.driver.host.machine() as machine:
        machine.faults["/dev/dfl-fme.*"] = "ignore"

    with pytest.raises(DriverError, match="shows another function") as caught:
        desk.bind(GZIP)

    assert bitstreams.function_id("secret") not in str(caught.value)


def test_the_vfs_are_the_cards_parts_and_each_leads_to_its_own_region(tmp_path):
    desk = Desk(tmp_path, twin())
    assert list(desk.driver.parts(PAC)) == []
    unit = desk.bind(GZIP, 1)
    first, second = desk.driver.inspect(PAC, (), None).deployables

    assert list(desk.driver.parts(PAC)) == ["0000:05:00.1", "0000:05:00.2"]
    assert (desk.card().function, first.foreign) == (BLANK, ())
    assert desk.driver.locate(PAC, second, unit.handle).position == unit.place.position
    with pytest.raises(DriverError, match="not a VF of this region"):
        desk.driver.locate(PAC, second, pci_handle("0000:05:00.1"))


def test_a_region_is_closed_by_a_user_of_its_port_but_not_by_one_of_the_engine(tmp_path):
    desk = Desk(tmp_path, twin())
    with desk.driver.host.machine() as machine:
        machine.processes = [
            Process(7, "fpgad", ["/dev/dfl-fme.0"]),
            Process(8, "hello_fpga", ["/dev/dfl-port.1"]),
        ]
    first, second = desk.driver.inspect(PAC, (), None).deployables
    assert (first.closed, second.closed) == (None, f"{PAC} is still open in 'hello_fpga' (pid 8)")


def test_a_vf_goes_to_its_vfio_variant(tmp_path):
    desk = Desk(tmp_path, pac(vfio_variant="dfl_vfio_pci"))
    unit = desk.bind(GZIP)
    assert desk.card().vfs[0].driver == "dfl_vfio_pci"
    assert desk.driver.verify(PAC, unit)
