import pytest

from accel.drivers.conformance import Conformance
from accel.sim.cards.nvme import Drive
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from accel.sim.pci_bus import Function
from tests.support.benches import simulated_bench

CARD = "0000:3b:00.0"
LISTED = '[pci]\ndevice_spec = {"address": "3b:00.*"}\n'
VFS = "[pci]\nnum_vfs = 3b:00.0=2\n"
PHYSNET = "[nic_devices]\nenabled_nic_types = x710\n[x710]\nphysical_device_mappings = net1:eth0\n"
NVME = '[nvme]\ndevice_spec = {"vendor_id": "1b36"}\n'


def plain(address=CARD, **fields):
    return PlainCard(address=address, **fields)


def mxgpu():
    card = plain(vendor="1002", product="73a1", vf_product="73ae", kind="038000", total_vfs=12)
    card.vfs = [Function(address="0000:3b:00.1")]
    return card


X710 = {"vendor": "8086", "product": "1572", "kind": "020000", "total_vfs": 64}
CASES = {
    "function": ("pci_driver", LISTED, [plain()]),
    "group": ("pci_driver", LISTED, [plain(group="g"), plain("0000:3b:00.1", group="g")]),
    "sriov": ("pci_driver", LISTED + VFS, [plain(total_vfs=4)]),
    "qat": ("intel_qat_driver", VFS, [plain(vendor="8086", product="4940", total_vfs=16)]),
    "nic-pf": ("intel_nic_driver", PHYSNET, [plain(**X710)]),
    "nic-vfs": ("intel_nic_driver", PHYSNET + VFS, [plain(**X710, up=["eth0"])]),
    "mxgpu": ("amd_mxgpu_driver", "", [mxgpu()]),
    "ascend": ("huawei_ascend_driver", "", [plain(vendor="19e5", product="d100")]),
    "inspur-fpga": ("inspur_fpga_driver", "", [plain(vendor="1bd4", product="a115")]),
    "inspur-ssd": ("inspur_nvme_ssd_driver", "", [Drive(address=CARD, vendor="1bd4")]),
    "nvme": ("nvme_driver", NVME, [Drive(address=CARD, sanicap=2, sanitize_polls=0)]),
}


class TestPassthrough(Conformance):
    @pytest.fixture(params=CASES)
    def bench(self, tmp_path, request):
        name, config, cards = CASES[request.param]
        machine = Machine(
            plain=[card for card in cards if isinstance(card, PlainCard)],
            drives=[card for card in cards if isinstance(card, Drive)],
        )
        return simulated_bench(tmp_path, name, machine, CARD, config)
