"""Turns errors into HTTP responses, in Cyborg's shape."""

import json
from collections.abc import Callable

import webob
import webob.exc
from oslo_log import log

from accel.api import replies
from accel.errors import AccelError
from accel.ledger.projects import tokens

LOG = log.getLogger(__name__)
MAX_MESSAGE = 8000
RETRY_AFTER = {"Retry-After": "1"}


def log_internal_error(error: Exception) -> AccelError:
    """Log an unexpected exception, and return a 500 error that reveals nothing of it."""
    LOG.error("A request failed", exc_info=error)
    return AccelError("accel failed; its log has the cause, under this request's id.")


def error_response(error: AccelError, redact: Callable[[str], str] = str) -> webob.Response:
    """Build the response for an error, passing its message and reasons through `redact`."""
    reasons = [redact(reason) for reason in error.reasons]
    return _build_response(error.status, error.code, redact(str(error)), reasons)


def http_error_response(error: webob.exc.WSGIHTTPException) -> webob.Response:
    """Rebuild one of WebOb's own errors, such as a 405, in the same shape as accel's."""
    response = _build_response(error.code, error.title.lower().replace(" ", "_"), error.detail, [])
    response.allow = error.allow
    return response


def _build_response(status: int, code: str, message: str, reasons: list[str]) -> webob.Response:
    fault = {
        "faultcode": "Client" if status < 500 else "Server",
        "faultstring": tokens.redact(message)[:MAX_MESSAGE],
        "debuginfo": None,
    }
    body: replies.Error = {"error_message": json.dumps(fault), "code": code, "reasons": reasons}
    response = webob.Response(json_body=body, status=status)
    if status in (429, 503):
        response.headers.update(RETRY_AFTER)
    return response
