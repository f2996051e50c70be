"""Evaluates a claim's CEL selectors on devices that no ResourceSlice lists yet."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

from accel.kube import pod_requests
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
    capacities = {name: float(size * 2**20) for name, size in group.capacities_mb.items()}
    device = {
        "driver": DRIVER,
        "attributes": _by_domain(group.attributes, domains),
        "capacity": _by_domain(capacities, domains),
        "allowMultipleAllocations": False,
    }
    program = _compile(expression)
    return program is not None and program.eval(data={"device": device}).value() is True


def _by_domain(values: Mapping[str, object], domains: Iterable[str]) -> dict[str, K8sObject]:
    """Return values with qualified names as a map for each of their domains, and of `domains`."""
    found: dict[str, K8sObject] = {domain: {} for domain in domains}
    for qualified, value in values.items():
        domain, _, name = qualified.partition("/")
        found.setdefault(domain, {})[name] = value
    return found


@functools.lru_cache(256)
def _compile(expression: str) -> Any:
    """Return the CEL expression as a program, or None if it does not compile."""
    try:
        return _environment().compile(expression)
    except RuntimeError as error:
        # Other drivers' selectors use Kubernetes' semantic versions, which ours have none of.
        if DRIVER in expression:
            LOG.warning("No device can be made for the selector %r: %s", expression, error)
        return None


@functools.cache
def _environment() -> cel.Env:
    """Return the CEL environment for selectors, with the variable `device`."""
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    variables = {"device": cel.Type.DYN}
    return cel.NewEnv(variables=variables, extensions=extensions, functions=_quantity_functions())


def _quantity_functions() -> list[cel.FunctionDecl]:
    """Return Kubernetes' functions of quantities. Here a quantity is a double."""
    number, whole, truth = cel.Type.DOUBLE, cel.Type.INT, cel.Type.BOOL
    one, two = [[number]], [[number, number]]
    methods: dict[str, tuple[cel.Type, list[list[cel.Type]], Callable[..., object]]] = {
        "compareTo": (whole, two, lambda a, b: (a > b) - (a < b)),
        "isGreaterThan": (truth, two, operator.gt),
        "isLessThan": (truth, two, operator.lt),
        "add": (number, [*two, [number, whole]], operator.add),
        "sub": (number, [*two, [number, whole]], operator.sub),
        "isInteger": (truth, one, float.is_integer),
        "asInteger": (whole, one, int),
        "asApproximateFloat": (number, one, float),
    }
    parse = cel.Overload("quantity", number, [cel.Type.STRING], impl=_parse_quantity)
    declared = [cel.FunctionDecl("quantity", [parse])]
    for name, (result, forms, impl) in methods.items():
        overloads = [
            cel.Overload(f"quantity_{name}_{n}", result, parameters, is_member=True, impl=impl)
            for n, parameters in enumerate(forms)
        ]
        declared.append(cel.FunctionDecl(name, overloads))
    return declared


def _parse_quantity(text: str) -> float:
    return float(pod_requests.parse_amount(text))
