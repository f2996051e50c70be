"""Answers accel when it wants a deployable or its free part back, for another type or for Nova.

The node stops advertising the free devices, and gives the scheduler time to see that. It then
agrees only if no claim or pod has been given one of those. The API calls this state `draining`.

A claim that the scheduler allocates later than that wait stays pending until its card can be that
type again.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from accel.client.kube_supply import SupplyDeployable
from accel.kube import pod_requests
from accel.kube.checkpoint import PreparedDevice
from accel.kube.dra.claims import allocated_devices
from accel.kube.inventory import DeviceGroup, group_name_of
from accel.kube.k8s_client import K8sClient, dig
from accel.kube.settings import DRA, KUBERNETES, Settings


@dataclass
class RetypeAnswers:
    """The deployables that the node gives up, and those it keeps: retype serials by UUID."""

    withdrawn: dict[str, int] = field(default_factory=dict)
    kept: dict[str, int] = field(default_factory=dict)


class RetypeResponder:
    def __init__(self, settings: Settings, k8s: K8sClient, over_quota: Collection[str]) -> None:
        """`over_quota` always has the UIDs of the claims that wait for quota."""
        self._over_quota = over_quota
        self._settings = settings
        self._k8s = k8s
        self._unadvertised_since: dict[tuple[str, int], float] = {}
        """By the deployable's UUID and the retype's serial number."""

    def note_unadvertised(
        self,
        retyping: Sequence[SupplyDeployable],
        groups: Sequence[DeviceGroup],
        healthy_counts: Mapping[str, int],
    ) -> None:
        """Start the wait for each retyping deployable that the scheduler can no longer see.

        Call this once the slices are published. A device plugin's devices count as gone only when
        the node's status shows no more of their resource than `healthy_counts` does.
        """
        serials = {each.uuid: each.serial for each in retyping if each.scheduler == KUBERNETES}
        plugin_groups = [
            group
            for group in groups
            if group.supplied and group.deployable.uuid in serials and group.resource != DRA
        ]
        allocatable = dig(self._k8s.get_node(), "status", "allocatable") if plugin_groups else {}
        for group in plugin_groups:
            shown = pod_requests.parse_amount(allocatable.get(group.resource))
            if shown > healthy_counts[group.resource]:
                serials.pop(group.deployable.uuid, None)
        now, before = self._settings.clock(), self._unadvertised_since
        self._unadvertised_since = {key: before.get(key, now) for key in serials.items()}

    def decide(
        self, groups: Sequence[DeviceGroup], devices: Sequence[PreparedDevice]
    ) -> RetypeAnswers:
        """Answer the retypes whose wait is over: keep a deployable whose free part is granted."""
        cutoff = self._settings.clock() - self._settings.grace / 3
        due = dict(key for key, since in self._unadvertised_since.items() if since <= cutoff)
        leaving = [group for group in groups if group.supplied and group.deployable.uuid in due]
        in_use = self._deployables_in_use(leaving, devices)
        return RetypeAnswers(
            withdrawn={uuid: serial for uuid, serial in due.items() if uuid not in in_use},
            kept={uuid: serial for uuid, serial in due.items() if uuid in in_use},
        )

    def _deployables_in_use(
        self, groups: Sequence[DeviceGroup], devices: Sequence[PreparedDevice]
    ) -> set[str]:
        """Return the UUIDs of the deployables where a claim or pod has or may get an unbound unit.

        accel itself leaves room for the units that are bound.
        """
        resources = {group.resource for group in groups}
        names = [device.name for device in devices if device.resource != DRA]
        if DRA in resources:  # The ledger learns of a claim only when the kubelet prepares it.
            node = self._settings.node
            for claim in self._k8s.list_claims():
                # One that waits for quota keeps no card. It asks for it again once it has quota.
                if claim["metadata"]["uid"] not in self._over_quota:
                    names += [each.name for each in allocated_devices(claim) if each.pool == node]
        bound = {device.name for device in devices if device.van}
        granted = Counter(map(group_name_of, set(names)))
        unbound = set(map(group_name_of, set(names) - bound))
        pods = self._k8s.list_node_pods() if resources - {DRA} else []
        unstarted = [pod for pod in pods if not dig(pod, "status", "startTime")]
        return {
            group.deployable.uuid
            for group in groups
            if group.name in unbound
            or granted[group.name] > group.offer.total - group.offer.free  # Released by force.
            or any(pod_requests.requested_units(pod, group.resource) for pod in unstarted)
        }
