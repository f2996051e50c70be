"""Between a request that has been read whole and the WSGI application."""

import io
import re
import sys
from urllib.parse import unquote_to_bytes
from wsgiref.types import WSGIApplication, WSGIEnvironment

import webob
from tornado import httputil

from accel.api.error_replies import error_response, log_internal_error
from accel.errors import Invalid, TooLarge

MAX_HEADERS = 64 * 1024


def environ(
    line: httputil.RequestStartLine, headers: httputil.HTTPHeaders, body: bytes
) -> WSGIEnvironment:
    if len(line.path) + sum(len(k) + len(v) + 4 for k, v in headers.get_all()) > MAX_HEADERS:
        raise TooLarge(f"The URL and headers are larger than the limit of {MAX_HEADERS} bytes.")
    if not line.path.startswith("/"):
        raise Invalid("The request's target must start with /.")
    path, _, query = line.path.partition("?")
    # A slash that is part of a name stays quoted, or `a%2F` would name `a`.
    parts = (unquote_to_bytes(part) for part in re.split(b"(?i)%2F", path.encode("latin-1")))
    # In WSGI a name with an underscore could pass for one that a proxy has vouched for.
    given = {
        f"HTTP_{name.upper().replace('-', '_')}": value
        for name, value in headers.items()
        if "_" not in name and name not in ("Content-Length", "Content-Type", "Transfer-Encoding")
    }
    return given | {
        "REQUEST_METHOD": line.method,
        "SCRIPT_NAME": "",
        "PATH_INFO": b"%2F".join(parts).decode("latin-1"),
        "QUERY_STRING": query,
        "SERVER_PROTOCOL": line.version,
        "CONTENT_TYPE": headers.get("Content-Type", ""),
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.version": (1, 0),
        "wsgi.input": io.BytesIO(body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
    }


def run(app: WSGIApplication, given: WSGIEnvironment) -> webob.Response:
    """The reply, with its body in memory."""
    try:
        status, headers, chunks = webob.Request(given).call_application(app)
        try:
            body = b"".join(chunks)
        finally:
            getattr(chunks, "close", list)()
    except Exception as error:  # From middleware, which lies outside Pecan's hooks.
        return error_response(log_internal_error(error))
    finally:
        given.clear()  # WebOb and Pecan leave cycles in it, which would wait for the collector.
    return webob.Response(status=status, headerlist=list(headers), app_iter=[body])
