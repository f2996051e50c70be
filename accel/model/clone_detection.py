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
    """In seconds."""

    takeover_wait: float
    host_timeout: float


@dataclass(kw_only=True)
class Contender:
    boot_id: str
    seen_at: datetime
    legacy: bool
    probe: str
    """A random token. A message that repeats it was sent after this boot was first heard."""
    answered: bool = False
    host_answered: bool = False
    heard_for: float = 0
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
    """Stored with a host, and empty except around a reboot or while there is a clone."""

    contenders: list[Contender] = field(default_factory=list)
    host_stopped: bool = False
    """The host's agent has said that it is stopping, so the next boot need not wait."""
    host_checks_orders: bool = False
    """The host's agent is known not to be a legacy one."""

    def __bool__(self) -> bool:
        return bool(self.contenders) or self.host_stopped

    @property
    def clones(self) -> list[Contender]:
        return [each for each in self.contenders if each.clone and each.running]

    @property
    def has_legacy_contender(self) -> bool:
        return any(each.legacy and each.running for each in self.contenders)

    @property
    def blocks_orders(self) -> bool:
        """Whether a contender would obey every order that the host's agent can read."""
        return self.has_legacy_contender and not self.host_checks_orders

    def find(self, boot_id: str | None) -> Contender | None:
        return next((each for each in self.contenders if each.boot_id == boot_id), None)

    def record_host_message(
        self, contact: MessageOrigin, last: datetime, now: datetime, limits: BootTimeouts
    ) -> None:
        """Take a message from the host's boot, which was last heard at `last`."""
        self.host_checks_orders = not contact.legacy
        # An agent's last reports travel in another queue, and may arrive after its word of a stop.
        self.host_stopped &= not contact.is_heartbeat
        for each in self.contenders:
            each.alone_for = 0
            each.silent_for += _step(max(last, each.seen_at), now, limits.host_timeout / 2)
            each.seen_at = min(each.seen_at, now)
            each.running &= each.silent_for < limits.host_timeout
            each.host_answered |= contact.probe == each.probe
            if contact.legacy or each.legacy:
                # Without probes, only time shows that this is no late message from before a
                # reboot. The broker keeps none for longer than host_timeout.
                each.clone |= each.heard_for >= limits.takeover_wait
                each.barred |= each.clone and each.heard_for > limits.host_timeout
            _judge(each)
        self.contenders = [
            each
            for each in self.contenders
            if each.silent_for < (CLONE_MEMORY if each.barred else limits.takeover_wait)
        ]

    def record_contender_message(
        self,
        contact: MessageOrigin,
        last: datetime,
        now: datetime,
        limits: BootTimeouts,
        new_probe: str,
    ) -> Contender | None:
        """Take a message from another boot. Returns its record, or None if it is now the host.

        The host's boot was last heard at `last`.
        """
        sender = self.find(contact.boot_id) or self._add(contact, now, new_probe)
        sender.heard_for += _step(sender.seen_at, now, MAX_STEP)
        # Its own answer shows that it runs, and that the host's boot has had time to answer too.
        if sender.answered or sender.legacy:
            since = max(last, sender.seen_at) if last <= now else sender.seen_at
            sender.alone_for += _step(since, now, MAX_STEP)
        sender.seen_at, sender.silent_for, sender.running = now, 0, True
        sender.legacy = contact.legacy
        sender.answered |= contact.probe == sender.probe
        _judge(sender)
        has_waited = sender.alone_for >= limits.takeover_wait
        if sender.barred or not (has_waited or self.host_stopped):
            return sender
        self.promote(sender)
        return None

    def promote(self, successor: Contender) -> None:
        """Make a contender the host. What the others showed about the former host is dropped."""
        self.contenders = [c for c in self.contenders if c.barred and c is not successor]
        self.host_stopped, self.host_checks_orders = False, not successor.legacy

    def _add(self, contact: MessageOrigin, now: datetime, probe: str) -> Contender:
        new = Contender(boot_id=contact.boot_id, seen_at=now, legacy=contact.legacy, probe=probe)
        if (earlier := self.find(contact.previous_boot_id)) and earlier.barred:
            # A clone has rebooted.
            new.clone = new.barred = True
            earlier.running = False
        self.contenders.sort(key=lambda each: (not each.running, each.silent_for))
        self.contenders[MAX_CONTENDERS - 1 :] = [new]
        return new


def _judge(contender: Contender) -> None:
    """Both answered one probe, so both were running when its token was made."""
    if contender.answered and contender.host_answered:
        contender.clone = contender.barred = True


def _step(since: datetime, now: datetime, limit: float) -> float:
    return min(max((now - since).total_seconds(), 0), limit)
