"""Clients that bind and release without pause, and keep what they were told."""

import random
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum, auto

import requests

from tests.chaos.fleet import HOSTS
from tests.chaos.guests import Guests, Unit
from tests.support.api import ADMIN, ARQS, Reply, bind_patch, eventually, function, new_uuid, vgpu

CLIENTS = 6
KEPT = 1
"""Instances that a client keeps running."""
TIMEOUT = 3
"""Seconds. They are few, so that requests are given up on and take effect afterwards."""
THINKING = 0.1
KINDS = {
    "simgpu-small": vgpu("simgpu-small"),
    "simgpu-large": vgpu("simgpu-large", 2),
    "gzip": function("gzip", 2),
    "crypto": function("crypto"),
    "fake": {"resources:FPGA": "3", "trait:CUSTOM_FAKE_DEVICE": "required"},
}


class Told(Enum):
    """The last that a client knows of an instance's units."""

    NOTHING = auto()
    """A bind or a release has had no answer, so it may or may not have taken effect."""
    REFUSED = auto()
    ACCEPTED = auto()
    BOUND = auto()
    RELEASED = auto()


@dataclass(eq=False)
class Order:
    made_of: str
    by_nova: bool
    instance: str = field(default_factory=new_uuid)
    binding: str = field(default_factory=new_uuid)
    arqs: list = field(default_factory=list)
    told: Told = Told.REFUSED
    units: frozenset = frozenset()
    running: bool = False
    answers: list = field(default_factory=list)

    @property
    def size(self):
        return int(next(iter(KINDS[self.made_of].values())))


class HaltedError(Exception):
    pass


class Load:
    def __init__(self, fleet, seed):
        self.urls = [api.target for api in fleet.apis]
        self.profiles = {name: fleet.api.profile(group) for name, group in KINDS.items()}
        self.deployables = fleet.api.all("deployables")
        self.guests = Guests(fleet.hardware)
        self.orders, self.answers, self.violations = [], [], []
        self.halted = threading.Event()
        clients = [Client(self, random.Random(f"{seed}-{n}")) for n in range(CLIENTS)]
        self._threads = [threading.Thread(target=each.run, daemon=True) for each in clients]
        for thread in self._threads:
            thread.start()

    def halt(self):
        """The clients walk away from whatever they are doing."""
        self.halted.set()
        for thread in self._threads:
            thread.join()

    def binds(self):
        return Counter(next(iter(order.units)).host for order in self.orders if order.units)

    def await_binds(self, victim=None):
        """So that each fault meets a fleet at work, and one that has stopped is noticed."""
        before = self.binds()

        def works():
            new = self.binds() - before
            return new.total() >= CLIENTS and (victim not in HOSTS or new[victim])

        eventually(lambda: self.violations or works(), 120)
        assert not self.violations, "\n".join(self.violations)


class Client:
    def __init__(self, load, chance):
        self._load, self._chance = load, chance
        self._running, self._doubtful = [], []

    def run(self):
        try:
            while True:
                self._step()
        except HaltedError:
            pass
        except Exception:
            self._load.violations.append(f"{traceback.format_exc()}{self._order}")

    def _step(self):
        chance = self._chance
        if len(self._running) > KEPT:
            self._order = self._running.pop(chance.randrange(len(self._running)))
            self._release()
        elif self._doubtful and self._doubtful[0][0] < time.monotonic():
            self._order = self._doubtful.pop(0)[1]
            self._release()
        else:
            self._order = order = Order(chance.choice(list(KINDS)), chance.random() < 0.5)
            self._load.orders.append(order)
            self._patch() if order.by_nova else self._post()
            if order.told is Told.ACCEPTED:
                # Some are released in mid-bind.
                self._release() if chance.random() < 0.15 else self._await()

    def _post(self):
        order = self._order
        body = {
            "uuid": order.binding,
            "instance_uuid": order.instance,
            "device_profile_name": self._load.profiles[order.made_of],
        }
        if self._chance.random() < 0.6:
            body["hostname"] = self._chance.choice(HOSTS)
        order.told = Told.NOTHING
        reply, repeated = self._insist(
            "POST", f"/v2/bindings?wait={self._chance.choice('01')}", body
        )
        if reply.status in (201, 202):
            order.told = Told.ACCEPTED
            return
        assert (reply.status, reply.json["code"]) == (409, "refused"), reply.body
        if repeated:  # The first copy may still be waiting in a paused API.
            self._doubtful.append((time.monotonic() + 30, order))
        else:
            order.told = Told.REFUSED

    def _patch(self):
        """As Nova does: the scheduler names the provider, and a failed PATCH is not repeated."""
        order = self._order
        body = {"device_profile_name": self._load.profiles[order.made_of]}
        made, _ = self._insist("POST", ARQS, body)
        assert made.status == 201, made.body
        order.arqs = [arq["uuid"] for arq in made.json["arqs"]]
        driver = {"simgpu": "mdev", "fake": "fake"}.get(order.made_of.split("-")[0], "intel_fpga")
        chosen = self._chance.choice(
            [d for d in self._load.deployables if d["driver_name"] == driver]
        )
        order.told = Told.NOTHING
        reply = self._send(
            "PATCH", ARQS, dict.fromkeys(order.arqs, bind_patch(chosen, order.instance))
        )
        if reply and reply.status == 202:
            order.told = Told.ACCEPTED
            return
        if reply:
            assert (reply.status, reply.json["code"]) in ((404, "refused"), (409, "refused")), (
                reply.body
            )
            order.told = Told.REFUSED
        reply, repeated = self._insist("DELETE", f"{ARQS}?arqs={','.join(order.arqs)}")
        assert reply.status == 204 or (repeated and reply.status == 404), reply.body
        order.told = Told.RELEASED

    def _await(self):
        order = self._order
        while not (units := self._look()):
            pass
        order.told, order.units = Told.BOUND, units
        self._load.guests.start(order)
        order.running = True
        self._running.append(order)

    def _look(self):
        """The units of an accepted order, once it is bound."""
        order = self._order
        if order.by_nova:
            reply, _ = self._insist("GET", f"{ARQS}?instance={order.instance}&bind_state=resolved")
            if reply.status == 423:
                time.sleep(THINKING)
                return None
            assert reply.status == 200, reply.body
            assert [arq["state"] for arq in reply.json["arqs"]] == ["Bound"] * order.size, (
                reply.body
            )
            return frozenset(map(unit_of, reply.json["arqs"]))
        reply, _ = self._insist("GET", f"/v2/bindings/{order.binding}?wait=1")
        assert reply.status == 200, f"an acknowledged bind is lost: {reply.body}"
        if reply.json["state"] == "BindStarted":
            return None
        vans = reply.json["vans"]
        assert (reply.json["state"], len(vans)) == ("Bound", order.size), reply.body
        return frozenset(Unit.of(v["uuid"], v["hostname"], v["type"], v["info"]) for v in vans)

    def _release(self):
        order = self._order
        if order.running:
            assert self._look() == order.units, "its handles have changed"
            order.running = False
            self._load.guests.stop(order)
        doubtful, order.told = order.told is Told.NOTHING, Told.NOTHING
        path = (
            f"{ARQS}?instance={order.instance}"
            if order.by_nova
            else f"/v2/bindings/{order.binding}"
        )
        reply, repeated = self._insist("DELETE", path)
        if doubtful and reply.status == 404:
            return
        assert reply.status == 204 or (repeated and reply.status == 404), reply.body
        order.told = Told.RELEASED

    def _insist(self, *request):
        """The first answer from either API, and whether the request had to be repeated for it."""
        repeated = False
        while not (reply := self._send(*request)):
            repeated = True
        return reply, repeated

    def _send(self, method, path, body=None):
        """None if the answer does not say what became of the request."""
        if self._load.halted.wait(self._chance.uniform(0, 2 * THINKING)):
            raise HaltedError
        url, reply = self._chance.choice(self._load.urls), None
        try:
            got = requests.request(method, url + path, json=body, headers=ADMIN, timeout=TIMEOUT)
            reply = Reply(got.status_code, got.headers, got.content)
        except requests.RequestException:
            pass
        status = reply and reply.status
        self._load.answers.append(status)
        self._order.answers.append((time.strftime("%X"), url[-5:], method, path[:18], status))
        if status in (429, 503):
            assert "Retry-After" in reply.headers
            return None
        assert not reply or status < 500, reply.body
        return reply


def unit_of(arq):
    handle = (arq[f"attach_handle_{part}"] for part in ("type", "info"))
    return Unit.of(arq["attach_handle_uuid"], arq["hostname"], *handle)
