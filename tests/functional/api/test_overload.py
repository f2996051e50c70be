"""The built-in server under more clients than it has room for, and under slow ones."""

import http.client
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from ipaddress import ip_address
from urllib.parse import urlsplit

import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from accel.api.http.server import Server
from accel.client import ApiError, Client
from tests.support.api import Api, Reply, eventually, vgpu
from tests.support.commands import invoke
from tests.support.processes import Serve

PROFILES = "/v2/device_profiles"
# No timeout ends a connection or a queued request, unless a test shortens it.
PATIENT = {"threads": 4, "client_timeout": 900, "queue_timeout": 900}
STALLS = {
    "silent": b"",
    "slow headers": b"GET /v2 HTTP/1.1\r\nHost: accel\r\nX-Slow: ",
    "slow body": b"POST /v2/bindings HTTP/1.1\r\nHost: accel\r\nContent-Length: 100\r\n\r\n{",
    "slow chunks": b"POST /v2 HTTP/1.1\r\nHost: accel\r\nTransfer-Encoding: chunked\r\n\r\n9\r\n{",
    "idle keep-alive": b"GET /v2 HTTP/1.1\r\nHost: accel\r\n\r\n",
}
LARGE = b"GET /large HTTP/1.1\r\nHost: accel\r\n\r\n"
LARGE_REPLY = 16 << 20  # More than the kernel's buffers hold.


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def connect(stack, url, sends=b""):
    client = stack.enter_context(socket.socket())
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", urlsplit(url).port))
    client.sendall(sends)
    return client


def reply_on(client):
    got = http.client.HTTPResponse(client)
    got.begin()
    return Reply(got.status, got.headers, got.read())


def bytes_until_closed(client):
    count = 0
    with suppress(ConnectionResetError):
        while data := client.recv(1 << 20):
            count += len(data)
    return count


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    options = "".join(f"{name} = {value}\n" for name, value in PATIENT.items())
    config = f"[api]\nmax_idle_connections = 16\n{options}"
    serve = Serve(tmp_path_factory.mktemp("overload"), "--simulate", config=config)
    yield serve
    serve.kill()


@pytest.mark.parametrize("stall", STALLS)
def test_stalled_clients_do_not_hold_up_a_bind(serve, stack, stall):
    for _ in range(8):
        connect(stack, serve.api.target, STALLS[stall])

    bound = serve.api.try_bind(vgpu("simgpu-small"), wait=60)

    assert bound.status == 201
    serve.api.release(bound.json)


def test_the_longest_stalled_connections_make_room_for_new_ones(serve, stack):
    clients = [connect(stack, serve.api.target) for _ in range(40)]

    serve.api.get("/healthcheck")

    assert [bytes_until_closed(client) for client in clients[:24]] == [0] * 24
    clients[-1].sendall(STALLS["idle keep-alive"])
    reply = reply_on(clients[-1])
    assert (reply.status, reply.headers["Connection"]) == (200, "close")


@pytest.mark.parametrize(
    ("head", "status", "says"),
    [
        (f"GET /v2 HTTP/1.1\r\nX-Long: {'a' * 70_000}", 413, "headers"),
        (f"GET /v2?{'a' * 70_000} HTTP/1.1", 413, "headers"),
        (f"POST /v2/bindings HTTP/1.1\r\nContent-Length: {10**12}", 413, "body"),
        ("GET /v2%2F HTTP/1.1", 404, "%2F"),
        ("GET /v2/%ff HTTP/1.1", 400, "UTF-8"),
        ("GET v2 HTTP/1.1", 400, "start with /"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_line_or_size_is_named(serve, stack, head, status, says):
    reply = reply_on(connect(stack, serve.api.target, f"{head}\r\nHost: accel\r\n\r\n".encode()))
    assert reply.status == status
    assert says in reply.fault


class Served:
    """A rig behind the real server. No bind ends, and no held request, until the test says."""

    def __init__(self, stack, rig, ssl=None, **options):
        conf = rig.conf("controller")
        for name, value in {**PATIENT, "port": 0, **options}.items():
            conf.set_override(name, value, "api")
        for name, value in (ssl or {}).items():
            conf.set_override(name, value, "ssl")
        self.rig, self.begun, self.gate = rig, [], threading.Event()
        self.pool = stack.enter_context(ThreadPoolExecutor(16))
        self.server = stack.enter_context(closing(Server(conf, self._application)))
        stack.callback(self.gate.set)
        self.api = Api(self.server.url)

    def _application(self, environ, start):
        self.begun.append(environ["PATH_INFO"])
        if "HTTP_X_HOLD" in environ:
            self.gate.wait()
        if environ["PATH_INFO"] == "/large":
            start("200 OK", [("Content-Length", str(LARGE_REPLY))])
            return [bytes(LARGE_REPLY)]
        return self.rig.api.target(environ, start)

    def fill_threads(self):
        held = [self.soon("GET", "/v2", None, {"X-Hold": "1"}) for _ in range(4)]
        eventually(lambda: len(self.begun) == 4)
        return held

    def soon(self, *request):
        return self.pool.submit(self.api.send, *request)

    def fill_waiters(self):
        """Three may wait, so the fourth's refusal shows that they do."""
        path = f"/v2/bindings/{self.rig.api.try_bind(vgpu('simgpu-small')).json['uuid']}?wait=300"
        waiting = {self.soon("GET", path) for _ in range(4)}
        refused = next(as_completed(waiting, 60))
        return refused.result(), waiting - {refused}


@pytest.fixture
def rig(open_rig):
    with open_rig("[api]\nthreads = 4\n") as rig:
        yield rig


def new_profile(name):
    return "POST", PROFILES, [{"name": name, "groups": [vgpu("simgpu-small")]}]


def test_a_connection_serves_one_request_after_another(rig, stack):
    client = connect(stack, Served(stack, rig).server.url)
    for _ in range(3):
        client.sendall(STALLS["idle keep-alive"])
        assert reply_on(client).status == 200


def test_clients_that_do_not_read_hold_no_thread(rig, stack):
    served = Served(stack, rig)
    clients = [connect(stack, served.server.url, LARGE) for _ in range(6)]
    eventually(lambda: len(served.begun) == 6)

    served.api.get("/healthcheck")

    assert len(reply_on(clients[0]).body) == LARGE_REPLY


def test_requests_beyond_the_queue_get_503_and_store_nothing(rig, stack):
    served = Served(stack, rig, max_queued=2)
    held = served.fill_threads()

    sent = {served.soon(*new_profile(f"p{n}")): f"p{n}" for n in range(7)}
    done = as_completed(sent, 60)
    refused = [next(done) for _ in range(5)]
    served.gate.set()

    for reply in (each.result() for each in refused):
        assert (reply.status, reply.json["code"]) == (503, "overloaded")
        assert reply.headers["Retry-After"] == "1"
    queued = {name for each, name in sent.items() if each.result().status == 201}
    assert len(queued) == 2
    assert {profile["name"] for profile in rig.api.all("device_profiles")} == queued
    assert [each.result().status for each in held] == [200] * 4


def test_a_request_that_has_queued_too_long_is_never_begun(rig, stack):
    served = Served(stack, rig, queue_timeout=1)
    served.fill_threads()

    assert served.api.expect(503, *new_profile("late")).json["code"] == "overloaded"

    served.gate.set()
    served.server.close()
    assert PROFILES not in served.begun


def test_waiting_requests_leave_threads_for_the_rest(rig, stack):
    served = Served(stack, rig)

    refused, waiting = served.fill_waiters()
    stored = served.api.try_bind(vgpu("simgpu-small"), wait=300)

    assert (refused.status, refused.json["code"]) == (429, "too_many_waiting")
    assert (stored.status, stored.json["state"]) == (202, "BindStarted")
    assert refused.headers["Retry-After"] == stored.headers["Retry-After"] == "1"
    rig.settle()
    assert [each.result().json["state"] for each in waiting] == ["Bound"] * 3
    assert served.api.binding(stored.json)["state"] == "Bound"


def test_a_client_that_hangs_up_stops_waiting(rig, stack):
    served = Served(stack, rig)
    path = f"/v2/bindings/{rig.api.try_bind(vgpu('simgpu-small')).json['uuid']}"
    request = f"GET {path}?wait=300 HTTP/1.1\r\nHost: accel\r\n\r\n".encode()
    clients = [connect(stack, served.server.url, request) for _ in range(3)]
    eventually(lambda: len(served.begun) == 3)

    for client in clients:
        client.close()

    # Only four free threads can all be held.
    served.begun.clear()
    served.fill_threads()


def test_stopping_answers_the_requests_in_progress(rig, stack):
    served = Served(stack, rig)
    bind = served.pool.submit(served.api.try_bind, vgpu("simgpu-small"), wait=300)
    eventually(lambda: rig.api.all("bindings"))
    connect(stack, served.server.url, STALLS["slow headers"])

    served.server.close()

    assert (bind.result().status, bind.result().json["state"]) == (202, "BindStarted")


def test_a_client_has_a_time_limit_however_it_trickles(rig, stack):
    served = Served(stack, rig, client_timeout=1)
    clients = {name: connect(stack, served.server.url, sends) for name, sends in STALLS.items()}
    clients["slow reader"] = connect(stack, served.server.url, LARGE)

    def is_cut_off(client):
        try:
            client.sendall(b"a")
        except OSError:
            return True

    for name in ("slow headers", "slow reader"):
        eventually(lambda name=name: is_cut_off(clients[name]))
    for name in ("silent", "slow body", "slow chunks"):
        assert bytes_until_closed(clients[name]) == 0
    assert bytes_until_closed(clients["idle keep-alive"]) > 0


def test_a_stalled_tls_handshake_holds_up_no_other(rig, stack, tmp_path, monkeypatch):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=accel")
    years = datetime(2000, 1, 1), datetime(2200, 1, 1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    file = tmp_path / "accel.pem"
    file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        + certificate.public_bytes(pem)
    )
    url = Served(stack, rig, {"cert_file": str(file)}, enable_ssl_api=True).server.url
    for sends in (b"", b"\x16\x03\x01") * 4:
        connect(stack, url, sends)

    reply = requests.get(f"{url}/v2", verify=str(file), timeout=60)

    assert reply.json()["links"][0]["href"] == f"{url}/v2/"
    assert url.startswith("https://")
    # The client's own authority counts, whatever bundle the machine names.
    given = {"ACCEL_URL": url, "ACCEL_TOKEN": "any", "OS_CACERT": str(file)}
    for name, value in {**given, "CURL_CA_BUNDLE": requests.certs.where()}.items():
        monkeypatch.setenv(name, value)
    with Client.from_environment() as client, pytest.raises(ApiError, match="Policy"):
        client.profiles()


def test_https_against_plain_http_is_refused_without_waiting(stack, rig):
    served = Served(stack, rig)

    said = invoke("host list", 5, env={"ACCEL_URL": served.server.url.replace("http", "https")})

    assert "It does not answer in TLS" in said
    assert served.api.send("GET", "/v2").status == 200
