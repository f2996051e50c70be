"""Handles the conductor's messages: sends orders, and records reports and heartbeats."""

from collections.abc import Callable, Collection, Sequence
from datetime import timedelta

from oslo_log import log

from accel.ledger import clock_jumps
from accel.ledger.sharing import lease_expiry
from accel.ledger.sync import bind_timeouts, heartbeats, orders, reports
from accel.ledger.transaction import Ledger
from accel.model.messages import (
    Heartbeat,
    MessageTransport,
    Report,
    Resync,
    ToConductor,
    UseReport,
    Wake,
)

LOG = log.getLogger(__name__)


class Conductor:
    """Connects agents to the ledger. It keeps no state, so any conductor can take any message."""

    def __init__(
        self,
        ledger: Ledger,
        transport: MessageTransport,
        bind_timeout: timedelta,
        on_nova_event: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_nova_event = on_nova_event
        self._ledger = ledger
        self._transport = transport
        self._bind_timeout = bind_timeout

    def receive(self, message: ToConductor) -> None:
        """Handle one message: send the orders for a wake, or record what an agent says."""
        match message:
            case Wake():
                self._send_orders(message.deployables, log.DEBUG)
            case Report():
                result = self._ledger.write(reports.record_report, message)
                if result.has_nova_events:
                    self._on_nova_event()
                for answer in result.answers:
                    self._transport.to_agent(message.host, answer)
            case UseReport():
                self._ledger.write(lease_expiry.record_answer, message)
            case Heartbeat():
                for answer in self._ledger.write(heartbeats.record_heartbeat, message):
                    self._transport.to_agent(message.host, answer)

    def receive_heartbeats(
        self, beats: Sequence[Heartbeat], no_resync: Collection[str]
    ) -> list[Heartbeat]:
        """Record many heartbeats in one transaction, and return those whose hosts were locked.

        The hosts in `no_resync` are not asked for a report, even if one is needed.
        """
        answers = self._ledger.write(heartbeats.record_heartbeats, beats)
        for beat in beats:
            for answer in answers.get(beat, ()):
                if not (isinstance(answer, Resync) and beat.host in no_resync):
                    self._transport.to_agent(beat.host, answer)
        return [beat for beat in beats if beat not in answers]

    def tick(self) -> None:
        """Check the clock, fail the binds that have timed out, and resend unfinished orders."""
        clock_jumps.check_clock(self._ledger)
        for deployable, van in self._ledger.read(bind_timeouts.overdue_binds, self._bind_timeout):
            self._ledger.write(bind_timeouts.fail_overdue_bind, deployable, van, self._bind_timeout)
        if due := self._ledger.read(orders.due_for_resend):
            self._ledger.write(orders.schedule_resend, due)
            self._send_orders(due, log.INFO)

    def _send_orders(self, deployables: Collection[int], level: int) -> None:
        """Send the order of each of these deployables, by id, to its agent. Log it at `level`."""
        for host, order in self._ledger.read(orders.build_orders, deployables):
            for van, request_id in order.requests.items():
                LOG.log(level, "Sending %r the order for VAN %s of %s", host, van, request_id)
            self._transport.to_agent(host, order)
