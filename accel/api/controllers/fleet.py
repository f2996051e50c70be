"""/v2/fleet: the map of hosts, cards and units, as much of it as the caller may see.

The terminal and the page only draw what is decided here.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, NotRequired

from pydantic import Field

from accel.api import policy, replies, views
from accel.api.context import RequestContext
from accel.api.controllers.sharing.fleet import FleetSharing, show_sharing
from accel.api.http.routing import route
from accel.api.request_fields import UUID, PageQuery
from accel.ledger.deployable_store import Van
from accel.ledger.reporting import fleet, fleet_sharing
from accel.ledger.reporting.fleet import CardContents, DeployableContents, HostContents
from accel.model import offer_names
from accel.model.devices import fpga_wiping
from accel.model.hardware import Place
from accel.model.reporting import audit
from accel.model.scheduling import fit
from accel.model.states import WANTED, is_unowned

SEE_HOSTS = "accel:fleet:get"
MAX_HOSTS = 100
NO_BINDS = "it takes no binds"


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
        """Show a page of hosts with their cards, units and problems, and how they are shared."""
        if not ctx.allows(SEE_HOSTS):
            return {"hosts": [], "hosts_hidden": True, "sharing": show_sharing(ctx)}
        is_shared = ctx.ledger.read(fleet_sharing.is_in_use)
        with_leases = is_shared and ctx.allows("accel:binding:get_all")
        page = ctx.ledger.read(fleet.list_hosts, query.paging(), with_leases=with_leases)
        hosts = list(map(FleetView(ctx).show_host, page.items))
        reply: FleetPage = {"hosts": hosts}
        if page.next:
            reply["next"] = ctx.next_link(page)["next"]
        if is_shared and not query.marker:
            reply["sharing"] = show_sharing(ctx)
        return reply


class FleetView:
    """Builds the map's reply, hiding the owners of units that the caller may not see."""

    def __init__(self, ctx: RequestContext) -> None:
        self._sees_vans = ctx.allows("accel:van:get_all")
        self._sees_all = self._sees_vans and ctx.allows(policy.ALL_PROJECTS)
        self._project = ctx.identity.project_id

    def show_host(self, contents: HostContents) -> replies.FleetHost:
        host = contents.host
        seen_at = views.format_time(host.seen_at)
        problems = []
        if not host.alive:
            problems.append(_show_problem("silent", f"its agent was last heard at {seen_at}"))
        for clone in host.clones:
            detail = (
                f"a second machine, with boot id {clone.boot_id}, uses its name and gets no "
                f"orders; the host is the one with boot id {host.boot_id}. Rename or stop the "
                f"clone, or switch with: accel host choose {host.name} {clone.boot_id}"
            )
            problems.append(_show_problem("cloned", detail))
        if host.drained is not None:
            problems.append(_show_problem("drained", host.drained or NO_BINDS))
        problems += self._shared_instance_problems(contents)
        for lease in contents.overdue:
            ended = f"a lease of project {lease.project_id or '(none)'} has ended"
            detail = f"{ended}, but {lease.overdue} (binding {lease.uuid})"
            problems.append(_show_problem("overdue", detail))
        for card in contents.cards:
            for problem in self._card_problems(card):
                problem["address"] = card.device.address
                problems.append(problem)
        return {
            "name": host.name,
            "alive": host.alive,
            "seen_at": seen_at,
            "drained": host.drained is not None,
            "cards": list(map(self._show_card, contents.cards)),
            "problems": problems,
        }

    def _shared_instance_problems(self, host: HostContents) -> Iterator[replies.FleetProblem]:
        """Yield the instances with units of several projects, which an old release allowed."""
        projects: dict[str, set[str]] = defaultdict(set)
        parts = (part for card in host.cards for part in card.deployables)
        for van in (van for part in parts for van in part.vans):
            if self._sees_all and van.owner.instance_uuid and van.state in WANTED:
                projects[van.owner.instance_uuid].add(van.owner.project_id or "(none)")
        for instance, found in projects.items():
            if len(found) > 1:
                detail = f"instance {instance} has units of projects {', '.join(sorted(found))}"
                yield _show_problem("shared", f"{detail}; release those of the wrong one")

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
            "unavailable": self._hide_uuids(state.closed) if state.closed else state.closed,
            "offers": offers,
            "units": [*map(self._show_unit, part.vans), *foreign],
            "vacancies": part.vacancies(),
        }

    def _show_unit(self, van: Van) -> replies.FleetUnit:
        """Build a VAN's entry in the map, with its owner only if the caller may see that."""
        place = van.unit.place
        if not self._may_see(van):
            # This tells no more than the message of a refused bind would.
            return _show_place("taken" if van.state in WANTED else van.state.lower(), place)
        return {
            **_show_place(van.state.lower(), place),
            "van_uuid": van.unit.uuid,
            "instance_uuid": van.owner.instance_uuid,
            "project_id": van.owner.project_id,
            "function_name": place.image.function_name if place.image else None,
        }

    def _card_problems(self, card: CardContents) -> Iterator[replies.FleetProblem]:
        """Yield all that is wrong on a card, with its recent failed binds last."""
        if card.device.missing or card.device.fault:
            kind = "missing" if card.device.missing else "fault"
            yield _show_problem(kind, self._hide_uuids(card.device.fault or NO_BINDS))
        if not card.device.enabled:
            yield _show_problem("disabled", NO_BINDS)
        holds = (part.state.held_back for part in card.deployables)
        if hold := next(filter(None, holds), None):
            for_whom = f" (binding {hold.binding_uuid})" if self._sees_all else ""
            yield _show_problem("held_back", f"{hold.reason}{for_whom}")
        for part in card.deployables:
            yield from self._deployable_problems(part)
            yield from self._van_problems(part)
        offers = (offer for part in card.deployables for offer in part.state.deployable.offers)
        names = {offer.name: offer_names.label(offer) for offer in offers}
        for van in filter(self._may_see, card.failures):
            name = names.get(van.unit.place.offer, van.unit.place.offer)
            yield _show_problem("failed", _append_fault(van, f"a bind of {name} failed"), van)

    def _deployable_problems(self, part: DeployableContents) -> Iterator[replies.FleetProblem]:
        """Yield why a deployable is closed or unpublished, and what other software holds of it."""
        state, spec = part.state, part.state.deployable
        unknown = fpga_wiping.UNKNOWN_PROJECT
        if spec.closed:
            yield _show_problem("closed", self._hide_uuids(spec.closed))
        elif state.reserved_for == unknown and not state.occupants():
            yield _show_problem("closed", str(fpga_wiping.why_project_refused(spec, unknown, None)))
        elif state.assignment.scheduler and (why := fpga_wiping.why_not_scheduled(spec)):
            yield _show_problem("unpublished", why)
        if part.placement_fault:
            yield _show_problem("unpublished", self._hide_uuids(part.placement_fault))
        if spec.foreign:
            yield _show_problem("foreign", fit.describe_holdings(spec, spec.foreign))

    def _van_problems(self, part: DeployableContents) -> Iterator[replies.FleetProblem]:
        """Yield a deployable's VANs that are unowned, lost, withheld or quarantined."""
        for van in part.vans:
            if is_unowned(van.state, van.owner.instance_uuid) and self._sees_all:
                name = offer_names.label_by_id(part.state.deployable, van.unit.place.offer)
                what = f"{name} {audit.describe_unowned(van.unit.uuid)}"
                yield _show_problem("unowned", what, van)
            if van.state in audit.HARDWARE_PROBLEMS:
                name = offer_names.label_by_id(part.state.deployable, van.unit.place.offer)
                what = f"{name} {audit.HARDWARE_PROBLEMS[van.state].description}"
                if self._may_see(van):
                    yield _show_problem(van.state.lower(), _append_fault(van, what), van)
                elif van.state not in WANTED:
                    yield _show_problem(van.state.lower(), what)

    def _may_see(self, van: Van) -> bool:
        """Return whether the caller may learn who owns a VAN."""
        is_own = self._project is not None and van.owner.project_id == self._project
        return self._sees_all or (self._sees_vans and is_own)

    def _hide_uuids(self, text: str) -> str:
        """Hide UUIDs from all but admins: a driver's message may quote any project's VAN."""
        return text if self._sees_all else re.sub(UUID, "(hidden)", text)


def _append_fault(van: Van, what: str) -> str:
    return f"{what}: {van.fault}" if van.fault else what


def _show_place(state: str, place: Place) -> replies.FleetUnit:
    """Build a unit's reply without its owner."""
    position = place.position.name if place.position else None
    return {"state": state, "offer": place.offer, "position": position}


def _show_problem(kind: str, detail: str, van: Van | None = None) -> replies.FleetProblem:
    van_uuid = van.unit.uuid if van else None
    return {"kind": kind, "address": None, "van_uuid": van_uuid, "detail": detail}
