"""Answers `accel explain`: where a profile would go. Nothing is claimed."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from accel.db.tables import capacity_rows, deployables, hosts
from accel.errors import OverQuota, Refused
from accel.ledger import deployable_store
from accel.ledger.availability import Closure
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.projects import quota_check
from accel.ledger.scheduling import host_filter, host_search, quota_search
from accel.ledger.scheduling.host_search import HostCandidate
from accel.ledger.transaction import ALIVE, Transaction
from accel.model.profiles import Request
from accel.model.scheduling import explanations
from accel.model.scheduling.explanations import Reason, ReasonTemplate, format_reason
from accel.model.scheduling.fit import Cause
from accel.model.scheduling.planner import BindRequest

MAX_BUCKETS = 500
"""A bucket is all the deployables in one state. Those in further buckets are only counted."""
MAX_GROUPS = 8
"""The distinct groups that are explained."""
MAX_REASONS = 20
MAX_EXAMPLES = 3

_CLOSURE_REASONS = {
    Closure.DRAINED: explanations.DRAINED,
    Closure.DISABLED: explanations.DISABLED,
    Closure.FAULTY: explanations.FAULTY,
    Closure.HELD_BACK: explanations.HELD_BACK,
}

_BY_ID = deployables.c.id.in_(sa.bindparam("ids"))
_IS_FIRST_ROW = capacity_rows.c.ordinal == 0
_ON_NODE = host_filter.on_numa_node(capacity_rows)
_HAS_OFFER = host_filter.has_offer_hash(capacity_rows, "hashes")
# Each deployable has exactly one first row, so this counts deployables.
_SIZE = sa.func.sum(sa.case((_IS_FIRST_ROW, 1), else_=0)).label("size")
_SUITS = sa.func.max(sa.case((_HAS_OFFER, 1), else_=0)).label("suits")
_BUCKETS = (
    sa.select(
        capacity_rows.c.closed,
        host_filter.HOST_ALIVE.label("alive"),
        _SIZE,
        _SUITS,
        sa.func.min(capacity_rows.c.deployable_id).label("sample"),
    )
    .where(_ON_NODE)
    .group_by(capacity_rows.c.state_hash, capacity_rows.c.closed, "alive")
    .order_by(_SUITS.desc(), _SIZE.desc(), "sample")
    .limit(sa.bindparam("limit"))
)
_DEPLOYABLE_COUNT = sa.select(_SIZE).where(_ON_NODE)
_SILENT_HOSTS = sa.select(
    sa.func.count().label("size"), sa.func.min(hosts.c.name).label("name")
).where(~ALIVE, sa.exists().where(capacity_rows.c.host_id == hosts.c.id, _HAS_OFFER, _ON_NODE))


@dataclass(frozen=True)
class GroupExplanation:
    """On how many deployables one group fits, and why it does not fit on the others."""

    group: int
    """Its index in the stored profile. Its copies are not listed."""
    room: int
    """The number of deployables on which it fits."""
    offered: Mapping[str, int]
    """That number, split by `explanations.supply_category`."""
    reasons: Sequence[Reason]


@dataclass(frozen=True)
class ProfileExplanation:
    hosts: Sequence[HostCandidate]
    groups: Sequence[GroupExplanation]
    gave_up: bool
    host_reasons: Sequence[str] = ()
    """What the hosts lack though they have the units, each to follow "no host"."""
    over_quota: str = ""
    """The refusal, if the project's quota is in the way. There are then no hosts."""


def explain_request(tx: Transaction, request: BindRequest, limit: int) -> ProfileExplanation:
    """Return the best `limit` hosts for a request, and what keeps each group off the rest.

    The database counts the deployables in each state, and one of each is examined.
    """
    only_host = host_search.requested_host_id(tx, request)
    request = host_search.with_default_project(tx, request)
    request, over_quota = _narrow_to_quota(tx, request, only_host)
    search = host_search.HostSearch(tx, request)
    best_hosts = [] if over_quota else search.run(only_host, limit)[:limit]

    groups = [tuple(group) for group in request.groups]
    hashes = {
        group: host_filter.offer_hashes(host_filter.build_queries(tx, [group[:1]], request.project))
        for group in list(dict.fromkeys(groups))[:MAX_GROUPS]
    }
    values = {"node": request.numa_node, "hashes": sorted(set().union(*hashes.values()))}
    buckets, unexamined = _read_buckets(tx, only_host, values)
    loaded = deployable_store.load(tx, _BY_ID, ids=[bucket.sample for bucket in buckets])
    samples = {each.row.id: each for each in loaded}
    # A sample that is missing has only just been forgotten.
    buckets = [bucket for bucket in buckets if bucket.sample in samples]

    results = {}
    for group in hashes:
        room, reasons = _examine_buckets(
            group, buckets, samples, request.project, for_admin=tx.caller.sees_all
        )
        if not all(bucket.alive for bucket in buckets):
            reasons += _silent_host_reasons(tx, only_host, {**values, "hashes": hashes[group]})
        if unexamined > 0:
            reasons.append(format_reason(explanations.UNEXAMINED, unexamined, "device"))
        if not room and not reasons:
            message = f"no device{_describe_scope(request)} offers {group[0].resource_class}"
            reasons = [Reason("class", 0, message)]
        results[group] = room.total(), dict(room), reasons
    stored = dict(zip(request.group_numbers or range(len(groups)), groups, strict=True))
    explained = [GroupExplanation(n, *results[g]) for n, g in stored.items() if g in results]
    return ProfileExplanation(
        best_hosts, explained, search.gave_up, search.host_reasons, over_quota
    )


def _narrow_to_quota(
    tx: Transaction, request: BindRequest, only_host: int | None
) -> tuple[BindRequest, str]:
    """Return the request as a bind would plan it, and the quota's refusal if there would be one."""
    try:
        if allowance := quota_check.find_allowance(tx, request.project):
            request, _ = quota_search.rank_hosts(tx, request, only_host, allowance)
    except OverQuota as error:
        return request, str(error).removesuffix(".")
    except Refused:
        pass  # It has no room, whatever the quota.
    return request, ""


def _read_buckets(
    tx: Transaction, only_host: int | None, values: Mapping[str, object]
) -> tuple[Sequence[sa.Row[Any]], int]:
    """Return a row for each state that deployables are in, and the number in further states."""
    in_scope = sa.true() if only_host is None else capacity_rows.c.host_id == only_host
    buckets = tx.execute(_BUCKETS.where(in_scope), {**values, "limit": MAX_BUCKETS}).all()
    if len(buckets) < MAX_BUCKETS:
        return buckets, 0
    total = tx.execute(_DEPLOYABLE_COUNT.where(in_scope), values).scalar() or 0
    return buckets, int(total - sum(bucket.size for bucket in buckets))


def _silent_host_reasons(
    tx: Transaction, only_host: int | None, values: Mapping[str, object]
) -> list[Reason]:
    """Return a reason that counts the silent hosts with a suitable offer, if there are any."""
    query = _SILENT_HOSTS if only_host is None else _SILENT_HOSTS.where(hosts.c.id == only_host)
    row = tx.execute(query, values).one()
    return [format_reason(explanations.SILENT, row.size, "host", [row.name])] if row.size else []


def _examine_buckets(
    group: Sequence[Request],
    buckets: Sequence[sa.Row[Any]],
    samples: Mapping[int, StoredDeployable],
    project: str | None,
    *,
    for_admin: bool,
) -> tuple[Counter[str], list[Reason]]:
    """Count the deployables that a group fits, by supply category, and say why the rest refuse."""
    room: Counter[str] = Counter()
    counts: Counter[ReasonTemplate] = Counter()
    examples: dict[ReasonTemplate, list[str]] = defaultdict(list)
    notes: dict[ReasonTemplate, str] = {}
    for bucket in buckets:
        sample = samples[bucket.sample]
        # The bucket says whether the device or host is closed, in terms that hold for all of it.
        state = sample.state()
        state = replace(state, closed=state.deployable.closed).for_project(project)
        refusal = explanations.find_refusal(state, group)
        if refusal and refusal.cause is Cause.CLASS:
            continue  # Devices of other classes are not listed.
        has_offer = refusal is None or refusal.cause >= Cause.CLOSED
        if has_offer and not bucket.alive:
            continue  # These are counted by host.
        template = _CLOSURE_REASONS.get(bucket.closed) if has_offer else None
        if refusal and not template:
            template = explanations.classify_refusal(state, group, refusal)
            # Cards in one state may differ in the driver's reason, so it is given for one by name.
            if refusal.detail and for_admin:
                notes.setdefault(template, f"; on {sample.row.name}, {refusal.detail}")
        if template:
            counts[template] += int(bucket.size)
            examples[template].append(sample.row.name)
        else:
            room[explanations.supply_category(state, group[0])] += int(bucket.size)
    noun = explanations.device_noun(group[0])
    return room, [
        format_reason(each, count, noun, examples[each][:MAX_EXAMPLES], notes.get(each, ""))
        for each, count in counts.most_common(MAX_REASONS)
    ]


def _describe_scope(request: BindRequest) -> str:
    """Return words such as " of HOST on NUMA node 0" for where the request must go."""
    host = f" of {request.hostname}" if request.hostname else ""
    node = "" if request.numa_node is None else f" on NUMA node {request.numa_node}"
    return host + node
