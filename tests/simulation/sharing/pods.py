"""Kubernetes on one host: it learns what is on offer, grants a unit, and binds that later."""

from tests.simulation.clients import Request
from tests.simulation.ownership import PROJECTS
from tests.simulation.scheduler import Violation
from tests.simulation.sharing import units
from tests.support.api import new_uuid

OWN_PROJECT = "kube"
EVENTS = ("pod bound", "pod's unit transferred", "held-back card hidden from Kubernetes")


class Pods:
    def __init__(self, world, sharing):
        self._world, self._sharing, self._scheduler = world, sharing, world.scheduler
        self._host = world.scheduler.pick(world.hosts.values())
        self._path = f"/v2/supply/{self._host.name}"
        self._granted, self._retyping = {}, {}
        """By request, the deployable's name; by deployable, the serial to confirm."""

    def options(self):
        cards = [each for each in self._host.cards if each.machine_list != "fpgas"]
        pods = [each for each in self._sharing.bound() if each.by_kubernetes]
        held_back = self._sharing.state.held_back
        return [
            (1, self._schedule, cards),
            (0.7, self._bind, self._granted),
            (8, self._bind, [r for r, name in self._granted.items() if name in held_back]),
            (3, self._transfer, [r for r in pods if r.fields["project_id"] == OWN_PROJECT]),
        ]

    def check(self, commit):
        for van in commit.claimed:
            if (request := self._sharing.request(van.request)) and request.by_kubernetes:
                self._scheduler.count(EVENTS[bool(commit.old(van))], request)

    def _schedule(self, card):
        single = [p for p in card.profiles if [g.amount for g in units.GROUPS[p]] == [1]]
        profile = self._scheduler.pick(single)
        request = Request(new_uuid(), new_uuid(), profile, None)
        offer = units.GROUPS[profile][0].offer_on(card)
        self._world.clients.start(f"scheduling {request}", self._ask_and_grant, request, offer)

    def _ask_and_grant(self, request, offer):
        began = self._scheduler.steps
        body = {"demands": [{"key": request.uuid, "offers": [offer]}], "withdrawn": self._retyping}
        reply = self._world.clients.send("PUT", self._path, body)
        shown = reply.json["deployables"] if reply.status == 200 else []
        self._retyping = {d["uuid"]: d["serial"] for d in shown if d["state"] == "draining"}
        for each in shown:
            free = {entry["name"] for entry in each["offers"] if entry["free"]}
            if all(each["name"] in s.held_back for s in self._sharing.states_since(began)):
                if free:
                    raise Violation(1, f"{each['name']} is held back, and on offer to Kubernetes")
                self._scheduler.count(EVENTS[2], each["name"])
            if offer in free and not request.fields:
                # DRA names the pod's project at once. A device plugin learns it only later.
                project = self._scheduler.pick((*PROJECTS, OWN_PROJECT))
                request.fields = {"scheduler": "kubernetes", "deployable_uuid": each["uuid"]}
                request.fields |= {"offer": offer, "project_id": project}
                self._granted[request] = each["name"]

    def _bind(self, request):
        del self._granted[request]
        self._world.clients.post(request)

    def _transfer(self, request):
        clients, project = self._world.clients, self._scheduler.pick(PROJECTS)
        request.fields["project_id"] = project

        def send():
            body = {"bindings": [request.uuid], "project_id": project}
            self._sharing.answered(request, clients.send("POST", "/v2/transfers", body))

        clients.start(f"transferring {request} to {project}", send)
