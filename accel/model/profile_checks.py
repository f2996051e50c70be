"""Profiles that no hardware could ever meet. Only new ones are held to this."""

import itertools
import re
from collections.abc import Callable, Collection, Sequence

from accel.errors import Invalid
from accel.model.profiles import DISPLAY_HEADS_HINT, Group

SEPARATE = "one deployable serves a whole group, so give each a group of its own"
# A card is whole or sliced, and a GPU or an FPGA.
RIVAL_CLASSES = (("PGPU", "VGPU"), ("PGPU", "CUSTOM_MIG"), ("FPGA", "VGPU"), ("FPGA", "CUSTOM_MIG"))
HEADS_CLASS = re.compile(r"CUSTOM_(VGPU_(DISPLAY_)?|DISPLAY_)HEADS?")
WHOLE_REGION = "CUSTOM_FPGA_WHOLE_REGION"
# The families of traits of which the drivers give a unit one.
FAMILIES = {
    r"CUSTOM_MDEV_NAME_.+": "type",
    r"CUSTOM_MDEV_(?!NAME_).+": "type",
    r"CUSTOM_MIG_[0-9].+": "MIG profile",
    r"CUSTOM_VGPU_HEADS_[0-9]+": "number of display heads",
    r"CUSTOM_VGPU_FRAMEBUFFER_[0-9]+M": "size of frame buffer",
    r"CUSTOM_FPGA_FUNCTION_ID_.+": "function",
    r"CUSTOM_NVIDIA_[0-9A-F]{4}(_.+)?": "type",
}


def require_satisfiable(
    groups: Sequence[Group], offered: Callable[[str, Collection[str]], bool]
) -> None:
    """`offered` says whether a class has been seen with these traits, which operators can add."""
    for number, group in enumerate(groups):
        if fault := _of_amounts(group) or _of_traits(group, offered):
            raise Invalid(f"groups[{number}]: {fault}.")


def _of_amounts(group: Group) -> str | None:
    if any(map(HEADS_CLASS.fullmatch, group.amounts)):
        return DISPLAY_HEADS_HINT
    for one, other in RIVAL_CLASSES:
        if one in group.amounts and other in group.amounts:
            return f"{one} and {other} exclude each other; {SEPARATE}"
    if WHOLE_REGION in group.required and group.amounts.get("FPGA", 0) > 1:
        return f"a region can be taken whole only once; {SEPARATE}"
    return None


def _of_traits(group: Group, offered: Callable[[str, Collection[str]], bool]) -> str | None:
    for pattern, what in FAMILIES.items():
        family = sorted(trait for trait in group.required if re.fullmatch(pattern, trait))
        for one, other in itertools.pairwise(family):
            # A product's trait is the start of its types'.
            narrows = one.startswith("CUSTOM_NVIDIA_") and other.startswith(f"{one}_")
            if not narrows and not any(offered(each, (one, other)) for each in group.amounts):
                return f"{one} and {other} exclude each other, as a unit has one {what}; {SEPARATE}"
    return None
