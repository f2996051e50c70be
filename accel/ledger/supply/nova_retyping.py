"""Supply for Nova: what it asks for, and the changes of type that follow."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, fetches, functions, profiles, vans
from accel.errors import Invalid
from accel.ledger import clock_jumps, delays, deployable_store
from accel.ledger.scheduling import host_search
from accel.ledger.supply import nova_offer_index
from accel.ledger.transaction import Transaction
from accel.model.profiles import OFFER_PROFILE_PREFIX, Request, parse_groups
from accel.model.scheduling.assignments import NOVA
from accel.model.scheduling.planner import BindRequest
from accel.model.states import VanState
from accel.model.supply import nova_policy, placement_inventory
from accel.model.supply.nova_policy import SupplyOptions, TypeDemand
from accel.model.supply.nova_requests import NovaRequest, OfferSets

# Any tenant can make Nova fetch.
MAX_PENDING = 64
MAX_BINDS = 2000
HOSTS_TO_TRY = 8
FUNCTION_RETENTION = timedelta(days=30)

NEWS = sa.select(
    sa.select(sa.func.count()).select_from(profiles).label("number"),
    sa.select(sa.func.max(profiles.c.id)).label("newest"),
    sa.select(sa.func.max(fetches.c.id)).label("last"),
    sa.select(sa.func.min(fetches.c.expires_at)).label("expiry"),
    sa.exists().where(~fetches.c.answered).label("awaited"),
)


@dataclass(frozen=True)
class DemandVersion:
    profiles: tuple[int, int | None]
    """Differs whenever the profiles do."""
    last_request: int | None
    urgent: bool
    """A fetch is waiting, or has expired."""


@dataclass
class RetypeDecision:
    changes: dict[int, tuple[int, str | None]] = field(default_factory=dict)
    """By deployable: the serial of the listing that was seen, and the type or None."""
    answered: list[int] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    bound: dict[int, str] = field(default_factory=dict)
    """The instance that each of these fetches turned out to be for."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


def read_demand_version(tx: Transaction) -> DemandVersion:
    row = tx.execute(NEWS).one()
    expired = row.expiry and row.expiry <= tx.now
    return DemandVersion((row.number, row.newest), row.last, bool(row.awaited or expired))


def list_profile_requests(tx: Transaction) -> list[NovaRequest]:
    """What the profiles ask for. A region needs no policy, as it is open to every function."""
    theirs = ~profiles.c.name.startswith(OFFER_PROFILE_PREFIX)
    found: list[NovaRequest | None] = []
    for groups in tx.execute(sa.select(profiles.c.groups).where(theirs)).scalars():
        try:
            found += [
                NovaRequest.from_group(group) for group in parse_groups(groups) if not group.image
            ]
        except Invalid:  # Stored under laxer rules.
            continue
    return sorted(set(filter(None, found)), key=repr)


def choose_common_host(
    tx: Transaction, profile_name: str, wants: Sequence[NovaRequest]
) -> int | None:
    """A host on which Nova could be offered all these groups, if possible one not yet chosen."""
    wish = BindRequest(profile_name, [[want.request] * want.amount for want in wants])
    pending = sa.select(fetches.c.want).where(fetches.c.instance_uuid.is_(None))
    chosen = Counter(codec.load(NovaRequest, each).host for each in tx.execute(pending).scalars())
    usable = []
    for found in host_search.HostSearch(tx, wish).run(None, HOSTS_TO_TRY):
        listed = {each.row.name for each in found.deployables if each.row.listed_as is not None}
        if listed.issuperset(choice.deployable for choice in found.plans):
            usable.append(found.host)
    return min(usable, key=chosen.__getitem__, default=None)


def add_pending_requests(
    tx: Transaction, wants: Sequence[NovaRequest], menus: OfferSets, wait: timedelta
) -> list[int]:
    """Nova is about to schedule these. Returns the fetches that are not yet provided for."""
    short = []
    for want in wants:
        need, name = (
            TypeDemand(want.serving_types(menus), want.amount, host=want.host),
            _digest(want),
        )
        same = (fetches.c.digest == name) & (fetches.c.expires_at > tx.now)
        ahead = sa.select(sa.func.count()).where(same, fetches.c.instance_uuid.is_(None))
        before = tx.execute(ahead).scalar_one()
        if before >= MAX_PENDING:
            continue
        theirs = {digest: menus[digest] for digest, _ in need.offers}
        rows = _sample(tx, theirs if want.host is None else {}, [need]).values()
        enough = _published(need, [row for row in rows if row.menu in theirs], menus) > before
        row = {"digest": name, "want": codec.dump(want), "answered": enough}
        times = {"created_at": tx.now, "expires_at": tx.now + wait + delays.NOVA_SCHEDULING_TIME}
        made = tx.execute(fetches.insert(), row | times).inserted_primary_key
        short += [made[0]] if made and not enough else []
    return short


def are_answered(tx: Transaction, ids: Sequence[int]) -> bool:
    query = sa.select(fetches.c.id).where(fetches.c.id.in_(ids), ~fetches.c.answered)
    return tx.execute(query.limit(1)).first() is None


def decide_types(
    tx: Transaction, wants: Sequence[NovaRequest], settings: SupplyOptions
) -> RetypeDecision:
    menus, rows = (
        nova_offer_index.list_offer_sets(tx),
        tx.execute(sa.select(fetches).order_by(fetches.c.id)).all(),
    )
    decision = RetypeDecision(dropped=[row.id for row in rows if row.expires_at <= tx.now])
    waiting = _unbound(tx, [row for row in rows if row.expires_at > tx.now], decision)
    lately = tx.now - timedelta(seconds=settings.drain_time)
    bound = (row for row in rows if row.instance_uuid or row.id in decision.bound)
    recent = Counter(row.digest for row in bound if row.created_at > lately)
    needs = {
        want: TypeDemand(
            want.serving_types(menus),
            want.amount,
            len(waiting.get(want, ())),
            recent[_digest(want)],
            want.host,
        )
        for want in dict.fromkeys([*wants, *waiting])
        if want.may_need_retype(menus)
    }
    sampled = {n: row for n, row in _sample(tx, menus, needs.values()).items() if row.menu in menus}
    cards = [nova_offer_index.to_nova_deployable(row, menus[row.menu]) for row in sampled.values()]
    plan = nova_policy.plan_types(cards, list(dict.fromkeys(needs.values())), settings)
    for number, offer in plan.changes.items():
        decision.changes[number] = nova_offer_index.assignment_of(sampled[number]).serial, offer

    patient = settings.supply_wait > settings.drain_time
    soon = [card for card in plan.expected if patient or not card.retyping]
    for want, theirs in waiting.items():
        need = needs.get(want, TypeDemand(()))
        now = _published(need, [r for r in sampled.values() if r.id not in plan.changes], menus)
        coming = sum(map(need.requests_served_by, soon))
        for place, row in enumerate(theirs):
            if not row.answered and not now <= place < coming:
                # One that Nova will find no host for must not hold a card against the others.
                (decision.answered if place < now else decision.dropped).append(row.id)
    return decision


def apply_decision(tx: Transaction, decision: RetypeDecision, *, unmanaged_too: bool) -> None:
    """A move is dropped if a bind or another conductor was quicker."""
    chosen = deployables.c.id.in_(decision.changes)
    for account in deployable_store.lock(tx, chosen) if decision.changes else ():
        (serial, offer), before = decision.changes[account.row.id], account.assignment
        site, _ = nova_offer_index.state_for_nova(account, unmanaged_too)
        if before.serial == serial and nova_offer_index.index_columns(tx, site)["idle"]:
            if offer and before.scheduler is None and site.deployable.offer(offer):
                account.set_assignment(before.open_to(NOVA, offer))
            elif offer is None and before.scheduler == NOVA:
                account.set_assignment(before.start_retype())
        values = nova_offer_index.index_columns(
            tx, nova_offer_index.state_for_nova(account, unmanaged_too)[0]
        )
        if account.assignment != before:
            values["provider_generation"] = None
        tx.execute(deployables.update().where(deployables.c.id == account.row.id), values)
    for number, instance in decision.bound.items():
        seen = {"instance_uuid": instance, "answered": True}
        tx.execute(fetches.update().where(fetches.c.id == number), seen)
    if decision.answered:
        tx.execute(fetches.update().where(fetches.c.id.in_(decision.answered)), {"answered": True})
    if decision.dropped:
        tx.execute(fetches.delete().where(fetches.c.id.in_(decision.dropped)))


def list_functions(tx: Transaction) -> placement_inventory.FunctionRequests:
    rows = tx.execute(sa.select(functions).order_by(functions.c.name))
    return {row.name: codec.load(Request, row.request) for row in rows}


def add_functions(tx: Transaction, asked: Mapping[str, Request], wait: timedelta) -> bool:
    """Whether one is so new that regions may not show it yet."""
    named = functions.c.name.in_(asked)
    since = {row.name: row.created_at for row in tx.execute(sa.select(functions).where(named))}
    tx.execute(functions.update().where(named), {"asked_at": tx.now})
    new = sorted(asked.keys() - since.keys())
    for name in new:
        row = {"name": name, "request": codec.dump(asked[name])}
        tx.execute(functions.insert(), {**row, "created_at": tx.now, "asked_at": tx.now})
    if new:
        _outdate_regions(tx)
    return bool(new) or any(abs(tx.now - each) < wait for each in since.values())


def regions_are_published(tx: Transaction, menus: OfferSets) -> bool:
    row = deployables.c
    behind = (
        row.menu.in_(_regions(menus))
        & row.listed_as.is_not(None)
        & row.provider_generation.is_(None)
    )
    return tx.execute(sa.select(row.id).where(behind).limit(1)).first() is None


def expire_functions(tx: Transaction) -> None:
    """Those that Nova no longer asks for."""
    unused = functions.c.asked_at < clock_jumps.cutoff(tx, FUNCTION_RETENTION)
    if tx.execute(functions.delete().where(unused)).rowcount:
        _outdate_regions(tx)


def _outdate_regions(tx: Transaction) -> None:
    row = deployables.c
    first_time = row.menu.is_(None) & row.publish_at.is_not(None)
    change = deployables.update().where(
        row.menu.in_(_regions(nova_offer_index.list_offer_sets(tx))) | first_time
    )
    tx.execute(change.values(provider_generation=None, **deployable_store.publish_values(tx)))


def _regions(menus: OfferSets) -> list[str]:
    return [digest for digest, menu in menus.items() if menu.is_region]


def _sample(
    tx: Transaction, menus: OfferSets, needs: Collection[TypeDemand]
) -> dict[int, sa.Row[Any]]:
    asked = {offer for need in needs for offer in need.offers}
    named = nova_offer_index.rows_on_hosts(
        tx, {need.host for need in needs if need.host is not None}
    )
    return {row.id: row for row in (*nova_offer_index.sample_rows(tx, menus, asked), *named)}


def _published(need: TypeDemand, rows: Sequence[sa.Row[Any]], menus: OfferSets) -> int:
    shown = (row for row in rows if row.provider_generation is not None)
    return sum(
        need.requests_served_by(nova_offer_index.to_nova_deployable(row, menus[row.menu]))
        for row in shown
    )


def _unbound(
    tx: Transaction, rows: Sequence[sa.Row[Any]], decision: RetypeDecision
) -> dict[NovaRequest, list[sa.Row[Any]]]:
    """A fetch names no server, so each bind is taken to end the oldest fetch like it."""
    waiting: dict[NovaRequest, list[sa.Row[Any]]] = defaultdict(list)
    if not rows:
        return waiting
    # One that a wrong clock has dated ahead would answer every fetch until then.
    lately = vans.c.created_at.between(min(r.created_at for r in rows), tx.now + clock_jumps.MARGIN)
    since = vans.c.state.in_(VanState) & lately  # Naming every state lets the index serve.
    query = sa.select(vans.c.request, vans.c.instance_uuid, vans.c.created_at)
    units: dict[Request, Counter[str]] = defaultdict(Counter)
    when = {}
    for van in tx.execute(query.where(since, vans.c.by_nova).order_by(vans.c.id).limit(MAX_BINDS)):
        units[NovaRequest.normalize(codec.load(Request, van.request))][van.instance_uuid] += 1
        when[van.instance_uuid] = van.created_at
    for row in sorted(rows, key=lambda row: row.instance_uuid is None):
        want = codec.load(NovaRequest, row.want)
        left = +units[want.request]
        instance = row.instance_uuid or next((i for i in left if when[i] >= row.created_at), None)
        if instance is None:
            waiting[want].append(row)
            continue
        units[want.request][instance] -= want.amount
        if row.instance_uuid is None:
            decision.bound[row.id] = instance
    return waiting


def _digest(want: NovaRequest) -> str:
    return hashlib.sha256(codec.to_json(want)).hexdigest()[:32]
