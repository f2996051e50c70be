"""Plans a request on one host, with its units as close together as the host allows.

`group_planner` finds whether the groups fit at all. `locality` then chooses among the plans.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from accel.model.profiles import Affinity, Request
from accel.model.scheduling import group_planner, ranking
from accel.model.scheduling.exact_search import PlacedGroup
from accel.model.scheduling.group_planner import (
    MAX_STEPS,
    RANKING_OPERATIONS,
    NoFit,
    plan_groups,
)
from accel.model.scheduling.locality import affinity, closeness, loads, partitions, scopes
from accel.model.scheduling.locality.scopes import Scope
from accel.model.scheduling.locality.whole_plan import WholePlanSearch
from accel.model.scheduling.ranking import COST_LATER_MODEL, COST_TIE_BREAK, GroupPlan, Preference
from accel.model.scheduling.search_budget import OutOfSteps, StepBudget
from accel.model.scheduling.state import DeployableState, GroupRequest, PlacedUnit

MAX_GROUPS_TO_RETRY = 16
"""A larger request is not planned again for each NUMA node merely to keep it near."""


@dataclass(frozen=True)
class BindRequest:
    """A profile's requests for units, by group, and the limits on where they may go."""

    profile_name: str
    groups: Sequence[Sequence[Request]]
    hostname: str | None = None
    numa_node: int | None = None
    deployable_uuid: str | None = None
    same_numa_node: bool = False
    """All the units must be on one NUMA node, whichever it is."""
    more_deployable_uuids: Sequence[str] = ()
    """Those that may serve beside `deployable_uuid`. `groups` has the profile again for each."""
    spread: bool = False
    project: str | None = None
    """The project that will own the units, if it is not the caller's."""
    closed_providers: frozenset[str] = frozenset()
    """The providers to avoid, as Placement has granted their free units to Nova's servers."""
    group_numbers: Sequence[int] = ()
    """Each group's `Group.number`, for messages. Without them, its index is shown."""
    held_vans: frozenset[str] = frozenset()
    """The UUIDs of the instance's VANs that the new units are to join."""
    usable_holds: frozenset[str] = frozenset()
    """The UUIDs of the queued bindings whose held-back cards it may take."""
    avoided_host: int | None = None
    """The id of the host that a move is to leave."""
    allow_drained: bool = False
    """It may use the host that it names, even if that is drained."""


def plan_host(
    states: Mapping[str, DeployableState],
    groups: Sequence[Sequence[Request]],
    preference: Preference,
    *,
    one_node: bool = False,
    held: Sequence[PlacedUnit] = (),
) -> list[GroupPlan] | NoFit:
    """Return the best plan for each group on one host's deployables, or why there is none.

    With `one_node`, all must be on one NUMA node; a device that names none goes with any. `held`
    is what the instance has there already. The first plan's cost includes that of the whole.
    """
    nodes = {each.state.numa_node for each in held if each.state.numa_node is not None}
    preference = replace(preference, numa_nodes=preference.numa_nodes | nodes)
    states = loads.without_spares(states, groups)
    return _HostPlanner(states, groups, preference, one_node, held).plan()


def cost_on(
    states: Mapping[str, DeployableState],
    groups: Sequence[Sequence[Request]],
    names: Sequence[str],
    preference: Preference,
) -> float | None:
    """Return the cost with each group on the named one of a host's deployables.

    Return None if they do not fit there, or break an affinity or the rule of a partition.
    """
    requests = [GroupRequest(group, [name]) for group, name in zip(groups, names, strict=True)]
    plans = plan_groups({name: states[name] for name in names}, requests, preference)
    if isinstance(plans, NoFit):
        return None
    planner, placed = _HostPlanner(states, groups, preference), _placed(plans)
    if not planner.obeys_rules(placed):
        return None
    return total_cost(planner.with_costs(placed)) + closeness.tie_break(planner.units(placed))


def total_cost(plans: Sequence[GroupPlan]) -> float:
    return sum(plan.cost for plan in plans)


def crowding_cost(states: Sequence[DeployableState]) -> float:
    """Return a cost that rises with the units on a host, and only settles ties when spreading."""
    units = sum(len(state.occupants()) for state in states)
    return COST_TIE_BREAK * units / (units + 1)


class _HostPlanner:
    """One request on one host."""

    def __init__(
        self,
        states: Mapping[str, DeployableState],
        groups: Sequence[Sequence[Request]],
        preference: Preference,
        one_node: bool = False,
        held: Sequence[PlacedUnit] = (),
    ) -> None:
        self._states, self._groups, self._preference = states, groups, preference
        self._one_node, self._held = one_node, held
        self._copies = loads.find_copies(groups)
        self._budget = StepBudget(MAX_STEPS)

    def plan(self) -> list[GroupPlan] | NoFit:
        names = sorted(self._states)
        anywhere = [GroupRequest(each, names) for each in self._groups]
        plans = plan_groups(self._states, anywhere, self._preference, self._budget)
        if isinstance(plans, NoFit):
            return plans
        first = _placed(plans)
        if reason := partitions.describe_closed(self.units(first), self._held):
            return NoFit(0, {}, reason=reason)
        if not self._could_be_better(first) and self.obeys_rules(first):
            return self.with_costs(first)
        example = self.units(first)
        try:
            search = WholePlanSearch(
                self._states, self._copies, example, self._held, self._preference
            )
            best = search.run(self._scopes(self._one_node))
        except OutOfSteps:
            return self._plan_group_by_group(first)
        if best and partitions.describe_closed(self.units(best), self._held):
            best = first if self.obeys_rules(first) else None
        return self.with_costs(best) if best else self._refusal(first)

    def units(self, placed: Sequence[PlacedGroup]) -> list[PlacedUnit]:
        """Return the first unit of each group, which stands for the others on its deployable."""
        return [
            PlacedUnit(group[0], self._states[name], places[0])
            for group, (name, places) in zip(self._groups, placed, strict=True)
        ]

    def obeys_rules(self, placed: Sequence[PlacedGroup]) -> bool:
        units = self.units(placed)
        if self._one_node and len({each.state.numa_node for each in units} - {None}) > 1:
            return False
        held = self._held
        if partitions.why_refused(units, held) or partitions.describe_closed(units, held):
            return False
        return not affinity.find_broken(self._states.values(), units, held)

    def with_costs(self, placed: Sequence[PlacedGroup]) -> list[GroupPlan]:
        """Return the plans for these places, with costs by which hosts can be compared."""
        current, plans = dict(self._states), []
        without_nodes = Preference(self._preference.spread)
        for group, (name, places) in zip(self._groups, placed, strict=True):
            plans += ranking.rank(current, [(name, places)], without_nodes, group[0])
            current[name] = group_planner.with_planned(current[name], [places])
        host, near = self._states.values(), self._preference.numa_nodes
        whole = closeness.distance(host, self.units(placed), self._held, near)
        # Any one model that the groups accept is better than a mixture.
        for copies in self._mixed_copies(placed):
            whole += COST_LATER_MODEL * len(copies.indexes) * (len(copies.requests[0].models) or 1)
        return [replace(plans[0], cost=plans[0].cost + whole), *plans[1:]]

    def _mixed_copies(self, placed: Sequence[PlacedGroup]) -> list[loads.Copies]:
        """Return the copies of a group that should have one model, and have several."""
        products = [closeness.product_of(self._states[name]) for name, _ in placed]
        wanting = (each for each in self._copies if each.need_one_model)
        return [each for each in wanting if len({products[n] for n in each.indexes}) > 1]

    def _could_be_better(self, placed: Sequence[PlacedGroup]) -> bool:
        """Return whether a search of whole plans might improve on each group's own best place."""
        used = [self._states[name] for name, _ in placed]
        if len(self._states) == 1 or (len(used) == 1 and not self._held and used[0].occupants()):
            return False
        if len({state.numa_node for state in used}) > 1 or self._mixed_copies(placed):
            return True
        return any(map(closeness.has_topology, self._states.values()))

    def _scopes(self, one_node: bool) -> Iterator[Scope]:
        affinities = [group[0].affinity for group in self._groups]
        return scopes.list_scopes(self._states, affinities, self._held, one_node=one_node)

    def _plan_group_by_group(self, first: list[PlacedGroup]) -> list[GroupPlan] | NoFit:
        """Plan a request that is too varied for `WholePlanSearch`, in one scope after another."""
        found = [first] if self.obeys_rules(first) else []
        if found and len(self._groups) > MAX_GROUPS_TO_RETRY:
            return self.with_costs(first)
        # If the rules are met already, what is left to try is whether it fits on one node.
        one_node, is_certain = self._one_node or bool(found), True
        try:
            for scope in self._scopes(one_node):
                plans = self._plan_in(scope)
                if isinstance(plans, list) and self.obeys_rules(_placed(plans)):
                    found.append(_placed(plans))
                elif isinstance(plans, list) or plans.hit_limit:
                    is_certain = False
                choices = sum(len(scope.names[group[0].affinity]) for group in self._groups)
                self._budget.spend(RANKING_OPERATIONS * (choices + len(self._states)))
        except OutOfSteps:
            is_certain = False
        if found:
            return min(map(self.with_costs, found), key=total_cost)
        return self._refusal(first) if is_certain else NoFit(0, {}, hit_limit=True)

    def _plan_in(self, scope: Scope) -> list[GroupPlan] | NoFit:
        states = {name: scope.restrict(state) for name, state in self._states.items()}
        requests = [GroupRequest(g, sorted(scope.names[g[0].affinity])) for g in self._groups]
        return plan_groups(states, requests, self._preference, self._budget)

    def _refusal(self, first: Sequence[PlacedGroup]) -> NoFit:
        """Return why the groups, which fit as in `first`, do not fit as the rules require."""
        if self._one_node:
            devices = {name: (s.numa_node, s.location) for name, s in self._states.items()}
            budget, by_node = StepBudget(MAX_STEPS), []
            for names in affinity.domains(devices, Affinity.NUMA):
                requests = [GroupRequest(each, sorted(names)) for each in self._groups]
                by_node.append(plan_groups(self._states, requests, self._preference, budget))
            failures = [each for each in by_node if isinstance(each, NoFit)]
            if len(failures) == len(by_node):
                return max(failures, key=lambda each: (each.hit_limit, each.group))
        return NoFit(0, {}, reason=scopes.describe_lack(self.units(first), self._held))


def _placed(plans: Sequence[GroupPlan]) -> list[PlacedGroup]:
    return [(plan.deployable, plan.places) for plan in plans]
