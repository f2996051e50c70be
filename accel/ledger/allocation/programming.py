"""Loads a bitstream into a region on request, rather than as part of a bind."""

from collections.abc import Sequence
from dataclasses import replace

from accel.db.tables import deployables
from accel.errors import Conflict, Invalid, NotFound, Refused
from accel.ledger import availability, deployable_store
from accel.ledger.allocation import claims, vans
from accel.ledger.deployable_store import Owner, StoredDeployable
from accel.ledger.supply.claim_guard import KnownAllocations
from accel.ledger.transaction import Transaction
from accel.model.hardware import Image, Offer, Place, Position
from accel.model.profiles import Request
from accel.model.scheduling import fit
from accel.model.scheduling.state import DeployableState
from accel.model.states import VanState


def program_idle_region(
    tx: Transaction,
    deployable_uuid: str,
    images: Sequence[Image],
    allocations: KnownAllocations | None = None,
) -> str:
    """Claim a whole region for no owner, and return the VAN's UUID.

    The VAN is released as soon as it is ready, and the bitstream stays loaded.
    """
    found = deployable_store.lock(tx, deployables.c.uuid == deployable_uuid)
    if not found:
        raise NotFound(f"Deployable not found with uuid={deployable_uuid}.")
    (deployable,) = found
    whole_regions = (offer for offer in deployable.spec.offers if not offer.per_context)
    offer = next((offer for offer in whole_regions if offer.interface), None)
    if offer is None:
        raise _not_programmable(deployable)
    state = deployable.state()
    if allocations and deployable.row.rp_uuid in allocations.closed_providers:
        state = availability.close_for_allocations(state)
    place = _find_place(
        state, deployable.row.name, offer, next(iter(offer.positions), None), images
    )
    request = Request(offer.resource_class, images=tuple(images))
    van = claims.new_van(tx, deployable, request, place, Owner(project_id=tx.caller.project_id))
    claims.write(tx, [claims.Claim(deployable, van)], allocations)
    return van.unit.uuid


def reprogram_van(tx: Transaction, van_uuid: str, images: Sequence[Image]) -> None:
    """Give a VAN another bitstream, if it is all that its region holds. It keeps its handle."""
    deployable, van = vans.lock(tx, van_uuid)
    if van is None or van.state not in (VanState.READY, VanState.LOST):
        state = van.state if van else VanState.RELEASED
        raise Conflict(f"VAN {van_uuid} is {state}; only one that is bound can be programmed.")
    place = van.unit.place
    offer = deployable.spec.offer(place.offer)
    if offer is None or not offer.interface:
        raise _not_programmable(deployable)
    without_van = deployable.state(without=van_uuid)
    image = _find_place(without_van, deployable.row.name, offer, place.position, images).image
    if image == place.image:
        return
    unit = replace(
        van.unit,
        place=replace(place, image=image),
        traits=(),  # Its owner may give up the function that it was chosen for.
        programmings=van.unit.programmings + 1,
    )
    van = replace(van, state=VanState.PROGRAMMING, unit=unit, fault=None)
    deployable.update_van(replace(van, request_id=tx.caller.request_id), "programming")
    deployable.increment_generation()


def _find_place(
    state: DeployableState,
    name: str,
    offer: Offer,
    position: Position | None,
    images: Sequence[Image],
) -> Place:
    """Return the place at `position` with the first of the images that fits the region.

    Raise Refused if the deployable is closed, holds any unit, or can load none of them.
    """

    def refuse(refusal: fit.Refusal) -> Refused:
        return claims.refusal_error("Cannot program the bitstream", name, refusal)

    if state.closed:
        raise refuse(fit.Refusal(fit.Cause.CLOSED, state.closed))
    request = Request(offer.resource_class, images=tuple(images))
    matches = fit.matching_offers(replace(state.deployable, offers=(offer,)), request)
    if isinstance(matches, fit.Refusal):
        raise refuse(matches)
    _, image = matches[0]
    if occupants := state.occupants():
        holds = fit.describe_holdings(state.deployable, occupants)
        raise refuse(fit.Refusal(fit.Cause.MODE, f"it holds {holds}"))
    if image and offer.per_context and position not in offer.positions[: image.contexts]:
        why = f"the bitstream has {image.contexts} contexts, and the unit's VF is not among them"
        raise refuse(fit.Refusal(fit.Cause.IMAGE, why))
    return offer.at(position, image)


def _not_programmable(deployable: StoredDeployable) -> Invalid:
    return Invalid(f"Deployable {deployable.row.name} loads no bitstreams.")
