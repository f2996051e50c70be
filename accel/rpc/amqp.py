"""Messages through oslo.messaging. They are all casts: nobody waits for an answer."""

import threading
from collections.abc import Callable
from typing import Any

import oslo_messaging as messaging
from oslo_config import cfg

from accel.conf import loading
from accel.model.messages import ToAgent, ToConductor
from accel.rpc import wire
from accel.rpc.mailbox import Mailbox, survive

EXCHANGE = "accel"
CONDUCTOR = "accel-conductor"
AGENT = "accel-agent"


class AmqpPost:
    """It connects in the background, so a service starts whether or not the broker is up."""

    def __init__(self, conf: cfg.ConfigOpts) -> None:
        self._host = conf.host
        try:
            self._transport = messaging.get_rpc_transport(conf)
        except (messaging.MessagingException, ValueError) as error:
            # The library's own message would quote the URL, password and all.
            why = "it is not a transport URL such as rabbit://USER:PASSWORD@HOST:5672/VHOST"
            raise loading.bad_option(conf, "DEFAULT", "transport_url", why) from error
        self._client = messaging.get_rpc_client(self._transport, _target(CONDUCTOR))
        loading.check(conf)
        self._outgoing = Mailbox("outgoing messages")

    def to_conductor(self, message: ToConductor) -> None:
        self._cast(self._client, message)

    def to_agent(self, host: str, message: ToAgent) -> None:
        self._cast(self._client.prepare(topic=AGENT, server=host), message)

    def listen(self, topic: str, receive: Callable[[Any], None]) -> None:
        """`receive` is called from one thread, and must return quickly."""
        target = _target(topic, server=self._host)
        server = messaging.get_rpc_server(self._transport, target, [_Endpoint(receive)])
        start = threading.Thread(target=server.start, args=[1], name=topic, daemon=True)
        start.start()

    def close(self) -> None:
        self._outgoing.close()

    def _cast(self, client: Any, message: ToConductor | ToAgent) -> None:
        self._outgoing.put(lambda: client.cast({}, "deliver", **wire.encode(message)))


class _Endpoint:
    target = messaging.Target(version=wire.VERSION)

    def __init__(self, receive: Callable[[Any], None]) -> None:
        self._receive = receive

    def deliver(self, _context: object, kind: str, body: object) -> None:
        survive(lambda: self._receive(wire.decode(kind, body)))


def _target(topic: str, server: str | None = None) -> Any:
    return messaging.Target(exchange=EXCHANGE, topic=topic, server=server, version=wire.VERSION)
