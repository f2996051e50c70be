"""Simulated NVIDIA cards of each kind."""

from accel.drivers.nvidia.port import VgpuType
from accel.sim.bus import Function
from accel.sim.cards.nvidia import PROFILES, NvidiaGpu

CARD, OTHER = "0000:41:00.0", "0000:42:00.0"
BACKED = (
    VgpuType(474, "GRID A100-1-5C", 5120, 7, 1, 19),
    VgpuType(476, "GRID A100-3-20C", 20480, 2, 1, 9),
    VgpuType(472, "GRID A100-20C", 20480, 2, 1),
)


def with_audio(address=CARD, **fields):
    audio = Function(address=f"{address[:-1]}1", driver="snd_hda_intel", group=address)
    return NvidiaGpu(address=address, product="1eb8", group=address, audio=audio, **fields)


def vgpu_card(interface, address=CARD, **fields):
    return NvidiaGpu(address=address, interface=interface, **fields)


def mig_card(interface=None, **fields):
    """With an interface its instances are behind vGPUs, and without one they are device nodes."""
    fields = {"product": "20f1", "types": BACKED, "profiles": PROFILES, **fields}
    return NvidiaGpu(address=CARD, interface=interface, **fields)
