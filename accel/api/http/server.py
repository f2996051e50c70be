"""The built-in HTTP server: an event loop does the I/O, and threads run the WSGI application.

A thread gets a request only once it has arrived whole, and never waits for a reply to be read.
So a slow client, in a TLS handshake too, costs a connection and nothing more.
"""

import asyncio
import io
import re
import socket
import ssl
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, cast
from urllib.parse import unquote_to_bytes
from wsgiref.types import WSGIApplication, WSGIEnvironment

import webob
from oslo_config import cfg
from oslo_log import log
from tornado import http1connection, httpserver, httputil, iostream

from accel.api.context import SHOULD_ABORT
from accel.api.error_replies import error_response, log_internal_error
from accel.api.http.plain_server import PlainServer
from accel.api.http.routing import BODY_TOO_LARGE, MAX_BODY
from accel.conf import loading
from accel.errors import AccelError, Invalid, Overloaded, TooLarge

LOG = log.getLogger(__name__)

BACKLOG = 1024
MAX_HEADERS = 64 * 1024
SWEEP_INTERVAL = 0.1
STOP_TIMEOUT = 20
# A client that is cut off while it sends may never see the reason, so this many times
# a limit is read before the connection is dropped.
OVERREAD_FACTOR = 4


class Server:
    """Serves a WSGI application from a background thread. It listens once it is constructed."""

    def __init__(self, conf: cfg.ConfigOpts, app: WSGIApplication) -> None:
        api = conf.api
        tls = _tls_context(conf) if api.enable_ssl_api else None
        listening = _listen(conf)
        host = f"[{api.host_ip}]" if ":" in api.host_ip else api.host_ip
        self.url = f"{'https' if tls else 'http'}://{host}:{listening.getsockname()[1]}"
        self._dispatcher = _Dispatcher(api, app, listening, tls)
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._dispatcher.serve()], name="api", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stop taking requests, and answer those in progress."""
        self._dispatcher.stopping = True
        self._thread.join()


class _Dispatcher(httputil.HTTPServerConnectionDelegate):
    """Queues complete requests for the threads, and closes connections of slow clients.

    Each connection waits either for its client or for the application, and both are limited.
    """

    def __init__(
        self, api: Any, app: WSGIApplication, listening: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        self.stopping = False
        self.scheme = "https" if tls else "http"
        self.address = listening.getsockname()
        self._api, self._app, self._listening, self._tls_context = api, app, listening, tls
        # The connections that wait for their client, with their deadlines, earliest first.
        self._idle: dict[iostream.IOStream, float] = {}
        self._threads = ThreadPoolExecutor(api.threads, "request")
        self._free_threads = asyncio.Semaphore(api.threads)
        self._admitted = 0
        self._replies: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Accept connections until `stopping` is set, then finish the replies in progress."""
        server = (httpserver.HTTPServer if self._tls_context else PlainServer)(
            self,
            ssl_options=self._tls_context,
            max_header_size=OVERREAD_FACTOR * MAX_HEADERS,
            max_body_size=2**63,
            max_buffer_size=MAX_BODY,
        )
        server.add_socket(self._listening)
        while not self.stopping:
            await asyncio.sleep(SWEEP_INTERVAL)
            self._close_overdue()
        server.stop()
        if self._replies:
            await asyncio.wait(self._replies, timeout=STOP_TIMEOUT)
        await server.close_all_connections()
        self._threads.shutdown(wait=False)

    def start_request(self, server_conn: object, request_conn: Any) -> "_Exchange":
        self.start_client_timeout(request_conn.stream)
        return _Exchange(self, request_conn)

    def on_close(self, server_conn: object) -> None:
        self._idle.pop(cast(http1connection.HTTP1ServerConnection, server_conn).stream, None)

    def start_client_timeout(self, stream: iostream.IOStream) -> None:
        """Give a connection's client `client_timeout`, from now, to send or to read."""
        self._idle.pop(stream, None)
        if not stream.closed():
            self._idle[stream] = time.monotonic() + self._api.client_timeout
            self._close_overdue()

    def answer(self, exchange: "_Exchange", given: WSGIEnvironment | AccelError) -> None:
        """Start a task that replies to a request, or sends the error found in reading it."""
        self._idle.pop(exchange.stream, None)
        task = asyncio.create_task(self._reply(exchange, given))
        self._replies.add(task)
        task.add_done_callback(self._replies.discard)

    def _close_overdue(self) -> None:
        """Close idle connections that have timed out, and the oldest if there are too many."""
        # Turning newcomers away instead would let a few hundred silent clients shut everyone out.
        while self._idle:
            stream, deadline = next(iter(self._idle.items()))
            if len(self._idle) <= self._api.max_idle_connections and deadline > time.monotonic():
                return
            del self._idle[stream]
            stream.close()

    async def _reply(self, exchange: "_Exchange", given: WSGIEnvironment | AccelError) -> None:
        """Run the application, or format the error, and send the response."""
        try:
            response = (
                error_response(given)
                if isinstance(given, AccelError)
                else await self._run_in_thread(given)
            )
            # Saying so spares a client the race of reusing a connection that is being closed.
            close_after = self.stopping or len(self._idle) >= self._api.max_idle_connections // 2
            self.start_client_timeout(exchange.stream)
            with suppress(iostream.StreamClosedError):
                await exchange.send(response, close_after=close_after)
        except Exception:
            LOG.exception("A reply could not be sent")
            exchange.stream.close()

    async def _run_in_thread(self, environ: WSGIEnvironment) -> webob.Response:
        """Wait for a free thread and run the application in it, or return a 503."""
        if self._admitted >= self._api.threads + self._api.max_queued:
            return self._overloaded_response("Too many requests are queued")
        self._admitted += 1
        try:
            try:
                async with asyncio.timeout(self._api.queue_timeout):
                    await self._free_threads.acquire()
            except TimeoutError:
                return self._overloaded_response(
                    f"No thread was free for {self._api.queue_timeout} s"
                )
            try:
                if environ[SHOULD_ABORT]():  # Or its client has given up, and will not read this.
                    return self._overloaded_response("The service is stopping")
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(
                    self._threads, _call_application, self._app, environ
                )
            finally:
                self._free_threads.release()
        finally:
            self._admitted -= 1

    def _overloaded_response(self, why: str) -> webob.Response:
        LOG.warning("%s, so a request gets 503", why)
        return error_response(Overloaded(f"{why}. Nothing was done; try again."))


class _Exchange(httputil.HTTPMessageDelegate):
    """Collects one request from Tornado, within the size limits, and writes its reply."""

    def __init__(self, dispatcher: _Dispatcher, connection: Any) -> None:
        self.stream: iostream.IOStream = connection.stream
        self._dispatcher, self._connection = dispatcher, connection
        self._body = bytearray()
        self._size = 0
        self._answered = False

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._line, self._headers = start_line, headers
        self._dispatcher.start_client_timeout(self.stream)
        length = headers.get("Content-Length", "").lstrip("0")[:20]
        if length.isdecimal() and int(length) > OVERREAD_FACTOR * MAX_BODY:
            self._answer(TooLarge(BODY_TOO_LARGE))

    def data_received(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size <= MAX_BODY:
            self._body += chunk
        elif self._size > OVERREAD_FACTOR * MAX_BODY:
            self._answer(TooLarge(BODY_TOO_LARGE))

    def finish(self) -> None:
        """Hand the request, now complete, to the dispatcher."""
        dispatcher, context = self._dispatcher, self._connection.context
        try:
            if self._size > MAX_BODY:
                raise TooLarge(BODY_TOO_LARGE)
            environ = _build_environ(self._line, self._headers, bytes(self._body))
        except AccelError as error:
            self._answer(error)
            return
        self._body.clear()
        environ |= {
            "REMOTE_ADDR": context.remote_ip,
            "SERVER_NAME": dispatcher.address[0],
            "SERVER_PORT": str(dispatcher.address[1]),
            "wsgi.url_scheme": dispatcher.scheme,
            SHOULD_ABORT: lambda: dispatcher.stopping or self.stream.closed(),
        }
        self._answer(environ)

    async def send(self, response: webob.Response, *, close_after: bool) -> None:
        """Write the response, and close the connection if `close_after` is set."""
        code, _, reason = response.status.partition(" ")
        headers = httputil.HTTPHeaders(Server="accel", Date=httputil.format_timestamp(time.time()))
        for name, value in response.headerlist:
            headers.add(name, value)
        if close_after:
            headers["Connection"] = "close"
        body = b"" if self._line.method == "HEAD" else response.body
        line = httputil.ResponseStartLine("HTTP/1.1", int(code), reason)
        await self._connection.write_headers(line, headers, body)
        self._connection.finish()
        if close_after:
            self.stream.close()

    def _answer(self, given: WSGIEnvironment | AccelError) -> None:
        """Pass the request or its error to the dispatcher, unless that has been done."""
        if not self._answered:
            self._answered = True
            self._dispatcher.answer(self, given)


def _build_environ(
    line: httputil.RequestStartLine, headers: httputil.HTTPHeaders, body: bytes
) -> WSGIEnvironment:
    """Build a request's WSGI environment, or raise if its target or headers are bad."""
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


def _call_application(app: WSGIApplication, given: WSGIEnvironment) -> webob.Response:
    """Call the WSGI application, and return its response with the body in memory."""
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


def _listen(conf: cfg.ConfigOpts) -> socket.socket:
    """Open the non-blocking listening socket that the [api] options describe."""
    api = conf.api
    try:
        family, *_, address = socket.getaddrinfo(api.host_ip, api.port, type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(
            address,
            family=family,
            backlog=BACKLOG,
            reuse_port=api.api_workers > 1,
            dualstack_ipv6=api.host_ip == "::",
        )
    except OSError as error:
        why = f"cannot listen on {api.host_ip} port {api.port}: {error}"
        raise loading.bad_option(conf, "api", "port", why) from error
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listening.setblocking(False)
    return listening


def _tls_context(conf: cfg.ConfigOpts) -> ssl.SSLContext:
    if not conf.ssl.cert_file:
        raise loading.bad_option(conf, "ssl", "cert_file", "[api] enable_ssl_api needs it")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(conf.ssl.cert_file, conf.ssl.key_file)
    except OSError as error:
        why = f"it cannot be loaded with key_file: {error}"
        raise loading.bad_option(conf, "ssl", "cert_file", why) from error
    return context
