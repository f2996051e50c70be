"""Refuses a new device profile that no hardware could ever meet.

Stored profiles are not checked. Each driver states its own hardware's rules as `ProfileRules`.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from accel.errors import Invalid
from accel.model.profiles import DISPLAY_HEADS_HINT, Group

SEPARATE_GROUPS_HINT = "one deployable serves a whole group, so give each a group of its own"
HEADS_CLASS = re.compile(r"CUSTOM_(VGPU_(DISPLAY_)?|DISPLAY_)HEADS?")

WasOffered = Callable[[str, Collection[str]], bool]
"""Says whether a resource class has ever been offered with all of these traits."""


@dataclass(frozen=True)
class TraitFamily:
    """A set of traits of which a unit has only one."""

    pattern: str
    noun: str
    """What the traits name, to complete "a unit has one ..."."""
    nested: bool = False
    """True if a unit with the trait A_B also has the trait A."""


@dataclass(frozen=True)
class ProfileRules:
    """What one group of a profile cannot ask of a kind of hardware."""

    exclusive_classes: Sequence[tuple[str, str]] = ()
    """Pairs of resource classes that no deployable serves at the same time."""
    single_unit: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """For a resource class and a trait, why a deployable has only one such unit."""
    trait_families: Sequence[TraitFamily] = ()


# A card is whole or sliced, and a GPU or an FPGA.
STANDARD_RULES = ProfileRules(exclusive_classes=(("PGPU", "VGPU"), ("FPGA", "VGPU")))


def require_satisfiable(
    groups: Sequence[Group], driver_rules: Sequence[ProfileRules], was_offered: WasOffered
) -> None:
    """Raise Invalid if a group asks for amounts or traits that exclude each other.

    Two traits of one family pass if `was_offered` knows them together, as operators can add traits.
    """
    rules = (STANDARD_RULES, *driver_rules)
    for number, group in enumerate(groups):
        if any(map(HEADS_CLASS.fullmatch, group.amounts)):
            raise Invalid(f"groups[{number}]: {DISPLAY_HEADS_HINT}.")
        conflicts = itertools.chain(
            _amount_conflicts(group, rules), _trait_conflicts(group, rules, was_offered)
        )
        if conflict := next(conflicts, None):
            raise Invalid(f"groups[{number}]: {conflict}; {SEPARATE_GROUPS_HINT}.")


def _amount_conflicts(group: Group, rules: Sequence[ProfileRules]) -> Iterator[str]:
    """Yield a message for each rule that the group's resource amounts break."""
    for rule in rules:
        for one, other in rule.exclusive_classes:
            if one in group.amounts and other in group.amounts:
                yield f"{one} and {other} exclude each other"
        for (resource_class, trait), reason in rule.single_unit.items():
            if trait in group.required and group.amounts.get(resource_class, 0) > 1:
                yield reason


def _trait_conflicts(
    group: Group, rules: Sequence[ProfileRules], was_offered: WasOffered
) -> Iterator[str]:
    """Yield a message for each pair of required traits that no unit has together."""
    for family in (family for rule in rules for family in rule.trait_families):
        traits = sorted(trait for trait in group.required if re.fullmatch(family.pattern, trait))
        for one, other in itertools.pairwise(traits):
            if family.nested and other.startswith(f"{one}_"):
                continue
            if not any(was_offered(each, (one, other)) for each in group.amounts):
                yield f"{one} and {other} exclude each other, as a unit has one {family.noun}"
