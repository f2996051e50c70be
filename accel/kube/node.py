"""accel-kube on one node: its servers, and the step that keeps both sides up to date."""

import fcntl
from contextlib import ExitStack

from accel.client import ClientError, Van
from accel.client.kube_supply import SupplyClient
from accel.kube.cdi_files import CdiFiles
from accel.kube.checkpoint import Checkpoint, PreparedDevice
from accel.kube.demand.pending_pods import PendingPods
from accel.kube.demand.retypes import RetypeResponder, Serials
from accel.kube.device_plugin.allocations import PluginAllocations
from accel.kube.device_plugin.server import DevicePlugin
from accel.kube.dra import slices
from accel.kube.dra.driver import DraDriver
from accel.kube.errors import FailureLog, KubeError
from accel.kube.inventory import NodeInventory
from accel.kube.k8s_client import K8sClient
from accel.kube.kubevirt import KubeVirtCheck
from accel.kube.settings import Settings


class Node:
    """It serves until the stack is closed, which releases nothing."""

    def __init__(
        self, settings: Settings, client: SupplyClient, cluster: K8sClient, stack: ExitStack
    ) -> None:
        self._settings = settings
        self._client = client
        self._cluster = cluster
        _lock(settings, stack)
        edits = self._edits = CdiFiles(settings)
        self._kubevirt = KubeVirtCheck(settings, cluster)
        self._stock = NodeInventory(settings, self._kubevirt.objection)
        self._leases = Checkpoint(settings.state_dir / "leases", client, edits)
        self._driver = DraDriver(settings, cluster, self._stock, self._leases, edits)
        self._tenancy = PluginAllocations(settings, cluster, self._stock, self._leases, edits)
        self._demands = PendingPods(settings, cluster)
        self._drains = RetypeResponder(settings, cluster)
        self._complaints = FailureLog()
        self._sweep_at = 0.0
        # A name that is no longer configured is served for the pods that still have it.
        resources = [each.name for each in settings.resources]
        resources += [lease.route for lease in self._tenancy.leases()]
        self._plugins = [
            DevicePlugin(name, settings, self._stock, self._leases, self._tenancy)
            for name in dict.fromkeys(resources)
        ]
        for plugin in self._plugins:
            stack.callback(plugin.stop)
        if settings.dra:
            server = self._driver.serve()
            stack.callback(lambda: server.stop(None).wait())

    def register(self) -> None:
        """Apart from `step`, which an outage slows: a restarted kubelet does not wait."""
        for plugin in self._plugins:
            with self._complaints.about(f"register {plugin.resource}"):
                plugin.register()

    def step(self) -> None:
        """Each part fails alone, and leaves things as they were."""
        about = self._complaints.about
        withdrawn: Serials = {}
        kept: Serials = {}
        with about("read KubeVirt's configuration"):
            self._kubevirt.look()
        if kinds := self._stock.kinds:
            with about("list pending pods"):
                self._demands.look([k for k in kinds if not k.withheld], self._leases.all())
        with about("answer drains"):
            withdrawn, kept = self._drains.answers(kinds or (), self._leases.all())
        leases, vans = self._leases.all(), None
        with about("reach accel"):
            vans = self._exchange(leases, withdrawn, kept)
            leases = self._leases.update_handles(leases, vans)
            self._tenancy.check(leases, vans)
        nvidia = None
        with about("give containers NVIDIA's driver"):
            nvidia = self._edits.follow_driver(self._leases.vans)
        with about("update CDI files"):
            self._driver.follow(leases, vans, nvidia)
        with about("follow the device plugin's pods"):
            self._tenancy.sweep()
        for plugin in self._plugins:
            plugin.refresh()
        if self._stock.kinds is None:
            return
        with about("publish ResourceSlices"):
            if self._settings.dra:
                devices = slices.devices(self._stock.known(), self._leases.routes())
                slices.publish(self._cluster, self._settings.node, devices)
            healthy = {plugin.resource: plugin.healthy() for plugin in self._plugins}
            self._drains.hidden(self._stock.draining, self._stock.known(), healthy)
        if self._settings.clock() >= self._sweep_at:
            with about("look for deleted claims"):
                self._driver.sweep()
                self._sweep_at = self._settings.clock() + self._settings.grace

    def _exchange(
        self, leases: list[PreparedDevice], withdrawn: Serials, kept: Serials
    ) -> dict[str, Van]:
        demands = self._demands.stated(leases)
        try:
            supply = self._client.supply(
                self._settings.host, demands, withdrawn=withdrawn, kept=kept
            )
            self._leases.hostname = supply.hostname
            vans = self._client.vans(hostname=supply.hostname)
            self._leases.recover(vans)
        except ClientError as error:
            self._stock.fault = str(error)
            raise
        # Only now, with every lease known, may the kubelet's calls change any.
        self._stock.update(supply)
        self._demands.hear(supply.demands)
        return {van.uuid: van for van in vans}


def _lock(settings: Settings, stack: ExitStack) -> None:
    if not settings.kubelet_dir.is_dir():
        raise KubeError(f"{settings.kubelet_dir} is not a directory; see --kubelet-dir.")
    settings.state_dir.mkdir(parents=True, exist_ok=True)
    lock = stack.enter_context((settings.state_dir / "lock").open("w"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise KubeError(f"Another accel-kube is using {settings.state_dir}.") from None
