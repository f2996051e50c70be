"""The drivers' conformance tests, and the FPGA's stuck states, on the real kernel."""

import ctypes
import fcntl
from dataclasses import replace

import pytest

from accel.drivers import DriverError, privileged
from accel.drivers.conformance import Bench, Conformance
from accel.drivers.host_access import dfl_abi
from accel.drivers.linux import LinuxHost
from accel.model.hardware import Unit
from accel.sim import bitstreams
from tests.kernel.hardware import CARD_MODEL, PCI, KernelHardware
from tests.support.benches import cached, holder, load_driver
from tests.support.hardware import GPU, PAC

PAC_VF = "0000:05:00.1"
PORT_ASSIGN = 0x4004B682


@pytest.fixture(scope="module")
def hardware():
    hardware = KernelHardware()
    was = privileged.context.client_mode
    privileged.context.set_client_mode(False)
    yield hardware
    privileged.context.set_client_mode(was)


def kernel_bench(hardware, directory, name, address, snapshot, *images):
    driver = load_driver(name, LinuxHost(), directory)
    return Bench(
        driver,
        address,
        hold=lambda unit: hardware.held(holder(unit)),
        snapshot=snapshot,
        images=cached(directory, *images),
    )


class TestMdev(Conformance):
    @pytest.fixture
    def bench(self, hardware, tmp_path):
        yield kernel_bench(hardware, tmp_path, "mdev_driver", GPU, hardware.mdevs)
        assert hardware.mdevs() == {}


class TestIntelFpga(Conformance):
    @pytest.fixture
    def bench(self, hardware, tmp_path):
        def snapshot():
            return hardware.loads(), hardware.driver_of(PAC), hardware.driver_of(PAC_VF)

        image = bitstreams.build("conformance")
        yield kernel_bench(hardware, tmp_path, "intel_fpga_driver", PAC, snapshot, image)
        (PCI / PAC / "driver_override").write_text("\n")
        hardware.rebind_fpga()

    @pytest.mark.parametrize("state", ["refused", "silent", "released", "assigned"])
    def test_a_stuck_card_is_recovered(self, bench, hardware, state):
        driver, ((image, file),) = bench.driver, bench.images.items()
        (region,) = driver.inspect(PAC, (), None).deployables
        (offer,) = region.offers
        unit = Unit(uuid="unit", deployable=region.name, place=offer.at(offer.positions[0], image))
        (fme,) = (PCI / PAC).glob("fpga_region/region*/dfl-fme.*")

        if state == "refused":  # By another program, so the driver finds it that way.
            hardware.fail_next_load()
            with pytest.raises(OSError, match="Input/output error"):
                driver.host.reconfigure(f"/dev/{fme.name}", 0, file, image.payload_offset)
        elif state == "silent":
            (CARD_MODEL / "hang").write_text("1")
            try:
                with pytest.raises(DriverError, match="timed out"):
                    driver.load(PAC, region.name, image, file)
            finally:
                (CARD_MODEL / "hang").write_text("0")
        else:
            with open(f"/dev/{fme.name}", "r+b", 0) as node:
                fcntl.ioctl(node, dfl_abi.PORT_RELEASE, ctypes.c_int(0))
                if state == "assigned":
                    fcntl.ioctl(node, PORT_ASSIGN, ctypes.c_int(0))

        assert not driver.inspect(PAC, (), None).deployables[0].foreign
        driver.load(PAC, region.name, image, file)
        unit = replace(unit, handle=driver.prepare(PAC, unit))

        assert hardware.received(file.read_bytes()[image.payload_offset :])
        assert hardware.driver_of(PAC_VF) == "vfio-pci"
        assert list(driver.parts(PAC)) == [PAC_VF]
        driver.release(PAC, unit)
