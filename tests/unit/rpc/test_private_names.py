"""Guards the private names of oslo.messaging and kombu that accel uses, without a broker.

If a library renamed one, accel's override would in most cases be ignored in silence.
"""

import inspect
from contextlib import closing
from unittest.mock import Mock

import kombu
import oslo_messaging as messaging
import pytest
from oslo_messaging._drivers import impl_rabbit
from oslo_messaging._drivers.impl_fake import FakeDriver

from accel.conf import loading
from accel.errors import Unavailable
from accel.model.messages import Resync
from accel.rpc import amqp, notifications, oslo_transport, rabbit


@pytest.fixture
def configure(tmp_path):
    def configure(text):
        file, conf = tmp_path / "accel.conf", loading.new()
        file.write_text(f"[DEFAULT]\n{text}\n")
        loading.parse(conf, [f"--config-file={file}"], search=False)
        return conf

    return configure


def test_a_cast_reaches_the_driver_with_the_host_timeout_as_its_expiry(configure, monkeypatch):
    conf = configure("transport_url = fake:/\nhost_timeout = 77")
    signature, send = inspect.signature(FakeDriver.send), Mock()
    monkeypatch.setattr(FakeDriver, "send", send)

    with closing(amqp.AmqpTransport(conf)) as transport:
        transport.to_agent("one", Resync(1))

    given = signature.bind(None, *send.call_args.args, **send.call_args.kwargs).arguments
    assert (given["timeout"], given["wait_for_reply"]) == (77, None)


def test_a_notification_that_the_driver_fails_to_send_raises(configure, monkeypatch):
    conf = configure("transport_url = fake:/\n[oslo_messaging_notifications]\ndriver = messagingv2")
    monkeypatch.setattr(FakeDriver, "send_notification", Mock(side_effect=OSError("refused")))

    with pytest.raises(Unavailable, match="refused"):
        notifications.make_notifier(conf)({"event": "host.drained", "request_id": None})


def test_the_options_for_metrics_are_registered(configure):
    conf = configure("transport_url = fake:/")

    oslo_transport.load(conf, "DEFAULT", messaging.get_rpc_transport)

    assert conf.oslo_messaging_metrics.metrics_enabled is False


def test_the_rabbit_driver_makes_its_connections_with_accels_class(configure, monkeypatch):
    connection = Mock()
    monkeypatch.setattr(rabbit, "_Connection", connection)
    monkeypatch.setattr(impl_rabbit, "Connection", Mock())
    conf = configure("transport_url = rabbit://127.0.0.1:1/")
    transport = oslo_transport.load(conf, "DEFAULT", messaging.get_rpc_transport)

    assert transport._driver._connection_pool.create() is connection.return_value


def test_kombu_connects_through_the_method_that_accel_replaces():
    # The check of the broker's certificate depends on this.
    client = kombu.Connection("memory://")
    client._establish_connection = Mock()

    assert client.connect() is client._establish_connection.return_value


@pytest.mark.parametrize(
    ("method", "name"),
    [
        (impl_rabbit.Connection.__init__, "ensure_connection"),
        (impl_rabbit.Connection.__init__, "_declared_exchanges"),
        (impl_rabbit.Connection.__init__, "_declared_queues"),
        (impl_rabbit.Connection.topic_send, "_publish"),
        (impl_rabbit.Connection.notify_send, "_publish_and_creates_default_queue"),
        (impl_rabbit.Consumer.consume, "_declared_on"),
    ],
)
def test_the_rabbit_driver_still_uses_the_names_that_accel_overrides(method, name):
    assert name in method.__code__.co_names


def test_the_rabbit_driver_builds_queue_arguments_as_accel_expects():
    assert impl_rabbit._get_queue_arguments(True, 0, False, None, False) == {"x-ha-policy": "all"}
    no_limits = Mock(delivery_limit=0, max_memory_length=0, max_memory_bytes=0)
    quorum = impl_rabbit._get_queue_arguments(False, 0, True, no_limits, False)
    assert quorum == {"x-queue-type": "quorum"}
