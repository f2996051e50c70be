"""What one host offers to Kubernetes, given what its pending pods ask for."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from accel.model.hardware import Offer
from accel.model.scheduling import assignments, fit
from accel.model.scheduling.assignments import KUBERNETES, NOVA, SchedulerAssignment
from accel.model.scheduling.state import DeployableState

OFFERED, COMING, ELSEWHERE, REFUSED = "offered", "coming", "elsewhere", "refused"


@dataclass(frozen=True)
class PodDemand:
    key: str
    amount: int = 1
    offers: Collection[str] = ()
    resource_class: str | None = None
    traits: Collection[str] = ()
    deployables: Collection[str] = ()

    def accepts(self, offer: Offer) -> bool:
        """An offer for containers must be named, as a plain PGPU is one for a VM."""
        return (
            (offer.name in self.offers if self.offers else not offer.for_container)
            and self.resource_class in (None, offer.resource_class)
            and set(self.traits) <= set(offer.traits)
        )


@dataclass(frozen=True)
class DemandAnswer:
    key: str
    state: str
    reason: str | None = None


@dataclass(frozen=True)
class NodeRequest:
    """What a node's plugin says. Drains are answered by deployable, with their serials."""

    demands: Sequence[PodDemand] = ()
    withdrawn: Mapping[str, int] = field(default_factory=dict)
    kept: Mapping[str, int] = field(default_factory=dict)
    retire: bool = False
    """The node has gone, so nobody is left to answer a drain."""


@dataclass(frozen=True)
class KubernetesDeployable:
    """One of the host's deployables."""

    state: DeployableState
    nova_can_use: bool = False
    """Nova could use it, so Kubernetes has it only on demand."""
    off_limits: bool = False
    """Nova holds a unit, or Placement may show it though it is blank."""


def free_units_for_pods(site: DeployableState, offer: Offer) -> int:
    """Kubernetes would give the units of an IOMMU group to several pods."""
    room = fit.free_units(site.deployable, site.held, offer)
    return min(room, 1) if offer.one_owner else room


def assign_deployables(
    parts: Mapping[str, KubernetesDeployable], said: NodeRequest, now: datetime, hold: timedelta
) -> tuple[dict[str, SchedulerAssignment], list[DemandAnswer]]:
    """The new listing of each part, by its UUID, and an answer to each demand."""
    if said.retire:
        return {uuid: _retired(part) for uuid, part in parts.items()}, []
    followed = {uuid: _followed(uuid, part, said, now + hold) for uuid, part in parts.items()}
    host = _Host(parts, followed, now)
    # First those that need no change, so that a change for another does not take their card.
    met = {each.key: host.serve(each, changes=False) for each in said.demands}
    answers = [met[each.key] or host.serve(each) or host.refusal(each) for each in said.demands]
    return {uuid: host.left_over(uuid, hold) for uuid in parts}, answers


def _retired(part: KubernetesDeployable) -> SchedulerAssignment:
    current = part.state.assignment
    if current.scheduler != KUBERNETES:
        return replace(current, next_offer=None)
    return current if _in_use(part, current) else SchedulerAssignment(serial=current.serial + 1)


def _in_use(part: KubernetesDeployable, current: SchedulerAssignment) -> str | None:
    shape = part.state.deployable
    return assignments.type_in_use(
        shape, part.state.held, assignments.offerable_types(shape.offers), current.offer
    )


def _followed(
    uuid: str, part: KubernetesDeployable, said: NodeRequest, kept_until: datetime
) -> SchedulerAssignment:
    """After the plugin's answer to a drain, and whatever has been bound meanwhile."""
    current, offers = part.state.assignment, part.state.deployable.offers
    if current.scheduler != KUBERNETES:
        return current
    shown = [offer.name for offer in assignments.offered_together(offers, current.offer)]
    if used := _in_use(part, current):
        return current.open_to(KUBERNETES, shown[0] if used in shown else used)
    if not current.retyping:
        return current if shown or not offers else current.start_retype()
    if said.kept.get(uuid) == current.serial:
        return current.cancel_retype(kept_until)
    return current.finish_retype() if said.withdrawn.get(uuid) == current.serial else current


class _Host:
    def __init__(
        self,
        parts: Mapping[str, KubernetesDeployable],
        listings: dict[str, SchedulerAssignment],
        now: datetime,
    ):
        self._parts, self._listings, self._now = parts, listings, now
        self._promised: dict[str, Counter[str]] = {}

    def serve(self, demand: PodDemand, *, changes: bool = True) -> DemandAnswer | None:
        """All of it or nothing."""
        chosen, missing = [], demand.amount
        ways = filter(None, (self._way(uuid, demand) for uuid in self._allowed(demand)))
        for _, uuid, offer, units, after in sorted(ways, key=lambda way: way[0]):
            if missing and (changes or after == self._listings[uuid]):
                chosen.append((uuid, offer, min(units, missing), after))
                missing -= min(units, missing)
        if missing:
            return None
        for uuid, offer, units, after in chosen:
            self._listings[uuid] = after
            self._promised.setdefault(uuid, Counter())[offer] += units
        return DemandAnswer(
            demand.key, COMING if any(way[-1].retyping for way in chosen) else OFFERED
        )

    def refusal(self, demand: PodDemand) -> DemandAnswer:
        shapes = (self._parts[uuid].state.deployable for uuid in self._allowed(demand))
        if not any(
            demand.accepts(o) for shape in shapes for o in assignments.offerable_types(shape.offers)
        ):
            return DemandAnswer(demand.key, REFUSED, "no deployable of this host has such an offer")
        why = "too few of this host's deployables with such an offer are usable and idle or free"
        return DemandAnswer(demand.key, REFUSED, why)

    def left_over(self, uuid: str, hold: timedelta) -> SchedulerAssignment:
        """What becomes of a part that no demand, or no longer a demand, holds."""
        part, current = self._parts[uuid], self._listings[uuid]
        offers, used = part.state.deployable.offers, _in_use(part, current)
        if uuid in self._promised or (used and current.scheduler == KUBERNETES):
            return replace(current, idle_since=None)
        unclaimed = current.scheduler is None or (current.scheduler == NOVA and not used)
        # A card that can also go to a container is offered as that only on demand.
        usual = [offer for offer in offers if not offer.for_container] or offers
        if (
            unclaimed
            and assignments.has_one_mode(usual)
            and not (part.nova_can_use or part.off_limits)
        ):
            first = used or assignments.offerable_types(usual)[0].name
            return (
                current.start_retype(first)
                if current.scheduler
                else current.open_to(KUBERNETES, first)
            )
        if current.retyping:
            return current.start_retype()
        if (
            current.scheduler != KUBERNETES
            or not part.nova_can_use
            or current.is_on_hold(self._now)
        ):
            return current
        since = current.idle_since or self._now
        return (
            current.start_retype()
            if self._now >= since + hold
            else replace(current, idle_since=since)
        )

    def _allowed(self, demand: PodDemand) -> list[str]:
        return [
            uuid for uuid in self._parts if not demand.deployables or uuid in demand.deployables
        ]

    def _way(
        self, uuid: str, demand: PodDemand
    ) -> tuple[int, str, str, int, SchedulerAssignment] | None:
        """The least effort with which a part serves, the offer, its units, and the listing."""
        part, current = self._parts[uuid], self._listings[uuid]
        site, promised = part.state, self._promised.get(uuid, Counter())
        if site.closed or part.off_limits:
            return None
        offers = site.deployable.offers
        units = {
            o.name: free_units_for_pods(site, o) - promised[o.name]
            for o in assignments.offerable_types(offers)
            if demand.accepts(o)
        }

        def first(among: Sequence[Offer]) -> str | None:
            return next((o.name for o in among if units.get(o.name, 0) > 0), None)

        ours = current.offer if current.scheduler == KUBERNETES else None
        if not current.retyping and (offer := first(assignments.offered_together(offers, ours))):
            return 0, uuid, offer, units[offer], current
        if offer := first(assignments.offered_together(offers, current.next_offer)):
            return 2, uuid, offer, units[offer], current
        offer = first(offers)
        if offer is None or promised:
            return None
        if current.scheduler is None or (current.retyping and offer == ours):
            return 1, uuid, offer, units[offer], current.open_to(KUBERNETES, offer)
        if _in_use(part, current) or current.is_on_hold(self._now):
            return None
        effort = 3 if current.retyping else 5 if current.scheduler == NOVA else 4
        return effort, uuid, offer, units[offer], current.start_retype(offer)
