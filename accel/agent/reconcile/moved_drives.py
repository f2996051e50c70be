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
from accel.model.states import LEAVING_OUTCOMES, Outcome


@dataclass(frozen=True)
class MovedDrive:
    """A drive that was handed out at another address, and has turned up at this one."""

    unit: Unit
    """The unit that it was handed out as, with the place that it would have here."""
    origin: str
    """The address at which it was handed out."""
    erasable: bool
    """Its release has failed at its origin, which has been seen empty or with another drive."""

    def why_closed(self) -> str:
        """Return why the deployable that now has the drive takes no new units."""
        return (
            f"it is the one that was handed out at {self.origin} as VAN {self.unit.uuid}, and has "
            "not been erased; move it back, or release that VAN"
        )


class MovedDrives:
    """Which drive was last seen at each address of the host, shared by all the devices' passes.

    It has no lock: each pass writes only its own device's part, and reads copies of the others'.
    """

    def __init__(self) -> None:
        self._journals: dict[str, DeviceJournal] = {}
        self._serials: dict[str, dict[str, str]] = {}
        """By device, what was last seen in each of its positions."""
        self._missing: set[str] = set()
        self.erased: set[str] = set()
        """The UUIDs of the units whose drives were erased at another address."""

    def add_device(self, journal: DeviceJournal) -> None:
        """Include a device's units in the searches by serial."""
        self._journals[journal.address] = journal

    def forget_serials(self, address: str) -> None:
        """Forget which drives were seen at a device's address."""
        self._serials.pop(address, None)

    def record_missing(self, address: str) -> None:
        """Record that an inspection found the device's card missing."""
        self._missing.add(address)

    def record_device(self, device: Device) -> None:
        """Record the serials of the drives that a device has now."""
        self._missing.discard(device.address)
        # On VFIO a drive shows no serial, so the last that was read stands. An erase checks it.
        for drive in list(self._journals[device.address].drives.values()):
            if drive.serial:
                self.record_serial(device.address, drive.address, drive.serial)
        if serial := device.board_info.get("serial"):
            self.record_serial(device.address, device.address, serial)

    def require_not_moved(self, address: str, spec: Deployable, unit: Unit, handle: Handle) -> None:
        """Raise Unsuitable if a new unit's handle shows that its drive is another unit's.

        Some drives show their serial only when they are prepared.
        """
        serial = handle.details.get("serial")
        if not (unit.place.position and serial):
            return
        self.record_serial(address, unit.place.position.name, serial)
        moved = next(self.find_moved_here(address, spec), None)
        if moved and not unit.handle:
            raise Unsuitable(moved.why_closed())

    def find_moved_here(self, address: str, spec: Deployable) -> Iterator[MovedDrive]:
        """Yield the deployable's drives that were handed out elsewhere, and not erased since."""
        for name, serial in self._serials.get(address, {}).items():
            for origin, record in self._find_records(serial):
                offer, here = spec.offer(record.unit.place.offer), Position(name)
                if origin == address or offer is None or here not in offer.positions:
                    continue
                # If two drives share a serial, neither is erased for the other.
                there = self._serials.get(origin, {}).values()
                left = origin in self._missing or bool(there and serial not in there)
                owned = any(where == address for where, _ in self._find_records(serial))
                yield MovedDrive(
                    replace(record.unit, deployable=spec.name, place=offer.at(here)),
                    origin,
                    record.outcome is Outcome.QUARANTINED and left and not owned,
                )

    def close_if_moved_here(self, address: str, spec: Deployable) -> Deployable:
        """Return the description, closed to new units if it has another unit's drive."""
        moved = next(self.find_moved_here(address, spec), None)
        return replace(spec, closed=moved.why_closed()) if moved else spec

    def find_owner(self, serial: str) -> str | None:
        """Return the unreleased VAN on this host that has the drive with this serial, if any."""
        for _, record in self._find_records(serial):
            if record.outcome not in LEAVING_OUTCOMES:
                return record.unit.uuid
        return None

    def record_serial(self, address: str, position: str, serial: str) -> None:
        """Record which drive was seen in one position of a device."""
        self._serials[address] = {**self._serials.get(address, {}), position: serial}

    def _find_records(self, serial: str) -> Iterator[tuple[str, UnitRecord]]:
        """Yield the device address and record of each unerased unit that has this serial."""
        for journal in list(self._journals.values()):
            for deployable in list(journal.deployables.values()):
                for uuid, record in list(deployable.records.items()):
                    handle = record.unit.handle
                    dirty = record.holds_place and uuid not in self.erased
                    if dirty and handle and handle.details.get("serial") == serial:
                        yield journal.address, record
