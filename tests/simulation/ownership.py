"""Projects that bind onto each other's instances, and an admin who takes one unit of a binding."""

from tests.simulation import cards
from tests.simulation.scheduler import Violation
from tests.support.api import new_uuid

PROJECTS = ("red", "blue")
EVENTS = ("bind onto another's instance refused", "one unit of a binding released")


class Ownership:
    def __init__(self, world, clients):
        self._world, self._clients, self._scheduler = world, clients, world.scheduler

    def options(self, bound, roomy):
        """As in `Clients.act`: each a weight, an action, and what it may act on."""
        bindings = [each for each in bound if not each.by_nova]
        several = [each for each in bindings if not each.moved and _units(each) > 1]
        # A member's binding would give way, and get another instance.
        victims = [each for each in bindings if not (each.replaces or each).by_member]
        return [
            (0.4, self._intrude, victims),
            (0.2, self._race, roomy),
            (0.5, self._take_one_unit, several),
        ]

    def check(self):
        projects = {}
        for van in self._world.database.vans().values():
            if van.wanted and van.instance:
                first = projects.setdefault(van.instance, van.project)
                if first != van.project:
                    raise Violation(1, f"{van.instance} has units of {first} and of {van.project}")

    def answered(self, request, reply):
        if reply.status == 409 and "belongs to another project" in reply.fault:
            self._scheduler.count(EVENTS[0], str(request))

    def _intrude(self, victim):
        project = self._scheduler.pick([each for each in PROJECTS if each != victim.owner])
        self._clients.bind_for(project, victim.instance, victim.profile, None)

    def _race(self, card):
        """Two projects' first binds of one instance, each stopped after a few statements."""
        scheduler, instance = self._scheduler, new_uuid()
        usual, scheduler.preemption = scheduler.preemption, 0.5
        for project in PROJECTS:
            hostname = scheduler.pick([card.host.name, None])
            self._clients.bind_for(project, instance, scheduler.pick(card.profiles), hostname)
        scheduler.preemption = usual

    def _take_one_unit(self, request):
        clients = self._clients
        vans = [van for van in self._world.database.vans().values() if van.request == request.uuid]
        van = self._scheduler.pick(vans)
        clients.stop_guest(request)
        request.given_up = request.forced = True

        def take():
            clients.send("DELETE", f"/v2/vans/{van.uuid}")
            reply = clients.send("GET", f"/v2/bindings/{request.uuid}")
            if reply.status == 200 and len(reply.json["arqs"]) < _units(request):
                self._scheduler.count(EVENTS[1], str(request))
                if reply.json["state"] != "BindFailed" or not reply.json["fault"]:
                    raise Violation(2, f"{request} has lost a unit, and does not say so")

        clients.start(f"forcing a unit of {request}", take)


def _units(request):
    groups = cards.PROFILES[request.profile]
    return sum(
        int(n) for group in groups for key, n in group.items() if key.startswith("resources:")
    )
