"""What grows with use is pruned, in bounded batches."""

import threading
from functools import partial

import pytest

from accel.conductor import outbox_sender
from accel.db import tables
from accel.errors import Unavailable
from accel.ledger.admin import retention
from accel.ledger.allocation import attachments
from accel.model.records import Attachment
from tests.functional.ledger.reporting.test_notifications import CONFIG as NOTIFYING
from tests.support.api import function, vgpu
from tests.support.hardware import PAC

pytestmark = pytest.mark.short
SMALL, DAY = vgpu("simgpu-small"), 24 * 3600


def wait(rig, days):
    rig.advance(days * DAY, step=days * DAY)
    rig.run("pruning", "outbox")


def remembered(rig):
    return {row["uuid"] for row in rig.dump()[tables.vans]}


def used(rig, *groups, **fields):
    binding = rig.bind(*groups, **fields)
    rig.release(binding)
    return binding["vans"][0]["uuid"]


def reboot(rig, *restarted):
    rig.stop_agent()
    with rig.hardware["one"].machine() as machine:
        machine.reboot()
    for name in restarted:
        rig.hardware["one"].create_mdev("simgpu-small", name)
    rig.start_agent()


def test_old_history_and_released_vans_go_and_whatever_is_live_stays(rig, api, hardware):
    used(rig, function("gzip"), on=PAC)
    live, held = rig.bind(function("gzip"), on=PAC), rig.bind(SMALL)
    with hardware.held(held["vans"][0]["uuid"]):
        rig.release(held)
        before = rig.dump()
        wait(rig, 89)
        assert all(rig.dump()[t] == before[t] for t in (tables.history, tables.vans))
        recent = used(rig, {"resources:FPGA": "1"}, on="0000:07:00.0")

        wait(rig, 2)

    assert remembered(rig) == {recent, live["vans"][0]["uuid"], held["vans"][0]["uuid"]}
    assert {event["van_uuid"] for event in api.all("history")} == {None, recent}
    assert rig.van(live)["state"] == "Ready"


def test_guest_addresses_are_kept_for_the_retention_and_while_their_instance_has_a_request(rig):
    def attached():
        binding = rig.bind(SMALL)
        place = Attachment(hypervisor="libvirt", guest="guest", address="0000:01:00.0")
        rig.ledger.write(attachments.record, binding["vans"][0]["uuid"], place)
        rig.ledger.write(attachments.clear, binding["vans"][0]["uuid"], None, None)
        return binding

    running, old = attached(), attached()
    rig.release(old)
    wait(rig, 89)
    recent = attached()
    rig.release(recent)
    wait(rig, 2)

    kept = {row["instance_uuid"] for row in rig.dump()[tables.slots]}
    assert kept == {running["instance_uuid"], recent["instance_uuid"]}


def test_a_retention_of_zero_keeps_everything(open_rig):
    with open_rig("[DEFAULT]\nretention_days = 0\n") as rig:
        assert "pruning" not in rig.duties


def test_a_released_mdev_is_remembered_until_a_boot_has_failed_to_bring_it_back(rig, hardware):
    defined, gone = used(rig, SMALL), used(rig, SMALL)
    wait(rig, 400)
    assert remembered(rig) == {defined, gone}

    reboot(rig, defined)
    assert hardware.mdevs() == {}
    wait(rig, 89)
    assert remembered(rig) == {defined, gone}

    wait(rig, 2)
    assert remembered(rig) == {defined}
    reboot(rig, defined)
    assert hardware.mdevs() == {}


def test_a_backlog_goes_in_batches_and_ids_are_not_used_again(rig, api, monkeypatch):
    monkeypatch.setattr(retention, "BATCH", 2)
    for _ in range(5):
        used(rig, function("gzip"), on=PAC)
    events = api.all("history")
    rig.advance(91 * DAY, step=91 * DAY)

    with rig.statements() as statements:
        rig.run("pruning")

    deletes = [each.split()[2] for each in statements if each.startswith("DELETE")]
    assert (deletes.count("accel_vans"), remembered(rig)) == (3, set())
    assert deletes.count("accel_history") == len(events) // 2
    api.profile(SMALL)
    last, new = api.all("history")
    assert events[-1] == last
    assert new["id"] > last["id"]


@pytest.mark.parametrize("days", [0, 2])
def test_the_outbox_stays_bounded_while_its_sender_is_blocked(open_rig, monkeypatch, days):
    monkeypatch.setattr(retention, "MAX_NOTIFICATIONS", 10)
    monkeypatch.setattr(retention, "BATCH", 3)
    blocked, broker = threading.Event(), threading.Event()
    with open_rig(NOTIFYING) as rig:
        sent = []

        def send(payload):
            blocked.set()
            broker.wait()
            sent.append(payload["subject"])

        sender = threading.Thread(target=outbox_sender.send_notifications, args=(rig.ledger, send))
        sender.start()
        try:
            assert blocked.wait(60)
            names = [rig.api.profile(SMALL) for _ in range(20)]
            rig.seconds += days * DAY
            rig.run("outbox")
            assert len(rig.dump()[tables.notifications]) == (1 if days else 10)
            newest = rig.api.profile(SMALL)
        finally:
            broker.set()
            sender.join()

        assert [name for name in sent if name in (*names, newest)] == [
            *([] if days else names[-10:]),
            newest,
        ]


def test_the_agents_files_do_not_grow_with_use(rig):
    def size_after(rounds):
        for _ in range(rounds):
            used(rig, SMALL)
            used(rig, function("gzip"), on=PAC)
        return {path: path.stat().st_size for path in rig.directory.glob("agents/one/*/*")}

    # Generations have two digits at both times.
    assert size_after(5) == size_after(10)


def test_each_database_says_in_its_own_way_that_its_disk_is_full(rig):
    """The servers are made to raise their own codes; no disk of theirs is filled."""
    signal = "SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {}, MESSAGE_TEXT = '{}'".format
    statements = {
        "sqlite": ["CREATE TABLE big AS SELECT zeroblob(1000000)"],
        "mysql": [
            signal(1114, "The table is full"),
            signal(1030, "Got error 28 from storage engine InnoDB"),
            signal(3, "Error writing file (errno: 28)"),
        ],
        "postgresql": ["DO $$ BEGIN RAISE disk_full; END $$"],
    }

    database = rig.ledger.database

    def work(statement, connection):
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA max_page_count = 1")
        connection.exec_driver_sql(statement)

    for statement in statements[database.engine.dialect.name]:
        with pytest.raises(Unavailable, match="its disk is full"):
            database.write(partial(work, statement))
