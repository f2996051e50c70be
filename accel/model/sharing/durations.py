"""Durations as people write them, such as `8h` or `1d12h`."""

import re
from fractions import Fraction

from accel.errors import Invalid

SHOWN_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
UNITS = {
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
}
TERM = r"([0-9]{1,12}(?:\.[0-9]{1,6})?) *([A-Za-z]+) *"


def parse_duration(text: str) -> int:
    """Return the seconds in a duration, or raise Invalid. A number alone is in seconds."""
    spelt = f"{text.strip()}s" if text.strip().isdigit() else text.strip()
    terms = re.findall(TERM, spelt) if re.fullmatch(f"({TERM}){{1,5}}", spelt) else []
    # Elsewhere, a capital M stands for months.
    if not terms or any(unit == "M" or unit.lower() not in UNITS for _, unit in terms):
        raise Invalid(f"{text[:80]!r} is not a duration; write it as 90m, 8h, 1d12h or 2w.")
    seconds = sum(Fraction(amount) * UNITS[unit.lower()] for amount, unit in terms)
    if seconds < 1:
        raise Invalid(f"{text!r} is less than a second.")
    return round(seconds)


def format_duration(seconds: float) -> str:
    """Write a duration, to the second, as `parse_duration` reads it."""
    left, terms = round(seconds), []
    for unit, size in SHOWN_UNITS.items():
        amount, left = divmod(left, size)
        if amount:
            terms.append(f"{amount}{unit}")
    return "".join(terms) or "0s"
