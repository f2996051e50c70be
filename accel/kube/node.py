"""accel-kube on one node: starts its servers, and keeps accel and Kubernetes in step."""

import fcntl
from contextlib import ExitStack

from accel.client import ClientError, Van
from accel.client.kube_supply import SupplyClient
from accel.kube.binder import Binder
from accel.kube.cdi_files import CdiFiles
from accel.kube.checkpoint import SUPPLY_LOCK, Checkpoint, PreparedDevice
from accel.kube.demand.pending_pods import PendingPods
from accel.kube.demand.retypes import RetypeAnswers, RetypeResponder
from accel.kube.device_plugin.allocations import PluginAllocations
from accel.kube.device_plugin.server import DevicePlugin
from accel.kube.dra import slices
from accel.kube.dra.driver import DraDriver
from accel.kube.dra.given_up import GivenUpDevices
from accel.kube.errors import FailureLog, KubeError
from accel.kube.inventory import NodeInventory
from accel.kube.k8s_client import K8sClient
from accel.kube.kubevirt import KubeVirtCheck
from accel.kube.settings import Settings


class Node:
    """Serves the kubelet until `stack` is closed. Closing it releases no device."""

    def __init__(
        self, settings: Settings, client: SupplyClient, k8s: K8sClient, stack: ExitStack
    ) -> None:
        self._settings = settings
        self._client = client
        self._k8s = k8s
        _lock_state_dir(settings, stack)
        cdi_files = self._cdi_files = CdiFiles(settings)
        self._kubevirt = KubeVirtCheck(settings, k8s)
        inventory = self._inventory = NodeInventory(settings, self._kubevirt.why_withheld)
        checkpoint = self._checkpoint = Checkpoint(settings.state_dir / "leases")
        binder = self._binder = Binder(client, checkpoint, cdi_files)
        self._dra = DraDriver(settings, k8s, inventory, checkpoint, binder, cdi_files)
        self._allocations = PluginAllocations(
            settings, k8s, inventory, checkpoint, binder, cdi_files
        )
        self._given_up = GivenUpDevices(settings, k8s, inventory, checkpoint, binder)
        self._pending_pods = PendingPods(settings, k8s)
        self._retypes = RetypeResponder(settings, k8s, self._dra.over_quota)
        self._failures = FailureLog()
        self._next_claim_check = 0.0
        # A resource that is no longer configured is served for the pods that still have it.
        resources = [each.name for each in settings.resources]
        resources += [device.resource for device in checkpoint.plugin_devices()]
        self._plugins = [
            DevicePlugin(name, settings, inventory, checkpoint, self._allocations)
            for name in dict.fromkeys(resources)
        ]
        for plugin in self._plugins:
            stack.callback(plugin.stop)
        if settings.dra:
            server = self._dra.serve()
            stack.callback(lambda: server.stop(None).wait())

    def register(self) -> None:
        """Register with the kubelet each device plugin that is not registered.

        This is apart from `step`, which an outage slows: a restarted kubelet does not wait.
        """
        for plugin in self._plugins:
            with self._failures.catch(f"register {plugin.resource}"):
                plugin.register()

    def step(self) -> None:
        """Run one round: tell accel what pods need, and advertise what it supplies.

        A part that fails is logged and leaves things as they were, and the other parts still run.
        """
        catch = self._failures.catch
        with catch("read KubeVirt's configuration"):
            self._kubevirt.refresh()
        groups = self._inventory.groups or ()
        if groups:
            with catch("list pending pods"):
                offerable = [group for group in groups if not group.withheld]
                self._pending_pods.refresh(offerable, self._checkpoint.all())
        answers = RetypeAnswers()
        with catch("answer retypes"):
            answers = self._retypes.decide(groups, self._checkpoint.all())
        devices, vans = self._checkpoint.all(), None
        with catch("reach accel"):
            vans = self._sync_with_accel(devices, answers)
            devices = self._binder.update_handles(devices, vans)
            self._allocations.sync_with_ledger(devices, vans)
        nvidia = None
        with catch("give containers NVIDIA's driver"):
            nvidia = self._cdi_files.refresh_driver(self._checkpoint.vans)
        with catch("update CDI files"):
            self._dra.refresh_cdi_files(devices, vans, nvidia)
        with catch("follow the device plugin's pods"):
            self._allocations.sync_with_kubelet()
        if vans is not None:
            with catch("book the device plugin's units to their projects"):
                self._allocations.book_to_projects()
        for plugin in self._plugins:
            plugin.refresh()
        if self._inventory.groups is None:
            return
        with catch("publish ResourceSlices"):
            groups = self._inventory.groups
            if self._settings.dra:
                devices = self._checkpoint.all()
                slices.publish(self._k8s, self._settings.node, slices.list_devices(groups, devices))
                self._given_up.note_unlisted(devices)
            healthy = {plugin.resource: plugin.count_healthy() for plugin in self._plugins}
            self._retypes.note_unadvertised(self._inventory.retyping, groups, healthy)
        with catch("release the devices of withdrawn types"):
            self._given_up.release_due()
        if self._settings.clock() >= self._next_claim_check:
            with catch("look for deleted claims"):
                self._dra.release_deleted_claims()
                self._next_claim_check = self._settings.clock() + self._settings.grace

    def _sync_with_accel(
        self, devices: list[PreparedDevice], answers: RetypeAnswers
    ) -> dict[str, Van]:
        """Send the demands and answers, update the inventory, and return the host's VANs."""
        demands = self._pending_pods.demands(devices)
        try:
            with self._checkpoint.lock(SUPPLY_LOCK):
                supply = self._client.supply(
                    self._settings.host, demands, withdrawn=answers.withdrawn, kept=answers.kept
                )
            self._binder.hostname = supply.hostname
            vans = self._client.vans(hostname=supply.hostname)
            self._binder.recover_unrecorded(vans)
        except ClientError as error:
            self._inventory.outage = str(error)
            raise
        # This lets the kubelet's calls through, so it waits until the checkpoint is complete.
        self._inventory.update(supply)
        self._pending_pods.note_answers(supply.demands)
        return {van.uuid: van for van in vans}


def _lock_state_dir(settings: Settings, stack: ExitStack) -> None:
    """Lock the state directory until `stack` closes. Raise if another accel-kube has it."""
    if not settings.kubelet_dir.is_dir():
        raise KubeError(f"{settings.kubelet_dir} is not a directory; see --kubelet-dir.")
    settings.state_dir.mkdir(parents=True, exist_ok=True)
    lock = stack.enter_context((settings.state_dir / "lock").open("w"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise KubeError(f"Another accel-kube is using {settings.state_dir}.") from None
