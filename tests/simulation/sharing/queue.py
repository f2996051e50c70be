"""Requests that wait. Each that can fit is served, and what is held back for it stays free."""

from itertools import permutations

from tests.simulation import convergence
from tests.simulation.scheduler import Violation
from tests.simulation.sharing import units

TIMEOUTS = (5, 60)
EVENTS = (
    "request queued",
    "queued request served",
    "queued request served within a second",
    "queued request cancelled",
    "queued request expired",
    "queue served by both conductors",
    "card held back",
    "hold ran out",
    "held-back card given to its request",
    "bind refused for a held-back card",
    "granted unit bound on a held-back card",
)
HOLD_TIMES = "select name, held_for, held_until from accel_deployables where held_until is not null"


class Queue:
    def __init__(self, world, sharing):
        self._world, self._sharing, self._scheduler = world, sharing, world.scheduler
        self._deadlines, self._cancelled, self._servers = {}, set(), set()

    def options(self):
        clients, held_back = self._world.clients, self._sharing.state.held_back
        return [
            (1.5 / (1 + len(self._waiting())), self._join, clients.taken()),
            (0.3, clients.release, self._waiting()),
            (1.5, clients.bind, [c for c in self._world.cards if c.deployable in held_back]),
        ]

    def check(self, commit):
        before, after, count = commit.before, commit.after, self._scheduler.count
        for request in map(self._sharing.request, after.queued):
            if request.uuid not in before.queued:
                count("request queued", request)
                if timeout := request.fields.get("queue_timeout"):
                    self._deadlines[request] = commit.began + timeout
        for request in map(self._sharing.request, before.queued):
            if request.uuid not in after.queued:
                self._check_leaving(commit, request)
        for van in (each for each in commit.claimed if not commit.old(each)):
            request = self._sharing.request(van.request)
            if request in self._cancelled:
                raise Violation(3, f"{request} was cancelled, and has been served")
            if holder := before.held_back.get(van.unit.deployable):
                self._require_entitled(commit, request, self._sharing.request(holder))
        for name in after.held_back.keys() - before.held_back.keys():
            count("card held back", name)
        if before.held_back.keys() - after.held_back.keys() and self._resting():
            count("hold ran out")

    def answered(self, request, reply):
        if reply.status >= 400 and "held back" in reply.fault:
            if request.by_nova or request.by_kubernetes:
                raise Violation(1, f"{request} was granted a unit, and refused: {reply.fault}")
            self._scheduler.count("bind refused for a held-back card", request)

    def restored(self):
        """Limit: the backup may have a request that was cancelled since."""
        self._cancelled.clear()

    def settle(self):
        """Make room bit by bit, until only requests are left that nothing could serve."""
        clients, sharing = self._world.clients, self._sharing
        sharing.wait(self.complaints)
        while self._waiting() and (sharing.holding() or sharing.state.quotas):
            waiting = len(self._waiting())
            if request := self._scheduler.pick(sharing.holding()):
                clients.stop_guest(request)
                clients.release(request, force=True)
            else:
                sharing.quotas.delete(min(sharing.state.quotas))
            self._require_served_within_a_second()
            if len(self._waiting()) < waiting:
                self._scheduler.count("queued request served within a second")
            sharing.wait(self.complaints)
        for request in self._waiting():
            clients.release(request)
        sharing.wait(self.complaints)

    def complaints(self):
        """What is wrong once nothing has changed for a while."""
        sharing, clocks = self._sharing, self._world.clocks
        yield from self._unserved(_room_now)
        for request in self._waiting():
            # Limit: a request's timeout goes by the clock alone.
            is_late = self._scheduler.seconds > self._deadlines.get(request, float("inf"))
            if is_late and not clocks.was_wrong:
                yield f"{request} is still queued after its timeout"
        for name, uuid, until in self._world.database.rows(HOLD_TIMES):
            if holder := sharing.request(uuid):
                if uuid not in sharing.state.queued or not sharing.quotas.allows(holder, min):
                    yield f"{name} is held back for {holder}, which cannot be served"
                if until < str(clocks.now()):
                    yield f"{name} is held back past {until}"
        if not (sharing.state.held_back or self._resting()):
            for request in self._waiting():
                if self._fits(request, _room_once_emptied):
                    yield f"nothing is held back for {request}"

    def _require_served_within_a_second(self):
        self._world.run_until_idle()
        for _ in range(4):
            self._world.pass_time(0.25)
            self._world.run_until_idle()
            if not (complaint := next(self._unserved(self._room_at_once), None)):
                return
        raise convergence.unsettled(f"a second after room appeared, {complaint}")

    def _unserved(self, room):
        for request in self._waiting():
            if self._fits(request, room):
                yield f"{request} fits, and is still queued"

    def _room_at_once(self, card, offer, vans):
        """Limit: the queue waits for a Kubernetes node to withdraw a card, for up to a minute."""
        is_offered = any(each["supply"]["scheduler"] == "kubernetes" for each in self._shown(card))
        return 0 if is_offered else _room_now(card, offer, vans)

    def _fits(self, request, room):
        """Whether the quota and the cards are certain to allow it. `room` counts a card's units."""
        if not self._sharing.quotas.allows(request, max):
            return False
        groups, state = units.GROUPS[request.profile], self._sharing.state

        def has_room(group, card):
            vans = [v for v in state.vans.values() if v.live and self._world.card_of(v) is card]
            offer, holder = group.offer_on(card), state.held_back.get(card.deployable, request.uuid)
            if not offer or holder != request.uuid or card.foreign:
                return False
            is_sound = all(van.state == "Ready" and van.instance for van in vans)
            return is_sound and room(card, offer, vans) >= group.amount and self._is_open(card)

        return any(
            all(map(has_room, groups, chosen))
            for host in self._world.hosts.values()
            if request.hostname in (None, host.name)
            for chosen in permutations(host.cards, len(groups))
        )

    def _is_open(self, card):
        """Whether nothing but a hold closes it to anyone. `convergence` checks the other causes."""
        if card.machine_list == "fpgas" and not card.host.blanks.waived:
            return False  # It may be reserved for its last project.
        if card.shows_secret():
            return False  # It serves only requests that name a bitstream.
        if len(card.host.cards) > 2 and any(each.openables() for each in card.host.cards):
            return False  # A board's free GPUs may be no partition.
        # That a foreign unit has gone, or Fabric Manager is back, shows at the next inspection.
        shown = (each for each in self._shown(card) if each["offers"] and not each["foreign"])
        reasons = [each["unavailable"] for each in shown]
        return any(not why or "held back" in why for why in reasons)

    def _shown(self, card):
        shown = self._world.services.api.all("deployables", f"hostname={card.host.name}")
        return [each for each in shown if each["name"] == card.deployable]

    def _check_leaving(self, commit, request):
        count = self._scheduler.count
        ((state, fault),) = self._world.database.rows(
            f"select state, fault from accel_bindings where uuid = '{request.uuid}'"
        )
        if commit.after.vans_of(request):
            count("queued request served", request)
            if self._servers == {*self._sharing.conductors} - {commit.task.service}:
                count("queue served by both conductors")
            self._servers.add(commit.task.service)
        elif state == "Released" and request.given_up:
            count("queued request cancelled", request)
            self._cancelled.add(request)
        elif "queue_timeout" in (fault or ""):
            is_early = self._scheduler.seconds < self._deadlines.get(request, float("inf"))
            if is_early and not self._world.clocks.was_wrong:
                raise Violation(3, f"{request} was still waiting for its turn, and expired")
            count("queued request expired", request)
        elif fault and self._has_lost_its_right(request):
            count("queued request failed", f"{request}: {fault}")
        else:
            raise Violation(3, f"{request} has left the queue as {state}: {fault}")

    def _has_lost_its_right(self, request):
        """Whether, since it was sent, its quota has forbidden it or its host has been forgotten."""
        host = self._world.hosts.get(request.hostname)
        if host and any(card.dismissed or card.restored for card in host.cards):
            return True
        states = self._sharing.states_since(request.sent_at)
        return any(
            (request.by_member and not quota.self_service)
            or request.fields.get("duration", 0) > (quota.max_duration or float("inf"))
            for quota in (state.quota_of(request.owner) for state in states)
        )

    def _require_entitled(self, commit, request, holder):
        """Apart from its own request, only a queued one that is no smaller may have the card."""
        if request is holder:
            self._scheduler.count("held-back card given to its request", request)
        elif request and (request.by_nova or request.by_kubernetes):
            self._scheduler.count("granted unit bound on a held-back card", request)
        elif request and (
            request.uuid not in commit.before.queued
            or self._size(request, max) < self._size(holder, min)
        ):
            raise Violation(1, f"{request} was given a card that is held back for {holder}")

    def _size(self, request, extreme):
        """How many cards it fills, on the cards on which that is most or least."""
        groups = units.GROUPS[request.profile]
        return max(
            extreme(
                group.amount * groups.count(group) / card.capacity[offer]
                for card in self._world.cards
                if (offer := group.offer_on(card))
            )
            for group in groups
            if any(map(group.offer_on, self._world.cards))
        )

    def _resting(self):
        """Whether a hold has run out, after which its host is left open for a while."""
        return any(not uuid for _, uuid, _ in self._world.database.rows(HOLD_TIMES))

    def _join(self, card):
        self._world.clients.bind(card, queue=True)

    def _waiting(self):
        return list(map(self._sharing.request, self._sharing.state.queued))


def _room_now(card, offer, vans):
    if card.named:
        return card.room_for(offer)
    return 0 if vans else card.capacity[offer]


def _room_once_emptied(card, offer, _vans):
    return card.capacity[offer]
