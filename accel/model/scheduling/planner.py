"""Places all the units of a request at once, on the best deployables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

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
    COST_TIE_BREAK,
    GroupPlan,
    Preference,
    least_blocking_place,
    rank,
)
from accel.model.scheduling.search_budget import OutOfSteps, StepBudget
from accel.model.scheduling.state import DeployableState, GroupRequest

# Packing is NP-hard, so some request could otherwise take hours. This many take under a second.
MAX_STEPS = 20_000
OPTIONAL_STEPS = 3_000
"""Once it is known whether a request fits: to find better places, or the group to blame."""
MAX_GROUPS_TO_RETRY = 16
"""A larger request is not planned again for each NUMA node merely to keep it near."""
RANKING_COST = 500
"""The operations that it takes to arrange and rank one unit."""
NOT_ALL_TRIED = "the request has too many arrangements to try them all, so bind it in parts"


@dataclass(frozen=True)
class NoFit:
    """The first demand that could not be met, and why each deployable refused it."""

    group: int
    refusals: Mapping[str, Refusal]
    hit_limit: bool = False
    """The search reached its limit, so the demands may fit after all."""


@dataclass(frozen=True)
class BindRequest:
    """A profile's requests, by group, and where they may go."""

    profile_name: str
    groups: Sequence[Sequence[Request]]
    hostname: str | None = None
    numa_node: int | None = None
    deployable_uuid: str | None = None
    same_numa_node: bool = False
    """All the units must be on one NUMA node, whichever it is."""
    spread: bool = False
    project: str | None = None
    """The project that will own the units, if it is not the caller's."""
    closed_providers: frozenset[str] = frozenset()
    """The providers to avoid, as Placement has granted their free units to Nova's servers."""


def plan_host(
    sites: Mapping[str, DeployableState],
    groups: Sequence[Sequence[Request]],
    preference: Preference,
    *,
    one_node: bool = False,
) -> list[GroupPlan] | NoFit:
    """Place the groups on one host. A device that names no NUMA node goes with any."""
    budget = StepBudget(MAX_STEPS)

    def attempt(node: int | None) -> list[GroupPlan] | NoFit:
        confined = one_node and node is not None
        among = sorted(n for n, s in sites.items() if not confined or s.numa_node in (node, None))
        near = preference.numa_nodes or frozenset(() if node is None else [node])
        demands = [GroupRequest(each, among) for each in groups]
        return plan_groups(sites, demands, replace(preference, numa_nodes=near), budget)

    nodes = sorted({site.numa_node for site in sites.values() if site.numa_node is not None})
    large, found = len(groups) > MAX_GROUPS_TO_RETRY, None
    if not (large and one_node and nodes):
        found = attempt(None)
        if isinstance(found, NoFit) or large:
            return found
        if len({sites[choice.deployable].numa_node for choice in found}) == 1:
            return found
    # The first group chose its node without regard to the others.
    plans = [attempt(node) for node in nodes]
    if met := [each for each in plans if isinstance(each, list)]:
        return min(met, key=total_cost)
    failed = [each for each in plans if isinstance(each, NoFit)]
    if found and not one_node:
        return found
    return max(failed, key=lambda each: (each.hit_limit, each.group))


def total_cost(chosen: Sequence[GroupPlan]) -> float:
    return sum(choice.cost for choice in chosen)


def crowding_cost(sites: Sequence[DeployableState]) -> float:
    """Settles a tie between hosts, when spreading."""
    units = sum(len(site.occupants()) for site in sites)
    return COST_TIE_BREAK * units / (units + 1)


def plan_groups(
    sites: Mapping[str, DeployableState],
    demands: Sequence[GroupRequest],
    preference: Preference | None = None,
    budget: StepBudget | None = None,
) -> list[GroupPlan] | NoFit:
    """One choice for each demand.

    Each takes its best place in turn. If one is left without, a search rearranges them all, so
    that their order does not decide whether they fit.
    """
    found = _in_turn(sites, demands, preference)
    if isinstance(found, list) or sum(len(demand.requests) for demand in demands) == 1:
        return found
    budget = budget or StepBudget(MAX_STEPS)
    try:
        assigner = ExactSearch(sites, demands, budget)
        names = assigner.assign(len(demands))
    except OutOfSteps:
        return NoFit(found.group, {n: _unsure(r) for n, r in found.refusals.items()}, True)
    kept = max(0, budget.steps - OPTIONAL_STEPS)
    budget.steps -= kept
    if names:
        names = _improved(sites, demands, preference, assigner, names, budget)
    else:
        names = _longest_start(assigner, found.group, len(demands))
    budget.steps += kept
    return _in_turn(sites, demands, preference, assigner.place(names)) if names else found


def _longest_start(assigner: ExactSearch, fitting: int, too_many: int) -> list[str]:
    """Deployables for the most leading demands that fit together, if that is over `fitting`.

    The demand after them is the one to blame.
    """
    names: list[str] = []
    with suppress(OutOfSteps):
        while too_many - fitting > 1:
            count = (fitting + too_many) // 2
            if found := assigner.assign(count):
                names, fitting = found, count
            else:
                too_many = count
    return names


def _unsure(refusal: Refusal) -> Refusal:
    if refusal.cause not in (Cause.MODE, Cause.FULL):
        return refusal
    return replace(refusal, reason=f"{refusal.reason}; {NOT_ALL_TRIED}")


def _in_turn(
    sites: Mapping[str, DeployableState],
    demands: Sequence[GroupRequest],
    preference: Preference | None,
    given: Sequence[PlacedGroup] = (),
) -> list[GroupPlan] | NoFit:
    """Give each demand the best of the places that those before it left, or the one `given`."""
    current, chosen = dict(sites), list[GroupPlan]()
    known: dict[str, dict[Request, list[Place] | Refusal]] = defaultdict(dict)
    for number, demand in enumerate(demands):
        if number < len(given):
            best: GroupPlan | dict[str, Refusal] = rank(current, [given[number]], preference)[0]
        else:
            request = demand.requests[0]
            for name in demand.deployables:
                if request not in known[name]:
                    known[name][request] = _first_places(current[name], request)
            firsts = {name: known[name][request] for name in demand.deployables}
            best = _best_choice(current, demand, firsts, preference)
        if not isinstance(best, GroupPlan):
            return NoFit(number, best)
        known.pop(best.deployable, None)
        chosen.append(best)
        if len(chosen) < len(demands):
            current[best.deployable] = _holding(current[best.deployable], [best.places])
            preference = _near(preference, current[best.deployable])
    return chosen


def _improved(
    sites: Mapping[str, DeployableState],
    demands: Sequence[GroupRequest],
    preference: Preference | None,
    assigner: ExactSearch,
    names: list[str],
    budget: StepBudget,
) -> list[str]:
    """Move each demand in turn to the best deployable that leaves room for those after it."""
    with suppress(OutOfSteps):
        for number, demand in enumerate(demands):
            loaded, options = {}, []
            for name in demand.deployables if len(demand.deployables) > 1 else ():
                numbers = [*(n for n in range(number) if names[n] == name), number]
                if assigner.fits(name, numbers):
                    places = assigner.arrange(name, numbers)
                    budget.spend(RANKING_COST * (4 + sum(map(len, places))))
                    loaded[name] = _holding(sites[name], places[:-1])
                    options.append((name, places[-1]))
            for choice in rank(loaded, options, preference):
                if choice.deployable == names[number]:
                    break
                if better := assigner.assign(len(demands), [*names[:number], choice.deployable]):
                    names = better
                    break
            preference = _near(preference, sites[names[number]])
    return names


def _near(preference: Preference | None, site: DeployableState) -> Preference | None:
    if preference is None or site.numa_node is None:
        return preference
    return replace(preference, numa_nodes=preference.numa_nodes | {site.numa_node})


def _holding(site: DeployableState, groups: Sequence[Sequence[Place]]) -> DeployableState:
    return replace(site, held=site.held + _planned([place for each in groups for place in each]))


def _first_places(site: DeployableState, request: Request) -> list[Place] | Refusal:
    """The best place for a group's first unit, in each offer that could serve it."""
    if site.closed:
        wrong = matching_offers(site.deployable, request)
        return wrong if isinstance(wrong, Refusal) else Refusal(Cause.CLOSED, site.closed)
    found = best_places(site.deployable, site.held, request)
    return (
        found
        if isinstance(found, Refusal)
        else [least_blocking_place(site, site.held, p) for p in found]
    )


def _best_choice(
    sites: Mapping[str, DeployableState],
    demand: GroupRequest,
    firsts: Mapping[str, list[Place] | Refusal],
    preference: Preference | None,
) -> GroupPlan | dict[str, Refusal]:
    """The best deployable that takes the whole group, or else why each one refuses it.

    A group ranks by its first unit, so the others are placed only where that is next best.
    """
    refusals = {name: found for name, found in firsts.items() if isinstance(found, Refusal)}
    options = [(n, (p,)) for n, found in firsts.items() if isinstance(found, list) for p in found]
    for choice in rank(sites, options, preference):
        places = _completed(sites[choice.deployable], choice.places, demand.requests)
        if not isinstance(places, Refusal):
            return replace(choice, places=places)
        refusals.setdefault(choice.deployable, places)
    return {name: refusals[name] for name in demand.deployables}


def _completed(
    site: DeployableState, places: tuple[Place, ...], requests: Sequence[Request]
) -> tuple[Place, ...] | Refusal:
    """The places of all a group's units, given those of the first."""
    held = site.held + _planned(places)
    for request in requests[len(places) :]:
        found = fit(site.deployable, held, request)
        if isinstance(found, Refusal):
            full = found.cause is Cause.FULL
            return _too_small(site, len(places), len(requests)) if full else found
        places = (*places, least_blocking_place(site, held, found))
        held += _planned(places[-1:])
    return places


def _too_small(site: DeployableState, room: int, amount: int) -> Refusal:
    planned = [each for each in site.held if each.tenure is Tenure.PLANNED]
    beside = f" beside {describe_holdings(site.deployable, planned)}" if planned else ""
    return Refusal(
        Cause.FULL,
        f"it has room for {room} of the group's {amount} units{beside}, "
        "and one deployable must serve a whole group",
    )


def _planned(places: Sequence[Place]) -> tuple[Holding, ...]:
    return tuple(Holding("", place, Tenure.PLANNED) for place in places)
