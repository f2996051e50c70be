"""The conformance tests, on the real card: as root, in a virtual machine with `-device edu`."""

import pytest
from edu_driver import EduDriver

from accel.drivers.conformance import Bench, Conformance


class TestEdu(Conformance):
    @pytest.fixture
    def bench(self):
        return Bench.on_this_machine(EduDriver)
