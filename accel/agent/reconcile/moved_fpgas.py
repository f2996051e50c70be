"""An FPGA can keep its bitstream and its memory through a reboot that gives it another address."""

from collections.abc import Iterable
from typing import NamedTuple

from accel.agent.journal import DeployableJournal, DeviceJournal
from accel.drivers import Driver
from accel.model.devices import fpga_wiping
from accel.model.hardware import Device
from accel.model.states import HOLDS_PLACE


class _Card(NamedTuple):
    device: Device
    projects: set[str]
    """Those whose data may be in its memory."""
    private_functions: set[str] | None
    """None unless it may hold a tenant's bitstream."""


class MovedFpgas:
    """Cards of one model look alike, so one that has moved may hold what any of them held."""

    def __init__(self, records: Iterable[DeviceJournal]) -> None:
        self._before = [
            _summary(record.device, list(record.books.values()))
            for record in records
            if record.device and any(map(fpga_wiping.applies_to, record.device.deployables))
        ]
        self._seen: set[str] = set()

    def inherit(self, record: DeviceJournal, device: Device, driver: Driver) -> None:
        """Call it after each inspection. It acts on the first that shows an FPGA at the address."""
        alike = [
            each
            for each in self._before
            if (each.device.vendor, each.device.model) == (device.vendor, device.model)
        ]
        if alike and device.address not in self._seen and _has_moved(device, alike, driver):
            for shape in filter(fpga_wiping.applies_to, device.deployables):
                _add(record.books.setdefault(shape.name, DeployableJournal()), alike)
        if alike:
            self._seen.add(device.address)


def _has_moved(device: Device, alike: list[_Card], driver: Driver) -> bool:
    for each in alike:
        if each.device.address == device.address:
            # Below other bridges it is in another slot, so the buses have been renumbered.
            return each.device.pci_path not in ((), device.pci_path)
    # Unless another has left its address, this card is new to the host.
    return bool({each.device.address for each in alike} - set(driver.scan()))


def _add(book: DeployableJournal, alike: list[_Card]) -> None:
    if projects := {project for each in alike for project in each.projects}:
        book.wiped = False
        book.last_project = projects.pop() if len(projects) == 1 else fpga_wiping.UNKNOWN_PROJECT
    for each in alike:
        if each.private_functions is not None:
            book.tenant_loaded = True
            book.tenant_functions = sorted({*book.tenant_functions, *each.private_functions})


def _summary(device: Device, books: list[DeployableJournal]) -> _Card:
    def is_used(book: DeployableJournal) -> bool:
        held = (each for each in book.entries.values() if each.outcome in HOLDS_PLACE)
        return book.last_project is not None or any(each.unit.handle for each in held)

    projects = {
        fpga_wiping.UNKNOWN_PROJECT if book.last_project is None else book.last_project
        for book in filter(is_used, books)
    }
    private = [book.tenant_functions for book in books if book.tenant_loaded]
    return _Card(device, projects, {f for each in private for f in each} if private else None)
