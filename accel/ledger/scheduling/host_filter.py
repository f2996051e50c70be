"""Reads the capacity index for the hosts that are worth planning on.

The work does not grow with the fleet. `accel.ledger.capacity_index` and
`accel.ledger.host_index` describe the index.

The exceptions are a request that matches many distinct sets of traits, and groups that each have
room on many hosts but together on few. The database then reads one group's rows until it finds a
host for all. Hosts are ordered for the group that has a choice of model or size, or else for one
with a bitstream, or else for the GPUs.

A host can pass the index and fail the planner, as when the GPUs of several groups must form one
partition. `host_search` then reads more hosts, up to its limits.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from accel.db.tables import capacity_rows, host_rows, hosts, offer_classes
from accel.ledger import capacity_index
from accel.ledger.availability import Closure
from accel.ledger.capacity_index import IDLE_LEVEL
from accel.ledger.host_index import OFFER_HASH_RANGE
from accel.ledger.scheduling.capacity_query import CapacityQuery, find_classes, matching_ranges
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.profiles import ANY_GPU, GPU_CLASSES, Affinity, Request
from accel.model.scheduling import host_room, matching
from accel.model.scheduling.host_room import WHOLE_HOST, Scope
from accel.model.scheduling.planner import BindRequest
from accel.model.scheduling.ranking import Disruption

MAX_QUERIES = 8
"""The distinct requests that are looked up in the index. Further ones are left to the planner."""
MAX_SORT_KEYS = 900
"""In one statement. MariaDB turns a list of 1,000 into a join, which loses the index's order."""
WINDOW = 32
"""How many of one query's best hosts are checked against the others, before a full scan."""


def _host_alive(rows: sa.FromClause) -> sa.ScalarSelect[Any]:
    # As a subquery, it cannot tempt the optimiser to start from the hosts.
    return sa.select(ALIVE).where(hosts.c.id == rows.c.host_id).scalar_subquery()


HOST_ALIVE = _host_alive(capacity_rows)


def has_offer_hash(rows: sa.FromClause, parameter: str) -> Condition:
    """Return the condition that an index row's offer hash is in the list named `parameter`."""
    hash_range = sa.literal_column(str(OFFER_HASH_RANGE), sa.BigInteger)
    return (rows.c.sort_key % hash_range).in_(sa.bindparam(parameter))


def on_numa_node(rows: sa.FromClause) -> Condition:
    """Return the condition that an index row suits the parameter `node`. NULL suits any node."""
    node = sa.bindparam("node", type_=sa.Integer)
    return node.is_(None) | rows.c.numa_node.is_(None) | (rows.c.numa_node == node)


_INDEX_ORDER = tuple(capacity_rows.c["sort_key", "closed", "host_id"])
_HAS_SORT_KEY = capacity_rows.c.sort_key.in_(sa.bindparam("sort_keys"))
_HOSTS_WITH_SORT_KEY = (
    sa.select(capacity_rows.c.host_id)
    .where(_HAS_SORT_KEY, on_numa_node(capacity_rows))
    .group_by(*_INDEX_ORDER)
    .order_by(*_INDEX_ORDER)
    .limit(sa.bindparam("limit"))
)


class HostList(NamedTuple):
    """Hosts that the index shows to have room."""

    costs: dict[int, float]
    """By host id, best first: the least that one group would cost there."""
    complete: bool
    """No other host has room."""


class _Check(NamedTuple):
    """How a scan checks each host for one query."""

    adds_units: bool
    """Its deployables' free units are added up."""
    reads_scope: bool
    """It must have a row for the query in the host index."""


def build_queries(
    tx: Transaction, groups: Sequence[Sequence[Request]], project: str | None
) -> list[CapacityQuery]:
    """Return a query for each distinct request in the groups. The first orders the hosts."""
    amounts: dict[Request, int] = {}
    for group in groups:
        for request, amount in Counter(group).items():
            amounts[request] = min(amount, amounts.get(request, amount))
    totals = Counter(request for group in groups for request in group)
    gpus = [each for each in amounts if each.resource_class in (ANY_GPU, *GPU_CLASSES)]

    def precedence(request: Request) -> tuple[object, ...]:
        has_choice = len(request.models) > 1 or request.resource_class == ANY_GPU
        return not has_choice, not request.images, request not in gpus, -len(request.required)

    return [
        CapacityQuery(
            request,
            list(matching_ranges(tx, request, amounts[request], project)),
            amounts[request],
            totals[request],
            Scope(request.affinity),
            has_all_gpus=gpus == [request],
        )
        for request in sorted(amounts, key=precedence)[:MAX_QUERIES]
    ]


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

    A short list has only hosts with the best model and size that has room.
    """
    if not all(query.ranges for query in queries):
        return HostList({}, complete=True)
    if request.same_numa_node:
        one_node = Scope(Affinity.NUMA)
        queries = [replace(q, scope=one_node) if q.scope == WHOLE_HOST else q for q in queries]
    first, *others = queries
    choices = first.choice_costs()
    if len(choices) == 1 or limit > WINDOW:
        return _best_hosts(tx, request, _with_pair(queries, request.spread), limit, closed)
    for choice in choices:
        narrowed = _with_pair([replace(first, choice_cost=choice), *others], request.spread)
        found = _best_hosts(tx, request, narrowed, limit, closed)
        if found.costs:
            return HostList(found.costs, found.complete and choice == choices[-1])
    return HostList({}, complete=True)


def nearest_misses(
    tx: Transaction, request: BindRequest, queries: Sequence[CapacityQuery], limit: int
) -> list[int]:
    """Return hosts that come near to serving a request that fits nowhere, to explain the refusal.

    Those whose free units are only too far apart are preferred, and then those with a matching
    offer. Of the rest, those that pass the checks of model, memory and traits, in that order.
    """
    if any(each.is_scoped() or each.scope != WHOLE_HOST for each in queries):
        anywhere = [replace(each, scope=WHOLE_HOST, has_all_gpus=False) for each in queries]
        if apart := hosts_with_room(tx, request, anywhere, limit).costs:
            return list(apart)[:limit]
    query = queries[0]
    if len(queries) > 1:
        unmet = (each for each in queries if not hosts_with_room(tx, request, [each], 1).costs)
        query = next(unmet, query)
    if found := _hosts_with_offers(tx, offer_hashes([query]), request.numa_node, limit):
        return found
    wanted, by_misses = query.request, defaultdict(list)
    for each in find_classes(tx, wanted.resource_class, None):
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


def all_sort_keys(hashes: Iterable[int]) -> Iterator[list[int]]:
    """Return every sort key that a row with one of these offer hashes can have, in batches."""
    sort_keys = (
        capacity_index.sort_key(disruption, level, offer_hash)
        for offer_hash in hashes
        for disruption in Disruption
        for level in range(IDLE_LEVEL + 1)
    )
    return _ordered_runs(sorted(sort_keys))


def _with_pair(queries: Sequence[CapacityQuery], spread: bool) -> Sequence[CapacityQuery]:
    """Return the queries, and one for the first's GPUs beside units of another kind, like NICs."""
    gpus, *others = queries
    other = next((each for each in others if each.kind not in (None, ANY_GPU)), None)
    if gpus.kind != ANY_GPU or other is None:
        return queries
    shared = gpus.scope == other.scope and host_room.can_be_beside(gpus.scope)
    scope = (gpus.scope if shared else WHOLE_HOST)._replace(beside=other.kind or "")
    total = min(gpus.total, other.total)
    pair = replace(gpus, amount=1, total=total, scope=scope, has_all_gpus=False)
    # If it counts all the GPUs, its rows are in the same packing order, and fewer.
    return [pair, *queries] if total == gpus.total and not spread else [gpus, pair, *others]


def _best_hosts(
    tx: Transaction,
    request: BindRequest,
    queries: Sequence[CapacityQuery],
    limit: int,
    closed: Closure,
) -> HostList:
    """Return the best hosts that satisfy all the queries.

    Several queries may each have room on many hosts, and together on few. So the best few hosts
    of each query are tried first, and only if that fails are all the rows of one query scanned.
    """
    if len(queries) > 1 or queries[0].total > queries[0].amount:
        for lead in queries:
            found = _scan(tx, request, queries, lead, WINDOW, closed, only_matches=False)
            if found.complete or (found.costs and limit <= WINDOW):
                return found
    return _scan(tx, request, queries, queries[0], limit, closed, only_matches=True)


def _ordered_runs(sort_keys: Iterable[int], descending: bool = False) -> Iterator[list[int]]:
    """Split the sort keys into ordered lists of at most MAX_SORT_KEYS, one for each statement.

    The database returns rows in the order of their sort keys. To get them in the order given,
    which is by cost, a new statement must start wherever the two orders differ.
    """
    run: list[int] = []
    for key in sort_keys:
        if run and ((key < run[-1]) != descending or len(run) == MAX_SORT_KEYS):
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

    `limit` counts the rows that match if `only_matches`, and otherwise all that are read.
    """
    values: dict[str, Any] = {
        "closed": int(closed),
        "amount": lead.amount,
        "total": lead.total,
        "node": request.numa_node,
    }
    checks = tuple(_check_for(each, lead, request) for each in queries)
    for n, (query, check) in enumerate(zip(queries, checks, strict=True)):
        values |= {f"amount{n}": query.amount, f"total{n}": query.total}
        if check.adds_units:
            values[f"hashes{n}"] = offer_hashes([query])
        if check.reads_scope:
            values[f"scopes{n}"] = query.scope_hashes()
    table = host_rows if lead.reads_hosts(request.spread) else capacity_rows
    descending = table is host_rows and request.spread
    statement = _scan_statement(table, checks, request.same_numa_node, only_matches, descending)
    key_costs = lead.sort_key_costs(request.spread)
    host_costs: dict[int, float] = {}
    for run in _ordered_runs(key_costs, descending):
        rows = tx.execute(statement, {**values, "sort_keys": run, "limit": limit}).all()
        for row in rows:
            if row.has_all:
                host_costs.setdefault(row.host_id, key_costs[row.sort_key])
        limit -= len(rows)
        if not limit:
            return HostList(host_costs, complete=False)
    return HostList(host_costs, complete=True)


def _check_for(query: CapacityQuery, lead: CapacityQuery, request: BindRequest) -> _Check:
    """Return what must be checked of a query, beyond what the rows of `lead` show."""
    is_lead, scoped = query is lead, query.is_scoped()
    if query.scope.beside:  # Its units are those of other queries.
        return _Check(adds_units=False, reads_scope=not is_lead)
    # The host index counts one class exactly, but on all NUMA nodes and in any amounts.
    on_any_node = request.numa_node is None and not request.same_numa_node
    counted = bool(query.kind) and on_any_node and query.amount == len(query.ranges) == 1
    if is_lead:
        return _Check(not counted and (scoped or query.total > query.amount), reads_scope=False)
    narrowed = bool(query.kind) and query.choice_cost is not None
    return _Check(not counted, reads_scope=counted or scoped or narrowed)


@functools.lru_cache(256)
def _scan_statement(
    lead: sa.Table, checks: Sequence[_Check], same_node: bool, only_matches: bool, descending: bool
) -> sa.Select[Any]:
    """Return the SELECT for `_scan`, with a subquery for each check."""

    def adds_up(n: int) -> Condition:
        rows = capacity_rows.alias()
        free = sa.select(sa.func.sum(rows.c.free)).where(
            rows.c.host_id == lead.c.host_id,
            has_offer_hash(rows, f"hashes{n}"),
            rows.c.free >= sa.bindparam(f"amount{n}"),
            rows.c.closed == sa.bindparam("closed"),
            on_numa_node(rows),
        )
        if same_node:
            # The difference is NULL if either names no node.
            difference = rows.c.numa_node - lead.c.numa_node
            free = free.where(sa.func.coalesce(difference, 0) == 0)
        return free.scalar_subquery() >= sa.bindparam(f"total{n}")

    def has_scope(n: int) -> Condition:
        rows = host_rows.alias()
        room = sa.select(sa.func.max(rows.c.room)).where(
            rows.c.host_id == lead.c.host_id,
            has_offer_hash(rows, f"scopes{n}"),
            rows.c.closed == sa.bindparam("closed"),
        )
        return room.scalar_subquery() >= sa.bindparam(f"total{n}")

    has_all = sa.and_(
        sa.true(),
        *(has_scope(n) for n, check in enumerate(checks) if check.reads_scope),
        *(adds_up(n) for n, check in enumerate(checks) if check.adds_units),
    )
    flag = sa.literal_column("1") if only_matches else sa.func.max(sa.case((has_all, 1), else_=0))
    order = [lead.c[name] for name in ("sort_key", "closed", "room", "host_id") if name in lead.c]
    statement = (
        sa.select(lead.c.sort_key, lead.c.host_id, flag.label("has_all"))
        .where(
            lead.c.sort_key.in_(sa.bindparam("sort_keys")),
            lead.c.closed == sa.bindparam("closed"),
            lead.c.free >= sa.bindparam("amount"),
            on_numa_node(lead),
            _host_alive(lead),
        )
        .group_by(*order)
        .order_by(*(column.desc() if descending else column for column in order))
        .limit(sa.bindparam("limit"))
    )
    if lead is host_rows:
        statement = statement.where(lead.c.room >= sa.bindparam("total"))
    return statement.where(has_all) if only_matches else statement


def _hosts_with_offers(
    tx: Transaction, hashes: Sequence[int], node: int | None, limit: int
) -> list[int]:
    """Return up to `limit` hosts that have index rows with these offer hashes, full or not."""
    found: dict[int, None] = {}
    for run in all_sort_keys(hashes):
        values = {"sort_keys": run, "node": node, "limit": 4 * limit}
        found |= dict.fromkeys(tx.execute(_HOSTS_WITH_SORT_KEY, values).scalars())
        if len(found) >= limit:
            break
    return list(found)[:limit]
