"""Reports and heartbeats. An unchanged host sends only a digest."""

from collections.abc import Callable, Sequence

from oslo_log import log

from accel.model.hardware import Skipped
from accel.model.messages import (
    Apply,
    DeviceReport,
    Heartbeat,
    MessageTransport,
    Report,
    host_digest,
)

LOG = log.getLogger(__name__)
FIRST_PROBE = 1.0
LAST_PROBE = 3.0


class Reporter:
    """Until the conductor confirms the host's state, heartbeats come sooner, and ask for an answer.

    That is how a lost report, the first one included, is made good within seconds.
    """

    def __init__(
        self,
        post: MessageTransport,
        host: str,
        node: str,
        boot_id: str,
        interval: float,
        clock: Callable[[], float],
        serial: int = 0,
        previous_boot_id: str | None = None,
    ) -> None:
        self.boot_id = boot_id
        self._previous_boot_id = previous_boot_id
        self._digest = ""
        self._other_boot_id: str | None = None
        self._post = post
        self._host = host
        self._node = node
        self._interval = interval
        self._clock = clock
        self._serial = serial
        self._confirmed: str | None = None
        self._beat_at = clock() + interval
        self._probe_at = clock()

    def report(
        self,
        addresses: Sequence[str],
        skipped: Sequence[Skipped],
        devices: Sequence[DeviceReport],
        *,
        routine: bool,
    ) -> None:
        self._serial += 1
        self._confirmed, self._probe_at = None, self._clock() + FIRST_PROBE
        report = Report(
            host=self._host,
            node=self._node,
            boot_id=self.boot_id,
            serial=self._serial,
            addresses=tuple(addresses),
            skipped=tuple(skipped),
            devices=tuple(devices),
            routine=routine,
            checks_boot_id=True,
            previous_boot_id=self._previous_boot_id,
        )
        self._post.to_conductor(report)

    def beat(self, skipped: Sequence[Skipped], devices: Sequence[DeviceReport]) -> None:
        """Send a heartbeat if one is due."""
        now = self._clock()
        self._digest = host_digest(self._node, self.boot_id, skipped, (d.digest for d in devices))
        unconfirmed = self._digest != self._confirmed
        if now >= self._beat_at or (unconfirmed and now >= self._probe_at):
            self._beat_at, self._probe_at = now + self._interval, now + LAST_PROBE
            self._send(wants_answer=unconfirmed)

    def answer_probe(self, token: str) -> None:
        self._send(probe=token)

    def announce_stop(self) -> None:
        """So that the machine's next boot is taken for the host at once."""
        self._send(stopping=True)

    def is_for_this_boot(self, order: Apply) -> bool:
        if order.boot_id in (None, self.boot_id):
            return True
        if order.boot_id != self._other_boot_id:
            self._other_boot_id = order.boot_id
            LOG.warning(
                "Ignoring the orders for boot %s, as this is boot %s. Unless this machine has "
                "just rebooted, another one has its host name; see `accel host show %s`",
                *(order.boot_id, self.boot_id, self._host),
            )
        return False

    def acknowledge(self, digest: str) -> None:
        self._confirmed = digest

    def skip_past(self, serial: int) -> None:
        self._serial = max(self._serial, serial)

    def _send(
        self, *, wants_answer: bool = False, probe: str | None = None, stopping: bool = False
    ) -> None:
        boots = self.boot_id, self._previous_boot_id
        self._post.to_conductor(
            Heartbeat(self._host, self._digest, wants_answer, *boots, probe, stopping)
        )
