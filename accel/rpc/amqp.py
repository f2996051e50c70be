"""Messages through oslo.messaging. They are all casts: nobody waits for an answer."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import oslo_messaging as messaging
from amqp.exceptions import AMQPError
from oslo_config import cfg
from oslo_messaging.transport import RPCTransport

from accel.conf import loading
from accel.errors import Unavailable
from accel.model.messages import Heartbeat, Report, ToAgent, ToConductor, Wake
from accel.rpc import oslo_transport, rabbit, wire
from accel.rpc.listener_status import ListenerStatus
from accel.rpc.send_queue import SendQueue, run_logging_errors
from accel.rpc.wake_batcher import WakeBatcher

EXCHANGE = "accel"
CONDUCTOR = "accel-conductor"
ROUTINE = "accel-conductor-routine"
"""A queue of their own keeps a flood of heartbeats and first reports out of a bind's way."""
AGENT = "accel-agent"
MAX_HOST_NAME = rabbit.MAX_NAME - len(f"{AGENT}.")
STOP_TIMEOUT = 8


def check_agent_name(conf: cfg.ConfigOpts) -> None:
    """Raise BadConfiguration if `host` is too long for the name of an agent's queue."""
    if len(conf.host) > MAX_HOST_NAME:
        why = (
            f"it has {len(conf.host)} characters, but the name of an agent's queue has room "
            f"for only {MAX_HOST_NAME}"
        )
        raise loading.bad_option(conf, "DEFAULT", "host", why)


class AmqpTransport:
    """Sends and receives messages through a broker.

    It connects in the background, so a service starts whether or not the broker is up.
    """

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._conf = conf
        self._client = messaging.get_rpc_client(self._load_transport(), _target(CONDUCTOR))
        self._statuses = {topic: ListenerStatus(topic) for topic in (AGENT, CONDUCTOR, ROUTINE)}
        self._outgoing = SendQueue("outgoing messages")
        self._wakes = WakeBatcher(lambda wake: self._send(self._client, wake))

    def to_conductor(self, message: ToConductor) -> None:
        """Queue a message for any conductor. Wakes are merged; routine messages go apart."""
        if self._statuses[AGENT].failing:
            return  # An agent that gets no orders must look silent, or it would be given binds.
        if isinstance(message, Wake):
            self._wakes.put(message)
        elif isinstance(message, Heartbeat) or (isinstance(message, Report) and message.routine):
            self._enqueue(self._client.prepare(topic=ROUTINE), message)
        else:
            self._enqueue(self._client, message)

    def to_agent(self, host: str, message: ToAgent) -> None:
        self._enqueue(self._client.prepare(topic=AGENT, server=host), message)

    @contextmanager
    def listening(self, topic: str, receive: Callable[[Any], None]) -> Iterator[None]:
        """Pass the topic's messages to `receive` during the block.

        `receive` is called from one thread, and must return quickly. Afterwards it has had every
        message that was taken; the others stay with the broker.
        """
        host, status, shared = self._conf.host, self._statuses[topic], topic != AGENT
        key = topic if shared else f"{topic}.{host}"
        transport = self._load_transport(rabbit.Subscription(key, shared, status))
        target, stop, started = _target(topic, host), threading.Event(), threading.Event()

        def serve() -> None:
            while not stop.is_set():
                server = messaging.get_rpc_server(transport, target, [_Endpoint(receive)])
                try:
                    server.start(1)
                except Exception as error:
                    # The library waits for a broker that is away, but not for one that refuses.
                    wrapped = isinstance(error, messaging.MessageDeliveryFailure)
                    status.failed((wrapped and error.__context__) or error)
                    stop.wait(rabbit.RETRY_INTERVAL)
                else:
                    started.set()
                    stop.wait()
                    server.stop()
                    server.wait()

        thread = threading.Thread(target=run_logging_errors, args=[serve], name=topic, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            if started.is_set():
                thread.join(STOP_TIMEOUT)  # It waits for ever if the broker is away.

    def close(self) -> None:
        self._wakes.close()
        self._outgoing.close()

    def _load_transport(self, subscription: rabbit.Subscription | None = None) -> Any:
        """Load an oslo.messaging transport whose messages expire, for sending or for a listener."""
        create = partial(messaging.get_rpc_transport, transport_cls=_ExpiringTransport)
        return oslo_transport.load(self._conf, "DEFAULT", create, subscription)

    def _enqueue(self, client: Any, message: ToConductor | ToAgent) -> None:
        self._outgoing.put(lambda: self._send(client, message))

    def _send(self, client: Any, message: ToConductor | ToAgent) -> None:
        """Send a message now. Raise Unavailable if the broker refuses it."""
        try:
            client.cast({}, "deliver", **wire.encode(message))
        except (messaging.MessageDeliveryFailure, AMQPError) as error:
            raise Unavailable(f"The broker refused a message: {error}") from error


class _ExpiringTransport(RPCTransport):  # type: ignore[misc]
    """Gives each message an expiry, or a queue would grow while its listeners are away.

    The RabbitMQ driver makes a timeout the message's expiry, but only a call is given one, and
    oslo.messaging has no public hook. tests/unit/rpc/test_private_names.py guards the name.
    """

    def _send(self, *arguments: Any, **options: Any) -> Any:
        """Send as the library does, with `host_timeout` as the message's expiry."""
        return super()._send(*arguments, **{**options, "timeout": self.conf.host_timeout})


class _Endpoint:
    """The RPC endpoint: it decodes each message and passes it on."""

    target = messaging.Target(version=wire.VERSION)

    def __init__(self, receive: Callable[[Any], None]) -> None:
        self._receive = receive

    def deliver(self, _context: object, kind: str, body: object) -> None:
        run_logging_errors(lambda: self._receive(wire.decode(kind, body)))


def _target(topic: str, server: str | None = None) -> Any:
    """Return the oslo.messaging address of a topic, or of one server on it."""
    return messaging.Target(exchange=EXCHANGE, topic=topic, server=server, version=wire.VERSION)
