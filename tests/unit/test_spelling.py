"""A spelling hint corrects typos, and never names another model."""

from itertools import permutations

import pytest

from accel.spelling import nearest, nearest_same_model

DIFFERENT_MODELS = [
    ("NVIDIA_A10", "NVIDIA_A100", "NVIDIA_A10G", "NVIDIA_H100", "NVIDIA_2330", "NVIDIA_2331"),
    ("NVIDIA_L4", "NVIDIA_L40", "NVIDIA_L40S", "NVIDIA_T4", "NVIDIA_26B9", "NVIDIA_26B5"),
    ("NVIDIA_H100", "NVIDIA_H100_PCIE", "NVIDIA_H100_NVL", "NVIDIA_H100_80GB_HBM3"),
    ("NVIDIA_RTX_6000", "NVIDIA_RTX_A6000", "NVIDIA_RTX_6000_ADA", "NVIDIA_GTX_6000"),
    ("NVIDIA_TITAN_V", "NVIDIA_TITAN_X", "NVIDIA_TITAN_XP", "NVIDIA_TITAN"),
    ("MIG_1G_5GB", "MIG_1G_10GB", "MIG_2G_10GB", "MIG_1G_10GB_ME", "MIG_1G_10GB_NO_ME"),
    ("MIG_1G_24GB_ME", "MIG_1G_24GB_ME_ALL", "MIG_1G_24GB_GFX"),
    ("MDEV_NAME_L40S_12Q", "MDEV_NAME_L40S_24Q", "MDEV_NAME_L40S_12C", "MDEV_NAME_L40_12Q"),
    ("MDEV_NVIDIA_1147", "MDEV_NVIDIA_1174", "MDEV_NVIDIA_147"),
    ("FPGA_PRODUCT_ID_BCCE", "FPGA_PRODUCT_ID_BCCF", "FPGA_PRODUCT_ID_BCC0"),
    ("MDEV_SIMGPU_SMALL", "MDEV_SIMGPU_LARGE"),
    ("FPGA_INTEL", "FPGA_INSPUR"),
]


@pytest.mark.parametrize("models", DIFFERENT_MODELS, ids=lambda models: models[0])
def test_no_model_is_taken_for_another(models):
    pairs = permutations([f"CUSTOM_{each}" for each in models], 2)
    assert [(typed, other) for typed, other in pairs if nearest_same_model(typed, [other])] == []


def test_nor_is_a_profile_that_is_named_after_one():
    assert nearest_same_model("train-a100", ["train-h100", "train-a10"]) is None


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("NVIDA_A100", "NVIDIA_A100"),
        ("NVIDIA_A_100", "NVIDIA_A100"),
        ("NVIDIAA100", "NVIDIA_A100"),
        ("NVIDIA_H1OO", "NVIDIA_H100"),
        ("NVIDIA_H100_PICE", "NVIDIA_H100_PCIE"),
        ("nvidia-l40s", "NVIDIA_L40S"),
        ("NVIDIAN_2331", "NVIDIA_2331"),
        ("MGI_1G_5GB", "MIG_1G_5GB"),
        ("MIG_1G5GB", "MIG_1G_5GB"),
        ("MIG_1G.10GB", "MIG_1G_10GB"),
        ("MDEV_L40S_24Q", "MDEV_NAME_L40S_24Q"),
        ("MDEV_SIMGPU_SMAL", "MDEV_SIMGPU_SMALL"),
        ("FPGA_INTEL_PAC_ARIA10", "FPGA_INTEL_PAC_ARRIA10"),
    ],
)
def test_a_typo_gets_its_own_model_among_all_the_others(typed, meant):
    names = {meant, *(each for models in DIFFERENT_MODELS for each in models)}
    assert (
        nearest_same_model(f"CUSTOM_{typed}", [f"CUSTOM_{each}" for each in names])
        == f"CUSTOM_{meant}"
    )


def test_a_plain_hint_ignores_case_and_may_complete_a_name():
    assert nearest("defualt", ["DEFAULT", "database"]) == "DEFAULT"
    assert nearest("SSL_CA", ["ssl_ca_file", "ssl"]) == "ssl_ca_file"
    assert nearest("colour", ["port", "threads"]) is None
    assert nearest("port", []) is None
