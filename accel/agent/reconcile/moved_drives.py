"""Follows hardware that keeps its owner's data, such as a drive, from one address to another.

A driver names such hardware by `serial`: in a handle's details, and in `board_info` while it can
see it. Nothing here is stored: after a crash the drive is found, and erased, once more.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from accel.agent.journal import DeviceJournal, UnitRecord
from accel.drivers import Unsuitable
from accel.model.handles import Handle
from accel.model.hardware import Deployable, Device, Position, Unit
from accel.model.states import HOLDS_PLACE, LEAVING_OUTCOMES, Outcome


@dataclass(frozen=True)
class MovedDrive:
    """A unit of another device whose hardware is here now."""

    unit: Unit
    """As it would be if it had been made here."""
    origin: str
    abandoned: bool
    """It is released, and its own address has been seen empty, or with another drive."""

    def reason(self) -> str:
        return (
            f"it is the one that was handed out at {self.origin} as VAN {self.unit.uuid}, and has "
            "not been erased; move it back, or release that VAN"
        )


class MovedDrives:
    """All the lanes share it. Each writes only its own part, and reads copies of the others'."""

    def __init__(self) -> None:
        self._records: dict[str, DeviceJournal] = {}
        self._serials: dict[str, dict[str, str]] = {}
        """By device, what was last seen in each of its positions."""
        self._missing: set[str] = set()
        self.cleaned: set[str] = set()
        """The units that were cleaned at another address."""

    def add(self, record: DeviceJournal) -> None:
        self._records[record.address] = record

    def forget(self, address: str) -> None:
        self._serials.pop(address, None)

    def note_missing(self, address: str) -> None:
        self._missing.add(address)

    def note_device(self, device: Device) -> None:
        self._missing.discard(device.address)
        # On VFIO a drive shows no serial, so the last that was read stands. An erase checks it.
        for drive in list(self._records[device.address].drives.values()):
            if drive.serial:
                self.note(device.address, drive.address, drive.serial)
        if serial := device.board_info.get("serial"):
            self.note(device.address, device.address, serial)

    def admit(self, address: str, shape: Deployable, unit: Unit, handle: Handle) -> None:
        """Refuse a new unit that turns out to be a stray: some show it only to a bind."""
        if unit.place.position and (serial := handle.details.get("serial")):
            self.note(address, unit.place.position.name, serial)
            if not unit.handle and (stray := next(self.strays(address, shape), None)):
                raise Unsuitable(stray.reason())

    def strays(self, address: str, shape: Deployable) -> Iterator[MovedDrive]:
        for name, serial in self._serials.get(address, {}).items():
            for origin, entry in self._holders(serial):
                offer, here = shape.offer(entry.unit.place.offer), Position(name)
                if origin == address or offer is None or here not in offer.positions:
                    continue
                # If two drives share a serial, neither is erased for the other.
                there = self._serials.get(origin, {}).values()
                left = origin in self._missing or bool(there and serial not in there)
                owned = any(where == address for where, _ in self._holders(serial))
                yield MovedDrive(
                    replace(entry.unit, deployable=shape.name, place=offer.at(here)),
                    origin,
                    entry.outcome is Outcome.QUARANTINED and left and not owned,
                )

    def marked(self, address: str, shape: Deployable) -> Deployable:
        stray = next(self.strays(address, shape), None)
        return replace(shape, closed=stray.reason()) if stray else shape

    def owner(self, serial: str) -> str | None:
        """The VAN on this host, if any, that has the drive and has not been released."""
        held = (
            entry for _, entry in self._holders(serial) if entry.outcome not in LEAVING_OUTCOMES
        )
        return next((entry.unit.uuid for entry in held), None)

    def note(self, address: str, position: str, serial: str) -> None:
        self._serials[address] = {**self._serials.get(address, {}), position: serial}

    def _holders(self, serial: str) -> Iterator[tuple[str, UnitRecord]]:
        for record in list(self._records.values()):
            for book in list(record.books.values()):
                for uuid, entry in list(book.entries.items()):
                    handle = entry.unit.handle
                    dirty = entry.outcome in HOLDS_PLACE and uuid not in self.cleaned
                    if dirty and handle and handle.details.get("serial") == serial:
                        yield record.address, entry
