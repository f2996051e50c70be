"""Works out which of a host's providers show the marks of a choice.

Placement lists every way of giving providers to groups, and knows nothing of partitions or
links. So for a profile of several groups the planner picks a set on each host, and each member
gets the mark of its group. The host is then one candidate, and that is a set that can be bound.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from accel.model.hardware import Offer
from accel.model.scheduling import fit, planner
from accel.model.scheduling.assignments import NOVA
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.state import DeployableState
from accel.model.supply import nova_choices, placement_inventory
from accel.model.supply.nova_choices import Choice
from accel.model.supply.nova_requests import NovaRequest

States = Mapping[str, DeployableState]
Marks = Mapping[str, Collection[str]]
"""By the name of a deployable."""
Members = tuple[str, ...]
"""A deployable for each group."""

_LIMIT = "units for the set"


def as_offered(state: DeployableState, partitions_in_use: Collection[str]) -> DeployableState:
    """Return a state that has only Nova's offers, cut down to what its provider shows now.

    `partitions_in_use` has their members' addresses. One that is free cannot be claimed.
    """
    spec, assignment = state.deployable, state.assignment
    offer = spec.offer(assignment.offer or "") if assignment.scheduler == NOVA else None
    if state.location.address in partitions_in_use and not state.occupants():
        offer = None
    offers: tuple[Offer, ...] = (offer,) if offer else ()
    if offer and placement_inventory.is_region(offer):
        offers = tuple(each for each in spec.offers if each.mode == offer.mode)
    held = tuple(replace(each, name="") for each in fit.without_cleaning(state.held))
    closed = state.closed or assignment.retyping or not offer
    # Nova attaches no function beside those of its requests, such as a switch.
    partitions = tuple(each for each in state.location.partitions if not each.companions)
    return replace(
        state,
        location=replace(state.location, partitions=partitions),
        deployable=replace(spec, name="", offers=offers, identity=None),
        held=held,
        closed="it is not on offer to Nova" if closed else None,
        assignment=replace(assignment, serial=0, until=None, idle_since=None),
        reserved_for=None,
    )


def mark_host(states: States, choice: Choice, keep: Marks) -> dict[str, set[str]]:
    """Return the marks of a choice for a host's deployables, whose states are `as_offered`.

    A set in `keep` stays in its lane while it is free, as a request for it may be on its way.
    """
    marks: dict[str, set[str]] = defaultdict(set)
    if choice.as_set:
        for lane, members in enumerate(_fill_lanes(states, choice, keep)):
            for name, mark in zip(members, choice.marks(lane), strict=True):
                marks[name].add(mark)
        return marks
    for request, mark in zip(choice.requests, choice.marks(0), strict=True):
        for name, state in states.items():
            if _offers_for(state, request):
                marks[name].add(mark)
    return marks


def without_mixed_sets(wanted: Marks, shown: Marks) -> dict[str, set[str]]:
    """Return the wanted marks, less the new ones of any set whose former members still show theirs.

    Providers are written one by one. Part of the old set and part of the new would be a
    candidate too, and perhaps no partition.
    """
    moving = {
        nova_choices.lane_of(mark)
        for name, marks in shown.items()
        for mark in marks
        if mark not in wanted.get(name, ())
    }
    return {
        name: {
            mark
            for mark in marks
            if nova_choices.lane_of(mark) not in moving or mark in shown.get(name, ())
        }
        for name, marks in wanted.items()
    }


def _fill_lanes(states: States, choice: Choice, keep: Marks) -> list[Members]:
    """Return a set for each lane, or none if the host has no room. Too few sets are repeated."""
    requests = choice.requests
    having_room = {
        request: {name for name, state in states.items() if _has_room(state, request)}
        for request in set(requests)
    }
    allowed = [having_room[request] for request in requests]
    holders = {mark: name for name, marks in keep.items() for mark in marks}
    kept = {
        lane: tuple(holders.get(mark, "") for mark in choice.marks(lane))
        for lane in range(choice.lanes)
    }
    free = {each for each in set(kept.values()) if _is_free(states, requests, allowed, each)}
    kept = {lane: members for lane, members in kept.items() if members in free}
    # A lane that only repeats another may move, or freed cards would come into none.
    lanes = {n: each for n, each in kept.items() if each not in map(kept.get, range(n))}
    for lane in sorted(set(range(choice.lanes)) - lanes.keys(), key=lambda n: (n in kept, n)):
        taken = {name for members in lanes.values() for name in members}
        if not (members := _plan(states, requests, [names - taken for names in allowed])):
            break
        lanes[lane] = members
    if set(lanes.values()) == set(kept.values()):
        lanes = kept
    for lane in range(choice.lanes if lanes else 0):
        uses = Counter(lanes[n] for n in sorted(lanes))
        lanes.setdefault(
            lane, min(uses, key=lambda each: (each == lanes.get(lane - 1), uses[each]))
        )
    return [lanes[lane] for lane in sorted(lanes)]


def _is_free(
    states: States,
    requests: Sequence[NovaRequest],
    allowed: Sequence[Collection[str]],
    members: Members,
) -> bool:
    """Return whether a set that was marked earlier could still be granted and bound."""
    if not all(name in names for name, names in zip(members, allowed, strict=True)):
        return False
    groups = [[each.request] * each.amount for each in requests]
    return planner.cost_on(states, groups, members, Preference()) is not None


def _has_room(state: DeployableState, wanted: NovaRequest) -> bool:
    """Return whether a deployable's provider would grant a group now."""
    request = wanted.request
    offers = _offers_for(state, wanted)
    if not offers:
        return False
    name, functions = request.resource_class, {}
    if request.images or request.function_id:
        name = placement_inventory.function_class(request)
        functions = {name: request}
    elif placement_inventory.is_region(offers[0]):
        name = placement_inventory.WHOLE_CLASS
    # With no units held by Nova, all that is not free is reserved.
    units = placement_inventory.build_provider(state, (), functions).inventories.get(name)
    return units is not None and units.total - units.reserved >= wanted.amount


def _offers_for(state: DeployableState, wanted: NovaRequest) -> list[Offer]:
    found = fit.matching_offers(state.deployable, wanted.request)
    return [] if isinstance(found, fit.Refusal) else [o for o, _ in found if wanted.admits(o)]


def _plan(
    states: States, requests: Sequence[NovaRequest], allowed: Sequence[Collection[str]]
) -> Members | None:
    """Return the planner's best deployable for each group among those allowed for it, or None.

    Groups share a deployable only if they must, as a flavor may have `group_policy=isolate`.
    """
    if not all(allowed):
        return None
    # A made-up trait for each distinct list keeps the groups to their own deployables.
    lists = list(dict.fromkeys(map(frozenset, allowed)))
    groups = []
    for wanted, names in zip(requests, allowed, strict=True):
        required = (*wanted.request.required, str(lists.index(frozenset(names))))
        groups.append([replace(wanted.request, required=required)] * wanted.amount)
    apart, together = {}, {}
    for name, state in states.items():
        traits = [str(number) for number, names in enumerate(lists) if name in names]
        # Closed, so that the planner counts it as taken when it looks at what is left.
        closed = None if traits else "it is not allowed"
        state = replace(state, deployable=state.deployable.with_traits(traits), closed=closed)
        amounts = (r.amount for r, names in zip(requests, allowed, strict=True) if name in names)
        apart[name] = _limited(state, max(amounts, default=0))
        # An idle region grants one claim, whatever its amount.
        is_region = any(map(placement_inventory.is_region, state.deployable.offers))
        together[name] = apart[name] if is_region and not state.occupants() else state
    usable = frozenset().union(*lists)
    attempts = [apart] if len(usable) >= len(groups) else []
    specs = (states[name].deployable for name in usable)
    if any(fit.total_units(spec, offer) > 1 for spec in specs for offer in spec.offers):
        attempts.append(together)
    for attempt in attempts:
        plans = planner.plan_host(attempt, groups, Preference())
        if isinstance(plans, list):
            return tuple(plan.deployable for plan in plans)
    return None


def _limited(state: DeployableState, units: int) -> DeployableState:
    """Return the state with room for no more than this many further units."""
    spec = state.deployable
    offers = tuple(replace(offer, draws={**offer.draws, _LIMIT: 1}) for offer in spec.offers)
    counters = {**spec.counters, _LIMIT: units}
    return replace(state, deployable=replace(spec, offers=offers, counters=counters))
