"""What a card can become, in the model's terms, and how to read a place back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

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
# The mode of `whole` says how to hand the card back, as a place is saved before any change.
WHOLE_PERSISTENT = "whole-persistent"
WHOLE_ON_VARIANT = "whole-on-variant"
ENGINES = ("decoders", "encoders", "jpeg_engines", "ofa_engines")

ANY_MIG = Offer(name=MIG, resource_class="CUSTOM_MIG", handle_type=DEVICE_NODE)


def whole_card(
    product: str, name: str = "", memory_mb: int | None = None, mode: str = WHOLE
) -> Offer:
    """The card on a VFIO driver, for a VM."""
    return Offer(
        name=WHOLE,
        resource_class="PGPU",
        handle_type=PCI,
        traits=(OWNER, trait("nvidia", product)),
        mode=mode,
        draws={WHOLE: 1},
        display_name=name,
        memory_mb=memory_mb,
    )


def container_card(for_vm: Offer) -> Offer:
    """The same card on NVIDIA's driver, for CUDA in a container."""
    return replace(
        for_vm, name=CONTAINER, handle_type=DEVICE_NODE, mode=CONTAINER, for_container=True
    )


def time_sliced(product: str, kind: VgpuType, handle_type: str, vfs: Iterable[int]) -> Offer:
    mode = size_mode(kind)
    return _vgpu(product, kind, handle_type, mode, {mode: 1}, tuple(map(vf_position, vfs)))


def mig_backed(
    product: str, kind: VgpuType, handle_type: str, profile: MigProfile, vfs: int
) -> Offer:
    """Each takes the VF that is numbered like its first slice, so one position covers both."""
    positions = tuple(
        slice_position(start, profile.size, f"vf{start}")
        for start in _starts(profile)
        if start < vfs
    )
    return _vgpu(product, kind, handle_type, MIG, mig_draws(profile), positions)


def mig_instance(product: str, profile: MigProfile) -> Offer:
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
        positions=tuple(slice_position(start, profile.size) for start in _starts(profile)),
        display_name=profile.name,
        memory_mb=profile.memory_mb,
    )


def mig_draws(profile: MigProfile) -> dict[str, int]:
    engines = {kind: getattr(profile, kind) for kind in ENGINES}
    return {mig_name(profile): 1, **{kind: count for kind, count in engines.items() if count}}


def mig_counters(profiles: Sequence[MigProfile]) -> dict[str, int]:
    """NVML gives no totals of engines. A card has as many as any one profile can fill it with."""
    counters: dict[str, int] = {}
    for profile in profiles:
        for counter, draw in mig_draws(profile).items():
            counters[counter] = max(counters.get(counter, 0), draw * profile.limit)
    return counters


def mig_name_of(place: Place) -> str | None:
    return next((name for name in place.draws if name.startswith(f"{MIG}-")), None)


def size_mode(kind: VgpuType) -> str:
    return f"{kind.framebuffer_mb}M"


def mig_name(profile: MigProfile) -> str:
    return f"{MIG}-{profile.name}"


def vf_position(number: int) -> Position:
    return Position(f"vf{number}")


def slice_position(start: int, size: int, *more: str) -> Position:
    cells = (f"slice{number}" for number in range(start, start + size))
    return Position(f"slices{start}-{start + size - 1}", (*cells, *more))


def vf_number(position: Position | None) -> int | None:
    return _first(position, "vf")


def first_slice(place: Place) -> int | None:
    return _first(place.position, "slice")


def is_vgpu(place: Place) -> bool:
    return place.offer.startswith(PREFIX)


def matches_name(offer: Offer, text: str) -> bool:
    """Whether an operator's word for a type, be it an id or a name, means this offer."""
    by_id = offer.name in (f"{prefix}{text.lower()}" for prefix in ("", PREFIX, f"{MIG}-"))
    names = {trait("mdev_name", prefix, text) for prefix in ("", "nvidia", "grid")}
    return by_id or not names.isdisjoint(offer.traits)


def _vgpu(
    product: str,
    kind: VgpuType,
    handle_type: str,
    mode: str,
    draws: Mapping[str, int],
    positions: tuple[Position, ...],
) -> Offer:
    """The traits are the same on every interface, so that one profile serves them all."""
    name = f"{PREFIX}{kind.id}"
    # Cyborg takes the name's second word, which tells types apart only if it is also the last.
    words = kind.name.split()[1:]
    named = [trait("nvidia", product, *words[:n]) for n in (1, None)] if product and words else []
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


def _starts(profile: MigProfile) -> list[int]:
    """Last first: the widest profiles can start only at slice 0."""
    return sorted(profile.starts, reverse=True)


def _first(position: Position | None, word: str) -> int | None:
    cells = (position.cells or [position.name]) if position else []
    return next((int(cell.removeprefix(word)) for cell in cells if cell.startswith(word)), None)
