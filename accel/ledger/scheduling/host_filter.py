"""Reads the stock for the hosts that are worth a look, at a cost that the fleet does not set."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import hosts, kinds, stock
from accel.ledger.availability import Closure
from accel.ledger.capacity_index import (
    IDLE_LEVEL,
    OFFER_HASH_RANGE,
    content_hash,
    project_hash,
    sort_key,
)
from accel.ledger.transaction import ALIVE, Condition, Transaction
from accel.model.devices import fpga_wiping
from accel.model.hardware import Deployable, Offer
from accel.model.profiles import Request
from accel.model.scheduling import fit, ranking
from accel.model.scheduling.planner import BindRequest
from accel.model.scheduling.ranking import MAX_COUNTED_FREE, Disruption

MAX_QUERIES = 8
"""Further ones are left to the planner."""
MAX_SORT_KEYS = 900
"""In one statement. MariaDB turns a list of 1,000 into a join, which loses the index's order."""
WINDOW = 32
"""Hosts at the head of one need's shelves on which the other needs are looked for."""

KINDS = sa.select(kinds.c.tag, kinds.c.offer, kinds.c.most, kinds.c.varies).where(
    kinds.c.resource_class == sa.bindparam("resource_class"),
    kinds.c.traits.like(sa.bindparam("trait")) | kinds.c.varies,
)
ON_SHELVES = stock.c.shelf.in_(sa.bindparam("shelves"))
ROOM = (
    ON_SHELVES
    & (stock.c.closed == sa.bindparam("closed"))
    & (stock.c.free >= sa.bindparam("amount"))
)
# As a subquery, it cannot tempt the optimiser to start from the hosts.
HOST_ALIVE = sa.select(ALIVE).where(hosts.c.id == stock.c.host_id).scalar_subquery()


def has_offer_hash(lines: sa.FromClause, name: str) -> Condition:
    return (lines.c.shelf % sa.literal_column(str(OFFER_HASH_RANGE), sa.BigInteger)).in_(
        sa.bindparam(name)
    )


def on_numa_node(lines: sa.FromClause) -> Condition:
    node = sa.bindparam("node", type_=sa.Integer)
    return node.is_(None) | lines.c.numa_node.is_(None) | (lines.c.numa_node == node)


ANY = (
    sa.select(stock.c.host_id)
    .where(ON_SHELVES, on_numa_node(stock))
    .group_by(stock.c.shelf, stock.c.closed, stock.c.host_id)
    .order_by(stock.c.shelf, stock.c.closed, stock.c.host_id)
    .limit(sa.bindparam("limit"))
)
LIKENESS = sa.func.sum(stock.c.likeness * (sa.func.coalesce(stock.c.numa_node, -1) + 2))
LIKENESSES = (
    sa.select(stock.c.host_id, LIKENESS.label("likeness"))
    .where(stock.c.host_id.in_(sa.bindparam("hosts")))
    .where(stock.c.free > 0, stock.c.closed == int(Closure.NO))
    .group_by(stock.c.host_id)
)
TAGGED_LIKENESSES = LIKENESSES.where(has_offer_hash(stock, "tags"))


@dataclass(frozen=True)
class OfferClass:
    offer_hash: int
    offer: Offer
    max_units: int
    """No deployable has more units of it."""
    content_varies: bool


@dataclass(frozen=True)
class IndexRange:
    """The lines under one tag."""

    offer_hash: int
    max_units: int
    disruptions: Sequence[Disruption] = tuple(Disruption)
    programs: bool = False


@dataclass(frozen=True)
class CapacityQuery:
    """Units of one request. One deployable must have `amount` of them, and the host `total`."""

    request: Request
    ranges: Sequence[IndexRange]
    amount: int
    total: int

    def sort_key_costs(self, spread: bool) -> dict[int, float]:
        """Those with room, each with the least that a place there costs, best first."""
        costs = {}
        for source in self.ranges:
            in_use = range(
                min(self.amount, MAX_COUNTED_FREE), min(source.max_units, MAX_COUNTED_FREE) + 1
            )
            for level in (*in_use, IDLE_LEVEL) if source.max_units >= self.amount else ():
                load = ranking.fullness_cost(None if level == IDLE_LEVEL else level, spread)
                for setup in source.disruptions:
                    cost = load + ranking.disruption_cost(setup, loads_image=source.programs)
                    costs[sort_key(setup, level, source.offer_hash)] = cost
        return dict(sorted(costs.items(), key=lambda item: (item[1], item[0])))

    def without_programming(self) -> "CapacityQuery":
        """Narrowed to what needs no programming."""
        return replace(self, ranges=[each for each in self.ranges if not each.programs])


def build_queries(
    tx: Transaction, groups: Sequence[Sequence[Request]], project: str | None
) -> list[CapacityQuery]:
    least: dict[Request, int] = {}
    for group in groups:
        for request, amount in Counter(group).items():
            least[request] = min(amount, least.get(request, amount))
    totals = Counter(request for group in groups for request in group)
    particular = sorted(least, key=lambda request: (not request.images, -len(request.required)))
    return [
        CapacityQuery(
            each, list(_sources(tx, each, least[each], project)), least[each], totals[each]
        )
        for each in particular[:MAX_QUERIES]
    ]


def widen_across_offers(wanted: Sequence[CapacityQuery]) -> list[CapacityQuery]:
    """The needs, with a group's units allowed to come from several offers; empty if none can.

    The stock counts each offer by itself, and so misses a group that takes, say, both a GPU and
    its audio function.
    """
    wider = [replace(need, amount=1) if len(need.ranges) > 1 else need for need in wanted]
    return [] if wider == list(wanted) else wider


def hosts_with_room(
    tx: Transaction,
    wish: BindRequest,
    wanted: Sequence[CapacityQuery],
    limit: int,
    closed: Closure = Closure.NO,
) -> tuple[dict[int, float], bool]:
    """The ids of hosts, best first, and whether they are all.

    For a wish of one group, each comes with the least that it costs.
    Several needs may have room on many hosts each, and together on few. Only then is more read
    than the heads of their shelves.
    """
    if not all(need.ranges for need in wanted):
        return {}, True
    if len(wanted) > 1 or wanted[0].total > wanted[0].amount:
        for lead in wanted:
            found, ended = _walk(tx, wish, wanted, lead, WINDOW, closed, sifted=False)
            if ended or (found and limit <= WINDOW):
                return found, ended
    return _walk(tx, wish, wanted, wanted[0], limit, closed, sifted=True)


def distinct_hosts(
    tx: Transaction, wanted: Sequence[CapacityQuery], ids: Sequence[int]
) -> list[int]:
    """The first of each set of hosts that have just the same room for these needs."""
    if not ids:
        return []
    if len(wanted) < MAX_QUERIES:
        rows = tx.execute(TAGGED_LIKENESSES, {"hosts": ids, "tags": offer_hashes(wanted)})
    else:  # The hosts may differ in what a further need asks for.
        rows = tx.execute(LIKENESSES, {"hosts": ids})
    likenesses = {row.host_id: row.likeness for row in rows}
    firsts: dict[object, int] = {}
    for host in ids:
        firsts.setdefault(likenesses.get(host), host)
    return list(firsts.values())


def nearest_misses(
    tx: Transaction, wish: BindRequest, wanted: Sequence[CapacityQuery], limit: int
) -> list[int]:
    """Hosts on which to see why the wish is refused."""
    short = (need for need in wanted if not hosts_with_room(tx, wish, [need], 1)[0])
    need = next(short, wanted[0]) if len(wanted) > 1 else wanted[0]
    if found := _having(tx, offer_hashes([need]), wish.numa_node, limit):
        return found
    like = _kinds(tx, need.request.resource_class, None)
    # A missing offer without traits stands for any; see `NotOffered`.
    required = set(need.request.required)
    with_traits = {k.offer_hash for k in like if required <= set(k.offer.traits or required)}
    if found := _having(tx, list(with_traits), wish.numa_node, limit):
        return found
    others = [kind.offer_hash for kind in like if kind.offer_hash not in with_traits]
    return _having(tx, others, wish.numa_node, limit)


def is_preprogrammed(tx: Transaction, function_id: str) -> bool:
    """Whether any region serves the function without a bitstream."""
    query = sa.select(kinds.c.tag).where(kinds.c.offer["function_id"].as_string() == function_id)
    return bool(_having(tx, tx.execute(query).scalars().all(), None, 1))


def was_ever_offered(tx: Transaction, resource_class: str, traits: Collection[str]) -> bool:
    """Whether an offer with all these traits has been seen."""
    found = _kinds(tx, resource_class, min(traits))
    return any(set(traits) <= set(kind.offer.traits) for kind in found)


def _kinds(tx: Transaction, resource_class: str, trait: str | None) -> list[OfferClass]:
    """It may return some that lack the trait."""
    rows = tx.execute(
        KINDS, {"resource_class": resource_class, "trait": f"% {trait} %" if trait else "%"}
    )
    return [OfferClass(row.tag, codec.load(Offer, row.offer), row.most, row.varies) for row in rows]


def _sources(
    tx: Transaction, request: Request, amount: int, project: str | None
) -> Iterator[IndexRange]:
    for kind in _kinds(tx, request.resource_class, max(request.required, key=len, default=None)):
        lacking = [trait for trait in request.required if trait not in kind.offer.traits]
        if lacking and not kind.content_varies:
            continue
        offer = replace(kind.offer, traits=(*kind.offer.traits, *lacking))
        matches = fit.matching_offers(Deployable(name="", offers=(offer,)), request)
        for _, image in () if isinstance(matches, fit.Refusal) else matches:
            # One that is too small still helps to explain a refusal.
            most = 0 if image and offer.per_context and image.contexts < amount else kind.max_units
            if lacking:
                found = [
                    IndexRange(content_hash(kind.offer_hash, lacking[0]), most, [Disruption.NONE])
                ]
            elif image:
                found = [
                    IndexRange(
                        content_hash(kind.offer_hash, image.digest), most, [Disruption.NONE]
                    ),
                    IndexRange(
                        kind.offer_hash,
                        most,
                        [Disruption.MINOR, Disruption.DISPLACING],
                        programs=True,
                    ),
                ]
            else:
                found = [IndexRange(kind.offer_hash, most)]
            yield from found
            if fpga_wiping.keeps_data(offer):
                yield from (
                    replace(each, offer_hash=project_hash(each.offer_hash, project))
                    for each in found
                )


def offer_hashes(wanted: Iterable[CapacityQuery]) -> list[int]:
    return sorted({source.offer_hash for need in wanted for source in need.ranges})


def _runs(shelves: Iterable[int]) -> Iterator[list[int]]:
    """Cut the shelves where the index's order departs from theirs."""
    run: list[int] = []
    for each in shelves:
        if run and (each < run[-1] or len(run) == MAX_SORT_KEYS):
            yield run
            run = []
        run.append(each)
    if run:
        yield run


def _walk(
    tx: Transaction,
    wish: BindRequest,
    wanted: Sequence[CapacityQuery],
    lead: CapacityQuery,
    limit: int,
    closed: Closure,
    *,
    sifted: bool,
) -> tuple[dict[int, float], bool]:
    """Go along one need's shelves for hosts that have the rest too, and say if the end was reached.

    `limit` counts those that are found if `sifted`, and otherwise those that are looked at.
    """
    also = [need for need in wanted if need is not lead or need.total > need.amount]
    values: dict[str, Any] = {"closed": int(closed), "amount": lead.amount, "node": wish.numa_node}
    for n, need in enumerate(also):
        values |= {
            f"tags{n}": offer_hashes([need]),
            f"amount{n}": need.amount,
            f"total{n}": need.total,
        }
    costs, query = (
        lead.sort_key_costs(wish.spread),
        _walking(len(also), wish.same_numa_node, sifted),
    )
    found: dict[int, float] = {}
    for run in _runs(costs):
        rows = tx.execute(query, {**values, "shelves": run, "limit": limit}).all()
        for row in rows:
            if row.whole:
                found.setdefault(row.host_id, costs[row.shelf])
        limit -= len(rows)
        if not limit:
            return found, False
    return found, True


def _having(tx: Transaction, under: Sequence[int], node: int | None, limit: int) -> list[int]:
    """Hosts with lines under these tags, with room or without."""
    levels = range(IDLE_LEVEL + 1)
    shelves = sorted(
        sort_key(s, level, tag) for tag in under for s in Disruption for level in levels
    )
    found: dict[int, None] = {}
    for run in _runs(shelves):
        rows = tx.execute(ANY, {"shelves": run, "node": node, "limit": 4 * limit})
        found |= dict.fromkeys(rows.scalars())
        if len(found) >= limit:
            break
    return list(found)[:limit]


@functools.cache
def _walking(others: int, one_node: bool, sifted: bool) -> sa.Select[Any]:
    def also(n: int) -> Condition:
        lines = stock.alias()
        query = sa.select(sa.func.sum(lines.c.free)).where(
            lines.c.host_id == stock.c.host_id,
            has_offer_hash(lines, f"tags{n}"),
            lines.c.free >= sa.bindparam(f"amount{n}"),
            lines.c.closed == sa.bindparam("closed"),
            on_numa_node(lines),
        )
        if one_node:
            # It is NULL if either names no node.
            query = query.where(sa.func.coalesce(lines.c.numa_node - stock.c.numa_node, 0) == 0)
        return query.scalar_subquery() >= sa.bindparam(f"total{n}")

    order = stock.c.shelf, stock.c.closed, stock.c.host_id
    whole = sa.and_(sa.true(), *map(also, range(others)))
    flag = sa.literal_column("1") if sifted else sa.func.max(sa.case((whole, 1), else_=0))
    query = sa.select(stock.c.shelf, stock.c.host_id, flag.label("whole"))
    query = query.where(ROOM, on_numa_node(stock), HOST_ALIVE, whole if sifted else sa.true())
    return query.group_by(*order).order_by(*order).limit(sa.bindparam("limit"))
