"""Clients that race the end of their leases. None ends early or under a guest; idle ones end."""

from dataclasses import dataclass
from functools import partial

from greenlet import getcurrent

from accel.model.messages import CheckUse, UseReport
from tests.simulation.scheduler import Violation

DURATIONS = (1, 1, 3, 10, 40)
ANSWER_VALID = 10
"""Seconds for which an agent's word that a unit is unused counts."""
RACES = ("attach", "open", "extension", "move", "late answer")
OVERDUE = {"is attached": "attached", "is a drive": "a drive", "being moved": "in a move"}
EVENTS = (
    "lease expired",
    "lease extended",
    "lease of a drive outlasted the run",
    "lease overdue: open or unknown",
    *(f"lease overdue: {each}" for each in OVERDUE.values()),
    *(f"expiry raced by: {each}" for each in RACES),
)
OVERDUE_ROWS = "select uuid, overdue from accel_bindings where overdue is not null"


@dataclass
class Lease:
    """In real time. Both bindings of a move have the same one."""

    end: float
    unextended_end: float
    is_exact: bool = True
    """If not, it only may not end before `end`."""


class Leases:
    def __init__(self, world, sharing):
        self._world, self._sharing, self._scheduler = world, sharing, world.scheduler
        self._leases = {}
        """By request."""
        self._extensions = {}
        """By task: the request and the seconds that it is about to add."""
        self._asked_at, self._opened_at = {}, {}
        """The step of each question to an agent; the step and the time of each open VAN."""
        self._overdue = set()

    def options(self):
        leased = [each for each in self._sharing.bound() if each in self._leases]
        running = [each for each in leased if self._leases[each].end > self._scheduler.seconds]
        return [
            (0.3, self._extend, leased),
            (0.3, self._leave_idle, leased),
            (4, self._run_out, running),
        ]

    def _answers_to_race(self):
        """The answers in flight that would let a lease end."""
        return [
            each
            for each in self._world.network.envelopes
            if isinstance(each.message, UseReport) and not each.message.in_use
        ]

    def _race(self, envelope):
        """A client acts while the agent's answer is on its way."""
        world, clients, scheduler = self._world, self._world.clients, self._scheduler
        request, race = self._sharing.request(envelope.message.binding), scheduler.pick(RACES)
        if request not in self._sharing.bound() or (race == "move" and request.moved):
            return
        scheduler.count(f"expiry raced by: {race}", request)
        actions = {"attach": clients.attach, "extension": self._extend, "move": clients.move}
        with scheduler.preempting(0 if scheduler.chance(0.7) else scheduler.preemption):
            actions.get(race, clients.boot)(request)
        if race == "late answer":
            self.watch()
            world.pass_time(ANSWER_VALID + 1)

    def watch(self):
        """After each step."""
        now = self._scheduler.steps, self._scheduler.seconds
        opened = (uuid for each in self._world.clients.requests for *_, uuid in each.opened)
        self._opened_at = {uuid: self._opened_at.get(uuid, now) for uuid in opened}
        for message in (each.message for each in self._world.network.envelopes):
            if isinstance(message, CheckUse):
                self._asked_at.setdefault((message.binding, message.asked_at), now[0])

    def check(self, commit):
        if extension := self._extensions.pop(commit.task, None):
            self._add(*extension, commit.began)
        for van in commit.claimed:
            self._begin(commit, van)
        answer = getattr(commit.task, "message", None)
        if isinstance(answer, UseReport) or getattr(commit.task, "name", None) == "leases":
            for uuid in dict.fromkeys(van.request for van in commit.released):
                self._require_free_to_end(commit, self._sharing.request(uuid), answer)
            self._count_overdue()

    def restored(self):
        """Limit: the backup may lack an extension, or have a lease that an adoption has ended."""
        for lease in self._leases.values():
            lease.end, lease.is_exact = lease.unextended_end, False

    def settle(self):
        """The guests stop and are detached. Then each lease must end, unless it has a drive."""
        for request in (each for each in self._sharing.holding() if each in self._leases):
            self._leave_idle(request)
        self._sharing.wait(self._left_over)
        for request in self._leases:
            if self._is_over(request) and self._has_drive(self._sharing.state.vans_of(request)):
                self._sharing.wait(partial(self._not_overdue, request))
                self._scheduler.count("lease of a drive outlasted the run", request)

    def _leave_idle(self, request):
        self._world.clients.stop_guest(request)
        self._world.clients.detach_soon(request)

    def _run_out(self, request):
        """Time passes until its lease ends, with the binding in use or not."""
        clients, scheduler = self._world.clients, self._scheduler
        uses = [clients.attach, clients.boot, *[clients.move] * (not request.moved)]
        scheduler.pick([*uses, *[self._leave_idle] * 3])(request)
        self._world.pass_time(self._leases[request].end - scheduler.seconds)
        self._world.run_until_idle(self._answers_to_race)
        if answer := scheduler.pick(self._answers_to_race()):
            self._race(answer)

    def _left_over(self):
        rows = self._world.database.rows("select instance_uuid from accel_arqs where incoming")
        moving = {instance for (instance,) in rows}
        for request, lease in self._leases.items():
            vans = self._sharing.state.vans_of(request)
            is_idle = vans and all(van.state == "Ready" and not van.attached for van in vans)
            is_kept = request.instance in moving or self._has_drive(vans)
            if lease.is_exact and is_idle and not is_kept:
                yield f"the lease of {request} ends at {lease.end:g} s, and it is not released"

    def _is_over(self, request):
        lease = self._leases[request]
        return lease.is_exact and lease.end < self._scheduler.seconds

    def _not_overdue(self, request):
        if not self._world.services.api.get(f"/v2/bindings/{request.uuid}")["overdue"]:
            yield f"{request} is not shown as overdue"

    def _begin(self, commit, van):
        request = self._sharing.request(van.request)
        if not request or request.by_nova or request.by_kubernetes:
            return
        longest = commit.before.quota_of(van.project).max_duration
        seconds = request.fields.get("duration", longest)
        if commit.old(van):  # An adoption gives no lease.
            self._leases.pop(request, None)
        elif request.replaces:
            if request.replaces in self._leases:
                self._leases[request] = self._leases[request.replaces]
        elif seconds:
            if longest and seconds > longest:
                raise Violation(1, f"{request} got {seconds} s, past max_duration={longest}")
            self._leases[request] = Lease(commit.began + seconds, commit.began + seconds)
        else:
            self._leases.pop(request, None)

    def _extend(self, request):
        body = {"duration": self._scheduler.pick(DURATIONS[2:])}

        def send():
            self._extensions[getcurrent()] = request, body["duration"]
            self._world.clients.send("POST", f"/v2/bindings/{request.uuid}/extend", body)

        self._world.clients.start(f"extending {request} by {body['duration']} s", send)

    def _add(self, request, seconds, now):
        self._scheduler.count("lease extended", request)
        if lease := self._leases.get(request):
            # Limit: an extension goes by the clock, so one that has been wrong may lengthen it.
            lease.is_exact &= not self._world.clocks.was_wrong
            lease.end = (max(lease.end, now) if lease.is_exact else lease.end) + seconds

    def _require_free_to_end(self, commit, request, answer):
        vans, lease = commit.before.vans_of(request), self._leases.get(request)
        restored = self._scheduler.counts["database restored"]
        if not (lease or (restored and not request.by_nova and not request.by_kubernetes)):
            raise Violation(1, f"{request} has no lease, and expired")
        if lease and commit.began < lease.end and not self._world.clocks.services_disagree:
            raise Violation(1, f"{request} expired {lease.end - commit.began:g} s early")
        if any(van.attached for van in vans):
            raise Violation(1, f"{request} expired while it was attached")
        if self._has_drive(vans):
            raise Violation(1, f"{request} expired with a drive")
        for new in (each for each in self._world.clients.requests if each.replaces):
            halves = new, new.replaces
            if request in halves and all(map(commit.before.vans_of, halves)):
                raise Violation(1, f"{request} expired in a move")
        for van in vans:
            if van.uuid in self._opened_at:
                self._require_just_opened(commit, request, answer, *self._opened_at[van.uuid])
        request.given_up = True
        self._scheduler.count("lease expired", request)

    def _require_just_opened(self, commit, request, answer, step, seconds):
        """Limit: a guest may open a unit after the agent has looked. The unit is then withheld."""
        if not answer or step < self._asked_at[answer.binding, answer.asked_at]:
            raise Violation(1, f"{request} expired while it was open")
        if commit.began - seconds > ANSWER_VALID and not self._world.clocks.was_wrong:
            raise Violation(
                1, f"{request} expired {commit.began - seconds:g} s after it was opened"
            )
        self._scheduler.count("lease expired just after an open", request)

    def _has_drive(self, vans):
        return any(self._world.card_of(van).machine_list == "drives" for van in vans)

    def _count_overdue(self):
        for uuid, why in self._world.database.rows(OVERDUE_ROWS):
            kind = next((v for k, v in OVERDUE.items() if k in why), "open or unknown")
            if "does not count" not in why and (uuid, kind) not in self._overdue:
                self._overdue.add((uuid, kind))
                self._scheduler.count(f"lease overdue: {kind}", f"{uuid[:8]}: {why}")
