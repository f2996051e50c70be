"""The exit statuses of `accel`, and the mapping from errors to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from accel.cli.output import say


class ExitStatus(IntEnum):
    """The exit statuses. Scripts rely on them, so a number never changes its meaning."""

    FAILED = 1
    USAGE = 2
    IN_PROGRESS = 3
    DRIFT = 4
    UNAVAILABLE = 5
    REFUSED = 6
    NOT_FOUND = 7
    DENIED = 8
    # What a shell reports for SIGINT and SIGPIPE.
    INTERRUPTED = 130
    CLOSED_PIPE = 141


BY_CODE = {
    **dict.fromkeys(("refused", "over_quota", "queue_full"), ExitStatus.REFUSED),
    "not_found": ExitStatus.NOT_FOUND,
}
BY_HTTP_STATUS = {
    **dict.fromkeys((400, 413, 414, 431), ExitStatus.FAILED),
    **dict.fromkeys((401, 403), ExitStatus.DENIED),
    **dict.fromkeys((429, 503), ExitStatus.UNAVAILABLE),
}
ROLE_ADVICE = "Your role may not do this. Ask an admin."
SELF_SERVICE_ADVICE = "An admin can allow it with `accel quota set PROJECT self_service=true`."


class CommandError(click.ClickException):
    """Ends the command with these lines on stderr, and this exit status."""

    def __init__(self, *lines: str, status: ExitStatus = ExitStatus.FAILED) -> None:
        super().__init__(lines[0])
        self.exit_code = status  # type: ignore[misc]
        self._rest = lines[1:]

    def show(self, file: object = None) -> None:
        say(f"Error: {self.message}", *self._rest, *getattr(self, "__notes__", ()), err=True)


@contextmanager
def note_if_outcome_unknown(note: str) -> Iterator[None]:
    """Add the note to an error that leaves it unknown whether the request took effect."""
    from accel.client import ApiError, Unreachable

    try:
        yield
    except (KeyboardInterrupt, Unreachable, ApiError) as error:
        if not isinstance(error, ApiError) or error.code in ("", "unconfirmed"):
            error.add_note(note)
        raise


def as_command_error(error: Exception) -> CommandError | None:
    """Convert an error for display, or return None if it is not meant for the user."""
    from accel.client import ClientError, environment
    from accel.errors import AccelError
    from accel.hypervisor import HypervisorError

    if not isinstance(error, AccelError | ClientError | HypervisorError | OSError):
        return None
    lines = [str(error)]
    if isinstance(error, ClientError) and (advice := environment.advice_for(error)):
        lines.append(advice)
    if isinstance(error, ClientError) and str(error).startswith("Policy does not allow"):
        lines.append(SELF_SERVICE_ADVICE if "self_service" in str(error) else ROLE_ADVICE)
    return CommandError(*lines, *getattr(error, "__notes__", ()), status=_exit_status(error))


def _exit_status(error: Exception) -> ExitStatus:
    from accel.client import ApiError, Unreachable

    if isinstance(error, Unreachable):
        return ExitStatus.UNAVAILABLE
    if not isinstance(error, ApiError):
        return ExitStatus.FAILED
    # A reply with no code is not accel's own: a proxy's, say, or another service's.
    otherwise = BY_CODE.get(error.code, ExitStatus.FAILED) if error.code else ExitStatus.UNAVAILABLE
    return BY_HTTP_STATUS.get(error.status, otherwise)
