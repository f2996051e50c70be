"""One device's queue: its passes run one at a time, and a hung one holds up no other device."""

from dataclasses import dataclass, field

from accel.agent.reconcile.reconciler import Reconciler
from accel.model.hardware import Skipped
from accel.model.messages import Apply, CheckUse, DeviceReport


@dataclass
class PendingCheck:
    """A conductor's question whether a binding's units are open, and what is known so far."""

    question: CheckUse
    waiting_for: set[str]
    """The addresses of the devices that have yet to look."""
    in_use: str | None = None


@dataclass(eq=False)
class DeviceQueue:
    """The waiting orders and the scheduling state of one device's passes.

    Everything but the reconciler is guarded by the agent's lock.
    """

    address: str
    reconciler: Reconciler
    last_report: DeviceReport | None
    """As the last pass, or else the journal, left the device."""
    needed_digests: set[str]
    claimants: list[str] = field(default_factory=list)
    """The drivers whose scans list the address, in order of precedence."""
    orders: dict[str, Apply] = field(default_factory=dict)
    """By deployable, the newest order that no pass has taken yet."""
    fetch_errors: dict[str, Exception] = field(default_factory=dict)
    """By digest, the failed downloads that the next pass is to be told of."""
    checks: dict[str, PendingCheck] = field(default_factory=dict)
    """By binding, the last question that this device has yet to look into."""
    running: bool = False
    """A pass is running, or the checks are."""
    checked: bool = False
    """The checks ran last, so a pass that is due goes before any more of them."""
    rerun: bool = False
    """Another pass is due as soon as the running one ends."""
    resumed: bool = False
    """A pass that waited for the other members of a partition is being repeated."""
    hung: bool = False
    forgotten: bool = False
    """It is missing, and goes unreported until its state changes. Its journal stays."""
    just_forgotten: bool = False
    """Its next pass has yet to be told that the ledger has forgotten it."""
    passes: int = 0
    retries: int = 0
    retry_at: float | None = None
    sent_report: DeviceReport | None = None
    skipped: list[Skipped] = field(default_factory=list)

    def add_order(self, order: Apply) -> None:
        """Keep an order for the next pass. Each is complete, so only the newest is kept."""
        waiting = self.orders.get(order.deployable)
        if waiting is None or order.generation >= waiting.generation:
            self.orders[order.deployable] = order
