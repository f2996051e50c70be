"""The life of a device plugin's units. The kubelet names no pod, and never says one is done."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from accel.client import ApiError, BindError, Unreachable, Van
from accel.hypervisor.nvidia_toolkit import NO_OTHER_GPUS, gpu_uuid
from accel.kube.cdi_files import CdiFiles
from accel.kube.checkpoint import USABLE_STATES, Checkpoint, PreparedDevice, new_uuid
from accel.kube.demand import pod_fit
from accel.kube.errors import LOG, KubeError
from accel.kube.inventory import NodeInventory
from accel.kube.k8s_client import K8sClient, namespaced_name
from accel.kube.kubelet.pod_resources import PodResources
from accel.kube.kubelet.rpc import Message
from accel.kube.route import Route
from accel.kube.settings import DRA, Settings
from accel.model.handles import CPUSET, MDEV, PCI

PREFIXES = {PCI: "PCI_RESOURCE", MDEV: "MDEV_PCI_RESOURCE"}
# An error fails the pod for good, but the kubelet admits no other pod while Allocate runs.
ALLOCATE_TIMEOUT = 60


def variable(handle_type: str, resource: str) -> str:
    """As KubeVirt spells it, hyphens included."""
    return f"{PREFIXES[handle_type]}_{resource.upper().replace('/', '_').replace('.', '_')}"


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class PluginAllocations(Route):
    def __init__(
        self,
        settings: Settings,
        cluster: K8sClient,
        stock: NodeInventory,
        leases: Checkpoint,
        edits: CdiFiles,
    ) -> None:
        super().__init__(settings, cluster, stock, leases, edits)
        self._absent_since: dict[str, float] = {}
        self._faults: dict[str, str] = {}

    def leases(self) -> list[PreparedDevice]:
        return [lease for lease in self._leases.all() if lease.route != DRA]

    def in_use(self, lease: PreparedDevice) -> bool:
        return lease.van is not None and lease.turn not in self._absent_since

    def fault(self, lease: PreparedDevice) -> str | None:
        return self._faults.get(lease.turn)

    def allocate(self, resource: str, names: Sequence[str]) -> Message:
        until = time.monotonic() + ALLOCATE_TIMEOUT
        while True:
            try:
                # All are under way before any is waited for.
                for deadline in (0, until):
                    leases = [self._take(resource, name, deadline) for name in names]
                break
            except (Unreachable, ApiError) as error:
                busy = not isinstance(error, ApiError) or error.status in (429, 502, 503, 504)
                if not busy or time.monotonic() > until:
                    raise
                time.sleep(0.5)
        if late := [lease.name for lease in leases if not lease.van]:
            raise KubeError(f"{', '.join(late)} was not ready within {ALLOCATE_TIMEOUT} s.")
        LOG.info("Allocated %s as %s", ", ".join(names), resource)
        return self._answer(resource, leases)

    def start(self, resource: str, name: str) -> None:
        """A container is about to start, or to start again, with what Allocate once answered."""
        with self._leases.lock(name):
            lease = self._leases.get(name)
            if lease is None or lease.van is None or lease.route != resource:
                raise KubeError(f"{name} is not allocated as {resource}; delete the pod.")
            if fault := self.fault(lease):
                raise KubeError(f"{name} cannot be used: {fault}.")
            van = lease.van
            if lease.boot != boot_id():
                self._stock.known()
                van = self._leases.confirm(lease)
            nodes, _ = self._render(lease, van)
            if lease.nodes is not None and list(lease.nodes) != nodes:
                raise KubeError(
                    f"{name} is now {', '.join(nodes)}, and the kubelet would give the container "
                    f"{', '.join(lease.nodes)}, which may be another's; delete the pod."
                )
            self._leases.put(replace(lease, van=van, started=True, boot=boot_id()))

    def check(self, leases: Sequence[PreparedDevice], vans: Mapping[str, Van]) -> None:
        """Note what the ledger says of them, and tell it their owners. `vans` was read second."""
        faults, ready = {}, []
        for lease in (each for each in leases if each.route != DRA):
            van = vans.get(lease.van.uuid) if lease.van else None
            if van and van.state in USABLE_STATES:
                ready.append((lease, van))
            elif lease.van:
                why = van.fault if van else None
                faults[lease.turn] = why or f"VAN {lease.van.uuid} has been released"
        self._faults = faults
        for lease, van in ready:
            if lease.started or lease.owner:
                self._leases.if_unchanged(lease, partial(self._leases.record, van=van))

    def sweep(self) -> None:
        """Learn the owners, and release what no pod has had for a while."""
        leases, now = self.leases(), self._settings.clock()
        before, self._absent_since = self._absent_since, {}
        if not leases:
            return
        # If this fails, the time of absence starts again.
        holdings = PodResources.read(self._settings.kubelet_dir)
        absent = []
        for lease in leases:
            if owner := holdings.owners.get((lease.route, lease.name)):
                self._leases.if_unchanged(lease, partial(self._set_owner, owner))
            else:
                absent.append(lease)
        # A kubelet that starts without its API server lists no pods, though they still run.
        running = self._cluster.own_pods() if absent else []
        for lease in absent:
            unlisted = (
                pod
                for pod in running
                if lease.owner in (None, namespaced_name(pod))
                and pod_fit.requested_units(pod, lease.route)
                > holdings.count(namespaced_name(pod), lease.route)
            )
            if not any(unlisted):
                self._absent_since[lease.turn] = before.get(lease.turn, now)
        for lease in absent:
            if now - self._absent_since.get(lease.turn, now) >= self._settings.grace:
                self._leases.if_unchanged(lease, self._leases.release)

    def _set_owner(self, owner: str, lease: PreparedDevice) -> None:
        self._leases.put(replace(lease, owner=owner))

    def _take(self, resource: str, name: str, until: float) -> PreparedDevice:
        with self._leases.lock(name):
            kind, lease = self._stock.kind(name, resource), self._leases.get(name)
            if lease and lease.route != resource:
                raise KubeError(f"{name} is in use through {lease.route or 'a claim'}.")
            # Allocate proves that the last owner has gone. A unit on which no container started
            # is kept: an init container's is allocated again, and its answer must stay true.
            if lease and (lease.started or self.fault(lease)):
                self._leases.release(lease)
                lease = None
            lease = lease or PreparedDevice(
                name=name,
                route=resource,
                instance=new_uuid(),
                binding=new_uuid(),
                deployable=kind.deployable.uuid,
                offer=kind.offer.name,
                profile=self._settings.profile(resource),
                private_bitstreams=self._settings.profile(resource) is not None,
            )
            try:
                return self._leases.bind(replace(lease, turn=new_uuid(), owner=None), until)
            except BindError:
                # A leased name stays listed, and would draw one pod after another to fail.
                self._leases.release(self._leases.get(name) or lease)
                raise

    def _answer(self, resource: str, leases: Sequence[PreparedDevice]) -> Message:
        sources: dict[str, list[str]] = {}
        paths: list[str] = []
        cdi_ids: list[str] = []
        for lease in leases:
            assert lease.van
            nodes, ids = self._render(lease, lease.van)
            paths += nodes
            cdi_ids += ids
            if lease.van.type in PREFIXES:
                listed = sources.setdefault(variable(lease.van.type, resource), [])
                listed.append(self._edits.source(lease.van))
            with self._leases.lock(lease.name):
                if not (now := self._leases.get(lease.name)) or now.turn != lease.turn:
                    raise KubeError(f"{lease.name} was released before it could be handed over.")
                self._leases.put(replace(now, nodes=nodes, boot=boot_id()))
        envs = {name: ",".join(values) for name, values in sources.items()}
        # Here as well as in CDI, which a runtime may ignore.
        has_gpu = any(gpu_uuid(lease.van) for lease in leases if lease.van)
        return {
            "envs": envs | NO_OTHER_GPUS if has_gpu else envs,
            "devices": [
                {"container_path": path, "host_path": path, "permissions": "mrw"}
                for path in dict.fromkeys(paths)
            ],
            "cdi_devices": [{"name": name} for name in dict.fromkeys(cdi_ids)],
        }

    def _render(self, lease: PreparedDevice, van: Van) -> tuple[list[str], list[str]]:
        """Device nodes and CDI ids. Only CPUs and libraries need CDI, which old runtimes lack."""
        edits = self._edits.of(van, lease.name.replace("-", "_"))
        nodes = [each["path"] for each in edits.get("deviceNodes", ())]
        # A VFIO group needs no hook here, as `start` checks its number.
        needs_cdi = van.type == CPUSET or gpu_uuid(van)
        return nodes, self._edits.write(lease.name, van, edits) if needs_cdi else []
