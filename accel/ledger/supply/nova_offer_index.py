"""An index of what Nova is offered. The conductor keeps it, so a bind pays nothing for it."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, devices, menus
from accel.ledger.deployable_store import StoredDeployable
from accel.ledger.transaction import Condition, Transaction
from accel.model.scheduling import fit
from accel.model.scheduling.assignments import KUBERNETES, SchedulerAssignment
from accel.model.scheduling.state import DeployableState
from accel.model.supply import nova_mdev_support, placement_inventory
from accel.model.supply.nova_policy import NovaDeployable
from accel.model.supply.nova_requests import OfferSet, OfferSets

SAMPLE_SIZE = 32
BLANK = ""
"""What those that are blank or draining are listed as."""

CARDS = (
    sa.select(
        *(
            deployables.c[name]
            for name in ("id", "menu", "listed_as", "on_offer", "idle", "listing")
        ),
        deployables.c.provider_generation,
        devices.c.host_id,
    )
    .join(devices)
    .limit(SAMPLE_SIZE)
)
IN_FLEET = sa.select(menus).where(sa.exists().where(deployables.c.menu == menus.c.digest))


def state_for_nova(
    account: StoredDeployable, unmanaged_too: bool
) -> tuple[DeployableState, dict[str, str]]:
    """With the offers that Nova can use, and why it cannot use the others."""
    site = account.state(for_placement=True).for_schedulers()
    refusal = account.row.mdev_refusal
    shape, left_out = placement_inventory.usable_by_nova(
        site.deployable,
        account.row.address,
        unmanaged_too=unmanaged_too,
        mdev_refusal=nova_mdev_support.VERSION_UNKNOWN if refusal is None else refusal,
    )
    return replace(site, deployable=shape), left_out


def offer_set_of(account: StoredDeployable, site: DeployableState) -> OfferSet | None:
    shape = site.deployable.with_traits(account.overrides.outside)
    return OfferSet.from_deployable(shape) if shape.offers else None


def offer_set_digest(menu: OfferSet) -> str:
    return hashlib.sha256(codec.to_json(menu)).hexdigest()[:32]


def index_columns(tx: Transaction, site: DeployableState) -> dict[str, Any]:
    """All but the menu. Listed as nothing, it is neither on offer nor to be had."""
    listing, shape = site.assignment, site.deployable
    if site.closed or listing.scheduler == KUBERNETES or listing.then or not shape.offers:
        return {"listed_as": None, "on_offer": 0, "idle": False}
    offer = None if listing.draining else shape.offer(listing.offer or BLANK)
    return {
        "listed_as": offer.name if offer else BLANK,
        "on_offer": fit.free_units(shape, site.held, offer) if offer else 0,
        "idle": not (
            fit.without_cleaning(site.held) or shape.foreign or listing.is_on_hold(tx.now)
        ),
    }


def add_offer_sets(tx: Transaction, found: OfferSets) -> None:
    stored = sa.select(menus.c.digest).where(menus.c.digest.in_(found))
    for name in sorted(found.keys() - set(tx.execute(stored).scalars())) if found else ():
        tx.execute(menus.insert(), {"digest": name, "menu": codec.dump(found[name])})


def list_offer_sets(tx: Transaction) -> OfferSets:
    return {row.digest: codec.load(OfferSet, row.menu) for row in tx.execute(IN_FLEET)}


def sample_rows(
    tx: Transaction, found: OfferSets, asked: Collection[tuple[str, str]]
) -> Sequence[sa.Row[Any]]:
    """Up to SAMPLE of each type and state that matters, however large the fleet."""
    row = deployables.c

    def strata(name: str, menu: OfferSet) -> Iterator[Condition]:
        wanted = [offer for offer in menu.types if (name, offer) in asked]
        for offer in wanted:
            yield (row.listed_as == offer) & (row.idle == sa.false()) & (row.on_offer > 0)
        for offer in wanted + [BLANK] * menu.has_several_types:
            yield (row.listed_as == offer) & (row.idle == sa.true())
        if menu.has_several_types and (
            others := [offer for offer in menu.types if offer not in wanted]
        ):
            yield row.listed_as.in_(others) & (row.idle == sa.true())

    return [
        each
        for name, menu in found.items()
        for stratum in strata(name, menu)
        for each in tx.execute(CARDS.where(row.menu == name, stratum))
    ]


def rows_on_hosts(tx: Transaction, ids: Collection[int]) -> Sequence[sa.Row[Any]]:
    theirs = devices.c.host_id.in_(ids) & deployables.c.listed_as.is_not(None)
    return tx.execute(CARDS.where(theirs).limit(None)).all() if ids else ()


def to_nova_deployable(row: sa.Row[Any], menu: OfferSet) -> NovaDeployable:
    return NovaDeployable(
        id=row.id,
        host=row.host_id,
        offer_set=row.menu,
        types={o.name: menu.types[o.name] for o in menu.shape.offers if o.name in menu.types},
        offer=row.listed_as or None,
        free=row.on_offer,
        idle=row.idle and menu.has_several_types,
        retyping=assignment_of(row).draining,
        one_mode=menu.one_mode,
    )


def assignment_of(row: sa.Row[Any]) -> SchedulerAssignment:
    return codec.load(SchedulerAssignment, row.listing or {})
