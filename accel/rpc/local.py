"""Messages within one process. They pass through JSON, as they would through a broker."""

import json
import threading
from collections.abc import Callable
from typing import Any

from accel.model.messages import ToAgent, ToConductor
from accel.rpc import wire
from accel.rpc.send_queue import SendQueue


class LocalTransport:
    """Delivers messages, on one thread, to the receivers set in `conductor` and `agents`."""

    def __init__(self) -> None:
        self.conductor: Callable[[ToConductor], None] | None = None
        self.agents: dict[str, Callable[[ToAgent], None]] = {}
        self._queue = SendQueue("messages")

    def to_conductor(self, message: ToConductor) -> None:
        self._deliver(self.conductor, message)

    def to_agent(self, host: str, message: ToAgent) -> None:
        self._deliver(self.agents.get(host), message)

    def wait_until_idle(self) -> None:
        """Wait until what has been sent so far has been handled."""
        done = threading.Event()
        self._queue.put(done.set)
        done.wait()

    def close(self) -> None:
        self._queue.close()

    def _deliver(self, to: Callable[[Any], None] | None, message: ToConductor | ToAgent) -> None:
        """Queue a message for a receiver. With none, the message is lost."""
        if to:
            text = json.dumps(wire.encode(message))
            self._queue.put(lambda: to(wire.decode(**json.loads(text))))
