"""NVIDIA's products, as `nvidia-smi` shows them on real cards and NVIDIA's guides list them.

The memory of a MIG profile varies with the driver's version, so those figures are approximate.
"""

from collections.abc import Mapping
from typing import Any

from accel.drivers.contract.nvml import MigProfile, VgpuType

# The vGPU types of the default card, an A2, and a short list of MIG profiles for tests.
TYPES = (
    VgpuType(746, "NVIDIA A2-4Q", 4096, 4, 4),
    VgpuType(747, "NVIDIA A2-8Q", 8192, 2, 4),
    VgpuType(754, "NVIDIA A2-4C", 4096, 4, 1),
)
PROFILES = (
    MigProfile(19, "1g.5gb", 7, 1, tuple(range(7))),
    MigProfile(20, "1g.5gb+me", 1, 1, tuple(range(7))),
    MigProfile(9, "3g.20gb", 2, 4, (0, 4)),
    MigProfile(5, "4g.20gb", 1, 4, (0,)),
)

# The size in memory slices, and the first slices, of each shape on cards with seven compute slices.
ONE, ONE_WIDE, TWO = (1, tuple(range(7))), (2, (0, 2, 4, 6)), (2, (0, 2, 4))
THREE, FOUR, SEVEN = (4, (0, 4)), (4, (0,)), (8, (0,))
# The same on cards with four.
QUARTER, HALF, ALL = (1, (0, 1, 2, 3)), (2, (0, 2)), (4, (0,))


def _a100_profiles(names: str, memory: tuple[int, int, int, int]) -> tuple[MigProfile, ...]:
    """Return an A100's MIG profiles. It has five decoders, one JPEG and one OFA engine."""
    small, double, half, full = names.split()
    return (
        MigProfile(19, f"1g.{small}", 7, *ONE, memory[0]),
        MigProfile(20, f"1g.{small}+me", 1, *ONE, memory[0], 1, 0, 1, 1),
        MigProfile(15, f"1g.{double}", 4, *ONE_WIDE, memory[1], 1),
        MigProfile(14, f"2g.{double}", 3, *TWO, memory[1], 1),
        MigProfile(9, f"3g.{half}", 2, *THREE, memory[2], 2),
        MigProfile(5, f"4g.{half}", 1, *FOUR, memory[2], 2),
        MigProfile(0, f"7g.{full}", 1, *SEVEN, memory[3], 5, 0, 1, 1),
    )


def _hopper_profiles(names: str, memory: tuple[int, int, int, int]) -> tuple[MigProfile, ...]:
    """Return the MIG profiles of a Hopper or Blackwell card.

    It has a decoder and a JPEG engine for each compute slice, and one OFA engine.
    """
    small, double, half, full = names.split()
    return (
        MigProfile(19, f"1g.{small}", 7, *ONE, memory[0], 1, 0, 1),
        MigProfile(20, f"1g.{small}+me", 1, *ONE, memory[0], 1, 0, 1, 1),
        MigProfile(15, f"1g.{double}", 4, *ONE_WIDE, memory[1], 1, 0, 1),
        MigProfile(14, f"2g.{double}", 3, *TWO, memory[1], 2, 0, 2),
        MigProfile(9, f"3g.{half}", 2, *THREE, memory[2], 3, 0, 3),
        MigProfile(5, f"4g.{half}", 1, *FOUR, memory[2], 4, 0, 4),
        MigProfile(0, f"7g.{full}", 1, *SEVEN, memory[3], 7, 0, 7, 1),
    )


_A30 = (
    MigProfile(14, "1g.6gb", 4, *QUARTER, 5836),
    MigProfile(21, "1g.6gb+me", 1, *QUARTER, 5836, 1, 0, 1, 1),
    MigProfile(5, "2g.12gb", 2, *HALF, 11672, 2),
    MigProfile(6, "2g.12gb+me", 1, *HALF, 11672, 2, 0, 1, 1),
    MigProfile(0, "4g.24gb", 1, *ALL, 23344, 4, 0, 1, 1),
)
_RTX_PRO_6000 = (
    MigProfile(14, "1g.24gb", 4, *QUARTER, 24192, 1, 1, 1),
    MigProfile(21, "1g.24gb+me", 1, *QUARTER, 24192, 1, 1, 1, 1),
    MigProfile(47, "1g.24gb+gfx", 4, *QUARTER, 24192, 1, 1, 1),
    MigProfile(65, "1g.24gb+me.all", 1, *QUARTER, 24192, 4, 4, 4, 1),
    MigProfile(67, "1g.24gb-me", 4, *QUARTER, 24192),
    MigProfile(5, "2g.48gb", 2, *HALF, 48512, 2, 2, 2),
    MigProfile(35, "2g.48gb+gfx", 2, *HALF, 48512, 2, 2, 2),
    MigProfile(64, "2g.48gb+me.all", 1, *HALF, 48512, 4, 4, 4, 1),
    MigProfile(66, "2g.48gb-me", 2, *HALF, 48512),
    MigProfile(0, "4g.96gb", 1, *ALL, 97408, 4, 4, 4, 1),
    MigProfile(32, "4g.96gb+gfx", 1, *ALL, 97408, 4, 4, 4, 1),
)
_L40S = tuple(
    VgpuType(number, f"NVIDIA L40S-{size}Q", size * 1024, min(48 // size, 32), 4)
    for number, size in enumerate((1, 2, 3, 4, 6, 8, 12, 16, 24, 48), start=1147)
)


def _model(product: str, name: str, memory_mb: int, **more: Any) -> dict[str, Any]:
    return {"product": product, "name": name, "memory_mb": memory_mb, **more}


MODELS: Mapping[str, Mapping[str, Any]] = {
    "t4": _model("1eb8", "Tesla T4", 15360),
    "l40s": _model("26b9", "NVIDIA L40S", 46068, types=_L40S, total_vfs=32),
    "a30": _model("20b7", "NVIDIA A30", 24576, ampere=True, profiles=_A30),
    "a100": _model(
        *("20b0", "NVIDIA A100-SXM4-40GB", 40960),
        ampere=True,
        profiles=_a100_profiles("5gb 10gb 20gb 40gb", (4864, 9856, 19968, 40192)),
    ),
    "a100-80gb": _model(
        *("20b2", "NVIDIA A100-SXM4-80GB", 81920),
        ampere=True,
        profiles=_a100_profiles("10gb 20gb 40gb 80gb", (9856, 19968, 40192, 80384)),
    ),
    "h100": _model(
        *("2330", "NVIDIA H100 80GB HBM3", 81559),
        profiles=_hopper_profiles("10gb 20gb 40gb 80gb", (9984, 20096, 40448, 81152)),
    ),
    "h200": _model(
        *("2335", "NVIDIA H200", 143771),
        profiles=_hopper_profiles("18gb 35gb 71gb 141gb", (16384, 33280, 71424, 143360)),
    ),
    "b200": _model(
        *("2901", "NVIDIA B200", 183359),
        profiles=_hopper_profiles("23gb 45gb 90gb 180gb", (20992, 45312, 91136, 182784)),
    ),
    "gb300": _model(
        *("31c2", "NVIDIA GB300", 284208),
        profiles=_hopper_profiles("35gb 70gb 139gb 278gb", (35328, 70656, 141312, 283648)),
        vfio_variant="nvgrace_gpu_vfio_pci",
    ),
    "rtx-pro-6000": _model(
        "2bb5", "NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, profiles=_RTX_PRO_6000
    ),
}
"""The fields of a simulated card that each model gives."""
