"""Puts real records' names into generated requests, which would hardly ever hit one."""

import uuid

from accel.model.states import WANTED
from tests.fuzz.ledger import live_bindings
from tests.support.api import bind_patch, function, vgpu

GROUPS = [
    vgpu("simgpu-small"),
    vgpu("simgpu-small", 2),
    vgpu("simgpu-large"),
    function("gzip"),
    function("inference"),
    {"resources:FPGA": "1"},
]
LIMITS = {"cards": 1.5, "cards:Sim": 1, "VGPU": 3, "max_duration": 60, "self_service": True}

GONE = "gone"
"""A silent host, whose one card is missing."""
INSTANCES = [str(uuid.UUID(int=number)) for number in range(8)]
# Each further filter or constraint makes it less likely that anything matches.
NARROWING = ("hostname", "numa_node", "deployable_uuid", "replaces", "marker", "arqs")
TABLES = {"accelerator_requests": "arqs", "van": "vans"}


class RealNames:
    """Names for one request. What has the wrong type, or is unknown, stays as it was generated."""

    def __init__(self, chance, ledger):
        self.chance, self.ledger = chance, ledger
        # Some requests succeed only if their names belong together.
        self.binding = chance.choice([*live_bindings(ledger), None])

    def put_into(self, case):
        noun = case.path.split("/")[2] if case.path.startswith("/v2/") else ""
        if "/program" in case.path:
            noun = f"programmable {noun}"
        elif case.path.endswith("clean"):
            noun = f"released {noun}"
        elif case.method.upper() == "DELETE" and noun in ("hosts", "devices"):
            noun = f"gone {noun}"
        path = {name: self._value(noun, value) for name, value in case.path_parameters.items()}
        return case.operation.Case(
            method=case.method,
            path_parameters=path,
            query=self._value("", case.query),
            headers={"OpenStack-API-Version": f"accelerator 2.{self.chance.randrange(4)}"},
            body=self._body(case.method.upper(), noun, path.get("uuid"), case.body),
            media_type=case.media_type,
        )

    def _body(self, method, noun, named, body):
        often = self.chance.random() < 0.8
        if often and (method, noun) == ("PATCH", "accelerator_requests") and isinstance(body, dict):
            return self._patch(named, body)
        if often and noun == "device_profiles" and isinstance(body, list):
            return [self._profile(each) if isinstance(each, dict) else each for each in body]
        if often and noun == "quotas" and isinstance(body, dict):
            return body | {"limits": self._limits(body.get("limits"))}
        is_bind = (method, noun, named) == ("POST", "bindings", None)
        if often and is_bind and isinstance(body, dict):
            # The schema cannot say which fields need which others.
            unwanted = ["offer", "scheduler", "more_deployable_uuids"]
            unwanted += ["replaces"] if body.get("queue") else ["queue_timeout"]
            plain = {key: each for key, each in body.items() if key not in unwanted}
            body = {"device_profile_name": "", **plain}
        return self._value("", body)

    def _profile(self, generated):
        groups = generated.get("groups")
        more = groups[0] if groups and isinstance(groups, list) else None
        mixed = isinstance(more, dict) and self.chance.random() < 0.5
        return generated | {"groups": [self.chance.choice(GROUPS) | (more if mixed else {})]}

    def _limits(self, generated):
        """Real keys, some with the values that were generated for other keys."""
        values = generated.values() if isinstance(generated, dict) else ()
        keys = self.chance.sample(sorted(LIMITS), 2)
        return {key: LIMITS[key] for key in keys} | dict(zip(keys[:1], values, strict=False))

    def _patch(self, named, generated):
        """A whole bind or unbind, sometimes with a generated operation among its own."""
        deployable = self.chance.choice(self.ledger["deployables"])
        place = {"hostname": deployable["name"].split("_")[0], "rp_uuid": deployable["rp_uuid"]}
        operations = bind_patch(place, str(uuid.UUID(int=self.chance.getrandbits(128))))
        free = [arq["uuid"] for arq in self.ledger["arqs"] if not arq["van_uuid"]]
        if self.chance.random() < 0.2:
            operations, free = [{"op": "remove", "path": each["path"]} for each in operations], []
        other = next(iter(generated.values()), None)
        if isinstance(other, list) and self.chance.random() < 0.2:
            operations += other[:1]
        known = free or self._column("arqs") or INSTANCES
        arqs = self.chance.choices(known, k=self.chance.choice([1, 1, 2]))
        return dict.fromkeys([named, *arqs[1:]] if isinstance(named, str) else arqs, operations)

    def _value(self, name, value):
        if isinstance(value, dict):
            return {
                key: self._value(key, each)
                for key, each in value.items()
                if key not in NARROWING or self.chance.random() < 0.4
            }
        if isinstance(value, list):
            return [self._value(name, each) for each in value]
        real = self._real(name) if isinstance(value, str) or name == "deployable_id" else ()
        return self.chance.choice(real) if real and self.chance.random() < 0.9 else value

    def _real(self, name):
        regions = {
            row["id"]: row["uuid"] for row in self.ledger["deployables"] if "5e" in row["name"]
        }
        held = [van for van in self.ledger["vans"] if van["state"] != "Released"]
        match name:
            case "instance" | "instance_uuid" | "moves":
                ours = [self.binding["instance_uuid"]] * 16 if self.binding else []
                return [*ours, *self._column("arqs", "instance_uuid"), *INSTANCES]
            case "replaces" if self.binding:
                return [self.binding["uuid"]]
            case "device_profile_name" | "device_profiles":
                ours = [self.binding["profile_name"]] * 4 if self.binding else []
                return [*ours, *self._column("profiles", "name")]
            case "image_uuid" | "bitstream_id" | "bitstream_name" | "function_name":
                return ["gzip", "crypto", "inference"]
            case "hostname" | "hosts":
                return [host for host in self._column("hosts", "name") if host != GONE]
            case "bindings":
                live = [each["uuid"] for each in live_bindings(self.ledger)]
                return live * 5 + self._column("bindings")
            case "tokens":
                return self._column("tokens")[1:]  # The first is the caller's.
            case "project_id" | "quotas":
                return ["a", "b", *self._column("bindings", "project_id")]
            case "deployable_id":
                return self._column("deployables", "id")
            case "vans":
                return [van["uuid"] for van in held] * 5 + self._column("vans")
            case "released vans":
                left = [van["uuid"] for van in self.ledger["vans"] if van["state"] not in WANTED]
                return left * 5 + self._column("vans")
            case "gone hosts":
                return [GONE] * 5 + self._column("hosts", "name")
            case "gone devices":
                missing = [row["uuid"] for row in self.ledger["devices"] if row["missing"]]
                return missing * 20 + self._column("devices")
            case "programmable vans":
                return [van["uuid"] for van in held if van["deployable_id"] in regions]
            case "programmable deployables":
                return [*regions.values()] * 5 + self._column("deployables")
        return self._column(TABLES.get(name, name.replace("_uuid", "s")))

    def _column(self, table, field="uuid"):
        return [row[field] for row in self.ledger.get(table, ()) if row.get(field) is not None]
