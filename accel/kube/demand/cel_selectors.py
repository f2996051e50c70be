"""A claim's CEL selectors, tried on devices that no slice shows yet."""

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
    selectors: Iterable[K8sObject], kinds: Iterable[DeviceGroup]
) -> list[DeviceGroup]:
    """The API server has limited each expression's length and cost."""
    expressions = [dig(each, "cel", "expression") or "false" for each in selectors]
    return [kind for kind in kinds if all(_holds(each, kind) for each in expressions)]


def _holds(expression: str, kind: DeviceGroup) -> bool:
    # In Kubernetes, a domain that the device lacks is an empty map.
    domains = re.findall(r"""["']([a-z0-9.-]+)["']""", expression)
    attributes: dict[str, K8sObject] = {domain: {} for domain in domains}
    for qualified, value in kind.attributes().items():
        domain, _, name = qualified.partition("/")
        attributes.setdefault(domain, {})[name] = value
    device = {
        "driver": DRIVER,
        "attributes": attributes,
        "capacity": {domain: {} for domain in domains},
        "allowMultipleAllocations": False,
    }
    program = _compiled(expression)
    return program is not None and program.eval(data={"device": device}).value() is True


@functools.lru_cache(256)
def _compiled(expression: str) -> Any:
    try:
        return _environment().compile(expression)
    except RuntimeError as error:
        # Other drivers' selectors use Kubernetes' quantities and versions, which ours have none of.
        if DRIVER in expression:
            LOG.warning("No device can be made for the selector %r: %s", expression, error)
        return None


@functools.cache
def _environment() -> cel.Env:
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(variables={"device": cel.Type.DYN}, extensions=extensions)
