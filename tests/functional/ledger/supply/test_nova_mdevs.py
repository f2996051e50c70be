"""Nova before 34 starts a server without its mdev, so only a later one is offered any."""

import json
from contextlib import ExitStack, closing

import pytest
import requests
from oslo_upgradecheck.upgradecheck import Code

from accel.cmd.conductor import list_periodic_tasks
from accel.errors import Unavailable
from accel.openstack.service import Service
from tests.support.api import new_uuid, vgpu
from tests.support.hardware import GPU
from tests.support.processes import run
from tests.support.stand_in import StandIn
from tests.support.supply import SMALL, Nova, Placement

NOVA_33, NOVA_34, DOWN, PROXY = "2.103", "2.104", "down", "a proxy's page"
CONFIG = """
[DEFAULT]
host_timeout = 100000
[placement]
auth_type = none
endpoint_override = http://placement.invalid
supply_wait = 0
[nova]
"""
CREDENTIALS = "auth_type = none\nendpoint_override = http://nova.invalid\n"
VGPU = vgpu(SMALL)
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}


@pytest.fixture
def open_nova(open_rig, monkeypatch):
    def opened(version, config=CREDENTIALS):
        placement, to_placement = Placement(monkeypatch, ["one"]), Service.call

        def call(service, method, path, *words, **more):
            if service.name != "Nova":
                return to_placement(service, method, path, *words, **more)
            if nova.version == DOWN or not path.startswith("/flavors"):
                raise Unavailable("Nova is not available")
            reply = requests.Response()
            reply.status_code, reply._content = 200, b"{}"
            if nova.version != PROXY:
                reply.headers["OpenStack-API-Version"] = f"compute {nova.version}"
                reply._content = b'{"flavors": []}'
            return reply

        monkeypatch.setattr(Service, "call", call)
        nova = Nova(stack.enter_context(open_rig(CONFIG + config)), placement)
        nova.version = version
        nova.profile(VGPU)
        nova.conduct()
        return nova

    with ExitStack() as stack:
        yield opened


def sweep(nova, version):
    nova.version = version
    nova.rig.run("sweep")
    nova.conduct()


def left_out(nova):
    return nova.api.deployable(GPU)["placement"]["left_out"].get(SMALL)


def problems(nova):
    (host,) = nova.api.get("/v2/fleet")["hosts"]
    return [each for each in host["problems"] if each["kind"] == "unpublished"]


@pytest.mark.parametrize(
    ("version", "config", "reason"),
    [
        (NOVA_33, CREDENTIALS, "Nova is older than 34"),
        (NOVA_33, CREDENTIALS + "oldest_compute_release = 34", "Nova is older than 34"),
        (NOVA_34, CREDENTIALS + "oldest_compute_release = 33", "oldest_compute_release is 33"),
        (DOWN, CREDENTIALS, "Nova is not known to be 34 or later"),
        (NOVA_34, "", "Nova is not known to be 34 or later"),
    ],
)
def test_an_mdev_is_neither_offered_nor_bound(open_nova, version, config, reason):
    """Known fault: Nova is too old for `MDEV` handles. It gets no mdevs, and is told why."""
    nova = open_nova(version, config)

    assert nova.claim(VGPU) is None
    assert reason in left_out(nova)
    assert bool(problems(nova)) == ("not known" in reason)
    refused = nova.patch(VGPU, new_uuid(), 409, nova.api.deployable(GPU)["rp_uuid"])
    assert reason in refused.fault
    assert nova.rig.hardware["one"].mdevs() == {}
    assert nova.boot(FAKE)
    nova.rig.bind(VGPU)


@pytest.mark.parametrize("config", [CREDENTIALS, "oldest_compute_release = 34"])
def test_nova_34_gets_mdevs(open_nova, config):
    nova = open_nova(NOVA_34, config)
    assert (bool(nova.boot(VGPU)), left_out(nova), problems(nova)) == (True, None, [])


@pytest.mark.parametrize("before", [NOVA_33, DOWN])
def test_mdevs_are_offered_once_nova_says_that_it_is_34(open_nova, before):
    nova = open_nova(before)
    assert nova.claim(VGPU) is None
    sweep(nova, NOVA_34)
    assert nova.boot(VGPU)


@pytest.mark.parametrize("outage", [DOWN, PROXY])
def test_an_outage_of_nova_changes_nothing_even_if_the_conductor_restarts(open_nova, outage):
    nova = open_nova(NOVA_34)
    nova.placement.calls.clear()

    nova.rig.duties = list_periodic_tasks(nova.rig.conf("controller"), nova.rig.ledger)
    sweep(nova, outage)

    assert [call for call in nova.placement.calls if not call.startswith("GET")] == []
    assert nova.boot(VGPU)


def test_an_old_answer_is_dropped_once_nova_is_no_longer_asked(open_nova):
    nova = open_nova(NOVA_33)
    text = nova.rig.config.read_text().replace(CREDENTIALS, "oldest_compute_release = 34\n")
    nova.rig.config.write_text(text)

    nova.rig.duties = list_periodic_tasks(nova.rig.conf("controller"), nova.rig.ledger)
    sweep(nova, DOWN)

    assert nova.claim(VGPU)


def test_the_upgrade_check_names_the_hosts_whose_mdevs_are_withheld(rig):
    def check(option):
        file = rig.directory / "status.conf"
        url = rig.ledger.database.engine.url.render_as_string(hide_password=False)
        file.write_text(f"{placement.section('placement')}{option}[database]\nconnection = {url}")
        done = run("accel-status", "--config-file", file, "upgrade", "check", "--json")
        (found,) = (each for each in json.loads(done.stdout)["checks"] if each["check"] == "Nova")
        return found["result"], "not offered the mdevs of one" in found["details"]

    with closing(StandIn(lambda _request: (200, {"resource_providers": []}))) as placement:
        assert check("") == (Code.FAILURE, True)
        assert check("[nova]\noldest_compute_release = 33\n") == (Code.WARNING, True)
        assert check("[nova]\noldest_compute_release = 34\n") == (Code.WARNING, False)


def test_a_unit_in_use_stays_when_mdevs_are_withheld(open_nova):
    nova = open_nova(NOVA_34)
    server = nova.boot(VGPU)

    sweep(nova, NOVA_33)

    assert nova.claim(VGPU) is None
    (arq,) = nova.api.all("accelerator_requests", f"instance={server}")
    assert list(nova.rig.hardware["one"].mdevs()) == [arq["attach_handle_uuid"]]
    assert nova.api.deployable(GPU)["placement"]["fault"] is None
    sweep(nova, NOVA_34)
    assert [bool(nova.boot(VGPU)) for _ in range(3)] == [True] * 3
