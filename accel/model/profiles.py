"""Device profiles: the rules of a group, and what it asks for."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import os_resource_classes

from accel import spelling
from accel.errors import Invalid
from accel.model import profile_values
from accel.model.hardware import Image
from accel.model.profile_values import Affinity as Affinity
from accel.model.profile_values import BadValue, did_you_mean

MAX_GROUPS = 64
MAX_GROUP_KEYS = 64
MAX_UNITS = 256
OFFER_PROFILE_PREFIX = "accel-offer-"
"""Starts the names of the profiles that accel makes for bindings that name an offer."""

ANY_GPU = "GPU"
"""Asks for a GPU in any form. It is not a Placement class, but Cyborg accepts it."""
GPU_CLASSES = (os_resource_classes.PGPU, os_resource_classes.VGPU, "CUSTOM_MIG", ANY_GPU)
CARD_CLASSES = (os_resource_classes.PGPU, ANY_GPU)
"""An amount of one of these, alone in its group, may come from as many deployables."""
STANDARD_CLASSES = (
    os_resource_classes.FPGA,
    os_resource_classes.PGPU,
    os_resource_classes.VGPU,
    ANY_GPU,
)
CUSTOM_NAME = re.compile(r"CUSTOM_[A-Z0-9_]{1,248}")
IMAGE_KEYS = ("bitstream_id", "bitstream_name", "function_id", "function_name")
TRAIT_VALUES = ("required", "forbidden")
COUNT = "accel:count"
MODEL = "accel:model"
MIN_MEMORY = "accel:min_memory"
AFFINITY = "accel:affinity"
ATTACH_TARGET = "accel:attach_target"
_OTHER_KEY_NAMES = {
    **dict.fromkeys(("memory", "mem", "min_mem", "vram"), MIN_MEMORY),
    **dict.fromkeys(("product", "gpu_model", "gpu_type"), MODEL),
    **dict.fromkeys(("number", "amount", "replicas"), COUNT),
    "topology": AFFINITY,
    "target": ATTACH_TARGET,
}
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


OfferKey = tuple[str, str]
"""An offer's product name and its own name, which identify it throughout the fleet."""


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
    # Not in the repr, which would change the stored names of Nova's choices.
    permitted: tuple[OfferKey, ...] | None = field(default=None, repr=False)
    """If set, the only offers that the project's quota leaves it. It is not stored with a VAN."""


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
    """Parse a profile's groups, and repeat those that ask for several cards or have a count.

    The first copy of each group keeps its index, and the other copies follow all of those. So
    an ARQ's `group_id` means the same whether or not its group was repeated when it was made.
    Raise Invalid, naming the key, if a group breaks a rule or a limit.
    """
    if not 1 <= len(groups) <= MAX_GROUPS:
        raise Invalid(f"groups: a profile needs 1 to {MAX_GROUPS} groups, not {len(groups)}.")
    parsed = [_parse_group(group, number) for number, group in enumerate(groups)]
    units = sum(sum(group.amounts.values()) * copies for group, copies in parsed)
    if units > MAX_UNITS:
        raise Invalid(f"groups: a profile may ask for {MAX_UNITS} units in all, not {units}.")
    further = [group for group, copies in parsed for _ in range(copies - 1)]
    return [group for group, _ in parsed] + further


def expand_groups(groups: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Return the keys and values of each group that `parse_groups` returns, in the same order.

    They have no `accel:count`, and each asks for the amounts of one copy.
    """
    return [
        {key: value for key, value in groups[group.number].items() if key != COUNT}
        | {f"resources:{name}": str(amount) for name, amount in group.amounts.items()}
        for group in parse_groups(groups)
    ]


def _parse_group(group: Mapping[str, str], number: int) -> tuple[Group, int]:
    """Return one copy of a group, and how many copies it asks for."""
    where = f"groups[{number}]"
    if len(group) > MAX_GROUP_KEYS:
        raise Invalid(f"{where}: a group may have {MAX_GROUP_KEYS} keys, not {len(group)}.")
    values: dict[str, Any] = {}
    # The keys of a JSON object have no order: MySQL and many clients change it.
    for key, text in sorted(group.items()):
        try:
            values[key] = _parse_value(key, text)
        except BadValue as error:
            raise Invalid(f"{where}[{key!r}]: {error}") from None

    def with_prefix(prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): v for key, v in values.items() if key.startswith(prefix)}

    amounts, traits = with_prefix("resources:"), with_prefix("trait:")
    queries = [value for value in values.values() if isinstance(value, ImageQuery)]
    if not amounts:
        raise Invalid(f'{where}: a group needs an amount, such as "resources:GPU": "1".')
    if len(queries) > 1:
        raise Invalid(f"{where}: {queries[0]} and {queries[1]} both name a bitstream; keep one.")
    copies = values.get(COUNT, 1)
    if len(amounts) == 1 and (name := next(iter(amounts))) in CARD_CLASSES:
        copies, amounts = copies * amounts[name], {name: 1}
    parsed = Group(
        amounts,
        required=tuple(name for name, value in traits.items() if value == "required"),
        forbidden=tuple(name for name, value in traits.items() if value == "forbidden"),
        image=queries[0] if queries else None,
        target=values.get(ATTACH_TARGET),
        models=values.get(MODEL, ()),
        min_memory_mb=values.get(MIN_MEMORY),
        affinity=values.get(AFFINITY),
        number=number,
    )
    return parsed, copies


def _parse_value(key: str, text: str) -> object:
    """Return the value of one key of a group. Raise BadValue if the key or the value is wrong."""
    kind, _, name = key.partition(":")
    if kind == "resources":
        _check_class(name)
        return profile_values.parse_number(text, "an amount", MAX_UNITS)
    if kind == "trait":
        if not CUSTOM_NAME.fullmatch(name):
            hint = did_you_mean(f"trait:{name.upper()}" if _is_custom(name) else None)
            raise BadValue(f"a trait is CUSTOM_ followed by A-Z, 0-9 and _{hint}")
        if text not in TRAIT_VALUES:
            hint = did_you_mean(spelling.nearest(text, TRAIT_VALUES))
            raise BadValue(f"a trait is 'required' or 'forbidden', not {text!r}{hint}")
        return text
    if kind == "accel" and name in IMAGE_KEYS:
        if not text.strip():
            raise BadValue("the value is empty.")
        return ImageQuery(name, text.strip())
    if key in _PARSERS:
        return _PARSERS[key](text)
    if meant := _nearest_key(key):
        raise BadValue(f"unknown key{did_you_mean(meant)}")
    raise BadValue(f"unknown key; use resources:CLASS, trait:NAME, {', '.join(ACCEL_KEYS)}.")


def _parse_target(text: str) -> AttachTarget:
    if (target := AttachTarget.parse(text)) is None:
        hint = did_you_mean(spelling.nearest(text, map(str, AttachTarget)))
        raise BadValue(f"a target is 'VM' or 'container', not {text!r}{hint}")
    return target


_PARSERS: Mapping[str, Callable[[str], object]] = {
    COUNT: lambda text: profile_values.parse_number(text, "a count", MAX_GROUPS),
    MODEL: profile_values.parse_models,
    MIN_MEMORY: profile_values.parse_memory,
    AFFINITY: profile_values.parse_affinity,
    ATTACH_TARGET: _parse_target,
}
ACCEL_KEYS = (*_PARSERS, *(f"accel:{name}" for name in IMAGE_KEYS))


def is_class(name: str) -> bool:
    """Return whether a profile may ask for a resource class of this name."""
    return name in STANDARD_CLASSES or bool(CUSTOM_NAME.fullmatch(name))


def nearest_class(name: str) -> str | None:
    """Return the resource class that a wrong name probably stands for, or None."""
    if name.upper() in ("MIG", "PCI", "NIC"):
        return f"CUSTOM_{name.upper()}"
    return name.upper() if _is_custom(name) else spelling.nearest(name, STANDARD_CLASSES)


def _check_class(name: str) -> None:
    if name == os_resource_classes.VGPU_DISPLAY_HEAD:
        raise BadValue(f"{DISPLAY_HEADS_HINT}.")
    if not is_class(name):
        meant = nearest_class(name)
        raise BadValue(
            f"a resource class is {', '.join(STANDARD_CLASSES)}, or CUSTOM_ followed by "
            f"A-Z, 0-9 and _{did_you_mean(meant and f'resources:{meant}')}"
        )


def _is_custom(name: str) -> bool:
    """Return whether the name is a custom class's or trait's, but for its letter case."""
    return bool(CUSTOM_NAME.fullmatch(name.upper()))


def _nearest_key(key: str) -> str | None:
    """Return the key that an unknown one probably stands for, or None."""
    kind, _, name = key.rpartition(":")
    if prefix := spelling.nearest(kind, ("resources", "trait")):
        return f"{prefix}:{name.upper()}"
    if name.upper() in STANDARD_CLASSES:
        return f"resources:{name.upper()}"
    # Without `accel:`, which would make any two keys alike.
    by_name = {each.removeprefix("accel:"): each for each in ACCEL_KEYS} | _OTHER_KEY_NAMES
    meant = spelling.nearest(name, by_name)
    return by_name[meant] if meant else None
