"""NVIDIA cards through the API, judged by the simulated hardware."""

from dataclasses import replace
from functools import partial

import pytest

from accel.drivers import DriverError, Handle, InUse, Unit, Unsuitable, mdev_handle, pci_handle
from accel.drivers.contract.nvml import VgpuType
from accel.errors import Invalid
from accel.sim.cards.nvidia import FIRST_VF
from accel.sim.cards.nvidia_models import TYPES
from accel.sim.cards.nvidia_state import VgpuSlot
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.pci_bus import Function
from tests.support import nvidia
from tests.support.api import new_uuid
from tests.support.nvidia import (
    CARD,
    OTHER,
    WHOLE,
    card_of,
    first_unit,
    free,
    mig,
    mig_card,
    shape,
    vgpu_card,
    with_audio,
)

VF0, VF1 = "0000:41:00.4", "0000:41:00.5"
ALL = VgpuType(748, "NVIDIA A2-16Q", 16384, 1, 4)
INTERFACES = ("mdev-pf", "mdev-vf", "vfio")


def vgpu(name, amount=1, product="25B6"):
    return {"resources:VGPU": str(amount), f"trait:CUSTOM_NVIDIA_{product}_{name}": "required"}


def with_vfs(card):
    numbers = range(FIRST_VF, FIRST_VF + card.total_vfs)
    card.vfs = [Function(address=f"0000:41:{n // 8:02x}.{n % 8}", driver="nvidia") for n in numbers]
    return card


@pytest.fixture
def running(tmp_path):
    return partial(nvidia.running, tmp_path)


@pytest.fixture
def bench(tmp_path):
    return partial(nvidia.bench, tmp_path)


def test_two_cards_with_audio_give_two_primary_addresses_and_go_back_reset(running):
    """Known fault: two cards with audio functions are asked for. The two primary functions are
    passed.
    """
    with running(with_audio(), with_audio(OTHER)) as rig:
        binding = rig.bind(WHOLE, WHOLE)

        handles = [van["info"] for van in rig.api.all("vans")]
        assert sorted((h["bus"], h["function"]) for h in handles) == [("41", "0"), ("42", "0")]
        assert (card_of(rig).driver, card_of(rig).audio.driver) == ("vfio-pci", "vfio-pci")
        rig.release(binding)
        card = card_of(rig)
        assert (card.driver, card.audio.driver, card.resets) == ("nvidia", "snd_hda_intel", 1)


def test_a_card_that_has_no_form_to_offer_is_skipped_with_each_reason(bench):
    with pytest.raises(Unsuitable, match=r"whole: .*accel\[nvidia\].*containers: .*NVML"):
        shape(bench(with_audio(has_nvml=False)))


def test_only_a_host_that_may_probe_asks_whether_a_guest_has_the_card(bench, monkeypatch):
    cards, asked = bench(with_audio()), []
    cards.driver.prepare(CARD, first_unit(cards, "whole"))
    monkeypatch.setattr(cards.driver.host, "is_open", lambda node: asked.append(node) or True)
    assert free(cards) == {"whole": 0}

    asked.clear()
    monkeypatch.setattr(cards.driver.host, "can_probe", lambda: False)
    assert (free(cards), asked) == ({"whole": 1}, [])


@pytest.mark.parametrize("call", ["prepare", "verify", "release"])
def test_another_vendors_card_at_the_gpus_address_is_refused(bench, call):
    cards = bench(with_audio())
    unit = first_unit(cards, "whole")
    unit = replace(unit, handle=cards.driver.prepare(CARD, unit))
    with cards.driver.host.machine() as machine:
        machine.nvidia = []
        machine.plain = [PlainCard(address=CARD, product="1eb8", driver="vfio-pci")]
    before = cards.snapshot()
    with pytest.raises(DriverError, match="not the GPU that was bound"):
        getattr(cards.driver, call)(CARD, unit)
    assert cards.snapshot() == before


def test_another_model_at_the_gpus_address_is_neither_handed_out_nor_reset(running):
    with running(with_audio()) as rig:
        binding = rig.bind(WHOLE)
        rig.stop_agent()
        with rig.hardware["one"].machine() as machine:
            machine.nvidia = [vgpu_card(None)]
            machine.reboot()
        before = card_of(rig)
        rig.start_agent()

        assert rig.van(binding)["state"] == "Lost"
        assert "is now a 10de:25b6" in str(rig.van(binding))
        rig.release(binding)
        assert rig.van(binding)["state"] == "Quarantined"
        assert card_of(rig) == before


def test_cards_that_share_an_iommu_group_are_not_offered_whole(bench):
    cards = bench(vgpu_card(None, group="one"), vgpu_card(None, OTHER, group="one"))
    assert free(cards) == {"container": 1}
    assert f"shares its IOMMU group with {OTHER}" in shape(cards).not_offered[0].reason


@pytest.mark.parametrize("holder", ["vf", "mdev", "vfio", "mig", "process"])
def test_a_card_that_another_has_a_part_of_is_neither_offered_nor_taken_whole(bench, holder):
    """Known fault: other software holds one of a card's VFs. The card is not offered whole."""
    kinds = {"mig": mig_card(mig=True), "vfio": with_vfs(vgpu_card("vfio"))}
    cards = bench(kinds.get(holder, with_vfs(vgpu_card("mdev-vf"))))
    unit, host = first_unit(cards, "whole"), cards.driver.host
    with host.machine() as machine:
        [card] = machine.nvidia
        if holder == "vf":
            card.vfs[0].driver = "vfio-pci"
        elif holder == "mdev":
            card.slots[VF0] = VgpuSlot(mdevs={new_uuid(): "nvidia-746"})
        elif holder == "vfio":
            card.slots[VF0] = VgpuSlot(current=746)
        card.processes = int(holder == "process")
    if holder == "mig":
        host.nvml(CARD).create(9, 0)
    before = cards.snapshot()

    assert cards.driver.scan() == [CARD]
    assert "whole" not in free(cards)
    with pytest.raises(InUse):
        cards.driver.prepare(CARD, unit)
    cards.driver.release(CARD, unit)
    assert cards.snapshot() == before


@pytest.mark.parametrize("interface", INTERFACES)
def test_one_profile_serves_every_interface_and_a_card_changes_size_by_itself(running, interface):
    """Known fault: NVIDIA's per-VF interface replaces mdev. The same profile gives an unmanaged PCI
    handle.
    """
    with running(vgpu_card(interface)) as rig:
        full = rig.bind(vgpu("A2_4Q", 3), vgpu("A2_4C"))

        assert sorted(card_of(rig).vgpus()) == [746, 746, 746, 754]
        assert rig.van(full)["type"] == ("PCI" if interface == "vfio" else "MDEV")
        assert {vf.driver for vf in card_of(rig).vfs} <= {"nvidia"}
        assert len(rig.api.all("devices")) == 1
        assert rig.api.try_bind(vgpu("A2_4Q")).status == 409
        rig.release(full)
        large = rig.bind(vgpu("A2_8Q"))
        assert card_of(rig).vgpus() == [747]
        assert rig.api.try_bind(vgpu("A2_4Q")).status == 409
        rig.release(large)
        rig.bind(WHOLE)
        assert (card_of(rig).driver, card_of(rig).vfs) == ("vfio-pci", [])


@pytest.mark.parametrize("interface", INTERFACES)
def test_only_the_vendor_interface_is_unmanaged_even_before_the_vfs_are_on(bench, interface):
    """Known fault: NVIDIA's per-VF interface replaces mdev. The same profile gives an unmanaged PCI
    handle.
    """
    assert shape(bench(vgpu_card(interface))).offer("nvidia-746").unmanaged == (interface == "vfio")


@pytest.mark.parametrize("interface", ["mdev-vf", "vfio"])
@pytest.mark.parametrize("has_nvml", [True, False])
def test_32_vfs_offer_the_24_that_fit(bench, interface, has_nvml):
    """Known fault: a card has 32 VFs, and room for 24 of a type. 24 are offered."""
    types = VgpuType(1, "NVIDIA L40S-2Q", 2048, 24, 4), VgpuType(2, "NVIDIA L40S-48Q", 49152, 1, 4)
    card = with_vfs(vgpu_card(interface, types=types, total_vfs=32, has_nvml=has_nvml))
    assert free(bench(card)).items() >= {"nvidia-1": 24, "nvidia-2": 1}.items()


@pytest.mark.parametrize("interface", ["mdev-vf", "vfio"])
def test_a_foreign_vgpu_survives_and_counts(running, interface):
    card = with_vfs(vgpu_card(interface))
    theirs = (
        VgpuSlot(current=754) if interface == "vfio" else VgpuSlot(mdevs={new_uuid(): "nvidia-754"})
    )
    card.slots[VF0] = theirs
    with running(card) as rig:
        assert rig.api.free(CARD) == {"nvidia-746": 3, "nvidia-754": 3, "nvidia-747": 0}
        rig.release(rig.bind(vgpu("A2_4Q", 3)))
        assert card_of(rig).slots == {VF0: theirs}


@pytest.mark.parametrize(
    ("card", "groups"),
    [
        (vgpu_card("vfio"), [vgpu("A2_4Q", 2)]),
        (with_vfs(vgpu_card("vfio", has_nvml=False, types=(*TYPES, ALL))), [vgpu("A2_8Q", 2)]),
        (mig_card(), [mig("3G_20GB"), mig("1G_5GB", 2)]),
        (mig_card("mdev-vf"), [vgpu("A100_3_20C", 1, "20F1"), vgpu("A100_1_5C", 2, "20F1")]),
    ],
)
def test_a_reboot_brings_back_the_same_slices_and_totals(running, card, groups):
    """Known fault: a reboot wipes VFs, MIG mode and vGPUs. The same slices return, with the same
    ids.
    """
    with running(card) as rig:
        rig.bind(*groups)
        before, vans, room = card_of(rig), rig.api.all("vans"), rig.api.free(CARD)
        rig.stop_agent()
        with rig.hardware["one"].machine() as machine:
            machine.reboot()
        assert (card_of(rig).vgpus(), card_of(rig).instances, card_of(rig).mig) == ([], [], False)

        rig.start_agent()
        rig.advance(3)

        assert card_of(rig) == before
        assert (rig.api.all("vans"), rig.api.free(CARD)) == (vans, room)


@pytest.mark.parametrize("ending", ["released", "released meanwhile", "vacated"])
@pytest.mark.parametrize(
    ("card", "group"),
    [
        (mig_card(mig=True), mig("3G_20GB")),
        (vgpu_card("vfio"), vgpu("A2_8Q")),
        (mig_card("mdev-vf"), vgpu("A100_3_20C", 1, "20F1")),
    ],
)
def test_what_another_made_in_a_vans_place_at_boot_is_not_the_vans(running, card, group, ending):
    with running(card) as rig:
        binding = rig.bind(group)
        theirs = card_of(rig)
        theirs.slots = {vf: slot for vf, slot in theirs.slots.items() if slot.current}
        neighbour = rig.bind(group)
        full = card_of(rig)
        rig.stop_agent()
        with rig.hardware["one"].machine() as machine:
            machine.reboot()
            machine.nvidia = [theirs]
        if ending == "released meanwhile":
            rig.release(binding)
        rig.start_agent()
        rig.advance(3)

        assert rig.van(neighbour)["state"] == "Ready"
        if ending != "released meanwhile":
            assert rig.van(binding)["state"] == "Lost"
            assert "held by other software" in str(rig.van(binding))
        rig.release(neighbour)
        if ending == "vacated":
            with rig.hardware["one"].machine() as machine:
                machine.nvidia[0].slots, machine.nvidia[0].instances = {}, []
            rig.advance(120, step=60)
            assert rig.van(binding)["state"] == "Ready"
            theirs.slots, theirs.instances = {}, []
        if ending != "released meanwhile":
            rig.release(binding)
        assert card_of(rig) == theirs != full


@pytest.mark.parametrize("loss", ["reboot", "drift"])
@pytest.mark.parametrize("blind", [False, True])
def test_an_instance_that_another_makes_after_a_failed_restore_is_not_the_vans(
    running, loss, blind
):
    with running(mig_card(mig=True)) as rig:
        hardware, binding = rig.hardware["one"], rig.bind(mig("3G_20GB"))
        [ours] = card_of(rig).instances
        rig.stop_agent()
        with hardware.machine() as machine:
            if loss == "reboot":
                machine.reboot()
            machine.nvidia[0].mig, machine.nvidia[0].instances = True, []
        with hardware.fault("nvml/*/create", "fail"):
            rig.start_agent()
        assert rig.van(binding)["state"] == "Lost"

        hardware.host.nvml(CARD).create(ours.profile, ours.start)
        theirs = card_of(rig).instances
        if blind:
            with hardware.fault("*/numa_node", "fail"):  # The inspection fails, and no more.
                rig.advance(60, step=60)
        rig.advance(120, step=60)

        assert rig.van(binding)["state"] == "Lost"
        assert "held by other software" in rig.van(binding)["fault"]
        rig.release(binding)
        assert (rig.van(binding)["state"], card_of(rig).instances) == ("Released", theirs)


@pytest.mark.parametrize("ending", ["Ready", "Released"])
def test_what_a_failed_restore_has_half_made_stays_the_vans(running, ending):
    with running(mig_card("mdev-vf")) as rig:
        hardware, binding = rig.hardware["one"], rig.bind(vgpu("A100_3_20C", 1, "20F1"))
        rig.stop_agent()
        with hardware.machine() as machine:
            machine.reboot()
        with hardware.fault("*/nvidia-*/create", "fail"):
            rig.start_agent()
            assert (len(card_of(rig).instances), card_of(rig).vgpus()) == (1, [])
            if ending == "Released":
                rig.release(binding)
        rig.advance(60, step=60)

        assert rig.van(binding)["state"] == ending
        assert len(card_of(rig).instances) == (ending == "Ready")


@pytest.mark.parametrize(
    ("card", "group"),
    [
        (vgpu_card("mdev-vf"), vgpu("A2_8Q")),
        (mig_card("mdev-vf"), vgpu("A100_3_20C", 1, "20F1")),
        (with_audio(), WHOLE),
    ],
)
def test_a_restarted_mdev_and_a_gpu_left_on_vfio_at_boot_are_still_ours(running, card, group):
    with running(card) as rig:
        binding = rig.bind(group)
        before = card_of(rig)
        rig.stop_agent()
        with rig.hardware["one"].machine() as machine:
            machine.reboot()
            machine.nvidia, machine.vfio_loaded = [before], True
        rig.start_agent()

        assert rig.van(binding)["state"] == "Ready"
        rig.release(binding)
        after = card_of(rig)
        assert (after.vgpus(), after.instances, after.driver) == ([], [], "nvidia")


def test_mig_instances_take_legal_places_around_a_foreign_one(running):
    with running(mig_card(mig=True)) as rig:
        rig.stop_agent()
        rig.hardware["one"].host.nvml(CARD).create(19, 5)
        rig.start_agent()
        binding = rig.bind(mig("3G_20GB"), mig("1G_5GB_ME"), mig("1G_5GB"))

        places = {(each.profile, each.start) for each in card_of(rig).instances}
        assert places == {(19, 5), (9, 0), (20, 6), (19, 4)}
        assert not any(rig.api.free(CARD).values())
        van = rig.van(binding)
        [ours] = [each for each in card_of(rig).instances if each.uuid == van["info"]["uuid"]]
        assert van["type"] == "DEVICE_NODE"
        assert (van["info"]["path"], *van["info"]["other_paths"].split(",")) == ours.nodes
        rig.release(binding)
        assert [each.start for each in card_of(rig).instances] == [5]


def test_a_card_that_hides_its_profiles_keeps_offering_those_it_has_shown(running):
    with running(mig_card(mig=True, ampere=True)) as rig:
        rig.release(rig.bind(WHOLE))
        assert not card_of(rig).mig
        rig.bind(mig("4G_20GB"))
        assert [each.profile for each in card_of(rig).instances] == [5]


@pytest.mark.parametrize("step", ["nvml/*/set_mig", "sriov-manage", "nvml/*/create", "*/current_*"])
def test_a_step_that_silently_does_nothing_is_noticed_and_leaves_nothing(bench, step):
    cards = bench(mig_card("vfio", total_vfs=1))
    unit = first_unit(cards, "nvidia-474")
    with cards.driver.host.machine() as machine:
        machine.faults[step] = "ignore"
    with pytest.raises(DriverError, match=" but "):
        cards.driver.prepare(CARD, unit)
    cards.driver.release(CARD, unit)
    [card] = cards.snapshot().nvidia
    assert (card.vgpus(), card.instances) == ([], [])


def test_a_vgpu_is_not_left_on_anothers_mig_instance(bench):
    cards = bench(with_vfs(mig_card("vfio", mig=True)))
    cards.driver.host.nvml(CARD).create(9, 0)
    before, unit = cards.snapshot(), first_unit(cards, "nvidia-476")
    with pytest.raises(DriverError, match="not made for it"):
        cards.driver.prepare(CARD, unit)
    cards.driver.release(CARD, unit)
    assert cards.snapshot() == before


def test_a_passing_nvml_client_does_not_keep_the_vfs_off(bench):
    cards = bench(vgpu_card("vfio", lock_refusals=1))
    cards.driver.prepare(CARD, first_unit(cards, "nvidia-746"))
    assert cards.snapshot().nvidia[0].slots == {VF0: VgpuSlot(current=746)}


def test_a_late_release_spares_the_vfs_next_vgpu(bench):
    cards = bench(vgpu_card("vfio"))
    old, new = first_unit(cards, "nvidia-746"), first_unit(cards, "nvidia-747")
    cards.driver.prepare(CARD, new)
    cards.driver.release(CARD, old)
    assert cards.snapshot().nvidia[0].vgpus() == [747]


@pytest.mark.parametrize("name", ["nvidia-746", "746", "a2-4q", "NVIDIA A2-4Q"])
@pytest.mark.parametrize(("addresses", "count"), [("41:00.0", 4), (f"{VF0}, 0x41:0.5", 2)])
def test_cyborgs_options_pin_a_type_to_a_card_or_its_vfs(bench, name, addresses, count):
    config = f"[gpu_devices]\nenabled_vgpu_types = {name}\n"
    config += f"[vgpu_{name}]\ndevice_addresses = {addresses}\n"
    cards = bench(vgpu_card("mdev-vf"), vgpu_card("mdev-vf", OTHER), config=config)
    assert (free(cards), free(cards, OTHER)) == ({"nvidia-746": count}, {"whole": 1})


def test_a_type_without_addresses_is_for_every_card_that_has_it(bench):
    config = "[gpu_devices]\nenabled_vgpu_types = 3g.20gb, A2-8Q\n"
    cards = bench(mig_card(), vgpu_card("mdev-pf", OTHER), config=config)
    assert (free(cards), free(cards, OTHER)) == ({"mig-3g.20gb": 2}, {"nvidia-747": 2})


def test_bad_pins_are_named(bench):
    config = "[gpu_devices]\nenabled_vgpu_types = nvidia-9\n[vgpu_nvidia-9]\ndevice_addresses = "
    with pytest.raises(Invalid, match=r"\[vgpu_nvidia-9\] device_addresses: .*not a PCI address"):
        bench(vgpu_card("vfio"), config=f"{config}41")
    with pytest.raises(Unsuitable, match="nvidia-9, which it does not have"):
        shape(bench(vgpu_card("vfio"), config=f"{config}{CARD}"))


@pytest.mark.parametrize(
    ("interface", "handle"),
    [
        ("mdev-pf", pci_handle(CARD)),
        ("mdev-pf", mdev_handle(CARD, "nvidia-746")),
        ("mdev-vf", mdev_handle(VF1, "nvidia-746")),
    ],
)
def test_an_imported_handle_is_made_good_as_it_was(bench, interface, handle):
    cards = bench(vgpu_card(interface))
    place = cards.driver.locate(CARD, shape(cards), handle)
    made = cards.driver.prepare(CARD, Unit(uuid=new_uuid(), deployable="", place=place))
    assert Handle(made.type, made.info) == handle


@pytest.mark.parametrize(
    "listing", ["ID    : vGPU Name\n746   : NVIDIA A2-4Q", "NVIDIA A2-4Q       746", "746,A2-4Q"]
)
def test_a_list_of_creatable_types_is_read_in_either_layout_or_reported(bench, listing):
    cards = bench(with_vfs(vgpu_card("vfio", has_nvml=False)))
    read = cards.driver.host.read
    cards.driver.host.read = lambda path: listing if "creatable" in path else read(path)
    if "," in listing:
        with pytest.raises(DriverError, match="has a row that is no vGPU type: '746,A2-4Q'"):
            shape(cards)
    else:
        assert [offer.display_name for offer in shape(cards).offers] == ["A2-4Q"]
