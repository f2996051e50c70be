"""Errors whose message is meant for the person who caused them."""

from collections.abc import Sequence


def escape_unprintable(text: str) -> str:
    """Escape line breaks and control characters, so that text is safe in a log or a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class AccelError(Exception):
    """Base class of accel's errors. A `code` is stable, and never reused for another meaning."""

    status = 500
    code = "internal"

    def __init__(self, message: str, reasons: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.reasons = tuple(reasons)


class Invalid(AccelError):
    status = 400
    code = "invalid"


class AlreadyBound(Invalid):
    """The instance has requests from an earlier PATCH."""


class Unauthorized(AccelError):
    status = 401
    code = "unauthorized"


class Forbidden(AccelError):
    status = 403
    code = "forbidden"


class NotFound(AccelError):
    status = 404
    code = "not_found"


class NotAcceptable(AccelError):
    status = 406
    code = "not_acceptable"


class Conflict(AccelError):
    status = 409
    code = "conflict"


class Refused(Conflict):
    """No device can serve the request as things stand."""

    code = "refused"

    def __init__(self, message: str, reasons: Sequence[str] = (), cause: int = 0) -> None:
        """`cause` is the `fit.Cause` of the device that came nearest, if devices were the cause."""
        super().__init__(message, reasons)
        self.cause = cause


class LacksTraits(Refused):
    """The device is of the right class, but no offer has the traits."""


class NoRoom(Refused):
    """The device is of the right kind, but what it holds leaves no room."""


class OverQuota(Conflict):
    """The claim would take its project past its quota."""

    code = "over_quota"

    def __init__(self, message: str, reasons: Sequence[str] = (), project: str = "") -> None:
        super().__init__(message, reasons)
        self.project = project


class Attached(Conflict):
    """A guest has the VAN."""

    code = "attached"


class Released(Conflict):
    """The binding with this UUID has been released, and a UUID cannot be used again."""

    code = "released"


class BindFailed(Conflict):
    code = "bind_failed"


class TooLarge(AccelError):
    status = 413
    code = "too_large"


class Unresolved(AccelError):
    status = 423
    code = "unresolved"


class TooManyWaiting(AccelError):
    status = 429
    code = "too_many_waiting"


class Unavailable(AccelError):
    status = 503
    code = "unavailable"


class Overloaded(Unavailable):
    """The request was not begun, so it is safe to send again."""

    code = "overloaded"


class StillReleasing(Overloaded):
    """The claim is within its quota only if units that have just been released are unused."""


class Unconfirmed(Unavailable):
    """The outcome is unknown: the change may have been stored."""

    code = "unconfirmed"


class BadConfiguration(AccelError):
    code = "bad_configuration"
