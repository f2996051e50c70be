"""A device's memory BARs, and the bridge windows that a guest needs for them.

Firmware sizes a port's windows for the device that it finds there. An empty port gets 2 MiB unless
it asks for more, and a guest with ACPI hot-plug does not enlarge that later.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

MIB, GIB = 1 << 20, 1 << 30
DEVICES = Path("/sys/bus/pci/devices")
CPUINFO = Path("/proc/cpuinfo")
DEFAULT_WINDOW = 2 * MIB
DEFAULT_ADDRESS_BITS = 40
"""Of a QEMU guest whose CPU is not the host's."""
OVMF_DEFAULT_APERTURE = 32 * GIB
HIGH_RESERVE, LOW_RESERVE = "pref64-reserve", "mem-reserve"
"""The properties of a pcie-root-port. A switch's downstream port has none."""

# About half of what q35 has for devices below 4 GiB. SeaBIOS halts when that runs out.
_LOW_SPACE = 512 * MIB
# The kernel's IORESOURCE flags.
_MEMORY, _PREFETCH, _WIDE = 0x200, 0x2000, 0x100000

Key = TypeVar("Key")


class Bar(NamedTuple):
    size: int
    prefetchable: bool = True
    wide: bool = True
    """Whether it has a 64-bit address."""

    @property
    def high(self) -> bool:
        """Whether it can be above 4 GiB when it is behind a port."""
        return self.prefetchable and self.wide


def read(source: str) -> list[Bar]:
    """Return the memory BARs of this host's PCI function. An mdev or an unknown one has none."""
    try:
        lines = (DEVICES / source / "resource").read_text().splitlines()
    except OSError:
        return []
    # The lines after the sixth are the ROM's and those of the VFs.
    resources = ([int(word, 16) for word in line.split()] for line in lines[:6])
    return [
        Bar(end - start + 1, bool(flags & _PREFETCH), bool(flags & _WIDE))
        for start, end, flags in resources
        if flags & _MEMORY and end > start
    ]


def are_large(bars: Iterable[Bar]) -> bool:
    """Return whether an empty port's default window is too small for the BARs."""
    return sum(bar.size for bar in bars) > DEFAULT_WINDOW


def exceed_default_aperture(devices: Iterable[Sequence[Bar]]) -> bool:
    """Return whether the devices' 64-bit BARs need more than every OVMF gives them."""
    return sum(bar.size for bars in devices for bar in bars if bar.high) > OVMF_DEFAULT_APERTURE


def host_address_bits() -> int:
    """Return the width of this host's physical addresses, or QEMU's default if it is not told."""
    try:
        found = re.search(r"([0-9]+) bits physical", CPUINFO.read_text())
    except OSError:
        found = None
    return int(found[1]) if found else DEFAULT_ADDRESS_BITS


def ovmf_aperture(address_bits: int) -> int:
    """Return the most that OVMF, since its release 202211, gives 64-bit BARs by itself."""
    return max(OVMF_DEFAULT_APERTURE, 1 << (min(address_bits, 46) - 3))


def reserves(
    devices: Sequence[Sequence[Bar]],
    held: Mapping[Key, Sequence[Bar]],
    spares: Sequence[Key],
    space: int,
    reserve_gb: int | None,
) -> dict[Key, dict[str, int]]:
    """Return the properties with which root ports reserve windows for a later hot-plug.

    `held` has the ports that have one of the guest's `devices`. The `spares` reserve for the
    largest device, or for a BAR of `reserve_gb`. A window that does not fit can keep the guest from
    booting, so all this stays within half of the guest's 64-bit `space`.
    """
    result: dict[Key, dict[str, int]] = {}
    if reserve_gb == 0:
        return result
    # A GPU also has its registers, which some keep below 4 GiB.
    later = [[Bar(reserve_gb * GIB), Bar(16 * MIB, False, False)]] if reserve_gb else devices
    for name, high, limit in ((HIGH_RESERVE, True, space // 2), (LOW_RESERVE, False, _LOW_SPACE)):
        left = limit - sum(_window(bars, high) for bars in devices)
        if left < 0:
            continue
        wanted = {port: _window(bars, high) for port, bars in held.items()}
        if spare := max((_window(bars, high) for bars in later), default=0):
            wanted |= dict.fromkeys(spares[: left // spare], spare)
        for port, size in wanted.items():
            if size > DEFAULT_WINDOW:
                result.setdefault(port, {})[name] = size
    # There are ten I/O windows. When they run out, OVMF drops all that a port asked for with one.
    for port in result.keys() - held.keys():
        result[port]["io-reserve"] = 0
    return result


def fit(bars: Iterable[Bar], low: Iterable[range], prefetchable: Iterable[range]) -> bool:
    """Return whether the BARs, each aligned to its size, fit in these two kinds of window."""
    free = [(True, window) for window in prefetchable] + [(False, window) for window in low]
    for bar in sorted(bars, reverse=True):
        for index, (prefetches, window) in enumerate(free):
            start = align(window.start, bar.size)
            end = start + bar.size
            allowed = (bar.prefetchable or not prefetches) and (bar.wide or end <= 4 * GIB)
            if allowed and end <= window.stop:
                rest = range(window.start, start), range(end, window.stop)
                free[index : index + 1] = [(prefetches, each) for each in rest]
                break
        else:
            return False
    return True


def align(number: int, boundary: int) -> int:
    """Round up to a multiple of `boundary`."""
    return -(-number // boundary) * boundary


def describe(size: int) -> str:
    """Return a size such as "128 GiB", for a message."""
    return f"{size / GIB:.5g} GiB" if size >= GIB else f"{size / MIB:.5g} MiB"


def _window(bars: Iterable[Bar], high: bool) -> int:
    """Return the size of a window that holds the high or the low BARs wherever it starts.

    SeaBIOS aligns a reserved window to only 2 MiB, so this is at least twice the largest BAR.
    """
    largest, *rest = sorted((bar.size for bar in bars if bar.high == high), reverse=True) or [0]
    size = max(2 * largest, largest + 4 * sum(rest))
    return size and 1 << (size - 1).bit_length()
