"""Turns records into JSON data and back. Readers ignore fields that they do not know."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def dump(record: object) -> Any:
    """Return the record as JSON-compatible dicts, lists and scalars."""
    return _adapter(type(record)).dump_python(record, mode="json")


def load(kind: type[T], data: object) -> T:
    """Build a record of this type from JSON-compatible data, validating it."""
    record: T = _adapter(kind).validate_python(data)
    return record


def to_json(record: object) -> bytes:
    return _adapter(type(record)).dump_json(record)


def from_json(kind: type[T], text: bytes | str) -> T:
    record: T = _adapter(kind).validate_json(text)
    return record


def coerce(kind: type[T], record: object) -> T:
    """Validate a record by a round trip through JSON, as if another service had received it.

    It is for records from code that may ignore the types of their fields.
    """
    return from_json(kind, _adapter(kind).dump_json(record, warnings=False))
