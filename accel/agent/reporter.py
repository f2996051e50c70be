"""Sends reports and heartbeats to the conductor. An unchanged host sends only a digest."""

from collections.abc import Callable, Sequence

from oslo_log import log

from accel.model.hardware import Skipped
from accel.model.messages import (
    Apply,
    CheckUse,
    DeviceReport,
    Heartbeat,
    MessageTransport,
    Report,
    UseReport,
    host_digest,
)

LOG = log.getLogger(__name__)
FIRST_CONFIRM_DELAY = 1.0
CONFIRM_INTERVAL = 3.0


class Reporter:
    """Numbers a host's reports, and sends its heartbeats.

    Until the conductor confirms the host's state, heartbeats come sooner and ask for an answer.
    That is how a lost report, the first one included, is sent again within seconds.
    """

    def __init__(
        self,
        transport: MessageTransport,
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
        self._transport = transport
        self._host = host
        self._node = node
        self._interval = interval
        self._clock = clock
        self._serial = serial
        self._confirmed: str | None = None
        self._heartbeat_at = clock() + interval
        self._confirm_at = clock()

    def send_report(
        self,
        addresses: Sequence[str],
        skipped: Sequence[Skipped],
        devices: Sequence[DeviceReport],
        *,
        routine: bool,
    ) -> None:
        """Send the state of `devices`. `routine` says that no bind is known to wait for it."""
        self._serial += 1
        self._confirmed, self._confirm_at = None, self._clock() + FIRST_CONFIRM_DELAY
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
        self._transport.to_conductor(report)

    def heartbeat_if_due(self, skipped: Sequence[Skipped], devices: Sequence[DeviceReport]) -> None:
        """Send the digest of the host's state, if the interval has passed or it is unconfirmed."""
        now = self._clock()
        self._digest = host_digest(self._node, self.boot_id, skipped, (d.digest for d in devices))
        unconfirmed = self._digest != self._confirmed
        if now >= self._heartbeat_at or (unconfirmed and now >= self._confirm_at):
            self._heartbeat_at, self._confirm_at = now + self._interval, now + CONFIRM_INTERVAL
            self._send_heartbeat(wants_answer=unconfirmed)

    def answer_probe(self, token: str) -> None:
        """Send a heartbeat with a probe's token, to show that this boot is running."""
        self._send_heartbeat(probe=token)

    def answer_check(self, question: CheckUse, in_use: str | None) -> None:
        """Say why one of the units in question may be open, or with None that none is."""
        self._transport.to_conductor(
            UseReport(
                host=self._host, binding=question.binding, asked_at=question.asked_at, in_use=in_use
            )
        )

    def announce_stop(self) -> None:
        """Say that the agent is stopping, so that the next boot is not suspected as a clone."""
        self._send_heartbeat(stopping=True)

    def is_for_this_boot(self, order: Apply) -> bool:
        """Return whether an order is for this boot, and warn once about each other boot."""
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
        """Record that the conductor knows the state with this digest."""
        self._confirmed = digest

    def advance_serial(self, serial: int) -> None:
        """Make later reports' serials higher than this one, which the conductor has seen."""
        self._serial = max(self._serial, serial)

    def _send_heartbeat(
        self, *, wants_answer: bool = False, probe: str | None = None, stopping: bool = False
    ) -> None:
        boots = self.boot_id, self._previous_boot_id
        self._transport.to_conductor(
            Heartbeat(self._host, self._digest, wants_answer, *boots, probe, stopping)
        )
