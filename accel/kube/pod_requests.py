"""Reads which resources and claims a pod requests."""

import math
import sys
from decimal import Decimal

from lightkube.utils.quantity import parse_quantity

from accel.kube.k8s_client import K8sObject, dig


def parse_amount(quantity: str | None) -> Decimal:
    """Return a Kubernetes quantity, such as "500m", as a number. A missing one is 0."""
    try:
        return parse_quantity(quantity) or Decimal(0)
    except ValueError:  # Kubernetes accepts 1e30, and one such pod must not stop the others.
        return Decimal(sys.maxsize)


def requested_units(pod: K8sObject, resource: str) -> int:
    """Return how many whole units of the resource the pod needs."""
    return math.ceil(requested_amount(pod, resource))


def units_without_reuse(pod: K8sObject, resource: str) -> int:
    """Return how many units the pod needs if each init container gets units of its own."""
    containers = (*dig(pod, "spec", "initContainers"), *pod["spec"]["containers"])
    return sum(math.ceil(parse_amount(_requests_of(each).get(resource))) for each in containers)


def requested_amount(pod: K8sObject, resource: str) -> Decimal:
    """Return the pod's request for the resource, as the scheduler counts it.

    An init container's share is free again once it ends, but a sidecar keeps its share.
    """

    def amount(container: K8sObject) -> Decimal:
        return parse_amount(_requests_of(container).get(resource))

    sidecars = init_peak = Decimal(0)
    for container in dig(pod, "spec", "initContainers"):
        init_peak = max(init_peak, sidecars + amount(container))
        if container.get("restartPolicy") == "Always":
            sidecars += amount(container)
    running = sidecars + sum(map(amount, pod["spec"]["containers"]))
    return max(init_peak, running, amount(pod["spec"]))


def requested_resources(pod: K8sObject) -> set[str]:
    """Return the names of all the resources that the pod or its containers request."""
    spec = pod["spec"]
    requesters = (spec, *spec["containers"], *dig(spec, "initContainers"))
    return {name for requester in requesters for name in _requests_of(requester)}


def claim_names(pod: K8sObject) -> list[str]:
    """Return the claims that the pod names, and those that have been made from its templates."""
    entries = (*dig(pod, "spec", "resourceClaims"), *dig(pod, "status", "resourceClaimStatuses"))
    names = (entry.get("resourceClaimName") for entry in entries)
    return list(dict.fromkeys(filter(None, names)))


def _requests_of(requester: K8sObject) -> K8sObject:
    """Return the requests of a container or a pod's spec. A limit stands in for a missing one."""
    return {**dig(requester, "resources", "limits"), **dig(requester, "resources", "requests")}
