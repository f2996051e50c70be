"""Device profiles: the rules of a group, and what it asks for."""

import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

import os_resource_classes

from accel.errors import Invalid
from accel.model.hardware import Image

MAX_GROUPS = 64
MAX_GROUP_KEYS = 64
MAX_UNITS = 256
OFFER_PROFILE_PREFIX = "accel-offer-"
"""Starts the names of the profiles that accel makes for bindings that name an offer."""

STANDARD_CLASSES = (
    os_resource_classes.FPGA,
    os_resource_classes.PGPU,
    os_resource_classes.VGPU,
    "GPU",  # Not a Placement class, but Cyborg accepts it.
)
CUSTOM_NAME = re.compile(r"CUSTOM_[A-Z0-9_]{1,248}")
IMAGE_KEYS = ("bitstream_id", "bitstream_name", "function_id", "function_name")
ATTACH_TARGET = "accel:attach_target"
DISPLAY_HEADS_HINT = (
    "display heads come with a vGPU's type, and are no amount; "
    'ask for "resources:VGPU" with a trait such as "trait:CUSTOM_VGPU_HEADS_4"'
)


class AttachTarget(StrEnum):
    """What a group's units are for."""

    VM = "VM"
    CONTAINER = "container"

    @classmethod
    def parse(cls, text: str) -> "AttachTarget | None":
        """Return the target that the text names in any letter case, or None."""
        return next((each for each in cls if each.lower() == text.lower()), None)


class Affinity(StrEnum):
    """What the units of all the groups that have the same `accel:affinity` must share."""

    NVLINK = "nvlink"
    SWITCH = "switch"
    NUMA = "numa"


@dataclass(frozen=True)
class ImageQuery:
    """How a group names a bitstream. `key` is one of IMAGE_KEYS."""

    key: str
    value: str
    projects: frozenset[str | None] | None = None
    """If set, a search passes over the images that are neither public nor these projects'."""

    def __str__(self) -> str:
        return f"accel:{self.key}={self.value}"

    def function_id(self) -> str | None:
        """Return the function id that it asks for as a canonical UUID, or None if it has none."""
        bare = self.value.replace("-", "")
        named = self.key == "function_id" and re.fullmatch(r"[0-9a-fA-F]{32}", bare)
        return str(uuid.UUID(bare)) if named else None


@dataclass(frozen=True)
class Request:
    """What one unit must be."""

    resource_class: str
    required: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()
    images: tuple[Image, ...] = ()
    """The bitstream to load, as built for each interface."""
    owner: str | None = None
    """The instance."""
    function_id: str | None = None
    """A region that is pre-programmed with this function serves it too."""
    offer: str | None = None
    """The only offer that will do."""
    scheduler: str | None = None
    """On whose behalf a binding names its deployable."""
    target: AttachTarget | None = None
    handle_types: tuple[str, ...] = ()
    """If there are any, the only ones that the consumer can use."""
    models: tuple[str, ...] = ()
    """If there are any, the product must be one of them. The first is preferred."""
    min_memory_mb: int | None = None
    affinity: Affinity | None = None


Images = Mapping[ImageQuery, tuple[Image, ...]]


@dataclass(frozen=True)
class Group:
    """Units that one deployable must serve together."""

    amounts: Mapping[str, int]
    required: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()
    image: ImageQuery | None = None
    target: AttachTarget | None = None
    models: tuple[str, ...] = ()
    min_memory_mb: int | None = None
    affinity: Affinity | None = None
    number: int = 0
    """Which of the stored profile's groups it is, or is a copy of."""

    def classes(self) -> list[str]:
        """Return the resource class of each of the group's units, with repeats."""
        return [name for name, amount in self.amounts.items() for _ in range(amount)]

    def request(
        self, resource_class: str, images: Images, owner: str, handle_types: Sequence[str] = ()
    ) -> Request:
        """Return the request for one of the group's units, with its bitstreams from `images`."""
        built = images[self.image] if self.image else ()
        function_id = self.image.function_id() if self.image else None
        return Request(
            resource_class,
            self.required,
            self.forbidden,
            built,
            owner,
            function_id,
            target=self.target,
            handle_types=tuple(handle_types),
            models=self.models,
            min_memory_mb=self.min_memory_mb,
            affinity=self.affinity,
        )


def parse_groups(groups: Sequence[Mapping[str, str]]) -> list[Group]:
    """Parse a profile's groups. Raise Invalid, naming the key, if one breaks a rule or a limit."""
    if not 1 <= len(groups) <= MAX_GROUPS:
        raise Invalid(f"groups: a profile needs 1 to {MAX_GROUPS} groups, not {len(groups)}.")
    parsed = [_parse_group(group, f"groups[{n}]") for n, group in enumerate(groups)]
    units = sum(sum(group.amounts.values()) for group in parsed)
    if units > MAX_UNITS:
        raise Invalid(f"groups: a profile may ask for {MAX_UNITS} units in all, not {units}.")
    return parsed


def _parse_group(group: Mapping[str, str], where: str) -> Group:
    """Parse one group's keys. `where` names the group in error messages."""
    if len(group) > MAX_GROUP_KEYS:
        raise Invalid(f"{where}: a group may have {MAX_GROUP_KEYS} keys, not {len(group)}.")
    amounts: dict[str, int] = {}
    traits: dict[str, list[str]] = {"required": [], "forbidden": []}
    queries: list[ImageQuery] = []
    target = None
    # The keys of a JSON object have no order: MySQL and many clients change it.
    for key, value in sorted(group.items()):
        kind, _, name = key.partition(":")
        field = f"{where}[{key!r}]"
        if kind == "resources":
            amounts[name] = _parse_amount(name, value, field)
        elif kind == "trait":
            if not CUSTOM_NAME.fullmatch(name):
                raise Invalid(f"{field}: a trait is CUSTOM_ followed by A-Z, 0-9 and _.")
            if value not in traits:
                raise Invalid(f"{field}: a trait is 'required' or 'forbidden', not {value!r}.")
            traits[value].append(name)
        elif kind == "accel" and name in IMAGE_KEYS:
            if not value.strip():
                raise Invalid(f"{field}: the value is empty.")
            queries.append(ImageQuery(name, value.strip()))
        elif key == ATTACH_TARGET:
            if (target := AttachTarget.parse(value)) is None:
                raise Invalid(f"{field}: a target is 'VM' or 'container', not {value!r}.")
        else:
            known = ", ".join(f"accel:{name}" for name in (*IMAGE_KEYS, "attach_target"))
            raise Invalid(f"{field}: unknown key; use resources:CLASS, trait:NAME, {known}.")
    if not amounts:
        raise Invalid(f'{where}: a group needs an amount, such as "resources:VGPU": "1".')
    if len(queries) > 1:
        raise Invalid(f"{where}: {queries[0]} and {queries[1]} both name a bitstream; keep one.")
    image = queries[0] if queries else None
    return Group(amounts, tuple(traits["required"]), tuple(traits["forbidden"]), image, target)


def _parse_amount(resource_class: str, value: str, field: str) -> int:
    if resource_class == os_resource_classes.VGPU_DISPLAY_HEAD:
        raise Invalid(f"{field}: {DISPLAY_HEADS_HINT}.")
    if resource_class not in STANDARD_CLASSES and not CUSTOM_NAME.fullmatch(resource_class):
        raise Invalid(
            f"{field}: a resource class is {', '.join(STANDARD_CLASSES)}, "
            "or CUSTOM_ followed by A-Z, 0-9 and _."
        )
    if not re.fullmatch(r"[1-9][0-9]{0,8}", value) or int(value) > MAX_UNITS:
        raise Invalid(f"{field}: an amount is a whole number from 1 to {MAX_UNITS}, not {value!r}.")
    return int(value)
