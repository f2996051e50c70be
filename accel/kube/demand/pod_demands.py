"""Works out what one pending pod needs of this node, from its resources and its claims."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property

from accel.client.kube_supply import SupplyDemand
from accel.kube import pod_requests
from accel.kube.demand import cel_selectors, constraints, pod_fit
from accel.kube.demand.constraints import Constraint, Need, Needs
from accel.kube.dra.claims import allocated_devices
from accel.kube.errors import LOG, KubeError
from accel.kube.inventory import DeviceGroup, shorten
from accel.kube.k8s_client import K8sClient, K8sObject, dig
from accel.kube.settings import DRA, DRIVER, Settings

CLASS_PREFIX = "deviceclass.resource.kubernetes.io/"
"""With a DeviceClass's name, the extended resource that every class has."""


class PodDoesNotFit(Exception):
    """The pod needs something of accel's that this node cannot provide."""


class DemandReader:
    """Reads pods' demands in one round, during which it reads the node and each class once."""

    def __init__(self, settings: Settings, k8s: K8sClient, groups: Sequence[DeviceGroup]) -> None:
        self._settings = settings
        self._k8s = k8s
        self._groups = groups
        self._get_class = cache(k8s.get_device_class)
        self._get_node = cache(k8s.get_node)
        self._plugin_resources = dict.fromkeys(each.name for each in settings.resources)

    def demands_of(self, pod: K8sObject) -> list[SupplyDemand]:
        """Return all of the pod's demands, or none if it could not run on this node with them."""
        classes = self._extended_resources(pod) if self._settings.dra else {}
        try:
            found = [*self._plugin_needs(pod), self._extended_needs(pod, classes)]
            if self._settings.dra:
                found += self._claim_needs(pod)
        except PodDoesNotFit:
            return []
        demands = [_demand_for(key, need) for needs in found for key, need in needs.items()]
        if not (demands and pod_fit.may_run(pod, self._get_node())):
            return []
        devices = [*self._plugin_resources, *classes]
        return [] if pod_fit.is_too_big(pod, self._get_node(), ignored=devices) else demands

    def _plugin_needs(self, pod: K8sObject) -> Iterator[Needs]:
        """Yield the need for each of the device plugin's resources that the pod requests."""
        for resource in self._plugin_resources:
            if amount := pod_requests.requested_units(pod, resource):
                need = Need(amount, [group for group in self._groups if group.resource == resource])
                if not _could_be_met(need):
                    raise PodDoesNotFit
                # Each container is a partition of its own, so the pod's total may be none.
                needs = {f"{pod['metadata']['uid']}/{resource}": need}
                yield constraints.narrow(needs, ()) or needs

    def _extended_resources(self, pod: K8sObject) -> dict[str, str]:
        """Return the DeviceClass behind each resource of the pod that no device plugin serves."""
        found = {}
        for name in sorted(pod_requests.requested_resources(pod) - self._plugin_resources.keys()):
            if name.startswith(CLASS_PREFIX):
                found[name] = name.removeprefix(CLASS_PREFIX)
            elif "/" in name:
                allocatable = dig(self._get_node(), "status", "allocatable").get(name)
                if not pod_requests.parse_amount(allocatable) and name in self._class_by_resource:
                    found[name] = self._class_by_resource[name]
        return found

    @cached_property
    def _class_by_resource(self) -> Mapping[str, str]:
        """The class of each `extendedResourceName`: the newest, and of those the first by name."""
        try:
            classes = self._k8s.list_device_classes()
        except KubeError as error:  # The account may be older, and other pods must be served.
            LOG.warning("Cannot list DeviceClasses; apply accel-kube.yaml again: %s", error)
            return {}
        classes.sort(key=lambda each: each["metadata"]["name"], reverse=True)
        classes.sort(key=lambda each: each["metadata"]["creationTimestamp"])
        return {c["spec"].get("extendedResourceName"): c["metadata"]["name"] for c in classes}

    def _extended_needs(self, pod: K8sObject, classes: Mapping[str, str]) -> Needs:
        """Return the needs of the claim that the scheduler will make for extended resources."""
        needs, extra = {}, {}
        for resource, name in classes.items():
            amount = pod_requests.requested_units(pod, resource)
            request = {"exactly": {"deviceClassName": name, "count": amount}}
            if amount and (found := self._request_need(request)):
                key = f"{pod['metadata']['uid']}/{resource}"
                needs[key] = need = found[1]
                # Kubernetes 1.34 gives init containers devices of their own; later ones reuse.
                if more := pod_requests.units_without_reuse(pod, resource) - amount:
                    extra[f"{key}/init"] = Need(more, need.groups)
        return {**_narrow(needs, ()), **extra}

    def _claim_needs(self, pod: K8sObject) -> Iterator[Needs]:
        """Yield the needs of each of the pod's unallocated claims, for what accel can serve."""
        for name in pod_requests.claim_names(pod):
            claim = self._k8s.get_claim(pod["metadata"]["namespace"], name)
            if not claim or any(d.pool != self._settings.node for d in allocated_devices(claim)):
                raise PodDoesNotFit
            if dig(claim, "status", "allocation"):
                continue
            needs: dict[str, Need] = {}
            keys: dict[str, str | None] = {}
            for request in dig(claim, "spec", "devices", "requests"):
                keys[request["name"]] = None
                if found := self._request_need(request):
                    key = f"{claim['metadata']['uid']}/{request['name']}"
                    alternative, needs[key] = found
                    keys[request["name"]] = keys[f"{request['name']}/{alternative}"] = key
            yield _narrow(needs, list(_constraints_of(claim, keys)))

    def _request_need(self, request: K8sObject) -> tuple[str, Need] | None:
        """Return the name and the need of a request's first alternative that the node can meet.

        With no such alternative, return None if another driver may serve the request, and otherwise
        raise PodDoesNotFit.
        """
        only_accel = True
        for alternative in request.get("firstAvailable") or [request["exactly"]]:
            device_class = self._get_class(alternative["deviceClassName"])
            if device_class is None:
                raise PodDoesNotFit
            selectors = [*dig(device_class, "spec", "selectors"), *dig(alternative, "selectors")]
            only_accel &= any(DRIVER in dig(each, "cel", "expression") for each in selectors)
            groups = (group for group in self._groups if group.resource == DRA)
            need = Need(
                alternative.get("count") or 1, cel_selectors.matching_groups(selectors, groups)
            )
            if _could_be_met(need):
                return alternative.get("name", ""), need
        if only_accel:
            raise PodDoesNotFit
        return None


def _constraints_of(claim: K8sObject, keys: Mapping[str, str | None]) -> Iterator[Constraint]:
    """Yield the claim's `matchAttribute` constraints that concern accel's devices.

    `keys` has the key of each request and chosen subrequest, or None if another driver serves it.
    """
    for each in dig(claim, "spec", "devices", "constraints"):
        named = [keys[name] for name in each.get("requests") or keys if name in keys]
        ours = list(dict.fromkeys(filter(None, named)))
        if ours and (attribute := each.get("matchAttribute")):
            yield Constraint(attribute, ours, shared=None in named)


def _narrow(needs: Needs, wanted: Sequence[Constraint]) -> Needs:
    narrowed = constraints.narrow(needs, wanted)
    if narrowed is None:
        raise PodDoesNotFit
    return narrowed


def _could_be_met(need: Need) -> bool:
    return sum(group.offer.total for group in need.groups) >= need.amount


def _demand_for(key: str, need: Need) -> SupplyDemand:
    return SupplyDemand(
        key=shorten(key, 255),
        amount=need.amount,
        offers=sorted({group.offer.name for group in need.groups}),
        deployables=sorted({group.deployable.uuid for group in need.groups}),
    )
