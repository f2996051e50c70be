"""Replaces what identifies a machine in a capture: each value with the same stand-in throughout."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from accel import codec
from accel.agent.capture import ports
from accel.agent.capture.file import Capture

HOST_NAME = "captured-host"

HEX_IDENTIFIER = re.compile(
    r"(?<![0-9a-f])(?:"
    r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # A UUID
    r"|[0-9a-f]{2}(?::[0-9a-f]{2}){5,}"  # An Ethernet or InfiniBand address
    r"|[0-9a-f]{4}(?::[0-9a-f]{4}){3,}"  # An InfiniBand GUID or GID
    r"|(?<=enx)[0-9a-f]{12}"  # An interface that is named after its address
    r")(?![0-9a-f])",
    re.IGNORECASE,
)
SERIAL_NAMES = r"\w*serial(?:[ _]?num(?:ber)?)?|sn|wwid|eui(?:64)?|[nf]guid|sub(?:sys)?nqn"
SERIAL_NAME = re.compile(SERIAL_NAMES, re.IGNORECASE)
"""Of a sysfs attribute, or of a field in a port's record."""
LABELLED_SERIAL = re.compile(
    rf'(\b(?:{SERIAL_NAMES})"?[ \t]*[:=][ \t]*"?)([^"\n]*[^"\s])', re.IGNORECASE
)
"""In a tool's JSON or text, or in a file of /proc/driver."""
SHORTEST_SERIAL = 6
"""A shorter one is replaced only where it is labelled: elsewhere, "1" is just a number."""
FREE_TEXT = ("message", "stderr", "command")
KERNEL_PATHS = ("/sys/", "/dev/", "/proc/")


def redact(capture: Capture, host_names: Iterable[str]) -> Capture:
    """Return the capture with its serials, UUIDs, MAC addresses and host names replaced."""
    data = ports.to_data(capture)
    serials: dict[str, str] = {}

    def serial_stand_in(value: str) -> str:
        value = value.strip()
        return serials.setdefault(value, f"SERIAL{len(serials) + 1:04}") if value else value

    def redact_labelled_serials(field: str, text: str) -> str:
        if SERIAL_NAME.fullmatch(field):
            return serial_stand_in(text)
        return LABELLED_SERIAL.sub(lambda found: found[1] + serial_stand_in(found[2]), text)

    for call in data["calls"]:
        attribute = call["arguments"][0].rpartition("/")[2] if call["method"] == "read" else ""
        label = attribute or call["method"].split(".")[-1]
        call["result"] = _map_strings(call["result"], redact_labelled_serials, label)

    long_serials = _whole_word_pattern(each for each in serials if len(each) >= SHORTEST_SERIAL)
    identifiers = _number_identifiers(data)
    names = {form for name in host_names for form in (name, name.partition(".")[0])}
    any_name = _whole_word_pattern(names)
    full_name = _whole_word_pattern(name for name in names if "." in name)

    def redact_text(field: str, text: str) -> str:
        text = long_serials.sub(lambda found: serials.get(found[0], found[0]), text)
        text = HEX_IDENTIFIER.sub(lambda found: _stand_in(found[0], identifiers), text)
        # A host may be called "nvidia" or "H100", which the kernel and NVML say of other things.
        own_path = text.startswith("/") and not text.startswith(KERNEL_PATHS)
        return (any_name if field in FREE_TEXT or own_path else full_name).sub(HOST_NAME, text)

    return codec.load(Capture, _map_strings(data, redact_text))


def _number_identifiers(data: Any) -> dict[str, int]:
    """Return a number for each hex identifier in the data, by its digits.

    They are numbered in order, so that a directory's sorted names stay sorted. Those of all zeros
    or all ones mean "none", and get no number.
    """
    found = {
        _hex_digits(each) for text in _all_strings(data) for each in HEX_IDENTIFIER.findall(text)
    }
    real = (each for each in sorted(found) if set(each) not in ({"0"}, {"f"}))
    return {each: number for number, each in enumerate(real, 1)}


def _stand_in(identifier: str, numbers: dict[str, int]) -> str:
    """Return an identifier's number in the identifier's own format, since drivers parse it."""
    digits = _hex_digits(identifier)
    if digits not in numbers:
        return identifier
    new = iter(f"{numbers[digits]:0{len(digits)}}")
    return "".join(each if each in ":-" else next(new) for each in identifier)


def _hex_digits(identifier: str) -> str:
    return re.sub("[:-]", "", identifier).lower()


def _whole_word_pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the words, where it is not part of a longer word."""
    choices = "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True)))
    return re.compile(rf"(?<![A-Za-z0-9])(?:{choices or '(?!)'})(?![A-Za-z0-9])")


def _map_strings(data: Any, change: Callable[[str, str], str], field: str = "") -> Any:
    """Return JSON data with each string, keys included, replaced by `change(field name, text)`."""
    if isinstance(data, dict):
        return {change("", name): _map_strings(each, change, name) for name, each in data.items()}
    if isinstance(data, list):
        return [_map_strings(each, change, field) for each in data]
    return change(field, data) if isinstance(data, str) else data


def _all_strings(data: Any) -> Iterator[str]:
    """Yield each string in JSON data, keys included."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for each in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _all_strings(each)
