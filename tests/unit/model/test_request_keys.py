"""The keys of a group: their values, the copies that they make, and the offers that they match."""

import pytest

from accel.errors import Invalid
from accel.model.hardware import Deployable, NotOffered, Offer
from accel.model.profiles import Request, expand_groups, parse_groups
from accel.model.scheduling import fit, matching


def offer(resource_class="PGPU", product="", memory_mb=None, name="whole"):
    return Offer(
        name=name,
        resource_class=resource_class,
        handle_type="PCI",
        product_name=product,
        display_name=name,
        memory_mb=memory_mb,
    )


def served(offers, keys, resource_class="GPU", **fields):
    """Return the names of the offers that a group with these keys matches, or the refusal."""
    (group,) = parse_groups([{f"resources:{resource_class}": "1", **keys}])
    spec = Deployable(name="card", offers=tuple(offers), **fields)
    found = fit.matching_offers(spec, group.request(resource_class, {}, "instance"))
    return found.reason if isinstance(found, fit.Refusal) else [each.name for each, _ in found]


def test_copies_follow_the_stored_groups_which_keep_their_indexes():
    cards = {"resources:PGPU": "2", "accel:count": "2", "accel:model": "H100"}
    shares = {"resources:VGPU": "3", "accel:count": "2"}
    stored = [cards, shares, {"resources:GPU": "2"}]

    assert [group.number for group in parse_groups(stored)] == [0, 1, 2, 0, 0, 0, 1, 2]
    card = {"resources:PGPU": "1", "accel:model": "H100"}
    share, gpu = {"resources:VGPU": "3"}, {"resources:GPU": "1"}
    assert expand_groups(stored) == [card, share, gpu, card, card, card, share, gpu]


def test_profiles_that_an_earlier_release_stored_still_parse():
    assert len(parse_groups([{"resources:PGPU": "256"}])) == 256
    (mixed,) = parse_groups([{"resources:PGPU": "2", "resources:CUSTOM_PCI": "1"}])
    assert mixed.classes() == ["CUSTOM_PCI", "PGPU", "PGPU"]


def test_the_limit_on_units_counts_the_copies():
    with pytest.raises(Invalid, match="256 units in all, not 16384"):
        parse_groups([{"resources:PGPU": "256", "accel:count": "64"}])


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("accel:min_memory", "20", "20G"),
        ("accel:min_memory", "20GB", "20G"),
        ("accel:min_memory", "20 GiB", "20G"),
        ("accel:min_memory", ">=20Gi", "20G"),
        ("accel:min_memory", "20480", "20G"),
        ("accel:min_memory", "21474836480", "20G"),
        ("accel:min_memory", "1.5G", "1536M"),
        ("accel:min_memory", "512MB", "512M"),
        ("accel:min_memory", "81920G", "80G"),
        ("accel:min_memory", "0", None),
        ("accel:min_memory", "0G", None),
        ("accel:min_memory", "-20G", None),
        ("accel:min_memory", "9999999G", None),
        ("accel:min_memory", "\uff12\uff10G", "20G"),
        ("accel:min_memory", "much", None),
        ("accel:count", "4.0", "4"),
        ("accel:count", "4x", "4"),
        ("accel:count", "0", None),
        ("accel:count", "65", None),
        ("accel:affinity", "nvlnk", "nvlink"),
        ("accel:affinity", "NVSwitch", "nvlink"),
        ("accel:affinity", "pcie", "switch"),
        ("accel:affinity", "numa_node", "numa"),
        ("accel:affinity", "rack", None),
        ("accel:model", "H100,,A100,", "H100,A100"),
        ("accel:model", "H100 or A100", "H100,A100"),
        ("accel:model", "H100|A100", "H100,A100"),
        ("accel:model", "A100*", "A100"),
        ("accel:model", "", None),
        ("accel:model", ",", None),
        ("accel:model", ",".join(f"A{n}" for n in range(17)), None),
        ("accel:attach_target", "contianer", "container"),
        ("accel:min-memory", "20G", "accel:min_memory"),
        ("accel:memory", "20G", "accel:min_memory"),
        ("accel:models", "H100", "accel:model"),
        ("accel:afinity", "numa", "accel:affinity"),
        ("count", "2", "accel:count"),
        ("resources:gpu", "1", "resources:GPU"),
        ("resources:MIG", "1", "resources:CUSTOM_MIG"),
        ("accel:colour", "red", None),
    ],
)
def test_a_bad_key_or_value_is_refused_with_the_nearest_right_form(key, value, meant):
    with pytest.raises(Invalid) as refused:
        parse_groups([{"resources:VGPU": "1"}, {"resources:GPU": "1", key: value}])

    why, _, hint = str(refused.value).partition(" Did you mean ")
    assert why.startswith(f"groups[1][{key!r}]: ")
    assert hint == (f"{meant}?" if meant else "")


@pytest.mark.parametrize(
    ("product", "matches", "others"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100,a100-sxm4,A100 80GB,A100 80 GB", "A10,100,A100 40GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe,nvidia a100,A100-80GB", "A100 SXM4,PCIe A100"),
        ("NVIDIA A10", "A10", "A100,A10G,A1,A10 24GB"),
        ("NVIDIA L40S", "l40s", "L40,L4"),
        ("Tesla V100-SXM3-32GB", "V100,Tesla V100,V100_SXM3", "V100S,SXM"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada,RTX  6000", "RTX A6000,RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000", "RTX 6000"),
        ("GH100 [H100 SXM5 80GB]", "H100,H100 80GB,H100 SXM5", "H200,GH200"),
        ("NVIDIA GH200 480GB", "GH200", "H200"),
    ],
)
def test_a_model_matches_whole_words_of_the_product(product, matches, others):
    card = [offer(product=product)]
    for model in matches.split(","):
        assert served(card, {"accel:model": model}) == ["whole"], model
    assert served(card, {"accel:model": others}).startswith(f"it is {product}, not ")


@pytest.mark.parametrize(
    ("unit", "sold_gb"),
    [
        (offer("PGPU", "NVIDIA H100 80GB HBM3", 81559), 80),
        (offer("PGPU", "NVIDIA H100 PCIe", 81559), 80),
        (offer("PGPU", "NVIDIA H100 NVL", 95830), 94),
        (offer("PGPU", "NVIDIA H200", 143771), 141),
        (offer("PGPU", "NVIDIA B200", 183359), 180),
        (offer("PGPU", "NVIDIA GH200 480GB", 97871), 96),
        (offer("PGPU", "NVIDIA L40S", 46068), 48),
        (offer("PGPU", "NVIDIA L40S", 49140), 48),
        (offer("PGPU", "NVIDIA L4", 23034), 24),
        (offer("PGPU", "NVIDIA A30", 24576), 24),
        (offer("PGPU", "Tesla T4", 15360), 16),
        (offer("PGPU", "Tesla T4", 15109), 16),
        (offer("PGPU", "NVIDIA GeForce RTX 2080 Ti", 11264), 11),
        (offer("PGPU", "NVIDIA H100 SXM5 80GB"), 80),
        (offer("CUSTOM_MIG", "NVIDIA A100-SXM4-40GB", 19968, "3g.20gb"), 20),
        (offer("CUSTOM_MIG", "NVIDIA A100-SXM4-40GB", 4864, "1g.5gb+me"), 5),
        (offer("CUSTOM_MIG", "NVIDIA H200", 16384, "1g.18gb"), 18),
        (offer("VGPU", "NVIDIA L40S", 12288, "L40S-12Q"), 12),
        (offer("VGPU", "NVIDIA B200", 23552, "B200X-1-23C"), 23),
        (offer("VGPU", "Tesla M10", 512, "M10-0Q"), 0.5),
    ],
)
def test_a_unit_has_the_memory_that_it_is_sold_with_and_no_more(unit, sold_gb):
    sold = int(sold_gb * 1024)
    assert served([unit], {"accel:min_memory": f"{sold}M"}) == [unit.name]
    assert "less than accel:min_memory" in served([unit], {"accel:min_memory": f"{sold + 1}M"})


@pytest.mark.parametrize(
    "unit",
    [
        offer(product="NVIDIA GH200 120GB / 480GB"),
        offer("VGPU", "NVIDIA A100-SXM4-80GB", name="a share"),
    ],
)
def test_a_unit_of_unknown_size_meets_no_minimum(unit):
    assert "unknown amount of memory" in served([unit], {"accel:min_memory": "1G"})


def test_a_card_that_an_older_agent_reports_without_a_name_meets_no_model():
    assert served([offer()], {"accel:model": "H100,A100"}) == (
        "it is of an unknown model, which does not meet accel:model=H100,A100 "
        "(upgrade the host's agent, or its pci.ids)"
    )


def test_gpu_is_any_form_and_the_smallest_comes_first():
    offers = [
        offer("VGPU", name="unknown"),
        offer("PGPU", memory_mb=40960),
        offer("CUSTOM_MIG", memory_mb=19968, name="3g.20gb"),
        offer("VGPU", memory_mb=10240, name="10C"),
        offer("FPGA", name="region"),
    ]

    assert served(offers, {}) == ["10C", "3g.20gb", "whole", "unknown"]
    assert served(offers, {"accel:min_memory": "20g"}) == ["3g.20gb", "whole"]
    assert served(offers, {"accel:min_memory": "20G"}, "VGPU") == (
        "it has units of at most 10 GB, less than accel:min_memory=20G"
    )


def test_the_choice_of_model_outranks_the_size():
    request = Request("GPU", models=("H100", "A100"))
    first, second = offer("PGPU", "NVIDIA H100", 81559), offer("PGPU", "NVIDIA A100", 40960)
    assert matching.rank(request, first) < matching.rank(request, second)


def test_an_unavailable_form_is_blamed_only_if_the_card_is_large_enough():
    absent = (NotOffered(offer("CUSTOM_MIG", name="mig"), "MIG is off"),)
    card = [offer(memory_mb=24576)]

    def why(size, resource_class):
        return served(card, {"accel:min_memory": size}, resource_class, not_offered=absent)

    assert why("12G", "CUSTOM_MIG") == "its offer mig is unavailable"
    assert why("40G", "GPU") == "it has 24 GB, less than accel:min_memory=40G"
