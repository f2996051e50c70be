"""What the client raises."""

from collections.abc import Sequence


class ClientError(Exception):
    """Any failure of the client."""


class Unreachable(ClientError):
    """No answer came. The request may still have been carried out."""


class ApiError(ClientError):
    """The service answered with an error. Match on `code`, which is stable."""

    def __init__(self, message: str, status: int, code: str, reasons: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.reasons = tuple(reasons)


class BindError(ApiError):
    """A bind was refused (`code` is "refused") or failed on its host ("bind_failed").

    One that a quota forbids is a BindError too, with the code "over_quota".
    """
