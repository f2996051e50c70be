"""What every reply gets: Cyborg's error shape, the version headers and a line in the log."""

import json
from collections.abc import Callable
from typing import Any

import webob
import webob.exc
from oslo_context.context import RequestContext
from oslo_log import log
from pecan.hooks import PecanHook

from accel.api import microversions
from accel.errors import AccelError, Invalid

LOG = log.getLogger(__name__)
MAX_MESSAGE = 8000
RETRY = {"Retry-After": "1"}


class ReplyHook(PecanHook):  # type: ignore[misc]
    def on_route(self, state: Any) -> None:
        # Or the log would show the last caller that this thread served.
        RequestContext(request_id=state.request.environ.get("openstack.request_id"))

    def on_error(self, state: Any, error: Exception) -> webob.Response:
        if isinstance(error, webob.exc.WSGIHTTPException):
            response = _error(error.code, error.title.lower().replace(" ", "_"), error.detail)
            response.allow = error.allow
            return response
        if isinstance(error, UnicodeDecodeError) and "ctx" not in state.request.context:
            error = Invalid("The path or the query is not UTF-8.")
        known = error if isinstance(error, AccelError) else log_internal_error(error)
        ctx = state.request.context.get("ctx")
        return error_response(known, ctx.redact_processes if ctx else str)

    def after(self, state: Any) -> None:
        ctx, environ = state.request.context.get("ctx"), state.request.environ
        state.response.headers.update(
            microversions.response_headers(ctx.version if ctx else microversions.MINIMUM)
        )
        if state.response.status_int == 202:
            state.response.headers.update(RETRY)
        target = environ.get("PATH_INFO", "") + (
            f"?{q}" if (q := environ.get("QUERY_STRING")) else ""
        )
        LOG.info("%r: %d", f"{state.request.method} {target[:500]}", state.response.status_int)


def log_internal_error(error: Exception) -> AccelError:
    LOG.error("A request failed", exc_info=error)
    return AccelError("accel failed; its log has the cause, under this request's id.")


def error_response(error: AccelError, shown: Callable[[str], str] = str) -> webob.Response:
    return _error(error.status, error.code, shown(str(error)), tuple(map(shown, error.reasons)))


def _error(status: int, code: str, message: str, reasons: tuple[str, ...] = ()) -> webob.Response:
    fault = {
        "faultcode": "Client" if status < 500 else "Server",
        "faultstring": message[:MAX_MESSAGE],
        "debuginfo": None,
    }
    body = {"error_message": json.dumps(fault), "code": code, "reasons": reasons}
    headers = RETRY if status in (429, 503) else {}
    response = webob.Response(json_body=body, status=status)
    response.headers.update(headers)
    return response
