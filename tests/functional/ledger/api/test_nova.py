"""What Nova is told and shown, and what happens when it does not come back."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing

import pytest
import webob

from accel.errors import AccelError, Unavailable
from tests.support.api import ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU, PAC
from tests.support.stand_in import StandIn

SMALL = vgpu("simgpu-small")


class Others:
    def __init__(self):
        self.events, self.servers, self.allocations = [], set(), set()
        self.shelved = set()
        self.status = None

    def __call__(self, request):
        kind, _, uuid = request.path.strip("/").partition("/")
        if self.status:
            return self.status, {}
        if kind == "os-server-external-events":
            assert request.headers["OpenStack-API-Version"] == "compute 2.82"
            self.events += request.json["events"]
            return 207, request.json
        if kind == "flavors":
            reply = webob.Response(json_body={"flavors": []})
            reply.headers["OpenStack-API-Version"] = "compute 2.104"
            return reply
        if kind == "allocations":
            return 200, {
                "allocations": {"provider": {"resources": {}}} if uuid in self.allocations else {}
            }
        if uuid in self.servers | self.shelved:
            status = "SHELVED_OFFLOADED" if uuid in self.shelved else "ACTIVE"
            return 200, {"server": {"status": status, "tenant_id": "tenant"}}
        return 404, {"itemNotFound": {"message": f"Instance {uuid} could not be found."}}


@pytest.fixture
def others():
    return Others()


@pytest.fixture
def rig(open_rig, others):
    with (
        closing(StandIn(others)) as server,
        open_rig(server.section("nova") + server.section("placement")) as rig,
    ):
        yield rig


def boot(rig, group=SMALL, on=GPU, instance=None):
    instance, (arq,) = instance or new_uuid(), rig.api.arqs(group)
    rig.api.expect(202, "PATCH", ARQS, {arq: bind_patch(rig.api.deployable(on), instance)})
    rig.settle()
    return instance, arq


def wait(rig, seconds, duty, step=1):
    for _ in range(0, seconds, step):
        rig.advance(step, step)
        rig.run(duty)


@pytest.mark.short
def test_nova_is_told_once_and_only_of_its_own_requests(rig, others):
    instance, arq = boot(rig)
    rig.bind(SMALL)

    wait(rig, 5, "events")

    assert others.events == [
        {
            "name": "accelerator-request-bound",
            "server_uuid": instance,
            "tag": arq,
            "status": "completed",
        }
    ]


@pytest.mark.parametrize(("outage", "told"), [(600, 1), (3700, 0)])
def test_an_event_outlasts_an_outage_until_it_expires(rig, others, outage, told):
    """Known fault: Nova is down when a bind ends. It gets the event on its return."""
    boot(rig)
    others.status = 503
    with pytest.raises(Unavailable, match="Nova answered 503"):
        rig.run("events")
    rig.advance(outage, step=outage)

    others.status = None
    wait(rig, 60, "events", step=30)

    assert len(others.events) == told


def test_a_failure_stays_unresolved_and_is_repeated_until_nova_deletes_it(
    rig, api, hardware, others
):
    """Known fault: programming fails under Nova. Nova is told `failed`."""
    hardware.fail_next_load()
    instance, _ = boot(rig, function("gzip"), PAC)

    wait(rig, 4, "events")

    (shown,) = api.all("accelerator_requests")
    assert (shown["state"], shown["attach_handle_type"]) == ("BindStarted", "")
    assert "reconfig CRC error" in shown["fault"]
    api.expect(423, "GET", f"{ARQS}?instance={instance}&bind_state=resolved")
    assert api.all("accelerator_requests", "bind_state=resolved") == api.all("vans") == []
    assert [event["status"] for event in others.events] == ["failed"] * 4

    api.expect(204, "DELETE", f"{ARQS}?instance={instance}")
    wait(rig, 60, "events", step=30)
    assert len(others.events) == 4


def test_a_server_whose_bind_failed_cannot_be_started_but_can_be_bound_anew(rig, api, hardware):
    hardware.fail_next_load()
    instance, _ = boot(rig, function("gzip"), PAC)

    assert "reconfig CRC error" in api.expect(409, "GET", f"{ARQS}?instance={instance}").fault

    _, again = boot(rig, function("gzip"), PAC, instance)
    assert [arq["uuid"] for arq in api.all("accelerator_requests", f"instance={instance}")] == [
        again
    ]


def test_a_server_is_not_started_while_its_device_is_lost(rig, api, hardware):
    instance, _ = boot(rig)
    for present, status in ((False, 409), (True, 200)):
        with hardware.machine() as machine:
            machine.gpus[0].present = present
        rig.advance(60, step=30)
        api.expect(status, "GET", f"{ARQS}?instance={instance}")


def test_requests_that_hold_nothing_expire(rig, api, hardware):
    """Known fault: a client makes ARQs and never returns. They hold nothing, and expire."""
    api.arqs(SMALL)
    hardware.fail_next_load()
    rig.bind(function("gzip"), on=PAC, expect="BindFailed")
    _, bound = boot(rig)
    rig.advance(3000, step=1500)
    (young,) = api.arqs(SMALL)

    wait(rig, 600, "expiry", step=600)

    assert [arq["uuid"] for arq in api.all("accelerator_requests")] == [bound, young]
    assert api.all("bindings") == []


def test_only_what_is_known_to_be_gone_for_the_whole_grace_is_released(rig, api, hardware, others):
    gone, served, allocated = (boot(rig)[0] for _ in range(3))
    outside = rig.bind(SMALL)["instance_uuid"]
    others.servers, others.allocations = {served}, {allocated}

    def held():
        rig.settle()
        return {van["instance_uuid"] for van in api.all("vans")}

    wait(rig, 600, "orphans", step=300)
    for others.status in (500, 404):
        rig.advance(600, step=600)
        with pytest.raises(AccelError, match="Placement"):
            rig.run("orphans")
    others.status, others.servers = None, {served, gone}
    rig.run("orphans")
    others.servers = {served}
    wait(rig, 600, "orphans", step=300)
    assert held() == {gone, served, allocated, outside}

    wait(rig, 300, "orphans", step=300)
    assert (held(), len(hardware.mdevs())) == ({served, allocated, outside}, 3)


def test_a_held_lookup_that_cannot_wait_is_not_taken_for_the_last_word(open_rig, others):
    with (
        closing(StandIn(others)) as server,
        open_rig(server.section("nova") + "[api]\nthreads = 8\n") as rig,
        ThreadPoolExecutor(9) as pool,
    ):
        instance, (arq,) = new_uuid(), rig.api.arqs(SMALL)
        others.shelved = {instance}
        rig.api.expect(202, "PATCH", ARQS, {arq: bind_patch(rig.api.deployable(GPU), instance)})
        binding = rig.api.try_bind(SMALL).json["uuid"]

        def one_too_many(count, path):
            sent = {pool.submit(rig.api.send, "GET", path) for _ in range(count)}
            refused = next(as_completed(sent, 60))
            assert refused.result().status == 429
            return sent - {refused}

        try:
            one_too_many(7, f"/v2/bindings/{binding}?wait=300")
            (held,) = one_too_many(2, f"{ARQS}?instance={instance}")
        finally:
            rig.settle()

        assert [arq["state"] for arq in held.result().json["arqs"]] == ["Bound"]


def test_what_a_failed_unshelve_left_is_replaced_or_else_released(rig, api, hardware, others):
    instance, _ = boot(rig)
    others.shelved = {instance}

    _, again = boot(rig, instance=instance)
    assert [arq["uuid"] for arq in api.all("accelerator_requests")] == [again]

    wait(rig, 900, "orphans", step=300)
    rig.settle()
    assert (api.all("accelerator_requests"), hardware.mdevs()) == ([], {})


def test_an_admin_can_always_release_a_request(rig, api, hardware):
    (instance, _), (_, arq), (third, _) = (boot(rig) for _ in range(3))
    van = api.all("vans", f"instance={third}")[0]["uuid"]
    admin, member = (
        api.with_headers({**api.headers, "X-Roles": r, "X-Service-Roles": ""})
        for r in ("admin", "member")
    )

    for path in (
        f"{ARQS}?instance={instance}&force=true",
        f"{ARQS}?arqs={arq}&force=true",
        f"/v2/vans/{van}",
    ):
        member.expect(403, "DELETE", path)
        admin.expect(204, "DELETE", path)
    rig.settle()

    assert (api.all("accelerator_requests"), hardware.mdevs()) == ([], {})


def test_a_slow_service_is_given_up_on_and_named_and_the_rest_works(open_rig):
    over = threading.Event()

    def never(_request):
        over.wait()
        return 500, {}

    with closing(StandIn(never)) as slow:
        sections = "".join(
            f"{slow.section(name)}timeout = 1\n" for name in ("nova", "placement", "glance")
        )
        try:
            with open_rig(f"{sections}[nova]\noldest_compute_release = 34\n") as rig:
                boot(rig)
                for duty, name in {"events": "Nova", "publish": "Placement"}.items():
                    with pytest.raises(Unavailable, match=name):
                        rig.run(duty)
                refused = rig.api.try_bind(function("gzip"))
                assert (refused.status, refused.fault.split()[0]) == (503, "Glance")
                rig.bind(SMALL)
        finally:
            over.set()
