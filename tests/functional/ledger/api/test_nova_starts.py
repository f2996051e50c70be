"""Nova starts a server with whatever a lookup by instance gives it, so only an error stops it."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from accel.db import tables
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, PAC
from tests.support.stand_in import StandIn

SMALL = vgpu("simgpu-small")


class Compute:
    """Nova's API, with one server."""

    def __init__(self):
        self.uuid, self.evacuations, self.down = new_uuid(), [], False
        self.set("BUILD", "spawning", None)

    def set(self, status, task, node):
        self.server = {
            "status": status,
            "tenant_id": "tenant",
            "OS-EXT-STS:task_state": task,
            "OS-EXT-SRV-ATTR:hypervisor_hostname": node,
        }

    def __call__(self, request):
        if self.down:
            return 503, {}
        if request.path == "/os-migrations":
            assert request.GET["instance_uuid"] == self.uuid
            return 200, {"migrations": [{"status": each} for each in self.evacuations]}
        return 200, {"server": self.server}


@pytest.fixture
def compute():
    return Compute()


@pytest.fixture
def rig(open_rig, compute):
    with (
        closing(StandIn(compute)) as server,
        open_rig(server.section("nova"), hosts=("one", "two")) as rig,
    ):
        rig.nova = server
        yield rig


def bind(rig, compute, group=SMALL, on=f"one_{GPU}", settle=True):
    """As for a build or an evacuation, which first deletes the old requests."""
    rig.api.expect(204, "DELETE", f"{ARQS}?instance={compute.uuid}")
    arqs, card = rig.api.arqs(group), rig.api.deployable(on)
    rig.api.expect(202, "PATCH", ARQS, {arq: bind_patch(card, compute.uuid) for arq in arqs})
    if settle:
        rig.settle()
    return arqs


def look_up(rig, compute, status):
    return rig.api.expect(status, "GET", f"{ARQS}?instance={compute.uuid}")


@pytest.mark.parametrize("nova_is_down", [False, True])
def test_a_reboot_just_after_a_failed_bind_is_stopped(rig, compute, nova_is_down):
    rig.hardware["two"].fail_next_load()
    bind(rig, compute, function("gzip"), f"two_{PAC}")
    compute.set("HARD_REBOOT", "reboot_pending_hard", "one")
    compute.down = nova_is_down

    assert "reconfig CRC error" in look_up(rig, compute, 409).fault


def test_the_old_host_is_never_given_the_handles_of_a_failed_evacuation(rig, compute):
    """Known fault: a server is rebooted after a failed evacuation. It does not start."""
    bind(rig, compute)
    bind(rig, compute, on=f"two_{GPU}")
    compute.set("REBUILD", "rebuilding", "one")
    compute.evacuations = ["failed", "pre-migrating"]
    look_up(rig, compute, 200)

    compute.evacuations = ["failed", "failed"]
    for status, task in (("REBUILD", "rebuilding"), ("HARD_REBOOT", "reboot_pending_hard")):
        compute.set(status, task, "one")
        assert "is on one, but its devices are on two" in look_up(rig, compute, 409).fault
    compute.down = True
    look_up(rig, compute, 503)

    compute.down = False
    compute.set("SHUTOFF", "powering-on", "two.example.org")
    look_up(rig, compute, 200)


@pytest.mark.parametrize("agent_answers", [True, False])
def test_a_start_waits_for_a_bind_that_is_still_running(rig, compute, monkeypatch, agent_answers):
    def sleep(_seconds):
        rig.seconds += 10
        if agent_answers:
            rig.settle()

    clock = SimpleNamespace(monotonic=lambda: rig.seconds, sleep=sleep)
    monkeypatch.setattr("accel.api.context.time", clock)
    bind(rig, compute, settle=False)
    assert look_up(rig, compute, 200).json["arqs"][0]["state"] == "BindStarted"

    compute.set("HARD_REBOOT", "reboot_pending_hard", "one")

    if agent_answers:
        assert look_up(rig, compute, 200).json["arqs"][0]["attach_handle_type"] == "MDEV"
    else:
        look_up(rig, compute, 423)


def test_a_server_that_lacks_a_request_can_be_shelved_but_not_started(rig, compute):
    first, _ = bind(rig, compute, vgpu("simgpu-small", 2))
    rig.api.expect(204, "DELETE", f"{ARQS}?arqs={first}&force=true")

    compute.set("SHUTOFF", "powering-on", "one")
    assert "lacks 1 of its accelerator requests" in look_up(rig, compute, 409).fault
    compute.set("SHUTOFF", "shelving", "one")
    look_up(rig, compute, 200)


def test_a_new_server_starts_without_a_call_to_nova(rig, compute):
    bind(rig, compute, vgpu("simgpu-small", 2))
    rig.nova.requests.clear()

    assert (len(look_up(rig, compute, 200).json["arqs"]), rig.nova.requests) == (2, [])


def test_a_failed_evacuation_is_noticed_after_the_old_units_record_has_gone(rig, compute):
    bind(rig, compute, on=f"two_{GPU}")
    rig.advance(120, step=10)

    compute.set("HARD_REBOOT", "reboot_pending_hard", "one")
    assert "is on one, but its devices are on two" in look_up(rig, compute, 409).fault
    compute.set("HARD_REBOOT", "reboot_pending_hard", "two")
    look_up(rig, compute, 200)
    compute.down = True
    look_up(rig, compute, 200)


def test_a_server_is_with_its_devices_if_nova_has_another_name_for_the_host(rig, compute):
    """An adopted request has accel's name for the host."""
    bind(rig, compute)
    bind(rig, compute, on=f"two_{GPU}")
    renamed = tables.hosts.update().where(tables.hosts.c.name == "two").values(node="compute-2")
    rig.ledger.write(lambda tx: tx.execute(renamed))

    compute.set("SHUTOFF", "powering-on", "compute-2")
    look_up(rig, compute, 200)
