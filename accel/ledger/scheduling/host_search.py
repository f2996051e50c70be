"""Finds the hosts on which a bind request fits, or says why there are none."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from accel.db.tables import deployables, devices
from accel.errors import NotFound, Refused
from accel.ledger import availability, deployable_store, paging
from accel.ledger.availability import Closure
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory.hosts import get_host
from accel.ledger.scheduling import host_filter, host_twins
from accel.ledger.scheduling.capacity_query import CapacityQuery
from accel.ledger.transaction import Transaction
from accel.model.scheduling import explanations, planner, ranking
from accel.model.scheduling.fit import Cause
from accel.model.scheduling.group_planner import NOT_ALL_TRIED, NoFit
from accel.model.scheduling.locality import partitions
from accel.model.scheduling.planner import BindRequest
from accel.model.scheduling.ranking import COST_TIE_BREAK, GroupPlan, Preference
from accel.model.scheduling.state import DeployableState, PlacedUnit
from accel.model.states import WANTED, VanState
from accel.model.topology import Partition

BATCH_SIZE = 4
"""The hosts that are planned on and compared at a time."""
SPREAD_BATCH_SIZE = 8
SHORT_LIST = 24
"""The hosts that are read from the index at first."""
LONG_LIST = 2000
"""The hosts that are read if the first batch is not enough."""
MAX_DISTINCT_HOSTS = 128
"""Of the long list, the most that are planned on."""
MAX_REASONS = 20
MAX_NAMED = 3
"""If more deployables refuse for one reason, it is given once."""

_ON_HOSTS = devices.c.host_id.in_(sa.bindparam("hosts"))


@dataclass(frozen=True)
class HostCandidate:
    """A host that has room for a request, and what binding there would cost."""

    host: int
    cost: float
    plans: Sequence[GroupPlan] = ()
    """Empty if the host has not been planned on, and only the index says that it has room."""
    deployables: Sequence[StoredDeployable] = ()
    request: BindRequest | None = None
    """The one that was planned."""
    states: Mapping[str, DeployableState] = field(default_factory=dict)
    """Those that it was planned on."""

    def replan(
        self, on_host: Sequence[StoredDeployable], request: BindRequest
    ) -> Sequence[GroupPlan] | NoFit:
        """Return the plans for the host as it is now. They stand if their deployables do.

        So a host's lock is held for a search only after a race.
        """
        states, names = usable_states(on_host, request), {each.deployable for each in self.plans}
        if request == self.request and all(states.get(n) == self.states[n] for n in names):
            return self.plans
        return _plan_on_host(on_host, states, request)


@dataclass
class HostSearch:
    """Plans a request on one batch of hosts after another, in the index's order, with no lock."""

    tx: Transaction
    request: BindRequest
    found: list[HostCandidate] = field(default_factory=list)
    index_costs: dict[int, float] = field(default_factory=dict)
    """The short list: by host id, the cost that the index shows."""
    failures: list[NoFit] = field(default_factory=list)
    gave_up: bool = False
    """The search reached a limit, so the request may fit on a host that it did not find."""
    only_host: int | None = None
    _tried: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.request = with_default_project(self.tx, self.request)
        if self.request.avoided_host:
            self._tried.add(self.request.avoided_host)

    def run(self, only_host: int | None, wanted: int = 1) -> list[HostCandidate]:
        """Return hosts on which the request fits, best first. Stop once it has `wanted`."""
        self.only_host = only_host
        batches = self._batches(wanted) if only_host is None else [[only_host]]
        for host_ids in batches:
            self._try_hosts(host_ids)
            if len(self.found) >= wanted:
                break
        return sorted(self.found, key=lambda each: each.cost)

    @property
    def host_reasons(self) -> list[str]:
        """The distinct `NoFit.reason` of the hosts that were planned on."""
        return list(dict.fromkeys(each.reason for each in self.failures if each.reason))

    def untried(self) -> list[HostCandidate]:
        """Return the hosts of the short list that have not been planned on."""
        costs = self.index_costs.items()
        return [HostCandidate(host, cost) for host, cost in costs if host not in self._tried]

    def _batches(self, wanted: int) -> Iterator[Sequence[int]]:
        """Yield lists of hosts to try, the most promising first. `run` may stop after any."""
        tx, request = self.tx, self.request
        needed = host_filter.build_queries(tx, request.groups, request.project)
        size = max(wanted, SPREAD_BATCH_SIZE if request.spread else BATCH_SIZE)
        if len(needed) > 1 and any(query.request.images for query in needed):
            # A list is ordered by one query, and would miss the hosts with another's bitstream.
            loaded = [query.without_programming() for query in needed]
            self.index_costs = host_filter.hosts_with_room(tx, request, loaded, SHORT_LIST).costs
            yield list(self.index_costs)[:size]
        self.index_costs, complete = host_filter.hosts_with_room(tx, request, needed, SHORT_LIST)
        host_ids = list(self.index_costs)
        if wanted == 1 and not request.spread and host_ids:
            self._try_hosts(host_ids[:1])
            for first in self.found[:1]:
                # For one group the index's cost is exact, unless the place is being cleaned.
                exact = first.cost < self.index_costs[first.host] + COST_TIE_BREAK
                if exact and len(request.groups) == 1:
                    return
                if not request.closed_providers and not _is_cleaning(first.deployables):
                    yield host_twins.without_twins(tx, host_ids[:size])
                    return
        yield host_ids[:size]
        if len(host_ids) > size or not complete:
            yield from self._long_list_batches(needed, size)
        if not self.found and (widened := host_filter.widen_across_offers(needed)):
            yield from self._long_list_batches(widened, size)
        # A host whose heartbeats have resumed stays silent in the index until a conductor notices.
        revived = host_filter.hosts_with_room(tx, request, needed, size, Closure.SILENT)
        yield list(revived.costs)[:size]
        if not self.found:
            # The queue may use these. For anyone else, they explain the refusal.
            most = SHORT_LIST if request.usable_holds else size
            held_back = host_filter.hosts_with_room(tx, request, needed, most, Closure.HELD_BACK)
            yield list(held_back.costs)
        if not self.found:
            misses = host_filter.nearest_misses(tx, request, needed, BATCH_SIZE)
            yield host_twins.without_twins(tx, misses)

    def _long_list_batches(
        self, needed: Sequence[CapacityQuery], size: int
    ) -> Iterator[Sequence[int]]:
        """Yield the untried hosts that satisfy the queries, `size` at a time."""
        long_list = host_filter.hosts_with_room(self.tx, self.request, needed, LONG_LIST)
        untried = [host for host in long_list.costs if host not in self._tried]
        # Hosts in the same state give the same answer, unless Placement's allocations differ.
        if not self.found and not self.request.closed_providers:
            untried = host_twins.distinct_hosts(self.tx, needed, untried)
        for start in range(0, min(len(untried), MAX_DISTINCT_HOSTS), size):
            yield untried[start : start + size]
        self.gave_up |= not long_list.complete or len(untried) > MAX_DISTINCT_HOSTS

    def _try_hosts(self, host_ids: Sequence[int]) -> None:
        """Plan on each of the hosts that is untried, and add it to `found` or to `failures`."""
        host_ids = [host for host in host_ids if host not in self._tried]
        self._tried.update(host_ids)
        for host, on_host in load_hosts(self.tx, host_ids).items():
            usable = usable_states(on_host, self.request)
            plans = _plan_on_host(on_host, usable, self.request)
            if isinstance(plans, NoFit):
                self.failures.append(plans)
                self.gave_up |= plans.hit_limit
                continue
            cost = planner.total_cost(plans)
            states = {each.row.name: usable.get(each.row.name) or each.state() for each in on_host}
            if self.request.spread:
                cost += planner.crowding_cost(list(states.values()))
            else:
                cost += ranking.host_packing_cost(states, plans)
            self.found.append(HostCandidate(host, cost, plans, on_host, self.request, usable))


def rank_hosts(tx: Transaction, request: BindRequest, only_host: int | None) -> list[HostCandidate]:
    """Return the hosts on which the request fits, best first, and then others that seem to.

    Raise Refused, with the reasons, if it fits on none.
    """
    search = HostSearch(tx, request)
    found = search.run(only_host)
    if not found:
        raise _build_refusal(search)
    # The index's cost is for one group. Assume that the others cost what they do on the best host.
    best = found[0]
    other_groups = max(0, best.cost - search.index_costs.get(best.host, best.cost))
    return found + [HostCandidate(each.host, each.cost + other_groups) for each in search.untried()]


def with_default_project(tx: Transaction, request: BindRequest) -> BindRequest:
    """Return the request with the caller's project, unless it names one."""
    if request.project is None:
        return replace(request, project=tx.caller.project_id or "")
    return request


def load_hosts(tx: Transaction, host_ids: Sequence[int]) -> dict[int, list[StoredDeployable]]:
    """Return all the deployables of these hosts, by host id."""
    found: dict[int, list[StoredDeployable]] = {host: [] for host in host_ids}
    for deployable in deployable_store.load(tx, _ON_HOSTS, hosts=host_ids) if host_ids else ():
        found[deployable.row.host_id].append(deployable)
    return found


def usable_states(
    on_host: Sequence[StoredDeployable], request: BindRequest
) -> dict[str, DeployableState]:
    """Return the states of the deployables that the request allows, as its project sees them."""
    states, in_use = {}, partitions_in_use(on_host)
    for each in on_host:
        row = each.row
        on_node = request.numa_node is None or row.numa_node in (None, request.numa_node)
        named = (request.deployable_uuid, *request.more_deployable_uuids)
        if not on_node or (request.deployable_uuid and row.uuid not in named):
            continue
        state = each.state(allow_drained=request.allow_drained).for_project(request.project)
        if not request.groups[0][0].scheduler:  # What a scheduler has granted is never held back.
            state = state.with_hold(request.usable_holds).with_grants()
        if row.rp_uuid in request.closed_providers:
            state = availability.close_for_allocations(state)
        partition = in_use.get(state.location.address)
        if partition and not state.closed and not state.occupants():
            state = replace(state, closed=partitions.why_closed(partition))
        states[row.name] = state
    return states


def _plan_on_host(
    on_host: Sequence[StoredDeployable], states: Mapping[str, DeployableState], request: BindRequest
) -> list[GroupPlan] | NoFit:
    """Plan the request on a host's usable states, near the units that its instance already has."""
    # These include the nodes that a move within the host starts from.
    nodes = {request.numa_node} | {
        deployable.row.numa_node
        for deployable in on_host
        for van in deployable.vans.values()
        if van.owner.instance_uuid == request.groups[0][0].owner and van.state in WANTED
    }
    preference = Preference(request.spread, frozenset(node for node in nodes if node is not None))
    held = held_units(on_host, request.held_vans)
    one_node = request.same_numa_node
    return planner.plan_host(states, request.groups, preference, one_node=one_node, held=held)


def held_units(on_host: Iterable[StoredDeployable], uuids: Collection[str]) -> list[PlacedUnit]:
    """Return the units of these VANs, as the planner sees them."""
    return [
        PlacedUnit(van.request, deployable.state(), van.unit.place, van.unit.partition)
        for deployable in on_host
        for uuid, van in deployable.vans.items()
        if uuid in uuids
    ]


def partitions_in_use(on_host: Iterable[StoredDeployable]) -> dict[str, Partition]:
    """Return, by the address of each member, the partitions that a guest may be using.

    A member that was released alone still has links to the others, so nobody else may have it.
    """
    return {
        address: van.unit.partition
        for deployable in on_host
        for van in deployable.vans.values()
        if van.unit.partition and van.state in (*WANTED, VanState.WITHHELD)
        for address in van.unit.partition.members
    }


def requested_host_id(tx: Transaction, request: BindRequest) -> int | None:
    """Return the id of the host that the request names, directly or through a deployable.

    Return None if it names neither, and raise NotFound if what it names does not exist.
    """
    host_id: int | None = None
    if request.hostname is not None:
        try:
            host_id = get_host(tx, request.hostname).id
        except NotFound as error:
            raise NotFound(f"hostname: {error}") from None
    if (uuid := request.deployable_uuid) is not None:
        named = paging.filter_by((deployables.c.uuid, uuid), (devices.c.host_id, host_id))
        host_id = tx.execute(sa.select(devices.c.host_id).join(deployables).where(named)).scalar()
        if host_id is None:
            where = f" on {request.hostname}" if request.hostname else ""
            raise NotFound(f"deployable_uuid: there is no deployable {uuid}{where}.")
    return host_id


def describe_lacks(request: BindRequest, hosts: str, lacks: Iterable[str]) -> list[str]:
    """Return each lack as a clause about `hosts`, with the NUMA node that the request keeps to."""
    if request.numa_node is not None:
        hosts = f"on NUMA node {request.numa_node}, {hosts}"
    elif request.same_numa_node:
        hosts = f"within one NUMA node, {hosts}"
    return [f"{hosts} {each}" for each in lacks]


def _is_cleaning(on_host: Iterable[StoredDeployable]) -> bool:
    return any(van.state is VanState.RELEASING for each in on_host for van in each.vans.values())


def _build_refusal(search: HostSearch) -> Refused:
    """Return the error for a search that found no host, with the nearest misses first."""
    request, failures = search.request, search.failures
    causes = _deployable_reasons(search)
    # Cards of another class are mentioned only if there is none of the right class.
    reasons = [reason for reason, cause in causes.items() if cause > Cause.CLASS]
    if not reasons and request.numa_node is None:
        reasons = list(causes)
    reasons.sort(key=lambda reason: -causes[reason])
    lacks = search.host_reasons
    all_copies = all(group == request.groups[0] for group in request.groups)
    is_short = all_copies and any(each.group for each in failures)
    if is_short and not lacks and not request.deployable_uuid:
        lacks = [explanations.describe_shortage(request.groups)]
    hosts = (
        "no host" if search.only_host is None and not search.gave_up else "no host that was tried"
    )
    if request.avoided_host:
        hosts = hosts.replace("no host", "no other host")
    reasons = [*describe_lacks(request, hosts, lacks), *reasons]
    if not reasons and not search.gave_up:
        classes = dict.fromkeys(unit.resource_class for units in request.groups for unit in units)
        where = "" if request.numa_node is None else f" on NUMA node {request.numa_node}"
        where += " of another host" if request.avoided_host else ""
        reasons = [f"no device{where} offers {' with '.join(classes)}"]
    if request.same_numa_node and len(request.groups) > 1:
        reasons.insert(0, "all its groups must be on one NUMA node")
    reasons, verdict = reasons[:MAX_REASONS], "fits nowhere"
    if search.gave_up:
        verdict = "found no place within the search's limits"
        advice = "not every host that has room for each group was tried; name one"
        if any(each.hit_limit for each in failures):
            advice = NOT_ALL_TRIED
        reasons = [*reasons[: MAX_REASONS - 1], advice]
    message = f"Device profile {request.profile_name} {verdict}: {'; '.join(reasons)}."
    nearest = Cause.FULL if search.host_reasons else max(causes.values(), default=Cause.CLASS)
    return Refused(message, reasons, nearest)


def _deployable_reasons(search: HostSearch) -> dict[str, Cause]:
    """Return the deployables' refusals in words, each with its cause."""
    numbers = search.request.group_numbers or range(len(search.request.groups))
    names: dict[tuple[str, Cause], list[str]] = defaultdict(list)
    for failure in search.failures:
        group = f", group {numbers[failure.group]}" if any(numbers) else ""
        for name, refusal in failure.refusals.items():
            names[f"{group}: {refusal.text(search.tx.caller.sees_all)}", refusal.cause].append(name)
    return {
        subject + text: cause
        for (text, cause), own in names.items()
        for subject in (own if len(own) <= MAX_NAMED else [f"{own[0]} and {len(own) - 1} more"])
    }
