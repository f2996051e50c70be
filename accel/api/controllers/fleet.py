"""/v2/fleet: the map of hosts, cards and units, as much of it as the caller may see.

The terminal and the page only draw what is decided here.
"""

from typing import Annotated, NotRequired

from pydantic import Field

from accel.api import replies, views
from accel.api.context import RequestContext
from accel.api.controllers.sharing.fleet import FleetSharing, show_sharing
from accel.api.fleet_problems import HostProblems, Viewer
from accel.api.http.routing import route
from accel.api.request_fields import PageQuery
from accel.ledger.deployable_store import Van
from accel.ledger.reporting import fleet, fleet_sharing
from accel.ledger.reporting.fleet import CardContents, DeployableContents, HostContents, UnitRequest
from accel.model import offer_names
from accel.model.hardware import Place
from accel.model.scheduling import fit
from accel.model.states import WANTED

SEE_HOSTS = "accel:fleet:get"
MAX_HOSTS = 100
HIDDEN_FUNCTION = "the loaded function"


class FleetQuery(PageQuery):
    limit: Annotated[int, Field(ge=1, le=MAX_HOSTS)] = MAX_HOSTS


class FleetPage(replies.FleetMap):
    sharing: NotRequired[FleetSharing]
    """On the first page, if any project has a quota, a token, a lease or a queued request."""
    hosts_hidden: NotRequired[bool]
    """The caller may see only `sharing`, so `hosts` is empty."""


def _may_see_own_project(ctx: RequestContext, rule: str) -> None:
    """Admit a caller who may not see the hosts if the site shares cards, or raise Forbidden."""
    if not (ctx.allows("accel:fleet:get_own") and ctx.ledger.read(fleet_sharing.is_in_use)):
        ctx.authorize(rule)


class FleetController:
    @route("GET", "/v2/fleet", SEE_HOSTS, or_if=_may_see_own_project)
    def get(self, ctx: RequestContext, query: FleetQuery) -> FleetPage:
        """Show a page of hosts with their cards, units and problems, and how they are shared.

        Each problem has its remedy, and those of its commands that the caller may run. A unit of
        another project shows only its offer, its position and that it is taken.
        """
        if not ctx.allows(SEE_HOSTS):
            return {"hosts": [], "hosts_hidden": True, "sharing": show_sharing(ctx)}
        is_shared = ctx.ledger.read(fleet_sharing.is_in_use)
        sees_bindings = ctx.allows("accel:binding:get_all")
        page = ctx.ledger.read(
            fleet.list_hosts,
            query.paging(),
            with_leases=is_shared and sees_bindings,
            with_moves=sees_bindings,
        )
        viewer = Viewer(ctx)
        hosts = [HostView(viewer, each).show() for each in page.items]
        reply: FleetPage = {"hosts": hosts}
        if page.next:
            reply["next"] = ctx.next_link(page)["next"]
        if is_shared and not query.marker:
            reply["sharing"] = show_sharing(ctx)
        return reply


class HostView:
    """Builds a host's part of the map, hiding the owners of units that the caller may not see."""

    def __init__(self, viewer: Viewer, contents: HostContents) -> None:
        self._viewer = viewer
        self._contents = contents

    def show(self) -> replies.FleetHost:
        host = self._contents.host
        return {
            "name": host.name,
            "alive": host.alive,
            "seen_at": views.format_time(host.seen_at),
            "drained": host.drained is not None,
            "cards": list(map(self._show_card, self._contents.cards)),
            "problems": list(HostProblems(self._viewer, self._contents)),
        }

    def _show_card(self, card: CardContents) -> replies.FleetCard:
        device = card.device
        parts = [self._show_deployable(part, device.product_name) for part in card.deployables]
        return {
            "uuid": device.uuid,
            "address": device.address,
            "type": device.type,
            "vendor": device.vendor,
            "model": device.model,
            "product_name": device.product_name,
            "memory_mb": device.memory_mb,
            "driver": device.driver,
            "numa_node": device.numa_node,
            "deployables": parts,
        }

    def _show_deployable(
        self, part: DeployableContents, product: object
    ) -> replies.FleetDeployable:
        state, spec = part.state.with_hold(), part.state.deployable
        offers: list[replies.FleetOffer] = [
            {
                **views.show_offer_summary(offer),
                "label": offer_names.label(offer),
                "short_label": offer_names.short_label(offer, product),
                "total": fit.total_units(spec, offer),
                "free": 0 if state.closed else fit.free_units(spec, state.held, offer),
            }
            for offer in spec.offers
        ]
        foreign = (_show_place("foreign", each.place) for each in spec.foreign)
        return {
            "name": spec.name,
            "unavailable": self._viewer.hide_uuids(state.closed) if state.closed else None,
            "serves": self._function_served(part),
            "offers": offers,
            "units": [*map(self._show_unit, part.vans), *foreign],
            "vacancies": part.vacancies(),
        }

    def _function_served(self, part: DeployableContents) -> str | None:
        """Return the only function that a region's free units can serve, if it is so limited."""
        if digest := part.state.required_digest():
            images = (van.unit.place.image for van in part.vans if self._viewer.may_see(van))
            image = next((each for each in images if each and each.digest == digest), None)
            return (image.function_name or image.function_id) if image else HIDDEN_FUNCTION
        offers = part.state.deployable.offers
        is_fixed = offers and not any(offer.interface for offer in offers)
        return offers[0].function_id if is_fixed else None

    def _show_unit(self, van: Van) -> replies.FleetUnit:
        """Build a VAN's entry in the map, with its owner only if the caller may see that."""
        place = van.unit.place
        if not self._viewer.may_see(van):
            # This tells no more than the message of a refused bind would.
            return _show_place("taken" if van.state in WANTED else van.state.lower(), place)
        request = self._contents.request_of(van)
        unit: replies.FleetUnit = {
            **_show_place(van.state.lower(), place),
            "van_uuid": van.unit.uuid,
            "instance_uuid": van.owner.instance_uuid,
            "project_id": van.owner.project_id,
            "device_profile_name": request.profile_name if request else None,
            "function_name": place.image.function_name if place.image else None,
        }
        if request and (move := self._show_move(van, request)):
            unit["move"] = move
        return unit

    def _show_move(self, van: Van, request: UnitRequest) -> replies.FleetMove | None:
        """Return the open move that a VAN is part of, as seen from its end of it."""
        here = self._contents.host.name
        for move in self._contents.moves:
            if move.instance_uuid != van.owner.instance_uuid:
                continue
            since = views.format_time(move.started_at)
            if request.incoming and move.destination == here:
                return {"role": "destination", "hostname": move.source, "since": since}
            if request.outgoing and move.source == here:
                return {"role": "source", "hostname": move.destination, "since": since}
        return None


def _show_place(state: str, place: Place) -> replies.FleetUnit:
    """Build a unit's reply without its owner."""
    position = place.position.name if place.position else None
    return {"state": state, "offer": place.offer, "position": position}
