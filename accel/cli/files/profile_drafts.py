"""A profile as the user wrote it, normalised for the API, with the location of each field."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from accel.errors import Invalid

TARGET_KEY = "accel:attach_target"
MODEL_KEY = "accel:model"
TARGETS = {"vm": "VM", "container": "container"}
IMPLIED_CLASSES = {
    "function_name": "FPGA",
    "bitstream_id": "FPGA",
    "min_memory": "GPU",
    "model": "PGPU",
}
"""Without --resource, the first of these keys that the flags give decides the class."""

Pair = tuple[str, str, str]
"""A key, its value, and its location: a prefix for messages, such as "FILE, line 3: "."""


@dataclass
class ProfileDraft:
    name: str | None = None
    description: str | None = None
    groups: list[dict[str, str]] = field(default_factory=list)
    locations: dict[str, str] = field(default_factory=dict)
    """Where each field was written, by the name that the API's errors give it."""

    def add_group(self, pairs: Iterable[Pair], location: str = "") -> None:
        """Append a group, normalising its keys and values. Raise Invalid for a repeated key."""
        group: dict[str, str] = {}
        for written, value, where in pairs:
            key, value = _normalize(written, value)
            if key in group:
                raise Invalid(f"{where}{key!r} is given twice in one group.")
            group[key] = value
            self.locations[_api_field_name(len(self.groups), key)] = where
        self.locations[f"groups[{len(self.groups)}]"] = location
        self.groups.append(group)

    def set_in_every_group(self, flag: str, key: str, value: str) -> None:
        """Give every group a flag's key. Raise Invalid if one has another value for it."""
        key, value = _normalize(key, value)
        for number, group in enumerate(self.groups):
            if (other := group.setdefault(key, value)) != value:
                where = self.locations.get(_api_field_name(number, key), "")
                raise Invalid(f"{where}{flag} contradicts {key}={other}.")

    def location_of(self, refusal: str) -> str:
        """Return where the field that the API's error message names was written."""
        return find_location(self.locations, refusal)

    def key_named_in(self, refusal: str) -> str | None:
        """Return the key that the API's error message names."""
        for number, group in enumerate(self.groups):
            for key in group:
                if refusal.startswith(_api_field_name(number, key)):
                    return key
        return None


def find_location(locations: Mapping[str, str], refusal: str) -> str:
    """Return the location of the longest field name with which an error message begins."""
    named = [name for name in locations if refusal.startswith(name)]
    return locations[max(named, key=len)] if named else ""


def from_flags(
    resources: Sequence[str], traits: Sequence[str], values: Mapping[str, str | None]
) -> list[Pair]:
    """Return the pairs of the one group that the flags describe. `values` has `accel:` keys."""
    given = {key: value for key, value in values.items() if value is not None}
    pairs = [(f"accel:{key}", value, "") for key, value in given.items()]
    if not resources:
        resources = [name for key, name in IMPLIED_CLASSES.items() if key in given][:1]
    flags = [("resources", each, "1") for each in resources]
    flags += [("trait", each, "required") for each in traits]
    return [_parse_flag(*each) for each in flags] + pairs


def _parse_flag(kind: str, text: str, default: str) -> Pair:
    """Turn `NAME[=VALUE]` into a pair whose key is `KIND:NAME`."""
    name, equals, value = text.removeprefix(f"{kind}:").replace(":", "=").partition("=")
    return f"{kind}:{name}", value if equals else default, ""


def _api_field_name(group: int, key: str) -> str:
    """Return the name by which the API's errors refer to one key of a group."""
    return f"groups[{group}][{key!r}]"


def _normalize(key: str, value: str) -> tuple[str, str]:
    """Return the key and value in the letter case that the API takes."""
    kind, colon, name = (part.strip() for part in key.lower().partition(":"))
    if kind in ("resources", "trait"):
        return f"{kind}{colon}{name.upper()}", value.strip().lower()
    value = value.strip()
    if name == "attach_target":
        value = TARGETS.get(value.lower(), value)
    elif name == "affinity":
        value = value.lower()
    return f"{kind}{colon}{name}", value
