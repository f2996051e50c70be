"""Reads durations, times and PCI addresses as people type them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import click

from accel.errors import Invalid
from accel.model.sharing.durations import format_duration, parse_duration


def seconds(text: str) -> int:
    """Read a duration, such as `8h`."""
    from accel.model.sharing.quota import MAX_DURATION

    try:
        found = parse_duration(text)
    except Invalid as error:
        raise click.BadParameter(str(error)) from error
    if found > MAX_DURATION:
        raise click.BadParameter(f"{text!r} is more than {format_duration(MAX_DURATION)}.")
    return found


def time_or_duration(typed: str) -> datetime | timedelta:
    """Read a month, a date or a time, in UTC unless it has an offset; or a duration."""
    text = typed.strip()
    with suppress(ValueError, OverflowError):
        whole = f"{text}-01" if re.fullmatch("[0-9]{4}-[0-9]{2}", text) else text
        time = datetime.fromisoformat(whole.upper())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    if not text.isdigit():  # A number alone could be a year, or seconds.
        with suppress(Invalid, OverflowError):
            return timedelta(seconds=parse_duration(text))
    forms = "2026-11, 2026-11-01, 2026-11-01T08:00+01:00 or 30d"
    raise click.BadParameter(f"{typed[:80]!r} is not a time or a duration; write it as {forms}.")


def past_time(typed: str) -> datetime:
    """Read a time, or a duration that says how long ago it was."""
    value = time_or_duration(typed)
    try:
        return value if isinstance(value, datetime) else datetime.now(UTC) - value
    except OverflowError as error:
        raise click.BadParameter(f"{typed!r} is too long ago.") from error


def matches_address(typed: str, address: str) -> bool:
    """Return whether the user typed this PCI address. As with lspci, domain 0000 is optional."""
    return typed.lower() in (address.lower(), address.removeprefix("0000:"))
