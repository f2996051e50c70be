"""A clock that is wrong for a while, in either direction, leaves nothing wrong afterwards."""

import sys
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from accel.cmd.service.ledger_setup import open_ledger
from accel.conductor.conductor import Conductor
from accel.db import tables
from accel.ledger import outbox
from accel.model.messages import Apply, Report
from accel.sim.cards.mdev_gpu import Gpu
from accel.sim.machine import Machine
from tests.functional.ledger.api.test_nova import Others, boot, wait
from tests.functional.ledger.supply.test_nova_supply import CONFIG as SUPPLY
from tests.support import supply
from tests.support.api import function, vgpu
from tests.support.hardware import GPU, PAC
from tests.support.stand_in import StandIn

SMALL = vgpu("simgpu-small")
YEAR = timedelta(days=365)
either_way = pytest.mark.parametrize("error", [YEAR, -YEAR], ids=["ahead", "behind"])


@pytest.fixture
def wrong(rig):
    return settable_clock(rig)


def settable_clock(rig):
    """Returns a context in which the ledger's clock is out by so much."""
    right, errors = rig.ledger.clock, []
    rig.ledger.clock = lambda: right() + sum(errors, timedelta())

    @contextmanager
    def out_by(error):
        errors.append(error)
        yield
        errors.clear()

    return out_by


@pytest.fixture
def under_nova(open_rig):
    others = Others()
    with (
        closing(StandIn(others)) as server,
        open_rig(server.section("nova") + server.section("placement")) as rig,
    ):
        rig.advance(300, step=10)
        yield rig, others, settable_clock(rig)


def state(api, binding):
    return api.binding(binding)["state"]


def restart_conductor(rig):
    """As a new process, which remembers nothing."""
    if timekeeping := getattr(rig.ledger, "timekeeping", None):
        timekeeping.__init__(uptime=timekeeping.uptime)
    rig.conductor = Conductor(rig.ledger, rig, timedelta(seconds=240))


@pytest.mark.short
@either_way
def test_a_running_host_stays_alive_and_one_that_dies_falls_silent(rig, api, wrong, error):
    rig.start_agent("two")
    with wrong(error):
        rig.advance(1)
        assert len(api.all("hosts", "alive=true")) == 2
        rig.advance(20)
        rig.stop_agent("two")
    rig.advance(1)
    assert api.get("/v2/hosts/one")["alive"]

    rig.advance(65, step=5)

    assert [host["name"] for host in api.all("hosts", "alive=false")] == ["two"]


def test_a_silent_host_is_not_revived_by_a_clock_that_is_behind(rig, api, wrong):
    rig.stop_agent()
    wait(rig, 70, "hosts", step=10)

    with wrong(-YEAR):
        wait(rig, 2, "hosts")
        assert "host one is silent" in api.try_bind(SMALL).fault


@pytest.mark.short
@either_way
def test_a_lost_order_is_sent_again(rig, api, wrong, error):
    with wrong(error), rig.losing(Apply):
        rig.advance(11)
        binding = rig.bind(SMALL, expect="BindStarted")

    rig.advance(20)

    assert state(api, binding) == "Bound"


@either_way
def test_a_bind_in_progress_is_given_its_time_and_no_more_than_twice_that(rig, api, wrong, error):
    """Known fault: the database's clock is a year out for a while. No bind fails early, nothing is
    pruned early, and nothing stays waiting.
    """
    rig.advance(300, step=10)
    with rig.losing(Apply):
        before = rig.bind(SMALL, expect="BindStarted")
        with wrong(error):
            rig.advance(11)
            during = rig.bind(SMALL, expect="BindStarted")
        rig.advance(220, step=10)
        assert [state(api, each) for each in (before, during)] == ["BindStarted"] * 2

        rig.advance(50, step=10)

    assert [state(api, each) for each in (before, during)] == ["BindFailed"] * 2


@either_way
def test_a_conductor_that_starts_under_the_wrong_clock_is_no_different(rig, api, wrong, error):
    rig.advance(300, step=10)
    with rig.losing(Apply):
        binding = rig.bind(SMALL, expect="BindStarted")
        with wrong(error):
            restart_conductor(rig)
            rig.advance(20)
        restart_conductor(rig)
        rig.advance(20)

    rig.advance(20)

    assert state(api, binding) == "Bound"


def test_a_jump_that_no_conductor_saw_is_made_good(rig, api, wrong):
    with rig.losing(Apply), wrong(YEAR):
        rig.conductor.receive(next(m for m in rig.sent if isinstance(m, Report)))
        binding = rig.bind(SMALL, expect="BindStarted")

    rig.advance(70, step=5)

    assert state(api, binding) == "Bound"


@pytest.mark.short
@either_way
def test_nothing_expires_or_is_pruned_before_its_time(rig, api, wrong, error):
    """Known fault: the database's clock is a year out for a while. No bind fails early, nothing is
    pruned early, and nothing stays waiting.
    """

    def leave_records():
        rig.release(rig.bind(function("gzip"), on=PAC))
        api.arqs(SMALL)

    def records():
        rig.run("expiry", "pruning")
        found = [e for e in api.all("history") if e["event"] == "van.released"]
        return (
            len(api.all("accelerator_requests")),
            len(api.all("vans", "state=Released")),
            len(found),
        )

    leave_records()
    rig.advance(1800, step=600)
    with wrong(error):
        assert records() == (1, 1, 1)  # Before any conductor has noticed.
        rig.advance(10, step=10)
        leave_records()
        assert records() == (2, 2, 2)
    rig.advance(1200, step=600)
    assert records() == (2, 2, 2)

    rig.advance(3600, step=600)
    assert records() == (0, 2, 2)
    rig.advance(89 * 86400, step=89 * 86400)
    assert records() == (0, 2, 2)
    rig.advance(2 * 86400, step=86400)
    # What is dated next year is kept for longer.
    assert records() == ((0, 1, 1) if error == YEAR else (0, 0, 0))


def test_a_jump_is_in_the_history(rig, api, wrong):
    with wrong(timedelta(hours=1)):
        rig.advance(20)
    rig.advance(20)

    jumps = [each["detail"] for each in api.all("history") if each["event"] == "clock.jumped"]
    assert jumps == ["+3600 s", "-3600 s"]


@either_way
def test_nova_is_told_of_a_bind(under_nova, error):
    rig, others, wrong = under_nova
    _, before = boot(rig)
    with wrong(error):
        rig.advance(10, step=10)
        _, during = boot(rig)
        others.status = 503
        with pytest.raises(Exception, match="503"):
            rig.run("events")
        others.status = None

    wait(rig, 40, "events", step=5)

    assert {each["tag"] for each in others.events} == {before, during}


@either_way
def test_a_server_that_seems_gone_keeps_its_units_for_the_grace_period(under_nova, error):
    rig, _, wrong = under_nova
    boot(rig)
    rig.run("orphans")
    with wrong(error):
        wait(rig, 20, "orphans", step=10)
        boot(rig)
        rig.run("orphans")
    wait(rig, 500, "orphans", step=50)
    assert len(rig.api.all("accelerator_requests")) == 2

    wait(rig, 200, "orphans", step=50)

    assert rig.api.all("accelerator_requests") == []


@either_way
def test_notifications_are_neither_dropped_nor_held_back(rig, wrong, error):
    rig.ledger.notifies = True
    rig.advance(7200, step=600)
    rig.bind(SMALL)
    with wrong(error):
        rig.advance(10, step=10)
        rig.bind(SMALL)
        rig.run("outbox")
    rig.advance(10, step=10)
    rig.run("outbox")

    sent = rig.ledger.write(outbox.lease_notifications).values()
    assert sum(each["event"] == "van.bound" for each in sent) == 2


@either_way
def test_a_change_of_type_waits_as_long_as_ever(open_rig, monkeypatch, error):
    placement = supply.Placement(monkeypatch, ["one"])
    with open_rig(SUPPLY.format(wait=0), ()) as rig:
        wrong = settable_clock(rig)
        rig.start_agent("one", Machine([Gpu(address=GPU)]))
        nova = supply.Nova(rig, placement)

        def listed_after(seconds):
            for _ in range(0, seconds, 2):
                rig.advance(2, step=2)
                rig.run("assignments")
                nova.conduct()
            return rig.api.deployable(GPU)["supply"]["state"]

        small = nova.profile(vgpu(supply.SMALL))
        assert listed_after(2) == "open"
        with wrong(error):
            rig.advance(2, step=2)
            nova.profile(vgpu(supply.LARGE))
            rig.api.expect(204, "DELETE", f"/v2/device_profiles?value={small}")
            assert listed_after(2) == "draining"

        assert listed_after(6) == "draining"
        assert listed_after(70) == "open"


def test_a_bind_that_is_dated_ahead_is_not_taken_for_the_next_servers(open_rig, monkeypatch):
    placement = supply.Placement(monkeypatch, ["one"])
    small = vgpu(supply.SMALL)
    with open_rig(SUPPLY.format(wait=0), ()) as rig:
        wrong = settable_clock(rig)
        rig.start_agent("one", Machine([Gpu(address=GPU)]))
        nova = supply.Nova(rig, placement)
        nova.profile(small)
        nova.conduct(5)
        with wrong(YEAR):
            rig.advance(1)
            nova.delete(nova.boot(small))
        nova.conduct(60)

        nova.fetch(small)
        nova.conduct(5)

        assert [row["instance_uuid"] for row in rig.dump()[tables.pending_requests]] == [None]


@pytest.mark.short
@either_way
def test_a_services_own_clock_does_not_matter_with_a_database_server(rig, monkeypatch, error):
    url = rig.ledger.database.engine.url
    if url.get_backend_name() == "sqlite":
        pytest.skip("SQLite has no clock but its user's")

    class Wrong(datetime):
        @classmethod
        def now(cls, zone=None):
            return super().now(zone) + error

    for module in ("accel.ledger.transaction", "accel.db.server_clock"):
        monkeypatch.setattr(sys.modules.get(module, Wrong), "datetime", Wrong, raising=False)
    conf = rig.conf("controller")
    conf.set_override("connection", url.render_as_string(hide_password=False), "database")

    with ExitStack() as stack:
        shown = open_ledger(conf, stack, None).read(lambda tx: tx.now)

    assert abs(shown - datetime.now(UTC).replace(tzinfo=None)) < timedelta(hours=1)


@either_way
def test_an_agent_that_started_under_the_wrong_clock_is_heard(rig, api, monkeypatch, error):
    right = time.time_ns
    for clock in (lambda: right() + int(error.total_seconds() * 1e9), right):
        rig.stop_agent()
        monkeypatch.setattr(time, "time_ns", clock)
        rig.start_agent()
        rig.advance(2)
        rig.bind(SMALL)
