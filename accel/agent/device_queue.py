"""One device's queue: its passes run one at a time, and a hung one holds up no other device."""

from dataclasses import dataclass, field

from accel.agent.reconcile.reconciler import Reconciler
from accel.model.hardware import Skipped
from accel.model.messages import Apply, DeviceReport


@dataclass(eq=False)
class DeviceQueue:
    """Everything but the reconciler is guarded by the agent's lock."""

    address: str
    reconciler: Reconciler
    last: DeviceReport | None
    """As the last pass, or else the journal, left the device."""
    images: set[str]
    claimants: list[str] = field(default_factory=list)
    orders: dict[str, Apply] = field(default_factory=dict)
    fetch_errors: dict[str, Exception] = field(default_factory=dict)
    running: bool = False
    again: bool = False
    hung: bool = False
    forgotten: bool = False
    """It is missing, and goes unreported until there is news of it. Its journal stays."""
    just_forgotten: bool = False
    """Its next pass has yet to hear that the ledger has forgotten it."""
    passes: int = 0
    retries: int = 0
    retry_at: float | None = None
    published: DeviceReport | None = None
    skipped: list[Skipped] = field(default_factory=list)

    def queue(self, order: Apply) -> None:
        """Each order is complete, so only the newest matters."""
        waiting = self.orders.get(order.deployable)
        if waiting is None or order.generation >= waiting.generation:
            self.orders[order.deployable] = order
