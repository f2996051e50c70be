"""Narrows a bind request by the options of its binding."""

from dataclasses import replace

from accel.model.records import BindingOptions
from accel.model.scheduling.planner import BindRequest


def alternatives(request: BindRequest, options: BindingOptions) -> list[BindRequest]:
    """Return the requests to try in turn, strictest first, for the offer and the NUMA options."""
    anywhere = _restrict_to_offer(request, options)
    one_node = replace(anywhere, same_numa_node=True)
    named = [] if options.numa_node is None else [replace(anywhere, numa_node=options.numa_node)]
    if options.numa_policy == "preferred":
        return [*named, one_node, anywhere]
    return named or [one_node if options.numa_policy else anywhere]


def _restrict_to_offer(request: BindRequest, options: BindingOptions) -> BindRequest:
    """Limit every unit to the options' `offer` and `scheduler`, if they name either."""
    if not (options.offer or options.scheduler):
        return request
    groups = [
        [replace(unit, offer=options.offer, scheduler=options.scheduler) for unit in group]
        for group in request.groups
    ]
    return replace(request, groups=groups)
