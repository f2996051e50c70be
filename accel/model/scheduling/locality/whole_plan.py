"""Finds the best plan for all of a request's groups on one host, by `objective`.

Beyond `MAX_COMBINATIONS` or `MAX_STEPS`, each group takes its own best place instead, on the NUMA
node of the others where it can. Affinities and partitions still hold.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from accel.model.hardware import Deployable
from accel.model.profiles import Affinity
from accel.model.scheduling import fit
from accel.model.scheduling.exact_search import PlacedGroup
from accel.model.scheduling.locality import closeness, loads, tree_search
from accel.model.scheduling.locality.loads import Copies, Load
from accel.model.scheduling.locality.objective import USED, Objective
from accel.model.scheduling.locality.scopes import Scope
from accel.model.scheduling.locality.tree_search import Option, Tallies, Term
from accel.model.scheduling.ranking import COST_DISPLACING, Preference
from accel.model.scheduling.search_budget import OutOfSteps, StepBudget
from accel.model.scheduling.state import DeployableState, PlacedUnit
from accel.model.topology import Partitioning

MAX_STEPS = 6_000
MAX_COMBINATIONS = 10_000
"""Of how many copies of each distinct group there are. With more, the search is not begun."""
REMEMBERED_STATES = 16

Choice = tuple[Load, Option, bool]
"""A load, its option, and whether its units' links work."""


class WholePlanSearch:
    """The search for one request on one host. Creating it and `run` may raise OutOfSteps."""

    def __init__(
        self,
        states: Mapping[str, DeployableState],
        wanted: Sequence[Copies],
        example: Sequence[PlacedUnit],
        held: Sequence[PlacedUnit],
        preference: Preference,
    ) -> None:
        if math.prod(1 + len(each.indexes) for each in wanted) > MAX_COMBINATIONS:
            raise OutOfSteps
        self._states, self._wanted, self._spread = states, wanted, preference.spread
        self._objective = Objective(states, wanted, example, held, preference.numa_nodes)
        self._paths = {n: (*closeness.tree_path(s), s.location.address) for n, s in states.items()}
        self._budget = StepBudget(MAX_STEPS)
        self._choices: dict[tuple[str, frozenset[Partitioning]], list[Choice]] = {}
        self._recent: deque[tuple[DeployableState, list[Load]]] = deque(maxlen=REMEMBERED_STATES)

    def run(self, scopes: Iterable[Scope]) -> list[PlacedGroup] | None:
        """Return the places of each group in the best plan of any scope, if there is one."""
        found = filter(None, map(self._best_in, scopes))
        best = min(found, key=lambda each: each[0], default=None)
        return self._assign(best[1]) if best else None

    def _best_in(self, scope: Scope) -> tuple[int, dict[str, Load]] | None:
        """Return the cost of the scope's best plan, and the loads of its deployables."""
        affinities = [each.requests[0].affinity for each in self._wanted]
        names = sorted(set[str]().union(*(scope.names[each] for each in affinities)))
        choices = {}
        for name in filter(self._objective.can_serve, names):
            barred = [n for n, each in enumerate(affinities) if name not in scope.names[each]]
            unlinked = barred + [n for n, each in enumerate(affinities) if each is Affinity.NVLINK]
            possible = self._list_choices(name, scope)
            self._budget.spend(10 + 10 * len(possible))
            choices[name] = [
                (load, option)
                for load, option, links_work in possible
                if not any(load.counts[n] for n in (barred if links_work else unlinked))
            ]
        options = {name: [option for _, option in own] for name, own in choices.items()}
        counts: Tallies = {n: len(each.indexes) for n, each in enumerate(self._wanted)}
        terms = [*self._objective.terms, *self._member_terms(scope)]
        found = tree_search.cheapest(options, self._paths, counts, terms, self._budget)
        return found and (found[0], {name: choices[name][n][0] for name, n in found[1]})

    def _member_terms(self, scope: Scope) -> Iterator[Term]:
        """Yield the rule that each member of the scope's partition is used."""
        for address in scope.partition.members if scope.partition else ():
            names = (name for name, s in self._states.items() if s.location.address == address)
            yield Term(frozenset(names), [USED], lambda sums: 0 if sums[USED] else None)

    def _list_choices(self, name: str, scope: Scope) -> list[Choice]:
        key = name, scope.allowed_partitioning(self._states[name])
        if key not in self._choices:
            state, self._choices[key] = scope.restrict(self._states[name]), []
            for load in self._list_loads(state.anonymous()):
                links_work = _links_work(state.deployable, load, scope)
                option = self._objective.option(name, load, links_work)
                self._choices[key].append((load, option, links_work))
        return self._choices[key]

    def _list_loads(self, state: DeployableState) -> list[Load]:
        """Return the loads of a deployable. Those in the same state share them."""
        found = next((each for known, each in self._recent if known == state), None)
        if found is None:
            found = loads.list_loads(state, self._wanted, self._spread, self._budget)
            self._recent.append((state, found))
        return found

    def _assign(self, chosen: Mapping[str, Load]) -> list[PlacedGroup]:
        """Give the copies of each group their places: the cheapest first, then in tree order.

        So the first GPU is as a rule the one beside the first NIC.
        """
        places: dict[int, list[tuple[float, PlacedGroup]]] = defaultdict(list)
        for name, load in chosen.items():
            for number, plan in load.numbered():
                places[number].append((load.plans[0].cost, (name, plan.places)))
        by_index: dict[int, PlacedGroup] = {}
        for number, copies in enumerate(self._wanted):
            ordered = sorted(places[number], key=lambda each: each[0] // COST_DISPLACING)
            by_index.update(zip(copies.indexes, (placed for _, placed in ordered), strict=True))
        return [by_index[index] for index in sorted(by_index)]


def _links_work(deployable: Deployable, load: Load, scope: Scope) -> bool:
    """Return whether the load's units could use their device's links."""
    offer = deployable.offer(load.plans[0].places[0].offer)
    if offer is None or not fit.takes_whole_device(deployable, offer):
        return False
    return scope.partition is not None or offer.partitioning is not Partitioning.FOR_LINKS
