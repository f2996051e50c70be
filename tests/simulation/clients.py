"""Nova, a client of /v2/bindings, and the guests that they start. All go through the API."""

import uuid
from dataclasses import dataclass, field
from functools import partial

from tests.simulation import cards
from tests.simulation.ownership import Ownership
from tests.support.api import ARQS, bind_patch, new_uuid


@dataclass(eq=False)
class Request:
    uuid: str
    """A binding's, or under Nova the instance's."""
    instance: str
    profile: str
    hostname: str | None
    by_nova: bool = False
    arqs: list = field(default_factory=list)
    answered: bool = False
    given_up: bool = False
    """Its client has asked for its release, whether or not accel has heard."""
    opened: list = field(default_factory=list)
    """The card, the name and the VAN's UUID of each thing that its guest has open."""
    forced: bool = False
    moved: bool = False
    replaces: "Request | None" = None
    project: str | None = None
    """Set if it is bound by a client that is confined to this project, and not by an admin."""

    def __str__(self):
        return f"{'server' if self.by_nova else 'binding'} {self.uuid[:8]} ({self.profile})"


class Clients:
    def __init__(self, world):
        self._world, self._scheduler, self._pick = world, world.scheduler, world.scheduler.pick
        self.requests = []
        self.ownership = Ownership(world, self)

    def act(self):
        vans = self._world.database.vans().values()
        holding = {van.request for van in vans if van.wanted}
        ready = {van.request for van in vans if van.state == "Ready"}
        kept = [each for each in self.requests if not each.given_up]
        bound = [each for each in kept if each.uuid in ready]
        taken = self.taken()
        roomy = [c for c in self._world.cards if taken.count(c) < max(c.capacity.values())]
        options = [
            (2.5 / (1 + len(holding)), self.bind, roomy[:1] * 2 + roomy),
            (0.1, self.bind, self._world.cards),
            (0.3, self._race, roomy),
            (0.3, self._repeat, [r for r in kept if not r.answered and not r.by_nova]),
            (6, self.boot, [each for each in bound if not each.opened]),
            (0.3, self.stop_guest, [each for each in self.requests if each.opened]),
            (1.5, self.release, bound),
            (0.4, self.release, [each for each in self.requests if each.uuid in holding]),
            (0.7, self._program, [each for each in bound if each.profile in cards.IMAGES]),
            (0.4, self._attach, bound),
            (0.5, self._move, [each for each in bound if not (each.by_nova or each.moved)]),
            (2, self._end_move, [r for r in kept if r.replaces and not r.replaces.given_up]),
            *self.ownership.options(bound, roomy),
        ]
        weights, choices = zip(*((w, (a, r)) for w, a, r in options if r), strict=True)
        action, requests = self._scheduler.random.choices(choices, weights)[0]
        action(self._pick(requests))

    def release(self, request, force=False):
        if not force:
            self.stop_guest(request)
        for each in self.requests:
            if each is request or (force and each.instance == request.instance):
                each.given_up, each.forced = True, each.forced or force
        self.start(f"releasing {request}", self._release, request, force)

    def stop_guest(self, request):
        for card, name, _ in request.opened:
            self._scheduler.note(f"the guest of {request} closes {name}")
            card.host.machine.opened.remove(name)
            card.host.direct.changed()
        request.opened = []

    def send(self, method, path, body=None, project=None):
        confined = project and {"X-Roles": "service,reader", "X-Project-Id": project}
        reply = self._world.services.api.send(method, path, body, confined)
        self._scheduler.note(
            f"    {method} {path}: {reply.status} {reply.fault if reply.status >= 400 else ''}"
        )
        self._world.promises.answered(f"{method} {path}", reply)
        return reply

    def start(self, name, work, *arguments):
        self._scheduler.resume(self._scheduler.spawn("api", name, partial(work, *arguments)))

    def bind(self, card):
        instance, profile = new_uuid(), self._pick(card.profiles)
        # Most other profiles would only be refused.
        if card.profile and card in self.taken() and self._scheduler.chance(0.6):
            profile = card.profile
        card.profile = profile
        if self._scheduler.chance(0.35) and len(cards.PROFILES[profile]) == 1:
            request = Request(instance, instance, profile, card.host.name, by_nova=True)
            work = partial(self._bind_as_nova, card)
        else:
            hostname = card.host.name if self._scheduler.chance(0.7) else None
            request, work = Request(new_uuid(), instance, profile, hostname), self._post
        self.requests.append(request)
        self.start(f"binding {request}", work, request)

    def bind_for(self, project, instance, profile, hostname):
        request = Request(new_uuid(), instance, profile, hostname, project=project)
        self.requests.append(request)
        self.start(f"binding {request} for {project}", self._post, request)

    def _race(self, card):
        """Two claims on one card, each stopped after a few statements."""
        scheduler = self._scheduler
        usual, scheduler.preemption = scheduler.preemption, 0.5
        self.bind(card)
        self.bind(card)
        scheduler.preemption = usual

    def _repeat(self, request):
        self.start(f"repeating {request}", self._post, request)

    def _post(self, request):
        body = {
            "uuid": request.uuid,
            "instance_uuid": request.instance,
            "device_profile_name": request.profile,
            "hostname": request.hostname,
            "replaces": request.replaces and request.replaces.uuid,
        }
        self.ownership.answered(request, self.send("POST", "/v2/bindings", body, request.project))
        request.answered = True

    def _bind_as_nova(self, card, request):
        made = self.send("POST", ARQS, {"device_profile_name": request.profile}).json["arqs"]
        request.arqs = [arq["uuid"] for arq in made]
        provider = uuid.uuid3(uuid.NAMESPACE_DNS, card.deployable)
        patch = bind_patch({"hostname": card.host.name, "rp_uuid": str(provider)}, request.instance)
        self.send("PATCH", ARQS, dict.fromkeys(request.arqs, patch))

    def _release(self, request, force):
        if force:
            self.send("DELETE", f"{ARQS}?instance={request.instance}&force=true")
            return
        if self._scheduler.chance(0.7):
            self._detach(request)
        if not request.by_nova:
            self.send("DELETE", f"/v2/bindings/{request.uuid}")
        elif request.arqs and self._scheduler.chance(0.3):
            paths = ("/hostname", "/device_rp_uuid", "/instance_uuid")
            patch = [{"op": "remove", "path": path} for path in paths]
            self.send("PATCH", ARQS, dict.fromkeys(request.arqs, patch))
        else:
            self.send("DELETE", f"{ARQS}?instance={request.instance}")

    def boot(self, request):
        self.start(f"booting {request}", self._read_and_open, request)

    def _read_and_open(self, request):
        if request.by_nova:
            reply = self.send("GET", f"{ARQS}?instance={request.instance}")
        else:
            reply = self.send("GET", f"/v2/bindings/{request.uuid}")
        arqs = reply.json["arqs"] if reply.status == 200 else []
        bound = arqs and all(arq["state"] == "Bound" and not arq["fault"] for arq in arqs)
        if bound and not request.given_up and not request.opened:
            self._world.promises.open(request, [arq["attach_handle_uuid"] for arq in arqs])

    def _program(self, request):
        van = self._pick(self._vans(request))
        body = {"function_name": self._pick(cards.IMAGES)}
        self.start(
            f"programming {request}", self.send, "POST", f"/v2/vans/{van.uuid}/program", body
        )

    def _attach(self, request):
        path = f"/v2/vans/{self._pick(self._vans(request)).uuid}/attachment"
        body = {"hypervisor": "libvirt", "guest": request.instance, "address": "0000:00:05.0"}
        self.start(f"attaching {request}", self.send, "PUT", path, body)

    def _detach(self, request):
        for van in self._vans(request):
            if van.attached:
                self.send("DELETE", f"/v2/vans/{van.uuid}/attachment")

    def _move(self, old):
        host = self._pick(self._world.hosts)
        new = Request(new_uuid(), old.instance, old.profile, host, replaces=old, moved=True)
        old.moved = True
        self.requests.append(new)
        self.start(f"moving {old} to {new}", self._post, new)

    def _end_move(self, new):
        verb, leaving = self._pick((("confirm", new.replaces), ("revert", new)))
        self.stop_guest(leaving)
        leaving.given_up = True

        def end():
            self._detach(leaving)
            self.send("POST", f"/v2/moves/{new.instance}/{verb}")

        self.start(f"{verb}ing {new}", end)

    def taken(self):
        vans = self._world.database.vans().values()
        return [self._world.card_of(van) for van in vans if van.wanted]

    def _vans(self, request):
        return [van for van in self._world.database.vans().values() if van.request == request.uuid]
