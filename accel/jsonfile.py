"""Reads JSON files that users supply. Errors are ValueErrors that give the cause in plain words."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

UNKNOWN_KEY = ("unexpected_keyword_argument", "extra_forbidden")
"""The types of pydantic's errors for a key that a record does not have."""


def read(path: Path, limit_mb: int) -> Any:
    """Parse a JSON file. Raise ValueError if it is unreadable, too large or malformed."""
    try:
        with path.open("rb") as file:
            data = file.read((limit_mb << 20) + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from error
    if len(data) > limit_mb << 20:
        raise ValueError(f"it is larger than {limit_mb} MiB, the limit")
    try:
        return json.loads(data, object_pairs_hook=_reject_repeated_keys)
    except UnicodeDecodeError as error:
        raise ValueError("it is not UTF-8 text") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty") from error
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        why = "it is cut short" if cut else f"it is not JSON: {error.msg}"
        raise ValueError(f"{why} (line {error.lineno}, column {error.colno})") from error


def describe_error(error: ValueError) -> str:
    """Return the error on one line. Of pydantic's, that is the first mistake and its place."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])
    unknown = first["type"] in UNKNOWN_KEY
    why = "there is no such key" if unknown else first["msg"].removeprefix("Value error, ")
    return f"{place.removeprefix('.')}: {why}" if place else why


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found
