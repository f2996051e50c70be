"""The REST API as tests call it, over HTTP or straight into the WSGI application."""

import json
import time
import uuid
from dataclasses import dataclass

import requests
import webob

ADMIN = {"X-Roles": "admin", "X-Service-Roles": "service", "X-Project-Id": "admin-project"}
ARQS = "/v2/accelerator_requests"


def new_uuid():
    return str(uuid.uuid4())


def eventually(look, seconds=60):
    """Return the first true result. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (seen := look()):
        assert time.monotonic() < deadline, f"still {seen!r} after {seconds} s"
        time.sleep(0.05)
    return seen


def vgpu(kind, amount=1):
    trait = f"trait:CUSTOM_MDEV_{kind.upper().replace('-', '_')}"
    return {"resources:VGPU": str(amount), trait: "required"}


def function(name, amount=1):
    return {"resources:FPGA": str(amount), "accel:function_name": name}


def bind_patch(deployable, instance):
    values = {
        "hostname": deployable["hostname"],
        "device_rp_uuid": deployable["rp_uuid"],
        "instance_uuid": instance,
    }
    return [{"op": "add", "path": f"/{name}", "value": value} for name, value in values.items()]


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def fault(self):
        fault = json.loads(self.json["error_message"])
        assert fault.keys() == {"faultcode", "faultstring", "debuginfo"}
        return fault["faultstring"]


class Api:
    def __init__(self, target, headers=ADMIN):
        self.target = target
        self.headers = headers

    def with_headers(self, headers):
        return Api(self.target, headers)

    def send(self, method, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **self.headers, **(headers or {})}
        if isinstance(self.target, str):
            got = requests.request(
                method, self.target + path, data=data, headers=headers, timeout=400
            )
            return Reply(got.status_code, got.headers, got.content)
        request = webob.Request.blank(path, method=method, headers=headers, body=data or b"")
        got = request.get_response(self.target)
        return Reply(got.status_int, got.headers, got.body)

    def expect(self, status, method, path, body=None, headers=None):
        reply = self.send(method, path, body, headers)
        assert reply.status == status, reply.body
        return reply

    def get(self, path):
        return self.expect(200, "GET", path).json

    def all(self, name, query=""):
        key = "arqs" if name == "accelerator_requests" else name
        return self.get(f"/v2/{name}?{query}")[key]

    def profile(self, *groups):
        body = [{"name": f"p-{uuid.uuid4().hex[:8]}", "groups": groups}]
        return self.expect(201, "POST", "/v2/device_profiles", body).json["name"]

    def arqs(self, *groups):
        body = {"device_profile_name": self.profile(*groups)}
        return [arq["uuid"] for arq in self.expect(201, "POST", ARQS, body).json["arqs"]]

    def deployable(self, suffix):
        return next(each for each in self.all("deployables") if each["name"].endswith(suffix))

    def free(self, suffix):
        return {offer["name"]: offer["free"] for offer in self.deployable(suffix)["offers"]}

    def try_bind(self, *groups, wait=0, **fields):
        body = {"instance_uuid": new_uuid(), **fields}
        body.setdefault("device_profile_name", groups and self.profile(*groups))
        return self.send("POST", f"/v2/bindings?wait={wait}", body)

    def binding(self, binding):
        return self.get(f"/v2/bindings/{binding['uuid']}")

    def release(self, binding):
        self.expect(204, "DELETE", f"/v2/bindings/{binding['uuid']}")
