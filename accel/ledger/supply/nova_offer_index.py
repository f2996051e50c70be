"""The index of what each deployable offers to Nova, from which Nova's policy draws a sample.

It is five columns of `deployables`, and the table `offer_sets`. It is apart from the capacity
index because it holds something else, and is written at another time. It leaves out the offers
that Nova cannot use, which depends on the conductor's options and on Nova's version. And a
conductor writes it as it publishes, so it follows what Placement shows and costs a bind nothing.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, devices, offer_sets
from accel.ledger import deployable_store
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.transaction import Condition, Transaction
from accel.model.scheduling import assignments, fit
from accel.model.scheduling.assignments import KUBERNETES, NOVA, SchedulerAssignment
from accel.model.scheduling.state import DeployableState
from accel.model.supply import nova_mdev_support, placement_inventory
from accel.model.supply.nova_policy import NovaDeployable, TypeDemand, TypeKey
from accel.model.supply.nova_requests import OfferSet, OfferSets

SAMPLE_SIZE = 32
NO_TYPE = ""
"""The `offered_type` of a deployable that is blank or being retyped, but could go to Nova."""
MAX_FREE_PART = 255
"""The length of the column `free_part`."""

_ROWS = sa.select(
    *deployables.c["id", "offer_set", "offered_type", "offered_units", "idle", "listing"],
    *deployables.c["free_part", "provider_generation"],
    devices.c.host_id,
).join(devices)
_SAMPLE = _ROWS.limit(SAMPLE_SIZE)
_SETS_IN_USE = sa.select(offer_sets).where(
    sa.exists().where(deployables.c.offer_set == offer_sets.c.digest)
)


def state_for_nova(
    deployable: StoredDeployable, include_unmanaged: bool
) -> tuple[DeployableState, dict[str, str]]:
    """Return the state with only the offers that Nova can use, and why it cannot use the rest."""
    state = deployable.state(for_placement=True).for_schedulers()
    refusal = deployable.row.mdev_refusal
    spec, left_out = placement_inventory.usable_by_nova(
        state.deployable,
        deployable.row.address,
        include_unmanaged=include_unmanaged,
        mdev_refusal=nova_mdev_support.VERSION_UNKNOWN if refusal is None else refusal,
    )
    return replace(state, deployable=spec), left_out


def offer_set_of(deployable: StoredDeployable, state: DeployableState) -> OfferSet | None:
    """Return the offer set for a `state_for_nova`, or None if Nova can use none of its offers."""
    spec = state.deployable.with_traits(deployable.overrides.outside)
    return OfferSet.from_deployable(spec) if spec.offers else None


def offer_set_digest(offer_set: OfferSet) -> str:
    """Return the key under which an offer set is stored."""
    return hashlib.sha256(codec.to_json(offer_set)).hexdigest()[:32]


def index_columns(tx: Transaction, state: DeployableState) -> dict[str, Any]:
    """Return a deployable's index columns, apart from `offer_set`, for its `state_for_nova`.

    `offered_type` is None if Nova neither has the deployable nor can be given it. While a free part
    is being retyped, it and `offered_units` say what that will be.
    """
    assignment, spec = state.assignment, state.deployable
    for_kubernetes = assignment.scheduler == KUBERNETES or assignment.next_offer
    if state.closed or for_kubernetes or not spec.offers:
        return {"offered_type": None, "offered_units": 0, "idle": False, "free_part": None}
    name = assignment.free_part_as if assignment.retyping else assignment.offer
    offer = spec.offer(name or NO_TYPE)
    types = (each.name for each in assignments.offerable_types(spec.offers))
    possible = free_part_types(tx, state)
    # Types go by their numbers, as their names may not fit. Each is after a space, for LIKE.
    free_part = "".join(
        f" {n}:{possible[each]}," for n, each in enumerate(types) if each in possible
    )
    return {
        "offered_type": offer.name if offer else NO_TYPE,
        "offered_units": fit.free_units(spec, state.held, offer) if offer else 0,
        "idle": not (state.occupants() or assignment.is_on_hold(tx.now) or assignment.free_part_as),
        "free_part": free_part[:MAX_FREE_PART] or None,
    }


def free_part_types(tx: Transaction, state: DeployableState) -> dict[str, int]:
    """Return the other types that the free part of a `state_for_nova` may become, with units."""
    assignment, spec = state.assignment, state.deployable
    is_open = assignment.scheduler == NOVA and not (assignment.retyping or state.closed)
    if not is_open or assignment.is_on_hold(tx.now):
        return {}
    others = (o for o in assignments.mixable_types(spec, state.held) if o.name != assignment.offer)
    return {o.name: units for o in others if (units := fit.free_units(spec, state.held, o))}


def add_offer_sets(tx: Transaction, by_digest: OfferSets) -> None:
    """Store the offer sets that are not stored yet."""
    if not by_digest:
        return
    stored = sa.select(offer_sets.c.digest).where(offer_sets.c.digest.in_(by_digest))
    for digest in sorted(by_digest.keys() - set(tx.execute(stored).scalars())):
        row = {"digest": digest, "content": codec.dump(by_digest[digest])}
        tx.execute(offer_sets.insert(), row)


def list_offer_sets(tx: Transaction) -> OfferSets:
    """Return each distinct set of types that some deployable can offer to Nova, by digest."""
    return {row.digest: codec.load(OfferSet, row.content) for row in tx.execute(_SETS_IN_USE)}


def delete_damaged_offer_sets(tx: Transaction) -> None:
    """Delete the offer sets that cannot be read."""
    for row in tx.execute(sa.select(offer_sets)).all():
        try:
            codec.load(OfferSet, row.content)
        except ValueError:
            tx.execute(offer_sets.delete().where(offer_sets.c.id == row.id))


def mark_for_reindex(tx: Transaction, ids: Sequence[int]) -> None:
    """Have a conductor write these deployables' index columns, and missing offer sets, again."""
    # A conductor stores an offer set only when the digest in a deployable's row changes.
    stored = sa.select(offer_sets.c.digest).where(offer_sets.c.digest == deployables.c.offer_set)
    values = {"offer_set": stored.scalar_subquery(), **deployable_store.publish_values(tx)}
    tx.execute(deployables.update().where(deployables.c.id.in_(ids)).values(values))


def sample_rows(
    tx: Transaction, sets: OfferSets, demands: Collection[TypeDemand]
) -> dict[int, sa.Row[Any]]:
    """Return, by deployable id, enough index rows for the policy to decide on these demands.

    That is up to SAMPLE_SIZE for each offer set, type and state that matters, however large the
    fleet, and all the rows of any host that a demand names.
    """
    asked = {key for demand in demands for key in demand.offers}
    host_ids = {demand.host for demand in demands if demand.host is not None}
    rows: list[sa.Row[Any]] = []
    for digest, offer_set in sets.items():
        for stratum in _strata(digest, offer_set, asked):
            rows += tx.execute(_SAMPLE.where(deployables.c.offer_set == digest, stratum))
    if host_ids:
        available = deployables.c.offered_type.is_not(None)
        rows += tx.execute(_ROWS.where(devices.c.host_id.in_(host_ids), available))
    return {row.id: row for row in rows}


def count_published(demand: TypeDemand, rows: Sequence[sa.Row[Any]], sets: OfferSets) -> int:
    """Return how many of a demand's requests fit on those rows that Placement already shows."""
    return sum(
        demand.requests_served_by(to_nova_deployable(row, sets[row.offer_set]))
        for row in rows
        if row.provider_generation is not None and not assignment_of(row).retyping
    )


def to_nova_deployable(row: sa.Row[Any], offer_set: OfferSet) -> NovaDeployable:
    """Turn an index row into the record that Nova's policy works on."""
    names = _type_names(offer_set)
    return NovaDeployable(
        id=row.id,
        host=row.host_id,
        offer_set=row.offer_set,
        types={name: offer_set.types[name] for name in names},
        offer=row.offered_type or None,
        free=row.offered_units,
        idle=row.idle and offer_set.has_several_types,
        retyping=assignment_of(row).retyping,
        one_mode=offer_set.one_mode,
        free_part=_parse_free_part(row.free_part or "", names),
    )


def assignment_of(row: sa.Row[Any]) -> SchedulerAssignment:
    return codec.load(SchedulerAssignment, row.listing or {})


def _type_names(offer_set: OfferSet) -> list[str]:
    """Return the types in the driver's order, as the database may reorder the keys of `types`."""
    return [offer.name for offer in offer_set.shape.offers if offer.name in offer_set.types]


def _parse_free_part(text: str, names: Sequence[str]) -> Mapping[str, int]:
    """Return the units by type that the column `free_part` gives."""
    units = dict(re.findall(r" (\d+):(\d+),", text))
    return {name: int(units[str(n)]) for n, name in enumerate(names) if str(n) in units}


def _strata(digest: str, offer_set: OfferSet, asked: Collection[TypeKey]) -> Iterator[Condition]:
    """Yield an SQL condition for each type and state that is sampled separately."""
    offered, idle = deployables.c.offered_type, deployables.c.idle == sa.true()
    in_use_with_room = (deployables.c.idle == sa.false()) & (deployables.c.offered_units > 0)
    wanted = [name for name in offer_set.types if (digest, name) in asked]
    others = [name for name in offer_set.types if name not in wanted]
    for name in wanted:
        yield (offered == name) & in_use_with_room
    for name in wanted:
        yield (offered == name) & idle
    if offer_set.has_several_types:
        yield (offered == NO_TYPE) & idle
        if others:
            yield offered.in_(others) & idle
        # The first term keeps the search to the index entries of deployables with such a part.
        has_free_part = deployables.c.free_part.is_not(None)
        names = _type_names(offer_set)
        fits = [deployables.c.free_part.like(f"% {names.index(name)}:%") for name in wanted]
        yield from (has_free_part & each for each in fits)
        if fits:  # Those that serve nothing as they are must not be crowded out of the sample.
            useless = offered.in_(others) | (deployables.c.offered_units == 0)
            yield has_free_part & sa.or_(*fits) & useless
