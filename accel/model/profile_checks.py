"""Refuses a new device profile that no hardware could ever meet.

Stored profiles are not checked. Each driver states its own hardware's rules as `ProfileRules`.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from accel.errors import Invalid
from accel.model.profile_values import Affinity, format_memory, split_name
from accel.model.profiles import (
    AFFINITY,
    ANY_GPU,
    CARD_CLASSES,
    COUNT,
    DISPLAY_HEADS_HINT,
    MAX_GROUPS,
    MIN_MEMORY,
    MODEL,
    Group,
)
from accel.model.scheduling.matching import classes_serving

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
    unlinked_classes: Sequence[str] = ()
    """Resource classes whose units never have NVLink or the like."""
    size_traits: Mapping[str, int] = field(default_factory=dict)
    """Patterns of traits whose first group is a unit's memory, each with its unit in MiB."""


# A card is whole or sliced, and a GPU, an FPGA or another device.
_ANY_PCI_DEVICE = "CUSTOM_PCI"
_OTHER_DEVICES = ("FPGA", "CUSTOM_NIC", _ANY_PCI_DEVICE)
STANDARD_RULES = ProfileRules(
    exclusive_classes=(
        ("PGPU", "VGPU"),
        ("PGPU", ANY_GPU),
        ("FPGA", "VGPU"),
        *itertools.product(CARD_CLASSES, _OTHER_DEVICES),
    ),
    unlinked_classes=("FPGA", "CUSTOM_NIC"),
)


def require_satisfiable(
    groups: Sequence[Group], driver_rules: Sequence[ProfileRules], was_offered: WasOffered
) -> None:
    """Raise Invalid if a group has keys that exclude each other, or too many copies.

    Two traits of one family pass if `was_offered` knows them together, as operators can add traits.
    """
    rules = (STANDARD_RULES, *driver_rules)
    if len(groups) > MAX_GROUPS:
        raise Invalid(
            f"groups: a profile may have {MAX_GROUPS} groups, not {len(groups)}; "
            f"each card, and each copy that {COUNT} makes, is one."
        )
    unlinked = _unlinked_classes(groups, rules)
    for number, group in {group.number: group for group in groups}.items():
        if any(map(HEADS_CLASS.fullmatch, group.amounts)):
            raise Invalid(f"groups[{number}]: {DISPLAY_HEADS_HINT}.")
        conflicts = itertools.chain(
            _amount_conflicts(group, rules), _trait_conflicts(group, rules, was_offered)
        )
        if conflict := next(conflicts, None):
            raise Invalid(f"groups[{number}]: {conflict}; {SEPARATE_GROUPS_HINT}.")
        if conflict := next(_memory_conflicts(group, rules), None):
            raise Invalid(f"groups[{number}][{MIN_MEMORY!r}]: {conflict}.")
        if group.affinity is Affinity.NVLINK and (names := group.amounts.keys() & unlinked):
            raise Invalid(
                f"groups[{number}][{AFFINITY!r}]: {min(names)} has no NVLink; use 'switch' or "
                "'numa', or leave the key out of this group to get the nearest unit."
            )


def _unlinked_classes(groups: Sequence[Group], rules: Sequence[ProfileRules]) -> set[str]:
    """Return the classes for which `accel:affinity=nvlink` cannot be met in this profile."""
    unlinked = {name for rule in rules for name in rule.unlinked_classes}
    asked = {name for each in groups if each.affinity is Affinity.NVLINK for name in each.amounts}
    # AMD's whole GPUs have this class, and links to each other. Beside a GPU's class it is a NIC.
    return unlinked if asked == {_ANY_PCI_DEVICE} else unlinked | {_ANY_PCI_DEVICE}


def _amount_conflicts(group: Group, rules: Sequence[ProfileRules]) -> Iterator[str]:
    """Yield a message for each rule that the group's resource amounts break."""
    for rule in rules:
        for one, other in rule.exclusive_classes:
            if one in group.amounts and other in group.amounts:
                yield f"{one} and {other} exclude each other"
        for (resource_class, trait), reason in rule.single_unit.items():
            if trait in group.required and group.amounts.get(resource_class, 0) > 1:
                yield reason
    for name in CARD_CLASSES:
        if (amount := group.amounts.get(name, 0)) > 1:  # Alone, it would have been repeated.
            others = " and ".join(each for each in group.amounts if each != name)
            yield f"{name}={amount} is several cards, and cannot be with {others}"


def _memory_conflicts(group: Group, rules: Sequence[ProfileRules]) -> Iterator[str]:
    """Yield a message for each trait or list of models that states less than the least memory."""
    if not group.min_memory_mb:
        return
    stated = {
        trait: int(match[1]) * unit
        for rule in rules
        for pattern, unit in rule.size_traits.items()
        for trait in group.required
        if (match := re.fullmatch(pattern, trait))
    }
    sizes = [split_name(model)[1] for model in group.models]
    if sizes and all(sizes):
        stated[f"{MODEL}={','.join(group.models)}"] = max(map(max, sizes))
    for key, size in stated.items():
        if size < group.min_memory_mb:
            yield f"{key} has only {format_memory(size)}; ask for no more, or leave one out"


def _trait_conflicts(
    group: Group, rules: Sequence[ProfileRules], was_offered: WasOffered
) -> Iterator[str]:
    """Yield a message for each pair of required traits that no unit has together."""
    for family in (family for rule in rules for family in rule.trait_families):
        traits = sorted(trait for trait in group.required if re.fullmatch(family.pattern, trait))
        for one, other in itertools.pairwise(traits):
            if family.nested and other.startswith(f"{one}_"):
                continue
            classes = (each for name in group.amounts for each in classes_serving(name))
            if not any(was_offered(each, (one, other)) for each in classes):
                yield f"{one} and {other} exclude each other, as a unit has one {family.noun}"
