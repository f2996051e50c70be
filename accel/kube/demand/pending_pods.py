"""Turns unschedulable pods into demands on this node. accel serves each demand on one node."""

from collections.abc import Sequence
from dataclasses import dataclass

from accel.backoff import Backoff
from accel.client.kube_supply import SupplyAnswer, SupplyDemand
from accel.kube import pod_requests
from accel.kube.checkpoint import PreparedDevice
from accel.kube.demand import pod_fit
from accel.kube.demand.pod_demands import DemandReader
from accel.kube.errors import LOG
from accel.kube.inventory import DeviceGroup
from accel.kube.k8s_client import K8sClient, K8sObject, namespaced_name
from accel.kube.settings import DRA, Settings

MAX_DEMANDS = 100
# In periods of `--grace`.
PAUSE = Backoff(first=2, longest=32)
"""In units of `--grace`: how long a node lets others try, once its offer has not placed a pod."""


@dataclass
class PendingPod:
    name: str
    demands: Sequence[SupplyDemand] = ()
    stale_at: float = 0
    """When its demands must be worked out again."""
    offered_at: float | None = None
    """Since when accel has offered its devices on this node."""
    paused_until: float = 0
    """Until then its demands are not sent, so that another node can serve them."""
    pauses: int = 0


class PendingPods:
    def __init__(self, settings: Settings, k8s: K8sClient) -> None:
        self._settings = settings
        self._k8s = k8s
        self._pods: dict[str, PendingPod] = {}

    def refresh(self, groups: Sequence[DeviceGroup], devices: Sequence[PreparedDevice]) -> None:
        """List the unschedulable pods, and work out what each needs from this node.

        If this fails, the demands stay as they were.
        """
        busy = {device.deployable for device in devices if device.van}
        # Listing the whole cluster's pods is costly, so a node with nothing to retype skips it.
        if all(g.is_open or (g.deployable.uuid in busy and not g.offer.free) for g in groups):
            self._pods = {uid: pod for uid, pod in self._pods.items() if pod.demands}
            if not self._pods:
                return
        pods = list(filter(pod_fit.is_unschedulable, self._k8s.list_unscheduled_pods()))
        pods.sort(key=_scheduling_order)
        reader = DemandReader(self._settings, self._k8s, groups)
        found, budget, now = {}, MAX_DEMANDS, self._settings.clock()
        for pod in pods:
            uid = pod["metadata"]["uid"]
            pending = found[uid] = self._pods.get(uid) or PendingPod(namespaced_name(pod))
            if now < pending.stale_at or not budget:
                continue
            if pod_requests.claim_names(pod):  # Reading its claims costs further calls.
                budget -= 1
            pending.demands = reader.demands_of(pod)
            pending.stale_at = now + self._settings.grace
        self._pods = found

    def demands(self, devices: Sequence[PreparedDevice]) -> list[SupplyDemand]:
        """Return the demands to send to accel. Those of one pod are sent together or not at all."""
        batches: list[Sequence[SupplyDemand]] = []
        for device in devices:
            # A scheduler that was late may have allocated a device that had just been withdrawn.
            if device.resource == DRA and device.refused:
                key = f"{device.instance}/{device.name}"
                batches.append(
                    [SupplyDemand(key=key, offers=[device.offer], deployables=[device.deployable])]
                )
        now = self._settings.clock()
        batches += [pod.demands for pod in self._pods.values() if now >= pod.paused_until]
        by_key: dict[str, SupplyDemand] = {}  # Pods may share a claim.
        for batch in batches:
            if len(by_key) + len(batch) <= MAX_DEMANDS:
                by_key |= {demand.key: demand for demand in batch}
        return list(by_key.values())

    def note_answers(self, answers: Sequence[SupplyAnswer]) -> None:
        """Pause the demands of each pod that stays pending although accel offers its devices here.

        Such a pod lacks something else on this node, so another node should get a turn.
        """
        offered = {answer.key for answer in answers if answer.state == "offered"}
        now = self._settings.clock()
        for pod in self._pods.values():
            if not any(demand.key in offered for demand in pod.demands):
                pod.offered_at = None
            elif pod.offered_at is None:
                pod.offered_at = now
            elif now - pod.offered_at > 2 * self._settings.grace:
                LOG.info("Pod %s was offered its devices here, and is still pending", pod.name)
                pod.offered_at = None
                pod.paused_until = now + PAUSE.delay(pod.pauses) * self._settings.grace
                pod.pauses += 1


def _scheduling_order(pod: K8sObject) -> tuple[int, str]:
    """Return a sort key that puts the highest priority first, and then the oldest pod."""
    return -pod["spec"].get("priority", 0), pod["metadata"]["creationTimestamp"]
