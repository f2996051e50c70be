"""The built-in server: an event loop does the talking, and threads run the application.

A thread gets a request only once it has arrived whole, and never waits for a reply to be read.
So a slow client, in a TLS handshake too, costs a connection and nothing more.
"""

import asyncio
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, cast
from wsgiref.types import WSGIApplication, WSGIEnvironment

import webob
from oslo_config import cfg
from oslo_log import log
from tornado import http1connection, httpserver, httputil, iostream

from accel.api import gateway
from accel.api.context import SHOULD_ABORT
from accel.api.error_replies import error_response
from accel.api.http.routing import BODY_TOO_LARGE, MAX_BODY
from accel.conf import loading
from accel.errors import AccelError, Overloaded, TooLarge

LOG = log.getLogger(__name__)

BACKLOG = 1024
SWEEP = 0.1
STOP_PATIENCE = 20
# A client that is cut off while it sends may never see the reason, so a little more is read.
GRACE = 4


class Server:
    """It is listening once it has been made."""

    def __init__(self, conf: cfg.ConfigOpts, app: WSGIApplication) -> None:
        api = conf.api
        tls = _tls(conf) if api.enable_ssl_api else None
        listening = _listen(conf)
        host = f"[{api.host_ip}]" if ":" in api.host_ip else api.host_ip
        self.url = f"{'https' if tls else 'http'}://{host}:{listening.getsockname()[1]}"
        self._front = _Front(api, app, listening, tls)
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._front.serve()], name="api", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Take no more requests, and answer those in hand."""
        self._front.stopping = True
        self._thread.join()


class _Front(httputil.HTTPServerConnectionDelegate):
    """Each connection waits either for its client or for the application; both are limited."""

    def __init__(
        self, api: Any, app: WSGIApplication, listening: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        self.stopping = False
        self.scheme = "https" if tls else "http"
        self.address = listening.getsockname()
        self._api, self._app, self._listening, self._tls = api, app, listening, tls
        # With their deadlines, earliest first.
        self._idle: dict[iostream.IOStream, float] = {}
        self._threads = ThreadPoolExecutor(api.threads, "request")
        self._free = asyncio.Semaphore(api.threads)
        self._admitted = 0
        self._replies: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        server = httpserver.HTTPServer(
            self,
            ssl_options=self._tls,
            max_header_size=GRACE * gateway.MAX_HEADERS,
            max_body_size=2**63,
            max_buffer_size=MAX_BODY,
        )
        server.add_socket(self._listening)
        while not self.stopping:
            await asyncio.sleep(SWEEP)
            self._close_overdue()
        server.stop()
        if self._replies:
            await asyncio.wait(self._replies, timeout=STOP_PATIENCE)
        await server.close_all_connections()
        self._threads.shutdown(wait=False)

    def start_request(self, server_conn: object, request_conn: Any) -> "_Exchange":
        self.await_client(request_conn.stream)
        return _Exchange(self, request_conn)

    def on_close(self, server_conn: object) -> None:
        self._idle.pop(cast(http1connection.HTTP1ServerConnection, server_conn).stream, None)

    def await_client(self, stream: iostream.IOStream) -> None:
        self._idle.pop(stream, None)
        if not stream.closed():
            self._idle[stream] = time.monotonic() + self._api.client_timeout
            self._close_overdue()

    def answer(self, exchange: "_Exchange", given: WSGIEnvironment | AccelError) -> None:
        self._idle.pop(exchange.stream, None)
        task = asyncio.create_task(self._reply(exchange, given))
        self._replies.add(task)
        task.add_done_callback(self._replies.discard)

    def _close_overdue(self) -> None:
        # Turning newcomers away instead would let a few hundred silent clients shut everyone out.
        while self._idle:
            stream, deadline = next(iter(self._idle.items()))
            if len(self._idle) <= self._api.max_idle_connections and deadline > time.monotonic():
                return
            del self._idle[stream]
            stream.close()

    async def _reply(self, exchange: "_Exchange", given: WSGIEnvironment | AccelError) -> None:
        try:
            response = (
                error_response(given) if isinstance(given, AccelError) else await self._run(given)
            )
            # Saying so spares a client the race of reusing a connection that is being closed.
            last = self.stopping or len(self._idle) >= self._api.max_idle_connections // 2
            self.await_client(exchange.stream)
            with suppress(iostream.StreamClosedError):
                await exchange.send(response, last=last)
        except Exception:
            LOG.exception("A reply could not be sent")
            exchange.stream.close()

    async def _run(self, environ: WSGIEnvironment) -> webob.Response:
        if self._admitted >= self._api.threads + self._api.max_queued:
            return self._overloaded("Too many requests are queued")
        self._admitted += 1
        try:
            try:
                async with asyncio.timeout(self._api.queue_timeout):
                    await self._free.acquire()
            except TimeoutError:
                return self._overloaded(f"No thread was free for {self._api.queue_timeout} s")
            try:
                if environ[
                    SHOULD_ABORT
                ]():  # Also if its client has given up, and will not read this.
                    return self._overloaded("The service is stopping")
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, gateway.run, self._app, environ)
            finally:
                self._free.release()
        finally:
            self._admitted -= 1

    def _overloaded(self, why: str) -> webob.Response:
        LOG.warning("%s, so a request gets 503", why)
        return error_response(Overloaded(f"{why}. Nothing was done; try again."))


class _Exchange(httputil.HTTPMessageDelegate):
    """One request and its reply."""

    def __init__(self, front: _Front, connection: Any) -> None:
        self.stream: iostream.IOStream = connection.stream
        self._front, self._connection = front, connection
        self._body = bytearray()
        self._size = 0
        self._answered = False

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        self._line, self._headers = start_line, headers
        self._front.await_client(self.stream)
        length = headers.get("Content-Length", "").lstrip("0")[:20]
        if length.isdecimal() and int(length) > GRACE * MAX_BODY:
            self._answer(TooLarge(BODY_TOO_LARGE))

    def data_received(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size <= MAX_BODY:
            self._body += chunk
        elif self._size > GRACE * MAX_BODY:
            self._answer(TooLarge(BODY_TOO_LARGE))

    def finish(self) -> None:
        front, context = self._front, self._connection.context
        try:
            if self._size > MAX_BODY:
                raise TooLarge(BODY_TOO_LARGE)
            environ = gateway.environ(self._line, self._headers, bytes(self._body))
        except AccelError as error:
            self._answer(error)
            return
        self._body.clear()
        environ |= {
            "REMOTE_ADDR": context.remote_ip,
            "SERVER_NAME": front.address[0],
            "SERVER_PORT": str(front.address[1]),
            "wsgi.url_scheme": front.scheme,
            SHOULD_ABORT: lambda: front.stopping or self.stream.closed(),
        }
        self._answer(environ)

    async def send(self, response: webob.Response, *, last: bool) -> None:
        code, _, reason = response.status.partition(" ")
        headers = httputil.HTTPHeaders(Server="accel", Date=httputil.format_timestamp(time.time()))
        for name, value in response.headerlist:
            headers.add(name, value)
        if last:
            headers["Connection"] = "close"
        body = b"" if self._line.method == "HEAD" else response.body
        line = httputil.ResponseStartLine("HTTP/1.1", int(code), reason)
        await self._connection.write_headers(line, headers, body)
        self._connection.finish()
        if last:
            self.stream.close()

    def _answer(self, given: WSGIEnvironment | AccelError) -> None:
        if not self._answered:
            self._answered = True
            self._front.answer(self, given)


def _listen(conf: cfg.ConfigOpts) -> socket.socket:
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


def _tls(conf: cfg.ConfigOpts) -> ssl.SSLContext:
    if not conf.ssl.cert_file:
        raise loading.bad_option(conf, "ssl", "cert_file", "[api] enable_ssl_api needs it")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(conf.ssl.cert_file, conf.ssl.key_file)
    except OSError as error:
        why = f"it cannot be loaded with key_file: {error}"
        raise loading.bad_option(conf, "ssl", "cert_file", why) from error
    return context
