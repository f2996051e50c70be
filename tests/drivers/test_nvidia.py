from dataclasses import replace

import pytest

from accel.drivers.conformance import Conformance
from accel.sim.machine import Machine
from tests.support.benches import simulated_bench
from tests.support.nvidia import CARD, mig_card, vgpu_card, with_audio

CARDS = {
    "whole": with_audio(),
    "mdev on the PF": vgpu_card("mdev-pf"),
    "mdev on VFs": vgpu_card("mdev-vf", total_vfs=3),
    "vendor VFIO": vgpu_card("vfio", total_vfs=3),
    "MIG nodes": mig_card(mig=True, ampere=True),
    "MIG behind mdevs": mig_card("mdev-vf", total_vfs=2),
    "MIG behind vendor VFIO": mig_card("vfio", total_vfs=5),
}


class TestNvidia(Conformance):
    @pytest.fixture(params=CARDS)
    def bench(self, tmp_path, request):
        machine = Machine(nvidia=[CARDS[request.param]])
        return replace(simulated_bench(tmp_path, "nvidia_gpu_driver", machine, CARD), most_units=7)
