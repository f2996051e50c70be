"""An FPGA's memory survives a reset, so until it is wiped the region stays with one project.

Nova and Kubernetes cannot be told which project that is. They are offered a region only if its
agent wipes it after each owner, or the operator has waived that.
"""

from collections.abc import Collection, Iterable

from accel.model.handles import TEST_PCI
from accel.model.hardware import Deployable, Offer, Wiping
from accel.model.states import VanState

UNKNOWN_PROJECT = "(unknown)"
"""In place of a project: the region was used by several, or nothing records by which."""

WAIVER_ADVICE = "set [agent] allow_unwiped_fpgas if its tenants may read each other's data"
IMAGE = "name an image that wipes it in [agent] wiping_bitstreams"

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
    """Whether what a guest wrote to such a unit outlasts its release."""
    if offer.resource_class == "CUSTOM_PCI":
        return offer.name.startswith(FPGA_IDS)
    return offer.resource_class == "FPGA" and offer.handle_type != TEST_PCI


def applies_to(shape: Deployable) -> bool:
    return any(map(keeps_data, shape.offers))


def is_exclusive(shape: Deployable) -> bool:
    """Whether the deployable may serve only one project at a time."""
    return shape.wiping is not Wiping.WAIVED and applies_to(shape)


def wiping_advice(shape: Deployable) -> str | None:
    """What lets the deployable pass between projects. None if it can already."""
    if shape.wiping is not Wiping.NONE or not applies_to(shape):
        return None
    return (
        f"{IMAGE}, or {WAIVER_ADVICE}"
        if any(offer.interface for offer in shape.offers)
        else WAIVER_ADVICE
    )


def why_not_scheduled(shape: Deployable) -> str | None:
    """Why Nova and Kubernetes are offered none of its free units."""
    if fix := wiping_advice(shape):
        return (
            "nothing wipes its memory between projects, so it is not offered to Nova or "
            f"Kubernetes; {fix}"
        )
    return None


def reserved_for(shape: Deployable, holders: Collection[str], last: str | None) -> str | None:
    """The only project that may have a unit: None if any may, and UNKNOWN if none may.

    `holders` has the projects of its units, and `last` the one whose data is in its memory.
    """
    if not is_exclusive(shape):
        return None
    if len(holders) > 1:
        return UNKNOWN_PROJECT
    return next(iter(holders), last if shape.wiping is Wiping.NONE else None)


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


def why_project_refused(shape: Deployable, reserved: str | None, project: str | None) -> str | None:
    """Why the project may not have a unit. Tenants read this, so it names no project."""
    if reserved is None or (reserved == (project or "") and reserved != UNKNOWN_PROJECT):
        return None
    whose = "an unknown project's" if reserved == UNKNOWN_PROJECT else "another project's"
    if fix := wiping_advice(shape):
        return f"its memory may hold {whose} data, and nothing wipes it; an operator can {fix}"
    return f"its memory may hold {whose} data until its last unit is released and it is wiped"
