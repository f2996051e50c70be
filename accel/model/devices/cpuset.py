"""Sets of CPUs, written as the kernel writes them: `0-3,8`."""

import re
from collections.abc import Iterable
from itertools import groupby

_ITEM = re.compile(r"(\^?)\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?")


def parse(text: str) -> frozenset[int]:
    """Return the CPUs in a list such as `0-3,8`. Raise ValueError if it is malformed.

    As in libvirt and Nova, `^5` leaves one out.
    """
    given: set[int] = set()
    left_out: set[int] = set()
    for item in filter(None, map(str.strip, text.split(","))):
        found = _ITEM.fullmatch(item)
        span = range(int(found[2]), int(found[3] or found[2]) + 1) if found else ()
        if not (found and span):
            raise ValueError(f"{item[:40]!r} is neither a CPU's number nor a range such as 4-7")
        (left_out if found[1] else given).update(span)
    return frozenset(given - left_out)


def to_text(cpus: Iterable[int]) -> str:
    """Return the CPUs as a list with ranges, such as `0-3,8`."""
    # Within a run of consecutive CPUs, a CPU's number less its index is constant.
    runs = groupby(enumerate(sorted(set(cpus))), lambda pair: pair[1] - pair[0])
    spans = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def describe(cpus: Iterable[int]) -> str:
    """Return "CPU 3" or "CPUs 0-3,8", for a message."""
    listed = to_text(cpus)
    return f"CPU {listed}" if listed.isdecimal() else f"CPUs {listed}"
