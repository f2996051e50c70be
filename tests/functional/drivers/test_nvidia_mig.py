"""MIG's modes and media engines."""

from dataclasses import replace

import pytest

from accel.drivers import DriverError, Holding
from accel.model.scheduling import fit
from accel.sim.cards.nvidia_models import MODELS
from accel.sim.machine import Process
from tests.support.nvidia import (
    CARD,
    CONTAINER,
    WHOLE,
    bench,
    card_of,
    first_unit,
    free,
    gpu,
    mig,
    reasons,
    running,
    shape,
)


@pytest.mark.parametrize(
    ("model", "first", "refused", "fits"),
    [
        ("a30", "1G_6GB_ME", "2G_12GB_ME", "2G_12GB"),
        ("rtx-pro-6000", "1G_24GB_ME_ALL", "1G_24GB", "1G_24GB_NO_ME"),
    ],
)
def test_instances_that_need_the_same_engine_exclude_each_other(
    tmp_path, model, first, refused, fits
):
    with running(tmp_path, gpu(model, mig=True)) as rig:
        rig.bind(mig(first))
        assert rig.api.try_bind(mig(refused)).status == 409
        rig.bind(mig(fits))


def test_anothers_instance_takes_engines_too(tmp_path):
    cards = bench(tmp_path, gpu("a30", mig=True))
    cards.driver.host.nvml(CARD).create(21, 0)
    assert (free(cards)["mig-2g.12gb+me"], free(cards)["mig-2g.12gb"]) == (0, 1)


@pytest.mark.parametrize("model", [name for name, each in MODELS.items() if "profiles" in each])
def test_no_two_profiles_share_a_trait(tmp_path, model):
    offers = [o for o in shape(bench(tmp_path, gpu(model, mig=True))).offers if o.mode == "mig"]
    traits = [trait for offer in offers for trait in offer.traits if trait != "OWNER_CYBORG"]
    assert len(set(traits)) == len(traits) == 2 * len(MODELS[model]["profiles"])


@pytest.mark.parametrize("nvml_resets", [True, False])
def test_an_a100_changes_its_mode_both_ways_under_the_persistence_daemon(tmp_path, nvml_resets):
    card = gpu("a100", mig=True, persistent=True, nvml_resets=nvml_resets)
    with running(tmp_path, card) as rig:
        for group, on in [(CONTAINER, False), (mig("3G_20GB"), True), (WHOLE, False)]:
            binding = rig.bind(group)
            assert (card_of(rig).mig, card_of(rig).mig_pending) == (on, False)
            rig.release(binding)
            assert card_of(rig).persistent


def test_a_mode_whose_reset_fails_is_not_left_pending(tmp_path):
    cards = bench(tmp_path, gpu("a100", mig=True, nvml_resets=False), faults={"nvidia-*": "ignore"})
    with pytest.raises(DriverError, match="did not make it"):
        cards.driver.prepare(CARD, first_unit(cards, "container"))
    assert not cards.snapshot().nvidia[0].mig_pending


def test_a_change_that_was_left_pending_cannot_happen_under_the_next_owner(tmp_path):
    with running(tmp_path, gpu("a100", mig_pending=True)) as rig:
        rig.bind(WHOLE)
        assert (card_of(rig).mig, card_of(rig).mig_pending) == (False, False)


@pytest.mark.parametrize(
    ("fields", "processes", "says"),
    [
        ({"in_guest": True}, [], "-mig 0` and reboot"),
        (
            {},
            [Process(812, "nv-hostengine", ["/dev/nvidia0"])],
            "held by 'nv-hostengine' (pid 812)",
        ),
    ],
)
def test_an_a100_that_cannot_be_reset_is_offered_only_in_its_present_mode(
    tmp_path, fields, processes, says
):
    a100 = bench(tmp_path / "a", gpu("a100", mig=True, **fields), processes=processes)
    assert {offer.mode for offer in shape(a100).offers} == {"mig"}
    assert says in reasons(a100)["container"]
    h100 = bench(tmp_path / "b", gpu("h100", mig=True, **fields), processes=processes)
    assert free(h100)["container"] == 1


def test_a_fresh_a100_says_how_to_get_mig(tmp_path):
    cards = bench(tmp_path, gpu("a100", persistent=True))
    assert free(cards) == {"whole": 1, "container": 1}
    assert f"nvidia-smi -i {CARD} -mig 1" in reasons(cards)["mig"]


def test_a_stored_place_that_names_no_engines_takes_them_all_the_same(tmp_path):
    cards = bench(tmp_path, gpu("a30", mig=True))
    unit = first_unit(cards, "mig-1g.6gb+me")
    unit = replace(unit, place=replace(unit.place, draws={"mig-1g.6gb+me": 1}))
    cards.driver.prepare(CARD, unit)
    [part] = cards.driver.inspect(CARD, [unit], None).deployables
    room = {o.name: fit.free_units(part, [Holding(unit.uuid, unit.place)], o) for o in part.offers}
    assert (room["mig-2g.12gb+me"], room["mig-2g.12gb"]) == (0, 1)


def test_a_slice_keeps_its_owner_after_a_lost_journal_beside_a_failed_cleaning(tmp_path):
    with running(tmp_path, gpu("h100")) as rig:
        kept, going = rig.bind(mig("3G_40GB")), rig.bind(mig("3G_40GB"))
        rig.stop_agent()
        for file in (tmp_path / "agents/one/journal").iterdir():
            file.write_text("damaged")
        rig.api.release(going)
        assert rig.api.try_bind(mig("3G_40GB")).status == 202
        rig.deliver()
        with rig.hardware["one"].fault("nvml/*/destroy", "fail"):
            rig.start_agent()
            rig.advance(10)
        assert rig.van(kept)["state"] == "Ready"
