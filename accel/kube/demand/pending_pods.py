"""What pending pods would take from this node. accel lets one of the nodes that ask have each."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from accel.backoff import Backoff
from accel.client.kube_supply import SupplyAnswer, SupplyDemand
from accel.kube.checkpoint import PreparedDevice
from accel.kube.demand import cel_selectors, pod_fit
from accel.kube.dra.claims import allocated_devices
from accel.kube.errors import LOG
from accel.kube.inventory import DeviceGroup, shorten
from accel.kube.k8s_client import K8sClient, K8sObject, dig, namespaced_name
from accel.kube.settings import DRA, DRIVER, Settings

MOST_DEMANDS = 100
REST = Backoff(first=2, longest=32)
"""In grace periods."""


class Unfit(Exception):
    """The pod needs something of accel's that this node cannot have."""


@dataclass
class PendingPod:
    """A pending pod."""

    name: str
    demands: Sequence[SupplyDemand] = ()
    stale_at: float = 0
    offered_at: float | None = None
    resting_until: float = 0
    rests: int = 0


class PendingPods:
    def __init__(self, settings: Settings, cluster: K8sClient) -> None:
        self._settings = settings
        self._cluster = cluster
        self._waiting: dict[str, PendingPod] = {}

    def look(self, kinds: Sequence[DeviceGroup], leases: Sequence[PreparedDevice]) -> None:
        """If this fails, the demands stay as they were."""
        busy = {lease.deployable for lease in leases if lease.van}
        # Every node lists the whole cluster's pending pods, so only one that could change does.
        if all(kind.open or kind.deployable.uuid in busy for kind in kinds):
            self._waiting = {uid: each for uid, each in self._waiting.items() if each.demands}
            if not self._waiting:
                return
        pending = list(filter(pod_fit.is_unschedulable, self._cluster.unscheduled_pods()))
        pending.sort(
            key=lambda p: (-p["spec"].get("priority", 0), p["metadata"]["creationTimestamp"])
        )
        node, classes = functools.cache(self._cluster.node), functools.cache(self._selectors)
        found, budget, now = {}, MOST_DEMANDS, self._settings.clock()
        for pod in pending:
            uid = pod["metadata"]["uid"]
            waiting = found[uid] = self._waiting.get(uid) or PendingPod(namespaced_name(pod))
            if now >= waiting.stale_at and budget:
                budget -= bool(pod_fit.claim_names(pod))  # Those cost further calls.
                try:
                    demands = [
                        *self._of_resources(pod, kinds),
                        *self._of_claims(pod, kinds, classes),
                    ]
                except Unfit:
                    demands = []
                waiting.demands = demands if demands and self._suits(pod, node()) else ()
                waiting.stale_at = now + self._settings.grace
        self._waiting = found

    def stated(self, leases: Sequence[PreparedDevice]) -> list[SupplyDemand]:
        # A scheduler that was late may have allocated a device that had just been withdrawn.
        groups: list[Sequence[SupplyDemand]] = [
            [
                SupplyDemand(
                    key=f"{e.instance}/{e.name}", offers=[e.offer], deployables=[e.deployable]
                )
            ]
            for e in leases
            if e.route == DRA and e.refused
        ]
        now = self._settings.clock()
        groups += [each.demands for each in self._waiting.values() if now >= each.resting_until]
        listed: dict[str, SupplyDemand] = {}  # By key, as pods may share a claim.
        for group in groups:
            if len(listed) + len(group) <= MOST_DEMANDS:
                listed |= {each.key: each for each in group}
        return list(listed.values())

    def hear(self, answers: Sequence[SupplyAnswer]) -> None:
        """A pod that does not come lacks something else here, so another node gets a turn."""
        offered = {each.key for each in answers if each.state == "offered"}
        now = self._settings.clock()
        for waiting in self._waiting.values():
            if not any(each.key in offered for each in waiting.demands):
                waiting.offered_at = None
            elif waiting.offered_at is None:
                waiting.offered_at = now
            elif now - waiting.offered_at > 2 * self._settings.grace:
                LOG.info("Pod %s was offered its devices here, and is still pending", waiting.name)
                waiting.resting_until = now + REST.delay(waiting.rests) * self._settings.grace
                waiting.offered_at, waiting.rests = None, waiting.rests + 1

    def _suits(self, pod: K8sObject, node: K8sObject) -> bool:
        ours = [each.name for each in self._settings.resources]
        return pod_fit.may_run(pod, node) and not pod_fit.is_too_big(pod, node, ours)

    def _of_resources(self, pod: K8sObject, kinds: Sequence[DeviceGroup]) -> Iterator[SupplyDemand]:
        for resource in dict.fromkeys(each.name for each in self._settings.resources):
            if amount := pod_fit.requested_units(pod, resource):
                able = [kind for kind in kinds if kind.route == resource]
                yield _demand(f"{pod['metadata']['uid']}/{resource}", amount, able)

    def _of_claims(
        self,
        pod: K8sObject,
        kinds: Sequence[DeviceGroup],
        classes: Callable[[str], Sequence[K8sObject]],
    ) -> Iterator[SupplyDemand]:
        ours = [kind for kind in kinds if kind.route == DRA]
        for name in pod_fit.claim_names(pod) if self._settings.dra else ():
            claim = self._cluster.claim(pod["metadata"]["namespace"], name)
            if not claim or any(
                each.pool != self._settings.node for each in allocated_devices(claim)
            ):
                raise Unfit
            if dig(claim, "status", "allocation"):
                continue
            for request in dig(claim, "spec", "devices", "requests"):
                key, only_ours = f"{claim['metadata']['uid']}/{request['name']}", True
                for way in request.get("firstAvailable") or [request["exactly"]]:
                    rules = [*classes(way["deviceClassName"]), *dig(way, "selectors")]
                    only_ours &= any(DRIVER in dig(rule, "cel", "expression") for rule in rules)
                    able = cel_selectors.matching_groups(rules, ours)
                    if _room(able) >= (amount := way.get("count") or 1):
                        yield _demand(key, amount, able)
                        break
                else:
                    if only_ours:
                        raise Unfit

    def _selectors(self, device_class: str) -> Sequence[K8sObject]:
        if found := self._cluster.device_class(device_class):
            return list(dig(found, "spec", "selectors"))
        raise Unfit


def _room(kinds: Sequence[DeviceGroup]) -> int:
    return sum(kind.offer.total for kind in kinds)


def _demand(key: str, amount: int, kinds: Sequence[DeviceGroup]) -> SupplyDemand:
    if _room(kinds) < amount:
        raise Unfit
    return SupplyDemand(
        key=shorten(key, 255),
        amount=amount,
        offers=sorted({kind.offer.name for kind in kinds}),
        deployables=sorted({kind.deployable.uuid for kind in kinds}),
    )
