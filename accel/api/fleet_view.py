"""The map as one caller may see it. The terminal and the page only draw what is decided here."""

import re
from collections.abc import Iterator
from datetime import UTC

from accel.api import policy, views
from accel.api.context import Json, RequestContext
from accel.api.request_fields import UUID
from accel.model import offer_names
from accel.model.devices import fpga_wiping
from accel.model.hardware import Place
from accel.model.reporting import audit
from accel.model.reporting.fleet import MappedCard, MappedDeployable, MappedHost, MappedVan
from accel.model.scheduling import fit
from accel.model.states import WANTED, is_unowned

NO_BINDS = "it takes no binds"


class FleetView:
    def __init__(self, ctx: RequestContext) -> None:
        self._sees_vans = ctx.allows("accel:van:get_all")
        self._sees_all = self._sees_vans and ctx.allows(policy.ALL_PROJECTS)
        self._project = ctx.identity.project_id

    def host(self, host: MappedHost) -> Json:
        seen_at = host.seen_at.replace(tzinfo=UTC).isoformat(timespec="seconds")
        problems = []
        if not host.alive:
            problems.append(_problem("silent", f"its agent was last heard at {seen_at}"))
        for clone in host.clones:
            detail = (
                f"a second machine, with boot id {clone.boot_id}, uses its name and gets no "
                f"orders; the host is the one with boot id {host.boot_id}. Rename or stop the "
                f"clone, or switch with: accel host choose {host.name} {clone.boot_id}"
            )
            problems.append(_problem("cloned", detail))
        if host.drained is not None:
            problems.append(_problem("drained", host.drained or NO_BINDS))
        problems += self._shared_instances(host)
        for card in host.cards:
            where = {"address": card.description["address"]}
            problems += [each | where for each in self._problems(card)]
        return {
            "name": host.name,
            "alive": host.alive,
            "seen_at": seen_at,
            "drained": host.drained is not None,
            "cards": list(map(self._card, host.cards)),
            "problems": problems,
        }

    def _shared_instances(self, host: MappedHost) -> Iterator[Json]:
        """Those with units of several projects, which an earlier release allowed."""
        projects: dict[str, set[str]] = {}
        parts = (part for card in host.cards for part in card.deployables)
        for van in (van for part in parts for van in part.vans):
            if self._sees_all and van.instance_uuid and van.state in WANTED:
                projects.setdefault(van.instance_uuid, set()).add(van.project_id or "(none)")
        for instance, found in projects.items():
            if len(found) > 1:
                detail = f"instance {instance} has units of projects {', '.join(sorted(found))}"
                yield _problem("shared", f"{detail}; release those of the wrong one")

    def _card(self, card: MappedCard) -> Json:
        product = card.description["product_name"]
        parts = [self._deployable(part, product) for part in card.deployables]
        return {**card.description, "deployables": parts}

    def _deployable(self, part: MappedDeployable, product: object) -> Json:
        site, shape = part.site, part.site.deployable
        offers = [
            {
                **views.show_offer_summary(offer),
                "label": offer_names.label(offer),
                "short_label": offer_names.short_label(offer, product),
                "total": fit.total_units(shape, offer),
                "free": 0 if site.closed else fit.free_units(shape, site.held, offer),
            }
            for offer in shape.offers
        ]
        foreign = (_place("foreign", each.place) for each in shape.foreign)
        return {
            "name": shape.name,
            "unavailable": site.closed and self._discreet(site.closed),
            "offers": offers,
            "units": [*map(self._unit, part.vans), *foreign],
            "vacancies": part.vacancies(),
        }

    def _unit(self, van: MappedVan) -> Json:
        if not self._may_see(van):
            # No more than a refused bind says of what is in its way.
            return _place("taken" if van.state in WANTED else van.state.lower(), van.place)
        return {
            **_place(van.state.lower(), van.place),
            "van_uuid": van.uuid,
            "instance_uuid": van.instance_uuid,
            "project_id": van.project_id,
            "function_name": van.place.image and van.place.image.function_name,
        }

    def _problems(self, card: MappedCard) -> Iterator[Json]:
        if card.missing or card.fault:
            kind = "missing" if card.missing else "fault"
            yield _problem(kind, self._discreet(card.fault or NO_BINDS))
        if not card.enabled:
            yield _problem("disabled", NO_BINDS)
        for part in card.deployables:
            shape = part.site.deployable
            if shape.closed:
                yield _problem("closed", self._discreet(shape.closed))
            elif (
                part.site.reserved_for == fpga_wiping.UNKNOWN_PROJECT and not part.site.occupants()
            ):
                yield _problem(
                    "closed",
                    str(fpga_wiping.why_project_refused(shape, fpga_wiping.UNKNOWN_PROJECT, None)),
                )
            elif part.site.assignment.scheduler and (why := fpga_wiping.why_not_scheduled(shape)):
                yield _problem("unpublished", why)
            if part.placement_fault:
                yield _problem("unpublished", self._discreet(part.placement_fault))
            if shape.foreign:
                yield _problem("foreign", fit.describe_holdings(shape, shape.foreign))
            yield from self._stuck(part)
        offers = (offer for part in card.deployables for offer in part.site.deployable.offers)
        names = {offer.name: offer_names.label(offer) for offer in offers}
        for van in filter(self._may_see, card.failures):
            name = names.get(van.place.offer, van.place.offer)
            yield _problem("failed", _reason(van, f"a bind of {name} failed"), van)

    def _stuck(self, part: MappedDeployable) -> Iterator[Json]:
        for van in part.vans:
            if is_unowned(van.state, van.instance_uuid) and self._sees_all:
                name = offer_names.label_by_id(part.site.deployable, van.place.offer)
                yield _problem("unowned", f"{name} {audit.describe_unowned(van.uuid)}", van)
            if van.state in audit.HARDWARE_PROBLEMS:
                name = offer_names.label_by_id(part.site.deployable, van.place.offer)
                what = f"{name} {audit.HARDWARE_PROBLEMS[van.state][1]}"
                if self._may_see(van):
                    yield _problem(van.state.lower(), _reason(van, what), van)
                elif van.state not in WANTED:
                    yield _problem(van.state.lower(), what)

    def _may_see(self, van: MappedVan) -> bool:
        own = self._sees_vans and self._project is not None and van.project_id == self._project
        return self._sees_all or own

    def _discreet(self, text: str) -> str:
        """What a driver says of a card may quote the UUID of any project's VAN."""
        return text if self._sees_all else re.sub(UUID, "(hidden)", text)


def _reason(van: MappedVan, what: str) -> str:
    return f"{what}: {van.fault}" if van.fault else what


def _place(state: str, place: Place) -> Json:
    position = place.position and place.position.name
    return {"state": state, "offer": place.offer, "position": position}


def _problem(kind: str, detail: str, van: MappedVan | None = None) -> Json:
    return {"kind": kind, "address": None, "van_uuid": van and van.uuid, "detail": detail}
