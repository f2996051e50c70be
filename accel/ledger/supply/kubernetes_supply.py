"""Offers a host's deployables to Kubernetes, on each call of that node's plugin.

`accel.model.supply.kubernetes_policy` decides, and no conductor takes part. Each demand is leased
to one host, so that several nodes do not all change a card for the same pod.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import sqlalchemy as sa

from accel.db.tables import demands, deployables, hosts
from accel.errors import Conflict, Invalid, NotFound
from accel.ledger import deployable_store
from accel.ledger.delays import DEMAND_LEASE
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.inventory import profiles
from accel.ledger.inventory.deployables import get_deployable
from accel.ledger.inventory.hosts import get_host
from accel.ledger.supply import nova_offer_index
from accel.ledger.transaction import Ledger, Transaction
from accel.model import topology
from accel.model.hardware import Offer
from accel.model.profiles import ATTACH_TARGET, OFFER_PROFILE_PREFIX, AttachTarget
from accel.model.records import ProfileRecord
from accel.model.scheduling import assignments, fit, matching
from accel.model.scheduling.assignments import KUBERNETES, NOVA, RecallState, SchedulerAssignment
from accel.model.states import WANTED
from accel.model.supply import kubernetes_policy
from accel.model.supply.kubernetes_policy import (
    DemandAnswer,
    DemandState,
    KubernetesDeployable,
    NodeRequest,
)
from accel.model.topology import Island, Location


@dataclass(frozen=True)
class OfferUnits:
    """An offer, with the number of its units that Kubernetes can have in all and now."""

    offer: Offer
    total: int
    free: int


@dataclass(frozen=True)
class DeployableSupply:
    """A deployable as a node's plugin sees it."""

    uuid: str
    name: str
    address: str
    product_name: str | None
    numa_node: int | None
    location: Location
    islands: Sequence[Island]
    """Those that its device is in."""
    unavailable: str | None
    held_back: bool
    assignment: SchedulerAssignment
    offers: Sequence[OfferUnits]
    """What it offers to Kubernetes now."""
    possible: Sequence[OfferUnits]
    """The types that a demand could ask it for."""


@dataclass(frozen=True)
class KubernetesSupplyOptions:
    has_placement: bool
    include_unmanaged: bool
    hold: timedelta
    """For how long Kubernetes keeps an idle deployable that Nova could use."""


class _NeedsWrite(Exception):
    """A read-only attempt found something to change."""


def update_supply(
    ledger: Ledger, hostname: str, request: NodeRequest, options: KubernetesSupplyOptions
) -> tuple[str, list[DeployableSupply], list[DemandAnswer]]:
    """Apply a node's demands to its host's scheduler assignments.

    Return the agent's name for the host, its deployables, and an answer to each demand.
    """
    try:
        # Most requests repeat the last, and need neither a lock nor a write.
        return ledger.read(_apply_request, hostname, request, options, may_write=False)
    except _NeedsWrite:
        return ledger.write(_apply_request, hostname, request, options, may_write=True)


def ensure_offer_profile(ledger: Ledger, deployable: str, name: str) -> ProfileRecord:
    """Return the built-in profile for one unit of a deployable's offer, creating it if need be.

    Every ARQ belongs to a profile, also in a binding that names just an offer.
    """
    offer = ledger.read(get_deployable, deployable).state.deployable.offer(name)
    if offer is None:
        raise NotFound(f"offer: deployable {deployable} has no offer {name!r}.")
    title = f"{OFFER_PROFILE_PREFIX}{offer.resource_class}"
    group = {f"resources:{offer.resource_class}": "1"}
    if offer.for_container:  # The profile must say so, because a move binds by the profile alone.
        title = f"{OFFER_PROFILE_PREFIX}container-{offer.resource_class}"
        group[ATTACH_TARGET] = AttachTarget.CONTAINER
    title = title[:255]
    try:
        return ledger.read(profiles.get, title)
    except NotFound:
        try:
            description = "Made by accel for bindings that name an offer."
            return ledger.write(profiles.create, title, [group], description)
        except Conflict:
            return ledger.read(profiles.get, title)


def require_whole_cards(tx: Transaction, uuids: Sequence[str], offer: str) -> None:
    """Raise unless the deployables are distinct, on one host, and each is one unit of the offer."""
    found = {d.row.uuid: d for d in deployable_store.load(tx, deployables.c.uuid.in_(uuids))}
    for uuid in uuids:
        field = "deployable_uuid" if uuid == uuids[0] else "more_deployable_uuids"
        if uuid not in found:
            raise NotFound(f"{field}: there is no deployable {uuid}.")
        if uuids.count(uuid) > 1:
            raise Invalid(f"more_deployable_uuids: {uuid} is named twice.")
        if found[uuid].row.host_id != found[uuids[0]].row.host_id:
            raise Invalid(f"{field}: {uuid} is not on the host of deployable_uuid.")
        named = found[uuid].spec.offer(offer)
        if named and not matching.is_whole_card(named):
            raise Invalid(f"more_deployable_uuids: {offer} is not a whole card; bind each apart.")


def _apply_request(
    tx: Transaction,
    hostname: str,
    request: NodeRequest,
    options: KubernetesSupplyOptions,
    *,
    may_write: bool,
) -> tuple[str, list[DeployableSupply], list[DemandAnswer]]:
    """Run the policy for a host and lease its demands. A forbidden write raises _NeedsWrite."""
    host = get_host(tx, hostname)
    keys = [each.key for each in request.demands]
    query = sa.select(demands).where((demands.c.host_id == host.id) | demands.c.name.in_(keys))
    if may_write:
        tx.lock_hosts([host.id])
        query = query.order_by(demands.c.id).with_for_update()
    leases = tx.execute(query).all()
    elsewhere = {row.name for row in leases if row.host_id != host.id and row.expires_at > tx.now}
    expiries = {row.name: row.expires_at for row in leases if row.host_id == host.id}
    ours = [each for each in request.demands if each.key not in elsewhere]
    # Those that the host has already leased come first, or a newcomer would have their units.
    ours.sort(key=lambda each: each.key not in expiries)

    found = {each.row.uuid: each for each in deployable_store.load(tx, hosts.c.id == host.id)}
    inputs = {uuid: _to_policy_input(each, options) for uuid, each in found.items()}
    decided, answers = kubernetes_policy.assign_deployables(
        inputs, replace(request, demands=ours), tx.now, options.hold
    )
    changed = {uuid: new for uuid, new in decided.items() if new != found[uuid].assignment}
    accepted = {answer.key for answer in answers if answer.state is not DemandState.REFUSED}
    # A lease is renewed once half of it has passed.
    kept = {key for key in accepted & expiries.keys() if expiries[key] > tx.now + DEMAND_LEASE / 2}
    to_delete = [row.id for row in leases if row.name not in elsewhere | kept]
    to_lease = sorted(accepted - kept)
    if (changed or to_delete or to_lease) and not may_write:
        raise _NeedsWrite
    for uuid, new in changed.items():
        found[uuid].set_assignment(new)
    if to_delete:
        tx.execute(demands.delete().where(demands.c.id.in_(to_delete)))
    for key in to_lease:
        # The name is unique, so of the hosts that race for it all but one start over.
        lease = {"name": key, "host_id": host.id, "expires_at": tx.now + DEMAND_LEASE}
        tx.execute(demands.insert(), lease)
    by_key = {answer.key: answer for answer in answers}
    islands = topology.islands(each.state.location for each in inputs.values())
    return (
        host.name,
        [_describe_supply(each, islands) for each in found.values()],
        [by_key.get(key) or DemandAnswer(key, DemandState.ELSEWHERE) for key in keys],
    )


def _to_policy_input(
    deployable: StoredDeployable, options: KubernetesSupplyOptions
) -> KubernetesDeployable:
    """Return a deployable as the policy sees it, with what Nova has or could have of it."""
    state = deployable.state().for_schedulers()
    held_by_nova = any(van.by_nova and van.state in WANTED for van in deployable.vans.values())
    if not options.has_placement:
        if state.assignment.scheduler == NOVA:  # Left from when Placement was configured.
            blank = SchedulerAssignment(serial=state.assignment.serial + 1)
            state = replace(state, assignment=blank)
        return KubernetesDeployable(state, off_limits=held_by_nova)
    nova_state, _ = nova_offer_index.state_for_nova(deployable, options.include_unmanaged)
    usable = bool(nova_state.deployable.offers)
    publication = deployable.publication
    # Until the conductor has looked, its provider may show what Cyborg left there.
    unpublished = usable and publication.shown is None and state.assignment.scheduler is None
    return KubernetesDeployable(
        state,
        nova_can_use=usable and not publication.absent,
        off_limits=held_by_nova or unpublished,
    )


def _describe_supply(deployable: StoredDeployable, islands: Sequence[Island]) -> DeployableSupply:
    """Return what a deployable offers to Kubernetes now, and what it could offer."""
    state, row = deployable.state().for_schedulers(), deployable.row
    spec = state.deployable

    def free_units(offer: Offer) -> int:
        return 0 if state.held_back else kubernetes_policy.free_units_for_pods(state, offer)

    def units_on_offer(offer: Offer) -> OfferUnits:
        held = sum(
            (van.request.scheduler, van.unit.place.offer) == (KUBERNETES, offer.name)
            for van in deployable.vans.values()
            if van.state in WANTED
        )
        free = free_units(offer)
        return OfferUnits(offer, held + free, free)

    def units_possible(offer: Offer) -> OfferUnits:
        total = 1 if offer.one_owner else fit.total_units(spec, offer)
        return OfferUnits(offer, total, free_units(offer))

    assignment = state.assignment
    if state.held_back and assignment.recall_state is RecallState.WITHDRAWN:
        # The hold keeps it hidden. A node lists every claim at each poll while a card is draining.
        assignment = replace(assignment, recall=None)
    offered = []
    if state.assignment.scheduler == KUBERNETES:
        offered = assignments.offered_together(spec.offers, state.assignment.offer)
    return DeployableSupply(
        uuid=row.uuid,
        name=row.name,
        address=row.address,
        product_name=row.product_name,
        numa_node=row.numa_node,
        location=state.location,
        islands=[each for each in islands if row.address in each.members],
        # A card that is held back only has no free units: those that pods have stay healthy.
        unavailable=replace(deployable.state(), held_back=None).for_schedulers().closed,
        held_back=state.held_back is not None,
        assignment=assignment,
        offers=[units_on_offer(offer) for offer in offered],
        possible=[units_possible(offer) for offer in assignments.offerable_types(spec.offers)],
    )
