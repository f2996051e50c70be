"""Answers where a profile would go, without claiming anything."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel.db.tables import deployables, hosts, stock
from accel.ledger import deployable_store
from accel.ledger.availability import Closure
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.scheduling import host_filter, host_search
from accel.ledger.scheduling.host_search import HostCandidate
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.profiles import Request
from accel.model.scheduling import explanations, planner, ranking
from accel.model.scheduling.explanations import Reason, ReasonTemplate
from accel.model.scheduling.fit import Cause
from accel.model.scheduling.planner import BindRequest
from accel.model.scheduling.ranking import Preference
from accel.model.scheduling.state import GroupRequest

MAX_STATES = 500
MAX_GROUPS = 8
"""That differ. Further ones are not explained."""
MAX_REASONS = 20
MAX_EXAMPLES = 3

BY_ID = deployables.c.id.in_(sa.bindparam("ids"))
PROVIDERS = (
    sa.select(deployables.c.rp_uuid, deployables.c.id, deployables.c.due_at)
    .add_columns(stock.c.likeness, stock.c.closed, stock.c.numa_node, host_filter.HOST_ALIVE)
    .join(stock)
    .where(deployable_store.BY_PROVIDER, stock.c.line == 0)
)
CLOSURES = {
    Closure.DRAINED: explanations.DRAINED,
    Closure.DISABLED: explanations.DISABLED,
    Closure.FAULTY: explanations.FAULTY,
}
# Deployables of one likeness have the same lines, and exactly one that is the first.
SIZE = sa.func.sum(sa.case((stock.c.line == 0, 1), else_=0)).label("size")
SUITS = sa.func.max(sa.case((host_filter.has_offer_hash(stock, "tags"), 1), else_=0)).label("suits")
ALIKE = sa.select(
    stock.c.closed,
    host_filter.HOST_ALIVE.label("alive"),
    SIZE,
    SUITS,
    sa.func.min(stock.c.deployable_id).label("sample"),
).where(host_filter.on_numa_node(stock))
ALIKE = ALIKE.group_by(stock.c.likeness, stock.c.closed, "alive")
ALIKE = ALIKE.order_by(SUITS.desc(), SIZE.desc(), "sample").limit(sa.bindparam("limit"))
ALL = sa.select(SIZE).where(host_filter.on_numa_node(stock))
SUITED = sa.exists().where(
    stock.c.host_id == hosts.c.id,
    host_filter.has_offer_hash(stock, "tags"),
    host_filter.on_numa_node(stock),
)
SILENT = sa.select(sa.func.count().label("size"), sa.func.min(hosts.c.name).label("name"))
SILENT = SILENT.where(~ALIVE, SUITED)


@dataclass(frozen=True)
class GroupExplanation:
    """The fleet as one group finds it."""

    group: int
    room: int
    """On how many deployables it fits."""
    offered: Mapping[str, int]
    """Those, by `explaining.offered`."""
    reasons: Sequence[Reason]


@dataclass(frozen=True)
class ProfileExplanation:
    hosts: Sequence[HostCandidate]
    groups: Sequence[GroupExplanation]
    gave_up: bool


def explain_request(tx: Transaction, wish: BindRequest, limit: int) -> ProfileExplanation:
    """The database counts the deployables in each state, and one of each is examined."""
    only = host_search.requested_host_id(tx, wish)
    wish = host_search.with_default_project(tx, wish)
    search = host_search.HostSearch(tx, wish)
    prospects = search.run(only, limit)[:limit]

    distinct = list(dict.fromkeys(map(tuple, wish.groups)))[:MAX_GROUPS]
    tags = {
        g: host_filter.offer_hashes(host_filter.build_queries(tx, [g[:1]], wish.project))
        for g in distinct
    }
    values = {"node": wish.numa_node, "tags": sorted({t for each in tags.values() for t in each})}
    here = sa.true() if only is None else stock.c.host_id == only
    states = tx.execute(ALIKE.where(here), {**values, "limit": MAX_STATES}).all()
    loaded = deployable_store.load(tx, BY_ID, ids=[state.sample for state in states])
    samples = {account.row.id: account for account in loaded}
    rest = 0
    if len(states) == MAX_STATES:
        rest = (tx.execute(ALL.where(here), values).scalar() or 0) - sum(s.size for s in states)
    states = [state for state in states if state.sample in samples]  # Or it was just forgotten.

    censuses = {}
    for group in distinct:
        room, reasons = _count(group, states, samples, wish.project, for_admin=tx.caller.sees_all)
        if not all(state.alive for state in states):
            silent = SILENT if only is None else SILENT.where(hosts.c.id == only)
            row = tx.execute(silent, {**values, "tags": tags[group]}).one()
            if row.size:
                reasons.append(
                    explanations.format_reason(explanations.SILENT, row.size, "host", [row.name])
                )
        if rest > 0:
            reasons.append(explanations.format_reason(explanations.UNEXAMINED, int(rest), "device"))
        if not room and not reasons:
            reasons = [
                Reason("class", 0, f"no device{_where(wish)} offers {group[0].resource_class}")
            ]
        censuses[group] = room.total(), dict(room), reasons
    groups = enumerate(map(tuple, wish.groups))
    counted = [GroupExplanation(n, *censuses[group]) for n, group in groups if group in censuses]
    return ProfileExplanation(prospects, counted, search.gave_up)


def score_allocations(
    tx: Transaction,
    groups: Sequence[Sequence[Request]],
    allocations: Sequence[Sequence[str]],
    spread: bool,
) -> list[float]:
    """Each allocation names a provider for each group. One that cannot be bound scores 0."""
    providers = list({provider for allocation in allocations for provider in allocation})
    # One deployable speaks for all that are alike. The stock knows nothing of work under way.
    samples: dict[object, int] = {}
    alike = {
        row.rp_uuid: samples.setdefault(row.id if row.due_at else row[3:], row.id)
        for row in tx.execute(PROVIDERS, {"providers": providers})
    }
    found = deployable_store.load(tx, BY_ID, ids=list(samples.values()))
    sites = {account.row.id: account.state() for account in found}

    @functools.cache
    def planned(parts: tuple[tuple[str, int], ...]) -> float | None:
        demands = [
            GroupRequest(group, [name]) for group, (name, _) in zip(groups, parts, strict=True)
        ]
        named = {name: sites[sample] for name, sample in parts}
        chosen = planner.plan_groups(named, demands, Preference(spread))
        return planner.total_cost(chosen) if isinstance(chosen, list) else None

    def cost(allocation: Sequence[str]) -> float | None:
        if not all(alike.get(provider) in sites for provider in allocation):
            return None
        return planned(tuple((str(allocation.index(each)), alike[each]) for each in allocation))

    costs = list(map(cost, allocations))
    best = min((each for each in costs if each is not None), default=0)
    return [0 if each is None else ranking.score(each, best) for each in costs]


def _count(
    group: Sequence[Request],
    states: Sequence[sa.Row[Any]],
    samples: Mapping[int, StoredDeployable],
    project: str | None,
    *,
    for_admin: bool,
) -> tuple[Counter[str], list[Reason]]:
    room: Counter[str] = Counter()
    counts: Counter[ReasonTemplate] = Counter()
    examples: dict[ReasonTemplate, list[str]] = defaultdict(list)
    notes: dict[ReasonTemplate, str] = {}
    for state in states:
        site = samples[state.sample].state()
        site = replace(site, closed=site.deployable.closed).for_project(project)
        refusal = explanations.find_refusal(site, group)
        suits = refusal is None or refusal.cause >= Cause.CLOSED
        if (refusal and refusal.cause is Cause.CLASS) or (suits and not state.alive):
            continue  # The one is no news, and the other is counted by host.
        why = CLOSURES.get(state.closed) if suits else None
        if refusal and not why:
            why = explanations.classify_refusal(site, group, refusal)
            # Cards in one state may differ in the driver's reason, so it is given for one by name.
            if refusal.detail and for_admin:
                notes.setdefault(why, f"; on {samples[state.sample].row.name}, {refusal.detail}")
        if why:
            counts[why] += int(state.size)
            examples[why].append(samples[state.sample].row.name)
        else:
            room[explanations.supply_category(site, group[0])] += int(state.size)
    noun = explanations.device_noun(group[0])
    return room, [
        explanations.format_reason(
            why, count, noun, examples[why][:MAX_EXAMPLES], notes.get(why, "")
        )
        for why, count in counts.most_common(MAX_REASONS)
    ]


def _where(wish: BindRequest) -> str:
    host = f" of {wish.hostname}" if wish.hostname else ""
    return host + ("" if wish.numa_node is None else f" on NUMA node {wish.numa_node}")
