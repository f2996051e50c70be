"""An FPGA can keep its bitstream and its memory through a reboot that gives it another address."""

from collections.abc import Iterable
from typing import NamedTuple

from accel.agent.journal import DeployableJournal, DeviceJournal
from accel.drivers import Driver
from accel.model.devices import fpga_wiping
from accel.model.hardware import Device


class _FormerCard(NamedTuple):
    """An FPGA as its journal had it when the agent started."""

    device: Device
    projects: set[str]
    """Those whose data may be in its memory."""
    private_functions: set[str] | None
    """None unless it may hold a tenant's bitstream."""


class MovedFpgas:
    """The FPGAs that the journals listed at the agent's start, and what each may have held.

    Cards of one model look alike, so one that has moved may hold what any of them held.
    """

    def __init__(self, journals: Iterable[DeviceJournal]) -> None:
        self._former_cards = [
            _summarize(journal.device, list(journal.deployables.values()))
            for journal in journals
            if journal.device and any(map(fpga_wiping.applies_to, journal.device.deployables))
        ]
        self._seen: set[str] = set()

    def inherit_if_moved(self, journal: DeviceJournal, device: Device, driver: Driver) -> None:
        """If an inspected FPGA has moved, record that it may hold what any of its model held.

        Call it after each inspection. It acts only on the first that shows the FPGA at the address.
        """
        same_model = [
            each
            for each in self._former_cards
            if (each.device.vendor, each.device.model) == (device.vendor, device.model)
        ]
        if not same_model or device.address in self._seen:
            return
        if _has_moved(device, same_model, driver):
            for spec in filter(fpga_wiping.applies_to, device.deployables):
                deployable = journal.deployables.setdefault(spec.name, DeployableJournal())
                _inherit_contents(deployable, same_model)
        self._seen.add(device.address)


def _has_moved(device: Device, same_model: list[_FormerCard], driver: Driver) -> bool:
    """Return whether the card may be one of `same_model` that had another address."""
    for each in same_model:
        if each.device.address == device.address:
            # Below other bridges it is in another slot, so the buses have been renumbered.
            return each.device.pci_path not in ((), device.pci_path)
    # Unless another has left its address, this card is new to the host.
    return bool({each.device.address for each in same_model} - set(driver.scan()))


def _inherit_contents(deployable: DeployableJournal, same_model: list[_FormerCard]) -> None:
    """Record that the region may hold those cards' projects' data and private bitstreams."""
    if projects := {project for each in same_model for project in each.projects}:
        deployable.wiped = False
        deployable.last_project = (
            projects.pop() if len(projects) == 1 else fpga_wiping.UNKNOWN_PROJECT
        )
    for each in same_model:
        if each.private_functions is not None:
            deployable.tenant_loaded = True
            functions = {*deployable.tenant_functions, *each.private_functions}
            deployable.tenant_functions = sorted(functions)


def _summarize(device: Device, deployables: list[DeployableJournal]) -> _FormerCard:
    """Return whose data, and which private functions, a card's regions may hold."""

    def is_used(deployable: DeployableJournal) -> bool:
        held = deployable.held_records()
        return deployable.last_project is not None or any(each.unit.handle for each in held)

    projects = {
        fpga_wiping.UNKNOWN_PROJECT if each.last_project is None else each.last_project
        for each in filter(is_used, deployables)
    }
    private = [each.tenant_functions for each in deployables if each.tenant_loaded]
    functions = {function for each in private for function in each}
    return _FormerCard(device, projects, functions if private else None)
