"""Finds the problems of a host on the fleet's map, and says what the caller can do about each."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from accel.api import policy, replies, views
from accel.api.context import RequestContext
from accel.api.remedies import show_remedy
from accel.api.request_fields import UUID
from accel.ledger.deployable_store import Van
from accel.ledger.reporting.fleet import CardContents, DeployableContents, HostContents
from accel.model import offer_names
from accel.model.devices import fpga_wiping
from accel.model.reporting import audit, remedies
from accel.model.reporting.remedies import Remedy
from accel.model.scheduling import fit
from accel.model.states import WANTED, BindingState

NO_BINDS = "it takes no binds"
NO_PROJECT = "(none)"

Problems = Iterator[replies.FleetProblem]


class Viewer:
    """What the caller may learn of units and their owners."""

    def __init__(self, ctx: RequestContext) -> None:
        self.ctx = ctx
        self.sees_vans = ctx.allows("accel:van:get_all")
        self.sees_all = self.sees_vans and ctx.allows(policy.ALL_PROJECTS)

    def may_see(self, van: Van) -> bool:
        """Return whether the caller may learn who owns a VAN."""
        project = self.ctx.identity.project_id
        is_own = project is not None and van.owner.project_id == project
        return self.sees_all or (self.sees_vans and is_own)

    def hide_uuids(self, text: str) -> str:
        """Hide UUIDs from all but admins: a driver's message may quote any project's VAN."""
        return text if self.sees_all else re.sub(UUID, "(hidden)", text)


class HostProblems:
    def __init__(self, viewer: Viewer, contents: HostContents) -> None:
        self._viewer = viewer
        self._contents = contents
        self._host = contents.host.name

    def __iter__(self) -> Problems:
        """Yield the problems of the host as a whole, and then those of each card."""
        yield from self._host_problems()
        yield from self._shared_instances()
        yield from self._overdue_leases()
        yield from self._unfinished_moves()
        for card in self._contents.cards:
            for problem in self._card_problems(card):
                problem["address"] = card.device.address
                yield problem

    def _host_problems(self) -> Problems:
        host = self._contents.host
        if not host.alive:
            detail = f"its agent was last heard at {views.format_time(host.seen_at)}"
            yield self._show("silent", detail, remedies.silent(host.name), since=host.seen_at)
        for clone in host.clones:
            detail = (
                f"a second machine, with boot id {clone.boot_id}, uses its name and gets no "
                f"orders; the host is the one with boot id {host.boot_id}"
            )
            yield self._show("cloned", detail, remedies.cloned(host.name, clone.boot_id))
        if host.drained is not None:
            yield self._show("drained", self._reason(host.drained), remedies.drained(host.name))

    def _shared_instances(self) -> Problems:
        """Yield the instances with units of several projects, which an old release allowed."""
        held: dict[str, list[Van]] = defaultdict(list)
        for van in self._contents.vans() if self._viewer.sees_all else ():
            if van.owner.instance_uuid and van.state in WANTED:
                held[van.owner.instance_uuid].append(van)
        for instance, vans in held.items():
            projects = {van.owner.project_id or NO_PROJECT for van in vans}
            if len(projects) > 1:
                detail = f"instance {instance} has units of projects {', '.join(sorted(projects))}"
                holders = (
                    (van.owner.project_id or NO_PROJECT, self._binding_of(van), van.unit.uuid)
                    for van in vans
                )
                problem = self._show("shared", detail, remedies.shared(instance, holders))
                yield {**problem, "instance_uuid": instance}

    def _overdue_leases(self) -> Problems:
        moving = {move.instance_uuid for move in self._contents.moves}
        for lease in self._contents.overdue:
            ended = f"a lease of project {lease.project_id or NO_PROJECT} has ended"
            detail = f"{ended}, but {lease.overdue} (binding {lease.uuid})"
            attached = {
                van.unit.uuid: van.attachment
                for van in self._contents.vans()
                if van.attachment and self._binding_of(van) == lease.uuid
            }
            instance = lease.instance_uuid
            remedy = remedies.overdue(
                self._host, lease.uuid, instance, attached, moving=instance in moving
            )
            yield {
                **self._show("overdue", detail, remedy, since=lease.expires_at),
                "instance_uuid": instance,
                "project_id": lease.project_id,
                "device_profile_name": lease.profile_name,
            }

    def _unfinished_moves(self) -> Problems:
        """Yield the moves to this host that have failed, or have been open for too long."""
        for move in self._contents.moves:
            has_failed = move.state == BindingState.BIND_FAILED
            if move.destination != self._host or not (move.is_old or has_failed):
                continue
            instance, began = move.instance_uuid, views.format_time(move.started_at)
            how = "has failed" if has_failed else "is neither confirmed nor reverted"
            origin = move.source or "its former host"
            detail = f"the move of instance {instance} from {origin}, begun at {began}, {how}"
            remedy = remedies.unfinished_move(
                instance, origin, move.destination, is_bound=move.state == BindingState.BOUND
            )
            yield {
                **self._show("stale_move", detail, remedy, since=move.started_at),
                "instance_uuid": instance,
                "project_id": move.project_id,
            }

    def _card_problems(self, card: CardContents) -> Problems:
        """Yield all that is wrong on a card, with its recent failed binds last."""
        device, viewer = card.device, self._viewer
        where = self._host, device.address
        fault = viewer.hide_uuids(device.fault or NO_BINDS)
        if device.missing:
            yield self._show("missing", fault, remedies.missing(*where))
        elif device.fault:
            yield self._show("fault", fault, remedies.fault(*where))
        if not device.enabled:
            reason = self._reason(device.disabled_reason)
            yield self._show("disabled", reason, remedies.disabled(*where))
        holds = (part.state.held_back for part in card.deployables)
        if hold := next(filter(None, holds), None):
            detail = hold.reason + (f" (binding {hold.binding_uuid})" if viewer.sees_all else "")
            remedy = remedies.held_back(hold.binding_uuid)
            yield self._show("held_back", detail, remedy, hidden=not viewer.sees_all)
        for part in card.deployables:
            yield from self._deployable_problems(part, device.address)
            yield from self._van_problems(part)
        for van in filter(viewer.may_see, card.failures):
            offers = (offer for part in card.deployables for offer in part.state.deployable.offers)
            wanted = van.unit.place.offer
            name = next((offer_names.label(each) for each in offers if each.name == wanted), wanted)
            instance = van.owner.instance_uuid
            what = f"a bind of {name}{f' for instance {instance}' if instance else ''} failed"
            remedy = remedies.failed(*where, van.unit.uuid, self._binding_of(van))
            yield self._show_for_van("failed", what, remedy, van, since=van.claimed_at)

    def _deployable_problems(self, part: DeployableContents, address: str) -> Problems:
        """Yield why a deployable is closed or unpublished, and what other software holds of it."""
        state, spec, host = part.state, part.state.deployable, self._host
        unknown = fpga_wiping.UNKNOWN_PROJECT
        if spec.closed:
            remedy = remedies.closed(host, address, spec.closed)
            yield self._show("closed", self._viewer.hide_uuids(spec.closed), remedy)
        elif state.reserved_for == unknown and not state.occupants():
            refusal = str(fpga_wiping.why_project_refused(spec, unknown, None))
            remedy = remedies.closed(host, address, refusal)
            is_unwiped = fpga_wiping.wiping_advice(spec)
            yield self._show("closed", refusal, remedies.unwiped(host) if is_unwiped else remedy)
        elif state.assignment.scheduler and (why := fpga_wiping.why_not_scheduled(spec)):
            yield self._show("unpublished", why, remedies.unwiped(host))
        if part.placement_fault:
            fault = self._viewer.hide_uuids(part.placement_fault)
            yield self._show("unpublished", fault, remedies.unpublished(host))
        if spec.foreign:
            holdings = fit.describe_holdings(spec, spec.foreign)
            yield self._show("foreign", holdings, remedies.foreign(host, address))

    def _van_problems(self, part: DeployableContents) -> Problems:
        """Yield a deployable's VANs that are unowned, lost, withheld or quarantined."""
        for van in part.vans:
            if van.unowned and self._viewer.sees_all:
                name = offer_names.label_by_id(part.state.deployable, van.unit.place.offer)
                remedy = remedies.unowned(self._host, van.unit.uuid)
                yield self._show_for_van("unowned", f"{name} has no owner", remedy, van)
            if van.state in audit.HARDWARE_PROBLEMS:
                name = offer_names.label_by_id(part.state.deployable, van.unit.place.offer)
                what = f"{name} {audit.HARDWARE_PROBLEMS[van.state].description}"
                kind, remedy = van.state.lower(), remedies.broken_unit(van.state, van.unit.uuid)
                if self._viewer.may_see(van):
                    yield self._show_for_van(kind, what, remedy, van)
                elif van.state not in WANTED:
                    yield self._show(kind, what, remedy, hidden=True)

    def _binding_of(self, van: Van) -> str | None:
        request = self._contents.request_of(van)
        return request.binding_uuid if request else None

    def _reason(self, given: str | None) -> str:
        return views.show_reason(self._viewer.ctx, given) or NO_BINDS

    def _show_for_van(
        self, kind: str, what: str, remedy: Remedy, van: Van, since: datetime | None = None
    ) -> replies.FleetProblem:
        """Build the problem of a VAN that the caller may see."""
        request = self._contents.request_of(van)
        return {
            **self._show(kind, f"{what}: {van.fault}" if van.fault else what, remedy, since=since),
            "van_uuid": van.unit.uuid,
            "instance_uuid": van.owner.instance_uuid,
            "project_id": van.owner.project_id,
            "device_profile_name": request.profile_name if request else None,
        }

    def _show(
        self,
        kind: str,
        detail: str,
        remedy: Remedy,
        *,
        since: datetime | None = None,
        hidden: bool = False,
    ) -> replies.FleetProblem:
        return {
            "kind": kind,
            "address": None,
            "detail": detail,
            **show_remedy(self._viewer.ctx, remedy, hidden=hidden),
            "since": views.format_time(since) if since else None,
            "van_uuid": None,
            "instance_uuid": None,
            "project_id": None,
            "device_profile_name": None,
        }
