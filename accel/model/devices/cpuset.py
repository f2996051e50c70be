"""Sets of CPUs, written as the kernel writes them: `0-3,8`."""

import re
from collections.abc import Iterable
from itertools import groupby

_ITEM = re.compile(r"(\^?)\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?")


def parse(text: str) -> frozenset[int]:
    """As in libvirt and Nova, `^5` leaves one out. Raises ValueError."""
    given: set[int] = set()
    left_out: set[int] = set()
    for item in filter(None, map(str.strip, text.split(","))):
        found = _ITEM.fullmatch(item)
        if not (found and (span := range(int(found[2]), int(found[3] or found[2]) + 1))):
            raise ValueError(f"{item[:40]!r} is neither a CPU's number nor a range such as 4-7")
        (left_out if found[1] else given).update(span)
    return frozenset(given - left_out)


def to_text(cpus: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(cpus))), lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def describe(cpus: Iterable[int]) -> str:
    """For a message."""
    listed = to_text(cpus)
    return f"CPU {listed}" if listed.isdecimal() else f"CPUs {listed}"
