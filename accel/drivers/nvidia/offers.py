"""Builds an NVIDIA card's offers, and reads VF and slice numbers back from a unit's place."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum

from accel.drivers.contract.driver import trait
from accel.drivers.contract.nvml import MigProfile, VgpuType
from accel.drivers.host_access import mdevs
from accel.drivers.nvidia.vgpu import PREFIX
from accel.model.handles import DEVICE_NODE, PCI
from accel.model.hardware import Offer, Place, Position

WHOLE = "whole"
CONTAINER = "container"
MIG = "mig"
OWNER = "OWNER_CYBORG"
ENGINES = ("decoders", "encoders", "jpeg_engines", "ofa_engines")
USUAL_COMPUTE_SLICES = 7

ANY_MIG = Offer(name=MIG, resource_class="CUSTOM_MIG", handle_type=DEVICE_NODE)


class Handback(StrEnum):
    """The modes of the `whole` offer, which say how a release gives the card back to the host.

    The mode carries this because a unit's place is journaled before the card is changed.
    """

    PROBE = WHOLE
    """Let the kernel choose its driver."""
    NVIDIA = "whole-on-nvidia"
    """The same, but it was found on NVIDIA's driver, so it must not be left with none."""
    PERSISTENT = "whole-persistent"
    """The same, and turn persistence mode on again."""
    VARIANT = "whole-on-variant"
    """Leave it on the VFIO variant driver on which it was found."""


def whole_card(
    product: str, name: str = "", memory_mb: int | None = None, mode: str = Handback.PROBE
) -> Offer:
    """Return the offer of the whole card on a VFIO driver, for a VM."""
    return Offer(
        name=WHOLE,
        resource_class="PGPU",
        handle_type=PCI,
        traits=(OWNER, trait("nvidia", product)),
        mode=str(mode),
        draws={WHOLE: 1},
        display_name=name,
        memory_mb=memory_mb,
    )


def container_card(for_vm: Offer) -> Offer:
    """Return the offer of the same card on NVIDIA's driver, for CUDA in a container."""
    return replace(
        for_vm, name=CONTAINER, handle_type=DEVICE_NODE, mode=CONTAINER, for_container=True
    )


def time_sliced(product: str, kind: VgpuType, handle_type: str, vfs: Iterable[int]) -> Offer:
    """Return the offer of a time-sliced vGPU type, with a position for each VF in `vfs`."""
    mode = size_mode(kind)
    return _vgpu_offer(product, kind, handle_type, mode, {mode: 1}, tuple(map(vf_position, vfs)))


def mig_backed(
    product: str, kind: VgpuType, handle_type: str, profile: MigProfile, vfs: int, slices: int
) -> Offer:
    """Return the offer of a vGPU type that runs on a MIG instance, on a card with `vfs` VFs.

    Each takes the VF that is numbered like its first slice, so one position covers both.
    `slices` is the card's number of compute slices.
    """
    positions = tuple(
        slice_position(start, profile.size, f"vf{start}")
        for start in _preferred_starts(profile)
        if start < vfs
    )
    offer = _vgpu_offer(product, kind, handle_type, MIG, mig_draws(profile), positions)
    return replace(offer, card_share=_compute_slices(profile) / slices)


def mig_instance(product: str, profile: MigProfile, slices: int = USUAL_COMPUTE_SLICES) -> Offer:
    """Return the offer of a MIG profile's instances, as device nodes for containers."""
    name = mig_name(profile)
    # A trait has no signs, so `-me` (no media engines) would read the same as `+me`.
    words = name.replace("-me", "-no-me")
    return Offer(
        name=name,
        resource_class="CUSTOM_MIG",
        handle_type=DEVICE_NODE,
        traits=(OWNER, trait(words), trait("nvidia", product, words)),
        mode=MIG,
        draws=mig_draws(profile),
        positions=tuple(
            slice_position(start, profile.size) for start in _preferred_starts(profile)
        ),
        display_name=profile.name,
        memory_mb=profile.memory_mb,
        card_share=_compute_slices(profile) / slices,
    )


def card_slices(profiles: Iterable[MigProfile]) -> int:
    """Return a card's number of compute slices: the most that any one profile can fill."""
    return max((_compute_slices(each) * max(1, each.limit) for each in profiles), default=1)


def mig_draws(profile: MigProfile) -> dict[str, int]:
    """Return what one instance draws: 1 of its profile's counter, and its media engines."""
    engines = {kind: getattr(profile, kind) for kind in ENGINES}
    return {mig_name(profile): 1, **{kind: count for kind, count in engines.items() if count}}


def mig_counters(profiles: Sequence[MigProfile]) -> dict[str, int]:
    """Return a card's totals for the counters that MIG instances draw on.

    NVML gives no totals of engines. A card has as many as any one profile can fill it with.
    """
    counters: dict[str, int] = {}
    for profile in profiles:
        for counter, draw in mig_draws(profile).items():
            counters[counter] = max(counters.get(counter, 0), draw * profile.limit)
    return counters


def mig_name_of(place: Place) -> str | None:
    """Return the name of the MIG profile that a place draws on, such as `mig-1g.5gb`, or None."""
    return next((name for name in place.draws if name.startswith(f"{MIG}-")), None)


def size_mode(kind: VgpuType) -> str:
    """Return a time-sliced type's mode. Types of one frame buffer size can share a card."""
    return f"{kind.framebuffer_mb}M"


def mig_name(profile: MigProfile) -> str:
    """Return the name of a MIG profile's offer and counter, such as `mig-1g.5gb`."""
    return f"{MIG}-{profile.name}"


def vf_position(number: int) -> Position:
    return Position(f"vf{number}")


def slice_position(start: int, size: int, *more: str) -> Position:
    """Return the position that covers `size` MIG slices from `start`, and any `more` cells."""
    cells = (f"slice{number}" for number in range(start, start + size))
    return Position(f"slices{start}-{start + size - 1}", (*cells, *more))


def vf_number(position: Position | None) -> int | None:
    """Return the number of the VF that a position covers, or None."""
    return _first_cell_number(position, "vf")


def first_slice(place: Place) -> int | None:
    """Return the first MIG slice that a place covers, or None."""
    return _first_cell_number(place.position, "slice")


def is_vgpu(place: Place) -> bool:
    return place.offer.startswith(PREFIX)


def matches_name(offer: Offer, text: str) -> bool:
    """Return whether `text`, a type's id or name from the options, means this offer."""
    by_id = offer.name in (f"{prefix}{text.lower()}" for prefix in ("", PREFIX, f"{MIG}-"))
    names = {trait("mdev_name", prefix, text) for prefix in ("", "nvidia", "grid")}
    return by_id or not names.isdisjoint(offer.traits)


def _vgpu_offer(
    product: str,
    kind: VgpuType,
    handle_type: str,
    mode: str,
    draws: Mapping[str, int],
    positions: tuple[Position, ...],
) -> Offer:
    """Return a vGPU type's offer. Its traits are the same for mdev and VFIO, as is its profile."""
    name = f"{PREFIX}{kind.id}"
    # Cyborg takes the name's second word, which tells types apart only if it is also the last.
    words = kind.name.split()[1:]
    named = []
    if product and words:
        named = [trait("nvidia", product, words[0]), trait("nvidia", product, *words)]
    traits = mdevs.type_traits(name, kind.name, kind.heads, kind.framebuffer_mb)
    return Offer(
        name=name,
        resource_class="VGPU",
        handle_type=handle_type,
        traits=(OWNER, *dict.fromkeys(named), *traits),
        mode=mode,
        draws=draws,
        positions=positions,
        unmanaged=handle_type == PCI,
        display_name=mdevs.display_name(kind.name),
        memory_mb=kind.framebuffer_mb,
    )


def _compute_slices(profile: MigProfile) -> int:
    """Return the 3 of `3g.20gb`. Its memory slices would not add up: seven 1g take 7 of 8."""
    named = re.search(r"([0-9]+)g\.", profile.name)
    return int(named[1]) if named else profile.size


def _preferred_starts(profile: MigProfile) -> list[int]:
    """Return a profile's start slices, last first: the widest profiles need slice 0 free."""
    return sorted(profile.starts, reverse=True)


def _first_cell_number(position: Position | None, word: str) -> int | None:
    """Return the number of the position's first cell that starts with `word`, or None."""
    cells = (position.cells or [position.name]) if position else []
    return next((int(cell.removeprefix(word)) for cell in cells if cell.startswith(word)), None)
