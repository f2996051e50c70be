"""Whether a running QEMU guest can map a device's BARs, judged by QMP's `query-pci`."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from accel.client import Van
from accel.hypervisor import bars
from accel.hypervisor.bars import Bar
from accel.hypervisor.base import HypervisorError

Qmp = Callable[..., Any]
"""Runs a QMP command with keyword arguments. It returns None if QEMU refuses."""

# A guest with native hot-plug enlarges a port's windows itself, within a few seconds.
MAP_SECONDS = 10
_POLL_SECONDS = 0.5
_HOST_BRIDGES = ("/machine/i440fx", "/machine/q35")


class Remedies(NamedTuple):
    """What a plugin's user can do about each cause."""

    window: str
    """The port's window is too small for a hot-plugged device."""
    hole: str
    """The root bus's 64-bit hole is too small."""
    address_bits: str
    """The guest's address space is too small."""


class GuestPci:
    """The guest's PCI devices at one moment, by their ids in QEMU."""

    def __init__(self, qmp: Qmp, remedies: Remedies) -> None:
        self._qmp, self._remedies = qmp, remedies
        self._devices: list[tuple[Any, Any]] = []
        for bus in qmp("query-pci") or ():
            self._collect(bus["devices"], None)
        self._by_id = {device["qdev_id"]: (device, port) for device, port in self._devices}

    def _collect(self, devices: Iterable[Any], port: Any) -> None:
        for device in devices:
            self._devices.append((device, port))
            self._collect(device.get("pci_bridge", {}).get("devices", ()), device)

    def port_holds(self, port_id: str, needed: Sequence[Bar]) -> bool:
        """Return whether the port's windows hold the BARs, or have yet to be assigned."""
        port, _ = self._by_id.get(port_id, (None, None))
        windows = _windows(port) if port and "pci_bridge" in port else None
        return windows is None or bars.fit(needed, [windows[0]], [windows[1]])

    def require_room(self, guest: str, van: Van, port_id: str, needed: Sequence[Bar]) -> None:
        """Raise HypervisorError if the guest is paused and the port does not hold the BARs.

        A paused guest could not give the device back. Any other gets its chance to map it.
        """
        if not self.port_holds(port_id, needed) and not _runs(self._qmp):
            cause = _small_windows(self._by_id[port_id][0], needed)
            raise _error(guest, van, f"{cause}; {self._remedies.window}")

    def problem(self, device_id: str) -> str | None:
        """Return why the device's BARs cannot be mapped, and the remedy; or None.

        That a BAR has no address is no problem: QEMU shows none until a driver enables the device.
        """
        device, port = self._by_id.get(device_id, (None, None))
        if device is None:  # The firmware has yet to number its bus.
            return None
        regions = _memory_regions(device)
        needed = [Bar(each["size"], each["prefetch"], each["mem_type_64"]) for each in regions]
        if all(each["address"] != -1 for each in regions):
            return self._beyond_address_bits(each["address"] + each["size"] for each in regions)
        if port is None:
            return self._problem_on_root_bus(device_id, needed)
        if (windows := _windows(port)) is None:
            return None
        if not bars.fit(needed, [windows[0]], [windows[1]]):
            late = self._property(f"/machine/peripheral/{device_id}", "hotplugged")
            remedy = self._remedies.window if late else self._remedies.address_bits
            return f"{_small_windows(port, needed)}; {remedy}"
        if bars.fit(needed, [windows[0]], ()):
            return None
        return self._beyond_address_bits([windows[1].stop])

    def _problem_on_root_bus(self, device_id: str, needed: Sequence[Bar]) -> str | None:
        """Check a hot-plugged device against what is free of the host bridge's two holes."""
        others = [device for device, _ in self._devices if device["qdev_id"] != device_id]
        booted = any(each["address"] != -1 for device in others for each in device["regions"])
        if not (booted and self._property(f"/machine/peripheral/{device_id}", "hotplugged")):
            return None
        holes = [
            range(start, self._property(path, f"{name}-end"))
            for path in _HOST_BRIDGES
            for name in ("pci-hole", "pci-hole64")
            if (start := self._property(path, f"{name}-start")) is not None
        ]
        free = holes
        for region in (each for device in others for each in _memory_regions(device)):
            if (start := region["address"]) != -1:
                free = [part for hole in free for part in _without(hole, start, region["size"])]
        if not holes or bars.fit(needed, free, ()):
            return None
        return (
            f"its BARs ({_sizes(needed)}) do not fit in what is free of the guest's 64-bit PCI "
            f"hole of {bars.describe(_size(holes[-1]))}; {self._remedies.hole}"
        )

    def _beyond_address_bits(self, ends: Iterable[int]) -> str | None:
        """SeaBIOS puts a BAR that does not fit beyond what the guest's CPU can address."""
        end = max(ends, default=0)
        if end <= 4 * bars.GIB:
            return None
        cpus = self._qmp("query-cpus-fast")
        width = self._property(cpus[0]["qom-path"], "phys-bits") if cpus else None
        if not width or end <= 1 << width:
            return None
        return (
            f"its BARs need {(end - 1).bit_length()} physical address bits, and the guest's CPU "
            f"has {width}; {self._remedies.address_bits}"
        )

    def _property(self, path: str, name: str) -> Any:
        return self._qmp("qom-get", path=path, property=name)


def require_mappable(
    guest: str, qmp: Qmp, remedies: Remedies, vans_by_id: Mapping[str, Van], timeout: int
) -> None:
    """Raise HypervisorError if a device's BARs do not fit, and the guest makes no room for them."""
    deadline = time.monotonic() + min(timeout, MAP_SECONDS)
    while vans_by_id and _runs(qmp):
        pci = GuestPci(qmp, remedies)
        found = ((van, why) for name, van in vans_by_id.items() if (why := pci.problem(name)))
        if (first := next(found, None)) is None:
            return
        if time.monotonic() >= deadline:
            raise _error(guest, *first)
        time.sleep(_POLL_SECONDS)


def _runs(qmp: Qmp) -> bool:
    return bool((qmp("query-status") or {}).get("running"))


def _memory_regions(device: Any) -> list[Any]:
    """Return the device's memory BARs. Number 6 is its ROM, which is mapped only to be read."""
    return [each for each in device["regions"] if each["type"] == "memory" and each["bar"] < 6]


def _windows(port: Any) -> tuple[range, range] | None:
    """Return a port's memory and prefetchable windows, or None if it has neither.

    Firmware, or else the OS as it boots, has then yet to size them for what it finds.
    """
    bus = port["pci_bridge"]["bus"]
    low, prefetchable = (
        range(each["base"], each["limit"] + 1) if each["base"] > 0 else range(0)
        for each in (bus["memory_range"], bus["prefetchable_range"])
    )
    return (low, prefetchable) if low or prefetchable else None


def _without(hole: range, start: int, size: int) -> list[range]:
    """Return what is left of a range of addresses below and above a BAR."""
    below = range(hole.start, min(hole.stop, start))
    return list(filter(None, (below, range(max(hole.start, start + size), hole.stop))))


def _size(window: range) -> int:
    return max(0, window.stop - window.start)


def _sizes(needed: Iterable[Bar]) -> str:
    return ", ".join(bars.describe(bar.size) for bar in sorted(needed, reverse=True))


def _small_windows(port: Any, needed: Iterable[Bar]) -> str:
    low, prefetchable = (bars.describe(_size(each)) for each in _windows(port) or (range(0),) * 2)
    return (
        f"its BARs ({_sizes(needed)}) do not fit in its port's windows "
        f"({prefetchable} prefetchable, {low} other)"
    )


def _error(guest: str, van: Van, why: str) -> HypervisorError:
    return HypervisorError(f"Guest {guest!r} cannot map VAN {van.uuid}: {why}.")
