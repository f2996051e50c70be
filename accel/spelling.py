"""Finds the name that a misspelt one stands for, without taking one model for another."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches

CUSTOM = "CUSTOM_"
SIMILAR = 0.7

# A long run of letters is a word even beside a number (ARRIA10); a short one is part of it (L40S).
WORD = re.compile(r"[^\W\d_]{4,}|(?:\d+|[^\W\d_]{1,3}(?![^\W\d_]))+")
# A number, or a PCI id that happens to have no digit.
MODEL = re.compile(r"\d|^[A-F]{4}$")
LOOKALIKES = str.maketrans("OI", "01")


def nearest(typed: str, names: Iterable[str]) -> str | None:
    """The most similar of the names that `typed` could be a misspelling of."""
    named = {_bare(name): name for name in names}
    close = get_close_matches(_bare(typed), named, len(named) or 1, SIMILAR)
    return next((named[each] for each in close if _is_misspelling(_bare(typed), each)), None)


def _bare(name: str) -> str:
    """The prefix that all custom names share would make any two of them alike."""
    return name.upper().removeprefix(CUSTOM)


def _is_misspelling(typed: str, name: str) -> bool:
    """Whether each difference is a slip of the hand. In a model's number, none is."""
    ours, theirs = WORD.findall(typed), WORD.findall(name)
    for kind, start, end, first, last in SequenceMatcher(None, ours, theirs).get_opcodes():
        wrong, right = "".join(ours[start:end]), "".join(theirs[first:last])
        if wrong.translate(LOOKALIKES) == right.translate(LOOKALIKES):
            continue
        if any(map(MODEL.search, (*ours[start:end], *theirs[first:last]))):
            return False
        if kind == "replace":
            swapped = sorted(wrong) == sorted(right)
            if not swapped and SequenceMatcher(None, wrong, right).ratio() < SIMILAR:
                return False
        # A further word at the end, or after a number, makes a variant: H100_NVL, 1G_10GB_ME.
        elif end == len(ours) or any(map(MODEL.search, ours[:start])):
            return False
    return True
