import threading
from contextlib import closing

from accel.conductor.inbox import Inbox
from accel.model.messages import Heartbeat, Report, Wake


def report(serial):
    return Report(host="one", node="one", boot_id="", serial=serial, addresses=())


def test_a_backlog_shrinks_to_the_newest_news():
    handled, busy, go_on = [], threading.Event(), threading.Event()

    def handle(message):
        busy.set()
        go_on.wait()
        handled.append(message)

    with closing(Inbox(handle, threads=1)) as inbox:
        inbox.put(report(1))
        busy.wait()
        for message in (report(2), Wake((7, 8)), report(4), report(3), Wake((7,))):
            inbox.put(message)
        for digest in "ab":
            inbox.put(Heartbeat("one", digest))
        go_on.set()
        inbox.drain()

    assert handled == [report(1), report(4), Wake((7,)), Wake((8,)), Heartbeat("one", "b")]
