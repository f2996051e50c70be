"""The FPGA functions that Nova has asked for. Regions show a resource class for each."""

from collections.abc import Mapping
from datetime import timedelta

import sqlalchemy as sa

from accel import codec
from accel.db.tables import deployables, functions
from accel.ledger import clock_jumps, deployable_store
from accel.ledger.supply import nova_offer_index
from accel.ledger.transaction import Condition, Transaction
from accel.model.profiles import Request
from accel.model.supply.nova_requests import OfferSets
from accel.model.supply.placement_inventory import FunctionRequests

FUNCTION_RETENTION = timedelta(days=30)
"""How long regions list a function after Nova's last request for it."""


def list_functions(tx: Transaction) -> FunctionRequests:
    """Return the requests with a bitstream that Nova has made, by their resource class."""
    rows = tx.execute(sa.select(functions).order_by(functions.c.name))
    return {row.name: codec.load(Request, row.request) for row in rows}


def add_functions(tx: Transaction, asked: Mapping[str, Request], wait: timedelta) -> bool:
    """Record that Nova asks for these functions, and have the regions publish the new ones.

    Return whether any is younger than `wait`, so that regions may not show it yet.
    """
    named = functions.c.name.in_(asked)
    created = {row.name: row.created_at for row in tx.execute(sa.select(functions).where(named))}
    tx.execute(functions.update().where(named), {"asked_at": tx.now})
    new = sorted(asked.keys() - created.keys())
    for name in new:
        row = {"name": name, "request": codec.dump(asked[name])}
        tx.execute(functions.insert(), {**row, "created_at": tx.now, "asked_at": tx.now})
    if new:
        _mark_regions_for_publish(tx)
    return bool(new) or any(abs(tx.now - each) < wait for each in created.values())


def regions_are_published(tx: Transaction, sets: OfferSets) -> bool:
    """Return whether Placement is up to date for every FPGA region that Nova can use."""
    unpublished = sa.select(deployables.c.id).where(
        _is_region(sets),
        deployables.c.offered_type.is_not(None),
        deployables.c.provider_generation.is_(None),
    )
    return tx.execute(unpublished.limit(1)).first() is None


def expire_functions(tx: Transaction) -> None:
    """Delete the functions that Nova has not asked for within FUNCTION_RETENTION."""
    unused = functions.c.asked_at < clock_jumps.cutoff(tx, FUNCTION_RETENTION)
    if tx.execute(functions.delete().where(unused)).rowcount:
        _mark_regions_for_publish(tx)


def _mark_regions_for_publish(tx: Transaction) -> None:
    # One that is being published for the first time may turn out to be a region.
    first_time = deployables.c.offer_set.is_(None) & deployables.c.publish_at.is_not(None)
    regions = _is_region(nova_offer_index.list_offer_sets(tx))
    change = deployables.update().where(regions | first_time)
    tx.execute(change.values(provider_generation=None, **deployable_store.publish_values(tx)))


def _is_region(sets: OfferSets) -> Condition:
    """Return the condition that a deployable is an FPGA region, going by its offer set."""
    return deployables.c.offer_set.in_([digest for digest, each in sets.items() if each.is_region])
