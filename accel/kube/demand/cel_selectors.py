"""Evaluates a claim's CEL selectors on devices that no ResourceSlice lists yet."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

from accel.kube.errors import LOG
from accel.kube.inventory import DeviceGroup
from accel.kube.k8s_client import K8sObject, dig
from accel.kube.settings import DRIVER


def matching_groups(
    selectors: Iterable[K8sObject], groups: Iterable[DeviceGroup]
) -> list[DeviceGroup]:
    """Return the groups whose devices meet all the selectors.

    The API server has already limited each expression's length and cost.
    """
    expressions = [dig(each, "cel", "expression") or "false" for each in selectors]
    return [group for group in groups if all(_selects(each, group) for each in expressions)]


def _selects(expression: str, group: DeviceGroup) -> bool:
    """Return whether the CEL expression is true of the group's devices."""
    # In Kubernetes, a domain that the device lacks is an empty map.
    domains = re.findall(r"""["']([a-z0-9.-]+)["']""", expression)
    attributes: dict[str, K8sObject] = {domain: {} for domain in domains}
    for qualified, value in group.attributes().items():
        domain, _, name = qualified.partition("/")
        attributes.setdefault(domain, {})[name] = value
    device = {
        "driver": DRIVER,
        "attributes": attributes,
        "capacity": {domain: {} for domain in domains},
        "allowMultipleAllocations": False,
    }
    program = _compile(expression)
    return program is not None and program.eval(data={"device": device}).value() is True


@functools.lru_cache(256)
def _compile(expression: str) -> Any:
    """Return the CEL expression as a program, or None if it does not compile."""
    try:
        return _environment().compile(expression)
    except RuntimeError as error:
        # Other drivers' selectors use Kubernetes' quantities and versions, which ours have none of.
        if DRIVER in expression:
            LOG.warning("No device can be made for the selector %r: %s", expression, error)
        return None


@functools.cache
def _environment() -> cel.Env:
    """Return the CEL environment for selectors, with the variable `device`."""
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(variables={"device": cel.Type.DYN}, extensions=extensions)
