"""What accel changes in oslo.messaging's RabbitMQ driver.

- TLS checks the broker's certificate and its name.
- An exchange or a queue that exists is used as it is, whatever options made it.
- A new one follows the options, but is a quorum queue if the broker refuses transient queues, as
  RabbitMQ does from 4.3.
- A listener has one queue, where the driver would declare three.

The driver has no public hook for any of this. tests/unit/rpc/test_private_names.py guards the
private names, and tests/services/test_brokers.py what they do with a real broker.
"""

import ssl
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from amqp import exceptions
from kombu.entity import Queue
from kombu.exceptions import OperationalError
from oslo_messaging import MessageDeliveryFailure, TransportURL
from oslo_messaging._drivers import common, impl_rabbit

from accel.rpc.listener_status import ListenerStatus

RETRY_INTERVAL = 2
MAX_NAME = 255
"""AMQP's limit for the name of a queue, and for a routing key."""


@dataclass(frozen=True)
class Subscription:
    """What one listener takes from the broker."""

    key: str
    shared: bool
    """Listeners with a shared key take turns. Otherwise each gets every message."""
    status: ListenerStatus


def patch_driver(transport: Any, subscription: Subscription | None) -> None:
    """Make a RabbitMQ transport use accel's connection class. Leave any other transport alone."""
    if isinstance(transport._driver, impl_rabbit.RabbitDriver):
        transport._driver._connection_pool.connection_cls = partial(_Connection, subscription)


def tls_failures(transport: Any) -> Iterator[str]:
    """If the transport uses TLS, try each of its brokers, and yield why any cannot be reached."""
    if not isinstance(transport._driver, impl_rabbit.RabbitDriver):
        return
    pool = transport._driver._connection_pool
    for host in pool.url.hosts if pool.conf.oslo_messaging_rabbit.ssl else ():
        url = TransportURL(pool.conf, pool.url.transport, pool.url.virtual_host, [host])
        try:
            _Connection(None, pool.conf, url, common.PURPOSE_LISTEN, retry=0).close()
        except (OperationalError, exceptions.AMQPError) as error:
            yield f"{host.hostname}: {error}"


class _Connection(impl_rabbit.Connection):  # type: ignore[misc]
    """The driver's connection, with the changes that this module's docstring lists."""

    def __init__(self, subscription: Subscription | None, *arguments: Any, **options: Any) -> None:
        self._subscription = subscription
        super().__init__(*arguments, **options)

    def ensure_connection(self) -> None:
        """Connect, and have kombu use `_connect` for this and every later attempt."""
        # kombu has no hook between its choice of a cluster's next broker and the handshake.
        self.connection._establish_connection = self._connect
        super().ensure_connection()

    def _connect(self) -> Any:
        """Open a connection to the current broker, checking its certificate and name."""
        client = self.connection
        transport, name = client.transport, client.hostname
        if client.ssl:
            # With no CA file, py-amqp loads the system's authorities. kombu would check no name,
            # or the first broker's name on every broker of a cluster.
            given = client.ssl if isinstance(client.ssl, dict) else {}
            client.ssl = {**given, "cert_reqs": ssl.CERT_REQUIRED, "server_hostname": name}
        try:
            return transport.establish_connection()
        except Exception as error:
            if self._subscription:
                self._subscription.status.failed(error)
            raise
        finally:
            client.hostname = name  # kombu replaces `localhost` with an address.

    def declare_topic_consumer(self, exchange_name: str, topic: str, callback: Any) -> None:
        """Declare the subscription's one queue, and ignore the driver's other topics."""
        if self._subscription and topic == self._subscription.key:
            try:
                self.declare_consumer(_Consumer(self._subscription, exchange_name, callback))
            except Exception:
                self.connection.collect()  # The driver would leave it open.
                raise

    def declare_fanout_consumer(self, topic: str, callback: Any) -> None:
        """Declare nothing, as accel sends no fanout messages."""

    def consume(self, timeout: float | None = None) -> None:
        """Receive messages, and treat a refusal as a timeout, so that the driver tries again.

        A broker may start to refuse at any time, as when it is upgraded.
        """
        try:
            super().consume(timeout)
        except MessageDeliveryFailure as error:
            if self._subscription:
                self._subscription.status.failed(error.__context__ or error)
            self.connection.collect()
            time.sleep(RETRY_INTERVAL)
            raise common.Timeout from error

    def _publish(self, exchange: Any, *arguments: Any, **options: Any) -> None:
        """Publish a message, after making sure that its exchange exists."""
        self.ensure_exchange(exchange.name)
        super()._publish(exchange, *arguments, **options)

    def _publish_and_creates_default_queue(
        self, exchange: Any, message: Any, routing_key: str, *_unused: Any
    ) -> None:
        """Send a notification. Its queue keeps it until somebody listens."""
        if routing_key not in self._declared_queues:
            self.ensure_exchange(exchange.name)
            self.ensure_queue(routing_key)
            self.channel.queue_bind(routing_key, exchange.name, routing_key)
            self._declared_queues.add(routing_key)
        self._publish(exchange, message, routing_key=routing_key)

    def ensure_exchange(self, name: str) -> None:
        """Declare an exchange, unless it exists with whatever options."""
        if name not in self._declared_exchanges:
            try:
                with self._spare_channel() as channel:
                    channel.exchange_declare(name, "topic", passive=True, auto_delete=False)
            except exceptions.NotFound:
                # Others that use quorum queues accept only a durable exchange.
                durable = self.durable or self._refuses_transient_queues(name)
                self.channel.exchange_declare(
                    name, "topic", durable=durable, auto_delete=self.amqp_auto_delete
                )
            self._declared_exchanges.add(name)

    def ensure_queue(self, name: str) -> None:
        """Declare a shared queue, unless it exists with whatever options."""
        if self.count_consumers(name) is not None:
            return
        forced = not self.durable and self._refuses_transient_queues(name)
        quorum = self.rabbit_quorum_queue or forced
        mirrored = self.rabbit_ha_queues and not quorum
        options = {
            "durable": self.durable or forced,
            "auto_delete": self.amqp_auto_delete and not quorum,
            "arguments": impl_rabbit._get_queue_arguments(
                mirrored, 0, quorum, self.rabbit_quorum_queue_config, False
            ),
        }
        with self._spare_channel() as channel:
            try:
                channel.queue_declare(name, **options)
            except exceptions.NotFound:
                # Its node does not answer. Deleting the queue lets another node have it.
                channel.queue_delete(name)
                channel.queue_declare(name, **options)

    def count_consumers(self, queue: str) -> int | None:
        """Return how many consumers a queue has, or None if there is no such queue."""
        with suppress(exceptions.NotFound), self._spare_channel() as channel:
            return int(channel.queue_declare(queue, passive=True).consumer_count)
        return None

    def _spare_channel(self) -> Any:
        """Open a channel for calls that may fail, as an error resets its prefetch and confirms."""
        return self.connection.channel()

    def _refuses_transient_queues(self, prefix: str) -> bool:
        """Whether the broker refuses transient queues, found by declaring one.

        That takes a connection of its own, as the broker refuses by closing the connection.
        """
        probe = self._connect()
        try:
            probe.channel().queue_declare(f"{prefix}-probe", arguments={"x-expires": 1000})
        except exceptions.InternalError as error:
            if "transient_nonexcl_queues" not in str(error):
                raise
            return True
        else:
            probe.close()
            return False
        finally:
            probe.collect()


class _Consumer(impl_rabbit.Consumer):  # type: ignore[misc]
    """The driver's consumer, which declares accel's queue and reports when it listens."""

    def __init__(
        self, subscription: Subscription, exchange: str, callback: Callable[[Any], None]
    ) -> None:
        key, self._subscription = subscription.key, subscription
        super().__init__(exchange, key, key, "topic", False, False, False, callback)

    def declare(self, conn: _Connection) -> None:
        """Declare and bind the listener's queue. The driver calls this after each reconnection."""
        name = key = self._subscription.key
        conn.ensure_exchange(self.exchange_name)
        if self._subscription.shared:
            conn.ensure_queue(name)
        else:
            # Every RabbitMQ allows an exclusive queue, and removes it with its connection. The
            # name is new, because the broker may not yet know that the last connection is dead.
            name = f"{key[: MAX_NAME - 33]}.{uuid.uuid4().hex}"
            conn.channel.queue_declare(name, exclusive=True, arguments={"x-queue-type": "classic"})
            # An earlier release's queue would go on receiving a copy of each message.
            if conn.count_consumers(key) == 0:
                conn.channel.queue_delete(key)
        conn.channel.queue_bind(name, self.exchange_name, key)
        arguments = {"x-cancel-on-ha-failover": True} if conn.enable_cancel_on_failover else None
        self.queue = Queue(name, channel=conn.channel, consumer_arguments=arguments)
        self._declared_on = conn.channel  # Or the driver would declare it again.

    def consume(self, conn: _Connection, tag: int) -> None:
        """Start to consume from the queue, and report that the listener is connected."""
        super().consume(conn, tag)
        self._subscription.status.listening()
