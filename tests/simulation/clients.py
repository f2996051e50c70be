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
    owner: str | None = None
    """The project that it is for, if its client says so once and for all."""
    by_member: bool = False
    fields: dict = field(default_factory=dict)
    """Further fields of a binding, such as its lease."""
    evacuates: frozenset = frozenset()
    """The VANs that the server had on the host that it is leaving."""
    sent_at: int = 0
    """The step."""

    @property
    def by_kubernetes(self):
        return "scheduler" in self.fields

    @property
    def headers(self):
        """Those in which its client differs from an admin."""
        if self.by_member:
            return {"X-Roles": "member,reader", "X-Service-Roles": "", "X-Project-Id": self.owner}
        if self.project:
            return {"X-Roles": "service,reader", "X-Project-Id": self.project}
        return {"X-Project-Id": self.owner} if self.by_nova and self.owner else None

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
        roomy = self.roomy()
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
            (0.4, self.attach, bound),
            (0.5, self.move, [each for each in bound if not (each.by_nova or each.moved)]),
            (2, self._end_move, [r for r in kept if r.replaces and not r.replaces.given_up]),
            *self.ownership.options(bound, roomy),
        ]
        self._scheduler.choose(options)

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

    def send(self, method, path, body=None, headers=None):
        reply = self._world.services.api.send(method, path, body, headers)
        self._scheduler.note(
            f"    {method} {path}: {reply.status} {reply.fault if reply.status >= 400 else ''}"
        )
        self._world.promises.answered(f"{method} {path}", reply)
        return reply

    def start(self, name, work, *arguments):
        self._scheduler.resume(self._scheduler.spawn("api", name, partial(work, *arguments)))

    def bind(self, card, queue=False):
        instance, profile = new_uuid(), self._pick(card.profiles)
        # Most other profiles would only be refused.
        if not queue and card.profile and card in self.taken() and self._scheduler.chance(0.6):
            profile = card.profile
        card.profile = profile
        if not queue and self._scheduler.chance(0.35) and len(cards.PROFILES[profile]) == 1:
            request = Request(instance, instance, profile, card.host.name, by_nova=True)
            work = partial(self._bind_as_nova, card)
        else:
            hostname = card.host.name if self._scheduler.chance(0.7) else None
            request, work = Request(new_uuid(), instance, profile, hostname), self._post
        if self._world.sharing:
            self._world.sharing.add_terms(request, queue)
        self._submit(f"binding {request} {request.fields or ''}", work, request)

    def post(self, request):
        self._submit(f"binding {request} {request.fields}", self._post, request)

    def evacuate(self, old):
        """Nova deletes the server's requests, and binds new ones on the other host."""
        others = (card for card in self._world.cards if card.host.name != old.hostname)
        if not (card := self._pick(each for each in others if old.profile in each.profiles)):
            return
        self.stop_guest(old)
        old.given_up = True
        new = Request(old.uuid, old.instance, old.profile, card.host.name, by_nova=True)
        new.owner, new.evacuates = old.owner, frozenset(van.uuid for van in self._vans(old))

        def evacuate():
            self._detach(old)
            deleted = self.send("DELETE", f"{ARQS}?instance={old.instance}").status == 204
            # Nova does one thing at a time to a server.
            if deleted and sum(str(old) in task.name for task in self._scheduler.tasks) == 1:
                self._world.promises.check()
                new.sent_at = self._scheduler.steps
                self.requests[self.requests.index(old)] = new
                self._bind_as_nova(card, new)

        self.start(f"evacuating {old}", evacuate)

    def bind_for(self, project, instance, profile, hostname):
        request = Request(new_uuid(), instance, profile, hostname, project=project, owner=project)
        self._submit(f"binding {request} for {project}", self._post, request)

    def _submit(self, name, work, request):
        request.sent_at = self._scheduler.steps
        self.requests.append(request)
        self.start(name, work, request)

    def _race(self, card):
        """Two claims on one card, each stopped after a few statements."""
        with self._scheduler.preempting(0.5):
            self.bind(card)
            self.bind(card)

    def _repeat(self, request):
        self.start(f"repeating {request}", self._post, request)

    def _post(self, request):
        body = {
            "uuid": request.uuid,
            "instance_uuid": request.instance,
            "device_profile_name": request.profile,
            "hostname": request.hostname,
            "replaces": request.replaces and request.replaces.uuid,
            **request.fields,
        }
        self._claim(request, "POST", "/v2/bindings", body)
        request.answered = True

    def _claim(self, request, method, path, body):
        reply = self.send(method, path, body, request.headers)
        self.ownership.answered(request, reply)
        if self._world.sharing:
            self._world.sharing.answered(request, reply)

    def _bind_as_nova(self, card, request):
        made = self.send("POST", ARQS, {"device_profile_name": request.profile}, request.headers)
        request.arqs = [arq["uuid"] for arq in made.json["arqs"]]
        provider = uuid.uuid3(uuid.NAMESPACE_DNS, card.deployable)
        patch = bind_patch({"hostname": card.host.name, "rp_uuid": str(provider)}, request.instance)
        self._claim(request, "PATCH", ARQS, dict.fromkeys(request.arqs, patch))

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

    def attach(self, request):
        path = f"/v2/vans/{self._pick(self._vans(request)).uuid}/attachment"
        body = {"hypervisor": "libvirt", "guest": request.instance, "address": "0000:00:05.0"}
        self.start(f"attaching {request}", self.send, "PUT", path, body)

    def detach_soon(self, request):
        self.start(f"detaching {request}", self._detach, request)

    def _detach(self, request):
        for van in self._vans(request):
            if van.attached:
                self.send("DELETE", f"/v2/vans/{van.uuid}/attachment")

    def move(self, old):
        host = self._pick(self._world.hosts)
        new = Request(new_uuid(), old.instance, old.profile, host, replaces=old, moved=True)
        old.moved, new.owner = True, old.owner
        self._submit(f"moving {old} to {new}", self._post, new)

    def _end_move(self, new):
        verb, leaving = self._pick((("confirm", new.replaces), ("revert", new)))
        self.stop_guest(leaving)
        leaving.given_up = True

        def end():
            self._detach(leaving)
            self.send("POST", f"/v2/moves/{new.instance}/{verb}")

        self.start(f"{verb}ing {new}", end)

    def roomy(self):
        taken = self.taken()
        return [c for c in self._world.cards if taken.count(c) < max(c.capacity.values())]

    def taken(self):
        vans = self._world.database.vans().values()
        return [self._world.card_of(van) for van in vans if van.wanted]

    def _vans(self, request):
        return [van for van in self._world.database.vans().values() if van.request == request.uuid]
