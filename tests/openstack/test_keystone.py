"""Every route, with real tokens of every role."""

import pytest

from accel.api.app import ROUTES
from tests.functional.ledger.api.test_policy import expected, send
from tests.support.api import ARQS, Api, new_uuid
from tests.support.processes import Serve, free_port

USERS = {
    "reader": "demo-reader",
    "member": "demo-member",
    "manager": "demo-manager",
    "admin": "admin",
}
PROTECTED = [route for route in ROUTES if route.rule]


def test_every_route_with_every_role(cloud, accel):
    apis = {role: accel.api_as(cloud.as_user(name)) for role, name in USERS.items()}
    for route in PROTECTED:
        replies = {role: send(api, route) for role, api in apis.items()}
        refused = {
            r for r, reply in replies.items() if reply.status == 403 and "Policy" in reply.fault
        }
        assert USERS.keys() - refused == expected(route) - {"service"}, route


@pytest.mark.short
def test_only_discovery_works_without_a_valid_token(accel):
    claimed = {"X-Roles": "admin", "X-Identity-Status": "Confirmed", "X-Project-Id": "p"}
    for headers in (claimed, {"X-Auth-Token": "nonsense"}):
        for route in ROUTES:
            assert send(Api(accel.url, headers), route).status == (401 if route.rule else 200), (
                route
            )


@pytest.mark.short
def test_a_service_token_must_be_a_services(cloud, accel):
    path, api = f"{ARQS}?instance={new_uuid()}", accel.api_as(cloud.as_user("demo-member"))

    api.expect(204, "DELETE", path, headers={"X-Service-Token": cloud.service_token()})
    api.expect(401, "DELETE", path, headers={"X-Service-Token": api.headers["X-Auth-Token"]})
    claimed = api.expect(403, "DELETE", path, headers={"X-Service-Roles": "service"})
    assert "requires a service token" in claimed.fault


@pytest.mark.short
def test_another_projects_requests_are_out_of_reach(cloud, accel):
    (theirs,) = accel.api.arqs({"resources:FPGA": "1"})
    for name in ("demo-member", "demo-manager"):
        api = accel.api_as(cloud.as_user(name), service_token=True)
        assert api.all("accelerator_requests") == []
        for method in ("GET", "DELETE"):
            api.expect(404, method, f"{ARQS}/{theirs}")
    accel.api.expect(204, "DELETE", f"{ARQS}/{theirs}")


@pytest.mark.parametrize("section", ["keystone_authtoken", "glance"])
def test_keystone_being_down_is_named(tmp_path, section):
    credentials = f"""
        auth_type = password
        auth_url = http://127.0.0.1:{free_port()}/v3
        username = accel
        password = unused
        user_domain_id = default
        http_request_max_retries = 0
    """
    config = f"[{section}]\n" + "\n".join(line.strip() for line in credentials.splitlines())
    strategy = "keystone" if section == "keystone_authtoken" else "token"
    serve = Serve(tmp_path, config=f"{config}\n[api]\nauth_strategy = {strategy}\n")
    try:
        serve.api.get("/healthcheck")
        if strategy == "keystone":
            reply = serve.api.send("GET", "/v2/devices")
        else:
            reply = serve.api.try_bind({"resources:FPGA": "1", "accel:function_name": "gzip"})
        assert reply.status == 503
        assert b"Keystone" in reply.body
    finally:
        serve.kill()
