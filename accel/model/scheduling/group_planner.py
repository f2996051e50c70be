"""Fits all the groups of a request on one host, each on the best deployable that is left for it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter

from accel.model.hardware import Holding, Place, Tenure
from accel.model.profiles import Request
from accel.model.scheduling.exact_search import ExactSearch, PlacedGroup
from accel.model.scheduling.fit import (
    Cause,
    Refusal,
    best_places,
    describe_holdings,
    fit,
    matching_offers,
)
from accel.model.scheduling.ranking import (
    GroupPlan,
    Preference,
    least_blocking_place,
    rank,
)
from accel.model.scheduling.search_budget import OutOfSteps, StepBudget
from accel.model.scheduling.state import DeployableState, GroupRequest

# Packing is NP-hard, so a request could take hours. This many steps take under a second.
MAX_STEPS = 20_000
OPTIONAL_STEPS = 3_000
"""The steps for finding better places, or the group to blame, once the answer is known."""
RANKING_OPERATIONS = 500
"""The operations that it takes to arrange and rank one unit."""
NOT_ALL_TRIED = "the request has too many arrangements to try them all, so bind it in parts"


@dataclass(frozen=True)
class NoFit:
    """The index of the first group that could not be placed, and why each deployable refused it."""

    group: int
    refusals: Mapping[str, Refusal]
    hit_limit: bool = False
    """The search reached its limit, so the groups may fit after all."""
    reason: str = ""
    """If the groups have room, but not as affinity or partitions require: words to follow
    "no host", such as "has 4 free GPUs on one NVLink partition"."""


def plan_groups(
    states: Mapping[str, DeployableState],
    groups: Sequence[GroupRequest],
    preference: Preference | None = None,
    budget: StepBudget | None = None,
) -> list[GroupPlan] | NoFit:
    """Return a plan for each group, or why they do not all fit.

    Each takes its best place in turn. If one is left without, an exact search rearranges them all,
    so that their order does not decide whether they fit.
    """
    found = place_in_order(states, groups, preference)
    if isinstance(found, list) or sum(len(group.requests) for group in groups) == 1:
        return found
    budget = budget or StepBudget(MAX_STEPS)
    try:
        search = ExactSearch(states, groups, budget)
        names = search.assign(len(groups))
    except OutOfSteps:
        refusals = {name: _note_search_limit(each) for name, each in found.refusals.items()}
        return NoFit(found.group, refusals, hit_limit=True)
    # What follows is optional, so it may spend only part of the budget.
    set_aside = max(0, budget.steps - OPTIONAL_STEPS)
    budget.steps -= set_aside
    if names:
        names = _improve_deployables(states, groups, preference, search, names, budget)
    else:
        names = _longest_fitting_prefix(search, found.group, len(groups))
    budget.steps += set_aside
    return place_in_order(states, groups, preference, search.place(names)) if names else found


def _longest_fitting_prefix(search: ExactSearch, fitting: int, too_many: int) -> list[str]:
    """Return deployables for as many of the first groups as fit together, found by bisection.

    The group after them is the one to blame. The list is empty if no more than `fitting` fit.
    """
    names: list[str] = []
    with suppress(OutOfSteps):
        while too_many - fitting > 1:
            count = (fitting + too_many) // 2
            if found := search.assign(count):
                names, fitting = found, count
            else:
                too_many = count
    return names


def _note_search_limit(refusal: Refusal) -> Refusal:
    """Add to a refusal for lack of room that the search gave up before it was certain."""
    if refusal.cause not in (Cause.MODE, Cause.FULL):
        return refusal
    return replace(refusal, reason=f"{refusal.reason}; {NOT_ALL_TRIED}")


def place_in_order(
    states: Mapping[str, DeployableState],
    groups: Sequence[GroupRequest],
    preference: Preference | None,
    given: Sequence[PlacedGroup] = (),
) -> list[GroupPlan] | NoFit:
    """Give each group the best places that those before it left, or those `given` for it."""
    current = dict(states)
    plans: list[GroupPlan] = []
    cache: dict[object, dict[str, list[GroupPlan] | Refusal]] = defaultdict(dict)
    for number, group in enumerate(groups):
        if number < len(given):
            best: GroupPlan | dict[str, Refusal] = rank(
                current, [given[number]], preference, group.requests[0]
            )[0]
        else:
            request = group.requests[0]
            known = cache[request, preference]
            for name in group.deployables:
                if name not in known:
                    known[name] = _first_unit_plans(name, current[name], request, preference)
            best = _best_plan(current, group, {name: known[name] for name in group.deployables})
        if not isinstance(best, GroupPlan):
            return NoFit(number, best)
        for known in cache.values():
            known.pop(best.deployable, None)
        plans.append(best)
        if len(plans) < len(groups):
            current[best.deployable] = with_planned(current[best.deployable], [best.places])
            preference = _prefer_node_of(preference, current[best.deployable])
    return plans


def _improve_deployables(
    states: Mapping[str, DeployableState],
    groups: Sequence[GroupRequest],
    preference: Preference | None,
    search: ExactSearch,
    names: list[str],
    budget: StepBudget,
) -> list[str]:
    """Move each group in turn to the best deployable that leaves room for those after it.

    `names` has a deployable for each group, and so has the result.
    """
    with suppress(OutOfSteps):
        for number, group in enumerate(groups):
            loaded, options = {}, []
            for name in group.deployables if len(group.deployables) > 1 else ():
                numbers = [*(n for n in range(number) if names[n] == name), number]
                if search.fits(name, numbers):
                    places = search.arrange(name, numbers)
                    budget.spend(RANKING_OPERATIONS * (4 + sum(map(len, places))))
                    loaded[name] = with_planned(states[name], places[:-1])
                    options.append((name, places[-1]))
            for plan in rank(loaded, options, preference, group.requests[0]):
                if plan.deployable == names[number]:
                    break
                if better := search.assign(len(groups), [*names[:number], plan.deployable]):
                    names = better
                    break
            preference = _prefer_node_of(preference, states[names[number]])
    return names


def _prefer_node_of(preference: Preference | None, state: DeployableState) -> Preference | None:
    """Return the preference with this deployable's NUMA node added to the preferred ones."""
    if preference is None or state.numa_node is None:
        return preference
    return replace(preference, numa_nodes=preference.numa_nodes | {state.numa_node})


def with_planned(state: DeployableState, groups: Sequence[Sequence[Place]]) -> DeployableState:
    """Return the state with the places of these groups held as planned units."""
    planned = _planned_holdings([place for each in groups for place in each])
    return replace(state, held=state.held + planned)


def _first_unit_plans(
    name: str, state: DeployableState, request: Request, preference: Preference | None
) -> list[GroupPlan] | Refusal:
    """Return the best place for a group's first unit in each offer that could serve it."""
    if state.closed:
        wrong = matching_offers(state.deployable, request)
        return wrong if isinstance(wrong, Refusal) else Refusal(Cause.CLOSED, state.closed)
    found = best_places(state.deployable, state.held, request)
    if isinstance(found, Refusal):
        return found
    options = ((name, (least_blocking_place(state, state.held, place),)) for place in found)
    return rank({name: state}, options, preference, request)


def _best_plan(
    states: Mapping[str, DeployableState],
    group: GroupRequest,
    first_units: Mapping[str, list[GroupPlan] | Refusal],
) -> GroupPlan | dict[str, Refusal]:
    """Return the best plan for a whole group, or else why each deployable refuses it.

    Deployables are ranked by the group's first unit, and its other units are tried in that order.
    """
    refusals = {name: found for name, found in first_units.items() if isinstance(found, Refusal)}
    plans = (plan for found in first_units.values() if isinstance(found, list) for plan in found)
    for plan in sorted(plans, key=attrgetter("cost")):
        places = _place_remaining_units(states[plan.deployable], plan.places, group.requests)
        if not isinstance(places, Refusal):
            return replace(plan, places=places)
        refusals.setdefault(plan.deployable, places)
    return {name: refusals[name] for name in group.deployables}


def _place_remaining_units(
    state: DeployableState, places: tuple[Place, ...], requests: Sequence[Request]
) -> tuple[Place, ...] | Refusal:
    """Return the places of all a group's units, given those of the first, or why they fail."""
    held = state.held + _planned_holdings(places)
    for request in requests[len(places) :]:
        found = fit(state.deployable, held, request)
        if isinstance(found, Refusal):
            if found.cause is Cause.FULL:
                return _too_few_units(state, len(places), len(requests))
            return found
        places = (*places, least_blocking_place(state, held, found))
        held += _planned_holdings(places[-1:])
    return places


def _too_few_units(state: DeployableState, room: int, amount: int) -> Refusal:
    """Return the refusal of a deployable that has room for only part of a group."""
    planned = [each for each in state.held if each.tenure is Tenure.PLANNED]
    beside = f" beside {describe_holdings(state.deployable, planned)}" if planned else ""
    return Refusal(
        Cause.FULL,
        f"it has room for {room} of the group's {amount} units{beside}, "
        "and one deployable must serve a whole group",
    )


def _planned_holdings(places: Sequence[Place]) -> tuple[Holding, ...]:
    return tuple(Holding("", place, Tenure.PLANNED) for place in places)
