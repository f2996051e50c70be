"""Whether the scheduler could put a pod on a node: size, selector, affinity and taints."""

import re
from collections.abc import Collection, Mapping

from accel.kube import pod_requests
from accel.kube.k8s_client import K8sObject, dig

CORDON_TAINT = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def is_unschedulable(pod: K8sObject) -> bool:
    """Return whether the scheduler has found no node for the pod, and it is not being deleted."""
    reasons = (each.get("reason") for each in dig(pod, "status", "conditions"))
    return "Unschedulable" in reasons and not dig(pod, "metadata", "deletionTimestamp")


def is_too_big(pod: K8sObject, node: K8sObject, ignored: Collection[str]) -> bool:
    """Return whether the pod needs more of some resource, not `ignored`, than the node has."""
    allocatable = dig(node, "status", "allocatable")
    return any(
        pod_requests.requested_amount(pod, name) > pod_requests.parse_amount(allocatable.get(name))
        for name in pod_requests.requested_resources(pod)
        if name not in ignored
    )


def may_run(pod: K8sObject, node: K8sObject) -> bool:
    """Return whether the pod's node selector, required affinity and tolerations allow the node."""
    spec = pod["spec"]
    if not dig(spec, "nodeSelector").items() <= dig(node, "metadata", "labels").items():
        return False
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = dig(spec, "affinity", "nodeAffinity", required, "nodeSelectorTerms")
    if terms and not any(_matches_term(term, node) for term in terms):
        return False
    taints = list(dig(node, "spec", "taints"))
    if dig(node, "spec", "unschedulable"):
        taints.append(CORDON_TAINT)
    return all(
        any(_tolerates(toleration, taint) for toleration in dig(spec, "tolerations"))
        for taint in taints
        if taint["effect"] != "PreferNoSchedule"
    )


def _matches_term(term: K8sObject, node: K8sObject) -> bool:
    """Return whether the node meets all of a nodeSelectorTerm. An empty term matches no node."""
    labels, fields = dig(node, "metadata", "labels"), {"metadata.name": node["metadata"]["name"]}
    results = [_meets_requirement(each, labels) for each in dig(term, "matchExpressions")]
    results += [_meets_requirement(each, fields) for each in dig(term, "matchFields")]
    return bool(results) and all(results)


def _meets_requirement(requirement: K8sObject, labels: Mapping[str, str]) -> bool:
    """Return whether the labels meet one requirement of a node selector, such as `zone In a`."""
    operator: str = requirement["operator"]
    value, values = labels.get(requirement["key"]), requirement.get("values") or []
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    numbers = [int(n) for n in (value or "", *values) if re.fullmatch(r"[-+]?[0-9]+", n)]
    if len(numbers) != 2:
        return False
    return numbers[0] > numbers[1] if operator == "Gt" else numbers[0] < numbers[1]


def _tolerates(toleration: K8sObject, taint: K8sObject) -> bool:
    applies = all(toleration.get(field) in (None, "", taint[field]) for field in ("key", "effect"))
    any_value = toleration.get("operator") == "Exists"
    return applies and (any_value or toleration.get("value", "") == taint.get("value", ""))
