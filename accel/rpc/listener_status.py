"""Tells the operator, in the log and in `systemctl status`, whether a service gets its messages."""

import os
import re
import socket
import time
from contextlib import suppress

from oslo_log import log

from accel.errors import escape_unprintable

LOG = log.getLogger(__name__)
REMINDER_INTERVAL = 60


class ListenerStatus:
    """Whether one topic's listener is connected to the broker.

    This is apart from systemd's readiness, which must not wait for a broker.
    """

    def __init__(self, topic: str) -> None:
        self._topic = topic
        # oslo.service removes the variable once the service is ready.
        self._systemd = os.environ.get("NOTIFY_SOCKET")
        self._cause: str | None = None
        self._remind_at = 0.0

    @property
    def failing(self) -> bool:
        return self._cause is not None

    def failed(self, error: BaseException) -> None:
        """Record that listening failed. The same cause is logged again only once a minute."""
        cause = escape_unprintable(str(error)) or type(error).__name__
        # The name of an agent's queue differs at each attempt.
        kind = re.sub(r"[0-9a-f]{32}", "", cause)
        if kind != self._cause or time.monotonic() >= self._remind_at:
            self._cause, self._remind_at = kind, time.monotonic() + REMINDER_INTERVAL
            text = f"Cannot listen to the broker, so {self._topic} gets no messages: {cause}"
            LOG.error("%s", text, exc_info=False)
            self._tell_systemd(text)

    def listening(self) -> None:
        """Record that the broker is delivering messages."""
        text = f"The broker is delivering the messages for {self._topic}"
        LOG.info("%s", text)
        if self.failing:
            self._cause = None
            self._tell_systemd(text)

    def _tell_systemd(self, text: str) -> None:
        """Set the status line that `systemctl status` shows, if systemd runs this service."""
        if self._systemd:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager, suppress(OSError):
                address = re.sub("^@", "\0", self._systemd)
                manager.sendto(f"STATUS={text}".encode(), socket.MSG_DONTWAIT, address)
