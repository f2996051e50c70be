"""When a request that a busy service has turned away may be sent again."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from accel.client.errors import ApiError

BUSY = (429, 503)
NOTHING_STORED = ("overloaded", "too_many_waiting", "unavailable")
UNCONFIRMED = "unconfirmed"


def retry_delay(
    error: ApiError, headers: Mapping[str, str], wait: float, *, repeatable: bool
) -> float | None:
    """Seconds to let pass, or None if it must not be repeated. It has `wait` seconds left."""
    asked = headers.get("Retry-After", "")
    if error.status not in BUSY or not re.fullmatch("[0-9]{1,9}", asked):
        return None
    if not repeatable and error.code not in NOTHING_STORED:
        return None
    seconds = max(1, int(asked))
    # Once its wait is over, it asks without one, for which there is always room.
    return min(seconds, wait or seconds) if error.code == "too_many_waiting" else seconds


def error_to_raise(errors: Sequence[ApiError]) -> ApiError:
    """A later attempt that did nothing does not remove the doubt about an earlier one."""
    doubts = [error for error in errors if error.code == UNCONFIRMED]
    return doubts[0] if doubts and errors[-1].status in BUSY else errors[-1]


@contextmanager
def after_stored_write(what: str) -> Iterator[None]:
    """Keep a failure to read the outcome from passing for a refusal."""
    try:
        yield
    except ApiError as error:
        if error.status not in BUSY:
            raise
        message = f"{what} is stored, but how it ended cannot be read: {error}"
        raise ApiError(message, error.status, UNCONFIRMED) from error
