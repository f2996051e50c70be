"""A claim at the quota, just after a release whose unit may still be open."""

from types import SimpleNamespace

import pytest

from accel.api import context
from tests.support import queue
from tests.support.api import ARQS, bind_patch, new_uuid
from tests.support.queue import CARD
from tests.support.quotas import held, over_quota, set_quota


@pytest.fixture
def rig(open_rig):
    with open_rig(queue.CONFIG, hosts=()) as rig:
        queue.add_host(rig, "one", 3)
        set_quota(rig.api, {"cards": 1})
        yield rig


@pytest.fixture
def while_waiting(monkeypatch):
    """Sets what happens in each pause of a waiting request, which then counts as a second."""

    def set_action(act):
        pauses = []
        clock = SimpleNamespace(monotonic=lambda: len(pauses), sleep=lambda _: pauses.append(act()))
        monkeypatch.setattr(context, "time", clock)
        return pauses

    return set_action


def test_a_claim_waits_for_a_release_and_is_refused_if_its_unit_is_open(rig, api, while_waiting):
    first = rig.bind(CARD)
    pauses = while_waiting(rig.settle)

    api.release(first)
    second = rig.bind(CARD)
    assert len(pauses) == 1

    with rig.hardware["one"].held(second["vans"][0]["uuid"]):
        api.release(second)
        assert over_quota(api.try_bind(CARD)) == ["cards: limit 1, held 0.5, asked 1"]
        assert held(api)["cards"] == 0.5


def test_novas_claim_waits_too(rig, api, while_waiting):
    first, arqs = rig.bind(CARD), api.arqs(CARD)
    card = next(c for c in api.all("deployables") if c["name"] != rig.van(first)["deployable_name"])
    while_waiting(rig.settle)

    with rig.hardware["one"].held(first["vans"][0]["uuid"]):
        api.release(first)
        over_quota(api.send("PATCH", ARQS, dict.fromkeys(arqs, bind_patch(card, new_uuid()))))


def test_a_silent_host_delays_a_claim_only_briefly(rig, api, while_waiting):
    first = rig.bind(CARD)
    rig.stop_agent()
    api.release(first)

    while_waiting(lambda: None)  # As if further releases kept coming.
    assert api.try_bind(CARD).json["code"] == "overloaded"
    pauses = while_waiting(lambda: rig.advance(2, 2))
    assert api.try_bind(CARD).status == 202
    assert len(pauses) == 8


def test_a_queued_request_waits_for_its_projects_release_and_others_do_not(rig, api):
    first = rig.bind(CARD)
    ours = queue.enqueue(rig, CARD)
    set_quota(api, {"cards": 0}, "other")
    theirs = queue.enqueue(rig, CARD, project_id="other")

    api.release(first)
    set_quota(api, {"cards": 1}, "other")
    rig.run("queue")

    assert queue.states(rig, ours, theirs) == ["Queued", "BindStarted"]
    queue.conduct(rig, 1)
    assert queue.states(rig, ours) == ["Bound"]
