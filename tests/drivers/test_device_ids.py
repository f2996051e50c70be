"""The ids are those of AMD's gim module and GPU operator, and of Intel's qatlib."""

import pytest

from accel.agent import discovery
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.host import SimulatedHost
from accel.sim.machine import Machine
from accel.sim.pci_bus import Function
from tests.support.benches import load_driver
from tests.support.passthrough import bound

PF, VF = "0000:3b:00.0", "0000:3b:00.1"
AMD, QAT = ("amd_mxgpu_driver", "1002", "VGPU"), ("intel_qat_driver", "8086", "CUSTOM_QAT")
CARDS = {
    "MI210": (*AMD, "740f", "7410"),
    "V710": (*AMD, "7460", "7461"),
    "MI300X": (*AMD, "74a1", "74b5"),
    "MI308X": (*AMD, "74a2", "74b6"),
    "MI325X": (*AMD, "74a5", "74b9"),
    "MI308X HF": (*AMD, "74a8", "74bc"),
    "MI300X HF": (*AMD, "74a9", "74bd"),
    "MI350X": (*AMD, "75a0", "75b0"),
    "MI355X": (*AMD, "75a3", "75b3"),
    "MI350P": (*AMD, "75a8", "75b8"),
    "6xxx": (*QAT, "4948", "4949"),
}


@pytest.mark.parametrize("model", CARDS)
def test_the_vf_of_a_card_is_offered_and_binds(tmp_path, model):
    name, vendor, resource_class, product, vf_product = CARDS[model]
    ids = {"vendor": vendor, "product": product, "vf_product": vf_product}
    card = PlainCard(address=PF, total_vfs=1, vfs=[Function(address=VF)], **ids)
    host = SimulatedHost(tmp_path / "m.json", Machine(plain=[card]))
    driver = load_driver(name, host, tmp_path, "")

    devices, _ = discovery.discover_devices({name: driver})

    offers = [o for _, device in devices for part in device.deployables for o in part.offers]
    assert [(o.resource_class, p.name) for o in offers for p in o.positions] == [
        (resource_class, VF)
    ]
    bound(driver, PF, VF)
    with host.machine() as machine:
        assert machine.plain[0].vfs[0].driver == "vfio-pci"
