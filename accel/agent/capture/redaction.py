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
    data = ports.to_data(capture)
    serials: dict[str, str] = {}

    def serial(value: str) -> str:
        value = value.strip()
        return serials.setdefault(value, f"SERIAL{len(serials) + 1:04}") if value else value

    def labelled(field: str, text: str) -> str:
        if SERIAL_NAME.fullmatch(field):
            return serial(text)
        return LABELLED_SERIAL.sub(lambda found: found[1] + serial(found[2]), text)

    for call in data["calls"]:
        attribute = call["arguments"][0].rpartition("/")[2] if call["method"] == "read" else ""
        call["result"] = _mapped(
            call["result"], labelled, attribute or call["method"].split(".")[-1]
        )

    long_serials = _words(each for each in serials if len(each) >= SHORTEST_SERIAL)
    identifiers = _numbered(data)
    names = {form for name in host_names for form in (name, name.partition(".")[0])}
    any_name, full_name = _words(names), _words(name for name in names if "." in name)

    def replaced(field: str, text: str) -> str:
        text = long_serials.sub(lambda found: serials.get(found[0], found[0]), text)
        text = HEX_IDENTIFIER.sub(lambda found: _stand_in(found[0], identifiers), text)
        # A host may be called "nvidia" or "H100", which the kernel and NVML say of other things.
        own_path = text.startswith("/") and not text.startswith(KERNEL_PATHS)
        return (any_name if field in FREE_TEXT or own_path else full_name).sub(HOST_NAME, text)

    return codec.load(Capture, _mapped(data, replaced))


def _numbered(data: Any) -> dict[str, int]:
    """In order, so that a directory's sorted names stay sorted. All zeros or ones mean "none"."""
    found = {_digits(each) for text in _texts(data) for each in HEX_IDENTIFIER.findall(text)}
    real = (each for each in sorted(found) if set(each) not in ({"0"}, {"f"}))
    return {each: number for number, each in enumerate(real, 1)}


def _stand_in(identifier: str, numbers: dict[str, int]) -> str:
    """Of the same shape, since drivers parse it."""
    digits = _digits(identifier)
    if digits not in numbers:
        return identifier
    new = iter(f"{numbers[digits]:0{len(digits)}}")
    return "".join(each if each in ":-" else next(new) for each in identifier)


def _digits(identifier: str) -> str:
    return re.sub("[:-]", "", identifier).lower()


def _words(words: Iterable[str]) -> re.Pattern[str]:
    """Matches any of them, where it is not part of a longer word."""
    choices = "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True)))
    return re.compile(rf"(?<![A-Za-z0-9])(?:{choices or '(?!)'})(?![A-Za-z0-9])")


def _mapped(data: Any, change: Callable[[str, str], str], field: str = "") -> Any:
    """With each string changed. `change` is also given the name of the field that holds it."""
    if isinstance(data, dict):
        return {change("", name): _mapped(each, change, name) for name, each in data.items()}
    if isinstance(data, list):
        return [_mapped(each, change, field) for each in data]
    return change(field, data) if isinstance(data, str) else data


def _texts(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for each in [*data, *data.values()] if isinstance(data, dict) else data:
            yield from _texts(each)
