"""RabbitMQ 3.10, and 4.2 with transient queues denied as in 4.3. Each is the test's own."""

import json
import os
import queue
import socket
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import kombu
import oslo_messaging as messaging
import psutil
import pytest
from amqp import NotFound
from oslo_messaging._metrics.client import oslo_messaging_metrics

from accel.conductor import outbox_sender
from accel.conf import loading
from accel.db import tables
from accel.errors import Unavailable
from accel.model.messages import Heartbeat, Resync, Wake
from accel.rpc import amqp, notifications, wire
from tests.chaos import servers
from tests.support.api import Api, eventually, new_uuid, vgpu
from tests.support.certificates import Authority
from tests.support.commands import invoke
from tests.support.processes import ROOT, free_port, run
from tests.support.rig import Rig
from tests.support.services import Service, Services

pytestmark = pytest.mark.short

NEWER = os.environ.get("ACCEL_TEST_RABBITMQ", ROOT / ".labs/rabbitmq")
AS_4_3 = """
deprecated_features.permit.transient_nonexcl_queues = false
deprecated_features.permit.global_qos = false
"""
TLS = """
listeners.ssl.1 = 127.0.0.1:{port}
ssl_options.certfile = {certificate.file}
ssl_options.keyfile = {certificate.key}
ssl_options.verify = verify_none
"""
QUORUM = "[oslo_messaging_rabbit]\nrabbit_quorum_queue = 1\nrabbit_transient_quorum_queue = 1\n"
CONFIG = """
[DEFAULT]
transport_url = {url}
state_path = {directory}
heartbeat_interval = 1
[database]
connection = sqlite:///{directory}/accel.db
[api]
port = {port}
auth_strategy = noauth
[agent]
simulate = true
enabled_drivers = mdev_driver
[oslo_messaging_notifications]
driver = messagingv2
"""


class Broker:
    def __init__(self, stack, directory, config="", prefix=None):
        self.authority, self.tls_port = Authority(directory), servers.lasting_port()
        config += TLS.format(port=self.tls_port, certificate=self.authority.issue("localhost"))
        self.server, self.url = servers.rabbitmq(stack, directory / "broker", config, prefix)
        self.server.wait_until_ready()

    def control(self, *arguments):
        return servers.rabbitmqctl(self.server, *arguments)

    def connect(self):
        return kombu.Connection(self.url.replace("rabbit:", "amqp:"))

    def take(self, name):
        with self.connect() as connection, suppress(NotFound):
            return connection.default_channel.basic_get(name, no_ack=True)

    def tls_url(self, *hosts):
        account = urlsplit(self.url).netloc.split("@")[0]
        return f"rabbit://{','.join(f'{account}@{host}:{self.tls_port}' for host in hosts)}/"

    def empty(self):
        with self.connect() as connection:
            for name in (amqp.CONDUCTOR, amqp.ROUTINE, amqp.AGENT):
                connection.default_channel.queue_delete(name)
            connection.default_channel.exchange_delete(amqp.EXCHANGE)
        return self


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    with ExitStack() as stack:
        yield Broker(stack, tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    with ExitStack() as stack:
        yield Broker(stack, tmp_path_factory.mktemp("new"), AS_4_3, NEWER)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def configured(tmp_path, url, more="", host="one"):
    file, conf = tmp_path / f"{new_uuid()}.conf", loading.new()
    file.write_text(f"[DEFAULT]\nhost = {host}\ntransport_url = {url}\n{more}")
    loading.parse(conf, [f"--config-file={file}"], search=False)
    return conf


def listen(stack, conf, topic):
    received = queue.Queue()
    transport = stack.enter_context(closing(amqp.AmqpTransport(conf)))
    stack.enter_context(transport.listening(topic, received.put))
    return transport, received


def arrives(send, received):
    def heard():
        send()
        with suppress(queue.Empty):
            return received.get(timeout=0.3)

    return eventually(heard, 30)


@contextmanager
def released_listener(conf, topic):
    """The first release used oslo.messaging's driver as it is. Yields a sender and the inbox."""
    conf.register_opts(oslo_messaging_metrics, "oslo_messaging_metrics")
    received, transport = queue.Queue(), messaging.get_rpc_transport(conf)

    class Endpoint:
        def deliver(self, _context, kind, body):
            received.put(wire.decode(kind, body))

    def send(message, **target):
        client = messaging.get_rpc_client(transport, messaging.Target(amqp.EXCHANGE, **target))
        client.cast({}, "deliver", **wire.encode(message))

    target = messaging.Target(amqp.EXCHANGE, topic, server=conf.host)
    server = messaging.get_rpc_server(transport, target, [Endpoint()])
    server.start(1)
    try:
        yield send, received
    finally:
        server.stop()
        server.wait()
        transport.cleanup()


@pytest.mark.parametrize("version", ["old", "new"])
def test_the_default_options_bind_and_notify(request, version, stack, tmp_path):
    broker, port = request.getfixturevalue(version).empty(), free_port()
    services, api = Services(stack, tmp_path), Api(f"http://127.0.0.1:{port}")
    services.config.write_text(CONFIG.format(url=broker.url, directory=tmp_path, port=port))
    services.manage("db", "upgrade")
    services.api(), services.conductor(), services.agent("one")
    services.wait_until_ready()
    eventually(lambda: api.all("deployables"))

    assert api.try_bind(vgpu("simgpu-small"), wait=30).json["state"] == "Bound"

    eventually(lambda: broker.take("notifications.info"))
    names = broker.control("list_queues", "name").split()
    assert sorted(name.split(".")[0] for name in names if not name.endswith("probe")) == [
        *(amqp.AGENT, amqp.CONDUCTOR, amqp.ROUTINE, "notifications")
    ]
    for service in services.all.values():
        assert " ERROR " not in (log := service.log.read_text()), log
        assert "uorum" not in log


@pytest.mark.parametrize("first", ["released", "upgraded"])
@pytest.mark.parametrize(
    ("version", "released", "upgraded"),
    [("old", "", ""), ("old", QUORUM, QUORUM), ("new", QUORUM, QUORUM), ("new", QUORUM, "")],
    ids=["old-defaults", "old-quorum", "new-quorum", "new-mixed"],
)
def test_a_released_agent_works_with_an_upgraded_conductor(
    request, version, released, upgraded, first, stack, tmp_path
):
    broker, host = request.getfixturevalue(version).empty(), new_uuid()
    theirs = configured(tmp_path, broker.url, released, host)
    if first == "released":
        with released_listener(theirs, amqp.CONDUCTOR):
            pass  # It leaves its queues behind.
    transport, reports = listen(stack, configured(tmp_path, broker.url, upgraded), amqp.CONDUCTOR)
    arrives(lambda: transport.to_conductor(Wake((1,))), reports)

    send, orders = stack.enter_context(released_listener(theirs, amqp.AGENT))

    assert arrives(lambda: transport.to_agent(host, Resync(7)), orders) == Resync(7)
    send(Heartbeat(host, "digest"), topic=amqp.CONDUCTOR)
    eventually(lambda: reports.get(timeout=30) == Heartbeat(host, "digest"))


@pytest.mark.parametrize(("before", "after"), [("", QUORUM), (QUORUM, "")], ids=["on", "off"])
def test_an_agent_takes_over_from_one_with_other_options(old, before, after, stack, tmp_path):
    host = new_uuid()
    with released_listener(configured(tmp_path, old.empty().url, before, host), amqp.AGENT):
        pass

    transport, orders = listen(stack, configured(tmp_path, old.url, after, host), amqp.AGENT)

    assert arrives(lambda: transport.to_agent(host, Resync(7)), orders) == Resync(7)
    assert f"{amqp.AGENT}.{host}" not in old.control("list_queues", "name").split()


def test_each_agent_with_one_name_gets_every_order(old, stack, tmp_path):
    conf = configured(tmp_path, old.url, host="h" * 243)
    (transport, first), (_, second) = (listen(stack, conf, amqp.AGENT) for _ in range(2))
    for inbox in (first, second):
        arrives(lambda: transport.to_agent(conf.host, Resync(1)), inbox)

    transport.to_agent(conf.host, Resync(2))

    for inbox in (first, second):
        eventually(lambda inbox=inbox: inbox.get(timeout=10) == Resync(2))


def test_a_host_name_too_long_for_a_queue_stops_the_agent(old, stack, tmp_path):
    services = Services(stack, tmp_path)
    services.config.write_text(CONFIG.format(url=old.url, directory=tmp_path, port=1))
    agent = services.agent("long", f"[DEFAULT]\nhost = {'h' * 244}\n")

    eventually(lambda: agent.child.poll() or "is ready" in agent.log.read_text())

    assert agent.child.poll() == 1
    assert "[DEFAULT] host" in agent.log.read_text()
    assert "room for only 243" in agent.log.read_text()


def test_a_refusal_is_reported_apart_from_readiness_and_leaks_nothing(new, stack, tmp_path):
    """Known fault: the broker refuses an agent's queue. The agent logs an error, tells systemd, and
    stops its heartbeats until it can listen.
    """

    def permit(reading):
        new.control("set_permissions", "limited", ".*", ".*", reading)

    def told(start):
        while not (text := manager.recv(4096).decode()).startswith(start):
            heard.append(text)
        return text

    new.control("add_user", "limited", "secret")
    permit("^$")
    _, heartbeats = listen(stack, configured(tmp_path, new.empty().url), amqp.ROUTINE)
    url, file = f"rabbit://limited:secret@{new.url.split('@')[1]}", tmp_path / "accel.conf"
    file.write_text(CONFIG.format(url=url, directory=tmp_path, port=1))
    manager, heard = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)), []
    manager.bind(f"\0{(address := new_uuid())}")
    manager.settimeout(60)
    environment = {**os.environ, "NOTIFY_SOCKET": f"@{address}"}
    agent = Service("", tmp_path / "log", "accel-agent", f"--config-file={file}", env=environment)
    stack.callback(agent.kill)

    told("READY=1")
    refusal = heard[0] if heard else told("STATUS=")
    assert refusal.startswith("STATUS=Cannot listen")
    assert "ACCESS_REFUSED" in refusal
    assert "ERROR accel.rpc.listener_status [-] Cannot listen" in agent.log.read_text()

    def attempts():
        return agent.log.read_text().count("Failed to declare consumer")

    eventually(lambda: attempts() >= 2)
    sent = heartbeats.qsize()
    eventually(lambda: attempts() >= 4)
    assert heartbeats.qsize() == sent
    # One for sending, and one for the attempt in progress.
    assert len(psutil.Process(agent.child.pid).net_connections("tcp")) <= 2

    for _ in range(2):
        permit(".*")
        told("STATUS=The broker is delivering")
        sent = heartbeats.qsize()
        eventually(lambda sent=sent: heartbeats.qsize() > sent)
        permit("^$")
        new.control("close_all_user_connections", "limited", "test")
        told("STATUS=Cannot listen")
    assert "Traceback" not in agent.log.read_text()


@pytest.mark.parametrize("trust", ["system", "file"])
def test_tls_accepts_the_named_broker_of_a_known_authority(
    new, trust, stack, tmp_path, monkeypatch
):
    options = "[oslo_messaging_rabbit]\nssl = true\n"
    if trust == "file":
        options += f"ssl_ca_file = {new.authority.file}\n"
    else:
        monkeypatch.setenv("SSL_CERT_FILE", new.authority.file)
    # Whichever comes first, each name is checked for itself.
    conf = configured(tmp_path, new.tls_url("127.0.0.1", "localhost"), options)
    transport, orders = listen(stack, conf, amqp.AGENT)
    assert arrives(lambda: transport.to_agent("one", Resync(7)), orders) == Resync(7)

    new.control("close_all_connections", "test")

    eventually(lambda: arrives(lambda: transport.to_agent("one", Resync(8)), orders) == Resync(8))


@pytest.mark.parametrize("use", ["rpc", "notifications"])
@pytest.mark.parametrize(
    ("host", "trusted", "says"),
    [("127.0.0.1", True, "IP address mismatch"), ("localhost", False, "local issuer")],
    ids=["name", "authority"],
)
def test_tls_refuses_any_other_broker(old, use, host, trusted, says, stack, tmp_path):
    secure, port = f"{old.tls_url(host)}?ssl=true", free_port()
    text = CONFIG.format(url=secure if use == "rpc" else old.url, directory=tmp_path, port=port)
    services = Services(stack, tmp_path)
    services.config.write_text(f"{text}transport_url = {secure if use != 'rpc' else old.url}\n")
    services.manage("db", "upgrade")
    environment = {**os.environ, **(old.authority.as_the_systems if trusted else {})}
    option = f"--config-file={services.config}"
    conductor = Service("", tmp_path / "log", "accel-conductor", option, env=environment)
    stack.callback(conductor.kill)
    if use == "notifications":
        services.agent("one")  # A new host is an event.

    eventually(lambda: says in conductor.log.read_text(), 40)


def test_a_notification_that_the_broker_does_not_take_is_kept(old, tmp_path):
    refusing = old.url.replace("accel:", "nobody:")
    config = f"[oslo_messaging_notifications]\ndriver = messagingv2\ntransport_url = {refusing}\n"
    with closing(Rig(tmp_path, config=config)) as rig:
        rig.ledger.write(lambda tx: tx.record_event("host.drained"))

        with suppress(Unavailable):
            outbox_sender.send_notifications(
                rig.ledger, notifications.make_notifier(rig.conf("one"))
            )

        with rig.ledger.database.reading() as connection:
            assert len(connection.execute(tables.notifications.select()).all()) == 1


@pytest.mark.parametrize(("host", "passes"), [("localhost", True), ("127.0.0.1", False)])
def test_the_upgrade_check_tries_each_brokers_certificate(old, host, passes, tmp_path):
    url, file = f"{old.tls_url('localhost', host)}?ssl=true", tmp_path / "accel.conf"
    file.write_text(CONFIG.format(url=url, directory=tmp_path, port=1))
    run("accel-manage", "--config-file", file, "db", "upgrade")

    command = "accel-status", "--config-file", file, "upgrade", "check", "--json"
    checks = json.loads(run(*command, env=old.authority.as_the_systems).stdout)["checks"]

    (found,) = (each for each in checks if each["check"] == "Broker")
    assert (found["result"] == 0) == passes
    assert passes or "127.0.0.1: [SSL: CERTIFICATE_VERIFY_FAILED]" in found["details"]


def test_a_bind_works_with_the_manuals_tls_to_api_broker_and_database(new, stack, tmp_path):
    certificate, port = new.authority.issue("localhost"), free_port()
    files = f"--ssl-cert={certificate.file}", f"--ssl-key={certificate.key}"
    server, url = servers.mariadb(stack, tmp_path / "db", *files, "--require-secure-transport")
    manual = (ROOT / "docs/reference/security.md").read_text().split("## TLS")[1]
    settings = manual.split("```")[1].removeprefix("ini")
    for example, real in {
        "rabbit://accel:PASSWORD@mq.example:5671/accel": new.empty().tls_url("localhost"),
        "mysql+pymysql://accel:PASSWORD@db.example/accel": url.replace("127.0.0.1", "localhost"),
        "/etc/accel/ca.pem": new.authority.file,
        "/etc/accel/api.pem": certificate.file,
        "/etc/accel/api.key": certificate.key,
    }.items():
        assert example in settings
        settings = settings.replace(example, real)
    services = Services(stack, tmp_path)
    services.config.write_text(CONFIG.format(url="none://", directory=tmp_path, port=port))
    services.files.append(tmp_path / "tls.conf")
    services.files[-1].write_text(settings)
    server.wait_until_ready()
    services.manage("--config-file", services.files[-1], "db", "upgrade")
    services.api()
    services.conductor()
    services.agent("secure")
    services.wait_until_ready()
    env = {"ACCEL_URL": f"https://localhost:{port}", "OS_CACERT": new.authority.file}
    eventually(lambda: "secure" in invoke("host list", env=env))

    invoke("profile create small --resource VGPU", env=env)
    assert invoke(f"bind small --instance {new_uuid()} --format json", env=env)["state"] == "Bound"

    assert not (tmp_path / "accel.db").exists()
    assert "OS_CACERT" in invoke("host list", 5, env=env | {"OS_CACERT": None})
    assert "needs https://" in invoke("host list", 5, env={"ACCEL_URL": f"http://localhost:{port}"})
    assert services.logs_with_tracebacks() == []
