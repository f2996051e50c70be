"""Works out which of a host's providers show the marks of a choice.

Placement lists every way of giving providers to groups, and knows nothing of partitions or
links. So for a profile of several groups the planner picks a set on each host, and each member
gets the mark of its group. The host is then one candidate, and that is a set that can be bound.
"""

from collections import defaultdict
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

    A set in `keep` keeps its turn while it is free, as a request for it may be on its way.
    """
    marks: dict[str, set[str]] = defaultdict(set)
    requests = choice.requests
    offers = {r: {name: _offers_for(s, r) for name, s in states.items()} for r in set(requests)}
    matched = (o for by_name in offers.values() for each in by_name.values() for o in each)
    if choice.turns > 1 and nova_choices.needs_set(requests, matched):
        for turn, members in enumerate(_choose_sets(states, choice, keep)):
            for name, mark in zip(members, choice.marks(turn), strict=True):
                marks[name].add(mark)
        return marks
    for turn in range(choice.turns):
        for request, mark in zip(requests, choice.marks(turn), strict=True):
            for name in filter(offers[request].get, states):
                marks[name].add(mark)
    return marks


def without_mixed_sets(wanted: Marks, shown: Marks) -> dict[str, set[str]]:
    """Return the wanted marks, less the new ones of any set whose former members still show theirs.

    Providers are written one by one. Part of the old set and part of the new would be a
    candidate too, and perhaps no partition.
    """
    moving = {
        nova_choices.set_of(mark)
        for name, marks in shown.items()
        for mark in marks
        if mark not in wanted.get(name, ())
    }
    return {
        name: {
            mark
            for mark in marks
            if nova_choices.set_of(mark) not in moving or mark in shown.get(name, ())
        }
        for name, marks in wanted.items()
    }


def _choose_sets(states: States, choice: Choice, keep: Marks) -> list[Members]:
    """Return a set for each turn, or none if the host has no room.

    Groups share a deployable only if they must, as a flavor may have `group_policy=isolate`.
    """
    requests = choice.requests
    having_room = {
        request: {name for name, state in states.items() if _has_room(state, request)}
        for request in set(requests)
    }
    allowed = [having_room[request] for request in requests]
    holders = {mark: name for name, marks in keep.items() for mark in marks}
    marked = [tuple(holders.get(m, "") for m in choice.marks(n)) for n in range(choice.turns)]
    free = {each for each in set(marked) if _is_free(states, requests, allowed, each)}
    for share in (False, True):
        usable = {each for each in free if share or len(set(each)) == len(each)}
        sets = [each for each in dict.fromkeys(marked) if each in usable]
        while len(sets) < choice.turns:
            taken = {name for members in sets for name in members}
            if not (members := _plan(states, requests, [n - taken for n in allowed], share)):
                break
            sets.append(members)
        if sets:
            return _assign_turns(sets, marked)
    return []


def _assign_turns(sets: Sequence[Members], marked: Sequence[Members]) -> list[Members]:
    """Return one of the sets for each turn. `marked` is the set that each turn has had so far."""
    turns = {n: each for n, each in enumerate(marked) if each in sets}
    if not set(sets) <= set(marked):
        # A new set may take a turn that only repeats another's, or freed cards would get none.
        turns = {n: each for n, each in turns.items() if marked.index(each) == n}
    for turn in range(len(marked)):
        if turn not in turns:
            given, previous = list(turns.values()), turns.get(turn - 1)
            turns[turn] = min(sets, key=lambda each: (each == previous, given.count(each)))
    return [turns[turn] for turn in sorted(turns)]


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
    states: States, requests: Sequence[NovaRequest], allowed: Sequence[Collection[str]], share: bool
) -> Members | None:
    """Return the planner's best deployable for each group among those allowed for it, or None.

    With `share`, several groups may be on one deployable.
    """
    usable = {name for names in allowed for name in names}
    specs = [states[name].deployable for name in usable]
    if share:
        can_fit = any(fit.total_units(spec, offer) > 1 for spec in specs for offer in spec.offers)
    else:
        can_fit = len(usable) >= len(requests)
    if not (can_fit and all(allowed)):
        return None
    # A made-up trait for each distinct list keeps the groups to their own deployables.
    lists = list(dict.fromkeys(map(frozenset, allowed)))
    groups = []
    for wanted, names in zip(requests, allowed, strict=True):
        required = (*wanted.request.required, str(lists.index(frozenset(names))))
        groups.append([replace(wanted.request, required=required)] * wanted.amount)
    narrowed = {}
    for name, state in states.items():
        traits = [str(number) for number, names in enumerate(lists) if name in names]
        # Closed, so that the planner counts it as taken when it looks at what is left.
        closed = None if traits else "it is not allowed"
        state = replace(state, deployable=state.deployable.with_traits(traits), closed=closed)
        # An idle region grants one claim, whatever its amount.
        is_region = any(map(placement_inventory.is_region, state.deployable.offers))
        if not share or (is_region and not state.occupants()):
            own = (r.amount for r, names in zip(requests, allowed, strict=True) if name in names)
            state = _limited(state, max(own, default=0))
        narrowed[name] = state
    plans = planner.plan_host(narrowed, groups, Preference())
    return tuple(plan.deployable for plan in plans) if isinstance(plans, list) else None


def _limited(state: DeployableState, units: int) -> DeployableState:
    """Return the state with room for no more than this many further units."""
    spec = state.deployable
    offers = tuple(replace(offer, draws={**offer.draws, _LIMIT: 1}) for offer in spec.offers)
    counters = {**spec.counters, _LIMIT: units}
    return replace(state, deployable=replace(spec, offers=offers, counters=counters))
