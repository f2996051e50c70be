"""A lease ends on time, and never takes a unit from a guest."""

from contextlib import closing
from dataclasses import replace
from datetime import datetime

import pytest

from accel.conductor.inbox import Inbox
from accel.ledger.sharing import lease_expiry
from accel.model.messages import CheckUse, UseReport
from tests.functional.ledger.allocation.test_moves import GUEST, attachment, end, replacing
from tests.functional.ledger.sync.test_clock_jumps import YEAR, restart_conductor, settable_clock
from tests.support import queue
from tests.support.api import new_uuid, vgpu
from tests.support.hardware import GPU, OFS
from tests.support.quotas import set_quota
from tests.support.supply import Node

SMALL = vgpu("simgpu-small")
FAKE = {"resources:FPGA": "1", "trait:CUSTOM_FAKE_DEVICE": "required"}


def wait(rig, seconds, step=1):
    for _ in range(0, seconds, step):
        rig.advance(step, step)
        rig.run("leases")
        rig.settle()


def is_released(rig, binding):
    return rig.api.send("GET", f"/v2/bindings/{binding['uuid']}").status == 404


def overdue(rig, binding):
    return rig.api.binding(binding)["overdue"]


def ends_at(binding):
    """Return the end of a lease, in the rig's seconds."""
    end = datetime.fromisoformat(binding["expires_at"]).replace(tzinfo=None)
    return (end - datetime(2030, 1, 1)).total_seconds()


def events(rig, binding):
    history = rig.api.all("history")
    ours = [each for each in history if each["subject"] == binding["uuid"]]
    return [each["event"] for each in sorted(ours, key=lambda each: each["id"])]


def extend(rig, binding, duration, status=200):
    path = f"/v2/bindings/{binding['uuid']}/extend"
    return rig.api.expect(status, "POST", path, {"duration": duration})


def held_back_answer(rig, seconds):
    """Let a lease end, and return the agent's word that it is unused, which has not arrived."""
    with rig.losing(UseReport):
        wait(rig, seconds)
    answer = [each for each in rig.sent if isinstance(each, UseReport)][-1]
    assert answer.in_use is None
    return answer


def deliver(rig, message):
    rig.to_conductor(message)
    rig.settle()


@pytest.mark.short
def test_an_unused_binding_is_released_when_its_lease_ends(rig, hardware):
    leased, lasting = rig.bind(SMALL, FAKE, duration=3), rig.bind(SMALL)
    assert (ends_at(leased), lasting["expires_at"]) == (3, None)
    wait(rig, 2)
    assert overdue(rig, leased) is None

    wait(rig, 1)

    assert is_released(rig, leased)
    assert events(rig, leased) == ["binding.expired"]
    assert list(hardware.mdevs()) == [lasting["vans"][0]["uuid"]]


@pytest.mark.short
def test_an_attached_binding_is_overdue_until_it_is_detached(rig, api):
    binding = rig.bind(SMALL, duration=2)
    api.expect(204, "PUT", attachment(binding), GUEST)
    wait(rig, 300, step=30)
    assert "attached to libvirt guest 'vm'; detach it" in overdue(rig, binding)
    assert (api.binding(binding)["state"], rig.van(binding)["state"]) == ("Bound", "Ready")

    api.expect(204, "DELETE", attachment(binding))
    wait(rig, 1)

    assert events(rig, binding) == ["binding.overdue", "binding.expired"]


def test_one_open_unit_keeps_the_whole_binding_until_it_is_closed(rig, api, hardware):
    binding = rig.bind(FAKE, SMALL, duration=2)
    mdev = next(van["uuid"] for van in binding["vans"] if van["resource_class"] == "VGPU")
    with hardware.held(mdev):
        wait(rig, 2)
        assert f"mdev {mdev} is still open" in overdue(rig, binding)
        wait(rig, 6)
        assert [van["state"] for van in api.binding(binding)["vans"]] == ["Ready", "Ready"]
    wait(rig, 2)
    assert events(rig, binding) == ["binding.overdue", "binding.expired"]


@pytest.mark.parametrize("lost", [CheckUse, UseReport])
def test_nothing_is_released_without_an_answer(rig, lost):
    """An agent of an earlier release ignores the question."""
    binding = rig.bind(SMALL, duration=2)
    with rig.losing(lost):
        wait(rig, 12, step=2)
    assert "the agent of one has not said" in overdue(rig, binding)
    wait(rig, 10, step=2)
    assert is_released(rig, binding)


def test_a_silent_host_keeps_its_leases_until_it_is_back(rig):
    binding = rig.bind(SMALL, duration=70)
    rig.stop_agent()
    wait(rig, 70, step=10)
    assert "host one is silent" in overdue(rig, binding)
    rig.start_agent()
    wait(rig, 2)
    assert is_released(rig, binding)


def test_a_unit_on_a_missing_card_cannot_be_shown_to_be_unused(rig, hardware):
    binding = rig.bind(SMALL, on=GPU, duration=70)
    with hardware.machine() as machine:
        machine.gpus.clear()
    wait(rig, 70, step=10)
    assert "nothing shows whether VAN" in overdue(rig, binding)


@pytest.mark.short
@pytest.mark.parametrize("meanwhile", ["attached", "detached", "extended", "waited", "opened"])
def test_an_outdated_answer_releases_nothing(rig, api, hardware, meanwhile):
    binding = rig.bind(SMALL, duration=2)
    answer = held_back_answer(rig, 2)
    if meanwhile in ("attached", "detached"):
        api.expect(204, "PUT", attachment(binding), GUEST)
    if meanwhile == "detached":  # Its guest may not have closed it yet.
        api.expect(204, "DELETE", attachment(binding))
    if meanwhile == "extended":
        extend(rig, binding, 1)
        rig.advance(2)
    if meanwhile == "waited":
        rig.advance(11)
    if meanwhile == "opened":  # The question is repeated, and that answer overtakes the first.
        with hardware.held(binding["vans"][0]["uuid"]):
            rig.to_agent("one", next(each for each in rig.sent if isinstance(each, CheckUse)))
            rig.settle()

    deliver(rig, answer)

    assert rig.van(binding)["state"] == "Ready"


def test_a_second_conductor_and_a_repeated_answer_change_nothing(rig):
    binding = rig.bind(SMALL, duration=2)
    rig.advance(2)
    seen_by_another = rig.ledger.read(lease_expiry.list_due)
    answer = held_back_answer(rig, 1)
    assert rig.ledger.write(lease_expiry.check_due, seen_by_another) == ([], [])
    with closing(Inbox(rig.conductor, 2)) as inbox:
        inbox.put(answer)
    assert is_released(rig, binding)
    deliver(rig, answer)
    assert events(rig, binding) == ["binding.expired"]


def test_only_the_boot_that_is_asked_answers(rig):
    """A clone of the host would find the units unused."""
    rig.bind(SMALL, duration=1)
    with rig.losing(CheckUse):
        wait(rig, 1)
    question = next(each for each in rig.sent if isinstance(each, CheckUse))
    rig.to_agent("one", replace(question, boot_id="another"))
    rig.settle()
    assert not any(isinstance(each, UseReport) for each in rig.sent)


@pytest.mark.short
def test_an_extension_adds_to_the_lease_and_ends_its_being_overdue(rig, api):
    binding = rig.bind(SMALL, duration=2)
    api.expect(204, "PUT", attachment(binding), GUEST)
    assert ends_at(extend(rig, binding, 3).json) == 5
    wait(rig, 4)
    assert overdue(rig, binding) is None
    wait(rig, 3)

    extended = extend(rig, binding, 2).json
    assert (ends_at(extended), extended["overdue"]) == (9, None)
    wait(rig, 2)

    assert events(rig, binding) == ["binding.extended", "binding.overdue"] * 2


def test_max_duration_is_the_default_and_limits_the_whole_lease(rig, api):
    before = rig.bind(SMALL)
    set_quota(api, {"max_duration": 3600})
    assert ends_at(rig.bind(SMALL)) == 3600
    assert api.binding(before)["expires_at"] is None
    node = Node(rig, "one")
    node.put()
    assert node.bind(OFS, "region").json["expires_at"] is None
    refused = api.try_bind(SMALL, duration=3601)
    assert (refused.status, refused.json["code"]) == (409, "over_quota")
    assert "max_duration=1h, and 1h1s was asked" in refused.fault

    binding = rig.bind(FAKE, duration=1800)
    rig.advance(30, step=30)
    assert "the lease has 30m, and 30m1s more" in extend(rig, binding, 1801, 409).fault
    assert ends_at(extend(rig, binding, 1800).json) == 3600


def test_bad_leases_are_refused_by_name(rig, api):
    lasting, longest = rig.bind(SMALL), rig.bind(SMALL, duration=10 * 365 * 86400)
    claim = {"scheduler": "kubernetes", "deployable_uuid": api.deployable(GPU)["uuid"]}
    for fields in (claim, replacing(lasting)):
        refused = api.try_bind(SMALL, duration=60, **fields)
        assert (refused.status, refused.fault[:9]) == (400, "duration:")
    for duration in (0, -1, 1.5, "8h", True, None, 2**63):
        assert "duration" in extend(rig, longest, duration, 400).fault
    assert "no lease" in extend(rig, lasting, 60, 409).fault
    assert "the longest lease is 3650d" in extend(rig, longest, 1, 409).fault
    extend(rig, {"uuid": new_uuid()}, 60, 404)


@pytest.mark.parametrize("how", ["confirm", "revert"])
def test_a_move_keeps_the_lease_and_is_not_broken_by_its_end(rig, api, how):
    rig.start_agent("two")
    old = rig.bind(SMALL, hostname="one", duration=3)
    wait(rig, 1)
    new = rig.bind(SMALL, **replacing(old))
    assert ends_at(new) == 3
    extend(rig, new if how == "confirm" else old, 2)
    assert [ends_at(api.binding(each)) for each in (old, new)] == [5, 5]
    wait(rig, 90, step=30)
    assert all("is being moved" in overdue(rig, each) for each in (old, new))

    end(rig, old, how)
    wait(rig, 1)

    assert api.all("bindings") == []


def test_a_move_that_starts_before_the_answer_arrives_is_whole(rig):
    rig.start_agent("two")
    old = rig.bind(SMALL, hostname="one", duration=1)
    answer = held_back_answer(rig, 1)
    rig.bind(SMALL, **replacing(old))
    deliver(rig, answer)
    assert "is being moved" in overdue(rig, old)


def test_a_bind_in_progress_ends_before_its_lease_does(rig, api, hardware):
    with hardware.fault("*/create", "fail"):
        binding = api.try_bind(SMALL, duration=1).json
        rig.seconds += 1
        rig.run("leases")
        rig.settle()
    assert (api.binding(binding)["state"], overdue(rig, binding)) == ("BindFailed", None)
    wait(rig, 2)
    assert events(rig, binding) == ["binding.expired"]


@pytest.mark.parametrize("error", [YEAR, -YEAR], ids=["ahead", "behind"])
def test_a_wrong_clock_neither_ends_a_lease_early_nor_keeps_it(rig, error):
    binding = rig.bind(SMALL, duration=20)
    with settable_clock(rig)(error):
        wait(rig, 18, step=2)
        assert events(rig, binding) == []
        wait(rig, 70, step=5)
        assert events(rig, binding) == ["binding.expired"]


def test_a_lease_runs_on_while_no_conductor_does(rig):
    ended, running = rig.bind(SMALL, duration=8 * 3600), rig.bind(SMALL, duration=15 * 3600 + 90)
    rig.seconds += 15 * 3600
    restart_conductor(rig)
    wait(rig, 20, step=5)
    assert "have just started" in overdue(rig, ended)
    wait(rig, 60, step=5)
    assert (events(rig, ended), events(rig, running)) == (["binding.expired"], [])
    wait(rig, 10, step=5)
    assert is_released(rig, running)


def test_a_queued_request_gets_its_whole_lease_once_it_is_served(rig, api):
    first = rig.bind(queue.CARD, duration=20)
    queued = queue.enqueue(rig, SMALL, duration=5)
    assert queued["expires_at"] is None
    assert "is Queued, with no lease" in extend(rig, queued, 60, 409).fault

    wait(rig, 20, step=10)
    queue.conduct(rig)

    assert is_released(rig, first)
    assert (queue.states(rig, queued), ends_at(api.binding(queued))) == (["Bound"], 25)
    wait(rig, 5)
    assert is_released(rig, queued)


def test_overdue_leases_are_looked_at_together_and_ever_less_often(rig, api):
    for _ in range(8):
        api.expect(204, "PUT", attachment(rig.bind(FAKE, duration=1)), GUEST)
    released = rig.bind(FAKE, duration=1)
    rig.release(released)
    wait(rig, 300, step=30)
    assert events(rig, released) == []

    with rig.statements() as statements:
        for _ in range(60):
            rig.seconds += 1
            rig.run("leases")

    assert len(statements) == 60 + 5
    assert not any(isinstance(each, CheckUse) for each in rig.sent)
    rig.seconds += 60
    assert len(rig.ledger.read(lease_expiry.list_due)) == 8
