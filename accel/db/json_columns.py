"""Reads JSON columns as typed records, with a cache."""

import functools
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from accel import codec


class _Record(sa.TypeDecorator[Any]):
    """A column type that parses JSON text into a `kind`."""

    impl = sa.Text
    cache_ok = True

    def __init__(self, kind: type, kept: int) -> None:
        super().__init__()
        self.kind, self.kept = kind, kept

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Callable[[Any], Any]:
        return _parser(self.kind, self.kept)


@functools.cache
def _parser(kind: type, kept: int) -> Callable[[str | None], Any]:
    """Return a parser that remembers its last `kept` results.

    Each bind reads all the VANs of its deployable, and most are as the last bind found them.
    """
    return functools.lru_cache(kept)(lambda text: text and codec.from_json(kind, text))


def parsed(column: sa.Column[Any], kind: type, kept: int = 256) -> sa.Label[Any]:
    """Return a JSON column for a SELECT, so that its rows have it as a `kind`, or None.

    The last `kept` different values are cached and shared, so a reader must not change them.
    """
    # Without the cast, PostgreSQL's driver would do the parsing.
    return sa.cast(column, _Record(kind, kept)).label(column.name)
