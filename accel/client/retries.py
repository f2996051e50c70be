"""Decides whether, and when, to repeat a request that a busy service has turned away."""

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
    """Return the seconds to sleep before repeating a request, or None if it must not be.

    `wait` is what is left of the time that the caller asked to wait for its bind.
    """
    asked = headers.get("Retry-After", "")
    if error.status not in BUSY or not re.fullmatch("[0-9]{1,9}", asked):
        return None
    if not repeatable and error.code not in NOTHING_STORED:
        return None
    seconds = max(1, int(asked))
    if error.code == "too_many_waiting" and wait:
        # Once `wait` is over the request is sent without it, and then needs no wait slot.
        return min(seconds, wait)
    return seconds


def error_to_raise(errors: Sequence[ApiError]) -> ApiError:
    """Choose which attempt's error to raise: the last, unless an earlier one may be stored.

    A later attempt that did nothing does not remove the doubt about an `unconfirmed` one.
    """
    unconfirmed = [error for error in errors if error.code == UNCONFIRMED]
    return unconfirmed[0] if unconfirmed and errors[-1].status in BUSY else errors[-1]


@contextmanager
def after_stored_write(what: str) -> Iterator[None]:
    """Turn a 429 or 503 in the block into an `unconfirmed` error that names `what`.

    The block reads the outcome of a stored write, so its failure must not pass for a refusal.
    """
    try:
        yield
    except ApiError as error:
        if error.status not in BUSY:
            raise
        message = f"{what} is stored, but how it ended cannot be read: {error}"
        raise ApiError(message, error.status, UNCONFIRMED) from error
