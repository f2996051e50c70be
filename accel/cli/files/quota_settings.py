"""Reads a quota's keys and values as people write them, in a file or on the command line."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import TYPE_CHECKING

from accel.cli.suggestions import ProfileSpellChecker, model_warnings
from accel.errors import Invalid
from accel.model.sharing.durations import parse_duration

if TYPE_CHECKING:
    from accel.client import Client

SWITCH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
AMOUNT = r"[0-9]{1,18}(/[0-9]{1,18})?|[0-9]{0,18}\.[0-9]{1,18}"


def normalize_key(typed: str) -> str:
    """Return a key in the letter case that the API takes. An unknown one stays as it is."""
    from accel.model.profiles import is_class

    name, colon, model = typed.partition(":")
    plain = name.lower().replace("-", "_")
    if plain in ("cards", "max_duration", "self_service"):
        return f"{plain}{colon}{model}"
    return typed.upper() if is_class(typed.upper()) else typed


def parse_value(key: str, text: str) -> float | None:
    """Return a key's value, or None for no limit. Raise Invalid if it has the wrong form."""
    if text.lower() in ("none", "unlimited"):
        return None
    if key == "max_duration":
        return parse_duration(text)
    if key == "self_service":
        if text.lower() not in SWITCH:
            raise Invalid(f"{text!r} is neither true nor false.")
        return SWITCH[text.lower()]
    if re.fullmatch(AMOUNT, text):
        with suppress(ZeroDivisionError):
            amount = Fraction(text)
            return int(amount) if amount.denominator == 1 else float(amount)
    raise Invalid(f"{text!r} is not an amount, such as 4, 1.5 or 3/7.")


def list_warnings(client: "Client", keys: Sequence[str]) -> list[str]:
    """Warn of a model or a custom class that the fleet lacks, as a misspelt key limits nothing."""
    models = [key.removeprefix("cards:") for key in keys if key.startswith("cards:")]
    warnings = list(model_warnings(client, models))
    if classes := [f"resources:{key}" for key in keys if key.startswith("CUSTOM_")]:
        warnings += ProfileSpellChecker(client).warnings(classes)
    return warnings
