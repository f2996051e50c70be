"""Supply for Kubernetes. Each node's plugin drives its own host's, so no conductor takes part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import demands, hosts
from accel.errors import Conflict, NotFound
from accel.ledger import deployable_store
from accel.ledger.delays import DEMAND_LEASE
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory import profiles
from accel.ledger.inventory.deployables import get_deployable
from accel.ledger.inventory.hosts import get_host
from accel.ledger.supply import nova_offer_index
from accel.ledger.transaction import Ledger, Transaction
from accel.model.hardware import Offer
from accel.model.profiles import ATTACH_TARGET, OFFER_PROFILE_PREFIX, AttachTarget
from accel.model.records import ProfileRecord
from accel.model.scheduling import assignments, fit
from accel.model.scheduling.assignments import KUBERNETES, NOVA, SchedulerAssignment
from accel.model.states import WANTED
from accel.model.supply import kubernetes_policy
from accel.model.supply.kubernetes_policy import (
    ELSEWHERE,
    REFUSED,
    DemandAnswer,
    KubernetesDeployable,
    NodeRequest,
)


@dataclass(frozen=True)
class OfferUnits:
    offer: Offer
    total: int
    free: int


@dataclass(frozen=True)
class DeployableSupply:
    uuid: str
    name: str
    address: str
    product_name: str | None
    numa_node: int | None
    unavailable: str | None
    assignment: SchedulerAssignment
    offers: Sequence[OfferUnits]
    possible: Sequence[OfferUnits]


@dataclass(frozen=True)
class KubernetesSupplyOptions:
    has_placement: bool
    unmanaged_too: bool
    hold: timedelta


class _Changes(Exception):
    """Most statements repeat the last, and need neither a lock nor a write."""


def update_supply(
    ledger: Ledger, hostname: str, said: NodeRequest, terms: KubernetesSupplyOptions
) -> tuple[str, list[DeployableSupply], list[DemandAnswer]]:
    """The agent's name for the host, its deployables, and an answer to each demand."""
    try:
        return ledger.read(_state, hostname, said, terms, writes=False)
    except _Changes:
        return ledger.write(_state, hostname, said, terms, writes=True)


def ensure_offer_profile(ledger: Ledger, deployable: str, name: str) -> ProfileRecord:
    """Every request belongs to a profile, so one that names just an offer gets one made."""
    offer = ledger.read(get_deployable, deployable).state.deployable.offer(name)
    if offer is None:
        raise NotFound(f"offer: deployable {deployable} has no offer {name!r}.")
    title, group = (
        f"{OFFER_PROFILE_PREFIX}{offer.resource_class}",
        {f"resources:{offer.resource_class}": "1"},
    )
    if offer.for_container:  # A move binds by the profile alone.
        title = f"{OFFER_PROFILE_PREFIX}container-{offer.resource_class}"
        group[ATTACH_TARGET] = AttachTarget.CONTAINER
    title = title[:255]
    try:
        return ledger.read(profiles.get, title)
    except NotFound:
        try:
            about = "Made by accel for bindings that name an offer."
            return ledger.write(profiles.create, title, [group], about)
        except Conflict:
            return ledger.read(profiles.get, title)


def _state(
    tx: Transaction,
    hostname: str,
    said: NodeRequest,
    terms: KubernetesSupplyOptions,
    *,
    writes: bool,
) -> tuple[str, list[DeployableSupply], list[DemandAnswer]]:
    record = get_host(tx, hostname)
    host = record.id
    if writes:
        tx.lock_hosts([host])
    keys = [each.key for each in said.demands]
    query = sa.select(demands).where((demands.c.host_id == host) | demands.c.name.in_(keys))
    rows = tx.execute(query.order_by(demands.c.id).with_for_update() if writes else query).all()
    lost = {row.name for row in rows if row.host_id != host and row.expires_at > tx.now}
    held = {row.name: row for row in rows if row.host_id == host}
    # Those that the host has taken on come first, or a newcomer would have their units.
    own = sorted((d for d in said.demands if d.key not in lost), key=lambda d: d.key not in held)

    found = {account.row.uuid: account for account in deployable_store.load(tx, hosts.c.id == host)}
    parts = {uuid: _part(account, terms) for uuid, account in found.items()}
    listings, answers = kubernetes_policy.assign_deployables(
        parts, replace(said, demands=own), tx.now, terms.hold
    )
    won = {answer.key for answer in answers if answer.state != REFUSED}
    fresh = {
        name for name in won & held.keys() if held[name].expires_at > tx.now + DEMAND_LEASE / 2
    }
    gone = [row.id for row in rows if row.name not in lost | fresh]
    changed = {uuid: new for uuid, new in listings.items() if new != found[uuid].assignment}
    if (changed or gone or won - fresh) and not writes:
        raise _Changes
    for uuid, new in changed.items():
        found[uuid].set_assignment(new)
    if gone:
        tx.execute(demands.delete().where(demands.c.id.in_(gone)))
    for name in sorted(won - fresh):
        # The name is unique, so of the hosts that race for it all but one start over.
        tx.execute(
            demands.insert(), {"name": name, "host_id": host, "expires_at": tx.now + DEMAND_LEASE}
        )
    by_key = {answer.key: answer for answer in answers}
    return (
        record.name,
        [_supplied(account) for account in found.values()],
        [by_key.get(key) or DemandAnswer(key, ELSEWHERE) for key in keys],
    )


def _part(account: StoredDeployable, terms: KubernetesSupplyOptions) -> KubernetesDeployable:
    site = account.state().for_schedulers()
    novas = any(van.by_nova and van.state in WANTED for van in account.vans.values())
    if not terms.has_placement:
        if site.assignment.scheduler == NOVA:  # From when the site had Placement.
            site = replace(site, assignment=SchedulerAssignment(serial=site.assignment.serial + 1))
        return KubernetesDeployable(site, off_limits=novas)
    usable = bool(
        nova_offer_index.state_for_nova(account, terms.unmanaged_too)[0].deployable.offers
    )
    known = account.publication
    # Until the conductor has looked, its provider may show what Cyborg left there.
    unseen = usable and known.shown is None and site.assignment.scheduler is None
    return KubernetesDeployable(
        site, nova_can_use=usable and not known.absent, off_limits=novas or unseen
    )


def _supplied(account: StoredDeployable) -> DeployableSupply:
    site, row = account.state().for_schedulers(), account.row
    shape, ours = site.deployable, site.assignment.scheduler == KUBERNETES

    def on_offer(offer: Offer) -> OfferUnits:
        held = sum(
            (van.request.scheduler, van.unit.place.offer) == (KUBERNETES, offer.name)
            for van in account.vans.values()
            if van.state in WANTED
        )
        free = kubernetes_policy.free_units_for_pods(site, offer)
        return OfferUnits(offer, held + free, free)

    def possible(offer: Offer) -> OfferUnits:
        total = 1 if offer.one_owner else fit.total_units(shape, offer)
        return OfferUnits(offer, total, kubernetes_policy.free_units_for_pods(site, offer))

    return DeployableSupply(
        uuid=row.uuid,
        name=row.name,
        address=row.address,
        product_name=row.product_name,
        numa_node=row.numa_node,
        unavailable=site.closed,
        assignment=site.assignment,
        offers=[
            on_offer(o)
            for o in assignments.offered_together(shape.offers, site.assignment.offer)
            if ours
        ],
        possible=[possible(offer) for offer in assignments.offerable_types(shape.offers)],
    )
