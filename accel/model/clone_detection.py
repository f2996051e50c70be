"""Tells a reboot from a clone, when a second boot id is heard under one host name.

One boot is the host: its reports are recorded, and orders are addressed to it. Any other boot is
a contender. A contender becomes the host once it has been heard for a while and the host's boot
has not. It is a clone if both are shown to be running.

Waiting is summed from one message to the next, with a limit on each step. So neither an outage of
the broker nor a clock that jumps makes a running machine look silent.
"""

from dataclasses import dataclass, field
from datetime import datetime

MAX_STEP = 4.0
"""Seconds. An agent whose state is not acknowledged sends a heartbeat every three."""
MAX_CONTENDERS = 32
CLONE_MEMORY = 24 * 3600
"""Seconds for which a silent clone is remembered, so that it is still a clone after a reboot."""


@dataclass(frozen=True, kw_only=True)
class MessageOrigin:
    """What one report or heartbeat says of its sender."""

    boot_id: str
    legacy: bool
    """Its agent is from before orders named a boot: it obeys any, and answers no probe."""
    previous_boot_id: str | None = None
    probe: str | None = None
    is_heartbeat: bool = False


@dataclass(frozen=True)
class BootTimeouts:
    takeover_wait: float
    """Seconds for which a contender must be heard alone before it becomes the host."""
    host_timeout: float
    """Seconds without a message after which a machine counts as stopped."""


@dataclass(kw_only=True)
class Contender:
    """A boot, other than the host's own, that has been heard under the host's name."""

    boot_id: str
    seen_at: datetime
    legacy: bool
    probe: str
    """A random token. A message that repeats it was sent after this boot was first heard."""
    answered: bool = False
    """It has repeated the probe."""
    host_answered: bool = False
    """The host's boot has repeated the probe."""
    heard_for: float = 0
    """Seconds for which it has been heard in all."""
    alone_for: float = 0
    """Seconds for which it has been heard since the host's boot last was."""
    silent_for: float = 0
    """Seconds for which the host's boot has been heard since it last was."""
    clone: bool = False
    barred: bool = False
    """It is certain to be a clone, so only an admin can make it the host."""
    running: bool = True


@dataclass
class BootTracker:
    """The other boots heard under a host's name. It is empty except around a reboot or a clone."""

    contenders: list[Contender] = field(default_factory=list)
    host_stopped: bool = False
    """The host's agent has said that it is stopping, so the next boot need not wait."""
    host_checks_orders: bool = False
    """The host's agent is known not to be a legacy one."""

    def __bool__(self) -> bool:
        return bool(self.contenders) or self.host_stopped

    @property
    def clones(self) -> list[Contender]:
        """The contenders that are known to be other machines, and are running."""
        return [each for each in self.contenders if each.clone and each.running]

    @property
    def has_legacy_contender(self) -> bool:
        """Whether a running contender has an agent so old that it obeys any boot's orders."""
        return any(each.legacy and each.running for each in self.contenders)

    @property
    def blocks_orders(self) -> bool:
        """Whether a contender would obey every order that the host's agent can read."""
        return self.has_legacy_contender and not self.host_checks_orders

    def find(self, boot_id: str | None) -> Contender | None:
        return next((each for each in self.contenders if each.boot_id == boot_id), None)

    def record_host_message(
        self, origin: MessageOrigin, host_seen_at: datetime, now: datetime, timeouts: BootTimeouts
    ) -> None:
        """Update the contenders for a message from the host's boot, and drop long-silent ones."""
        self.host_checks_orders = not origin.legacy
        # An agent's last reports travel in another queue, and may arrive after its stop.
        self.host_stopped &= not origin.is_heartbeat
        for each in self.contenders:
            each.alone_for = 0
            since = max(host_seen_at, each.seen_at)
            each.silent_for += _capped_seconds(since, now, timeouts.host_timeout / 2)
            each.seen_at = min(each.seen_at, now)
            each.running &= each.silent_for < timeouts.host_timeout
            each.host_answered |= origin.probe == each.probe
            if origin.legacy or each.legacy:
                # Without probes, only time shows that this is no late message from before a
                # reboot. The broker keeps none for longer than host_timeout.
                each.clone |= each.heard_for >= timeouts.takeover_wait
                each.barred |= each.clone and each.heard_for > timeouts.host_timeout
            _bar_if_both_answered(each)
        self.contenders = [
            each
            for each in self.contenders
            if each.silent_for < (CLONE_MEMORY if each.barred else timeouts.takeover_wait)
        ]

    def record_contender_message(
        self,
        origin: MessageOrigin,
        host_seen_at: datetime,
        now: datetime,
        timeouts: BootTimeouts,
        new_probe: str,
    ) -> Contender | None:
        """Record a message from another boot. Return its record, or None if it is now the host.

        `new_probe` is the token to use if this boot has not been heard before.
        """
        sender = self.find(origin.boot_id) or self._add_contender(origin, now, new_probe)
        sender.heard_for += _capped_seconds(sender.seen_at, now, MAX_STEP)
        # Its own answer shows that it runs, and that the host's boot has had time to answer too.
        if sender.answered or sender.legacy:
            since = max(host_seen_at, sender.seen_at) if host_seen_at <= now else sender.seen_at
            sender.alone_for += _capped_seconds(since, now, MAX_STEP)
        sender.seen_at, sender.silent_for, sender.running = now, 0, True
        sender.legacy = origin.legacy
        sender.answered |= origin.probe == sender.probe
        _bar_if_both_answered(sender)
        has_waited = sender.alone_for >= timeouts.takeover_wait
        if sender.barred or not (has_waited or self.host_stopped):
            return sender
        self.promote(sender)
        return None

    def promote(self, successor: Contender) -> None:
        """Make a contender the host. What the others showed about the former host is dropped."""
        self.contenders = [c for c in self.contenders if c.barred and c is not successor]
        self.host_stopped, self.host_checks_orders = False, not successor.legacy

    def _add_contender(self, origin: MessageOrigin, now: datetime, probe: str) -> Contender:
        """Add a boot that is heard for the first time. If there are too many, drop the stalest."""
        new = Contender(boot_id=origin.boot_id, seen_at=now, legacy=origin.legacy, probe=probe)
        if (earlier := self.find(origin.previous_boot_id)) and earlier.barred:
            # A clone has rebooted.
            new.clone = new.barred = True
            earlier.running = False
        self.contenders.sort(key=lambda each: (not each.running, each.silent_for))
        self.contenders[MAX_CONTENDERS - 1 :] = [new]
        return new


def _bar_if_both_answered(contender: Contender) -> None:
    """Mark a contender as certainly a clone if both it and the host have answered its probe.

    Both were then running when the probe's token was made.
    """
    if contender.answered and contender.host_answered:
        contender.clone = contender.barred = True


def _capped_seconds(since: datetime, now: datetime, limit: float) -> float:
    """Return the seconds from `since` to `now`, but at least 0 and at most `limit`."""
    return min(max((now - since).total_seconds(), 0), limit)
