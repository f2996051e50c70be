"""`accel serve` on the real host, under the kernel lab's Linux."""

import os
import shutil

import pytest

from tests import scenarios
from tests.kernel.hardware import KernelHardware
from tests.support.api import vgpu
from tests.support.processes import Serve

DRIVERS = "[agent]\nenabled_drivers = mdev_driver, intel_fpga_driver\nallow_unwiped_fpgas = true\n"
# Emulation is some thirty times slower than the machine.
LONG_HOST_TIMEOUT = "host_timeout = 600\n"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    hardware = KernelHardware()
    config = (
        scenarios.CONFIG.format(interval=5)
        + LONG_HOST_TIMEOUT
        + DRIVERS
        + "operation_timeout = 600\n"
    )
    serve = Serve(tmp_path_factory.mktemp("serve"), config=config)
    yield scenarios.Deployment(serve.api, hardware, serve.state / "bitstreams", serve)
    serve.kill()
    shutil.copy(serve.log, os.environ["OUT"])


class TestKernel(scenarios.Scenarios):
    def test_a_parent_that_is_no_pci_device_serves_too(self, deployment):
        (van,) = deployment.bind(vgpu("mtty-2"), "mtty")["vans"]

        assert van["info"] == {"parent": "mtty", "asked_type": "mtty-2"}
        assert deployment.hardware.mdevs() == {van["uuid"]: "mtty-2"}
        offers = deployment.api.deployable("one_mtty")["offers"]
        assert {o["name"]: (o["free"], o["total"]) for o in offers} == {
            "mtty-1": (0, 24),
            "mtty-2": (11, 12),
        }
