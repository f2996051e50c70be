"""Real machines' `nvidia-smi -q -x`, and NVIDIA's MIG layouts, through the stand-in for NVML."""

from xml.etree import ElementTree

import pytest
import yaml

from accel.drivers import trait
from accel.drivers.host_access.pci import normalize_address
from accel.sim import named_machines
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.nvidia_models import MODELS
from accel.sim.machine import Machine
from tests.support import libnvml
from tests.support.nvidia import CARD, CONTAINER, WHOLE, running
from tests.support.samples import sample

H100 = "1g.10gb 1g.10gb+me 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb"
GB300 = "1g.35gb 1g.35gb+me 1g.70gb 2g.70gb 3g.139gb 4g.139gb 7g.278gb"
# The number of cards, their name and memory, the whole forms, and the MIG profiles.
MACHINES = {
    "t4": (1, "Tesla T4", 15360, "whole container", ""),
    "l40s": (1, "NVIDIA L40S", 46068, "whole container", ""),
    "a100": (1, "NVIDIA A100-SXM4-40GB", 40960, "whole container", ""),
    "a100-mig": (1, "NVIDIA A100-SXM4-80GB", 81920, "container", H100),
    "h100": (8, "NVIDIA H100 80GB HBM3", 81559, "whole container", H100),
    "gb300": (4, "NVIDIA GB300", 284208, "whole container", GB300),
}


def captured(name):
    """The cards, and each one's MIG instances as their profiles. A capture lists no profiles."""
    for gpu in ElementTree.parse(sample(f"nvidia/nvidia-smi-{name}.xml")).iter("gpu"):
        product = gpu.findtext("pci/pci_device_id")[:4].lower()
        card = NvidiaGpu(
            address=normalize_address(gpu.get("id")),
            model=next(model for model, each in MODELS.items() if each["product"] == product),
            name=gpu.findtext("product_name"),
            memory_mb=int(gpu.findtext("fb_memory_usage/total").split()[0]),
            minor=int(gpu.findtext("minor_number")),
            module_id=int(gpu.findtext(".//module_id") or gpu.findtext("gpu_module_id")),
            persistent=gpu.findtext("persistence_mode") == "Enabled",
            mig=gpu.findtext("mig_mode/current_mig") == "Enabled",
            in_guest=gpu.findtext("gpu_virtualization_mode/virtualization_mode") != "None",
            processes=len(gpu.findall("processes/process_info")),
        )
        sizes = [each.text for each in gpu.findall("mig_devices/*/fb_memory_usage/total")]
        yield card, [next(p for p in card.profiles if f"{p.memory_mb} MiB" == s) for s in sizes]


@pytest.fixture(params=MACHINES)
def machine(request, monkeypatch, tmp_path):
    found = list(captured(request.param))
    library = libnvml.install(monkeypatch, tmp_path, Machine(nvidia=[card for card, _ in found]))
    for card, profiles in found:
        for number, profile in enumerate(profiles):
            library.host.nvml(card.address).create(profile.id, profile.starts[number])
    with running(tmp_path) as rig:
        yield request.param, rig, library, [card for card, _ in found]


def test_each_machine_is_discovered_and_each_idle_card_binds(machine):
    name, rig, library, cards = machine
    count, product, memory, forms, profiles = MACHINES[name]
    devices = rig.api.all("devices")
    assert [(d["product_name"], d["memory_mb"]) for d in devices] == [(product, memory)] * count
    for card in cards:
        room = rig.api.free(card.address)
        assert set(room) == {*forms.split(), *(f"mig-{each}" for each in profiles.split())}
        if card.mig:  # Four instances of other software fill it.
            assert not any(room.values())
            continue
        binding = rig.bind(CONTAINER, on=card.address)
        assert rig.van(binding)["info"]["path"] == f"/dev/nvidia{card.minor}"
        assert f"/dev/nvidia{card.minor}" in library.made_nodes
        rig.release(binding)
        if profiles:
            rig.release(rig.bind({"resources:CUSTOM_MIG": "7"}, on=card.address))
        rig.release(rig.bind(WHOLE, on=card.address))
    assert {van["state"] for van in rig.api.all("vans")} <= {"Released"}
    with library.host.machine() as after:
        assert [c.persistent for c in after.nvidia] == [c.persistent for c in cards]


def layouts(model):
    """Those that name the model's id; or name none, and have only profiles that it has."""
    known = MODELS[model]
    names, product = {p.name for p in known["profiles"]}, f"0x{known['product'].upper()}10DE"
    configs = yaml.safe_load(sample("nvidia/mig-parted-layouts.yaml").read_text())["mig-configs"]
    for name, entries in configs.items():
        for entry in entries:
            wanted, only = entry.get("mig-devices"), entry.get("device-filter")
            if wanted and (product in only if only else names >= set(wanted)):
                yield name, wanted


@pytest.mark.parametrize("model", [name for name, each in MODELS.items() if "profiles" in each])
def test_every_layout_of_mig_parted_fits(monkeypatch, tmp_path, model):
    card = NvidiaGpu(address=CARD, model=model, mig=True)
    library = libnvml.install(monkeypatch, tmp_path, Machine(nvidia=[card]))
    names, found = {each.id: each.name for each in card.profiles}, dict(layouts(model))
    assert "all-balanced" in found
    with running(tmp_path) as rig:
        for name, wanted in found.items():
            groups = [
                {
                    "resources:CUSTOM_MIG": str(count),
                    f"trait:{trait('mig', profile.replace('-me', ' no me'))}": "required",
                }
                for profile, count in wanted.items()
            ]
            binding = rig.bind(*groups)
            with library.host.machine() as state:
                made = [names[each.profile] for each in state.nvidia[0].instances]
            assert {each: made.count(each) for each in made} == wanted, name
            rig.release(binding)


def test_the_named_hgx_has_the_real_machines_module_ids():
    real = {card.address: card.module_id for card, _ in captured("h100")}
    assert {card.address: card.module_id for card in named_machines.hgx_h100().nvidia} == real
