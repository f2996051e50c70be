"""Nova's unified limits count the classes of a profile as accel gives it to Nova."""

from contextlib import closing

import pytest
import webob

from accel.openstack.service import Service
from accel.sim.cards.intel_fpga import Fpga
from accel.sim.machine import Machine
from tests.support.api import function, new_uuid
from tests.support.hardware import OFS
from tests.support.stand_in import StandIn
from tests.support.supply import Nova, Placement

WHOLE = {"resources:FPGA": "1", "trait:CUSTOM_FPGA_INTEL": "required"}
PLACEMENT = "[placement]\nendpoint_override = http://placement.invalid\nsupply_wait = 0\n"
PASSWORD = """\
auth_type = v3password
auth_url = {url}/v3
user_id = accel
password = secret
project_id = service
"""


class Keystone:
    def __init__(self):
        self.limits, self.status = [], 201

    def __call__(self, request):
        url = f"{request.host_url}/v3"
        if request.path == "/v3/auth/tokens":
            catalog = [{"type": "identity", "endpoints": [{"interface": "public", "url": url}]}]
            token = {"methods": [], "expires_at": "2999-01-01T00:00:00Z", "catalog": catalog}
            reply = webob.Response(json_body={"token": token}, status=201)
            reply.headers["X-Subject-Token"] = "token"
            return reply
        if request.path.rstrip("/") == "/v3":
            links = [{"rel": "self", "href": url}]
            return 200, {"version": {"id": "v3.14", "status": "stable", "links": links}}
        assert request.path == "/v3/registered_limits"
        if request.method == "GET":
            return 200, {"registered_limits": self.limits}
        if self.status == 201:
            self.limits += request.json["registered_limits"]
        return self.status, {}

    def register(self, name, limit, service="nova"):
        self.limits.append({"service_id": service, "resource_name": name, "default_limit": limit})

    def of_nova(self):
        novas = (each for each in self.limits if each["service_id"] == "nova")
        return {each["resource_name"]: each["default_limit"] for each in novas}


@pytest.fixture
def keystone():
    return Keystone()


@pytest.fixture
def nova(open_rig, monkeypatch, keystone):
    """One region of four functions."""
    real = Service.call
    placement, to_placement = Placement(monkeypatch, ["one"]), Service.call
    monkeypatch.setattr(
        Service,
        "call",
        lambda to, *a, **k: (real if to.name == "Keystone" else to_placement)(to, *a, **k),
    )
    with (
        closing(StandIn(keystone)) as server,
        open_rig(PLACEMENT + PASSWORD.format(url=server.url), ()) as rig,
    ):
        rig.start_agent("one", Machine(fpgas=[Fpga(address=OFS)]))
        nova = Nova(rig, placement)
        nova.conduct()
        yield nova


@pytest.mark.parametrize("amounts", [(1, 3), (2, 2), (4,)])
def test_each_function_counts_as_one_fpga(nova, amounts):
    for amount in amounts:
        server = nova.boot(function("gzip", amount))
        assert nova.placement.claims[server][1]["FPGA"] == amount
    assert nova.claim(function("gzip")) is None


@pytest.mark.parametrize("first", [WHOLE, function("gzip"), function("gzip", 2)])
def test_the_first_claim_on_an_idle_region_still_excludes_every_other(nova, first):
    others = WHOLE, function("gzip"), function("crypto", 2)
    for group in others:
        nova.fetch(group)

    assert nova.claim(first)
    assert [nova.claim(group) for group in others] == [None] * 3


def test_an_allocation_of_the_plain_class_alone_keeps_its_region(nova):
    """As one that Cyborg's server has."""
    nova.fetch(function("gzip"))
    server = new_uuid()
    assert nova.placement.claim(nova.api.deployable(OFS)["rp_uuid"], WHOLE, server)
    nova.patch(WHOLE, server)

    assert (nova.claim(function("gzip")), nova.claim(WHOLE)) == (None, None)


@pytest.mark.parametrize("group", [WHOLE, function("gzip", 2)])
def test_every_added_class_gets_a_limit_and_the_operators_stay(nova, keystone, group):
    theirs = {"servers": 10, "class:FPGA": 2, "class:CUSTOM_ACCEL_WHOLE": 1}
    for name, limit in theirs.items():
        keystone.register(name, limit)

    asked = {key.replace("resources", "class") for key in nova.fetch(group) if "resources" in key}

    assert keystone.of_nova() == dict.fromkeys(asked, 2**31 - 1) | theirs
    assert len(keystone.limits) == len(keystone.of_nova())


def test_a_cloud_without_unified_limits_gets_none(nova, keystone):
    keystone.register("image_count_total", 10, "glance")
    assert nova.boot(function("gzip"))
    assert len(keystone.limits) == 1


def test_a_keystone_that_refuses_is_logged_and_stops_no_boot(nova, keystone, caplog):
    keystone.register("servers", 10)
    keystone.status = 403
    assert nova.boot(function("gzip"))
    assert "Nova's unified limits may refuse CUSTOM_ACCEL_" in caplog.text
