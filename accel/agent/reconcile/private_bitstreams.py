"""Keeps a tenant's private bitstream from the region's next owner, and out of reports.

A private bitstream is replaced by a blank one when its last unit is released. Without a blank,
the region does not report what it runs, and serves only requests that bring a bitstream.
"""

from dataclasses import replace

from accel.agent.blank_bitstreams import BlankSettings, with_wiping
from accel.agent.journal import DeployableJournal, UnitRecord
from accel.model.hardware import Deployable, Image
from accel.model.messages import Apply


def recover_from_order(deployable: DeployableJournal, order: Apply, *, rebuilt: bool) -> None:
    """Learn from a journal's first order which private bitstreams the region may hold.

    The region's earlier journal may have been lost. `rebuilt` says that it is known to have been.
    """
    if deployable.generation:
        return
    deployable.tenant_loaded |= order.private
    for unit in (*order.wanted, *order.released):
        # One without a handle may have been loaded too, if the report of that was lost as well.
        if unit.place.image and (unit.handle or rebuilt):
            _add_if_private(deployable, unit.place.image)


def record_load_started(deployable: DeployableJournal, image: Image) -> None:
    """Record that the region may hold the old bitstream or the new, as programming can fail."""
    deployable.loaded = None
    _add_if_private(deployable, image)


def record_loaded(deployable: DeployableJournal, image: Image) -> None:
    """Record that the region holds this bitstream, and so no earlier tenant's."""
    deployable.loaded, deployable.tenant_loaded, deployable.tenant_functions = image, False, []
    _add_if_private(deployable, image)


def would_inherit(deployable: DeployableJournal, record: UnitRecord) -> bool:
    """Return whether the unit brings no bitstream, and would get a loaded private one."""
    return deployable.tenant_loaded and not record.image


def redact_spec(
    spec: Deployable, deployable: DeployableJournal | None, blanks: BlankSettings
) -> Deployable:
    """Return a region's description without a function that is private or about to be wiped.

    If the operator has programmed an idle region, the journal is updated too.
    """
    spec = with_wiping(spec, blanks)
    blank = blanks.find(spec)
    in_use = bool(deployable and deployable.held_records())
    wiped_or_private = bool(deployable and (deployable.wiped or deployable.tenant_loaded))
    if blank and blank.wipes and not (in_use or wiped_or_private):
        # Its next unit finds the wiping bitstream, and not the function that it shows now.
        spec = replace(spec.concealed(needs_image=False), private=False)
    if deployable is None:
        return spec
    declared = {offer.function_id for offer in spec.offers} - {None}
    if declared and not in_use:
        # The operator programs it now, so the journal no longer knows what it runs.
        deployable.loaded = None
        # After a lost journal, whatever it shows may be the tenant's.
        deployable.tenant_functions = deployable.tenant_functions or sorted(map(str, declared))
        deployable.tenant_loaded &= not declared.isdisjoint(deployable.tenant_functions)
    if not deployable.tenant_loaded:
        return spec
    return spec.concealed(needs_image=blank is None)


def _add_if_private(deployable: DeployableJournal, image: Image) -> None:
    """Add a private image's function to those that the region may hold."""
    if not image.public:
        # If this programming fails, an earlier tenant's stays.
        earlier = deployable.tenant_functions if deployable.tenant_loaded else []
        deployable.tenant_loaded = True
        deployable.tenant_functions = sorted({*earlier, image.function_id})
