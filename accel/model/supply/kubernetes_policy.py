"""Decides what one host offers to Kubernetes, given what its pending pods ask for."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import IntEnum, StrEnum
from typing import NamedTuple

from accel.model.hardware import Offer
from accel.model.scheduling import assignments, fit
from accel.model.scheduling.assignments import (
    KUBERNETES,
    NOVA,
    Recall,
    RecallState,
    SchedulerAssignment,
)
from accel.model.scheduling.state import DeployableState


class DemandState(StrEnum):
    OFFERED = "offered"
    COMING = "coming"
    """It will be offered once a deployable has been retyped."""
    ELSEWHERE = "elsewhere"
    """Another host serves it."""
    REFUSED = "refused"


@dataclass(frozen=True)
class PodDemand:
    """Units that a pending pod needs. A field that is empty sets no limit."""

    key: str
    amount: int = 1
    offers: Collection[str] = ()
    resource_class: str | None = None
    traits: Collection[str] = ()
    deployables: Collection[str] = ()

    def accepts(self, offer: Offer) -> bool:
        """Return whether an offer suits this demand.

        An offer for containers must be named, as a plain PGPU is one for a VM.
        """
        return (
            (offer.name in self.offers if self.offers else not offer.for_container)
            and self.resource_class in (None, offer.resource_class)
            and set(self.traits) <= set(offer.traits)
        )


@dataclass(frozen=True)
class DemandAnswer:
    key: str
    state: DemandState
    reason: str | None = None


@dataclass(frozen=True)
class NodeRequest:
    """One call of a node's plugin: its pods' demands, and its answers to retypes."""

    demands: Sequence[PodDemand] = ()
    withdrawn: Mapping[str, int] = field(default_factory=dict)
    """The retypes that may finish: by deployable, the serial of its assignment."""
    kept: Mapping[str, int] = field(default_factory=dict)
    """Likewise, the retypes to cancel, because Kubernetes had already granted a unit."""
    retire: bool = False
    """The node has gone, so nobody is left to answer a retype."""


@dataclass(frozen=True)
class KubernetesDeployable:
    """One of the host's deployables, with Nova's interest in it."""

    state: DeployableState
    nova_can_use: bool = False
    """Nova could use it, so Kubernetes has it only on demand."""
    off_limits: bool = False
    """Nova holds a unit, or Placement may show it though it is blank."""


def free_units_for_pods(state: DeployableState, offer: Offer) -> int:
    """Return how many free units of an offer Kubernetes may be shown.

    Units that must go to one owner count as one, or it would give them to several pods.
    """
    room = fit.free_units(state.deployable, state.held, offer)
    return min(room, 1) if offer.one_owner else room


def assign_deployables(
    deployables: Mapping[str, KubernetesDeployable],
    request: NodeRequest,
    now: datetime,
    hold: timedelta,
) -> tuple[dict[str, SchedulerAssignment], list[DemandAnswer]]:
    """Return the new assignment of each of a host's deployables, and an answer to each demand.

    Deployables are known by their UUIDs.
    """
    if request.retire:
        return {uuid: _after_retirement(each) for uuid, each in deployables.items()}, []
    current = {
        uuid: _updated_assignment(uuid, each, request, now + hold)
        for uuid, each in deployables.items()
    }
    for uuid, each in deployables.items():
        current[uuid] = _updated_recall(uuid, current[uuid], each.state, request, now)
    planner = _HostPlanner(deployables, current, now)
    # First those that need no change, so that a change for another does not take their card.
    served = {each.key: planner.serve(each, may_change=False) for each in request.demands}
    answers = [
        served[each.key] or planner.serve(each) or planner.refuse(each) for each in request.demands
    ]
    return {
        uuid: _with_former_types(planner.final_assignment(uuid, hold), each.state)
        for uuid, each in deployables.items()
    }, answers


def _with_former_types(new: SchedulerAssignment, state: DeployableState) -> SchedulerAssignment:
    """Return the assignment with those types that were on offer before, and are still in use."""
    old, offers = state.assignment, state.deployable.offers
    if (old.scheduler, new.scheduler) != (KUBERNETES, KUBERNETES):
        return new
    before, now = (
        {offer.name for offer in assignments.offered_together(offers, each.offer)}
        for each in (old, new)
    )
    held = {each.place.offer for each in fit.without_cleaning(state.held)}
    return replace(new, former_types=tuple(sorted(held & {*before, *old.former_types} - now)))


def _after_retirement(deployable: KubernetesDeployable) -> SchedulerAssignment:
    """Return the assignment once the node has left: no longer Kubernetes', unless it is in use."""
    current = replace(deployable.state.assignment, recall=None)
    if current.scheduler != KUBERNETES:
        return replace(current, next_offer=None)
    if _type_in_use(deployable, current):
        return current
    return SchedulerAssignment(serial=current.serial + 1)


def _type_in_use(deployable: KubernetesDeployable, current: SchedulerAssignment) -> str | None:
    state = deployable.state
    types = assignments.offerable_types(state.deployable.offers)
    return assignments.type_in_use(state.deployable, state.held, types, current.offer)


def _updated_assignment(
    uuid: str, deployable: KubernetesDeployable, request: NodeRequest, hold_until: datetime
) -> SchedulerAssignment:
    """Return the assignment after any binds, lost offers, and the plugin's answer to a retype."""
    current, offers = deployable.state.assignment, deployable.state.deployable.offers
    if current.scheduler != KUBERNETES:
        return current
    offered = [offer.name for offer in assignments.offered_together(offers, current.offer)]
    state, used = deployable.state, _type_in_use(deployable, current)
    if used and not assignments.is_retyping_free_part(current, state.deployable, state.held):
        return current.open_to(KUBERNETES, offered[0] if used in offered else used)
    if not current.retyping:
        type_has_gone = offers and not offered
        return current.start_retype() if type_has_gone else current
    if request.kept.get(uuid) == current.serial:
        return current.cancel_retype(hold_until)
    if request.withdrawn.get(uuid) == current.serial:
        return current.finish_retype()
    return current


def _updated_recall(
    uuid: str,
    current: SchedulerAssignment,
    state: DeployableState,
    request: NodeRequest,
    now: datetime,
) -> SchedulerAssignment:
    """Return the assignment after the node's answer to a recall, or after that recall's end.

    A card that is held back is recalled at once and stays so: it is then ready when it has room.
    """
    recall, serial = current.recall, current.serial
    if recall is None:
        is_wanted = state.held_back and current.scheduler == KUBERNETES and not current.retyping
        return current.start_recall(now) if is_wanted else current
    if recall.state is RecallState.ASKED:
        if request.kept.get(uuid) == serial:
            return replace(current, recall=Recall(RecallState.KEPT, now), serial=serial + 1)
        if request.withdrawn.get(uuid) == serial:
            return replace(current, recall=Recall(RecallState.WITHDRAWN, now))
        return current
    if recall.has_run_out(now) and not (state.held_back and recall.state is RecallState.WITHDRAWN):
        return replace(current, recall=None, serial=serial + 1)
    return current


class _Effort(IntEnum):
    """What it takes for a deployable to serve a demand, the least first."""

    ALREADY_OFFERED = 0
    RETYPE_FREE_PART = 1
    """It takes longer than the next, but leaves an idle deployable whole."""
    OPEN = 2
    AWAIT_RETYPE = 3
    REDIRECT_RETYPE = 4
    RETYPE = 5
    TAKE_FROM_NOVA = 6


class _Option(NamedTuple):
    """One deployable's way to serve a demand."""

    effort: _Effort
    uuid: str
    offer: str
    units: int
    assignment: SchedulerAssignment


class _HostPlanner:
    """Gives one host's deployables to demands, and keeps count of the units it has promised."""

    def __init__(
        self,
        deployables: Mapping[str, KubernetesDeployable],
        current: dict[str, SchedulerAssignment],
        now: datetime,
    ) -> None:
        self._deployables, self._assignments, self._now = deployables, current, now
        self._promised: dict[str, Counter[str]] = {}

    def serve(self, demand: PodDemand, *, may_change: bool = True) -> DemandAnswer | None:
        """Promise a demand all its units, with the least effort, or none and return None."""
        options = filter(None, (self._best_option(uuid, demand) for uuid in self._allowed(demand)))
        chosen, missing = [], demand.amount
        for option in sorted(options, key=lambda option: option.effort):
            if missing and (may_change or option.assignment == self._assignments[option.uuid]):
                units = min(option.units, missing)
                chosen.append(option._replace(units=units))
                missing -= units
        if missing:
            return None
        for option in chosen:
            self._assignments[option.uuid] = option.assignment
            self._promised.setdefault(option.uuid, Counter())[option.offer] += option.units
        waits = any(option.assignment.retyping for option in chosen)
        return DemandAnswer(demand.key, DemandState.COMING if waits else DemandState.OFFERED)

    def refuse(self, demand: PodDemand) -> DemandAnswer:
        """Return the answer that says why this host cannot serve a demand."""
        specs = (self._deployables[uuid].state.deployable for uuid in self._allowed(demand))
        types = (offer for spec in specs for offer in assignments.offerable_types(spec.offers))
        why = "too few of this host's deployables with such an offer are usable and idle or free"
        if not any(map(demand.accepts, types)):
            why = "no deployable of this host has such an offer"
        return DemandAnswer(demand.key, DemandState.REFUSED, why)

    def final_assignment(self, uuid: str, hold: timedelta) -> SchedulerAssignment:
        """Return a deployable's assignment once all the demands have been served.

        One that no demand needs goes to Kubernetes if nobody else can use it, and back to Nova
        after it has been idle for `hold`. A free part's retype ends with its demand.
        """
        deployable, current = self._deployables[uuid], self._assignments[uuid]
        offers, used = deployable.state.deployable.offers, _type_in_use(deployable, current)
        if uuid not in self._promised and current.free_part_as and current.scheduler == KUBERNETES:
            return current.open_to(KUBERNETES, current.offer or current.free_part_as)
        if uuid in self._promised or (used and current.scheduler == KUBERNETES):
            return replace(current, idle_since=None)
        unclaimed = current.scheduler is None or (current.scheduler == NOVA and not used)
        wanted_by_nova = deployable.nova_can_use or deployable.off_limits
        # A card that can also go to a container is offered as that only on demand.
        usual = [offer for offer in offers if not offer.for_container] or offers
        if unclaimed and not wanted_by_nova and assignments.has_one_mode(usual):
            offer = used or assignments.offerable_types(usual)[0].name
            if current.scheduler:
                return current.start_retype(offer)
            return current.open_to(KUBERNETES, offer)
        if current.retyping:
            return current.start_retype(next_offer=None)  # No demand waits for it any more.
        may_go_to_nova = current.scheduler == KUBERNETES and deployable.nova_can_use
        if not may_go_to_nova or current.is_on_hold(self._now):
            return current
        idle_since = current.idle_since or self._now
        if self._now >= idle_since + hold:
            return current.start_retype()
        return replace(current, idle_since=idle_since)

    def _allowed(self, demand: PodDemand) -> list[str]:
        named = demand.deployables
        return [uuid for uuid in self._deployables if not named or uuid in named]

    def _best_option(self, uuid: str, demand: PodDemand) -> _Option | None:
        """Return the way with the least effort for a deployable to serve a demand, if any."""
        deployable, current = self._deployables[uuid], self._assignments[uuid]
        state, promised = deployable.state, self._promised.get(uuid, Counter())
        is_recalled = current.recall_state not in (None, RecallState.KEPT)
        if state.closed or deployable.off_limits or is_recalled:
            return None
        offers = state.deployable.offers
        free = {
            each.name: free_units_for_pods(state, each) - promised[each.name]
            for each in assignments.offerable_types(offers)
            if demand.accepts(each)
        }

        def first_with_room(among: Sequence[Offer]) -> str | None:
            return next((each.name for each in among if free.get(each.name, 0) > 0), None)

        ours = current.offer if current.scheduler == KUBERNETES else None
        offer = first_with_room(assignments.offered_together(offers, ours))
        if offer and not current.retyping:
            return _Option(_Effort.ALREADY_OFFERED, uuid, offer, free[offer], current)
        coming = current.next_offer or (ours and current.free_part_as)
        offer = first_with_room(assignments.offered_together(offers, coming))
        if offer:
            return _Option(_Effort.AWAIT_RETYPE, uuid, offer, free[offer], current)
        offer = first_with_room(offers)
        if offer is None or promised:
            return None
        if current.scheduler is None or (current.retyping and offer == ours):
            opened = current.open_to(KUBERNETES, offer)
            return _Option(_Effort.OPEN, uuid, offer, free[offer], opened)
        if current.is_on_hold(self._now):
            return None
        if _type_in_use(deployable, current):
            mixable = assignments.mixable_types(state.deployable, state.held)
            offer = first_with_room(mixable) if ours else None
            if offer is None:
                return None
            retyping = current.start_free_part_retype(offer)
            return _Option(_Effort.RETYPE_FREE_PART, uuid, offer, free[offer], retyping)
        if current.retyping:
            effort = _Effort.REDIRECT_RETYPE
        elif current.scheduler == NOVA:
            effort = _Effort.TAKE_FROM_NOVA
        else:
            effort = _Effort.RETYPE
        return _Option(effort, uuid, offer, free[offer], current.start_retype(offer))
