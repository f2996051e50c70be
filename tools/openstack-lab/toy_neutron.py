"""Just enough of the Networking API for Nova and Tempest.

There is one shared network, "lab", whose addresses are loopback ones. Ports and
security groups live in memory, every other list is empty, no token is checked.
"""

import ipaddress
import json
import uuid

import webob.dec

NETWORK, SUBNET = str(uuid.uuid4()), str(uuid.uuid4())
CIDR = "127.1.0.0/16"
ADDRESSES = map(str, ipaddress.ip_network(CIDR).hosts())
STORE = {
    "networks": {
        NETWORK: {
            "id": NETWORK,
            "name": "lab",
            "tenant_id": "lab",
            "shared": True,
            "admin_state_up": True,
            "status": "ACTIVE",
            "subnets": [SUBNET],
        }
    },
    "subnets": {
        SUBNET: {
            "id": SUBNET,
            "network_id": NETWORK,
            "cidr": CIDR,
            "gateway_ip": next(ADDRESSES),
        }
    },
    "ports": {},
    "security_groups": {},
    "security_group_rules": {},
}


def defaults(plural):
    if plural == "security_groups":
        return {"security_group_rules": []}
    if plural == "ports":
        return {
            "mac_address": "fa:16:3e:" + uuid.uuid4().bytes[:3].hex(":"),
            "fixed_ips": [{"subnet_id": SUBNET, "ip_address": next(ADDRESSES)}],
            "status": "ACTIVE",
            "admin_state_up": True,
            "device_id": "",
            "binding:vif_type": "ovs",
        }
    return {}


def matches(item, query):
    return all(
        str(item.get(key)).lower() in map(str.lower, values)
        for key, values in query.dict_of_lists().items()
        if key != "fields"
    )


def route(request):
    parts = request.path.removesuffix(".json").strip("/").split("/")
    if len(parts) == 1:
        link = {"rel": "self", "href": request.host_url + "/v2.0/"}
        return 200, {"versions": [{"id": "v2.0", "status": "CURRENT", "links": [link]}]}
    plural = parts[1].replace("-", "_")
    singular, items = plural[:-1], STORE.get(plural, {})
    if plural == "quotas":
        return 200, {"quota": {"port": -1}}
    if len(parts) == 2 and request.method == "GET":
        return 200, {plural: [item for item in list(items.values()) if matches(item, request.GET)]}
    if len(parts) == 2 and request.method == "POST" and plural in STORE:
        item = {**defaults(plural), **request.json[singular], "id": str(uuid.uuid4())}
        item["project_id"] = item["tenant_id"] = item.get("project_id") or item.get("tenant_id")
        items[item["id"]] = item
        return 201, {singular: item}
    if len(parts) == 3 and parts[2] in items:
        if request.method == "DELETE":
            del items[parts[2]]
            return 204, None
        if request.method == "PUT":
            items[parts[2]].update(request.json[singular])
        return 200, {singular: items[parts[2]]}
    return 404, {"NeutronError": {"type": "NotFound", "message": "not in this lab", "detail": ""}}


@webob.dec.wsgify
def application(request):
    status, body = route(request)
    if body is None:
        return webob.Response(status=status)
    return webob.Response(json.dumps(body).encode(), status, content_type="application/json")
