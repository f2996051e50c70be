"""Programming a region on request, rather than as part of a bind."""

from collections.abc import Sequence
from dataclasses import replace

from accel.db.tables import deployables
from accel.errors import Conflict, Invalid, NotFound
from accel.ledger import deployable_store
from accel.ledger.allocation import vans
from accel.ledger.allocation.claims import refusal_error
from accel.ledger.deployable_store import Owner, StoredDeployable
from accel.ledger.transaction import Transaction
from accel.model.hardware import Image, Offer, Place, Position
from accel.model.profiles import Request
from accel.model.scheduling import fit
from accel.model.states import VanState

FAILURE = "Cannot program the bitstream"


def program_idle_region(tx: Transaction, deployable_uuid: str, images: Sequence[Image]) -> str:
    """Claim a whole region for no owner, and return the VAN's UUID.

    The VAN is released as soon as it is ready, and the bitstream stays loaded.
    """
    found = deployable_store.lock(tx, deployables.c.uuid == deployable_uuid)
    if not found:
        raise NotFound(f"Deployable not found with uuid={deployable_uuid}.")
    (account,) = found
    offer = next((o for o in account.spec.offers if o.interface and not o.per_context), None)
    place = _place(account, offer, next(iter(offer.positions), None) if offer else None, images)
    assert offer is not None
    request = Request(offer.resource_class, images=tuple(images))
    return account.claim(request, place, Owner(project_id=tx.caller.project_id))


def reprogram_van(tx: Transaction, van_uuid: str, images: Sequence[Image]) -> None:
    """Give a VAN another bitstream, if it is all that its region holds. It keeps its handle."""
    account, van = vans.lock(tx, van_uuid)
    if van is None or van.state not in (VanState.READY, VanState.LOST):
        state = van.state if van else VanState.RELEASED
        raise Conflict(f"VAN {van_uuid} is {state}; only one that is bound can be programmed.")
    before = van.unit.place
    place = _place(account, account.spec.offer(before.offer), before.position, images, van_uuid)
    if place.image != before.image:
        # The function that it was chosen for is the owner's to give up.
        unit = replace(van.unit, place=replace(before, image=place.image), traits=())
        unit = replace(unit, programmings=unit.programmings + 1)
        changed = replace(van, state=VanState.PROGRAMMING, unit=unit, fault=None)
        account.update_van(replace(changed, request_id=tx.caller.request_id), "programming")
        account.increment_generation()


def _place(
    account: StoredDeployable,
    offer: Offer | None,
    position: Position | None,
    images: Sequence[Image],
    owner: str | None = None,
) -> Place:
    name, site = account.row.name, account.state(without=owner)
    if offer is None or not offer.interface:
        raise Invalid(f"Deployable {name} loads no bitstreams.")
    if site.closed:
        raise refusal_error(FAILURE, name, fit.Refusal(fit.Cause.CLOSED, site.closed))
    request = Request(offer.resource_class, images=tuple(images))
    matches = fit.matching_offers(replace(site.deployable, offers=(offer,)), request)
    if isinstance(matches, fit.Refusal):
        raise refusal_error(FAILURE, name, matches)
    image = matches[0][1]
    if others := [*fit.without_cleaning(site.held), *site.deployable.foreign]:
        holds = fit.describe_holdings(site.deployable, others)
        raise refusal_error(FAILURE, name, fit.Refusal(fit.Cause.MODE, f"it holds {holds}"))
    if image and offer.per_context and position not in offer.positions[: image.contexts]:
        why = f"the bitstream has {image.contexts} contexts, and the unit's VF is not among them"
        raise refusal_error(FAILURE, name, fit.Refusal(fit.Cause.IMAGE, why))
    return offer.at(position, image)
