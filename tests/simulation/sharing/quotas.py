"""An admin who keeps changing quotas. No claim may pass one, and none is refused within it."""

import re

from tests.simulation.ownership import PROJECTS
from tests.simulation.scheduler import Violation
from tests.simulation.sharing import units
from tests.simulation.sharing.units import CARDS, TOLERANCE
from tests.support.api import new_uuid

EVENTS = (
    "quota set",
    "quota lowered below what is held",
    "quota raised",
    "quota deleted",
    "binding refused over quota",
    "server refused over quota",
    "pod refused over quota",
    "quota filled by a claim",
    "move at the quota",
    "evacuation past the quota",
    "member bound for itself",
)
REFUSAL = re.compile(r"over the quota of project (\S+): (\S+): limit")


class Quotas:
    def __init__(self, world, sharing):
        self._world, self._sharing, self._scheduler = world, sharing, world.scheduler
        offers = (offer for card in world.cards for offer in card.capacity if offer in units.OFFERS)
        self._classes = sorted({units.OFFERS[offer][0] for offer in offers})

    def begin(self):
        for project in PROJECTS:
            self._set(project)

    def options(self):
        """As in `Clients.act`: each a weight, an action, and what it may act on."""
        movable = [each for each in self._sharing.bound() if each.owner and not each.moved]
        return [
            (0.5, self._set, PROJECTS),
            (0.15, self.delete, list(self._sharing.state.quotas)),
            (1, self._move_at_limit, movable),
            (3, self._move_at_limit, [each for each in movable if each.by_nova]),
        ]

    def delete(self, project):
        self._world.clients.start(
            f"deleting the quota of {project}",
            *(self._world.clients.send, "DELETE", f"/v2/quotas/{project}"),
        )

    def check(self, commit):
        self._count_changes(commit)
        for project in dict.fromkeys(van.project for van in commit.claimed):
            claimed = [van for van in commit.claimed if van.project == project]
            request = self._sharing.request(claimed[0].request)
            quota = commit.before.quota_of(project)
            if request and request.by_member and not commit.old(claimed[0]):
                self._require_self_service(request, quota, claimed)
            for key, limit in quota.limits.items():
                if units.count_vans(claimed, key):
                    self._require_within(commit, request, project, key, limit)

    def answered(self, request, reply):
        """A refusal must be right for some state that the request could have seen."""
        if reply.status != 409 or not (refusal := REFUSAL.search(reply.fault)):
            return
        project, key = refusal.groups()
        states = self._sharing.states_since(request.sent_at)
        # Limit: with no Nova to ask, only the server's former VANs show an evacuation.
        # After a restore, they may be those of an earlier stay on the very host that it goes to.
        is_known = all(
            any(
                self._world.card_of(each.vans[uuid]).host.name != request.hostname
                for uuid in each.vans.keys() & request.evacuates
            )
            for each in states
        )
        if request.evacuates and is_known:
            raise Violation(6, f"the evacuation of {request} was refused: {reply.fault}")
        limit = min(each.quota_of(project).limits.get(key, float("inf")) for each in states)
        room = max(0, limit - max(self.held(each, project, key) for each in states))
        if request.replaces:
            room += min(units.count_vans(each.vans_of(request.replaces), key) for each in states)
        if units.count_profile(request.profile, key, max) <= room + TOLERANCE:
            raise Violation(6, f"{request} is within the quota, and was refused: {reply.fault}")
        kind = "server" if request.by_nova else "pod" if request.by_kubernetes else "binding"
        self._scheduler.count(f"{kind} refused over quota", request)

    def held(self, state, project, key):
        """A move counts as its larger half."""
        vans = [v for v in state.vans.values() if v.project == project and units.is_charged(v)]

        def half(request):
            return units.count_vans((van for van in vans if van.request == request.uuid), key)

        moves = (each for each in self._world.clients.requests if each.replaces)
        return units.count_vans(vans, key) - sum(min(half(m), half(m.replaces)) for m in moves)

    def allows(self, request, extreme):
        """Whether the quota now allows the largest units, by `max`, or the smallest, by `min`."""
        state = self._sharing.state
        quota = state.quota_of(request.owner)
        for key, limit in quota.limits.items():
            room = max(0, limit - self.held(state, request.owner, key))
            if units.count_profile(request.profile, key, extreme) > room + TOLERANCE:
                return False
        offers = (offer for group in units.GROUPS[request.profile] for offer in group.offers)
        return not request.by_member or _is_listed(quota, offers)

    def _require_within(self, commit, request, project, key, limit):
        before, after = (self.held(each, project, key) for each in (commit.before, commit.after))
        if after > max(before, limit) + TOLERANCE:
            if not (request and request.evacuates):
                what = f"{project} past its quota of {key}={limit}, from {before:g} to {after:g}"
                raise Violation(1, f"{request} took {what}")
            self._scheduler.count("evacuation past the quota", request)
        elif after > limit - TOLERANCE:
            moves = request and request.replaces
            event = "move at the quota" if moves else "quota filled by a claim"
            self._scheduler.count(event, request)

    def _require_self_service(self, request, quota, claimed):
        if not _is_listed(quota, (van.unit.place.offer for van in claimed)):
            raise Violation(1, f"a member made {request}, which {quota} does not let it")
        self._scheduler.count("member bound for itself", request)

    def _count_changes(self, commit):
        for project in PROJECTS:
            old, new = commit.before.quotas.get(project), commit.after.quotas.get(project)
            if old == new:
                continue
            self._scheduler.count("quota set" if new else "quota deleted", f"{project} {new}")
            for key, limit in new.limits.items() if old and new else ():
                if limit > old.limits.get(key, limit):
                    self._scheduler.count("quota raised", project)
                elif limit < self.held(commit.after, project, key) - TOLERANCE:
                    self._scheduler.count("quota lowered below what is held", project)

    def _set(self, project):
        scheduler, pick = self._scheduler, self._scheduler.pick
        limits = {CARDS: pick((0.5, 1, 1, 1.5, 2, 2))} if scheduler.chance(0.7) else {}
        if not limits or scheduler.chance(0.3):
            limits[pick(self._classes)] = pick((0, 1, 1, 2, 2, 3))
        if "leases" in self._sharing.parts and scheduler.chance(0.2):
            limits["max_duration"] = 20
        self._send(
            pick(("PUT", "PATCH")), project, limits | {"self_service": scheduler.chance(0.8)}
        )

    def _move_at_limit(self, request):
        """The quota is set to about what is held, an instance changes hosts, and another comes."""
        clients, pick = self._world.clients, self._scheduler.pick
        keys = (CARDS, *self._classes)
        key = pick(each for each in keys if units.count_profile(request.profile, each, max))
        held = self.held(self._sharing.state, request.owner, key)
        limit = held * pick((0.5, 1, 2))
        self._send("PATCH", request.owner, {key: limit if key == CARDS else int(limit)})
        (clients.evacuate if request.by_nova else clients.move)(request)
        clients.bind_for(request.owner, new_uuid(), request.profile, None)

    def _send(self, method, project, limits):
        clients, path = self._world.clients, f"/v2/quotas/{project}"
        clients.start(f"{method} {path} {limits}", clients.send, method, path, {"limits": limits})


def _is_listed(quota, offers):
    """Whether members may bind units of these offers."""
    covered = (any(units.count(offer, key) for key in quota.limits) for offer in offers)
    return quota.self_service and all(covered)
