"""The conductor's steps. It keeps nothing between them, so any conductor can take any."""

from collections.abc import Callable, Collection, Sequence
from datetime import timedelta

from oslo_log import log

from accel.ledger import clock_jumps
from accel.ledger.sync import heartbeats, orders, reports
from accel.ledger.transaction import Ledger
from accel.model.messages import Heartbeat, MessageTransport, Report, Resync, ToConductor, Wake

LOG = log.getLogger(__name__)


class Conductor:
    def __init__(
        self,
        ledger: Ledger,
        post: MessageTransport,
        bind_timeout: timedelta,
        on_news_for_nova: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_news_for_nova = on_news_for_nova
        self._ledger = ledger
        self._post = post
        self._bind_timeout = bind_timeout

    def receive(self, message: ToConductor) -> None:
        match message:
            case Wake():
                self._send_orders(message.deployables, log.DEBUG)
            case Report():
                recorded = self._ledger.write(reports.record_report, message)
                if recorded.has_nova_events:
                    self._on_news_for_nova()
                for answer in recorded.answers:
                    self._post.to_agent(message.host, answer)
            case Heartbeat():
                for answer in self._ledger.write(heartbeats.record_heartbeat, message):
                    self._post.to_agent(message.host, answer)

    def receive_heartbeats(
        self, beats: Sequence[Heartbeat], unasked: Collection[str]
    ) -> list[Heartbeat]:
        """Take many heartbeats in one transaction. Returns those that need their own.

        The `unasked` hosts are not asked for a report, even if one is needed.
        """
        answers = self._ledger.write(heartbeats.record_heartbeats, beats)
        for beat in beats:
            for answer in answers.get(beat, ()):
                if not (isinstance(answer, Resync) and beat.host in unasked):
                    self._post.to_agent(beat.host, answer)
        return [beat for beat in beats if beat not in answers]

    def tick(self) -> None:
        """Make up for lost messages, and end the binds that have taken too long."""
        clock_jumps.check_clock(self._ledger)
        for deployable, van in self._ledger.read(orders.overdue_binds, self._bind_timeout):
            self._ledger.write(orders.fail_overdue_bind, deployable, van, self._bind_timeout)
        if due := self._ledger.read(orders.due_for_resend):
            self._ledger.write(orders.schedule_resend, due)
            self._send_orders(due, log.INFO)

    def _send_orders(self, deployables: Collection[int], level: int) -> None:
        for host, order in self._ledger.read(orders.build_orders, deployables):
            for van, request_id in order.requests.items():
                LOG.log(level, "Sending %r the order for VAN %s of %s", host, van, request_id)
            self._post.to_agent(host, order)
