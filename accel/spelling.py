"""Finds the name that a misspelt one stands for, for "did you mean" hints."""

import re
from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher, get_close_matches

CUSTOM = "CUSTOM_"
MIN_SIMILARITY = 0.7

# A long run of letters is a word even beside a number (ARRIA10); a short one is part of it (L40S).
WORD = re.compile(r"[^\W\d_]{4,}|(?:\d+|[^\W\d_]{1,3}(?![^\W\d_]))+")
# A number, or a PCI id that happens to have no digit.
MODEL_NUMBER = re.compile(r"\d|^[A-F]{4}$")
LOOKALIKES = str.maketrans("OI", "01")


def nearest(typed: str, names: Iterable[str], min_similarity: float = MIN_SIMILARITY) -> str | None:
    """Return the name that is most like `typed`, ignoring case, or None if none is close."""
    by_key = {name.lower(): name for name in names}
    return next(iter(_rank(typed.lower(), by_key, min_similarity)), None)


def nearest_same_model(typed: str, names: Iterable[str]) -> str | None:
    """Like `nearest`, for names of hardware: never suggest another model, such as A100 for A10."""
    key = _without_prefix(typed)
    by_key = {_without_prefix(name): name for name in names}
    for name in _rank(key, by_key, MIN_SIMILARITY):
        if _differs_by_typos(key, _without_prefix(name)):
            return name
    return None


def _rank(key: str, by_key: Mapping[str, str], min_similarity: float) -> list[str]:
    """Return the names whose keys are close to `key`, the closest first."""
    close = get_close_matches(key, by_key, len(by_key) or 1, min_similarity)
    return [by_key[each] for each in close]


def _without_prefix(name: str) -> str:
    """Return the name in upper case without CUSTOM_, which would make any two names alike."""
    return name.upper().removeprefix(CUSTOM)


def _differs_by_typos(typed: str, name: str) -> bool:
    """Return whether each difference is a typo. A difference in a model's number never is."""
    ours, theirs = WORD.findall(typed), WORD.findall(name)
    for kind, start, end, first, last in SequenceMatcher(None, ours, theirs).get_opcodes():
        wrong, right = "".join(ours[start:end]), "".join(theirs[first:last])
        if wrong.translate(LOOKALIKES) == right.translate(LOOKALIKES):
            continue
        if any(map(MODEL_NUMBER.search, (*ours[start:end], *theirs[first:last]))):
            return False
        if kind == "replace":
            swapped = sorted(wrong) == sorted(right)
            if not swapped and SequenceMatcher(None, wrong, right).ratio() < MIN_SIMILARITY:
                return False
        # A further word at the end, or after a number, makes a variant: H100_NVL, 1G_10GB_ME.
        elif end == len(ours) or any(map(MODEL_NUMBER.search, ours[:start])):
            return False
    return True
