import threading
from contextlib import closing

import pytest

from accel.conductor import inbox as inboxes
from accel.model.messages import Heartbeat, Report, Wake
from accel.rpc.wake_batcher import WakeBatcher
from tests.support.api import eventually


def report(serial, host="one", *, routine=False):
    return Report(host=host, node=host, boot_id="", serial=serial, addresses=(), routine=routine)


class SlowConductor:
    def __init__(self):
        self.handled, self.heard = [], []
        self.busy, self.go_on = threading.Event(), threading.Event()

    def receive(self, message):
        self.busy.set()
        self.go_on.wait()
        self.handled.append(message)

    def receive_heartbeats(self, beats, unasked):
        self.heard += [(beat.host, beat.host in unasked) for beat in beats]
        return []


@pytest.fixture
def conductor():
    return SlowConductor()


@pytest.fixture
def inbox(conductor):
    """Its one thread is busy until the conductor goes on."""
    with closing(inboxes.Inbox(conductor, threads=1)) as inbox:
        inbox.put(report(1))
        conductor.busy.wait()
        yield inbox
        conductor.go_on.set()


def handled(conductor, inbox):
    conductor.go_on.set()
    inbox.wait_until_idle()
    return conductor.handled[1:]


def test_a_backlog_shrinks_to_the_newest_messages(conductor, inbox):
    for message in (report(2), Wake((7, 8)), report(4), report(3), Wake((7,))):
        inbox.put(message)

    assert handled(conductor, inbox) == [report(4), Wake((7, 8))]


def test_a_bind_overtakes_the_reports_of_agents_that_start(conductor, inbox):
    starting = [report(1, f"host{number}", routine=True) for number in range(1500)]
    bind = [Wake((7,)), report(2, "host9")]
    for message in (*starting, *bind):
        inbox.put(message)

    kept = [each for each in starting[: inboxes.MAX_ROUTINE] if each.host != "host9"]
    assert handled(conductor, inbox) == [*bind, *kept]


def test_a_host_whose_report_waits_is_heard_but_not_asked_for_another(conductor, inbox):
    inbox.put(Heartbeat("one", "newer"))

    assert eventually(lambda: conductor.heard) == [("one", True)]


def test_wakes_go_together_and_none_is_left_behind():
    sent, busy, go_on = [], threading.Event(), threading.Event()

    def send(wake):
        busy.set()
        go_on.wait()
        sent.append(wake.deployables)

    with closing(WakeBatcher(send)) as wakes:
        wakes.put(Wake((1,), urgent=False))
        busy.wait()
        for wake in (Wake((3,)), Wake((2, 3), urgent=False)):
            wakes.put(wake)
        go_on.set()
        eventually(lambda: len(sent) == 2)

    assert sent == [(1,), (2, 3)]
