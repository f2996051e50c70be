"""What each driver's units count as in usage."""

from contextlib import closing
from dataclasses import replace
from fractions import Fraction

import pytest

from accel.model.hardware import Holding, Tenure
from accel.model.scheduling import fit
from accel.model.sharing import card_share
from accel.sim.cards.alveo import Alveo
from accel.sim.cards.intel_fpga import Fpga, Region
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.cards.nvidia_models import MODELS
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from accel.sim.pci_bus import Function
from tests.support import nvidia
from tests.support.api import function, vgpu
from tests.support.benches import simulated_bench
from tests.support.nvidia import CARD, CONTAINER, WHOLE, gpu, mig, mig_card
from tests.support.rig import Rig
from tests.support.usage import usage_of_next_hour

NVIDIA = "nvidia_gpu_driver"
PCI, FPGA, VGPU = ({f"resources:{name}": "1"} for name in ("CUSTOM_PCI", "FPGA", "VGPU"))
LISTED = 'pci_driver\n[pci]\ndevice_spec = {"vendor_id": "1234"}\n'
VFS = [Function(address=f"0000:41:00.{number}") for number in range(1, 5)]


def plain(**fields):
    return Machine(plain=[PlainCard(address=CARD, name="Card", **fields)])


def with_audio():
    audio = PlainCard(address="0000:41:00.1", product="aaaa", kind="040300", group=CARD)
    return Machine(plain=[*plain(kind="030200", group=CARD).plain, audio])


def with_vfs(**fields):
    return plain(total_vfs=4, vfs=[replace(each) for each in VFS], **fields)


def fpga(**fields):
    return Machine(fpgas=[Fpga(address=CARD, **fields)])


# The drivers and their options, the machine, the groups of one binding, and its card-hours.
CASES = {
    "whole GPU": (NVIDIA, Machine(nvidia=[gpu("h100")]), [WHOLE], 1),
    "GPU for a container": (NVIDIA, Machine(nvidia=[gpu("h100")]), [CONTAINER], 1),
    "seven slices": (NVIDIA, Machine(nvidia=[mig_card()]), [mig("1G_5GB", 7)], 1),
    "mixed slices": (NVIDIA, Machine(nvidia=[mig_card()]), [mig("4G_20GB"), mig("1G_5GB")], 5 / 7),
    "vGPU on a slice": (NVIDIA, Machine(nvidia=[mig_card("mdev-vf")]), [vgpu("nvidia-476")], 3 / 7),
    "vGPU": (NVIDIA, Machine(nvidia=[gpu("l40s", interface="vfio")]), [vgpu("nvidia-1153")], 1 / 4),
    "mdev": ("mdev_driver", Machine([Gpu(address=CARD)]), [vgpu("simgpu-small", 3)], 3 / 4),
    "whole region": ("intel_fpga_driver", fpga(), [FPGA], 1),
    "one of two regions": (
        "intel_fpga_driver",
        fpga(total_vfs=2, more_regions=[Region()]),
        [FPGA],
        1 / 2,
    ),
    "one of four contexts": ("intel_fpga_driver", fpga(total_vfs=8), [function("gzip")], 1 / 4),
    "Alveo": ("xilinx_fpga_driver", Machine(alveos=[Alveo(address=CARD)]), [FPGA], 1),
    "AI chip": (
        "huawei_ascend_driver",
        plain(vendor="19e5", product="d100"),
        [{"resources:CUSTOM_AICHIP": "1"}],
        1,
    ),
    "AMD VF": ("amd_mxgpu_driver", with_vfs(vendor="1002", product="74a1"), [VGPU], 1 / 4),
    "listed accelerator": (LISTED, plain(), [PCI], 1),
    "listed GPU with its audio": (LISTED, with_audio(), [PCI, PCI], 1),
    "listed VF": (
        LISTED.replace('"vendor_id": "1234"', '"product_id": "11e9"'),
        with_vfs(),
        [PCI],
        1 / 4,
    ),
    "NIC": (LISTED, plain(kind="020000"), [PCI], 0),
}


@pytest.mark.parametrize(("drivers", "machine", "groups", "share"), CASES.values(), ids=CASES)
def test_a_unit_counts_as_its_share_of_its_card(tmp_path, drivers, machine, groups, share):
    with closing(Rig(tmp_path, config=f"[agent]\nenabled_drivers = {drivers}\n")) as rig:
        rig.start_agent(machine=machine)
        vans = rig.bind(*groups)["vans"]

        model = vans[0]["product_name"] or vans[0]["resource_class"]
        assert usage_of_next_hour(rig, "model") == {model: (round(share, 6), len(vans))}


def test_an_mdev_on_a_vf_is_a_share_of_the_whole_card(tmp_path):
    card = gpu("l40s", interface="mdev-vf", vfs=[replace(each, driver="nvidia") for each in VFS])
    bench = simulated_bench(tmp_path, "mdev_driver", Machine(nvidia=[card]), VFS[0].address)
    part = nvidia.shape(bench, VFS[0].address)

    assert card_share.share_of_offer(part, part.offer("nvidia-1153")) == 1 / 4


@pytest.mark.parametrize("model", [name for name, each in MODELS.items() if "profiles" in each])
def test_no_layout_of_slices_is_more_than_one_card(tmp_path, model):
    part = nvidia.shape(nvidia.bench(tmp_path, gpu(model, mig=True)))
    offers = [offer for offer in part.offers if offer.mode == "mig"]
    shares = {
        o.name: Fraction(card_share.share_of_offer(part, o)).limit_denominator() for o in offers
    }
    places = [place for offer in offers for place in fit.all_places(offer, None)]

    def largest(held, candidates):
        sums = (
            shares[place.offer]
            + largest(
                [*held, Holding("", place, Tenure.OWNED)],
                [p for p in candidates[n:] if not p.overlaps(place)],
            )
            for n, place in enumerate(candidates)
            if not fit.find_conflict(part, held, place)
        )
        return max(sums, default=0)

    slices = 4 if model in ("a30", "rtx-pro-6000") else 7
    assert shares == {name: Fraction(int(name.removeprefix("mig-")[0]), slices) for name in shares}
    assert largest([], places) == 1
