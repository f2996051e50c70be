"""The two schedulers, as far as supply goes."""

import itertools
from collections import Counter
from json import dumps
from types import SimpleNamespace

import requests

from accel.openstack.service import Service
from tests.support.api import ARQS, bind_patch, new_uuid

SMALL, LARGE = "simgpu-small", "simgpu-large"
WITH_PLACEMENT = """
[placement]
auth_type = none
endpoint_override = http://placement.invalid
supply_wait = 0
[nova]
oldest_compute_release = 34
"""


class Node:
    """A Kubernetes node's plugin, which repeats its demands until it is given others."""

    def __init__(self, rig, host):
        self.rig, self.api, self.host, self.demands = rig, rig.api, host, []

    def put(self, **answers):
        body = {"demands": self.demands, **answers}
        return self.api.expect(200, "PUT", f"/v2/supply/{self.host}", body).json

    def say(self, demands, **answers):
        self.demands = [{"key": key, "offers": [offer]} for key, offer in demands.items()]
        return {each["key"]: each["state"] for each in self.put(**answers)["demands"]}

    def part(self, suffix):
        return next(each for each in self.put()["deployables"] if each["name"].endswith(suffix))

    def offers(self, suffix):
        return {o["name"]: (o["total"], o["free"]) for o in self.part(suffix)["offers"]}

    def bind(self, suffix, offer, status=202):
        where = {"deployable_uuid": self.api.deployable(f"{self.host}_{suffix}")["uuid"]}
        body = {"instance_uuid": new_uuid(), "offer": offer, "scheduler": "kubernetes", **where}
        reply = self.api.expect(status, "POST", "/v2/bindings", body)
        self.rig.settle()
        return reply


class Placement:
    """Placement in memory, with the rules that tests/openstack sees the real one keep."""

    def __init__(self, monkeypatch, hosts):
        self.providers, self.claims, self.calls = {}, {}, []
        self.traits = set()
        """The custom traits that have been created."""
        self.sets = {}
        """Claims for several groups: by consumer, the amounts on each provider."""
        self.before = lambda method, path: None
        """Runs before each of accel's calls, to act in between or to raise."""
        for host in hosts:
            self._add(new_uuid(), host, None)
        monkeypatch.setattr(Service, "call", lambda _, *words, **more: self._call(*words, **more))

    def free(self, uuid, name):
        record = self.providers[uuid]["inventories"].get(name, {"total": 0, "reserved": 0})
        used = sum(amounts.get(name, 0) for amounts in self._allocations(uuid).values())
        return record["total"] - record["reserved"] - used

    def candidates(self, group):
        def suits(uuid, key, value):
            kind, _, name = key.partition(":")
            if kind == "resources":
                return self.free(uuid, name) >= int(value)
            return kind != "trait" or (name in self.providers[uuid]["traits"]) == (
                value == "required"
            )

        return [
            uuid for uuid in self.providers if all(suits(uuid, *pair) for pair in group.items())
        ]

    def claim(self, uuid, group, consumer):
        """A claim names classes alone."""
        amounts = {
            k.partition(":")[2]: int(v) for k, v in group.items() if k.startswith("resources:")
        }
        if any(self.free(uuid, name) < amount for name, amount in amounts.items()):
            return False
        self.claims[consumer] = uuid, amounts
        self.providers[uuid]["generation"] += 1
        return True

    def candidate_sets(self, groups):
        """Each way to give the groups providers of one host, which have room for them together."""
        suiting = list(map(self.candidates, groups))
        for host in [uuid for uuid, p in self.providers.items() if not p["parent_provider_uuid"]]:
            own = ([p for p in each if self.host_of(p) == host] for each in suiting)
            for providers in itertools.product(*own):
                if self._has_room(self._amounts(providers, groups)):
                    yield providers

    def claim_set(self, providers, groups, consumer):
        amounts = self._amounts(providers, groups)
        if granted := self._has_room(amounts):
            self.sets[consumer] = amounts
            for uuid in amounts:
                self.providers[uuid]["generation"] += 1
        return granted

    def host_of(self, uuid):
        return self.providers[uuid]["parent_provider_uuid"]

    def _amounts(self, providers, groups):
        amounts = {uuid: Counter() for uuid in providers}
        for uuid, group in zip(providers, groups, strict=True):
            asked = (key for key in group if key.startswith("resources:"))
            amounts[uuid].update({key.partition(":")[2]: int(group[key]) for key in asked})
        return amounts

    def _has_room(self, amounts):
        return all(self.free(p, name) >= n for p in amounts for name, n in amounts[p].items())

    def _allocations(self, uuid):
        alone = {consumer: held for consumer, (where, held) in self.claims.items() if where == uuid}
        return alone | {name: each[uuid] for name, each in self.sets.items() if uuid in each}

    def _list_candidates(self, query):
        groups = []
        for suffix in [key.removeprefix("resources") for key in query if "resources" in key]:
            amounts = (each.split(":") for each in query[f"resources{suffix}"].split(","))
            traits = filter(None, query.get(f"required{suffix}", "").split(","))
            groups.append(
                {f"resources:{name}": amount for name, amount in amounts}
                | {
                    f"trait:{t.lstrip('!')}": "forbidden" if "!" in t else "required"
                    for t in traits
                }
            )
        found = [self._amounts(each, groups) for each in self.candidate_sets(groups)]
        free = {
            uuid: {
                name: {"capacity": self.free(uuid, name), "used": 0} for name in p["inventories"]
            }
            for uuid, p in self.providers.items()
        }
        return {
            "allocation_requests": [
                {"allocations": {uuid: {"resources": each[uuid]} for uuid in each}}
                for each in found
            ],
            "provider_summaries": {uuid: {"resources": each} for uuid, each in free.items()},
        }

    def _add(self, uuid, name, parent):
        listed = {"uuid": uuid, "name": name, "parent_provider_uuid": parent, "generation": 0}
        self.providers[uuid] = {**listed, "inventories": {}, "traits": []}

    def _call(self, method, path, *_accepted, params=None, json=None, **_options):
        self.before(method, path)
        self.calls.append(f"{method} {path}")
        reply = requests.Response()
        reply.status_code, body = self._answer(method, path.split("/")[1:], params or {}, json)
        reply._content = dumps(body).encode()
        return reply

    def _answer(self, method, path, query, body):
        match method, path:
            case "GET", ["resource_providers"]:
                found = [p for p in self.providers.values() if query.items() <= p.items()]
                return 200, {"resource_providers": found}
            case "GET", ["traits"] if query.get("associated") == "false":
                used = {trait for each in self.providers.values() for trait in each["traits"]}
                return 200, {"traits": sorted(self.traits - used)}
            case "GET", ["traits"]:
                return 200, {"traits": sorted(self.traits)}
            case "PUT", ["traits", name]:
                self.traits.add(name)
            case "DELETE", ["traits", name]:
                self.traits.remove(name)
            case "GET", ["allocation_candidates"]:
                return 200, self._list_candidates(query)
            case "GET", ["allocations", consumer]:
                claims = [self.claims[consumer]] if consumer in self.claims else []
                return 200, {"allocations": {uuid: {"resources": held} for uuid, held in claims}}
            case "POST", ["resource_providers"]:
                self._add(body["uuid"], body["name"], body["parent_provider_uuid"])
            case _, ["resource_providers", uuid, _] if uuid not in self.providers:
                return 404, {}
            case "GET", ["resource_providers", uuid, "allocations"]:
                held = self._allocations(uuid)
                return 200, {"allocations": {name: {"resources": held[name]} for name in held}}
            case _, ["resource_providers", uuid, part]:
                provider = self.providers[uuid]
                if method == "PUT":
                    used = {name for held in self._allocations(uuid).values() for name in held}
                    stale = body["resource_provider_generation"] != provider["generation"]
                    if stale or (part == "inventories" and used - body[part].keys()):
                        return 409, {}
                    provider.update({part: body[part], "generation": provider["generation"] + 1})
                return 200, {
                    part: provider[part],
                    "resource_provider_generation": provider["generation"],
                }
        return 200, {}


class Nova:
    """Boots servers with Nova's calls, in Nova's order."""

    def __init__(self, rig, placement):
        self.rig, self.api, self.placement = rig, rig.api, placement
        self._profiles = {}

    def profile(self, group):
        if repr(group) not in self._profiles:
            self._profiles[repr(group)] = self.api.profile(group)
        return self._profiles[repr(group)]

    def conduct(self, seconds=0):
        """Let time pass, with the conductor at work."""
        for step in (0, *[5] * (seconds // 5)):
            self.rig.advance(step, step or 1)
            self.rig.settle()
            self.rig.run("publish")

    def conduct_while_waiting(self, monkeypatch):
        """The API's waits then pass on the rig's clock."""
        clock = SimpleNamespace(monotonic=lambda: self.rig.seconds, sleep=lambda _: self.conduct(5))
        monkeypatch.setattr("accel.api.context.time", clock)

    def fetch(self, group):
        (profile,) = self.api.all("device_profiles", f"name={self.profile(group)}")
        self.conduct()
        return profile["groups"][0]

    def claim(self, group):
        """The instance, if the scheduler finds it a provider."""
        served, instance = self.fetch(group), new_uuid()
        found = self.placement.candidates(served)
        return instance if found and self.placement.claim(found[0], served, instance) else None

    def patch(self, group, instance, status=202, provider=None):
        provider = provider or self.placement.claims[instance][0]
        (card,) = self.api.all("deployables", f"rp_uuid={provider}")
        made = self.api.expect(201, "POST", ARQS, {"device_profile_name": self.profile(group)})
        patch = {arq["uuid"]: bind_patch(card, instance) for arq in made.json["arqs"]}
        reply = self.api.expect(status, "PATCH", ARQS, patch)
        self.conduct()
        return reply

    def boot(self, group):
        if instance := self.claim(group):
            self.patch(group, instance)
        return instance

    def delete(self, *instances):
        for instance in instances:
            self.api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
            del self.placement.claims[instance]
        self.conduct()
