"""Binding and explaining profiles that ask by count, model and memory."""

import pytest

from accel.db import tables
from accel.sim.cards.nvidia import NvidiaGpu
from accel.sim.cards.plain_pci import PlainCard
from accel.sim.machine import Machine
from tests.support import fleet

NVIDIA = "[agent]\nenabled_drivers = nvidia_gpu_driver\n"
CARD, GPU = {"resources:PGPU": "1"}, {"resources:GPU": "1"}


def machine(*models, **fields):
    cards = (
        NvidiaGpu(address=f"0000:{0x41 + n:02x}:00.0", model=model, **fields)
        for n, model in enumerate(models)
    )
    return Machine(nvidia=list(cards))


@pytest.fixture
def rig(open_rig):
    with open_rig(NVIDIA, hosts=()) as rig:
        yield rig


def explain(api, *groups):
    return api.get(f"/v2/candidates?device_profile_name={api.profile(*groups)}")


def units(binding, *fields):
    return [tuple(van[field] for field in fields) for van in binding["vans"]]


def test_several_cards_are_bound_and_move_with_their_slots(rig, api):
    rig.start_agent("one", machine("t4", "t4", "t4"))
    rig.start_agent("two", machine("t4", "t4", "t4"))
    groups = [{"resources:PGPU": "2"}, GPU]

    old = rig.bind(*groups, hostname="one")
    new = rig.bind(
        *groups, hostname="two", instance_uuid=old["instance_uuid"], replaces=old["uuid"]
    )

    assert len(set(units(old, "deployable_name"))) == 3
    assert [arq["device_profile_group_id"] for arq in old["arqs"]] == [0, 1, 2]
    assert units(new, "slot", "resource_class") == [(0, "PGPU"), (1, "PGPU"), (2, "PGPU")]


def test_the_first_model_is_used_up_before_the_second_and_no_other_is_taken(rig, api):
    for host, model in {"a": "a100", "h": "h100", "t": "t4"}.items():
        rig.start_agent(host, machine(model))
    group = {**CARD, "accel:model": "H100,A100"}

    first, second = explain(api, group)["candidates"]
    assert (first["hostname"], second["hostname"]) == ("h", "a")
    assert 0 < second["score"] < 0.01
    assert [rig.bind(group)["hostname"] for _ in range(2)] == ["h", "a"]
    assert api.try_bind(group).status == 409


def test_gpu_takes_the_smallest_form_that_is_enough_and_shows_its_class(rig, api):
    rig.start_agent("mig", machine("a100", mig=True))
    rig.start_agent("vgpu", machine("l40s", interface="vfio"))
    rig.start_agent("whole", machine("t4"))

    def taken(size, **keys):
        binding = rig.bind({**GPU, "accel:min_memory": size, **keys})
        rig.release(binding)
        return units(binding, "resource_class", "display_name")

    assert taken("5G") == [("CUSTOM_MIG", "1g.5gb")]
    assert taken("11G") == [("VGPU", "L40S-12Q")]
    assert taken("20G") == [("CUSTOM_MIG", "3g.20gb")]
    assert taken("20G", **{"accel:attach_target": "VM"}) == [("VGPU", "L40S-24Q")]
    assert taken("16G", **{"accel:model": "T4"}) == [("PGPU", "Tesla T4")]


def test_explain_names_the_key_that_rules_a_card_out(rig, api):
    rig.start_agent("small", machine("t4", "t4", "t4"))
    rig.start_agent("large", machine("a30", "a30"))
    fleet.copy(rig, 3)

    by_memory = explain(api, {**GPU, "accel:min_memory": "20G", "accel:count": "2"})
    (group,) = by_memory["groups"]
    assert (group["room"], [each["cause"] for each in group["reasons"]]) == (8, ["memory"])
    assert by_memory["summary"] == "12 cards have 16 GB, less than accel:min_memory=20G"
    assert [unit["group"] for unit in by_memory["candidates"][0]["units"]] == [0, 0]

    by_model = {**CARD, "accel:model": "H100,A100"}
    assert explain(api, {"resources:PGPU": "2"}, by_model)["summary"] == (
        "group 1: 12 cards are Tesla T4, not H100 or A100 as accel:model asks; "
        "group 1: 8 cards are NVIDIA A30, not H100 or A100 as accel:model asks"
    )
    assert "not H100 or A100 as accel:model asks" in api.try_bind(by_model).fault
    assert (
        "less than accel:min_memory=40G" in api.try_bind({**GPU, "accel:min_memory": "40G"}).fault
    )


def test_explain_says_what_no_host_has_enough_of(rig, api):
    rig.start_agent("one", machine("t4", "t4", "t4"))
    rig.start_agent("two", machine("t4", "a30"))

    assert explain(api, {"resources:PGPU": "4"})["summary"] == "no host has 4 free cards"
    assert "no host has 4 free cards" in api.try_bind({"resources:PGPU": "4"}).fault
    two = explain(api, {"resources:PGPU": "2", "accel:model": "A30"})
    assert two["summary"].startswith("no host has 2 free cards that match; 4 cards are Tesla T4")
    linked = explain(api, {"resources:PGPU": "2", "accel:affinity": "nvlink"})
    assert linked["summary"].startswith("no host has 2 free GPUs on one NVLink")


def test_explain_says_that_a_card_is_taken_whole(rig, api):
    rig.start_agent("one", machine("h100"))
    rig.bind(CARD)
    assert explain(api, {**GPU, "accel:attach_target": "container"})["summary"] == (
        "1 card is taken whole"
    )


def test_a_profile_that_is_over_todays_limits_but_was_stored_is_refused_with_a_reason(rig, api):
    rig.start_agent("one", machine("t4", "t4"))
    name = api.profile(CARD)
    with rig.ledger.database.engine.begin() as connection:
        connection.execute(tables.profiles.update().values(groups=[{"resources:PGPU": "256"}]))

    assert "no host has 256 free cards" in api.try_bind(device_profile_name=name).fault
    assert len(api.get(f"/v2/candidates?device_profile_name={name}")["groups"]) == 1


def test_units_are_adopted_only_by_a_profile_whose_keys_they_meet(rig, api):
    rig.start_agent("one", machine("t4", "t4"))
    backup = rig.dump()
    binding = rig.bind({"resources:PGPU": "2"})
    rig.restore(backup)
    rig.advance(60, step=30)

    def adopt(status, **keys):
        body = {
            "van_uuids": [van["uuid"] for van in binding["vans"]],
            "instance_uuid": binding["instance_uuid"],
            "device_profile_name": api.profile({"resources:GPU": "2", **keys}),
            "project_id": "tenant",
        }
        return api.expect(status, "POST", "/v2/adoptions", body)

    assert "is on Tesla T4, not A10" in adopt(409, **{"accel:model": "A10"}).fault
    assert "has 16G of memory" in adopt(409, **{"accel:min_memory": "20G"}).fault
    adopt(200, **{"accel:model": "T4", "accel:min_memory": "16G"})
    assert [van["resource_class"] for van in api.all("vans")] == ["PGPU", "PGPU"]


def test_a_card_that_boots_on_vfio_has_the_name_and_memory_of_its_product(rig, api):
    # An old pci.ids gives only the chip's name.
    rig.start_agent("one", machine("l40s", driver="vfio-pci", name="NVIDIA AD102GL"))
    assert api.try_bind({**CARD, "accel:min_memory": "49G"}).status == 409
    binding = rig.bind({**CARD, "accel:model": "L40S", "accel:min_memory": "48G"})
    assert units(binding, "product_name", "memory_mb") == [("NVIDIA L40S", 49152)]


def test_amd_cards_are_asked_for_by_count_and_bound_within_one_hive(open_rig):
    config = '[agent]\nenabled_drivers = pci_driver\n[pci]\ndevice_spec = {"vendor_id": "1002"}\n'
    cards = [
        PlainCard(address=f"0000:4{n}:00.0", vendor="1002", product="740f", xgmi_hive=hive)
        for n, hive in enumerate((1, 2, 1))
    ]
    with open_rig(config, hosts=()) as rig:
        rig.start_agent("one", Machine(plain=cards))
        assert explain(rig.api, {"resources:CUSTOM_PCI": "2"})["summary"] == (
            "3 devices have room for 1 such unit; "
            "for 2, ask for resources:CUSTOM_PCI=1 with accel:count=2"
        )
        pair = rig.bind(
            {"resources:CUSTOM_PCI": "1", "accel:count": "2", "accel:affinity": "nvlink"}
        )
    assert units(pair, "deployable_name") == [("one_0000:40:00.0",), ("one_0000:42:00.0",)]
