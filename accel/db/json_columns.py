"""JSON columns that are read as frozen records."""

import functools
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from accel import codec


class _Record(sa.TypeDecorator[Any]):
    impl = sa.Text
    cache_ok = True

    def __init__(self, kind: type, kept: int) -> None:
        super().__init__()
        self.kind, self.kept = kind, kept

    def result_processor(self, dialect: sa.Dialect, coltype: Any) -> Callable[[Any], Any]:
        return _parser(self.kind, self.kept)


@functools.cache
def _parser(kind: type, kept: int) -> Callable[[str | None], Any]:
    """Each bind reads all the VANs of its deployable, and most are as the last one found them."""
    return functools.lru_cache(kept)(lambda text: text and codec.from_json(kind, text))


def parsed(column: sa.Column[Any], kind: type, kept: int = 256) -> sa.Label[Any]:
    """For a SELECT. The last `kept` different values are not parsed again."""
    # Without the cast, PostgreSQL's driver would do the parsing.
    return sa.cast(column, _Record(kind, kept)).label(column.name)
