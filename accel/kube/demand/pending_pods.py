"""Turns unschedulable pods into demands on this node. accel serves each demand on one node."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from accel.backoff import Backoff
from accel.client.kube_supply import SupplyAnswer, SupplyDemand
from accel.kube import pod_requests
from accel.kube.checkpoint import PreparedDevice
from accel.kube.demand import cel_selectors, pod_fit
from accel.kube.dra.claims import allocated_devices
from accel.kube.errors import LOG
from accel.kube.inventory import DeviceGroup, shorten
from accel.kube.k8s_client import K8sClient, K8sObject, dig, namespaced_name
from accel.kube.settings import DRA, DRIVER, Settings

MAX_DEMANDS = 100
# In periods of `--grace`.
PAUSE = Backoff(first=2, longest=32)

# Returns the selectors of the DeviceClass with that name.
ClassSelectors = Callable[[str], Sequence[K8sObject]]


class PodDoesNotFit(Exception):
    """The pod needs something of accel's that this node cannot provide."""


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
        if all(group.is_open or group.deployable.uuid in busy for group in groups):
            self._pods = {uid: pod for uid, pod in self._pods.items() if pod.demands}
            if not self._pods:
                return
        pods = list(filter(pod_fit.is_unschedulable, self._k8s.list_unscheduled_pods()))
        pods.sort(key=_scheduling_order)
        get_node = functools.cache(self._k8s.get_node)
        class_selectors = functools.cache(self._class_selectors)
        found, budget, now = {}, MAX_DEMANDS, self._settings.clock()
        for pod in pods:
            uid = pod["metadata"]["uid"]
            pending = found[uid] = self._pods.get(uid) or PendingPod(namespaced_name(pod))
            if now < pending.stale_at or not budget:
                continue
            if pod_requests.claim_names(pod):  # Reading its claims costs further calls.
                budget -= 1
            demands = self._demands_of(pod, groups, class_selectors)
            pending.demands = demands if demands and self._node_suits(pod, get_node()) else ()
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

    def _node_suits(self, pod: K8sObject, node: K8sObject) -> bool:
        """Return whether the pod could run on the node if it had accel's devices."""
        ours = [each.name for each in self._settings.resources]
        return pod_fit.may_run(pod, node) and not pod_fit.is_too_big(pod, node, ignored=ours)

    def _demands_of(
        self, pod: K8sObject, groups: Sequence[DeviceGroup], class_selectors: ClassSelectors
    ) -> list[SupplyDemand]:
        """Return all of the pod's demands, or none if this node could not meet one of them."""
        try:
            demands = list(self._resource_demands(pod, groups))
            if self._settings.dra:
                dra_groups = [group for group in groups if group.resource == DRA]
                demands += self._claim_demands(pod, dra_groups, class_selectors)
        except PodDoesNotFit:
            return []
        return demands

    def _resource_demands(
        self, pod: K8sObject, groups: Sequence[DeviceGroup]
    ) -> Iterator[SupplyDemand]:
        """Yield a demand for each of the device plugin's resources that the pod requests."""
        for resource in dict.fromkeys(each.name for each in self._settings.resources):
            if amount := pod_requests.requested_units(pod, resource):
                matching = [group for group in groups if group.resource == resource]
                if _total_units(matching) < amount:
                    raise PodDoesNotFit
                yield _demand_for(f"{pod['metadata']['uid']}/{resource}", amount, matching)

    def _claim_demands(
        self, pod: K8sObject, groups: Sequence[DeviceGroup], class_selectors: ClassSelectors
    ) -> Iterator[SupplyDemand]:
        """Yield a demand for each request of the pod's unallocated claims that accel can serve."""
        for name in pod_requests.claim_names(pod):
            claim = self._k8s.get_claim(pod["metadata"]["namespace"], name)
            if not claim or any(d.pool != self._settings.node for d in allocated_devices(claim)):
                raise PodDoesNotFit
            if dig(claim, "status", "allocation"):
                continue
            for request in dig(claim, "spec", "devices", "requests"):
                key = f"{claim['metadata']['uid']}/{request['name']}"
                if demand := _request_demand(key, request, groups, class_selectors):
                    yield demand

    def _class_selectors(self, name: str) -> Sequence[K8sObject]:
        """Return the named DeviceClass's selectors. Raise PodDoesNotFit if it does not exist."""
        if device_class := self._k8s.get_device_class(name):
            return list(dig(device_class, "spec", "selectors"))
        raise PodDoesNotFit


def _request_demand(
    key: str, request: K8sObject, groups: Sequence[DeviceGroup], class_selectors: ClassSelectors
) -> SupplyDemand | None:
    """Return the demand for the first of a claim request's alternatives that the groups can meet.

    With no such alternative, return None if another driver may serve the request, and otherwise
    raise PodDoesNotFit.
    """
    only_accel = True
    for alternative in request.get("firstAvailable") or [request["exactly"]]:
        selectors = [
            *class_selectors(alternative["deviceClassName"]),
            *dig(alternative, "selectors"),
        ]
        only_accel &= any(DRIVER in dig(each, "cel", "expression") for each in selectors)
        matching = cel_selectors.matching_groups(selectors, groups)
        amount = alternative.get("count") or 1
        if _total_units(matching) >= amount:
            return _demand_for(key, amount, matching)
    if only_accel:
        raise PodDoesNotFit
    return None


def _scheduling_order(pod: K8sObject) -> tuple[int, str]:
    """Return a sort key that puts the highest priority first, and then the oldest pod."""
    return -pod["spec"].get("priority", 0), pod["metadata"]["creationTimestamp"]


def _total_units(groups: Sequence[DeviceGroup]) -> int:
    return sum(group.offer.total for group in groups)


def _demand_for(key: str, amount: int, groups: Sequence[DeviceGroup]) -> SupplyDemand:
    """Return a demand for `amount` units from any of the groups."""
    return SupplyDemand(
        key=shorten(key, 255),
        amount=amount,
        offers=sorted({group.offer.name for group in groups}),
        deployables=sorted({group.deployable.uuid for group in groups}),
    )
