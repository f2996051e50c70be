"""A profile as someone typed it, in the spelling that the API takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from accel.errors import Invalid

TARGET_KEY = "accel:attach_target"
TARGETS = {"vm": "VM", "container": "container"}

Pair = tuple[str, str, str]
"""A key, its value, and where it was written: the start of a message about it."""


@dataclass
class ProfileDraft:
    name: str | None = None
    description: str | None = None
    groups: list[dict[str, str]] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)
    """Where each field was written, by the name that the API's errors give it."""

    def add_group(self, pairs: Iterable[Pair], place: str = "") -> None:
        group: dict[str, str] = {}
        for written, value, where in pairs:
            key, value = _spelled(written, value)
            if key in group:
                raise Invalid(f"{where}{key!r} is given twice in one group.")
            group[key] = value
            self.places[_field(len(self.groups), key)] = where
        self.places[f"groups[{len(self.groups)}]"] = place
        self.groups.append(group)

    def set_container_target(self) -> None:
        """Set the attach target of every group."""
        for number, group in enumerate(self.groups):
            if (target := group.setdefault(TARGET_KEY, "container")) != "container":
                where = self.places.get(_field(number, TARGET_KEY), "")
                raise Invalid(f"{where}--for-container contradicts {TARGET_KEY}={target}.")

    def place(self, refusal: str) -> str:
        """Where the field that the API names was written."""
        named = [name for name in self.places if refusal.startswith(name)]
        return self.places[max(named, key=len)] if named else ""

    def pair(self, refusal: str) -> tuple[str, str] | None:
        """The key that the API names, with its value."""
        for number, group in enumerate(self.groups):
            for key, value in group.items():
                if refusal.startswith(_field(number, key)):
                    return key, value
        return None


def from_flags(
    resources: Sequence[str], traits: Sequence[str], images: Mapping[str, str | None]
) -> list[Pair]:
    pairs = [(f"accel:{key}", value, "") for key, value in images.items() if value is not None]
    if pairs and not resources:
        resources = ["FPGA"]
    flags = [("resources", each, "1") for each in resources]
    flags += [("trait", each, "required") for each in traits]
    return [_flag(*each) for each in flags] + pairs


def _flag(kind: str, text: str, default: str) -> Pair:
    name, equals, value = text.removeprefix(f"{kind}:").replace(":", "=").partition("=")
    return f"{kind}:{name}", value if equals else default, ""


def _field(group: int, key: str) -> str:
    return f"groups[{group}][{key!r}]"


def _spelled(key: str, value: str) -> tuple[str, str]:
    kind, colon, name = (part.strip() for part in key.lower().partition(":"))
    if kind in ("resources", "trait"):
        return f"{kind}{colon}{name.upper()}", value.strip().lower()
    value = value.strip()
    return f"{kind}{colon}{name}", TARGETS.get(
        value.lower(), value
    ) if name == "attach_target" else value
