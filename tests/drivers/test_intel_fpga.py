import pytest

from accel.drivers.conformance import Conformance
from accel.sim import bitstreams
from tests.support.benches import simulated_bench
from tests.support.hardware import OFS, PAC, cards


class TestIntelFpga(Conformance):
    @pytest.fixture(params=[PAC, OFS])
    def bench(self, tmp_path, request):
        images = [bitstreams.build("gzip", 4)]
        return simulated_bench(tmp_path, "intel_fpga_driver", cards(), request.param, "", images)
