"""What a card can become, in the model's terms, and how to read a place back."""

from collections.abc import Iterable

from accel.drivers import mdev
from accel.drivers.base import trait
from accel.drivers.nvidia.port import Profile, VgpuType
from accel.drivers.nvidia.vgpu import PREFIX
from accel.model.handles import DEVICE_NODE, PCI
from accel.model.hardware import Offer, Place, Position

WHOLE = "whole"
MIG = "mig"
OWNER = "OWNER_CYBORG"


def whole(product: str) -> Offer:
    return Offer(
        name=WHOLE,
        resource_class="PGPU",
        handle_type=PCI,
        traits=(OWNER, trait("nvidia", product)),
        mode=WHOLE,
        draws={WHOLE: 1},
    )


def time_sliced(product: str, kind: VgpuType, handle_type: str, vfs: Iterable[int]) -> Offer:
    mode = size_mode(kind)
    return _vgpu(product, kind, handle_type, mode, mode, tuple(map(vf_position, vfs)))


def mig_backed(product: str, kind: VgpuType, handle_type: str, profile: Profile, vfs: int) -> Offer:
    """Each takes the VF that is numbered like its first slice, so one position covers both."""
    positions = tuple(
        slices(start, profile.size, f"vf{start}") for start in _starts(profile) if start < vfs
    )
    return _vgpu(product, kind, handle_type, MIG, mig_name(profile), positions)


def mig_nodes(product: str, profile: Profile) -> Offer:
    name = mig_name(profile)
    return Offer(
        name=name,
        resource_class="CUSTOM_MIG",
        handle_type=DEVICE_NODE,
        traits=(OWNER, trait(name), trait("nvidia", product, name)),
        mode=MIG,
        draws={name: 1},
        positions=tuple(slices(start, profile.size) for start in _starts(profile)),
    )


def size_mode(kind: VgpuType) -> str:
    return f"{kind.framebuffer_mb}M"


def mig_name(profile: Profile) -> str:
    return f"{MIG}-{profile.name}"


def vf_position(number: int) -> Position:
    return Position(f"vf{number}")


def slices(start: int, size: int, *more: str) -> Position:
    cells = (f"slice{number}" for number in range(start, start + size))
    return Position(f"slices{start}-{start + size - 1}", (*cells, *more))


def vf_of(position: Position | None) -> int | None:
    return _first(position, "vf")


def start_of(place: Place) -> int | None:
    return _first(place.position, "slice")


def is_vgpu(place: Place) -> bool:
    return place.offer.startswith(PREFIX)


def answers_to(offer: Offer, text: str) -> bool:
    """Whether an operator's word for a type, be it an id or a name, means this offer."""
    by_id = offer.name in (f"{prefix}{text.lower()}" for prefix in ("", PREFIX, f"{MIG}-"))
    names = {trait("mdev_name", prefix, text) for prefix in ("", "nvidia", "grid")}
    return by_id or not names.isdisjoint(offer.traits)


def _vgpu(
    product: str,
    kind: VgpuType,
    handle_type: str,
    mode: str,
    counter: str,
    positions: tuple[Position, ...],
) -> Offer:
    """The traits are the same on every interface, so that one profile serves them all."""
    name = f"{PREFIX}{kind.id}"
    # Cyborg takes the name's second word, which tells types apart only if it is also the last.
    words = kind.name.split()[1:]
    named = [trait("nvidia", product, *words[:n]) for n in (1, None)] if product and words else []
    traits = mdev.traits(name, kind.name, kind.heads, kind.framebuffer_mb)
    return Offer(
        name=name,
        resource_class="VGPU",
        handle_type=handle_type,
        traits=(OWNER, *dict.fromkeys(named), *traits),
        mode=mode,
        draws={counter: 1},
        positions=positions,
        unmanaged=handle_type == PCI,
    )


def _starts(profile: Profile) -> list[int]:
    """Last first: the widest profiles can start only at slice 0."""
    return sorted(profile.starts, reverse=True)


def _first(position: Position | None, word: str) -> int | None:
    cells = (position.cells or [position.name]) if position else []
    return next((int(cell.removeprefix(word)) for cell in cells if cell.startswith(word)), None)
