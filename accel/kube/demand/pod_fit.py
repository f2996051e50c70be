"""What pods ask for, and where they may run."""

import math
import re
import sys
from collections.abc import Collection, Mapping
from decimal import Decimal

from lightkube.utils.quantity import parse_quantity

from accel.kube.k8s_client import K8sObject, dig

CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def parse_amount(text: str | None) -> Decimal:
    try:
        return parse_quantity(text) or Decimal(0)
    except ValueError:  # Kubernetes accepts 1e30, and one such pod must not stop the others.
        return Decimal(sys.maxsize)


def requested_units(pod: K8sObject, resource: str) -> int:
    return math.ceil(_requested(pod, resource))


def _requested(pod: K8sObject, resource: str) -> Decimal:
    """As the scheduler counts: an init container hands its share on, and a sidecar does not."""

    def amount(holder: K8sObject) -> Decimal:
        return parse_amount(_requests(holder).get(resource))

    lasting = peak = Decimal(0)
    for container in dig(pod, "spec", "initContainers"):
        peak = max(peak, lasting + amount(container))
        if container.get("restartPolicy") == "Always":
            lasting += amount(container)
    return max(peak, lasting + sum(map(amount, pod["spec"]["containers"])), amount(pod["spec"]))


def _requests(holder: K8sObject) -> K8sObject:
    return {**dig(holder, "resources", "limits"), **dig(holder, "resources", "requests")}


def is_too_big(pod: K8sObject, node: K8sObject, ours: Collection[str]) -> bool:
    """Even for the empty node, in something other than our resources."""
    spec, allocatable = pod["spec"], dig(node, "status", "allocatable")
    holders = (spec, *spec["containers"], *dig(spec, "initContainers"))
    names = {name for holder in holders for name in _requests(holder) if name not in ours}
    return any(_requested(pod, name) > parse_amount(allocatable.get(name)) for name in names)


def claim_names(pod: K8sObject) -> list[str]:
    """Those that it names, and those that have been made from its templates."""
    entries = (*dig(pod, "spec", "resourceClaims"), *dig(pod, "status", "resourceClaimStatuses"))
    return list(dict.fromkeys(filter(None, (each.get("resourceClaimName") for each in entries))))


def is_unschedulable(pod: K8sObject) -> bool:
    reasons = (each.get("reason") for each in dig(pod, "status", "conditions"))
    return "Unschedulable" in reasons and not dig(pod, "metadata", "deletionTimestamp")


def may_run(pod: K8sObject, node: K8sObject) -> bool:
    """By its node selector, required node affinity and tolerations."""
    spec, labels = pod["spec"], dig(node, "metadata", "labels")
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = dig(spec, "affinity", "nodeAffinity", required, "nodeSelectorTerms")
    taints = [
        *dig(node, "spec", "taints"),
        *([CORDON] if dig(node, "spec", "unschedulable") else ()),
    ]
    return (
        dig(spec, "nodeSelector").items() <= labels.items()
        and (not terms or any(_meets(term, node) for term in terms))
        and all(
            any(_tolerates(each, taint) for each in dig(spec, "tolerations"))
            for taint in taints
            if taint["effect"] != "PreferNoSchedule"
        )
    )


def _meets(term: K8sObject, node: K8sObject) -> bool:
    labels, fields = dig(node, "metadata", "labels"), {"metadata.name": node["metadata"]["name"]}
    results = [_holds(rule, labels) for rule in dig(term, "matchExpressions")]
    results += [_holds(rule, fields) for rule in dig(term, "matchFields")]
    return bool(results) and all(results)


def _holds(rule: K8sObject, labels: Mapping[str, str]) -> bool:
    operator: str = rule["operator"]
    value, values = labels.get(rule["key"]), rule.get("values") or []
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    numbers = [int(n) for n in (value or "", *values) if re.fullmatch(r"[-+]?[0-9]+", n)]
    if len(numbers) != 2:
        return False
    return numbers[0] > numbers[1] if operator == "Gt" else numbers[0] < numbers[1]


def _tolerates(toleration: K8sObject, taint: K8sObject) -> bool:
    same = all(toleration.get(each) in (None, "", taint[each]) for each in ("key", "effect"))
    any_value = toleration.get("operator") == "Exists"
    return same and (any_value or toleration.get("value", "") == taint.get("value", ""))
