from dataclasses import replace

import pytest

from accel.drivers.conformance import Conformance
from accel.sim.machine import Machine
from tests.support.benches import simulated_bench
from tests.support.hardware import GPU, cards


class TestMdev(Conformance):
    @pytest.fixture
    def bench(self, tmp_path):
        return simulated_bench(tmp_path, "mdev_driver", cards(), GPU)


class TestFake(Conformance):
    @pytest.fixture
    def bench(self, tmp_path):
        return replace(simulated_bench(tmp_path, "fake_driver", Machine(), "fake"), hold=None)
