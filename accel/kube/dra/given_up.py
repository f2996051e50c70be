"""Releases the devices that claims have given up after their card's free part changed its type.

Such a device is in the slices until then, so the scheduler may allocate it again. If it were
released at once, its place could be advertised as the new type too.
"""

from collections.abc import Sequence

from accel.kube.binder import Binder
from accel.kube.checkpoint import Checkpoint, PreparedDevice
from accel.kube.dra.claims import allocated_devices
from accel.kube.inventory import NodeInventory
from accel.kube.k8s_client import K8sClient
from accel.kube.settings import Settings


class GivenUpDevices:
    def __init__(
        self,
        settings: Settings,
        k8s: K8sClient,
        inventory: NodeInventory,
        checkpoint: Checkpoint,
        binder: Binder,
    ) -> None:
        self._settings = settings
        self._k8s = k8s
        self._inventory = inventory
        self._checkpoint = checkpoint
        self._binder = binder
        self._unlisted_since: dict[str, float] = {}
        """By the device's binding."""

    def note_unlisted(self, devices: Sequence[PreparedDevice]) -> None:
        """Start the wait for each given-up device. Call this once the slices are published."""
        now, before = self._settings.clock(), self._unlisted_since
        self._unlisted_since = {
            device.binding: before.get(device.binding, now)
            for device in devices
            if device.given_up and self._inventory.is_withdrawn(device.name)
        }

    def release_due(self) -> None:
        """Release those that no claim has after a retype's wait, and those on offer again."""
        now, due = self._settings.clock(), []
        for device in (each for each in self._checkpoint.dra_devices() if each.given_up):
            if not self._inventory.is_withdrawn(device.name):
                self._checkpoint.run_if_unchanged(device, self._binder.release)
            elif now - self._unlisted_since.get(device.binding, now) >= self._settings.grace / 3:
                due.append(device)
        claims = self._k8s.list_claims() if due else []
        allocated = {(each.pool, each.name) for c in claims for each in allocated_devices(c)}
        for device in due:
            if (self._settings.node, device.name) not in allocated:
                self._checkpoint.run_if_unchanged(device, self._binder.release)
