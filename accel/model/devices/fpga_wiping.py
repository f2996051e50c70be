"""Decides which project may use an FPGA, whose memory survives a reset.

Until it is wiped, a region stays with one project. Nova and Kubernetes cannot be told which, so
they are offered a region only if its agent wipes it after each owner, or the operator waives that.
"""

from collections.abc import Collection, Iterable

from accel.model.handles import TEST_PCI
from accel.model.hardware import Deployable, Offer, Wiping
from accel.model.states import VanState

UNKNOWN_PROJECT = "(unknown)"
"""In place of a project: the region was used by several, or nothing records by which."""

WAIVER_ADVICE = "set [agent] allow_unwiped_fpgas if its tenants may read each other's data"
IMAGE_ADVICE = "name an image that wipes it in [agent] wiping_bitstreams"

CLASSES = ("FPGA", "CUSTOM_PCI")
"""The resource classes under which an FPGA may be offered."""
FPGA_IDS = (
    *("10ee:", "1172:", "12ba:", "1c2c:"),  # Xilinx, Altera, BittWare and Silicom Denmark
    # The PFs and VFs of the kernel's dfl-pci driver.
    *("8086:09c4", "8086:09c5", "8086:0b2b", "8086:0b2c", "8086:0b30", "8086:bcbd"),
    *("8086:bcbf", "8086:bcc0", "8086:bcc1", "8086:bcce", "8086:bccf"),
    *("1bd4:0911", "1bd4:a115"),  # Inspur
)
"""`pci_driver` gives every function one class, and starts its offer's name with VENDOR:PRODUCT."""


def keeps_data(offer: Offer) -> bool:
    """Return whether what a guest wrote to a unit of this offer outlasts its release."""
    if offer.resource_class == "CUSTOM_PCI":
        return offer.name.startswith(FPGA_IDS)
    return offer.resource_class == "FPGA" and offer.handle_type != TEST_PCI


def applies_to(spec: Deployable) -> bool:
    """Return whether the deployable is an FPGA that keeps its guests' data."""
    return any(map(keeps_data, spec.offers))


def is_exclusive(spec: Deployable) -> bool:
    """Return whether the deployable may serve only one project at a time."""
    return spec.wiping is not Wiping.WAIVED and applies_to(spec)


def wiping_advice(spec: Deployable) -> str | None:
    """Return what an operator can set to let it pass between projects, or None if it can."""
    if spec.wiping is not Wiping.NONE or not applies_to(spec):
        return None
    if any(offer.interface for offer in spec.offers):
        return f"{IMAGE_ADVICE}, or {WAIVER_ADVICE}"
    return WAIVER_ADVICE


def why_not_scheduled(spec: Deployable) -> str | None:
    """Return why Nova and Kubernetes are offered none of its free units, or None."""
    if advice := wiping_advice(spec):
        return (
            "nothing wipes its memory between projects, so it is not offered to Nova or "
            f"Kubernetes; {advice}"
        )
    return None


def reserved_for(spec: Deployable, holders: Collection[str], last: str | None) -> str | None:
    """Return the only project that may have a unit: None if any may, UNKNOWN_PROJECT if none.

    `holders` has the projects of its units, and `last` the one whose data is in its memory.
    """
    if not is_exclusive(spec):
        return None
    if len(holders) > 1:
        return UNKNOWN_PROJECT
    if holders:
        return next(iter(holders))
    return last if spec.wiping is Wiping.NONE else None


def reserved_by_vans(
    spec: Deployable, vans: Iterable[tuple[VanState, str]], last: str | None
) -> str | None:
    """Return `reserved_for` as the ledger sees it, given the state and project of each VAN."""
    if not is_exclusive(spec):
        return None
    gone = {VanState.RELEASED}
    if spec.wiping is Wiping.IMAGE:
        # The agent wipes after the last release, and before it makes the next unit.
        gone.add(VanState.RELEASING)
    holders = {project for state, project in vans if state not in gone}
    if any(each.place.image for each in spec.foreign):  # A restore has forgotten its owner.
        holders.add(UNKNOWN_PROJECT)
    if holders == {UNKNOWN_PROJECT} and last is not None:
        holders = {last}  # The agent knows whose the forgotten units are.
    return reserved_for(spec, holders, last)


def why_project_refused(spec: Deployable, reserved: str | None, project: str | None) -> str | None:
    """Return why `project` may not have a unit, or None. Tenants read it, so it names none."""
    if reserved is None or (reserved == (project or "") and reserved != UNKNOWN_PROJECT):
        return None
    whose = "an unknown project's" if reserved == UNKNOWN_PROJECT else "another project's"
    if advice := wiping_advice(spec):
        return f"its memory may hold {whose} data, and nothing wipes it; an operator can {advice}"
    return f"its memory may hold {whose} data until its last unit is released and it is wiped"
