"""Reads the capacity index for the hosts that are worth planning on.

The work does not grow with the fleet. `accel.ledger.capacity_index` describes the index.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from accel import codec
from accel.db.tables import capacity_rows, hosts, offer_classes
from accel.ledger import capacity_index
from accel.ledger.availability import Closure
from accel.ledger.capacity_index import IDLE_LEVEL, OFFER_HASH_RANGE
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.devices import fpga_wiping
from accel.model.hardware import Deployable, Image, Offer
from accel.model.profiles import Request
from accel.model.scheduling import fit, matching, ranking
from accel.model.scheduling.planner import BindRequest
from accel.model.scheduling.ranking import MAX_COUNTED_FREE, Disruption

MAX_QUERIES = 8
"""The distinct requests that are looked up in the index. Further ones are left to the planner."""
MAX_SORT_KEYS = 900
"""In one statement. MariaDB turns a list of 1,000 into a join, which loses the index's order."""
WINDOW = 32
"""How many of one query's best hosts are checked against the others, before a full scan."""

# As a subquery, it cannot tempt the optimiser to start from the hosts.
HOST_ALIVE = sa.select(ALIVE).where(hosts.c.id == capacity_rows.c.host_id).scalar_subquery()


def has_offer_hash(rows: sa.FromClause, parameter: str) -> Condition:
    """Return the condition that an index row's offer hash is in the list named `parameter`."""
    hash_range = sa.literal_column(str(OFFER_HASH_RANGE), sa.BigInteger)
    return (rows.c.sort_key % hash_range).in_(sa.bindparam(parameter))


def on_numa_node(rows: sa.FromClause) -> Condition:
    """Return the condition that an index row suits the parameter `node`. NULL suits any node."""
    node = sa.bindparam("node", type_=sa.Integer)
    return node.is_(None) | rows.c.numa_node.is_(None) | (rows.c.numa_node == node)


_CLASSES = sa.select(*offer_classes.c["offer_hash", "offer", "max_units", "content_varies"]).where(
    offer_classes.c.resource_class.in_(sa.bindparam("classes")),
    offer_classes.c.traits.like(sa.bindparam("trait")) | offer_classes.c.content_varies,
)
_INDEX_ORDER = tuple(capacity_rows.c["sort_key", "closed", "host_id"])
_HAS_SORT_KEY = capacity_rows.c.sort_key.in_(sa.bindparam("sort_keys"))
_HAS_ROOM = (
    _HAS_SORT_KEY
    & (capacity_rows.c.closed == sa.bindparam("closed"))
    & (capacity_rows.c.free >= sa.bindparam("amount"))
)
_HOSTS_WITH_SORT_KEY = (
    sa.select(capacity_rows.c.host_id)
    .where(_HAS_SORT_KEY, on_numa_node(capacity_rows))
    .group_by(*_INDEX_ORDER)
    .order_by(*_INDEX_ORDER)
    .limit(sa.bindparam("limit"))
)
# The sum is equal for hosts whose deployables are in the same states, on the same NUMA nodes.
_NODE_WEIGHT = sa.func.coalesce(capacity_rows.c.numa_node, -1) + 2
_HOST_HASHES = (
    sa.select(
        capacity_rows.c.host_id,
        sa.func.sum(capacity_rows.c.state_hash * _NODE_WEIGHT).label("host_hash"),
    )
    .where(capacity_rows.c.host_id.in_(sa.bindparam("hosts")))
    .where(capacity_rows.c.free > 0, capacity_rows.c.closed == int(Closure.NO))
    .group_by(capacity_rows.c.host_id)
)
_HOST_HASHES_FOR_OFFERS = _HOST_HASHES.where(has_offer_hash(capacity_rows, "hashes"))


@dataclass(frozen=True)
class OfferClass:
    """All the offers in the fleet that match the same requests."""

    offer_hash: int
    offer: Offer
    max_units: int
    """No deployable has more units of it."""
    content_varies: bool
    """A loaded bitstream may give it further traits."""


@dataclass(frozen=True)
class IndexRange:
    """The index rows with one offer hash and any of these disruptions."""

    offer_hash: int
    max_units: int
    disruptions: Sequence[Disruption] = tuple(Disruption)
    programs: bool = False
    """A claim on these rows would load a bitstream."""
    choice_cost: float = 0


@dataclass(frozen=True)
class CapacityQuery:
    """What the index must show for the units of one request."""

    request: Request
    ranges: Sequence[IndexRange]
    """The rows that could serve it."""
    amount: int
    """The units that one deployable must have free."""
    total: int
    """The units that the host must have free."""

    def sort_key_costs(self, spread: bool) -> dict[int, float]:
        """Return the sort keys that have room, cheapest first, each with its least cost."""
        costs = {}
        for each in self.ranges:
            if each.max_units < self.amount:
                continue
            lowest = min(self.amount, MAX_COUNTED_FREE)
            highest = min(each.max_units, MAX_COUNTED_FREE)
            for level in (*range(lowest, highest + 1), IDLE_LEVEL):
                fullness = ranking.fullness_cost(None if level == IDLE_LEVEL else level, spread)
                for disruption in each.disruptions:
                    cost = fullness + ranking.disruption_cost(disruption, loads_image=each.programs)
                    key = capacity_index.sort_key(disruption, level, each.offer_hash)
                    costs[key] = cost + each.choice_cost
        return dict(sorted(costs.items(), key=lambda item: (item[1], item[0])))

    def without_programming(self) -> "CapacityQuery":
        """Return the query narrowed to the rows on which no bitstream would be loaded."""
        return replace(self, ranges=[each for each in self.ranges if not each.programs])


class HostList(NamedTuple):
    """Hosts that the index shows to have room."""

    costs: dict[int, float]
    """By host id, best first: the least that one group would cost there."""
    complete: bool
    """No other host has room."""


def build_queries(
    tx: Transaction, groups: Sequence[Sequence[Request]], project: str | None
) -> list[CapacityQuery]:
    """Return a query for each distinct request in the groups, the most selective first."""
    amounts: dict[Request, int] = {}
    for group in groups:
        for request, amount in Counter(group).items():
            amounts[request] = min(amount, amounts.get(request, amount))
    totals = Counter(request for group in groups for request in group)
    selective = sorted(amounts, key=lambda request: (not request.images, -len(request.required)))
    queries = []
    for request in selective[:MAX_QUERIES]:
        ranges = list(_matching_ranges(tx, request, amounts[request], project))
        queries.append(CapacityQuery(request, ranges, amounts[request], totals[request]))
    return queries


def widen_across_offers(queries: Sequence[CapacityQuery]) -> list[CapacityQuery]:
    """Return the queries with a group's units allowed to come from several offers.

    The index counts each offer by itself, and so misses a group that takes, say, both a GPU and
    its audio function. The result is empty if no query can be widened.
    """
    wider = [replace(each, amount=1) if len(each.ranges) > 1 else each for each in queries]
    return [] if wider == list(queries) else wider


def offer_hashes(queries: Iterable[CapacityQuery]) -> list[int]:
    """Return the offer hashes of all the rows that could serve any of the queries."""
    return sorted({each.offer_hash for query in queries for each in query.ranges})


def hosts_with_room(
    tx: Transaction,
    request: BindRequest,
    queries: Sequence[CapacityQuery],
    limit: int,
    closed: Closure = Closure.NO,
) -> HostList:
    """Return the best hosts that satisfy all the queries, counting rows whose closure is `closed`.

    Several queries may each have room on many hosts, and together on few. So the best few hosts
    of each query are tried first, and only if that fails are all the rows of one query scanned.
    """
    if not all(query.ranges for query in queries):
        return HostList({}, complete=True)
    if len(queries) > 1 or queries[0].total > queries[0].amount:
        for lead in queries:
            found = _scan(tx, request, queries, lead, WINDOW, closed, only_matches=False)
            if found.complete or (found.costs and limit <= WINDOW):
                return found
    return _scan(tx, request, queries, queries[0], limit, closed, only_matches=True)


def distinct_hosts(
    tx: Transaction, queries: Sequence[CapacityQuery], host_ids: Sequence[int]
) -> list[int]:
    """Return the hosts, without those whose room for the queries equals an earlier one's."""
    if not host_ids:
        return []
    values = {"hosts": host_ids}
    if len(queries) < MAX_QUERIES:
        rows = tx.execute(_HOST_HASHES_FOR_OFFERS, {**values, "hashes": offer_hashes(queries)})
    else:  # The hosts may differ in an offer for a request that got no query.
        rows = tx.execute(_HOST_HASHES, values)
    hashes = {row.host_id: row.host_hash for row in rows}
    first_hosts: dict[object, int] = {}
    for host in host_ids:
        first_hosts.setdefault(hashes.get(host), host)
    return list(first_hosts.values())


def nearest_misses(
    tx: Transaction, request: BindRequest, queries: Sequence[CapacityQuery], limit: int
) -> list[int]:
    """Return hosts that come near to serving a request that fits nowhere, to explain the refusal.

    Those with a matching offer are preferred. Of the rest, those that pass the most of the checks
    of model, memory and traits, in that order.
    """
    query = queries[0]
    if len(queries) > 1:
        unmet = (each for each in queries if not hosts_with_room(tx, request, [each], 1).costs)
        query = next(unmet, query)
    if found := _hosts_with_offers(tx, offer_hashes([query]), request.numa_node, limit):
        return found
    wanted, by_misses = query.request, defaultdict(list)
    for each in _find_classes(tx, wanted.resource_class, None):
        misses = (
            not matching.has_model(wanted, each.offer),
            not matching.has_memory(wanted, each.offer),
            # An absent offer without traits stands for any; see `NotOffered`.
            not set(wanted.required) <= set(each.offer.traits or wanted.required),
        )
        by_misses[misses].append(each.offer_hash)
    for _, hashes in sorted(by_misses.items()):
        if found := _hosts_with_offers(tx, hashes, request.numa_node, limit):
            return found
    return []


def is_preprogrammed(tx: Transaction, function_id: str) -> bool:
    """Return whether any region serves the function without a bitstream."""
    serves = offer_classes.c.offer["function_id"].as_string() == function_id
    hashes = tx.execute(sa.select(offer_classes.c.offer_hash).where(serves)).scalars().all()
    return bool(_hosts_with_offers(tx, hashes, None, 1))


def _find_classes(tx: Transaction, resource_class: str, trait: str | None) -> list[OfferClass]:
    """Return the offer classes of a resource class that may have the trait. Some may lack it."""
    pattern = f"% {trait} %" if trait else "%"
    values = {"classes": list(matching.classes_serving(resource_class)), "trait": pattern}
    return [
        OfferClass(row.offer_hash, codec.load(Offer, row.offer), row.max_units, row.content_varies)
        for row in tx.execute(_CLASSES, values)
    ]


def _matching_ranges(
    tx: Transaction, request: Request, amount: int, project: str | None
) -> Iterator[IndexRange]:
    """Yield the ranges of index rows that could serve `amount` units of a project's request."""
    longest_trait = max(request.required, key=len, default=None)
    for offer_class in _find_classes(tx, request.resource_class, longest_trait):
        traits = offer_class.offer.traits
        lacking = [trait for trait in request.required if trait not in traits]
        if lacking and not offer_class.content_varies:
            continue
        offer = replace(offer_class.offer, traits=(*traits, *lacking))
        matches = fit.matching_offers(Deployable(name="", offers=(offer,)), request)
        if isinstance(matches, fit.Refusal):
            continue
        for _, image in matches:
            ranges = [
                replace(each, choice_cost=ranking.choice_cost(request, offer))
                for each in _class_ranges(offer_class, image, lacking, amount)
            ]
            yield from ranges
            if fpga_wiping.keeps_data(offer):
                for each in ranges:
                    reserved = capacity_index.project_hash(each.offer_hash, project)
                    yield replace(each, offer_hash=reserved)


def _class_ranges(
    offer_class: OfferClass, image: Image | None, content_traits: Sequence[str], amount: int
) -> list[IndexRange]:
    """Return the ranges of one class for a request with this image or these bitstream traits."""
    offer_hash, max_units = offer_class.offer_hash, offer_class.max_units
    if image and offer_class.offer.per_context and image.contexts < amount:
        max_units = 0  # It is too small, but still helps to explain a refusal.

    def already_loaded(content: str) -> IndexRange:
        loaded = capacity_index.content_hash(offer_hash, content)
        return IndexRange(loaded, max_units, [Disruption.NONE])

    if content_traits:
        return [already_loaded(content_traits[0])]
    if image:
        disruptions = [Disruption.MINOR, Disruption.DISPLACING]
        to_program = IndexRange(offer_hash, max_units, disruptions, programs=True)
        return [already_loaded(image.digest), to_program]
    return [IndexRange(offer_hash, max_units)]


def _ascending_runs(sort_keys: Iterable[int]) -> Iterator[list[int]]:
    """Split the sort keys into ascending lists of at most MAX_SORT_KEYS, one for each statement.

    The database returns rows in ascending order of sort key. To get them in the order given,
    which is by cost, a new statement must start wherever a key is lower than the one before.
    """
    run: list[int] = []
    for key in sort_keys:
        if run and (key < run[-1] or len(run) == MAX_SORT_KEYS):
            yield run
            run = []
        run.append(key)
    if run:
        yield run


def _scan(
    tx: Transaction,
    request: BindRequest,
    queries: Sequence[CapacityQuery],
    lead: CapacityQuery,
    limit: int,
    closed: Closure,
    *,
    only_matches: bool,
) -> HostList:
    """Read the rows of `lead`, cheapest first, for hosts that satisfy the other queries too.

    `limit` counts the hosts that match if `only_matches`, and otherwise all that are read.
    """
    others = [each for each in queries if each is not lead or each.total > each.amount]
    values: dict[str, Any] = {
        "closed": int(closed),
        "amount": lead.amount,
        "node": request.numa_node,
    }
    for n, other in enumerate(others):
        values[f"hashes{n}"] = offer_hashes([other])
        values[f"amount{n}"] = other.amount
        values[f"total{n}"] = other.total
    statement = _scan_statement(len(others), request.same_numa_node, only_matches)
    key_costs = lead.sort_key_costs(request.spread)
    host_costs: dict[int, float] = {}
    for run in _ascending_runs(key_costs):
        rows = tx.execute(statement, {**values, "sort_keys": run, "limit": limit}).all()
        for row in rows:
            if row.has_all:
                host_costs.setdefault(row.host_id, key_costs[row.sort_key])
        limit -= len(rows)
        if not limit:
            return HostList(host_costs, complete=False)
    return HostList(host_costs, complete=True)


@functools.cache
def _scan_statement(other_queries: int, same_node: bool, only_matches: bool) -> sa.Select[Any]:
    """Return the SELECT for `_scan`, with a subquery for each of the other queries."""

    def host_satisfies(n: int) -> Condition:
        rows = capacity_rows.alias()
        free = sa.select(sa.func.sum(rows.c.free)).where(
            rows.c.host_id == capacity_rows.c.host_id,
            has_offer_hash(rows, f"hashes{n}"),
            rows.c.free >= sa.bindparam(f"amount{n}"),
            rows.c.closed == sa.bindparam("closed"),
            on_numa_node(rows),
        )
        if same_node:
            # The difference is NULL if either names no node.
            difference = rows.c.numa_node - capacity_rows.c.numa_node
            free = free.where(sa.func.coalesce(difference, 0) == 0)
        return free.scalar_subquery() >= sa.bindparam(f"total{n}")

    has_all = sa.and_(sa.true(), *map(host_satisfies, range(other_queries)))
    flag = sa.literal_column("1") if only_matches else sa.func.max(sa.case((has_all, 1), else_=0))
    statement = (
        sa.select(capacity_rows.c.sort_key, capacity_rows.c.host_id, flag.label("has_all"))
        .where(_HAS_ROOM, on_numa_node(capacity_rows), HOST_ALIVE)
        .group_by(*_INDEX_ORDER)
        .order_by(*_INDEX_ORDER)
        .limit(sa.bindparam("limit"))
    )
    return statement.where(has_all) if only_matches else statement


def _hosts_with_offers(
    tx: Transaction, hashes: Sequence[int], node: int | None, limit: int
) -> list[int]:
    """Return up to `limit` hosts that have index rows with these offer hashes, full or not."""
    sort_keys = sorted(
        capacity_index.sort_key(disruption, level, offer_hash)
        for offer_hash in hashes
        for disruption in Disruption
        for level in range(IDLE_LEVEL + 1)
    )
    found: dict[int, None] = {}
    for run in _ascending_runs(sort_keys):
        values = {"sort_keys": run, "node": node, "limit": 4 * limit}
        found |= dict.fromkeys(tx.execute(_HOSTS_WITH_SORT_KEY, values).scalars())
        if len(found) >= limit:
            break
    return list(found)[:limit]
