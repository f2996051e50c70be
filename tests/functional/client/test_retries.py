"""A write that is stored is never answered as refused, and the client repeats only what is safe."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
import webob

from accel.client import ApiError, Client, bindings, transport
from accel.ledger.allocation import releases
from tests.support.api import ADMIN, ARQS, bind_patch, function, new_uuid, vgpu
from tests.support.hardware import GPU
from tests.support.stand_in import StandIn

SMALL = vgpu("simgpu-small")


def after_the_claim(rig, happen):
    """The conductor is woken just after the commit."""

    def lose(_message):
        rig.lose = lambda message: False
        happen()

    rig.lose = lose


def lose_the_database(rig):
    """Returns what brings it back."""

    def fail(*_arguments):
        raise sa.exc.TimeoutError("No connection is free.")

    engine = rig.ledger.database.engine
    after_the_claim(rig, lambda: sa.event.listen(engine, "engine_connect", fail))
    return lambda: sa.event.remove(engine, "engine_connect", fail)


def test_a_write_that_cannot_be_read_back_gets_202(rig, api):
    van = rig.bind(function("inference"))["vans"][0]["uuid"]
    (arq,) = api.arqs(SMALL)
    binding = {"instance_uuid": new_uuid(), "device_profile_name": api.profile(SMALL)}
    replies = []
    for method, path, body in [
        ("POST", "/v2/bindings", binding),
        ("PATCH", f"{ARQS}?wait=9", {arq: bind_patch(api.deployable(GPU), new_uuid())}),
        ("POST", f"/v2/vans/{van}/program", {"function_name": "gzip"}),
    ]:
        recover = lose_the_database(rig)
        replies.append(api.expect(202, method, path, body))
        api.expect(503, "GET", "/healthcheck")
        recover()
    rig.settle()

    assert api.binding(replies[0].json)["state"] == api.get(f"{ARQS}/{arq}")["state"] == "Bound"
    assert (replies[1].body, replies[2].json) == (b"", {"uuid": van})
    assert api.get(f"/v2/vans/{van}")["bitstream"]["function_name"] == "gzip"


def test_a_binding_that_is_released_before_its_reply_has_failed(rig, api):
    uuid = new_uuid()
    after_the_claim(rig, lambda: rig.ledger.write(releases.delete_binding, uuid))

    reply = api.try_bind(SMALL, uuid=uuid)

    assert (reply.status, reply.json["code"]) == (409, "bind_failed")
    assert "another request released it" in reply.fault


class Busy:
    """The rig's API, with the replies in `first` put before its own. Time passes only in sleep."""

    def __init__(self, rig):
        self.rig, self.first, self.slept, self.asked = rig, [], [], []

    def __call__(self, request):
        self.asked.append(request.path_qs)
        if self.first and (reply := self.first.pop(0)):
            return reply
        self.rig.settle()
        got = self.rig.api.send(request.method, request.path, request.body, ADMIN)
        return webob.Response(got.body, got.status)


def refusal(status, code, retry_after="2"):
    body = {"error_message": json.dumps({"faultstring": code}), "code": code}
    reply = webob.Response(status=status, json_body=body)
    reply.headers.update({"Retry-After": retry_after} if retry_after else {})
    return reply


@pytest.fixture
def busy(rig, monkeypatch):
    busy = Busy(rig)
    clock = SimpleNamespace(monotonic=lambda: sum(busy.slept), sleep=busy.slept.append)
    for module in (bindings, transport):
        monkeypatch.setattr(module, "time", clock)
    with closing(StandIn(busy)) as server, Client(server.url, timeout=29) as busy.client:
        yield busy


def test_the_client_repeats_what_was_not_done_after_the_time_it_is_told(busy):
    busy.first = [refusal(503, "overloaded"), refusal(503, "unavailable", "5")]
    assert busy.client.create_profile("p", [SMALL]).name == "p"
    assert busy.slept == [2, 5]


def test_the_client_gives_up_within_its_timeout(busy):
    busy.first = [refusal(503, "overloaded", "10")] * 9
    with pytest.raises(ApiError, match="overloaded"):
        busy.client.profiles()
    assert busy.slept == [10, 10]


@pytest.mark.parametrize(
    "reply", [refusal(503, "unconfirmed"), refusal(503, ""), refusal(503, "overloaded", None)]
)
def test_the_client_does_not_repeat_a_write_in_doubt_or_unasked(busy, reply):
    busy.first = [reply]
    with pytest.raises(ApiError):
        busy.client.create_profile("p", [SMALL])
    assert len(busy.asked) == 1


def test_the_client_repeats_a_bind_in_doubt_and_waits_through_429(busy, api):
    busy.first = [refusal(503, "unconfirmed"), None, refusal(429, "too_many_waiting")]
    assert busy.client.bind(new_uuid(), api.profile(SMALL)).state == "Bound"
    assert (busy.slept, len(api.all("bindings"))) == ([2, 2], 1)


def test_the_client_reads_without_waiting_when_its_wait_is_over(busy, rig):
    uuid = rig.bind(SMALL)["uuid"]
    busy.first = [refusal(429, "too_many_waiting")]
    assert busy.client.binding(uuid, wait=0.5).state == "Bound"
    assert (busy.slept, busy.asked[-1]) == ([0.5], f"/v2/bindings/{uuid}")


@pytest.mark.parametrize("stored", [True, False])
def test_the_client_does_not_call_a_bind_refused_that_may_be_stored(busy, stored):
    uuid = new_uuid()
    accepted = webob.Response(status=202, json_body={"uuid": uuid})
    busy.first = [accepted if stored else refusal(503, "unconfirmed")]
    busy.first += [refusal(503, "unavailable", "20")] * 9
    with pytest.raises(ApiError, match=uuid if stored else "unconfirmed") as raised:
        busy.client.bind(new_uuid(), "p", uuid=uuid)
    assert raised.value.code == "unconfirmed"
