"""What is left with the broker and the database when the other side goes away."""

from contextlib import ExitStack, closing
from unittest.mock import Mock

import kombu
import pytest
import sqlalchemy as sa

from accel.conf import loading
from accel.model.messages import Resync
from accel.rpc import amqp
from tests.support.api import eventually, new_uuid, vgpu
from tests.support.rig import Rig
from tests.support.servers import TRANSPORT_URL, scratch_database

pytestmark = pytest.mark.short


def test_messages_that_nobody_takes_expire(tmp_path):
    host, file, conf = new_uuid(), tmp_path / "accel.conf", loading.new()
    options = f"transport_url = {TRANSPORT_URL}\nhost_timeout = 6\nheartbeat_interval = 1"
    file.write_text(f"[DEFAULT]\n{options}")
    loading.parse(conf, [f"--config-file={file}"], search=False)
    with ExitStack() as stack:
        broker = stack.enter_context(kombu.Connection(TRANSPORT_URL.replace("rabbit:", "amqp:")))
        name, exchange = (
            f"{amqp.AGENT}.{host}",
            kombu.Exchange(amqp.EXCHANGE, "topic", durable=False),
        )
        queue = kombu.Queue(name, exchange, name, broker.default_channel, durable=False)
        queue.declare()
        stack.callback(queue.delete)

        stack.enter_context(closing(amqp.AmqpTransport(conf))).to_agent(host, Resync(1))

        eventually(lambda: queue.queue_declare(passive=True).message_count == 1)
        eventually(lambda: queue.queue_declare(passive=True).message_count == 0)


def test_a_broker_that_refuses_is_complained_of_once_for_each_cause(monkeypatch, caplog):
    conf = loading.new()
    loading.parse(conf, [], search=False)
    monkeypatch.setattr(amqp.rabbit, "RETRY_INTERVAL", 0)
    server = Mock(**{"start.side_effect": [OSError("a"), OSError("a"), OSError("b"), None]})
    monkeypatch.setattr(amqp.messaging, "get_rpc_server", lambda *_: server)

    with closing(amqp.AmqpTransport(conf)) as transport, transport.listening(amqp.AGENT, print):
        eventually(lambda: server.start.call_count == 4)

    assert [line[-1] for line in caplog.messages if "Cannot listen" in line] == ["a", "b"]


@pytest.mark.parametrize(("event", "code"), [("commit", "unconfirmed"), ("begin", "unavailable")])
def test_only_a_connection_lost_in_the_commit_leaves_doubt(server, tmp_path, event, code):
    ask, end = {
        "mariadb": ("SELECT CONNECTION_ID()", "KILL {}"),
        "postgresql": ("SELECT pg_backend_pid()", "SELECT pg_terminate_backend({}, 60000)"),
    }[server]
    with scratch_database(server) as url, closing(Rig(tmp_path, url)) as rig:
        engine, other = rig.ledger.database.engine, sa.create_engine(url, poolclass=sa.NullPool)

        def cut(connection):
            with connection.connection.cursor() as cursor, other.connect() as second:
                cursor.execute(ask)
                second.exec_driver_sql(end.format(cursor.fetchone()[0]))

        sa.event.listen(engine, event, cut)
        body = [{"name": "p", "groups": [vgpu("simgpu-small")]}]
        reply = rig.api.expect(503, "POST", "/v2/device_profiles", body)
        sa.event.remove(engine, event, cut)

        assert reply.json["code"] == code
        rig.api.expect(201, "POST", "/v2/device_profiles", body)
