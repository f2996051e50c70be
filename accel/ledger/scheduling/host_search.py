"""Finds the hosts on which a profile fits, or says why there are none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from accel.db.tables import deployables, devices
from accel.errors import NotFound, Refused
from accel.ledger import availability, deployable_store, paging
from accel.ledger.availability import Closure
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory.hosts import get_host
from accel.ledger.scheduling import host_filter
from accel.ledger.transaction import Transaction
from accel.model.scheduling import planner
from accel.model.scheduling.fit import Cause
from accel.model.scheduling.planner import BindRequest, NoFit
from accel.model.scheduling.ranking import COST_TIE_BREAK, GroupPlan, Preference
from accel.model.states import WANTED

# Numbers of hosts: to compare, to list first, and to list if none of those fits.
FEW = 4
FEW_TO_SPREAD_OVER = 8
SHORT_LIST = 24
LONG_LIST = 2000
MAX_DISTINCT_HOSTS = 128
MAX_REASONS = 20

ON_HOSTS = devices.c.host_id.in_(sa.bindparam("hosts"))


@dataclass(frozen=True)
class HostCandidate:
    host: int
    cost: float
    plans: Sequence[GroupPlan] = ()
    """Empty if only the stock says that it has room."""
    deployables: Sequence[StoredDeployable] = ()


@dataclass
class HostSearch:
    """Looks at hosts, ever further down the stock's order. Nothing is locked."""

    tx: Transaction
    request: BindRequest
    found: list[HostCandidate] = field(default_factory=list)
    index_costs: dict[int, float] = field(default_factory=dict)
    failures: list[NoFit] = field(default_factory=list)
    gave_up: bool = False
    """Hosts with room for each group remain, which it has not tried, or not to the end."""
    _seen: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.request = with_default_project(self.tx, self.request)

    def run(self, only: int | None, wanted: int = 1) -> list[HostCandidate]:
        """The hosts that were seen to fit, best first: at least `wanted`, if there are as many."""
        for ids in self._batches(wanted) if only is None else [[only]]:
            self._look(ids)
            if len(self.found) >= wanted:
                break
        return sorted(self.found, key=lambda each: each.cost)

    def untried(self) -> list[HostCandidate]:
        return [
            HostCandidate(h, cost) for h, cost in self.index_costs.items() if h not in self._seen
        ]

    def _batches(self, wanted: int) -> Iterator[Sequence[int]]:
        """After each, the search ends if it has enough."""
        tx, wish = self.tx, self.request
        needs = host_filter.build_queries(tx, wish.groups, wish.project)
        few = max(wanted, FEW_TO_SPREAD_OVER if wish.spread else FEW)
        if len(needs) > 1 and any(need.request.images for need in needs):
            # A list follows one need, and would miss the hosts that have another's bitstream.
            loaded = [need.without_programming() for need in needs]
            self.index_costs, _ = host_filter.hosts_with_room(tx, wish, loaded, SHORT_LIST)
            yield list(self.index_costs)[:few]
        self.index_costs, ended = host_filter.hosts_with_room(tx, wish, needs, SHORT_LIST)
        ids = list(self.index_costs)
        if len(wish.groups) == wanted == 1 and not wish.spread and ids:
            # The stock knows all about one group but cleanings, so its first host is mostly best.
            self._look(ids[:1])
            if self.found and self.found[0].cost < self.index_costs[ids[0]] + COST_TIE_BREAK:
                yield []
        yield ids[:few]
        if ids[few:] or not ended:
            yield from self._remaining(needs, few)
        if not self.found and (mixed := host_filter.widen_across_offers(needs)):
            yield from self._remaining(mixed, few)
        # A host is heard from before the conductor marks it so.
        yield list(host_filter.hosts_with_room(tx, wish, needs, few, Closure.SILENT)[0])[:few]
        if not self.found:
            yield host_filter.nearest_misses(tx, wish, needs, FEW)

    def _remaining(
        self, needs: Sequence[host_filter.CapacityQuery], few: int
    ) -> Iterator[Sequence[int]]:
        """The hosts with room for each need that have not been looked at, a few at a time."""
        more, ended = host_filter.hosts_with_room(self.tx, self.request, needs, LONG_LIST)
        rest = [host for host in more if host not in self._seen]
        # To find one at all, look-alikes are a waste, unless Nova's claims set them apart.
        if not self.found and not self.request.closed_providers:
            rest = host_filter.distinct_hosts(self.tx, needs, rest)
        for start in range(0, min(len(rest), MAX_DISTINCT_HOSTS), few):
            yield rest[start : start + few]
        self.gave_up |= not ended or len(rest) > MAX_DISTINCT_HOSTS

    def _look(self, ids: Sequence[int]) -> None:
        ids = [host for host in ids if host not in self._seen]
        self._seen.update(ids)
        for host, found in load_usable_deployables(self.tx, self.request, ids).items():
            planned = plan_on_host(found, self.request)
            if isinstance(planned, NoFit):
                self.failures.append(planned)
                self.gave_up |= planned.hit_limit
                continue
            cost = planner.total_cost(planned)
            if self.request.spread:
                cost += planner.crowding_cost([account.state() for account in found])
            self.found.append(HostCandidate(host, cost, planned, found))


def rank_hosts(tx: Transaction, wish: BindRequest, only: int | None) -> list[HostCandidate]:
    """Hosts that have room now, best first, and then others that seem to."""
    search = HostSearch(tx, wish)
    found = search.run(only)
    if not found:
        raise _refusal(search)
    # The stock's cost leaves out the other groups, which may cost as little there as here.
    others = found[0].cost - search.index_costs.get(found[0].host, found[0].cost)
    return found + [
        HostCandidate(each.host, each.cost + max(0, others)) for each in search.untried()
    ]


def with_default_project(tx: Transaction, wish: BindRequest) -> BindRequest:
    return replace(wish, project=tx.caller.project_id or "") if wish.project is None else wish


def load_usable_deployables(
    tx: Transaction, wish: BindRequest, ids: Sequence[int]
) -> dict[int, list[StoredDeployable]]:
    """By host, the deployables that the wish may use."""
    found: dict[int, list[StoredDeployable]] = {host: [] for host in ids}
    for account in deployable_store.load(tx, ON_HOSTS, hosts=list(ids)) if ids else ():
        row = account.row
        on_node = None in (wish.numa_node, row.numa_node) or wish.numa_node == row.numa_node
        if on_node and wish.deployable_uuid in (None, row.uuid):
            found[row.host_id].append(account)
    return found


def plan_on_host(found: Sequence[StoredDeployable], wish: BindRequest) -> list[GroupPlan] | NoFit:
    instance = wish.groups[0][0].owner
    nodes = {wish.numa_node} | {
        account.row.numa_node
        for account in found
        for van in account.vans.values()
        if van.owner.instance_uuid == instance and van.state in WANTED
    }
    preference = Preference(wish.spread, frozenset(node for node in nodes if node is not None))
    sites = {each.row.name: each.state().for_project(wish.project) for each in found}
    for each in found:
        if each.row.rp_uuid in wish.closed_providers:
            sites[each.row.name] = availability.close_for_allocations(sites[each.row.name])
    return planner.plan_host(sites, wish.groups, preference, one_node=wish.same_numa_node)


def requested_host_id(tx: Transaction, wish: BindRequest) -> int | None:
    """The id of the host that the wish names, itself or through a deployable."""
    found: int | None = None
    if wish.hostname is not None:
        try:
            found = get_host(tx, wish.hostname).id
        except NotFound as error:
            raise NotFound(f"hostname: {error}") from None
    if wish.deployable_uuid is not None:
        chosen = paging.filter_by(
            (deployables.c.uuid, wish.deployable_uuid), (devices.c.host_id, found)
        )
        found = tx.execute(sa.select(devices.c.host_id).join(deployables).where(chosen)).scalar()
        if found is None:
            where = f" on {wish.hostname}" if wish.hostname else ""
            raise NotFound(
                f"deployable_uuid: there is no deployable {wish.deployable_uuid}{where}."
            )
    return found


def _refusal(search: HostSearch) -> Refused:
    wish = search.request
    several = len(wish.groups) > 1
    for_admin = search.tx.caller.sees_all
    refusals = {
        f"{name}{f', group {each.group}' * several}: {refusal.text(for_admin)}": refusal.cause
        for each in search.failures
        for name, refusal in each.refusals.items()
    }
    # A card of another class is no news while there is one of the right class to speak of.
    reasons = [reason for reason, cause in refusals.items() if cause > Cause.CLASS]
    if not reasons and wish.numa_node is None:
        reasons = [*refusals]
    reasons = sorted(reasons, key=lambda reason: -refusals[reason])[:MAX_REASONS]
    if not reasons:
        classes = dict.fromkeys(r.resource_class for group in wish.groups for r in group)
        where = "" if wish.numa_node is None else f" on NUMA node {wish.numa_node}"
        reasons = [f"no device{where} offers {' with '.join(classes)}"]
    if wish.same_numa_node and several:
        reasons = ["all its groups must be on one NUMA node", *reasons[: MAX_REASONS - 1]]
    if search.gave_up:
        tried = "not every host that has room for each group was tried; name one"
        if any(each.hit_limit for each in search.failures):
            tried = planner.NOT_ALL_TRIED
        reasons = [*reasons[: MAX_REASONS - 1], tried]
    verdict = "found no place within the search's limits" if search.gave_up else "fits nowhere"
    message = f"Device profile {wish.profile_name} {verdict}: {'; '.join(reasons)}."
    return Refused(message, reasons, max(refusals.values(), default=Cause.CLASS))
