"""Parses allow-lists in the syntax of Nova's `[pci] device_spec`, which Cyborg shares."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from oslo_config import types
from oslo_utils import strutils

from accel import spelling
from accel.drivers.passthrough.candidates import PciCandidate

SELECTORS = ("address", "devname", "vendor_id", "product_id")
TAGS = ("physical_network", "managed", "keep_data")
KNOWN_TAGS = (*TAGS, "clear_action", "clear_strategy")
FIELDS = {"domain": 0xFFFFFFFF, "bus": 0xFF, "slot": 0x1F, "function": 7}
WIDTHS = {"domain": 4, "bus": 2, "slot": 2, "function": 1}


@dataclass(frozen=True)
class AllowlistEntry:
    """One JSON object of a `device_spec`: which functions it selects, and their tags."""

    vendor: str | None
    product: str | None
    address: tuple[re.Pattern[str], ...]
    """A pattern for each of the domain, bus, slot and function."""
    names_one: bool
    """True if the address is a single function's, so that it stands for its VFs too."""
    devname: str | None
    tags: Mapping[str, object]
    managed: bool
    keep_data: bool

    def matches(self, candidate: PciCandidate) -> bool:
        """Return whether the entry selects this function."""
        places = [candidate.address, *([candidate.pf] if candidate.pf and self.names_one else [])]
        return (
            self.vendor in (None, candidate.vendor)
            and self.product in (None, candidate.product)
            and any(map(self._matches_address, places))
            and (self.devname is None or self.devname in candidate.interfaces())
        )

    def tag(self, name: str) -> str | None:
        """Return a tag's value as text, or None if it is absent or empty."""
        return str(self.tags[name]) if self.tags.get(name) not in (None, "") else None

    def _matches_address(self, address: str) -> bool:
        # As in Nova, a regular expression is anchored at the start of its field only.
        return all(map(re.Pattern.match, self.address, re.split("[:.]", address)))


class AllowlistType(types.MultiString):
    """The oslo.config type of a `device_spec` line."""

    def __call__(self, value: object) -> str:
        parse(str(value))
        return str(value)


def first_match(lines: Iterable[str], candidate: PciCandidate) -> AllowlistEntry | None:
    """Return the first entry in an option's lines that selects the function, or None."""
    return next((each for line in lines for each in parse(line) if each.matches(candidate)), None)


def parse(line: str) -> list[AllowlistEntry]:
    """Parse one `device_spec` line, a JSON object or a list of them, or raise ValueError."""
    try:
        data = json.loads(line) if line.strip() else []
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{line[:200]!r} is not JSON: {error}") from None
    items = data if isinstance(data, list) else [data]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{line[:200]!r} is neither a JSON object nor a list of them")
    return [_parse_entry(item) for item in items]


def _parse_entry(item: Mapping[str, object]) -> AllowlistEntry:
    """Return the entry for one JSON object of a `device_spec`, or raise ValueError."""
    tags = {key: value for key, value in item.items() if key not in SELECTORS}
    # Nova takes any other key for a tag, so that a misspelt one opens every device to guests.
    for key in (key for key in tags if key not in KNOWN_TAGS):
        if near := spelling.nearest(key, SELECTORS + KNOWN_TAGS, min_similarity=0.75):
            raise ValueError(f"{key!r} is no key; is {near!r} meant?")
    address, devname = item.get("address"), item.get("devname")
    if not any(item.get(key) for key in SELECTORS):
        raise ValueError(f"an entry needs at least one of {', '.join(SELECTORS)}")
    if address and devname:
        raise ValueError("an entry takes address or devname, but not both")
    for key in ("devname", "physical_network"):
        if not isinstance(item.get(key), str | None):
            raise ValueError(f"{key} must be a string")
    patterns = (
        _patterns_from_object(address)
        if isinstance(address, dict)
        else _patterns_from_glob(address or "")
    )
    try:
        compiled = tuple(map(re.compile, patterns))
    except (re.error, OverflowError) as error:
        raise ValueError(f"address {address} has a bad regular expression: {error}") from None
    return AllowlistEntry(
        vendor=_parse_hex("vendor_id", item.get("vendor_id", "*"), 0xFFFF, 4),
        product=_parse_hex("product_id", item.get("product_id", "*"), 0xFFFF, 4),
        address=compiled,
        # A short address leaves the domain open, and still means one function.
        names_one=all(re.fullmatch(r"[0-9a-f]+\$?", each) for each in patterns[1:]),
        devname=str(devname) if devname else None,
        tags=tags,
        managed=_parse_flag(item, "managed", default=True),
        keep_data=_parse_flag(item, "keep_data", default=False),
    )


def _parse_flag(item: Mapping[str, object], key: str, *, default: bool) -> bool:
    """Return a yes-or-no tag's value. Nova reads `managed` with the same call."""
    value = item.get(key)
    try:
        return default if value is None else bool(strutils.bool_from_string(value, strict=True))
    except ValueError:
        raise ValueError(f"{key} must be yes or no, not {value!r:.200}") from None


def _patterns_from_object(address: Mapping[str, object]) -> list[str]:
    """Return the regular expression for each field of an address given as a JSON object."""
    if address.keys() - FIELDS or not all(isinstance(each, str) for each in address.values()):
        raise ValueError(f"an address object has strings for {', '.join(FIELDS)}, and no more")
    return [str(address.get(name, ".*")) for name in FIELDS]


def _patterns_from_glob(address: object) -> list[str]:
    """Return a regular expression for each field of `[[[domain]:]bus]:][slot][.[function]]`.

    A field may be `*`.
    """
    if not isinstance(address, str) or address.count(":") > 2:
        raise ValueError(f"{address!r} is not a PCI address such as 0000:3b:00.* or *:3b:00.1")
    place, _, function = address.partition(".")
    parts = ["", "", *place.split(":"), function][-4:]
    values = (
        _parse_hex(name, part.strip() or "*", FIELDS[name], WIDTHS[name])
        for name, part in zip(FIELDS, parts, strict=True)
    )
    return [f"{value}$" if value else ".*" for value in values]


def _parse_hex(name: str, value: object, limit: int, width: int) -> str | None:
    """Return a hex field, up to `limit`, padded to `width` digits; or None for `*`."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if text == "*":
        return None
    if not re.fullmatch("(0x)?[0-9a-f]{1,8}", text) or int(text, 16) > limit:
        raise ValueError(f"{name} {value!r} must be * or a string of hex digits, up to {limit:x}")
    return f"{int(text, 16):0{width}x}"
