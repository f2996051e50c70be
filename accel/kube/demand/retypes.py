"""Kubernetes' answer when accel wants an idle deployable for another type, or for Nova."""

from collections.abc import Mapping, Sequence

from accel.client.kube_supply import SupplyDeployable
from accel.kube.checkpoint import KUBERNETES, PreparedDevice
from accel.kube.demand import pod_fit
from accel.kube.dra.claims import allocated_devices
from accel.kube.inventory import DeviceGroup, group_name_of
from accel.kube.k8s_client import K8sClient, dig
from accel.kube.settings import DRA, Settings

Serials = dict[str, int]


class RetypeResponder:
    def __init__(self, settings: Settings, cluster: K8sClient) -> None:
        self._settings = settings
        self._cluster = cluster
        self._hidden_since: dict[tuple[str, int], float] = {}

    def hidden(
        self,
        draining: Sequence[SupplyDeployable],
        kinds: Sequence[DeviceGroup],
        healthy: Mapping[str, int],
    ) -> None:
        """They are no longer listed. For a device plugin, the node's status must show that."""
        ours = {each.uuid: each.serial for each in draining if each.scheduler == KUBERNETES}
        leaving = [k for k in kinds if k.supplied and k.deployable.uuid in ours and k.route != DRA]
        shown = dig(self._cluster.node(), "status", "allocatable") if leaving else {}
        for kind in leaving:
            if pod_fit.parse_amount(shown.get(kind.route)) > healthy[kind.route]:
                ours.pop(kind.deployable.uuid, None)
        now = self._settings.clock()
        self._hidden_since = {key: self._hidden_since.get(key, now) for key in ours.items()}

    def answers(
        self, kinds: Sequence[DeviceGroup], leases: Sequence[PreparedDevice]
    ) -> tuple[Serials, Serials]:
        """Those withdrawn and those kept, once the scheduler has had time to see them go."""
        waited = self._settings.clock() - self._settings.grace / 3
        due = {uuid: serial for (uuid, serial), at in self._hidden_since.items() if at <= waited}
        leaving = [kind for kind in kinds if kind.supplied and kind.deployable.uuid in due]
        routes = {kind.route for kind in leaving}
        # The ledger knows of a claim only once the kubelet has prepared it.
        claims = self._cluster.claims() if DRA in routes else []
        devices = (each for claim in claims for each in allocated_devices(claim))
        stems = {group_name_of(each.name) for each in devices if each.pool == self._settings.node}
        stems |= {group_name_of(lease.name) for lease in leases if lease.route != DRA}
        arriving = self._cluster.own_pods() if routes - {DRA} else []
        arriving = [pod for pod in arriving if not dig(pod, "status", "startTime")]
        taken = {
            kind.deployable.uuid
            for kind in leaving
            if kind.name in stems
            or any(pod_fit.requested_units(pod, kind.route) for pod in arriving)
        }
        withdrawn = {uuid: serial for uuid, serial in due.items() if uuid not in taken}
        return withdrawn, {uuid: serial for uuid, serial in due.items() if uuid in taken}
