import pytest
from oslo_messaging.notify import _impl_test as sink

from tests.functional.ledger.sharing.test_leases import wait
from tests.support.api import function, vgpu
from tests.support.hardware import GPU, PAC

CONFIG = "[oslo_messaging_notifications]\ndriver = test\ntransport_url = fake:/\n"


@pytest.fixture
def heard(open_rig):
    with open_rig(CONFIG) as rig:

        def listen():
            sink.reset()
            rig.run("notifications")
            return [message for _, message, *_ in sink.NOTIFICATIONS]

        listen.rig = rig
        yield listen


def kinds(messages):
    return [f"{message['priority']} {message['event_type']}" for message in messages]


def test_binds_releases_failures_and_device_changes_are_each_notified_once(heard):
    rig = heard.rig
    assert kinds(heard()) == ["INFO accel.host.found", *["INFO accel.device.found"] * 4]

    binding = rig.bind(vgpu("simgpu-small"))
    rig.release(binding)
    _profile, *messages = heard()
    assert kinds(messages) == [
        f"INFO accel.van.{e}" for e in ("claimed", "bound", "released", "cleaned")
    ]
    payload = messages[1]["payload"]
    assert payload == {
        "version": "1.0",
        "id": payload["id"],
        "event": "van.bound",
        "created_at": "2030-01-01T00:00:00+00:00",
        "hostname": "one",
        "subject": f"one_{GPU}",
        "van_uuid": binding["vans"][0]["uuid"],
        "arq_uuid": binding["arqs"][0]["uuid"],
        "instance_uuid": binding["instance_uuid"],
        "project_id": "admin-project",
        "request_id": messages[0]["payload"]["request_id"],
        "detail": "simgpu-small",
    }

    rig.hardware["one"].fail_next_load()
    rig.bind(function("gzip"), on=PAC, expect="BindFailed")
    assert "ERROR accel.van.failed" in kinds(heard())

    with rig.hardware["one"].machine() as machine:
        machine.gpus[0].present = False
    rig.advance(60, step=30)
    rig.stop_agent()
    rig.advance(60, step=60)
    rig.run("hosts", "hosts")
    assert kinds(heard()) == ["ERROR accel.device.missing", "ERROR accel.host.silent"]


def test_a_lease_is_notified_once_as_overdue_and_then_as_expired(heard):
    rig = heard.rig
    binding = rig.bind(vgpu("simgpu-small"), duration=1, project_id="vision")
    with rig.hardware["one"].held(binding["vans"][0]["uuid"]):
        heard()
        wait(rig, 6)
        (overdue,) = heard()
    wait(rig, 2)

    assert kinds([overdue, heard()[0]]) == [
        "INFO accel.binding.overdue",
        "INFO accel.binding.expired",
    ]
    payload = overdue["payload"]
    assert (payload["subject"], payload["project_id"]) == (binding["uuid"], "vision")
    assert "is still open" in payload["detail"]


def test_nothing_is_queued_unless_a_driver_is_configured(rig):
    rig.bind(vgpu("simgpu-small"))
    assert "notifications" not in rig.duties
    assert [rows for table, rows in rig.dump().items() if "notifications" in table.name] == [[]]
