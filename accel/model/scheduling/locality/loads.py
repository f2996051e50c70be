"""Lists what one deployable could take of a request: how many copies of each distinct group."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from accel.model.profiles import Request
from accel.model.scheduling import fit, group_planner, matching
from accel.model.scheduling.group_planner import RANKING_OPERATIONS, NoFit
from accel.model.scheduling.locality import closeness
from accel.model.scheduling.ranking import GroupPlan, Preference
from accel.model.scheduling.search_budget import OutOfSteps, StepBudget
from accel.model.scheduling.state import DeployableState, GroupRequest

SPARES_KEPT = 2
"""So that a plan is seen to leave some for others."""
EXACT_SEARCH_OPERATIONS = 20_000
"""What it takes to set up an exact search, which counts only its own further work."""


class Copies(NamedTuple):
    """The groups of a request that ask for just the same."""

    requests: tuple[Request, ...]
    indexes: Sequence[int]

    @property
    def need_one_model(self) -> bool:
        """Whether they should be of one product. A bitstream makes any region do the same."""
        first = self.requests[0]
        return len(self.indexes) > 1 and not (first.images or first.function_id)


class Load(NamedTuple):
    """Groups that fit on one deployable together."""

    counts: tuple[int, ...]
    """How many of each `Copies` there are."""
    plans: tuple[GroupPlan, ...]
    """One for each group, in the order of the counts. They name no deployable."""

    def numbered(self) -> list[tuple[int, GroupPlan]]:
        """Return each plan with the index of its `Copies`."""
        return list(zip(_expand(self.counts), self.plans, strict=True))


def find_copies(groups: Sequence[Sequence[Request]]) -> list[Copies]:
    indexes = defaultdict(list)
    for index, group in enumerate(groups):
        indexes[tuple(group)].append(index)
    return [Copies(*each) for each in indexes.items()]


def without_spares(
    states: Mapping[str, DeployableState], groups: Sequence[Sequence[Request]]
) -> dict[str, DeployableState]:
    """Return the states without those that the groups cannot need, as they have enough alike.

    A NIC may have hundreds of VFs, each a deployable of one unit.
    """
    divided, kept = closeness.divided_devices(states.values()), {}
    classes = Counter(c for g in groups for c in matching.classes_serving(g[0].resource_class))
    seen = Counter[object]()
    for name, state in sorted(states.items()):
        spec = state.deployable
        if state.location.address in divided and [len(o.positions) for o in spec.offers] == [1]:
            offer = spec.offers[0]
            terms = [
                value for key, value in vars(offer).items() if key not in ("positions", "mode")
            ]
            tenures = [each.tenure for each in (*state.held, *spec.foreign)]
            supply = state.assignment.state, state.assignment.scheduler
            alike = state.location.address, state.closed, state.loaded_digest, *supply, *tenures
            seen[key := (*alike, str((terms, spec.counters)))] += 1
            if seen[key] > classes[offer.resource_class] + SPARES_KEPT:
                continue
        kept[name] = state
    return kept


def list_loads(
    state: DeployableState, wanted: Sequence[Copies], spread: bool, budget: StepBudget
) -> list[Load]:
    """Return every load of at least one group that fits, each with its best places."""
    plans: dict[tuple[int, ...], tuple[GroupPlan, ...]] = {(0,) * len(wanted): ()}
    for number, copies in enumerate(wanted):
        if state.closed or isinstance(
            fit.matching_offers(state.deployable, copies.requests[0]), fit.Refusal
        ):
            continue
        for counts in list(plans):
            for _ in copies.indexes:
                before, counts = plans[counts], _changed(counts, number, 1)
                if any(n and _changed(counts, k, -1) not in plans for k, n in enumerate(counts)):
                    break  # Even less does not fit.
                groups = [wanted[each].requests for each in _expand(counts)]
                if not (after := _add_group(state, before, groups, Preference(spread), budget)):
                    break
                plans[counts] = after
    return [Load(*each) for each in plans.items()][1:]


def _add_group(
    state: DeployableState,
    before: tuple[GroupPlan, ...],
    groups: Sequence[Sequence[Request]],
    preference: Preference,
    budget: StepBudget,
) -> tuple[GroupPlan, ...]:
    """Return plans for the groups, given those for all but the last; none if they do not fit."""
    requests = [GroupRequest(each, [""]) for each in groups]
    loaded = group_planner.with_planned(state, [plan.places for plan in before])
    found = group_planner.place_in_order({"": loaded}, requests[-1:], preference)
    if isinstance(found, list):
        # The first group is free, as work that only grows with the host is no danger.
        operations = (4 * RANKING_OPERATIONS + 30 * len(loaded.held)) * len(groups[-1])
        budget.spend(operations if before else 0)
        return (*before, *found)
    if not _can_be_rearranged(state, [request for group in groups for request in group]):
        return ()
    budget.spend(EXACT_SEARCH_OPERATIONS)
    found = group_planner.plan_groups({"": state}, requests, preference, budget)
    if isinstance(found, NoFit) and found.hit_limit:
        raise OutOfSteps
    return () if isinstance(found, NoFit) else tuple(found)


def _can_be_rearranged(state: DeployableState, requests: Sequence[Request]) -> bool:
    """Return whether the choice of one unit's place may decide if another unit fits."""
    found = [fit.matching_offers(state.deployable, request) for request in set(requests)]
    if len(requests) == 1 or any(isinstance(each, fit.Refusal) for each in found):
        return False
    sources = {(o.name, image): o for each in found if isinstance(each, list) for o, image in each}
    cells = [cell for offer in sources.values() for each in offer.positions for cell in each.cells]
    return len(sources) > 1 or len(cells) > len(set(cells))


def _changed(counts: tuple[int, ...], index: int, by: int) -> tuple[int, ...]:
    return (*counts[:index], counts[index] + by, *counts[index + 1 :])


def _expand(counts: Sequence[int]) -> list[int]:
    return [index for index, count in enumerate(counts) for _ in range(count)]
