"""A project's quota: its keys, what each counts, and the values that they take."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from accel import spelling
from accel.errors import Invalid
from accel.model import profile_values, profiles
from accel.model.profile_values import BadValue, did_you_mean
from accel.model.scheduling import matching

CARDS = "cards"
MAX_DURATION_KEY = "max_duration"
SELF_SERVICE = "self_service"
MAX_LIMITS = 64
MAX_AMOUNT = 10**9
MAX_DURATION = 10 * 365 * 86400
"""Of any lease or wait, in seconds."""

Value = bool | int | float


@dataclass(frozen=True)
class Units:
    """Some units of one class, on cards of one model."""

    resource_class: str
    model: str
    """The cards' product name."""
    cards: float
    """The sum of their shares of a card. It is 0 for NICs, drives and CPUs."""
    count: int = 1

    def amount(self, key: str) -> float:
        """Return how much they count against a limit with this key."""
        kind, _, models = key.partition(":")
        if kind != CARDS:
            return self.count if self.resource_class in matching.classes_serving(key) else 0
        wanted = tuple(models.split(",")) if models else ()
        return 0 if matching.model_choice(wanted, self.model) is None else self.cards


@dataclass(frozen=True)
class Quota:
    """What a project may hold, for how long, and whether its members may bind."""

    limits: Mapping[str, float] = field(default_factory=dict)
    """By key: a resource class, `cards` or `cards:MODEL`."""
    max_duration: int | None = None
    """The longest lease, in seconds."""
    self_service: bool = False

    def values(self) -> dict[str, Value]:
        """Return the keys that are set, as users write them."""
        limits = {key: plain_number(self.limits[key]) for key in sorted(self.limits)}
        others = {MAX_DURATION_KEY: self.max_duration, SELF_SERVICE: self.self_service}
        return limits | {key: value for key, value in others.items() if value}

    def unmatched_keys(self, offered: Collection[Units]) -> list[str]:
        """Return the keys with a class or a model that none of these kinds of unit has."""

        def parts(key: str) -> list[str]:
            kind, colon, models = key.partition(":")
            return [f"{kind}{colon}{model}" for model in models.split(",")]

        def is_matched(key: str) -> bool:
            return all(any(units.amount(part) for units in offered) for part in parts(key))

        return [key for key in sorted(self.limits) if key != CARDS and not is_matched(key)]

    def with_changes(self, changes: Mapping[str, object]) -> "Quota":
        """Return the quota with these keys set, or removed if their value is None.

        Raise Invalid, naming the key, if a key or a value is wrong.
        """
        values: dict[str, Any] = self.values()
        changed: dict[object, str] = {}
        for text, value in changes.items():
            try:
                key = _parse_key(text)
                if changed.setdefault(_identity(key), text) != text:
                    raise BadValue(f"it is the same key as {changed[_identity(key)]!r}.")
                values = {k: v for k, v in values.items() if _identity(k) != _identity(key)}
                if value is not None:
                    values[key] = _check_value(key, value)
            except BadValue as error:
                raise Invalid(f"limits[{text!r}]: {error}") from None
        duration, self_service = values.pop(MAX_DURATION_KEY, None), values.pop(SELF_SERVICE, False)
        if len(values) > MAX_LIMITS:
            raise Invalid(f"limits: a quota may have {MAX_LIMITS} limits, not {len(values)}.")
        return Quota(values, duration, self_service)


def plain_number(amount: float, digits: int | None = None) -> int | float:
    """Return an amount as it is shown: rounded if `digits` is given, and 4 in place of 4.0."""
    rounded = amount if digits is None else round(amount, digits)
    return int(rounded) if rounded == int(rounded) else rounded


def _parse_key(text: str) -> str:
    """Return a key in the form in which it is stored, or raise BadValue."""
    kind, colon, models = text.partition(":")
    if kind == CARDS and colon:
        return f"{CARDS}:{','.join(profile_values.parse_models(models))}"
    if text in (CARDS, MAX_DURATION_KEY, SELF_SERVICE) or profiles.is_class(text):
        return text
    raise BadValue(
        f"a key is a resource class such as PGPU or CUSTOM_MIG, {CARDS}, {CARDS}:MODEL, "
        f"{MAX_DURATION_KEY} or {SELF_SERVICE}{did_you_mean(_nearest_key(text))}"
    )


def _nearest_key(text: str) -> str | None:
    """Return the key that an unknown one probably stands for, or None."""
    kind, colon, name = text.partition(":")
    if kind == "resources":
        return profiles.nearest_class(name)
    if colon:
        return f"{CARDS}:{name}" if name else spelling.nearest(kind, [CARDS])
    meant = spelling.nearest(text, (CARDS, MAX_DURATION_KEY, SELF_SERVICE))
    meant = meant or profiles.nearest_class(text)
    return meant or (f"{CARDS}:{text}" if any(map(str.isdigit, text)) else None)


def _identity(key: str) -> object:
    """Return what all the spellings of a key have in common, such as `cards:h100`'s."""
    kind, _, models = key.partition(":")
    return kind, frozenset(map(profile_values.split_name, models.split(",")))


def _check_value(key: str, value: Any) -> Value:
    """Return a key's value, or raise BadValue if it has the wrong type or is out of range."""
    is_number = type(value) in (int, float)
    if key == SELF_SERVICE:
        form, is_valid = "it is true or false", type(value) is bool
    elif key == MAX_DURATION_KEY:
        form = f"it is a whole number of seconds from 1 to {MAX_DURATION}"
        is_valid = is_number and 1 <= value <= MAX_DURATION and value == int(value)
    else:
        is_whole = not key.startswith(CARDS)
        form = f"a limit is a {'whole ' * is_whole}number from 0 to {MAX_AMOUNT}"
        is_valid = is_number and 0 <= value <= MAX_AMOUNT and not (is_whole and value % 1)
    if not is_valid:
        advice = "; for no limit, remove the key" if value in (-1, 0, "unlimited") else ""
        raise BadValue(f"{form}, not {value!r:.80}{advice if key != SELF_SERVICE else ''}.")
    return plain_number(value) if is_number else bool(value)
