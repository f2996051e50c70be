"""Tracks which project's data is in an FPGA's memory, and keeps other projects from it.

A wiping bitstream overwrites that memory. Without one, the region serves only the project that
last used it; see `accel.model.devices.fpga_wiping`.
"""

from accel.agent.blank_bitstreams import BlankSettings, with_wiping
from accel.agent.journal import DeployableJournal, UnitRecord
from accel.model.devices import fpga_wiping
from accel.model.hardware import Deployable, was_handed_out
from accel.model.messages import Apply
from accel.model.states import Outcome


def update_from_order(deployable: DeployableJournal, order: Apply) -> None:
    """Take each unit's project from an order, and the last project if the journal has none."""
    if order.generation < deployable.generation:
        return
    kept = {uuid: each for uuid, each in deployable.projects.items() if uuid in deployable.records}
    deployable.projects = {**kept, **order.projects}
    for uuid, former in kept.items():
        # A unit that passes to another project takes its data along.
        if former == deployable.last_project and deployable.records[uuid].unit.handle:
            deployable.last_project = deployable.projects[uuid]
    if not deployable.wiped and deployable.last_project is None:
        deployable.last_project = order.last_project


def record_use(spec: Deployable, deployable: DeployableJournal, record: UnitRecord) -> None:
    """Record that the unit's project may have data in the card's memory, if it was handed out."""
    if fpga_wiping.applies_to(spec) and was_handed_out(record.unit):
        deployable.wiped, deployable.last_project = False, _project_of(deployable, record)


def needs_wipe(deployable: DeployableJournal, record: UnitRecord) -> bool:
    """Return whether the memory must be wiped before the unit is made.

    It must not be while another unit uses it, nor when a lost unit is to get its own data back.
    """
    others = (other for other in deployable.held_records() if other is not record)
    in_use = any(was_handed_out(other.unit) for other in others)
    same_project = deployable.last_project in (None, _project_of(deployable, record))
    return not (deployable.wiped or in_use or (record.unit.handle and same_project))


def why_project_refused(
    spec: Deployable, deployable: DeployableJournal, record: UnitRecord, blanks: BlankSettings
) -> str | None:
    """Return why the unit's project may not use the region, or None if it may.

    The ledger has checked this too, but it may have been restored from a backup.
    """
    if record.unit.preloads or record.outcome is Outcome.LOST:
        return None
    others = [o for o in deployable.held_records() if o is not record and not o.unit.preloads]
    last = deployable.last_project
    if record.unit.handle:
        # It stays beside whatever the ledger granted with it.
        others, last = [other for other in others if other.disowned], None
    spec = with_wiping(spec, blanks)
    projects = {_project_of(deployable, other) for other in others}
    reserved = fpga_wiping.reserved_for(spec, projects, last)
    return fpga_wiping.why_project_refused(spec, reserved, _project_of(deployable, record))


def _project_of(deployable: DeployableJournal, record: UnitRecord) -> str:
    """Return a unit's project. That of a first-release unit is unknown until an order names it."""
    return deployable.projects.get(record.unit.uuid, fpga_wiping.UNKNOWN_PROJECT)
